//! Gödel's and Katalyst's keys and resources. Its PodGroups and preemption keys are elsewhere.

mod machines;
mod mirror;
mod movement;
mod numa;
mod qos;
mod reader;
mod reservation;

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use sluice_model::{Labels, NumaSet, Trace};

pub(crate) use self::reader::Reader;
use self::reader::value;
pub use self::{
    machines::{NodeResources, machine, managed_node},
    mirror::{PodState, View},
    movement::{Movement, MovingOwner, Task},
    numa::micro_topology,
    qos::{Qos, Treatment},
    reservation::{PlaceholderTerms, Reservation, ReservationPhase},
};

pub const SCHEDULING_API: &str = "scheduling.godel.kubewharf.io/v1alpha1";
pub const NODE_API: &str = "node.godel.kubewharf.io/v1alpha1";
pub const KATALYST_API: &str = "node.katalyst.kubewharf.io/v1alpha1";

pub const MICRO_TOPOLOGY: &str = "godel.bytedance.com/micro-topology";
pub const MATCHED_PLACEHOLDER: &str = "godel.bytedance.com/matched-reservation-placeholder";
pub const MOVEMENT_NAME: &str = "godel.bytedance.com/movement-name";
pub const E2E_EXCLUDED: &str = "godel.bytedance.com/e2e-excluded";
const REQUEST_TEMPLATE: &str = "godel.bytedance.com/request-template";
const TRACE_CONTEXT: &str = "trace-context";

/// What ties one pod to placeholders, movements and NUMA nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Marks {
    /// Shared with the deleted pods whose placeholders it may take.
    pub index: Option<Arc<str>>,
    /// Its controller's kind and name.
    pub owner: Option<(String, String)>,
    pub template: Option<String>,
    pub numa_nodes: NumaSet,
    pub matched: Option<String>,
    pub movement: Option<String>,
    /// The mirror's annotations, as they now are.
    pub shown: Labels,
}

impl Marks {
    /// Absent for a pod that has none.
    pub fn read(meta: &ObjectMeta) -> Option<Self> {
        let mut owners = meta.owner_references.iter().flatten();
        let owner = owners.find(|owner| owner.controller == Some(true));
        let set = owner.filter(|owner| owner.kind == "StatefulSetExtension");
        let index = value(meta, reservation::INDEX)
            .or(set.map(|set| set.name.as_str()))
            .or_else(|| Some(meta.labels.as_ref()?.get("name")?.as_str()));
        let marks = Self {
            index: index.filter(|index| !index.is_empty()).map(Into::into),
            owner: None,
            template: value(meta, REQUEST_TEMPLATE).map(Into::into),
            numa_nodes: value(meta, MICRO_TOPOLOGY)
                .map_or_else(NumaSet::default, numa::numa_nodes_in),
            matched: value(meta, MATCHED_PLACEHOLDER).map(Into::into),
            movement: value(meta, MOVEMENT_NAME).map(Into::into),
            shown: mirror::shown(meta),
        };
        (marks != Self::default()).then(|| Self {
            owner: owner.map(|owner| (owner.kind.clone(), owner.name.clone())),
            ..marks
        })
    }
}

/// Gödel writes a propagator's headers as `name:=value;name:=value`.
pub(crate) fn trace(meta: &ObjectMeta) -> Option<Trace> {
    let mut headers = meta.annotations.as_ref()?.get(TRACE_CONTEXT)?.split(';');
    headers.find_map(|it| Trace::parse(it.strip_prefix("traceparent:=").unwrap_or(it)))
}

#[cfg(test)]
mod tests;
