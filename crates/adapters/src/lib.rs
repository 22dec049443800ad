//! The kinds of workload that Sluice queues, and its support for other projects' resources.
//!
//! Each is an [`Adapter`], and [`all`] is the one list of them. Their formats are read in
//! `sluice-workloads`; what the controller keeps and does about them is here.

mod flux_jobs;
mod godel;
mod job_sets;
mod leader_worker_sets;
mod pod_groups;
mod settings;

use sluice_controller_core::{Adapter, Suspends};
use sluice_workloads::{BatchJob, Suspendable};

pub use self::settings::Settings;

/// Every adapter. Where two would put one pod in a group, the earlier wins.
pub fn all(settings: &Settings) -> Vec<Box<dyn Adapter>> {
    let mut all: Vec<Box<dyn Adapter>> = vec![
        Box::new(Suspends(&BatchJob)),
        Box::new(pod_groups::PodGroups::new(settings)),
        Box::new(job_sets::JobSets::default()),
        Box::new(leader_worker_sets::LeaderWorkerSets::default()),
        Box::new(godel::Godel::new(settings)),
    ];
    if settings.flux_jobs {
        all.push(Box::new(flux_jobs::FluxJobs::default()));
    }
    all
}

/// The kinds that the webhook suspends.
pub fn suspendable_kinds() -> Vec<&'static dyn Suspendable> {
    all(&Settings::default())
        .iter()
        .filter_map(|it| it.suspends())
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::Value;
    use sluice_controller_core::AdapterWatch;
    use sluice_workloads::ObjectKind;

    use super::*;

    macro_rules! chart_file {
        ($path:literal) => {
            serde_saphyr::from_multiple::<Value>(include_str!(concat!(
                "../../../deploy/helm/sluice/files/",
                $path
            )))
            .unwrap()
        };
    }

    /// Whether a rule of one of the objects is about this kind, and has `word` in its list `field`.
    fn has_rule(objects: &[Value], kind: ObjectKind, field: &str, word: &str) -> bool {
        let lists =
            |list: &Value, word: &str| list.as_array().into_iter().flatten().any(|it| it == word);
        let mut rules = objects
            .iter()
            .filter_map(|it| it["rules"].as_array())
            .flatten();
        rules.any(|rule| {
            lists(&rule["apiGroups"], kind.group_and_version().0)
                && lists(&rule["resources"], kind.plural)
                && lists(&rule[field], word)
        })
    }

    #[test]
    fn the_chart_has_the_rights_and_the_webhook_rules_that_each_adapter_needs() {
        let roles = [
            chart_file!("rbac/controller.yaml"),
            chart_file!("rbac/controller-kuscia.yaml"),
        ]
        .concat();
        let rules = chart_file!("webhook-rules.yaml");
        let webhooks = rules[0]["webhooks"].as_array().unwrap();
        let needs = |kind, verb| {
            assert!(
                has_rule(&roles, kind, "verbs", verb),
                "the controller may not {verb} {kind:?}"
            )
        };
        for adapter in all(&Settings {
            flux_jobs: true,
            ..Settings::default()
        }) {
            for AdapterWatch::Plain(kind) | AdapterWatch::Owner(kind) in adapter.watches() {
                ["list", "watch"]
                    .into_iter()
                    .for_each(|verb| needs(kind, verb));
            }
            if let Some(kind) = adapter.suspends().map(Suspendable::kind) {
                ["list", "watch", "patch"]
                    .into_iter()
                    .for_each(|verb| needs(kind, verb));
                for operation in ["CREATE", "UPDATE"] {
                    assert!(
                        has_rule(webhooks, kind, "operations", operation),
                        "the webhook sees no {operation} of {kind:?}"
                    );
                }
            }
        }
    }
}
