//! `xor_slot`, and the or-slots that are refused.

use serde_json::{Value, json};

use crate::{assert_refused, graph, load, nodes, reserve};

fn jobspec(resources: Value) -> Value {
    json!({"version": 9999, "resources": resources, "attributes": {"system": {"duration": 60}}})
}

fn slot(kind: &str, with: Value) -> Value {
    json!({"type": kind, "count": 1, "label": "task", "with": with})
}

/// An alternative of so many of one type.
fn xor(count: u64, kind: &str) -> Value {
    slot("xor_slot", json!([{"type": kind, "count": count}]))
}

#[test]
fn the_first_alternative_that_fits_is_taken_at_the_earliest_time_that_any_does() {
    let mut matcher = load(&graph().to_string()).unwrap();
    let job = jobspec(json!([
        xor(1, "gpu"),
        xor(9, "node"),
        xor(6, "node"),
        xor(2, "node")
    ]));
    let mut next = |id| {
        let answer = reserve(&mut matcher, id, &job).unwrap();
        (
            answer["at"].as_u64().unwrap(),
            answer["nodes"].as_array().unwrap().len(),
        )
    };
    assert_eq!(
        [1, 2, 3, 4].map(&mut next),
        [(0, 6), (0, 2), (60, 6), (60, 2)]
    );
}

#[test]
fn a_later_alternative_is_reserved_if_it_can_start_sooner() {
    let mut matcher = load(&graph().to_string()).unwrap();
    let mut long = nodes(json!(6), Value::Null);
    long["attributes"]["system"]["duration"] = json!(600);
    reserve(&mut matcher, 1, &long).unwrap();
    reserve(&mut matcher, 2, &nodes(json!(2), Value::Null)).unwrap();
    let job = jobspec(json!([xor(6, "node"), xor(2, "node")]));
    let step = json!({"op": "allocate", "id": 3, "jobspec": job}).to_string();
    assert_eq!(json!(matcher.step(&step).unwrap())["status"], "busy");
    let answer = reserve(&mut matcher, 3, &job).unwrap();
    assert_eq!(
        (&answer["at"], &answer["nodes"]),
        (&json!(60), &json!(["n07", "n08"]))
    );
}

#[test]
fn alternatives_nest_and_their_other_siblings_are_taken_too() {
    let mut matcher = load(&graph().to_string()).unwrap();
    let pair = json!({"type": "node", "count": 2, "with": [xor(5, "core"), xor(3, "core")]});
    let whole = json!({"type": "node", "count": 1, "exclusive": true});
    let job = jobspec(json!([
        slot("xor_slot", json!([pair])),
        whole,
        xor(1, "node")
    ]));
    let answer = reserve(&mut matcher, 1, &job).unwrap();
    assert_eq!(answer["nodes"], json!(["n01", "n02", "n03"]));
    assert_eq!(answer["note"], Value::Null);
}

#[test]
fn what_cannot_be_matched_is_refused_by_name() {
    let mut matcher = load(&graph().to_string()).unwrap();
    let mut refuse = |resources, parts: &[&str]| {
        assert_refused(reserve(&mut matcher, 1, &jobspec(resources)), parts);
    };
    let either = json!({"type": "node", "count": 1, "with": [xor(1, "core"), xor(2, "core")]});
    refuse(json!(vec![either; 9]), &["xor_slot", "more than 256 ways"]);
    refuse(json!([slot("xor_slot", json!([]))]), &["resources[0].with"]);
    let plain = slot("slot", json!([{"type": "core", "count": 1}]));
    refuse(json!([plain, plain]), &["or-slots", "use xor_slot"]);
}

#[test]
fn sibling_slots_with_their_own_labels_are_all_taken_and_the_answer_says_so() {
    let first = slot("slot", json!([{"type": "node", "count": 1}]));
    let mut second = first.clone();
    second["label"] = json!("helper");
    let mut matcher = load(&graph().to_string()).unwrap();
    let answer = reserve(&mut matcher, 1, &jobspec(json!([first, second]))).unwrap();
    assert_eq!(answer["nodes"], json!(["n01", "n02"]));
    assert!(answer["note"].as_str().unwrap().contains("use xor_slot"));
}
