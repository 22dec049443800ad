use serde_json::{Value, from_value, json};
use sluice_model::ReasonCode;
use sluice_proto::internal::WorkloadKind;

use super::{job, pod, single, with};
use crate::{
    config::Config,
    submitted::{
        checks,
        create::Failure,
        refusal::{Fault, Refusal},
        scrub::scrub,
    },
};

fn refusal(code: u16, message: &str, details: Value) -> Refusal {
    let status = json!({"code": code, "message": message, "details": details});
    Refusal::of(&from_value(status).unwrap())
}

fn forbidden(why: &str) -> Refusal {
    refusal(403, &format!("pods \"p\" is forbidden: {why}"), json!({}))
}

#[track_caller]
fn faults(refusal: Refusal) -> Vec<Fault> {
    match refusal {
        Refusal::Faults(faults) => faults,
        other => panic!("{other:?}"),
    }
}

fn fields(faults: impl IntoIterator<Item = Fault>) -> Vec<String> {
    faults.into_iter().map(|fault| fault.field).collect()
}

#[test]
fn what_a_submitted_job_cannot_have_is_refused_at_its_field() {
    let refused = |path: &str, value: Value| {
        let work = single(WorkloadKind::Suspendable, with(job(), path, value));
        fields(checks::part(&work, &work.parts[0])).join(" ")
    };
    for (path, value, field) in [
        ("spec/suspend", json!(true), ""),
        (
            "spec/template/spec/tolerations",
            json!(vec![json!({"key": "a"}); 129]),
            "spec.template.spec.tolerations",
        ),
        (
            "metadata/labels",
            (0..257).map(|n| (format!("k{n}"), "v")).collect(),
            "metadata.labels",
        ),
        ("spec/parallelism", json!(0), "spec.parallelism"),
        ("spec/completions", json!(0), "spec.completions"),
        ("spec/managedBy", json!("a.io/b"), "spec.managedBy"),
        (
            "spec/template/spec/schedulingGates",
            json!([{"name": "g"}]),
            "spec.template.spec.schedulingGates",
        ),
        (
            "metadata/annotations",
            json!({"sluice.dev/duration": "soon", "a": null}),
            "metadata.annotations[sluice.dev/duration]",
        ),
        (
            "metadata/annotations",
            json!({"sluice.dev/min-available": "2"}),
            "spec.parallelism",
        ),
        (
            "spec/template/metadata/labels",
            json!({"sluice.dev/group": "g"}),
            "spec.template.metadata.labels[sluice.dev/group]",
        ),
        (
            "spec/template/metadata/labels",
            json!({"scheduling.x-k8s.io/pod-group": "g"}),
            "spec.template.metadata",
        ),
        (
            "metadata/labels",
            json!({"kueue.x-k8s.io/queue-name": "q"}),
            "metadata.labels",
        ),
    ] {
        assert_eq!(refused(path, value), field, "{path}");
    }
}

#[test]
fn exempt_and_malformed_namespaces_are_refused() {
    let is_refused = |namespace: &str| {
        let mut work = single(WorkloadKind::Pod, pod());
        work.namespace = namespace.into();
        checks::namespace(&work, &Config::default().managed_pods()).is_some()
    };
    assert!(!is_refused("team-a"));
    assert!(
        ["kube-system", "sluice-system", "", "a/b"]
            .into_iter()
            .all(is_refused)
    );
}

#[test]
fn a_cause_is_told_at_its_place_in_what_was_written() {
    let cause = json!({"field": "spec.containers[1].env[2].name", "message": "Required value"});
    let told = faults(refusal(422, "invalid", json!({"causes": [cause]})));
    let told = told.into_iter().map(|it| it.relocated("spec.template.", 2));
    assert_eq!(
        fields(told),
        ["spec.template.spec.containers[1].env[0].name"]
    );
}

#[test]
fn the_decoders_words_become_fields() {
    let told = |why: &str| {
        let message = format!("Pod in version \"v1\" cannot be handled as a Pod: {why}");
        faults(refusal(400, &message, Value::Null))
    };
    let unknown = r#"strict decoding error: unknown field "spec.a", unknown field "spec.b[0].c""#;
    assert_eq!(fields(told(unknown)), ["spec.a", "spec.b[0].c"]);
    let mistyped = "json: cannot unmarshal number into Go struct field \
                    EnvVar.spec.containers.env.value of type string";
    let advice = "found number, but expected a string; put it in quotes";
    assert_eq!(
        told(mistyped),
        [Fault::new("spec.containers.env.value", advice)]
    );
}

#[test]
fn a_full_quota_passes_but_one_that_is_too_small_lasts() {
    let work = single(WorkloadKind::Pod, pod());
    let outcome = |refusal| {
        let Failure { reason, lasting } = Failure::of(&work, refusal);
        (reason.code, lasting)
    };
    let quota = |cpu: &str| {
        forbidden(&format!(
            "exceeded quota: team, requested: cpu={cpu},pods=1, used: cpu=2,pods=9, limited: cpu=2,pods=9"
        ))
    };
    let (passing, lasting) = (
        (ReasonCode::PodsRefused, false),
        (ReasonCode::PodsRefused, true),
    );
    assert_eq!(outcome(quota("2")), (ReasonCode::ResourceQuota, false));
    assert_eq!(outcome(quota("2001m")), lasting);
    assert_eq!(outcome(forbidden("violates PodSecurity")), lasting);
    assert_eq!(outcome(forbidden("User \"c\" cannot create")), passing);
    assert_eq!(outcome(refusal(500, "no webhook", Value::Null)), passing);
}

#[test]
fn a_failure_quotes_no_env_value() {
    let values = ["hunter2", "1", "a\"<b>\nc", ""].map(|it| json!({"name": "K", "value": it}));
    let written = with(
        job(),
        "spec/template/spec/initContainers",
        json!([{"env": values}]),
    );
    let work = single(WorkloadKind::Suspendable, written);
    assert_eq!(
        scrub(
            &work,
            r#"é xhunter2x, "1" of 10, "a\"<b>\nc", a\"\u003cb\u003e\nc"#
        ),
        r#"é x[hidden]x, "[hidden]" of 10, "[hidden]", [hidden]"#
    );
    let denial = "admission webhook \"w\" denied the request: hunter2 is weak";
    let failure = Failure::of(&work, refusal(400, denial, Value::Null));
    assert!(failure.reason.message().ends_with(": [hidden] is weak"));
}
