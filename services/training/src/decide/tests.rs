//! Each test plays the API server and the kubelets for one job.

use kube::ResourceExt;
use serde_json::json;
use sluice_workloads::keys;

use super::*;
use crate::{
    kinds::{PyTorchJob, TfJob},
    ledger::LEDGER,
};

struct World {
    seen: Snapshot,
    decide: fn(&Snapshot, &Config) -> Plan,
    /// Every pod that was ever created.
    created: Vec<Value>,
}

impl World {
    /// `roles` maps each to its replicas, and `spec` holds the other fields.
    fn new<K: Kind>(roles: Value, restart: &str, mut spec: Value) -> Self {
        let resources = json!({"limits": {"cpu": 0.5}});
        let container = json!({"name": K::CONTAINER, "resources": resources, "fromTheFuture": 1});
        for (role, replicas) in roles.as_object().unwrap() {
            let template = json!({"spec": {"containers": [container]}});
            spec[K::REPLICA_SPECS][role] =
                json!({"replicas": replicas, "restartPolicy": restart, "template": template});
        }
        let job = json!({"metadata": {"name": "j", "namespace": "n", "uid": "u"}, "spec": spec});
        let seen = Snapshot {
            job: serde_json::from_value(job).unwrap(),
            pods: Vec::new(),
            services: Vec::new(),
            group: None,
            gang: Gang::None,
            priorities: BTreeMap::new(),
            queue_limit: None,
            refusal: None,
            now: Timestamp::from_second(1_000_000).unwrap(),
        };
        Self {
            seen,
            decide: decide::<K>,
            created: Vec::new(),
        }
    }

    fn pair(restart: &str, policy: Value) -> Self {
        let roles = json!({"Master": 1, "Worker": 1});
        Self::new::<PyTorchJob>(roles, restart, json!({"runPolicy": policy}))
    }

    /// Writes the ledger and dies.
    fn crash(&mut self) -> Plan {
        let plan = (self.decide)(&self.seen, &Config::default());
        let ledger = json!(plan.ledger).to_string();
        self.seen
            .job
            .annotations_mut()
            .insert(LEDGER.into(), ledger);
        self.seen.refusal = None;
        plan
    }

    fn settle(&mut self) -> Plan {
        for _ in 0..10 {
            let plan = self.crash();
            let is_still = plan.actions.is_empty() && plan.status == Status::of(&self.seen.job);
            self.seen.job.data["status"] = json!(plan.status);
            if is_still || matches!(plan.actions[..], [Action::Delete(Target::Job, _)]) {
                return plan;
            }
            plan.actions.into_iter().for_each(|action| self.act(action));
        }
        panic!("it never settles");
    }

    fn act(&mut self, action: Action) {
        let seen = &mut self.seen;
        match action {
            Action::Create(Target::Pod, mut pod) => {
                pod["metadata"]["uid"] = self.created.len().to_string().into();
                seen.pods.push(Pod::deserialize(&pod).unwrap());
                self.created.push(pod);
            }
            Action::Create(Target::Service, it) => {
                seen.services
                    .push(ObjectMeta::deserialize(&it["metadata"]).unwrap());
            }
            Action::Create(_, group) => seen.group = serde_json::from_value(group).ok(),
            Action::Delete(Target::Pod, id) => seen.pods.retain(|it| it.uid() != id.uid),
            Action::Delete(Target::Service, id) => {
                seen.services
                    .retain(|it| it.name.as_ref() != Some(&id.name));
            }
            Action::Delete(..) => seen.group = None,
            Action::Patch(_, id, patch) => {
                let pod = seen.pods.iter_mut().find(|it| it.uid() == id.uid).unwrap();
                for (key, value) in patch["metadata"]["annotations"].as_object().unwrap() {
                    match value.as_str() {
                        Some(value) => pod.annotations_mut().insert(key.clone(), value.into()),
                        None => pod.annotations_mut().remove(key),
                    };
                }
            }
        }
    }

    /// Binds the pods whose names contain `part`, and gives them this status.
    fn report(&mut self, part: &str, mut status: Value) {
        status["startTime"] = json!(Time(self.seen.now));
        for pod in self
            .seen
            .pods
            .iter_mut()
            .filter(|it| it.name_any().contains(part))
        {
            pod.spec.as_mut().unwrap().node_name = Some("node".into());
            pod.status = Deserialize::deserialize(&status).unwrap();
        }
    }

    fn start(&mut self) {
        self.settle();
        self.report("", json!({"phase": "Running"}));
        self.settle();
    }

    fn exit(&mut self, part: &str, code: u8) {
        let container = json!({"name": "pytorch", "state": {"terminated": {"exitCode": code}}});
        let phase = if code == 0 { "Succeeded" } else { "Failed" };
        self.report(
            part,
            json!({"phase": phase, "containerStatuses": [container]}),
        );
    }

    fn wait(&mut self, seconds: u64) -> Plan {
        self.settle();
        self.seen.now += Duration::from_secs(seconds);
        self.settle()
    }

    /// The last condition's type and message.
    fn state(&mut self) -> String {
        let last = self.settle().status.conditions.pop().unwrap();
        format!("{}: {}", last.r#type, last.message)
    }

    fn annotate(&mut self, key: &str, value: &str) {
        self.seen
            .job
            .annotations_mut()
            .insert(key.into(), value.into());
    }

    fn keys(&self, key: &str) -> Vec<&str> {
        let pods = self.seen.pods.iter();
        pods.filter_map(|it| Some(&**it.annotations().get(key)?))
            .collect()
    }

    fn env(&self, pod: usize, name: &str) -> Option<&str> {
        let env = self.created[pod]["spec"]["containers"][0]["env"].as_array()?;
        env.iter().find(|it| it["name"] == name)?["value"].as_str()
    }
}

#[test]
fn a_pytorch_pod_knows_its_place_and_keeps_unknown_fields() {
    let roles = json!({"Master": 1, "worker": 2});
    let mut w = World::new::<PyTorchJob>(roles, "", json!({"nprocPerNode": "4"}));
    w.settle();
    let env = [
        "MASTER_ADDR",
        "MASTER_PORT",
        "RANK",
        "WORLD_SIZE",
        "PET_NNODES",
    ];
    assert_eq!(
        env.map(|it| w.env(2, it).unwrap()),
        ["j-master-0", "23456", "2", "12", "3"]
    );
    let spec = &w.created[2]["spec"];
    assert_eq!(spec["containers"][0]["fromTheFuture"], 1);
    assert_eq!(spec["restartPolicy"], "OnFailure");
    assert_eq!(spec["initContainers"][0]["name"], "init-pytorch");
    assert_eq!(keys::group_name(w.keys(keys::GROUP)[0], Some("u")), "j");
    assert_eq!(w.seen.services.len(), 3);
}

#[test]
fn an_elastic_job_has_a_rendezvous_and_succeeds_with_any_worker() {
    let policy =
        json!({"minReplicas": 1, "maxReplicas": 4, "rdzvConf": [{"key": "a", "value": "b"}]});
    let mut w =
        World::new::<PyTorchJob>(json!({"Worker": 2}), "", json!({"elasticPolicy": policy}));
    w.start();
    let env = [
        "PET_NNODES",
        "PET_RDZV_ENDPOINT",
        "PET_RDZV_BACKEND",
        "PET_RDZV_CONF",
    ];
    assert_eq!(
        env.map(|it| w.env(1, it).unwrap()),
        ["1:4", "j-worker-0:23456", "c10d", "a=b"]
    );
    assert_eq!(w.env(1, "RANK"), None);
    w.exit("worker-1", 0);
    assert_eq!(w.state(), "Succeeded: it succeeded");
}

#[test]
fn a_dynamic_worker_sees_only_itself_and_may_fail() {
    let spec = json!({"enableDynamicWorker": true});
    let mut w = World::new::<TfJob>(json!({"PS": 1, "Worker": 2}), "", spec);
    w.start();
    let cluster = json!({"ps": ["j-ps-0.n.svc:2222"], "worker": {"1": "j-worker-1.n.svc:2222"}});
    let config: Value = w.env(1, "TF_CONFIG").unwrap().parse().unwrap();
    assert_eq!(
        config,
        json!({"cluster": cluster, "task": {"type": "worker", "index": 1}})
    );
    w.exit("worker-1", 1);
    assert_eq!(w.state(), "Running: it is running");
}

#[test]
fn all_workers_means_all() {
    let spec = json!({"successPolicy": "AllWorkers"});
    let mut w = World::new::<TfJob>(json!({"Worker": 2}), "OnFailure", spec);
    w.start();
    w.exit("worker-0", 0);
    w.exit("worker-1", 1);
    w.wait(1);
    assert_eq!(
        w.keys(keys::GROUP_SIZE),
        ["2", "1"],
        "the first sits out the second run"
    );
    w.exit("worker-1", 0);
    assert_eq!(w.state(), "Succeeded: it succeeded");
}

#[test]
fn each_failure_is_charged_once_however_often_the_service_dies() {
    let mut w = World::pair("ExitCode", json!({"backoffLimit": 2}));
    for retries in 1..=2 {
        w.start();
        w.exit("worker", 137);
        w.crash();
        w.crash();
        assert_eq!(w.wait(10).ledger.retries, retries);
    }
    w.exit("worker", 137);
    w.crash();
    assert!(
        w.state()
            .starts_with("Failed: it reached its backoffLimit of 2")
    );
    assert_eq!((w.created.len(), w.seen.pods.len()), (4, 1));
}

#[test]
fn a_preempted_gang_queues_again_whole_and_for_free() {
    let mut w = World::pair("Never", json!({"backoffLimit": 0}));
    w.start();
    let conditions = json!([{"type": "DisruptionTarget", "status": "True"}]);
    w.report(
        "master",
        json!({"phase": "Succeeded", "conditions": conditions}),
    );
    w.report(
        "worker",
        json!({"phase": "Failed", "conditions": conditions}),
    );
    assert_eq!(w.settle().ledger.retries, 0);
    assert_eq!(w.keys(keys::GROUP), ["j.u.1"; 2]);
    w.start();
    assert_eq!(w.state(), "Running: it is running");
}

#[test]
fn a_broken_gang_that_is_sent_back_rejoins_its_group_for_free() {
    let mut w = World::pair("Never", json!({"backoffLimit": 0}));
    w.start();
    w.seen.pods.retain(|pod| !pod.name_any().contains("worker"));
    w.wait(120);
    let conditions = json!([{"type": "DisruptionTarget", "status": "True"}]);
    w.report(
        "master",
        json!({"phase": "Failed", "conditions": conditions}),
    );
    assert_eq!(w.settle().ledger.retries, 0);
    assert_eq!(
        (w.keys(keys::GROUP), w.created.len()),
        (vec!["j.u.0"; 2], 4)
    );
    w.start();
    assert_eq!(w.state(), "Running: it is running");
}

#[test]
fn a_gang_that_goes_at_its_limit_does_not_come_back() {
    for (seconds, comes_back) in [(30, true), (59, false)] {
        let mut own = World::pair("", json!({}));
        own.annotate(keys::DURATION, "1m");
        let mut queues = World::pair("", json!({}));
        queues.seen.queue_limit = Some(Duration::from_mins(1));
        for mut w in [own, queues] {
            w.wait(3600);
            w.start();
            w.wait(seconds);
            w.seen.pods.clear();
            assert_eq!(w.state().starts_with("Failed"), !comes_back);
            assert_eq!(w.seen.pods.is_empty(), !comes_back);
        }
    }
}

#[test]
fn a_duration_is_enforced_where_nobody_else_does() {
    let mut w = World::pair("", json!({"ttlSecondsAfterFinished": 7}));
    w.annotate(keys::DURATION, "1m");
    w.start();
    assert_eq!(w.wait(60).wake, Some(Duration::from_secs(3)));
    assert_eq!(w.wait(3).wake, Some(Duration::from_secs(7)));
    assert_eq!(w.state(), "Failed: it reached its time limit of 60 seconds");
    assert!(w.seen.pods.is_empty());
    assert!(matches!(
        w.wait(7).actions[..],
        [Action::Delete(Target::Job, _)]
    ));
}

#[test]
fn waiting_pods_follow_the_jobs_size_and_hold() {
    let mut w = World::new::<PyTorchJob>(json!({"Master": 1, "Worker": 3}), "", json!({}));
    w.annotate(keys::HOLD, "true");
    w.annotate(keys::POOL, "slurm");
    w.annotate(keys::SUBMITTER, "somebody else");
    w.settle();
    assert_eq!(w.keys(keys::HOLD).len(), 4);
    assert!(w.keys(keys::SUBMITTER).is_empty());
    assert!(w.created[1]["spec"]["initContainers"].is_null());
    w.seen.job.annotations_mut().remove(keys::HOLD);
    w.seen.job.data["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"] = 1.into();
    w.settle();
    assert_eq!(w.keys(keys::GROUP_SIZE), ["2"; 2]);
    assert!(w.keys(keys::HOLD).is_empty());
}

#[test]
fn half_a_gang_is_taken_back_when_the_rest_is_refused() {
    let mut w = World::pair("", json!({}));
    w.crash()
        .actions
        .into_iter()
        .take(3)
        .for_each(|it| w.act(it));
    w.seen.refusal = Some(Refusal::ForNow("exceeded quota".into()));
    w.settle();
    assert_eq!((w.created.len(), w.seen.pods.len()), (1, 0));
    w.wait(1);
    assert_eq!(w.seen.pods.len(), 2);
}

#[test]
fn a_pod_group_asks_for_its_most_important_pods() {
    let policy = json!({"schedulingPolicy": {"minAvailable": 1, "queue": "q"}});
    let mut w = World::pair("", policy);
    w.seen.job.data["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"] = json!({
        "priorityClassName": "high",
        "containers": [{"name": "pytorch", "resources": {"requests": {"memory": "1Gi"}}}],
    });
    (w.seen.gang, w.seen.priorities) = (Gang::Volcano, [("high".into(), 9)].into());
    w.settle();
    let spec = json!({"minMember": 1, "minResources": {"memory": "1Gi"}, "queue": "q"});
    assert_eq!(w.seen.group.as_ref().unwrap().data["spec"], spec);
    assert_eq!(w.keys("scheduling.k8s.io/group-name"), ["j"; 2]);
    assert!(w.keys(keys::GROUP).is_empty());
}

#[test]
fn a_template_keeps_the_pod_group_that_it_names_in_any_spelling() {
    for link in [
        "scheduling.k8s.io/group-name",
        "scheduling.volcano.sh/group-name",
        "pod-group.scheduling.sigs.k8s.io/name",
    ] {
        let mut w = World::new::<PyTorchJob>(json!({"Master": 1}), "", json!({}));
        w.seen.job.data["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["metadata"] =
            json!({"annotations": {link: "own"}});
        w.settle();
        assert_eq!(w.keys(link), ["own"]);
        assert!(w.keys(keys::GROUP).is_empty(), "{link}");
    }
}

#[test]
fn an_invalid_job_fails_with_the_field_named() {
    let pytorch = |roles| World::new::<PyTorchJob>(roles, "", json!({}));
    for (mut w, field) in [
        (
            pytorch(json!({"Master": 2})),
            "Specs.Master.replicas: must be 1",
        ),
        (
            pytorch(json!({"Worker": -1})),
            "Specs.Worker.replicas: invalid value",
        ),
        (
            pytorch(json!({"Master": 1, "Worker": u32::MAX})),
            "Specs.Worker.replicas: a job may",
        ),
        (pytorch(json!({"Boss": 1})), "Specs.Boss: the roles"),
        (pytorch(json!({})), "spec.pytorchReplicaSpecs: give"),
        (
            World::pair("Often", json!({})),
            "Master.restartPolicy: unknown",
        ),
        (
            World::pair("", json!({"backoffLimit": -1})),
            "spec.runPolicy.backoffLimit",
        ),
    ] {
        let state = w.state();
        assert!(
            state.starts_with("Failed") && state.contains(field),
            "{state}"
        );
        assert!(w.created.is_empty());
        assert!(w.settle().events[0].message.contains(field));
    }
}

#[test]
fn fuzz_jobs_and_their_ledgers() {
    let policy = json!({
        "backoffLimit": 2, "activeDeadlineSeconds": 60, "ttlSecondsAfterFinished": 60,
        "schedulingPolicy": {"minAvailable": 2, "scheduleTimeoutSeconds": 60},
    });
    let spec = json!({"runPolicy": policy});
    let tensorflow = World::new::<TfJob>(json!({"PS": 1, "Worker": 2}), "ExitCode", spec);
    for mut world in [World::pair("OnFailure", policy), tensorflow] {
        world.settle();
        let ledger = json!({"uid": "u", "run": 1, "retries": 1, "refusals": 1, "runningSince": 9, "notBefore": 9});
        let (sample, decide) = (
            json!({"job": world.seen.job, "ledger": ledger}),
            world.decide,
        );
        sluice_fuzz::json(&[sample], move |case| {
            let Ok(job) = serde_json::from_value(case["job"].clone()) else {
                return false;
            };
            let mut world = World {
                decide,
                ..World::pair("Never", json!({}))
            };
            world.seen.job = job;
            (world.seen.job.annotations_mut()).insert(LEDGER.into(), case["ledger"].to_string());
            for action in world.crash().actions {
                world.act(action);
            }
            world.crash();
            !world.created.is_empty()
        });
    }
}
