//! Durable submission over gRPC, beside pgbench writing the same rows to the same tables.

use std::time::{Duration, Instant};

use futures::future::join_all;
use sluice_proto::v1;

use crate::harness::{Api, Launch, Output, Scope};

const CONFIG: &str = "[queue]\nmax_backlog = 100000000\ncalls_per_second = 1000000\n";

#[derive(clap::Args)]
#[group(id = "submit")]
pub(crate) struct Flags {
    /// submit: the length of each of a case's rounds, in seconds
    #[arg(long, default_value_t = 4)]
    submit_seconds: u64,
    /// submit: how often the two take turns
    #[arg(long, default_value_t = 3)]
    submit_rounds: u32,
}

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    clients: usize,
    jobs_per_call: usize,
    /// Whether each has arguments of its own, and so needs its own dry run.
    unlike: bool,
}

const CASES: [Case; 3] = [
    Case {
        name: "batches of 1,000, 2 clients",
        clients: 2,
        jobs_per_call: 1000,
        unlike: false,
    },
    Case {
        name: "single calls, 32 clients",
        clients: 32,
        jobs_per_call: 1,
        unlike: false,
    },
    Case {
        name: "batches of 1,000 unlike manifests",
        clients: 2,
        jobs_per_call: 1000,
        unlike: true,
    },
];

/// Copies one stored submission, so Postgres is spared the wire, and the count that all would share.
const SCRIPT: &str = "
with ids as (select nextval('sluice.jobs_id_seq') as id from generate_series(1, :jobs)),
submissions as (
    insert into sluice.submissions select ids.id, manifest, submitter, spec, 1 from ids, model_submission),
jobs as (
    insert into sluice.jobs (id, cluster, pools_tried, kind, namespace, workload, name, queue, priority, pods,
        spec, state, attempt, reason_code, reason_message, submitted_at, failed_pods, closed, submitter,
        labels, submission, lane, shelved)
    select ids.id, 'pgbench', '{}', kind, namespace, to_hex(ids.id) || workload, 'job-' || ids.id, queue,
        priority, pods, spec, 'pending', 1, 'Behind', 'it is stored, and is planned next unless jobs just like it came first',
        now(), 0, false, submitter, labels, ids.id, 1, true from ids, model_job),
requests as (
    insert into sluice.requests (submitter, key, digest, response)
    select 'pgbench', min(id), sha256(''), convert_to(repeat('x', 150), 'UTF8') from ids)
insert into sluice.transitions (job_id, at, step, attempt, from_state, to_state, position)
select id, now(), step, 1, from_state, to_state, (select sluice.log_position()) from ids,
    (values (0, cast(null as sluice.state), cast('new' as sluice.state)), (1, 'new', 'pending'))
    as steps(step, from_state, to_state);
";

pub(crate) async fn run(flags: &Flags) {
    let t = Scope::on(Launch::private().await.config(CONFIG).start()).await;
    t.submit(t.pod("model").manifest()).await;
    let models = "create table model_job as table sluice.jobs; analyze model_job;
                  create table model_submission as table sluice.submissions; analyze model_submission";
    sqlx::raw_sql(models).execute(&t.database).await.unwrap();
    let round = Duration::from_secs(flags.submit_seconds);
    println!(
        "Durable submission, in jobs a second\n{:36} {:>8} {:>8} {:>6}",
        "", "Sluice", "pgbench", "ratio"
    );
    let mut acknowledged = 1;
    for case in CASES {
        let (mut ours, mut theirs) = (0.0, 0.0);
        for _ in 0..flags.submit_rounds {
            theirs += pgbench(&t, case, round);
            let began = Instant::now();
            let clients = (0..case.clients).map(|_| {
                tokio::spawn(client(
                    t.queue_api(),
                    t.submission(t.pod("any").manifest()),
                    case,
                    began + round,
                ))
            });
            let jobs: usize = join_all(clients)
                .await
                .into_iter()
                .map(Result::unwrap)
                .sum();
            ours += jobs as f64 / began.elapsed().as_secs_f64();
            acknowledged += jobs;
        }
        let rounds = f64::from(flags.submit_rounds);
        println!(
            "{:36} {:8.0} {:8.0} {:6.2}",
            case.name,
            ours / rounds,
            theirs / rounds,
            ours / theirs
        );
    }
    let stored =
        sqlx::query_scalar("select count(*) from dashboard.jobs where cluster <> 'pgbench'");
    assert_eq!(
        stored.fetch_one(&t.database).await.ok(),
        Some(acknowledged as i64)
    );
    println!(
        "The queue holds {} MiB with {acknowledged} jobs waiting.\n",
        crate::usage::rss_mib(&t.stack, &["queue"])
    );
}

fn pgbench(t: &Scope, case: Case, round: Duration) -> f64 {
    let script = t.stack.dir().join("pgbench.sql");
    std::fs::write(
        &script,
        SCRIPT.replace(":jobs", &case.jobs_per_call.to_string()),
    )
    .unwrap();
    let mut command = t.stack.command("pgbench");
    command
        .args(["--no-vacuum", "--protocol=prepared", "--jobs=2", "--file"])
        .arg(script);
    command.args([
        format!("--client={}", case.clients),
        format!("--time={}", round.as_secs()),
        t.stack.var("DATABASE_URL"),
    ]);
    let printed = Output::of(&mut command).ok();
    let tps = printed
        .lines()
        .find_map(|line| line.strip_prefix("tps = ")?.split(' ').next());
    tps.unwrap().parse::<f64>().unwrap() * case.jobs_per_call as f64
}

/// Returns how many jobs were acknowledged.
async fn client(mut api: Api, model: v1::Submission, case: Case, until: Instant) -> usize {
    let (client, mut jobs) = (rand::random::<u32>(), 0);
    while Instant::now() < until {
        let submission = |number| {
            let mut submission = v1::Submission {
                name: format!("job-{client:x}-{number}"),
                ..model.clone()
            };
            if let (true, Some(v1::submission::Work::Manifest(text))) =
                (case.unlike, &mut submission.work)
            {
                *text = text.replace(
                    r#""image""#,
                    &format!(r#""args":["{client}","{number}"],"image""#),
                );
            }
            submission
        };
        let idempotency_key = format!("{client:x}-{jobs}");
        if case.jobs_per_call == 1 {
            let request = v1::SubmitJobRequest {
                submission: Some(submission(jobs)),
                idempotency_key,
                validate_only: false,
            };
            api.submit_job(request).await.unwrap();
        } else {
            let submissions = (jobs..jobs + case.jobs_per_call).map(submission).collect();
            let request = v1::BatchSubmitJobsRequest {
                joint: None,
                submissions,
                idempotency_key,
                validate_only: false,
            };
            api.batch_submit_jobs(request).await.unwrap();
        }
        jobs += case.jobs_per_call;
    }
    jobs
}
