//! What each pool's matcher has yet to hear, and what becomes of its answers.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use rustc_hash::FxHashSet;
use sluice_model::{
    Backend, Change, Demand, InventoryChange, JobId, NodeName, Placement, PoolName, Preemption,
    QueueName, Start, State, Time, Wait,
};

use super::{
    Cluster, Entry, demand_in,
    lanes::Standing,
    surplus::{BRIEF, is_brief},
    tenancy::tenancy_changes,
};
use crate::{job::Job, tenants::Charge};

/// With more, a second commit costs each of them little.
const MOST_PREVIEWED: usize = 16;

/// A matcher's answer.
#[derive(Default)]
pub(crate) struct Proposals {
    pub(crate) starts: Vec<Start>,
    pub(crate) preemptions: Vec<Preemption>,
    pub(crate) waits: Vec<Wait>,
}

#[derive(Default)]
pub(super) struct Feed {
    changes: Vec<Change>,
    pub(super) usage: BTreeSet<QueueName>,
    pub(super) jobs: BTreeSet<JobId>,
    /// For a new matcher, once it has heard of their jobs.
    promises: Vec<Change>,
    /// Nodes that may take less than the matcher believes.
    pub(super) disturbed: FxHashSet<NodeName>,
    /// Whether a rule that any proposal may depend on has changed.
    rules_changed: bool,
}

impl Feed {
    pub(super) fn push(&mut self, change: Change) {
        match &change {
            Change::Inventory(InventoryChange::PutNode(it)) => {
                self.disturbed.insert(it.name.clone());
            }
            Change::Inventory(InventoryChange::PutUnmanagedPod(it)) => {
                self.disturbed.insert(it.node.clone());
            }
            Change::PutReservation(_) => self.rules_changed = true,
            _ => {}
        }
        self.changes.push(change);
    }

    /// Whether a proposal was made for a job, a node or a rule that has changed since.
    fn is_stale(&self, job: JobId, slots: &[Placement]) -> bool {
        self.rules_changed
            || self.jobs.contains(&job)
            || slots.iter().any(|at| self.disturbed.contains(&at.node))
    }
}

/// A job reaches a Slurm pool only by naming it.
fn asks_of(job: &Job, pool: &PoolName) -> bool {
    job.state() == State::Dispatched && job.record.spec.pools.contains(pool)
}

impl Cluster {
    pub(crate) fn pools(&self) -> impl Iterator<Item = &PoolName> {
        self.inventory.pools.keys()
    }

    pub(crate) fn has_changes(&self, pool: &PoolName) -> bool {
        let feed = self.feeds.get(pool);
        feed.is_some_and(|feed| {
            !(feed.changes.is_empty() && feed.usage.is_empty() && feed.jobs.is_empty())
        })
    }

    /// If a few jobs have changed and one has just been dispatched, lets matchers hear of that before
    /// it is committed, so that one commit may do for its placement too. Returns whether it did.
    pub(crate) fn preview(&mut self, now: Time) -> bool {
        self.settle(now);
        let is_dispatched = |id| {
            let step = (self.jobs.get(id)).and_then(|it| it.job.journal.transitions.last());
            step.is_some_and(|step| step.to == State::Dispatched)
        };
        if self.uncommitted.len() > MOST_PREVIEWED || !self.uncommitted.iter().any(is_dispatched) {
            return false;
        }
        for id in self.uncommitted.clone() {
            if let Some(mut entry) = self.jobs.remove(&id) {
                self.update_demands(&mut entry, now);
                self.jobs.insert(id, entry);
            }
        }
        true
    }

    /// What has changed since the pool's matcher was last told.
    pub(crate) fn take_changes(&mut self, pool: &PoolName) -> Vec<Change> {
        let mut feed = self.feeds.get_mut(pool).map(mem::take).unwrap_or_default();
        let surplus = self.surpluses.get_mut(pool);
        let news = surplus.and_then(|it| it.news(&feed.changes, &self.inventory));
        feed.changes.extend(news);
        let jobs = feed.jobs.into_iter().map(|id| {
            let demand = self.jobs.get(&id).and_then(|entry| entry.demand_in(pool));
            demand
                .or_else(|| self.visitors.get(&id)?.demand_in(pool))
                .cloned()
                .map_or(Change::RemoveJob(id), Change::PutJob)
        });
        let usage = feed
            .usage
            .iter()
            .map(|queue| Change::PutUsage(self.ledger.unseen_in(pool, queue)));
        feed.changes
            .into_iter()
            .chain(usage)
            .chain(jobs)
            .chain(feed.promises)
            .collect()
    }

    /// Makes the pool's next changes a snapshot, for a matcher that knows nothing.
    pub(crate) fn retell_everything(&mut self, pool: &PoolName) {
        let feed = self.feeds.entry(pool.clone()).or_default();
        feed.changes = tenancy_changes(None, &self.inventory.tenancy);
        feed.changes.extend(
            self.inventory
                .snapshot(pool)
                .into_iter()
                .map(Change::Inventory),
        );
        feed.changes.extend(self.learning.snapshot(|_| true));
        feed.usage = self.inventory.tenancy.queues.keys().cloned().collect();
        let shown = self.jobs.iter().map(|(&id, entry)| (id, &**entry));
        let shown = shown.filter(|(_, entry)| entry.demand_in(pool).is_some());
        let promise = |(id, entry): (JobId, &Entry)| {
            let status = &entry.job.record.status;
            let promise = status
                .promise
                .clone()
                .filter(|_| status.pool.as_ref() == Some(pool))?;
            Some((status.reserved_from()?, id, promise.nodes))
        };
        let mut promises: Vec<_> = shown.clone().filter_map(promise).collect();
        promises.sort_unstable();
        feed.promises = promises
            .into_iter()
            .map(|(start, id, nodes)| Change::KeepPromise(id, start, nodes))
            .collect();
        feed.jobs = shown.map(|(id, _)| id).collect();
        feed.jobs.extend(self.visitors.keys());
    }

    pub(crate) fn explain_silence(&mut self, pool: &PoolName) {
        for (id, entry) in &mut self.jobs {
            let is_asking = entry
                .demand_in(pool)
                .is_some_and(|it| !it.wanted.is_empty());
            if entry.job.hear_silence(pool, is_asking) {
                self.uncommitted.insert(*id);
            }
        }
        for (&id, visitor) in &self.visitors {
            self.passes
                .extend(visitor.awaits(pool).then(|| (id, pool.clone())));
        }
    }

    /// How much each pool's matcher has to keep in mind.
    pub(crate) fn loads(&self) -> BTreeMap<PoolName, u64> {
        let nodes = self.inventory.nodes.values().map(|node| &node.pool);
        let jobs = self
            .jobs
            .values()
            .flat_map(|entry| &entry.demands)
            .map(|(pool, _)| pool);
        let mut loads = BTreeMap::new();
        for pool in self.pools().chain(nodes).chain(jobs) {
            *loads.entry(pool.clone()).or_default() += 1;
        }
        loads
    }

    pub(super) fn update_demands(&mut self, entry: &mut Entry, now: Time) {
        let id = entry.job.record.id;
        let standing = entry.place.and_then(|place| self.lanes.standing(place));
        let more_behind = match standing {
            Some(Standing::Window { more_behind }) => more_behind || self.stocks.is_edge(id),
            _ => false,
        };
        let mut demands = (entry.job).demands(more_behind, self.inventory.world(&self.timing, now));
        demands.retain(|(pool, demand)| {
            let is_barred = (self.surpluses.get(pool)).is_some_and(|it| it.pauses.bars(&entry.job));
            !(is_barred && demand.held.is_empty())
        });
        let demands = demands.into_boxed_slice();
        self.follow_surpluses(entry, &demands, now);
        if demands == entry.demands {
            return;
        }
        for node in entry.nodes() {
            self.by_node.remove(&(node.clone(), id));
        }
        let before = mem::replace(&mut entry.demands, demands);
        self.by_node
            .extend(entry.nodes().map(|node| (node.clone(), id)));
        for (pool, _) in before.iter().chain(&entry.demands) {
            self.feeds.entry(pool.clone()).or_default().jobs.insert(id);
        }
    }

    fn follow_surpluses(&mut self, entry: &Entry, demands: &[(PoolName, Demand)], now: Time) {
        let job = &entry.job;
        for (pool, _) in entry.demands.iter().chain(demands) {
            if self.inventory.pools.get(pool) == Some(&Backend::Slurm) {
                let is_brief = is_brief(job, || self.learning.ends_within(job, BRIEF, now));
                let surplus = self.surpluses.entry(pool.clone()).or_default();
                let namespace = &job.record.key.namespace;
                let bar = surplus.pauses.bar(namespace);
                surplus.follow(job, demand_in(demands, pool), is_brief, now);
                if surplus.pauses.bar(namespace) != bar {
                    let inside = self
                        .jobs
                        .iter()
                        .filter(|it| it.1.job.record.key.namespace == *namespace);
                    self.unsettled.extend(inside.map(|(id, _)| id));
                }
            }
        }
    }

    /// Takes the proposals that still hold. The matcher is told the truth about the rest.
    pub(crate) fn accept(&mut self, pool: &PoolName, proposals: Proposals, now: Time) {
        self.settle(now);
        let mut feed = self.feeds.remove(pool).unwrap_or_default();
        let mut named = Vec::new();
        for preemption in proposals.preemptions {
            let jobs = preemption
                .victims
                .iter()
                .map(|it| it.job)
                .chain([preemption.job]);
            named.extend(jobs);
            // A victim that has changed is taken all the same, or it could escape by changing often.
            if !feed.is_stale(preemption.job, &[]) {
                self.take_over(&preemption, now);
            }
            self.hurry(&preemption);
        }
        for start in proposals.starts {
            named.push(start.job);
            if !feed.is_stale(start.job, &start.placements) {
                self.consider_visitor(start.job, pool, None);
                self.start(pool, start, now);
            }
        }
        feed.jobs.extend(named);
        self.feeds.insert(pool.clone(), feed);
        for wait in proposals.waits {
            self.consider_visitor(wait.job, pool, Some(&wait));
            self.hear(pool, wait, now);
        }
    }

    fn hear(&mut self, pool: &PoolName, wait: Wait, now: Time) {
        let Some(entry) = self.jobs.get_mut(&wait.job) else {
            return;
        };
        self.uncommitted.insert(wait.job);
        entry.job.hear(pool, wait, now);
        if let Some((place, reason)) = entry.place.zip(entry.job.news()) {
            let is_promised = entry.job.record.status.promise.is_some();
            (self.unsettled).extend(self.lanes.learn(place, reason, is_promised));
        }
    }

    /// Stirs the newest job of each barred namespace that needs a probe, which then becomes it.
    pub(super) fn stir_probes(&mut self, now: Time) {
        for (pool, surplus) in &mut self.surpluses {
            for namespace in surplus.pauses.take_due(now) {
                let jobs = self.jobs.values().map(|entry| &entry.job);
                let asking =
                    jobs.filter(|it| it.record.key.namespace == namespace && asks_of(it, pool));
                self.unsettled.extend(asking.map(|job| job.record.id).max());
            }
        }
    }

    /// Answers for the matchers that are not shown a job, because their pools bar its namespace.
    pub(super) fn explain_bars(&mut self, id: JobId, now: Time) {
        let Some(job) = self.jobs.get(&id).map(|entry| &entry.job) else {
            return;
        };
        let (namespace, mut barring) = (&job.record.key.namespace, Vec::new());
        for (pool, surplus) in self.surpluses.iter_mut().filter(|it| asks_of(job, it.0)) {
            self.unsettled
                .extend(surplus.pauses.offer(namespace, id, now));
            barring.extend(
                surplus
                    .pauses
                    .obstacle(job, pool)
                    .map(|it| (pool.clone(), it)),
            );
        }
        for (pool, reason) in barring {
            let wait = Wait {
                job: id,
                reason,
                estimated_start: None,
                start_by: None,
                is_promised: false,
                promise: None,
            };
            self.hear(&pool, wait, now);
        }
    }

    fn start(&mut self, pool: &PoolName, start: Start, now: Time) {
        let (id, world) = (start.job, self.inventory.world(&self.timing, now));
        let Some(Entry {
            job,
            charges,
            place,
            trying,
            ..
        }) = self.jobs.get_mut(&id).map(Box::as_mut)
        else {
            return;
        };
        let spec = &job.record.spec;
        let is_within_limits = world.tenancy.limited(&spec.queue).next().is_none() || {
            // Only the matcher knows which kept places a job inherits or overrides, so it counts those.
            let is_related = |place: &&Charge| {
                world.tenancy.limited(&place.account.queue).any(|above| {
                    world
                        .tenancy
                        .limited(&spec.queue)
                        .any(|it| it.name == above.name)
                })
            };
            let old = charges
                .iter()
                .chain(self.places.charges_in(pool).filter(is_related));
            let (old, new): (Vec<_>, _) =
                (old.cloned().collect(), job.charges(Some(&start), world));
            self.ledger.allows(&old, &new, world.tenancy)
        };
        let has_headroom =
            !job.state().is_waiting() || self.lanes.has_quota_for(job, &self.headrooms);
        if is_within_limits && has_headroom && job.accept(pool, start, world) {
            if let Some(place) = place.filter(|_| trying.is_none() && job.is_starting()) {
                *trying = Some(place.lane);
                self.lanes.probations.begin(place.lane);
            }
            self.unsettled.insert(id);
            self.recharge(id, now);
        }
    }

    /// Cuts the grace of pods that are stopping already. That stops nobody, so it cannot be stale.
    fn hurry(&mut self, preemption: &Preemption) {
        let preemptor = self
            .jobs
            .get(&preemption.job)
            .and_then(|it| it.job.as_preemptor(preemption.attempt));
        let Some((preemptor, most_grace)) = preemptor.zip(preemption.most_grace) else {
            return;
        };
        for id in &preemption.hurried {
            if let Some(entry) = self.jobs.get_mut(id) {
                entry.job.hurry(&preemptor, most_grace);
                self.unsettled.insert(*id);
            }
        }
    }

    fn take_over(&mut self, preemption: &Preemption, now: Time) {
        let job = |id| self.jobs.get(id).map(|entry| &entry.job);
        let preemptor = job(&preemption.job).and_then(|job| job.as_preemptor(preemption.attempt));
        let all_can =
            (preemption.victims.iter()).all(|it| job(&it.job).is_some_and(|job| job.can_yield(it)));
        let Some(preemptor) = preemptor.filter(|_| all_can) else {
            return;
        };
        for victim in &preemption.victims {
            if let Some(entry) = self
                .jobs
                .get_mut(&victim.job)
                .filter(|it| it.job.can_yield(victim))
            {
                entry.job.yield_to(&preemptor, victim, now);
                if let Some(most_grace) = preemption.most_grace {
                    entry.job.hurry(&preemptor, most_grace);
                }
                self.unsettled.insert(victim.job);
            }
        }
    }
}
