//! The objects that a manifest makes. They stay JSON, so that the API server sees every field as it
//! was written. Whatever has the wrong type is left alone, for the API server to refuse.

use std::time::Duration;

use serde_json::{Map, Value, json};
use sluice_model::{AttemptToken, JobId, Trace, WorkloadKind};
use sluice_proto::internal;
use sluice_workloads::{
    attempt_token_text,
    keys::{self, SuspendMark},
};

/// That of a host's name, and of a Job's, which becomes a label.
const LONGEST_LABEL: usize = 63;

/// A manifest that was copied from a live object has these, which are Sluice's alone to write.
const STALE_MARKS: [&str; 9] = [
    keys::ATTEMPT_TOKEN,
    keys::SUBMITTER,
    keys::SUSPENSION,
    keys::PIN,
    keys::JOB_ID,
    keys::ROLE,
    keys::SLURM_JOB_ID,
    keys::SLURM_NODE,
    keys::SLURM_POOL,
];

type Object = Map<String, Value>;

/// One object, or one role's pods.
pub(super) struct Part {
    role: String,
    pub(super) count: u32,
    pub(super) written: Value,
}

/// What sets one creation of a manifest apart from another.
pub(super) struct Stamp {
    pub(super) attempt_token: AttemptToken,
    pub(super) job_id: JobId,
    pub(super) submitter: Option<String>,
    pub(super) array_index: Option<u32>,
    pub(super) trace: Option<Trace>,
    pub(super) keep_finished: Duration,
}

pub(super) struct Work {
    pub(super) kind: WorkloadKind,
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) parts: Vec<Part>,
    pub(super) stamp: Stamp,
}

impl Work {
    /// The error is the sender's mistake, not its user's.
    pub(super) fn read(
        namespace: String,
        name: String,
        manifest: Option<internal::Manifest>,
        stamp: Stamp,
    ) -> Result<Self, &'static str> {
        let manifest = manifest.ok_or("the manifest is missing")?;
        let kind = match (manifest.kind(), manifest.parts.len()) {
            (internal::WorkloadKind::Pod, 1) => WorkloadKind::Pod,
            (internal::WorkloadKind::Suspendable, 1) => WorkloadKind::Suspendable,
            (internal::WorkloadKind::Group, 1..) => WorkloadKind::Group,
            _ => return Err("a manifest is one Pod, one Job, or a gang of one or more roles"),
        };
        let part = |part: internal::ManifestPart| {
            let written = serde_json::from_str(&part.json).map(Value::Object);
            Ok(Part {
                role: part.role,
                count: match kind {
                    WorkloadKind::Group => part.count.max(1),
                    _ => 1,
                },
                written: written.map_err(|_| "a part of the manifest is not a JSON object")?,
            })
        };
        let parts = manifest.parts.into_iter().map(part);
        Ok(Self {
            kind,
            namespace,
            name,
            parts: parts.collect::<Result<_, &str>>()?,
            stamp,
        })
    }

    /// What leads from a part to the `metadata` and `spec` of its pods.
    pub(super) fn pod_path(&self) -> &'static str {
        match self.kind {
            WorkloadKind::Suspendable => "spec.template.",
            _ => "",
        }
    }

    pub(super) fn pod_of<'a>(&self, object: &'a Value) -> &'a Value {
        match self.kind {
            WorkloadKind::Suspendable => &object["spec"]["template"],
            _ => object,
        }
    }

    pub(super) fn names_a_node(&self, part: &Part) -> bool {
        is_set(&self.pod_of(&part.written)["spec"]["nodeName"])
    }

    /// The name that an object should have, and the one for when something else has that.
    pub(super) fn names(&self, part: &Part, index: u32) -> [String; 2] {
        let name = self.plain_name(part, index);
        let suffix = format!(
            "-{}-{}",
            self.stamp.job_id, self.stamp.attempt_token.attempt.0
        );
        let room = match self.kind {
            WorkloadKind::Suspendable => {
                longest_job_name(&part.written).saturating_sub(suffix.len())
            }
            _ => name.len(),
        };
        let stem = name[..name.floor_char_boundary(room)].trim_end_matches(['-', '.']);
        let fallback = format!("{stem}{suffix}");
        [name, fallback]
    }

    fn plain_name(&self, part: &Part, index: u32) -> String {
        match self.kind {
            WorkloadKind::Group => format!("{}-{}-{index}", self.name, part.role),
            _ => self.name.clone(),
        }
    }

    /// What goes first in the `env` of every container.
    pub(super) fn env(&self, part: &Part, index: u32) -> Vec<Value> {
        let in_gang = self.kind == WorkloadKind::Group;
        let array_index = self.stamp.array_index.map(|index| index.to_string());
        let all = [
            ("SLUICE_JOB_ID", Some(self.stamp.job_id.to_string())),
            ("SLUICE_JOB_NAME", Some(self.name.clone())),
            ("SLUICE_ARRAY_INDEX", array_index),
            ("SLUICE_ROLE", in_gang.then(|| part.role.clone())),
            ("SLUICE_ROLE_INDEX", in_gang.then(|| index.to_string())),
        ];
        let entry = |(name, value): (&str, Option<_>)| Some(json!({"name": name, "value": value?}));
        all.into_iter().filter_map(entry).collect()
    }

    pub(super) fn render(&self, part: &Part, index: u32, name: &str) -> Value {
        let (version, kind) = match self.kind {
            WorkloadKind::Suspendable => ("batch/v1", "Job"),
            _ => ("v1", "Pod"),
        };
        let mut object = part.written.as_object().cloned().unwrap_or_default();
        let written = &part.written["metadata"];
        let metadata = json!({
            "name": name,
            "namespace": self.namespace,
            "labels": written["labels"],
            "annotations": written["annotations"],
            "finalizers": [keys::RESULT],
        });
        object.insert("apiVersion".into(), version.into());
        object.insert("kind".into(), kind.into());
        object.insert("metadata".into(), metadata);
        object.remove("status");
        match self.kind {
            WorkloadKind::Suspendable => self.fill_job(&mut object, part),
            _ => self.fill_pod(&mut object, part, index),
        }
        let stamp = &self.stamp;
        let marks = [
            (
                keys::ATTEMPT_TOKEN,
                Some(attempt_token_text(&stamp.attempt_token)),
            ),
            (keys::SUBMITTER, stamp.submitter.clone()),
            (keys::TRACE, stamp.trace.map(|trace| trace.to_string())),
        ];
        for (key, value) in marks {
            value.inspect(|value| mark(&mut object, "annotations", key, value));
        }
        object.into()
    }

    fn fill_job(&self, job: &mut Object, part: &Part) {
        // Kubernetes does this for a Job that has no labels, which ours would prevent.
        if let Some(labels) = at(job, &["metadata", "labels"]).filter(|it| it.is_empty())
            && let Some(inner) = self.pod_of(&part.written)["metadata"]["labels"].as_object()
        {
            labels.clone_from(inner);
        }
        self.relabel(job);
        let waiting = SuspendMark::Queue.as_str();
        mark(job, "annotations", keys::SUSPENSION, waiting);
        let Some(spec) = at(job, &["spec"]) else {
            return;
        };
        if spec
            .get("suspend")
            .is_none_or(|it| it.is_null() || it.is_boolean())
        {
            spec.insert("suspend".into(), true.into());
        }
        let keep = i32::try_from(self.stamp.keep_finished.as_secs()).unwrap_or(i32::MAX);
        default(spec, "ttlSecondsAfterFinished", keep.into());
        if let Some(template) = at(spec, &["template"]) {
            self.fill_pod(template, part, 0);
        }
    }

    fn fill_pod(&self, pod: &mut Object, part: &Part, index: u32) {
        self.relabel(pod);
        if self.kind == WorkloadKind::Group {
            let AttemptToken { token, attempt } = &self.stamp.attempt_token;
            let group = format!("{token}-{}", attempt.0);
            let size: u64 = self.parts.iter().map(|part| u64::from(part.count)).sum();
            mark(pod, "labels", keys::ROLE, &part.role);
            mark(pod, "annotations", keys::GROUP, &group);
            mark(pod, "annotations", keys::GROUP_SIZE, &size.to_string());
        }
        let Some(spec) = at(pod, &["spec"]) else {
            return;
        };
        spec.insert("schedulerName".into(), keys::SCHEDULER_NAME.into());
        default(spec, "restartPolicy", "Never".into());
        let host = self.plain_name(part, index);
        if self.kind == WorkloadKind::Group && is_dns_label(&host) {
            default(spec, "hostname", host.into());
        }
        let ours = self.env(part, index);
        for list in ["initContainers", "containers"] {
            let containers = spec.get_mut(list).and_then(Value::as_array_mut);
            let containers = containers.into_iter().flatten();
            for container in containers.filter_map(Value::as_object_mut) {
                default(container, "env", json!([]));
                if let Some(Value::Array(env)) = container.get_mut("env") {
                    env.splice(..0, ours.iter().cloned());
                }
            }
        }
    }

    fn relabel(&self, object: &mut Object) {
        for place in ["labels", "annotations"] {
            if let Some(entries) = at(object, &["metadata", place]) {
                entries.retain(|key, _| !STALE_MARKS.contains(&key.as_str()));
            }
        }
        let id = self.stamp.job_id.to_string();
        mark(object, "labels", keys::JOB_ID, &id);
    }
}

/// The pods of an indexed Job have NAME-INDEX as their host's name.
fn longest_job_name(job: &Value) -> usize {
    let spec = &job["spec"];
    let last = spec["completions"].as_u64().unwrap_or(1).saturating_sub(1);
    match spec["completionMode"] == "Indexed" {
        true => LONGEST_LABEL - format!("-{last}").len(),
        false => LONGEST_LABEL,
    }
}

pub(super) fn is_dns_label(text: &str) -> bool {
    let is_legal = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=LONGEST_LABEL).contains(&text.len())
        && text.chars().all(is_legal)
        && text.trim_matches('-') == text
}

/// To Kubernetes, an empty string is no value.
pub(super) fn is_set(value: &Value) -> bool {
    !value.is_null() && value != ""
}

fn default(object: &mut Object, field: &str, value: Value) {
    if !object.get(field).is_some_and(is_set) {
        object.insert(field.into(), value);
    }
}

/// The object at a path, made if it is missing. Absent if something else is there.
fn at<'a>(object: &'a mut Object, path: &[&str]) -> Option<&'a mut Object> {
    path.iter().try_fold(object, |object, field| {
        let child = object.entry(*field).or_insert(Value::Null);
        if child.is_null() {
            *child = json!({});
        }
        child.as_object_mut()
    })
}

fn mark(object: &mut Object, place: &str, key: &str, value: &str) {
    if let Some(entries) = at(object, &["metadata", place]) {
        entries.insert(key.into(), value.into());
    }
}
