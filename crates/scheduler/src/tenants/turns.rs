//! Whose turn is next: a tournament up the tree, replayed only above the queues that changed.

use std::{cmp::Reverse, collections::BTreeSet};

use sluice_model::{JobId, Time};

use super::{PAST_WEIGHT, QueueId, ROOT, Tenants};
use crate::{backlog::Rank, fleet::Fleet};

/// The job that a queue would try next.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Head {
    pub(crate) rank: Rank,
    /// Its queue has a reservation that no change of shares may take away.
    pub(crate) is_promised: bool,
}

/// A queue's standing among its siblings, on behalf of the best job beneath it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct TurnKey {
    borrows: bool,
    priority: Reverse<i32>,
    is_displaced: Reverse<bool>,
    is_promised: Reverse<bool>,
    /// The bits of a float that is not negative, which sort as it does.
    share: u64,
    age: (Time, JobId),
    rank: Rank,
}

#[derive(Debug, Default)]
struct Level {
    children: BTreeSet<TurnKey>,
    own: Option<TurnKey>,
    /// Its entry in its parent's `children`.
    turn_key: Option<TurnKey>,
    /// The share of the pool that has been reserved beneath it in this pass.
    promised: f64,
    /// Jobs wait beneath it, and its guarantee is not all in use.
    is_owed: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Turns {
    levels: Vec<Level>,
    owed: usize,
}

impl Turns {
    pub(crate) fn first(&self) -> Option<Rank> {
        Some(self.levels.get(ROOT)?.children.first()?.rank)
    }

    pub(crate) fn is_any_owed(&self) -> bool {
        self.owed > 0
    }

    /// A modest queue holds nothing and has one job waiting. Its past counts only as much as
    /// others' present, so that it goes ahead of any queue that fills the pool.
    ///
    /// `covers` says whether a queue's guarantee covers a job.
    pub(crate) fn update_turn(
        &mut self,
        (tenants, fleet): (&Tenants, &Fleet),
        queue: QueueId,
        head: Option<Head>,
        is_modest: bool,
        covers: impl Fn(QueueId, JobId) -> bool,
    ) {
        self.grow(tenants);
        let level = &mut self.levels[queue];
        level.own = head.map(|Head { rank, is_promised }| TurnKey {
            borrows: true,
            priority: rank.priority,
            is_displaced: Reverse(rank.is_displaced()),
            is_promised: Reverse(is_promised),
            share: 0,
            age: (rank.submitted_at, rank.job),
            rank,
        });
        let modest = is_modest.then_some(queue);
        for queue in tenants.path(queue) {
            let level = &mut self.levels[queue];
            let discount = if modest == Some(queue) && level.children.is_empty() {
                PAST_WEIGHT
            } else {
                1
            };
            let best = match (level.own, level.children.first()) {
                (Some(own), Some(&child)) => {
                    let share = tenants.own_share(fleet, queue).to_bits();
                    Some(child.min(TurnKey { share, ..own }))
                }
                (own, child) => own.or(child.copied()),
            };
            let new = best.map(|best| TurnKey {
                borrows: best.borrows && !(tenants.has_guarantees && covers(queue, best.rank.job)),
                share: (tenants.share(fleet, queue, level.promised) / f64::from(discount))
                    .to_bits(),
                ..best
            });
            self.owed -= usize::from(level.is_owed);
            level.is_owed = new.is_some() && tenants[queue].has_headroom();
            self.owed += usize::from(level.is_owed);
            let old = std::mem::replace(&mut level.turn_key, new);
            if old != new {
                let siblings = &mut self.levels[tenants[queue].parent].children;
                old.map(|old| siblings.remove(&old));
                siblings.extend(new);
            }
        }
    }

    /// Counts a reservation as if it were running, or with `None` forgets those counted. The
    /// queue must have its turn updated.
    pub(crate) fn promise(&mut self, tenants: &Tenants, queue: QueueId, share: Option<f64>) {
        self.grow(tenants);
        for queue in tenants.path(queue) {
            let promised = &mut self.levels[queue].promised;
            *promised = share.map_or(0.0, |share| *promised + share);
        }
    }

    fn grow(&mut self, tenants: &Tenants) {
        self.levels.resize_with(tenants.all.len(), Level::default);
    }
}
