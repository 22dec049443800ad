//! Refusals and warnings.

use serde_json::{Value, json};

use super::{assert_says, cron_job, dry_run, get, replicated, submit};
use crate::harness::{Scope, State};

fn with_annotation(object: &Value, path: &str, key: &str, value: &str) -> Value {
    let mut object = object.clone();
    let metadata = path.split('.').fold(&mut object, |at, name| &mut at[name]);
    metadata["annotations"][key] = json!(value);
    object
}

#[tokio::test]
async fn a_bad_key_is_refused_wherever_each_kind_can_hold_it() {
    let t = Scope::shared().await;
    let plain = ["metadata", "spec.template.metadata"];
    let nested = [
        "metadata",
        "spec.jobTemplate.metadata",
        "spec.jobTemplate.spec.template.metadata",
    ];
    for (object, paths) in [
        (json!(t.pod("pod").build()), &plain[..1]),
        (json!(t.job("job", 1).build()), &plain),
        (replicated(&t, "Deployment"), &plain),
        (replicated(&t, "ReplicaSet"), &plain),
        (replicated(&t, "StatefulSet"), &plain),
        (cron_job(&t), &nested),
    ] {
        for path in paths {
            let bad = with_annotation(&object, path, "sluice.dev/duration", "soon");
            let told = submit(&t, &["create"], &bad).err();
            assert_says(
                &told,
                &format!(" {path}.annotations: sluice.dev/duration is \"soon\""),
            );
            assert_says(&told, "such as \"5400\", \"90m\"");
        }
    }
}

#[tokio::test]
async fn typos_and_contradictions_are_refused_with_the_fix() {
    let t = Scope::shared().await;
    let twice_wrong = t
        .pod("p")
        .label("sluice.dev/groupsize", "2")
        .key("hold", "yes");
    let told = t.apply(&twice_wrong.manifest()).err();
    assert_says(&told, "did you mean sluice.dev/group-size?");
    assert_says(
        &told,
        r#"sluice.dev/hold is "yes", but must be "true" or "false""#,
    );

    let told = t.apply(&t.pod("p").key("group", "g").manifest()).err();
    assert_says(&told, "sluice.dev/group-size is missing");
    let told = t.apply(&t.job("j", 2).key("min-available", "3").manifest());
    assert_says(&told.err(), "spec.parallelism is only 2");
}

#[tokio::test]
async fn keys_are_checked_when_they_change_and_templates_are_never_edited() {
    let t = Scope::shared().await;
    let (template, key) = ("spec.template.metadata", "sluice.dev/duration");
    let deployment = |value| with_annotation(&replicated(&t, "Deployment"), template, key, value);
    submit(&t, &["apply"], &deployment("1h")).ok();
    let stored = &get(&t, "deployment/deployment")["spec"]["template"];
    assert_eq!(stored["spec"]["schedulerName"], "default-scheduler");
    assert_eq!(stored["metadata"]["annotations"], json!({ key: "1h" }));

    let told = submit(&t, &["apply"], &deployment("soon")).err();
    assert_says(&told, "sluice.dev/duration is \"soon\"");
    t.pod("p").create().await;
    let told = t
        .kubectl(&["label", "pod/p", "sluice.dev/hold=maybe"])
        .err();
    assert_says(&told, "metadata.labels: sluice.dev/hold is \"maybe\"");
    t.kubectl(&["label", "pod/p", "sluice.dev/hold=true"]).ok();
}

#[tokio::test]
async fn a_request_larger_than_any_node_is_admitted_with_a_warning() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    let huge = t.job("huge", 1).cpu("100000").manifest();
    let warning = "Warning: each pod requests 100000 cpu, but no node has more than";
    t.eventually("the webhook to hear of a node", async || {
        let answer = submit(&t, &["create", "--dry-run=server"], &huge);
        answer.success && answer.stderr.contains(warning)
    })
    .await;
}

#[tokio::test]
async fn dry_runs_leave_nothing() {
    let t = Scope::shared().await;
    let pod = dry_run(&t, &t.pod("dry-pod").manifest());
    assert_eq!(pod["spec"]["schedulerName"], "sluice");
    let job = dry_run(&t, &t.job("dry-job", 1).manifest());
    assert_eq!(job["spec"]["suspend"], true);

    // Whatever the dry runs had set off would be done before later work is.
    t.node("a").create().await;
    t.job("real", 1).create().await;
    let real = t.until_state("real", State::Running).await;
    assert_eq!(
        t.rows().await.iter().map(|row| row.id).collect::<Vec<_>>(),
        [real.id]
    );
    let objects = t.kubectl(&["get", "pods,jobs,events", "-oname"]).ok();
    assert!(!objects.contains("dry-"), "{objects}");
}
