//! The matchers that are alive, and the pools that are dealt to them.

use std::time::Duration;

use sqlx::PgPool;

use super::{Error, Lease, batch::Batch};
use crate::term::{Shard, Shards};

/// How long a silent matcher keeps its pools.
const LIFE: Duration = Duration::from_secs(5);

pub(crate) async fn enlist(db: &PgPool, address: &str, is_leaving: bool) -> Result<(), Error> {
    sqlx::query(
        "with forgotten as (
             delete from sluice.matchers where address in (
                 select address from sluice.matchers
                 where address <> $1 and expires_at < now() - interval '1 hour' for update skip locked)
         )
         insert into sluice.matchers values ($1, now() + make_interval(secs => $2))
         on conflict (address) do update set expires_at = excluded.expires_at",
    )
    .bind(address)
    .bind(if is_leaving { 0.0 } else { LIFE.as_secs_f64() })
    .execute(db)
    .await?;
    Ok(())
}

impl Lease {
    pub(crate) async fn live_matchers(&self) -> Result<Vec<String>, Error> {
        let sql = "select address from sluice.matchers where expires_at > now() order by address";
        Ok(sqlx::query_scalar(sql).fetch_all(&self.db).await?)
    }

    pub(crate) async fn hands(&self) -> Result<Shards, Error> {
        let rows: Vec<(String, i64, Option<String>, bool)> = sqlx::query_as(
            "select pool, load, matcher, cluster = $1 from sluice.deals
             join sluice.clusters on name = cluster where expires_at > now()",
        )
        .bind(self.cluster.as_str())
        .fetch_all(&self.db)
        .await?;
        let mut hands = Shards::default();
        for (pool, load, matcher, is_ours) in rows {
            let hand = Shard {
                pool: pool.into(),
                load: load.unsigned_abs(),
                matcher,
            };
            match is_ours {
                true => hands.ours.push(hand),
                false => hands.others.push(hand),
            }
        }
        Ok(hands)
    }

    /// Replaces this cluster's.
    pub(crate) async fn put_hands(&self, hands: &[Shard]) -> Result<(), Error> {
        let mut commit = self.begin().await?;
        sqlx::query("delete from sluice.deals where cluster = $1")
            .bind(self.cluster.as_str())
            .execute(&mut *commit.db)
            .await?;
        Batch::new(
            hands.iter(),
            "insert into sluice.deals select * from unnest($1, $2, $3, $4) on conflict (pool)
             do update set cluster = excluded.cluster, matcher = excluded.matcher, load = excluded.load",
        )
        .column(|hand| hand.pool.as_str())
        .column(|_| self.cluster.as_str())
        .column(|hand| hand.matcher.as_deref())
        .column(|hand| hand.load.cast_signed())
        .write(&mut commit.db)
        .await?;
        commit.finish().await
    }
}
