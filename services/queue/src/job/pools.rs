//! Which pool a job is with.
//!
//! It waits in one pool, where it may hold a reservation. Once it is told to wait there, its other
//! candidates see it too, but only to start it at once. Those that it names see it one after another, each
//! when all before it have said that it must wait. From then on the first proposal to be committed wins.

use std::sync::Arc;

use sluice_model::{
    Attempt, Backend, Demand, Placement, PoolName, Reason, ReasonCode, State, Time, Wait,
};

use super::{Job, World};

pub(crate) const SLURM_CANNOT_HOLD: &str = "a Slurm pool cannot hold nodes for a joint reservation, since Slurm \
     picks them only as it starts a job; name a Kubernetes pool in sluice.dev/pool";

/// Whether a pool could not take a job however many others ended.
pub(crate) fn fits_no_node(reason: &Reason) -> bool {
    matches!(
        reason.code,
        ReasonCode::Unsatisfiable | ReasonCode::PoolClosed
    )
}

impl Job {
    /// First choice first.
    fn candidates<'a>(&'a self, world: World<'a>) -> impl Iterator<Item = &'a PoolName> {
        let named = &self.record.spec.pools;
        let by_default = (world.pools.iter())
            .filter(|&(_, &backend)| named.is_empty() && backend == Backend::Kubernetes);
        let named = named.iter().filter(|pool| world.pools.contains_key(*pool));
        let can_hold = move |pool: &&PoolName| {
            !self.awaits_quorum() || world.pools.get(*pool) != Some(&Backend::Slurm)
        };
        named
            .filter(can_hold)
            .chain(by_default.map(|(pool, _)| pool))
    }

    pub(super) fn enter_pool(&mut self, pool: PoolName) {
        self.note_tried(&pool);
        self.record.status.pool = Some(pool);
    }

    fn note_tried(&mut self, pool: &PoolName) {
        let tried = &mut self.record.status.pools_tried;
        if !tried.contains(pool) {
            tried.reserve_exact(1);
            tried.push(pool.clone());
        }
    }

    pub(super) fn choose_pool(&mut self, world: World) -> Result<(), Reason> {
        let current = self.record.status.pool.as_ref();
        if self.candidates(world).any(|pool| Some(pool) == current) {
            return Ok(());
        }
        let first = self.candidates(world).next().cloned();
        let Some(first) = first else {
            self.record.status.pool = None;
            if (self.record.spec.pools.iter()).any(|pool| world.pools.contains_key(pool)) {
                return Err(Reason::new(ReasonCode::Unsupported, SLURM_CANNOT_HOLD));
            }
            let named: Vec<_> = self
                .record
                .spec
                .pools
                .iter()
                .map(PoolName::as_str)
                .collect();
            let known: Vec<_> = world.pools.keys().map(PoolName::as_str).collect();
            let (named, known) = (named.join(", "), known.join(", "));
            let message = format!("sluice.dev/pool names {named}, but the pools here are {known}");
            return Err(Reason::new(ReasonCode::UnknownPool, message));
        };
        self.enter_pool(first);
        Ok(())
    }

    /// Whether this pool may propose slots for it.
    pub(super) fn asks_of(&self, pool: &PoolName, world: World) -> bool {
        let status = &self.record.status;
        let looks_around =
            status.state == State::Dispatched && status.reason.is_some() && !self.is_admitted();
        status.pool.as_ref() == Some(pool)
            || (looks_around
                && self.candidates(world).any(|candidate| candidate == pool)
                && !self.awaits_a_better_pool(pool, world))
    }

    /// Whether a pool that it names before this one has yet to say if it can start the job.
    fn awaits_a_better_pool(&self, pool: &PoolName, world: World) -> bool {
        let status = &self.record.status;
        // Once it has been placed, other clusters may not be able to take it, and so never answer.
        let may_go_abroad = self.roams && status.attempt == Attempt::FIRST;
        let mut better = self.record.spec.pools.iter().take_while(|it| *it != pool);
        better.any(|better| {
            !status.pools_tried.contains(better)
                && match world.pools.contains_key(better) {
                    true => self.candidates(world).any(|it| it == better),
                    false => may_go_abroad && self.is_unheard(better),
                }
        })
    }

    /// What each pool that it concerns is to know of it. A slot counts in its node's pool, even if
    /// that has changed.
    pub(crate) fn demands(&self, more_behind: bool, world: World) -> Vec<(PoolName, Demand)> {
        let Some(mut whole) = self.demand(more_behind) else {
            return Vec::new();
        };
        if let Some(grace) = world.timing.preemption_grace
            && (self.slots.iter()).any(|slot| slot.assignment.preempted_by.is_some())
        {
            Arc::make_mut(&mut whole.spec).grace = grace;
        }
        let home = self.record.status.pool.as_ref();
        let share = |pool: &PoolName| {
            let mut demand = whole.clone();
            let is_here =
                |at: &Placement| world.nodes.get(&at.node).map(|n| &n.pool).or(home) == Some(pool);
            demand.held.retain(is_here);
            demand.leaving.retain(is_here);
            if !self.asks_of(pool, world) {
                demand.wanted.clear();
                (demand.displaced, demand.retry) = (false, None);
                if !demand.spec.min_resources.is_empty() {
                    Arc::make_mut(&mut demand.spec).min_resources = Default::default();
                }
            }
            if demand.held.is_empty()
                && demand.wanted.is_empty()
                && demand.spec.min_resources.is_empty()
            {
                return None;
            }
            if Some(pool) != home {
                let spec = Arc::make_mut(&mut demand.spec);
                (spec.may_reserve, spec.preemption.never_preempts) = (false, true);
            }
            Some((pool.clone(), demand))
        };
        world.pools.keys().filter_map(share).collect()
    }

    /// What it would ask of each of its candidates, first choice first.
    pub(crate) fn candidate_demands(&self, world: World) -> Vec<(PoolName, Demand)> {
        let pools = self.candidates(world).cloned();
        pools
            .filter_map(|pool| Some((pool, self.demand(false)?)))
            .collect()
    }

    /// Returns whether that was news. Its estimate and its promise stand, for the next matcher to keep.
    /// If the pool `is_asked` for slots, the job's later pools need not wait for its answer.
    pub(crate) fn hear_silence(&mut self, pool: &PoolName, is_asked: bool) -> bool {
        if is_asked && !self.record.status.pools_tried.contains(pool) {
            self.note_tried(pool);
            return true;
        }
        let status = &self.record.status;
        let is_told = status
            .reason
            .as_ref()
            .is_some_and(|it| it.code == ReasonCode::NoMatcher);
        let is_news = !is_told && status.pool.as_ref() == Some(pool) && self.wanted().is_some();
        if is_news {
            let message = format!("no matcher can be reached for the pool {pool}");
            self.record
                .status
                .set_reason(Some(Reason::new(ReasonCode::NoMatcher, message)));
        }
        is_news
    }

    pub(crate) fn hear(&mut self, pool: &PoolName, wait: Wait, now: Time) {
        if self.wanted().is_none() {
            return;
        }
        self.note_tried(pool);
        let status = &mut self.record.status;
        self.fits_in.retain(|other| other != pool);
        if status.pool.as_ref() == Some(pool) {
            status.set_reason(Some(wait.reason));
            (status.estimated_start, status.promise) = (wait.estimated_start, wait.promise);
            (status.start_by, status.is_promised) = (wait.start_by, wait.is_promised);
        } else if !fits_no_node(&wait.reason) {
            self.fits_in.push(pool.clone());
        }

        if status.state == State::Dispatched
            && let Some(why) = status.reason.as_ref().filter(|it| fits_no_node(it))
            && let Some(next) = self.fits_in.pop()
        {
            let message = format!("to the pool {next}: {}", why.message());
            self.step(
                State::Pending,
                Some(Reason::new(ReasonCode::Moved, message)),
                now,
            );
            self.enter_pool(next);
            self.dispatch(now);
        }
    }
}
