//! Reserving nodes for a time.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use prost::Message;
use sluice_model::{NodeSelector, NodeSelectorTerm, Operator, Requirement};
use sluice_proto::{
    internal,
    v1::{
        ListNodeReservationsRequest, ListNodeReservationsResponse, NodeReservation,
        node_reservation::Expiration,
    },
};
use sqlx::FromRow;
use tonic::Status;

use super::{
    Api,
    access::{Token, Verb},
    audit::Entry,
    errors,
    filter::{LONGEST_SPAN, span},
    jobs::{status, timestamp},
    names::{self, Page},
    selector,
};

const MOST_NODES: usize = 5000;
const TO_RESERVE: &str = "reserve nodes";
const TO_SEE: &str = "see reservations";

/// Times are seconds since the Unix epoch.
#[derive(FromRow)]
struct Row {
    name: String,
    cluster: String,
    selector: Vec<u8>,
    nodes: String,
    starts: f64,
    ends: f64,
    queue: Option<String>,
    actor: String,
}

impl From<Row> for NodeReservation {
    fn from(row: Row) -> Self {
        let selector = internal::NodeSelector::decode(&*row.selector).unwrap_or_default();
        let tests = selector.terms.into_iter().flat_map(|term| term.name);
        let nodes: Vec<_> = tests.flat_map(|test| test.values).collect();
        Self {
            name: row.name,
            cluster: row.cluster,
            node_selector: if nodes.is_empty() {
                row.nodes
            } else {
                String::new()
            },
            nodes,
            start_time: timestamp(row.starts),
            expiration: timestamp(row.ends).map(Expiration::EndTime),
            queue: row.queue.unwrap_or_default(),
            creator: row.actor,
        }
    }
}

fn invalid(field: &str, description: impl std::fmt::Display) -> Status {
    errors::invalid(format_args!("node_reservation.{field}"), description)
}

fn not_found(name: &str) -> Status {
    Status::not_found(format!("no reservation is named {name}"))
}

/// The nodes as the matcher needs them, and in words.
fn nodes(asked: &NodeReservation) -> Result<(NodeSelector, String), Status> {
    let (mut term, text) = (NodeSelectorTerm::default(), asked.node_selector.trim());
    let words = match (asked.nodes.len(), text) {
        (count, "") if !(1..=MOST_NODES).contains(&count) => {
            return Err(invalid(
                "nodes",
                format_args!("give 1 to {MOST_NODES} names, or a node_selector"),
            ));
        }
        (0, _) => {
            term.labels = selector::parse(text).ok_or_else(|| {
                invalid(
                    "node_selector",
                    format_args!(
                        "must be a label selector of at most {} bytes, \
                     such as \"rack=r1,gpu in (a100,h100)\"",
                        selector::LONGEST
                    ),
                )
            })?;
            text.to_owned()
        }
        (_, "") => {
            for name in &asked.nodes {
                names::checked("node_reservation.nodes", name)?;
            }
            term.name.push(Requirement {
                key: "metadata.name".into(),
                operator: Operator::In,
                values: asked.nodes.clone(),
            });
            asked.nodes.join(",")
        }
        _ => return Err(invalid("nodes", "give either these or a node_selector")),
    };
    Ok((NodeSelector(vec![term]), words))
}

/// Its start and end, since the Unix epoch.
fn window(asked: &NodeReservation) -> Result<[Duration; 2], Status> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH);
    let now = now.unwrap_or_default();
    let moment = |field: &str, time: prost_types::Timestamp| {
        let seconds = u64::try_from(time.seconds).map(Duration::from_secs);
        let nanos = u64::try_from(time.nanos).map(Duration::from_nanos);
        let parts = seconds.ok().zip(nanos.ok());
        let moment = parts.map(|(seconds, nanos)| seconds.saturating_add(nanos));
        moment.ok_or_else(|| invalid(field, "must be a time after 1970"))
    };
    let start = asked.start_time.map(|time| moment("start_time", time));
    let start = start.transpose()?.unwrap_or(now);
    let end = match asked.expiration {
        Some(Expiration::EndTime(time)) => moment("end_time", time)?,
        Some(Expiration::Duration(it)) => start + span("node_reservation.duration", it)?,
        None => return Err(invalid("end_time", "give this or a duration")),
    };
    let rule = if end <= now {
        "must be in the future"
    } else if end > now + LONGEST_SPAN {
        "must be within 3650 days"
    } else if end.saturating_sub(start).as_secs() == 0 {
        "must be at least a second after start_time"
    } else {
        return Ok([start, end]);
    };
    Err(invalid("end_time", rule))
}

impl Api {
    pub(super) async fn reserve(
        &self,
        token: &Token,
        asked: &NodeReservation,
    ) -> Result<NodeReservation, Status> {
        let name = names::checked("node_reservation.name", &asked.name)?;
        let ((selector, words), [start, end]) = (nodes(asked)?, window(asked)?);
        let queue = Some(&*asked.queue).filter(|queue| !queue.is_empty());
        let queue = queue.map(|queue| names::checked("node_reservation.queue", queue));
        let queue = queue.transpose()?;
        let cluster = match &*asked.cluster {
            "" => &self.home_cluster,
            cluster => names::checked("node_reservation.cluster", cluster)?,
        };
        let actor = (self.access.cluster_wide(token, Verb::Operate, TO_RESERVE)).await?;
        self.must_exist(cluster, queue).await?;

        let mut db = self.db.begin().await.map_err(status)?;
        let ended = sqlx::query("delete from sluice.reservations where ends_at <= now()");
        ended.execute(&mut *db).await.map_err(status)?;
        let insert = sqlx::query_as(
            "insert into sluice.reservations
             values ($1, $2, $3, $4, to_timestamp($5), to_timestamp($6), $7, $8)
             on conflict do nothing returning *, $5 as starts, $6 as ends",
        )
        .bind(name)
        .bind(cluster)
        .bind(internal::NodeSelector::from(&selector).encode_to_vec())
        .bind(&words)
        .bind(start.as_secs_f64())
        .bind(end.as_secs_f64())
        .bind(queue)
        .bind(&actor);
        let row: Option<Row> = insert.fetch_optional(&mut *db).await.map_err(status)?;
        let row = row.ok_or_else(|| {
            Status::already_exists(format!(
                "a reservation is named {name} already; delete it, or choose another name"
            ))
        })?;
        let [start, end] =
            [start, end].map(|it| humantime::format_rfc3339_seconds(UNIX_EPOCH + it));
        let purpose = queue.map_or("maintenance".into(), |queue| format!("the queue {queue}"));
        let entry = Entry {
            actor: &actor,
            action: "reserve",
            job: None,
            target: name,
            detail: &format!("{words} from {start} to {end} for {purpose}"),
        };
        entry.commit(db).await?;
        Ok(row.into())
    }

    async fn must_exist(&self, cluster: &str, queue: Option<&str>) -> Result<(), Status> {
        let query = sqlx::query_as(
            "select exists (select from sluice.clusters where name = $1),
                    exists (select from sluice.queues where name = $2)",
        );
        let known = query.bind(cluster).bind(queue).fetch_one(&self.db).await;
        match (known.map_err(status)?, queue) {
            ((false, _), _) => Err(Status::failed_precondition(format!(
                "no controller has reported a cluster named {cluster}; name one that has"
            ))),
            ((true, false), Some(queue)) => Err(Status::failed_precondition(format!(
                "no queue is named {queue}; create its Queue resource first"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) async fn unreserve(&self, token: &Token, name: &str) -> Result<(), Status> {
        let name = names::checked("name", name)?;
        let actor = (self.access.cluster_wide(token, Verb::Operate, TO_RESERVE)).await?;
        let mut db = self.db.begin().await.map_err(status)?;
        let sql = "delete from sluice.reservations where name = $1 returning nodes";
        let nodes = sqlx::query_scalar(sql).bind(name).fetch_optional(&mut *db);
        let nodes: Option<String> = nodes.await.map_err(status)?;
        let entry = Entry {
            actor: &actor,
            action: "unreserve",
            job: None,
            target: name,
            detail: &nodes.ok_or_else(|| not_found(name))?,
        };
        entry.commit(db).await
    }

    pub(super) async fn reservation(
        &self,
        token: &Token,
        name: &str,
    ) -> Result<NodeReservation, Status> {
        let name = names::checked("name", name)?;
        (self.access.cluster_wide(token, Verb::ListQueues, TO_SEE)).await?;
        let found = self.read_reservations(Some(name), "", 1).await?.pop();
        found.ok_or_else(|| not_found(name))
    }

    pub(super) async fn reservations(
        &self,
        token: &Token,
        request: &ListNodeReservationsRequest,
    ) -> Result<ListNodeReservationsResponse, Status> {
        let mut page = Page::new(request.page_size, &request.page_token)?;
        (self.access.cluster_wide(token, Verb::ListQueues, TO_SEE)).await?;
        let mut found = self
            .read_reservations(None, page.after, page.rows())
            .await?;
        page.fit(found.iter().map(Message::encoded_len));
        Ok(ListNodeReservationsResponse {
            next_page_token: page.finish(&mut found, |it| &it.name),
            node_reservations: found,
        })
    }

    async fn read_reservations(
        &self,
        only: Option<&str>,
        after: &str,
        most: i64,
    ) -> Result<Vec<NodeReservation>, Status> {
        let query = sqlx::query_as(
            "select *, date_part('epoch', starts_at) as starts, date_part('epoch', ends_at) as ends
             from sluice.reservations
             where name = coalesce($1, name) and name > $2 and ends_at > now()
             order by name limit $3",
        );
        let rows = query.bind(only).bind(after).bind(most).fetch_all(&self.db);
        let rows: Vec<Row> = rows.await.map_err(status)?;
        Ok(rows.into_iter().map(Into::into).collect())
    }
}
