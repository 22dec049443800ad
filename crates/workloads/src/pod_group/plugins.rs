//! The coscheduling plugin of scheduler-plugins, in both of its API groups.

use serde_json::Value;

use super::{Dialect, GroupProgress, Past, PodGroup, phase, timeout, with_start_time};

pub(super) const MIN_AVAILABLE: &str = "pod-group.scheduling.sigs.k8s.io/min-available";

pub(super) fn read(spec: &Value, group: &mut PodGroup) -> Result<(), String> {
    group.start_timeout = timeout(spec);
    Ok(())
}

pub(super) fn status(dialect: Dialect, group: &GroupProgress, old: &Value, now: &str) -> Value {
    // Only the older API group has these two phases.
    let (queued, bound) = match dialect {
        Dialect::OldPlugins => ("PreScheduling", "Scheduled"),
        _ => ("Scheduling", "Scheduling"),
    };
    let is_up = group.running + group.succeeded >= group.minimum;
    let phase = match (group.past, phase(old)) {
        (Past::Ran, last @ ("Finished" | "Failed")) if group.active() == 0 => last,
        (Past::Ran, _) if group.active() == 0 && group.succeeded >= group.minimum => "Finished",
        (Past::Ran, _) if group.active() == 0 && group.failed > 0 => "Failed",
        (Past::Ran, _) if group.running > 0 && is_up => "Running",
        (Past::Ran, _) if group.active() == group.waiting => "Unknown",
        (Past::Ran, "Running" | "Unknown") if group.waiting > 0 => "Unknown",
        (Past::Ran, "Running") => "Running",
        (Past::Ran, _) if group.scheduled() >= group.minimum => bound,
        (Past::Ran, _) => "Scheduling",
        _ if group.pods() >= group.minimum => queued,
        _ => "Pending",
    };
    with_start_time(phase, old, now)
}
