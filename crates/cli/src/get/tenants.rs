//! `sluice get queues` and `sluice get reservations`.

use std::collections::BTreeMap;

use serde::Serialize;
use sluice_proto::v1::{self, node_reservation::Expiration};

use super::{Options, items::Source, output::Row};
use crate::{
    client::{Client, Failure},
    names::Kind,
    show::{
        Cell,
        record::{Moment, moment},
        words,
    },
    terminal::{self, WARY},
};

const MOST_NODES: usize = 3;

fn present(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

#[derive(Clone, PartialEq, Serialize)]
pub(super) struct Queue {
    name: String,
    parent: Option<String>,
    weight: i32,
    paused: bool,
    guaranteed: BTreeMap<String, String>,
    limit: BTreeMap<String, String>,
    usage: BTreeMap<String, String>,
    waiting: i64,
    running: i64,
    problem: Option<String>,
}

impl From<v1::QueueInfo> for Queue {
    fn from(queue: v1::QueueInfo) -> Self {
        Self {
            name: queue.name,
            parent: present(queue.parent),
            weight: queue.weight,
            paused: queue.paused,
            guaranteed: queue.guaranteed,
            limit: queue.limit,
            usage: queue.usage,
            waiting: queue.waiting_jobs,
            running: queue.running_jobs,
            problem: present(queue.problem),
        }
    }
}

impl Row for Queue {
    const KIND: Kind = Kind::Queue;

    fn name(&self) -> &str {
        &self.name
    }

    fn titles(_: &Options) -> Vec<&'static str> {
        vec![
            "NAME",
            "PARENT",
            "WEIGHT",
            "GUARANTEED",
            "LIMIT",
            "USAGE",
            "WAITING",
            "RUNNING",
            "PROBLEM",
        ]
    }

    fn cells(&self, _: &Options) -> Vec<Cell> {
        let list = |amounts| words::pairs(amounts).join(",").into();
        let problem = self.problem.as_deref().or(self.paused.then_some("paused"));
        vec![
            self.name().into(),
            self.parent.as_deref().unwrap_or_default().into(),
            self.weight.to_string().into(),
            list(&self.guaranteed),
            list(&self.limit),
            list(&self.usage),
            self.waiting.to_string().into(),
            self.running.to_string().into(),
            problem.map_or("".into(), |problem| Cell::styled(WARY, problem)),
        ]
    }
}

pub(super) struct Queues;

impl Source for Queues {
    type Item = Queue;

    async fn list(&self, client: &Client) -> Result<Vec<Queue>, Failure> {
        let queues = client.list_queues().await?;
        Ok(queues.into_iter().map(Queue::from).collect())
    }
}

/// Tells of the jobs that are in no row of the table, because their queue does not exist.
pub(super) async fn remark_on_missing_queues(client: &Client) -> Result<(), Failure> {
    for queue in client.missing_queues().await? {
        let (name, waiting, running) = (&queue.name, queue.waiting_jobs, queue.running_jobs);
        let usage = match words::pairs(&queue.usage).join(",") {
            usage if usage.is_empty() => usage,
            usage => format!(", using {usage}"),
        };
        terminal::remark(&format!(
            "The queue {name} does not exist, but has jobs: {waiting} waiting and {running} running{usage}."
        ));
    }
    Ok(())
}

#[derive(Clone, PartialEq, Serialize)]
pub(super) struct Reservation {
    name: String,
    cluster: String,
    nodes: Vec<String>,
    node_selector: Option<String>,
    starts_at: Option<Moment>,
    ends_at: Option<Moment>,
    queue: Option<String>,
    actor: String,
}

impl From<v1::NodeReservation> for Reservation {
    fn from(it: v1::NodeReservation) -> Self {
        Self {
            name: it.name,
            cluster: it.cluster,
            nodes: it.nodes,
            node_selector: present(it.node_selector),
            starts_at: it.start_time.and_then(moment),
            ends_at: match it.expiration {
                Some(Expiration::EndTime(time)) => moment(time),
                _ => None,
            },
            queue: present(it.queue),
            actor: it.creator,
        }
    }
}

impl Row for Reservation {
    const KIND: Kind = Kind::Reservation;

    fn name(&self) -> &str {
        &self.name
    }

    fn titles(_: &Options) -> Vec<&'static str> {
        vec!["NAME", "CLUSTER", "START", "END", "QUEUE", "BY", "NODES"]
    }

    fn cells(&self, _: &Options) -> Vec<Cell> {
        let time = |time: Option<Moment>| time.map(|it| it.to_string()).unwrap_or_default();
        let named = words::few(&self.nodes, MOST_NODES);
        let texts = [
            self.name.clone(),
            self.cluster.clone(),
            time(self.starts_at),
            time(self.ends_at),
            self.queue.clone().unwrap_or_default(),
            self.actor.clone(),
            self.node_selector.clone().unwrap_or(named),
        ];
        texts.map(Cell::from).into()
    }
}

pub(super) struct Reservations;

impl Source for Reservations {
    type Item = Reservation;

    async fn list(&self, client: &Client) -> Result<Vec<Reservation>, Failure> {
        let reservations = client.list_reservations().await?;
        Ok(reservations.into_iter().map(Reservation::from).collect())
    }
}
