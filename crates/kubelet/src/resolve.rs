//! Looks up all that a pod refers to, so that it runs without asking the cluster anything.
//!
//! Resolving is pure, and stops at the first object that has not been fetched. No problem ever
//! quotes a value: only the names of objects, keys and fields.

mod env;
mod objects;
mod probes;
mod recent;
#[cfg(test)]
mod tests;
mod volumes;

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::{
    ByteString,
    api::core::v1::{Container, Pod, PodSpec},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{Client, ResourceExt};
use serde_json::Value;
use sluice_model::{PodUid, Reason, ReasonCode, ResourceName, WorkloadKey, WorkloadKind};
use sluice_proto::internal::{
    self, Partition, PodContainer, PodMount, PodRequest, PullCredential, PullPolicy, ResolvedPod,
    RestartPolicy, SubmitRequest,
};
use sluice_workloads::{
    COMPLETION_INDEX, DEFAULT_GRACE_SECONDS, pod_request,
    slurm::{GPU, unsupported_fields},
    text, thousandths,
};
use xxhash_rust::xxh3::xxh3_128;

pub(super) use self::recent::RecentReads;
use self::{
    objects::{Kind, Objects, Want},
    volumes::Volumes,
};
use super::ordered::Ordered;
use crate::Settings;

const FLAGS: &str = "slurm.hpk.io/flags";

/// Why a pod is not submitted.
#[derive(Clone, Debug)]
pub(super) enum Problem {
    Waits(Reason),
    Refused(Reason),
}

#[derive(Debug)]
enum Halt {
    Fetch(Want),
    Problem(Problem),
}

fn missing(message: String) -> Halt {
    Halt::Problem(Problem::Waits(Reason::new(
        ReasonCode::ObjectMissing,
        message,
    )))
}

fn unsupported(what: impl std::fmt::Display) -> Halt {
    let message = format!("not supported on Slurm: {what}");
    Halt::Problem(Problem::Refused(Reason::new(
        ReasonCode::Unsupported,
        message,
    )))
}

/// The seconds between TERM and KILL: its deletion's, or else its own.
pub(super) fn grace_of(pod: &Pod) -> u32 {
    let own = || pod.spec.as_ref()?.termination_grace_period_seconds;
    let seconds = pod.metadata.deletion_grace_period_seconds.or_else(own);
    u32::try_from(seconds.unwrap_or(DEFAULT_GRACE_SECONDS).max(0)).unwrap_or(u32::MAX)
}

/// `pods` are the launch's, in the order of their slots.
pub(super) async fn launch(
    client: &Client,
    recent: &RecentReads,
    settings: &Settings,
    ordered: &Ordered,
    pods: &[Arc<Pod>],
    partition: &Partition,
) -> Result<SubmitRequest, Vec<(PodUid, Problem)>> {
    let (key, launch) = (&ordered.key, &ordered.launch);
    let token_life = settings
        .token_lifetime
        .saturating_add(launch.limit.unwrap_or_default());
    let flags = pods.iter().find_map(|pod| pod.annotations().get(FLAGS));
    let largest = partition.largest_node.clone().unwrap_or_default();
    let mut objects = Objects::default();
    let (mut resolved, mut problems) = (Vec::new(), Vec::new());
    for (slot, pod) in launch.pods.keys().zip(pods) {
        let outcome = loop {
            let attempt = if ordered.requires_topology {
                Err(unsupported(sluice_workloads::keys::TOPOLOGY_REQUIRED))
            } else if pod
                .annotations()
                .get(FLAGS)
                .is_some_and(|own| Some(own) != flags)
            {
                Err(unsupported(format_args!(
                    "{FLAGS} that differ within a gang"
                )))
            } else {
                resolve(pod, key, *slot, &largest, &objects)
            };
            match attempt {
                Ok(pod) => break Ok(pod),
                Err(Halt::Problem(problem)) => break Err(problem),
                Err(Halt::Fetch(want)) => {
                    let fetch = objects::fetch(client, &want, pod, token_life);
                    match recent
                        .get_or(&want, pod, sluice_runtime::now(), fetch)
                        .await
                    {
                        Ok(object) => objects.0.insert(want, object),
                        Err(problem) => return Err(vec![(text(&pod.metadata.uid), problem)]),
                    };
                }
            }
        };
        match outcome {
            Ok(pod) => resolved.push(pod),
            Err(problem) => problems.push((text(&pod.metadata.uid), problem)),
        }
    }
    if !problems.is_empty() {
        return Err(problems);
    }
    Ok(SubmitRequest {
        name: launch.name.to_string(),
        partition: partition.name.clone(),
        namespace: key.namespace.to_string(),
        time_limit_seconds: launch.limit.map(|limit| limit.as_secs().max(1)),
        flags: flags.cloned().unwrap_or_default(),
        pods: resolved,
        priority: launch.priority,
        job_id: launch.job.0,
    })
}

/// A pod, and all that it may refer to.
struct Resolver<'a> {
    pod: &'a Pod,
    spec: &'a PodSpec,
    /// What stands in for a limit that a container does not state.
    largest_node: &'a internal::Resources,
    objects: &'a Objects,
}

fn resolve(
    pod: &Pod,
    key: &WorkloadKey,
    slot: u32,
    largest_node: &internal::Resources,
    objects: &Objects,
) -> Result<ResolvedPod, Halt> {
    let spec = pod
        .spec
        .as_ref()
        .ok_or_else(|| unsupported("a pod without a spec"))?;
    let refused = unsupported_fields(spec);
    if !refused.is_empty() {
        return Err(unsupported(refused.join(", ")));
    }
    let resolver = Resolver {
        pod,
        spec,
        largest_node,
        objects,
    };
    let containers = |specs: &[Container]| -> Result<Vec<_>, Halt> {
        specs.iter().map(|spec| resolver.container(spec)).collect()
    };
    let volumes = spec.volumes.iter().flatten();
    let index = pod.annotations().get(COMPLETION_INDEX);
    let request = pod_request(spec);
    Ok(ResolvedPod {
        uid: text(&pod.metadata.uid),
        namespace: key.namespace.to_string(),
        name: pod.name_any(),
        hostname: text(&spec.hostname),
        aliases: aliases(spec, key.namespace.as_str()),
        index: index.and_then(|index| index.parse().ok()).unwrap_or(slot),
        restart_policy: match spec.restart_policy.as_deref() {
            Some("Never") => RestartPolicy::Never,
            Some("OnFailure") => RestartPolicy::OnFailure,
            _ => RestartPolicy::Always,
        }
        .into(),
        grace_period_seconds: grace_of(pod),
        init_containers: containers(spec.init_containers.as_deref().unwrap_or_default())?,
        containers: containers(&spec.containers)?,
        volumes: volumes
            .map(|v| Volumes(&resolver).resolve(v))
            .collect::<Result<_, _>>()?,
        pull_credentials: resolver.pull_credentials()?,
        request: Some(PodRequest {
            cpu_millis: request.get(ResourceName::CPU),
            memory_bytes: request.get(ResourceName::MEMORY),
            gpus: request.get(GPU).try_into().unwrap_or(u32::MAX),
        }),
        workload_uid: match key.kind {
            // A group has only a name, which another namespace may use too.
            WorkloadKind::Group => {
                let hash = xxh3_128(format!("{}/{}", key.namespace, key.id).as_bytes());
                format!("group-{hash:032x}")
            }
            _ => key.id.to_string(),
        },
    })
}

/// The names that cluster DNS would give it.
fn aliases(spec: &PodSpec, namespace: &str) -> Vec<String> {
    let Some((host, domain)) = spec.hostname.as_ref().zip(spec.subdomain.as_ref()) else {
        return Vec::new();
    };
    let inside =
        ["", ".svc", ".svc.cluster.local"].map(|end| format!("{host}.{domain}.{namespace}{end}"));
    [format!("{host}.{domain}")]
        .into_iter()
        .chain(inside)
        .collect()
}

/// In thousandths of the resource's unit.
fn amount(list: Option<&BTreeMap<String, Quantity>>, name: &str) -> Option<u128> {
    thousandths(list?.get(name)?)
}

impl Resolver<'_> {
    fn container(&self, spec: &Container) -> Result<PodContainer, Halt> {
        let limits = spec.resources.as_ref().and_then(|r| r.limits.as_ref());
        let limit = |name, unit| {
            let units = amount(limits, name).unwrap_or(0).div_ceil(unit);
            u64::try_from(units).unwrap_or(u64::MAX)
        };
        let own = spec.security_context.clone().unwrap_or_default();
        let pods = self.spec.security_context.clone().unwrap_or_default();
        let id = |id: Option<i64>| id.and_then(|id| u32::try_from(id).ok());
        let capabilities = own.capabilities.unwrap_or_default();
        let seccomp = own.seccomp_profile.or(pods.seccomp_profile);
        let hooks = spec.lifecycle.clone().unwrap_or_default();
        let mounts = spec.volume_mounts.iter().flatten().map(|mount| PodMount {
            volume: mount.name.clone(),
            mount_path: mount.mount_path.clone(),
            sub_path: text(&mount.sub_path),
            sub_path_expr: text(&mount.sub_path_expr),
            read_only: mount.read_only == Some(true) || Volumes(self).is_read_only(&mount.name),
        });
        Ok(PodContainer {
            name: spec.name.clone(),
            image: text(&spec.image),
            pull_policy: match spec.image_pull_policy.as_deref() {
                Some("Always") => PullPolicy::Always,
                Some("Never") => PullPolicy::Never,
                _ => PullPolicy::IfNotPresent,
            }
            .into(),
            command: spec.command.clone().unwrap_or_default(),
            args: spec.args.clone().unwrap_or_default(),
            working_dir: text(&spec.working_dir),
            env: self.environment(spec)?,
            mounts: mounts.collect(),
            cpu_limit_millis: limit(ResourceName::CPU, 1),
            memory_limit_bytes: limit(ResourceName::MEMORY, 1000),
            run_as_user: id(own.run_as_user.or(pods.run_as_user)),
            run_as_group: id(own.run_as_group.or(pods.run_as_group)),
            run_as_non_root: own.run_as_non_root.or(pods.run_as_non_root) == Some(true),
            sidecar: spec.restart_policy.as_deref() == Some("Always"),
            gpus: limit(GPU, 1000).try_into().unwrap_or(u32::MAX),
            read_only_root: own.read_only_root_filesystem == Some(true),
            seccomp: seccomp.is_some_and(|profile| profile.type_ == "RuntimeDefault"),
            dropped_capabilities: capabilities.drop.unwrap_or_default(),
            added_capabilities: capabilities.add.unwrap_or_default(),
            startup_probe: probes::probe(spec, spec.startup_probe.as_ref())?,
            readiness_probe: probes::probe(spec, spec.readiness_probe.as_ref())?,
            liveness_probe: probes::probe(spec, spec.liveness_probe.as_ref())?,
            post_start: probes::hook(spec, hooks.post_start.as_ref())?,
            pre_stop: probes::hook(spec, hooks.pre_stop.as_ref())?,
        })
    }

    fn all_containers(&self) -> impl Iterator<Item = &Container> {
        (self.spec.init_containers.iter().flatten()).chain(&self.spec.containers)
    }

    fn account(&self) -> &str {
        self.spec
            .service_account_name
            .as_deref()
            .unwrap_or("default")
    }

    /// As for a kubelet, a pull secret that is missing or malformed is passed over.
    fn pull_credentials(&self) -> Result<Vec<PullCredential>, Halt> {
        let is_file = |c: &Container| c.image.iter().any(|image| image.starts_with('/'));
        if self.all_containers().all(is_file) {
            return Ok(Vec::new());
        }
        let account = self.objects.get(Kind::Account, self.account())?;
        let inherited = account["imagePullSecrets"].as_array().into_iter().flatten();
        let own = self.spec.image_pull_secrets.iter().flatten();
        let names = own.map(|secret| secret.name.as_str());
        let mut credentials = Vec::new();
        for name in names.chain(inherited.filter_map(|secret| secret["name"].as_str())) {
            let data = self.objects.data(Kind::Secret, name, true)?;
            let file = |key: &str| serde_json::from_slice::<Value>(data.get(key)?).ok();
            let logins = file(".dockerconfigjson").and_then(|file| file.get("auths").cloned());
            let logins = logins.or_else(|| file(".dockercfg")).unwrap_or_default();
            for login in logins
                .as_object()
                .into_iter()
                .flatten()
                .filter_map(credential)
            {
                if !credentials.contains(&login) {
                    credentials.push(login);
                }
            }
        }
        Ok(credentials)
    }
}

fn decoded(base64: &Value) -> Option<Vec<u8>> {
    let bytes: ByteString = serde_json::from_value(base64.clone()).ok()?;
    Some(bytes.0)
}

fn credential((registry, login): (&String, &Value)) -> Option<PullCredential> {
    let joined = decoded(&login["auth"]).and_then(|bytes| String::from_utf8(bytes).ok());
    let apart = || login["username"].as_str().zip(login["password"].as_str());
    let joined = joined.as_deref().and_then(|text| text.split_once(':'));
    let (username, password) = joined.or_else(apart)?;
    Some(PullCredential {
        registry: registry.clone(),
        username: username.into(),
        password: password.into(),
    })
}
