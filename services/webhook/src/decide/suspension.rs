//! Sharing the suspend field of a Job, or of another kind that has one, with its user.

use kube::core::DynamicObject;
use serde_json::json;
use sluice_workloads::{
    Suspendable, joins_a_group,
    keys::{SUSPENSION, SuspendMark},
};

use super::{Edits, Kind, kind::field};

/// Whether an object is suspended, and who Sluice has recorded as having done that.
#[derive(Clone, Copy)]
struct Switch {
    suspend: bool,
    mark: Option<SuspendMark>,
}

impl Switch {
    fn of(kind: &dyn Suspendable, job: &DynamicObject) -> Self {
        Self {
            suspend: *field(job, kind.suspend_field()) == true,
            mark: SuspendMark::read(&job.metadata),
        }
    }

    fn is_waiting(self) -> bool {
        self.suspend && self.mark == Some(SuspendMark::Queue)
    }
}

pub(super) fn suspend(
    kind: &'static dyn Suspendable,
    job: &DynamicObject,
    old: Option<&DynamicObject>,
    edits: &mut Edits,
) {
    let switch = |job: &DynamicObject| Switch::of(kind, job);
    // A group's members queue as pods, so they must be created.
    let mark = match Kind::Suspendable(kind).group(job) {
        Some(_) => None,
        None if old.is_none_or(|old| switch(old).mark.is_none()) && is_anothers(kind, job) => None,
        None => mark(switch(job), old.map(switch)),
    };
    edits.annotate(job, SUSPENSION, mark.map(SuspendMark::as_str));
    if mark == Some(SuspendMark::Queue) {
        edits.set(
            job,
            &Vec::from_iter(kind.suspend_field().split('.')),
            json!(true),
        );
    }
}

/// Whether a PodGroup gangs its pods, or somebody else works its switch. Either way they queue.
fn is_anothers(kind: &'static dyn Suspendable, job: &DynamicObject) -> bool {
    let levels = Kind::Suspendable(kind).levels(job);
    levels.iter().any(|it| it.is_pod && joins_a_group(&it.meta))
        || kind.is_managed_elsewhere(&job.metadata, &job.data)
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
