//! Keeping the tree of queues, and what each is charged, up to date.

use sluice_model::{JobId, Lifetime, QueueUsage, Scope};

use super::Scheduler;
use crate::{fleet::Load, tenants::QueueId};

impl Scheduler {
    pub(super) fn put_usage(&mut self, usage: &QueueUsage) {
        let queue = self.tenants.id(&usage.queue);
        let elsewhere = self.fleet.measure(&usage.elsewhere);
        let past = self.fleet.measure([(&Scope::Everywhere, &usage.past)]);
        if self.tenants.report(queue, elsewhere, &past) {
            self.room_changed(false);
        }
        self.backlog.touch(queue);
        self.needs_pass |= self.backlog.sole_tenant().is_none() && !self.backlog.is_idle();
    }

    pub(super) fn charge(&mut self, queue: QueueId, load: &Load, sign: i128) {
        self.tenants.charge(queue, load, sign);
        self.backlog.touch(queue);
    }

    /// Charges a job's queue for slots that it has just been given, and lists it as running.
    pub(super) fn enrol(&mut self, id: JobId, load: &Load) {
        let Some(job) = self.jobs.get(&id) else {
            return;
        };
        (self.preemptor.exposed).insert((job.demand.spec.priority, id));
        if job.demand.spec.lifetime == Lifetime::Permanent {
            self.tenants.hold_for_good(job.queue, load, 1);
        }
        // Its queue may now be borrowing.
        if self.tenants.has_guarantees {
            self.preemptor.chances.advance();
        }
        self.charge(job.queue, load, 1);
    }

    /// Catches up with changes to queues, node reservations and nodes, once for any number of them.
    pub(super) fn refresh_tenants(&mut self) {
        let is_reshaped = self.tenants.is_stale;
        if is_reshaped {
            self.drop_quota_reservations();
            self.tenants.reshape(&mut self.fleet);
            self.turns = Default::default();
            self.backlog.unpark();
            self.room_changed(true);
        }
        if std::mem::take(&mut self.node_reservations_changed) || is_reshaped {
            let tenants = &mut self.tenants;
            self.fleet.node_reservations.admit(|spec| {
                let owner = spec.queue.as_ref().map(|name| tenants.id(name));
                let is_admitted = |&id: &_| owner.is_some_and(|top| tenants.is_under(id, top));
                tenants.ids().filter(is_admitted).collect()
            });
            self.room_changed(true);
        }
        if self.fleet.node_reservations.set_time(self.now) {
            self.room_changed(true);
        }
        let is_rescoped = std::mem::take(&mut self.fleet.scopes.have_changed);
        if is_rescoped {
            self.tenants.clear_charges();
            for (queue, load) in self.min_resources.charges() {
                self.tenants.charge(*queue, load, 1);
            }
            for placeholder in self.unmanaged_pods.placeholders.values_mut() {
                if let Some((queue, load)) = placeholder.measure(&self.fleet) {
                    self.tenants.charge(*queue, load, 1);
                }
            }
            for job in self.jobs.values() {
                let running = job.running.iter().map(|running| &running.hold);
                let kept = job
                    .nomination()
                    .and_then(|nomination| nomination.hold.as_ref());
                let bookings = running.chain(kept).flat_map(|h| self.fleet.bookings_of(h));
                self.tenants
                    .charge(job.queue, &self.fleet.load(bookings), 1);
                let kept = kept.iter().flat_map(|hold| self.fleet.bookings_of(hold));
                self.tenants.keep(job.queue, &self.fleet.load(kept), 1);
                if let (Lifetime::Permanent, Some(running)) =
                    (job.demand.spec.lifetime, &job.running)
                {
                    let load = self.fleet.load(self.fleet.bookings_of(&running.hold));
                    self.tenants.hold_for_good(job.queue, &load, 1);
                }
            }
        }
        if is_reshaped || is_rescoped || self.nodes_changed {
            self.tenants
                .ids()
                .for_each(|queue| self.backlog.touch(queue));
        }
    }
}
