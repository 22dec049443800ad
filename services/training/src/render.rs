//! The pods and Services of a job. They stay JSON, so that no field of a template is lost.

use serde_json::{Value, json};
use sluice_workloads::keys::{self, Keys};

use crate::{
    Config,
    gang::Gang,
    job::{Job, Replica},
    kinds::Kind,
    ledger::RUN,
    spec::Restart,
};

const OPERATOR_NAME: &str = "training.kubeflow.org/operator-name";
const JOB_NAME: &str = "training.kubeflow.org/job-name";
const REPLICA_TYPE: &str = "training.kubeflow.org/replica-type";
const REPLICA_INDEX: &str = "training.kubeflow.org/replica-index";
const JOB_ROLE: &str = "training.kubeflow.org/job-role";
const SLURM_FLAGS: &str = "slurm.hpk.io/flags";

fn operator<K: Kind>() -> String {
    format!("{}-controller", K::NAME.to_lowercase())
}

/// Selects what every job of the kind owns.
pub(crate) fn kind_selector<K: Kind>() -> String {
    format!("{OPERATOR_NAME}={}", operator::<K>())
}

pub(crate) fn job_selector<K: Kind>(job: &str) -> String {
    format!("{JOB_NAME}={job},{}", kind_selector::<K>())
}

pub(crate) fn role_selector<K: Kind>(job: &str, role: &str) -> String {
    format!("{},{REPLICA_TYPE}={role}", job_selector::<K>(job))
}

/// One passage of a job through the queue.
pub(crate) struct Run<'a, K> {
    pub(crate) job: &'a Job<'a, K>,
    pub(crate) config: &'a Config,
    pub(crate) number: u32,
    pub(crate) gang: Gang,
    /// How many of its pods must start together.
    pub(crate) minimum: u32,
}

impl<K: Kind> Run<'_, K> {
    pub(crate) fn metadata(&self, name: &str) -> Value {
        json!({
            "name": name,
            "namespace": self.job.namespace,
            "labels": {OPERATOR_NAME: operator::<K>(), JOB_NAME: self.job.name},
            "ownerReferences": [{
                "apiVersion": K::resource().api_version, "kind": K::NAME,
                "name": self.job.name, "uid": self.job.meta.uid,
                "controller": true, "blockOwnerDeletion": true,
            }],
        })
    }

    fn replica_metadata(&self, replica: Replica) -> Value {
        let mut meta = self.metadata(&self.job.name_of(replica));
        meta["labels"][REPLICA_TYPE] = replica.role.label().into();
        meta["labels"][REPLICA_INDEX] = replica.index.to_string().into();
        meta
    }

    /// The pod before its kind decorates it.
    pub(crate) fn plain_pod(&self, replica: Replica) -> Value {
        let (role, mut meta) = (replica.role, self.replica_metadata(replica));
        let own = &role.template["metadata"];
        for (key, value) in own["labels"].as_object().into_iter().flatten() {
            fill(&mut meta["labels"][key], value.clone());
        }
        if replica.index == 0 && K::master(self.job).is_some_and(|it| it.name == role.name) {
            meta["labels"][JOB_ROLE] = "master".into();
        }
        meta["annotations"] = own["annotations"].clone();
        meta["annotations"][RUN] = self.number.to_string().into();
        self.inherit_keys(&mut meta);

        let mut spec = role.template["spec"].clone();
        spec["restartPolicy"] = match role.restart {
            Restart::ExitCode => json!(Restart::Never),
            other => json!(other),
        };
        let class = &self.job.spec.run_policy().scheduling_policy.priority_class;
        if !class.is_empty() {
            fill(&mut spec["priorityClassName"], json!(class));
        }
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec});
        if let Some(main) = containers(&mut pod).find(|it| it["name"] == K::CONTAINER) {
            let ports = list(&mut main["ports"]);
            if !ports.iter().any(|port| port["name"] == K::PORT_NAME) {
                ports.push(json!({"name": K::PORT_NAME, "containerPort": K::PORT}));
            }
        }
        self.join_gang(&mut pod);
        pod
    }

    pub(crate) fn pod(&self, replica: Replica) -> Value {
        let mut pod = self.plain_pod(replica);
        K::decorate_pod(self.job, replica, &mut pod, self.config);
        pod
    }

    /// The template's keys come first, then the job's annotations, its labels and its policy.
    fn inherit_keys(&self, meta: &mut Value) {
        let job = self.job;
        let queue = &job.spec.run_policy().scheduling_policy.queue;
        let mut offered = Vec::from_iter((!queue.is_empty()).then_some((keys::QUEUE, &**queue)));
        offered.extend(Keys::written(job.meta).map(|(_, key, value)| (key, value)));
        let flags = (job.meta.annotations.as_ref()).and_then(|all| all.get(SLURM_FLAGS));
        offered.extend(flags.map(|flags| (SLURM_FLAGS, &**flags)));
        for (key, value) in offered.into_iter().rev() {
            if key != keys::MIN_AVAILABLE && meta["labels"].get(key).is_none() {
                fill(&mut meta["annotations"][key], value.into());
            }
        }
    }

    pub(crate) fn service(&self, replica: Replica) -> Value {
        let meta = self.replica_metadata(replica);
        let mut ports = vec![json!({"name": K::PORT_NAME, "port": replica.role.port})];
        let mut taken = vec![(replica.role.port, "TCP")];
        let main = replica.role.pod.containers.iter();
        let main = main.filter(|container| container.name == K::CONTAINER);
        for port in main.flat_map(|container| container.ports.iter().flatten()) {
            let (number, protocol) = (port.container_port, port.protocol.as_deref());
            let protocol = protocol.unwrap_or("TCP");
            if port.name.as_deref() != Some(K::PORT_NAME) && !taken.contains(&(number, protocol)) {
                // A Service of several ports must name each.
                let made_up = || format!("{}-{number}", protocol.to_lowercase());
                let name = port.name.clone().unwrap_or_else(made_up);
                ports.push(json!({"name": name, "port": number, "protocol": protocol}));
                taken.push((number, protocol));
            }
        }
        let mut service = json!({
            "apiVersion": "v1", "kind": "Service", "metadata": meta,
            "spec": {"clusterIP": "None", "selector": meta["labels"], "ports": ports},
        });
        K::decorate_service(self.job, replica, &mut service);
        service
    }
}

fn fill(place: &mut Value, value: Value) {
    if place.is_null() {
        *place = value;
    }
}

/// The list at `place`, which is made if there is none.
pub(crate) fn list(place: &mut Value) -> &mut Vec<Value> {
    match place {
        Value::Array(items) => items,
        other => {
            *other = json!([]);
            list(other)
        }
    }
}

pub(crate) fn containers(pod: &mut Value) -> impl Iterator<Item = &mut Value> {
    list(&mut pod["spec"]["containers"]).iter_mut()
}

/// Replaces any variables of the same names. Ours go first, so that the user's can refer to them.
pub(crate) fn set_env(container: &mut Value, ours: &[(&str, String)]) {
    let env = list(&mut container["env"]);
    env.retain(|own| ours.iter().all(|(name, _)| own["name"] != *name));
    let ours = ours.iter();
    env.splice(
        ..0,
        ours.map(|(name, value)| json!({"name": name, "value": value})),
    );
}
