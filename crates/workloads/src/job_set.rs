//! JobSets, and other managers of a Job's `spec.suspend`.

use std::collections::{BTreeSet, HashMap};

use k8s_openapi::{api::core::v1::PodSpec, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde::Deserialize;
use serde_json::Value;
use sluice_model::{ResourceName, Resources};

use crate::{
    Defaults,
    json::{count, items},
    pod_request,
};

pub const API_VERSION: &str = "jobset.x-k8s.io/v1alpha2";

const REPLICATED_JOB: &str = "jobset.sigs.k8s.io/replicatedjob-name";
const RESTARTS: &str = "jobset.sigs.k8s.io/restart-attempt";
const EXCLUSIVE: &str = "alpha.jobset.sigs.k8s.io/exclusive-topology";
const BY_NODE_SELECTOR: &str = "alpha.jobset.sigs.k8s.io/node-selector";
const KUEUE: &str = "kueue.x-k8s.io/queue-name";
const JOB_CONTROLLER: &str = "kubernetes.io/job-controller";
/// Far more than real JobSets have. Any further ones are gangs of their own.
const MOST_ORDERED: usize = 256;

/// Somebody else who suspends and resumes a Job, so that Sluice must not.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ExternalManager {
    JobSet {
        name: String,
        replicated_job: String,
        restarts: u32,
    },
    Other,
}

impl ExternalManager {
    pub fn of(job: &ObjectMeta, managed_by: Option<&str>) -> Option<Self> {
        let label = |key: &str| job.labels.as_ref()?.get(key);
        let mut owners = job.owner_references.iter().flatten();
        let owner = owners.find(|owner| owner.controller == Some(true));
        match owner.map(|owner| (owner.kind.as_str(), owner)) {
            Some(("JobSet", owner)) if owner.api_version == API_VERSION => Some(Self::JobSet {
                name: crate::plain_name(&owner.name),
                replicated_job: label(REPLICATED_JOB).cloned().unwrap_or_default(),
                restarts: label(RESTARTS).and_then(|n| n.parse().ok()).unwrap_or(0),
            }),
            Some(("JobSet" | "MPIJob" | "AppWrapper", _)) => Some(Self::Other),
            _ if managed_by.is_some_and(|name| name != JOB_CONTROLLER) => Some(Self::Other),
            _ => label(KUEUE).map(|_| Self::Other),
        }
    }
}

/// One of `replicatedJobs`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub name: String,
    /// Parts that wait for the same others to complete share a stage, which is one gang.
    pub stage: usize,
    pub replicas: u32,
    /// The pods of each Job that exist before any of its stage is placed.
    pub first_pods: u32,
    pods: u32,
    request: Resources,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobSet {
    pub parts: Vec<Part>,
}

impl JobSet {
    pub fn read(meta: &ObjectMeta, spec: &Value) -> Self {
        let in_order = spec["startupPolicy"]["startupPolicyOrder"] == "InOrder";
        let mut parts = Vec::<Part>::new();
        // For each part, those that must have completed before it exists.
        let mut awaited = Vec::<BTreeSet<usize>>::new();
        let mut numbers = HashMap::<&str, usize>::new();
        for (number, job) in items(&spec["replicatedJobs"]).iter().enumerate() {
            let mut part = Part::read(number, meta, job);
            if number < MOST_ORDERED {
                let needs = items(&job["dependsOn"]).iter().filter_map(|need| {
                    let earlier = *numbers.get(need["name"].as_str()?)?;
                    Some((earlier, need["status"] == "Complete"))
                });
                let predecessors = (0..number).filter(|_| in_order).map(|n| (n, false));
                let needs: Vec<_> = needs.chain(predecessors).collect();
                let mut own = BTreeSet::new();
                for &(earlier, to_complete) in &needs {
                    own.extend(&awaited[earlier]);
                    own.extend(to_complete.then_some(earlier));
                }
                part.stage = awaited.iter().position(|it| *it == own).unwrap_or(number);
                let leads = |other: &Part| other.stage == part.stage && other.replicas > 0;
                if needs.iter().any(|&(earlier, _)| leads(&parts[earlier])) {
                    part.first_pods = 0;
                }
                awaited.push(own);
                numbers.insert(job["name"].as_str().unwrap_or_default(), number);
            }
            parts.push(part);
        }
        Self { parts }
    }

    /// What a stage needs in all, if some of its pods are made only once others run. Without it,
    /// two JobSets could each start their leaders, and leave no room for either's workers.
    pub fn min_resources(&self, stage: usize) -> Resources {
        let parts = || self.parts.iter().filter(|part| part.stage == stage);
        let mut min_resources = Resources::default();
        if parts().any(|part| part.first_pods < part.pods) {
            for part in parts() {
                let pods = u64::from(part.replicas) * u64::from(part.pods);
                let amounts = part.request.iter();
                let amounts = amounts.map(|(name, n)| (name.as_str(), n.saturating_mul(pods)));
                min_resources.add(&amounts.collect());
            }
        }
        min_resources.set(ResourceName::PODS.into(), 0);
        min_resources
    }
}

impl Part {
    fn read(stage: usize, set: &ObjectMeta, job: &Value) -> Self {
        let or = |value: &Value, default| {
            if value.is_null() {
                default
            } else {
                count(value)
            }
        };
        let (template, spec) = (&job["template"], &job["template"]["spec"]);
        let pods = or(&spec["parallelism"], 1).min(or(&spec["completions"], u32::MAX));
        let has = |key: &str| {
            set.annotations.iter().any(|all| all.contains_key(key))
                || !template["metadata"]["annotations"][key].is_null()
        };
        // JobSet then admits a Job's other pods only once its first has a node.
        let follows_leader = has(EXCLUSIVE) && !has(BY_NODE_SELECTOR);
        let mut pod = PodSpec::deserialize(&spec["template"]["spec"]).unwrap_or_default();
        Defaults::default().apply(&mut pod);
        Self {
            name: job["name"].as_str().unwrap_or_default().into(),
            stage,
            replicas: or(&job["replicas"], 1),
            first_pods: if follows_leader { pods.min(1) } else { pods },
            pods,
            request: pod_request(&pod),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn part(name: &str, replicas: u32, pods: u32, needs: &[(&str, &str)]) -> Value {
        let needs = needs.iter().map(|(n, s)| json!({"name": n, "status": s}));
        let container = json!({"name": "main", "resources": {"limits": {"cpu": "1"}}});
        let spec = json!({"parallelism": pods, "template": {"spec": {"containers": [container]}}});
        let needs: Vec<_> = needs.collect();
        json!({"name": name, "replicas": replicas, "dependsOn": needs, "template": {"spec": spec}})
    }

    fn outline(set: &JobSet) -> Vec<(usize, u32)> {
        set.parts.iter().map(|p| (p.stage, p.first_pods)).collect()
    }

    #[test]
    fn parts_that_start_at_once_are_one_gang_with_no_min_resources() {
        let spec = json!({"replicatedJobs": [part("a", 1, 1, &[]), part("b", 2, 3, &[])]});
        let set = JobSet::read(&ObjectMeta::default(), &spec);
        assert_eq!(outline(&set), [(0, 1), (0, 3)]);
        assert!(set.min_resources(0).is_empty());
    }

    #[test]
    fn a_gang_never_waits_for_pods_that_wait_for_it_but_keeps_their_room() {
        let spec = json!({"replicatedJobs": [
            part("fetch", 1, 1, &[]),
            part("leader", 1, 1, &[("fetch", "Complete")]),
            part("workers", 2, 3, &[("leader", "Ready")]),
        ]});
        let set = JobSet::read(&ObjectMeta::default(), &spec);
        assert_eq!(outline(&set), [(0, 1), (1, 1), (1, 0)]);
        assert_eq!([0, 1].map(|n| set.min_resources(n).get("cpu")), [0, 7000]);

        let mut spec = json!({"replicatedJobs": [part("a", 1, 2, &[]), part("b", 1, 3, &[])]});
        let exclusive = ObjectMeta {
            annotations: Some([(EXCLUSIVE.into(), "rack".into())].into()),
            ..ObjectMeta::default()
        };
        assert_eq!(outline(&JobSet::read(&exclusive, &spec)), [(0, 1), (0, 1)]);
        spec["startupPolicy"] = json!({"startupPolicyOrder": "InOrder"});
        let set = JobSet::read(&ObjectMeta::default(), &spec);
        assert_eq!(outline(&set), [(0, 2), (0, 0)]);
    }
}
