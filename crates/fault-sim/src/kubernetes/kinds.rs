//! The kinds that the model keeps, and what the API server does for each in particular.

use std::{collections::BTreeMap, fmt::Debug};

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Namespace, Node, Pod, PodSpec},
};
use kube::{Resource, api::DynamicObject};
use serde::{Serialize, de::DeserializeOwned};
use sluice_checker::Object;

use super::table::Table;

const DEFAULT_GRACE_SECONDS: i64 = 30;

#[derive(Default)]
pub(crate) struct Tables {
    pub(crate) pods: Table<Pod>,
    pub(crate) jobs: Table<Job>,
    pub(crate) nodes: Table<Node>,
    pub(crate) namespaces: Table<Namespace>,
    pub(crate) queues: Table<DynamicObject>,
}

pub(crate) trait Kind:
    Resource + Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static
{
    fn table(tables: &mut Tables) -> &mut Table<Self>;

    /// Fills in defaults. It has its name and UID by then.
    fn prepare(&mut self) {}

    /// How many seconds it stays after a deletion that asks for `asked`.
    fn grace(&self, _asked: Option<i64>) -> i64 {
        0
    }

    /// What the checker is told of it.
    fn for_checker(&self) -> Option<Object> {
        None
    }
}

pub fn phase(pod: &Pod) -> &str {
    (pod.status.as_ref().and_then(|it| it.phase.as_deref())).unwrap_or_default()
}

pub fn has_ended(pod: &Pod) -> bool {
    matches!(phase(pod), "Succeeded" | "Failed")
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub(crate) fn is_deleting(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

fn prepare_spec(spec: &mut PodSpec) {
    spec.scheduler_name
        .get_or_insert_with(|| "default-scheduler".into());
    spec.termination_grace_period_seconds
        .get_or_insert(DEFAULT_GRACE_SECONDS);
}

impl Kind for Pod {
    fn table(tables: &mut Tables) -> &mut Table<Self> {
        &mut tables.pods
    }

    fn prepare(&mut self) {
        self.spec.iter_mut().for_each(prepare_spec);
        self.status.get_or_insert_default().phase = Some("Pending".into());
    }

    fn grace(&self, asked: Option<i64>) -> i64 {
        let own = || self.spec.as_ref()?.termination_grace_period_seconds;
        let needs_stopping = node_of(self).is_some() && !has_ended(self);
        (asked.or_else(own).filter(|_| needs_stopping)).unwrap_or(0)
    }

    fn for_checker(&self) -> Option<Object> {
        Object::pod(self)
    }
}

impl Kind for Job {
    fn table(tables: &mut Tables) -> &mut Table<Self> {
        &mut tables.jobs
    }

    fn prepare(&mut self) {
        let spec = self.spec.get_or_insert_default();
        spec.suspend.get_or_insert(false);
        spec.parallelism.get_or_insert(1);
        spec.backoff_limit.get_or_insert(6);
        spec.template.spec.iter_mut().for_each(prepare_spec);
        let own = [
            ("job-name", &self.metadata.name),
            ("controller-uid", &self.metadata.uid),
        ];
        let own = own.map(|(key, value)| {
            (
                format!("batch.kubernetes.io/{key}"),
                value.clone().unwrap_or_default(),
            )
        });
        let template = spec.template.metadata.get_or_insert_default();
        template
            .labels
            .get_or_insert_with(BTreeMap::new)
            .extend(own);
        self.status.get_or_insert_default();
    }

    fn for_checker(&self) -> Option<Object> {
        Object::job(self)
    }
}

impl Kind for Node {
    fn table(tables: &mut Tables) -> &mut Table<Self> {
        &mut tables.nodes
    }

    fn for_checker(&self) -> Option<Object> {
        Object::node(self)
    }
}

impl Kind for Namespace {
    fn table(tables: &mut Tables) -> &mut Table<Self> {
        &mut tables.namespaces
    }
}

/// Sluice's Queue is the only custom resource.
impl Kind for DynamicObject {
    fn table(tables: &mut Tables) -> &mut Table<Self> {
        &mut tables.queues
    }
}
