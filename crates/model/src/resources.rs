//! Amounts of CPU, memory and anything else that a node can offer.

use std::{borrow::Borrow, collections::BTreeMap, fmt, sync::Arc};

crate::ids::name!(
    /// A Kubernetes resource name, such as `cpu` or `nvidia.com/gpu`.
    ResourceName
);

impl ResourceName {
    pub const CPU: &str = "cpu";
    pub const MEMORY: &str = "memory";
    /// Every pod requests one, so that a node's pod limit is a resource like any other.
    pub const PODS: &str = "pods";

    /// An amount as `kubectl` would show it: `500m`, `16Gi`, `8`.
    pub fn show(&self, amount: u64) -> String {
        let name = self.as_str();
        if name == Self::CPU {
            return match amount % 1000 {
                0 => (amount / 1000).to_string(),
                _ => format!("{amount}m"),
            };
        }
        let is_bytes = name.ends_with(Self::MEMORY)
            || name == "ephemeral-storage"
            || name.starts_with("hugepages-");
        let unit = [(40, "Ti"), (30, "Gi"), (20, "Mi"), (10, "Ki")]
            .into_iter()
            .find(|&(shift, _)| is_bytes && amount > 0 && amount.trailing_zeros() >= shift);
        match unit {
            Some((shift, suffix)) => format!("{}{suffix}", amount >> shift),
            None => amount.to_string(),
        }
    }
}

/// CPU counts thousandths of a core, and all else whole units, as in kube-scheduler.
/// An absent resource and a zero amount are the same thing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resources(
    /// Sorted by name. There are seldom more than four, and one of these for every node and shape.
    Vec<(ResourceName, u64)>,
);

impl Resources {
    pub fn get(&self, name: &str) -> u64 {
        self.find(name).map_or(0, |index| self.0[index].1)
    }

    pub fn set(&mut self, name: ResourceName, amount: u64) {
        match (self.find(name.as_str()), amount) {
            (Ok(index), 0) => drop(self.0.remove(index)),
            (Ok(index), _) => self.0[index].1 = amount,
            (Err(_), 0) => {}
            (Err(index), _) => self.0.insert(index, (name, amount)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&ResourceName, u64)> {
        self.0.iter().map(|(name, amount)| (name, *amount))
    }

    pub fn add(&mut self, other: &Self) {
        self.merge(other, u64::saturating_add);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.merge(other, u64::saturating_sub);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Raises each amount to at least `other`'s.
    pub fn raise_to(&mut self, other: &Self) {
        self.merge(other, u64::max);
    }

    fn find(&self, name: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(own, _)| own.as_str().cmp(name))
    }

    fn merge(&mut self, other: &Self, combine: fn(u64, u64) -> u64) {
        for (name, amount) in other.iter() {
            self.set(name.clone(), combine(self.get(name.as_str()), amount));
        }
    }
}

impl<N: Into<ResourceName>> FromIterator<(N, u64)> for Resources {
    fn from_iter<I: IntoIterator<Item = (N, u64)>>(amounts: I) -> Self {
        let present = amounts.into_iter().filter(|&(_, amount)| amount > 0);
        let sorted: BTreeMap<_, _> = present.map(|(name, it)| (name.into(), it)).collect();
        Self(sorted.into_iter().collect())
    }
}

/// `4 cpu, 16Gi memory`. The one pod that every request includes is left out.
impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> = self
            .iter()
            .filter(|&(name, amount)| (name.as_str(), amount) != (ResourceName::PODS, 1))
            .map(|(name, amount)| format!("{} {name}", name.show(amount)))
            .collect();
        if parts.is_empty() {
            return f.write_str("no resources");
        }
        f.write_str(&parts.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_read_as_kubectl_shows_them() {
        let request = Resources::from_iter([
            ("cpu", 1500),
            ("memory", 3 << 29),
            ("nvidia.com/gpu", 1024),
            ("pods", 1),
        ]);
        assert_eq!(
            request.to_string(),
            "1500m cpu, 1536Mi memory, 1024 nvidia.com/gpu"
        );
    }

    #[test]
    fn sums_saturate() {
        let mut total = Resources::from_iter([("cpu", u64::MAX)]);
        total.add(&Resources::from_iter([("cpu", 1), ("memory", 2)]));
        assert_eq!((total.get("cpu"), total.get("memory")), (u64::MAX, 2));
    }
}
