//! A job that has been read and found valid.

use std::{fmt, time::Duration};

use k8s_openapi::{
    api::core::v1::{PodSpec, PodTemplateSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::api::DynamicObject;
use serde::de::DeserializeOwned;
use serde_json::Value;
use sluice_workloads::keys::Keys;

use crate::{
    kinds::Kind,
    spec::{ReplicaSpec, Restart},
};

const MOST_REPLICAS: u32 = 10_000;
/// Of a Service, and of a label's value.
pub(crate) const LONGEST_NAME: usize = 63;

/// Why a job can never run. It begins with the path of the field.
#[derive(Debug)]
pub(crate) struct Invalid(pub(crate) String);

impl Invalid {
    pub(crate) fn at(path: impl fmt::Display, problem: impl fmt::Display) -> Self {
        Self(format!("{path}: {problem}"))
    }
}

pub(crate) struct Job<'a, K> {
    pub(crate) meta: &'a ObjectMeta,
    pub(crate) name: &'a str,
    pub(crate) namespace: &'a str,
    pub(crate) spec: K,
    pub(crate) keys: Keys,
    /// In the order of [`Kind::ROLES`].
    pub(crate) roles: Vec<Role>,
}

pub(crate) struct Role {
    /// As in [`Kind::ROLES`].
    pub(crate) name: &'static str,
    /// Of its replica spec.
    pub(crate) path: String,
    pub(crate) replicas: u32,
    pub(crate) restart: Restart,
    /// As written, with any fields that are newer than this build.
    pub(crate) template: Value,
    pub(crate) pod: PodSpec,
    /// The template's over the job's.
    pub(crate) keys: Keys,
    pub(crate) port: i32,
}

#[derive(Clone, Copy)]
pub(crate) struct Replica<'a> {
    pub(crate) role: &'a Role,
    pub(crate) index: u32,
}

impl<'a, K: Kind> Job<'a, K> {
    pub(crate) fn read(object: &'a DynamicObject) -> Result<Self, Invalid> {
        let meta = &object.metadata;
        let mut job = Self {
            meta,
            name: meta.name.as_deref().unwrap_or_default(),
            namespace: meta.namespace.as_deref().unwrap_or_default(),
            spec: parse("spec", &object.data["spec"])?,
            keys: keys("metadata", meta)?,
            roles: Vec::new(),
        };
        for (written, spec) in job.spec.replica_specs() {
            let role = Role::read::<K>(written, spec, &job.keys)?;
            if job.roles.iter().any(|other| other.name == role.name) {
                return Err(Invalid::at(role.path, "this role is given twice"));
            }
            job.roles.push(role);
        }
        (job.roles).sort_by_key(|role| K::ROLES.iter().position(|name| *name == role.name));
        job.check_size()?;
        job.check_name()?;
        K::check(&job)?;
        Ok(job)
    }

    fn check_size(&self) -> Result<(), Invalid> {
        match self.roles.iter().max_by_key(|role| role.replicas) {
            None => Err(Invalid::at(
                format_args!("spec.{}", K::REPLICA_SPECS),
                format_args!("give at least one of {}", K::ROLES.join(", ")),
            )),
            Some(largest) if self.size() > MOST_REPLICAS => Err(Invalid::at(
                format_args!("{}.replicas", largest.path),
                format_args!("a job may have at most {MOST_REPLICAS} replicas in all"),
            )),
            Some(_) => Ok(()),
        }
    }

    fn check_name(&self) -> Result<(), Invalid> {
        for role in &self.roles {
            let index = role.replicas.saturating_sub(1);
            let last = self.name_of(Replica { role, index });
            let is_label = last.starts_with(char::is_alphabetic) && !last.contains('.');
            if !is_label || last.len() > LONGEST_NAME {
                let problem = format!(
                    "{last} cannot name a Service, which must begin with a letter, have no dots \
                     and have at most {LONGEST_NAME} characters; rename the job"
                );
                return Err(Invalid::at("metadata.name", problem));
            }
        }
        Ok(())
    }

    /// Absent if it has no replicas.
    pub(crate) fn role(&self, name: &str) -> Option<&Role> {
        (self.roles.iter()).find(|role| role.name == name && role.replicas > 0)
    }

    pub(crate) fn replicas(&self) -> impl Iterator<Item = Replica<'_>> {
        self.roles.iter().flat_map(Role::each)
    }

    pub(crate) fn size(&self) -> u32 {
        let counts = self.roles.iter().map(|role| role.replicas);
        counts.fold(0, u32::saturating_add)
    }

    /// How many pods must start together.
    pub(crate) fn minimum(&self) -> u32 {
        let asked = self.spec.run_policy().scheduling_policy.min_available;
        let asked = asked.or(self.keys.min_available).unwrap_or(u32::MAX);
        asked.min(self.size()).max(1)
    }

    /// The longest `sluice.dev/duration` of its pods.
    pub(crate) fn duration(&self) -> Option<Duration> {
        self.roles.iter().filter_map(|it| it.keys.duration).max()
    }

    /// Of the replica's pod and Service.
    pub(crate) fn name_of(&self, replica: Replica) -> String {
        format!("{}-{}-{}", self.name, replica.role.label(), replica.index)
    }
}

impl Role {
    fn read<K: Kind>(written: &str, spec: &ReplicaSpec, outer: &Keys) -> Result<Self, Invalid> {
        let path = format!("spec.{}.{}", K::REPLICA_SPECS, written.escape_debug());
        let Some(name) = K::ROLES.iter().find(|it| it.eq_ignore_ascii_case(written)) else {
            let problem = format!("the roles of a {} are {}", K::NAME, K::ROLES.join(", "));
            return Err(Invalid::at(path, problem));
        };
        let template: PodTemplateSpec = parse(&format!("{path}.template"), &spec.template)?;
        let meta = template.metadata.unwrap_or_default();
        let pod = template.spec.unwrap_or_default();
        let Some(main) = pod.containers.iter().find(|it| it.name == K::CONTAINER) else {
            let problem = format!("one container must be named {}", K::CONTAINER);
            return Err(Invalid::at(path + ".template.spec.containers", problem));
        };
        let mut ports = main.ports.iter().flatten();
        let port = ports.find(|port| port.name.as_deref() == Some(K::PORT_NAME));
        Ok(Self {
            name,
            replicas: spec.replicas.unwrap_or(1),
            restart: match spec.restart_policy {
                Restart::Unset => K::RESTART,
                given => given,
            },
            template: spec.template.clone(),
            keys: keys(&format!("{path}.template.metadata"), &meta)?.or(outer),
            port: port.map_or(K::PORT, |port| port.container_port),
            pod,
            path,
        })
    }

    pub(crate) fn label(&self) -> String {
        self.name.to_lowercase()
    }

    pub(crate) fn first(&self) -> Replica<'_> {
        Replica {
            role: self,
            index: 0,
        }
    }

    pub(crate) fn each(&self) -> impl Iterator<Item = Replica<'_>> {
        (0..self.replicas).map(|index| Replica { role: self, index })
    }
}

fn parse<T: DeserializeOwned>(path: &str, value: &Value) -> Result<T, Invalid> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let inner = format!("{path}.{}", error.path());
        Invalid::at(inner.trim_end_matches('.'), error.inner())
    })
}

fn keys(path: &str, meta: &ObjectMeta) -> Result<Keys, Invalid> {
    Keys::read(meta).map_err(|bad| {
        let problems = bad.iter().map(|bad| format!("{path}.{}: {bad}", bad.place));
        Invalid(problems.collect::<Vec<_>>().join("; "))
    })
}
