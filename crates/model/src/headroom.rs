//! Kubernetes' ResourceQuotas, which bound the pods that a namespace may create.

use crate::{Figures, Measure, Reason, ReasonCode, ResourceName, Resources};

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
        let (quota, mut figures) = (&self.quota, Figures::default());
        let needed = self.need(charge, &mut figures);
        let hard = figures.state(Measure::Limit, Self::resource(&self.key), self.hard);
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
        figures.into_reason(ReasonCode::ResourceQuota, message)
    }

    /// Why these pods must wait although some of the quota may be left.
    pub fn kept_for_another(&self, charge: &QuotaCharge) -> Reason {
        let (quota, mut figures) = (&self.quota, Figures::default());
        let needed = self.need(charge, &mut figures);
        let message = format!(
            "needs {needed} to start, but room in ResourceQuota {quota} is kept for a job of its \
             namespace that is ahead of it"
        );
        figures.into_reason(ReasonCode::ResourceQuota, message)
    }

    /// What the pods count for under this key, as in `2 requests.cpu`.
    fn need(&self, charge: &QuotaCharge, figures: &mut Figures) -> String {
        let key = &self.key;
        let needed = figures.state(Measure::Needed, Self::resource(key), charge.under(key));
        match (needed.resource.as_str(), needed.amount) {
            (ResourceName::PODS, 1) => needed.named(),
            _ => format!("{needed} {key}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_has_the_figures_of_its_sentence() {
        let headroom = Headroom {
            quota: "team".into(),
            key: "requests.cpu".into(),
            hard: 4000,
            left: 0,
        };
        let charge = QuotaCharge {
            requests: Resources::from_iter([("cpu", 1500)]),
            limits: Resources::default(),
        };
        let message = "needs 1500m requests.cpu to start, but too little of the 4 that \
                       ResourceQuota team allows is left";
        let expected = Reason::new(ReasonCode::ResourceQuota, message)
            .with(Measure::Needed, "cpu", 1500)
            .with(Measure::Limit, "cpu", 4000);
        assert_eq!(headroom.shortage(&charge), expected);
    }
}
