//! What differs between kinds of job.

mod pytorch;
mod tensorflow;

use std::sync::Arc;

use kube::{Client, CustomResourceExt, Resource, api::ApiResource};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(crate) use self::{pytorch::PyTorchJob, tensorflow::TfJob};
use crate::{
    Config,
    gang::Gang,
    job::{Invalid, Job, Replica, Role},
    reconcile::whenever_installed,
    spec::{ReplicaSpecs, Restart, RunPolicy},
};

const WORKER: &str = "Worker";

/// Runs for ever.
pub(crate) async fn reconcile_all(client: &Client, config: &Arc<Config>) {
    tokio::join!(
        whenever_installed::<PyTorchJob>(client, config),
        whenever_installed::<TfJob>(client, config),
    );
}

/// Implemented by the type of a kind's `spec`.
pub(crate) trait Kind: DeserializeOwned + Send + Sync + 'static {
    /// The whole object, which `CustomResource` derives together with its CRD.
    type Object: CustomResourceExt + Resource<DynamicType = ()>;

    const NAME: &str;
    /// The field of `spec` that holds the replica specs.
    const REPLICA_SPECS: &str;
    /// Every role that a job may have, with those that can lead it first.
    const ROLES: &[&str];

    /// The container that every template must have.
    const CONTAINER: &str = "kubeflow";
    /// The port that it is given, unless it has one of this name.
    const PORT_NAME: &str;
    const PORT: i32;
    const RESTART: Restart = Restart::Never;

    fn replica_specs(&self) -> &ReplicaSpecs;

    fn run_policy(&self) -> &RunPolicy;

    fn resource() -> ApiResource {
        Self::Object::api_resource()
    }

    /// Refuses what only this kind forbids.
    fn check(_job: &Job<Self>) -> Result<(), Invalid> {
        Ok(())
    }

    /// The role whose first replica leads the job.
    fn master<'a>(job: &'a Job<Self>) -> Option<&'a Role> {
        job.roles.iter().find(|role| role.replicas > 0)
    }

    fn decorate_pod(_job: &Job<Self>, _replica: Replica, _pod: &mut Value, _config: &Config) {}

    fn decorate_service(_job: &Job<Self>, _replica: Replica, _service: &mut Value) {}

    /// Whether the job is done, given which replicas have `succeeded`.
    fn has_succeeded(job: &Job<Self>, succeeded: impl Fn(Replica) -> bool) -> bool {
        Self::master(job).is_some_and(|role| succeeded(role.first()))
    }

    /// Whether the job goes on when a replica of this role has failed for good.
    fn tolerates_failure(&self, _role: &Role) -> bool {
        false
    }

    fn gang(config: &Config) -> Gang {
        config.gang
    }
}
