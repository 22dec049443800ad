//! A container's environment, and the downward API.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, EnvVarSource, ResourceFieldSelector};
use serde_json::Value as Json;
use sluice_model::ResourceName;
use sluice_proto::internal::{AddressField, EnvEntry, env_entry::Value};
use sluice_workloads::{text, thousandths};

use super::{Halt, Kind, Resolver, Want, amount, missing, unsupported};

fn literal(name: String, value: impl Into<Vec<u8>>) -> EnvEntry {
    let value = Some(Value::Literal(value.into()));
    EnvEntry { name, value }
}

impl Resolver<'_> {
    /// Later entries win: services, then `envFrom`, then `env`.
    pub(super) fn environment(&self, container: &Container) -> Result<Vec<EnvEntry>, Halt> {
        let mut entries = self.service_variables()?;
        for source in container.env_from.iter().flatten() {
            let maps = source.config_map_ref.iter();
            let maps = maps.map(|map| (Kind::ConfigMap, &map.name, map.optional));
            let secrets = source.secret_ref.iter();
            let secrets = secrets.map(|secret| (Kind::Secret, &secret.name, secret.optional));
            let prefix = source.prefix.as_deref().unwrap_or_default();
            for (kind, name, optional) in maps.chain(secrets) {
                let data = self
                    .variables(kind, name, optional == Some(true))?
                    .into_iter();
                entries.extend(data.map(|(key, value)| literal(format!("{prefix}{key}"), value)));
            }
        }
        for variable in container.env.iter().flatten() {
            let value = match &variable.value_from {
                Some(source) => self.value_from(source, container)?,
                None => Some(Value::Expandable(text(&variable.value))),
            };
            let name = variable.name.clone();
            entries.extend(value.is_some().then_some(EnvEntry { name, value }));
        }
        Ok(entries)
    }

    /// A ConfigMap's `binaryData` is for volumes only.
    fn variables(
        &self,
        kind: Kind,
        name: &str,
        optional: bool,
    ) -> Result<BTreeMap<&str, Vec<u8>>, Halt> {
        let mut data = self.objects.data(kind, name, optional)?;
        let object = self.objects.get(kind, name)?;
        data.retain(|key, _| object["data"].get(key).is_some());
        Ok(data)
    }

    /// Absent for an optional key that does not exist.
    fn value_from(
        &self,
        source: &EnvVarSource,
        container: &Container,
    ) -> Result<Option<Value>, Halt> {
        let key = |kind: Kind, name: &str, key: &str, optional: Option<bool>| {
            let optional = optional == Some(true);
            match self.variables(kind, name, optional)?.remove(key) {
                None if !optional => Err(missing_key(kind, name, key)),
                value => Ok(value.map(Value::Literal)),
            }
        };
        if let Some(at) = &source.config_map_key_ref {
            return key(Kind::ConfigMap, &at.name, &at.key, at.optional);
        }
        if let Some(at) = &source.secret_key_ref {
            return key(Kind::Secret, &at.name, &at.key, at.optional);
        }
        let path = source.field_ref.as_ref().map(|at| at.field_path.as_str());
        Ok(Some(match (path, &source.resource_field_ref) {
            (Some("status.podIP" | "status.podIPs"), _) => {
                Value::Address(AddressField::PodIp.into())
            }
            (Some("status.hostIP" | "status.hostIPs"), _) => {
                Value::Address(AddressField::HostIp.into())
            }
            (Some(path), _) => Value::Literal(self.field(path)?.into()),
            (None, Some(at)) => Value::Literal(self.resource_field(at, Some(container))?.into()),
            (None, None) => return Err(unsupported("env.valueFrom.fileKeyRef")),
        }))
    }

    pub(super) fn field(&self, path: &str) -> Result<String, Halt> {
        let meta = &self.pod.metadata;
        let (base, key) = match path.strip_suffix("']").and_then(|p| p.split_once("['")) {
            Some((base, key)) => (base, Some(key)),
            None => (path, None),
        };
        let map = match base {
            "metadata.name" => return Ok(text(&meta.name)),
            "metadata.namespace" => return Ok(text(&meta.namespace)),
            "metadata.uid" => return Ok(text(&meta.uid)),
            "spec.nodeName" => return Ok(text(&self.spec.node_name)),
            "spec.serviceAccountName" => return Ok(self.account().into()),
            "metadata.labels" => &meta.labels,
            "metadata.annotations" => &meta.annotations,
            _ => return Err(unsupported(format_args!("the fieldPath {path}"))),
        };
        let mut entries = map.iter().flatten();
        Ok(match key {
            Some(key) => {
                (entries.find(|(name, _)| *name == key)).map_or_else(String::new, |e| e.1.clone())
            }
            None => {
                let lines =
                    entries.map(|(key, value)| format!("{key}={}", Json::from(value.as_str())));
                lines.collect::<Vec<_>>().join("\n")
            }
        })
    }

    pub(super) fn resource_field(
        &self,
        at: &ResourceFieldSelector,
        own: Option<&Container>,
    ) -> Result<String, Halt> {
        let refused = || unsupported(format_args!("the resourceFieldRef {}", at.resource));
        let container = match at.container_name.as_ref().filter(|name| !name.is_empty()) {
            Some(name) => self.all_containers().find(|c| c.name == *name),
            None => own,
        };
        let resources = container.ok_or_else(refused)?.resources.as_ref();
        let thousandths_of_it = match at.resource.split_once('.').ok_or_else(refused)? {
            ("requests", name) => {
                amount(resources.and_then(|r| r.requests.as_ref()), name).unwrap_or(0)
            }
            (_, name) => {
                let node = u128::from(self.largest_node.amounts.get(name).copied().unwrap_or(0));
                let node = if name == ResourceName::CPU {
                    node
                } else {
                    node * 1000
                };
                let limit = amount(resources.and_then(|r| r.limits.as_ref()), name);
                limit.filter(|limit| *limit > 0).unwrap_or(node)
            }
        };
        let divisor = at.divisor.as_ref().and_then(thousandths).filter(|n| *n > 0);
        Ok(thousandths_of_it
            .div_ceil(divisor.unwrap_or(1000))
            .to_string())
    }

    fn service_variables(&self) -> Result<Vec<EnvEntry>, Halt> {
        let mut services = vec![self.objects.get(Kind::DefaultService, "kubernetes")?];
        if self.spec.enable_service_links != Some(false) {
            let listed = &self.objects.wanted(Want::Services)?["items"];
            services.extend(listed.as_array().into_iter().flatten());
        }
        let variables: BTreeMap<_, _> = services.into_iter().filter_map(links).flatten().collect();
        Ok(variables
            .into_iter()
            .map(|(name, value)| literal(name, value))
            .collect())
    }
}

pub(super) fn missing_key(kind: Kind, name: &str, key: &str) -> Halt {
    missing(format!("{} {name} has no key {key}", kind.as_str()))
}

/// The variables of a Service that has a cluster address.
fn links(service: &Json) -> Option<Vec<(String, String)>> {
    let shout = |name: &str| name.to_uppercase().replace('-', "_");
    let prefix = shout(service["metadata"]["name"].as_str()?);
    let ip: std::net::IpAddr = service["spec"]["clusterIP"].as_str()?.parse().ok()?;
    let mut variables = vec![(format!("{prefix}_SERVICE_HOST"), ip.to_string())];
    for (place, port) in service["spec"]["ports"].as_array()?.iter().enumerate() {
        let number = u16::try_from(port["port"].as_u64()?).ok()?;
        let protocol = port["protocol"].as_str().unwrap_or("TCP").to_lowercase();
        let url = format!("{protocol}://{}", std::net::SocketAddr::new(ip, number));
        if place == 0 {
            variables.push((format!("{prefix}_SERVICE_PORT"), number.to_string()));
            variables.push((format!("{prefix}_PORT"), url.clone()));
        }
        if let Some(name) = port["name"].as_str() {
            variables.push((
                format!("{prefix}_SERVICE_PORT_{}", shout(name)),
                number.to_string(),
            ));
        }
        let link = format!("{prefix}_PORT_{number}_{}", shout(&protocol));
        variables.extend([
            (format!("{link}_PROTO"), protocol),
            (format!("{link}_PORT"), number.to_string()),
            (format!("{link}_ADDR"), ip.to_string()),
            (link, url),
        ]);
    }
    Some(variables)
}
