//! One object of a submission, read from JSON or YAML.

use serde_json::{Map, Value};
use sluice_model::{Labels, WorkloadKind};
use tonic::Status;

use super::{MOST_BYTES, TOO_LARGE};
use crate::api::errors::invalid;

/// One object, with its metadata taken out.
pub(super) struct Part {
    pub(super) role: String,
    pub(super) count: u32,
    pub(super) object: Map<String, Value>,
    pub(super) labels: Labels,
    pub(super) annotations: Labels,
}

impl Part {
    /// Also returns the rest of its metadata.
    pub(super) fn read(text: &str, field: &str) -> Result<(Self, Map<String, Value>), Status> {
        if text.len() > MOST_BYTES {
            return Err(invalid(field, TOO_LARGE));
        }
        let Value::Object(mut object) = parse(text).map_err(|why| invalid(field, why))? else {
            return Err(invalid(
                field,
                "must be an object, with `spec` and perhaps `metadata`",
            ));
        };
        object.remove("status");
        let mut meta = match object.remove("metadata") {
            Some(Value::Object(meta)) => meta,
            None | Some(Value::Null) => Map::new(),
            Some(_) => {
                return Err(invalid(
                    format_args!("{field}.metadata"),
                    "must be an object",
                ));
            }
        };
        let mut strings = |key| strings(meta.remove(key), &format!("{field}.metadata.{key}"));
        let (labels, annotations) = (strings("labels")?, strings("annotations")?);
        Ok((
            Self {
                role: String::new(),
                count: 1,
                object,
                labels,
                annotations,
            },
            meta,
        ))
    }

    pub(super) fn kind(&self, field: &str) -> Result<WorkloadKind, Status> {
        let text = |key| self.object.get(key).and_then(Value::as_str);
        let version = |right| {
            invalid(
                format_args!("{field}.apiVersion"),
                format_args!("must be {right}"),
            )
        };
        match (text("apiVersion"), text("kind")) {
            (Some("v1"), Some("Pod")) => Ok(WorkloadKind::Pod),
            (Some("batch/v1"), Some("Job")) => Ok(WorkloadKind::Suspendable),
            (_, Some("Pod")) => Err(version("v1")),
            (_, Some("Job")) => Err(version("batch/v1")),
            _ => Err(invalid(
                format_args!("{field}.kind"),
                "must be Pod or Job; send each item of a List by itself, and create anything else with kubectl",
            )),
        }
    }

    /// A Job's are its own over its template's, since Kubernetes fills the one from the other.
    pub(super) fn selectable_labels(&self) -> Labels {
        let template = self
            .object
            .get("spec")
            .and_then(|spec| spec.pointer("/template/metadata/labels"));
        let mut labels = strings(template.cloned(), "").unwrap_or_default();
        labels.extend(self.labels.clone());
        labels
    }
}

fn strings(map: Option<Value>, field: &str) -> Result<Labels, Status> {
    let map = match map {
        Some(Value::Object(map)) => map,
        None | Some(Value::Null) => Map::new(),
        Some(_) => return Err(invalid(field, "must map keys to strings")),
    };
    let string = |(key, value)| match value {
        Value::String(value) => Ok((key, value)),
        Value::Null => Ok((key, String::new())),
        _ => Err(invalid(
            format_args!("{field}[{key}]"),
            "must be a string: put the value in quotes",
        )),
    };
    map.into_iter().map(string).collect()
}

/// As kubectl does, it takes `0644` for an octal number.
pub(super) fn parse(text: &str) -> Result<Value, String> {
    let text = text.trim_start_matches('\u{feff}');
    if let Ok(json) = serde_json::from_str(text) {
        return Ok(json);
    }
    let options = serde_saphyr::options! { with_snippet: false, legacy_octal_numbers: true };
    let mut documents: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| {
            let problem = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            format!("is neither JSON nor YAML: {problem}")
        })?;
    documents.retain(|document| !document.is_null());
    match (documents.pop(), documents.len()) {
        (Some(document), 0) => Ok(document),
        (None, _) => Err("is empty".into()),
        _ => Err("has several documents; send each as its own submission of a batch".into()),
    }
}
