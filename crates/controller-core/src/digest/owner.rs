//! The objects that own pods, and pass their keys down to them.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use sluice_model::{Namespace, PodShape, ServiceId, WorkloadKey, WorkloadKind};
use sluice_workloads::{Asks, text};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// An owner's UID, with its namespace so that a made-up reference cannot reach into another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OwnerId {
    pub namespace: Namespace,
    pub uid: Arc<str>,
}

impl OwnerId {
    /// The object behind a workload, if that can be suspended.
    pub fn of_job(key: &WorkloadKey) -> Option<Self> {
        (key.kind == WorkloadKind::Suspendable).then(|| Self {
            namespace: key.namespace.clone(),
            uid: key.id.clone(),
        })
    }

    pub fn of(meta: &ObjectMeta) -> Self {
        Self {
            namespace: text(&meta.namespace),
            uid: text(&meta.uid),
        }
    }

    /// The service whose replicas are this object's pods.
    pub fn service(&self) -> ServiceId {
        let namespace = xxh3_64(self.namespace.as_str().as_bytes());
        ServiceId(xxh3_64_with_seed(self.uid.as_bytes(), namespace))
    }

    /// The workload of an object that can be suspended.
    pub fn job_key(&self) -> WorkloadKey {
        WorkloadKey {
            kind: WorkloadKind::Suspendable,
            namespace: self.namespace.clone(),
            id: self.uid.clone(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwnerKind {
    /// A Job, or another kind that Sluice suspends.
    Suspendable,
    /// A CronJob, or a kind that an adapter watches as an owner.
    Watched,
    /// A ReplicaSet, Deployment or StatefulSet.
    Service,
    DaemonSet,
    /// It runs a service, but is not watched.
    ReplicationController,
    /// A kind that is not watched, and so passes on no keys.
    Other,
}

/// An object's controlling owner.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub kind: OwnerKind,
    pub id: OwnerId,
}

impl Owner {
    /// Whether its keys will become known, so that its pods can inherit them.
    pub(crate) fn is_watched(&self) -> bool {
        !matches!(
            self.kind,
            OwnerKind::ReplicationController | OwnerKind::Other
        )
    }

    /// Present if its pods are the replicas of a service.
    pub(crate) fn service(&self) -> Option<ServiceId> {
        use OwnerKind::{DaemonSet, ReplicationController, Service};
        matches!(self.kind, Service | DaemonSet | ReplicationController).then(|| self.id.service())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct OwnerDigest {
    pub(crate) asks: Arc<Asks>,
    pub(crate) owner: Option<Owner>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DaemonSetDigest {
    pub(crate) as_owner: OwnerDigest,
    /// Present if room is to be held for the pods that it has yet to create.
    pub(crate) shape: Option<Arc<PodShape>>,
}
