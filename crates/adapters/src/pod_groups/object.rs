//! What is kept of a PodGroup and of its pods, and what sets Kuscia's TaskResource apart.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::core::v1::{PodSpec, PodStatus},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde_json::Value;
use sluice_controller_core::{Detail, Instant, Now, Object, Pod};
use sluice_model::{Reason, ReasonCode, Time};
use sluice_workloads::{
    Asks, ManagedPods, ObjectRef, created_at,
    pod_group::{
        Dialect, Link, PodGroup,
        kuscia::{self, TASK_RESOURCE_UID, TaskPhase},
    },
    text,
};

/// What is kept of a pod that names a PodGroup.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Member {
    pub(super) link: Link,
    /// Nothing but a PodGroup's status tells this, so it is kept of no other pod.
    pub(super) is_running: bool,
}

impl Member {
    pub(super) fn read(
        meta: &ObjectMeta,
        _: &PodSpec,
        status: Option<&PodStatus>,
    ) -> Option<Detail> {
        let is_running = status?.phase.as_deref() == Some("Running");
        Link::read(meta).map(|link| Detail::new(Self { link, is_running }))
    }

    pub(super) fn of(pod: &Pod) -> Option<&Self> {
        pod.detail()
    }
}

#[derive(Debug)]
pub(super) struct PodGroupDigest {
    pub(super) dialect: Dialect,
    pub(super) name: Arc<str>,
    pub(super) uid: Arc<str>,
    pub(super) version: Arc<str>,
    pub(super) created_at: Time,
    pub(super) expires: Option<Instant>,
    pub(super) asks: Arc<Asks>,
    pub(super) spec: PodGroup,
    pub(super) status: Value,
    /// Whether Sluice answers to the name of its dialect's scheduler.
    pub(super) aliased: bool,
    pub(super) exempt: bool,
    /// It is the TaskResource of a party in another cluster, which writes its status.
    pub(super) remote: bool,
}

impl PodGroupDigest {
    pub(super) fn read(dialect: Dialect, group: &Object, managed: &ManagedPods, now: Now) -> Self {
        let (meta, spec) = (&group.metadata, dialect.read(&group.data["spec"]));
        // A creation time is rounded down to the second.
        let latest_creation = (created_at(meta) + Duration::from_secs(1)).min(now.wall);
        Self {
            dialect,
            name: text(&meta.name),
            uid: text(&meta.uid),
            version: text(&meta.resource_version),
            created_at: created_at(meta),
            expires: spec.expiry.map(|it| now.instant_of(latest_creation + it)),
            asks: Asks::of(meta),
            spec,
            status: group.data["status"].clone(),
            aliased: managed
                .scheduler_aliases
                .iter()
                .any(|alias| alias == dialect.scheduler()),
            exempt: managed.is_exempt(meta),
            remote: dialect == Dialect::Kuscia && meta.labels.iter().any(kuscia::is_partner),
        }
    }

    pub(super) fn object(&self) -> ObjectRef {
        ObjectRef {
            kind: self.dialect.object_kind(),
            name: self.name.clone(),
            uid: self.uid.clone(),
        }
    }

    /// Whether it is a TaskResource.
    pub(super) fn is_task(&self) -> bool {
        self.dialect == Dialect::Kuscia
    }

    pub(super) fn task_phase(&self) -> Option<TaskPhase> {
        self.is_task().then(|| TaskPhase::of(&self.status))
    }

    /// A pod that names a TaskResource must also bear its UID.
    pub(super) fn includes(&self, pod: &Pod) -> bool {
        let uid = Member::of(pod).and_then(|it| it.link.uid.as_deref());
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
