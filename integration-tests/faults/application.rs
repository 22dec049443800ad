//! Plays the programs in the simulated pods, and Kubernetes' collector of pods on removed nodes.
//!
//! As with MPI, no pod of a gang gets anywhere until all are running. So a gang that is left
//! part-started stays so for ever, where the checker finds it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    convert::Infallible,
    time::{Duration, Instant},
};

use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use serde_json::{Value, json};
use sluice_checker::{Form, Object, Phase, Pod, Work};
use tokio::time::sleep;

use super::recorder::Recorder;
use crate::harness::Scope;

/// Kubernetes waits for 40 s, which is likewise a little over `queue.lost_node_grace`.
const QUARANTINE: Duration = Duration::from_millis(1500);
/// A pod that has succeeded gets the real wait, which outlasts any fault here. Were it deleted while
/// no controller could see it, a preempted job would run again, as docs/tenants.md says.
const QUARANTINE_AFTER_SUCCESS: Duration = Duration::from_secs(40);

struct Seen {
    pod: Pod,
    revision: u64,
    is_gone: bool,
}

pub(super) async fn play(t: &Scope, recorder: &Recorder, work: &[Work]) -> Infallible {
    let (mut met_at, mut orphaned_at) = (HashMap::new(), HashMap::new());
    loop {
        sleep(Duration::from_millis(100)).await;
        let (pods, removed_nodes) = present(recorder);
        for seen in pods.values().filter(|it| !it.is_gone) {
            let pod = &seen.pod;
            let work = work.iter().find(|it| it.name == pod.work).unwrap();
            let waited = |since: &mut HashMap<String, Instant>| {
                (since.entry(pod.uid.clone()).or_insert_with(Instant::now)).elapsed()
            };
            if (pod.node.as_ref()).is_some_and(|node| removed_nodes.contains(node)) {
                let quarantine = match pod.phase {
                    Phase::Succeeded if !pod.is_deleting => QUARANTINE_AFTER_SUCCESS,
                    _ => QUARANTINE,
                };
                if waited(&mut orphaned_at) >= quarantine {
                    collect(t, seen).await;
                }
            } else if pod.phase == Phase::Running
                && !(pod.is_deleting || work.on_slurm)
                && (met_at.contains_key(&pod.uid) || has_company(pod, work, &pods))
                && waited(&mut met_at) >= work.lasts
            {
                set_status(t, seen, json!({ "phase": "Succeeded" })).await;
            }
        }
    }
}

/// Every pod that there has been, by UID, and the nodes that are no more.
fn present(recorder: &Recorder) -> (BTreeMap<String, Seen>, HashSet<String>) {
    let (mut pods, mut removed_nodes) = (BTreeMap::new(), HashSet::new());
    for (&revision, event) in recorder.events.borrow().iter().rev() {
        let is_gone = event.is_gone;
        match &event.object {
            Object::Pod(pod) if !pods.contains_key(&pod.uid) => {
                let seen = Seen {
                    pod: pod.clone(),
                    revision,
                    is_gone,
                };
                pods.insert(pod.uid.clone(), seen);
            }
            Object::Node { name, .. } if is_gone => drop(removed_nodes.insert(name.clone())),
            _ => {}
        }
    }
    (pods, removed_nodes)
}

/// Only a Job replaces a pod that it has lost. Other gangs go on without it, once it has been bound.
fn has_company(pod: &Pod, work: &Work, pods: &BTreeMap<String, Seen>) -> bool {
    let has_come = |peer: &&Seen| match (work.form, peer.pod.phase) {
        (Form::Job, Phase::Running) => !(peer.is_gone || peer.pod.is_deleting),
        (Form::Job, phase) => phase == Phase::Succeeded,
        _ => peer.pod.attempt_token == pod.attempt_token && peer.pod.node.is_some(),
    };
    let peers = pods.values().filter(|it| it.pod.work == pod.work);
    peers.filter(has_come).count() >= work.pods as usize
}

async fn collect(t: &Scope, seen: &Seen) {
    if !seen.pod.has_ended() {
        let why =
            json!({ "type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC" });
        set_status(t, seen, json!({ "phase": "Failed", "conditions": [why] })).await;
    }
    let params = DeleteParams::default()
        .grace_period(0)
        .preconditions(Preconditions {
            uid: Some(seen.pod.uid.clone()),
            resource_version: None,
        });
    let _ = t.pods().delete(&seen.pod.name, &params).await;
}

/// It fails if the pod has changed, and is then decided afresh.
async fn set_status(t: &Scope, seen: &Seen, status: Value) {
    let metadata = json!({ "resourceVersion": seen.revision.to_string() });
    let patch = Patch::Strategic(json!({ "metadata": metadata, "status": status }));
    let (pods, params) = (t.pods(), PatchParams::default());
    let _ = pods.patch_status(&seen.pod.name, &params, &patch).await;
}
