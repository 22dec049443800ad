//! A submission, read and checked as far as can be without the cluster.

mod part;

use std::collections::HashSet;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use sluice_model::{Labels, WorkloadKind};
use sluice_proto::{
    internal,
    v1::{self, submission::Work},
};
use tonic::Status;

use self::part::Part;
use super::{MOST_JOBS, Path};
use crate::api::errors::invalid;

const MOST_BYTES: usize = 1 << 20;
const TOO_LARGE: &str = "is more than 1 MiB; put large data in a ConfigMap or a volume";
/// Kubernetes' limit for a Job's name and for a host's.
const LONGEST_NAME: usize = 63;
const MOST_ROLES: usize = 64;
const MOST_GANG_PODS: u32 = 10_000;
const ARRAY_LABEL: &str = "sluice.dev/array";

pub(super) struct Draft {
    path: Path,
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) kind: WorkloadKind,
    pub(super) labels: Labels,
    pub(super) array_size: Option<u32>,
    pub(super) manifest: internal::Manifest,
    /// Equal for drafts that the cluster would treat alike.
    pub(super) trial_key: [u8; 32],
}

impl Draft {
    pub(super) fn read(submission: v1::Submission, path: Path) -> Result<Self, Status> {
        let bad = |field: &str, why: &str| invalid(format_args!("{path}.{field}"), why);
        let v1::Submission {
            mut namespace,
            mut name,
            work,
            mut labels,
            annotations,
            array_size,
        } = submission;
        let array_size = u32::try_from(array_size)
            .ok()
            .filter(|&size| size as usize <= MOST_JOBS);
        let array_size =
            array_size.ok_or_else(|| bad("array_size", &format!("must be 0 to {MOST_JOBS}")))?;
        let array_size = Some(array_size).filter(|&size| size > 0);
        let mut name_field = "name";
        let (kind, parts) = match work.ok_or_else(|| invalid(path, "give a manifest or a gang"))? {
            Work::Gang(gang) => (WorkloadKind::Group, roles(gang, path)?),
            Work::Manifest(text) => {
                let field = format!("{path}.manifest");
                let (part, meta) = Part::read(&text, &field)?;
                let written = |key: &str| {
                    meta.get(key)
                        .and_then(Value::as_str)
                        .filter(|it| !it.is_empty())
                };
                match written("namespace") {
                    Some(written) if namespace.is_empty() => namespace = written.into(),
                    Some(written) if written != namespace => {
                        let why = format!(
                            "is not {namespace:?}, which the request names; leave one of them out"
                        );
                        return Err(bad("manifest.metadata.namespace", &why));
                    }
                    _ => {}
                }
                if name.is_empty() {
                    name_field = "manifest.metadata.name";
                    let written = written("name")
                        .map(str::to_owned)
                        .or_else(|| written("generateName").map(generated));
                    name = written.unwrap_or_default();
                }
                (part.kind(&field)?, vec![part])
            }
        };
        if !is_name(&namespace, "-") {
            return Err(bad(
                "namespace",
                "must be 1 to 63 lower-case letters, digits and '-'",
            ));
        }
        let longest =
            array_size.map_or_else(|| name.clone(), |size| format!("{name}-{}", size - 1));
        if !is_name(&name, "-.") || longest.len() > LONGEST_NAME {
            let why = "must be 1 to 63 lower-case letters, digits, '-' and '.', an array's index included, \
                       beginning and ending with a letter or digit";
            return Err(bad(name_field, why));
        }
        labels.extend(array_size.map(|_| (ARRAY_LABEL.into(), name.clone())));
        // Before they are copied to every part.
        let added = labels.iter().chain(&annotations);
        let added: usize = added.map(|(key, value)| key.len() + value.len()).sum();
        if added.saturating_mul(parts.len()) > MOST_BYTES {
            return Err(invalid(path, TOO_LARGE));
        }

        let mut shared: Option<Labels> = None;
        let mut finish = |mut part: Part| {
            part.labels.extend(labels.clone());
            part.annotations.extend(annotations.clone());
            let shared = shared.get_or_insert_with(|| part.selectable_labels());
            shared.retain(|key, value| {
                kind != WorkloadKind::Group || part.labels.get(key) == Some(value)
            });
            part.object.insert(
                "metadata".into(),
                json!({"labels": part.labels, "annotations": part.annotations}),
            );
            internal::ManifestPart {
                role: part.role,
                count: part.count,
                json: Value::Object(part.object).to_string(),
            }
        };
        let manifest = internal::Manifest {
            kind: internal::WorkloadKind::from(kind).into(),
            parts: parts.into_iter().map(&mut finish).collect(),
        };
        if manifest
            .parts
            .iter()
            .map(|part| part.json.len())
            .sum::<usize>()
            > MOST_BYTES
        {
            return Err(invalid(path, TOO_LARGE));
        }
        let trial_key = trial_key(&namespace, &name, &manifest);
        Ok(Self {
            path,
            namespace,
            name,
            kind,
            labels: shared.unwrap_or_default(),
            array_size,
            manifest,
            trial_key,
        })
    }

    pub(super) fn jobs(&self) -> usize {
        self.array_size.map_or(1, |size| size as usize)
    }

    pub(super) fn first_name(&self) -> String {
        format!("{}{}", self.name, self.array_size.map_or("", |_| "-0"))
    }

    /// The path in the request of a field of one part, or of the part itself.
    pub(super) fn field(&self, part: u32, field: &str) -> String {
        let (path, dot) = (self.path, if field.is_empty() { "" } else { "." });
        match self.kind {
            WorkloadKind::Group => format!("{path}.gang.roles[{part}].template{dot}{field}"),
            _ => format!("{path}.manifest{dot}{field}"),
        }
    }

    pub(super) fn path(&self) -> Path {
        self.path
    }
}

/// A job's name bears on its shape only if a selector repeats it.
fn trial_key(namespace: &str, name: &str, manifest: &internal::Manifest) -> [u8; 32] {
    let internal::Manifest { kind, parts } = manifest;
    let mut hasher = Sha256::new_with_prefix(format!("{namespace} {kind} "));
    for internal::ManifestPart { role, count, json } in parts {
        let is_named = json.contains(&format!("\"{name}\""));
        let name = if is_named { name } else { "" };
        hasher.update(format!("{name} {role} {count} "));
        hasher.update(json);
    }
    hasher.finalize().into()
}

fn generated(prefix: &str) -> String {
    let prefix = &prefix[..prefix.floor_char_boundary(LONGEST_NAME - 11)];
    format!("{prefix}{:05x}", rand::random::<u32>() >> 12)
}

fn is_name(text: &str, signs: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_label = |label: &str| label.starts_with(plain) && label.ends_with(plain);
    text.len() <= LONGEST_NAME
        && text.chars().all(|c| plain(c) || signs.contains(c))
        && text.split('.').all(is_label)
}

fn roles(gang: v1::Gang, path: Path) -> Result<Vec<Part>, Status> {
    let bad_roles = || {
        let why =
            format!("must have 1 to {MOST_ROLES} roles, with at most {MOST_GANG_PODS} pods in all");
        invalid(format_args!("{path}.gang.roles"), why)
    };
    if !(1..=MOST_ROLES).contains(&gang.roles.len()) {
        return Err(bad_roles());
    }
    let (mut names, mut pods, mut parts) = (HashSet::new(), 0u32, Vec::new());
    for (index, role) in gang.roles.into_iter().enumerate() {
        let field = |name| format!("{path}.gang.roles[{index}].{name}");
        if !is_name(&role.name, "-") || !names.insert(role.name.clone()) {
            let why = "must be unique in its gang, and 1 to 63 lower-case letters, digits and '-'";
            return Err(invalid(field("name"), why));
        }
        let count = u32::try_from(role.count)
            .map_err(|_| invalid(field("count"), "must not be negative"))?;
        let (mut part, _) = Part::read(&role.template, &field("template"))?;
        part.object.entry("apiVersion").or_insert("v1".into());
        part.object.entry("kind").or_insert("Pod".into());
        if part.kind(&field("template")).ok() != Some(WorkloadKind::Pod) {
            return Err(invalid(
                field("template.kind"),
                "must be a v1 Pod, or left out",
            ));
        }
        (part.role, part.count) = (role.name, count.max(1));
        pods = pods.saturating_add(part.count);
        parts.push(part);
    }
    (pods <= MOST_GANG_PODS)
        .then_some(parts)
        .ok_or_else(bad_roles)
}

#[cfg(test)]
mod tests;
