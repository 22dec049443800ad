//! The webhook and its rules, through the real API server.

mod jobs;
mod keys;
mod limits;
mod outage;
mod pods;
mod resize;

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Output, Scope, assert_says};

/// Runs a kubectl command on one manifest.
fn submit(t: &Scope, command: &[&str], manifest: &impl ToString) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, manifest.to_string()).unwrap();
    t.kubectl(&[command, &["-f", file.path().to_str().unwrap()]].concat())
}

/// The object as it would be stored.
fn dry_run(t: &Scope, manifest: &impl ToString) -> Value {
    let stored = submit(t, &["create", "--dry-run=server", "-ojson"], manifest);
    serde_json::from_str(&stored.ok()).unwrap()
}

fn get(t: &Scope, object: &str) -> Value {
    serde_json::from_str(&t.kubectl(&["get", object, "-ojson"]).ok()).unwrap()
}

/// A Deployment, ReplicaSet, StatefulSet or DaemonSet of one pod for each node or in all.
fn replicated(t: &Scope, kind: &str) -> Value {
    let name = kind.to_lowercase();
    let pod = t.pod("").pod_spec(json!({ "restartPolicy": "Always" }));
    json!({
        "apiVersion": "apps/v1", "kind": kind, "metadata": { "name": name },
        "spec": {
            "selector": { "matchLabels": { "app": name } },
            "template": { "metadata": { "labels": { "app": name } }, "spec": pod.build().spec },
        },
    })
}

fn cron_job(t: &Scope) -> Value {
    json!({
        "apiVersion": "batch/v1", "kind": "CronJob", "metadata": { "name": "cronjob" },
        "spec": {
            "schedule": "0 0 1 1 *", "suspend": true,
            "jobTemplate": { "spec": t.job("", 1).build().spec },
        },
    })
}
