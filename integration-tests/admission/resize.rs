//! A pod that is resized in place stays within its queues' limits.

use serde_json::{Value, json};

use super::assert_says;
use crate::harness::{Output, Scope};

pub(super) fn resize(t: &Scope, pod: &str, resource: &str, amount: &str) -> Output {
    let container = json!({ "name": "main", "resources": { "requests": { resource: amount } } });
    let patch = json!({ "spec": { "containers": [container] } }).to_string();
    t.kubectl(&["patch", "pod", pod, "--subresource=resize", "-p", &patch])
}

#[tokio::test]
async fn a_pod_grows_up_to_every_limit_above_it_and_no_further() {
    let t = Scope::shared().await;
    let node = t.node("a").cpu("16").label("model", "a");
    node.without_kubelet().create().await;
    let narrow = json!([{ "label": "model", "value": "a", "limit": { "memory": "1Gi" } }]);
    let top = t.queue("top", json!({ "limit": { "cpu": 4 } })).await;
    let spec = json!({ "parent": top, "nodeQuotas": narrow });
    let team = t.queue("team", spec).await;
    for (name, queue) in [("p", &team), ("sibling", &top)] {
        let small = json!({ "resources": { "requests": { "memory": "1Mi" } } });
        let pod = t.pod(name).container(small).key("queue", queue);
        pod.create().await;
        t.until_bound(name).await;
    }
    t.pod("free").create().await;
    t.until_bound("free").await;

    for amount in ["12", "3001m"] {
        let told = resize(&t, "p", "cpu", amount).err();
        assert_says(&told, &format!("{top} has a limit of 4 cpu, and uses 2"));
    }
    let told = resize(&t, "p", "memory", "2Gi").err();
    assert_says(&told, "a limit of 1Gi memory on nodes with model=a");
    resize(&t, "free", "cpu", "8").ok();
    resize(&t, "p", "cpu", "3").ok();
    let is_full = |it: &Value| it["status"]["usage"]["cpu"] == "4";
    t.until_queue(&top, "to count the growth", is_full).await;
    assert_says(&resize(&t, "sibling", "cpu", "2").err(), "and uses 4");
    resize(&t, "p", "cpu", "500m").ok();
}

#[tokio::test]
async fn a_pod_from_before_the_opt_in_does_not_grow_round_a_limit() {
    let t = Scope::unmanaged(Scope::shared().await.stack.clone()).await;
    let spec = json!({ "limit": { "cpu": 4 }, "namespaces": [t.namespace] });
    t.queue("team", spec).await;
    t.node("a").cpu("16").without_kubelet().create().await;
    t.pod("older").create().await;
    t.until_bound("older").await;
    t.opt_in();
    let refusal = async || {
        resize(&t, "older", "cpu", "500m").ok();
        let output = resize(&t, "older", "cpu", "12");
        (!output.success).then_some(output.stderr)
    };
    let told = t.eventually("the opt-in to apply", refusal).await;
    assert_says(&told, "no queue counts it");
}
