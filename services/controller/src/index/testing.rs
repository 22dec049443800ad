//! An index with a virtual clock, fed from JSON manifests.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::{apps::v1::DaemonSet, batch::v1::Job, core::v1::Pod};
use serde_json::{Value, from_value, json};
use sluice_model::{Report, WorkloadKey, WorkloadKind};
use sluice_workloads::{Defaults, headroom};

use super::{Batch, Change, Index, Observation};
use crate::digest::{Digester, JobDigest, NamespaceDigest, OwnerDigest, OwnerId, PodDigest};

/// A valid object to which a case adds only what matters. Its UID is its name.
#[derive(Clone)]
pub(crate) struct Manifest(Value);

fn pod_spec() -> Value {
    let container = json!({"name": "main", "resources": {"requests": {"cpu": "1"}}});
    json!({"schedulerName": "sluice", "containers": [container], "tolerations": [{"operator": "Exists"}]})
}

pub(crate) fn object(name: &str) -> Manifest {
    Manifest(json!({"metadata": {"name": name, "uid": name, "namespace": "ns"}}))
}

pub(crate) fn pod(name: &str) -> Manifest {
    object(name).with("/spec", pod_spec())
}

/// Suspended by Sluice.
pub(crate) fn job(name: &str, pods: u32) -> Manifest {
    let spec = json!({"parallelism": pods, "completions": pods, "template": {"spec": pod_spec()}});
    object(name).with("/spec", spec).marked("queue")
}

pub(crate) fn key(kind: WorkloadKind, id: &str) -> WorkloadKey {
    WorkloadKey {
        kind,
        namespace: "ns".into(),
        id: id.into(),
    }
}

impl Manifest {
    pub(crate) fn with(mut self, path: &str, value: impl Into<Value>) -> Self {
        let steps = path.split('/').skip(1);
        *steps.fold(&mut self.0, |node, step| &mut node[step]) = value.into();
        self
    }

    pub(crate) fn key(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][format!("sluice.dev/{key}")] = value.into();
        self
    }

    /// Sets a Job's mark and `suspend`, which makes a new generation.
    pub(crate) fn marked(self, mark: &str) -> Self {
        let generation = self.0["metadata"]["generation"].as_i64().unwrap_or(0) + 1;
        self.key("suspension", mark)
            .with("/spec/suspend", mark != "released")
            .with("/metadata/generation", generation)
    }

    pub(crate) fn owned_by(self, kind: &str, name: &str) -> Self {
        let group = if kind.ends_with("Job") {
            "batch/v1"
        } else {
            "apps/v1"
        };
        let owner = json!({"apiVersion": group, "kind": kind, "name": name, "uid": name, "controller": true});
        self.with("/metadata/ownerReferences", json!([owner]))
    }

    pub(crate) fn on(self, node: &str) -> Self {
        self.with("/spec/nodeName", node)
    }

    pub(crate) fn gated(self, gate: &str) -> Self {
        self.with("/spec/schedulingGates", json!([{"name": gate}]))
    }

    pub(crate) fn deleting(self) -> Self {
        self.with("/metadata/deletionTimestamp", "2026-01-01T00:00:00Z")
    }
}

pub(crate) struct Cluster {
    pub(crate) index: Index,
    pub(crate) now: Instant,
    digester: Digester,
}

impl Cluster {
    /// Empty, and with its snapshot sent.
    pub(crate) fn new() -> Self {
        let mut cluster = Self {
            index: Index::new(crate::pools::Pools::of(&Default::default()).unwrap(), true),
            now: Instant::now(),
            digester: Digester::new(Arc::default()),
        };
        cluster.reconnect();
        cluster
    }

    pub(crate) fn see(&mut self, observation: Observation) {
        self.index.observe(observation, self.now);
    }

    pub(crate) fn wait(&mut self, span: Duration) {
        self.now += span;
        self.index.tick(self.now);
    }

    pub(crate) fn pod_digest(&mut self, manifest: Manifest, deleted: bool) -> PodDigest {
        let pod: Pod = from_value(manifest.0).unwrap();
        let (spec, status) = (pod.spec.unwrap(), pod.status.unwrap_or_default());
        self.digester.pod(&pod.metadata, &spec, &status, deleted)
    }

    fn see_pod(&mut self, manifest: Manifest, deleted: bool) {
        let digest = self.pod_digest(manifest, deleted);
        let change = if deleted {
            Change::Deleted
        } else {
            Change::Put
        };
        self.see(Observation::Pod(change(
            digest.id.uid.clone(),
            digest.into(),
        )));
    }

    pub(crate) fn put_pod(&mut self, manifest: Manifest) {
        self.see_pod(manifest, false);
    }

    pub(crate) fn delete_pod(&mut self, manifest: Manifest) {
        self.see_pod(manifest, true);
    }

    pub(crate) fn job_digest(&self, manifest: Manifest, deleted: bool) -> (OwnerId, JobDigest) {
        let job: Job = from_value(manifest.0).unwrap();
        (OwnerId::of(&job.metadata), self.digester.job(&job, deleted))
    }

    pub(crate) fn put_job(&mut self, manifest: Manifest) {
        let (id, digest) = self.job_digest(manifest, false);
        self.see(Observation::Job(Change::Put(id, digest.into())));
    }

    pub(crate) fn delete_job(&mut self, manifest: Manifest) {
        let (id, digest) = self.job_digest(manifest, true);
        self.see(Observation::Job(Change::Deleted(id, digest.into())));
    }

    pub(crate) fn put_owner(&mut self, manifest: Manifest) {
        let meta = from_value(manifest.0["metadata"].clone()).unwrap();
        let change = Change::Put(OwnerId::of(&meta), OwnerDigest::of(&meta));
        self.see(Observation::Owner(change));
    }

    pub(crate) fn put_namespace(&mut self, meta: Value) {
        let digest = NamespaceDigest::of(&from_value(meta).unwrap());
        self.see(Observation::Namespace(Change::Put("ns".into(), digest)));
    }

    pub(crate) fn put_daemon_set(&mut self, manifest: Manifest) {
        let set: DaemonSet = from_value(manifest.0).unwrap();
        let change = Change::Put(OwnerId::of(&set.metadata), self.digester.daemon_set(&set));
        self.see(Observation::DaemonSet(change));
    }

    pub(crate) fn delete_daemon_set(&mut self, name: &str) {
        let (namespace, uid) = ("ns".into(), name.into());
        self.see(Observation::DaemonSet(Change::Vanished(OwnerId {
            namespace,
            uid,
        })));
    }

    pub(crate) fn put_pod_quota(&mut self, hard: &str, used: &str) {
        let quota = object("team").with("/spec/hard/pods", hard);
        let quota = from_value(quota.with("/status/used/pods", used).0).unwrap();
        let change = Change::Put(("ns".into(), "team".into()), headroom(&quota));
        self.see(Observation::Quota(change));
    }

    /// Sends what is new, sizing templates as they are written, and commits none of it.
    pub(crate) fn flush(&mut self) -> Batch {
        let mut batch = self.index.flush(self.now).unwrap_or_default();
        for template in self.index.take_size_requests() {
            let size = template.size_with(&Defaults::default());
            self.index.sized(template.id, size, self.now);
        }
        if let Some(more) = self.index.flush(self.now) {
            (batch.number, batch.synced) = (more.number, batch.synced || more.synced);
            batch.reports.extend(more.reports);
        }
        batch
    }

    /// Sends and commits what is new.
    pub(crate) fn reports(&mut self) -> Vec<Report> {
        let batch = self.flush();
        if batch.number != Default::default() {
            self.index.commit(batch.number);
        }
        [batch.together, batch.reports].concat()
    }

    #[track_caller]
    pub(crate) fn report(&mut self) -> Report {
        let [only] = self.reports().try_into().unwrap();
        only
    }

    pub(crate) fn reconnect(&mut self) -> Vec<Report> {
        self.index.close_stream();
        self.index.open_stream(self.now);
        self.reports()
    }
}
