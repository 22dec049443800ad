//! When and how a pod's containers exited.

use k8s_openapi::{
    api::core::v1::{ContainerStateTerminated, ContainerStatus, PodSpec, PodStatus},
    apimachinery::pkg::apis::meta::v1 as meta,
};
use sluice_model::Time;

use crate::request::is_sidecar;

/// A container's failure. Of two, the greater is the one to tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FailedExit {
    /// One failure has the rest of its gang stopped, and their codes must not hide its own.
    unprompted: bool,
    at: Time,
    pub code: i32,
}

fn time(stamp: &meta::Time) -> Time {
    Time(stamp.0.as_millisecond())
}

/// With the one before its latest restart.
fn exits(container: &ContainerStatus) -> impl Iterator<Item = &ContainerStateTerminated> {
    let states = container.state.iter().chain(&container.last_state);
    states.filter_map(|state| state.terminated.as_ref())
}

fn containers(status: &PodStatus) -> impl Iterator<Item = &ContainerStatus> {
    let init = status.init_container_statuses.iter().flatten();
    init.chain(status.container_statuses.iter().flatten())
}

/// Sidecars do not count: they are killed when the others end, and have no say in the result.
pub fn last_failure(spec: &PodSpec, status: &PodStatus, deleted: bool) -> Option<FailedExit> {
    let counts = |container: &&ContainerStatus| {
        let mut init = spec.init_containers.iter().flatten();
        !init.any(|it| it.name == container.name && is_sidecar(it))
    };
    let failures = containers(status).filter(counts).flat_map(|container| {
        let failures = exits(container).filter(|exit| exit.exit_code != 0);
        let mut failures = failures.map(|exit| FailedExit {
            unprompted: !deleted,
            at: exit.finished_at.as_ref().map(time).unwrap_or_default(),
            code: exit.exit_code,
        });
        failures.next()
    });
    failures.max()
}

/// The latest time in the status of a pod that has finished, which need not have run any container.
pub fn ended_at(status: &PodStatus) -> Option<Time> {
    let exits = containers(status).flat_map(exits);
    let conditions = status.conditions.iter().flatten();
    let stamps = (exits.flat_map(|exit| &exit.finished_at))
        .chain(conditions.flat_map(|condition| &condition.last_transition_time))
        .chain(&status.start_time);
    stamps.map(time).max()
}
