//! A leader's working copy of one pool: its open jobs, their line and its inventory. No I/O.
//!
//! Each turn takes in reports and proposals, [settles](Pool::settle) the jobs that they touched,
//! and offers those [to commit](Pool::uncommitted). Only [after that](Pool::committed) is anything
//! said to the controller or the matcher. If a commit fails, the whole copy is thrown away.

mod inventory;
mod lanes;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    mem,
    time::Duration,
};

use sluice_model::{
    Attempt, Change, Demand, InventoryChange, JobId, NodeName, Notice, Order, Reason, Report,
    Resources, Run, Start, Time, Wait, WorkloadKey,
};

use self::{
    inventory::Inventory,
    lanes::{Lanes, Place, Standing},
};
use crate::job::{Job, Timing, World};

/// A job, and what has been derived from it, kept to notice when that changes.
struct Entry {
    job: Job,
    place: Option<Place>,
    wake_at: Option<Time>,
    demand: Option<Demand>,
    order: Option<Order>,
    news: Option<Reason>,
}

impl Entry {
    fn nodes(&self) -> impl Iterator<Item = &NodeName> {
        let held = self.demand.iter().flat_map(|demand| &demand.held);
        held.map(|placement| &placement.node)
    }

    fn binds(&self) -> usize {
        self.order.as_ref().map_or(0, |order| order.bind.len())
    }
}

/// What the controller is to hear.
#[derive(Default)]
pub(crate) struct Outbox {
    pub(crate) orders: Vec<Order>,
    pub(crate) notices: Vec<Notice>,
}

pub(crate) struct Pool {
    timing: Timing,
    inventory: Inventory,
    jobs: HashMap<JobId, Entry>,
    by_workload: HashMap<WorkloadKey, JobId>,
    by_node: BTreeSet<(NodeName, JobId)>,
    lanes: Lanes,
    timers: BTreeSet<(Time, JobId)>,
    /// Reports of workloads that have no job, each with its order of arrival.
    arrivals: HashMap<WorkloadKey, (usize, Report)>,
    unsettled: BTreeSet<JobId>,
    uncommitted: BTreeSet<JobId>,
    /// What the matcher has not been told.
    untold_inventory: Vec<InventoryChange>,
    untold_jobs: BTreeSet<JobId>,
    /// Nodes that may take less than the matcher believes.
    disturbed: HashSet<NodeName>,
    nodes_changed: bool,
    surveyed_at: Time,
    unconfirmed_binds: usize,
}

impl Pool {
    pub(crate) fn new(timing: Timing, window: usize, open_jobs: Vec<Job>) -> Self {
        let mut pool = Self {
            timing,
            inventory: Inventory::default(),
            jobs: HashMap::new(),
            by_workload: HashMap::new(),
            by_node: BTreeSet::new(),
            lanes: Lanes::new(window),
            timers: BTreeSet::new(),
            arrivals: HashMap::new(),
            unsettled: BTreeSet::new(),
            uncommitted: BTreeSet::new(),
            untold_inventory: Vec::new(),
            untold_jobs: BTreeSet::new(),
            disturbed: HashSet::new(),
            nodes_changed: true,
            surveyed_at: Time(0),
            unconfirmed_binds: 0,
        };
        for job in open_jobs {
            pool.insert(job);
        }
        pool
    }

    fn insert(&mut self, job: Job) {
        let id = job.record.id;
        self.by_workload.insert(job.record.key.clone(), id);
        self.unsettled.insert(id);
        let entry = Entry {
            job,
            place: None,
            wake_at: None,
            demand: None,
            order: None,
            news: None,
        };
        self.jobs.insert(id, entry);
    }

    pub(crate) fn change_inventory(&mut self, change: InventoryChange) {
        let is_node = matches!(
            change,
            InventoryChange::PutNode(_) | InventoryChange::RemoveNode(_)
        );
        self.untold_inventory.push(change.clone());
        let Some(node) = self.inventory.apply(change) else {
            return;
        };
        if is_node {
            self.nodes_changed = true;
            let all = (node.clone(), JobId(i64::MIN))..=(node.clone(), JobId(i64::MAX));
            self.unsettled
                .extend(self.by_node.range(all).map(|on| on.1));
        }
        self.disturbed.insert(node);
    }

    pub(crate) fn observe(&mut self, report: Report) {
        let id = self.by_workload.get(&report.key);
        if let Some(entry) = id.and_then(|id| self.jobs.get_mut(id)) {
            entry.job.observe(report);
            self.unsettled.insert(entry.job.record.id);
        } else {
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
        arrivals.into_iter().map(|(_, report)| report).collect()
    }

    pub(crate) fn admit(&mut self, id: JobId, report: Report, now: Time) {
        self.insert(Job::new(id, report, now));
    }

    /// Takes the proposals that still hold. The matcher is told the truth about the rest.
    pub(crate) fn accept(&mut self, starts: Vec<Start>, waits: Vec<Wait>, now: Time) {
        self.settle(now);
        let world = World {
            now,
            nodes: &self.inventory.nodes,
            timing: &self.timing,
        };
        for start in starts {
            let id = start.job;
            // The proposal was made for a spec or a node that has changed since.
            let is_stale = !self.untold_jobs.insert(id)
                || (start.placements.iter()).any(|at| self.disturbed.contains(&at.node));
            let entry = self.jobs.get_mut(&id).filter(|_| !is_stale);
            if entry.is_some_and(|entry| entry.job.accept(start, world)) {
                self.unsettled.insert(id);
            }
        }
        for wait in waits {
            let Some(entry) = self.jobs.get_mut(&wait.job) else {
                continue;
            };
            if let Some(place) = entry.place {
                self.unsettled.extend(self.lanes.learn(place, &wait.reason));
            }
            self.uncommitted.insert(wait.job);
            entry.job.hear(wait);
        }
    }

    /// Moves on every job that was touched or whose time has come, and then the line.
    pub(crate) fn settle(&mut self, now: Time) {
        let due = self.timers.iter().take_while(|timer| timer.0 <= now);
        self.unsettled.extend(due.map(|timer| timer.1));
        let touched = mem::take(&mut self.unsettled);
        for &id in &touched {
            self.settle_job(id, now);
        }
        for id in self.lanes.balance().into_iter().chain(touched) {
            let Some(entry) = self.jobs.get_mut(&id) else {
                continue;
            };
            match entry.place.and_then(|place| self.lanes.standing(place)) {
                Some(Standing::Window { .. }) => entry.job.dispatch(now),
                Some(Standing::Behind(reason)) => entry.job.wait_behind(reason, now),
                None => {}
            }
            self.uncommitted.insert(id);
        }
    }

    fn settle_job(&mut self, id: JobId, now: Time) {
        let Some(entry) = self.jobs.get_mut(&id) else {
            return;
        };
        let world = World {
            now,
            nodes: &self.inventory.nodes,
            timing: &self.timing,
        };
        let serials = entry.job.record.serials;
        entry.job.settle(world);
        let assignments = entry.job.slots.iter().map(|slot| &slot.assignment);
        let adopted = assignments.filter(|assignment| assignment.serial >= serials);
        self.disturbed.extend(adopted.map(|at| at.node.clone()));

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
                self.lanes.join(place);
            }
        }
    }

    pub(crate) fn uncommitted(&self) -> Vec<&Job> {
        let entries = self.uncommitted.iter().filter_map(|id| self.jobs.get(id));
        let jobs = entries.map(|entry| &entry.job);
        jobs.filter(|job| job.has_changes()).collect()
    }

    /// Call once all that was uncommitted is durable.
    pub(crate) fn committed(&mut self) -> Outbox {
        let mut outbox = Outbox::default();
        for id in mem::take(&mut self.uncommitted) {
            let Some(mut entry) = self.jobs.remove(&id) else {
                continue;
            };
            entry.job.mark_committed();
            self.update_demand(&mut entry);
            self.update_order(&mut entry, &mut outbox);
            if entry.job.record.status.closed {
                self.by_workload.remove(&entry.job.record.key);
                // A group's remaining pods may be the start of another job.
                let report = entry.job.into_report();
                if Job::is_needed_for(&report, &self.inventory.nodes) {
                    self.observe(report);
                }
            } else {
                self.jobs.insert(id, entry);
            }
        }
        outbox
    }

    fn update_demand(&mut self, entry: &mut Entry) {
        let id = entry.job.record.id;
        let standing = entry.place.and_then(|place| self.lanes.standing(place));
        let more_behind = matches!(standing, Some(Standing::Window { more_behind: true }));
        let demand = entry.job.demand(more_behind);
        if demand != entry.demand {
            for node in entry.nodes() {
                self.by_node.remove(&(node.clone(), id));
            }
            entry.demand = demand;
            self.by_node
                .extend(entry.nodes().map(|node| (node.clone(), id)));
            self.untold_jobs.insert(id);
        }
    }

    fn update_order(&mut self, entry: &mut Entry, outbox: &mut Outbox) {
        let order = entry.job.order();
        let is_news = match &entry.order {
            Some(last) => *last != order,
            None => {
                let is_idle = order.bind.is_empty() && order.evict.is_empty() && !order.expire;
                !is_idle || order.run != Run::Untouched || order.attempt > Attempt::FIRST
            }
        };
        if is_news {
            self.unconfirmed_binds = self.unconfirmed_binds - entry.binds() + order.bind.len();
            entry.order = Some(order.clone());
            outbox.orders.push(order);
        }
        if entry.job.news() != entry.news.as_ref() {
            entry.news = entry.job.news().cloned();
            outbox
                .notices
                .extend(entry.news.clone().map(|reason| Notice {
                    key: entry.job.record.key.clone(),
                    reason,
                }));
        }
    }

    pub(crate) fn has_changes(&self) -> bool {
        !(self.untold_inventory.is_empty() && self.untold_jobs.is_empty())
    }

    /// What has been committed since the matcher was last told.
    pub(crate) fn take_changes(&mut self) -> Vec<Change> {
        self.disturbed.clear();
        let inventory = mem::take(&mut self.untold_inventory).into_iter();
        let jobs = mem::take(&mut self.untold_jobs).into_iter().map(|id| {
            let demand = self.jobs.get(&id).and_then(|entry| entry.demand.clone());
            demand.map_or(Change::RemoveJob(id), Change::PutJob)
        });
        inventory.map(Change::Inventory).chain(jobs).collect()
    }

    /// Makes the next changes a snapshot, for a matcher that knows nothing.
    pub(crate) fn retell_everything(&mut self) {
        self.untold_inventory = self.inventory.snapshot().collect();
        let shown = self.jobs.iter().filter(|(_, entry)| entry.demand.is_some());
        self.untold_jobs = shown.map(|(&id, _)| id).collect();
    }

    /// Absent unless the nodes have changed. It looks at every node, so at most once a second.
    pub(crate) fn take_largest_node(&mut self, now: Time) -> Option<Resources> {
        let is_due = self.surveyed_at + Duration::from_secs(1) <= now;
        (is_due && mem::take(&mut self.nodes_changed)).then(|| {
            self.surveyed_at = now;
            self.inventory.largest_node()
        })
    }

    /// Binds that have been ordered, and not yet seen done.
    pub(crate) fn unconfirmed_binds(&self) -> usize {
        self.unconfirmed_binds
    }

    /// When there will next be something to settle.
    pub(crate) fn wake_at(&self) -> Option<Time> {
        let is_due = !self.arrivals.is_empty();
        (is_due.then_some(Time(0))).or_else(|| self.timers.first().map(|timer| timer.0))
    }
}
