//! A cache with a virtual clock, fed from JSON manifests.

#![allow(clippy::unwrap_used)]

use std::time::Duration;

use serde_json::{Value, json};
use sluice_model::{
    Attempt, Order, PodRef, Progress, Report, State, Suspension, WorkloadKey, WorkloadKind,
    fair::Slots,
};
use sluice_workloads::{BatchJob, Defaults};

use crate::{
    Adapter, Batch, Input, Now, Observation, Pools, Settings, Suspends, Watch, WatchEvent,
    cache::Cache,
    orders::Orders,
    request::{Eviction, StatusWrite, Write},
    watch,
};

pub fn settings() -> Settings {
    Settings {
        pools: Pools {
            selected: Vec::new(),
            rest: "default".into(),
        },
        managed: Default::default(),
        has_slurm: false,
        serves_devices: true,
        concurrent_writes: 32,
        keep_finished: Duration::ZERO,
        largest_message: 64 << 20,
    }
}

/// A valid object to which a case adds only what matters. Its UID is its name.
#[derive(Clone)]
pub struct Manifest(pub Value);

fn pod_spec() -> Value {
    let container = json!({"name": "main", "resources": {"requests": {"cpu": "1"}}});
    json!({"schedulerName": "sluice", "containers": [container], "tolerations": [{"operator": "Exists"}]})
}

pub fn object(name: &str) -> Manifest {
    Manifest(json!({"metadata": {"name": name, "uid": name, "namespace": "ns"}}))
}

pub fn pod(name: &str) -> Manifest {
    object(name).with("/spec", pod_spec())
}

/// Suspended by Sluice.
pub fn job(name: &str, pods: u32) -> Manifest {
    let spec = json!({"parallelism": pods, "completions": pods, "template": {"spec": pod_spec()}});
    object(name).with("/spec", spec).marked("queue")
}

pub fn key(kind: WorkloadKind, id: &str) -> WorkloadKey {
    WorkloadKey {
        kind,
        namespace: "ns".into(),
        id: id.into(),
    }
}

/// An order that asks nothing.
pub fn order(kind: WorkloadKind, id: &str) -> Order {
    Order {
        key: key(kind, id),
        attempt: Attempt::FIRST,
        suspension: Suspension::Untouched,
        bind: Vec::new(),
        evict: Vec::new(),
        expire: false,
        launches: Vec::new(),
        disruption: None,
        trace: None,
    }
}

impl Manifest {
    pub fn with(mut self, path: &str, value: impl Into<Value>) -> Self {
        let steps = path.split('/').skip(1);
        *steps.fold(&mut self.0, |node, step| &mut node[step]) = value.into();
        self
    }

    pub fn key(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][format!("sluice.dev/{key}")] = value.into();
        self
    }

    /// Sets a Job's mark and `suspend`, which makes a new generation.
    pub fn marked(self, mark: &str) -> Self {
        let generation = self.0["metadata"]["generation"].as_i64().unwrap_or(0) + 1;
        self.key("suspension", mark)
            .with("/spec/suspend", mark != "released")
            .with("/metadata/generation", generation)
    }

    pub fn owned_by(self, kind: &str, name: &str) -> Self {
        let group = if kind.ends_with("Job") {
            "batch/v1"
        } else {
            "apps/v1"
        };
        let owner = json!({"apiVersion": group, "kind": kind, "name": name, "uid": name, "controller": true});
        self.with("/metadata/ownerReferences", json!([owner]))
    }

    pub fn on(self, node: &str) -> Self {
        self.with("/spec/nodeName", node)
    }

    pub fn gated(self, gate: &str) -> Self {
        self.with("/spec/schedulingGates", json!([{"name": gate}]))
    }

    pub fn deleting(self) -> Self {
        self.with("/metadata/deletionTimestamp", "2026-01-01T00:00:00Z")
    }
}

pub struct Cluster {
    pub(crate) cache: Cache,
    pub now: Now,
    watches: Vec<Watch<Value>>,
}

impl Default for Cluster {
    /// It knows Jobs, and no other project's resources.
    fn default() -> Self {
        Self::with(vec![Box::new(Suspends(&BatchJob))])
    }
}

impl Cluster {
    /// Empty, and with its snapshot sent.
    pub fn with(adapters: Vec<Box<dyn Adapter>>) -> Self {
        let (cache, mut watches) = (Cache::new(&settings(), adapters), Vec::new());
        watch::all(cache.digester(), cache.adapters(), true, &mut watches);
        let mut cluster = Self {
            cache,
            now: Now::default(),
            watches,
        };
        cluster.reconnect();
        cluster
    }

    fn see(&mut self, kind: &str, event: WatchEvent<&Value>) {
        let watch = self
            .watches
            .iter_mut()
            .find(|it| it.kind().kind == kind)
            .unwrap();
        let inputs = watch.take_in(event);
        assert!(!inputs.is_empty(), "cannot decode the {kind}");
        for input in inputs {
            if let Input::Watch(Observation(seen)) = input {
                self.cache.observe(*seen, self.now);
            }
        }
    }

    pub fn put(&mut self, kind: &str, manifest: Manifest) {
        self.see(kind, WatchEvent::Put(&manifest.0));
    }

    pub fn delete(&mut self, kind: &str, manifest: Manifest) {
        self.see(kind, WatchEvent::Deleted(&manifest.0));
    }

    /// Lists a kind again, and finds none of its objects.
    pub fn lose_all(&mut self, kind: &str) {
        self.see(kind, WatchEvent::NotServed);
    }

    pub fn put_pod(&mut self, manifest: Manifest) {
        self.put("Pod", manifest);
    }

    pub fn delete_pod(&mut self, manifest: Manifest) {
        self.delete("Pod", manifest);
    }

    pub fn put_job(&mut self, manifest: Manifest) {
        self.put("Job", manifest);
    }

    pub fn delete_job(&mut self, manifest: Manifest) {
        self.delete("Job", manifest);
    }

    pub fn put_owner(&mut self, manifest: Manifest) {
        self.put("ReplicaSet", manifest);
    }

    pub fn put_namespace(&mut self, meta: Value) {
        self.put(
            "Namespace",
            object("ns")
                .with("/metadata", meta)
                .with("/metadata/name", "ns"),
        );
    }

    pub fn put_pod_quota(&mut self, hard: &str, used: &str) {
        self.put(
            "ResourceQuota",
            object("team")
                .with("/spec/hard/pods", hard)
                .with("/status/used/pods", used),
        );
    }

    /// Says that the queue has put a workload's job in this state.
    pub fn hear_state(&mut self, key: &WorkloadKey, state: State) {
        self.cache.hear_progress(Progress {
            key: key.clone(),
            state,
            admitted: true,
            nodes: Vec::new(),
            holding: false,
            pool: None,
            passed_over: Vec::new(),
            promised: Vec::new(),
        });
    }

    /// The first write that would carry out this order, if it needs any.
    pub fn obey(&mut self, order: Order) -> Option<Write> {
        let (mut orders, (view, adapters, dirty)) = (Orders::default(), self.cache.lend());
        orders.receive(order, dirty);
        Some(
            orders
                .start_next(&Slots::new(1), view, adapters, dirty, self.now.instant)?
                .write,
        )
    }

    /// Says that Sluice has deleted a pod.
    pub fn evict(&mut self, name: &str) {
        let pod = PodRef {
            uid: name.into(),
            name: name.into(),
        };
        self.mark_written(&Write::Evict(pod, Eviction::Graceful));
    }

    pub(crate) fn mark_written(&mut self, write: &Write) {
        self.cache
            .mark_written(&key(WorkloadKind::Pod, ""), write, None, self.now);
        self.cache.propagate(self.now);
    }

    pub fn wait(&mut self, span: Duration) {
        self.now += span;
        self.cache.tick(self.now);
    }

    /// Every event and status that is due.
    pub fn statuses(&mut self) -> Vec<StatusWrite> {
        let mut writes = Vec::new();
        for writer in self.cache.writers() {
            writes.extend(std::iter::from_fn(|| {
                self.cache.next_status(writer, &Slots::new(1), self.now)
            }));
        }
        writes
    }

    /// All that the adapters keep, as text.
    pub fn adapters_state(&self) -> String {
        format!("{:?}", self.cache.adapters())
    }

    /// Sends what is new, sizing templates as they are written, and commits none of it.
    pub fn flush(&mut self) -> Batch {
        let mut batch = self.cache.flush(self.now).unwrap_or_default();
        while let Some(template) = self.cache.next_to_size(&Slots::new(1)) {
            let size = self
                .cache
                .digester()
                .size(template.pod_with(&Defaults::default()));
            self.cache.sized(template.id, size, self.now);
        }
        if let Some(more) = self.cache.flush(self.now) {
            (batch.number, batch.synced) = (more.number, batch.synced || more.synced);
            batch.reports.extend(more.reports);
        }
        batch
    }

    /// Sends and commits what is new.
    pub fn reports(&mut self) -> Vec<Report> {
        let batch = self.flush();
        if batch.number != Default::default() {
            self.cache.commit(batch.number, self.now);
        }
        [batch.together, batch.reports].concat()
    }

    #[track_caller]
    pub fn report(&mut self) -> Report {
        let [only] = self.reports().try_into().unwrap();
        only
    }

    pub fn reconnect(&mut self) -> Vec<Report> {
        self.cache.open_stream(self.now);
        self.reports()
    }
}
