//! Placeholders: room that a deleted pod leaves for its successor, and which counts against its queue.

use std::mem;

use rustc_hash::FxHashMap;
use sluice_model::{JobId, NodeName, PodUid, PoolName, QueueName, UnmanagedPod};

use super::inventory::Inventory;
use crate::tenants::{Account, Charge};

struct Placeholder {
    /// As the controller reported it.
    pod: UnmanagedPod,
    queue: QueueName,
    /// None while its owner has a slot, which is charged in its stead.
    charges: Vec<Charge>,
    is_taken: bool,
}

#[derive(Default)]
pub(super) struct Placeholders {
    all: FxHashMap<PodUid, Placeholder>,
    /// Those that each job has taken.
    owners: FxHashMap<JobId, Vec<PodUid>>,
    /// Charges to be taken off the ledger, and those to be put on in their stead.
    moves: Vec<(Vec<Charge>, Vec<Charge>)>,
}

impl Placeholders {
    pub(super) fn charges_in<'a>(&'a self, pool: &'a PoolName) -> impl Iterator<Item = &'a Charge> {
        let charges = self.all.values().flat_map(|it| &it.charges);
        charges.filter(move |charge| charge.pool == *pool)
    }

    /// As the controller reported them.
    pub(super) fn reported(&self) -> Vec<UnmanagedPod> {
        self.all.values().map(|it| it.pod.clone()).collect()
    }

    pub(super) fn take_moves(&mut self) -> Vec<(Vec<Charge>, Vec<Charge>)> {
        mem::take(&mut self.moves)
    }

    /// Fills in the placeholder's queue, and charges it. The key may have been edited since the pod
    /// was placed, so a queue that the namespace may not use is not believed.
    pub(super) fn put(&mut self, pod: &mut UnmanagedPod, inventory: &Inventory) {
        let named =
            (pod.queue.clone()).filter(|it| inventory.tenancy().is_open_to(it, &pod.namespace));
        let queue = named.unwrap_or_else(|| inventory.tenancy().implied_queue(&pod.namespace));
        let old = self.all.remove(&pod.uid);
        let placeholder = Placeholder {
            pod: pod.clone(),
            queue: queue.clone(),
            is_taken: old.as_ref().is_some_and(|it| it.is_taken),
            charges: old.map(|it| it.charges).unwrap_or_default(),
        };
        self.all.insert(pod.uid.clone(), placeholder);
        pod.queue = Some(queue);
        self.recharge(&pod.uid, inventory);
    }

    pub(super) fn remove(&mut self, uid: &PodUid) {
        (self.moves).extend(self.all.remove(uid).map(|it| (it.charges, Vec::new())));
    }

    pub(super) fn recharge_on(&mut self, node: &NodeName, inventory: &Inventory) {
        let on_it = self.all.iter().filter(|(_, it)| it.pod.node == *node);
        for uid in on_it.map(|(uid, _)| uid.clone()).collect::<Vec<_>>() {
            self.recharge(&uid, inventory);
        }
    }

    /// Says which placeholders a job has slots for.
    pub(super) fn give(&mut self, owner: JobId, taken: Vec<PodUid>, inventory: &Inventory) {
        if self.owners.get(&owner).map_or(&[][..], Vec::as_slice) == taken {
            return;
        }
        let before = self.owners.remove(&owner).unwrap_or_default();
        for (uids, is_taken) in [(&before, false), (&taken, true)] {
            for uid in uids {
                (self.all.entry(uid.clone())).and_modify(|it| it.is_taken = is_taken);
                self.recharge(uid, inventory);
            }
        }
        if !taken.is_empty() {
            self.owners.insert(owner, taken);
        }
    }

    fn recharge(&mut self, uid: &PodUid, inventory: &Inventory) {
        let Some(placeholder) = self.all.get_mut(uid) else {
            return;
        };
        let (pod, mut charges) = (&placeholder.pod, Vec::new());
        if let Some(node) = inventory.nodes().get(&pod.node)
            && !placeholder.is_taken
        {
            let scopes = inventory.tenancy().scopes.iter();
            charges.extend(scopes.filter(|it| it.covers(node)).map(|scope| Charge {
                pool: node.pool.clone(),
                account: Account {
                    queue: placeholder.queue.clone(),
                    namespace: pod.namespace.clone(),
                    submitter: String::new(),
                    scope: scope.clone(),
                },
                amount: pod.shape.request.clone(),
            }));
        }
        let old = mem::replace(&mut placeholder.charges, charges.clone());
        self.moves.push((old, charges));
    }
}
