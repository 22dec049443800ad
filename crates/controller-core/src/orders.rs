//! Which write to start next, given the queue's orders.
//!
//! Whether a step still needs a write is read from the workloads just before it starts, and a write
//! that succeeds is noted there, so nothing that is done is repeated.

mod quota_turns;

use std::time::Duration;

use sluice_model::fair::{Slots, Turns};
use sluice_model::{
    Attempt, Binding, Disruption, Order, Phase, PodUid, Suspension, Trace, WorkloadKey,
};
use sluice_workloads::keys::SuspendMark;

use self::quota_turns::QuotaTurns;
use crate::{
    adapters::Adapters,
    digest::OwnerKind,
    dirty::{Dirty, Mark},
    request::{Disrupt, EXPIRED, Eviction, JobRef, JobWrite, Write, grace_seconds},
    tables::{Map, Set, trim},
    time::{Instant, Timers},
    view::View,
    workloads::Pod,
};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(10);
/// A step that must wait looks again after `FIRST_RETRY`, and as long again for every so many steps
/// of its order, so that looking costs a large gang no more than a small one.
const STEPS_PER_PAUSE: usize = 256;
/// How long a Job that cannot create its pods keeps others of its namespace from trying.
const LONGEST_TURN: Duration = Duration::from_secs(30);
/// After this many failures to mark a preempted pod, it is stopped unmarked.
const MOST_DISRUPTION_FAILURES: u32 = 6;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Step {
    Job,
    Bind(PodUid),
    Evict(PodUid),
    Disrupt(PodUid),
    Hurry(PodUid),
}

/// A write that has been started, to be handed back to [`Orders::finish`].
#[derive(Debug)]
pub(crate) struct Task {
    pub(crate) key: WorkloadKey,
    pub(crate) write: Write,
    pub(crate) trace: Option<Trace>,
    step: Step,
}

enum Need {
    Nothing,
    Later,
    /// Another Job under its ResourceQuota must finish creating its pods first.
    Turn,
    Now(Write),
}

/// The order that stands for one workload, and how far it has been carried out.
#[derive(Debug)]
struct OpenOrder {
    attempt: Attempt,
    suspension: Suspension,
    expire: bool,
    trace: Option<Trace>,
    binds: Map<PodUid, Binding>,
    /// Without its pods, which are in `steps`.
    disruption: Option<Disruption>,
    /// Each step that is not known to be done, with its failures so far. It is in flight, or else
    /// in `ready` or `retries`.
    steps: Map<Step, u32>,
    in_flight: Map<Step, Attempt>,
    /// Pods that may be bound though their binds failed, since it may be the answer that was lost.
    /// Each keeps its step, whatever becomes of the order, until a read or the watch has told.
    doubts: Set<PodUid>,
    /// Its Job's step is in `turns`, in place of `ready` or `retries`.
    awaits_turn: bool,
}

impl OpenOrder {
    fn concerns_job(&self) -> bool {
        self.suspension != Suspension::Untouched || self.expire
    }

    /// Whether this step must be done before the pod that it names is stopped.
    fn awaits(&self, step: &Step) -> bool {
        let hopeful = |failures: &u32| *failures < MOST_DISRUPTION_FAILURES;
        matches!(step, Step::Disrupt(_)) && self.steps.get(step).is_some_and(hopeful)
    }
}

/// Steps to look at as soon as their namespace has a slot.
#[derive(Debug, Default)]
struct Ready(Turns<(WorkloadKey, Step)>);

impl Ready {
    fn add(&mut self, key: &WorkloadKey, step: Step) {
        self.0.push_back(key.namespace.clone(), (key.clone(), step));
    }
}

#[derive(Debug, Default)]
pub(crate) struct Orders {
    open: Map<WorkloadKey, OpenOrder>,
    ready: Ready,
    retries: Timers<(WorkloadKey, Step)>,
    turns: QuotaTurns,
}

impl Orders {
    pub(crate) fn receive(&mut self, order: Order, dirty: &mut Dirty) {
        let key = order.key;
        let (mut former, mut in_flight, mut doubts) = Default::default();
        let mut awaits_turn = false;
        if let Some(mut old) = self.open.remove(&key) {
            if (old.suspension, old.expire) != (order.suspension, order.expire) {
                old.steps.remove(&Step::Job);
            }
            (in_flight, doubts, awaits_turn) = (old.in_flight, old.doubts, old.awaits_turn);
            if old.attempt == order.attempt {
                former = old.steps;
            }
        }
        let binds = order.bind.iter().map(|b| (b.pod.uid.clone(), b.clone()));
        let mut disruption = order.disruption;
        let victims = disruption.as_mut().map(|it| std::mem::take(&mut it.pods));
        let is_capped = disruption.iter().any(|it| it.most_grace.is_some());
        let mut open = OpenOrder {
            attempt: order.attempt,
            suspension: order.suspension,
            expire: order.expire,
            trace: order.trace,
            binds: binds.collect(),
            disruption,
            steps: Map::default(),
            in_flight,
            doubts,
            awaits_turn,
        };
        let unordered = (open.doubts.iter()).filter(|pod| !open.binds.contains_key(*pod));
        let unordered: Vec<_> = unordered.cloned().map(Step::Bind).collect();
        let victims = victims.iter().flatten().map(|pod| pod.uid.clone());
        let steps = (victims.clone().map(Step::Disrupt))
            .chain(unordered)
            .chain(open.concerns_job().then_some(Step::Job))
            .chain(order.evict.into_iter().map(|pod| Step::Evict(pod.uid)))
            .chain(victims.filter(|_| is_capped).map(Step::Hurry))
            .chain(order.bind.into_iter().map(|bind| Step::Bind(bind.pod.uid)));
        for step in steps {
            let failures = Map::get(&former, &step).copied();
            if failures.is_none() {
                self.ready.add(&key, step.clone());
            }
            open.steps.insert(step, failures.unwrap_or(0));
        }
        self.open.insert(key.clone(), open);
        self.echo(&key, dirty);
    }

    /// Orders die with their stream. Writes in flight are still waited for, and doubts resolved.
    pub(crate) fn withdraw_all(&mut self) {
        self.ready = Ready::default();
        self.retries = Timers::default();
        self.open.retain(|key, open| {
            (open.suspension, open.expire) = (Suspension::Untouched, false);
            open.binds.clear();
            let steps = open.doubts.iter().cloned().map(Step::Bind);
            open.steps = steps.clone().map(|step| (step, 0)).collect();
            steps.for_each(|step| self.ready.add(key, step));
            !(open.in_flight.is_empty() && open.steps.is_empty())
        });
    }

    /// The Job has changed, and may no longer be as ordered.
    pub(crate) fn revisit(&mut self, key: &WorkloadKey) {
        if let Some(open) = self.open.get_mut(key)
            && open.concerns_job()
            && !open.steps.contains_key(&Step::Job)
        {
            open.steps.insert(Step::Job, 0);
            self.ready.add(key, Step::Job);
        }
    }

    /// How many steps are waiting to start.
    pub(crate) fn backlog(&self) -> usize {
        self.ready.0.len()
    }

    pub(crate) fn next_wake(&self) -> Option<Instant> {
        let retry = self.retries.due();
        retry.into_iter().chain(self.turns.next_try()).min()
    }

    pub(crate) fn tick(&mut self, now: Instant) {
        while let Some((key, step)) = self.retries.pop(now) {
            self.ready.add(&key, step);
        }
        // One that has failed comes back by its retry, which this must not hasten.
        let still_waits = |key: &WorkloadKey| {
            let open = self.open.get(key).filter(|it| it.awaits_turn);
            open.is_some_and(|it| it.steps.contains_key(&Step::Job))
        };
        for key in self.turns.due(now, still_waits) {
            self.ready.add(&key, Step::Job);
        }
    }

    /// `slots` counts the writes in flight.
    pub(crate) fn start_next(
        &mut self,
        slots: &Slots,
        view: View,
        adapters: &Adapters,
        dirty: &mut Dirty,
        now: Instant,
    ) -> Option<Task> {
        while let Some((key, step)) = self.ready.0.pop(|it| slots.admit(it)) {
            let startable = |open: &&OpenOrder| {
                open.steps.contains_key(&step) && !open.in_flight.contains_key(&step)
            };
            let Some(open) = self.open.get(&key).filter(startable) else {
                continue;
            };
            let need = match &step {
                Step::Job if open.steps.keys().any(|s| open.awaits(s)) => Need::Later,
                Step::Evict(pod) if open.awaits(&Step::Disrupt(pod.clone())) => Need::Later,
                Step::Disrupt(pod) => disrupt_need(&key, pod, open, view),
                Step::Hurry(pod) => hurry_need(&key, pod, open, view),
                Step::Job => self.job_need(&key, open, view, now),
                Step::Bind(pod) => bind_need(&key, pod, open, view),
                Step::Evict(pod) => evict_need(&key, pod, open, view, adapters),
            };
            let open = self.open.get_mut(&key)?;
            if step == Step::Job {
                open.awaits_turn = matches!(need, Need::Turn);
            }
            match need {
                Need::Nothing => {
                    open.steps.remove(&step);
                    if let Step::Bind(pod) = &step {
                        open.doubts.remove(pod);
                    }
                    if step == Step::Job && view.workloads.open_job(&key).is_none() {
                        (open.suspension, open.expire) = (Suspension::Untouched, false);
                    }
                    self.echo(&key, dirty);
                }
                Need::Later => {
                    let pauses = u32::try_from(1 + open.steps.len() / STEPS_PER_PAUSE);
                    let pause = pauses.map_or(SLOWEST_RETRY, |pauses| FIRST_RETRY * pauses);
                    self.retries.set(now + pause, (key, step));
                }
                Need::Turn => self.turns.wait(key, now),
                Need::Now(write) => {
                    open.in_flight.insert(step.clone(), open.attempt);
                    if let Write::Job(_, JobWrite::Resume(Some(_))) = write {
                        self.turns.take(&key, now);
                    }

                    return Some(Task {
                        key,
                        write,
                        trace: open.trace,
                        step,
                    });
                }
            }
        }
        None
    }

    /// Call after a success has been noted in the workloads.
    pub(crate) fn finish(&mut self, task: Task, succeeded: bool, dirty: &mut Dirty, now: Instant) {
        let Task { key, step, .. } = task;
        let Some(open) = self.open.get_mut(&key) else {
            return;
        };
        open.in_flight.remove(&step);
        match &step {
            Step::Bind(pod) if succeeded => drop(open.doubts.remove(pod)),
            Step::Bind(pod) => {
                open.doubts.insert(pod.clone());
                open.steps.entry(step.clone()).or_default();
            }
            _ => {}
        }
        match open.steps.get_mut(&step) {
            None => {}
            Some(_) if succeeded && step != Step::Job => {
                (self.ready.0).push_front(key.namespace.clone(), (key.clone(), step));
            }
            // A webhook may undo a patch that succeeds, so a Job is always checked after a pause.
            Some(failures) => {
                let pause = FIRST_RETRY.saturating_mul(2u32.saturating_pow(*failures));
                *failures = failures.saturating_add(1);
                self.retries
                    .set(now + pause.min(SLOWEST_RETRY), (key.clone(), step));
            }
        }
        self.echo(&key, dirty);
    }

    /// Echoes the attempt once the effects of older writes are known, and drops an order with nothing left in it.
    fn echo(&mut self, key: &WorkloadKey, dirty: &mut Dirty) {
        let Some(open) = self.open.get(key) else {
            return;
        };
        let is_current = |attempt: &Attempt| *attempt == open.attempt;
        if open.in_flight.values().all(is_current) && open.doubts.is_empty() {
            dirty.mark(Mark::Attempt(key.clone(), open.attempt));
        }
        if open.steps.is_empty() && open.in_flight.is_empty() && !open.concerns_job() {
            self.open.remove(key);
            trim(&mut self.open);
        }
    }

    fn job_need(&self, key: &WorkloadKey, order: &OpenOrder, view: View, now: Instant) -> Need {
        let Some(job) = view.workloads.open_job(key) else {
            return Need::Nothing;
        };
        let digest = &job.digest;
        // A kind that has no deadline cannot be failed, so it is stopped by being suspended.
        let (expire, suspension) = match order.expire && digest.kind.deadline_field().is_none() {
            true => (false, Suspension::Suspended),
            false => (order.expire, order.suspension),
        };
        let write = match (suspension, digest.mark, digest.suspended) {
            (_, Some(SuspendMark::Queue), true) if expire => JobWrite::Fail,
            // A deadline would do nothing until its user resumed it, and then it is ours to fail.
            (_, _, true) if expire => return Need::Nothing,
            _ if expire && digest.deadline.is_none_or(|d| d > EXPIRED) => JobWrite::Expire,
            // Suspension would stop the clock.
            _ if expire => return Need::Nothing,
            (Suspension::Suspended, Some(SuspendMark::Released), false) => JobWrite::Suspend,
            (Suspension::Suspended, _, false) => JobWrite::Seize {
                has_annotations: digest.has_annotations,
                has_switch: digest.has_switch,
            },
            (Suspension::Resumed, Some(SuspendMark::Queue), true) => {
                if !view.inventory.has_quota(&key.namespace) {
                    JobWrite::Resume(None)
                } else if self.is_anothers_turn(key, view, now) {
                    return Need::Turn;
                } else {
                    let charge = job.charge(view.workloads.slots_wanted(key).1);
                    JobWrite::Resume(Some(charge.unwrap_or_default()))
                }
            }
            _ => return Need::Nothing,
        };
        Need::Now(Write::Job(
            JobRef {
                kind: digest.kind,
                name: digest.name.clone(),
            },
            write,
        ))
    }

    /// Whether another Job under the same quota is being resumed, or is still creating its pods.
    fn is_anothers_turn(&self, key: &WorkloadKey, view: View, now: Instant) -> bool {
        let turn = self.turns.holder(&key.namespace);
        let Some((other, since)) = turn.filter(|(other, _)| other != key) else {
            return false;
        };
        let open = self.open.get(other);
        if open.is_some_and(|open| open.in_flight.contains_key(&Step::Job)) {
            return true;
        }
        let resumed = view
            .workloads
            .open_job(other)
            .is_some_and(|j| !j.digest.suspended);
        let pods = || view.workloads.members(other).filter(|pod| pod.is_active());
        let wanted = || view.workloads.slots_wanted(other).0 as usize;
        let creating = || !pods().any(|pod| pod.is_placed()) && pods().count() < wanted();
        resumed && now < *since + LONGEST_TURN && creating()
    }
}

fn bind_need(key: &WorkloadKey, uid: &PodUid, order: &OpenOrder, view: View) -> Need {
    let pod = view
        .workloads
        .pod(uid)
        .filter(|pod| pod.home.as_ref() == Some(key));
    let pod = pod.filter(|pod| pod.is_waiting());
    if let Some(pod) = pod.filter(|_| order.doubts.contains(uid)) {
        return Need::Now(Write::Confirm {
            pod: pod.digest.id.clone(),
            is_gated: pod.digest.has_our_gate,
        });
    }
    let pod = pod.filter(|pod| pod.evicted.is_none());
    let Some((pod, ordered)) = pod.zip(order.binds.get(uid)) else {
        return Need::Nothing;
    };
    let binding = Binding {
        pod: pod.digest.id.clone(),
        ..ordered.clone()
    };
    match (pod.blocker(), pod.digest.has_our_gate) {
        (Some(_), _) => Need::Later,
        (None, is_gated) if view.inventory.is_slurm_node(&ordered.node) => {
            Need::Now(Write::BindToSlurm(binding, is_gated))
        }
        (None, true) => Need::Now(Write::Pin(binding)),
        (None, false) => Need::Now(Write::Bind(binding)),
    }
}

fn disrupt_need(key: &WorkloadKey, uid: &PodUid, order: &OpenOrder, view: View) -> Need {
    let pod = view.workloads.pod(uid).filter(|pod| pod.digest.ours);
    let pod = pod.filter(|pod| pod.digest.namespace == key.namespace && pod.is_active());
    let Some((pod, disruption)) = pod.zip(order.disruption.as_ref()) else {
        return Need::Nothing;
    };
    match (pod.disrupted, pod.evicted) {
        (false, _) => {}
        // Until its Job's controller sees the deletion, it would delete the pod with its own grace.
        (true, Some(_)) => return Need::Later,
        (true, None) => return Need::Nothing,
    }
    let is_a_jobs = (pod.digest.owner.iter()).any(|owner| owner.kind == OwnerKind::Suspendable);
    let its_grace = disruption.grace.unwrap_or(pod.digest.blueprint.grace);
    let cut = disruption.most_grace.filter(|most| *most < its_grace);
    let grace = cut.or(disruption.grace);
    let we_delete = grace.is_some() || order.steps.contains_key(&Step::Evict(uid.clone()));
    Need::Now(Write::Disrupt(Disrupt {
        pod: pod.digest.id.clone(),
        reason: disruption.reason.clone(),
        spare_retries: is_a_jobs && we_delete,
        grace,
        eviction: unforced_eviction(pod),
    }))
}

/// Waits for the victim's deletion, since its user may get there first with any grace period.
fn hurry_need(key: &WorkloadKey, uid: &PodUid, order: &OpenOrder, view: View) -> Need {
    let pod = view.workloads.pod(uid).map(|pod| &pod.digest);
    let pod = pod.filter(|it| it.ours && it.namespace == key.namespace && it.finished.is_none());
    let most = order.disruption.as_ref().and_then(|it| it.most_grace);
    match pod.zip(most.map(grace_seconds)) {
        Some((pod, _)) if !pod.deleting => Need::Later,
        Some((pod, most)) if pod.deletion_grace > Some(most) => {
            Need::Now(Write::Hurry(pod.id.clone(), most))
        }
        _ => Need::Nothing,
    }
}

fn evict_need(
    key: &WorkloadKey,
    uid: &PodUid,
    order: &OpenOrder,
    view: View,
    adapters: &Adapters,
) -> Need {
    let pod = view.workloads.pod(uid).filter(|pod| pod.digest.ours);
    let Some(pod) = pod.filter(|pod| pod.digest.namespace == key.namespace) else {
        return Need::Nothing;
    };
    // Only all of a submitted gang's pods together can show that it succeeded. So one that has
    // succeeded stays until the rest have ended or are being stopped.
    let is_to_be_stopped = |it: &Pod| {
        it.is_active()
            && order
                .steps
                .contains_key(&Step::Evict(it.digest.id.uid.clone()))
    };
    if pod.digest.submitted.is_some()
        && pod.digest.finished == Some(Phase::Succeeded)
        && view.workloads.members(key).any(is_to_be_stopped)
    {
        return Need::Later;
    }
    // Force checks nothing, so it comes only after an eviction that would have noticed a success.
    let may_force = !pod.is_active() || pod.evicted.is_some();
    let how = match &pod.digest.node {
        Some(node) if may_force && !adapters.has_machine(node, view) => Eviction::Forced,
        _ if pod.digest.deleting => return Need::Nothing,
        _ => unforced_eviction(pod),
    };
    if pod.evicted >= Some(how) {
        return Need::Nothing;
    }
    Need::Now(Write::Evict(pod.digest.id.clone(), how))
}

/// The watch may lag, and a job that is not known to have succeeded fails or runs again.
fn unforced_eviction(pod: &Pod) -> Eviction {
    match pod.digest.finished.is_none() {
        true => Eviction::UnlessSucceeded,
        false => Eviction::Graceful,
    }
}

#[cfg(test)]
mod tests;
