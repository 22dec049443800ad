//! `sluice doctor`, on a stack that is broken in one way after another.

use k8s_openapi::ByteString;
use nix::sys::signal::Signal;
use rcgen::{CertificateParams, KeyPair, date_time_ymd};
use serde_json::{Value, json};

use super::{apply, deployment, pod_with_claim};
use crate::harness::{Output, Scope, State, descendants, is_alive, signal};

const PATIENT: &str = "30s";
/// For runs in which a check must time out.
const HASTY: &str = "3s";

/// A check, its status, and words of its message and of its fix.
type Fault<'a> = [&'a str; 4];

fn doctor(t: &Scope, timeout: &str) -> Vec<Value> {
    let output = t.sluice(&["doctor", "-o", "json", "--timeout", timeout]);
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    let findings = report["findings"].as_array().unwrap().clone();
    let is_healthy = findings.iter().all(|it| it["status"] != "failed");
    assert_eq!(output.success, is_healthy, "{output:#?}");
    assert_eq!(report["healthy"], is_healthy);
    findings
}

/// Waits for one run that finds all the faults, and passes all the `sound` checks.
async fn until_found(t: &Scope, timeout: &str, faults: &[Fault<'_>], sound: &[&str]) {
    let says = |text: &Value, words: &str| text.as_str().unwrap_or_default().contains(words);
    t.eventually(&format!("doctor to find {faults:?}"), async || {
        let findings = doctor(t, timeout);
        println!("{}", json!(findings));
        let sound = sound.iter().map(|&check| [check, "ok", "", ""]);
        let mut expected = faults.iter().copied().chain(sound);
        expected.all(|[check, status, message, fix]| {
            findings.iter().any(|it| {
                (it["check"] == check && it["status"] == status)
                    && (says(&it["message"], message) && says(&it["fix"], fix))
            })
        })
    })
    .await;
}

fn expired_certificate() -> ByteString {
    let mut params = CertificateParams::default();
    params.not_after = date_time_ymd(2020, 1, 1);
    let certificate = params.self_signed(&KeyPair::generate().unwrap());
    ByteString(certificate.unwrap().pem().into())
}

fn patch(t: &Scope, object: &str, operation: Value) {
    let patch = json!([operation]).to_string();
    (t.kubectl(&["patch", object, "--type=json", "-p", &patch])).ok();
}

#[tokio::test]
async fn doctor_is_clean_on_a_healthy_stack_and_names_the_fix_for_each_fault() {
    let t = Scope::private().await;
    let no_nodes = ["pools", "failed", "no usable node", "uncordon"];
    until_found(&t, PATIENT, &[no_nodes], &[]).await;

    t.node("a").create().await;
    t.eventually("a clean bill of health", async || {
        let findings = doctor(&t, PATIENT);
        println!("{}", json!(findings));
        let unwell = findings.iter().filter(|it| it["status"] != "ok");
        let unwell = unwell.map(|it| json!([it["check"], it["status"]]));
        json!(Vec::from_iter(unwell))
            == json!([["workloads", "skipped"], ["certificates", "skipped"]])
    })
    .await;
    assert_eq!(t.rows().await, []);
    let mut without_address = t.stack.command("sluice");
    without_address.args(["doctor", "--timeout", PATIENT]);
    let text = Output::of(without_address.env_remove("SLUICE_ADDR")).ok();
    assert!(
        text.starts_with("Checking the cluster at 127.0.0.1:"),
        "{text}"
    );
    assert!(text.contains("set SLUICE_ADDR"), "{text}");
    assert!(
        text.ends_with("0 failures, 0 warnings, 9 skipped.\n"),
        "{text}"
    );

    outages(&t).await;
    mistakes(&t).await;
}

async fn outages(t: &Scope) {
    let mut without_cluster = t.stack.command("sluice");
    without_cluster.args(["doctor", "--timeout", PATIENT, "--context", "absent"]);
    let output = Output::of(without_cluster.env("SLUICE_TOKEN", "stale"));
    for words in ["FAILED   api-server", "ok       queue", "FAILED   token"] {
        assert!(
            !output.success && output.stdout.contains(words),
            "{output:#?}"
        );
    }

    t.stack.freeze("matcher");
    let no_matcher = ["matchers", "failed", "default", "a matcher runs"];
    until_found(t, HASTY, &[no_matcher], &["admission", "database"]).await;
    t.stack.thaw("matcher");

    // The postmaster stops first and resumes last, so that no backend comes or goes meanwhile.
    t.stack.freeze("postgres");
    let postgres = descendants(t.stack.pid("postgres"));
    let signal_postgres = |how| {
        let alive = postgres.iter().rev().filter(|&&pid| is_alive(pid));
        alive.for_each(|&pid| signal(pid, how));
    };
    signal_postgres(Signal::SIGSTOP);
    t.stack.freeze("webhook");
    let faults = [
        ["database", "failed", "", "queue.database_url"],
        ["admission", "failed", "", "until the webhook answers"],
    ];
    until_found(t, HASTY, &faults, &["queue", "webhook-rules"]).await;
    signal_postgres(Signal::SIGCONT);
    t.stack.thaw("webhook");
}

async fn mistakes(t: &Scope) {
    let stuck = pod_with_claim(t, "stuck", "absent.example.com");
    stuck.create().await;
    let id = t.until_state("stuck", State::Assumed).await.id;
    let age = "UPDATE sluice.transitions SET at = at - interval '1 hour' WHERE job_id = $1";
    let aged = sqlx::query(age).bind(id).execute(&t.database).await;
    aged.unwrap();

    let label = |namespace, label| t.kubectl(&["label", "--overwrite", "ns", namespace, label]);
    label(&t.namespace, "sluice.dev/queue=ghost").ok();
    label("kube-public", "sluice.dev/managed=True").ok();
    let verb = json!({"op": "replace", "path": "/rules/0/verbs/0", "value": "list"});
    patch(t, "clusterrole/sluice-webhook", verb);
    // Its selector matches no object, so it is never called.
    let rival = json!({"webhooks": [{
        "name": "mpod.kb.io",
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
        "objectSelector": {"matchLabels": {"never": "set"}},
        "clientConfig": {"service": {"namespace": t.namespace, "name": "absent"}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }]});
    let version = "admissionregistration.k8s.io/v1";
    apply(t, version, "MutatingWebhookConfiguration", "kueue", rival);
    let home = Scope::named(t.stack.clone(), "sluice-system").await;
    let labels =
        json!({"app.kubernetes.io/name": "sluice", "app.kubernetes.io/component": "queue"});
    deployment(&home, "sluice-queue", &labels, &home.pod("large").cpu("99"));
    let data = json!({"tls.crt": expired_certificate(), "tls.key": ""});
    let secret = json!({"type": "kubernetes.io/tls", "data": data});
    apply(&home, "v1", "Secret", "sluice-queue-tls", secret);
    let path = "/webhooks/0/clientConfig/caBundle";
    let bundle = json!({"op": "replace", "path": path, "value": expired_certificate()});
    patch(t, "mutatingwebhookconfiguration/sluice", bundle);
    t.kubectl(&["delete", "crd", "queues.sluice.dev"]).ok();

    let describe = format!("sluice describe {id}");
    let faults = [
        ["starts", "warning", "assumed for over", &describe],
        ["namespaces", "failed", "queue ghost", "Create that Queue"],
        ["namespaces", "warning", "kube-public", "managed=true"],
        [
            "rights",
            "failed",
            "may not get persistentvolumeclaims",
            "role sluice-webhook",
        ],
        ["rivals", "warning", "kueue", "namespaceSelector"],
        ["workloads", "failed", "Unschedulable", "describe pod"],
        ["certificates", "failed", "expired", "cronjob/sluice-renew"],
        ["webhook-rules", "failed", "expired", "helm upgrade"],
        ["admission", "failed", "x509", "does not trust"],
        ["queue-crd", "failed", "not served", "helm upgrade"],
    ];
    until_found(t, PATIENT, &faults, &["api-server", "token", "pools"]).await;

    (t.kubectl(&["delete", "mutatingwebhookconfiguration", "sluice"])).ok();
    let faults = [
        ["webhook-rules", "failed", "skips the queue", "helm upgrade"],
        ["admission", "failed", "not claimed", "webhook-rules"],
    ];
    until_found(t, PATIENT, &faults, &[]).await;
}
