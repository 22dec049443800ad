//! Which of the queue's notices become events, and when.

use std::time::Duration;

use sluice_model::fair::{Slots, Turns};
use sluice_model::{Notice, Reason, WorkloadKey};
use sluice_workloads::ObjectRef;

use crate::{
    adapters::Adapters,
    digest::OwnerId,
    request::{Call, StatusWrite, is_alarm},
    tables::{Map, trim},
    time::{Agenda, Instant, Now, Timers},
    view::View,
    workloads::Job,
};

/// Most work starts within this, and so costs no event.
const DELAY: Duration = Duration::from_secs(1);
/// Between two events that differ only in their figures.
const REPEAT: Duration = Duration::from_secs(30);
const PODS_PER_GROUP: usize = 3;
/// Waiting to be written, in one namespace.
const MOST_ALARMS: usize = 2000;

#[derive(Debug, Default)]
pub(crate) struct Notices {
    /// The newest untold reason why each workload waits, and when to tell it.
    untold: Map<WorkloadKey, (Instant, Reason)>,
    schedule: Timers<WorkloadKey>,
    told: Map<WorkloadKey, (Instant, Reason)>,
    /// Those of `untold` whose time has come.
    due: Agenda<WorkloadKey>,
    ready: Turns<StatusWrite>,
}

impl Notices {
    pub(crate) fn receive(
        &mut self,
        Notice { key, reason }: Notice,
        view: View,
        adapters: &Adapters,
        moment: Now,
    ) {
        let now = moment.instant;
        let told = self.told.get(&key);
        let told = told.filter(|(_, told)| told.code == reason.code);
        if is_alarm(reason.code) {
            let repeats = told.is_some_and(|(at, told)| *told == reason && now < *at + REPEAT);
            if !repeats && self.ready.len_of(&key.namespace) < MOST_ALARMS {
                self.tell(key, reason, view, adapters, moment);
            }
            return;
        }
        let scheduled = self.untold.remove(&key).map(|(at, _)| at);
        if let Some(at) = scheduled {
            self.schedule.cancel(at, key.clone());
        }
        let soon = scheduled.map_or(now + DELAY, |at| at.min(now + DELAY));
        let due = match told {
            Some((_, told)) if *told == reason => return,
            Some((at, _)) => soon.max(*at + REPEAT),
            None => soon,
        };
        self.schedule.set(due, key.clone());
        self.untold.insert(key, (due, reason));
    }

    /// Its job has been placed, so why it waited is no longer worth a write.
    pub(crate) fn withdraw(&mut self, key: &WorkloadKey) {
        if let Some((at, _)) = self.untold.remove(key) {
            self.schedule.cancel(at, key.clone());
            trim(&mut self.untold);
        }
    }

    pub(crate) fn next_write_due(&self, now: Instant) -> Option<Instant> {
        let scheduled = self.schedule.due();
        let ready = (!self.ready.is_empty()).then_some(now);
        ready.or(self.due.due()).or(scheduled)
    }

    /// `slots` counts the events that are being written.
    pub(crate) fn next_write(
        &mut self,
        slots: &Slots,
        view: View,
        adapters: &Adapters,
        moment: Now,
    ) -> Option<StatusWrite> {
        let now = moment.instant;
        while let Some((at, key)) = self.schedule.due().zip(self.schedule.pop(now)) {
            self.due.add(&key.namespace, &key, at);
        }
        // Only as each is about to be written, so that it gives the newest reason.
        while let Some(key) = self.due.next(now, |it| self.ready.len_of(it) == 0) {
            if self.untold.get(&key).is_some_and(|(at, _)| *at <= now)
                && let Some((_, reason)) = self.untold.remove(&key)
                && still_waits(&key, view, adapters)
            {
                self.tell(key, reason, view, adapters, moment);
            }
            trim(&mut self.untold);
        }
        self.ready.pop(|it| slots.admit(it))
    }

    fn tell(
        &mut self,
        key: WorkloadKey,
        reason: Reason,
        view: View,
        adapters: &Adapters,
        moment: Now,
    ) {
        let now = moment.instant;
        let events = objects(&key, view, adapters).into_iter().map(|object| {
            StatusWrite::new(
                &key.namespace,
                Call::Event {
                    object,
                    reason: reason.clone(),
                    at: moment.wall,
                },
            )
        });
        events.for_each(|event| self.ready.push_back(key.namespace.clone(), event));
        if self.told.len() == self.told.capacity() {
            self.told.retain(|_, (at, _)| now < *at + REPEAT);
            self.told.reserve(self.told.len());
        }
        self.told.insert(key, (now, reason));
    }
}

fn still_waits(key: &WorkloadKey, view: View, adapters: &Adapters) -> bool {
    let pods = || view.workloads.members(key);
    let stopped = |job: &Job| job.digest.suspended || !pods().any(|p| p.is_placed());
    adapters.declaration(key, view).is_some()
        || pods().any(|pod| pod.is_waiting())
        || view.workloads.open_job(key).is_some_and(stopped)
}

/// The objects to write a workload's events on.
fn objects(key: &WorkloadKey, view: View, adapters: &Adapters) -> Vec<ObjectRef> {
    if let Some((job, id)) = view.workloads.existing_job(key).zip(OwnerId::of_job(key)) {
        return vec![job.object(&id)];
    }
    let mut pods: Vec<_> = view.workloads.members(key).collect();
    pods.sort_by_key(|pod| (!pod.is_waiting(), &pod.digest.id.name));
    let pods = pods
        .iter()
        .take(PODS_PER_GROUP)
        .map(|pod| ObjectRef::pod(&pod.digest.id));
    let declaration = adapters.declaration(key, view).map(|it| it.object);
    declaration.into_iter().chain(pods).collect()
}

#[cfg(test)]
mod tests;
