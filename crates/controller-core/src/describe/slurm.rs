//! What Slurm changes in a report.

use std::sync::Arc;

use sluice_model::{Backend, Ending, PoolName, ReasonCode, Report};
use sluice_workloads::slurm::{is_too_large, node_of_pool};

use crate::{
    view::View,
    workloads::{Job, Pod},
};

/// Takes the Slurm pools that would refuse a job off its list. If that would leave none, it
/// goes on to its refusal, but preempts nobody on the way.
pub(super) fn steer_from_refusal(view: View, pods: &[&Pod], report: &mut Report) {
    let templates = view
        .workloads
        .job(&report.key)
        .into_iter()
        .flat_map(Job::blueprints);
    let blueprints = pods.iter().map(|pod| &pod.digest.blueprint);
    let mut blueprints = blueprints.chain(templates);
    let spec = &report.spec;
    if spec.pools.is_empty() {
        return;
    }
    let needs_kubelet = blueprints.any(|it| it.needs_kubelet) || !spec.topology.required.is_empty();
    let would_refuse = |pool: &PoolName| {
        let node = view.inventory.node(&node_of_pool(pool.as_str()));
        node.filter(|node| node.backend == Backend::Slurm)
            .is_some_and(|node| {
                needs_kubelet
                    || (spec.roles.iter()).any(|role| is_too_large(&role.shape.request, node))
            })
    };
    let others: Vec<_> = spec
        .pools
        .iter()
        .filter(|it| !would_refuse(it))
        .cloned()
        .collect();
    if others.is_empty() {
        Arc::make_mut(&mut report.spec).preemption.never_preempts = true;
    } else if others.len() < spec.pools.len() {
        Arc::make_mut(&mut report.spec).pools = others;
    }
}

/// A Job says only that too many of its pods failed. If Slurm failed the newest, that is the cause.
pub(super) fn with_cause<'a>(ending: Ending, pods: impl Iterator<Item = &'a Pod>) -> Ending {
    if !matches!(&ending, Ending::Failed(reason) if reason.code == ReasonCode::WorkloadFailed) {
        return ending;
    }
    let failures = pods.filter_map(|pod| match &pod.digest.ending {
        Some(Ending::Failed(_)) => {
            let reason = pod.digest.slurm.as_ref().and_then(|s| s.reason.as_ref());
            Some((pod.digest.created_at, reason))
        }
        _ => None,
    });
    let newest = failures.max_by_key(|(created_at, reason)| (*created_at, reason.is_some()));
    let cause = newest.and_then(|(_, reason)| reason.cloned());
    cause.map_or(ending, Ending::Failed)
}
