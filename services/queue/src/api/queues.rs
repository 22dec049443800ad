//! Reading, pausing and resuming queues.

use std::collections::BTreeMap;

use prost::Message;
use sluice_model::ResourceName;
use sluice_proto::{
    internal,
    v1::{ListQueuesRequest, ListQueuesResponse, QueueInfo},
};
use sqlx::FromRow;
use tonic::Status;

use super::{
    Api,
    access::{Token, Verb},
    audit::Entry,
    jobs::status,
    names::{self, Page},
};

const TO_SEE: &str = "see queues";
const MOST_MISSING: i64 = 100;

#[derive(FromRow)]
struct Row {
    name: String,
    parent: Option<String>,
    weight: i32,
    paused: bool,
    spec: Vec<u8>,
    /// JSON, with CPU in cores.
    usage: String,
    waiting: i64,
    running: i64,
    problem: Option<String>,
}

pub(super) fn quantities(
    amounts: impl IntoIterator<Item = (String, u64)>,
) -> BTreeMap<String, String> {
    let show = |(name, amount): (String, u64)| {
        let quantity = ResourceName::from(&*name).show(amount);
        (name, quantity)
    };
    amounts.into_iter().map(show).collect()
}

/// Reads a view's `usage`, which has CPU in cores.
fn usage(json: &str) -> BTreeMap<String, String> {
    let usage: BTreeMap<String, f64> = serde_json::from_str(json).unwrap_or_default();
    quantities(usage.into_iter().map(|(name, units)| {
        let scale = if name == ResourceName::CPU { 1e3 } else { 1.0 };
        (name, (units * scale).round() as u64)
    }))
}

impl Row {
    fn spec(&self) -> internal::QueueSpec {
        internal::QueueSpec::decode(&*self.spec).unwrap_or_default()
    }
}

impl From<Row> for QueueInfo {
    fn from(row: Row) -> Self {
        let quota = row.spec().quotas.remove("").unwrap_or_default();
        Self {
            name: row.name,
            parent: row.parent.unwrap_or_default(),
            weight: row.weight,
            paused: row.paused,
            guaranteed: quantities(quota.guaranteed),
            limit: quantities(quota.limit),
            usage: usage(&row.usage),
            waiting_jobs: row.waiting,
            running_jobs: row.running,
            problem: row.problem.unwrap_or_default(),
        }
    }
}

impl Api {
    pub(super) async fn queue(&self, token: &Token, name: &str) -> Result<QueueInfo, Status> {
        let name = names::checked("name", name)?;
        (self.access.cluster_wide(token, Verb::ListQueues, TO_SEE)).await?;
        Ok(self.queue_row(name).await?.into())
    }

    pub(super) async fn queues(
        &self,
        token: &Token,
        request: &ListQueuesRequest,
    ) -> Result<ListQueuesResponse, Status> {
        let page = Page::new(request.page_size, &request.page_token)?;
        (self.access.cluster_wide(token, Verb::ListQueues, TO_SEE)).await?;
        let mut rows = self.queue_rows(None, page.after, page.rows()).await?;
        Ok(ListQueuesResponse {
            next_page_token: page.finish(&mut rows, |row| &row.name),
            queues: rows.into_iter().map(Into::into).collect(),
            missing_queues: match request.page_token.is_empty() {
                true => self.missing_queues().await?,
                false => Vec::new(),
            },
        })
    }

    async fn missing_queues(&self) -> Result<Vec<QueueInfo>, Status> {
        let query = sqlx::query_as(
            "select name, usage::text, waiting, running from dashboard.missing_queues
             order by running desc, name limit $1",
        );
        let rows = query.bind(MOST_MISSING).fetch_all(&self.db).await;
        let info = |(name, held, waiting_jobs, running_jobs): (_, String, _, _)| QueueInfo {
            name,
            usage: usage(&held),
            waiting_jobs,
            running_jobs,
            ..QueueInfo::default()
        };
        Ok(rows.map_err(status)?.into_iter().map(info).collect())
    }

    pub(super) async fn set_paused(
        &self,
        token: &Token,
        name: &str,
        paused: bool,
    ) -> Result<QueueInfo, Status> {
        let name = names::checked("name", name)?;
        let to = "pause or resume a queue";
        let actor = self.access.cluster_wide(token, Verb::Operate, to).await?;
        let spec = self.queue_row(name).await?.spec();
        if let Some(fault) = spec.fault.filter(|_| !paused) {
            return Err(Status::failed_precondition(format!(
                "the queue {name} starts nothing because it is invalid: {fault}; \
                 correct it with `kubectl edit queues.sluice.dev {name}`"
            )));
        }
        if spec.paused && !paused {
            return Err(Status::failed_precondition(format!(
                "the queue {name} is paused by its resource; set its spec.paused to false"
            )));
        }
        let insert = "insert into sluice.pauses values ($1, $2) on conflict do nothing";
        let delete = "delete from sluice.pauses where queue = $1";
        let (action, write) = match paused {
            true => ("pause", sqlx::query(insert).bind(name).bind(&actor)),
            false => ("resume", sqlx::query(delete).bind(name)),
        };
        let mut db = self.db.begin().await.map_err(status)?;
        let written = write.execute(&mut *db).await.map_err(status)?;
        let entry = Entry {
            actor: &actor,
            action,
            job: None,
            target: name,
            detail: "",
        };
        match written.rows_affected() {
            0 => db.rollback().await.map_err(status)?,
            _ => entry.commit(db).await?,
        }
        Ok(self.queue_row(name).await?.into())
    }

    async fn queue_row(&self, name: &str) -> Result<Row, Status> {
        let row = self.queue_rows(Some(name), "", 1).await?.pop();
        row.ok_or_else(|| Status::not_found(format!("no queue is named {name}")))
    }

    async fn queue_rows(
        &self,
        only: Option<&str>,
        after: &str,
        most: i64,
    ) -> Result<Vec<Row>, Status> {
        let query = sqlx::query_as(
            "select name, shown.parent, shown.weight, shown.paused, spec, usage::text,
                    waiting, running, shown.problem
             from dashboard.queues as shown join sluice.queues using (name)
             where name = coalesce($1, name) and name > $2 order by name limit $3",
        );
        let query = query.bind(only).bind(after).bind(most);
        query.fetch_all(&self.db).await.map_err(status)
    }
}
