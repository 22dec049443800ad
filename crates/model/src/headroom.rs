//! Kubernetes' ResourceQuotas, which bound the pods that a namespace may create.

use crate::{Reason, ReasonCode, ResourceName, Resources};

/// What some pods count for in a ResourceQuota.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct QuotaCharge {
    /// Includes one of the resource `pods` for each pod.
    pub requests: Resources,
    pub limits: Resources,
}

impl QuotaCharge {
    /// Adds `count` times `other`.
    pub fn add(&mut self, other: &Self, count: u32) {
        let times = |amounts: &Resources| -> Resources {
            let each = amounts.iter();
            each.map(|(name, amount)| (name.clone(), amount.saturating_mul(count.into())))
                .collect()
        };
        self.requests.add(&times(&other.requests));
        self.limits.add(&times(&other.limits));
    }

    pub fn subtract(&mut self, other: &Self) {
        self.requests.subtract(&other.requests);
        self.limits.subtract(&other.limits);
    }

    /// How much it counts for under one key of a quota, such as `limits.cpu`.
    pub fn under(&self, key: &str) -> u64 {
        let amounts = match key.starts_with("limits.") {
            true => &self.limits,
            false => &self.requests,
        };
        amounts.get(Headroom::resource(key))
    }
}

/// What is left under one key of one ResourceQuota.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Headroom {
    /// The ResourceQuota's name.
    pub quota: String,
    /// A key of its `spec.hard`, such as `pods` or `requests.cpu`.
    pub key: String,
    pub hard: u64,
    pub left: u64,
}

impl Headroom {
    /// The resource that a key of a quota counts: `cpu` for `requests.cpu`.
    pub fn resource(key: &str) -> &str {
        let prefixes = ["requests.", "limits.", "count/"];
        let bare = prefixes.iter().find_map(|prefix| key.strip_prefix(prefix));
        bare.unwrap_or(key)
    }

    /// Why these pods must wait for others to end. It leaves out how much is left, so that the
    /// reasons of a long backlog need no rewriting as that changes.
    pub fn shortage(&self, charge: &QuotaCharge) -> Reason {
        let (quota, needed) = (&self.quota, self.need(charge));
        let hard = ResourceName::from(Self::resource(&self.key)).show(self.hard);
        let message = match charge.under(&self.key) > self.hard {
            true => format!(
                "it needs {needed} to start, but ResourceQuota {quota} allows {hard} in all; \
                 ask for less, or have the quota raised"
            ),
            false => format!(
                "needs {needed} to start, but too little of the {hard} that ResourceQuota \
                 {quota} allows is left"
            ),
        };
        Reason::new(ReasonCode::ResourceQuota, message)
    }

    /// Why these pods must wait although some of the quota may be left.
    pub fn kept_for_another(&self, charge: &QuotaCharge) -> Reason {
        let (quota, needed) = (&self.quota, self.need(charge));
        let message = format!(
            "needs {needed} to start, but room in ResourceQuota {quota} is kept for a job of its \
             namespace that is ahead of it"
        );
        Reason::new(ReasonCode::ResourceQuota, message)
    }

    fn need(&self, charge: &QuotaCharge) -> String {
        let (key, amount) = (&self.key, charge.under(&self.key));
        match (Self::resource(key), amount) {
            (ResourceName::PODS, 1) => "1 pod".into(),
            (resource, _) => format!("{} {key}", ResourceName::from(resource).show(amount)),
        }
    }
}
