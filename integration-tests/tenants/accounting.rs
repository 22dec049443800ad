//! Who used what, and what survives.

use std::{path::Path, time::Instant};

use serde_json::json;

use super::{account, is_running, preemption::the_grace_period_is_overridden, until_idle};
use crate::harness::{Launch, ReasonCode, Scope, State};

const SUBMITTER: &str = "sluice.dev/submitter";

async fn submitter(t: &Scope, prefix: &str) -> String {
    t.eventually(&format!("a job named {prefix}*"), async || {
        let sql = "SELECT submitter FROM dashboard.jobs WHERE namespace = $1 AND name ^@ $2";
        let query = sqlx::query_scalar(sql).bind(&t.namespace).bind(prefix);
        query.fetch_optional(&t.database).await.unwrap()
    })
    .await
}

#[tokio::test]
async fn work_is_put_down_to_whoever_created_it_or_its_owner() {
    let t = Scope::shared().await;
    account(&t, "maker", "create");
    let maker = format!("system:serviceaccount:{}:maker", t.namespace);
    let file = tempfile::NamedTempFile::new().unwrap();
    let pod = t.pod("bare").annotation(SUBMITTER, "forged").manifest();
    std::fs::write(&file, pod).unwrap();
    t.kubectl(&[
        "create",
        "--as",
        &maker,
        "-f",
        file.path().to_str().unwrap(),
    ])
    .ok();
    let change = json!({ "metadata": { "annotations": { SUBMITTER: "forged" } } });
    let patched = t.patch_pod("bare", change.clone()).await;
    assert_eq!(patched.metadata.annotations.unwrap()[SUBMITTER], maker);
    assert_eq!(submitter(&t, "bare").await, maker);

    let me = [
        "auth",
        "whoami",
        "-o",
        "jsonpath={.status.userInfo.username}",
    ];
    let me = t.kubectl(&me).ok();
    t.job("job", 1).template(change).create().await;
    t.kubectl(&["create", "deployment", "web", "--image=busybox"])
        .ok();
    for prefix in ["job", "web-"] {
        assert_eq!(submitter(&t, prefix).await, me, "{prefix}");
    }
}

#[tokio::test]
async fn grace_past_usage_and_a_missing_crd_on_a_private_stack() {
    let config = "[queue]\npreemption_grace = \"77s\"\nretention = \"1s\"\nhalf_life = \"20s\"\n";
    let stack = Launch::private().await.config(config).start();
    the_grace_period_is_overridden(&Scope::on(stack.clone()).await, 77).await;
    past_usage_survives_a_restart_and_pruning(&Scope::on(stack.clone()).await).await;
    the_queue_resource_may_come_and_go(&Scope::on(stack).await).await;
}

/// The heavy user's job is the older, so only past usage can put the other first.
async fn past_usage_survives_a_restart_and_pruning(t: &Scope) {
    let node = t.node("a").cpu("2").create().await;
    let heavy = t.queue("heavy", json!({})).await;
    let light = t.queue("light", json!({})).await;
    let hog = t.pod("hog").cpu("2").key("queue", &heavy);
    let began = Instant::now();
    hog.create().await;
    t.until_state("hog", State::Running).await;
    t.throughout(3.0, "it runs", async || is_running(t, "hog").await)
        .await;
    t.finish("hog", 0).await;
    until_idle(t, &heavy).await;
    t.until_slots(0).await;
    let most = 2.0 * began.elapsed().as_secs_f64();
    t.kubectl(&["cordon", &node]).ok();
    for (name, queue) in [("a-heavy", &heavy), ("b-light", &light)] {
        t.pod(name).cpu("2").key("queue", queue).create().await;
        t.until_state(name, State::Dispatched).await;
    }
    t.stack.kill("matcher").await;
    t.stack.kill("queue").await;
    t.kubectl(&["uncordon", &node]).ok();
    t.until_bound("b-light").await;

    t.eventually("the job to be pruned", async || {
        t.row("hog").await.is_none()
    })
    .await;
    let query = sqlx::query_as(
        "SELECT namespace, submitter, sum(resource_hours) * 3600 FROM dashboard.usage
         WHERE queue = $1 AND resource = 'cpu' GROUP BY 1, 2",
    );
    let used = query.bind(&heavy).fetch_one(&t.database).await.unwrap();
    let (namespace, user, seconds): (String, String, f64) = used;
    assert_eq!(
        (namespace, user),
        (t.namespace.clone(), submitter(t, "a-heavy").await)
    );
    assert!((5.0..most).contains(&seconds), "{seconds} core-seconds");
}

async fn the_queue_resource_may_come_and_go(t: &Scope) {
    t.node("a").create().await;
    t.kubectl(&["delete", "crd", "queues.sluice.dev"]).ok();
    t.stack.kill("controller").await;
    t.pod("plain").create().await;
    t.pod("tenant")
        .key("queue", &t.queue_name("team"))
        .create()
        .await;
    t.until_bound("plain").await;
    t.until_reason("tenant", ReasonCode::UnknownQueue).await;
    let crd = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../deploy/helm/sluice/files/crds/queues.yaml");
    t.kubectl(&["apply", "-f", crd.to_str().unwrap()]).ok();
    t.eventually("the kind to be served", async || {
        t.apply_queue("team", &json!({})).success
    })
    .await;
    t.until_bound("tenant").await;
}
