use std::time::Duration;

use serde_json::{Value, from_value, json};
use sluice_model::{Node, PodRef, PodShape, Resources, Time};

use super::*;

const LEVEL: &str = "katalyst.kubewharf.io/qos_level";
const MEMORY: &str = "katalyst.kubewharf.io/memory_enhancement";
const TYPE: &str = "godel.bytedance.com/pod-resource-type";
const LAUNCHER: &str = "godel.bytedance.com/pod-launcher";
const UNLIMITED: &str = "godel.bytedance.com/ignore-pods-limit";

fn meta(annotations: Value) -> ObjectMeta {
    from_value(json!({"annotations": annotations})).unwrap()
}

fn shape(annotations: Value) -> PodShape {
    let requests = json!({"cpu": "6", "memory": "8Gi", "nvidia.com/gpu": "1"});
    let spec = json!({"containers": [{"name": "c", "resources": {"requests": requests}}]});
    crate::pod_shape(&meta(annotations), &from_value(spec).unwrap(), None)
}

#[test]
fn katalysts_level_decides_before_the_resource_type() {
    let reclaimed = |keys| shape(keys).request.get("reclaimed-millicpu");
    assert_eq!(reclaimed(json!({TYPE: "best-effort"})), 6000);
    assert_eq!(
        reclaimed(json!({LEVEL: "shared_cores", TYPE: "best-effort"})),
        0
    );
    let request = shape(json!({LEVEL: "reclaimed_cores", TYPE: "guaranteed"})).request;
    let amounts = ["cpu", "memory", "reclaimed-memory", "nvidia.com/gpu"].map(|it| request.get(it));
    assert_eq!(amounts, [0, 0, 8 << 30, 1]);
}

#[test]
fn each_invalid_value_is_named() {
    for (key, value) in [
        (LEVEL, "gold"),
        (LAUNCHER, "yarn"),
        (MEMORY, r#"{"numa_binding": true}"#),
        (MEMORY, "yes"),
    ] {
        let mut keys = json!({LEVEL: "dedicated_cores"});
        keys[key] = value.into();
        let (_, problems) = Qos::read(&meta(keys));
        assert!(matches!(&problems[..], [only] if only.starts_with(key)));
    }
}

#[test]
fn only_godels_pods_without_a_priority_get_its_default() {
    let priority = |keys, spec| Treatment::of(&meta(keys), &from_value(spec).unwrap());
    let priority = |keys, spec| priority(keys, spec).default_priority;
    let named = json!({"schedulerName": "godel-scheduler", "priority": 0});
    assert_eq!(priority(json!({}), named), Some(100));
    assert_eq!(priority(json!({TYPE: "best-effort"}), json!({})), Some(40));
    let classed = json!({"priorityClassName": "zero", "priority": 0});
    assert_eq!(priority(json!({TYPE: "guaranteed"}), classed), None);
    let mirrored = json!({"godel.bytedance.com/pod-state": "pending"});
    assert_eq!(priority(mirrored, json!({})), None);
}

#[test]
fn a_pod_that_ignores_the_limit_still_needs_its_launcher() {
    let plain = Node {
        ready: true,
        ..Node::default()
    };
    let managed = managed_node(&ObjectMeta::default(), &json!({}));
    let both = machine(Some(&plain), Some(&managed), None).unwrap();
    let takers = |launcher| {
        let shape = shape(json!({UNLIMITED: "", LAUNCHER: launcher}));
        [&plain, &managed, &both].map(|node| node.refuses(&shape).is_none())
    };
    assert_eq!(takers("kubelet"), [true, false, true]);
    assert_eq!(takers("node-manager"), [false, true, true]);
}

#[test]
fn a_request_fills_its_numa_nodes_in_turn() {
    let shape = shape(json!({LEVEL: "dedicated_cores", MEMORY: r#"{"numa_binding": "true"}"#}));
    assert!(shape.numa.as_ref().unwrap().exclusive);
    let numa_node = Resources::from_iter([("cpu", 4000), ("memory", 16 << 30)]);
    let (numa_nodes, offered) = (
        NumaSet(0b101),
        [(0, numa_node.clone()), (2, numa_node)].into(),
    );
    let text = micro_topology(&shape, numa_nodes, &offered).unwrap();
    assert_eq!(text, "0:cpu=4,memory=8Gi;2:cpu=2,nvidia.com/gpu=1");
    assert_eq!(numa::numa_nodes_in(&text), numa_nodes);
}

#[test]
fn a_reservation_reads_back_as_it_was_written() {
    let reservation = Reservation {
        queue: Some("speech".into()),
        namespace: "ns".into(),
        pod: PodRef {
            uid: "u".into(),
            name: "p".into(),
        },
        owner: Some(("ReplicaSet".into(), "web".into())),
        index: "web".into(),
        node: "a".into(),
        request: shape(json!({TYPE: "best-effort", LAUNCHER: "node-manager"})).request,
        ttl: Duration::from_secs(5),
    };
    let mut object = reservation.manifest();
    let requests = "/spec/template/spec/containers/0/resources/requests";
    object.pointer_mut(requests).unwrap()["nvidia.com/gpu"] = 1.into();
    let meta = from_value(object["metadata"].take()).unwrap();
    let read = |ours| Reservation::read(&meta, &object["spec"], |_| ours);
    assert_eq!((read(true), read(false)), (Some(reservation), None));
}

#[test]
fn a_trace_context_wins_over_the_trace_that_admission_began() {
    let theirs = "00-0af7651916cd43dd8448eb211c80319c-00ad6b7169203331-01";
    let ours = theirs.replace("0af7", "1111");
    let read = |context: &str| {
        let meta = meta(json!({"trace-context": context, "sluice.dev/trace": ours}));
        crate::trace(&meta).unwrap().to_string()
    };
    assert_eq!(read(&format!("tracestate:=;traceparent:={theirs}")), theirs);
    assert_eq!(read("uber-trace-id:=1:2:0:1"), ours);
}

#[test]
fn the_mirror_corrects_only_what_is_wrong() {
    let key = |name: &str| format!("godel.bytedance.com/{name}");
    let shown = [("pod-state", "pending"), ("assumed-node", "a")];
    let shown = shown.map(|(name, value)| (key(name), value.to_owned()));
    let view = View {
        state: PodState::Pending,
        passed_over: Some(&["b".into(), "a".into()]),
        created_at: Time(1000),
    };
    let expected = json!({
        key("assumed-node"): null,
        key("failed-schedulers"): "a,b",
        key("initial-handled-timestamp"): "1970-01-01T00:00:01.000000000Z",
    });
    assert_eq!(json!(view.corrections(&shown.into())), expected);
}
