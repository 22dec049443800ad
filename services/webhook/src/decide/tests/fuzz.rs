use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};

use super::*;

/// Anybody may send anything. What an API server could have sent must get a patch that applies.
fn is_admitted(kind: Kind, object: &Value) -> bool {
    if from_value::<DynamicObject>(object.clone()).is_err() {
        return false;
    }
    let case = Case::new(kind, object.clone());
    let _ = case.decide();
    let _ = case.updated(json!({"spec": {"suspend": false}})).decide();

    let typed = match kind {
        Kind::Pod => from_value::<Pod>(object.clone()).map(|pod| json!(pod)),
        _ => from_value::<Job>(object.clone()).map(|job| json!(job)),
    };
    let typed = typed.ok().filter(|typed| typed["spec"].is_object());
    let case = typed.map(|typed| Case::new(kind, typed));
    (case
        .filter(|case| case.decide().is_ok())
        .map(Case::admitted))
    .is_some()
}

fn template() -> Value {
    let container = json!({"name": "a", "resources": {"limits": {"cpu": "2"}}});
    json!({
        "metadata": {
            "labels": {"sluice.dev/queue": "a"},
            "annotations": {DURATION: "1h"},
            "ownerReferences": owned_by("batch/v1", "Job"),
        },
        "spec": {"containers": [container], "nodeName": "n", "schedulingGates": [{"name": "a"}]},
    })
}

#[test]
fn fuzz_pods() {
    sluice_fuzz::json(&[template()], |pod| is_admitted(Kind::Pod, pod));
}

#[test]
fn fuzz_jobs() {
    let spec =
        json!({"parallelism": 4, "completions": 8, "suspend": false, "template": template()});
    let sample = job(json!({MIN_AVAILABLE: "2"}), spec).object;
    sluice_fuzz::json(&[sample], |job| is_admitted(JOB, job));
}
