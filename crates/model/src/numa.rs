//! Pods that are bound to some of a node's NUMA nodes, which are called cells here.

use std::collections::BTreeMap;

use crate::{ResourceName, Resources};

/// What each of a node's cells offers, by its number. Empty if that is not known.
pub type Cells = BTreeMap<u8, Resources>;

/// A pod's wish to be bound to cells.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NumaAsk {
    /// It takes whole cells, as many as it needs. Otherwise it must fit in one, which it may share.
    pub exclusive: bool,
    /// What must come from its cells, besides CPU and memory.
    pub aligned: Vec<ResourceName>,
}

/// Cells numbered below 64, one bit each. Empty for a pod that is bound to none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CellSet(pub u64);

impl CellSet {
    pub fn iter(self) -> impl Iterator<Item = u8> {
        (0..64).filter(move |cell| self.0 >> cell & 1 == 1)
    }
}

impl FromIterator<u8> for CellSet {
    fn from_iter<I: IntoIterator<Item = u8>>(cells: I) -> Self {
        let bits = cells
            .into_iter()
            .filter_map(|cell| 1u64.checked_shl(cell.into()));
        Self(bits.fold(0, |set, bit| set | bit))
    }
}
