//! What the controller has yet to hear of a job, once its changes are durable.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use sluice_model::{
    Attempt, AttemptToken, JobId, Namespace, Notice, Order, Progress, Reason, Report, Suspension,
    Trace, WorkloadKey,
};

use crate::{
    fingerprint::Fingerprint,
    job::{Job, Timing, stop_order},
};

/// How many of one namespace's jobs the controller is creating at a time. It keeps the manifest of
/// each, which may be 1 MiB. The others keep their nodes, and wait their turn.
const MOST_CREATIONS: usize = 1024;

/// What the controller is to hear.
#[derive(Default)]
pub(crate) struct Outbox {
    pub(crate) orders: Vec<Order>,
    pub(crate) notices: Vec<Notice>,
    pub(crate) progress: Vec<Progress>,
    pub(crate) creations: Vec<Creation>,
}

/// A placed job's objects, to be created.
pub struct Creation {
    pub job: JobId,
    pub attempt_token: AttemptToken,
    /// They may have been ordered before.
    pub repeated: bool,
    pub trace: Option<Trace>,
}

/// What the controller last heard of one job.
#[derive(Default)]
pub(super) struct Sent {
    /// The last order, unless it asked for nothing, and its attempt in any case.
    order: Option<Box<Order>>,
    attempt: Attempt,
    news: Option<Reason>,
    /// The last progress, and of which workload.
    progress: Option<(WorkloadKey, Fingerprint)>,
    /// The attempt whose objects have been ordered and not yet seen, and how many pods it has.
    creating: Option<(Attempt, usize)>,
}

impl Sent {
    fn binds(&self) -> usize {
        self.order.as_ref().map_or(0, |order| order.bind.len())
    }
}

/// One namespace's placed jobs whose objects do not exist yet.
#[derive(Default)]
struct Creations {
    ordered: BTreeSet<JobId>,
    waiting: BTreeSet<JobId>,
}

fn asks_nothing(order: &Order) -> bool {
    let Order {
        suspension,
        bind,
        evict,
        expire,
        launches,
        disruption,
        key: _,
        attempt: _,
        trace: _,
    } = order;
    bind.is_empty()
        && evict.is_empty()
        && launches.is_empty()
        && disruption.is_none()
        && !expire
        && *suspension == Suspension::Untouched
}

/// Fills the outbox with what is news to the controller.
#[derive(Default)]
pub(super) struct Outgoing {
    outbox: Outbox,
    creations: BTreeMap<Namespace, Creations>,
    unconfirmed_binds: usize,
}

impl Outgoing {
    /// Binds that have been ordered, or soon will be, and have not been seen done.
    pub(super) fn unconfirmed_binds(&self) -> usize {
        self.unconfirmed_binds
    }

    /// Has objects stopped that were created for an attempt that is over.
    pub(super) fn discard(&mut self, report: &Report) {
        let order = stop_order(
            &report.key,
            report.attempt,
            &report.members,
            report.ending.as_ref(),
        );
        self.outbox.orders.extend(order);
    }

    /// Call for a job that has been committed.
    pub(super) fn follow(&mut self, job: &mut Job, sent: &mut Sent, timing: &Timing) {
        self.outbox.orders.extend(job.take_abandoned());
        self.update_order(job, sent, timing);
        self.update_creation(job, sent);
    }

    fn update_order(&mut self, job: &Job, sent: &mut Sent, timing: &Timing) {
        let Some(key) = job.workload_key().cloned() else {
            self.unconfirmed_binds -= sent.binds();
            (sent.order, sent.progress, sent.news) = (None, None, None);
            return;
        };
        if sent.progress.as_ref().is_none_or(|(last, _)| *last != key) {
            sent.attempt = Attempt::FIRST;
        }
        let order = job.order(timing);
        let pending = Some(&order).filter(|order| !asks_nothing(order));
        if pending != sent.order.as_deref() || order.attempt != sent.attempt {
            self.unconfirmed_binds = self.unconfirmed_binds - sent.binds() + order.bind.len();
            (sent.order, sent.attempt) = (pending.cloned().map(Box::new), order.attempt);
            self.outbox.orders.push(order);
        }
        let progress = job.progress();
        let latest = Some((key.clone(), Fingerprint::of(&progress)));
        if sent.progress != latest {
            sent.progress = latest;
            self.outbox.progress.push(progress);
        }
        if job.news() != sent.news.as_ref() {
            sent.news = job.news().cloned();
            (self.outbox.notices).extend(sent.news.clone().map(|reason| Notice { key, reason }));
        }
    }

    fn update_creation(&mut self, job: &Job, sent: &mut Sent) {
        let attempt = job.creation().map(|(token, _)| token.attempt);
        if attempt == sent.creating.map(|(attempt, _)| attempt) {
            return;
        }
        let (id, pods) = (job.record.id, job.slots.len());
        let before = mem::replace(&mut sent.creating, attempt.map(|it| (it, pods)));
        self.unconfirmed_binds -= before.map_or(0, |(_, pods)| pods);
        let creations = (self.creations.entry(job.record.key.namespace.clone())).or_default();
        creations.ordered.remove(&id);
        creations.waiting.remove(&id);
        if attempt.is_some() {
            // Each of its pods will need a bind.
            self.unconfirmed_binds += pods;
            creations.waiting.insert(id);
        }
    }

    /// Orders as many more creations as may be outstanding, and empties the outbox. `durable` finds a
    /// job, unless what it wants now has not been committed.
    pub(super) fn take<'a>(&mut self, durable: impl Fn(JobId) -> Option<&'a Job>) -> Outbox {
        self.creations.retain(|_, creations| {
            while creations.ordered.len() < MOST_CREATIONS
                && let Some(id) = creations.waiting.pop_first()
            {
                creations.ordered.insert(id);
                self.outbox.creations.extend(durable(id).and_then(|job| {
                    let (attempt_token, repeated) = job.creation()?;
                    Some(Creation {
                        job: id,
                        attempt_token,
                        repeated,
                        trace: job.record.spec.trace,
                    })
                }));
            }
            !creations.ordered.is_empty()
        });
        mem::take(&mut self.outbox)
    }
}
