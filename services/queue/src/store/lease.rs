//! Leadership of a cluster and its pools: an expiring row, renewed only within its term.
//!
//! A restore from a backup takes that row back in time. So terms are drawn from the clock, and are
//! never given twice, and a leader that finds its last renewal undone is deposed.

use std::{
    sync::atomic::{AtomicI64, Ordering},
    time::Duration,
};

use sluice_model::ClusterName;
use sqlx::{PgConnection, PgPool, PgTransaction};

use super::{
    Result,
    connection::catch_up_log,
    types::{Interval, Timestamp},
};
use crate::term::{Error, LEASE_LIFE};

/// One leader's right to write for one cluster. The rest of the store writes through [`Self::begin`].
pub(super) struct Lease {
    db: PgPool,
    cluster: ClusterName,
    term: i64,
    /// The microseconds of its expiry, as last committed.
    expiry: AtomicI64,
}

impl Lease {
    /// A controller that reconnects has given up its old stream, so it need not wait for expiry.
    pub(super) async fn take(
        db: PgPool,
        cluster: ClusterName,
        holder: &str,
        address: &str,
    ) -> Result<Self> {
        let take = sqlx::query!(
            r#"insert into sluice.clusters as old (name, term, holder, expires_at, address)
               values ($1, date_part('epoch', now()) * 1000, $2, now() + $3::interval, $4)
               on conflict (name) do update
               set term = greatest(old.term + 1, excluded.term), holder = excluded.holder,
                   expires_at = excluded.expires_at, address = excluded.address
               where old.expires_at <= now() or old.holder = excluded.holder
               returning term, date_trunc('second', expires_at) as "expiry!""#,
            cluster.as_str(),
            holder,
            Interval::from(LEASE_LIFE),
            address,
        );
        let taken = take.fetch_optional(&db).await?.ok_or(Error::Taken)?;
        catch_up_log(&db).await?;
        Ok(Self {
            db,
            cluster,
            term: taken.term,
            expiry: AtomicI64::new(taken.expiry.micros()),
        })
    }

    pub(super) fn cluster(&self) -> &str {
        self.cluster.as_str()
    }

    /// For reading, and for advice that does no harm if it is written late.
    pub(super) fn unfenced(&self) -> &PgPool {
        &self.db
    }

    /// A transaction that no other leader's can overlap or follow.
    pub(super) async fn begin(&self) -> Result<PgTransaction<'static>> {
        let mut db = self.db.begin().await?;
        self.hold(&mut db).await?;
        Ok(db)
    }

    /// The fence: until `transaction` ends, nobody else can begin a term.
    pub(super) async fn hold(&self, transaction: &mut PgConnection) -> Result<()> {
        let hold = sqlx::query!(
            "select from sluice.clusters where name = $1 and term = $2 and expires_at >= $3 for share",
            self.cluster(),
            self.term,
            self.expiry(),
        );
        hold.fetch_optional(transaction)
            .await?
            .map(drop)
            .ok_or(Error::Deposed)
    }

    pub(super) async fn expire_in(&self, life: Duration) -> Result<()> {
        let renew = sqlx::query_scalar!(
            r#"update sluice.clusters set expires_at = now() + $3::interval
               where name = $1 and term = $2 and expires_at >= $4
               returning date_trunc('second', expires_at) as "expiry!""#,
            self.cluster(),
            self.term,
            Interval::from(life),
            self.expiry(),
        );
        let expiry = renew
            .fetch_optional(&self.db)
            .await?
            .ok_or(Error::Deposed)?;
        self.expiry.store(expiry.micros(), Ordering::Relaxed);
        Ok(())
    }

    fn expiry(&self) -> Timestamp {
        Timestamp::from_micros(self.expiry.load(Ordering::Relaxed))
    }
}
