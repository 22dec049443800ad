//! The line. Like jobs share a lane, and only the front of each lane is shown to the matcher, so
//! its work is bounded however deep the queue is, and no kind of job can hide another.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap, HashSet},
};

use sluice_model::{JobId, Reason, ReasonCode, Time};

use crate::job::Job;

/// Priority, then age.
type Rank = (Reverse<i32>, Time, JobId);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    lane: u64,
    rank: Rank,
}

impl Place {
    pub(super) fn of(job: &Job) -> Option<Self> {
        let record = &job.record;
        job.is_in_line().then(|| Self {
            lane: record.spec.likeness(),
            rank: (
                Reverse(record.spec.priority),
                record.submitted_at,
                record.id,
            ),
        })
    }
}

/// Whether a matcher has said that no node or quota could ever take a job.
pub(super) fn is_hopeless(reason: &Reason) -> bool {
    matches!(
        reason.code,
        ReasonCode::Unsatisfiable | ReasonCode::OverLimit
    )
}

pub(super) enum Standing<'a> {
    Window { more_behind: bool },
    Behind(&'a Reason),
}

#[derive(Default)]
struct Lane {
    window: BTreeSet<Rank>,
    behind: BTreeSet<Rank>,
    /// The last of the window, while any job is behind it.
    edge: Option<Rank>,
    /// Set while no node or quota could ever take this lane's jobs.
    parked: Option<Reason>,
}

impl Lane {
    fn balance(&mut self, size: usize, moved: &mut Vec<JobId>) {
        while self.window.len() > size
            && let Some(last) = self.window.pop_last()
        {
            self.behind.insert(last);
            moved.push(last.2);
        }
        while let Some(&next) = self.behind.first() {
            if self.window.len() >= size {
                let Some(last) = self.window.last().copied().filter(|&last| next < last) else {
                    break;
                };
                self.window.remove(&last);
                self.behind.insert(last);
                moved.push(last.2);
            }
            self.behind.remove(&next);
            self.window.insert(next);
            moved.push(next.2);
        }
        let edge = self.window.last().copied();
        let edge = edge.filter(|_| !self.behind.is_empty());
        if edge != self.edge {
            moved.extend([self.edge, edge].into_iter().flatten().map(|rank| rank.2));
            self.edge = edge;
        }
    }
}

pub(super) struct Lanes {
    size: usize,
    lanes: HashMap<u64, Lane>,
    unbalanced: HashSet<u64>,
    behind: Reason,
}

impl Lanes {
    pub(super) fn new(size: usize) -> Self {
        let message = format!("at least {size} jobs just like it are ahead");
        Self {
            size,
            lanes: HashMap::new(),
            unbalanced: HashSet::new(),
            behind: Reason::new(ReasonCode::Behind, message),
        }
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// Why a job that joined at this place would not be shown to the matcher.
    pub(super) fn would_wait(&self, place: Place) -> Option<&Reason> {
        let lane = self.lanes.get(&place.lane)?;
        let is_behind = lane.window.len() >= self.size && *lane.window.last()? < place.rank;
        is_behind.then(|| lane.parked.as_ref().unwrap_or(&self.behind))
    }

    pub(super) fn join(&mut self, place: Place) {
        let lane = self.lanes.entry(place.lane).or_default();
        lane.behind.insert(place.rank);
        self.unbalanced.insert(place.lane);
    }

    pub(super) fn leave(&mut self, place: Place) {
        if let Some(lane) = self.lanes.get_mut(&place.lane) {
            lane.window.remove(&place.rank);
            lane.behind.remove(&place.rank);
            self.unbalanced.insert(place.lane);
        }
    }

    /// Refills the windows that changed, and returns the jobs whose standing may have.
    pub(super) fn balance(&mut self) -> Vec<JobId> {
        let mut moved = Vec::new();
        for id in self.unbalanced.drain() {
            if let Some(lane) = self.lanes.get_mut(&id) {
                lane.balance(self.size, &mut moved);
                if lane.window.is_empty() {
                    self.lanes.remove(&id);
                }
            }
        }
        moved
    }

    /// Shares what the matcher said of one job with those that it cannot see, if it holds for
    /// them too. Returns the jobs whose reason changes.
    pub(super) fn learn(&mut self, place: Place, reason: &Reason) -> Vec<JobId> {
        let parked = is_hopeless(reason).then(|| reason.clone());
        let lane = self.lanes.get_mut(&place.lane);
        // A change of figures alone is not worth rewriting a whole lane for.
        let Some(lane) = lane.filter(|lane| lane.parked.is_some() != parked.is_some()) else {
            return Vec::new();
        };
        lane.parked = parked;
        lane.behind.iter().map(|rank| rank.2).collect()
    }

    pub(super) fn standing(&self, place: Place) -> Option<Standing<'_>> {
        let lane = self.lanes.get(&place.lane)?;
        Some(match lane.window.contains(&place.rank) {
            true => Standing::Window {
                more_behind: lane.edge == Some(place.rank),
            },
            false => Standing::Behind(lane.parked.as_ref().unwrap_or(&self.behind)),
        })
    }
}
