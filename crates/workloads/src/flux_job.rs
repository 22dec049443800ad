//! fluxqueue's FluxJob, as the mirror of a job.

use std::{
    fmt::Write,
    hash::{Hash, Hasher},
};

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sluice_model::{JobSpec, Lifetime, NodeName, ResourceName, Resources};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::crd::{Integer, types_only};

pub const API_VERSION: &str = "jobs.converged-computing.org/v1alpha1";
pub const KIND: &str = "FluxJob";
/// The label that, with the value `sluice`, marks a mirror.
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

/// Leaves room for a hash and a kind within a name's 253 bytes.
const LONGEST_STEM: usize = 230;

/// `<workload>-<kind>`. A group's name that no object could have is tidied, and kept apart by a hash.
pub fn name(workload: &str, kind: &str) -> String {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_label = |part: &str| {
        part.starts_with(is_plain)
            && part.ends_with(is_plain)
            && part.chars().all(|c| is_plain(c) || c == '-')
    };
    if workload.len() + kind.len() < 253 && workload.split('.').all(is_label) {
        return format!("{workload}-{kind}");
    }
    let tidy = workload.to_lowercase().replace(|c| !is_plain(c), "-");
    let stem: String = tidy
        .trim_start_matches('-')
        .chars()
        .take(LONGEST_STEM)
        .collect();
    format!("{stem}{:08x}-{kind}", xxh3_64(workload.as_bytes()) >> 32)
}

// The comments on these types' fields are the descriptions in the CRD.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, Hash, CustomResource, Deserialize, Serialize, JsonSchema,
)]
#[allow(clippy::duplicated_attributes, reason = "columns share their types")]
#[kube(
    group = "jobs.converged-computing.org",
    version = "v1alpha1",
    kind = "FluxJob",
    namespaced,
    status = "Status",
    doc = "One job in Sluice's queue, in Flux's terms. Sluice writes it; editing it changes nothing.",
    printcolumn(name = "Status", type_ = "string", json_path = ".status.submitStatus"),
    printcolumn(name = "Nodes", type_ = "integer", json_path = ".spec.nodes"),
    printcolumn(name = "Duration", type_ = "integer", json_path = ".spec.duration"),
    printcolumn(
        name = "Age",
        type_ = "date",
        json_path = ".metadata.creationTimestamp"
    )
)]
#[serde(default)]
#[schemars(transform = types_only)]
pub struct Spec {
    /// The workload's name.
    pub name: String,
    /// 0 for a pod, 1 for a Job, absent for a group.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Integer>")]
    r#type: Option<i64>,
    /// What it asks for, as a version 1 jobspec in YAML.
    jobspec: String,
    /// How many pods it runs at once.
    nodes: i32,
    /// Its limit in seconds, or 0 for none.
    duration: i32,
    /// Whether it may reserve future capacity.
    reservation: bool,
    /// Never filled.
    #[serde(skip)]
    #[schemars(!skip, with = "String", extend("format" = "byte"))]
    object: (),
    resources: Assigned,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
struct Assigned {
    /// The node of each pod, once it is placed.
    nodes: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// statusNew, statusSubmit, statusError or statusCancel.
    pub submit_status: Option<String>,
}

/// Enough of a [`Spec`] to tell whether it must be written again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outline {
    hash: u64,
    pods: i32,
    assigned: usize,
}

impl Outline {
    pub fn is_larger_than(self, other: Self) -> bool {
        self.pods > other.pods || self.assigned > other.assigned
    }
}

impl Spec {
    pub fn new(name: &str, kind: &str, job: &JobSpec, assigned: &[NodeName]) -> Self {
        let duration = match job.lifetime {
            Lifetime::Limited(limit) => limit.as_millis().div_ceil(1000),
            Lifetime::Open | Lifetime::Permanent => 0,
        };
        let duration = i32::try_from(duration).unwrap_or(i32::MAX);
        let mut nodes: Vec<_> = assigned.iter().map(ToString::to_string).collect();
        nodes.sort();
        Self {
            name: name.into(),
            r#type: (0..)
                .zip(["pod", "job"])
                .find(|(_, it)| *it == kind)
                .map(|(n, _)| n),
            jobspec: jobspec(job, duration),
            nodes: i32::try_from(job.pods().max(job.minimum)).unwrap_or(i32::MAX),
            duration,
            reservation: job.may_reserve,
            object: (),
            resources: Assigned { nodes },
        }
    }

    pub fn outline(&self) -> Outline {
        let mut hasher = Xxh3Default::new();
        self.hash(&mut hasher);
        Outline {
            hash: hasher.finish(),
            pods: self.nodes,
            assigned: self.resources.nodes.len(),
        }
    }
}

/// Whole cores, GiB and GPUs.
fn size(request: &Resources) -> [u64; 3] {
    let gpus = request
        .iter()
        .filter(|(it, _)| it.as_str().ends_with("/gpu"));
    [
        request.get(ResourceName::CPU).div_ceil(1000).max(1),
        request.get(ResourceName::MEMORY).div_ceil(1 << 30),
        gpus.map(|(_, count)| count).fold(0, u64::saturating_add),
    ]
}

/// Version 1, with a node and a slot for each pod, as fluxqueue nests them.
fn jobspec(job: &JobSpec, duration: i32) -> String {
    let mut sizes = std::collections::BTreeMap::<_, u32>::new();
    for role in job.roles.iter().filter(|role| role.count > 0) {
        let pods = sizes.entry(size(&role.shape.request)).or_default();
        *pods = pods.saturating_add(role.count);
    }
    if sizes.is_empty() {
        sizes.insert(size(&job.min_resources), 1);
    }
    let (mut resources, mut tasks) = (String::new(), String::new());
    for (number, (size, pods)) in sizes.into_iter().enumerate() {
        let slot = format!("  - type: slot\n    count: 1\n    label: pod{number}\n    with:");
        writeln!(resources, "- type: node\n  count: {pods}\n  with:\n{slot}").ok();
        for (kind, count) in ["core", "memory", "gpu"].into_iter().zip(size) {
            if count > 0 {
                writeln!(resources, "    - type: {kind}\n      count: {count}").ok();
            }
        }
        let each = "  count:\n    per_slot: 1";
        writeln!(tasks, "- command: [pod]\n  slot: pod{number}\n{each}").ok();
    }
    let attributes = format!("attributes:\n  system:\n    duration: {duration}\n");
    format!("version: 1\nresources:\n{resources}tasks:\n{tasks}{attributes}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_workload_gets_a_legal_name_of_its_own() {
        assert_eq!(name("a.b-1", "job"), "a.b-1-job");
        assert_ne!(name("Run_7", "group"), name("run_7", "group"));
        for odd in ["Run_7", "_", "a..b", &"x".repeat(253)] {
            let made = name(odd, "podgroup");
            let stem = made.strip_suffix("-podgroup").unwrap();
            assert_eq!(name(stem, "podgroup"), made, "it would be tidied again");
        }
    }
}
