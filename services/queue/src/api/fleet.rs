//! Listing pools and nodes, with what is taken of them.

use std::collections::{BTreeMap, HashMap};

use futures::TryStreamExt;
use prost::Message;
use sluice_proto::{
    internal::JobSpec,
    v1::{
        ListNodesRequest, ListNodesResponse, ListPoolsRequest, ListPoolsResponse, NodeInfo,
        PoolInfo,
    },
};
use sqlx::{FromRow, PgPool, Postgres, QueryBuilder};
use tonic::Status;

use super::{
    Api,
    access::{Token, Verb},
    filter,
    jobs::{status, timestamp},
    names::Page,
    queues::quantities,
};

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

#[derive(FromRow)]
struct NodeRow {
    /// Nodes of different clusters may share a name.
    key: String,
    name: String,
    pool: String,
    ready: bool,
    cordoned: bool,
    labels: String,
    allocatable: String,
    residents: String,
    reservations: Vec<String>,
    avoided_until: Option<f64>,
    failed_jobs: Vec<i64>,
}

/// Nodes of one pool that add the same to its figures.
#[derive(FromRow)]
struct Alike {
    pool: String,
    is_usable: bool,
    allocatable: String,
    residents: String,
    count: i32,
    avoided: i32,
}

impl Api {
    pub(super) async fn pools(
        &self,
        token: &Token,
        request: ListPoolsRequest,
    ) -> Result<ListPoolsResponse, Status> {
        let page = Page::new(request.page_size, &request.page_token)?;
        (self
            .access
            .cluster_wide(token, Verb::ListQueues, "see pools"))
        .await?;
        let query = sqlx::query_as(
            "select name, cluster, backend, connected, coalesce(matcher, '') from dashboard.pools
             where name > $1 order by name limit $2",
        );
        let rows = query.bind(page.after).bind(page.rows()).fetch_all(&self.db);
        let mut rows: Vec<(String, String, String, bool, String)> = rows.await.map_err(status)?;
        let next_page_token = page.finish(&mut rows, |row| &row.0);
        let names: Vec<_> = rows.iter().map(|row| row.0.clone()).collect();

        let query = sqlx::query_as(
            "select pool, ready and not cordoned as is_usable, allocatable::text, residents::text,
                    count(*)::integer as count,
                    count(*) filter (where avoided_until > now())::integer as avoided
             from sluice.nodes where pool = any($1) group by 1, 2, 3, 4",
        );
        let alike = query.bind(&names).fetch_all(&self.db).await;
        let alike: Vec<Alike> = alike.map_err(status)?;
        let mut held = held(&self.db, "nodes.pool", &names).await?;
        let pools = rows
            .into_iter()
            .map(|(name, cluster, backend, connected, matcher)| {
                let (mut nodes, mut usable_nodes, mut avoided_nodes) = (0, 0, 0);
                let (mut allocatable, mut residents) = (Amounts::default(), Amounts::default());
                for group in alike.iter().filter(|group| group.pool == name) {
                    nodes += group.count;
                    avoided_nodes += group.avoided;
                    if group.is_usable {
                        usable_nodes += group.count;
                        let times = group.count.unsigned_abs() as usize;
                        allocatable.add(&json(&group.allocatable), times);
                        residents.add(&json(&group.residents), times);
                    }
                }
                let mut allocated = held.remove(&name).unwrap_or_default().amounts;
                allocated.add(&residents.0, 1);
                PoolInfo {
                    allocated: quantities(allocated.0),
                    residents: quantities(residents.0),
                    avoided_nodes,
                    allocatable: quantities(allocatable.0),
                    name,
                    cluster,
                    backend,
                    connected,
                    matcher,
                    nodes,
                    usable_nodes,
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
        (self
            .access
            .cluster_wide(token, Verb::ListNodes, "see nodes"))
        .await?;
        let (name, cluster) = page.after.split_once('/').unwrap_or((page.after, ""));
        let query = sqlx::query_as(
            "select name || '/' || cluster as key, name, pool, ready, cordoned, labels::text,
                    allocatable::text, residents::text, reservations, failed_jobs,
                    case when avoided_until > now() then date_part('epoch', avoided_until) end as avoided_until
             from sluice.nodes where (name, cluster) > ($1, $2) and pool = coalesce($3, pool)
             order by name, cluster limit $4",
        );
        let query = query.bind(name).bind(cluster).bind(pool).bind(page.rows());
        let mut rows: Vec<NodeRow> = query.fetch_all(&self.db).await.map_err(status)?;
        page.fit(rows.iter().map(|row| {
            let reservations: usize = row.reservations.iter().map(|name| name.len() + 3).sum();
            let amounts = row.allocatable.len() + row.residents.len();
            2 * (row.key.len() + amounts)
                + row.labels.len()
                + reservations
                + 10 * row.failed_jobs.len()
        }));
        let next_page_token = page.finish(&mut rows, |row| &row.key);
        let keys: Vec<_> = rows.iter().map(|row| row.key.clone()).collect();
        let mut held = held(&self.db, "nodes.name || '/' || nodes.cluster", &keys).await?;
        let nodes = rows.into_iter().map(|row| {
            let mut held = held.remove(&row.key).unwrap_or_default();
            let residents = json(&row.residents);
            held.amounts.add(&residents, 1);
            NodeInfo {
                name: row.name,
                pool: row.pool,
                ready: row.ready,
                cordoned: row.cordoned,
                labels: json(&row.labels),
                allocatable: quantities(json::<u64>(&row.allocatable)),
                allocated: quantities(held.amounts.0),
                jobs: held.jobs,
                reservations: row.reservations,
                residents: quantities(residents),
                avoid_end_time: row.avoided_until.and_then(timestamp),
                failed_jobs: (row.avoided_until.map(|_| row.failed_jobs)).unwrap_or_default(),
            }
        });
        Ok(ListNodesResponse {
            nodes: nodes.collect(),
            next_page_token,
        })
    }
}

fn json<T: serde::de::DeserializeOwned>(object: &str) -> BTreeMap<String, T> {
    serde_json::from_str(object).unwrap_or_default()
}

/// Sums open assignments for each of `places`, which are values of `place`, an expression on `nodes`.
async fn held(
    db: &PgPool,
    place: &'static str,
    places: &[String],
) -> Result<HashMap<String, Held>, Status> {
    let mut query = QueryBuilder::<Postgres>::new(format!(
        "select place, coalesce(nullif(jobs.spec, ''), submissions.spec, ''), roles
         from (select {place} as place, job_id, array_agg(role) as roles
               from sluice.jobs
               join sluice.assignments on job_id = id and released_at is null
               join sluice.nodes on nodes.name = node and nodes.cluster = jobs.cluster
               where not closed and not shelved and {place} = any("
    ));
    query.push_bind(places).push(
        ") group by 1, 2) as slots
         join sluice.jobs on jobs.id = job_id
         left join sluice.submissions on submissions.id = submission",
    );
    let mut rows = (query.build_query_as::<(String, Vec<u8>, Vec<i64>)>()).fetch(db);
    let mut held = HashMap::<_, Held>::new();
    while let Some((place, spec, slots)) = rows.try_next().await.map_err(status)? {
        let held = held.entry(place).or_default();
        held.jobs += 1;
        for role in JobSpec::decode(&*spec).unwrap_or_default().roles {
            let count = slots
                .iter()
                .filter(|id| id.cast_unsigned() == role.id)
                .count();
            let request = role.shape.and_then(|shape| shape.request);
            if let Some(request) = request.filter(|_| count > 0) {
                held.amounts.add(&request.amounts, count);
            }
        }
    }
    Ok(held)
}
