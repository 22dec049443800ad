//! What sets a TaskResource apart from a PodGroup.

use sluice_model::{Namespace, Reason, ReasonCode};
use sluice_workloads::pod_group::kuscia::{self, PARTNER, ROLE, TASK_RESOURCE_UID, TaskPhase};

use super::{Index, Pod, PodGroupDigest};

impl PodGroupDigest {
    pub(super) fn task_phase(&self) -> Option<TaskPhase> {
        self.is_task().then(|| TaskPhase::of(&self.status))
    }

    /// A pod that names a TaskResource must also bear its UID.
    pub(super) fn includes(&self, pod: &Pod) -> bool {
        let uid = pod.digest.link.as_ref().and_then(|it| it.uid.as_deref());
        !self.is_task() || uid == Some(&*self.uid)
    }

    /// Why a TaskResource may hold no room. Leaves out the pods that it can do without and has not linked.
    pub(super) fn task_blocker(&self, pods: &mut Vec<&Pod>) -> Option<Reason> {
        self.task_phase()?;
        let name = &self.name;
        if self.remote {
            let message = format!("its TaskResource {name} is that of a remote party");
            return Some(Reason::new(ReasonCode::Unsupported, message));
        }
        let is_stranger = |pod: &Pod| pod.is_waiting() && !self.includes(pod);
        let own = (pods.iter()).filter(|pod| pod.is_active() && self.includes(pod));
        if own.count() >= self.spec.minimum as usize
            || pods.iter().any(|it| it.digest.node.is_some())
        {
            pods.retain(|pod| !is_stranger(pod));
        }
        kuscia::blocker(name, &self.status).or_else(|| {
            let pod = &pods.iter().find(|pod| is_stranger(pod))?.digest.id.name;
            let message = format!("pod {pod} lacks the label {TASK_RESOURCE_UID}={}", self.uid);
            Some(Reason::new(ReasonCode::MembersMissing, message))
        })
    }
}

impl Index {
    /// Why nothing of this namespace runs here, if it is another cluster's party.
    pub(in crate::index) fn partnership(&self, namespace: &Namespace) -> Option<Reason> {
        kuscia::is_partner(self.namespaces.get(namespace)?).then(|| {
            let message = format!(
                "its namespace has the label {ROLE}={PARTNER}, so it runs nothing in this cluster"
            );
            Reason::new(ReasonCode::Unsupported, message)
        })
    }
}
