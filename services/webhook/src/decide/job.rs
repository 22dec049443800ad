//! Sharing a Job's `spec.suspend` with its user.

use kube::core::DynamicObject;
use serde_json::json;
use sluice_workloads::{
    job_set::ExternalManager,
    keys::{SUSPENSION, SuspendMark},
    pod_group::Link,
};

use super::{Edits, Kind, kind::field};

#[derive(Clone, Copy)]
struct Switch {
    suspend: bool,
    mark: Option<SuspendMark>,
}

impl Switch {
    fn of(job: &DynamicObject) -> Self {
        Self {
            suspend: *field(job, "spec.suspend") == true,
            mark: SuspendMark::read(&job.metadata),
        }
    }

    fn is_waiting(self) -> bool {
        self.suspend && self.mark == Some(SuspendMark::Queue)
    }
}

pub(super) fn suspend(job: &DynamicObject, old: Option<&DynamicObject>, edits: &mut Edits) {
    // A group's members queue as pods, so they must be created.
    let mark = match Kind::Job.group(job) {
        Some(_) => None,
        None if old.is_none_or(|old| Switch::of(old).mark.is_none()) && is_anothers(job) => None,
        None => mark(Switch::of(job), old.map(Switch::of)),
    };
    edits.annotate(job, SUSPENSION, mark.map(SuspendMark::as_str));
    if mark == Some(SuspendMark::Queue) {
        edits.set(job, &["spec", "suspend"], json!(true));
    }
}

/// Whether a PodGroup gangs its pods, or somebody else works its switch. Either way they queue.
fn is_anothers(job: &DynamicObject) -> bool {
    let template = Kind::Job.metadata(job).pop();
    template.is_some_and(|(_, meta)| Link::read(&meta).is_some())
        || ExternalManager::of(&job.metadata, field(job, "spec.managedBy").as_str()).is_some()
}

fn mark(asked: Switch, old: Option<Switch>) -> Option<SuspendMark> {
    match old {
        Some(old) if old.is_waiting() => Some(SuspendMark::Queue),
        Some(running) if !running.suspend => match asked.suspend {
            true => Some(SuspendMark::User),
            false => running.mark.filter(|&mark| mark == SuspendMark::Released),
        },
        // New, or suspended by its user. One that looks as if it waits is our own answer come back,
        // or a copy of a waiting Job. Forging that gains nothing: it only joins the queue.
        _ if asked.is_waiting() || !asked.suspend => Some(SuspendMark::Queue),
        _ => Some(SuspendMark::User),
    }
}
