//! One page of nodes, and all that is on them. The cost follows the page, not the number of jobs.

use std::collections::HashSet;

use sqlx::FromRow;

use super::window::Window;
use crate::database::{Amounts, JobState, Snapshot};

pub(super) const NODES_ON_A_PAGE: i64 = 40;
/// Released slots are shared out among the page's nodes, each of which shows its latest.
const MOST_RELEASED: i64 = 1600;
/// Of held slots, and of promises.
const MOST_ON_A_NODE: i64 = 256;

#[derive(FromRow)]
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
    #[sqlx(try_from = "String")]
    pub(super) allocatable: Amounts,
    matching: i64,
}

/// A whole name finds that node alone. Numbers that end names are sorted as numbers.
const NODES: &str = r#"
    with found as (
        select * from (select name, name as pool_node, cluster, pool from dashboard.nodes
                       union all
                       select name, pool_node, cluster, pool from dashboard.slurm_nodes) as nodes
        where ($1::text is null or pool = $1) and strpos(lower(name), lower($2)) > 0
    ), page as (
        select *, count(*) over () as matching, row_number() over (
                   order by pool, name <> pool_node, rtrim(name, '0123456789') collate "C", length(name), name
               ) as place
        from found where name = $2 or not exists (select from found where name = $2)
        order by place limit $3 offset $4
    )
    select page.name, pool_node, page.cluster, page.pool, ready, cordoned, matching,
           avoided_until is not null as avoided,
           page.name = pool_node and backend is not distinct from 'slurm' as is_partition,
           case page.name when pool_node then allocatable::text else '{}' end as allocatable
    from page
    join dashboard.nodes on nodes.name = pool_node and nodes.cluster = page.cluster
    left join dashboard.pools on pools.name = page.pool
    order by place"#;

/// A job's slots on one node, or its reservation of that node.
#[derive(FromRow)]
pub(super) struct Work {
    place: i64,
    pub(super) job_id: i64,
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) queue: String,
    #[sqlx(try_from = "String")]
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

const WORK: &str = "
    with page as (
        select * from unnest($1::text[], $2::text[], $3::text[])
            with ordinality as page(node, pool_node, cluster, place)
    ), held as (
        select place, page.cluster, job_id, attempt, assigned_at, released_at, preempted_by,
               row_number() over (partition by place order by assigned_at, job_id) as rank
        from page join dashboard.assignments using (node, pool_node) where released_at is null
    ), slots as (
        select * from held where rank <= $6
        union all
        select place, page.cluster, latest.*, 0 from page, lateral (
            select job_id, attempt, assigned_at, released_at, preempted_by from dashboard.assignments
            where node = page.node and pool_node = page.pool_node and released_at > to_timestamp($4)
            order by released_at desc limit $5
        ) as latest
    ), promises as materialized (
        -- Left to itself, the planner would read them again for each node.
        select * from dashboard.promises where node = any($1) and starts_at is not null
    ), promised as (
        select place, page.cluster, job_id, starts_at, ends_at,
               row_number() over (partition by place order by starts_at, job_id) as rank
        from page join promises using (node) where node = pool_node
    ), work as (
        select place, cluster, job_id, false as is_promise, released_at is not null as is_released,
               bool_or(preempted_by is not null) as preempted, count(*) as slots,
               min(assigned_at) as starts_at, max(released_at) as ends_at
        from slots group by place, cluster, job_id, attempt, released_at is not null
        union all
        select place, cluster, job_id, true, false, false, 1, starts_at, ends_at
        from promised where rank <= $6 group by place, cluster, job_id, starts_at, ends_at
    )
    select place, job_id, namespace, name, queue, state, backfilled, preempted, is_promise, is_released,
           -- Until a job starts, it is in Slurm's queue and on no real node.
           slots, date_part('epoch', case when node <> pool_node and started_at < coalesce(ends_at, 'infinity')
                                          then greatest(starts_at, started_at) else starts_at end) as starts_at,
           date_part('epoch', case when is_promise or is_released then ends_at
                                   else coalesce(started_at, now()) + time_limit end) as ends_at,
           date_part('epoch', case when not (is_promise or is_released)
                                   then coalesce(started_at, now()) + expected_runtime end) as expected_end,
           start_promised, runtime_basis
    from work join page using (place),
         lateral (select * from dashboard.jobs where id = job_id offset 0) as job
    where job.cluster = work.cluster
    order by starts_at, job_id";

/// An operator's.
#[derive(FromRow)]
pub(super) struct Reservation {
    place: i64,
    pub(super) name: String,
    pub(super) queue: Option<String>,
    pub(super) actor: String,
    pub(super) starts_at: f64,
    pub(super) ends_at: f64,
}

const RESERVATIONS: &str = "
    select place, reservations.name, queue, actor, date_part('epoch', starts_at) as starts_at,
           date_part('epoch', ends_at) as ends_at
    from unnest($1::text[], $2::text[]) with ordinality as page(name, cluster, place)
    join dashboard.nodes using (name, cluster)
    join dashboard.reservations on reservations.name = any(nodes.reservations)
    where ends_at > to_timestamp($3) order by starts_at, reservations.name";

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
        let nodes: Vec<Node> = sqlx::query_as(NODES)
            .bind(pool)
            .bind(name.unwrap_or(""))
            .bind(NODES_ON_A_PAGE)
            .bind((page - 1) * NODES_ON_A_PAGE)
            .fetch_all(&mut *at.db)
            .await?;
        let column = |of: fn(&Node) -> &str| Vec::from_iter(nodes.iter().map(of));
        let most_released = MOST_RELEASED / nodes.len().max(2) as i64;
        let work: Vec<Work> = sqlx::query_as(WORK)
            .bind(column(|node| &node.name))
            .bind(column(|node| &node.pool_node))
            .bind(column(|node| &node.cluster))
            .bind(window.start)
            .bind(most_released)
            .bind(MOST_ON_A_NODE)
            .fetch_all(&mut *at.db)
            .await?;
        let reservations: Vec<Reservation> = sqlx::query_as(RESERVATIONS)
            .bind(column(|node| &node.pool_node))
            .bind(column(|node| &node.cluster))
            .bind(window.start)
            .fetch_all(&mut *at.db)
            .await?;

        let matching = nodes.first().map_or(0, |node| node.matching);
        let mut rows = Vec::from_iter(nodes.into_iter().map(|node| Row {
            node,
            work: Vec::new(),
            reservations: Vec::new(),
            complete_from: None,
        }));
        for it in work {
            rows[it.place as usize - 1].work.push(it);
        }
        for it in reservations {
            rows[it.place as usize - 1].reservations.push(it);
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
