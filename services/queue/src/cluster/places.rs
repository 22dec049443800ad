//! Kept places: room that a deleted pod leaves for its successor, and which counts against its queue.

use std::mem;

use rustc_hash::FxHashMap;
use sluice_model::{
    JobId, Lifetime, NodeName, PodUid, PoolName, QueueName, ReasonCode, UnmanagedPod,
};

use super::inventory::Inventory;
use crate::tenants::{Account, Charge};

struct KeptPlace {
    /// As the controller reported it.
    unmanaged_pod: UnmanagedPod,
    queue: QueueName,
    /// None while its heir has a slot, which is charged in its stead.
    charges: Vec<Charge>,
    is_taken: bool,
}

#[derive(Default)]
pub(super) struct KeptPlaces {
    all: FxHashMap<PodUid, KeptPlace>,
    /// The places that each job has taken.
    heirs: FxHashMap<JobId, Vec<PodUid>>,
    /// Charges to be taken off the ledger, and those to be put on in their stead.
    moves: Vec<(Vec<Charge>, Vec<Charge>)>,
}

impl KeptPlaces {
    pub(super) fn charges_in<'a>(&'a self, pool: &'a PoolName) -> impl Iterator<Item = &'a Charge> {
        let charges = self.all.values().flat_map(|place| &place.charges);
        charges.filter(move |charge| charge.pool == *pool)
    }

    /// As the controller reported them.
    pub(super) fn reported(&self) -> Vec<UnmanagedPod> {
        self.all
            .values()
            .map(|it| it.unmanaged_pod.clone())
            .collect()
    }

    pub(super) fn take_moves(&mut self) -> Vec<(Vec<Charge>, Vec<Charge>)> {
        mem::take(&mut self.moves)
    }

    /// Fills in the place's queue, and charges it. The key may have been edited since the pod was
    /// placed, so a queue that the namespace may not use is not believed.
    pub(super) fn keep(&mut self, unmanaged_pod: &mut UnmanagedPod, inventory: &Inventory) {
        let (tenancy, namespace) = (&inventory.tenancy, &unmanaged_pod.namespace);
        let is_permitted = |queue: &QueueName| {
            (tenancy.refuses(queue, namespace, Lifetime::Open)).is_none_or(|reason| {
                !matches!(
                    reason.code,
                    ReasonCode::UnknownQueue | ReasonCode::QueueForbidden
                )
            })
        };
        let named = unmanaged_pod.queue.clone().filter(is_permitted);
        let queue = named.unwrap_or_else(|| tenancy.implied_queue(namespace));
        let old = self.all.remove(&unmanaged_pod.uid);
        let place = KeptPlace {
            unmanaged_pod: unmanaged_pod.clone(),
            queue: queue.clone(),
            is_taken: old.as_ref().is_some_and(|it| it.is_taken),
            charges: old.map(|it| it.charges).unwrap_or_default(),
        };
        self.all.insert(unmanaged_pod.uid.clone(), place);
        unmanaged_pod.queue = Some(queue);
        self.recharge(&unmanaged_pod.uid, inventory);
    }

    pub(super) fn remove(&mut self, uid: &PodUid) {
        (self.moves).extend(self.all.remove(uid).map(|it| (it.charges, Vec::new())));
    }

    pub(super) fn recharge_on(&mut self, node: &NodeName, inventory: &Inventory) {
        let on_it = self
            .all
            .iter()
            .filter(|(_, it)| it.unmanaged_pod.node == *node);
        for uid in on_it.map(|(uid, _)| uid.clone()).collect::<Vec<_>>() {
            self.recharge(&uid, inventory);
        }
    }

    /// Says which places a job has slots for.
    pub(super) fn give(&mut self, heir: JobId, taken: Vec<PodUid>, inventory: &Inventory) {
        if self.heirs.get(&heir).map_or(&[][..], Vec::as_slice) == taken {
            return;
        }
        let before = self.heirs.remove(&heir).unwrap_or_default();
        for (uids, is_taken) in [(&before, false), (&taken, true)] {
            for uid in uids {
                (self.all.entry(uid.clone())).and_modify(|it| it.is_taken = is_taken);
                self.recharge(uid, inventory);
            }
        }
        if !taken.is_empty() {
            self.heirs.insert(heir, taken);
        }
    }

    fn recharge(&mut self, uid: &PodUid, inventory: &Inventory) {
        let Some(place) = self.all.get_mut(uid) else {
            return;
        };
        let (unmanaged_pod, mut charges) = (&place.unmanaged_pod, Vec::new());
        if let Some(node) = inventory.nodes.get(&unmanaged_pod.node)
            && !place.is_taken
        {
            let scopes = inventory.tenancy.scopes.iter();
            charges.extend(scopes.filter(|it| it.covers(node)).map(|scope| Charge {
                pool: node.pool.clone(),
                account: Account {
                    queue: place.queue.clone(),
                    namespace: unmanaged_pod.namespace.clone(),
                    submitter: String::new(),
                    scope: scope.clone(),
                },
                amount: unmanaged_pod.shape.request.clone(),
            }));
        }
        let old = mem::replace(&mut place.charges, charges.clone());
        self.moves.push((old, charges));
    }
}
