//! What pods count for in a namespace's ResourceQuotas, and what those have left.

use k8s_openapi::api::core::v1::{PodSpec, ResourceQuota};
use sluice_model::{Headroom, QuotaCharge};

use crate::{
    pod_request,
    quantity::{Amounts, round_down},
    request::pod_limits,
};

/// What one pod counts for in a quota.
pub fn pod_charge(spec: &PodSpec) -> QuotaCharge {
    QuotaCharge {
        requests: pod_request(spec),
        limits: pod_limits(spec),
    }
}

/// What is left under each key of a quota. One with scopes has no entries, since it may not cover
/// a given pod.
pub fn headroom(quota: &ResourceQuota) -> Vec<Headroom> {
    let spec = quota.spec.as_ref().filter(|spec| {
        let selector = spec.scope_selector.as_ref();
        let expressions = selector.and_then(|s| s.match_expressions.as_ref());
        spec.scopes.as_ref().is_none_or(Vec::is_empty) && expressions.is_none_or(Vec::is_empty)
    });
    let used = Amounts::of(quota.status.as_ref().and_then(|s| s.used.as_ref()));
    let entry = |(key, hard): (&str, u128)| {
        let left = hard.saturating_sub(used.0.get(key).copied().unwrap_or(0));
        Headroom {
            quota: quota.metadata.name.clone().unwrap_or_default(),
            key: key.into(),
            hard: round_down(Headroom::resource(key), hard),
            left: round_down(Headroom::resource(key), left),
        }
    };
    let hard = Amounts::of(spec.and_then(|spec| spec.hard.as_ref()));
    hard.0.into_iter().map(entry).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn refusal(spec: Value, used: Value, pods: u32) -> Option<String> {
        let quota = json!({"metadata": {"name": "team"}, "spec": spec, "status": {"used": used}});
        let resources = json!({"requests": {"cpu": "500m"}, "limits": {"cpu": "2"}});
        let pod = json!({"containers": [{"name": "c", "resources": resources}]});
        let mut charge = QuotaCharge::default();
        charge.add(&pod_charge(&from_value(pod).unwrap()), pods);
        let entries = headroom(&from_value(quota).unwrap());
        let short = entries.iter().find(|it| charge.under(&it.key) > it.left)?;
        Some(short.shortage(&charge).message().into())
    }

    #[test]
    fn a_refusal_gives_the_figures() {
        let spec = json!({"hard": {"pods": "6", "count/secrets": "0"}});
        assert_eq!(refusal(spec.clone(), json!({"pods": "2"}), 4), None);
        assert_eq!(
            refusal(spec, json!({"pods": "4"}), 4).unwrap(),
            "needs 4 pods to start, but too little of the 6 that ResourceQuota team allows is left"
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
