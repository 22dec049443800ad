//! Keeps a namespace's small jobs from starving its large ones of a ResourceQuota.
//!
//! Under a quota of 4 pods, one-pod Jobs could take each pod that comes free, and a gang of 4 would
//! never start. So the first job of each lane *claims* the quota that it needs, as its pending pods
//! would without Sluice. Jobs that are behind it, and need less, get only what is left beyond that.

use std::time::Duration;

use sluice_model::{QuotaCharge, Time};

use super::lanes::Rank;

/// A quota goes on counting a pod for a while after its job has ended, and until then the quota
/// seems to be held by something else. A claim outlasts that by this long.
const LAPSE: Duration = Duration::from_mins(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Claim {
    pub(super) rank: Rank,
    pub(super) charge: QuotaCharge,
    /// The job has been promised nodes, so jobs of any size must leave it its quota.
    pub(super) is_promised: bool,
}

impl Claim {
    /// How much of one key of a quota a job must leave for this claim.
    pub(super) fn kept_from(&self, rank: Rank, key: &str, needed: u64) -> u64 {
        let claimed = self.charge.under(key);
        match self.rank < rank && (self.is_promised || claimed > needed) {
            true => claimed,
            false => 0,
        }
    }
}

/// Whether the quota will have room for a job once the namespace's other jobs have ended.
#[derive(Clone, Copy, Default)]
enum Reach {
    Within,
    LapsesAt(Time),
    /// Services or other pods hold too much of it, so a claim would keep it idle in vain.
    #[default]
    Beyond,
}

/// What decides whether the first job of a lane has a claim.
#[derive(Default)]
pub(super) struct Claimant {
    reach: Reach,
    /// The job that a matcher last promised nodes to.
    pub(super) promised: Option<Rank>,
    /// A matcher said that no node or queue could take it, and these have not changed since.
    pub(super) is_in_vain: bool,
}

impl Claimant {
    /// Returns whether it may claim.
    pub(super) fn review(&mut self, is_within_reach: bool, now: Time) -> bool {
        self.reach = match self.reach {
            _ if is_within_reach => Reach::Within,
            Reach::Within => Reach::LapsesAt(now + LAPSE),
            Reach::LapsesAt(at) if now < at => self.reach,
            Reach::LapsesAt(_) | Reach::Beyond => Reach::Beyond,
        };
        !(self.is_in_vain || matches!(self.reach, Reach::Beyond))
    }

    pub(super) fn lapses_at(&self) -> Option<Time> {
        match self.reach {
            Reach::LapsesAt(at) => Some(at),
            Reach::Within | Reach::Beyond => None,
        }
    }
}
