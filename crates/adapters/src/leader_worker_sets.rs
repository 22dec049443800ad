//! Each replica of a LeaderWorkerSet, its leader and its workers, as one gang.
//!
//! A LeaderWorkerSet cannot be suspended, so its pods are made and then wait. A replica that is
//! restarted is the same group again, and one that a rolling update replaces is a new one.

use std::sync::Arc;

use k8s_openapi::{
    api::core::v1::{PodSpec, PodStatus},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;
use sluice_controller_core::{
    Adapter, AdapterWatch, Change, Context, Detail, Gang, GroupRef, Named, Object, OwnerId,
    OwnerKind, Pod, PodReader, Source, Update, View, tables::Map,
};
use sluice_model::{Reason, ReasonCode, ResourceName, Resources, State, WorkloadKey};
use sluice_workloads::{Asks, Defaults, ObjectKind, ObjectRef, pod_request};

const KIND: ObjectKind = ObjectKind::new(
    "leaderworkerset.x-k8s.io/v1",
    "LeaderWorkerSet",
    "leaderworkersets",
);
const NAME: &str = "leaderworkerset.sigs.k8s.io/name";
const GROUP_INDEX: &str = "leaderworkerset.sigs.k8s.io/group-index";
const WORKER_INDEX: &str = "leaderworkerset.sigs.k8s.io/worker-index";
const REVISION: &str = "leaderworkerset.sigs.k8s.io/template-revision-hash";
const SIZE: &str = "leaderworkerset.sigs.k8s.io/size";
const EXCLUSIVE_TOPOLOGY: &str = "leaderworkerset.sigs.k8s.io/exclusive-topology";

#[derive(Debug, Default)]
pub(crate) struct LeaderWorkerSets(Map<Named, LeaderWorkerSet>);

#[derive(Clone, Debug, PartialEq)]
struct LeaderWorkerSet {
    id: OwnerId,
    asks: Arc<Asks>,
    /// What one worker requests, if workers are made only once their leader is bound or ready.
    late_worker: Option<Resources>,
}

impl LeaderWorkerSet {
    fn read(Object { metadata, data }: &Object) -> Self {
        let is_exclusive = metadata
            .annotations
            .iter()
            .any(|it| it.contains_key(EXCLUSIVE_TOPOLOGY));
        let late_worker =
            (is_exclusive || data["spec"]["startupPolicy"] == "LeaderReady").then(|| {
                let spec = &data["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"];
                let mut spec = PodSpec::deserialize(spec).unwrap_or_default();
                Defaults::default().apply(&mut spec);
                pod_request(&spec)
            });
        // The webhook does not see it, so it cannot vouch for a submitter any more than a template can.
        Self {
            id: OwnerId::of(metadata),
            asks: Asks::of_template(metadata),
            late_worker,
        }
    }
}

/// The replica that a pod's labels put it in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Replica {
    set: String,
    index: u32,
    revision: String,
    /// With its leader. It is the pod's own, since an update may have changed the set's.
    size: u32,
}

impl Replica {
    fn read(meta: &ObjectMeta, _: &PodSpec, _: Option<&PodStatus>) -> Option<Detail> {
        let labels = meta.labels.as_ref()?;
        Some(Detail::new(Self {
            set: labels.get(NAME)?.clone(),
            index: labels.get(GROUP_INDEX)?.parse().ok()?,
            revision: labels.get(REVISION).cloned().unwrap_or_default(),
            size: meta.annotations.as_ref()?.get(SIZE)?.parse().ok()?,
        }))
    }

    fn of<'a>(key: &WorkloadKey, view: View<'a>) -> Option<&'a Self> {
        view.workloads.get(key)?.group.as_ref()?.detail.get()
    }

    /// What all its pods request, taken from real ones where it has them.
    fn request(&self, pods: &[&Pod], late_worker: &Resources) -> Resources {
        let request_of = |is_leader| {
            let leads = |pod: &Pod| {
                pod.digest
                    .labels
                    .get(WORKER_INDEX)
                    .is_some_and(|it| it == "0")
            };
            let pod = pods.iter().find(|pod| leads(pod) == is_leader);
            pod.map_or(late_worker, |pod| &pod.digest.blueprint.shape().request)
        };
        let workers = u64::from(self.size.saturating_sub(1));
        let amounts = request_of(false)
            .iter()
            .map(|(name, each)| (name.as_str(), each.saturating_mul(workers)));
        let mut total: Resources = amounts.collect();
        total.add(request_of(true));
        total.set(ResourceName::PODS.into(), 0);
        total
    }
}

impl LeaderWorkerSets {
    fn set_of(&self, key: &WorkloadKey, replica: &Replica) -> Option<&LeaderWorkerSet> {
        self.0.get(&(key.namespace.clone(), replica.set.clone()))
    }
}

impl Adapter for LeaderWorkerSets {
    fn watches(&self) -> Vec<AdapterWatch> {
        vec![AdapterWatch::Plain(KIND)]
    }

    fn pod_readers(&self) -> Vec<PodReader> {
        vec![Replica::read]
    }

    fn observe(
        &mut self,
        _: ObjectKind,
        change: Change<Named, Box<Object>>,
        context: &mut Context,
    ) {
        let change = change.read(|id| id, |set| Some(LeaderWorkerSet::read(&set)));
        let Some(((namespace, name), _)) = change.apply(&mut self.0) else {
            return;
        };
        for (key, _) in context
            .view
            .workloads
            .iter()
            .filter(|(key, _)| key.namespace == namespace)
        {
            if Replica::of(key, context.view).is_some_and(|it| it.set == name) {
                context.dirty.workload(key);
            }
        }
    }

    fn update(&mut self, update: &Update, context: &mut Context) {
        // Its minimum may depend on its job's state.
        if let Update::Progress(key) = update
            && Replica::of(key, context.view).is_some()
        {
            context.dirty.workload(key);
        }
    }

    fn group_of(&self, pod: &Pod, _: View) -> Option<GroupRef> {
        let replica @ Replica {
            set,
            index,
            revision,
            ..
        } = pod.detail()?;
        let owner = pod.digest.owner.as_ref()?;
        (owner.kind == OwnerKind::Service).then(|| GroupRef {
            id: format!("leaderworkerset/{set}/{index}/{revision}").into(),
            name: format!("{set}-{index}").into(),
            detail: Detail::new(replica.clone()),
        })
    }

    fn gang(&self, key: &WorkloadKey, pods: &mut Vec<&Pod>, view: View) -> Option<Gang> {
        let replica = Replica::of(key, view)?;
        let mut gang = Gang {
            minimum: replica.size,
            ..Gang::default()
        };
        let Some(set) = self.set_of(key, replica) else {
            let message = format!(
                "its LeaderWorkerSet {} does not exist, or cannot be read",
                replica.set
            );
            gang.blocker = Some(Reason::new(ReasonCode::ObjectMissing, message));
            return Some(gang);
        };
        (gang.asks, gang.service) = (set.asks.clone(), Some(set.id.service()));
        if let Some(worker) = set.late_worker.as_ref().filter(|_| replica.size > 1) {
            // Its leader starts alone, once there is room for all. From then on it is whole or broken like any gang.
            gang.min_resources = replica.request(pods, worker);
            let progress = view.workloads.get(key)?.heard.progress.as_ref();
            if progress.is_none_or(|it| it.state != State::Running) {
                gang.minimum = 1;
            }
        }
        Some(gang)
    }

    fn source(&self, key: &WorkloadKey, view: View) -> Option<Source> {
        let replica = Replica::of(key, view)?;
        let object = |set: &LeaderWorkerSet| ObjectRef {
            kind: KIND,
            name: replica.set.as_str().into(),
            uid: set.id.uid.clone(),
        };
        Some(
            self.set_of(key, replica)
                .map(object)
                .map_or(Source::Missing, Source::Object),
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use sluice_controller_core::testing::{Cluster, Manifest, object, pod};
    use sluice_model::{Ending, Lifetime, Report};

    use super::*;

    fn set() -> Manifest {
        let containers = json!([{"name": "main", "resources": {"limits": {"cpu": "2"}}}]);
        object("llm").with(
            "/spec/leaderWorkerTemplate/workerTemplate/spec/containers",
            containers,
        )
    }

    /// A pod of one CPU, in a replica of three.
    fn member(replica: u32, worker: u32, revision: &str) -> Manifest {
        let labels = json!({NAME: "llm", GROUP_INDEX: replica.to_string(), WORKER_INDEX: worker.to_string(), REVISION: revision});
        let pod =
            pod(&format!("llm-{replica}-{worker}-{revision}")).owned_by("StatefulSet", "pods");
        pod.with("/metadata/labels", labels)
            .with("/metadata/annotations", json!({SIZE: "3"}))
    }

    fn cluster() -> Cluster {
        let mut cluster = Cluster::with(crate::all(&Default::default()));
        cluster.put("StatefulSet", object("pods"));
        cluster
    }

    fn outline(report: &Report) -> (&str, usize, u32, u64) {
        let spec = &report.spec;
        (
            &report.name,
            report.members.len(),
            spec.minimum,
            spec.min_resources.get("cpu") / 1000,
        )
    }

    #[test]
    fn each_replica_is_a_gang_of_one_service_with_the_sets_keys() {
        let mut cluster = cluster();
        cluster.put(KIND.kind, set().key("queue", "serving"));
        for (replica, worker) in [(0, 0), (0, 1), (0, 2), (1, 0)] {
            cluster.put_pod(member(replica, worker, "a"));
        }
        let [first, second] = cluster.reports().try_into().unwrap();
        assert_eq!(
            [outline(&first), outline(&second)],
            [("llm-0", 3, 3, 0), ("llm-1", 1, 3, 0)]
        );
        let spec = &first.spec;
        assert_eq!(
            (spec.queue.as_str(), spec.is_gang, spec.lifetime),
            ("serving", true, Lifetime::Permanent)
        );
        assert!(spec.service.is_some() && spec.service == second.spec.service);
    }

    #[test]
    fn a_restart_is_the_same_gang_but_an_update_is_a_new_one() {
        let mut cluster = cluster();
        cluster.put(KIND.kind, set());
        cluster.put_pod(member(0, 0, "a").on("n"));
        let old = cluster.report().key;
        let restarted = member(0, 0, "a").with("/metadata/uid", "again");
        cluster.delete_pod(member(0, 0, "a").on("n"));
        cluster.put_pod(restarted.clone());
        let report = cluster.report();
        assert_eq!((&report.key, report.ending), (&old, None));

        cluster.delete_pod(restarted);
        cluster.put_pod(member(0, 0, "b"));
        let [replaced, new] = cluster.reports().try_into().unwrap();
        assert_eq!(
            (&replaced.key, replaced.ending),
            (&old, Some(Ending::Deleted))
        );
        assert_eq!((outline(&new), new.key == old), (("llm-0", 1, 3, 0), false));
    }

    #[test]
    fn a_leader_whose_workers_come_later_starts_alone_with_their_room_and_then_needs_them() {
        let exclusive = set().with("/metadata/annotations", json!({EXCLUSIVE_TOPOLOGY: "rack"}));
        for set in [set().with("/spec/startupPolicy", "LeaderReady"), exclusive] {
            let mut cluster = cluster();
            cluster.put_pod(member(0, 0, "a"));
            assert_eq!(
                cluster.report().blocker.unwrap().code,
                ReasonCode::ObjectMissing
            );
            cluster.put(KIND.kind, set);
            let report = cluster.report();
            assert_eq!(
                (outline(&report), &report.blocker),
                (("llm-0", 1, 1, 5), &None)
            );
            cluster.put_pod(member(0, 0, "a").on("n"));
            cluster.hear_state(&report.key, State::Running);
            assert_eq!(outline(&cluster.report()), ("llm-0", 1, 3, 5));
            cluster.put_pod(member(0, 1, "a"));
            assert_eq!(outline(&cluster.report()), ("llm-0", 2, 3, 3));
        }
    }
}
