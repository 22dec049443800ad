//! What is accepted as a graph, and how the rest is refused.

use serde_json::{Value, json};
use sluice_flux::{Error, GraphLimits, Matcher};
use sluice_scheduler::Policy;

use crate::{assert_refused, graph, load, nodes, reserve};

fn edited(edit: impl FnOnce(&mut Vec<Value>, &mut Vec<Value>)) -> String {
    let list = |name| graph()["graph"][name].as_array().unwrap().clone();
    let (mut vertices, mut edges) = (list("nodes"), list("edges"));
    edit(&mut vertices, &mut edges);
    format!(
        r#"{{"graph": {{"edges": {}, "nodes": {}}}}}"#,
        json!(edges),
        json!(vertices)
    )
}

fn with_edge(source: &str, target: &str) -> Result<Matcher, Error> {
    load(&edited(|_, edges| {
        edges.push(json!({"source": source, "target": target}))
    }))
}

fn with_metadata(field: &str, value: Value) -> Result<Matcher, Error> {
    load(&edited(|vertices, _| {
        vertices[6]["metadata"][field] = value
    }))
}

fn first_two(matcher: Result<Matcher, Error>) -> Value {
    reserve(&mut matcher.unwrap(), 1, &nodes(json!(2), Value::Null)).unwrap()["nodes"].clone()
}

#[test]
fn order_is_irrelevant() {
    let jgf = edited(|vertices, edges| {
        vertices.reverse();
        edges.reverse();
    });
    assert_eq!(first_two(load(&jgf)), json!(["n01", "n02"]));
}

#[test]
fn a_resource_set_is_read_for_its_graph() {
    let jgf = json!({"version": 1, "execution": {"nodelist": ["n[01-08]"]}, "scheduling": graph()});
    assert_eq!(first_two(load(&jgf.to_string())), json!(["n01", "n02"]));
}

#[test]
fn edges_that_are_not_containment_are_passed_over() {
    let jgf = edited(|_, edges| {
        for metadata in [
            json!({"subsystem": "power"}),
            json!({"name": {"containment": "in"}}),
        ] {
            edges.push(json!({"source": "n01", "target": "0", "metadata": metadata}));
        }
    });
    assert_eq!(first_two(load(&jgf)), json!(["n01", "n02"]));
}

#[test]
fn vertices_of_other_subsystems_are_left_out_and_asking_for_them_is_refused() {
    let add_power = |vertices: &mut Vec<Value>, edges: &mut Vec<Value>| {
        let spare = json!({"type": "pdu", "paths": {"power": "/pdu0"}});
        vertices.insert(0, json!({"id": "panel", "metadata": {"type": "panel"}}));
        vertices.insert(3, json!({"id": "spare", "metadata": spare}));
        let metadata = json!({"name": {"power": "supplies_to"}});
        edges.push(json!({"source": "panel", "target": "n02", "metadata": metadata}));
    };
    assert_eq!(first_two(load(&edited(add_power))), json!(["n01", "n02"]));
    let mut matcher = load(&edited(add_power)).unwrap();
    assert_eq!(matcher.vertex_count(), 41);
    let job = json!({"version": 1, "resources": [{"type": "panel", "count": 1}]});
    assert_refused(reserve(&mut matcher, 1, &job), &["\"panel\"", "subsystem"]);

    let lost_node = edited(|vertices, edges| {
        add_power(vertices, edges);
        edges.remove(5);
    });
    assert_refused(load(&lost_node), &["graph.nodes[8]", "n02", "no parent"]);
}

#[test]
fn a_part_that_is_down_is_never_counted_but_its_node_is_still_used() {
    let jgf = edited(|vertices, _| vertices[2]["metadata"]["status"] = json!(1));
    assert_eq!(first_two(load(&jgf)), json!(["n01", "n02"]));
    let mut matcher = load(&jgf).unwrap();
    matcher.up("n01").unwrap();
    for (cores, node) in [(4, "n02"), (3, "n01")] {
        let slot = json!({"type": "slot", "count": 1, "with": [{"type": "core", "count": cores}]});
        let answer = reserve(
            &mut matcher,
            cores,
            &json!({"version": 1, "resources": [slot]}),
        );
        assert_eq!(answer.unwrap()["nodes"], json!([node]));
    }
}

#[test]
fn a_constraint_filters_only_the_nodes_that_an_exclusive_rack_is_asked_for() {
    let jgf = edited(|vertices, edges| {
        vertices.push(json!({"id": "rack", "metadata": {"type": "rack"}}));
        edges.push(json!({"source": "0", "target": "rack"}));
        for of_node in [0, 5] {
            edges[of_node]["source"] = json!("rack");
        }
    });
    let answer = |ssd_nodes| {
        let mut job = nodes(json!(ssd_nodes), json!({"properties": ["ssd"]}));
        let with = job["resources"].take();
        job["resources"] = json!([{"type": "rack", "count": 1, "exclusive": true, "with": with}]);
        reserve(&mut load(&jgf).unwrap(), 1, &job).unwrap()
    };
    assert_eq!(answer(1)["nodes"], json!(["n01", "n02"]));
    assert_eq!(answer(2)["status"], "unsatisfiable");
}

#[test]
fn a_node_may_go_unnamed_or_start_down() {
    assert_eq!(
        first_two(with_metadata("name", Value::Null)),
        json!(["n01", "node2"])
    );
    assert_eq!(
        first_two(with_metadata("status", json!(1))),
        json!(["n01", "n03"])
    );
}

#[test]
fn what_is_not_a_tree_is_refused_with_its_place() {
    assert_refused(with_edge("n01", "n01"), &["graph.edges[40]", "cycle"]);
    assert_refused(with_edge("10", "0"), &["graph.nodes[", "cycle"]);
    assert_refused(
        with_edge("n02", "10"),
        &["graph.edges[40]", r#"two parents, "n01" and "n02""#],
    );
    assert_refused(with_edge("n01", "10"), &["graph.edges[40]", "duplicate"]);
    assert_refused(
        with_edge("n01", "99"),
        &["graph.edges[40]", r#"no vertex has the id "99""#],
    );
    assert_refused(
        load(&edited(|_, edges| drop(edges.remove(5)))),
        &["graph.nodes[6]", "n02"],
    );
    let detached_cycle = edited(|_, edges| edges[5]["source"] = json!("20"));
    assert_refused(load(&detached_cycle), &["graph.nodes[", "cycle"]);
}

#[test]
fn duplicates_are_refused() {
    let twice = edited(|vertices, _| vertices.push(vertices[2].clone()));
    assert_refused(
        load(&twice),
        &[
            "graph.nodes[41]",
            r#"graph.nodes[2] already has the id "10""#,
        ],
    );
    assert_refused(
        with_metadata("name", json!("n01")),
        &["graph.nodes[", "n01"],
    );
}

#[test]
fn a_bad_field_is_named() {
    for (field, value) in [
        ("size", json!(-1)),
        ("size", json!(1e30)),
        ("size", json!(1_u64 << 60)),
        ("id", json!("two")),
        ("type", Value::Null),
        ("type", json!("Node")),
        ("type", json!("node ")),
        ("name", json!("n".repeat(999))),
        ("properties", json!(3)),
    ] {
        assert_refused(with_metadata(field, value), &["graph.nodes[6]", field]);
    }
}

#[test]
fn what_is_not_jgf_is_refused() {
    assert_refused(load(""), &["line 1"]);
    assert_refused(load("<graphml/>"), &["expected JGF", "GraphML"]);
    assert_refused(load(r#"{"execution": {}}"#), &["scheduling: missing"]);
    assert_refused(load("[]"), &["expected JGF"]);
    assert_refused(load("{}"), &["graph.nodes: missing"]);
    assert_refused(load(r#"{"graph": {"nodes": []}}"#), &["no vertices"]);
    assert_refused(
        load("{\"graph\": {\n\"nodes\": [\n{,"),
        &["graph.nodes[0]", "line 3"],
    );
    assert_refused(load(&r#"{"graph":"#.repeat(100_000)), &["recursion limit"]);
}

#[test]
fn a_long_chain_is_refused() {
    let chain = edited(|vertices, edges| {
        for link in 100..20_000 {
            vertices.push(json!({"id": link, "metadata": {"type": "part"}}));
            let parent = if link == 100 { 0 } else { link - 1 };
            edges.push(json!({"source": parent, "target": link}));
        }
    });
    assert_refused(load(&chain), &["graph.nodes[", "32"]);
}

#[test]
fn limits_are_exact() {
    let jgf = graph().to_string();
    let length = jgf.len() as u64;
    let load = |bytes, vertices| {
        Matcher::load(
            jgf.as_bytes(),
            Policy::First,
            GraphLimits { bytes, vertices },
        )
    };
    assert_eq!(load(length, 41).unwrap().node_count(), 8);
    assert_refused(load(length - 1, 41), &["bytes of JSON"]);
    assert_refused(load(length, 40), &["more than 40 vertices"]);
}
