//! Leadership of a cluster and its pools: an expiring row, renewed only within its term.

use std::time::Duration;

use sluice_model::ClusterName;
use sqlx::{PgConnection, PgPool};

use super::Error;

#[derive(Clone)]
pub(crate) struct Lease {
    pub(super) db: PgPool,
    pub(super) cluster: ClusterName,
    term: i64,
}

impl Lease {
    /// How long a silent leader keeps its cluster.
    pub(crate) const LIFE: Duration = Duration::from_secs(8);

    /// A controller that reconnects has given up its old stream, so it need not wait for expiry.
    pub(crate) async fn take(
        db: PgPool,
        cluster: ClusterName,
        holder: &str,
        address: &str,
    ) -> Result<Self, Error> {
        let term = sqlx::query_scalar(
            "insert into sluice.clusters as old (name, term, holder, expires_at, address)
             values ($1, 1, $2, now() + make_interval(secs => $3), $4)
             on conflict (name) do update
             set term = old.term + 1, holder = excluded.holder, expires_at = excluded.expires_at,
                 address = excluded.address
             where old.expires_at <= now() or old.holder = excluded.holder
             returning term",
        )
        .bind(cluster.as_str())
        .bind(holder)
        .bind(Self::LIFE.as_secs_f64())
        .bind(address)
        .fetch_optional(&db)
        .await?;
        let term = term.ok_or(Error::Taken)?;
        sqlx::query(super::CATCH_UP).execute(&db).await?;
        Ok(Self { db, cluster, term })
    }

    pub(crate) async fn renew(&self) -> Result<(), Error> {
        self.expire_in(Self::LIFE).await
    }

    pub(crate) async fn release(self) -> Result<(), Error> {
        self.expire_in(Duration::ZERO).await
    }

    async fn expire_in(&self, life: Duration) -> Result<(), Error> {
        let renewed = sqlx::query(
            "update sluice.clusters set expires_at = now() + make_interval(secs => $3)
             where name = $1 and term = $2",
        )
        .bind(self.cluster.as_str())
        .bind(self.term)
        .bind(life.as_secs_f64())
        .execute(&self.db)
        .await?;
        (renewed.rows_affected() == 1)
            .then_some(())
            .ok_or(Error::Deposed)
    }

    /// The fence: until `transaction` ends, nobody else can begin a term.
    pub(super) async fn hold(&self, transaction: &mut PgConnection) -> Result<(), Error> {
        let held =
            sqlx::query("select from sluice.clusters where name = $1 and term = $2 for share")
                .bind(self.cluster.as_str())
                .bind(self.term)
                .fetch_optional(transaction)
                .await?;
        held.map(drop).ok_or(Error::Deposed)
    }
}
