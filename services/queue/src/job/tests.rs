mod min_resources;
mod preemption;
mod repair;
mod restore;
mod slurm;
mod submitted;
mod suspendable;

use std::{sync::Arc, time::Duration};

use sluice_model::{
    Attempt, Backend, Ending, JobId, JobSpec, Lifetime, Node, Phase, Placement, Reason, ReasonCode,
    Report, SlurmId, SlurmProgress, Start, State, Suspension, Time,
    WorkloadKind::{self, Group, Pod},
};

use super::{
    Job, Nodes, Overrides, Timing, World,
    testing::{member, node, report, role},
};

/// One job, the report that drives it, and the nodes `n0` to `n3`.
struct Case {
    job: Job,
    report: Report,
    nodes: Nodes,
    backend: Backend,
    now: Time,
}

impl Case {
    fn waiting(kind: WorkloadKind, pods: u32) -> Self {
        let report = report(kind, "w", pods);
        let nodes = (0..4).map(|i| node(&format!("n{i}")));
        let mut case = Self {
            job: Job::new(JobId(1), report.clone(), Time(0)),
            report,
            nodes: nodes
                .map(|node| (node.name.clone(), Arc::new(node)))
                .collect(),
            backend: Backend::Kubernetes,
            now: Time(0),
        };
        case.settle();
        case
    }

    /// Slot `i` is on node `i`.
    fn assumed(kind: WorkloadKind, pods: u32) -> Self {
        let mut case = Self::waiting(kind, pods);
        case.job.dispatch(case.now);
        assert!(case.propose(0..pods));
        case
    }

    fn running(kind: WorkloadKind, pods: u32) -> Self {
        let mut case = Self::assumed(kind, pods);
        if kind == WorkloadKind::Suspendable {
            case.report.suspension = Suspension::Resumed;
            (0..pods).for_each(|i| case.set(&format!("w-{i}"), Phase::Waiting));
        }
        (0..pods).for_each(|i| case.set(&format!("w-{i}"), on(i)));
        assert_eq!(case.job.state(), State::Running);
        case
    }

    fn with_world<T>(&mut self, act: impl FnOnce(&mut Job, World) -> T) -> T {
        let world = World {
            now: self.now,
            nodes: &self.nodes,
            pools: &[("default".into(), self.backend)].into(),
            tenancy: &Default::default(),
            timing: &Timing::default(),
        };
        act(&mut self.job, world)
    }

    fn propose(&mut self, nodes: impl Iterator<Item = u32>) -> bool {
        let placements = nodes.map(|i| Placement {
            numa_nodes: Default::default(),
            role: role(1000, 0).id,
            node: format!("n{i}").into(),
        });
        let start = Start {
            vacates: Vec::new(),
            backfill: false,
            job: JobId(1),
            attempt: self.job.record.status.attempt,
            placements: placements.collect(),
        };
        let accepted = self.with_world(|job, world| job.accept(&"default".into(), start, world));
        self.settle();
        accepted
    }

    fn settle(&mut self) {
        if self.report.key.kind == Group {
            let is_live = |phase: &Phase| matches!(phase, Phase::Waiting | Phase::Bound(_));
            let live = self.report.members.iter().filter(|m| is_live(&m.phase));
            let live = live.count() as u32;
            self.spec().roles[0].count = live;
        }
        self.job.observe(self.report.clone());
        self.with_world(Job::settle);
        self.job.mark_committed();
        self.with_world(Job::settle);
        assert!(!self.job.has_changes(), "settling again changed something");
    }

    fn spec(&mut self) -> &mut JobSpec {
        Arc::make_mut(&mut self.report.spec)
    }

    fn set(&mut self, name: &str, phase: Phase) {
        let members = &mut self.report.members;
        match members.iter_mut().find(|member| &*member.pod.name == name) {
            Some(member) => member.phase = phase,
            None => members.push(sluice_model::Member {
                owned: self.report.key.kind == WorkloadKind::Suspendable,
                ..member(name, phase)
            }),
        }
        self.settle();
    }

    fn delete(&mut self, name: &str) {
        self.report
            .members
            .retain(|member| &*member.pod.name != name);
        self.settle();
    }

    fn change_node(&mut self, name: &str, change: impl FnOnce(&mut Node)) {
        change(Arc::make_mut(self.nodes.get_mut(name).unwrap()));
        self.settle();
    }

    /// Moves to the job's own next deadline, and says how far that was.
    fn wait(&mut self) -> Duration {
        let (before, next) = (self.now, self.with_world(|job, world| job.wake_at(world)));
        self.now = next.expect("a deadline");
        self.settle();
        self.now.since(before)
    }

    fn catch_up(&mut self) {
        self.report.attempt = self.job.record.status.attempt;
        self.settle();
    }

    fn status(&self) -> (State, Option<ReasonCode>) {
        let reason = self.job.record.status.reason.as_ref();
        (self.job.state(), reason.map(|reason| reason.code))
    }

    fn binds(&self) -> Vec<String> {
        let binds = self.job.order(&Timing::default()).bind.into_iter();
        binds
            .map(|bind| format!("{} {}", bind.pod.name, bind.node))
            .collect()
    }

    fn evictions(&self) -> Vec<String> {
        let pods = self.job.order(&Timing::default()).evict.into_iter();
        pods.map(|pod| pod.name.to_string()).collect()
    }

    fn demand(&mut self) -> sluice_model::Demand {
        self.with_world(|job, world| job.demands(false, world))
            .remove(0)
            .1
    }

    fn wants(&self) -> u32 {
        let wanted = self.job.needs().wanted().map(|it| it.slots);
        wanted.iter().flatten().map(|role| role.1).sum()
    }
}

fn on(node: u32) -> Phase {
    Phase::Bound(format!("n{node}").into())
}

#[test]
fn no_pod_of_a_job_is_bound_until_its_minimum_exists() {
    let mut case = Case::assumed(WorkloadKind::Suspendable, 2);
    assert_eq!(
        case.job.order(&Timing::default()).suspension,
        Suspension::Resumed
    );
    case.report.suspension = Suspension::Resumed;
    case.set("w-1", Phase::Waiting);
    assert!(case.binds().is_empty());
    case.set("w-0", Phase::Waiting);
    assert_eq!(case.binds(), ["w-0 n0", "w-1 n1"]);
}

#[test]
fn a_proposal_must_be_whole_wanted_and_on_usable_nodes() {
    let mut case = Case::waiting(Group, 2);
    case.job.dispatch(case.now);
    case.change_node("n3", |node| node.cordoned = true);
    assert!(!case.propose(0..1));
    assert!(!case.propose(0..3));
    assert!(!case.propose(2..4));
    assert!(!case.propose(8..10));
    assert!(case.propose(0..2));
    assert!(!case.propose(0..2));
}

#[test]
fn a_member_that_finishes_before_the_rest_are_bound_still_counts() {
    let mut case = Case::assumed(Group, 2);
    case.set("w-0", Phase::Succeeded);
    assert_eq!(case.binds(), ["w-1 n1"]);
    case.set("w-1", on(1));
    assert_eq!(case.status(), (State::Running, None));
    assert_eq!(case.job.slots.len(), 1);
}

#[test]
fn a_replacement_waits_for_its_predecessors_slot() {
    let mut case = Case::running(WorkloadKind::Suspendable, 2);
    case.set("w-1", Phase::Terminating("n1".into()));
    case.set("successor", Phase::Waiting);
    assert_eq!((case.binds().len(), case.wants()), (0, 0));
    case.delete("w-1");
    assert_eq!(case.binds(), ["successor n1"]);
}

#[test]
fn a_group_keeps_an_owned_members_slot_for_a_while() {
    let mut case = Case::running(Group, 3);
    case.delete("w-0");
    assert_eq!(case.job.slots.len(), 2, "nobody would replace a bare pod");
    case.report.members[0].owned = true;
    case.set("w-1", Phase::Failed);
    assert_eq!(case.job.slots.len(), 2);
    assert_eq!(case.wait(), Timing::default().replacement_wait);
    assert_eq!(case.job.slots.len(), 1);
    case.set("w-2", Phase::Succeeded);
    assert_eq!(
        case.status(),
        (State::Failed, Some(ReasonCode::WorkloadFailed))
    );
}

#[test]
fn a_job_that_cannot_start_goes_back_with_growing_backoff() {
    let mut case = Case::assumed(WorkloadKind::Suspendable, 2);
    case.report.suspension = Suspension::Resumed;
    for backoff in [1, 2, 4] {
        assert_eq!(case.wait(), Timing::default().assume_timeout);
        assert_eq!(
            case.status(),
            (State::Pending, Some(ReasonCode::StartTimeout))
        );
        assert_eq!(
            case.job.order(&Timing::default()).suspension,
            Suspension::Suspended
        );
        assert!(case.job.slots.is_empty() && !case.job.is_in_line());
        assert_eq!(case.wait(), Duration::from_secs(backoff));
        assert!(case.job.is_in_line());
        case.job.dispatch(case.now);
        assert!(case.propose(0..2));
    }
}

#[test]
fn a_withdrawn_offer_keeps_its_room_until_the_controller_has_caught_up() {
    let mut case = Case::assumed(Group, 2);
    case.change_node("n1", |node| node.cordoned = true);
    assert_eq!(case.status(), (State::Pending, Some(ReasonCode::NodeLost)));
    assert_eq!((case.binds().len(), case.job.slots.len()), (0, 2));
    case.catch_up();
    assert!(case.job.slots.is_empty());
}

#[test]
fn a_group_that_was_partly_bound_fails_and_one_wholly_bound_runs() {
    let mut case = Case::assumed(Group, 2);
    case.wait();
    case.set("w-0", on(0));
    case.catch_up();
    assert_eq!(
        case.status(),
        (State::Failed, Some(ReasonCode::StartTimeout))
    );
    assert_eq!(case.evictions(), ["w-0", "w-1"]);

    let mut case = Case::assumed(Group, 2);
    case.wait();
    case.set("w-0", on(0));
    case.set("w-1", on(1));
    assert_eq!(case.status(), (State::Running, None));
}

#[test]
fn pods_that_differ_from_their_template_are_not_bound() {
    let mut case = Case::assumed(WorkloadKind::Suspendable, 1);
    let real = role(3000, 1);
    case.report.suspension = Suspension::Untouched;
    case.report.members = vec![member("w-0", Phase::Waiting)];
    case.report.members[0].role = real.id;
    case.spec().roles = vec![real];
    case.settle();
    assert_eq!(
        case.status(),
        (State::Pending, Some(ReasonCode::ShapeChanged))
    );
    assert!(case.binds().is_empty() && case.job.slots.is_empty());
}

#[test]
fn an_offer_stands_while_its_node_is_within_reach_of_the_pods_volumes() {
    for (reach, state) in [("n0", State::Assumed), ("n1", State::Pending)] {
        let mut case = Case::assumed(Pod, 1);
        let mut shape = (*role(1000, 1).shape).clone();
        let name = vec![sluice_model::Requirement::equals("metadata.name", reach)];
        let term = sluice_model::NodeSelectorTerm {
            name,
            ..Default::default()
        };
        shape.volume_affinity = vec![sluice_model::NodeSelector(vec![term])];
        let id = shape.role_id();
        case.report.members[0].role = id;
        case.spec().roles = vec![sluice_model::Role {
            id,
            shape: shape.into(),
            count: 1,
        }];
        case.settle();
        assert_eq!(case.job.state(), state);
    }
}

#[test]
fn a_suspended_job_holds_its_slots_until_its_pods_have_gone() {
    let mut case = Case::running(WorkloadKind::Suspendable, 2);
    case.report.suspension = Suspension::Untouched;
    case.report.blocker = Some(Reason::new(ReasonCode::Suspended, "by its user"));
    case.delete("w-0");
    assert_eq!(case.status(), (State::New, Some(ReasonCode::Suspended)));
    assert_eq!(
        (
            case.job.slots.len(),
            case.job.order(&Timing::default()).suspension
        ),
        (1, Suspension::Untouched)
    );
    (case.report.suspension, case.report.blocker) = (Suspension::Suspended, None);
    case.settle();
    assert!(!case.job.is_in_line());
    case.delete("w-1");
    assert!(case.job.is_in_line());
    assert_eq!(case.job.record.status.attempt, Attempt(2));
}

#[test]
fn a_dead_nodes_slot_is_freed_after_the_grace_though_its_pod_stays() {
    let mut case = Case::running(WorkloadKind::Suspendable, 2);
    case.change_node("n1", |node| node.ready = false);
    assert_eq!(case.with_world(|job, world| job.wake_at(world)), None);
    case.set("w-1", Phase::Terminating("n1".into()));
    assert_eq!(case.wait(), Timing::default().lost_node_grace);
    assert_eq!(case.status(), (State::Running, Some(ReasonCode::NodeLost)));
    case.set("successor", Phase::Waiting);
    assert!(case.propose(3..4));
    assert_eq!(case.binds(), ["successor n3"]);
    assert_eq!(case.status(), (State::Running, None));
}

#[test]
fn a_group_that_lost_a_pod_with_its_node_fails_though_the_rest_succeed() {
    let mut case = Case::running(Group, 2);
    case.nodes.remove("n0");
    case.settle();
    assert_eq!(case.wait(), Timing::default().lost_node_grace);
    assert_eq!(case.evictions(), ["w-0"]);
    case.set("w-1", Phase::Succeeded);
    assert_eq!(case.job.state(), State::Failed);
}

#[test]
fn a_pod_whose_node_is_removed_fails_and_is_deleted() {
    let mut case = Case::running(Pod, 1);
    case.nodes.clear();
    case.settle();
    case.wait();
    assert_eq!(case.status(), (State::Failed, Some(ReasonCode::NodeLost)));
    assert_eq!((case.job.slots.len(), case.evictions().len()), (0, 1));
    case.delete("w-0");
    assert!(case.job.record.status.closed);
}

#[test]
fn a_limit_fails_the_job_but_frees_no_slot_before_its_pod_ends() {
    for kind in [Pod, WorkloadKind::Suspendable] {
        let mut case = Case::running(kind, 1);
        case.job.set_overrides(Overrides {
            time_limit: Some(Duration::from_secs(90)),
            ..Overrides::default()
        });
        case.settle();
        assert_eq!(case.wait(), Duration::from_secs(90));
        assert_eq!(case.status(), (State::Failed, Some(ReasonCode::TimeLimit)));
        assert_eq!(case.job.order(&Timing::default()).expire, kind != Pod);
        assert_eq!(case.evictions().len(), usize::from(kind == Pod));
        assert_eq!(case.job.slots.len(), 1);
        case.report.ending = Some(Ending::Deleted);
        case.delete("w-0");
        assert!(case.job.record.status.closed);
        assert_eq!(case.job.state(), State::Failed);
    }
}

#[test]
fn an_outcome_that_nobody_saw_is_not_invented() {
    for kind in [Pod, WorkloadKind::Suspendable, Group] {
        let mut case = Case::running(kind, 1);
        let slots = case.job.slots.iter().map(|slot| slot.assignment.clone());
        case.job = Job::unreported(case.job.record.clone(), slots.collect());
        case.with_world(Job::settle);
        assert_eq!(
            case.status(),
            (State::Failed, Some(ReasonCode::OutcomeUnknown))
        );
        assert!(case.job.record.status.closed);
    }
}

#[test]
fn a_pod_found_bound_is_adopted_where_it_is() {
    let mut case = Case::waiting(Pod, 1);
    case.set("w-0", on(2));
    assert_eq!(case.job.state(), State::Running);
    assert_eq!(case.job.slots[0].assignment.node.as_str(), "n2");
    assert!(case.evictions().is_empty());
}
