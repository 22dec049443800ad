//! Whether the API server asks the webhook, and the webhook claims.

use k8s_openapi::api::{admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Pod};
use kube::{Api, ResourceExt, api::PostParams};
use serde_json::{Value, json};
use sluice_runtime::certificate_lives;
use sluice_workloads::keys::SCHEDULER_NAME;

use super::{
    certificates::fault,
    finding::{Check, Findings, MOST_NAMED, REINSTALL},
};
use crate::cluster::{Cluster, WEBHOOK_RULES};

const HOOKS: [&str; 5] = [
    "pods.sluice.dev",
    "pod-updates.sluice.dev",
    "pod-resizes.sluice.dev",
    "daemon-sets.sluice.dev",
    "workloads.sluice.dev",
];
pub(super) const REVIVE: &str = "Managed namespaces take no new work until the webhook answers. \
    See that it runs, and that no firewall or NetworkPolicy keeps the API server from it. To go on \
    without Sluice, run `sluice disengage`.";

pub(super) async fn rules(cluster: &Cluster) -> Findings {
    let check = Check::WebhookRules;
    let api = cluster.api::<MutatingWebhookConfiguration>();
    let Some(rules) = api.get_opt(WEBHOOK_RULES).await? else {
        let message = format!(
            "there is no MutatingWebhookConfiguration {WEBHOOK_RULES}, so all work skips the queue"
        );
        return Ok(vec![check.failed(message, REINSTALL)]);
    };
    let hooks = rules.webhooks.unwrap_or_default();
    let mut faults = Vec::new();
    for name in HOOKS {
        let Some(hook) = hooks.iter().find(|hook| hook.name == name) else {
            faults.push(check.failed(format!("the rule {name} is missing"), REINSTALL));
            continue;
        };
        if hook.failure_policy.as_deref() == Some("Ignore") {
            let message = format!("{name} lets work skip the queue while the webhook is down");
            faults.push(check.warning(message, "Set its failurePolicy to Fail."));
        }
        let bundle = hook.client_config.ca_bundle.as_ref();
        // While an authority is being replaced, the bundle holds the old one too.
        let lives = certificate_lives(bundle.map(|pem| pem.0.as_slice()).unwrap_or_default());
        let longest = lives.iter().max_by_key(|life| life.end);
        let fix = format!("{REINSTALL} With cert-manager, see that its CA injector runs.");
        let what = format!("the authority in the caBundle of {name}");
        faults.extend(fault(check, &what, longest, &fix));
    }
    Ok(check.unless(faults, "present, with an authority that is in date"))
}

pub(super) async fn claim(cluster: &Cluster) -> Findings {
    let check = Check::Admission;
    let pod = serde_json::from_value(trial_pod()).map_err(kube::Error::SerdeError)?;
    let dry_run = PostParams {
        dry_run: true,
        field_manager: None,
    };
    let mut finding = check.skipped("needs a managed namespace");
    for namespace in cluster.managed().await?.iter().take(MOST_NAMED) {
        let namespace = namespace.name_any();
        let pods = Api::<Pod>::namespaced(cluster.client.clone(), &namespace);
        finding = match pods.create(&dry_run, &pod).await {
            Ok(pod) => match pod.spec.and_then(|spec| spec.scheduler_name) {
                Some(name) if name == SCHEDULER_NAME => {
                    check.ok(format!("a trial pod in {namespace} was claimed"))
                }
                _ => check.failed(
                    format!("a trial pod in {namespace} was not claimed"),
                    "Mend any fault in webhook-rules or rivals. If you are among \
                     webhook.exempt_users or exempt_groups, run this as another user.",
                ),
            },
            Err(kube::Error::Api(status)) if status.code == 500 => {
                let said = &status.message;
                let fix = match () {
                    () if !HOOKS.iter().any(|hook| said.contains(hook)) => {
                        "Mend or remove whatever that names; it is not Sluice's webhook."
                    }
                    () if said.contains("x509") => &format!(
                        "The API server does not trust the webhook's certificate. {REINSTALL}"
                    ),
                    () => REVIVE,
                };
                check.failed(format!("no pod can be made in {namespace}: {said}"), fix)
            }
            // A quota or a policy hides the answer, which another namespace may give.
            Err(kube::Error::Api(status)) if status.code < 500 => {
                finding = check.skipped(format!("a trial pod was refused: {}", status.message));
                continue;
            }
            Err(error) => return Err(error),
        };
        break;
    }
    Ok(vec![finding])
}

/// For dry runs. It passes the strictest Pod Security level, and quotas that demand limits.
pub(super) fn trial_pod() -> Value {
    let amounts = json!({"cpu": "100m", "memory": "64Mi"});
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"generateName": "sluice-doctor-"},
        "spec": {"containers": [{
            "name": "main",
            "image": "registry.k8s.io/pause:3.10",
            "resources": {"requests": amounts, "limits": amounts},
            "securityContext": {
                "runAsNonRoot": true,
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }]},
    })
}
