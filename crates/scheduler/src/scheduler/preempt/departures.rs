//! The slots whose pods have been told to stop, and when each should be free.

use std::{collections::BTreeMap, time::Duration};

use rustc_hash::FxHashSet;
use sluice_model::{JobId, NodeName, NumaSet, Placement, RoleId, Time};

use super::{Scheduler, victims::Taken};
use crate::{
    fleet::{Booking, Ending, Hold, Owner},
    scheduler::job::Job,
};

/// A slot that is still there this long after its grace period is not counted as coming free.
pub(in crate::scheduler) const PATIENCE: Duration = Duration::from_secs(60);
/// Grace periods are whole seconds, so a smaller gain is only rounding.
const WORTH_HURRYING: Duration = Duration::from_secs(2);

/// One slot whose pod has been told to stop.
#[derive(Debug)]
pub(super) struct Departure {
    slot: Placement,
    since: Time,
    /// By its job's spec. Whoever deleted the pod may have given it longer.
    grace_ends: Time,
    /// When the shorter period that an owner gave it ends.
    cut: Option<Time>,
}

impl Departure {
    pub(super) fn due(&self) -> Time {
        self.grace_ends.min(self.cut.unwrap_or(Time::NEVER))
    }

    pub(super) fn is_stuck(&self, now: Time) -> bool {
        self.due() + PATIENCE <= now
    }

    pub(super) fn is_hurried(&self) -> bool {
        self.cut.is_some()
    }
}

#[derive(Debug, Default)]
pub(in crate::scheduler) struct Departures {
    /// Each job's are in order of slot, and then oldest first.
    by_job: BTreeMap<JobId, Vec<Departure>>,
    /// Where slots have begun to leave since the last pass.
    pub(super) news: FxHashSet<NodeName>,
}

fn key(slot: &Placement) -> (RoleId, &NodeName, NumaSet) {
    (slot.role, &slot.node, slot.numa_nodes)
}

impl Departures {
    /// Follows a job's `leaving`. A slot that was leaving before keeps its times.
    pub(in crate::scheduler) fn follow(&mut self, job: &Job, now: Time) {
        let demand = &job.demand;
        let old = self.by_job.remove(&demand.id).unwrap_or_default();
        if demand.leaving.is_empty() {
            return;
        }
        let mut old = old.into_iter().peekable();
        let mut slots = Vec::from_iter(&demand.leaving);
        slots.sort_unstable_by(|a, b| key(a).cmp(&key(b)));
        let departures = slots.into_iter().map(|slot| {
            while old.next_if(|it| key(&it.slot) < key(slot)).is_some() {}
            let mut it = old.next_if(|it| it.slot == *slot).unwrap_or_else(|| {
                self.news.insert(slot.node.clone());
                Departure {
                    slot: slot.clone(),
                    since: now,
                    grace_ends: now,
                    cut: None,
                }
            });
            it.grace_ends = it.grace_ends.max(it.since + demand.spec.grace);
            it
        });
        let departures = departures.collect();
        self.by_job.insert(demand.id, departures);
    }

    pub(in crate::scheduler) fn forget(&mut self, id: JobId) {
        self.by_job.remove(&id);
    }

    pub(super) fn of(&self, id: JobId) -> &[Departure] {
        self.by_job.get(&id).map_or(&[], Vec::as_slice)
    }

    pub(super) fn any(&self, test: impl Fn(JobId, &Departure) -> bool) -> bool {
        (self.by_job.iter()).any(|(&id, all)| all.iter().any(|it| test(id, it)))
    }

    /// Has the job's pods stop by `end`, and says whether that is news to any of them.
    pub(super) fn hurry(&mut self, id: JobId, end: Time, now: Time) -> bool {
        let mut is_news = false;
        for it in self.by_job.get_mut(&id).into_iter().flatten() {
            if it.cut.is_none() && it.is_stuck(now) {
                // It was given longer than its spec says, for all that is known.
                it.grace_ends = Time::NEVER;
            }
            if it.cut.is_none_or(|cut| end + WORTH_HURRYING < cut) {
                (it.cut, is_news) = (Some(end), true);
            }
        }
        is_news
    }

    /// When the next slot will count as stuck.
    pub(super) fn next_stuck(&self, now: Time) -> Option<Time> {
        let times = self.by_job.values().flatten().map(|it| it.due() + PATIENCE);
        times.filter(|&time| time > now).min()
    }
}

/// The leaving slots, while they are out of their jobs' holds.
#[derive(Default)]
pub(super) struct Gone {
    /// Those that count as free.
    pub(super) freed: Vec<Taken>,
    /// The others keep their room and their quota, and stopping their jobs frees neither.
    pub(super) staying: Vec<(JobId, Hold)>,
    /// Which are which was chosen for one job, and does not hold for the next.
    pub(super) is_recounted: bool,
}

impl Scheduler {
    /// Takes the leaving slots off the fleet, but for those that are stuck.
    pub(super) fn take_leaving(&mut self) -> Gone {
        let now = self.now;
        self.take_leaving_if(|_, it| !it.is_stuck(now))
    }

    /// Changes which of the leaving slots count as free.
    pub(super) fn recount(&mut self, gone: &mut Gone, counts: impl Fn(JobId, &Departure) -> bool) {
        self.bring_back(std::mem::take(gone));
        *gone = self.take_leaving_if(counts);
        gone.is_recounted = true;
    }

    fn take_leaving_if(&mut self, counts: impl Fn(JobId, &Departure) -> bool) -> Gone {
        let (fleet, mut gone) = (&mut self.fleet, Gone::default());
        for (&id, all) in &self.preemptor.departures.by_job {
            let Some(Job {
                running: Some(running),
                demand,
                ..
            }) = self.jobs.get_mut(&id).map(Box::as_mut)
            else {
                continue;
            };
            let (freed, staying): (Vec<_>, Vec<_>) = all.iter().partition(|it| counts(id, it));
            let [freed, staying] = [freed, staying].map(|some| -> Vec<Booking> {
                if some.len() >= demand.held.len() {
                    return fleet.lift_all(&mut running.hold);
                }
                let lifted = some.iter().filter_map(|Departure { slot, .. }| {
                    let (node, role) = (fleet.vertex(&slot.node), demand.spec.role(slot.role)?);
                    fleet.lift_pod(&mut running.hold, (node, slot.numa_nodes), &role.shape)
                });
                lifted.collect()
            });
            if !staying.is_empty() {
                let mut hold = fleet.hold(Owner::Job(id), running.hold.window, Ending::Known, []);
                fleet.put_back(&mut hold, staying);
                gone.staying.push((id, hold));
            }
            if !freed.is_empty() {
                gone.freed.push(Taken {
                    job: id,
                    is_whole: all.len() >= demand.held.len(),
                    has_min_resources: false,
                    bookings: freed,
                });
            }
        }
        (gone.freed.iter()).for_each(|taken| self.account_for(taken, -1));
        gone
    }

    /// Undoes [`Self::take_leaving`].
    pub(super) fn bring_back(&mut self, gone: Gone) {
        (gone.freed.into_iter()).for_each(|taken| self.put_down(taken));
        for (id, hold) in gone.staying {
            match self.jobs.get_mut(&id).and_then(|job| job.running.as_mut()) {
                Some(running) => running.hold.absorb(hold),
                None => self.fleet.release(hold),
            }
        }
    }

    /// Looks at the queues' accounts as they really are, with the leaving slots in them.
    pub(super) fn before_leaving<T>(&mut self, gone: &Gone, look: impl FnOnce(&Self) -> T) -> T {
        (gone.freed.iter()).for_each(|taken| self.account_for(taken, 1));
        let seen = look(self);
        (gone.freed.iter()).for_each(|taken| self.account_for(taken, -1));
        seen
    }
}
