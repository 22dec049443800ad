//! Keeps up with a pool's nodes and jobs, and plans over them.

mod explain;
mod floors;
mod handover;
mod heirs;
mod job;
mod order;
mod pass;
mod preempt;
mod quota;
mod reach;
mod reserve;
mod residents;
#[cfg(test)]
mod tests;
mod usage;
mod why;
mod why_cells;
mod withheld;

use std::{collections::BTreeSet, ops::ControlFlow, time::Duration};

use rustc_hash::{FxHashMap, FxHashSet};
use sluice_model::{Change, Demand, InventoryChange, JobId, Lifetime, NodeName, Plan, Time};

use crate::{
    Backfill, Settings,
    fleet::{Ending, Fleet, Owner},
    graph::Window,
    place::Ask,
    queue::{ClassId, Epoch, Queue},
    tenants::{Tenants, Turns},
};
use floors::Floors;
use job::{Job, Running, Waiting};
use preempt::{Preemptor, Sequel};
use quota::Earmarks;
use residents::Residents;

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
    queue: Queue,
    tenants: Tenants,
    turns: Turns,
    earmarks: Earmarks,
    floors: Floors,
    preemptor: Preemptor,
    /// Boxed, since up to half of a map's places are empty.
    jobs: FxHashMap<JobId, Box<Job>>,
    residents: Residents,
    /// The waiting jobs that name placeholders, oldest first.
    heirs: BTreeSet<(Time, JobId)>,
    /// What an earlier matcher promised, until a plan takes it up.
    handed_over: Vec<(Time, JobId, Vec<NodeName>)>,
    /// Jobs that were put, and wait for a plan to tell them the time.
    arrivals: Vec<JobId>,
    /// When each running job is planned to end.
    ends: BTreeSet<(Time, JobId)>,
    reserved: FxHashSet<JobId>,
    /// How many waiting jobs another pod's arrival might help.
    sociable: usize,
    /// Advances when a job that could not start might, or a reservation might have to move.
    room: Epoch,
    /// Advances, with `room`, when nodes or pods that never end change.
    lasting: Epoch,
    /// The value of `room` when every waiting job had last been offered a start.
    offered: Option<Epoch>,
    nodes_changed: bool,
    closures_changed: bool,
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
            queue: Queue::new(settings.backfill),
            tenants: Tenants::default(),
            turns: Turns::default(),
            earmarks: Earmarks::default(),
            floors: Floors::default(),
            preemptor: Preemptor::new(&settings),
            jobs: FxHashMap::default(),
            residents: Residents::default(),
            heirs: BTreeSet::new(),
            handed_over: Vec::new(),
            arrivals: Vec::new(),
            ends: BTreeSet::new(),
            reserved: FxHashSet::default(),
            sociable: 0,
            room: Epoch::default(),
            lasting: Epoch::default(),
            offered: None,
            nodes_changed: false,
            closures_changed: false,
            needs_pass: false,
            needs_explaining: false,
        }
    }

    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Inventory(change) => self.apply_inventory(change),
            Change::PutJob(demand) => self.put_job(demand),
            Change::PutUsage(usage) => self.put_usage(&usage),
            Change::PutReservation(terms) => self.closures_changed |= self.fleet.close(terms),
            Change::RemoveReservation(name) => {
                self.closures_changed |= self.fleet.closures.remove(&name)
            }
            Change::KeepPromise(id, start, nodes) => self.handed_over.push((start, id, nodes)),
            Change::RemoveJob(id) => {
                self.drop_floor(id);
                self.stop_waiting(id);
                self.stop_running(id);
                self.jobs.remove(&id);
                self.check_bequests(id);
            }
        }
    }

    /// Proposes what can start at `now`. A job that was proposed wants no more until it is put again.
    pub fn plan(&mut self, now: Time) -> Plan {
        self.advance_to(now);
        let mut starts = Vec::new();
        if std::mem::take(&mut self.needs_pass) {
            self.needs_explaining = true;
            // A start may be just what another job's affinity or spread was waiting for.
            let mut was_idle = false;
            let is_cut_short = loop {
                let before = starts.len();
                let ControlFlow::Continue(sequel) = self.pass(&mut starts) else {
                    break true;
                };
                let is_idle = starts.len() == before;
                let goes_on = match sequel {
                    Sequel::None => !is_idle && self.sociable > 0,
                    Sequel::AfterStarts => !is_idle,
                    Sequel::Now => !(is_idle && was_idle),
                };
                if !goes_on {
                    break false;
                }
                was_idle = is_idle;
            };
            self.needs_pass = is_cut_short;
        }
        self.fleet.forget_departed();
        let reserved = self.reserved.iter();
        let due = reserved.filter_map(|id| Some(self.jobs.get(id)?.reservation()?.start));
        let next_end = self.ends.first().filter(|_| !self.queue.is_idle());
        let times = due.chain(next_end.map(|&(end, _)| end));
        let lapses = [self.fleet.closures.next_end(), self.preemptor.retry_at];
        let times = times.chain(
            lapses
                .into_iter()
                .flatten()
                .filter(|_| !self.queue.is_idle()),
        );
        let wake_at = times.filter(|&time| time > self.now).min();
        Plan {
            starts,
            takeovers: std::mem::take(&mut self.preemptor.takeovers),
            wake_at,
        }
    }

    fn advance_to(&mut self, now: Time) {
        // Windows have the extremes of time to themselves.
        self.now = now.clamp(Time(i64::MIN / 2), Time(i64::MAX / 2));
        self.queue.set_time(self.now);
        self.settle_tenants();
        if (self.preemptor.retry_at.take_if(|at| *at <= self.now)).is_some() {
            self.chances_changed();
        }
        if std::mem::take(&mut self.nodes_changed) {
            self.queue.unpark();
        }
        for id in std::mem::take(&mut self.arrivals) {
            self.admit(id);
        }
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
            InventoryChange::PutNode(node) => self.fleet.set_node(&node.name.clone(), Some(node)),
            InventoryChange::RemoveNode(name) => self.fleet.set_node(&name, None),
            InventoryChange::PutResident(resident) => self.put_resident(resident),
            InventoryChange::RemoveResident(uid) => self.remove_resident(&uid),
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

    /// Keeps whatever the new demand leaves true, above all its reservation.
    fn put_job(&mut self, mut demand: Demand) {
        demand.held.shrink_to_fit();
        let id = demand.id;
        self.drop_floor(id);
        let mut since = demand.started_at;
        let mut ending = None;
        if let Some(job) = self.jobs.get(&id) {
            let old = &job.demand;
            if let Some(running) = job
                .running
                .as_ref()
                .filter(|_| old.attempt == demand.attempt)
            {
                since = since.or(Some(running.since));
                ending = Some(running.ending);
            }
            let is_same_job = (&old.namespace, &old.spec) == (&demand.namespace, &demand.spec);
            let holds_the_same = is_same_job && is_permutation(&old.held, &demand.held);
            let wants_the_same = holds_the_same
                && (old.submitted_at, old.minimum) == (demand.submitted_at, demand.minimum)
                && (&old.wanted, old.admitted) == (&demand.wanted, demand.admitted);
            let has_same_start = job.running.as_ref().map(|running| running.since) == since;
            if !(holds_the_same && has_same_start && is_permutation(&old.leaving, &demand.leaving))
            {
                self.stop_running(id);
            }
            if !wants_the_same {
                self.stop_waiting(id);
            }
        }
        let (running, mut waiting) = match self.jobs.remove(&id) {
            Some(job) => (job.running, job.waiting),
            None => (None, None),
        };
        if let Some(waiting) = &mut waiting {
            waiting.told = None;
            self.needs_explaining = true;
        }
        self.jobs.insert(
            id,
            Box::new(Job {
                queue: self.tenants.id(&demand.spec.queue),
                demand,
                running,
                waiting,
            }),
        );
        if let Some(since) = since {
            self.start_running(id, since, ending);
        }
        self.check_bequests(id);
        self.arrivals.push(id);
    }

    fn admit(&mut self, id: JobId) {
        self.start_running(id, self.now, None);
        self.keep_floor(id);
        let Some(job) = self.jobs.get(&id).filter(|job| job.waiting.is_none()) else {
            return;
        };
        let ask = Ask::new(&job.demand, job.queue, &mut self.fleet);
        if self.seek_floor(id, ask.as_ref()) {
            return;
        }
        let Some((job, ask)) = self.jobs.get_mut(&id).zip(ask) else {
            return;
        };
        let likeness = job::likeness(&job.demand, &ask);
        let class = if job.running.is_some() || job.demand.admitted {
            ClassId::Alone(id)
        } else {
            ClassId::Like(likeness)
        };
        let measures = || job::measures(&job.demand, &ask, &self.fleet, self.estimate);
        self.queue.insert(class, job.member(), measures);
        if !job.demand.spec.inherits.is_empty() {
            self.heirs.insert(job.member());
        }
        self.sociable += usize::from(ask.is_sociable);
        self.needs_pass = true;
        job.waiting = Some(Box::new(Waiting {
            ask,
            likeness,
            class,
            reservation: None,
            is_gathering: false,
            vacancy: None,
            drain: None,
            told: None,
        }));
    }

    /// Puts a hold on the job's held slots, unless they have one.
    fn start_running(&mut self, id: JobId, since: Time, ending: Option<Ending>) {
        let Some(job) = self.jobs.get_mut(&id) else {
            return;
        };
        let demand = &job.demand;
        if job.running.is_some() || demand.held.is_empty() {
            return;
        }
        let roles: FxHashMap<_, _> = (demand.spec.roles.iter())
            .map(|role| (role.id, self.fleet.pod(&role.shape, &demand.namespace)))
            .collect();
        let pods: Vec<_> = (demand.held.chunk_by(|a, b| a == b))
            .filter_map(|like| {
                let count = u32::try_from(like.len()).unwrap_or(u32::MAX);
                let pod = roles.get(&like[0].role)?.clone();
                Some((
                    pod,
                    (self.fleet.vertex(&like[0].node), like[0].cells),
                    count,
                ))
            })
            .collect();
        let ending = match (demand.spec.lifetime, ending) {
            (Lifetime::Open, Some(Ending::GuessedBesideReservation)) => {
                Ending::GuessedBesideReservation
            }
            (Lifetime::Open, _) => Ending::Guessed,
            _ => Ending::Known,
        };
        let since = since.clamp(Time(i64::MIN / 2), Time(i64::MAX / 2));
        let end = job::planned_end(&demand.spec, since, since, self.estimate);
        let hold = (self.fleet).hold(Owner::Job(id), Window::until(end), ending, pods);
        let load = self.fleet.load(self.fleet.claims_of(&hold));
        job.running = Some(Running {
            hold,
            since,
            ending,
        });
        self.enrol(id, &load);
        self.track_end(id, end);
        self.room_changed(end == Time::NEVER);
    }

    fn track_end(&mut self, id: JobId, end: Time) {
        if end != Time::NEVER {
            self.ends.insert((end, id));
        }
    }

    fn replan_end(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id)
            && let Some(running) = &mut job.running
        {
            let end = job::planned_end(&job.demand.spec, running.since, self.now, self.estimate);
            self.fleet.retime(&mut running.hold, Window::until(end));
            self.track_end(id, end);
            self.room_changed(end == Time::NEVER);
        }
    }

    fn stop_running(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id)
            && let Some(running) = job.running.take()
        {
            let queue = job.queue;
            self.preemptor
                .exposed
                .remove(&(job.demand.spec.priority, id));
            self.preemptor.leaving.remove(&id);
            self.charge(
                queue,
                &self.fleet.load(self.fleet.claims_of(&running.hold)),
                -1,
            );
            let end = running.hold.window.end;
            self.ends.remove(&(end, id));
            self.fleet.release(running.hold);
            self.room_changed(end == Time::NEVER);
        }
    }

    fn stop_waiting(&mut self, id: JobId) {
        self.cancel_reservation(id);
        self.drop_earmark(id);
        self.drop_vacancy(id);
        if let Some(job) = self.jobs.get_mut(&id)
            && let Some(waiting) = job.waiting.take()
        {
            self.queue.remove(waiting.class, job.member());
            self.heirs.remove(&job.member());
            self.sociable -= usize::from(waiting.ask.is_sociable);
            self.needs_pass = true;
        }
    }

    fn waiting(&self, id: JobId) -> Option<(&Job, &Waiting)> {
        let job = self.jobs.get(&id)?;
        Some((job, job.waiting.as_deref()?))
    }

    /// Must come before a job is tried on behalf of its class.
    fn mind_labels(&mut self, id: JobId) {
        if let Some((_, waiting)) = self.waiting(id) {
            self.reclass(id, waiting.due_class(&self.fleet));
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
            && let Some(measures) = self.queue.remove(waiting.class, member)
        {
            waiting.class = class;
            self.queue.insert(class, member, || measures);
        }
    }
}

fn is_permutation(ours: &[sluice_model::Placement], theirs: &[sluice_model::Placement]) -> bool {
    fn sorted(slots: &[sluice_model::Placement]) -> Vec<impl Ord> {
        let mut slots: Vec<_> = slots
            .iter()
            .map(|slot| (slot.role, &slot.node, slot.cells))
            .collect();
        slots.sort_unstable();
        slots
    }
    ours == theirs || ours.len() == theirs.len() && sorted(ours) == sorted(theirs)
}
