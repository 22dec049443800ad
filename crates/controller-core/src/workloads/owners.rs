//! Who owns whom, and so which keys each pod inherits.

use std::sync::Arc;

use sluice_workloads::Asks;

use crate::{
    digest::{Owner, OwnerDigest, OwnerId},
    tables::{Map, Set, link, unlink},
};

/// Real chains are two long. A made-up one may be a cycle.
const LONGEST_CHAIN: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Owners {
    all: Map<OwnerId, OwnerDigest>,
    /// The owners that each owner owns, such as a Deployment's ReplicaSets.
    children: Map<OwnerId, Set<OwnerId>>,
}

impl Owners {
    /// Returns whether that changes anything.
    pub(super) fn put(&mut self, id: &OwnerId, digest: OwnerDigest) -> bool {
        if self.all.get(id) == Some(&digest) {
            return false;
        }
        self.remove(id);
        if let Some(above) = &digest.owner {
            link(&mut self.children, &above.id, id.clone());
        }
        self.all.insert(id.clone(), digest);
        true
    }

    pub(super) fn remove(&mut self, id: &OwnerId) {
        if let Some(above) = self.all.remove(id).and_then(|digest| digest.owner) {
            unlink(&mut self.children, &above.id, id);
        }
    }

    pub(super) fn get(&self, id: &OwnerId) -> Option<&OwnerDigest> {
        self.all.get(id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&OwnerId, &OwnerDigest)> {
        self.all.iter()
    }

    pub(super) fn children(&self, id: &OwnerId) -> impl Iterator<Item = &OwnerId> + use<'_> {
        self.children.get(id).into_iter().flatten()
    }

    /// This owner, and all below it.
    pub(super) fn family(&self, id: &OwnerId) -> Vec<OwnerId> {
        let (mut all, mut done) = (vec![id.clone()], 0);
        for _ in 1..LONGEST_CHAIN {
            let next = Vec::from_iter(all[done..].iter().flat_map(|it| self.children(it)).cloned());
            done = all.len();
            all.extend(next);
        }
        all
    }

    /// The keys of this owner and of those above it, and whether all of them are known.
    pub(super) fn inheritance<'a>(&'a self, mut next: Option<&'a Owner>) -> (Arc<Asks>, bool) {
        let mut asks = Asks::none();
        for _ in 0..LONGEST_CHAIN {
            let Some(owner) = next.filter(|owner| owner.is_watched()) else {
                break;
            };
            let Some(known) = self.all.get(&owner.id) else {
                return (asks, false);
            };
            asks = asks.or(&known.asks);
            next = known.owner.as_ref();
        }
        (asks, true)
    }
}
