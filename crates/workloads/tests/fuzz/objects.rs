//! Whole objects.

use k8s_openapi::{
    api::{
        batch::v1::Job,
        core::v1::{Pod, ResourceQuota},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;
use serde_json::{Value, json};
use sluice_workloads::{
    Defaults, Wanted, anonymous_pod,
    godel::{Movement, NodeResources, Reservation, machine, managed_node},
    job_set::JobSet,
    pod_group::Dialect,
    pod_shape, queue,
};

fn pod_spec() -> Value {
    let resources = json!({"requests": {"cpu": "500m"}, "limits": {"memory": "1Gi"}});
    let test = json!({"key": "a", "operator": "Gt", "values": ["1"]});
    let term = json!({"topologyKey": "zone", "labelSelector": {"matchLabels": {"a": "b"}}});
    let ports = json!([{"containerPort": 80, "hostPort": 80, "hostIP": "10.0.0.1"}]);
    json!({
        "containers": [{"name": "a", "resources": resources, "ports": ports}],
        "initContainers": [{"name": "b", "resources": resources, "restartPolicy": "Always"}],
        "overhead": {"cpu": "1"},
        "tolerations": [{"key": "a", "operator": "Exists", "tolerationSeconds": 5}],
        "affinity": {
            "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [
                {"weight": 5, "preference": {"matchExpressions": [test]}},
            ]},
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]},
        },
        "topologySpreadConstraints": [{
            "maxSkew": 1, "minDomains": 2, "topologyKey": "zone",
            "whenUnsatisfiable": "DoNotSchedule",
        }],
    })
}

#[test]
fn fuzz_pods_and_quotas() {
    let amounts = json!({"requests.cpu": "4", "limits.memory": "8Gi", "pods": "9"});
    let quota = json!({"spec": {"hard": amounts}, "status": {"hard": amounts, "used": amounts}});
    sluice_fuzz::json(&[json!([{"spec": pod_spec()}, quota, 3])], |case| {
        let Ok((pod, quota, count)) = <(Pod, ResourceQuota, u32)>::deserialize(case) else {
            return false;
        };
        let mut spec = pod.spec.unwrap_or_default();
        Defaults::default().apply(&mut spec);
        pod_shape(&pod.metadata, &spec, None);
        let mut charge = sluice_model::QuotaCharge::default();
        charge.add(&sluice_workloads::pod_charge(&spec), count);
        for entry in sluice_workloads::headroom(&quota) {
            assert!(entry.left <= entry.hard);
            entry.shortage(&charge);
        }
        true
    });
}

#[test]
fn fuzz_jobs() {
    let job = json!({
        "spec": {"parallelism": 4, "completions": 20, "template": {}},
        "status": {"succeeded": 2, "failedIndexes": "1,3-5,9"},
    });
    sluice_fuzz::json(&[job], |case| {
        let Ok(job) = Job::deserialize(case) else {
            return false;
        };
        anonymous_pod(&job.metadata, job.spec.clone().unwrap_or_default().template);
        let spec = job.spec.unwrap_or_default();
        let (Wanted::Slots(count) | Wanted::Remaining(count)) =
            Wanted::of(&spec, &job.status.unwrap_or_default());
        assert!(i64::from(count) <= spec.parallelism.unwrap_or(1).max(0).into());
        true
    });
}

#[test]
fn fuzz_queues() {
    let spec = json!({
        "parent": "a", "weight": 2, "guaranteed": {"cpu": 4}, "limit": {"cpu": "8", "memory": "1Ti"},
        "nodeQuotas": [{"label": "a.io/gpu", "value": "h100", "limit": {"nvidia.com/gpu": 0.5e1}}],
        "namespaces": ["team"], "defaultDuration": "1h", "maxDuration": 86400, "paused": false,
    });
    let manifest = json!({"metadata": {"name": "physics"}, "spec": spec});
    sluice_fuzz::json(&[manifest], |case| {
        let is_safe = |bad: &queue::BadQueue| assert!(!bad.to_string().contains(char::is_control));
        queue::read(case).inspect_err(is_safe).is_ok()
    });
}

#[test]
fn fuzz_pod_groups() {
    let spec = json!({
        "minMember": 4, "minReservedPods": 2, "minResources": {"cpu": "2", "memory": 1024},
        "minTaskMember": {"a": 1, "b": 2}, "scheduleTimeoutSeconds": 60, "queue": "q",
        "affinity": {"podGroupAffinity": {"required": [{"topologyKey": "zone"}]}},
    });
    let status = json!({"phase": "Pending", "running": 1, "conditions": [{"type": "Scheduled"}]});
    sluice_fuzz::json(&[json!({"spec": spec, "status": status})], |case| {
        let groups = Dialect::ALL.map(|dialect| {
            dialect.past(&case["status"]);
            dialect.read(&case["spec"])
        });
        assert!(groups.iter().all(|group| group.minimum >= 1));
        groups.iter().all(|group| group.refusal.is_none())
    });
}

#[test]
fn fuzz_job_sets() {
    let pod = json!({"containers": [{"name": "a", "resources": {"limits": {"cpu": "2"}}}]});
    let template = json!({"spec": {"parallelism": 2, "template": {"spec": pod}}});
    let job = |name, needs| json!({"name": name, "replicas": 2, "template": template, "dependsOn": needs});
    let jobs = [
        job("a", json!([])),
        job("b", json!([{"name": "a", "status": "Ready"}])),
        job("c", json!([{"name": "b", "status": "Complete"}])),
    ];
    sluice_fuzz::json(&[json!({"replicatedJobs": jobs})], |case| {
        let set = JobSet::read(&ObjectMeta::default(), case);
        for part in &set.parts {
            set.min_resources(part.stage);
        }
        !set.parts.is_empty()
    });
}

#[test]
fn fuzz_godel_objects() {
    let amounts = json!({"cpu": 8, "memory": "4Gi", "resource.katalyst.kubewharf.io/reclaimed_millicpu": "4k"});
    let numa_node = json!({"type": "Numa", "name": "1", "resources": {"allocatable": amounts}});
    let object = json!({
        "metadata": {
            "name": "a", "namespace": "n", "uid": "u",
            "annotations": {"godel.bytedance.com/reservation-index": "i"},
        },
        "spec": {
            "ttl": 60, "nodename": "n1", "deletedTasks": [{"uid": "u", "name": "p"}],
            "template": {"spec": {"containers": [{"name": "a", "resources": {"requests": amounts}}]}},
        },
        "status": {
            "resourceAllocatable": amounts, "resources": {"allocatable": amounts},
            "topologyZone": [{"type": "Socket", "children": [numa_node]}],
        },
    });
    sluice_fuzz::json(&[object], |case| {
        let meta = ObjectMeta::deserialize(&case["metadata"]).unwrap_or_default();
        let (node, more) = (
            managed_node(&meta, case),
            NodeResources::read(&case["status"]),
        );
        machine(Some(&node), Some(&node), Some(&more)).unwrap();
        Movement::read(case).status(&[]);
        let place = Reservation::read(&meta, &case["spec"], |_| true);
        place.map(|place| place.manifest()).is_some()
    });
}
