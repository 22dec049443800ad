//! Clusters, pools and nodes, and the slots that jobs hold on them.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use prost::Message;
use sluice_model::Labels;
use sluice_proto::internal;
use sqlx::{PgPool, types::Json};

use super::Result;
use crate::store::types::Timestamp;

/// By resource name, with CPU in thousandths.
type Amounts = BTreeMap<String, u64>;

pub(crate) struct PoolRow {
    pub(crate) name: String,
    pub(crate) cluster: String,
    pub(crate) backend: String,
    pub(crate) connected: bool,
    pub(crate) matcher: Option<String>,
}

/// Nodes of one pool that add the same to its figures.
pub(crate) struct NodeGroup {
    pub(crate) pool: String,
    pub(crate) is_usable: bool,
    /// What each of them has, and what unmanaged pods request of each.
    pub(crate) allocatable: Amounts,
    pub(crate) unmanaged: Amounts,
    pub(crate) count: i32,
    pub(crate) avoided: i32,
}

pub(crate) struct ListedNode {
    /// `NAME/CLUSTER`, since nodes of different clusters may share a name.
    pub(crate) key: String,
    pub(crate) name: String,
    pub(crate) pool: String,
    pub(crate) ready: bool,
    pub(crate) cordoned: bool,
    pub(crate) labels: Labels,
    pub(crate) allocatable: Amounts,
    pub(crate) unmanaged: Amounts,
    pub(crate) reservations: Vec<String>,
    pub(crate) avoided_until: Option<Timestamp>,
    pub(crate) failed_jobs: Vec<i64>,
}

/// One job's open assignments in one pool, or on one node.
pub(crate) struct Slots {
    /// The pool's name, or the node's key.
    pub(crate) location: String,
    pub(crate) spec: internal::JobSpec,
    /// The role of each.
    pub(crate) roles: Vec<i64>,
}

/// Hands `each` the [`Slots`] of every job at these locations, which are values of an expression on `nodes`.
macro_rules! for_each_job {
    ($db:expr, $location:literal, $locations:expr, $each:expr) => {{
        let query = sqlx::query!(
            r#"select location as "location!", roles as "roles!",
                      coalesce(nullif(jobs.spec, ''), submissions.spec, '') as "spec!"
               from (select "#
                + $location
                + " as location, job_id, array_agg(role) as roles
                     from sluice.jobs
                     join sluice.assignments on job_id = id and released_at is null
                     join sluice.nodes on nodes.name = node and nodes.cluster = jobs.cluster
                     where not closed and not shelved and "
                + $location
                + " = any($1)
                     group by 1, 2) as slots
               join sluice.jobs on jobs.id = job_id
               left join sluice.submissions on submissions.id = submission",
            $locations
        );
        let mut rows = query.fetch($db);
        while let Some(row) = rows.try_next().await? {
            $each(Slots {
                location: row.location,
                spec: internal::JobSpec::decode(&*row.spec).unwrap_or_default(),
                roles: row.roles,
            });
        }
        Ok(())
    }};
}

#[derive(Clone)]
pub(crate) struct Fleet(pub(super) PgPool);

impl Fleet {
    /// Every cluster but `home`, with the address of its controllers while one of them leads.
    pub(crate) async fn remote_clusters(
        &self,
        home: &str,
    ) -> Result<BTreeMap<String, Option<String>>> {
        let query = sqlx::query!(
            "select name, case when expires_at > now() then address end as address
             from sluice.clusters where name <> $1",
            home,
        );
        let rows = query.fetch_all(&self.0).await?.into_iter();
        Ok(rows.map(|row| (row.name, row.address)).collect())
    }

    pub(crate) async fn pools(&self, after: &str, most: i64) -> Result<Vec<PoolRow>> {
        let query = sqlx::query_as!(
            PoolRow,
            r#"select name as "name!", cluster as "cluster!", backend as "backend!",
                      connected as "connected!", matcher
               from dashboard.pools where name > $1 order by name limit $2"#,
            after,
            most,
        );
        Ok(query.fetch_all(&self.0).await?)
    }

    pub(crate) async fn node_groups(&self, pools: &[String]) -> Result<Vec<NodeGroup>> {
        let query = sqlx::query!(
            r#"select pool, ready and not cordoned as "is_usable!",
                      allocatable as "allocatable: Json<Amounts>",
                      unmanaged_requests as "unmanaged: Json<Amounts>", count(*)::integer as "count!",
                      count(*) filter (where avoided_until > now())::integer as "avoided!"
               from sluice.nodes where pool = any($1) group by 1, 2, 3, 4"#,
            pools,
        );
        let groups = query.map(|row| NodeGroup {
            pool: row.pool,
            is_usable: row.is_usable,
            allocatable: row.allocatable.0,
            unmanaged: row.unmanaged.0,
            count: row.count,
            avoided: row.avoided,
        });
        Ok(groups.fetch_all(&self.0).await?)
    }

    /// Those whose keys come after `after`.
    pub(crate) async fn nodes(
        &self,
        pool: Option<&str>,
        after: &str,
        most: i64,
    ) -> Result<Vec<ListedNode>> {
        let (name, cluster) = after.split_once('/').unwrap_or((after, ""));
        let query = sqlx::query!(
            r#"select name, cluster, pool, ready, cordoned, labels as "labels: Json<Labels>",
                      allocatable as "allocatable: Json<Amounts>",
                      unmanaged_requests as "unmanaged: Json<Amounts>", reservations, failed_jobs,
                      case when avoided_until > now() then avoided_until end as avoided_until
               from sluice.nodes where (name, cluster) > ($1, $2) and pool = coalesce($3, pool)
               order by name, cluster limit $4"#,
            name,
            cluster,
            pool,
            most,
        );
        let nodes = query.map(|row| ListedNode {
            key: format!("{}/{}", row.name, row.cluster),
            name: row.name,
            pool: row.pool,
            ready: row.ready,
            cordoned: row.cordoned,
            labels: row.labels.0,
            allocatable: row.allocatable.0,
            unmanaged: row.unmanaged.0,
            reservations: row.reservations,
            avoided_until: row.avoided_until,
            failed_jobs: row.failed_jobs,
        });
        Ok(nodes.fetch_all(&self.0).await?)
    }

    pub(crate) async fn slots_in_pools(
        &self,
        pools: &[String],
        mut each: impl FnMut(Slots),
    ) -> Result<()> {
        for_each_job!(&self.0, "nodes.pool", pools, each)
    }

    pub(crate) async fn slots_on_nodes(
        &self,
        keys: &[String],
        mut each: impl FnMut(Slots),
    ) -> Result<()> {
        for_each_job!(&self.0, "nodes.name || '/' || nodes.cluster", keys, each)
    }
}
