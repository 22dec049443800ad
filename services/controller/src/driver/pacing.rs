//! Events, statuses and other mirrors, which yield to the writes that start and stop pods.

use std::time::{Duration, Instant};

use super::Driver;
use crate::kubernetes::{events, godel, mirrors, queues, stamp};

const EVENT_INTERVAL: Duration = Duration::from_millis(20);
/// Events and Queues' statuses yield to other writes, but not for ever.
const BUSY_EVENT_INTERVAL: Duration = Duration::from_millis(500);
/// FluxJobs yield further: they wait for a lull this long, or else for `BUSY_FLUX_JOB_INTERVAL`.
const LULL: Duration = Duration::from_millis(500);
const BUSY_FLUX_JOB_INTERVAL: Duration = Duration::from_secs(2);
const MOST_EVENTS_IN_FLIGHT: usize = 4;

impl Driver {
    pub(super) fn start_mirrors(&mut self, now: Instant) -> Option<Instant> {
        if self.mirrors.len() >= MOST_EVENTS_IN_FLIGHT || !self.listings.are_complete() {
            return None;
        }
        let mut writes = Vec::new();
        if self.statuses_due(now).is_some_and(|at| at <= now) {
            writes = self.index.next_statuses(now, &stamp());
            self.last_status = now;
        }
        if self.flux_job_due().is_some_and(|at| at <= now) {
            writes.extend(self.index.next_flux_job(now));
            self.last_flux_job = now;
        }
        for write in writes {
            self.mirrors
                .spawn(mirrors::write(self.client.clone(), write));
        }
        self.statuses_due(now)
            .into_iter()
            .chain(self.flux_job_due())
            .min()
    }

    pub(super) fn start_godel_write(&mut self, now: Instant) -> Option<Instant> {
        if self.godel_writes.len() >= MOST_EVENTS_IN_FLIGHT || !self.listings.are_complete() {
            return None;
        }
        if self.godel_write_due()? <= now
            && let Some((subject, write)) = self.index.next_godel_write(now, &stamp())
        {
            (self.godel_writes).spawn(godel::write(self.client.clone(), subject, write));
            self.last_godel_write = now;
        }
        self.godel_write_due()
    }

    fn godel_write_due(&self) -> Option<Instant> {
        let due = self.index.next_godel_write_due()?;
        Some(due.max(self.last_godel_write + self.event_interval()))
    }

    fn statuses_due(&self, now: Instant) -> Option<Instant> {
        let due = self.index.next_statuses_due(now)?;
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

    fn event_interval(&self) -> Duration {
        match self.writes.is_empty() {
            true => EVENT_INTERVAL,
            false => BUSY_EVENT_INTERVAL,
        }
    }

    pub(super) fn start_event(&mut self, now: Instant) -> Option<Instant> {
        if self.events.len() >= MOST_EVENTS_IN_FLIGHT {
            return None;
        }
        let interval = self.event_interval();
        if now >= self.last_event + interval {
            if let Some(event) = self.notices.next_event(&self.index, now) {
                self.events
                    .spawn(events::record(self.client.clone(), event));
                self.last_event = now;
            }
            if let Some((name, status)) = self.index.next_queue_status(now) {
                let client = self.client.clone();
                self.events
                    .spawn(queues::write_status(client, name, status));
                self.last_event = now;
            }
        }
        let due = [
            self.notices.next_due(now),
            self.index.next_queue_status_due(now),
        ];
        let due = due.into_iter().flatten().min()?;
        Some(due.max(self.last_event + interval))
    }
}
