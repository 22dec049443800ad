//! The matchers that are alive, and which of them plans each pool.

use std::time::Duration;

use sqlx::PgPool;

use super::{Lease, Result, batch::batch, types::Interval};
use crate::term::{Shard, Shards};

/// How long a silent matcher keeps its pools.
const LIFE: Duration = Duration::from_secs(5);

pub(super) async fn enlist(db: &PgPool, address: &str, is_leaving: bool) -> Result<()> {
    let life = if is_leaving { Duration::ZERO } else { LIFE };
    let enlist = sqlx::query!(
        "with forgotten as (
             delete from sluice.matchers where address in (
                 select address from sluice.matchers
                 where address <> $1 and expires_at < now() - interval '1 hour' for update skip locked)
         )
         insert into sluice.matchers (address, expires_at) values ($1, now() + $2::interval)
         on conflict (address) do update set expires_at = excluded.expires_at",
        address,
        Interval::from(life),
    );
    enlist.execute(db).await?;
    Ok(())
}

pub(super) async fn live(db: &PgPool) -> Result<Vec<String>> {
    let query = sqlx::query_scalar!(
        "select address from sluice.matchers where expires_at > now() order by address"
    );
    Ok(query.fetch_all(db).await?)
}

pub(super) async fn shards(lease: &Lease) -> Result<Shards> {
    let query = sqlx::query!(
        "select pool, load, matcher, cluster from sluice.deals
         join sluice.clusters on name = cluster where expires_at > now()",
    );
    let mut shards = Shards::default();
    for row in query.fetch_all(lease.unfenced()).await? {
        let shard = Shard {
            pool: row.pool.into(),
            load: row.load.unsigned_abs(),
            matcher: row.matcher,
        };
        match row.cluster == lease.cluster() {
            true => shards.ours.push(shard),
            false => shards.others.push(shard),
        }
    }
    Ok(shards)
}

pub(super) async fn put_shards(lease: &Lease, shards: &[Shard]) -> Result<()> {
    let mut db = lease.begin().await?;
    let clear = sqlx::query!(
        "delete from sluice.deals where cluster = $1",
        lease.cluster()
    );
    clear.execute(&mut *db).await?;
    let insert = batch! {
        for shard in shards;
        write {
            "pool": "text" = shard.pool.as_str(),
            "cluster": "text" = lease.cluster(),
            "matcher": "text" = shard.matcher.as_deref(),
            "load": "int8" = shard.load.cast_signed(),
        }
        sql {
            "insert into sluice.deals (" COLUMNS ") select " VALUES " from " ROWS " on conflict (pool)
             do update set cluster = excluded.cluster, matcher = excluded.matcher, load = excluded.load"
        }
    };
    insert.write_each(&mut db).await?;
    Ok(db.commit().await?)
}
