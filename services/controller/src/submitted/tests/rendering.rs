use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, from_value, json};
use sluice_proto::internal::WorkloadKind;

use super::{job, pod, single, with, work};
use crate::submitted::{create::is_ours, guess, render::Work};

fn first(work: &Work) -> Value {
    work.render(&work.parts[0], 0, &work.name)
}

fn env(container: &Value) -> Vec<String> {
    let entries = container["env"].as_array().unwrap().iter();
    let text = |entry: &Value| format!("{}={}", entry["name"], entry["value"]).replace('"', "");
    entries.map(text).collect()
}

#[test]
fn a_pod_gets_our_marks_in_place_of_any_that_it_was_copied_with() {
    let copied = json!({"sluice.dev/ticket": "old.1", "sluice.dev/pin": "n", "note": "kept"});
    let written = with(pod(), "metadata/annotations", copied);
    let written = with(written, "spec/schedulerName", json!("volcano"));
    let mut work = single(WorkloadKind::Pod, with(written, "spec/novel", json!(1)));
    work.stamp.array_index = Some(4);
    let made = first(&work);
    let expected = json!({
        "name": "train",
        "namespace": "ns",
        "labels": {"sluice.dev/job-id": "17"},
        "annotations": {"sluice.dev/ticket": "abc.2", "sluice.dev/submitter": "ada", "note": "kept"},
        "finalizers": ["sluice.dev/result"],
    });
    assert_eq!(made["metadata"], expected);
    let spec = &made["spec"];
    assert_eq!(spec["schedulerName"], "sluice");
    assert_eq!(spec["restartPolicy"], "Never");
    assert_eq!(spec["novel"], 1);
    assert_eq!(
        env(&spec["containers"][0]).join(" "),
        "SLUICE_JOB_ID=17 SLUICE_JOB_NAME=train SLUICE_ARRAY_INDEX=4 KEY=hunter2"
    );
}

#[test]
fn a_job_is_made_suspended_and_its_pods_get_no_attempt_token_or_finalizer() {
    let labelled = with(job(), "spec/template/metadata/labels/team", json!("a"));
    let made = first(&single(WorkloadKind::Suspendable, labelled));
    let labels = json!({"team": "a", "sluice.dev/job-id": "17"});
    let (own, spec) = (&made["metadata"], &made["spec"]);
    assert_eq!(own["labels"], labels);
    assert_eq!(own["annotations"]["sluice.dev/suspension"], "queue");
    assert_eq!(own["annotations"]["sluice.dev/ticket"], "abc.2");
    assert_eq!(spec["suspend"], true);
    assert_eq!(spec["ttlSecondsAfterFinished"], 90);
    assert_eq!(
        spec["template"]["metadata"],
        json!({"labels": labels, "annotations": {}})
    );

    let brief = with(job(), "spec/ttlSecondsAfterFinished", json!(0));
    let made = first(&single(WorkloadKind::Suspendable, brief));
    assert_eq!(made["spec"]["ttlSecondsAfterFinished"], 0);
}

#[test]
fn a_gangs_pods_know_their_role_and_keep_their_host_name_under_a_fallback() {
    let worker = with(pod(), "spec/initContainers", json!([{"name": "fetch"}]));
    let mut work = work(
        WorkloadKind::Group,
        &[("chief", 1, pod()), ("worker", 3, worker)],
    );
    let names = work.names(&work.parts[1], 2);
    assert_eq!(names, ["train-worker-2", "train-worker-2-17-2"]);
    let made = work.render(&work.parts[1], 2, &names[1]);
    let meta = &made["metadata"];
    assert_eq!(meta["labels"]["sluice.dev/role"], "worker");
    assert_eq!(meta["annotations"]["sluice.dev/group"], "abc-2");
    assert_eq!(meta["annotations"]["sluice.dev/group-size"], "4");
    assert_eq!(made["spec"]["hostname"], "train-worker-2");
    assert_eq!(
        env(&made["spec"]["initContainers"][0])[2..],
        ["SLUICE_ROLE=worker", "SLUICE_ROLE_INDEX=2"]
    );
    work.name = "v1.2".into();
    assert_eq!(first(&work)["spec"]["hostname"], Value::Null);
}

#[test]
fn only_a_jobs_fallback_name_is_shortened() {
    let long = format!("{}.{}", "a".repeat(57), "b".repeat(5));
    let fallback = |kind, object| {
        let mut work = single(kind, object);
        work.name.clone_from(&long);
        let [exact, fallback] = work.names(&work.parts[0], 0);
        assert_eq!(exact, long);
        fallback
    };
    let shortened = |length| format!("{}-17-2", "a".repeat(length));
    assert_eq!(fallback(WorkloadKind::Pod, pod()), format!("{long}-17-2"));
    assert_eq!(fallback(WorkloadKind::Suspendable, job()), shortened(57));
    let indexed = with(job(), "spec/completionMode", json!("Indexed"));
    let indexed = with(indexed, "spec/completions", json!(100));
    assert_eq!(fallback(WorkloadKind::Suspendable, indexed), shortened(55));
}

#[test]
fn a_job_of_an_earlier_attempt_is_ours_but_such_a_pod_is_not() {
    let ours = |kind, attempt_token: &str| {
        let meta =
            from_value(json!({"annotations": {"sluice.dev/ticket": attempt_token}})).unwrap();
        is_ours(&single(kind, json!({})), &meta)
    };
    assert!(ours(WorkloadKind::Pod, "abc.2") && !ours(WorkloadKind::Pod, "abc.1"));
    assert!(ours(WorkloadKind::Suspendable, "abc.1") && !ours(WorkloadKind::Suspendable, "abd.2"));
}

#[test]
fn a_field_of_the_wrong_type_is_passed_on_as_it_is() {
    for path in [
        "spec",
        "spec/suspend",
        "spec/template",
        "spec/template/metadata",
        "spec/template/spec/containers",
        "metadata/labels",
        "metadata/annotations",
    ] {
        let made = first(&single(
            WorkloadKind::Suspendable,
            with(job(), path, json!(7)),
        ));
        assert_eq!(made.pointer(&format!("/{path}")), Some(&json!(7)), "{path}");
    }
}

#[test]
fn a_guess_reads_bare_numbers_and_turns_a_node_name_into_affinity() {
    let container = json!({"name": "main", "resources": {"limits": {"cpu": 0.5}}});
    let written = json!({"spec": {"nodeName": "n", "containers": [container]}});
    let mut pod: Pod = guess::typed(written).unwrap();
    guess::admit(&mut pod, &Default::default());
    let spec = pod.spec.unwrap();
    let shape = sluice_workloads::pod_shape(&pod.metadata, &spec, None);
    assert_eq!((shape.request.get("cpu"), spec.node_name), (500, None));
    assert_eq!(shape.node_affinity.len(), 1);
}
