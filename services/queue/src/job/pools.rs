//! Which pool a job is with.
//!
//! It waits in one pool, its *home*, where it may hold a reservation. Once it is told to wait there, its
//! other candidates see it too, but only to start it at once. Those that it names see it one after another,
//! each when all before it have said that it must wait. From then on the first proposal to be committed wins.

use sluice_model::{Attempt, Backend, PoolName, Reason, ReasonCode, State};

use super::{
    cause::{Cause, Obstacle},
    record::{Record, Status},
    world::Pools,
};

pub(crate) const SLURM_CANNOT_HOLD: &str = "a Slurm pool cannot hold nodes for a joint reservation, since Slurm \
     picks them only as it starts a job; name a Kubernetes pool in sluice.dev/pool";

/// The pools of this cluster that a job may use.
#[derive(Clone, Copy)]
pub(super) struct Candidates<'a> {
    pub(super) named: &'a [PoolName],
    pub(super) known: &'a Pools,
    /// It is a party to a joint reservation, which rules out Slurm.
    pub(super) must_hold_nodes: bool,
}

impl<'a> Candidates<'a> {
    /// First choice first.
    pub(super) fn iter(self) -> impl Iterator<Item = &'a PoolName> {
        let by_default = (self.known.iter())
            .filter(move |&(_, &backend)| self.named.is_empty() && backend == Backend::Kubernetes);
        let is_usable = move |pool: &&PoolName| {
            (self.known.get(*pool))
                .is_some_and(|&it| !(self.must_hold_nodes && it == Backend::Slurm))
        };
        (self.named.iter().filter(is_usable)).chain(by_default.map(|(pool, _)| pool))
    }

    fn contains(self, pool: &PoolName) -> bool {
        self.iter().any(|candidate| candidate == pool)
    }

    /// Gives a waiting job a home, unless the one that it has is still a candidate.
    pub(super) fn choose_home(self, status: &mut Status) -> Result<(), Obstacle> {
        if status.pool.as_ref().is_some_and(|it| self.contains(it)) {
            return Ok(());
        }
        status.pool = None;
        let first = self
            .iter()
            .next()
            .ok_or_else(|| Obstacle::Other(self.why_none()))?;
        status.enter_pool(first.clone());
        Ok(())
    }

    fn why_none(self) -> Reason {
        if self.named.iter().any(|pool| self.known.contains_key(pool)) {
            return Reason::new(ReasonCode::Unsupported, SLURM_CANNOT_HOLD);
        }
        let named = self.named.join(", ");
        let known = Vec::from_iter(self.known.keys().map(PoolName::as_str)).join(", ");
        let message = format!("sluice.dev/pool names {named}, but the pools here are {known}");
        Reason::new(ReasonCode::UnknownPool, message)
    }
}

/// What the pools other than a job's home have said of it.
#[derive(Debug, Default)]
pub(super) struct PoolChoice {
    /// Whether it names pools of other clusters, which may take it while it waits.
    is_migratable: bool,
    /// Those here that have said that they could take it, given time.
    fits_in: Vec<PoolName>,
    /// If it is migratable, those that have yet to say whether they can start it. Absent until that is read.
    unheard: Option<Box<[PoolName]>>,
}

impl PoolChoice {
    pub(super) fn is_migratable(&self) -> bool {
        self.is_migratable
    }

    pub(super) fn set_migratable(&mut self, is_migratable: bool) {
        self.is_migratable = is_migratable;
    }

    /// Returns whether that was news.
    pub(super) fn set_unheard(&mut self, pools: Vec<PoolName>) -> bool {
        let before = self.unheard.replace(pools.into());
        before != self.unheard
    }

    /// Whether, as far as the database has said, this pool has yet to say if it can start the job.
    fn is_unheard(&self, pool: &PoolName) -> bool {
        self.unheard.as_ref().is_none_or(|all| all.contains(pool))
    }

    /// For another cluster's job: whether every pool that it names before this one has passed it up.
    pub(super) fn has_heard_all_before(&self, pool: &PoolName, named: &[PoolName]) -> bool {
        !(named.iter().take_while(|it| *it != pool)).any(|it| self.is_unheard(it))
    }

    /// Whether this pool may propose slots for the job.
    pub(super) fn asks(&self, pool: &PoolName, record: &Record, candidates: Candidates) -> bool {
        let status = &record.status;
        let is_told_to_wait = status.state == State::Dispatched && status.cause.is_some();
        status.pool.as_ref() == Some(pool)
            || (is_told_to_wait
                && !record.is_admitted()
                && candidates.contains(pool)
                && !self.awaits_a_better_pool(pool, status, candidates))
    }

    /// Whether a pool that it names before this one has yet to say if it can start the job.
    fn awaits_a_better_pool(
        &self,
        pool: &PoolName,
        status: &Status,
        candidates: Candidates,
    ) -> bool {
        // Once it has been placed, other clusters may not be able to take it, and so never answer.
        let may_migrate = self.is_migratable && status.attempt == Attempt::FIRST;
        let mut better = candidates.named.iter().take_while(|it| *it != pool);
        better.any(|better| {
            !status.pools_tried.contains(better)
                && match candidates.known.contains_key(better) {
                    true => candidates.contains(better),
                    false => may_migrate && self.is_unheard(better),
                }
        })
    }

    /// Notes that a pool has told the job to wait.
    pub(super) fn hear(&mut self, pool: &PoolName, cause: Cause, is_home: bool) {
        self.fits_in.retain(|other| other != pool);
        if !is_home && cause != Cause::FitsNoNode {
            self.fits_in.push(pool.clone());
        }
    }

    /// A new home, for a job that its own can never take.
    pub(super) fn take_alternative(&mut self) -> Option<PoolName> {
        self.fits_in.pop()
    }
}
