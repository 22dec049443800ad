//! Gödel, whose `Scheduled` and `Timeout` are both final.

use k8s_openapi::api::core::v1::NodeSelector;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{GroupProgress, Past, PodGroup, phase, timeout, with_start_time};
use crate::{
    json::{items, word},
    plain_name,
    selectors::node_selector,
};

const MOST_CONDITIONS: usize = 8;
/// Of a topology, as for `sluice.dev/topology-preferred`.
const MOST_LEVELS: usize = 16;

pub(super) fn read(spec: &Value, group: &mut PodGroup) -> Result<(), String> {
    group.expiry = timeout(spec);
    group.application = word(&spec["application"]).map(plain_name);
    let together = &spec["affinity"]["podGroupAffinity"];
    group.topology.required = labels(&together["required"]);
    group.topology.preferred = labels(&together["preferred"]);
    if items(&together["required"]).len() > MOST_LEVELS {
        return Err(format!(
            "podGroupAffinity.required has over {MOST_LEVELS} terms; keep one for each level"
        ));
    }
    let nodes = Option::<NodeSelector>::deserialize(&together["nodeSelector"]);
    let nodes = nodes.map_err(|error| format!("nodeSelector cannot be read: {error}"))?;
    group.nodes = nodes.as_ref().map(node_selector);
    match labels(&spec["affinity"]["podGroupAntiAffinity"]["required"]).is_empty() {
        true => Ok(()),
        false => Err("podGroupAntiAffinity.required is not supported; \
                      give its pods a podAntiAffinity instead"
            .into()),
    }
}

fn labels(terms: &Value) -> Vec<String> {
    let keys = items(terms)
        .iter()
        .filter_map(|it| word(&it["topologyKey"]));
    keys.take(MOST_LEVELS).map(plain_name).collect()
}

pub(super) fn status(group: &GroupProgress, old: &Value, now: &str) -> Value {
    let (new, message) = match group.past {
        Past::TimedOut => ("Timeout", "it did not start within scheduleTimeoutSeconds"),
        Past::Ran => ("Scheduled", "Sluice has placed its pods"),
        Past::Fresh if group.pods() >= group.minimum => ("PreScheduling", "it is in the queue"),
        Past::Fresh => ("Pending", "it has fewer pods than minMember"),
    };
    let mut status = with_start_time(new, old, now);
    status["pending"] = (group.waiting + group.starting).into();
    if new != phase(old) {
        let earlier = items(&old["conditions"]).iter().rev();
        let earlier = earlier.take(MOST_CONDITIONS - 1).rev().cloned();
        let latest = json!({
            "phase": new, "status": "True", "reason": new, "message": message,
            "lastTransitionTime": now,
        });
        status["conditions"] = earlier.chain([latest]).collect();
    }
    status
}
