//! Builders that start from a valid pod, Job or node, so that a test says only what matters.

use std::{fmt::Debug, marker::PhantomData};

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Node, Pod},
};
use kube::{Api, ResourceExt, api::PostParams};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Scope, scope::FENCE};

#[must_use = "nothing exists until `create`"]
pub(crate) struct Draft<'a, K> {
    scope: &'a Scope,
    object: Value,
    kind: PhantomData<K>,
}

impl Scope {
    /// One CPU. It runs until it is finished or deleted, and then goes at once.
    pub(crate) fn pod(&self, name: &str) -> Draft<'_, Pod> {
        self.draft(json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": { "name": name },
            "spec": self.pod_spec(),
        }))
    }

    /// `pods` such pods at once.
    pub(crate) fn job(&self, name: &str, pods: u32) -> Draft<'_, Job> {
        self.draft(json!({
            "apiVersion": "batch/v1", "kind": "Job",
            "metadata": { "name": name },
            "spec": { "parallelism": pods, "completions": pods, "template": { "spec": self.pod_spec() } },
        }))
    }

    /// Simulated and Ready, with 4 CPUs and 16Gi. Its full name is [`Self::node_name`].
    pub(crate) fn node(&self, short: &str) -> Draft<'_, Node> {
        let name = self.node_name(short);
        let labels = json!({
            FENCE: self.namespace, "kubernetes.io/hostname": name, "sluice.dev/simulated": "true",
        });
        let resources = json!({ "cpu": "4", "memory": "16Gi", "pods": "110" });
        self.draft(json!({
            "apiVersion": "v1", "kind": "Node",
            "metadata": { "name": name, "labels": labels },
            "status": {
                "capacity": resources, "allocatable": resources,
                "conditions": [{ "type": "Ready", "status": "True" }],
            },
        }))
    }

    /// Starts from a whole manifest.
    pub(crate) fn draft<K>(&self, object: Value) -> Draft<'_, K> {
        Draft {
            scope: self,
            object,
            kind: PhantomData,
        }
    }

    fn pod_spec(&self) -> Value {
        let resources = json!({ "requests": { "cpu": "1" } });
        let mut spec = json!({
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 0,
            "containers": [{ "name": "main", "image": "busybox", "resources": resources }],
        });
        if self.fenced {
            spec["nodeSelector"] = json!({ FENCE: self.namespace });
        }
        spec
    }
}

impl<K: DeserializeOwned> Draft<'_, K> {
    /// A JSON merge patch of the whole object: null removes, and a list replaces.
    pub(crate) fn with(mut self, patch: Value) -> Self {
        json_patch::merge(&mut self.object, &patch);
        self
    }

    /// The same, of the object's own `spec`.
    pub(crate) fn spec(self, patch: Value) -> Self {
        self.with(json!({ "spec": patch }))
    }

    pub(crate) fn label(self, key: &str, value: &str) -> Self {
        self.with(json!({ "metadata": { "labels": { key: value } } }))
    }

    pub(crate) fn annotation(self, key: &str, value: &str) -> Self {
        self.with(json!({ "metadata": { "annotations": { key: value } } }))
    }

    /// The annotation `sluice.dev/NAME`.
    pub(crate) fn key(self, name: &str, value: &str) -> Self {
        self.annotation(&format!("sluice.dev/{name}"), value)
    }

    /// For [`Scope::apply`].
    pub(crate) fn manifest(&self) -> String {
        self.object.to_string()
    }

    pub(crate) fn build(&self) -> K {
        serde_json::from_value(self.object.clone()).unwrap()
    }
}

/// A kind that is a pod or has a template of one.
pub(crate) trait Workload:
    kube::Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
{
    /// A JSON pointer to the pod.
    const POD: &str;
}

impl Workload for Pod {
    const POD: &str = "";
}

impl Workload for Job {
    const POD: &str = "/spec/template";
}

impl<K: Workload> Draft<'_, K> {
    /// A merge patch of the pod, or of the Job's template.
    pub(crate) fn template(self, patch: Value) -> Self {
        self.merge_at("", &patch)
    }

    pub(crate) fn pod_spec(self, patch: Value) -> Self {
        self.merge_at("/spec", &patch)
    }

    /// A merge patch of the first container.
    pub(crate) fn container(self, patch: Value) -> Self {
        self.merge_at("/spec/containers/0", &patch)
    }

    pub(crate) fn cpu(self, amount: &str) -> Self {
        self.container(json!({ "resources": { "requests": { "cpu": amount } } }))
    }

    /// Sets both request and limit, as an extended resource needs.
    pub(crate) fn resource(self, name: &str, amount: &str) -> Self {
        let list = json!({ name: amount });
        self.container(json!({ "resources": { "requests": list, "limits": list } }))
    }

    /// On a simulated node, each pod ends after this long.
    pub(crate) fn seconds(self, seconds: f64) -> Self {
        self.simulate("seconds", seconds.to_string())
    }

    pub(crate) fn exit_code(self, code: u8) -> Self {
        self.simulate("exit-code", code.to_string())
    }

    pub(crate) fn group(self, name: &str, size: u32) -> Self {
        self.key("group", name).key("group-size", &size.to_string())
    }

    pub(crate) async fn try_create(self) -> kube::Result<K> {
        self.scope
            .api()
            .create(&PostParams::default(), &self.build())
            .await
    }

    pub(crate) async fn create(self) -> K {
        self.try_create().await.unwrap()
    }

    fn simulate(self, what: &str, value: String) -> Self {
        let key = format!("sluice.dev/simulate-{what}");
        self.template(json!({ "metadata": { "annotations": { key: value } } }))
    }

    fn merge_at(mut self, pointer: &str, patch: &Value) -> Self {
        let part = self.object.pointer_mut(&format!("{}{pointer}", K::POD));
        json_patch::merge(part.unwrap(), patch);
        self
    }
}

impl Draft<'_, Node> {
    pub(crate) fn cpu(self, amount: &str) -> Self {
        self.resource("cpu", amount)
    }

    pub(crate) fn resource(self, name: &str, amount: &str) -> Self {
        let list = json!({ name: amount });
        self.with(json!({ "status": { "capacity": list, "allocatable": list } }))
    }

    /// Not simulated: its pods stay Pending until [`Scope::finish`].
    pub(crate) fn without_kubelet(self) -> Self {
        self.with(json!({ "metadata": { "labels": { "sluice.dev/simulated": null } } }))
    }

    /// Returns its full name, once a Ready node has lost the taint that every new node gets.
    pub(crate) async fn create(self) -> String {
        let (api, node): (Api<Node>, _) = (self.scope.nodes(), self.build());
        let name = api
            .create(&PostParams::default(), &node)
            .await
            .unwrap()
            .name_any();
        let conditions = node
            .status
            .and_then(|status| status.conditions)
            .unwrap_or_default();
        if conditions
            .iter()
            .all(|c| c.type_ != "Ready" || c.status == "True")
        {
            let usable = async || {
                // The fault test may remove a node as soon as it exists.
                let node = api.get_opt(&name).await.unwrap();
                let taints = node.and_then(|node| node.spec?.taints);
                !taints
                    .iter()
                    .flatten()
                    .any(|taint| taint.key == "node.kubernetes.io/not-ready")
            };
            self.scope
                .eventually(&format!("the node {name} to be usable"), usable)
                .await;
        }
        name
    }
}
