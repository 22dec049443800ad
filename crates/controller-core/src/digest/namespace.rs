//! What is kept of a namespace.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, ObjectMeta};
use sluice_model::{Labels, Time};
use sluice_workloads::keys;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct NamespaceDigest {
    pub(crate) labels: Labels,
    /// It had opted in by then, which is when the writer of that label last changed the namespace.
    pub(crate) opted_in: Option<Time>,
}

impl NamespaceDigest {
    pub(crate) fn of(meta: &ObjectMeta) -> Self {
        let field = format!("f:{}", keys::MANAGED);
        let has_label = |entry: &&ManagedFieldsEntry| {
            let mut fields = entry.fields_v1.iter();
            fields.any(|it| !it.0["f:metadata"]["f:labels"][&field].is_null())
        };
        let writers = meta.managed_fields.iter().flatten().filter(has_label);
        let times = writers.filter_map(|entry| Some(Time(entry.time.as_ref()?.0.as_millisecond())));
        Self {
            labels: meta.labels.clone().unwrap_or_default(),
            opted_in: times.min(),
        }
    }
}
