use std::sync::Arc;

use serde_json::json;

use crate::testing::{Cluster, pod};

#[test]
fn pods_that_differ_only_in_suffix_and_env_share_one_spec() {
    let mut cluster = Cluster::default();
    let mut spec_of = |name: &str, command: &str| {
        let container = json!({
            "name": "main", "image": "trainer", "command": [command],
            "env": [{ "name": "SEED", "value": name }],
        });
        cluster.put_pod(pod(name).with("/spec/containers", json!([container])));
        cluster.report().spec
    };
    let (first, second) = (spec_of("train-x7k2q", "fit"), spec_of("train-9bzzm", "fit"));
    assert!(Arc::ptr_eq(&first, &second));
    assert_eq!(&*first.similarity_keys[0].label, "train");
    let other = spec_of("train-17", "evaluate");
    let shared = Vec::from_iter(
        first
            .similarity_keys
            .iter()
            .zip(&other.similarity_keys)
            .map(|(a, b)| a == b),
    );
    assert_eq!(shared, [false, true, false]);
}
