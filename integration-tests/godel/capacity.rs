//! Reclaimed capacity, node managers, NUMA, and the keys that bear on one pod's wait.

use super::*;

const LEVEL: &str = "katalyst.kubewharf.io/qos_level";
const BEST_EFFORT: (&str, &str) = ("pod-resource-type", "best-effort");
const MANAGED: (&str, &str) = ("pod-launcher", "node-manager");

fn report(t: &Scope, node: &str, mut status: Value) {
    create(t, KATALYST, "CustomNodeResource", node, json!({}));
    status["topologyPolicy"] = "None".into();
    set_status(t, "customnoderesources", node, status);
}

/// As if another scheduler had bound it.
async fn stranger(t: &Scope, node: &str, annotations: Value) -> Scope {
    let other = Scope::unmanaged(t.stack.clone()).await;
    let pod = other.pod("stranger").spec(json!({"nodeName": node}));
    let pod = pod.with(json!({"metadata": {"annotations": annotations}}));
    pod.create().await;
    other
}

#[tokio::test]
async fn best_effort_pods_draw_only_on_reclaimed_capacity() {
    let t = Scope::shared().await;
    let Some(()) = install_crd(&t, KATALYST, "customnoderesources").await else {
        return;
    };
    let node = t.node("a").cpu("1").create().await;
    let other = stranger(&t, &node, json!({LEVEL: "reclaimed_cores"})).await;
    pod(&t, "cheap", &[BEST_EFFORT]).cpu("2").create().await;
    let row = t.until_reason("cheap", ReasonCode::Unsatisfiable).await;
    assert!(row.reason.unwrap().contains("reclaimed-millicpu"));
    assert_eq!(row.priority, 40);

    report(&t, &node, json!({"resources": {"allocatable": {"cpu": 3}}}));
    t.until_bound("cheap").await;
    let more = t.pod("more").annotation(LEVEL, "reclaimed_cores");
    more.create().await;
    t.until_reason("more", ReasonCode::Resources).await;
    let firm = pod(&t, "firm", &[BEST_EFFORT]).annotation(LEVEL, "shared_cores");
    firm.create().await;
    assert_eq!(t.until_state("firm", State::Running).await.priority, 100);
    other.delete_pod("stranger").await;
    t.until_bound("more").await;
}

#[tokio::test]
async fn each_launchers_pods_go_to_its_own_nodes() {
    let (t, group) = (Scope::shared().await, "node.godel.kubewharf.io");
    let Some(()) = install_crd(&t, group, "nmnodes").await else {
        return;
    };
    let manage = |name: &str, cpus: u32| {
        let metadata = json!({"labels": {"test": t.namespace}});
        let status = json!({"resourceAllocatable": {"cpu": cpus}});
        create(
            &t,
            group,
            "NMNode",
            name,
            json!({"metadata": metadata, "status": status}),
        );
    };
    let (plain, managed) = (t.node("a").cpu("2").create().await, t.node_name("m"));
    pod(&t, "yarn", &[MANAGED]).create().await;
    t.until_reason("yarn", ReasonCode::Unsatisfiable).await;
    manage(&managed, 8);
    assert_eq!(t.until_bound("yarn").await, managed);
    t.pod("large").cpu("4").create().await;
    t.until_reason("large", ReasonCode::Unsatisfiable).await;

    manage(&plain, 2);
    let there = json!({"nodeSelector": {"kubernetes.io/hostname": plain}});
    pod(&t, "both", &[MANAGED]).spec(there).create().await;
    assert_eq!(t.until_bound("both").await, plain);
    t.pod("small").create().await;
    assert_eq!(t.until_bound("small").await, plain);
    t.pod("third").create().await;
    t.until_reason("third", ReasonCode::Resources).await;
}

#[tokio::test]
async fn numa_pods_get_cells_that_nobody_else_has() {
    let t = Scope::shared().await;
    let Some(()) = install_crd(&t, KATALYST, "customnoderesources").await else {
        return;
    };
    let node = t.node("a").cpu("16").resource("example.com/nic", "1");
    let node = node.create().await;
    let numa_node = |number: u8| {
        let offered =
            json!({"cpu": "4", "memory": "4Gi", "example.com/nic": u8::from(number == 2)});
        json!({"type": "Numa", "name": number.to_string(), "resources": {"allocatable": offered}})
    };
    let socket = json!({"type": "Socket", "name": "0", "children": ([0, 1, 2, 3].map(numa_node))});
    let keys = |exclusive: &str| {
        let memory = json!({"numa_binding": "true", "numa_exclusive": exclusive}).to_string();
        json!({LEVEL: "dedicated_cores", "katalyst.kubewharf.io/memory_enhancement": memory})
    };
    let bound = |name, exclusive| {
        t.pod(name)
            .with(json!({"metadata": {"annotations": keys(exclusive)}}))
    };
    let numa_nodes = async |name| {
        t.until_bound(name).await;
        annotation(&t, name, "micro-topology").await.unwrap()
    };
    let mut theirs = keys("true");
    theirs[key("micro-topology")] = "0:cpu=1".into();
    stranger(&t, &node, theirs).await;
    report(&t, &node, json!({"topologyZone": [socket]}));

    let near = bound("near", "false").annotation(&key("aligned-resources"), "example.com/nic");
    near.resource("example.com/nic", "1").create().await;
    assert_eq!(numa_nodes("near").await, "2:cpu=1,example.com/nic=1");
    bound("wide", "true").cpu("6").create().await;
    assert_eq!(numa_nodes("wide").await, "1:cpu=4;3:cpu=2");
    bound("late", "true").create().await;
    t.until_reason("late", ReasonCode::Resources).await;
    t.delete_pod("near").await;
    assert_eq!(numa_nodes("late").await, "2:cpu=1");
}

#[tokio::test]
async fn the_other_keys_are_honoured_accepted_or_given_a_reason() {
    let t = Scope::shared().await;
    t.node("a").resource("pods", "1").create().await;
    let needless = [
        ("request-template", "web"),
        ("increase-percentage-of-nodes-to-score", "true"),
        ("assumed-cross-node", "true"),
    ];
    let trace = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    let context = format!("traceparent:={trace};tracestate:=");
    let first = pod(&t, "first", &needless).annotation("trace-context", &context);
    first.create().await;
    assert_eq!(t.until_state("first", State::Running).await.priority, 0);
    assert_eq!(annotation(&t, "first", "pod-state").await, None);
    let stored = "SELECT position($1 IN spec) > 0 FROM sluice.jobs WHERE namespace = $2";
    let is_traced = sqlx::query_scalar::<_, bool>(stored).bind(trace.as_bytes());
    assert!(
        is_traced
            .bind(&t.namespace)
            .fetch_one(&t.database)
            .await
            .unwrap()
    );
    t.pod("counted").create().await;
    t.until_reason("counted", ReasonCode::Resources).await;
    let keys = [("ignore-pods-limit", ""), ("e2e-excluded", "true")];
    pod(&t, "extra", &keys).create().await;
    t.until_state("extra", State::Running).await;
    let untimed = format!("{}=true", key("e2e-excluded"));
    let listed = t
        .sluice(&["get", "jobs", "-n", &t.namespace, "-l", &untimed])
        .ok();
    assert!(
        listed.contains("extra") && !listed.contains("first"),
        "{listed}"
    );

    pod(&t, "odd", &[("pod-launcher", "yarn")]).create().await;
    let reason = t.until_reason("odd", ReasonCode::InvalidKey).await.reason;
    assert!(reason.unwrap().contains(r#"pod-launcher is "yarn""#));
}
