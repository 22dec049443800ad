//! Work that cannot proceed holds nobody else up.

use serde_json::json;
use sluice_proto::v1;

use crate::harness::{ReasonCode, Scope, State, assert_says};

/// How many of the namespace's jobs pass a test in SQL.
async fn count(t: &Scope, test: &str) -> i64 {
    let sql = format!("select count(*) from dashboard.jobs where namespace = $1 and {test}");
    let query = sqlx::query_scalar(sqlx::AssertSqlSafe(sql)).bind(&t.namespace);
    query.fetch_one(&t.database).await.unwrap()
}

async fn until_count(t: &Scope, expected: i64, test: &str) {
    let what = format!("{expected} jobs where {test}");
    (t.eventually(&what, async || count(t, test).await == expected)).await;
}

/// Runs a pod of another namespace, on a node of its own.
async fn bystander_runs(t: &Scope) {
    let other = Scope::on(t.stack.clone()).await;
    other.node("own").create().await;
    other.pod("bystander").create().await;
    other.until_state("bystander", State::Running).await;
}

async fn submit_array(t: &Scope, array_size: i32, manifest: String) {
    let array = v1::Submission {
        array_size,
        ..t.submission(manifest)
    };
    t.try_submit(array).await.unwrap();
}

async fn quota(t: &Scope, flags: &[&str]) {
    (t.kubectl(&[&["create", "quota", "few"], flags].concat())).ok();
    (t.kubectl(&["wait", "quota/few", "--for=jsonpath={.status.used}"])).ok();
}

#[tokio::test]
async fn work_that_cannot_proceed_stalls_nobody() {
    let t = Scope::private().await;
    let scope = || Scope::on(t.stack.clone());
    an_array_waits_for_its_resource_quota(&scope().await).await;
    small_jobs_leave_a_gang_its_resource_quota(&scope().await).await;
    pods_that_are_refused_are_tried_one_at_a_time(&scope().await).await;
    a_chain_fails_at_once(&scope().await).await;
    rows_that_postgres_refuses_end_no_term(&t).await;
}

async fn an_array_waits_for_its_resource_quota(t: &Scope) {
    quota(t, &["--hard=pods=10"]).await;
    let node = t.node("a").cpu("4000").resource("pods", "4000");
    node.create().await;
    submit_array(t, 3000, t.pod("sweep").manifest()).await;
    until_count(t, 10, "state = 'running'").await;
    until_count(t, 2990, "reason_code = 'ResourceQuota'").await;
    bystander_runs(t).await;
    t.finish("sweep-0", 0).await;
    t.until_state("sweep-10", State::Running).await;
    t.until_slots(10).await;
    assert_eq!(count(t, "attempt > 1").await, 0);
    let placed = "id in (select job_id from dashboard.assignments)";
    assert_eq!(count(t, placed).await, 11);
}

async fn small_jobs_leave_a_gang_its_resource_quota(t: &Scope) {
    quota(t, &["--hard=pods=3"]).await;
    t.node("a").cpu("8").create().await;
    t.job("first", 1).create().await;
    t.until_state("first", State::Running).await;
    t.job("gang", 3).seconds(0.1).create().await;
    t.until_reason("gang", ReasonCode::ResourceQuota).await;
    // It never ends, so the gang could not start after it.
    t.job("later", 1).create().await;
    until_count(t, 1, "reason_message like '%kept for a job%'").await;
    t.kubectl(&["delete", "job", "first"]).ok();
    t.until_state("gang", State::Succeeded).await;
    t.until_state("later", State::Running).await;
}

async fn pods_that_are_refused_are_tried_one_at_a_time(t: &Scope) {
    quota(t, &["--hard=pods=2", "--scopes=NotTerminating"]).await;
    t.node("a").cpu("8").create().await;
    submit_array(t, 60, t.pod("sweep").manifest()).await;
    let parked = "reason_message like 'jobs just like it keep failing to start%exceeded quota%'";
    (t.eventually("most to be parked", async || count(t, parked).await > 40)).await;
    t.kubectl(&["delete", "quota", "few"]).ok();
    until_count(t, 8, "state = 'running'").await;
}

async fn a_chain_fails_at_once(t: &Scope) {
    const LINKS: i64 = 300;
    t.node("a").create().await;
    t.pod("link-0").create().await;
    let link = |number: i64| {
        let pod = t.pod(&format!("link-{number}"));
        t.submission((pod.key("after", &format!("link-{}", number - 1))).manifest())
    };
    let request = v1::BatchSubmitJobsRequest {
        submissions: (1..=LINKS).map(link).collect(),
        ..Default::default()
    };
    t.queue_api().batch_submit_jobs(request).await.unwrap();
    until_count(t, LINKS, "reason_message like '%which has not finished'").await;
    t.finish("link-0", 1).await;
    t.until_state("link-0", State::Failed).await;
    assert_eq!(count(t, "reason_code = 'DependencyFailed'").await, LINKS);
}

async fn rows_that_postgres_refuses_end_no_term(home: &Scope) {
    let term = async || {
        let query = sqlx::query_scalar::<_, i64>("select term from sluice.clusters");
        query.fetch_one(&home.database).await.unwrap()
    };
    let alter = async |sql| sqlx::query(sql).execute(&home.database).await.unwrap();
    let first_term = term().await;

    let t = &Scope::unmanaged(home.stack.clone()).await;
    t.node("a").create().await;
    let long: String = (0..500u32)
        .map(|it| format!("{:08x}", it.wrapping_mul(0x9e37_79b9)))
        .collect();
    for (name, submitter) in [("nul", "a\u{0}b"), ("long", &long)] {
        let pod = t.pod(name).key("submitter", submitter).key("hold", "true");
        (pod.pod_spec(json!({ "schedulerName": "sluice" })).create()).await;
        t.until_reason(name, ReasonCode::Held).await;
    }
    t.opt_in();
    t.sluice(&["release", "-n", &t.namespace, "nul", "long"])
        .ok();
    until_count(t, 2, "state = 'running' and submitter = ''").await;

    let t = &Scope::on(home.stack.clone()).await;
    t.node("a").create().await;
    // With a limit the commit takes locks, and so recovers in another way.
    let limited = t.queue("limited", json!({ "limit": { "cpu": 4 } })).await;
    alter("alter table sluice.jobs add constraint no_row check (name <> 'no-row')").await;
    alter("alter table sluice.assignments add constraint no_slot check (pod <> 'no-slot')").await;
    for name in ["no-row", "no-slot", "sound"] {
        t.pod(name).key("queue", &limited).create().await;
    }
    t.until_state("sound", State::Running).await;
    bystander_runs(t).await;
    for name in ["no-row", "no-slot"] {
        let is_named = |line: &&str| line.contains("set aside") && line.contains(name);
        let line = async || {
            t.stack
                .log("queue")
                .lines()
                .find(is_named)
                .map(String::from)
        };
        assert_says(
            &t.eventually("an error that names the job", line).await,
            "check constraint",
        );
        assert_eq!(
            t.pods().get(name).await.unwrap().spec.unwrap().node_name,
            None
        );
    }
    alter("alter table sluice.jobs drop constraint no_row").await;
    alter("alter table sluice.assignments drop constraint no_slot").await;
    until_count(t, 3, "state = 'running'").await;
    assert_eq!(term().await, first_term);
}
