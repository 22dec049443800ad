//! The objects that own pods, and pass their keys down to them.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use sluice_model::{Namespace, ServiceId, WorkloadKey, WorkloadKind};
use sluice_workloads::{job_set, plain_name};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{Asks, text};

/// An owner's UID, with its namespace so that a made-up reference cannot reach into another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct OwnerId {
    pub(crate) namespace: Namespace,
    pub(crate) uid: Arc<str>,
}

impl OwnerId {
    pub(crate) fn of(meta: &ObjectMeta) -> Self {
        Self {
            namespace: text(&meta.namespace),
            uid: text(&meta.uid),
        }
    }

    pub(crate) fn job_key(&self) -> WorkloadKey {
        WorkloadKey {
            kind: WorkloadKind::Job,
            namespace: self.namespace.clone(),
            id: self.uid.clone(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OwnerKind {
    Job,
    CronJob,
    JobSet,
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
pub(crate) struct Owner {
    pub(crate) kind: OwnerKind,
    pub(crate) id: OwnerId,
}

impl Owner {
    pub(super) fn of(meta: &ObjectMeta) -> Option<Self> {
        let mut owners = meta.owner_references.iter().flatten();
        let owner = owners.find(|owner| owner.controller == Some(true))?;
        let kind = match (owner.api_version.as_str(), owner.kind.as_str()) {
            ("batch/v1", "Job") => OwnerKind::Job,
            ("batch/v1", "CronJob") => OwnerKind::CronJob,
            (job_set::API_VERSION, "JobSet") => OwnerKind::JobSet,
            ("apps/v1", "ReplicaSet" | "Deployment" | "StatefulSet") => OwnerKind::Service,
            ("apps/v1", "DaemonSet") => OwnerKind::DaemonSet,
            ("v1", "ReplicationController") => OwnerKind::ReplicationController,
            _ => OwnerKind::Other,
        };
        let id = OwnerId {
            namespace: text(&meta.namespace),
            uid: plain_name(&owner.uid).into(),
        };
        Some(Self { kind, id })
    }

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
        matches!(self.kind, Service | DaemonSet | ReplicationController).then(|| {
            let namespace = xxh3_64(self.id.namespace.as_str().as_bytes());
            ServiceId(xxh3_64_with_seed(self.id.uid.as_bytes(), namespace))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct OwnerDigest {
    pub(crate) asks: Arc<Asks>,
    pub(crate) owner: Option<Owner>,
}

impl OwnerDigest {
    pub(crate) fn of(meta: &ObjectMeta) -> Self {
        Self {
            asks: Asks::of(meta),
            owner: Owner::of(meta),
        }
    }
}
