//! A job's view of its workload: what the controller last reported.

use sluice_model::{Attempt, Ending, JobSpec, Member, NodeName, Phase, Report, Suspension, Time};

use super::{cause::Obstacle, entitlement::Entitlement, record::Record, world::Nodes};

/// The node whose room a pod takes. A dead node will never confirm that a pod has left it.
pub(super) fn occupied_node<'a>(member: &'a Member, nodes: &Nodes) -> Option<&'a NodeName> {
    match &member.phase {
        Phase::Pinned(node) | Phase::Bound(node) => Some(node),
        Phase::Terminating(node) => nodes.get(node)?.ready.then_some(node),
        _ => None,
    }
}

/// Whether a pod has neither ended nor begun to leave.
pub(super) fn is_live(member: &Member) -> bool {
    matches!(
        member.phase,
        Phase::Waiting | Phase::Pinned(_) | Phase::Bound(_)
    )
}

/// The latest report, but for its spec and labels, which are in the record. See [`Report`] for
/// what each field means.
#[derive(Debug)]
pub(super) struct Workload {
    created_at: Time,
    attempt: Attempt,
    /// What it asks for, which the record's spec may no longer follow.
    asked: Entitlement,
    members: Vec<Member>,
    suspension: Suspension,
    declared: bool,
    /// Boxed, since few jobs have one.
    blocker: Option<Box<Obstacle>>,
    ending: Option<Ending>,
    exit_code: Option<i32>,
    awaits_quorum: bool,
}

impl Workload {
    pub(super) fn reported(report: Report) -> Self {
        Self {
            created_at: report.created_at,
            attempt: report.attempt,
            asked: Entitlement::of(&report.spec),
            members: report.members,
            suspension: report.suspension,
            declared: report.declared,
            blocker: report.blocker.map(|it| Box::new(Obstacle::reported(it))),
            ending: report.ending,
            exit_code: report.exit_code,
            awaits_quorum: report.awaits_quorum,
        }
    }

    /// For a submitted job whose objects are yet to be created.
    pub(super) fn not_created(spec: &JobSpec) -> Self {
        Self {
            created_at: Time(0),
            attempt: Attempt::default(),
            asked: Entitlement::of(spec),
            members: Vec::new(),
            suspension: Suspension::Untouched,
            declared: false,
            blocker: None,
            ending: None,
            exit_code: None,
            awaits_quorum: false,
        }
    }

    /// For a job from the database, until a report says otherwise.
    pub(super) fn vanished(spec: &JobSpec) -> Self {
        Self {
            ending: Some(Ending::Vanished),
            ..Self::not_created(spec)
        }
    }

    /// The report again, for a job that may follow the one in `record`. It is no longer declared
    /// once that job `has_used_declaration`.
    pub(super) fn into_report(self, mut record: Record, has_used_declaration: bool) -> Report {
        self.asked.impose_on(&mut record.spec);
        Report {
            object_kind: record.kind.as_str().into(),
            key: record.key,
            name: record.name,
            labels: record.labels,
            spec: record.spec,
            created_at: record.status.finished_at.unwrap_or_default(),
            attempt: record.status.attempt,
            members: self.members,
            suspension: self.suspension,
            declared: self.declared && !has_used_declaration,
            blocker: self.blocker.map(|it| it.into_reason()),
            ending: self.ending,
            awaits_quorum: self.awaits_quorum,
            exit_code: None,
            attempt_token: None,
        }
    }

    /// Call when these pods become a former attempt's: what they said of the job no longer counts.
    pub(super) fn disregard(&mut self, next_attempt: &JobSpec) {
        self.asked = Entitlement::of(next_attempt);
        (self.blocker, self.ending) = (None, None);
    }

    /// For a group whose pods all succeeded before any leader saw them run.
    pub(super) fn conclude_success(&mut self) {
        self.ending = Some(Ending::Succeeded);
    }

    pub(super) fn created_at(&self) -> Time {
        self.created_at
    }

    /// The attempt that the controller echoes. Every bind of an earlier one has either been reported
    /// or been abandoned.
    pub(super) fn attempt(&self) -> Attempt {
        self.attempt
    }

    pub(super) fn asked(&self) -> &Entitlement {
        &self.asked
    }

    pub(super) fn members(&self) -> &[Member] {
        &self.members
    }

    pub(super) fn live(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|it| is_live(it))
    }

    pub(super) fn suspension(&self) -> Suspension {
        self.suspension
    }

    /// Whether Sluice, and not its user, has it suspended.
    pub(super) fn is_suspended(&self) -> bool {
        self.suspension == Suspension::Suspended
    }

    pub(super) fn is_suspended_by_its_user(&self) -> bool {
        matches!(self.blocker(), Some(Obstacle::Suspended(_)))
    }

    pub(super) fn is_declared(&self) -> bool {
        self.declared
    }

    pub(super) fn blocker(&self) -> Option<&Obstacle> {
        self.blocker.as_deref()
    }

    pub(super) fn ending(&self) -> Option<&Ending> {
        self.ending.as_ref()
    }

    pub(super) fn exit_code(&self) -> Option<i32> {
        self.exit_code
    }

    pub(super) fn awaits_quorum(&self) -> bool {
        self.awaits_quorum
    }
}
