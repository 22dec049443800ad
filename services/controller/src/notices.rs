//! Which of the queue's notices become events, and when. No I/O, no clock.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use sluice_model::{Namespace, Notice, Reason, ReasonCode, WorkloadKey};

use crate::{
    fair::{Slots, Turns},
    index::{Agenda, Index},
    tables::trim,
};

/// Most work starts within this, and so costs no event.
const DELAY: Duration = Duration::from_secs(1);
/// Between two events that differ only in their figures.
const REPEAT: Duration = Duration::from_secs(30);
const PODS_PER_GROUP: usize = 3;
/// Waiting to be written, in one namespace.
const MOST_ALARMS: usize = 2000;

/// An event to write on one object.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Event {
    pub(crate) namespace: Namespace,
    pub(crate) object: Object,
    pub(crate) reason: Reason,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Object {
    pub(crate) api_version: &'static str,
    pub(crate) kind: &'static str,
    pub(crate) name: Arc<str>,
    pub(crate) uid: Arc<str>,
}

/// Failures and rollbacks are history, worth telling whatever has happened since.
pub(crate) fn is_alarm(code: ReasonCode) -> bool {
    use ReasonCode::{
        BrokenGang, DependencyFailed, NodeLost, OutcomeUnknown, Preempted, Requeued, ShapeChanged,
        StartTimeout, TimeLimit, WorkloadFailed,
    };
    matches!(
        code,
        Preempted
            | BrokenGang
            | Requeued
            | DependencyFailed
            | StartTimeout
            | ShapeChanged
            | NodeLost
            | WorkloadFailed
            | TimeLimit
            | OutcomeUnknown
    )
}

#[derive(Debug, Default)]
pub(crate) struct Notices {
    /// The newest untold reason why each workload waits, and when to tell it.
    untold: HashMap<WorkloadKey, (Instant, Reason)>,
    schedule: BTreeSet<(Instant, WorkloadKey)>,
    told: HashMap<WorkloadKey, (Instant, Reason)>,
    /// Those of `untold` whose time has come.
    due: Agenda<WorkloadKey>,
    ready: Turns<Event>,
}

impl Notices {
    pub(crate) fn receive(&mut self, Notice { key, reason }: Notice, index: &Index, now: Instant) {
        let told = self.told.get(&key);
        let told = told.filter(|(_, told)| told.code == reason.code);
        if is_alarm(reason.code) {
            let repeats = told.is_some_and(|(at, told)| *told == reason && now < *at + REPEAT);
            if !repeats && self.ready.len_of(&key.namespace) < MOST_ALARMS {
                self.tell(key, reason, index, now);
            }
            return;
        }
        let scheduled = self.untold.remove(&key).map(|(at, _)| at);
        if let Some(at) = scheduled {
            self.schedule.remove(&(at, key.clone()));
        }
        let soon = scheduled.map_or(now + DELAY, |at| at.min(now + DELAY));
        let due = match told {
            Some((_, told)) if *told == reason => return,
            Some((at, _)) => soon.max(*at + REPEAT),
            None => soon,
        };
        self.schedule.insert((due, key.clone()));
        self.untold.insert(key, (due, reason));
    }

    /// Its job has been placed, so why it waited is no longer worth a write.
    pub(crate) fn withdraw(&mut self, key: &WorkloadKey) {
        if let Some((at, _)) = self.untold.remove(key) {
            self.schedule.remove(&(at, key.clone()));
            trim(&mut self.untold);
        }
    }

    pub(crate) fn next_due(&self, now: Instant) -> Option<Instant> {
        let scheduled = self.schedule.first().map(|(at, _)| *at);
        let ready = (!self.ready.is_empty()).then_some(now);
        ready.or(self.due.due()).or(scheduled)
    }

    /// `slots` counts the events that are being written.
    pub(crate) fn next_event(
        &mut self,
        index: &Index,
        slots: &Slots,
        now: Instant,
    ) -> Option<Event> {
        while self.schedule.first().is_some_and(|(at, _)| *at <= now) {
            let (at, key) = self.schedule.pop_first()?;
            self.due.add(&key.namespace, &key, at);
        }
        // Only as each is about to be written, so that it gives the newest reason.
        while let Some(key) = self.due.next(now, |it| self.ready.len_of(it) == 0) {
            if self.untold.get(&key).is_some_and(|(at, _)| *at <= now)
                && let Some((_, reason)) = self.untold.remove(&key)
                && still_waits(&key, index)
            {
                self.tell(key, reason, index, now);
            }
            trim(&mut self.untold);
        }
        self.ready.pop(|it| slots.admit(it))
    }

    fn tell(&mut self, key: WorkloadKey, reason: Reason, index: &Index, now: Instant) {
        let events = objects(&key, index).into_iter().map(|object| Event {
            namespace: key.namespace.clone(),
            object,
            reason: reason.clone(),
        });
        events.for_each(|event| self.ready.push_back(key.namespace.clone(), event));
        if self.told.len() == self.told.capacity() {
            self.told.retain(|_, (at, _)| now < *at + REPEAT);
            self.told.reserve(self.told.len());
        }
        self.told.insert(key, (now, reason));
    }
}

fn still_waits(key: &WorkloadKey, index: &Index) -> bool {
    let pods = || index.members(key);
    let stopped = |job: &crate::index::Job| job.digest.suspended || !pods().any(|p| p.is_placed());
    index.declaration(key).is_some()
        || pods().any(|pod| pod.is_waiting())
        || index.open_job(key).is_some_and(stopped)
}

fn objects(key: &WorkloadKey, index: &Index) -> Vec<Object> {
    if let Some(job) = index.existing_job(key) {
        return vec![Object {
            api_version: "batch/v1",
            kind: "Job",
            name: job.digest.name.clone(),
            uid: key.id.clone(),
        }];
    }
    let mut pods: Vec<_> = index.members(key).collect();
    pods.sort_by_key(|pod| (!pod.is_waiting(), &pod.digest.id.name));
    let pods = pods.iter().take(PODS_PER_GROUP).map(|pod| Object {
        api_version: "v1",
        kind: "Pod",
        name: pod.digest.id.name.clone(),
        uid: pod.digest.id.uid.as_str().into(),
    });
    index.declaration(key).into_iter().chain(pods).collect()
}

#[cfg(test)]
mod tests;
