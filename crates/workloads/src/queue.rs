//! The `Queue` resource: its `spec` in, and its `status` out.

mod object;

use std::{collections::BTreeMap, fmt, time::Duration};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::Value;
use sluice_model::{Amounts, QueueSpec, QueueStatus, Quota, Reason, ReasonCode, Resources, Scope};

pub use self::object::Queue;
use self::object::{
    NodeUsage, Quantities, Spec, Status, Summary, WrittenDuration, WrittenQuantity,
};
use crate::{
    json::as_text,
    keys::values,
    quantity::{round_down, thousandths},
};

pub const API_VERSION: &str = "sluice.dev/v1alpha1";
pub const KIND: &str = "Queue";

const MOST_WEIGHT: u32 = 1_000_000;

/// Every problem with a Queue, each beginning with the path of its field. Safe to show on a terminal.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BadQueue(Vec<String>);

impl fmt::Display for BadQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("; "))
    }
}

impl std::error::Error for BadQueue {}

/// Reads a whole manifest: its `metadata.name` and its `spec`.
pub fn read(manifest: &Value) -> Result<QueueSpec, BadQueue> {
    let name = manifest["metadata"]["name"].as_str().unwrap_or_default();
    read_spec(name, &manifest["spec"])
}

/// Reads the `spec` of the Queue with this name. It may be null.
pub fn read_spec(name: &str, spec: &Value) -> Result<QueueSpec, BadQueue> {
    let mut bad = BadQueue::default();
    let spec = match serde_path_to_error::deserialize::<_, Option<Spec>>(spec) {
        Ok(spec) => spec.unwrap_or_default(),
        Err(error) => {
            let path = format!("spec.{}", error.path());
            bad.note(path.trim_end_matches('.'), error.inner());
            return Err(bad);
        }
    };
    bad.check("metadata.name", values::queue(name));
    let queue = QueueSpec {
        fault: None,
        implicit: false,
        name: name.into(),
        parent: (spec.parent.as_deref()).and_then(|p| bad.check("spec.parent", values::queue(p))),
        weight: spec.weight.unwrap_or(1),
        quotas: bad.quotas(&spec),
        namespaces: (spec.namespaces)
            .map(|names| names.into_iter().map(|it| it.0.into()).collect()),
        default_duration: bad.duration("spec.defaultDuration", spec.default_duration),
        max_duration: bad.duration("spec.maxDuration", spec.max_duration),
        paused: spec.paused.unwrap_or(false),
    };
    if queue.parent.as_ref() == Some(&queue.name) {
        bad.note("spec.parent", "a queue cannot be its own parent");
    }
    if !(1..=MOST_WEIGHT).contains(&queue.weight) {
        bad.note("spec.weight", format!("must be from 1 to {MOST_WEIGHT}"));
    }
    if queue.max_duration.is_some() && queue.default_duration > queue.max_duration {
        bad.note("spec.defaultDuration", "must not exceed maxDuration");
    }
    if bad.0.is_empty() {
        Ok(queue)
    } else {
        Err(bad)
    }
}

/// As [`read_spec`], but a `spec` that cannot be read gives a queue with a fault. That keeps its
/// parent and its namespaces if it can, so that a typing error frees no namespace to run elsewhere.
pub fn read_spec_or_fault(name: &str, spec: &Value) -> QueueSpec {
    read_spec(name, spec).unwrap_or_else(|bad| {
        let parent = spec["parent"].as_str();
        let parent = parent.filter(|it| *it != name && values::queue(it).is_ok());
        let namespaces = spec["namespaces"].as_array().map(|names| {
            let names = names.iter().filter_map(Value::as_str);
            names.map(Into::into).collect()
        });
        let fault = Reason::new(ReasonCode::QueueInvalid, bad.to_string());
        QueueSpec {
            parent: parent.map(Into::into),
            namespaces,
            fault: Some(fault.message().into()),
            ..QueueSpec::named(name.into())
        }
    })
}

impl BadQueue {
    fn note(&mut self, path: &str, problem: impl fmt::Display) {
        let text = format!("{path}: {problem}");
        let kept = &text[..text.floor_char_boundary(300)];
        self.0.push(kept.replace(char::is_control, " "));
    }

    fn check<T>(&mut self, path: &str, read: Result<T, impl fmt::Display>) -> Option<T> {
        read.map_err(|problem| self.note(path, problem)).ok()
    }

    fn duration(&mut self, path: &str, written: Option<WrittenDuration>) -> Option<Duration> {
        self.check(path, values::duration(as_text(&written?.0).trim()))
    }

    fn quotas(&mut self, spec: &Spec) -> BTreeMap<Scope, Quota> {
        let overall = self.quota("spec", &spec.guaranteed, &spec.limit);
        let mut quotas = BTreeMap::new();
        if overall != Quota::default() {
            quotas.insert(Scope::Everywhere, overall);
        }
        for (index, narrow) in spec.node_quotas.iter().flatten().enumerate() {
            let path = format!("spec.nodeQuotas[{index}]");
            self.check(&format!("{path}.label"), values::node_label(&narrow.label));
            let scope = Scope::Labelled {
                key: narrow.label.clone(),
                value: narrow.value.clone(),
            };
            let quota = self.quota(&path, &narrow.guaranteed, &narrow.limit);
            if quotas.insert(scope, quota).is_some() {
                self.note(&path, "repeats the label and value of an earlier entry");
            }
        }
        quotas
    }

    fn quota(
        &mut self,
        path: &str,
        guaranteed: &Option<Quantities>,
        limit: &Option<Quantities>,
    ) -> Quota {
        let guaranteed = self.amounts(&format!("{path}.guaranteed"), guaranteed);
        let limit = self.amounts(&format!("{path}.limit"), limit);
        for (name, amount) in &guaranteed {
            if let Some(&most) = limit.get(name).filter(|most| *most < amount) {
                let problem = format!("must not exceed the limit of {}", name.show(most));
                self.note(&format!("{path}.guaranteed.{name}"), problem);
            }
        }
        Quota { guaranteed, limit }
    }

    fn amounts(&mut self, path: &str, written: &Option<Quantities>) -> Amounts {
        let read = |(name, value): (&String, &WrittenQuantity)| {
            let amount = thousandths(&Quantity(as_text(&value.0)))
                .ok_or(r#"must be a quantity of at least zero, such as "8", "500m" or "16Gi""#);
            let amount = self.check(&format!("{path}.{name}"), amount)?;
            Some((name.as_str().into(), round_down(name, amount)))
        };
        let written = written.iter().flat_map(|it| &it.0);
        written.filter_map(read).collect()
    }
}

/// `cpu=8,memory=16Gi`, for one column of a table.
pub fn summary(amounts: &Amounts) -> String {
    let parts = amounts.iter().map(|(n, &a)| format!("{n}={}", n.show(a)));
    parts.collect::<Vec<_>>().join(",")
}

/// A Queue's `status`, from its own spec as it was read and what the queue service says of it.
pub fn status(spec: &QueueSpec, told: &QueueStatus, generation: i64) -> Value {
    let shown = |usage: &Resources| -> BTreeMap<_, _> {
        let amounts = usage.iter();
        amounts.map(|(n, a)| (n.to_string(), n.show(a))).collect()
    };
    let narrow = told.usage.iter().filter_map(|(scope, usage)| match scope {
        Scope::Everywhere => None,
        Scope::Labelled { key, value } => Some(NodeUsage {
            label: key.clone(),
            value: value.clone(),
            usage: shown(usage),
        }),
    });
    let usage = told.usage.get(&Scope::Everywhere);
    let usage = usage.cloned().unwrap_or_default();
    let used = usage.iter().map(|(name, amount)| (name.clone(), amount));
    let quota = spec.quotas.get(&Scope::Everywhere);
    let quota = quota.cloned().unwrap_or_default();
    let fault = (spec.fault.as_ref()).map(|it| Reason::new(ReasonCode::QueueInvalid, it));
    let problem = fault.as_ref().or(told.problem.as_ref());
    serde_json::json!(Status {
        observed_generation: generation,
        usage: shown(&usage),
        node_usage: narrow.collect(),
        waiting: told.waiting,
        running: told.running,
        problem: problem.map(ToString::to_string),
        summary: Summary {
            guaranteed: summary(&quota.guaranteed),
            limit: summary(&quota.limit),
            usage: summary(&used.collect()),
        },
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn complaint(spec: Value) -> String {
        read_spec("team", &spec).unwrap_err().to_string()
    }

    #[test]
    fn every_field_is_optional() {
        let bare = read(&json!({"metadata": {"name": "team"}}));
        assert_eq!(bare, Ok(QueueSpec::named("team".into())));
    }

    #[test]
    fn a_limit_of_zero_is_kept_and_numbers_need_no_quotes() {
        let spec = json!({
            "limit": {"cpu": 0.5, "nvidia.com/gpu": 0},
            "nodeQuotas": [{"label": "gpu", "value": "h100", "guaranteed": {"memory": "1Ki"}}],
            "defaultDuration": 5400,
            "maxDuration": "2-00:00:00",
        });
        let queue = read_spec("team", &spec).unwrap();
        let limit = &queue.quotas[&Scope::Everywhere].limit;
        assert_eq!(summary(limit), "cpu=500m,nvidia.com/gpu=0");
        assert_eq!(queue.quotas[&"gpu=h100".into()].guaranteed["memory"], 1024);
        assert_eq!(queue.default_duration, Some(Duration::from_secs(5400)));
        assert_eq!(queue.max_duration, Some(Duration::from_secs(172_800)));
    }

    #[test]
    fn an_unreadable_queue_keeps_its_place_and_its_namespaces_and_is_not_paused() {
        let spec = json!({"parent": "lab", "namespaces": ["a", 7], "limit": {"cpu": "lots"}});
        let queue = read_spec_or_fault("team", &spec);
        assert_eq!(queue.parent, Some("lab".into()));
        assert_eq!(queue.namespaces, Some(vec!["a".into()]));
        assert!(!queue.paused);
        assert!(queue.fault.unwrap().starts_with("spec.namespaces[1]: "));
    }

    #[test]
    fn every_problem_is_told_with_its_path() {
        let told = complaint(json!({
            "parent": "team",
            "weight": 0,
            "guaranteed": {"cpu": "9", "memory": "lots"},
            "limit": {"cpu": "8"},
            "nodeQuotas": [{"label": "a b", "value": "x"}],
            "maxDuration": "1:30",
        }));
        for expected in [
            "spec.parent: a queue cannot be its own parent",
            "spec.weight: must be from 1",
            "spec.guaranteed.cpu: must not exceed the limit of 8",
            "spec.guaranteed.memory: must be a quantity",
            "spec.nodeQuotas[0].label: must be the key of one node label",
            "spec.maxDuration: must be a duration",
        ] {
            assert!(told.contains(expected), "{expected} is not in {told}");
        }
        assert!(complaint(json!({"limits": {}})).starts_with("spec.limits: unknown field"));
        assert!(complaint(json!({"weight": -1})).starts_with("spec.weight: invalid value"));
    }
}
