//! A pod may ask for only so much matching and storing.

use serde_json::{Value, json};

use super::{assert_says, cron_job, replicated, submit};
use crate::harness::Scope;

fn many(count: usize, item: impl Fn(String) -> Value) -> Value {
    (0..count).map(|n| item(format!("k{n}"))).collect()
}

#[tokio::test]
async fn thousands_of_terms_are_refused_in_every_kind() {
    let t = Scope::shared().await;
    let terms = many(4000, |key| json!({ "topologyKey": key }));
    let away = json!({ "requiredDuringSchedulingIgnoredDuringExecution": terms });
    let mut controller = replicated(&t, "ReplicationController");
    controller["apiVersion"] = json!("v1");
    controller["spec"]["selector"] = controller["spec"]["selector"]["matchLabels"].take();
    for (mut object, path) in [
        (json!(t.pod("p").build()), "spec"),
        (json!(t.job("j", 2).build()), "spec.template.spec"),
        (replicated(&t, "Deployment"), "spec.template.spec"),
        (controller, "spec.template.spec"),
        (cron_job(&t), "spec.jobTemplate.spec.template.spec"),
    ] {
        let spec = path.split('.').fold(&mut object, |at, name| &mut at[name]);
        spec["affinity"] = json!({ "podAntiAffinity": away });
        let told = submit(&t, &["create"], &object).err();
        assert_says(&told, &format!("{path}.affinity: has 4000 terms"));
        assert_says(&told, "the limit is 64");
    }
}

#[tokio::test]
async fn an_update_cannot_pass_a_limit_either() {
    let t = Scope::shared().await;
    t.pod("p").create().await;
    t.job("j", 1).create().await;
    let patch = |object, patch: Value| {
        t.kubectl(&["patch", object, "--type=merge", "-p", &patch.to_string()])
    };
    let labels = |count| {
        let labels: Value = (0..count).map(|n| (format!("k{n}"), "v")).collect();
        json!({ "metadata": { "labels": labels } })
    };
    patch("pod/p", labels(256)).ok();
    for object in ["pod/p", "job/j"] {
        assert_says(&patch(object, labels(257)).err(), "has 257 labels");
    }
    let tolerations = many(129, |key| json!({ "key": key, "operator": "Exists" }));
    let spec = json!({ "spec": { "tolerations": tolerations } });
    let template = json!({ "spec": { "template": spec } });
    assert_says(&patch("pod/p", spec).err(), "has 129 tolerations");
    assert_says(&patch("job/j", template).err(), "has 129 tolerations");
}
