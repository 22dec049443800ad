//! Gives a group's parties their TaskResources, and links their pods. No I/O, no clock.

use serde_json::{Map, Value, json};
use sluice_model::{ResourceName, Time};
use sluice_workloads::pod_group::kuscia::{
    API_VERSION, PARTNER, ROLE, TASK_RESOURCE, TASK_RESOURCE_UID, TaskPhase,
};

use super::{
    group::{Group, Member, PROTOCOL},
    objects::{GROUP, GROUP_UID, Pod, Pods, Task, Tasks, stamp},
    write::Write,
};

const INITIATOR: &str = "kuscia.secretflow/initiator";

/// What one party still needs, or why it cannot have it yet.
pub(super) fn provide(
    group: &Group,
    member: &Member,
    tasks: &Tasks,
    pods: &Pods,
    now: Time,
) -> Result<Vec<Write>, String> {
    let (domain, name) = &member.id;
    let task = group.task(member, tasks);
    if task.is_none() && tasks.contains_key(&member.id) {
        return Err(format!(
            "the TaskResource {domain}/{name} is not this group's; delete it, or choose another taskResourceName"
        ));
    }
    let mut writes = Vec::new();
    for id in member.pods() {
        let about = |fault: &str| format!("the pod {domain}/{} {fault}", id.1);
        let pod = pods.get(&id).ok_or_else(|| about("does not exist"))?;
        if pod.task.as_ref().is_some_and(|it| it != name) {
            return Err(about("names another TaskResource"));
        }
        if pod.task.is_some() && task.is_some_and(|it| pod.task_uid.as_ref() == Some(&it.uid)) {
            continue;
        }
        if pod.is_bound {
            return Err(about(&format!(
                "was bound before it could be linked; create it again with the annotation {TASK_RESOURCE}: \"\", \
                 and with schedulerName: sluice unless its namespace is managed"
            )));
        }
        writes.extend(task.map(|task| Write::Link(id.clone(), link(group, task, pod))));
    }
    if task.is_none() {
        writes.push(Write::Create(
            member.id.clone(),
            manifest(group, member, pods, now),
        ));
    }
    Ok(writes)
}

fn link(group: &Group, task: &Task, pod: &Pod) -> Value {
    json!({"metadata": {
        "resourceVersion": pod.version,
        "annotations": {TASK_RESOURCE: task.id.1},
        "labels": {TASK_RESOURCE_UID: task.uid, GROUP_UID: group.uid},
    }})
}

fn manifest(group: &Group, member: &Member, pods: &Pods, now: Time) -> Value {
    let party = member.party;
    let asked = party
        .min_reserved_pods
        .and_then(|it| usize::try_from(it).ok());
    let minimum = asked.filter(|it| *it > 0 && (member.is_remote || *it <= party.pods.len()));
    let listed = party.pods.iter().map(|pod| {
        let known = pods.get(&(party.domain.clone(), pod.name.clone()));
        let request = known.iter().flat_map(|pod| pod.request.iter());
        let requests: Map<_, _> = request
            .filter(|(name, _)| name.as_str() != ResourceName::PODS)
            .map(|(name, amount)| (name.as_str().into(), name.show(amount).into()))
            .collect();
        json!({"name": pod.name, "resources": {"requests": requests}})
    });
    let owner = json!({
        "apiVersion": API_VERSION, "kind": "TaskResourceGroup", "name": group.name, "uid": group.uid,
        "controller": true,
    });
    let mut labels = json!({GROUP_UID: group.uid});
    if let Some(protocol) = &group.protocol {
        labels[PROTOCOL] = protocol.as_str().into();
    }
    if member.is_remote {
        labels[ROLE] = PARTNER.into();
    }
    json!({
        "apiVersion": API_VERSION, "kind": "TaskResource",
        "metadata": {
            "name": member.id.1, "labels": labels, "ownerReferences": [owner],
            "annotations": {GROUP: group.name, INITIATOR: group.spec.initiator},
        },
        "spec": {
            "initiator": group.spec.initiator, "role": party.role,
            "minReservedPods": minimum.unwrap_or(party.pods.len().max(1)),
            "resourceReservedSeconds": group.wait().as_secs(),
            "pods": listed.collect::<Vec<_>>(),
        },
        "status": TaskPhase::Reserving.enter(&Value::Null, "its group created it", &stamp(now)),
    })
}
