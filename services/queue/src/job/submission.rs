//! A job that came by gRPC, and has no objects in Kubernetes until it is placed.
//!
//! An object that can be suspended, once created, goes back by suspension like any other. Pods cannot, so
//! those of a Pod or a gang are *remade*: each attempt has its own, and a former attempt's are only
//! followed off their nodes.

use std::{mem, sync::Arc};

use sluice_model::{
    Attempt, AttemptToken, Ending, JobSpec, Member, Order, Reason, Report, State, Suspension,
    WorkloadKey,
};

use super::{
    record::{Record, Status},
    traits::{PodMaker, Traits},
    workload::{Workload, is_live},
};

/// Shared by submitted jobs that are so alike that they can only start in the order of their ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Shelf(pub i64);

/// Why the controller could not create an attempt's objects.
#[derive(Debug)]
pub(crate) struct CreationFailure {
    pub(crate) attempt_token: AttemptToken,
    pub(crate) reason: Reason,
    /// Another try would fail in the same way.
    pub(crate) lasting: bool,
}

/// Stops objects that were created for an attempt that is over. Absent if they have stopped.
pub(crate) fn stop_order(
    key: &WorkloadKey,
    attempt: Attempt,
    members: &[Member],
    ending: Option<&Ending>,
) -> Option<Order> {
    let stops_whole = Traits::new(key.kind, true).can_suspend();
    let live = members.iter().filter(|it| !stops_whole && is_live(it));
    let order = Order {
        key: key.clone(),
        attempt: attempt.max(Attempt::FIRST),
        suspension: Suspension::Untouched,
        bind: Vec::new(),
        evict: live.map(|member| member.pod.clone()).collect(),
        expire: stops_whole && ending.is_none(),
        launches: Vec::new(),
        disruption: None,
        trace: None,
    };
    (order.expire || !order.evict.is_empty()).then_some(order)
}

/// The objects that the job follows.
#[derive(Debug)]
struct Objects {
    key: WorkloadKey,
    attempt: Attempt,
    /// Whether all have been seen to exist.
    whole: bool,
}

#[derive(Debug)]
pub(super) struct Submission {
    shelf: Shelf,
    traits: Traits,
    /// What a new attempt asks for.
    spec: Arc<JobSpec>,
    objects: Option<Objects>,
    failure: Option<CreationFailure>,
    /// If not, an earlier leader may have ordered this attempt's objects.
    placed_this_term: bool,
    /// A former attempt's pods may have run to their end before the order to stop them took effect.
    has_succeeded_before: bool,
    /// Orders to stop pods that it no longer follows, for which there may have been no order yet.
    abandoned: Vec<Order>,
}

impl Submission {
    pub(super) fn new(record: &Record, shelf: Shelf, spec: Arc<JobSpec>) -> Self {
        Self {
            shelf,
            traits: Traits::new(record.key.kind, true),
            spec,
            objects: None,
            failure: None,
            placed_this_term: false,
            has_succeeded_before: false,
            abandoned: Vec::new(),
        }
    }

    pub(super) fn shelf(&self) -> Shelf {
        self.shelf
    }

    fn is_remade(&self) -> bool {
        self.traits.pod_maker() == PodMaker::Sluice
    }

    /// What the next attempt's pods will ask for, if they are remade.
    pub(super) fn fresh_spec(&self) -> Option<Arc<JobSpec>> {
        self.is_remade().then(|| self.spec.clone())
    }

    /// How the controller knows its objects, if there are any.
    pub(super) fn key(&self) -> Option<&WorkloadKey> {
        self.objects.as_ref().map(|objects| &objects.key)
    }

    /// A running gang's attempt may rise with no new pods, so only going back outdates them.
    fn is_former(&self, attempt: Attempt, status: &Status) -> bool {
        self.is_remade() && attempt < status.attempt && status.started_at.is_none()
    }

    pub(super) fn has_former_pods(&self, status: &Status) -> bool {
        (self.objects.as_ref()).is_some_and(|it| self.is_former(it.attempt, status))
    }

    pub(super) fn has_all_objects(&self, status: &Status) -> bool {
        self.objects.as_ref().is_some_and(|it| it.whole) && !self.has_former_pods(status)
    }

    pub(super) fn has_succeeded_before(&self) -> bool {
        self.has_succeeded_before
    }

    /// What to have created now, and whether that may have been ordered before.
    pub(super) fn creation(&self, record: &Record) -> Option<(AttemptToken, bool)> {
        let (token, attempt) = (record.key.id.clone(), record.status.attempt);
        let is_repeat = !self.placed_this_term || attempt > Attempt::FIRST;
        (record.state() == State::Assumed && !self.has_all_objects(&record.status))
            .then_some((AttemptToken { token, attempt }, is_repeat))
    }

    /// Call as the job is placed. It stops following any former attempt's pods.
    pub(super) fn note_placement(&mut self, status: &Status, workload: &mut Workload) {
        self.placed_this_term = true;
        if self.has_former_pods(status) {
            self.abandon(workload);
            *workload = Workload::not_created(&self.spec);
        }
    }

    /// Stops following its objects. They may have come and been superseded within one turn, before
    /// any order for them went out, so the order that stops them is kept.
    fn abandon(&mut self, seen: &Workload) {
        if let Some(Objects { key, .. }) = self.objects.take() {
            let order = stop_order(&key, seen.attempt(), seen.members(), seen.ending());
            self.abandoned.extend(order);
        }
    }

    pub(super) fn take_abandoned(&mut self) -> Vec<Order> {
        mem::take(&mut self.abandoned)
    }

    pub(super) fn hear_failure(&mut self, failure: CreationFailure) {
        self.failure = Some(failure);
    }

    /// The failure that was last heard of, if it is of the attempt that is starting.
    pub(super) fn take_failure(&mut self, status: &Status) -> Option<CreationFailure> {
        (self.failure.take()).filter(|it| {
            status.state == State::Assumed && it.attempt_token.attempt == status.attempt
        })
    }

    /// Takes the report of objects made for `attempt`, and returns whether the job is to follow
    /// them. If so, it puts into the report what only the submission knows.
    pub(super) fn follow(
        &mut self,
        report: &mut Report,
        attempt: Attempt,
        status: &Status,
        seen: &Workload,
    ) -> bool {
        let is_former = self.is_former(attempt, status);
        let others = self.objects.as_ref().filter(|it| it.key != report.key);
        let is_outdated = others.is_some_and(|it| it.attempt >= attempt || !self.is_remade());
        let supersedes = others.is_some();
        let all_exist = report.members.len() >= self.spec.pods() as usize;
        self.has_succeeded_before |= is_former && all_exist && report.exit_code == Some(0);
        if is_outdated || (is_former && status.state == State::Assumed) {
            return false;
        }
        if supersedes {
            self.abandon(seen);
        }
        let was_whole = (self.objects.as_ref()).is_some_and(|it| it.whole && it.key == report.key);
        let whole =
            was_whole || all_exist || !self.traits.is_group() || status.state >= State::Running;
        self.objects = Some(Objects {
            key: report.key.clone(),
            attempt,
            whole,
        });
        if is_former || !whole {
            (report.spec, report.blocker, report.ending) = (self.spec.clone(), None, None);
            return true;
        }
        let spec = Arc::make_mut(&mut report.spec);
        spec.submitter.clone_from(&self.spec.submitter);
        (spec.trace, spec.queue_is_implied) = (self.spec.trace, self.spec.queue_is_implied);
        (spec.queue, spec.pools) = (self.spec.queue.clone(), self.spec.pools.clone());
        if self.is_remade() {
            spec.quota_charge.clone_from(&self.spec.quota_charge);
            // Should they differ from what was planned, the next attempt plans for what they are.
            if status.state == State::Assumed && spec.pods() == self.spec.pods() {
                self.spec = report.spec.clone();
            }
        }
        true
    }
}
