//! Scripted stories about Sluice's own decisions and timers. Virtual time lets them use the default
//! timeouts and check them to the second. What only Kubernetes or Postgres can prove is in
//! `integration-tests/`.

mod backfill;
mod placement;
mod repair;
mod starting;
mod tenants;

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};
use sluice_fault_sim::{Settings, Simulation, job, node, node_of, phase, pod, queue, simulate};
use sluice_model::{ReasonCode, State, Time};
use sluice_model_store::JobRow;

/// Tells a story under a few seeds, each of which orders its messages differently.
fn tell_with(settings: &Settings, story: impl AsyncFn(&Simulation)) {
    for seed in 1..=3 {
        println!("seed {seed}");
        simulate(seed, settings, async |sim| story(sim).await);
    }
}

fn tell(story: impl AsyncFn(&Simulation)) {
    tell_with(&Settings::default(), story);
}

trait Manifest {
    /// Applies a JSON merge patch.
    fn with(self, patch: &Value) -> Self;
    /// Sets the annotation `sluice.dev/NAME`.
    fn key(self, name: &str, value: &str) -> Self;
    fn label(self, key: &str, value: &str) -> Self;
}

impl Manifest for Value {
    fn with(mut self, patch: &Value) -> Self {
        json_patch::merge(&mut self, patch);
        self
    }

    fn key(mut self, name: &str, value: &str) -> Self {
        self["metadata"]["annotations"][format!("sluice.dev/{name}")] = value.into();
        self
    }

    fn label(mut self, key: &str, value: &str) -> Self {
        self["metadata"]["labels"][key] = value.into();
        self
    }
}

fn state(sim: &Simulation, name: &str) -> State {
    sim.row(name).expect("the job exists").record.status.state
}

async fn until_state(sim: &Simulation, name: &str, state: State) -> JobRow {
    let find = || sim.row(name).filter(|it| it.record.status.state == state);
    sim.until(&format!("{name} to be {state}"), find).await
}

async fn until_reason(sim: &Simulation, name: &str, code: ReasonCode) -> JobRow {
    let has_it = |row: &JobRow| (row.record.status.reason.iter()).any(|it| it.code == code);
    let what = format!("{name} to have the reason {code}");
    sim.until(&what, || sim.row(name).filter(has_it)).await
}

async fn until_told(sim: &Simulation, name: &str, words: &str) {
    let find = || sim.row(name).filter(|row| reason(row).contains(words));
    sim.until(&format!("{name} to be told {words:?}"), find)
        .await;
}

fn reason(row: &JobRow) -> String {
    (row.record.status.reason.as_ref()).map_or_else(String::new, ToString::to_string)
}

/// The reasons of all its changes of state, a line each.
fn history(row: &JobRow) -> String {
    let reasons = row.transitions.iter().filter_map(|it| it.reason.as_ref());
    reasons.map(|it| format!("{it}\n")).collect()
}

fn started_at(row: &JobRow) -> Time {
    row.record.status.started_at.expect("it has started")
}

fn pods_named(sim: &Simulation, prefix: &str) -> Vec<Arc<Pod>> {
    let mut pods = sim.pods();
    pods.retain(|it| it.name_any().starts_with(prefix));
    pods
}

/// Waits until exactly `count` pods with the prefix are running, and not being deleted.
async fn until_running(sim: &Simulation, prefix: &str, count: usize) -> Vec<Arc<Pod>> {
    let find = || {
        let mut pods = pods_named(sim, prefix);
        pods.retain(|it| phase(it) == "Running" && it.metadata.deletion_timestamp.is_none());
        (pods.len() == count).then_some(pods)
    };
    sim.until(&format!("{count} pods {prefix}* to run"), find)
        .await
}

/// Has a running pod succeed.
fn finish(sim: &Simulation, name: &str) {
    sim.patch(
        &pod(name, 0, None),
        &json!({"status": {"phase": "Succeeded"}}),
    );
}

/// Asserts that `time` is the `expected` one, or at most `slack_seconds` later.
#[track_caller]
fn assert_at(time: Time, expected: Time, slack_seconds: u64) {
    let latest = expected + Duration::from_secs(slack_seconds);
    assert!(
        (expected..=latest).contains(&time),
        "{time:?} is not in {expected:?}..={latest:?}"
    );
}
