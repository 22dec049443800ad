//! The Helm chart: what it renders, and what becomes of that on a real API server.

mod install;
mod pods;
mod release;
mod render;

use std::{
    io::{Seek, Write},
    process::Command,
};

use serde_json::Value;

use crate::harness::{Output, needs};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/sluice");

/// Says so if the calling test must be skipped.
pub(crate) fn has_helm() -> bool {
    needs::program(&["helm"]).is_some()
}

fn with_input(command: &mut Command, text: &str) -> Output {
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(text.as_bytes()).unwrap();
    input.rewind().unwrap();
    Output::of(command.stdin(input))
}

/// Runs a `helm` command that takes the chart as its last argument.
fn with_chart(helm: &mut Command, values: &Value) -> Output {
    with_input(helm.args([CHART, "--values=-"]), &values.to_string())
}

/// A list, which may be absent.
fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}
