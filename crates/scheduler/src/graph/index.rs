//! Which vertices have at least so much of a resource at or beneath them.

use super::{Filter, Set, VertexId};

/// Past this many, new amounts are rounded down to four binary digits. That bounds the index
/// however varied the requests are, at the price of a few candidates that prove too small.
const EXACT_THRESHOLDS: usize = 96;

/// One set for each amount that has been asked about, in rising order.
#[derive(Debug, Default)]
pub(super) struct Thresholds {
    amounts: Vec<u64>,
    sets: Vec<Set>,
}

impl Thresholds {
    /// Includes every vertex with `amount`. Absent if nothing so small was ever watched.
    pub(super) fn at_least(&self, amount: u64) -> Option<&Set> {
        let above = self.amounts.partition_point(|&ours| ours <= amount);
        self.sets.get(above.checked_sub(1)?)
    }

    /// `has` says whether one of `vertices` has an amount.
    pub(super) fn watch(
        &mut self,
        mut amount: u64,
        vertices: usize,
        has: impl Fn(VertexId, u64) -> bool,
    ) {
        if self.amounts.len() >= EXACT_THRESHOLDS {
            let dropped = amount.max(1).ilog2().saturating_sub(3);
            amount = amount >> dropped << dropped;
        }
        let Err(at) = self.amounts.binary_search(&amount) else {
            return;
        };
        let mut members = self.sets.get(at).cloned().unwrap_or_default();
        let has = |&vertex: &VertexId| has(vertex, amount);
        match at.checked_sub(1) {
            Some(below) => {
                let between = Filter::of(&self.sets[below]).without(self.sets.get(at));
                members.extend(between.into_iter().filter(has));
            }
            None => {
                let is_known = |vertex| self.sets.first().is_some_and(|set| set.contains(vertex));
                members.extend(
                    (0..vertices)
                        .filter(|&vertex| !is_known(vertex))
                        .filter(has),
                );
            }
        }
        self.amounts.insert(at, amount);
        self.sets.insert(at, members);
    }

    pub(super) fn update(&mut self, vertex: VertexId, old: i128, new: i128) {
        let (low, high) = (old.min(new), old.max(new));
        if self
            .amounts
            .last()
            .is_none_or(|&top| i128::from(top) <= low)
        {
            return;
        }
        let first = self.amounts.partition_point(|&a| i128::from(a) <= low);
        for (&amount, set) in self.amounts[first..].iter().zip(&mut self.sets[first..]) {
            if i128::from(amount) > high {
                break;
            }
            set.set(vertex, new > old);
        }
    }
}
