//! The steps of a turn: settle the jobs, take the matchers' proposals, and follow up the commit.

use sluice_model::{InventoryChange, JobId, NodeName, PoolName, Start, State, Time, Wait};

use super::{
    Cluster, demands::Demands, feed::Proposals, lanes::Visibility, outbox::Outbox, preemptions,
};
use crate::job::Job;

/// A preview saves a commit, which matters only to a small turn: in a larger one, the jobs share its cost.
const MOST_PREVIEWED: usize = 16;

/// Before a commit.
impl Cluster {
    /// When there will next be something to settle.
    pub(crate) fn wake_at(&self) -> Option<Time> {
        let times = [
            (self.has_arrivals() || self.remote_jobs.any_invited()).then_some(Time(0)),
            self.jobs.wake_at(),
            self.lanes.wake_at(),
            self.health.wake_at(),
            self.refusals.wake_at(),
            self.slurm_pools.wake_at(),
        ];
        times.into_iter().flatten().min()
    }

    /// Moves on every job that was touched or whose time has come, and then the lanes.
    ///
    /// 1. Timers come first, since each may unsettle more jobs.
    /// 2. Nodes are counted before any job is settled, since a job gives up vacant slots on an overfull one.
    /// 3. Jobs are settled until none is left, since one that ends unsettles those that come after it.
    /// 4. Only then are the lanes balanced, once for all the jobs that have joined or left them, and
    ///    with all that those have taken of their ResourceQuotas.
    pub(crate) fn settle(&mut self, now: Time) {
        self.heed_timers(now);
        self.crowding.count(&self.jobs, &self.inventory);
        let mut settled = Vec::new();
        while let Some(id) = self.jobs.pop_unsettled() {
            self.dependents.follow(id, &mut self.jobs);
            self.settle_job(id, now);
            self.follow_job(id, now);
            settled.push(id);
        }
        self.jobs.mark_uncommitted(self.prefetch.find_edges());
        let moved = self.lanes.balance(&mut self.headrooms, now);
        for id in moved.into_iter().chain(settled) {
            self.show_or_hide(id, now);
        }
    }

    fn heed_timers(&mut self, now: Time) {
        while let Some(node) = self.health.next_expired(now) {
            self.review_avoidance(node);
        }
        self.jobs.mark_uncommitted(self.refusals.take_due(now));
        self.slurm_pools.stir_probes(&mut self.jobs, now);
        self.jobs.unsettle_due(now);
    }

    /// Tells a job what only the cluster knows, and settles it.
    fn settle_job(&mut self, id: JobId, now: Time) {
        let Some(open) = self.jobs.get_mut(id) else {
            return;
        };
        let (job, world) = (&mut open.job, self.inventory.world(now));
        if let Some(reason) = self.accounts.outgrowth(job, &open.charged, world) {
            job.stop_for_outgrowing(reason, now);
        }
        let (serials, placed_at) = (job.record.serials, job.record.status.assumed_at);
        if let Some(at) = placed_at.and_then(|at| self.starts.last_ahead_of(at)) {
            job.excuse_delay_until(at);
        }
        job.give_way(self.crowding.excesses());
        job.settle(world);
        if self.origins.expel_from(job) {
            job.settle(world);
        }
        if let Some(placed_at) = placed_at.filter(|_| job.has_made_progress_at(now)) {
            self.starts
                .note(placed_at, now, world.timing.assume_timeout);
        }
        let assignments = job.slots.iter().map(|slot| &slot.assignment);
        let adopted = assignments.filter(|assignment| assignment.serial >= serials);
        for node in adopted.filter_map(|at| world.nodes.get(&at.node)) {
            self.feeds.disturb(&node.pool, &node.name);
        }
    }

    /// Brings the other parts in line with a job that has been settled.
    fn follow_job(&mut self, id: JobId, now: Time) {
        let Some(open) = self.jobs.get_mut(id) else {
            return;
        };
        let world = self.inventory.world(now);
        self.submitted.follow(open, &mut self.prefetch);
        self.lanes.follow(&open.job, &mut open.membership, now);
        self.headrooms.follow(&open.job);
        (self.accounts).follow(
            &open.job,
            &mut open.charged,
            &self.inventory,
            &mut self.feeds,
            now,
        );
        if open.job.open_dependencies().next().is_none() {
            self.dependents.remove(id);
        }
        let (has_ended, wake_at) = (open.job.state().is_finished(), open.job.wake_at(world));
        self.jobs.set_timer(id, wake_at);
        if has_ended {
            self.jobs.unsettle(self.dependents.release(id));
        }
    }

    /// Dispatches a job that is in its lane's window, and withdraws one that is behind it.
    fn show_or_hide(&mut self, id: JobId, now: Time) {
        let Some(open) = self.jobs.get_mut(id) else {
            return;
        };
        match self.lanes.visibility(&open.membership) {
            Some(Visibility::InWindow { .. }) => open.job.dispatch(now),
            Some(Visibility::Behind(cause, reason, line)) => {
                open.job.wait_behind(cause, reason, line, now)
            }
            None => {}
        }
        self.learning.revise(&mut open.job, now);
        self.jobs.mark_uncommitted([id]);
        for (pool, wait) in self.slurm_pools.refusals(id, &mut self.jobs, now) {
            self.hear(&pool, wait, now);
        }
    }

    /// If a few jobs have changed and one has just been dispatched, lets matchers hear of that before
    /// it is committed, so that one commit may do for its placement too. Returns whether it did.
    pub(crate) fn preview(&mut self, now: Time) -> bool {
        self.settle(now);
        let is_dispatched = |&id: &JobId| {
            let step = self
                .jobs
                .job(id)
                .and_then(|job| job.journal.transitions.last());
            step.is_some_and(|step| step.to == State::Dispatched)
        };
        let changed = self.jobs.uncommitted();
        if changed.len() > MOST_PREVIEWED || !changed.iter().any(is_dispatched) {
            return false;
        }
        for id in changed.clone() {
            self.update_demands(id, now);
        }
        true
    }

    /// Takes the proposals that still hold. The matcher is told the truth about the rest.
    pub(crate) fn accept(&mut self, pool: &PoolName, proposals: Proposals, now: Time) {
        self.settle(now);
        let mut named = Vec::new();
        for preemption in proposals.preemptions {
            named.extend(
                preemption
                    .victims
                    .iter()
                    .map(|it| it.job)
                    .chain([preemption.job]),
            );
            // A victim that has changed is taken all the same, or it could escape by changing often.
            if !self.feeds.is_stale(pool, preemption.job, &[]) {
                preemptions::stop_victims(&preemption, &mut self.jobs, now);
            }
            preemptions::hurry_leavers(&preemption, &mut self.jobs);
        }
        for start in proposals.starts {
            named.push(start.job);
            if !self.feeds.is_stale(pool, start.job, &start.placements) {
                self.remote_jobs.hear(start.job, pool, None);
                self.start(pool, start, now);
            }
        }
        // Only now, since this would make a job's other proposals stale.
        self.feeds.retell_jobs(pool, named);
        for wait in proposals.waits {
            self.remote_jobs.hear(wait.job, pool, Some(&wait));
            self.hear(pool, wait, now);
        }
    }

    /// A job is charged as soon as it is placed, so that the next proposal meets what is left.
    fn start(&mut self, pool: &PoolName, start: Start, now: Time) {
        let (id, world) = (start.job, self.inventory.world(now));
        let Some(open) = self.jobs.get_mut(id) else {
            return;
        };
        let job = &mut open.job;
        let is_within_limits = self.accounts.allow(job, &open.charged, pool, &start, world);
        let has_headroom =
            !job.state().is_waiting() || self.lanes.has_quota_for(job, &self.headrooms);
        if is_within_limits && has_headroom && job.accept(pool, start, world) {
            self.lanes.begin_try(job, &mut open.membership);
            self.headrooms.follow(job);
            (self.accounts).follow(
                job,
                &mut open.charged,
                &self.inventory,
                &mut self.feeds,
                now,
            );
            self.jobs.unsettle([id]);
        }
    }

    fn hear(&mut self, pool: &PoolName, wait: Wait, now: Time) {
        let id = wait.job;
        let Some(open) = self.jobs.get_mut(id) else {
            return;
        };
        open.job.hear(pool, wait, now);
        let behind = self.lanes.learn(&open.job, &open.membership);
        self.jobs.unsettle(behind);
        self.jobs.mark_uncommitted([id]);
    }

    /// Call when no matcher is planning a pool.
    pub(crate) fn explain_silence(&mut self, pool: &PoolName) {
        self.jobs.revise_all(usize::MAX, |open| {
            let is_asking = open
                .demands
                .get(pool)
                .is_some_and(|it| !it.wanted.is_empty());
            open.job.hear_silence(pool, is_asking)
        });
        self.remote_jobs.hear_silence(pool);
    }

    /// The jobs to write.
    pub(crate) fn uncommitted(&self) -> Vec<&Job> {
        (self.jobs.uncommitted().iter())
            .filter(|id| !self.refusals.is_resting(**id))
            .filter_map(|&id| self.jobs.job(id))
            .filter(|job| job.has_changes())
            .collect()
    }
}

/// After a commit.
impl Cluster {
    /// Call between a commit and [`Cluster::committed`], for each job that it left out.
    pub(crate) fn set_aside(&mut self, id: JobId, why: &dyn std::fmt::Display, now: Time) {
        if let Some(job) = self.jobs.edit(id) {
            self.refusals.add(job, why, now);
        }
    }

    /// Call once all that was uncommitted is durable.
    pub(crate) fn committed(&mut self, now: Time) -> Outbox {
        for id in self.jobs.take_uncommitted() {
            let Some(job) = self.jobs.job(id) else {
                continue;
            };
            // One that has ended without ever being stored leaves nothing to correct.
            let is_moot = job.record.status.closed && job.journal.stored.is_none();
            if self.refusals.is_resting(id) && !is_moot {
                // It was left out, but the room that its pods have still counts.
                self.update_demands(id, now);
                continue;
            }
            if self.refusals.remove(id) && !is_moot {
                self.jobs.unsettle([id]);
            }
            self.learn_from(id, now);
            self.announce(id, now);
            self.drop_if_closed(id);
        }
        self.learning.begin_watching();
        if !self.has_arrivals() {
            self.origins.clear();
        }
        (self.outgoing).take(|id| self.jobs.job(id).filter(|_| !self.refusals.contains(id)))
    }

    /// Learns about runtimes and nodes from a job's journal, and then empties it.
    fn learn_from(&mut self, id: JobId, now: Time) {
        let Some(open) = self.jobs.get_mut(id) else {
            return;
        };
        self.learning.record(&open.job, now);
        let ends = &open.job.journal.pod_ends;
        let changed = self.health.note(ends, id, self.inventory.nodes(), now);
        open.job.mark_committed();
        changed
            .into_iter()
            .for_each(|node| self.review_avoidance(node));
    }

    /// Call when a node's run of failures has changed.
    fn review_avoidance(&mut self, name: NodeName) {
        let streak = self.health.avoidance(&name);
        let node =
            (self.inventory.nodes().get(&name)).filter(|node| node.avoided != streak.is_some());
        let Some(node) = node.cloned() else {
            return self.mark_dirty(Some(name));
        };
        match streak.map(|it| &it.jobs) {
            Some(jobs) => {
                tracing::warn!(node = %name, ?jobs, "jobs keep failing on a node, so it is used last");
            }
            None => tracing::info!(node = %name, "a node is no longer avoided"),
        }
        self.change_inventory(InventoryChange::PutNode(node));
    }

    /// Has the matchers and the controller told what is new of a job.
    fn announce(&mut self, id: JobId, now: Time) {
        self.update_demands(id, now);
        if let Some(open) = self.jobs.get_mut(id) {
            (self.outgoing).follow(&mut open.job, &mut open.sent, self.inventory.timing());
        }
    }

    fn update_demands(&mut self, id: JobId, now: Time) {
        let Some(open) = self.jobs.get_mut(id) else {
            return;
        };
        let more_behind = match self.lanes.visibility(&open.membership) {
            Some(Visibility::InWindow { more_behind }) => more_behind || self.prefetch.is_edge(id),
            _ => false,
        };
        let mut demands = open.job.demands(more_behind, self.inventory.world(now));
        demands.retain(|(pool, demand)| {
            !(demand.held.is_empty() && self.slurm_pools.bars(pool, &open.job))
        });
        let demands = Demands::from(demands);
        let barred =
            (self.slurm_pools).follow(open, &demands, self.inventory.pools(), &self.learning, now);
        if demands != open.demands {
            self.crowding.move_job(id, &open.demands, &demands);
            self.feeds.retell(id, &open.demands);
            self.feeds.retell(id, &demands);
            open.demands = demands;
        }
        if let Some(namespace) = barred {
            (self.jobs).unsettle_where(|job| job.record.key.namespace == namespace);
        }
    }

    fn drop_if_closed(&mut self, id: JobId) {
        if self
            .jobs
            .job(id)
            .is_some_and(|job| job.record.status.closed)
            && let Some(open) = self.jobs.remove(id)
        {
            self.submitted.remove(&open, &mut self.prefetch);
            // A group's remaining pods may be the start of another job.
            let (is_submitted, report) = (open.job.is_submitted(), open.job.into_report());
            if !is_submitted && Job::is_needed_for(&report, self.inventory.nodes()) {
                self.observe(report);
            }
        }
    }
}
