//! Leadership of a cluster and its pools: an expiring row, renewed only within its term.
//!
//! A restore from a backup takes that row back in time. So terms are drawn from the clock, and are
//! never given twice, and a leader that finds its last renewal undone is deposed.

use std::{
    sync::atomic::{AtomicI64, Ordering},
    time::Duration,
};

use sluice_model::ClusterName;
use sqlx::{PgConnection, PgPool};

use crate::term::{Error, LEASE_LIFE};

pub(crate) struct Lease {
    pub(super) db: PgPool,
    pub(super) cluster: ClusterName,
    term: i64,
    /// As last committed, in seconds since the Unix epoch.
    expiry: AtomicI64,
}

impl Lease {
    /// A controller that reconnects has given up its old stream, so it need not wait for expiry.
    pub(crate) async fn take(
        db: PgPool,
        cluster: ClusterName,
        holder: &str,
        address: &str,
    ) -> Result<Self, Error> {
        let taken = sqlx::query_as(
            "insert into sluice.clusters as old (name, term, holder, expires_at, address)
             values ($1, date_part('epoch', now()) * 1000, $2, now() + make_interval(secs => $3), $4)
             on conflict (name) do update
             set term = greatest(old.term + 1, excluded.term), holder = excluded.holder,
                 expires_at = excluded.expires_at, address = excluded.address
             where old.expires_at <= now() or old.holder = excluded.holder
             returning term, floor(date_part('epoch', expires_at))::bigint",
        )
        .bind(cluster.as_str())
        .bind(holder)
        .bind(LEASE_LIFE.as_secs_f64())
        .bind(address)
        .fetch_optional(&db)
        .await?;
        let (term, expiry) = taken.ok_or(Error::Taken)?;
        sqlx::query(super::CATCH_UP).execute(&db).await?;
        Ok(Self {
            db,
            cluster,
            term,
            expiry: AtomicI64::new(expiry),
        })
    }

    pub(crate) async fn renew(&self) -> Result<(), Error> {
        self.expire_in(LEASE_LIFE).await
    }

    pub(crate) async fn release(&self) -> Result<(), Error> {
        self.expire_in(Duration::ZERO).await
    }

    async fn expire_in(&self, life: Duration) -> Result<(), Error> {
        let renewed = sqlx::query_scalar(
            "update sluice.clusters set expires_at = now() + make_interval(secs => $3)
             where name = $1 and term = $2 and expires_at >= to_timestamp($4)
             returning floor(date_part('epoch', expires_at))::bigint",
        )
        .bind(self.cluster.as_str())
        .bind(self.term)
        .bind(life.as_secs_f64())
        .bind(self.expiry.load(Ordering::Relaxed))
        .fetch_optional(&self.db)
        .await?;
        (self.expiry).store(renewed.ok_or(Error::Deposed)?, Ordering::Relaxed);
        Ok(())
    }

    /// The fence: until `transaction` ends, nobody else can begin a term.
    pub(super) async fn hold(&self, transaction: &mut PgConnection) -> Result<(), Error> {
        let held = sqlx::query(
            "select from sluice.clusters
             where name = $1 and term = $2 and expires_at >= to_timestamp($3) for share",
        )
        .bind(self.cluster.as_str())
        .bind(self.term)
        .bind(self.expiry.load(Ordering::Relaxed))
        .fetch_optional(transaction)
        .await?;
        held.map(drop).ok_or(Error::Deposed)
    }
}
