//! Keeps a namespace's small jobs from starving its large ones of a ResourceQuota.
//!
//! Under a quota of 4 pods, one-pod Jobs could take each pod that comes free, and a gang of 4 would
//! never start. So the first job of each lane *reserves* the quota that it needs, as its pending pods
//! would without Sluice. Jobs that are behind it, and need less, get only what is left beyond that.

use std::{mem, time::Duration};

use sluice_model::{QuotaCharge, Time};

use super::lane_id::Rank;

/// A quota goes on counting a pod for a while after its job has ended, and until then the quota
/// seems to be held by something else. A reservation outlasts that by this long.
const LAPSE: Duration = Duration::from_mins(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct QuotaReservation {
    pub(super) rank: Rank,
    pub(super) charge: QuotaCharge,
    /// The job has been promised nodes, so jobs of any size must leave it its quota.
    pub(super) is_promised: bool,
}

impl QuotaReservation {
    /// How much of one key of a quota a job must leave for this reservation.
    pub(super) fn kept_from(&self, rank: Rank, key: &str, needed: u64) -> u64 {
        let reserved = self.charge.under(key);
        match self.rank < rank && (self.is_promised || reserved > needed) {
            true => reserved,
            false => 0,
        }
    }
}

/// Whether the quota will have room for a job once the namespace's other jobs have ended.
#[derive(Clone, Copy, Default)]
enum Reach {
    Within,
    LapsesAt(Time),
    /// Services or other pods hold too much of it, so a reservation would keep it idle in vain.
    #[default]
    Beyond,
}

/// Decides whether the first job of a lane has a reservation.
#[derive(Default)]
pub(super) struct Reserver {
    reach: Reach,
    /// The job that a matcher last promised nodes to.
    promised: Option<Rank>,
    /// A matcher said that no node or queue could take it, and these have not changed since.
    is_in_vain: bool,
}

impl Reserver {
    /// The reservation of the job that is first now, if it may have one.
    pub(super) fn review(
        &mut self,
        rank: Rank,
        charge: &QuotaCharge,
        is_within_reach: bool,
        now: Time,
    ) -> Option<QuotaReservation> {
        self.reach = match self.reach {
            _ if is_within_reach => Reach::Within,
            Reach::Within => Reach::LapsesAt(now + LAPSE),
            Reach::LapsesAt(at) if now < at => self.reach,
            Reach::LapsesAt(_) | Reach::Beyond => Reach::Beyond,
        };
        (!(self.is_in_vain || matches!(self.reach, Reach::Beyond))).then(|| QuotaReservation {
            rank,
            charge: charge.clone(),
            is_promised: self.promised == Some(rank),
        })
    }

    /// Takes what a matcher said of the first job, and returns whether that was news.
    pub(super) fn hear(&mut self, promised: Option<Rank>, is_in_vain: bool) -> bool {
        let is_news = (self.promised, self.is_in_vain) != (promised, is_in_vain);
        (self.promised, self.is_in_vain) = (promised, is_in_vain);
        is_news
    }

    /// Returns whether it had given up.
    pub(super) fn renew_hope(&mut self) -> bool {
        mem::take(&mut self.is_in_vain)
    }

    pub(super) fn lapses_at(&self) -> Option<Time> {
        match self.reach {
            Reach::LapsesAt(at) => Some(at),
            Reach::Within | Reach::Beyond => None,
        }
    }
}
