//! A submitted job whose pools are in several clusters. One leader has it; to the others it is a visitor.

use std::sync::Arc;

use sluice_model::{Demand, PoolName, Reason, ReasonCode, State, Time};

use super::{Job, World};

impl Job {
    /// What a visitor asks of this cluster's pools: to start at once, without reserving or preempting.
    pub(crate) fn into_visits(mut self, world: World) -> Vec<(PoolName, Demand)> {
        let spec = Arc::make_mut(&mut self.record.spec);
        spec.queue = world.tenancy.queue_for(&self.record.key.namespace, spec);
        if (world
            .tenancy
            .refuses(&spec.queue, &self.record.key.namespace, spec.lifetime))
        .is_some()
        {
            return Vec::new();
        }
        spec.lifetime = world.tenancy.lifetime(&spec.queue, spec.lifetime);
        (spec.may_reserve, spec.preemption.never_preempts) = (false, true);
        self.record.status.state = State::Dispatched;
        let mut demands = self.candidate_demands(world);
        demands.retain(|(pool, _)| {
            let mut earlier = self.record.spec.pools.iter().take_while(|it| *it != pool);
            !earlier.any(|it| self.is_unheard(it))
        });
        demands
    }

    /// Returns whether that was news.
    pub(crate) fn set_unheard(&mut self, pools: Vec<PoolName>) -> bool {
        let before = self.unheard.replace(pools.into());
        before != self.unheard
    }

    /// Whether, as far as the database has said, this pool has yet to say if it can start the job.
    pub(super) fn is_unheard(&self, pool: &PoolName) -> bool {
        self.unheard.as_ref().is_none_or(|all| all.contains(pool))
    }

    /// Call once this cluster has taken it from another.
    pub(crate) fn arrive_in(&mut self, pool: PoolName, now: Time) {
        if self.state() == State::Dispatched {
            let message = format!("to the pool {pool}, which can start it sooner");
            self.step(
                State::Pending,
                Some(Reason::new(ReasonCode::Moved, message)),
                now,
            );
        }
        self.record.status.not_before = None;
        self.enter_pool(pool);
    }
}
