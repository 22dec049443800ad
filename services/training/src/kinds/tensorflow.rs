//! TFJob.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sluice_workloads::crd::types_only;

use super::{Kind, WORKER};
use crate::{
    Config,
    job::{Invalid, Job, Replica, Role},
    render::{containers, set_env},
    spec::{ReplicaSpecs, RunPolicy},
    status::Status,
};

const CHIEF: &str = "Chief";
const MASTER: &str = "Master";
const PS: &str = "PS";

#[derive(Clone, Debug, Default, PartialEq, CustomResource, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[kube(
    group = "kubeflow.org",
    version = "v1",
    kind = "TFJob",
    root = "TfJobObject",
    namespaced,
    status = "Status",
    doc = "",
    printcolumn(
        name = "State",
        type_ = "string",
        json_path = ".status.conditions[-1:].type"
    ),
    printcolumn(
        name = "Age",
        type_ = "date",
        json_path = ".metadata.creationTimestamp"
    )
)]
#[schemars(transform = types_only, extend("required" = [TfJob::REPLICA_SPECS]))]
pub(crate) struct TfJob {
    /// Chief or Master, Worker, PS and Evaluator.
    pub(crate) tf_replica_specs: ReplicaSpecs,
    pub(crate) run_policy: RunPolicy,
    /// AllWorkers: a job without a Chief or Master waits for every worker, not only the first.
    #[schemars(with = "String")]
    pub(crate) success_policy: SuccessPolicy,
    /// Shows each worker only itself and the parameter servers, and lets workers fail.
    pub(crate) enable_dynamic_worker: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum SuccessPolicy {
    #[default]
    #[serde(rename = "")]
    FirstWorker,
    AllWorkers,
}

impl Kind for TfJob {
    type Object = TfJobObject;

    const NAME: &str = "TFJob";
    const REPLICA_SPECS: &str = "tfReplicaSpecs";
    const ROLES: &[&str] = &[CHIEF, MASTER, WORKER, PS, "Evaluator"];
    const CONTAINER: &str = "tensorflow";
    const PORT_NAME: &str = "tfjob-port";
    const PORT: i32 = 2222;

    fn replica_specs(&self) -> &ReplicaSpecs {
        &self.tf_replica_specs
    }

    fn run_policy(&self) -> &RunPolicy {
        &self.run_policy
    }

    fn check(job: &Job<Self>) -> Result<(), Invalid> {
        match job.role(CHIEF).and(job.role(MASTER)) {
            Some(master) => Err(Invalid::at(
                &master.path,
                "give a Chief or a Master, not both",
            )),
            None => Ok(()),
        }
    }

    fn decorate_pod(job: &Job<Self>, replica: Replica, pod: &mut Value, config: &Config) {
        let main = containers(pod).find(|container| container["name"] == Self::CONTAINER);
        if let Some(main) = main.filter(|_| job.size() > 1) {
            set_env(
                main,
                &[("TF_CONFIG", tf_config(job, replica, config).to_string())],
            );
        }
    }

    fn has_succeeded(job: &Job<Self>, succeeded: impl Fn(Replica) -> bool) -> bool {
        let needs_all = job.spec.success_policy == SuccessPolicy::AllWorkers;
        Self::master(job).is_some_and(|role| match role.name {
            WORKER if needs_all => role.each().all(succeeded),
            _ => succeeded(role.first()),
        })
    }

    fn tolerates_failure(&self, role: &Role) -> bool {
        self.enable_dynamic_worker && role.name == WORKER
    }
}

fn tf_config(job: &Job<TfJob>, replica: Replica, config: &Config) -> Value {
    let domain = config.cluster_domain.as_ref();
    let domain = domain.map(|it| format!(".{it}")).unwrap_or_default();
    let address = |peer: Replica| {
        let (name, port) = (job.name_of(peer), peer.role.port);
        format!("{name}.{}.svc{domain}:{port}", job.namespace)
    };
    let addresses = |role: &Role| role.each().map(address).collect::<Value>();
    let task = json!({"type": replica.role.label(), "index": replica.index});
    if !job.spec.enable_dynamic_worker {
        let roles = job.roles.iter().filter(|role| role.replicas > 0);
        let cluster: Value = roles.map(|role| (role.label(), addresses(role))).collect();
        return json!({"cluster": cluster, "task": task, "environment": "cloud"});
    }
    let mut cluster = json!({"worker": {}, "ps": job.role(PS).map_or(json!([]), addresses)});
    if replica.role.name != PS {
        cluster[replica.role.label()] = json!({replica.index.to_string(): address(replica)});
    }
    json!({"cluster": cluster, "task": task})
}
