//! What the API must know to admit a submission: the queues, the pools, and how many jobs wait.

use sluice_model::{ClusterName, PoolName};
use sqlx::PgPool;

use super::Result;
use crate::{
    store::queues::tenancy_since,
    term::{Error, StoredTenancy},
};

#[derive(Clone)]
pub(crate) struct Pool {
    pub(crate) name: PoolName,
    pub(crate) cluster: ClusterName,
    pub(crate) is_slurm: bool,
}

pub(crate) struct QueueDepth {
    pub(crate) queue: String,
    pub(crate) waiting: u64,
    /// The waiting jobs that are in leaders' memory, or are first on a shelf and soon will be.
    pub(crate) active: u64,
}

pub(crate) struct Admission(pub(super) PgPool);

impl Admission {
    /// Absent if `version` is still current.
    pub(crate) async fn tenancy_since(
        &self,
        cluster: &ClusterName,
        version: i64,
    ) -> Result<Option<StoredTenancy>, Error> {
        tenancy_since(&self.0, cluster.as_str(), version).await
    }

    pub(crate) async fn depths(&self) -> Result<Vec<QueueDepth>> {
        let query = sqlx::query!(
            r#"select queue as "queue!", sum(waiting)::bigint as "waiting!", sum(active)::bigint as "active!"
               from (select queue, waiting, waiting as active from sluice.backlog
                     union all select queue, jobs, 1 from sluice.shelves) as parts
               group by queue"#,
        );
        let depths = query.map(|row| QueueDepth {
            queue: row.queue,
            waiting: row.waiting.unsigned_abs(),
            active: row.active.unsigned_abs(),
        });
        Ok(depths.fetch_all(&self.0).await?)
    }

    pub(crate) async fn pools(&self) -> Result<Vec<Pool>> {
        let query = sqlx::query_as!(
            Pool,
            r#"select name, cluster, backend = 'slurm' as "is_slurm!" from sluice.pools order by name"#,
        );
        Ok(query.fetch_all(&self.0).await?)
    }

    /// How many jobs of a namespace wait in a queue, counting no further than `most`.
    pub(crate) async fn waiting(&self, queue: &str, namespace: &str, most: u64) -> Result<u64> {
        let query = sqlx::query_scalar!(
            r#"select count(*) as "count!" from (
                   select from sluice.jobs where namespace = $1 and queue = $2 and state <= 'dispatched'
                   order by id desc limit $3) as waiting"#,
            namespace,
            queue,
            most.cast_signed(),
        );
        Ok(query.fetch_one(&self.0).await?.unsigned_abs())
    }
}
