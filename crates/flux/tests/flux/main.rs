//! Graphs, jobspecs and steps, from their text to their results.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod alternatives;
mod fluxion;
mod fuzz;
mod graphs;
mod jobspecs;

use serde_json::{Value, json};
use sluice_flux::{Error, GraphLimits, Matcher};
use sluice_scheduler::Policy;

/// Nodes `n01` to `n08`, of ranks 0 to 7, with 4 cores each. The odd ones have an `ssd`.
fn graph() -> Value {
    let vertex = |id: &str, metadata| json!({"id": id, "metadata": metadata});
    let edge = |source: &str, target: &str| json!({"source": source, "target": target});
    let mut vertices = vec![vertex(
        "0",
        json!({"type": "cluster", "name": "c", "id": 0}),
    )];
    let mut edges = Vec::new();
    for n in 1..=8 {
        let name = format!("n{n:02}");
        let properties = (n % 2 == 1).then(|| json!({"ssd": ""}));
        let metadata =
            json!({"type": "node", "name": name, "id": n, "rank": n - 1, "properties": properties});
        vertices.push(vertex(&name, metadata));
        edges.push(edge("0", &name));
        for core in 0..4 {
            let id = format!("{n}{core}");
            vertices.push(vertex(&id, json!({"type": "core", "id": core, "size": 1})));
            edges.push(edge(&name, &id));
        }
    }
    json!({"graph": {"nodes": vertices, "edges": edges}})
}

fn load(jgf: &str) -> Result<Matcher, Error> {
    Matcher::load(jgf.as_bytes(), Policy::LoNode, GraphLimits::default())
}

/// A jobspec for whole nodes.
fn nodes(count: Value, constraints: Value) -> Value {
    json!({
        "version": 1,
        "resources": [{"type": "node", "count": count, "exclusive": true}],
        "attributes": {"system": {"duration": 60, "constraints": constraints}},
    })
}

fn reserve(matcher: &mut Matcher, id: u64, jobspec: &Value) -> Result<Value, Error> {
    let step = json!({"op": "reserve", "id": id, "jobspec": jobspec});
    Ok(json!(matcher.step(&step.to_string())?))
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, Error>, parts: &[&str]) {
    let Err(error) = outcome else {
        panic!("accepted, but should have been refused with {parts:?}");
    };
    let message = error.to_string();
    let has_all = parts.iter().all(|part| message.contains(part));
    assert!(has_all, "expected {parts:?} in: {message}");
}
