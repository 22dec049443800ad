//! PyTorchJob, static or elastic.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sluice_workloads::crd::{AnyObject, types_only};

use super::{Kind, WORKER};
use crate::{
    Config,
    job::{Invalid, Job, Replica},
    render::{containers, list, set_env},
    spec::{ReplicaSpecs, Restart, RunPolicy},
    status::Status,
};

const MASTER: &str = "Master";
const INIT_CONTAINER: &str = "init-pytorch";

type Env = Vec<(&'static str, String)>;

#[derive(Clone, Debug, Default, PartialEq, CustomResource, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[kube(
    group = "kubeflow.org",
    version = "v1",
    kind = "PyTorchJob",
    root = "PyTorchJobObject",
    namespaced,
    status = "Status",
    doc = "",
    scale(
        spec_replicas_path = ".spec.pytorchReplicaSpecs.Worker.replicas",
        status_replicas_path = ".status.replicaStatuses.Worker.active",
        label_selector_path = ".status.replicaStatuses.Worker.selector"
    ),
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
#[schemars(transform = types_only, extend("required" = [PyTorchJob::REPLICA_SPECS]))]
pub(crate) struct PyTorchJob {
    /// Master, of one replica, and Worker.
    pub(crate) pytorch_replica_specs: ReplicaSpecs,
    pub(crate) run_policy: RunPolicy,
    /// Processes in each pod: a number, auto (the default), cpu or gpu.
    pub(crate) nproc_per_node: Option<String>,
    pub(crate) elastic_policy: Option<ElasticPolicy>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ElasticPolicy {
    /// Defaults to maxReplicas, or else the number of workers.
    pub(crate) min_replicas: Option<u32>,
    /// Defaults to minReplicas, or else the number of workers.
    pub(crate) max_replicas: Option<u32>,
    /// Defaults to c10d.
    pub(crate) rdzv_backend: Option<String>,
    /// Defaults to the first worker.
    pub(crate) rdzv_host: Option<String>,
    pub(crate) rdzv_port: Option<u16>,
    pub(crate) rdzv_id: Option<String>,
    pub(crate) rdzv_conf: Vec<RdzvConf>,
    pub(crate) standalone: bool,
    /// Used if the job has no nprocPerNode.
    pub(crate) n_proc_per_node: Option<u32>,
    pub(crate) max_restarts: Option<u32>,
    /// Ignored. Point a HorizontalPodAutoscaler of your own at the job.
    #[schemars(with = "Vec<AnyObject>")]
    pub(crate) metrics: Vec<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct RdzvConf {
    pub(crate) key: String,
    pub(crate) value: String,
}

impl Kind for PyTorchJob {
    type Object = PyTorchJobObject;

    const NAME: &str = "PyTorchJob";
    const REPLICA_SPECS: &str = "pytorchReplicaSpecs";
    const ROLES: &[&str] = &[MASTER, WORKER];
    const CONTAINER: &str = "pytorch";
    const PORT_NAME: &str = "pytorchjob-port";
    const PORT: i32 = 23456;
    const RESTART: Restart = Restart::OnFailure;

    fn replica_specs(&self) -> &ReplicaSpecs {
        &self.pytorch_replica_specs
    }

    fn run_policy(&self) -> &RunPolicy {
        &self.run_policy
    }

    fn check(job: &Job<Self>) -> Result<(), Invalid> {
        let mut roles = job.roles.iter();
        if let Some(master) = roles.find(|role| role.name == MASTER && role.replicas != 1) {
            let path = format!("{}.replicas", master.path);
            return Err(Invalid::at(path, "must be 1"));
        }
        let elastic = job.spec.elastic_policy.as_ref();
        match elastic.and_then(|it| it.min_replicas.zip(it.max_replicas)) {
            Some((min, max)) if min > max => Err(Invalid::at(
                "spec.elasticPolicy.minReplicas",
                format_args!("must be at most maxReplicas, which is {max}"),
            )),
            _ => Ok(()),
        }
    }

    fn decorate_pod(job: &Job<Self>, replica: Replica, pod: &mut Value, config: &Config) {
        let env = environment(job, replica);
        containers(pod).for_each(|container| set_env(container, &env));
        // A named pool may be Slurm, where the image may be out of reach and names resolve without DNS.
        let waits = replica.role.name == WORKER && replica.role.keys.pool.is_none();
        let image = config.pytorch_init_image.as_deref();
        let image = image.filter(|image| waits && !image.is_empty());
        if let Some((image, master)) = image.zip(job.role(MASTER)) {
            let init = list(&mut pod["spec"]["initContainers"]);
            if !init.iter().any(|own| own["name"] == INIT_CONTAINER) {
                init.push(waiter(image, &job.name_of(master.first())));
            }
        }
    }

    fn has_succeeded(job: &Job<Self>, succeeded: impl Fn(Replica) -> bool) -> bool {
        match (job.role(MASTER), job.role(WORKER)) {
            (Some(master), _) => succeeded(master.first()),
            (_, Some(workers)) if job.spec.elastic_policy.is_some() => {
                workers.each().any(succeeded)
            }
            (_, workers) => workers.is_some_and(|workers| workers.each().all(succeeded)),
        }
    }
}

fn environment(job: &Job<PyTorchJob>, replica: Replica) -> Env {
    let elastic = job.spec.elastic_policy.as_ref();
    let processes = (job.spec.nproc_per_node.clone())
        .or_else(|| Some(elastic?.n_proc_per_node?.to_string()))
        .unwrap_or_else(|| "auto".into());
    let mut env = vec![("PYTHONUNBUFFERED", "1".into())];
    if let Some(master) = job.role(MASTER) {
        let (address, port) = (job.name_of(master.first()), master.port.to_string());
        let rank = (replica.index + u32::from(replica.role.name == WORKER)).to_string();
        let each = processes.parse::<u32>().unwrap_or(1);
        let world = u64::from(job.size()) * u64::from(each);
        env.extend([
            ("MASTER_ADDR", address.clone()),
            ("PET_MASTER_ADDR", address),
            ("MASTER_PORT", port.clone()),
            ("PET_MASTER_PORT", port),
            ("RANK", rank.clone()),
            ("PET_NODE_RANK", rank),
            ("WORLD_SIZE", world.to_string()),
        ]);
    }
    env.push(("PET_NPROC_PER_NODE", processes));
    match elastic {
        Some(policy) => env.extend(rendezvous(job, policy, replica)),
        None => env.push(("PET_NNODES", job.size().to_string())),
    }
    env
}

fn rendezvous(job: &Job<PyTorchJob>, policy: &ElasticPolicy, replica: Replica) -> Env {
    let workers = job.role(WORKER).unwrap_or(replica.role);
    let (min, max) = (policy.min_replicas, policy.max_replicas);
    let [min, max] = [min.or(max), max.or(min)].map(|it| it.unwrap_or(workers.replicas));
    let host = (policy.rdzv_host.clone()).unwrap_or_else(|| job.name_of(workers.first()));
    let port = policy.rdzv_port.map_or(workers.port, i32::from);
    let backend = policy.rdzv_backend.as_deref().unwrap_or("c10d");
    let pairs = policy.rdzv_conf.iter();
    let pairs: Vec<_> = pairs.map(|it| format!("{}={}", it.key, it.value)).collect();
    let env = [
        ("PET_NNODES", Some(format!("{min}:{max}"))),
        ("PET_RDZV_ENDPOINT", Some(format!("{host}:{port}"))),
        ("PET_RDZV_BACKEND", Some(backend.into())),
        ("PET_RDZV_ID", policy.rdzv_id.clone()),
        (
            "PET_RDZV_CONF",
            (!pairs.is_empty()).then(|| pairs.join(",")),
        ),
        (
            "PET_MAX_RESTARTS",
            policy.max_restarts.map(|it| it.to_string()),
        ),
        ("PET_STANDALONE", policy.standalone.then(String::new)),
    ];
    let given = |(name, value): (_, Option<_>)| Some((name, value?));
    env.into_iter().filter_map(given).collect()
}

/// Waits until `host` resolves. It passes quotas, and the `restricted` Pod Security level.
fn waiter(image: &str, host: &str) -> Value {
    json!({
        "name": INIT_CONTAINER,
        "image": image,
        "command": ["sh", "-c", r#"until getent hosts "$0"; do sleep 2; done"#, host],
        "resources": {
            "requests": {"cpu": "50m", "memory": "10Mi"},
            "limits": {"cpu": "100m", "memory": "20Mi"},
        },
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": 65534,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    })
}
