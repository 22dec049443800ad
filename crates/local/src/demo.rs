//! A few gangs that contend, followed through the `dashboard` views.

use std::{collections::HashSet, ops::RangeInclusive, time::Duration};

use anyhow::{Result, ensure};
use k8s_openapi::api::batch::v1::Job;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use serde_json::json;
use sqlx::{Connection, PgConnection};
use tokio::time::{Instant, sleep};

use crate::{
    say,
    simulated::{CPUS, LABEL},
};

/// Backfill needs a node to spare, and the timings allow for only so many pods.
pub(crate) const NODES: RangeInclusive<u32> = 2..=100;

const DEMO_LABEL: &str = "sluice-demo";
const PATIENCE: Duration = Duration::from_secs(180);

struct Gang {
    name: &'static str,
    pods: u32,
    cpus: u32,
    /// What it tells Sluice.
    limit: &'static str,
    /// What it really takes.
    seconds: u32,
    story: &'static str,
}

/// Each is submitted once the one before runs or has been told why it waits.
fn gangs(nodes: u32) -> [Gang; 5] {
    let gang = |name, pods, cpus, limit, seconds, story| Gang {
        name,
        pods,
        cpus,
        limit,
        seconds,
        story,
    };
    [
        gang(
            "first",
            nodes / 2,
            CPUS,
            "60s",
            15,
            "takes half of the cluster",
        ),
        gang(
            "large",
            nodes,
            CPUS,
            "60s",
            4,
            "needs all of it, and gets a reservation",
        ),
        gang(
            "long",
            2,
            2,
            "1h",
            3,
            "fits now, but would delay the reservation",
        ),
        gang(
            "short-a",
            2,
            2,
            "15s",
            5,
            "ends before the reservation, so it backfills",
        ),
        gang("short-b", 3, 1, "15s", 5, "backfills too"),
    ]
}

pub(crate) async fn run(
    client: &Client,
    database_url: &str,
    nodes: u32,
    env: &str,
    dashboard: &str,
) -> Result<()> {
    let jobs = Api::<Job>::namespaced(client.clone(), "default");
    let earlier = ListParams::default().labels(DEMO_LABEL);
    jobs.delete_collection(&DeleteParams::background(), &earlier)
        .await?;
    let mut view = View {
        database: PgConnection::connect(database_url).await?,
        began: Instant::now(),
        names: Vec::new(),
        shown: HashSet::new(),
    };
    say!(
        "Demo: five gangs on {nodes} nodes of {CPUS} CPUs. Watch at {dashboard}timeline?span=2m\n"
    );
    for gang in gangs(nodes) {
        let name = jobs
            .create(&PostParams::default(), &gang.job()?)
            .await?
            .name_any();
        let Gang {
            pods,
            cpus,
            limit,
            story,
            ..
        } = gang;
        view.print(
            &name,
            "submitted",
            &format!("{pods} x {cpus} CPUs for up to {limit}: {story}"),
        );
        view.names.push(name);
        view.follow(JobProgress::is_decided).await?;
    }
    view.follow(|job| job.finished).await?;
    say!(
        "\nThe demo is over, and the stack is still running. Try, in another shell:\n
  . {env}
  sluice get jobs
  kubectl get pods -o wide
  kubectl create job hello --image=busybox -- sleep 60
  sluice why hello
  psql \"$DATABASE_URL\" -c 'SELECT name, state, started_at FROM dashboard.jobs'

The timeline shows what was backfilled where: {dashboard}timeline?span=10m\n"
    );
    Ok(())
}

impl Gang {
    fn job(&self) -> Result<Job> {
        let pod = json!({
            "metadata": { "annotations": { "sluice.dev/simulate-seconds": self.seconds.to_string() } },
            "spec": {
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 0,
                "nodeSelector": { LABEL: "true" },
                "containers": [{
                    "name": "main",
                    "image": "busybox",
                    "command": ["sleep", self.seconds.to_string()],
                    "resources": { "requests": { "cpu": self.cpus.to_string() } },
                }],
            },
        });
        Ok(serde_json::from_value(json!({
            "metadata": {
                "generateName": format!("{}-", self.name),
                "labels": { DEMO_LABEL: "true" },
                "annotations": { "sluice.dev/duration": self.limit },
            },
            "spec": { "parallelism": self.pods, "completions": self.pods, "template": pod },
        }))?)
    }
}

#[derive(sqlx::FromRow)]
struct JobProgress {
    name: String,
    started: bool,
    finished: bool,
    reason_code: Option<String>,
    reason: Option<String>,
}

impl JobProgress {
    fn is_decided(&self) -> bool {
        self.finished || self.started || self.reason.is_some()
    }
}

struct View {
    database: PgConnection,
    began: Instant,
    names: Vec<String>,
    /// Each job's transitions and reasons that have been printed.
    shown: HashSet<(String, String)>,
}

impl View {
    /// Prints what happens until every job so far is `done`.
    async fn follow(&mut self, done: impl Fn(&JobProgress) -> bool) -> Result<()> {
        loop {
            let jobs: Vec<JobProgress> = sqlx::query_as(
                "SELECT name, started_at IS NOT NULL AS started,
                        finished_at IS NOT NULL AS finished, reason_code, reason
                 FROM dashboard.jobs WHERE namespace = 'default' AND name = ANY($1)",
            )
            .bind(&self.names)
            .fetch_all(&mut self.database)
            .await?;
            self.print_transitions().await?;
            for job in jobs.iter().filter(|job| !job.started && !job.finished) {
                if let (Some(code), Some(reason)) = (&job.reason_code, &job.reason)
                    && self.shown.insert((job.name.clone(), code.clone()))
                {
                    self.print(&job.name, "waits", reason);
                }
            }
            if jobs.len() >= self.names.len() && jobs.iter().all(&done) {
                return Ok(());
            }
            ensure!(
                self.began.elapsed() < PATIENCE,
                "its jobs are still waiting, and `sluice why NAME` says why"
            );
            sleep(Duration::from_millis(200)).await;
        }
    }

    async fn print_transitions(&mut self) -> Result<()> {
        let transitions: Vec<(String, String, String, Option<String>)> = sqlx::query_as(
            "SELECT j.name, t.at::text, t.to_state,
                    (SELECT string_agg(DISTINCT node, ', ') FROM dashboard.assignments a
                     WHERE a.job_id = j.id AND t.to_state = 'running')
             FROM dashboard.transitions t JOIN dashboard.jobs j ON j.id = t.job_id
             WHERE j.namespace = 'default' AND j.name = ANY($1)
               AND t.to_state NOT IN ('new', 'dispatched', 'assumed')
             ORDER BY t.at, t.step",
        )
        .bind(&self.names)
        .fetch_all(&mut self.database)
        .await?;
        for (name, at, state, nodes) in transitions {
            if self.shown.insert((name.clone(), format!("{at} {state}"))) {
                let place = nodes.map(|nodes| format!("on {nodes}"));
                self.print(&name, &state, &place.unwrap_or_default());
            }
        }
        Ok(())
    }

    fn print(&self, name: &str, event: &str, detail: &str) {
        let seconds = self.began.elapsed().as_secs_f64();
        let line = format!("{seconds:5.1} s  {name:<13}  {event:<9}  {detail}");
        say!("{}", line.trim_end());
    }
}
