//! Read-only snapshots of the `dashboard` views.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, ensure};
use sluice_model::State;
use sqlx::{
    ConnectOptions, Decode, PgPool, PgTransaction, Postgres,
    error::BoxDynError,
    postgres::{PgConnectOptions, PgPoolOptions, PgValueRef},
    types::Json,
};

use crate::Config;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(crate) struct Database {
    pool: PgPool,
    statement_timeout: Duration,
}

/// One instant of the database. Times everywhere are seconds since the epoch, by its clock.
pub(crate) struct Snapshot {
    pub(crate) db: PgTransaction<'static>,
    pub(crate) now: f64,
}

impl Database {
    /// Connects when first used, so that the dashboard is there to say that Postgres is not.
    pub(crate) fn new(config: &Config) -> anyhow::Result<Self> {
        // The parser's error could quote the URL, password and all.
        let url = config.database_url.as_deref();
        let options: PgConnectOptions = url.and_then(|url| url.parse().ok()).context(
            "dashboard.database_url must be a Postgres URL, such as postgres://user:password@host/sluice",
        )?;
        let allowed = Duration::from_millis(100)..=Duration::from_mins(1);
        ensure!(
            allowed.contains(&config.statement_timeout),
            "dashboard.statement_timeout must be from 100ms to 1m"
        );
        let options = options.application_name("sluice-dashboard");
        let pool = PgPoolOptions::new()
            .max_connections(config.database_connections.get())
            .acquire_timeout(CONNECT_TIMEOUT)
            .connect_lazy_with(options.disable_statement_logging());
        Ok(Self {
            pool,
            statement_timeout: config.statement_timeout,
        })
    }

    /// How long a whole page may take. A frozen server enforces no timeout of its own.
    pub(crate) fn patience(&self) -> Duration {
        CONNECT_TIMEOUT + 2 * self.statement_timeout
    }

    pub(crate) async fn snapshot(&self) -> sqlx::Result<Snapshot> {
        let begin = "begin isolation level repeatable read read only";
        let mut db = self.pool.begin_with(begin).await?;
        // Settings last only for the transaction, so that a pooler cannot hand them to another client.
        // A login with wider rights, such as the owner's, drops them for the role's if it can.
        let prepare = sqlx::query!(
            r#"select date_part('epoch', now()) as "now!",
                      set_config('statement_timeout', $1, true) as statement_timeout,
                      set_config('idle_in_transaction_session_timeout', $1, true) as idle_timeout,
                      set_config('jit', 'off', true) as jit,
                      set_config('plan_cache_mode', 'force_custom_plan', true) as plan_cache_mode,
                      (select set_config('role', rolname, true) from pg_roles
                       where rolname = 'sluice_dashboard' and has_schema_privilege(oid, 'dashboard', 'usage')
                         and pg_has_role(oid, case when current_setting('server_version_num')::int < 160000
                                                   then 'member' else 'set' end)) as role"#,
            self.statement_timeout.as_millis().to_string(),
        );
        let now = prepare.fetch_one(&mut *db).await?.now;
        Ok(Snapshot { db, now })
    }
}

/// A `state` column.
#[derive(Clone, Copy)]
pub(crate) struct JobState(pub(crate) State);

impl Decode<'_, Postgres> for JobState {
    fn decode(value: PgValueRef<'_>) -> Result<Self, BoxDynError> {
        let word = <&str as Decode<Postgres>>::decode(value)?;
        let state = State::parse(word).map(Self);
        state.ok_or_else(|| format!("{word:?} is not a state").into())
    }
}

/// A JSON column of amounts by resource.
#[derive(Clone, Default)]
pub(crate) struct Amounts(pub(crate) BTreeMap<String, f64>);

impl Decode<'_, Postgres> for Amounts {
    fn decode(value: PgValueRef<'_>) -> Result<Self, BoxDynError> {
        <Json<_> as Decode<Postgres>>::decode(value).map(|Json(amounts)| Self(amounts))
    }
}

impl Amounts {
    pub(crate) fn get(&self, resource: &str) -> Option<f64> {
        self.0.get(resource).copied()
    }

    pub(crate) fn add(&mut self, other: &Self) {
        for (resource, amount) in &other.0 {
            *self.0.entry(resource.clone()).or_default() += amount;
        }
    }
}
