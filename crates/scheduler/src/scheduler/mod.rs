//! Keeps up with a pool's nodes and jobs, and plans over them.

mod borrowing;
mod breaks;
mod explain;
mod handover;
mod job;
mod learning;
mod lifecycle;
mod min_resources;
mod moves;
mod order;
mod pass;
mod placeholder_owners;
mod preempt;
mod quota;
mod reach;
mod reserve;
mod stalls;
#[cfg(test)]
mod tests;
mod unmanaged_pods;
mod usage;

use std::{collections::BTreeSet, ops::ControlFlow, time::Duration};

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{Change, InventoryChange, JobId, NodeName, Plan, Time};

use crate::{
    Backfill, Settings,
    backlog::{Backlog, ClassId, Epoch},
    fleet::Fleet,
    tenants::{Tenants, Turns},
};
use breaks::Breaks;
use explain::Calibration;
use job::{Job, Waiting};
use learning::Learning;
use min_resources::MinResources;
use preempt::{NextPass, Preemptor};
use quota::QuotaReservations;
use stalls::Stalls;
use unmanaged_pods::UnmanagedPods;

/// Each reservation is looked at again whenever room frees up, so even `conservative` stops here.
const CONSERVATIVE_DEPTH: u32 = 256;

/// Plans one pool. Tell it what changed with [`apply`](Self::apply), then [`plan`](Self::plan).
///
/// Its answers depend only on the calls made to it.
#[derive(Debug)]
pub struct Scheduler {
    backfill: Backfill,
    depth: usize,
    estimate: Duration,
    now: Time,
    fleet: Fleet,
    backlog: Backlog,
    tenants: Tenants,
    turns: Turns,
    quota_reservations: QuotaReservations,
    min_resources: MinResources,
    preemptor: Preemptor,
    breaks: Breaks,
    learning: Learning,
    stalls: Stalls,
    calibration: Calibration,
    /// Every job that holds or wants slots. They are boxed to keep the map's unused capacity small.
    jobs: FxHashMap<JobId, Box<Job>>,
    unmanaged_pods: UnmanagedPods,
    /// The waiting jobs that own placeholders, oldest first.
    placeholder_owners: BTreeSet<(Time, JobId)>,
    /// What an earlier matcher promised, until a plan takes it up.
    handed_over: Vec<(Time, JobId, Vec<NodeName>)>,
    /// Jobs that were put, and wait for a plan to tell them the time.
    arrivals: Vec<JobId>,
    /// When each running job is planned to end.
    ends: BTreeSet<(Time, JobId)>,
    reserved: FxHashSet<JobId>,
    /// How many waiting jobs another pod's arrival might help.
    with_affinity_or_spread: usize,
    /// Advances when a job that could not start might, or a reservation might have to move.
    room: Epoch,
    /// Advances, with `room`, when nodes or pods that never end change.
    lasting: Epoch,
    /// The value of `room` when every waiting job had last been offered a start.
    offered: Option<Epoch>,
    nodes_changed: bool,
    node_reservations_changed: bool,
    needs_pass: bool,
    needs_explaining: bool,
}

impl Scheduler {
    pub fn new(settings: Settings) -> Self {
        let depth = match (settings.backfill, settings.reservation_depth) {
            // Nothing passes the first job that waits, so there is nothing more to protect.
            (Backfill::Fcfs, _) => 1,
            (_, Some(depth)) => depth,
            (Backfill::Conservative, None) => CONSERVATIVE_DEPTH,
            (_, None) => 1,
        };
        Self {
            backfill: settings.backfill,
            depth: depth as usize,
            estimate: settings.default_estimate.max(Duration::from_secs(1)),
            now: Time::default(),
            fleet: Fleet::new(&settings),
            backlog: Backlog::new(settings.backfill),
            tenants: Tenants::default(),
            turns: Turns::default(),
            quota_reservations: QuotaReservations::default(),
            min_resources: MinResources::default(),
            preemptor: Preemptor::new(&settings),
            breaks: Breaks::default(),
            learning: Learning::new(settings.backfill),
            stalls: Stalls::default(),
            calibration: Calibration::default(),
            jobs: FxHashMap::default(),
            unmanaged_pods: UnmanagedPods::default(),
            placeholder_owners: BTreeSet::new(),
            handed_over: Vec::new(),
            arrivals: Vec::new(),
            ends: BTreeSet::new(),
            reserved: FxHashSet::default(),
            with_affinity_or_spread: 0,
            room: Epoch::default(),
            lasting: Epoch::default(),
            offered: None,
            nodes_changed: false,
            node_reservations_changed: false,
            needs_pass: false,
            needs_explaining: false,
        }
    }

    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Inventory(change) => self.apply_inventory(change),
            Change::PutJob(demand) => self.put_job(demand),
            Change::PutUsage(usage) => self.put_usage(&usage),
            Change::PutReservation(spec) => {
                self.node_reservations_changed |= self.fleet.put_node_reservation(spec)
            }
            Change::RemoveReservation(name) => {
                self.node_reservations_changed |= self.fleet.node_reservations.remove(&name)
            }
            Change::KeepPromise(id, start, nodes) => self.handed_over.push((start, id, nodes)),
            Change::RemoveJob(id) => self.remove_job(id),
            Change::PutRunHistory(run_history) => self.learning.put(run_history),
            Change::RemoveRunHistory(namespace, key) => self.learning.remove(&namespace, key),
        }
    }

    /// Proposes what can start at `now`. A job that was proposed wants no more until it is put again.
    pub fn plan(&mut self, now: Time) -> Plan {
        let is_retrying = |id: &JobId| {
            self.jobs
                .get(id)
                .is_some_and(|it| it.demand.retry.is_some())
        };
        let retrying = Vec::from_iter(self.arrivals.iter().copied().filter(is_retrying));
        self.advance_to(now);
        let mut starts = Vec::new();
        if std::mem::take(&mut self.needs_pass) {
            self.needs_explaining = true;
            // A start may be just what another job's affinity or spread was waiting for.
            let mut was_idle = false;
            let is_cut_short = loop {
                let before = starts.len();
                let ControlFlow::Continue(next_pass) = self.pass(&mut starts) else {
                    break true;
                };
                let is_idle = starts.len() == before;
                let goes_on = match next_pass {
                    NextPass::None => !is_idle && self.with_affinity_or_spread > 0,
                    NextPass::AfterStarts => !is_idle,
                    NextPass::Now => !(is_idle && was_idle),
                };
                if !goes_on {
                    break false;
                }
                was_idle = is_idle;
            };
            self.needs_pass = is_cut_short;
            if self.breaks.end_plan(is_cut_short, self.now) {
                self.room_changed(false);
            }
        }
        self.preemptor.clocks.is_new &= self.needs_pass;
        starts.extend(retrying.into_iter().filter_map(|id| self.move_slots(id)));
        self.watch_victims();
        self.fleet.forget_departed();
        let reserved = self.reserved.iter();
        let due = reserved.filter_map(|id| Some(self.jobs.get(id)?.reservation()?.start));
        let next_end = self.ends.first().filter(|_| !self.backlog.is_idle());
        let times = due.chain(next_end.map(|&(end, _)| end));
        let lapses = [
            self.fleet.node_reservations.next_end(),
            self.preemptor.wake_at(),
        ];
        let times = times.chain(
            lapses
                .into_iter()
                .flatten()
                .filter(|_| !self.backlog.is_idle()),
        );
        let wake_at = times.filter(|&time| time > self.now).min();
        Plan {
            starts,
            preemptions: std::mem::take(&mut self.preemptor.preemptions),
            wake_at,
        }
    }

    fn advance_to(&mut self, now: Time) {
        self.now = plannable(now);
        self.backlog.set_time(self.now);
        self.refresh_tenants();
        if self.preemptor.wakes(self.now) {
            self.chances_changed();
        }
        if std::mem::take(&mut self.nodes_changed) {
            self.backlog.unpark();
        }
        self.revise_forecasts();
        for id in std::mem::take(&mut self.arrivals) {
            self.finish_arrival(id);
        }
        self.forget_news();
        while let Some(&(end, id)) = self.ends.first()
            && end <= self.now
        {
            self.ends.pop_first();
            self.replan_end(id);
        }
        self.slide_overdue_reservations();
        self.keep_promises();
    }

    fn room_changed(&mut self, is_lasting: bool) {
        self.room.advance();
        if is_lasting {
            self.lasting.advance();
        }
        self.needs_pass = true;
    }

    fn chances_changed(&mut self) {
        self.preemptor.chances.advance();
        self.needs_pass = true;
    }

    fn apply_inventory(&mut self, change: InventoryChange) {
        let is_node = matches!(
            change,
            InventoryChange::PutNode(_) | InventoryChange::RemoveNode(_)
        );
        let is_namespace = matches!(
            change,
            InventoryChange::PutNamespace(..) | InventoryChange::RemoveNamespace(_)
        );
        let changed = match change {
            InventoryChange::PutHeadroom(..) => false,
            InventoryChange::PutNode(node) => self.fleet.set_node(&node.name.clone(), Some(node)),
            InventoryChange::RemoveNode(name) => self.fleet.set_node(&name, None),
            InventoryChange::PutUnmanagedPod(unmanaged_pod) => {
                self.put_unmanaged_pod(unmanaged_pod)
            }
            InventoryChange::RemoveUnmanagedPod(uid) => self.remove_unmanaged_pod(&uid),
            InventoryChange::PutNamespace(name, labels) => {
                self.fleet.set_namespace(name, Some(labels))
            }
            InventoryChange::RemoveNamespace(name) => self.fleet.set_namespace(name, None),
            InventoryChange::PutBudget(budget) => {
                self.preemptor.budgets.put(budget);
                return self.chances_changed();
            }
            InventoryChange::RemoveBudget(namespace, name) => {
                self.preemptor.budgets.remove(&namespace, &name);
                return self.chances_changed();
            }
            InventoryChange::PutQueue(spec) => {
                return self.tenants.define(&spec.name.clone(), Some(spec));
            }
            InventoryChange::RemoveQueue(name) => return self.tenants.define(&name, None),
        };
        if changed {
            // A namespace's labels decide whether a gang's anti-affinity selects the gang itself.
            self.nodes_changed |= is_node || is_namespace;
            self.room_changed(true);
        }
    }

    fn waiting(&self, id: JobId) -> Option<(&Job, &Waiting)> {
        let job = self.jobs.get(&id)?;
        Some((job, job.waiting.as_deref()?))
    }

    /// The time up to which the job's room must be free, if it starts now.
    fn latest_end(&self, job: &Job) -> Time {
        job.hold_time(self.estimate).latest_end(self.now)
    }

    /// Moves a job to another class if other pods' anti-affinity now tells it from the rest. Call
    /// it before the job is tried on behalf of its class.
    fn mind_labels(&mut self, id: JobId) {
        if let Some((job, waiting)) = self.waiting(id) {
            self.reclass(id, waiting.due_class(&self.fleet, self.shares_a_stall(job)));
        }
    }

    fn reclass(&mut self, id: JobId, class: ClassId) {
        let Some(job) = self.jobs.get_mut(&id) else {
            return;
        };
        let member = job.member();
        if let Some(waiting) = job
            .waiting
            .as_mut()
            .filter(|waiting| waiting.class != class)
            && let Some(measures) = self.backlog.remove(waiting.class, member)
        {
            waiting.class = class;
            self.backlog.insert(class, member, || measures);
        }
    }
}

/// Keeps a time off the least and greatest values, which a window uses for "begun" and "never".
fn plannable(time: Time) -> Time {
    time.clamp(Time(i64::MIN / 2), Time(i64::MAX / 2))
}
