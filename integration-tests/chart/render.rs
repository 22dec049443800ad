//! `helm template`, which reaches no cluster.

use std::{collections::BTreeMap, env, process::Command};

use serde_json::{Value, json};

use super::{each, has_helm, name, text, with_chart};
use crate::harness::{Output, Stack};

fn template(values: &Value) -> Output {
    let mut helm = Command::new("helm");
    helm.env_clear().env("PATH", env::var_os("PATH").unwrap());
    helm.args([
        "template",
        "--kubeconfig=/dev/null",
        "--kube-version=1.32.0",
    ]);
    with_chart(helm.args(["--namespace=sluice-system", "sluice"]), values)
}

/// With cert-manager, which saves making keys.
fn objects(mut values: Value) -> Vec<Value> {
    values["certificates"] = json!({ "certManager": { "enabled": true } });
    serde_saphyr::from_multiple(&template(&values).ok()).unwrap()
}

/// What each role, binding and webhook allows or sees.
fn powers<'a>(objects: impl Iterator<Item = &'a Value>) -> BTreeMap<String, Value> {
    let mut powers = BTreeMap::new();
    for object in objects {
        let kind = text(&object["kind"]);
        if kind.contains("Role") {
            let namespace = &object["metadata"]["namespace"];
            let parts = ["rules", "roleRef", "subjects"].map(|part| &object[part]);
            powers.insert(format!("{kind} {namespace} {}", name(object)), json!(parts));
        }
        for hook in each(&object["webhooks"]) {
            let rules = each(&hook["rules"]).map(|rule| [&rule["resources"], &rule["operations"]]);
            let parts = ["matchConditions", "namespaceSelector", "failurePolicy"];
            let parts = json!([parts.map(|part| &hook[part]), rules.collect::<Vec<_>>()]);
            powers.insert(format!("{} {}", name(object), hook["name"]), parts);
        }
    }
    powers
}

#[test]
fn sluice_up_has_the_charts_rights_and_webhook_rules() {
    if !has_helm() {
        return;
    }
    let kinds = "clusterroles,clusterrolebindings,roles,rolebindings,mutatingwebhookconfigurations";
    let mut kubectl = Stack::shared().command("kubectl");
    kubectl.args(["get", kinds, "-A", "-o=json", "--show-managed-fields"]);
    let live: Value = serde_json::from_str(&Output::of(&mut kubectl).ok()).unwrap();
    let applied = each(&live["items"]).filter(|object| {
        each(&object["metadata"]["managedFields"]).any(|it| it["manager"] == "sluice-up")
    });
    let rendered = objects(json!({
        "training": { "enabled": true },
        "kuscia": { "enabled": true },
        "config": { "training": { "gang": "volcano" } },
    }));
    let rendered = powers(rendered.iter());
    assert!(rendered.contains_key("ClusterRole null sluice-controller"));
    assert_eq!(powers(applied), rendered);
}

#[test]
fn by_default_no_service_may_read_a_secret() {
    if !has_helm() {
        return;
    }
    let reads_secrets = |values| {
        let rendered = objects(values);
        let mut rules = rendered.iter().flat_map(|role| each(&role["rules"]));
        rules.any(|rule| each(&rule["resources"]).any(|it| it == "secrets" || it == "*"))
    };
    assert!(!reads_secrets(json!({})));
    assert!(reads_secrets(
        json!({ "slurm": { "bridge": "login:7404" } })
    ));
}

#[test]
fn a_setting_restarts_only_the_service_that_reads_it() {
    if !has_helm() {
        return;
    }
    let before = objects(json!({}));
    let after = objects(json!({ "config": { "matcher": { "policy": "spread" } } }));
    let changed = (after.iter()).filter(|it| it["kind"] == "Deployment" && !before.contains(it));
    assert_eq!(changed.map(name).collect::<Vec<_>>(), ["sluice-matcher"]);
}

#[test]
fn bad_values_are_refused_by_name() {
    if !has_helm() {
        return;
    }
    for (values, named) in [
        (json!({ "queue": { "replica": 3 } }), "replica"),
        (json!({ "webhook": { "replicas": -1 } }), "replicas"),
        (json!({ "clusterName": "West_2" }), "clusterName"),
        (json!({ "slurm": { "bridge": "login" } }), "bridge"),
        (json!({ "config": { "tls": {} } }), "tls"),
        (
            json!({ "config": { "queue": { "database_url": "postgres://a:b@c/d" } } }),
            "database_url",
        ),
        (
            json!({ "networkPolicy": { "apiFrom": [{ "cidr": "10.0.0.0/8" }] } }),
            "apiFrom",
        ),
        (
            json!({
                "dashboard": { "enabled": true },
                "config": { "dashboard": { "proxy_authenticates": true } },
            }),
            "networkPolicy.dashboardFrom",
        ),
    ] {
        let refusal = template(&values).err();
        assert!(refusal.contains(named), "{values}: {refusal}");
    }
}
