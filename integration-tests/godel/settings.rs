//! What needs a stack of its own: pools, the mirror, a missing CRD and a restart.

use super::{
    places::{MATCHED, add_rival, until_phase},
    *,
};
use crate::harness::Launch;

const CONFIG: &str = r#"
[controller]
godel_mirror = true

[[controller.pools]]
name = "gpu"
labels = { "example.com/kind" = "gpu" }
"#;

#[tokio::test]
async fn pools_the_mirror_and_places_work_together() {
    let t = Scope::on(Launch::private().await.config(CONFIG).start()).await;
    let node = t.node("a").cpu("1").create().await;
    a_relabelled_node_changes_pool(&t, &node).await;
    the_mirror_overwrites_what_is_wrong(&t, &node).await;
    a_place_needs_no_crd_but_outlasts_a_restart_with_it(&t).await;
}

async fn a_relabelled_node_changes_pool(t: &Scope, node: &str) {
    t.pod("picky").key("pool", "gpu").create().await;
    t.until_reason("picky", ReasonCode::Unsatisfiable).await;
    let labels = json!({"metadata": {"labels": {"example.com/kind": "gpu"}}});
    t.patch_node(node, labels).await;
    assert_eq!(t.until_state("picky", State::Running).await.pool, "gpu");
}

async fn until_shown(t: &Scope, pod: &str, expected: &[(&str, Option<&str>)]) {
    t.eventually(&format!("{pod} to show {expected:?}"), async || {
        let pod = t.pods().get(pod).await.unwrap();
        let shown = |name| pod.annotations().get(&key(name)).map(String::as_str);
        expected.iter().all(|(name, value)| shown(name) == *value)
    })
    .await;
}

async fn the_mirror_overwrites_what_is_wrong(t: &Scope, node: &str) {
    let stale = [
        ("pod-state", "assumed"),
        ("assumed-node", "elsewhere"),
        ("failed-schedulers", "nobody"),
    ];
    let shown = pod(t, "shown", &stale).key("pool", "default,gpu");
    shown.key("hold", "true").create().await;
    let pending = [
        ("pod-state", Some("pending")),
        ("assumed-node", None),
        ("failed-schedulers", None),
    ];
    until_shown(t, "shown", &pending).await;
    let handled = annotation(t, "shown", "initial-handled-timestamp").await;
    assert!(handled.is_some());

    let release = json!({"metadata": {"annotations": {"sluice.dev/hold": null}}});
    t.patch_pod("shown", release).await;
    let nominated = json!({"node": node, "victims": []}).to_string();
    let promised = [
        ("selected-scheduler", Some("gpu")),
        ("failed-schedulers", Some("default")),
        ("nominated-node", Some(&nominated)),
    ];
    until_shown(t, "shown", &promised).await;
    t.delete_pod("picky").await;
    t.until_bound("shown").await;
    let bound = [
        ("pod-state", Some("assumed")),
        ("selected-scheduler", Some("gpu")),
        ("assumed-node", Some(node)),
        ("nominated-node", None),
        ("scheduled-index-in-scheduling-unit", Some("0")),
        ("initial-handled-timestamp", handled.as_deref()),
    ];
    until_shown(t, "shown", &bound).await;
    let wrong = json!({key("pod-state"): "pending", key("nominated-node"): "{}"});
    t.patch_pod("shown", json!({"metadata": {"annotations": wrong}}))
        .await;
    until_shown(t, "shown", &bound).await;
    t.delete_pod("shown").await;
}

async fn a_place_needs_no_crd_but_outlasts_a_restart_with_it(t: &Scope) {
    let keys = [
        ("reservation", "true"),
        ("reservation-index", "web"),
        ("reservation-ttl", "600"),
    ];
    let succeed = async |name, former: &str| {
        pod(t, name, &keys).create().await;
        t.until_bound(name).await;
        let placeholder = format!("{}/{former}-placeholder", t.namespace);
        assert_eq!(annotation(t, name, MATCHED).await, Some(placeholder));
    };
    pod(t, "first", &keys).create().await;
    t.until_bound("first").await;
    add_rival(t).await;
    t.delete_pod("first").await;
    t.until_state("first", State::Cancelled).await;
    succeed("second", "first").await;

    t.delete_pod("second").await;
    let Some(()) = install_crd(t, SCHEDULING, "reservations").await else {
        return;
    };
    until_phase(t, "second", "Reserved").await;
    t.stack.kill("controller").await;
    succeed("third", "second").await;
    assert_eq!(node_of(&t.pods().get("rival").await.unwrap()), None);
}
