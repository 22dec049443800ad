//! Work that a backup knows as it is, knows as it was, or does not know.

use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use crate::harness::{Draft, ReasonCode, Scope, State};

const SMALL: &str = "100m";
const KINDS: [&str; 6] = ["pod", "job", "group", "grpc-pod", "grpc-job", "grpc-gang"];
/// More than a leader takes off one shelf, with a window of one.
const ARRAY: usize = 5;

fn each_kind(prefix: &str) -> impl Iterator<Item = String> {
    KINDS.iter().map(move |kind| format!("{prefix}-{kind}"))
}

fn array(prefix: &str) -> impl Iterator<Item = String> {
    (0..ARRAY).map(move |index| format!("{prefix}-array-{index}"))
}

/// The jobs that run at the time of the restore.
pub(super) fn running() -> Vec<String> {
    let others = ["again-job", "again-gang", "held-job", "held-pod", "big"].map(String::from);
    let kinds = ["old", "early", "late"].into_iter().flat_map(each_kind);
    kinds.chain(array("early")).chain(others).collect()
}

/// Those that wait in the backup, and have succeeded by the time of the restore.
pub(super) fn finished() -> Vec<String> {
    each_kind("done").chain(array("done")).collect()
}

fn pod<'a>(t: &'a Scope, name: &str, queue: &str) -> Draft<'a, Pod> {
    let pod = t.pod(name).cpu(SMALL).key("queue", queue);
    match name.starts_with("done") {
        true => pod.seconds(0.1),
        false => pod,
    }
}

async fn create_each_kind(t: &Scope, prefix: &str, queue: &str) {
    let name = |kind: &str| format!("{prefix}-{kind}");
    let pod = |kind: &str| pod(t, &name(kind), queue);
    let job = |kind: &str| {
        let job = t.job(&name(kind), 2).cpu(SMALL).key("queue", queue);
        if prefix == "done" {
            job.seconds(0.1)
        } else {
            job
        }
    };
    pod("pod").create().await;
    job("job").create().await;
    for member in ["group-0", "group-1"] {
        pod(member).group(&name("group"), 2).create().await;
    }
    t.submit(pod("grpc-pod").manifest()).await;
    t.submit(job("grpc-job").manifest()).await;
    let gang = t.gang(&name("grpc-gang"), &[("crew", 2, pod("any").manifest())]);
    t.try_submit(gang).await.unwrap();
}

fn control(t: &Scope, verb: &str, job: &str) {
    t.sluice(&[verb, "-n", &t.namespace, job]).ok();
}

pub(super) async fn until_all(t: &Scope, names: &[String], state: State) {
    for name in names {
        t.until_state(name, state).await;
    }
}

pub(super) async fn before_backup(t: &Scope) {
    t.node("a").cpu("10").create().await;
    let gate = t.queue("gate", json!({ "paused": true })).await;
    create_each_kind(t, "old", "default").await;
    t.job("again-job", 2).cpu(SMALL).create().await;
    let crew = [("crew", 2, pod(t, "any", "default").manifest())];
    t.try_submit(t.gang("again-gang", &crew)).await.unwrap();
    t.job("ousted", 2).cpu("2").create().await;
    for prefix in ["early", "done"] {
        create_each_kind(t, prefix, &gate).await;
        let mut array = t.submission(pod(t, &format!("{prefix}-array"), &gate).manifest());
        array.array_size = ARRAY as _;
        t.try_submit(array).await.unwrap();
    }
    t.submit(pod(t, "held-pod", "default").key("hold", "true").manifest())
        .await;
    t.job("held-job", 2)
        .cpu(SMALL)
        .key("queue", &gate)
        .create()
        .await;
    t.until_reason("held-job", ReasonCode::QueuePaused).await;
    control(t, "hold", "held-job");
    t.until_reason("held-job", ReasonCode::Held).await;
    let others = ["again-job", "again-gang", "ousted"].map(String::from);
    until_all(
        t,
        &Vec::from_iter(each_kind("old").chain(others)),
        State::Running,
    )
    .await;
    let shelved =
        "select count(distinct submission) from sluice.jobs where shelved and name like '%array%'";
    let shelved = sqlx::query_scalar::<_, i64>(shelved).fetch_one(&t.database);
    assert_eq!(shelved.await.unwrap(), 2);
}

/// Leaves `big` in the room that `ousted` had, and with all the quota of the queue `capped`.
pub(super) async fn after_backup(t: &Scope) {
    t.queue("gate", json!({ "paused": false })).await;
    let capped = t.queue("capped", json!({ "limit": { "cpu": 4 } })).await;
    control(t, "hold", "ousted");
    for name in ["held-job", "held-pod"] {
        control(t, "release", name);
    }
    for name in ["again-job", "again-gang"] {
        control(t, "requeue", name);
    }
    create_each_kind(t, "late", "default").await;
    for name in ["again-job", "again-gang"] {
        let is_again = async || t.until_state(name, State::Running).await.attempt == 2;
        t.eventually("a second attempt", is_again).await;
    }
    t.submit(pod(t, "big", &capped).cpu("4").manifest()).await;
    until_all(t, &running(), State::Running).await;
    until_all(t, &finished(), State::Succeeded).await;
}
