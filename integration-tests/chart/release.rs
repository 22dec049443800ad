//! A release in a stack's cluster, as Helm and kubectl see it.

use std::{collections::BTreeMap, process::Command, sync::Arc};

use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::{each, name, with_chart, with_input};
use crate::harness::{Output, Stack};

/// Not the namespace that the chart's plain files name.
pub(super) const NAMESPACE: &str = "scheduling";
pub(super) const OURS: &str = "--selector=app.kubernetes.io/name=sluice";

pub(super) struct Release {
    pub(super) stack: Arc<Stack>,
}

impl Release {
    pub(super) fn helm(&self, verb: &str) -> Command {
        let mut helm = self.stack.command("helm");
        helm.args([verb, "--namespace", NAMESPACE, "trial"]);
        helm
    }

    /// Installs or upgrades, and returns the notes.
    pub(super) fn deploy(&self, verb: &str, values: &Value) -> String {
        let notes = with_chart(&mut self.helm(verb), values).ok();
        self.check_pods_are_admitted();
        notes
    }

    fn kubectl_command(&self, args: &[&str]) -> Command {
        let mut kubectl = self.stack.command("kubectl");
        kubectl.args(["--namespace", NAMESPACE]).args(args);
        kubectl
    }

    #[track_caller]
    pub(super) fn kubectl(&self, args: &[&str]) -> String {
        Output::of(&mut self.kubectl_command(args)).ok()
    }

    pub(super) fn create(&self, flags: &[&str], items: &[Value]) -> Output {
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": items });
        let mut kubectl = self.kubectl_command(&["create", "--filename=-"]);
        with_input(kubectl.args(flags), &list.to_string())
    }

    pub(super) fn get(&self, kinds: &str, which: &str) -> Value {
        serde_json::from_str(&self.kubectl(&["get", kinds, which, "-o=json"])).unwrap()
    }

    pub(super) fn list(&self, kinds: &str) -> Vec<Value> {
        each(&self.get(kinds, OURS)["items"]).cloned().collect()
    }

    pub(super) fn names(&self, kinds: &str) -> Vec<String> {
        let objects = self.list(kinds);
        objects.iter().map(|it| name(it).to_owned()).collect()
    }

    /// By the Secret's name, and then by key.
    pub(super) fn secrets(&self) -> BTreeMap<String, BTreeMap<String, String>> {
        let decode = |object: Value| {
            let secret: Secret = serde_json::from_value(object).unwrap();
            let data = secret.data.into_iter().flatten();
            let data = data.map(|(key, bytes)| (key, String::from_utf8(bytes.0).unwrap()));
            (secret.metadata.name.unwrap(), data.collect())
        };
        self.list("secrets").into_iter().map(decode).collect()
    }

    /// Pod Security only warns of a template, so this offers a pod of each.
    fn check_pods_are_admitted(&self) {
        let pod = |workload: &Value| {
            let spec = &workload["spec"];
            let spec = spec.pointer("/jobTemplate/spec").unwrap_or(spec);
            let mut pod = spec["template"]["spec"].clone();
            for claim in each(&spec["volumeClaimTemplates"]).map(name) {
                let volume =
                    json!({ "name": claim, "persistentVolumeClaim": { "claimName": claim } });
                pod["volumes"].as_array_mut().unwrap().push(volume);
            }
            let metadata = json!({ "name": name(workload) });
            json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod })
        };
        let workloads = self.list("deployments,statefulsets,cronjobs");
        let mut pods: Vec<_> = workloads.iter().map(pod).collect();
        self.create(&["--dry-run=server"], &pods).ok();

        pods[0]["spec"]["containers"][0]["securityContext"]["seccompProfile"].take();
        let refusal = self.create(&["--dry-run=server"], &pods[..1]).err();
        assert!(refusal.contains("violates PodSecurity"), "{refusal}");
    }
}
