//! A leader's working copy of one cluster: its open jobs, their line and its inventory. No I/O.
//!
//! Each turn takes in reports and proposals, [settles](Cluster::settle) the jobs that they touched,
//! and offers those [to commit](Cluster::uncommitted). Only [after that](Cluster::committed) is anything
//! said to the controller. If a commit fails, the whole copy is thrown away, and with it the streams
//! to matchers, which may therefore be given a [preview](Cluster::preview).

mod claims;
mod dependencies;
mod feed;
mod headroom;
mod health;
mod inventory;
mod lanes;
mod learning;
mod lines;
mod nodes;
mod origins;
mod outbox;
mod pauses;
mod places;
mod probation;
mod refusals;
mod restore;
mod starts;
mod stocks;
mod submissions;
mod surplus;
mod tenancy;
#[cfg(test)]
mod tests;
mod trial;
mod visitors;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Duration,
};

use rustc_hash::FxHashMap;
use sluice_model::{
    Attempt, Backend, Demand, Interner, JobId, JobSpec, Labels, NodeName, Order, PoolName,
    QueueName, Reason, Report, Resources, Time, WorkloadKey,
};

use self::{
    dependencies::Dependents,
    feed::Feed,
    headroom::Headrooms,
    health::Health,
    inventory::Inventory,
    lanes::{LaneId, Lanes, Place, Standing},
    learning::Learning,
    origins::Origins,
    outbox::Creations,
    places::KeptPlaces,
    refusals::Refusals,
    starts::Starts,
    stocks::Stocks,
    surplus::Surplus,
    visitors::Visitor,
};
pub(crate) use self::{
    feed::Proposals,
    outbox::Outbox,
    trial::{Entrant, Trial},
};
pub use self::{
    health::Streak,
    inventory::{NodeNews, NodeRow, Survey},
    lanes::Kind,
    lines::{Line, Members, Prospect, Times},
    outbox::Creation,
    probation::Probation,
    submissions::job_of,
    visitors::Listing,
};
use crate::{
    fingerprint::Fingerprint,
    job::{Job, Shelf, Timing},
    tenants::{Charge, Ledger},
};

/// Bounds a commit, and so how long it can keep the lease from being renewed.
const MOST_ARRIVALS_PER_TURN: usize = 2048;

/// A job, and what has been derived from it, kept to notice when that changes.
struct Entry {
    job: Job,
    place: Option<Place>,
    /// The lane that it was placed from, until it has started or gone back.
    trying: Option<LaneId>,
    wake_at: Option<Time>,
    demands: Box<[(PoolName, Demand)]>,
    charges: Arc<Vec<Charge>>,
    /// The queue whose backlog counts it, and whether as running.
    tally: Option<(QueueName, bool)>,
    /// The last that was sent, unless it asked for nothing, and its attempt in any case.
    order: Option<Box<Order>>,
    ordered_attempt: Attempt,
    news: Option<Reason>,
    /// The last that was sent, and of which workload.
    progress: Option<(WorkloadKey, Fingerprint)>,
    shelf: Option<Shelf>,
    /// The attempt whose objects have been ordered and not yet seen, and how many pods it has.
    creating: Option<(Attempt, usize)>,
}

impl Entry {
    fn nodes(&self) -> impl Iterator<Item = &NodeName> {
        let held = self.demands.iter().flat_map(|(_, demand)| &demand.held);
        held.map(|placement| &placement.node)
    }

    fn demand_in(&self, pool: &PoolName) -> Option<&Demand> {
        demand_in(&self.demands, pool)
    }

    fn binds(&self) -> usize {
        self.order.as_ref().map_or(0, |order| order.bind.len())
    }
}

fn demand_in<'a>(demands: &'a [(PoolName, Demand)], pool: &PoolName) -> Option<&'a Demand> {
    let found = demands.iter().find(|(shown_in, _)| shown_in == pool);
    found.map(|(_, demand)| demand)
}

pub(crate) struct Cluster {
    timing: Timing,
    inventory: Inventory,
    /// Boxed, since up to half of a map's places are empty.
    jobs: FxHashMap<JobId, Box<Entry>>,
    specs: Interner<JobSpec>,
    labels: Interner<Labels>,
    charges: Interner<Vec<Charge>>,
    by_workload: FxHashMap<WorkloadKey, JobId>,
    by_node: BTreeSet<(NodeName, JobId)>,
    lanes: Lanes,
    learning: Learning,
    pub(crate) stocks: Stocks,
    discards: Vec<Order>,
    parties: BTreeSet<JobId>,
    roamers: BTreeSet<JobId>,
    visitors: FxHashMap<JobId, Visitor>,
    invitations: BTreeMap<JobId, PoolName>,
    /// Pools here that have said that a visitor must wait, until the database has been told.
    passes: Vec<(JobId, PoolName)>,
    ledger: Ledger,
    places: KeptPlaces,
    headrooms: Headrooms,
    starts: Starts,
    creations: Creations,
    health: Health,
    /// By how much each node's pods and slots pass what it offers. It also has the nodes to count again.
    overfull: FxHashMap<NodeName, Resources>,
    refusals: Refusals,
    /// Empty once the term's first reports have their jobs.
    origins: Origins,
    pub(crate) dependents: Dependents,
    timers: BTreeSet<(Time, JobId)>,
    /// Reports of workloads that have no job, each with its order of arrival.
    arrivals: FxHashMap<WorkloadKey, (usize, Report)>,
    unsettled: BTreeSet<JobId>,
    uncommitted: BTreeSet<JobId>,
    feeds: FxHashMap<PoolName, Feed>,
    surpluses: FxHashMap<PoolName, Surplus>,
    /// Since the last survey. Absent for all of them.
    changed_nodes: Option<BTreeSet<NodeName>>,
    surveyed_at: Time,
    unconfirmed_binds: usize,
}

impl Cluster {
    pub(crate) fn new(timing: Timing, window: usize, open_jobs: Vec<Job>) -> Self {
        let mut cluster = Self {
            timing,
            inventory: Inventory::default(),
            jobs: FxHashMap::default(),
            specs: Interner::default(),
            labels: Interner::default(),
            charges: Interner::default(),
            by_workload: FxHashMap::default(),
            by_node: BTreeSet::new(),
            lanes: Lanes::new(window),
            learning: Learning::default(),
            stocks: Stocks::new(window),
            discards: Vec::new(),
            parties: BTreeSet::new(),
            roamers: BTreeSet::new(),
            visitors: FxHashMap::default(),
            invitations: BTreeMap::new(),
            passes: Vec::new(),
            ledger: Ledger::default(),
            places: KeptPlaces::default(),
            headrooms: Headrooms::default(),
            starts: Starts::default(),
            creations: Creations::default(),
            health: Health::default(),
            overfull: FxHashMap::default(),
            refusals: Refusals::default(),
            origins: Origins::default(),
            dependents: Dependents::default(),
            timers: BTreeSet::new(),
            arrivals: FxHashMap::default(),
            unsettled: BTreeSet::new(),
            uncommitted: BTreeSet::new(),
            feeds: FxHashMap::default(),
            surpluses: FxHashMap::default(),
            changed_nodes: None,
            surveyed_at: Time(0),
            unconfirmed_binds: 0,
        };
        for job in open_jobs {
            cluster.origins.remember(&job);
            cluster.insert(job);
        }
        cluster
    }

    fn insert(&mut self, job: Job) {
        let id = job.record.id;
        self.by_workload.insert(job.record.key.clone(), id);
        self.unsettled.insert(id);
        if job.open_dependencies().next().is_some() {
            self.dependents.add(id);
        }
        let trying = job.is_starting().then(|| LaneId::of(&job));
        trying.inspect(|&lane| self.lanes.probations.begin(lane));
        let entry = Entry {
            job,
            place: None,
            trying,
            wake_at: None,
            demands: Box::default(),
            charges: self.charges.share(&Vec::new()),
            tally: None,
            order: None,
            ordered_attempt: Attempt::FIRST,
            news: None,
            progress: None,
            shelf: None,
            creating: None,
        };
        self.jobs.insert(id, Box::new(entry));
        self.index_submitted(id);
    }

    /// For a Kubernetes pool, which exists even while it has no nodes.
    pub(crate) fn add_pool(&mut self, pool: PoolName) {
        self.inventory.pools.insert(pool, Backend::Kubernetes);
    }

    pub(crate) fn observe(&mut self, mut report: Report) {
        report.spec = self.specs.share(&report.spec);
        report.labels = self.labels.share(&report.labels);
        // Decoding leaves room for several.
        report.members = report.members.to_vec();
        let id = self.by_workload.get(&report.key);
        if let Some(entry) = id.and_then(|id| self.jobs.get_mut(id)) {
            entry.job.observe(report);
            self.unsettled.insert(entry.job.record.id);
        } else if let Some(report) = self.observe_objects(report) {
            let earlier = self.arrivals.get(&report.key).map(|arrival| arrival.0);
            let turn = earlier.unwrap_or(self.arrivals.len());
            self.arrivals.insert(report.key.clone(), (turn, report));
        }
    }

    /// The reports that need a new job, oldest first.
    pub(crate) fn take_arrivals(&mut self) -> Vec<Report> {
        let mut arrivals: Vec<_> = mem::take(&mut self.arrivals).into_values().collect();
        arrivals.retain(|(_, report)| Job::is_needed_for(report, &self.inventory.nodes));
        arrivals.sort_unstable_by_key(|(turn, report)| (report.created_at, *turn));
        let mut arrivals = arrivals.into_iter().map(|(_, report)| report);
        let taken = arrivals.by_ref().take(MOST_ARRIVALS_PER_TURN).collect();
        arrivals.for_each(|report| self.observe(report));
        taken
    }

    pub(crate) fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    pub(crate) fn admit(&mut self, id: JobId, mut report: Report, now: Time) {
        self.origins.pass_on(&mut report, now);
        self.insert(Job::new(id, report, now));
    }

    /// Moves on every job that was touched or whose time has come, and then the line.
    pub(crate) fn settle(&mut self, now: Time) {
        self.expire_avoidance(now);
        self.uncommitted.extend(self.refusals.take_due(now));
        self.stir_probes(now);
        let due = self.timers.iter().take_while(|timer| timer.0 <= now);
        self.unsettled.extend(due.map(|timer| timer.1));
        self.count_overfull();
        let mut touched = Vec::new();
        // A job that ends unsettles those that come after it.
        while let Some(id) = self.unsettled.pop_first() {
            self.follow_dependencies(id);
            self.enforce_limits(id, now);
            self.settle_job(id, now);
            self.index_submitted(id);
            self.recharge(id, now);
            touched.push(id);
        }
        self.uncommitted.extend(self.stocks.find_edges());
        let moved = self.lanes.balance(&mut self.headrooms, now);
        for id in moved.into_iter().chain(touched) {
            let Some(entry) = self.jobs.get_mut(&id) else {
                continue;
            };
            match entry.place.and_then(|place| self.lanes.standing(place)) {
                Some(Standing::Window { .. }) => entry.job.dispatch(now),
                Some(Standing::Behind(reason, line)) => entry.job.wait_behind(reason, line, now),
                None => {}
            }
            self.learning.revise(&mut entry.job, now);
            self.uncommitted.insert(id);
            if !self.surpluses.is_empty() {
                self.explain_bars(id, now);
            }
        }
    }

    fn settle_job(&mut self, id: JobId, now: Time) {
        let Some(entry) = self.jobs.get_mut(&id) else {
            return;
        };
        let world = self.inventory.world(&self.timing, now);
        let (serials, placed_at) = (entry.job.record.serials, entry.job.record.status.assumed_at);
        if let Some(at) = placed_at.and_then(|at| self.starts.last_ahead_of(at)) {
            entry.job.excuse_delay_until(at);
        }
        entry.job.give_way(&mut self.overfull);
        entry.job.settle(world);
        if self.origins.expel_from(&mut entry.job) {
            entry.job.settle(world);
        }
        if let Some(placed_at) = placed_at.filter(|_| entry.job.has_made_progress_at(now)) {
            self.starts.note(placed_at, now, self.timing.assume_timeout);
        }
        if let Some(lane) = entry.trying.take_if(|_| !entry.job.is_starting()) {
            self.lanes.end_try(lane, entry.job.start_outcome(), now);
        }
        let assignments = entry.job.slots.iter().map(|slot| &slot.assignment);
        let adopted = assignments.filter(|assignment| assignment.serial >= serials);
        for node in adopted.filter_map(|at| world.nodes.get(&at.node)) {
            let feed = self.feeds.entry(node.pool.clone()).or_default();
            feed.disturbed.insert(node.name.clone());
        }

        if entry.job.open_dependencies().next().is_none() {
            self.dependents.remove(id);
        }
        if entry.job.state().is_finished() {
            self.unsettled.extend(self.dependents.release(id));
        }
        let wake_at = entry.job.wake_at(world);
        if let Some(old) = mem::replace(&mut entry.wake_at, wake_at) {
            self.timers.remove(&(old, id));
        }
        self.timers.extend(wake_at.map(|at| (at, id)));

        let place = Place::of(&entry.job);
        if place != entry.place {
            if let Some(old) = mem::replace(&mut entry.place, place) {
                self.lanes.leave(old);
            }
            if let Some(place) = place {
                self.lanes.join(place, &entry.job);
            }
        }
    }

    pub(crate) fn uncommitted(&self) -> Vec<&Job> {
        let ids = self
            .uncommitted
            .iter()
            .filter(|id| !self.refusals.is_resting(**id));
        let entries = ids.filter_map(|id| self.jobs.get(id));
        let jobs = entries.map(|entry| &entry.job);
        jobs.filter(|job| job.has_changes()).collect()
    }

    /// Call between a commit and [`Cluster::committed`], for each job that it left out.
    pub(crate) fn set_aside(&mut self, id: JobId, why: &dyn std::fmt::Display, now: Time) {
        if let Some(entry) = self.jobs.get_mut(&id) {
            self.refusals.add(&mut entry.job, why, now);
            self.unsettled.insert(id);
        }
    }

    pub(crate) fn jobs_set_aside(&self) -> usize {
        self.refusals.len()
    }

    /// Call once all that was uncommitted is durable.
    pub(crate) fn committed(&mut self, now: Time) -> Outbox {
        let mut outbox = Outbox {
            orders: mem::take(&mut self.discards),
            ..Outbox::default()
        };
        for id in mem::take(&mut self.uncommitted) {
            let Some(mut entry) = self.jobs.remove(&id) else {
                continue;
            };
            // One that has ended without ever being stored leaves nothing to correct.
            let is_moot = entry.job.record.status.closed && entry.job.journal.stored.is_none();
            if self.refusals.is_resting(id) && !is_moot {
                self.update_demands(&mut entry, now);
                self.jobs.insert(id, entry);
                continue;
            }
            if self.refusals.remove(id) && !is_moot {
                self.unsettled.insert(id);
            }
            self.note_pod_ends(&entry.job, now);
            self.learning.record(&entry.job, now);
            entry.job.mark_committed();
            self.update_demands(&mut entry, now);
            self.update_order(&mut entry, &mut outbox);
            self.update_creation(&mut entry);
            if entry.job.record.status.closed {
                self.by_workload.remove(&entry.job.record.key);
                self.roamers.remove(&id);
                // A group's remaining pods may be the start of another job.
                let (is_submitted, report) = (entry.job.is_submitted(), entry.job.into_report());
                if !is_submitted && Job::is_needed_for(&report, &self.inventory.nodes) {
                    self.observe(report);
                }
            } else {
                self.jobs.insert(id, entry);
            }
        }
        self.order_more_creations(&mut outbox);
        self.learning.begin_watching();
        if !self.has_arrivals() {
            self.origins = Origins::default();
        }
        outbox
    }

    /// Absent unless the nodes have changed. It looks at every node, so at most once a second.
    pub(crate) fn take_survey(&mut self, now: Time) -> Option<(Vec<Survey>, NodeNews)> {
        let is_due = self.surveyed_at + Duration::from_secs(1) <= now;
        let any_changed = self.changed_nodes.as_ref().is_none_or(|it| !it.is_empty());
        (is_due && any_changed).then(|| {
            self.surveyed_at = now;
            let changed = self.changed_nodes.replace(BTreeSet::new());
            (
                self.inventory.survey(),
                self.inventory.node_news(changed, &self.health),
            )
        })
    }

    pub(crate) fn remember_probations(&mut self, stored: Vec<(Kind, Probation)>) {
        self.lanes.probations.restore(stored);
    }

    pub(crate) fn take_probation_changes(&mut self) -> Vec<(Kind, Option<Probation>)> {
        self.lanes.probations.take_changes()
    }

    pub(crate) fn jobs_in_memory(&self) -> usize {
        self.jobs.len()
    }

    /// Binds that have been ordered, and not yet seen done.
    pub(crate) fn unconfirmed_binds(&self) -> usize {
        self.unconfirmed_binds
    }

    /// When there will next be something to settle.
    pub(crate) fn wake_at(&self) -> Option<Time> {
        let is_due =
            self.has_arrivals() || !(self.unsettled.is_empty() && self.invitations.is_empty());
        let times = [
            is_due.then_some(Time(0)),
            self.timers.first().map(|timer| timer.0),
            self.lanes.wake_at(),
            self.health.wake_at(),
            self.refusals.wake_at(),
            self.surpluses
                .values()
                .filter_map(|it| it.pauses.wake_at())
                .min(),
        ];
        times.into_iter().flatten().min()
    }
}
