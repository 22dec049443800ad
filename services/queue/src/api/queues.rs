//! Reading, pausing and resuming queues.

use std::{collections::BTreeMap, sync::Arc};

use sluice_model::ResourceName;
use sluice_proto::v1::{ListQueuesRequest, ListQueuesResponse, QueueInfo};
use tonic::Status;

use super::{
    access::{Access, Token, Verb},
    names::{self, Page},
};
use crate::store::{self, QueueRow};

const TO_SEE: &str = "see queues";
const MOST_MISSING: i64 = 100;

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
fn usage(usage: BTreeMap<String, f64>) -> BTreeMap<String, String> {
    quantities(usage.into_iter().map(|(name, units)| {
        let scale = if name == ResourceName::CPU { 1e3 } else { 1.0 };
        (name, (units * scale).round() as u64)
    }))
}

fn info(mut row: QueueRow) -> QueueInfo {
    let quota = row.spec.quotas.remove("").unwrap_or_default();
    QueueInfo {
        name: row.name,
        parent: row.parent.unwrap_or_default(),
        weight: row.weight,
        paused: row.paused,
        guaranteed: quantities(quota.guaranteed),
        limit: quantities(quota.limit),
        usage: usage(row.usage),
        waiting_jobs: row.waiting,
        running_jobs: row.running,
        problem: row.problem.unwrap_or_default(),
    }
}

pub(super) struct Queues {
    pub(super) access: Arc<Access>,
    pub(super) store: store::Queues,
}

impl Queues {
    pub(super) async fn get(&self, token: &Token, name: &str) -> Result<QueueInfo, Status> {
        let name = names::checked("name", name)?;
        (self.access.cluster_wide(token, Verb::ListQueues, TO_SEE)).await?;
        Ok(info(self.row(name).await?))
    }

    pub(super) async fn list(
        &self,
        token: &Token,
        request: &ListQueuesRequest,
    ) -> Result<ListQueuesResponse, Status> {
        let page = Page::new(request.page_size, &request.page_token)?;
        (self.access.cluster_wide(token, Verb::ListQueues, TO_SEE)).await?;
        let mut rows = self.store.list(page.after, page.rows()).await?;
        Ok(ListQueuesResponse {
            next_page_token: page.finish(&mut rows, |row| &row.name),
            queues: rows.into_iter().map(info).collect(),
            missing_queues: match request.page_token.is_empty() {
                true => self
                    .store
                    .missing(MOST_MISSING)
                    .await?
                    .into_iter()
                    .map(info)
                    .collect(),
                false => Vec::new(),
            },
        })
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
        let spec = self.row(name).await?.spec;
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
        self.store.set_paused(name, paused, &actor).await?;
        Ok(info(self.row(name).await?))
    }

    async fn row(&self, name: &str) -> Result<QueueRow, Status> {
        let row = self.store.get(name).await?;
        row.ok_or_else(|| Status::not_found(format!("no queue is named {name}")))
    }
}
