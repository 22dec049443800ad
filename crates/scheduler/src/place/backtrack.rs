//! A last resort for a small gang that filling greedily could not place.
//!
//! Where unlike roles or rules compete for a few nodes, one pod can take the only place of
//! another. Trying the ways in turn finds those fits, and is bounded so that it stays cheap.

use rustc_hash::FxHashSet;
use sluice_model::NumaSet;

use super::{Search, Share, route::Route};

const MOST_PODS: u32 = 16;
/// Pairs of a role and a node with room for it. With more to choose from, greed seldom fails.
const MOST_CHOICES: usize = 64;
const MOST_TRIES: u32 = 2048;

struct Trail {
    /// Each is for one pod.
    choices: Vec<Share>,
    taken: Vec<Share>,
    /// Where order matters, the sets of pods that have been placed in some order.
    seen: FxHashSet<Vec<(usize, usize)>>,
    tries_left: u32,
}

impl Search<'_> {
    /// Room for the gang's minimum, and for what more fits beside that.
    pub(super) fn backtrack(&mut self, route: Route<'_>) -> Option<Vec<Share>> {
        let ask = self.ask;
        if !(2..=MOST_PODS).contains(&ask.minimum) || (ask.parts.len() == 1 && !ask.has_rules) {
            return None;
        }
        let mut trail = Trail {
            choices: self.choices(route)?,
            taken: Vec::new(),
            seen: FxHashSet::default(),
            tries_left: MOST_TRIES,
        };
        let obstacle = self.obstacle;
        let found = self.descend(&mut trail, 0);
        for at in (0..trail.choices.len()).filter(|_| found) {
            while trail.taken.len() < self.limit as usize && self.push(&mut trail, at) {}
        }
        // Placing them once more says which NUMA nodes they get.
        let found = found && self.allows(&trail.taken);
        let shares = self.reset();
        self.obstacle = obstacle;
        found.then_some(shares)
    }

    /// Absent if there are too many, or too few to be enough.
    fn choices(&self, route: Route<'_>) -> Option<Vec<Share>> {
        let (mut choices, mut fits) = (Vec::new(), 0_u32);
        for (part, of) in self.ask.parts.iter().enumerate() {
            let kind = &self.ask.kinds[of.kind];
            let candidates = self.candidates(kind);
            let mut room = 0_u32;
            for node in candidates.fork().and(route.domain).without(route.barred) {
                let here = self.room(kind, node, false);
                room = room.saturating_add(here);
                let (numa_nodes, count) = (NumaSet::default(), 1);
                choices.extend((here > 0).then_some(Share {
                    part,
                    node,
                    numa_nodes,
                    count,
                }));
                if choices.len() > MOST_CHOICES {
                    return None;
                }
            }
            fits = fits.saturating_add(room.min(of.count));
        }
        (fits >= self.ask.minimum).then_some(choices)
    }

    fn descend(&mut self, trail: &mut Trail, from: usize) -> bool {
        if trail.taken.len() >= self.ask.minimum as usize {
            return true;
        }
        // Only affinity and spread depend on which pod comes first.
        let from = if self.ask.has_affinity_or_spread {
            0
        } else {
            from
        };
        for at in from..trail.choices.len() {
            if self.push(trail, at) {
                if (!self.ask.has_affinity_or_spread || trail.is_new()) && self.descend(trail, at) {
                    return true;
                }
                trail.taken.pop();
            }
        }
        false
    }

    fn push(&mut self, trail: &mut Trail, at: usize) -> bool {
        let choice = trail.choices[at];
        let alike = trail.taken.iter().filter(|taken| taken.part == choice.part);
        if trail.tries_left == 0 || alike.count() >= self.ask.parts[choice.part].count as usize {
            return false;
        }
        trail.tries_left -= 1;
        trail.taken.push(choice);
        let is_allowed = self.allows(&trail.taken);
        if !is_allowed {
            trail.taken.pop();
        }
        is_allowed
    }
}

impl Trail {
    fn is_new(&mut self) -> bool {
        let mut pods = Vec::from_iter(self.taken.iter().map(|share| (share.part, share.node)));
        pods.sort_unstable();
        self.seen.insert(pods)
    }
}
