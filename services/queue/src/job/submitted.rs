//! A job that came by gRPC, and has no objects in Kubernetes until it is placed.
//!
//! A Job, once created, goes back by suspension like any other. Pods cannot, so those of a Pod or a
//! gang are *remade*: each attempt has its own, and a former attempt's are only followed off their nodes.

use std::sync::Arc;

use sluice_model::{
    Attempt, AttemptToken, Ending, JobSpec, Member, Order, Reason, Report, State, Suspension,
    WorkloadKey, WorkloadKind,
};

use super::{
    Job, Seen, Slot, World,
    pods::{is_live, node_lost},
    slot::{Outcome, Spoilage, Stage},
    terms::Terms,
};

/// Shared by submitted jobs that are so alike that they can only start in the order of their ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Shelf(pub i64);

/// Why the controller could not create an attempt's objects.
#[derive(Debug)]
pub(crate) struct CreationFailure {
    pub(crate) attempt_token: AttemptToken,
    pub(crate) reason: Reason,
    pub(crate) lasting: bool,
}

#[derive(Debug)]
pub(super) struct Submitted {
    shelf: Shelf,
    /// What a new attempt asks for.
    spec: Arc<JobSpec>,
    objects: Option<Objects>,
    failure: Option<CreationFailure>,
    /// If not, an earlier leader may have ordered this attempt's objects.
    placed_this_term: bool,
    /// A former attempt's pods may have run to their end before the order to stop them took effect.
    has_succeeded_before: bool,
    /// Pods that it has stopped following, for which there may have been no order yet.
    abandoned: Vec<Order>,
}

#[derive(Debug)]
struct Objects {
    key: WorkloadKey,
    attempt: Attempt,
    /// Whether all have been seen to exist.
    whole: bool,
}

impl Submitted {
    fn abandon(&mut self, seen: &Seen) {
        if let Some(Objects { key, .. }) = self.objects.take() {
            let order = stop_order(&key, seen.attempt, &seen.members, seen.ending.as_ref());
            self.abandoned.extend(order);
        }
    }
}

/// Stops objects that were created for an attempt that is over. Absent if they have stopped.
pub(crate) fn stop_order(
    key: &WorkloadKey,
    attempt: Attempt,
    members: &[Member],
    ending: Option<&Ending>,
) -> Option<Order> {
    let is_job = key.kind == WorkloadKind::Job;
    let live = members.iter().filter(|it| !is_job && is_live(it));
    let order = Order {
        key: key.clone(),
        attempt: attempt.max(Attempt::FIRST),
        suspension: Suspension::Untouched,
        bind: Vec::new(),
        evict: live.map(|member| member.pod.clone()).collect(),
        expire: is_job && ending.is_none(),
        launches: Vec::new(),
        disruption: None,
        trace: None,
    };
    (order.expire || !order.evict.is_empty()).then_some(order)
}

impl Job {
    /// For a job from the database. One that has had no pods on nodes has nothing to have vanished.
    pub(crate) fn into_submitted(mut self, shelf: Shelf, spec: Arc<JobSpec>) -> Self {
        let has_pods = self.slots.iter().any(|slot| slot.assignment.pod.is_some());
        if self.state().is_waiting() || (self.state() == State::Assumed && !has_pods) {
            self.seen = Seen::nothing(&spec, None);
        }
        self.submitted = Some(Box::new(Submitted {
            shelf,
            spec,
            objects: None,
            failure: None,
            placed_this_term: false,
            has_succeeded_before: false,
            abandoned: Vec::new(),
        }));
        self
    }

    pub(crate) fn is_submitted(&self) -> bool {
        self.submitted.is_some()
    }

    pub(super) fn is_remade(&self) -> bool {
        self.is_submitted() && self.kind() != WorkloadKind::Job
    }

    /// Whether it keeps its place when it is stopped, and so can be started again.
    pub(super) fn can_restart(&self) -> bool {
        self.is_submitted() || self.kind() == WorkloadKind::Job
    }

    /// How its controller knows it, if it does.
    pub(crate) fn workload(&self) -> Option<&WorkloadKey> {
        match &self.submitted {
            Some(submitted) => submitted.objects.as_ref().map(|objects| &objects.key),
            None => Some(&self.record.key),
        }
    }

    /// The shelf that it is at the front of. One that is set aside must not keep the rest there.
    pub(crate) fn shelf(&self) -> Option<Shelf> {
        let status = &self.record.status;
        let is_aside = self.overrides().held == Some(true)
            || self.overrides().priority.is_some()
            || status.attempt > Attempt::FIRST;
        let submitted = self.submitted.as_ref()?;
        (status.state.is_waiting() && !is_aside).then_some(submitted.shelf)
    }

    /// A running gang's attempt may rise with no new pods, so only going back outdates them.
    fn is_former(&self, attempt: Attempt) -> bool {
        let status = &self.record.status;
        self.is_remade() && attempt < status.attempt && status.started_at.is_none()
    }

    pub(super) fn has_former_pods(&self) -> bool {
        self.objects().is_some_and(|it| self.is_former(it.attempt))
    }

    pub(super) fn has_succeeded_before(&self) -> bool {
        (self.submitted.as_ref()).is_some_and(|it| it.has_succeeded_before)
    }

    fn objects(&self) -> Option<&Objects> {
        self.submitted.as_ref()?.objects.as_ref()
    }

    pub(super) fn has_all_objects(&self) -> bool {
        self.objects().is_some_and(|it| it.whole) && !self.has_former_pods()
    }

    /// What to have created now, and whether that may have been ordered before.
    pub(crate) fn creation(&self) -> Option<(AttemptToken, bool)> {
        let submitted = self.submitted.as_ref()?;
        let attempt_token = AttemptToken {
            token: self.record.key.id.clone(),
            attempt: self.record.status.attempt,
        };
        let is_repeat = !submitted.placed_this_term || attempt_token.attempt > Attempt::FIRST;
        (self.state() == State::Assumed && !self.has_all_objects())
            .then_some((attempt_token, is_repeat))
    }

    pub(super) fn note_placement(&mut self) {
        let has_former_pods = self.has_former_pods();
        if let Some(submitted) = &mut self.submitted {
            submitted.placed_this_term = true;
            if has_former_pods {
                submitted.abandon(&self.seen);
                self.seen = Seen::nothing(&submitted.spec, None);
            }
        }
    }

    pub(crate) fn take_abandoned(&mut self) -> Vec<Order> {
        let submitted = self.submitted.as_mut();
        submitted.map_or_else(Vec::new, |it| std::mem::take(&mut it.abandoned))
    }

    pub(crate) fn hear_failure(&mut self, failure: CreationFailure) {
        if let Some(submitted) = &mut self.submitted {
            submitted.failure = Some(failure);
        }
    }

    /// Takes the report of objects made for `attempt`. Returns one that it has no more use for:
    /// this, or none.
    pub(crate) fn observe_objects(
        &mut self,
        mut report: Report,
        attempt: Attempt,
    ) -> Option<Report> {
        let is_former = self.is_former(attempt);
        let is_outdated = (self.objects())
            .is_some_and(|it| it.key != report.key && (it.attempt >= attempt || !self.is_remade()));
        let (state, is_remade) = (self.state(), self.is_remade());
        let Some(submitted) = &mut self.submitted else {
            return Some(report);
        };
        let all_exist = report.members.len() >= submitted.spec.pods() as usize;
        submitted.has_succeeded_before |= is_former && all_exist && report.exit_code == Some(0);
        if is_outdated || (is_former && state == State::Assumed) {
            return Some(report);
        }
        if (submitted.objects.as_ref()).is_some_and(|it| it.key != report.key) {
            submitted.abandon(&self.seen);
        }
        let was_whole =
            (submitted.objects.as_ref()).is_some_and(|it| it.whole && it.key == report.key);
        let whole = was_whole
            || all_exist
            || report.key.kind != WorkloadKind::Group
            || state >= State::Running;
        submitted.objects = Some(Objects {
            key: report.key.clone(),
            attempt,
            whole,
        });
        if is_former || !whole {
            (report.spec, report.blocker, report.ending) = (submitted.spec.clone(), None, None);
        } else {
            let spec = Arc::make_mut(&mut report.spec);
            spec.submitter.clone_from(&submitted.spec.submitter);
            spec.trace = submitted.spec.trace;
            spec.queue_is_implied = submitted.spec.queue_is_implied;
            if is_remade {
                spec.quota_charge.clone_from(&submitted.spec.quota_charge);
            }
            (spec.queue, spec.pools) = (submitted.spec.queue.clone(), submitted.spec.pools.clone());
            // Should they differ from what was planned, the next attempt plans for what they are.
            if is_remade && state == State::Assumed && spec.pods() == submitted.spec.pods() {
                submitted.spec = report.spec.clone();
            }
        }
        // A database that was restored from a backup is behind its cluster.
        let status = &mut self.record.status;
        status.attempt = status.attempt.max(attempt);
        report.labels = self.record.labels.clone();
        self.observe(report);
        None
    }

    /// Call on going back: what its pods said of it no longer counts.
    pub(super) fn forget_attempt(&mut self) {
        if let Some(submitted) = self.submitted.as_ref().filter(|_| self.is_remade()) {
            let spec = submitted.spec.clone();
            self.seen.terms = Terms::of(&spec);
            (self.seen.blocker, self.seen.ending) = (None, None);
            self.take_spec(spec);
        }
    }

    /// Why it must start again elsewhere, through no fault of its own.
    pub(super) fn displacement(&self, world: World) -> Option<Reason> {
        if !self.is_remade() {
            return None;
        }
        let what = |slot: &Slot| match (slot.stage, world.nodes.get(&slot.assignment.node)) {
            (Stage::Spoiled(Spoilage::Rejected), _) => Some("refused to run its pod"),
            // Kubernetes fails the pods of a removed node, though none of their containers has exited.
            (Stage::Ended(Outcome::Failed), None)
                if self.seen.exit_code.is_none() && slot.assignment.slurm.is_none() =>
            {
                Some("was removed")
            }
            (Stage::Terminating | Stage::Ended(Outcome::Deleted), node) => match node {
                None => Some("was removed"),
                Some(node) if !node.ready => Some("is not ready"),
                Some(node) => node.cordoned.then_some("was drained"),
            },
            _ => None,
        };
        let mut slots = self.slots.iter().filter(|slot| slot.is_active());
        let (node, what) = slots.find_map(|slot| Some((&slot.assignment.node, what(slot)?)))?;
        node_lost(node, what)
    }

    /// Ends or sends back a starting job whose objects could not be created.
    pub(super) fn heed_failure(&mut self, world: World) {
        let failure = self.submitted.as_mut().and_then(|it| it.failure.take());
        let is_current = |it: &CreationFailure| {
            self.state() == State::Assumed && it.attempt_token.attempt == self.record.status.attempt
        };
        match failure.filter(is_current) {
            Some(it) if it.lasting => self.finish(State::Failed, it.reason, world.now),
            Some(it) => self.go_back(State::Pending, it.reason, world.now),
            None => {}
        }
    }
}
