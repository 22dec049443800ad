//! Which pods are Sluice's to place.

use k8s_openapi::{api::core::v1::PodSpec, apimachinery::pkg::apis::meta::v1::ObjectMeta};

use crate::keys;

/// The settings that say which pods are Sluice's to place.
#[derive(Clone, Debug, Default)]
pub struct ManagedPods {
    /// Where Sluice itself runs. Its pods are left alone.
    pub own_namespace: String,
    /// Other values of `schedulerName` that mean Sluice.
    pub scheduler_aliases: Vec<String>,
}

impl ManagedPods {
    /// Whether a pod's `schedulerName` means Sluice.
    pub fn names_us(&self, spec: &PodSpec) -> bool {
        let name = spec.scheduler_name.as_ref();
        name.is_some_and(|it| it == keys::SCHEDULER_NAME || self.scheduler_aliases.contains(it))
    }

    /// Whether an object is in a namespace that Sluice leaves alone.
    pub fn is_exempt(&self, meta: &ObjectMeta) -> bool {
        let namespace = meta.namespace.as_deref().unwrap_or_default();
        namespace == "kube-system" || namespace == self.own_namespace
    }

    pub fn includes(&self, meta: &ObjectMeta, spec: &PodSpec) -> bool {
        let mut gates = spec.scheduling_gates.iter().flatten();
        let marked = (meta.annotations.iter()).any(|marks| marks.contains_key(keys::PIN));
        (self.names_us(spec) || gates.any(|gate| gate.name == keys::GATE) || marked)
            && !self.is_exempt(meta)
    }
}
