//! The Queue resource: decoding it so that no `spec` can fail a listing, and writing its status.

use std::time::Duration;

use k8s_openapi::{ClusterResourceScope, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde::Deserialize;
use serde_json::{Value, json};
use sluice_model::QueueName;
use sluice_workloads::queue;

use super::explain;
use crate::index::QueueDigest;

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Queue {
    metadata: ObjectMeta,
    spec: Value,
    status: Value,
}

impl Queue {
    pub(super) fn digest(&self) -> Box<QueueDigest> {
        let name = self.metadata.name.as_deref().unwrap_or_default();
        Box::new(QueueDigest {
            spec: queue::read_spec_or_fault(name, &self.spec),
            generation: self.metadata.generation.unwrap_or(0),
            status: self.status.clone(),
        })
    }
}

impl k8s_openapi::Resource for Queue {
    const API_VERSION: &'static str = queue::API_VERSION;
    const GROUP: &'static str = "sluice.dev";
    const KIND: &'static str = queue::KIND;
    const VERSION: &'static str = "v1alpha1";
    const URL_PATH_SEGMENT: &'static str = "queues";
    type Scope = ClusterResourceScope;
}

impl k8s_openapi::Metadata for Queue {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// After a failure the status still differs, and so is written again.
pub(crate) async fn write_status(client: Client, name: QueueName, status: Value) {
    let write = async {
        let patch = json!([{"op": "add", "path": "/status", "value": status}]);
        let patch = serde_json::from_value(patch).map_err(kube::Error::SerdeError)?;
        let (params, patch) = (PatchParams::default(), Patch::<()>::Json(patch));
        let queues = Api::<Queue>::all(client);
        queues.patch_status(name.as_str(), &params, &patch).await
    };
    let problem = match tokio::time::timeout(TIMEOUT, write).await {
        Ok(Ok(_)) => return,
        Ok(Err(kube::Error::Api(status))) if status.code == 404 => return,
        Ok(Err(error)) => explain(&error),
        Err(elapsed) => elapsed.to_string(),
    };
    tracing::warn!(%name, problem, "cannot write a Queue's status");
}
