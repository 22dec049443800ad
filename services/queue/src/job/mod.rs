//! One job's life, as a pure function of its record, its workload's latest report and the time.
//!
//! [`Job::settle`] brings the record in line with the report, and notes what it changed in a
//! [`Journal`]. What the controller and the matcher are told is derived from the settled record,
//! so a leader that starts from the database and a fresh report carries on exactly where its
//! predecessor stopped.

mod cause;
mod endings;
mod kind;
mod launches;
mod min_resources;
mod outputs;
mod party;
mod pods;
mod pools;
mod preemption;
mod record;
mod repair;
mod restore;
mod roaming;
mod runs;
mod slot;
mod starting;
mod steps;
mod submitted;
mod terms;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod vacancies;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;
use sluice_model::{
    Attempt, Backend, Ending, JobId, JobSpec, Member, Node, NodeName, PodRef, PoolName, Reason,
    ReasonCode, Report, Role, State, Suspension, Time,
};

use crate::{joint::Verdict, tenants::Tenancy};
pub use cause::Cause;
pub use kind::ObjectKind;
use pods::is_live;
pub(crate) use pools::{SLURM_CANNOT_HOLD, fits_no_node};
pub(crate) use record::{Journal, Stored};
pub use record::{LineId, Record, Status, Transition};
pub use runs::Expected;
pub(crate) use runs::Stopped;
pub(crate) use slot::Slot;
pub use slot::{Assignment, OnSlurm};
pub(crate) use starting::StartOutcome;
pub use submitted::Shelf;
use submitted::Submitted;
pub(crate) use submitted::{CreationFailure, stop_order};
pub(crate) use terms::Dependencies;
use terms::Terms;
pub use terms::{Dependency, Overrides};

pub(crate) type Nodes = FxHashMap<NodeName, Arc<Node>>;
pub(crate) type Pools = BTreeMap<PoolName, Backend>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    pub(crate) assume_timeout: Duration,
    /// Replaces `assume_timeout` once a pod is pinned, since provisioning a volume is slow.
    pub(crate) pin_timeout: Duration,
    pub(crate) lost_node_grace: Duration,
    /// How long a group keeps a failed or deleted member's slot for its owner to fill.
    pub(crate) replacement_wait: Duration,
    /// How long a gang that is below its minimum may hold its room.
    pub(crate) repair_timeout: Duration,
    /// Replaces a victim's own grace period.
    pub(crate) preemption_grace: Option<Duration>,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            assume_timeout: Duration::from_mins(1),
            pin_timeout: Duration::from_mins(5),
            lost_node_grace: Duration::from_secs(30),
            replacement_wait: Duration::from_secs(15),
            repair_timeout: Duration::from_mins(2),
            preemption_grace: None,
        }
    }
}

/// What a job's fate depends on, beyond itself.
#[derive(Clone, Copy)]
pub(crate) struct World<'a> {
    pub(crate) now: Time,
    pub(crate) nodes: &'a Nodes,
    pub(crate) pools: &'a Pools,
    pub(crate) tenancy: &'a Tenancy,
    pub(crate) timing: &'a Timing,
}

/// The rest of the latest report, after its spec has been taken into the record.
#[derive(Debug)]
struct Seen {
    created_at: Time,
    attempt: Attempt,
    terms: Terms,
    members: Vec<Member>,
    suspension: Suspension,
    declared: bool,
    blocker: Option<Reason>,
    ending: Option<Ending>,
    exit_code: Option<i32>,
    awaits_quorum: bool,
}

impl Seen {
    fn nothing(spec: &JobSpec, ending: Option<Ending>) -> Self {
        Self {
            created_at: Time(0),
            attempt: Attempt::default(),
            terms: Terms::of(spec),
            members: Vec::new(),
            suspension: Suspension::Untouched,
            declared: false,
            blocker: None,
            ending,
            awaits_quorum: false,
            exit_code: None,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) record: Record,
    pub(crate) slots: Vec<Slot>,
    pub(crate) journal: Journal,
    /// Boxed, as are the dependencies, since few jobs have any.
    pub(crate) overrides: Option<Box<Overrides>>,
    dependencies: Option<Box<Dependencies>>,
    seen: Seen,
    submitted: Option<Box<Submitted>>,
    /// Whether another cluster may take it while it waits.
    pub(crate) roams: bool,
    verdict: Option<Box<Verdict>>,
    /// When its time to start began to run. Neither a hold nor a lack of leader counts against it.
    starting_since: Option<Time>,
    progress: starting::Progress,
    /// Its spec when its present attempt was placed.
    placed_as: Option<Arc<JobSpec>>,
    /// Since when it has not been running, unless that was before this term.
    pub(crate) waiting_since: Option<Time>,
    /// Boxed, since few jobs lose a pod.
    repair: Option<Box<repair::Repair>>,
    /// Postgres has refused its row, so it asks for no more room until a commit has taken it.
    is_set_aside: bool,
    /// The pods that it had when it was cancelled. Any that their owner makes later are new work.
    condemned: Option<Vec<PodRef>>,
    /// Pods written off with their node, which must not be adopted again.
    lost: Vec<PodRef>,
    /// Its other candidates that have said that they could take it, given time.
    fits_in: Vec<PoolName>,
    /// If it roams, the pools that have yet to say whether they can start it. Absent until that is read.
    unheard: Option<Box<[PoolName]>>,
}

impl Job {
    /// Whether a workload with no open job needs one: it has work to run, or pods using nodes.
    pub(crate) fn is_needed_for(report: &Report, nodes: &Nodes) -> bool {
        let is_group = report.key.kind == sluice_model::WorkloadKind::Group;
        let has_work =
            report.ending.is_none() && (!is_group || report.declared || report.spec.pods() > 0);
        let mut members = report.members.iter();
        has_work || members.any(|member| pods::occupied_node(member, nodes).is_some())
    }

    pub(crate) fn new(id: JobId, report: Report, now: Time) -> Self {
        let status = Status {
            state: State::New,
            // A group's name is reused, and the controller remembers its earlier attempts.
            attempt: report.attempt.max(Attempt::FIRST),
            pool: None,
            pools_tried: Vec::new(),
            reason: None,
            cause: None,
            estimated_start: None,
            start_by: None,
            is_promised: false,
            promise: None,
            line: None,
            expected: None,
            backfilled: false,
            held_round: None,
            exit_code: None,
            pods: report.spec.pods(),
            not_before: None,
            admitted_at: None,
            assumed_at: None,
            started_at: None,
            finished_at: None,
            failed_pods: 0,
            displaced: 0,
            closed: false,
        };
        let record = Record {
            id,
            key: report.key.clone(),
            kind: ObjectKind::of(&report),
            labels: report.labels.clone(),
            name: report.name.clone(),
            submitted_at: report.created_at,
            spec: report.spec.clone(),
            status,
            steps: 0,
            serials: 0,
        };
        let mut job = Self::unreported(record, Vec::new());
        job.journal.stored = None;
        job.waiting_since = Some(job.record.submitted_at);
        job.journal.after_changed = !job.record.spec.after.is_empty();
        job.observe(report);
        let reason = job.blocker().or_else(|| job.missing_members());
        job.record.status.set_reason(reason);
        job.note_step(None, now);
        job
    }

    /// A job from the database. Until a report says otherwise, its workload has vanished.
    pub(crate) fn unreported(mut record: Record, assignments: Vec<Assignment>) -> Self {
        let state = record.status.state;
        record.status.cause.take_if(|cause| !cause.fits(state));
        Self {
            slots: assignments.into_iter().map(Slot::stored).collect(),
            journal: Journal {
                stored: Some(Stored::of(&record.status)),
                ..Journal::default()
            },
            seen: Seen::nothing(&record.spec, Some(Ending::Vanished)),
            submitted: None,
            roams: false,
            verdict: None,
            waiting_since: (record.status.attempt == Attempt::FIRST).then_some(record.submitted_at),
            starting_since: None,
            progress: Default::default(),
            placed_as: matches!(record.status.state, State::Assumed | State::Running)
                .then(|| record.spec.clone()),
            repair: None,
            is_set_aside: false,
            condemned: None,
            lost: Vec::new(),
            fits_in: Vec::new(),
            unheard: None,
            overrides: None,
            dependencies: None,
            record,
        }
    }

    pub(crate) fn observe(&mut self, report: Report) {
        let terms = Terms::of(&report.spec);
        self.take_spec(report.spec);
        if report.ending.is_none() && report.labels != self.record.labels {
            self.record.labels = report.labels;
            self.journal.labels_changed = true;
        }
        self.seen = Seen {
            created_at: report.created_at,
            attempt: report.attempt,
            terms,
            members: report.members,
            suspension: report.suspension,
            declared: report.declared,
            blocker: report.blocker,
            ending: report.ending,
            exit_code: report.exit_code,
            awaits_quorum: report.awaits_quorum,
        };
        self.follow_pods();
    }

    fn take_spec(&mut self, spec: Arc<JobSpec>) {
        let mut spec = self.keeping_held_roles(spec);
        Terms::of(&self.record.spec).impose_on(&mut spec);
        // Neither the objects that are made for a job, nor its pods' ending, change what it is like.
        let similarity_keys = &self.record.spec.similarity_keys;
        if (self.is_submitted() || !self.state().is_waiting())
            && spec.similarity_keys != *similarity_keys
        {
            Arc::make_mut(&mut spec)
                .similarity_keys
                .clone_from(similarity_keys);
        }
        if spec != self.record.spec {
            self.journal.after_changed |= spec.after != self.record.spec.after;
            self.record.spec = spec;
            self.journal.spec_changed = true;
        }
    }

    /// A slot's shape must stay known for as long as the slot is held.
    fn keeping_held_roles(&self, mut spec: Arc<JobSpec>) -> Arc<JobSpec> {
        let held = self.held_by_role(|_| true);
        for role in &self.record.spec.roles {
            if held.contains_key(&role.id) && spec.role(role.id).is_none() {
                let kept = Role {
                    count: 0,
                    ..role.clone()
                };
                Arc::make_mut(&mut spec).roles.push(kept);
            }
        }
        spec
    }

    /// The latest report of a closed job, in case its workload has more to run.
    pub(crate) fn into_report(mut self) -> Report {
        self.seen.terms.impose_on(&mut self.record.spec);
        Report {
            awaits_quorum: self.seen.awaits_quorum,
            object_kind: self.record.kind.as_str().into(),
            labels: self.record.labels,
            exit_code: None,
            attempt_token: None,
            key: self.record.key,
            name: self.record.name,
            created_at: self.record.status.finished_at.unwrap_or_default(),
            attempt: self.record.status.attempt,
            spec: self.record.spec,
            members: self.seen.members,
            suspension: self.seen.suspension,
            declared: self.seen.declared
                && self.record.status.started_at.is_none()
                && self.condemned.is_none(),
            blocker: self.seen.blocker,
            ending: self.seen.ending,
        }
    }

    pub(crate) fn state(&self) -> State {
        self.record.status.state
    }

    pub(crate) fn row_changed(&self) -> bool {
        self.journal.spec_changed
            || self.journal.labels_changed
            || (self.journal.stored.as_ref()).is_none_or(|stored| !stored.is(&self.record.status))
    }

    pub(crate) fn has_changes(&self) -> bool {
        self.row_changed()
            || !self.journal.transitions.is_empty()
            || self.changed_assignments().next().is_some()
    }

    /// Assignments to write, releases first so that a slot or pod is never open twice.
    pub(crate) fn changed_assignments(&self) -> impl Iterator<Item = &Assignment> {
        let open = self.slots.iter().filter(|slot| slot.changed);
        let open = open.map(|slot| &slot.assignment);
        self.journal.released.iter().chain(open)
    }

    /// Call when Postgres has refused what has changed. A placement that was part of that is undone,
    /// which is safe at once, since no bind was ordered for it.
    pub(crate) fn set_aside(&mut self, now: Time) {
        self.is_set_aside = true;
        let had_no_slots = (self.journal.stored.iter()).all(|it| it.state == State::Dispatched);
        if self.state() == State::Assumed && had_no_slots {
            let reason = Reason::new(ReasonCode::Requeued, "its placement could not be stored");
            self.go_back(State::Pending, reason, now);
            self.release(now, |slot| !slot.is_tied());
        }
    }

    pub(crate) fn mark_committed(&mut self) {
        self.is_set_aside = false;
        self.journal = Journal {
            stored: Some(Stored::of(&self.record.status)),
            ..Journal::default()
        };
        for slot in &mut self.slots {
            slot.changed = false;
        }
    }

    /// The one place where a state changes.
    fn step(&mut self, to: State, reason: Option<Reason>, now: Time) {
        self.note_run(to, reason.as_ref(), now);
        let status = &mut self.record.status;
        let from = status.state;
        debug_assert!(from.may_become(to), "{from} may not become {to}");
        status.state = to;
        status.set_reason(reason);
        status.forget_estimate();
        status.backfilled &= !to.is_waiting();
        status.assumed_at = (to == State::Assumed).then_some(now);
        self.starting_since = status.assumed_at;
        self.progress = Default::default();
        if from == State::Running && to.is_waiting() {
            self.waiting_since = Some(now);
        }
        status.finished_at = to.is_finished().then_some(now);
        if !to.is_finished() {
            status.started_at = (to == State::Running).then_some(now);
        }
        self.note_step(Some(from), now);
    }

    fn note_step(&mut self, from: Option<State>, now: Time) {
        let status = &self.record.status;
        self.journal.transitions.push(Transition {
            step: self.record.steps,
            at: now,
            attempt: status.attempt,
            from,
            to: status.state,
            reason: status.reason.clone(),
        });
        self.record.steps += 1;
    }
}
