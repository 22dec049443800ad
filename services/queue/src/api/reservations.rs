//! Reserving nodes for a time.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use prost::Message;
use sluice_model::{NodeSelector, NodeSelectorTerm, Operator, Requirement};
use sluice_proto::v1::{
    ListNodeReservationsRequest, ListNodeReservationsResponse, NodeReservation,
    node_reservation::Expiration,
};
use tonic::Status;

use super::{
    access::{Access, Token, Verb},
    errors,
    filter::{LONGEST_SPAN, span},
    names::{self, Page},
    selector,
};
use crate::store::{self, NewReservation, Timestamp};

const MOST_NODES: usize = 5000;
const TO_RESERVE: &str = "reserve nodes";
const TO_SEE: &str = "see reservations";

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

pub(super) struct Reservations {
    pub(super) access: Arc<Access>,
    pub(super) store: store::Reservations,
    pub(super) home_cluster: String,
}

impl Reservations {
    pub(super) async fn create(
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

        let [from, to] = [start, end].map(|it| humantime::format_rfc3339_seconds(UNIX_EPOCH + it));
        let purpose = queue.map_or("maintenance".into(), |queue| format!("the queue {queue}"));
        let new = NewReservation {
            name,
            cluster,
            selector: &selector,
            nodes: &words,
            starts_at: Timestamp::after_epoch(start),
            ends_at: Timestamp::after_epoch(end),
            queue,
            actor: &actor,
            detail: &format!("{words} from {from} to {to} for {purpose}"),
        };
        self.store.create(new).await?.ok_or_else(|| {
            Status::already_exists(format!(
                "a reservation is named {name} already; delete it, or choose another name"
            ))
        })
    }

    async fn must_exist(&self, cluster: &str, queue: Option<&str>) -> Result<(), Status> {
        let known = self.store.known(cluster, queue).await?;
        match queue {
            _ if !known.cluster => Err(Status::failed_precondition(format!(
                "no controller has reported a cluster named {cluster}; name one that has"
            ))),
            Some(queue) if !known.queue => Err(Status::failed_precondition(format!(
                "no queue is named {queue}; create its Queue resource first"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) async fn delete(&self, token: &Token, name: &str) -> Result<(), Status> {
        let name = names::checked("name", name)?;
        let actor = (self.access.cluster_wide(token, Verb::Operate, TO_RESERVE)).await?;
        match self.store.delete(name, &actor).await? {
            true => Ok(()),
            false => Err(not_found(name)),
        }
    }

    pub(super) async fn get(&self, token: &Token, name: &str) -> Result<NodeReservation, Status> {
        let name = names::checked("name", name)?;
        (self.access.cluster_wide(token, Verb::ListQueues, TO_SEE)).await?;
        let found = self.store.get(name).await?;
        found.ok_or_else(|| not_found(name))
    }

    pub(super) async fn list(
        &self,
        token: &Token,
        request: &ListNodeReservationsRequest,
    ) -> Result<ListNodeReservationsResponse, Status> {
        let mut page = Page::new(request.page_size, &request.page_token)?;
        (self.access.cluster_wide(token, Verb::ListQueues, TO_SEE)).await?;
        let mut found = self.store.list(page.after, page.rows()).await?;
        page.fit(found.iter().map(Message::encoded_len));
        Ok(ListNodeReservationsResponse {
            next_page_token: page.finish(&mut found, |it| &it.name),
            node_reservations: found,
        })
    }
}
