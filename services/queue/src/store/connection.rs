//! Reaching Postgres, migrating it, and pooling connections to it.

use std::{num::NonZeroU32, time::Duration};

use anyhow::Context as _;
use backon::Retryable;
use sqlx::{
    ConnectOptions, Connection, PgConnection, PgExecutor, PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};

/// Waits for Postgres to be reachable, and brings its schema up to date.
pub(crate) async fn open(url: &str) -> anyhow::Result<PgConnectOptions> {
    // The parser's error could quote the URL, password and all.
    let options: PgConnectOptions = url.parse().ok().context(
        "queue.database_url is not a Postgres URL, such as postgres://user:password@host/sluice",
    )?;
    let options = options
        .application_name("sluice-queue")
        .disable_statement_logging();
    let first = (|| PgConnection::connect_with(&options))
        .retry(sluice_runtime::reconnect_backoff())
        .when(is_passing)
        .notify(|error, _| tracing::warn!(%error, "waiting for Postgres"))
        .await
        .context("cannot connect to queue.database_url")?;
    migrate(first)
        .await
        .context("cannot migrate the database")?;
    Ok(options)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Users {
    Leaders,
    Callers,
}

/// A pool that connects as it is used. The leaders' keeps three connections open, so that neither
/// a turn nor a heartbeat waits for one.
pub(crate) fn pool(options: PgConnectOptions, most: NonZeroU32, users: Users) -> PgPool {
    let ready = if users == Users::Leaders { 3 } else { 0 };
    PgPoolOptions::new()
        .max_connections(most.get())
        .min_connections(most.get().min(ready))
        .acquire_timeout(Duration::from_secs(10))
        .test_before_acquire(false)
        .before_acquire(|connection, state| {
            // A busy leader would otherwise pay a round trip for every query.
            Box::pin(async move {
                let is_fresh = state.idle_for < Duration::from_millis(250);
                Ok(is_fresh || connection.ping().await.is_ok())
            })
        })
        .after_release(|connection, _| {
            // Each would otherwise keep room for the largest batch that it has ever carried.
            connection.shrink_buffers();
            Box::pin(async { Ok(true) })
        })
        .after_connect(move |connection, _| {
            // A frozen leader must not keep its successor waiting on the cluster's row.
            let settings = "set idle_in_transaction_session_timeout = '5s'; set jit = off";
            Box::pin(async move {
                sqlx::raw_sql(settings).execute(&mut *connection).await?;
                if users == Users::Leaders {
                    // Plans are kept, so one that read a small table whole would read a large one too.
                    let by_index = sqlx::raw_sql("set enable_seqscan = off");
                    by_index.execute(connection).await?;
                }
                Ok(())
            })
        })
        .connect_lazy_with(options)
}

/// Whether Postgres is merely absent, starting, stopping or full.
fn is_passing(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Io(_) => true,
        sqlx::Error::Database(error) => {
            (error.code()).is_some_and(|code| code.starts_with("57") || code.starts_with("53"))
        }
        _ => false,
    }
}

/// The migrator holds an advisory lock throughout, so replicas may start together.
async fn migrate(mut connection: PgConnection) -> Result<(), sqlx::Error> {
    let mut migrator = sqlx::migrate!("../../migrations");
    // Unqualified, this table would move with `search_path`, which by default names the user.
    migrator.create_schema("sluice");
    migrator.dangerous_set_table_name("sluice.migrations");
    // During a rolling upgrade an old replica may restart on the new schema.
    migrator.set_ignore_missing(true);
    migrator.run_direct(None, &mut connection, false).await?;
    catch_up_log(&mut connection).await?;
    connection.close().await
}

/// Keeps the log of transitions in order after a restore into another server, whose transactions'
/// ids may be behind the log's positions.
pub(super) async fn catch_up_log(db: impl PgExecutor<'_>) -> sqlx::Result<()> {
    let update = sqlx::query!(
        "update sluice.log_clock set lead = last + 1 - next
         from (select max(position) as last from sluice.transitions) as log,
              (select pg_snapshot_xmax(pg_current_snapshot())::text::bigint as next) as server
         where last >= next + lead",
    );
    update.execute(db).await.map(drop)
}
