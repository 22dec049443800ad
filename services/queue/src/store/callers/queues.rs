//! Reads queues with their usage, and pauses them.

use std::collections::BTreeMap;

use prost::Message;
use sluice_proto::internal;
use sqlx::{PgPool, types::Json};

use super::{Result, audit::AuditRecord};

/// By resource name, with CPU in cores.
type Usage = BTreeMap<String, f64>;

#[derive(Default)]
pub(crate) struct QueueRow {
    pub(crate) name: String,
    pub(crate) parent: Option<String>,
    pub(crate) weight: i32,
    pub(crate) paused: bool,
    pub(crate) spec: internal::QueueSpec,
    pub(crate) usage: Usage,
    pub(crate) waiting: i64,
    pub(crate) running: i64,
    pub(crate) problem: Option<String>,
}

pub(crate) struct Queues(pub(super) PgPool);

impl Queues {
    pub(crate) async fn get(&self, name: &str) -> Result<Option<QueueRow>> {
        Ok(self.read(Some(name), "", 1).await?.pop())
    }

    pub(crate) async fn list(&self, after: &str, most: i64) -> Result<Vec<QueueRow>> {
        self.read(None, after, most).await
    }

    async fn read(&self, only: Option<&str>, after: &str, most: i64) -> Result<Vec<QueueRow>> {
        let query = sqlx::query!(
            r#"select name as "name!", shown.parent, shown.weight as "weight!", shown.paused as "paused!",
                      spec as "spec!", usage as "usage!: Json<Usage>", waiting as "waiting!",
                      running as "running!", shown.problem
               from dashboard.queues as shown join sluice.queues using (name)
               where name = coalesce($1, name) and name > $2 order by name limit $3"#,
            only,
            after,
            most,
        );
        let rows = query.map(|row| QueueRow {
            name: row.name,
            parent: row.parent,
            weight: row.weight,
            paused: row.paused,
            spec: internal::QueueSpec::decode(&*row.spec).unwrap_or_default(),
            usage: row.usage.0,
            waiting: row.waiting,
            running: row.running,
            problem: row.problem,
        });
        Ok(rows.fetch_all(&self.0).await?)
    }

    /// Queues that do not exist, but that unfinished jobs name. The busiest come first.
    pub(crate) async fn missing(&self, most: i64) -> Result<Vec<QueueRow>> {
        let query = sqlx::query!(
            r#"select name as "name!", usage as "usage!: Json<Usage>", waiting as "waiting!", running as "running!"
               from dashboard.missing_queues order by running desc, name limit $1"#,
            most,
        );
        let rows = query.map(|row| QueueRow {
            name: row.name,
            usage: row.usage.0,
            waiting: row.waiting,
            running: row.running,
            ..QueueRow::default()
        });
        Ok(rows.fetch_all(&self.0).await?)
    }

    /// Records nothing if the queue is as asked already.
    pub(crate) async fn set_paused(&self, name: &str, paused: bool, actor: &str) -> Result<()> {
        let (action, write) = if paused {
            let insert = sqlx::query!(
                "insert into sluice.pauses (queue, actor) values ($1, $2) on conflict do nothing",
                name,
                actor,
            );
            ("pause", insert)
        } else {
            let delete = sqlx::query!("delete from sluice.pauses where queue = $1", name);
            ("resume", delete)
        };
        let mut db = self.0.begin().await?;
        if write.execute(&mut *db).await?.rows_affected() == 0 {
            return Ok(db.rollback().await?);
        }
        let record = AuditRecord {
            actor,
            action,
            job: None,
            target: name,
            detail: "",
        };
        Ok(record.commit(db).await?)
    }
}
