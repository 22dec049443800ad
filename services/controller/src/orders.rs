//! Which write to start next, given the queue's standing orders. No I/O, no clock.
//!
//! Whether a step still needs a write is read from the index just before it starts, and a write
//! that succeeds updates the index, so nothing that is done is repeated.

mod quota_turns;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use sluice_model::{
    Attempt, Binding, Disruption, Labels, Order, PodRef, PodUid, QuotaCharge, Reason, Suspension,
    Trace, WorkloadKey,
};
use sluice_workloads::keys::SuspendMark;

use self::quota_turns::QuotaTurns;
use crate::{
    digest::OwnerKind,
    fair::{Slots, Turns},
    index::{Eviction, Index, Pod},
    tables::trim,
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
/// The `activeDeadlineSeconds` that makes a Job's own controller fail it.
pub(crate) const EXPIRED: Duration = Duration::from_secs(1);

/// One request to the API server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Write {
    Bind(Binding),
    Pin(Binding),
    /// Also makes it outlast any outage of the controller, and lifts our gate.
    BindToSlurm(Binding),
    /// Only reads, and succeeds if a bind or pin that failed has left the pod as the index has it.
    Confirm {
        pod: PodRef,
        is_gated: bool,
    },
    Evict(PodRef, Eviction),
    Job(Arc<str>, JobWrite),
    Disrupt(Disrupt),
    /// Deletes a pod that is being deleted already, to cut its grace period to these seconds.
    Hurry(PodRef, u32),
}

/// Gives a pod the `DisruptionTarget` condition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Disrupt {
    pub(crate) pod: PodRef,
    pub(crate) reason: Reason,
    /// It is a Job's pod that we will delete, which that Job must not count as a failure.
    pub(crate) spare_retries: bool,
    /// Then deletes it with this grace period, since a later deletion could only shorten its own.
    pub(crate) grace: Option<Duration>,
    /// How that deletion is made.
    pub(crate) eviction: Eviction,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum JobWrite {
    /// With the charge that the namespace's quotas must have room for, if it has any.
    Resume(Option<QuotaCharge>),
    Suspend,
    /// Suspends and marks a Job that Sluice did not resume, as where no webhook runs.
    Seize {
        has_annotations: bool,
    },
    Expire,
    /// A suspended Job has no deadline, so this resumes it with no time left. It creates no pod.
    Fail,
}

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
    /// What to write on a pod as it is bound or pinned.
    pub(crate) annotations: Labels,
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

#[derive(Debug)]
struct Standing {
    attempt: Attempt,
    suspension: Suspension,
    expire: bool,
    trace: Option<Trace>,
    binds: HashMap<PodUid, Binding>,
    /// Without its pods, which are in `steps`.
    disruption: Option<Disruption>,
    /// Each step that is not known to be done, with its failures so far. It is in flight, or else
    /// in `ready` or `retries`.
    steps: HashMap<Step, u32>,
    in_flight: HashMap<Step, Attempt>,
    /// Pods that may be bound though their binds failed, since it may be the answer that was lost.
    /// Each keeps its step, whatever becomes of the order, until a read or the watch has told.
    doubts: HashSet<PodUid>,
    /// Its Job's step is in `turns`, in place of `ready` or `retries`.
    awaits_turn: bool,
}

impl Standing {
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
    standing: HashMap<WorkloadKey, Standing>,
    ready: Ready,
    retries: BTreeSet<(Instant, WorkloadKey, Step)>,
    turns: QuotaTurns,
}

impl Orders {
    pub(crate) fn receive(&mut self, order: Order, index: &mut Index) {
        let key = order.key;
        let (mut former, mut in_flight, mut doubts) = Default::default();
        let mut awaits_turn = false;
        if let Some(mut old) = self.standing.remove(&key) {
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
        let mut standing = Standing {
            attempt: order.attempt,
            suspension: order.suspension,
            expire: order.expire,
            trace: order.trace,
            binds: binds.collect(),
            disruption,
            steps: HashMap::new(),
            in_flight,
            doubts,
            awaits_turn,
        };
        let unordered = (standing.doubts.iter()).filter(|pod| !standing.binds.contains_key(*pod));
        let unordered: Vec<_> = unordered.cloned().map(Step::Bind).collect();
        let victims = victims.iter().flatten().map(|pod| pod.uid.clone());
        let steps = (victims.clone().map(Step::Disrupt))
            .chain(unordered)
            .chain(standing.concerns_job().then_some(Step::Job))
            .chain(order.evict.into_iter().map(|pod| Step::Evict(pod.uid)))
            .chain(victims.filter(|_| is_capped).map(Step::Hurry))
            .chain(order.bind.into_iter().map(|bind| Step::Bind(bind.pod.uid)));
        for step in steps {
            let failures = HashMap::get(&former, &step).copied();
            if failures.is_none() {
                self.ready.add(&key, step.clone());
            }
            standing.steps.insert(step, failures.unwrap_or(0));
        }
        self.standing.insert(key.clone(), standing);
        self.settle(&key, index);
    }

    /// Orders die with their stream. Writes in flight are still waited for, and doubts resolved.
    pub(crate) fn withdraw_all(&mut self) {
        self.ready = Ready::default();
        self.retries.clear();
        self.standing.retain(|key, standing| {
            (standing.suspension, standing.expire) = (Suspension::Untouched, false);
            standing.binds.clear();
            let steps = standing.doubts.iter().cloned().map(Step::Bind);
            standing.steps = steps.clone().map(|step| (step, 0)).collect();
            steps.for_each(|step| self.ready.add(key, step));
            !(standing.in_flight.is_empty() && standing.steps.is_empty())
        });
    }

    /// The Job has changed, and may no longer be as ordered.
    pub(crate) fn revisit(&mut self, key: &WorkloadKey) {
        if let Some(standing) = self.standing.get_mut(key)
            && standing.concerns_job()
            && !standing.steps.contains_key(&Step::Job)
        {
            standing.steps.insert(Step::Job, 0);
            self.ready.add(key, Step::Job);
        }
    }

    /// How many steps are waiting to start.
    pub(crate) fn backlog(&self) -> usize {
        self.ready.0.len()
    }

    pub(crate) fn next_retry(&self) -> Option<Instant> {
        let retry = self.retries.first().map(|(at, ..)| *at);
        retry.into_iter().chain(self.turns.next_try()).min()
    }

    pub(crate) fn tick(&mut self, now: Instant) {
        while self.retries.first().is_some_and(|(at, ..)| *at <= now)
            && let Some((_, key, step)) = self.retries.pop_first()
        {
            self.ready.add(&key, step);
        }
        // One that has failed comes back by its retry, which this must not hasten.
        let still_waits = |key: &WorkloadKey| {
            let standing = self.standing.get(key).filter(|it| it.awaits_turn);
            standing.is_some_and(|it| it.steps.contains_key(&Step::Job))
        };
        for key in self.turns.due(now, still_waits) {
            self.ready.add(&key, Step::Job);
        }
    }

    /// `slots` counts the writes in flight.
    pub(crate) fn start_next(
        &mut self,
        index: &mut Index,
        slots: &Slots,
        now: Instant,
    ) -> Option<Task> {
        while let Some((key, step)) = self.ready.0.pop(|it| slots.admit(it)) {
            let startable = |standing: &&Standing| {
                standing.steps.contains_key(&step) && !standing.in_flight.contains_key(&step)
            };
            let Some(standing) = self.standing.get(&key).filter(startable) else {
                continue;
            };
            let need = match &step {
                Step::Job if standing.steps.keys().any(|s| standing.awaits(s)) => Need::Later,
                Step::Evict(pod) if standing.awaits(&Step::Disrupt(pod.clone())) => Need::Later,
                Step::Disrupt(pod) => disrupt_need(&key, pod, standing, index),
                Step::Hurry(pod) => hurry_need(&key, pod, standing, index),
                Step::Job => self.job_need(&key, standing, index, now),
                Step::Bind(pod) => bind_need(&key, pod, standing, index),
                Step::Evict(pod) => evict_need(&key, pod, index),
            };
            let standing = self.standing.get_mut(&key)?;
            if step == Step::Job {
                standing.awaits_turn = matches!(need, Need::Turn);
            }
            match need {
                Need::Nothing => {
                    standing.steps.remove(&step);
                    if let Step::Bind(pod) = &step {
                        standing.doubts.remove(pod);
                    }
                    if step == Step::Job && index.open_job(&key).is_none() {
                        (standing.suspension, standing.expire) = (Suspension::Untouched, false);
                    }
                    self.settle(&key, index);
                }
                Need::Later => {
                    let pauses = u32::try_from(1 + standing.steps.len() / STEPS_PER_PAUSE);
                    let pause = pauses.map_or(SLOWEST_RETRY, |pauses| FIRST_RETRY * pauses);
                    self.retries.insert((now + pause, key, step));
                }
                Need::Turn => self.turns.wait(key, now),
                Need::Now(write) => {
                    standing.in_flight.insert(step.clone(), standing.attempt);
                    if let Write::Job(_, JobWrite::Resume(Some(_))) = write {
                        self.turns.take(&key, now);
                    }
                    let annotations = match &write {
                        Write::Bind(to) | Write::Pin(to) | Write::BindToSlurm(to) => {
                            index.annotations_for(to)
                        }
                        _ => Labels::new(),
                    };
                    return Some(Task {
                        annotations,
                        key,
                        write,
                        trace: standing.trace,
                        step,
                    });
                }
            }
        }
        None
    }

    /// Call after the index has been told of a success.
    pub(crate) fn finish(&mut self, task: Task, succeeded: bool, index: &mut Index, now: Instant) {
        let Task { key, step, .. } = task;
        let Some(standing) = self.standing.get_mut(&key) else {
            return;
        };
        standing.in_flight.remove(&step);
        match &step {
            Step::Bind(pod) if succeeded => drop(standing.doubts.remove(pod)),
            Step::Bind(pod) => {
                standing.doubts.insert(pod.clone());
                standing.steps.entry(step.clone()).or_default();
            }
            _ => {}
        }
        match standing.steps.get_mut(&step) {
            None => {}
            Some(_) if succeeded && step != Step::Job => {
                (self.ready.0).push_front(key.namespace.clone(), (key.clone(), step));
            }
            // A webhook may undo a patch that succeeds, so a Job is always checked after a pause.
            Some(failures) => {
                let pause = FIRST_RETRY.saturating_mul(2u32.saturating_pow(*failures));
                *failures = failures.saturating_add(1);
                let retry = (now + pause.min(SLOWEST_RETRY), key.clone(), step);
                self.retries.insert(retry);
            }
        }
        self.settle(&key, index);
    }

    /// Echoes the attempt once the effects of older writes are known, and drops an order with nothing left in it.
    fn settle(&mut self, key: &WorkloadKey, index: &mut Index) {
        let Some(standing) = self.standing.get(key) else {
            return;
        };
        let is_current = |attempt: &Attempt| *attempt == standing.attempt;
        if standing.in_flight.values().all(is_current) && standing.doubts.is_empty() {
            index.set_attempt(key, standing.attempt);
        }
        if standing.steps.is_empty() && standing.in_flight.is_empty() && !standing.concerns_job() {
            self.standing.remove(key);
            trim(&mut self.standing);
        }
    }

    fn job_need(&self, key: &WorkloadKey, order: &Standing, index: &Index, now: Instant) -> Need {
        let Some(job) = index.open_job(key) else {
            return Need::Nothing;
        };
        let digest = &job.digest;
        let write = match (order.suspension, digest.mark, digest.suspended) {
            (_, Some(SuspendMark::Queue), true) if order.expire => JobWrite::Fail,
            // A deadline would do nothing until its user resumed it, and then it is ours to fail.
            (_, _, true) if order.expire => return Need::Nothing,
            _ if order.expire && digest.deadline.is_none_or(|d| d > EXPIRED) => JobWrite::Expire,
            // Suspension would stop the clock.
            _ if order.expire => return Need::Nothing,
            (Suspension::Suspended, Some(SuspendMark::Released), false) => JobWrite::Suspend,
            (Suspension::Suspended, _, false) => JobWrite::Seize {
                has_annotations: digest.has_annotations,
            },
            (Suspension::Resumed, Some(SuspendMark::Queue), true) => {
                if !index.has_quota(&key.namespace) {
                    JobWrite::Resume(None)
                } else if self.is_anothers_turn(key, index, now) {
                    return Need::Turn;
                } else {
                    let charge = job.charge(index.slots_wanted(key).1);
                    JobWrite::Resume(Some(charge.unwrap_or_default()))
                }
            }
            _ => return Need::Nothing,
        };
        Need::Now(Write::Job(digest.name.clone(), write))
    }

    /// Whether another Job under the same quota is being resumed, or is still creating its pods.
    fn is_anothers_turn(&self, key: &WorkloadKey, index: &Index, now: Instant) -> bool {
        let turn = self.turns.holder(&key.namespace);
        let Some((other, since)) = turn.filter(|(other, _)| other != key) else {
            return false;
        };
        let standing = self.standing.get(other);
        if standing.is_some_and(|standing| standing.in_flight.contains_key(&Step::Job)) {
            return true;
        }
        let resumed = index.open_job(other).is_some_and(|j| !j.digest.suspended);
        let pods = || index.members(other).filter(|pod| pod.is_active());
        let wanted = || index.slots_wanted(other).0 as usize;
        let creating = || !pods().any(|pod| pod.is_placed()) && pods().count() < wanted();
        resumed && now < *since + LONGEST_TURN && creating()
    }
}

fn bind_need(key: &WorkloadKey, uid: &PodUid, order: &Standing, index: &Index) -> Need {
    let pod = index.pod(uid).filter(|pod| pod.home.as_ref() == Some(key));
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
        (None, _) if index.is_slurm_node(&ordered.node) => Need::Now(Write::BindToSlurm(binding)),
        (None, true) => Need::Now(Write::Pin(binding)),
        (None, false) => Need::Now(Write::Bind(binding)),
    }
}

fn disrupt_need(key: &WorkloadKey, uid: &PodUid, order: &Standing, index: &Index) -> Need {
    let pod = index.pod(uid).filter(|pod| pod.digest.ours);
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
    let is_a_jobs = (pod.digest.owner.iter()).any(|owner| owner.kind == OwnerKind::Job);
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
fn hurry_need(key: &WorkloadKey, uid: &PodUid, order: &Standing, index: &Index) -> Need {
    let pod = index.pod(uid).map(|pod| &pod.digest);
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

/// Never zero, which would drop the pod from the API while its containers still ran.
pub(crate) fn grace_seconds(grace: Duration) -> u32 {
    u32::try_from(grace.as_secs()).unwrap_or(u32::MAX).max(1)
}

fn evict_need(key: &WorkloadKey, uid: &PodUid, index: &Index) -> Need {
    let pod = index.pod(uid).filter(|pod| pod.digest.ours);
    let Some(pod) = pod.filter(|pod| pod.digest.namespace == key.namespace) else {
        return Need::Nothing;
    };
    // Force checks nothing, so it comes only after an eviction that would have noticed a success.
    let may_force = !pod.is_active() || pod.evicted.is_some();
    let how = match &pod.digest.node {
        Some(node) if may_force && !index.has_node(node) => Eviction::Forced,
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
