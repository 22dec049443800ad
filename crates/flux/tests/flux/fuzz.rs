//! Mutated graphs, jobspecs and steps, taken as far as a match.

use serde_json::{Value, json};
use sluice_flux::{Error, Jobspec};

use crate::{graph, load, nodes, reserve};

fn is_answered<T>(outcome: Result<T, Error>) -> bool {
    let is_safe = |error: &Error| assert!(!error.to_string().contains(char::is_control));
    outcome.inspect_err(is_safe).is_ok()
}

fn matches(jobspec: &Value) -> bool {
    is_answered(reserve(
        &mut load(&small_graph().to_string()).unwrap(),
        1,
        jobspec,
    ))
}

/// The first two nodes.
fn small_graph() -> Value {
    let mut graph = graph();
    for (list, kept) in [("nodes", 11), ("edges", 10)] {
        graph["graph"][list].as_array_mut().unwrap().truncate(kept);
    }
    graph
}

fn is_usable(jgf: &str) -> bool {
    let cores = json!({"version": 1, "resources": [{"type": "core", "count": "2+"}]});
    is_answered(load(jgf).and_then(|mut matcher| {
        reserve(&mut matcher, 1, &nodes(json!(1), json!({"ranks": ["0-1"]})))?;
        reserve(&mut matcher, 2, &cores)
    }))
}

#[test]
fn fuzz_graphs() {
    sluice_fuzz::json(&[small_graph()], |jgf| is_usable(&jgf.to_string()));
}

#[test]
fn fuzz_graphs_as_text() {
    sluice_fuzz::text(&[small_graph().to_string()], is_usable);
}

#[test]
fn fuzz_counts() {
    let samples = ["2", "1-8", "1+", "[1-8:2:*]", "2-16:2:^"];
    sluice_fuzz::text(&samples, |count| matches(&nodes(json!(count), Value::Null)));
}

#[test]
fn fuzz_hostlists() {
    let among = |list: &str| matches(&nodes(json!(1), json!({"hostlist": [list]})));
    sluice_fuzz::text(&["n[01-03,7]x,n02", "n[1-2]"], among);
}

#[test]
fn fuzz_idsets() {
    let among = |list: &str| matches(&nodes(json!(1), json!({"ranks": [list]})));
    sluice_fuzz::text(&["0-3,7", "[1]"], among);
}

#[test]
fn fuzz_jobspecs_as_text() {
    let yaml = "version: 1\nresources:\n- type: slot\n  count: {min: 1, max: 4}\n  label: &l a\n  \
                with: [{type: core, count: 2}]\ntasks: [{slot: *l}]\n\
                attributes: {system: {duration: 3600.5}}\n";
    sluice_fuzz::text(&[yaml], |text| is_answered(Jobspec::parse_all(text)));
}

#[test]
fn fuzz_steps() {
    let count = json!({"min": 1, "max": 4, "operator": "*", "operand": 2});
    let slot = json!({"type": "slot", "count": 2, "with": [{"type": "core", "count": count}]});
    let constraints = json!({"or": [{"properties": ["^ssd"]}, {"not": [{"ranks": ["5"]}]}]});
    let mut jobspec = nodes(json!(1), constraints);
    jobspec["resources"][0]["with"] = json!([slot]);
    let steps = json!([
        {"op": "allocate", "id": 1, "jobspec": nodes(json!(2), Value::Null)},
        {"op": "reserve", "id": 2, "jobspec": jobspec},
        {"op": "down", "node": "n01"},
        {"op": "cancel", "id": 1},
    ]);
    sluice_fuzz::json(&[steps], |steps| {
        let mut matcher = load(&small_graph().to_string()).unwrap();
        let mut steps = steps.as_array().into_iter().flatten();
        steps.all(|step| is_answered(matcher.step(&step.to_string())))
    });
}
