//! The first page: totals, queues, pools and what is promised.

mod queues;

use axum::extract::State;
use maud::{Markup, html};
use sluice_model::ResourceName;

use self::queues::{Quota, Tree};
use crate::{
    database::{Amounts, Database, Snapshot},
    failure::Failure,
    layout::{Page, link, moment},
    words,
};

/// The counts and usage of all jobs, even those whose queues are gone.
struct Totals {
    running: i64,
    waiting: i64,
    usage: Amounts,
}

struct Pool {
    name: String,
    cluster: String,
    backend: String,
    connected: bool,
    nodes: i64,
    ready: i64,
    avoided: i64,
    running: i64,
    capacity: Amounts,
}

/// A job's reservation, or an operator's, which has no `job_id`.
struct Reservation {
    job_id: Option<i64>,
    name: String,
    queue: Option<String>,
    nodes: String,
    starts_at: f64,
    ends_at: Option<f64>,
}

async fn totals(at: &mut Snapshot) -> sqlx::Result<Totals> {
    let query = sqlx::query_as!(
        Totals,
        r#"select running as "running!", waiting as "waiting!", usage as "usage!" from dashboard.totals"#,
    );
    query.fetch_one(&mut *at.db).await
}

async fn pools(at: &mut Snapshot) -> sqlx::Result<Vec<Pool>> {
    let query = sqlx::query_as!(
        Pool,
        r#"select name as "name!", cluster as "cluster!", backend as "backend!", connected as "connected!",
                  coalesce(nodes, 0) as "nodes!", coalesce(ready, 0) as "ready!",
                  coalesce(avoided, 0) as "avoided!", coalesce(running, 0) as "running!",
                  coalesce(capacity, '{}') as "capacity!"
           from dashboard.pools
           left join (select pool as name, count(*) as nodes, count(*) filter (where ready) as ready,
                             count(avoided_until) as avoided
                      from dashboard.nodes group by pool) as nodes using (name)
           left join (select pool as name, count(*) as running from dashboard.active_jobs
                      where state in ('assumed', 'running') group by pool) as jobs using (name)
           left join (select pool as name, jsonb_object_agg(resource, amount) as capacity
                      from dashboard.capacity group by pool) as capacity using (name)
           order by name"#,
    );
    query.fetch_all(&mut *at.db).await
}

/// The ten soonest of each kind.
async fn reservations(at: &mut Snapshot) -> sqlx::Result<Vec<Reservation>> {
    let query = sqlx::query_as!(
        Reservation,
        r#"select job_id, name as "name!", queue, nodes as "nodes!",
                  date_part('epoch', starts_at) as "starts_at!", date_part('epoch', ends_at) as ends_at
           from ((select job_id, name, queue, nodes || case nodes when 1 then ' node' else ' nodes' end as nodes,
                         starts_at, ends_at
                  from (select job_id, starts_at, ends_at, count(distinct node) as nodes from dashboard.promises
                        where starts_at is not null group by 1, 2, 3 order by 2, 1 limit 10) as soonest
                  join dashboard.jobs on id = job_id)
                 union all
                 (select null, name, queue, nodes, starts_at, ends_at from dashboard.reservations
                  where ends_at > now() order by starts_at, name limit 10)) as both_kinds
           order by starts_at, name"#,
    );
    query.fetch_all(&mut *at.db).await
}

pub(crate) async fn page(State(database): State<Database>) -> Result<Page, Failure> {
    let mut at = database.snapshot().await?;
    let tree = Tree::read(&mut at).await?;
    let Totals {
        running,
        waiting,
        usage,
    } = totals(&mut at).await?;
    let pools = pools(&mut at).await?;
    let reservations = reservations(&mut at).await?;
    let now = at.now;
    drop(at);

    let mut capacity = Amounts::default();
    pools.iter().for_each(|pool| capacity.add(&pool.capacity));
    let mut resources = vec![ResourceName::CPU, ResourceName::MEMORY];
    resources.extend(capacity.get(words::GPU).map(|_| words::GPU));
    let body = html! {
        h1.unseen { "Overview" }
        div.tiles {
            @for (name, state, jobs) in [("Running", "running", running), ("Waiting", "waiting", waiting)] {
                a.tile href=(link("jobs", &[("state", state)])) {
                    span { (name) }
                    p { strong { (words::count(jobs)) } @if jobs == 1 { " job" } @else { " jobs" } }
                }
            }
            @for &resource in &resources {
                @let used = usage.get(resource).unwrap_or(0.0);
                @let all = capacity.get(resource).unwrap_or(0.0);
                div.tile {
                    span { (words::resource(resource)) }
                    p { strong { (words::amount(resource, used)) } " of " (words::amount(resource, all)) }
                    (Quota { used, guaranteed: None, limit: None, capacity: all })
                }
            }
        }
        (tree.table(&resources, &capacity))
        (pool_table(&pools, &resources))
        (reservation_table(&reservations, now))
    };
    Ok(Page::new("Overview", body))
}

fn pool_table(pools: &[Pool], resources: &[&str]) -> Markup {
    html! {
        section.card {
            h2 { "Pools" }
            @if pools.is_empty() {
                p.empty { "No controller has reported a pool yet." }
            } @else {
                div.scroll { table {
                    thead { tr {
                        th { "Pool" } th { "Status" } th { "Cluster" } th { "Backend" }
                        th.number { "Nodes ready" } th.number { "Running" }
                        @for resource in resources { th.number { (words::resource(resource)) } }
                    } }
                    tbody { @for pool in pools { tr data-key=(pool.name) {
                        td { a.name href=(link("timeline", &[("pool", &pool.name)])) { (pool.name) } }
                        td {
                            @if pool.connected { span.badge.succeeded { "connected" } }
                            @else { span.badge.failed { "disconnected" } }
                        }
                        td { (pool.cluster) }
                        td { (pool.backend) }
                        td.number {
                            @if pool.backend == "slurm" { span.quiet { "a partition" } }
                            @else { (words::count(pool.ready)) span.quiet { " of " (words::count(pool.nodes)) } }
                            @if pool.avoided > 0 { p.problem { (words::count(pool.avoided)) " avoided" } }
                        }
                        td.number { (words::count(pool.running)) }
                        @for resource in resources {
                            td.number { (words::amount(resource, pool.capacity.get(resource).unwrap_or(0.0))) }
                        }
                    } } }
                } }
            }
        }
    }
}

fn reservation_table(reservations: &[Reservation], now: f64) -> Markup {
    html! {
        section.card {
            h2 { "Next reservations" }
            @if reservations.is_empty() {
                p.empty { "No nodes are promised to a job or reserved by an operator." }
            } @else {
                div.scroll { table {
                    thead { tr {
                        th { "For" } th { "Kind" } th { "Queue" } th { "Nodes" } th { "Starts" } th { "Ends" }
                    } }
                    tbody { @for it in reservations { tr data-key={ (it.job_id.unwrap_or(0)) (it.name) } {
                        @if let Some(id) = it.job_id {
                            td.clipped { a.name href={ "jobs/" (id) } { (it.name) } }
                            td { span.badge.dispatched { "promised" } }
                        } @else {
                            td.clipped { (it.name) }
                            td { span.badge.reserved { @if it.queue.is_some() { "operator" } @else { "maintenance" } } }
                        }
                        td { (it.queue.as_deref().unwrap_or("")) }
                        td.clipped title=(it.nodes) { (it.nodes) }
                        td { (moment(it.starts_at, now)) }
                        td { @if let Some(end) = it.ends_at { (moment(end, now)) } }
                    } } }
                } }
            }
        }
    }
}
