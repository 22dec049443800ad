//! Pools and nodes, as far as leaders read them back.

use std::collections::BTreeMap;

use sluice_model::{ClusterName, NodeName, PoolName, Time};
use sluice_queue::term::{Error, NodeNews, Streak, Survey};

#[derive(Default)]
pub(crate) struct Inventory {
    pools: BTreeMap<PoolName, ClusterName>,
    /// The nodes on which jobs keep failing.
    streaks: BTreeMap<ClusterName, BTreeMap<NodeName, Streak>>,
}

impl Inventory {
    pub(super) fn pools(&self) -> &BTreeMap<PoolName, ClusterName> {
        &self.pools
    }

    pub(crate) fn put_pools(
        &mut self,
        cluster: &ClusterName,
        pools: &[Survey],
    ) -> Result<(), Error> {
        let is_taken = |it: &&Survey| {
            self.pools
                .get(&it.name)
                .is_some_and(|owner| owner != cluster)
        };
        if let Some(taken) = pools.iter().find(is_taken) {
            return Err(Error::PoolTaken(taken.name.clone()));
        }
        self.pools.retain(|_, owner| owner != cluster);
        self.pools
            .extend(pools.iter().map(|it| (it.name.clone(), cluster.clone())));
        Ok(())
    }

    pub(crate) fn put_nodes(&mut self, cluster: &ClusterName, news: &NodeNews) {
        let streaks = self.streaks.entry(cluster.clone()).or_default();
        streaks.retain(|node, _| news.outdated.as_ref().is_some_and(|it| !it.contains(node)));
        let nodes = news.nodes.iter();
        streaks.extend(nodes.filter_map(|it| Some((it.node.name.clone(), it.streak.clone()?))));
    }

    pub(crate) fn avoided_nodes(
        &self,
        cluster: &ClusterName,
        now: Time,
    ) -> Vec<(NodeName, Streak)> {
        let streaks = self.streaks.get(cluster).into_iter().flatten();
        let avoided = streaks.filter(|(_, it)| it.avoided_until > Some(now));
        avoided
            .map(|(node, it)| (node.clone(), it.clone()))
            .collect()
    }
}
