//! Copies a cluster's pools and nodes to the database, for other replicas and for dashboards.

use sluice_model::Time;

use crate::{
    cluster::Cluster,
    term::{Error, Lease, Survey},
};

#[derive(Default)]
pub(super) struct InventoryWriter {
    /// As last written.
    pools: Vec<Survey>,
}

impl InventoryWriter {
    pub(super) async fn write(
        &mut self,
        cluster: &mut Cluster,
        lease: &dyn Lease,
        now: Time,
    ) -> Result<(), Error> {
        let Some((pools, nodes)) = cluster.take_survey(now) else {
            return Ok(());
        };
        if pools != self.pools {
            lease.put_pools(&pools).await?;
            self.pools = pools;
        }
        lease.put_nodes(&nodes).await
    }
}
