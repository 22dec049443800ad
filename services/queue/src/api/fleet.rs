//! Listing pools and nodes, with what is taken of them.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use prost::Message;
use sluice_proto::v1::{
    ListNodesRequest, ListNodesResponse, ListPoolsRequest, ListPoolsResponse, NodeInfo, PoolInfo,
};
use tonic::Status;

use super::{
    access::{Access, Token, Verb},
    filter,
    names::Page,
    queues::quantities,
};
use crate::store::{self, Slots, Timestamp};

/// By resource name, with CPU in thousandths.
#[derive(Default)]
struct Amounts(BTreeMap<String, u64>);

impl Amounts {
    fn add(&mut self, amounts: &BTreeMap<String, u64>, times: usize) {
        for (name, amount) in amounts {
            let total = self.0.entry(name.clone()).or_default();
            *total = total.saturating_add(amount.saturating_mul(times as u64));
        }
    }
}

/// What jobs hold in one pool, or on one node.
#[derive(Default)]
struct Held {
    amounts: Amounts,
    jobs: i32,
}

/// By the pool's name, or the node's key.
#[derive(Default)]
struct Totals(HashMap<String, Held>);

impl Totals {
    fn add(&mut self, slots: Slots) {
        let held = self.0.entry(slots.location).or_default();
        held.jobs += 1;
        for role in slots.spec.roles {
            let count = slots
                .roles
                .iter()
                .filter(|id| id.cast_unsigned() == role.id)
                .count();
            let request = role.shape.and_then(|shape| shape.request);
            if let Some(request) = request.filter(|_| count > 0) {
                held.amounts.add(&request.amounts, count);
            }
        }
    }

    fn take(&mut self, location: &str) -> Held {
        self.0.remove(location).unwrap_or_default()
    }
}

pub(super) struct Fleet {
    pub(super) access: Arc<Access>,
    pub(super) store: store::Fleet,
}

impl Fleet {
    pub(super) async fn pools(
        &self,
        token: &Token,
        request: ListPoolsRequest,
    ) -> Result<ListPoolsResponse, Status> {
        let page = Page::new(request.page_size, &request.page_token)?;
        self.access
            .cluster_wide(token, Verb::ListQueues, "see pools")
            .await?;
        let mut rows = self.store.pools(page.after, page.rows()).await?;
        let next_page_token = page.finish(&mut rows, |row| &row.name);
        let names: Vec<_> = rows.iter().map(|row| row.name.clone()).collect();
        let groups = self.store.node_groups(&names).await?;
        let mut held = Totals::default();
        self.store
            .slots_in_pools(&names, |slots| held.add(slots))
            .await?;
        let pools = rows.into_iter().map(|row| {
            let (mut nodes, mut usable_nodes, mut avoided_nodes) = (0, 0, 0);
            let (mut allocatable, mut unmanaged) = (Amounts::default(), Amounts::default());
            for group in groups.iter().filter(|group| group.pool == row.name) {
                nodes += group.count;
                avoided_nodes += group.avoided;
                if group.is_usable {
                    usable_nodes += group.count;
                    let times = group.count.unsigned_abs() as usize;
                    allocatable.add(&group.allocatable, times);
                    unmanaged.add(&group.unmanaged, times);
                }
            }
            let mut allocated = held.take(&row.name).amounts;
            allocated.add(&unmanaged.0, 1);
            PoolInfo {
                name: row.name,
                cluster: row.cluster,
                backend: row.backend,
                connected: row.connected,
                matcher: row.matcher.unwrap_or_default(),
                nodes,
                usable_nodes,
                avoided_nodes,
                allocatable: quantities(allocatable.0),
                allocated: quantities(allocated.0),
                residents: quantities(unmanaged.0),
            }
        });
        Ok(ListPoolsResponse {
            pools: pools.collect(),
            next_page_token,
        })
    }

    pub(super) async fn nodes(
        &self,
        token: &Token,
        request: ListNodesRequest,
    ) -> Result<ListNodesResponse, Status> {
        let mut page = Page::new(request.page_size, &request.page_token)?;
        let pool = filter::name("pool", &request.pool)?;
        self.access
            .cluster_wide(token, Verb::ListNodes, "see nodes")
            .await?;
        let rows = self.store.nodes(pool, page.after, page.rows()).await?;
        let keys: Vec<_> = rows.iter().map(|row| row.key.clone()).collect();
        let mut held = Totals::default();
        self.store
            .slots_on_nodes(&keys, |slots| held.add(slots))
            .await?;
        let nodes = rows.into_iter().map(|row| {
            let mut held = held.take(&row.key);
            held.amounts.add(&row.unmanaged, 1);
            let node = NodeInfo {
                name: row.name,
                pool: row.pool,
                ready: row.ready,
                cordoned: row.cordoned,
                labels: row.labels,
                allocatable: quantities(row.allocatable),
                allocated: quantities(held.amounts.0),
                jobs: held.jobs,
                reservations: row.reservations,
                residents: quantities(row.unmanaged),
                avoid_end_time: row.avoided_until.and_then(Timestamp::to_proto),
                failed_jobs: (row.avoided_until.map(|_| row.failed_jobs)).unwrap_or_default(),
            };
            (row.key, node)
        });
        let mut nodes: Vec<_> = nodes.collect();
        page.fit(nodes.iter().map(|(_, node)| node.encoded_len()));
        Ok(ListNodesResponse {
            next_page_token: page.finish(&mut nodes, |(key, _)| key),
            nodes: nodes.into_iter().map(|(_, node)| node).collect(),
        })
    }
}
