//! Keeps each of a leader's pools with the matcher that [`assign`] gives it.

use std::{collections::BTreeMap, time::Duration};

use sluice_model::{PoolName, Time};

use super::{matchers::Matchers, sharding::assign};
use crate::{
    cluster::Cluster,
    term::{Error, Lease, Shard, Shards},
};

const PERIOD: Duration = Duration::from_secs(1);
/// Loads are measured no more often than this, so that a burst of jobs does not shuffle the pools.
const MEASURING_PERIOD: Duration = Duration::from_secs(30);
/// How long a matcher that is alive, but that this replica cannot reach, is left out.
const EXCLUDED_FOR: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(super) struct ShardAssigner {
    /// Until when each unreachable matcher is left out.
    excluded: BTreeMap<String, Time>,
    /// The matchers that pools were last shared between.
    live: Vec<String>,
    due_at: Time,
    measured_at: Time,
}

impl ShardAssigner {
    pub(super) fn due_at(&self) -> Time {
        self.due_at
    }

    pub(super) async fn poll(
        &mut self,
        cluster: &Cluster,
        matchers: &mut Matchers,
        lease: &dyn Lease,
        now: Time,
    ) -> Result<(), Error> {
        if now < self.due_at && cluster.pools().all(|pool| matchers.has(pool)) {
            return Ok(());
        }
        self.due_at = now + PERIOD;
        let live = self.without_excluded(lease.live_matchers().await?, matchers, now);
        let Shards { ours, others } = lease.shards().await?;
        let before = BTreeMap::from_iter(ours.into_iter().map(|it| (it.pool.clone(), it)));
        let shards = self.reassign(cluster, &before, others, live, now);
        if shards.len() != before.len() || shards.iter().any(|it| before.get(&it.pool) != Some(it))
        {
            lease.put_shards(&shards).await?;
        }
        for shard in shards {
            matchers.give(shard.pool, shard.matcher, now);
        }
        Ok(())
    }

    /// Shares out the pools of all clusters, and returns this cluster's.
    fn reassign(
        &mut self,
        cluster: &Cluster,
        before: &BTreeMap<PoolName, Shard>,
        others: Vec<Shard>,
        live: Vec<String>,
        now: Time,
    ) -> Vec<Shard> {
        let is_measuring = self.measured_at + MEASURING_PERIOD <= now
            || live != self.live
            || cluster.pools().any(|pool| !before.contains_key(pool));
        let loads = is_measuring.then(|| cluster.loads());
        if is_measuring {
            self.measured_at = now;
        }
        let shard = |pool: &PoolName| {
            let old = before.get(pool);
            let load = loads.as_ref().and_then(|it| it.get(pool).copied());
            Shard {
                pool: pool.clone(),
                load: load.or(old.map(|it| it.load)).unwrap_or(1),
                matcher: old.and_then(|it| it.matcher.clone()),
            }
        };
        let mut shards: Vec<_> = cluster.pools().map(shard).chain(others).collect();
        assign(&mut shards, &live);
        shards.retain(|shard| cluster.pools().any(|pool| *pool == shard.pool));
        self.live = live;
        shards
    }

    /// Leaves out the matchers that this replica cannot reach, unless that would leave none.
    fn without_excluded(
        &mut self,
        mut live: Vec<String>,
        matchers: &Matchers,
        now: Time,
    ) -> Vec<String> {
        // One that has expired and enlisted again has been restarted, and deserves another try.
        (self.excluded).retain(|matcher, until| now < *until && live.contains(matcher));
        let unreachable = matchers.unreachable(now);
        (self.excluded).extend(unreachable.map(|matcher| (matcher, now + EXCLUDED_FOR)));
        if !live.iter().all(|it| self.excluded.contains_key(it)) {
            live.retain(|matcher| !self.excluded.contains_key(matcher));
        }
        live
    }
}
