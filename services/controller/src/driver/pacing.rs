//! Events, statuses and other mirrors, which yield to the writes that start and stop pods.

use std::time::{Duration, Instant};

use sluice_model::Namespace;

use super::Driver;
use crate::kubernetes::{events, godel, mirrors, queues, stamp};

const EVENT_INTERVAL: Duration = Duration::from_millis(20);
/// Events and Queues' statuses yield to other writes, but not for ever.
const BUSY_EVENT_INTERVAL: Duration = Duration::from_millis(500);
/// FluxJobs yield further: they wait for a lull this long, or else for `BUSY_FLUX_JOB_INTERVAL`.
const LULL: Duration = Duration::from_millis(500);
const BUSY_FLUX_JOB_INTERVAL: Duration = Duration::from_secs(2);
/// The kubelet makes about ten requests for each pod that is bound to Slurm, and mirrors yield to
/// those too: for this long for each pod, and for `MOST_SLURM_WORK` after the last.
const SLURM_WORK_PER_POD: Duration = Duration::from_millis(250);
const MOST_SLURM_WORK: Duration = Duration::from_secs(3);

/// What is due and has not been started is waiting for a slot, so there is no use in looking at once.
fn not_at_once(due: Instant, now: Instant) -> Instant {
    match due <= now {
        true => now + EVENT_INTERVAL,
        false => due,
    }
}

impl Driver {
    pub(super) fn start_mirrors(&mut self, now: Instant) -> Option<Instant> {
        if !self.listings.are_complete() {
            return None;
        }
        let mut writes = Vec::new();
        if self.statuses_due().is_some_and(|at| at <= now) {
            writes = self
                .index
                .next_statuses(self.mirrors.slots(), now, &stamp());
            self.last_status = now;
        }
        if self.flux_job_due().is_some_and(|at| at <= now) {
            writes.extend(self.index.next_flux_job(self.mirrors.slots(), now));
            self.last_flux_job = now;
        }
        for write in writes {
            self.mirrors.spawn(
                write.namespace().clone(),
                mirrors::write(self.client.clone(), write),
            );
        }
        self.statuses_due()
            .into_iter()
            .chain(self.flux_job_due())
            .min()
    }

    pub(super) fn start_godel_write(&mut self, now: Instant) -> Option<Instant> {
        if !self.listings.are_complete() {
            return None;
        }
        if self.godel_write_due()? <= now {
            let slots = self.godel_writes.slots();
            if let Some((subject, write)) = self.index.next_godel_write(slots, now, &stamp()) {
                let namespace = self.index.namespace_of(&subject);
                let work = godel::write(self.client.clone(), subject, write);
                self.godel_writes.spawn(namespace, work);
                self.last_godel_write = now;
            }
        }
        Some(not_at_once(self.godel_write_due()?, now))
    }

    fn godel_write_due(&self) -> Option<Instant> {
        let due = self.index.next_godel_write_due()?;
        Some(due.max(self.last_godel_write + self.event_interval()))
    }

    fn statuses_due(&self) -> Option<Instant> {
        let due = self.index.next_statuses_due()?;
        Some(due.max(self.last_status + self.event_interval()))
    }

    fn flux_job_due(&self) -> Option<Instant> {
        let anyway = self.last_flux_job + BUSY_FLUX_JOB_INTERVAL;
        let turn = match self.writes.is_empty() {
            true => (self.last_write + LULL).clamp(self.last_flux_job + EVENT_INTERVAL, anyway),
            false => anyway,
        };
        Some(self.index.next_flux_job_due()?.max(turn))
    }

    pub(super) fn note_slurm_bind(&mut self, now: Instant) {
        let until = self.slurm_busy_until.max(now) + SLURM_WORK_PER_POD;
        self.slurm_busy_until = until.min(now + MOST_SLURM_WORK);
    }

    fn event_interval(&self) -> Duration {
        match self.writes.is_empty() && self.slurm_busy_until <= Instant::now() {
            true => EVENT_INTERVAL,
            false => BUSY_EVENT_INTERVAL,
        }
    }

    pub(super) fn start_event(&mut self, now: Instant) -> Option<Instant> {
        let interval = self.event_interval();
        if now >= self.last_event + interval {
            if let Some(event) = (self.notices).next_event(&self.index, self.events.slots(), now) {
                let namespace = event.namespace.clone();
                (self.events).spawn(namespace, events::record(self.client.clone(), event));
                self.last_event = now;
            }
            let cluster = Namespace::default();
            if self.events.slots().admit(&cluster)
                && let Some((name, status)) = self.index.next_queue_status(now)
            {
                let work = queues::write_status(self.client.clone(), name, status);
                self.events.spawn(cluster, work);
                self.last_event = now;
            }
        }
        let due = [
            self.notices.next_due(now),
            self.index.next_queue_status_due(now),
        ];
        let due = due.into_iter().flatten().min()?;
        Some(not_at_once(due.max(self.last_event + interval), now))
    }
}
