//! What the controller has yet to hear of a job, once its changes are durable.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use sluice_model::{
    Attempt, AttemptToken, JobId, Namespace, Notice, Order, Progress, Suspension, Trace,
};

use super::{Cluster, Entry};
use crate::fingerprint::Fingerprint;

/// How many of one namespace's jobs the controller is creating at a time. It keeps the manifest of
/// each, which may be 1 MiB. The others keep their nodes, and wait their turn.
const MOST_CREATIONS: usize = 1024;

/// One namespace's placed jobs whose objects do not exist yet.
#[derive(Default)]
struct Line {
    ordered: BTreeSet<JobId>,
    waiting: BTreeSet<JobId>,
}

#[derive(Default)]
pub(super) struct Creations(FxHashMap<Namespace, Line>);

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
    pub repeated: bool,
    pub trace: Option<Trace>,
}

fn asks_nothing(order: &Order) -> bool {
    order.bind.is_empty()
        && order.evict.is_empty()
        && order.launches.is_empty()
        && order.disruption.is_none()
        && !order.expire
        && order.suspension == Suspension::Untouched
}

impl Cluster {
    pub(super) fn update_order(&mut self, entry: &mut Entry, outbox: &mut Outbox) {
        outbox.orders.extend(entry.job.take_abandoned());
        let Some(key) = entry.job.workload().cloned() else {
            self.unconfirmed_binds -= entry.binds();
            (entry.order, entry.progress, entry.news) = (None, None, None);
            return;
        };
        if entry.progress.as_ref().is_none_or(|(last, _)| *last != key) {
            entry.ordered_attempt = Attempt::FIRST;
        }
        let order = entry.job.order(&self.timing);
        let standing = Some(&order).filter(|order| !asks_nothing(order));
        if standing != entry.order.as_deref() || order.attempt != entry.ordered_attempt {
            self.unconfirmed_binds = self.unconfirmed_binds - entry.binds() + order.bind.len();
            (entry.order, entry.ordered_attempt) = (standing.cloned().map(Box::new), order.attempt);
            outbox.orders.push(order);
        }
        let progress = Progress {
            key: key.clone(),
            ..entry.job.progress()
        };
        let sent = Some((key.clone(), Fingerprint::of(&progress)));
        if entry.progress != sent {
            entry.progress = sent;
            outbox.progress.push(progress);
        }
        if entry.job.news() != entry.news.as_ref() {
            entry.news = entry.job.news().cloned();
            outbox
                .notices
                .extend(entry.news.clone().map(|reason| Notice { key, reason }));
        }
    }

    pub(super) fn update_creation(&mut self, entry: &mut Entry) {
        let record = &entry.job.record;
        let wanted = entry.job.creation();
        let attempt = wanted
            .as_ref()
            .map(|(attempt_token, _)| attempt_token.attempt);
        if attempt == entry.creating.map(|(attempt, _)| attempt) {
            return;
        }
        let pods = entry.job.slots.len();
        let before = std::mem::replace(&mut entry.creating, attempt.map(|it| (it, pods)));
        self.unconfirmed_binds -= before.map_or(0, |(_, pods)| pods);
        let line = (self.creations.0.entry(record.key.namespace.clone())).or_default();
        line.ordered.remove(&record.id);
        line.waiting.remove(&record.id);
        if wanted.is_some() {
            // Each of its pods will need a bind.
            self.unconfirmed_binds += pods;
            line.waiting.insert(record.id);
        }
    }

    pub(super) fn order_more_creations(&mut self, outbox: &mut Outbox) {
        self.creations.0.retain(|_, line| {
            while line.ordered.len() < MOST_CREATIONS
                && let Some(id) = line.waiting.pop_first()
            {
                line.ordered.insert(id);
                let job = self.jobs.get(&id).map(|entry| &entry.job);
                // What a job that is set aside wants now is not durable.
                let job = job.filter(|_| !self.refusals.contains(id));
                outbox.creations.extend(job.and_then(|job| {
                    let (attempt_token, repeated) = job.creation()?;
                    Some(Creation {
                        job: id,
                        attempt_token,
                        repeated,
                        trace: job.record.spec.trace,
                    })
                }));
            }
            !line.ordered.is_empty()
        });
    }
}
