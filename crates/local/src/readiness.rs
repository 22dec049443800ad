//! What Postgres shows of whether the services have found one another.

use anyhow::{Context, Result, ensure};
use sqlx::{Connection, PgConnection};

use crate::wait;

/// When the cluster's lease ends if it is live, in seconds since the epoch.
pub(crate) async fn lease_end(database_url: &str, cluster: &str) -> Result<Option<f64>> {
    let mut connection = PgConnection::connect(database_url).await?;
    let query = sqlx::query_scalar(
        "SELECT date_part('epoch', max(expires_at)) FROM sluice.clusters
         WHERE name = $1 AND expires_at > now()",
    )
    .bind(cluster);
    let end = query.fetch_one(&mut connection).await;
    connection.close().await?;
    Ok(end?)
}

/// Waits until the controller leads its cluster, which a killed run's lease may hold until `stale_end`.
pub(crate) async fn until_leading(
    database_url: &str,
    cluster: &str,
    stale_end: Option<f64>,
) -> Result<()> {
    wait::until("the controller to reach the queue", async || {
        let end = lease_end(database_url, cluster).await?;
        ensure!(end > stale_end, "its cluster has no leader");
        Ok(())
    })
    .await
}

/// Waits until the queue knows Slurm's partition as a pool.
pub(crate) async fn until_slurm_is_a_pool(database_url: &str) -> Result<()> {
    wait::until("Slurm's pool", async || {
        let mut connection = PgConnection::connect(database_url).await?;
        let query = sqlx::query("SELECT FROM sluice.pools WHERE backend = 'slurm'");
        let pool = query.fetch_optional(&mut connection).await;
        connection.close().await?;
        pool?
            .map(drop)
            .context("the controller has not reported it")
    })
    .await
}
