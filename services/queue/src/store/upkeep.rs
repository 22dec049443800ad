//! Vacuums and analyses the busy tables when autovacuum, which comes only once a minute, is far behind.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use sqlx::{AssertSqlSafe, PgPool};

const PERIOD: Duration = Duration::from_secs(5);
/// Rests this many times as long as it worked, since an old snapshot can make the work futile.
const REST: u32 = 10;

pub(crate) async fn keep_up_for_ever(db: &PgPool) -> Infallible {
    loop {
        let began = Instant::now();
        if let Err(error) = keep_up(db).await {
            tracing::debug!(%error, "cannot vacuum");
        }
        let rest = began.elapsed().saturating_mul(REST);
        tokio::time::sleep(rest.clamp(PERIOD, Duration::from_mins(10))).await;
    }
}

async fn keep_up(db: &PgPool) -> sqlx::Result<()> {
    // Analysing also discards every connection's plans, which suit the table as it was.
    let overdue = sqlx::query_scalar!(
        r#"select format(case when is_littered then 'vacuum (skip_locked, truncate false) %s'
                              else 'analyze (skip_locked) %s' end, oid::regclass) as "statement!"
           from pg_class, pg_stat_get_live_tuples(oid) as live,
                lateral (select pg_stat_get_dead_tuples(oid) > 50000 + live / 2 as is_littered) as it
           where oid = any('{sluice.jobs, sluice.transitions, sluice.assignments, sluice.submissions}'::regclass[])
             and (is_littered or live > 30000 + 4 * reltuples)"#,
    );
    for statement in overdue.fetch_all(db).await? {
        sqlx::raw_sql(AssertSqlSafe(statement)).execute(db).await?;
    }
    Ok(())
}
