//! Volcano, whose operators make no pods while a group is `Pending`.

use serde_json::{Value, json};

use super::{GroupProgress, Past, PodGroup, is_short_of_nodes, phase};
use crate::json::{count, items, word};

pub(super) const TASK: &str = "volcano.sh/task-spec";

pub(super) fn read(spec: &Value, group: &mut PodGroup) -> Result<(), String> {
    // The CRD fills in `default`, which must not hide the namespace's queue.
    let queue = word(&spec["queue"]).filter(|name| *name != "default");
    group.queue = queue.map(|name| crate::plain_name(name).into());
    let tasks = spec["minTaskMember"].as_object().into_iter().flatten();
    group.tasks = tasks.map(|(task, n)| (task.clone(), count(n))).collect();
    // Volcano's own rule: tasks count only if `minMember` covers them all.
    if group.tasks.values().map(|&n| u64::from(n)).sum::<u64>() > group.minimum.into() {
        group.tasks.clear();
    }
    if is_hard(&spec["networkTopology"]) {
        return Err("hard networkTopology is not supported; \
                    use sluice.dev/topology-required instead, or mode: soft"
            .into());
    }
    let binds = |policy: &Value| {
        is_hard(&policy["networkTopology"])
            || count(&policy["subGroupSize"]) > 1
            || count(&policy["minSubGroups"]) > 0
    };
    match items(&spec["subGroupPolicy"]).iter().any(binds) {
        true => Err("subGroupPolicy is not supported; make a PodGroup of each subgroup".into()),
        false => Ok(()),
    }
}

fn is_hard(topology: &Value) -> bool {
    topology.is_object() && topology["mode"] != "soft"
}

pub(super) fn status(group: &GroupProgress, old: &Value, now: &str) -> Value {
    let was_running = matches!(phase(old), "Running" | "Unknown");
    let has_ended = group.scheduled() > 0 || was_running || phase(old) == "Completed";
    let phase = match group.past {
        Past::Ran if group.active() == 0 && has_ended => "Completed",
        Past::Ran if group.active() == group.waiting => "Inqueue",
        Past::Ran if group.scheduled() >= group.minimum => "Running",
        Past::Ran if was_running && group.waiting > 0 => "Unknown",
        Past::Ran if was_running => "Running",
        Past::Ran => "Inqueue",
        _ if group.admitted => "Inqueue",
        _ => "Pending",
    };
    let condition = |kind: &str, reason: &str, message: &str| {
        let mut known = items(&old["conditions"]).iter();
        let known = known.find(|it| it["type"] == kind && it["reason"] == reason);
        known.cloned().unwrap_or_else(|| {
            json!({
                "type": kind, "status": "True", "reason": reason, "message": message,
                "lastTransitionTime": now,
            })
        })
    };
    // It stays for good, as the record that the group has run.
    let scheduled = (group.past == Past::Ran)
        .then(|| condition("Scheduled", "Placed", "Sluice has placed its pods"));
    let waits = phase == "Pending" || (group.waiting > 0 && phase != "Running");
    let unschedulable = group.reason.as_ref().filter(|_| waits).map(|why| {
        let reason = match is_short_of_nodes(why.code) {
            true => "NotEnoughResources",
            false => why.code.as_str(),
        };
        condition("Unschedulable", reason, why.message())
    });
    let conditions: Vec<_> = scheduled.into_iter().chain(unschedulable).collect();
    json!({"phase": phase, "conditions": (!conditions.is_empty()).then_some(conditions)})
}
