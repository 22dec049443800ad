//! The matchers that are alive, and the pools that each plans.

use std::{collections::BTreeMap, time::Duration};

use sluice_model::{ClusterName, PoolName, Time};
use sluice_queue::term::{Shard, Shards};

use super::leases::Leases;

/// How long a silent matcher keeps its pools.
const LIFE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Matchers {
    expiries: BTreeMap<String, Time>,
    shards: BTreeMap<PoolName, (ClusterName, Shard)>,
}

impl Matchers {
    pub(crate) fn enlist(&mut self, address: &str, is_leaving: bool, now: Time) {
        self.expiries
            .insert(address.into(), if is_leaving { now } else { now + LIFE });
    }

    pub(crate) fn live(&self, now: Time) -> Vec<String> {
        let live = self.expiries.iter().filter(|(_, until)| now < **until);
        live.map(|(address, _)| address.clone()).collect()
    }

    pub(crate) fn shards(&self, cluster: &ClusterName, leases: &Leases, now: Time) -> Shards {
        let mut shards = Shards::default();
        for (owner, shard) in self
            .shards
            .values()
            .filter(|it| leases.has_leader(&it.0, now))
        {
            match owner == cluster {
                true => shards.ours.push(shard.clone()),
                false => shards.others.push(shard.clone()),
            }
        }
        shards
    }

    pub(crate) fn put_shards(&mut self, cluster: &ClusterName, shards: &[Shard]) {
        self.shards.retain(|_, (owner, _)| owner != cluster);
        self.shards.extend(
            shards
                .iter()
                .map(|it| (it.pool.clone(), (cluster.clone(), it.clone()))),
        );
    }
}
