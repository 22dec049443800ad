//! The condition that tells an autoscaler whether a node would help.

use super::*;

async fn until_unscheduled(t: &Scope, pod: &str, reason: &str) {
    t.eventually(&format!("{pod} to be marked {reason}"), async || {
        let conditions = t.pods().get(pod).await.ok()?.status?.conditions?;
        let found = conditions.into_iter().find(|it| it.type_ == "PodScheduled");
        found.filter(|it| it.status == "False" && it.reason.as_deref() == Some(reason))
    })
    .await;
}

#[tokio::test]
async fn only_a_pod_short_of_nodes_is_unschedulable() {
    let t = with_room("2").await;
    let queue = t.queue("q", json!({"limit": {"cpu": 1}})).await;
    t.pod("first").key("queue", &queue).create().await;
    t.until_bound("first").await;
    t.pod("over").key("queue", &queue).create().await;
    until_unscheduled(&t, "over", "Quota").await;
    t.pod("wide").cpu("2").create().await;
    until_unscheduled(&t, "wide", "Unschedulable").await;
    let hold = |on| json!({"metadata": {"annotations": {"sluice.dev/hold": on}}});
    t.patch_pod("wide", hold("true")).await;
    until_unscheduled(&t, "wide", "Held").await;
    t.patch_pod("wide", hold("false")).await;
    t.node("b").create().await;
    t.until_pods("wide", 1, "Running").await;
    until_unscheduled(&t, "over", "Quota").await;
}
