//! What still works while a service is down.

use serde_json::json;

use super::{assert_says, dry_run, replicated, resize::resize, submit};
use crate::harness::{Scope, State};

#[tokio::test]
async fn without_a_webhook_only_new_managed_work_is_refused() {
    let t = Scope::private().await;
    t.queue("limited", json!({ "limit": { "memory": "1Gi" } }))
        .await;
    t.stack.freeze("queue");
    t.pod("resized").create().await;
    resize(&t, "resized", "cpu", "2").ok();
    assert_says(
        &resize(&t, "resized", "memory", "1Mi").err(),
        "limit on memory",
    );
    let finalizer = json!({ "metadata": { "finalizers": ["example.com/keep"] } });
    t.pod("finalized").with(finalizer).create().await;
    t.job("admitted", 1).create().await;
    submit(&t, &["create"], &replicated(&t, "Deployment")).ok();
    t.until_pods("deployment-", 1, "Pending").await;
    t.stack.thaw("queue");
    t.stack.freeze("webhook");

    let told = t.apply(&t.pod("refused").manifest()).err();
    assert_says(&told, "failed calling webhook \"pods.sluice.dev\"");

    let unmanaged = Scope::unmanaged(t.stack.clone()).await;
    unmanaged.node("a").create().await;
    unmanaged.job("free", 1).create().await;
    unmanaged.until_pods("free-", 1, "Running").await;

    // Even if somebody labels them as managed.
    for namespace in ["sluice-system", "kube-system"] {
        t.kubectl(&["label", "namespace", namespace, "sluice.dev/managed=true"])
            .ok();
        let system = Scope::named(t.stack.clone(), namespace).await;
        let pod = dry_run(&system, &system.pod("own").manifest());
        assert_eq!(pod["spec"]["schedulerName"], "default-scheduler");
    }

    resize(&t, "resized", "cpu", "100m").ok();
    t.kubectl(&["label", "pod/resized", "role=primary"]).ok();
    t.delete_pod("resized").await;
    t.delete_pod("finalized").await;
    t.patch_pod("finalized", json!({ "metadata": { "finalizers": null } }))
        .await;
    t.kubectl(&["label", "job/admitted", "deployment/deployment", "team=a"])
        .ok();
    t.node("a").create().await;
    submit(&t, &["create"], &replicated(&t, "DaemonSet")).ok();
    t.until_pods("daemonset-", 1, "Running").await;
    t.until_pods("deployment-", 1, "Running").await;

    t.stack.kill("webhook").await;
    t.until_state("admitted", State::Running).await;
}
