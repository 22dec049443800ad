//! One job: why it waits or ended, its history, its nodes, and what operators did to it.

use axum::extract::{Path, State, rejection::PathRejection};
use maud::{Markup, html};

use crate::{
    database::{Database, JobState, Snapshot},
    failure::Failure,
    layout::{Page, link, moment},
    words,
};

/// The most rows that each table on the page shows.
const MOST_ROWS: usize = 200;

struct Job {
    id: i64,
    namespace: String,
    name: String,
    kind: String,
    queue: String,
    pool: Option<String>,
    priority: i32,
    state: JobState,
    reason_code: Option<String>,
    reason_message: Option<String>,
    pods: i32,
    attempt: i32,
    submitter: String,
    labels: Vec<String>,
    array_index: Option<i32>,
    exit_code: Option<i32>,
    backfilled: bool,
    promised: Vec<String>,
    time_limit: Option<f64>,
    submitted_at: f64,
    estimated_start: Option<f64>,
    start_by: Option<f64>,
    start_promised: bool,
    expected_runtime: Option<f64>,
    runtime_basis: Option<String>,
    started_at: Option<f64>,
    finished_at: Option<f64>,
    waited: f64,
    ran: f64,
}

struct Transition {
    step: i32,
    at: f64,
    to_state: JobState,
    reason: Option<String>,
}

struct Assignment {
    slot: i32,
    node: String,
    pod: Option<String>,
    slurm_id: Option<i64>,
    preempted_by: Option<String>,
    assigned_at: f64,
    released_at: Option<f64>,
}

struct Control {
    at: f64,
    actor: String,
    action: String,
    detail: String,
}

async fn job(at: &mut Snapshot, id: i64) -> sqlx::Result<Option<Job>> {
    let query = sqlx::query_as!(
        Job,
        r#"select id as "id!", namespace as "namespace!", name as "name!", kind as "kind!",
                  queue as "queue!", pool, priority as "priority!", state as "state!: JobState",
                  reason_code, reason_message, pods as "pods!", attempt as "attempt!",
                  submitter as "submitter!", array_index, exit_code, backfilled as "backfilled!",
                  array(select key || '=' || value from jsonb_each_text(labels)
                        -- Kubernetes puts these on every Job.
                        where key !~ '^(batch.kubernetes.io/)?(controller-uid|job-name)$'
                        order by key) as "labels!",
                  array(select node from dashboard.promises where job_id = $1
                        group by node order by length(node), node) as "promised!",
                  date_part('epoch', time_limit) as time_limit,
                  date_part('epoch', submitted_at) as "submitted_at!",
                  date_part('epoch', estimated_start) as estimated_start,
                  date_part('epoch', start_by) as start_by, start_promised as "start_promised!",
                  date_part('epoch', expected_runtime) as expected_runtime, runtime_basis,
                  date_part('epoch', started_at) as started_at,
                  date_part('epoch', finished_at) as finished_at,
                  date_part('epoch', waited) as "waited!", date_part('epoch', ran) as "ran!"
           from dashboard.jobs where id = $1"#,
        id,
    );
    query.fetch_optional(&mut *at.db).await
}

async fn transitions(at: &mut Snapshot, job: i64) -> sqlx::Result<Vec<Transition>> {
    let query = sqlx::query_as!(
        Transition,
        r#"select step as "step!", date_part('epoch', at) as "at!", to_state as "to_state!: JobState", reason
           from dashboard.transitions where job_id = $1 order by step desc limit $2"#,
        job,
        MOST_ROWS as i64,
    );
    query.fetch_all(&mut *at.db).await
}

async fn assignments(at: &mut Snapshot, job: i64) -> sqlx::Result<Vec<Assignment>> {
    let query = sqlx::query_as!(
        Assignment,
        r#"select slot as "slot!", node as "node!", pod, slurm_id, preempted_by,
                  date_part('epoch', assigned_at) as "assigned_at!",
                  date_part('epoch', released_at) as released_at
           from dashboard.assignments where job_id = $1
           order by attempt desc, slot, assigned_at desc limit $2"#,
        job,
        MOST_ROWS as i64,
    );
    query.fetch_all(&mut *at.db).await
}

async fn controls(at: &mut Snapshot, job: i64) -> sqlx::Result<Vec<Control>> {
    let query = sqlx::query_as!(
        Control,
        r#"select date_part('epoch', at) as "at!", actor as "actor!", action as "action!", detail as "detail!"
           from dashboard.controls where job_id = $1 order by at desc limit $2"#,
        job,
        MOST_ROWS as i64,
    );
    query.fetch_all(&mut *at.db).await
}

pub(crate) async fn page(
    State(database): State<Database>,
    id: Result<Path<i64>, PathRejection>,
) -> Result<Page, Failure> {
    let Path(id) = id.map_err(|_| Failure::NoSuchJob)?;
    let mut at = database.snapshot().await?;
    let job = job(&mut at, id).await?.ok_or(Failure::NoSuchJob)?;
    let transitions = transitions(&mut at, id).await?;
    let assignments = assignments(&mut at, id).await?;
    let controls = controls(&mut at, id).await?;
    let body = html! {
        div.heading.title {
            h1 { (job.name) }
            (job.state)
            @if job.backfilled { span.badge.backfilled { "backfilled" } }
        }
        (job.reason(at.now))
        div.columns {
            (job.facts())
            div {
                (history(&transitions, at.now))
                (job.nodes(&assignments, at.now))
                (control_table(&controls, at.now))
            }
        }
    };
    Ok(Page::new(job.name, body))
}

impl Job {
    fn timeline(&self, node: &str) -> String {
        let pool = self.pool.as_deref().unwrap_or("");
        link("../timeline", &[("pool", pool), ("node", node)])
    }

    fn reason(&self, now: f64) -> Markup {
        let estimate = self.estimated_start.filter(|_| self.state.0.is_waiting());
        html! {
            @if self.reason_code.is_some() || estimate.is_some() {
                section.reason.(self.state.0.as_str()) data-key="reason" {
                    @if let Some(code) = &self.reason_code { h2 { (code) } }
                    @if let Some(message) = &self.reason_message { p { (message) } }
                    @if let Some(start) = estimate {
                        @let by = moment(self.start_by.unwrap_or(start).max(now), now);
                        p {
                            "Expected to start " b { (moment(start.max(now), now)) } ". "
                            @if self.start_promised { "Promised to start " b { (by) } " at the latest." }
                            @else { "Nine times in ten, it starts " b { (by) } " or sooner." }
                        }
                    }
                }
            }
        }
    }

    fn facts(&self) -> Markup {
        let jobs = |filter, value| link("../jobs", &[(filter, value)]);
        let times = [
            ("Submitted", Some(self.submitted_at)),
            ("Started", self.started_at),
            ("Finished", self.finished_at),
        ];
        html! {
            section.card { h2 { "Details" } dl {
                dt { "ID" } dd { (self.id) }
                dt { "Kind" } dd { (self.kind) " of " (words::counted(self.pods.into(), "pod")) }
                @if let Some(index) = self.array_index { dt { "Array index" } dd { (index) } }
                dt { "Namespace" } dd { a href=(jobs("namespace", &self.namespace)) { (self.namespace) } }
                dt { "Queue" } dd { a href=(jobs("queue", &self.queue)) { (self.queue) } }
                @if let Some(pool) = &self.pool { dt { "Pool" } dd { a href=(self.timeline("")) { (pool) } } }
                dt { "Priority" } dd { (self.priority) }
                dt { "Attempt" } dd { (self.attempt) }
                @if !self.submitter.is_empty() { dt { "Submitter" } dd { (self.submitter) } }
                dt { "Time limit" } dd { (self.time_limit.map_or("None".into(), words::duration)) }
                @if let Some(runtime) = self.expected_runtime {
                    dt { "Expected runtime" }
                    dd { (words::duration(runtime)) br; small { (self.runtime_basis.as_deref().unwrap_or("")) } }
                }
                @for (name, at) in times { @if let Some(at) = at { dt { (name) } dd { (words::utc(at)) } } }
                dt { "Waited" } dd { (words::duration(self.waited)) }
                @if self.started_at.is_some() || self.ran > 0.0 {
                    dt { "Ran" } dd { (words::duration(self.ran)) }
                }
                @if let Some(code) = self.exit_code { dt { "Exit code" } dd { (code) } }
                @if !self.labels.is_empty() {
                    dt { "Labels" } dd.chips { @for label in &self.labels { span { (label) } } }
                }
            } }
        }
    }

    fn nodes(&self, assignments: &[Assignment], now: f64) -> Markup {
        html! {
            @if !self.promised.is_empty() {
                section.card data-key="promised" {
                    (heading(if self.start_promised { "Promised nodes" } else { "Reserved nodes" }, self.promised.len()))
                    p.chips { @for node in self.promised.iter().take(MOST_ROWS) {
                        a href=(self.timeline(node)) { (node) }
                    } }
                }
            }
            @if !assignments.is_empty() {
                section.card data-key="nodes" { (heading("Nodes", assignments.len())) div.scroll { table {
                    thead { tr { th.number { "Slot" } th { "Node" } th { "Pod" } th { "Assigned" } th { "Released" } } }
                    tbody { @for it in assignments { tr {
                        td.number.quiet { (it.slot) }
                        td {
                            a.name href=(self.timeline(&it.node)) { (it.node) }
                            @if let Some(id) = it.slurm_id { span.quiet { " Slurm job " (id) } }
                        }
                        td.clipped { (it.pod.as_deref().unwrap_or("")) }
                        td.quiet { (moment(it.assigned_at, now)) }
                        td.quiet {
                            @if let Some(end) = it.released_at { (moment(end, now)) } @else { "still held" }
                            @if let Some(other) = &it.preempted_by { ", preempted by " (other) }
                        }
                    } } }
                } } }
            }
        }
    }
}

fn heading(name: &str, rows: usize) -> Markup {
    html! { h2 { (name) @if rows >= MOST_ROWS { small { " only " (MOST_ROWS) " are shown" } } } }
}

fn history(newest_first: &[Transition], now: f64) -> Markup {
    html! {
        section.card { (heading("History", newest_first.len())) div.scroll { table {
            thead { tr { th { "When" } th { "State" } th.rest { "Reason" } } }
            tbody { @for it in newest_first.iter().rev() { tr data-key=(it.step) {
                td.quiet { (moment(it.at, now)) }
                td { (it.to_state) }
                td.prose { (it.reason.as_deref().unwrap_or("")) }
            } } }
        } } }
    }
}

fn control_table(controls: &[Control], now: f64) -> Markup {
    html! {
        @if !controls.is_empty() {
            section.card data-key="controls" { (heading("Controls", controls.len())) div.scroll { table {
                thead { tr { th { "When" } th { "Action" } th { "By" } th.rest { "Detail" } } }
                tbody { @for it in controls.iter().rev() { tr {
                    td.quiet { (moment(it.at, now)) }
                    td { (it.action) }
                    td.clipped { (it.actor) }
                    td.prose { (it.detail) }
                } } }
            } } }
        }
    }
}
