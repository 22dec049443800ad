use kube::core::Status;
use serde_json::json;
use sluice_proto::internal::WorkloadKind;

use super::{job, pod, single, with};
use crate::submitted::{checks, guess, refusal::Refusal, scrub::scrub};

#[test]
fn fuzz_manifests() {
    let labelled = with(pod(), "metadata/labels", json!({"sluice.dev/queue": "a"}));
    let indexed = with(job(), "spec/completionMode", json!("Indexed"));
    let indexed = with(indexed, "spec/completions", json!(10));
    for (kind, sample) in [
        (WorkloadKind::Pod, labelled),
        (WorkloadKind::Suspendable, indexed),
    ] {
        sluice_fuzz::json(&[sample], move |written| {
            if !written.is_object() {
                return false;
            }
            let work = single(kind, written.clone());
            let part = &work.parts[0];
            let [_, name] = work.names(part, 0);
            let made = work.render(part, 0, &name);
            assert_eq!(
                made["metadata"]["annotations"]["sluice.dev/ticket"],
                "abc.2"
            );
            guess::typed::<k8s_openapi::api::core::v1::Pod>(work.pod_of(&made).clone());
            scrub(&work, &made.to_string());
            checks::part(&work, part).is_empty()
        });
    }
}

#[test]
fn fuzz_the_api_servers_refusals() {
    let samples = [
        "pods \"a\" is forbidden: exceeded quota: q, requested: cpu=4, used: cpu=1, limited: cpu=2",
        "Pod cannot be handled as a Pod: strict decoding error: unknown field \"spec.a.env[4].b\"",
        "Pod cannot be handled as a Pod: json: cannot unmarshal number into Go struct field \
         EnvVar.spec.containers.env.value of type string: hunter2",
    ];
    let work = single(WorkloadKind::Pod, pod());
    sluice_fuzz::text(&samples, move |message| {
        assert!(!scrub(&work, message).contains("hunter2"));
        let status = Status::failure(message, "Forbidden").with_code(403);
        let Refusal::Faults(faults) = Refusal::of(&status) else {
            return false;
        };
        assert!(!faults.is_empty());
        for fault in faults {
            fault.relocated("spec.template.", 3);
        }
        true
    });
}
