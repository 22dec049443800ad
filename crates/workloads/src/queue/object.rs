//! A Queue as it is written, from which its CRD is derived. The comments on fields are the
//! descriptions that `kubectl explain` prints, and the rules are CEL, which the API server runs.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::MOST_WEIGHT;
use crate::crd::{IntOrString, Integer, types_only};

#[derive(Clone, Debug, Default, CustomResource, Deserialize, Serialize, JsonSchema)]
#[allow(clippy::duplicated_attributes, reason = "columns share their types")]
#[kube(
    group = "sluice.dev",
    version = "v1alpha1",
    kind = "Queue",
    status = "Status",
    doc = "A tenant's share of the cluster. Jobs name it with the key sluice.dev/queue.",
    validation = Rule::new(NOT_ITS_OWN_PARENT)
        .message("a queue cannot be its own parent")
        .field_path(".spec.parent"),
    printcolumn(name = "Parent", type_ = "string", json_path = ".spec.parent"),
    printcolumn(name = "Weight", type_ = "integer", json_path = ".spec.weight"),
    printcolumn(name = "Guaranteed", type_ = "string", json_path = ".status.summary.guaranteed"),
    printcolumn(name = "Limit", type_ = "string", json_path = ".status.summary.limit"),
    printcolumn(name = "Usage", type_ = "string", json_path = ".status.summary.usage"),
    printcolumn(name = "Waiting", type_ = "integer", json_path = ".status.waiting"),
    printcolumn(name = "Running", type_ = "integer", json_path = ".status.running"),
    printcolumn(name = "Problem", type_ = "string", json_path = ".status.problem")
)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(extend("default" = {}, "x-kubernetes-validations" = within_limit()))]
pub struct Spec {
    /// The queue above it, whose quotas count its jobs too.
    #[schemars(length(max = 253), extend("x-kubernetes-validations" = rule(
        "!format.dns1123Subdomain().validate(self).hasValue()",
        r#"must be the name of a queue, such as "research""#,
    )))]
    pub(super) parent: Option<String>,
    /// Its share among its siblings.
    #[schemars(with = "Option<Integer>", range(min = 1, max = MOST_WEIGHT), extend("default" = 1))]
    pub(super) weight: Option<u32>,
    /// What it can always have. By default, the sum of its children's.
    pub(super) guaranteed: Option<Quantities>,
    /// What it can never exceed. A resource that is not named has no limit.
    pub(super) limit: Option<Quantities>,
    /// Quotas that count only what is used on nodes with a label.
    #[schemars(length(max = 64), extend(
        "x-kubernetes-list-type" = "map",
        "x-kubernetes-list-map-keys" = ["label", "value"],
    ))]
    pub(super) node_quotas: Option<Vec<NodeQuota>>,
    /// The namespaces that may use it. By default, all.
    #[schemars(length(max = 10000), extend("x-kubernetes-list-type" = "set"))]
    pub(super) namespaces: Option<Vec<NamespaceName>>,
    /// The time limit of a job that states none.
    pub(super) default_duration: Option<WrittenDuration>,
    /// The longest time limit that a job may have.
    pub(super) max_duration: Option<WrittenDuration>,
    /// It starts no job. Those that run go on.
    pub(super) paused: Option<bool>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = within_limit()))]
pub(super) struct NodeQuota {
    /// The key of the node label.
    #[schemars(length(max = 317), extend("x-kubernetes-validations" = rule(
        "!format.qualifiedName().validate(self).hasValue()",
        r#"must be the key of a node label, such as "nvidia.com/gpu.product""#,
    )))]
    pub(super) label: String,
    /// Its value.
    #[schemars(length(max = 63))]
    pub(super) value: String,
    /// What it can always have on those nodes.
    pub(super) guaranteed: Option<Quantities>,
    /// What it can never exceed on those nodes.
    pub(super) limit: Option<Quantities>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("maxLength" = 63, "x-kubernetes-validations" = rule(
    "!format.dns1123Label().validate(self).hasValue()",
    "must be the name of a namespace",
)))]
pub(super) struct NamespaceName(pub(super) String);

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("maxProperties" = 64, "x-kubernetes-validations" = rule(
    "self.all(name, name in ['cpu', 'memory', 'pods', 'ephemeral-storage'] || \
     name.startsWith('hugepages-') || \
     (name.contains('/') && !name.startsWith('requests.') && !name.startsWith('limits.')))",
    "name resources as a pod does, such as cpu, memory or nvidia.com/gpu",
)))]
pub(super) struct Quantities(pub(super) BTreeMap<String, WrittenQuantity>);

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("maxLength" = 32, "x-kubernetes-validations" = rule(
    "type(self) == int ? self >= 0 : isQuantity(self) && !self.startsWith('-')",
    r#"must be a quantity of at least zero, such as "8", "500m" or "16Gi""#,
)))]
pub(super) struct WrittenQuantity(#[schemars(with = "IntOrString")] pub(super) Value);

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("maxLength" = 64, "x-kubernetes-validations" = rule(
    "type(self) == int ? self >= 1 && self <= 315360000 : self.matches('[1-9]') && ( \
     self.matches('^([0-9]+|([0-9]+-([01]?[0-9]|2[0-3])|[0-9]+):[0-5]?[0-9]:[0-5]?[0-9])$') || \
     self.matches('^([0-9]+([.][0-9]+)? *(ms|s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|\
     d|days?|w|wks?|weeks?|months?|y|yrs?|years?) *)+$'))",
    "must be a duration from 1 second to 3650 days, such as \"5400\", \"90m\", \"1h30m\", \
     \"01:30:00\" or \"2-00:00:00\"",
)))]
pub(super) struct WrittenDuration(#[schemars(with = "IntOrString")] pub(super) Value);

const NOT_ITS_OWN_PARENT: &str =
    "!has(self.spec) || !has(self.spec.parent) || self.spec.parent != self.metadata.name";

fn rule(rule: &str, message: &str) -> Value {
    json!([{"rule": rule, "message": message}])
}

fn within_limit() -> Value {
    let amount = |field| {
        let written = format!("self.{field}[name]");
        format!("type({written}) == int ? quantity('0').add(int({written})) : quantity({written})")
    };
    let (guaranteed, limit) = (amount("guaranteed"), amount("limit"));
    json!([{
        "rule": format!(
            "!has(self.guaranteed) || !has(self.limit) || self.guaranteed.all(name, \
             !(name in self.limit) || !({guaranteed}).isGreaterThan({limit}))"
        ),
        "message": "no resource may be guaranteed more than its limit",
        "fieldPath": ".guaranteed",
    }])
}

/// Across all pools, and including the queues below it.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(transform = types_only)]
pub struct Status {
    #[schemars(with = "Integer")]
    pub(super) observed_generation: i64,
    /// What its jobs hold now.
    pub(super) usage: BTreeMap<String, String>,
    /// What its jobs hold now on nodes with each label that a quota names.
    pub(super) node_usage: Vec<NodeUsage>,
    /// Jobs that have no place yet.
    #[schemars(with = "Integer")]
    pub(super) waiting: u64,
    /// Jobs that are starting or running.
    #[schemars(with = "Integer")]
    pub(super) running: u64,
    /// Why it starts no job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) problem: Option<String>,
    /// The columns of `kubectl get queues`, for people to read.
    pub(super) summary: Summary,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub(super) struct NodeUsage {
    pub(super) label: String,
    pub(super) value: String,
    pub(super) usage: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub(super) struct Summary {
    pub(super) guaranteed: String,
    pub(super) limit: String,
    pub(super) usage: String,
}
