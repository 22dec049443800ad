//! `sluice get pools` and `sluice get nodes`.

use std::collections::BTreeMap;

use serde::Serialize;
use sluice_proto::v1;

use super::{Options, items::Source, output::Row};
use crate::{
    client::{Client, Failure},
    names::Kind,
    show::{
        Cell,
        record::{Moment, moment},
        words,
    },
    terminal::{BAD, GOOD, WARY},
};

const MOST_RESERVATIONS: usize = 3;

#[derive(Clone, PartialEq, Serialize)]
struct Room {
    allocatable: BTreeMap<String, String>,
    allocated: BTreeMap<String, String>,
    /// The part of `allocated` that is other schedulers' pods'.
    residents: BTreeMap<String, String>,
}

impl Room {
    const TITLES: [&str; 3] = ["CPU", "MEMORY", "OTHER"];

    /// Taken over offered. Only devices, and what is in use, count as other.
    fn cells(&self) -> [Cell; 3] {
        let share = |name: &str| {
            let held = self.allocated.get(name).map_or("0", String::as_str);
            let offered = self.allocatable.get(name);
            offered.map_or(String::new(), |offered| format!("{held}/{offered}"))
        };
        let is_other = |name: &&String| {
            let is_usual = ["cpu", "memory", "pods"].contains(&name.as_str());
            !is_usual && (name.contains('/') || self.allocated.contains_key(*name))
        };
        let others = self.allocatable.keys().filter(is_other);
        let others = Vec::from_iter(others.map(|name| format!("{name}={}", share(name))));
        [share("cpu"), share("memory"), others.join(",")].map(Cell::from)
    }
}

#[derive(Clone, PartialEq, Serialize)]
pub(super) struct Pool {
    name: String,
    cluster: String,
    backend: String,
    connected: bool,
    matcher: String,
    nodes: i32,
    usable_nodes: i32,
    avoided_nodes: i32,
    #[serde(flatten)]
    room: Room,
}

impl From<v1::PoolInfo> for Pool {
    fn from(pool: v1::PoolInfo) -> Self {
        Self {
            name: pool.name,
            cluster: pool.cluster,
            backend: pool.backend,
            connected: pool.connected,
            matcher: pool.matcher,
            nodes: pool.nodes,
            usable_nodes: pool.usable_nodes,
            avoided_nodes: pool.avoided_nodes,
            room: Room {
                allocatable: pool.allocatable,
                allocated: pool.allocated,
                residents: pool.residents,
            },
        }
    }
}

impl Row for Pool {
    const KIND: Kind = Kind::Pool;

    fn name(&self) -> &str {
        &self.name
    }

    fn titles(_: &Options) -> Vec<&'static str> {
        let own = ["NAME", "CLUSTER", "BACKEND", "STATUS", "NODES"];
        own.into_iter().chain(Room::TITLES).collect()
    }

    fn cells(&self, _: &Options) -> Vec<Cell> {
        let own = [
            self.name().into(),
            self.cluster.as_str().into(),
            self.backend.as_str().into(),
            match self.connected {
                true => Cell::styled(GOOD, "Connected"),
                false => Cell::styled(BAD, "Disconnected"),
            },
            format!("{}/{}", self.usable_nodes, self.nodes).into(),
        ];
        own.into_iter().chain(self.room.cells()).collect()
    }
}

pub(super) struct Pools;

impl Source for Pools {
    type Item = Pool;

    async fn list(&self, client: &Client) -> Result<Vec<Pool>, Failure> {
        let pools = client.list_pools().await?;
        Ok(pools.into_iter().map(Pool::from).collect())
    }
}

#[derive(Clone, PartialEq, Serialize)]
pub(super) struct Node {
    name: String,
    pool: String,
    ready: bool,
    cordoned: bool,
    labels: BTreeMap<String, String>,
    #[serde(flatten)]
    room: Room,
    jobs: i32,
    reservations: Vec<String>,
    avoided_until: Option<Moment>,
    failed_jobs: Vec<i64>,
}

impl From<v1::NodeInfo> for Node {
    fn from(node: v1::NodeInfo) -> Self {
        Self {
            name: node.name,
            pool: node.pool,
            ready: node.ready,
            cordoned: node.cordoned,
            labels: node.labels,
            room: Room {
                allocatable: node.allocatable,
                allocated: node.allocated,
                residents: node.residents,
            },
            jobs: node.jobs,
            reservations: node.reservations,
            avoided_until: node.avoid_end_time.and_then(moment),
            failed_jobs: node.failed_jobs,
        }
    }
}

impl Row for Node {
    const KIND: Kind = Kind::Node;

    fn name(&self) -> &str {
        &self.name
    }

    fn titles(options: &Options) -> Vec<&'static str> {
        let own = ["NAME", "STATUS", "POOL", "JOBS"].into_iter();
        let usual = own.chain(Room::TITLES).chain(["RESERVATIONS"]);
        usual.chain(options.is_wide().then_some("LABELS")).collect()
    }

    fn cells(&self, options: &Options) -> Vec<Cell> {
        let marks = [
            self.cordoned.then_some("SchedulingDisabled"),
            self.avoided_until.map(|_| "Avoided"),
        ];
        let (style, readiness) = match (self.ready, marks) {
            (true, [None, None]) => (GOOD, "Ready"),
            (true, _) => (WARY, "Ready"),
            (false, _) => (BAD, "NotReady"),
        };
        let status = [readiness].into_iter().chain(marks.into_iter().flatten());
        let status = Cell::styled(style, &Vec::from_iter(status).join(","));
        let mut cells = vec![
            self.name().into(),
            status,
            self.pool.as_str().into(),
            self.jobs.to_string().into(),
        ];
        cells.extend(self.room.cells());
        cells.push(words::few(&self.reservations, MOST_RESERVATIONS).into());
        if options.is_wide() {
            cells.push(words::pairs(&self.labels).join(",").into());
        }
        cells
    }
}

pub(super) struct Nodes {
    pub(super) pool: Option<String>,
}

impl Source for Nodes {
    type Item = Node;

    async fn list(&self, client: &Client) -> Result<Vec<Node>, Failure> {
        let nodes = client.list_nodes(self.pool.as_deref()).await?;
        Ok(nodes.into_iter().map(Node::from).collect())
    }
}
