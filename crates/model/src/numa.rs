//! Pods that are bound to some of a node's NUMA nodes.

use std::collections::BTreeMap;

use crate::{ResourceName, Resources};

/// What each of a node's NUMA nodes offers, by its number. Empty if that is not known.
pub type NumaNodes = BTreeMap<u8, Resources>;

/// A pod's wish to be bound to NUMA nodes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NumaAsk {
    /// It takes whole NUMA nodes, as many as it needs. Otherwise it must fit in one, which it may share.
    pub exclusive: bool,
    /// What must come from its NUMA nodes, besides CPU and memory.
    pub aligned: Vec<ResourceName>,
}

/// NUMA nodes numbered below 64, one bit each. Empty for a pod that is bound to none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NumaSet(pub u64);

impl NumaSet {
    pub fn iter(self) -> impl Iterator<Item = u8> {
        (0..64).filter(move |number| self.0 >> number & 1 == 1)
    }
}

impl FromIterator<u8> for NumaSet {
    fn from_iter<I: IntoIterator<Item = u8>>(numbers: I) -> Self {
        let bits = numbers
            .into_iter()
            .filter_map(|number| 1u64.checked_shl(number.into()));
        Self(bits.fold(0, |set, bit| set | bit))
    }
}
