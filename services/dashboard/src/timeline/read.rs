//! One page of nodes, and all that is on them. The cost follows the page, not the number of jobs.

use std::collections::HashSet;

use super::window::Window;
use crate::database::{Amounts, JobState, Snapshot};

pub(super) const NODES_ON_A_PAGE: i64 = 40;
/// Released slots are shared out among the page's nodes, each of which shows its latest.
const MOST_RELEASED: i64 = 1600;
/// The most held slots, and the most promises, that one node shows.
const MOST_ON_A_NODE: i64 = 256;

pub(super) struct Node {
    pub(super) name: String,
    /// Itself, or the node that stands for its Slurm partition.
    pool_node: String,
    cluster: String,
    pub(super) pool: String,
    pub(super) is_partition: bool,
    pub(super) ready: bool,
    pub(super) cordoned: bool,
    /// Jobs keep failing on it, so it is used last.
    pub(super) avoided: bool,
    pub(super) allocatable: Amounts,
    matching: i64,
}

/// A job's slots on one node, or its reservation of that node.
pub(super) struct Work {
    /// Its node's row on the page, from 1.
    row_index: i64,
    pub(super) job_id: i64,
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) queue: String,
    pub(super) state: JobState,
    pub(super) backfilled: bool,
    pub(super) preempted: bool,
    pub(super) is_promise: bool,
    /// For a reservation, whether its time is promised, and not only expected.
    pub(super) start_promised: bool,
    pub(super) is_released: bool,
    pub(super) slots: i64,
    pub(super) starts_at: f64,
    /// For slots that are still held, the end of the job's limit.
    pub(super) ends_at: Option<f64>,
    /// For slots that are still held, when like jobs' runs say that the job will end.
    pub(super) expected_end: Option<f64>,
    pub(super) runtime_basis: Option<String>,
}

/// An operator's reservation of one node.
pub(super) struct Reservation {
    /// Its node's row on the page, from 1.
    row_index: i64,
    pub(super) name: String,
    pub(super) queue: Option<String>,
    pub(super) actor: String,
    pub(super) starts_at: f64,
    pub(super) ends_at: f64,
}

pub(super) struct Row {
    pub(super) node: Node,
    /// In order of start.
    pub(super) work: Vec<Work>,
    pub(super) reservations: Vec<Reservation>,
    /// Set if work that ended before this was left out.
    pub(super) complete_from: Option<f64>,
}

pub(super) struct Chart {
    pub(super) rows: Vec<Row>,
    /// On all pages.
    pub(super) nodes: i64,
}

impl Chart {
    pub(super) async fn read(
        at: &mut Snapshot,
        window: &Window,
        pool: Option<&str>,
        name: Option<&str>,
        page: i64,
    ) -> sqlx::Result<Self> {
        let nodes = sqlx::query_file_as!(
            Node,
            "src/timeline/nodes.sql",
            pool,
            name.unwrap_or(""),
            NODES_ON_A_PAGE,
            (page - 1) * NODES_ON_A_PAGE,
        );
        let nodes = nodes.fetch_all(&mut *at.db).await?;
        let names = Vec::from_iter(nodes.iter().map(|node| node.name.clone()));
        let pool_nodes = Vec::from_iter(nodes.iter().map(|node| node.pool_node.clone()));
        let clusters = Vec::from_iter(nodes.iter().map(|node| node.cluster.clone()));
        let most_released = MOST_RELEASED / nodes.len().max(2) as i64;
        let work = sqlx::query_file_as!(
            Work,
            "src/timeline/work.sql",
            &names,
            &pool_nodes,
            &clusters,
            window.start,
            most_released,
            MOST_ON_A_NODE,
        );
        let work = work.fetch_all(&mut *at.db).await?;
        let reservations = sqlx::query_file_as!(
            Reservation,
            "src/timeline/reservations.sql",
            &pool_nodes,
            &clusters,
            window.start,
        );
        let reservations = reservations.fetch_all(&mut *at.db).await?;

        let matching = nodes.first().map_or(0, |node| node.matching);
        let mut rows = Vec::from_iter(nodes.into_iter().map(|node| Row {
            node,
            work: Vec::new(),
            reservations: Vec::new(),
            complete_from: None,
        }));
        for it in work {
            rows[it.row_index as usize - 1].work.push(it);
        }
        for it in reservations {
            rows[it.row_index as usize - 1].reservations.push(it);
        }
        for row in &mut rows {
            let released = || row.work.iter().filter(|it| it.is_released);
            if released().map(|it| it.slots).sum::<i64>() >= most_released {
                row.complete_from = released().filter_map(|it| it.ends_at).reduce(f64::min);
            }
        }
        Ok(Self {
            rows,
            nodes: matching,
        })
    }

    /// How many reservations of either kind begin after the window's end.
    pub(super) fn later(&self, window: &Window) -> i64 {
        let (mut jobs, mut operators) = (HashSet::new(), HashSet::new());
        for row in &self.rows {
            let promises = row.work.iter().filter(|it| it.starts_at >= window.end);
            jobs.extend(promises.map(|it| it.job_id));
            let reservations = row
                .reservations
                .iter()
                .filter(|it| it.starts_at >= window.end);
            operators.extend(reservations.map(|it| &it.name));
        }
        (jobs.len() + operators.len()) as i64
    }
}
