//! The keys that ask for a deleted pod's room to be kept by a placeholder, and the Reservation that records it.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{api::core::v1::PodSpec, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use sluice_model::{Labels, Namespace, NodeName, PodRef, QueueName, ResourceName, Resources};

use super::{
    SCHEDULING_API,
    machines::MANAGED_PODS,
    reader::{Reader, value},
};
use crate::{
    keys::{QUEUE, SCHEDULER_NAME, values},
    pod_request,
};

const KEEP: &str = "godel.bytedance.com/reservation";
const KEEP_ALIAS: &str = "pod.tce.kubernetes.io/reservation";
const TTL: &str = "godel.bytedance.com/reservation-ttl";
pub(super) const INDEX: &str = "godel.bytedance.com/reservation-index";
const POD_UID: &str = "godel.bytedance.com/placeholder-uid";
const POD_NAME: &str = "godel.bytedance.com/reservation-original-pod";
const OWNER_KIND: &str = "godel.bytedance.com/reservation-owner-type";
const OWNER_NAME: &str = "godel.bytedance.com/reservation-owner";

const DEFAULT_TTL: Duration = Duration::from_secs(60);
const LONGEST_UID: usize = 64;

/// What one pod or owner says. Whatever it leaves unset, the next one out decides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PlaceholderTerms {
    keep: Option<bool>,
    seconds: Option<u32>,
}

impl PlaceholderTerms {
    /// What could be read, and a sentence for each value that could not.
    pub fn read(meta: &ObjectMeta) -> (Self, Vec<String>) {
        let mut reader = Reader::new(meta);
        let [keep, alias] = [KEEP, KEEP_ALIAS]
            .map(|key| reader.read(key, r#""true" or "false""#, |text| text.parse().ok()));
        let good = r#"whole seconds, such as "60""#;
        let seconds = reader.read(TTL, good, |text| text.parse().ok());
        let terms = Self {
            keep: keep.max(alias),
            seconds: seconds.filter(|seconds| *seconds > 0),
        };
        (terms, reader.problems)
    }

    #[must_use]
    pub fn or(self, outer: Self) -> Self {
        Self {
            keep: self.keep.or(outer.keep),
            seconds: self.seconds.or(outer.seconds),
        }
    }

    /// How long to keep the room, if at all.
    pub fn ttl(self) -> Option<Duration> {
        let stated = self.seconds.map(|it| Duration::from_secs(it.into()));
        (self.keep == Some(true)).then_some(stated.unwrap_or(DEFAULT_TTL))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum ReservationPhase {
    #[default]
    Pending,
    Reserved,
    Matched,
    TimeOut,
}

impl ReservationPhase {
    pub fn read(status: &Value) -> Self {
        Self::deserialize(&status["phase"]).unwrap_or_default()
    }

    pub fn holds_room(self) -> bool {
        matches!(self, Self::Pending | Self::Reserved)
    }

    /// The status that says so. `now` is the time in RFC 3339.
    pub fn status(self, namespace: &Namespace, owner: Option<&PodRef>, now: &str) -> Value {
        let (phase, message) = match self {
            Self::Pending => ("Pending", "the place is not kept yet"),
            Self::Reserved => ("Reserved", "the place is kept for a pod of its index"),
            Self::Matched => ("Matched", "a pod of its index has taken the place"),
            Self::TimeOut => ("TimeOut", "no pod took the place in time"),
        };
        let condition = json!({
            "phase": phase, "status": "True", "reason": phase, "message": message,
            "lastTransitionTime": now,
        });
        let owner = owner.map(
            |pod| json!({"name": pod.name, "namespace": namespace.as_str(), "uid": pod.uid.as_str()}),
        );
        json!({"phase": phase, "conditions": [condition], "currentOwners": owner})
    }
}

/// The placeholder of one deleted pod, after which it is named.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reservation {
    pub namespace: Namespace,
    pub pod: PodRef,
    pub owner: Option<(String, String)>,
    pub index: Arc<str>,
    pub node: NodeName,
    pub request: Resources,
    pub ttl: Duration,
    /// The queue that its pod ran in, if that was named.
    pub queue: Option<QueueName>,
}

impl Reservation {
    /// Absent if it names no node or index, or a scheduler that is not `ours`, or has an
    /// impossible name for its node or a resource.
    pub fn read(meta: &ObjectMeta, spec: &Value, ours: impl Fn(&PodSpec) -> bool) -> Option<Self> {
        let mut template = spec["template"]["spec"].clone();
        quote_quantities(&mut template);
        let template = PodSpec::deserialize(template).ok()?;
        if template.scheduler_name.is_some() && !ours(&template) {
            return None;
        }
        let mut request = pod_request(&template);
        if request.get(MANAGED_PODS) > 0 {
            request.set(ResourceName::PODS.into(), 0);
        }
        let uid = value(meta, POD_UID)
            .filter(|uid| uid.len() <= LONGEST_UID && uid.chars().all(|c| c.is_ascii_graphic()));
        let owner = value(meta, OWNER_KIND).zip(value(meta, OWNER_NAME));
        let seconds = spec["ttl"].as_u64().filter(|seconds| *seconds > 0);
        let node = spec["nodename"].as_str().filter(|node| !node.is_empty());
        let mut names = request.iter().map(|(name, _)| name.as_str()).chain(node);
        if names.any(|name| crate::plain_name(name) != name) {
            return None;
        }
        drop(names);
        Some(Self {
            namespace: meta.namespace.as_deref()?.into(),
            pod: PodRef {
                uid: uid.or(meta.uid.as_deref())?.into(),
                name: meta.name.as_deref()?.into(),
            },
            owner: owner.map(|(kind, name)| (kind.into(), name.into())),
            index: value(meta, INDEX)?.into(),
            node: node?.into(),
            request,
            ttl: seconds.map_or(DEFAULT_TTL, Duration::from_secs),
            queue: value(meta, QUEUE).and_then(|name| values::queue(name).ok()),
        })
    }

    /// The `matched-reservation-placeholder` of the pod that takes it.
    pub fn placeholder(&self) -> String {
        format!("{}/{}-placeholder", self.namespace, self.pod.name)
    }

    /// Its template has only the request, so nobody learns a pod's `env` from it.
    pub fn manifest(&self) -> Value {
        let mut annotations = Labels::from([
            (INDEX.into(), self.index.to_string()),
            (POD_UID.into(), self.pod.uid.to_string()),
            (POD_NAME.into(), self.pod.name.to_string()),
        ]);
        if let Some((kind, name)) = self.owner.clone() {
            annotations.extend([(OWNER_KIND.into(), kind), (OWNER_NAME.into(), name)]);
        }
        annotations.extend((self.queue.iter()).map(|name| (QUEUE.into(), name.to_string())));
        let requests: Map<_, _> = (self.request.iter())
            .filter(|(name, _)| name.as_str() != ResourceName::PODS)
            .map(|(name, amount)| (name.to_string(), name.show(amount).into()))
            .collect();
        let container = json!({"name": "placeholder", "resources": {"requests": requests}});
        json!({
            "apiVersion": SCHEDULING_API, "kind": "Reservation",
            "metadata": {
                "name": self.pod.name, "namespace": self.namespace.as_str(),
                "annotations": annotations,
            },
            "spec": {
                "nodename": self.node.as_str(), "ttl": self.ttl.as_secs(),
                "template": {"spec": {"schedulerName": SCHEDULER_NAME, "containers": [container]}},
            },
        })
    }
}

/// The API server rewrites a Pod's `cpu: 1` as a string, but not a Reservation's.
fn quote_quantities(template: &mut Value) {
    let fields = template.as_object_mut().into_iter().flatten();
    let containers = fields.filter_map(|(_, it)| it.as_array_mut()).flatten();
    let resources = containers.filter_map(|it| it.get_mut("resources")?.as_object_mut());
    let lists = resources.flatten().filter_map(|(_, it)| it.as_object_mut());
    for (_, amount) in lists.flatten().filter(|(_, it)| it.is_number()) {
        *amount = amount.to_string().into();
    }
}
