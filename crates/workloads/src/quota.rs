//! Whether a namespace's ResourceQuota would let some pods be created.

use k8s_openapi::api::core::v1::{PodSpec, ResourceQuota};
use sluice_model::{Reason, ReasonCode, ResourceName, Resources};

use crate::{
    pod_request,
    quantity::{Amounts, round_down},
    request::pod_limits,
};

/// What one pod counts for in a quota.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Charge {
    requests: Resources,
    limits: Resources,
}

impl Charge {
    pub fn of(spec: &PodSpec) -> Self {
        Self {
            requests: pod_request(spec),
            limits: pod_limits(spec),
        }
    }

    fn under(&self, key: &str) -> u64 {
        let list = match key.starts_with("limits.") {
            true => &self.limits,
            false => &self.requests,
        };
        list.get(resource(key))
    }
}

/// The resource that a key of a quota counts.
fn resource(key: &str) -> &str {
    let prefixes = ["requests.", "limits.", "count/"];
    let bare = prefixes.iter().find_map(|prefix| key.strip_prefix(prefix));
    bare.unwrap_or(key)
}

/// What is left of a quota. One with scopes has no entries, since it may not cover a given pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Headroom {
    quota: String,
    entries: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Entry {
    key: String,
    hard: u64,
    left: u64,
}

impl Headroom {
    pub fn of(quota: &ResourceQuota) -> Self {
        let spec = quota.spec.as_ref().filter(|spec| {
            let selector = spec.scope_selector.as_ref();
            let expressions = selector.and_then(|s| s.match_expressions.as_ref());
            spec.scopes.as_ref().is_none_or(Vec::is_empty) && expressions.is_none_or(Vec::is_empty)
        });
        let used = Amounts::of(quota.status.as_ref().and_then(|s| s.used.as_ref()));
        let entry = |(key, hard): (&str, u128)| {
            let left = hard.saturating_sub(used.0.get(key).copied().unwrap_or(0));
            Entry {
                key: key.into(),
                hard: round_down(resource(key), hard),
                left: round_down(resource(key), left),
            }
        };
        let hard = Amounts::of(spec.and_then(|spec| spec.hard.as_ref()));
        Self {
            quota: quota.metadata.name.clone().unwrap_or_default(),
            entries: hard.0.into_iter().map(entry).collect(),
        }
    }

    /// Why these pods, each so many times, could not exist together even if nothing else did.
    pub fn never_admits(&self, pods: &[(Charge, u32)]) -> Option<Reason> {
        self.entries.iter().find_map(|Entry { key, hard, .. }| {
            let each = |(charge, count): &(Charge, u32)| {
                charge.under(key).saturating_mul((*count).into())
            };
            let needed = pods.iter().map(each).fold(0, u64::saturating_add);
            (needed > *hard).then(|| {
                let unit = ResourceName::from(resource(key));
                let (needed, hard, quota) = (unit.show(needed), unit.show(*hard), &self.quota);
                let message = format!(
                    "it needs {needed} {key} to start, but ResourceQuota {quota} allows {hard} in all; \
                     ask for less, or have the quota raised"
                );
                Reason::new(ReasonCode::ResourceQuota, message)
            })
        })
    }

    /// Why this many more pods would be refused, if they would.
    pub fn refuses(&self, charge: &Charge, pods: u32) -> Option<Reason> {
        self.entries.iter().find_map(|Entry { key, hard, left }| {
            let needed = charge.under(key).saturating_mul(pods.into());
            (needed > *left).then(|| {
                let unit = ResourceName::from(resource(key));
                let [needed, left, hard] = [needed, *left, *hard].map(|amount| unit.show(amount));
                let quota = &self.quota;
                let message = format!(
                    "needs {needed} {key} to start, but ResourceQuota {quota} has {left} of {hard} left"
                );
                Reason::new(ReasonCode::ResourceQuota, message)
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn refusal(spec: Value, used: Value, pods: u32) -> Option<String> {
        let quota = json!({"metadata": {"name": "team"}, "spec": spec, "status": {"used": used}});
        let resources = json!({"requests": {"cpu": "500m"}, "limits": {"cpu": "2"}});
        let pod = json!({"containers": [{"name": "c", "resources": resources}]});
        let charge = Charge::of(&from_value(pod).unwrap());
        let reason = Headroom::of(&from_value(quota).unwrap()).refuses(&charge, pods)?;
        Some(reason.message().into())
    }

    #[test]
    fn a_refusal_gives_the_figures() {
        let spec = json!({"hard": {"pods": "6", "count/secrets": "0"}});
        assert_eq!(refusal(spec.clone(), json!({"pods": "2"}), 4), None);
        assert_eq!(
            refusal(spec, json!({"pods": "4"}), 4).unwrap(),
            "needs 4 pods to start, but ResourceQuota team has 2 of 6 left"
        );
    }

    #[test]
    fn requests_and_limits_are_counted_apart() {
        let hard = |key: &str| json!({"hard": {key: "1500m"}});
        assert_eq!(refusal(hard("requests.cpu"), json!({}), 3), None);
        assert!(refusal(hard("cpu"), json!({}), 4).is_some());
        assert!(refusal(hard("limits.cpu"), json!({}), 1).is_some());
    }

    #[test]
    fn a_scoped_quota_is_left_to_the_api_server() {
        let spec = json!({"hard": {"pods": "0"}, "scopes": ["BestEffort"]});
        assert_eq!(refusal(spec, json!({}), 1), None);
    }
}
