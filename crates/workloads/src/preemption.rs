//! What Gödel's annotations and PodDisruptionBudgets say about preemption.

use std::time::Duration;

use k8s_openapi::{
    api::policy::v1::PodDisruptionBudget, apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;
use sluice_model::{Budget, PreemptionPolicy, VictimFilter};

use crate::{godel::Reader, plain_name, selectors::label_selector};

const CAN_BE_PREEMPTED: &str = "godel.bytedance.com/can-be-preempted";
const PROTECTION: &str = "godel.bytedance.com/protection-duration-from-preemption";
const POTENTIAL_VICTIMS: &str = "godel.bytedance.com/potential-victims";
const POLICY: &str = "godel.bytedance.com/preemption-policy";
const APPLICATION: &str = "godel.bytedance.com/application-name";

const MOST_VICTIMS: usize = 1000;

/// What one pod, owner or PriorityClass says. Whatever it leaves unset, the next one out decides.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PreemptionTerms {
    preemptible: Option<bool>,
    protected_for: Option<Duration>,
    never_preempts: Option<bool>,
    application: Option<String>,
    victims: Option<Vec<VictimFilter>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Victim {
    queue: Option<String>,
    application: Option<String>,
}

fn victims(text: &str) -> Option<Vec<VictimFilter>> {
    let listed: Vec<Victim> = serde_json::from_str(text).ok()?;
    let given = |name: Option<String>| {
        name.filter(|name| !name.is_empty())
            .map(|it| plain_name(&it))
    };
    let filter = |victim: Victim| VictimFilter {
        queue: given(victim.queue).map(Into::into),
        application: given(victim.application),
    };
    (listed.len() <= MOST_VICTIMS).then(|| listed.into_iter().map(filter).collect())
}

impl PreemptionTerms {
    /// What could be read, and a sentence for each value that could not.
    pub fn read(meta: &ObjectMeta) -> (Self, Vec<String>) {
        let mut reader = Reader::new(meta);
        let terms = Self {
            preemptible: reader.read(CAN_BE_PREEMPTED, r#""true" or "false""#, |text| {
                text.to_ascii_lowercase().parse().ok()
            }),
            protected_for: reader.read(PROTECTION, r#"whole seconds, such as "600""#, |text| {
                Some(Duration::from_secs(text.parse::<u32>().ok()?.into()))
            }),
            never_preempts: reader.read(POLICY, r#""Never" or "PreemptLowerPriority""#, |text| {
                matches!(text, "Never" | "PreemptLowerPriority").then_some(text == "Never")
            }),
            application: reader.read(APPLICATION, "a name of up to 253 characters", |text| {
                (text.len() <= 253).then(|| plain_name(text))
            }),
            victims: reader.read(
                POTENTIAL_VICTIMS,
                r#"a JSON list of up to 1000, such as [{"queue": "batch", "application": "crawl"}]"#,
                victims,
            ),
        };
        (terms, reader.problems)
    }

    /// Fills whatever is unset from `outer`.
    #[must_use]
    pub fn or(self, outer: &Self) -> Self {
        Self {
            preemptible: self.preemptible.or(outer.preemptible),
            protected_for: self.protected_for.or(outer.protected_for),
            never_preempts: self.never_preempts.or(outer.never_preempts),
            application: self.application.or_else(|| outer.application.clone()),
            victims: self.victims.or_else(|| outer.victims.clone()),
        }
    }

    /// With a pod's or class's `preemptionPolicy`. Kubernetes fills that in, so only `Never` counts.
    #[must_use]
    pub fn with_policy(mut self, never: bool) -> Self {
        self.never_preempts = never.then_some(true).or(self.never_preempts);
        self
    }

    /// Adds one member to a gang, which is as protected and as restrained as its strictest.
    pub fn join(self, gang: &mut PreemptionPolicy) {
        gang.protected |= self.preemptible == Some(false);
        gang.never_preempts |= self.never_preempts == Some(true);
        gang.protected_for = (gang.protected_for).max(self.protected_for.unwrap_or_default());
        gang.application = gang.application.take().or(self.application);
        gang.victims = gang.victims.take().or(self.victims);
    }
}

/// Absent if it covers no pod. Until Kubernetes has counted its pods, it allows no disruption.
pub fn budget(budget: &PodDisruptionBudget) -> Option<Budget> {
    let (meta, status) = (&budget.metadata, budget.status.as_ref());
    let current = status.filter(|status| status.observed_generation >= meta.generation);
    let allowed = current.and_then(|status| u32::try_from(status.disruptions_allowed).ok());
    Some(Budget {
        namespace: meta.namespace.as_deref()?.into(),
        name: meta.name.clone()?,
        selector: label_selector(budget.spec.as_ref()?.selector.as_ref()?),
        allowed: allowed.unwrap_or(0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(entries: &[(&str, &str)]) -> (PreemptionTerms, Vec<String>) {
        let entries = entries.iter().map(|&(k, v)| (k.to_owned(), v.to_owned()));
        PreemptionTerms::read(&ObjectMeta {
            annotations: Some(entries.collect()),
            ..ObjectMeta::default()
        })
    }

    #[test]
    fn a_class_counts_only_where_the_pod_is_silent() {
        let (class, _) = read(&[(CAN_BE_PREEMPTED, "false")]);
        for (own, protected) in [("", true), ("true", false)] {
            let mut gang = PreemptionPolicy::default();
            let (pod, _) = read(&[(CAN_BE_PREEMPTED, own)]);
            pod.or(&class).join(&mut gang);
            assert_eq!(gang.protected, protected, "{own:?}");
        }
    }

    #[test]
    fn victims_are_a_json_list_whose_empty_parts_match_anything() {
        let (terms, _) = read(&[(POTENTIAL_VICTIMS, r#"[{"queue":"a","application":""}]"#)]);
        let only = VictimFilter {
            queue: Some("a".into()),
            application: None,
        };
        assert_eq!(terms.victims, Some(vec![only]));
        let (_, told) = read(&[(POTENTIAL_VICTIMS, "a/b"), (PROTECTION, "10m")]);
        assert!(told[0].ends_with(r#"is "10m", but must be whole seconds, such as "600""#));
        assert!(told[1].contains("must be a JSON list"));
    }
}
