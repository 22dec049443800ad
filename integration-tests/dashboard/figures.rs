//! SQL, the CLI and the dashboard show the same figures, and those are the true ones.

use serde_json::{Value, json};
use sluice_proto::v1;

use super::get;
use crate::{
    cli::assert_has,
    harness::{ReasonCode, Scope, State},
};

const GPU: &str = "nvidia.com/gpu";

fn squeezed(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

/// A page's words, without its tags.
fn page(t: &Scope, path: &str) -> String {
    let (status, html) = get(&t.stack.var("DASHBOARD_URL"), path, &["Host: localhost"]);
    assert_eq!(status, 200, "{html}");
    let texts = html.split('<').filter_map(|it| Some(it.split_once('>')?.1));
    squeezed(&Vec::from_iter(texts).join(" "))
}

/// All that a command prints, however its columns are padded.
fn printed(t: &Scope, line: &str) -> String {
    let output = t.sluice(&Vec::from_iter(line.split(' ')));
    squeezed(&format!("{} {}", output.stdout, output.stderr))
}

async fn until_printed(t: &Scope, line: &str, part: &str) -> String {
    t.eventually(&format!("`sluice {line}` to say {part:?}"), async || {
        let text = printed(t, line);
        println!("{text}");
        Some(text).filter(|text| text.contains(part))
    })
    .await
}

/// The job's `waited`, its `ran` and its age, in seconds.
async fn times(t: &Scope, id: i64) -> (f64, f64, f64) {
    let query = sqlx::query_as(
        "select date_part('epoch', waited), date_part('epoch', ran),
                date_part('epoch', coalesce(finished_at, now()) - submitted_at)
         from dashboard.jobs where id = $1",
    );
    query.bind(id).fetch_one(&t.database).await.unwrap()
}

/// Stores a job that has ended, from the second at which it entered each state.
async fn past_job(t: &Scope, name: &str, history: &[(i32, State)]) -> i64 {
    let seconds = Vec::from_iter(history.iter().map(|step| step.0));
    let states = Vec::from_iter(history.iter().map(|step| step.1.as_str()));
    let query = sqlx::query_scalar(
        "with steps as (
             select step - 1 as step, now() - interval '1h' + second * interval '1s' as at,
                    lag(state) over (order by step)::sluice.state as was, state::sluice.state
             from unnest($3, $4) with ordinality as given(second, state, step)
         ), job as (
             insert into sluice.jobs (cluster, pools_tried, kind, namespace, workload, name, queue,
                 priority, pods, spec, state, attempt, submitted_at, started_at, finished_at,
                 failed_pods, closed, submitter)
             select (select min(name) from sluice.clusters), '{}', 'Job', $1, $2, $2, 'default', 0, 1,
                    '', max(state), 1 + count(*) filter (where was = 'running' and state < was), min(at),
                    max(at) filter (where state = 'running' and step = cardinality($3) - 2), max(at),
                    0, true, ''
             from steps returning id
         )
         insert into sluice.transitions (job_id, at, step, attempt, from_state, to_state)
         select id, at, step, 1, was, state from job, steps returning job_id",
    );
    let query = query.bind(&t.namespace).bind(name);
    let id = query.bind(seconds).bind(states).fetch_one(&t.database);
    id.await.unwrap()
}

#[tokio::test]
async fn waited_and_ran_count_every_attempt() {
    use State::{Cancelled, New, Pending, Running, Succeeded};
    let t = Scope::shared().await;
    let first = [(0, New), (0, Running), (109, Pending)];
    let twice = [&first[..], &[(171, Running), (179, Succeeded)]].concat();
    let ended_waiting = [&first[..], &[(130, Cancelled)]].concat();
    for (name, history, waited, ran) in [
        (
            "once",
            &[(0, New), (5, Running), (12, Succeeded)][..],
            5.0,
            7.0,
        ),
        ("never", &[(0, New), (9, Cancelled)], 9.0, 0.0),
        ("ended-waiting", &ended_waiting, 21.0, 109.0),
    ] {
        let id = past_job(&t, name, history).await;
        assert_eq!(times(&t, id).await, (waited, ran, waited + ran), "{name}");
    }

    let id = past_job(&t, "twice", &twice).await;
    assert_eq!(times(&t, id).await, (62.0, 117.0, 179.0));
    assert_has(
        &page(&t, &format!("/jobs/{id}")),
        &["Waited 1m 2s Ran 1m 57s"],
    );
    assert_has(
        &page(&t, &format!("/jobs?namespace={}", t.namespace)),
        &["1m 57s"],
    );
    for command in ["describe", "why"] {
        assert_has(
            &printed(&t, &format!("{command} {id}")),
            &["Waited: 62s Ran: 117s"],
        );
    }
    assert_has(
        &printed(&t, &format!("get job {id} -o wide")),
        &[" 62s 117s "],
    );
    let job: Value = serde_json::from_str(&printed(&t, &format!("get job {id} -o json"))).unwrap();
    assert_eq!([&job["waited"], &job["ran"]], ["00:01:02", "00:01:57"]);
}

#[tokio::test]
async fn a_job_that_waits_again_keeps_the_time_that_it_ran() {
    let t = Scope::shared().await;
    let node = t.node("a").create().await;
    t.job("again", 1).create().await;
    let first = t.until_state("again", State::Running).await;
    t.kubectl(&["cordon", &node]).ok();
    until_printed(&t, &format!("get node {node}"), "SchedulingDisabled").await;
    t.sluice(&["requeue", &first.id.to_string()]).ok();
    t.until_state("again", State::Dispatched).await;
    let (waited, ran, _) = times(&t, first.id).await;
    let later = times(&t, first.id).await;
    assert!(ran > 0.0 && later.1 == ran && later.0 > waited, "{later:?}");

    t.kubectl(&["uncordon", &node]).ok();
    t.until_state("again", State::Running).await;
    let (waited, in_all, age) = times(&t, first.id).await;
    assert!(in_all > ran && (waited + in_all - age).abs() < 1e-5);
    assert_eq!(times(&t, first.id).await.0, waited);
}

/// The totals are the whole cluster's, so this has a stack to itself.
#[tokio::test]
async fn totals_include_jobs_whose_queue_is_gone_or_cut_off() {
    let t = Scope::private().await;
    t.node("a").resource(GPU, "16").create().await;
    let gone = t.queue("z-gone", json!({})).await;
    let orphan = t.queue("orphan", json!({ "parent": gone })).await;
    let below = t.queue("below", json!({ "parent": orphan })).await;
    for (name, queue, gpus) in [("a", "default", "2"), ("b", &gone, "8"), ("c", &below, "4")] {
        t.pod(name)
            .resource(GPU, gpus)
            .key("queue", queue)
            .create()
            .await;
        t.until_state(name, State::Running).await;
    }
    t.kubectl(&["delete", "queues.sluice.dev", &gone]).ok();
    t.pod("lost").key("queue", "never-made").create().await;
    t.until_reason("lost", ReasonCode::UnknownQueue).await;

    let remark = format!("{gone} does not exist, but has jobs: 0 waiting and 1 running");
    assert_has(
        &until_printed(&t, "get queues", &remark).await,
        &["nvidia.com/gpu=8"],
    );
    until_printed(
        &t,
        "get queues",
        "never-made does not exist, but has jobs: 1 waiting",
    )
    .await;
    let row = format!("{gone} UnknownQueue: it does not exist");
    assert_has(
        &page(&t, "/"),
        &["Running 3 jobs Waiting 1 job", "GPU 14 of 16", &row],
    );
}

#[tokio::test]
async fn a_node_counts_other_schedulers_pods() {
    let t = Scope::shared().await;
    let node = t.node("a").create().await;
    let other = Scope::unmanaged(t.stack.clone()).await;
    let unfenced = "scheduler.alpha.kubernetes.io/node-selector-";
    (other.kubectl(&["annotate", "namespace", &other.namespace, unfenced])).ok();
    let here = json!({ "nodeName": node, "nodeSelector": null });
    other.pod("foreign").cpu("2").pod_spec(here).create().await;
    t.pod("ours").cpu("1").create().await;

    until_printed(&t, &format!("get node {node}"), " Ready default 1 3/4 ").await;
    let shown: Value =
        serde_json::from_str(&printed(&t, &format!("get node {node} -o json"))).unwrap();
    assert_eq!(
        [&shown["allocated"]["cpu"], &shown["residents"]["cpu"]],
        ["3", "2"]
    );
    let cores = sqlx::query_scalar(
        "select (residents->>'cpu')::float8 from dashboard.nodes where name = $1",
    );
    let cores: f64 = cores.bind(&node).fetch_one(&t.database).await.unwrap();
    assert_eq!(cores, 2.0);

    other.delete_pod("foreign").await;
    until_printed(&t, &format!("get node {node}"), " Ready default 1 1/4 ").await;
}

/// `doctor` tells of only a few nodes, so this has a stack to itself.
#[tokio::test]
async fn operators_are_told_of_a_node_on_which_jobs_keep_failing() {
    let t = Scope::private().await;
    let node = t.node("a").create().await;
    let mut ids = Vec::new();
    for name in ["one", "two", "three"] {
        t.pod(name).seconds(0.1).exit_code(1).create().await;
        ids.push(t.until_state(name, State::Failed).await.id);
    }
    until_printed(&t, "get nodes", " Ready,Avoided ").await;
    let failed =
        sqlx::query_scalar("select failed_jobs from dashboard.nodes where avoided_until > now()");
    let failed: Vec<i64> = failed.fetch_one(&t.database).await.unwrap();
    assert_eq!(failed, ids);
    let parts = [
        &format!("warning nodes {node} is avoided until 2"),
        &format!("{}/three (id {})", t.namespace, ids[2]),
        &format!("kubectl cordon {node}"),
    ];
    assert_has(
        &printed(&t, "doctor --timeout 30s"),
        &parts.map(String::as_str),
    );
    assert_has(&page(&t, "/"), &["1 avoided"]);
    assert_has(&page(&t, "/timeline"), &["avoided: jobs fail here"]);

    t.pod("fine").seconds(0.1).create().await;
    until_printed(&t, "get nodes", " Ready default ").await;
}

#[tokio::test]
async fn an_invalid_queue_is_reported_by_its_fault_and_not_as_paused() {
    let t = Scope::shared().await;
    let spec = json!({ "defaultDuration": "2:00:00", "maxDuration": "1:00:00" });
    let queue = t.queue("faulty", spec).await;
    t.pod("a").key("queue", &queue).create().await;
    let id = t.until_reason("a", ReasonCode::QueueInvalid).await.id;

    let fault = "must not exceed maxDuration";
    for line in [
        format!("get queue {queue}"),
        format!("describe queue {queue}"),
        format!("why {id}"),
        format!("resume {queue}"),
    ] {
        let text = until_printed(&t, &line, fault).await;
        assert!(
            !text.contains("paused") && !text.contains("Paused: yes"),
            "{text}"
        );
    }
    assert_has(&printed(&t, &format!("why {id}")), &["kubectl edit queues"]);
    let problem = format!("the Queue {queue} has a problem: QueueInvalid");
    until_printed(&t, "doctor --timeout 30s", &problem).await;
    assert_has(&page(&t, "/"), &[&format!("{queue} QueueInvalid"), fault]);
    let paused =
        sqlx::query_scalar::<_, bool>("select paused from dashboard.queues where name = $1");
    assert!(!paused.bind(&queue).fetch_one(&t.database).await.unwrap());
}

#[tokio::test]
async fn a_job_deep_in_a_parked_backlog_has_the_reason_of_those_before_it() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let quota = json!({
        "apiVersion": "v1", "kind": "ResourceQuota",
        "metadata": { "name": "tight" }, "spec": { "hard": { "pods": "1" } },
    });
    t.apply(&quota.to_string()).ok();
    let request = v1::SubmitJobRequest {
        submission: Some(v1::Submission {
            array_size: 2000,
            ..t.submission(t.pod("many").manifest())
        }),
        ..Default::default()
    };
    t.eventually("the quota to admit the array", async || {
        t.queue_api().submit_job(request.clone()).await.is_ok()
    })
    .await;

    let last = format!("many-1999 -n {}", t.namespace);
    let why = until_printed(&t, &format!("why {last}"), "Why: ResourceQuota: ").await;
    assert_has(&why, &["tight", "kubectl describe quota"]);
    let row = sqlx::query_as(
        "select id, shelved, shown.reason_code from dashboard.jobs as shown join sluice.jobs using (id)
         where shown.namespace = $1 and shown.name = 'many-1999'",
    );
    let row = row.bind(&t.namespace).fetch_one(&t.database).await;
    let (id, shelved, code): (i64, bool, String) = row.unwrap();
    assert_eq!((shelved, code.as_str()), (true, "ResourceQuota"));
    assert_has(
        &page(&t, &format!("/jobs/{id}")),
        &["ResourceQuota", "tight"],
    );
    t.sluice(&["cancel", "many", "-n", &t.namespace]).ok();
}
