//! Sharing a Job's `spec.suspend` with its user.

use kube::core::DynamicObject;
use serde_json::json;
use sluice_workloads::keys::{SUSPENSION, Suspension};

use super::{Edits, Kind, kind::field};

#[derive(Clone, Copy)]
struct Switch {
    suspend: bool,
    mark: Option<Suspension>,
}

impl Switch {
    fn of(job: &DynamicObject) -> Self {
        Self {
            suspend: *field(job, "spec.suspend") == true,
            mark: Suspension::read(&job.metadata),
        }
    }

    fn is_waiting(self) -> bool {
        self.suspend && self.mark == Some(Suspension::Queue)
    }
}

pub(super) fn suspend(job: &DynamicObject, old: Option<&DynamicObject>, edits: &mut Edits) {
    // A group's members queue as pods, so they must be created.
    let mark = match Kind::Job.group(job) {
        Some(_) => None,
        None => mark(Switch::of(job), old.map(Switch::of)),
    };
    edits.annotate(job, SUSPENSION, mark.map(Suspension::as_str));
    if mark == Some(Suspension::Queue) {
        edits.set(job, &["spec", "suspend"], json!(true));
    }
}

fn mark(asked: Switch, old: Option<Switch>) -> Option<Suspension> {
    match old {
        Some(old) if old.is_waiting() => Some(Suspension::Queue),
        Some(running) if !running.suspend => match asked.suspend {
            true => Some(Suspension::User),
            false => running.mark.filter(|&mark| mark == Suspension::Released),
        },
        // New, or suspended by its user. One that looks as if it waits is our own answer come back,
        // or a copy of a waiting Job. Forging that gains nothing: it only joins the queue.
        _ if asked.is_waiting() || !asked.suspend => Some(Suspension::Queue),
        _ => Some(Suspension::User),
    }
}
