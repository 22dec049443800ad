//! Which kind of capacity a pod draws on. Each kind is its own set of resource names.

use k8s_openapi::{api::core::v1::PodSpec, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use sluice_model::{
    NodeSelector, NumaAsk, Operator, PodShape, Requirement, ResourceName, Resources,
};

use super::{
    E2E_EXCLUDED,
    machines::{LAUNCHERS, MANAGED_PODS, NODE_MANAGER},
    numa,
    reader::{Reader, value},
};
use crate::{pod_group::Dialect, selectors::all_of};

const LEVEL: &str = "katalyst.kubewharf.io/qos_level";
const RESOURCE_TYPE: &str = "godel.bytedance.com/pod-resource-type";
const LAUNCHER: &str = "godel.bytedance.com/pod-launcher";
const IGNORE_PODS_LIMIT: &str = "godel.bytedance.com/ignore-pods-limit";

const GUARANTEED_PRIORITY: u8 = 100;
const BEST_EFFORT_PRIORITY: u8 = 40;

/// Each reclaimed resource, with Kubernetes' and Katalyst's names for it. A `/` in ours would
/// make it a device.
pub(super) const RECLAIMED: [(&str, [&str; 2]); 2] = [
    (
        "reclaimed-millicpu",
        [
            ResourceName::CPU,
            "resource.katalyst.kubewharf.io/reclaimed_millicpu",
        ],
    ),
    (
        "reclaimed-memory",
        [
            ResourceName::MEMORY,
            "resource.katalyst.kubewharf.io/reclaimed_memory",
        ],
    ),
];

/// Renames CPU and memory. Devices and disks are the same ones for every pod.
pub(super) fn reclaim(resources: &mut Resources) {
    for (ours, theirs) in RECLAIMED {
        let amount = theirs.map(|name| resources.get(name)).into_iter().max();
        for name in theirs {
            resources.set(name.into(), 0);
        }
        resources.set(ours.into(), amount.unwrap_or(0));
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Level {
    Dedicated,
    Shared,
    Reclaimed,
    System,
}

fn level(text: &str) -> Option<Level> {
    match text {
        "dedicated_cores" => Some(Level::Dedicated),
        "shared_cores" => Some(Level::Shared),
        "reclaimed_cores" => Some(Level::Reclaimed),
        "system_cores" => Some(Level::System),
        _ => None,
    }
}

/// What a pod's keys say of its resources. An invalid value counts as its default.
#[derive(Debug, PartialEq, Eq)]
pub struct Qos {
    is_stated: bool,
    is_best_effort: bool,
    is_node_managed: bool,
    ignores_pods_limit: bool,
    numa: Option<NumaAsk>,
}

impl Qos {
    /// What could be read, and a sentence for each value that could not.
    pub fn read(meta: &ObjectMeta) -> (Self, Vec<String>) {
        let mut reader = Reader::new(meta);
        let levels = r#""dedicated_cores", "shared_cores", "reclaimed_cores" or "system_cores""#;
        let level = reader.read(LEVEL, levels, level);
        let best_effort = match level {
            Some(Level::Dedicated | Level::Shared) => Some(false),
            Some(Level::Reclaimed) => Some(true),
            _ => reader.read(RESOURCE_TYPE, r#""guaranteed" or "best-effort""#, |text| {
                matches!(text, "guaranteed" | "best-effort").then_some(text == "best-effort")
            }),
        };
        let managed = reader.read(LAUNCHER, r#""kubelet" or "node-manager""#, |text| {
            matches!(text, "kubelet" | NODE_MANAGER).then_some(text == NODE_MANAGER)
        });
        let is_dedicated = level == Some(Level::Dedicated);
        let qos = Self {
            is_stated: best_effort.or(managed).is_some(),
            is_best_effort: best_effort == Some(true),
            is_node_managed: managed == Some(true),
            ignores_pods_limit: (meta.annotations.iter())
                .any(|all| all.contains_key(IGNORE_PODS_LIMIT)),
            numa: is_dedicated.then(|| numa::ask(&mut reader)).flatten(),
        };
        (qos, reader.problems)
    }

    pub(crate) fn apply(self, shape: &mut PodShape) {
        let request = &mut shape.request;
        if self.is_best_effort {
            reclaim(request);
        }
        if self.is_node_managed || self.ignores_pods_limit {
            request.set(ResourceName::PODS.into(), 0);
        }
        if self.ignores_pods_limit {
            // It is otherwise the count of pods that keeps it to its launcher's nodes.
            let (operator, values) = match self.is_node_managed {
                true => (Operator::Exists, Vec::new()),
                false => (Operator::NotIn, vec![NODE_MANAGER.into()]),
            };
            let launcher = Requirement {
                key: LAUNCHERS.into(),
                operator,
                values,
            };
            (shape.node_affinity).push(NodeSelector(vec![all_of([launcher])]));
        } else if self.is_node_managed {
            request.set(MANAGED_PODS.into(), 1);
        }
        shape.numa = self.numa.map(|mut ask| {
            ask.aligned.retain(|name| request.get(name.as_str()) > 0);
            ask
        });
    }
}

/// What a pod's keys say of its wait in the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Treatment {
    /// For one of Gödel's pods that has no priority of its own.
    pub default_priority: Option<u8>,
    /// It is left out of latency metrics.
    pub is_untimed: bool,
}

impl Treatment {
    pub fn of(meta: &ObjectMeta, spec: &PodSpec) -> Self {
        let (qos, _) = Qos::read(meta);
        let is_godels =
            qos.is_stated || spec.scheduler_name.as_deref() == Some(Dialect::Godel.scheduler());
        // Admission gives priority 0 to a pod that names no class.
        let has_own = spec.priority_class_name.iter().any(|name| !name.is_empty())
            || spec.priority.is_some_and(|priority| priority != 0);
        Self {
            default_priority: (is_godels && !has_own).then_some(match qos.is_best_effort {
                true => BEST_EFFORT_PRIORITY,
                false => GUARANTEED_PRIORITY,
            }),
            is_untimed: value(meta, E2E_EXCLUDED) == Some("true"),
        }
    }
}
