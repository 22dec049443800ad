//! Kept places: room that a deleted pod leaves for its successor, and which counts against its queue.

use std::collections::HashMap;

use sluice_model::{
    InventoryChange, JobId, Lifetime, NodeName, PodUid, PoolName, QueueName, ReasonCode, Resident,
};

use super::Cluster;
use crate::tenants::{Account, Charge};

struct KeptPlace {
    /// As the controller reported it.
    resident: Resident,
    queue: QueueName,
    /// None while its heir has a slot, which is charged in its stead.
    charges: Vec<Charge>,
    is_taken: bool,
}

#[derive(Default)]
pub(super) struct KeptPlaces {
    all: HashMap<PodUid, KeptPlace>,
    /// The places that each job has taken.
    heirs: HashMap<JobId, Vec<PodUid>>,
}

impl KeptPlaces {
    pub(super) fn charges_in<'a>(&'a self, pool: &'a PoolName) -> impl Iterator<Item = &'a Charge> {
        let charges = self.all.values().flat_map(|place| &place.charges);
        charges.filter(move |charge| charge.pool == *pool)
    }
}

impl Cluster {
    /// Fills in the place's queue, and charges it. The key may have been edited since the pod was
    /// placed, so a queue that the namespace may not use is not believed.
    pub(super) fn keep_place(&mut self, resident: &mut Resident) {
        let (tenancy, namespace) = (&self.inventory.tenancy, &resident.namespace);
        let is_permitted = |queue: &QueueName| {
            (tenancy.refuses(queue, namespace, Lifetime::Open)).is_none_or(|reason| {
                !matches!(
                    reason.code,
                    ReasonCode::UnknownQueue | ReasonCode::QueueForbidden
                )
            })
        };
        let named = resident.queue.clone().filter(is_permitted);
        let queue = named.unwrap_or_else(|| tenancy.implied_queue(namespace));
        let old = self.places.all.remove(&resident.uid);
        let place = KeptPlace {
            resident: resident.clone(),
            queue: queue.clone(),
            is_taken: old.as_ref().is_some_and(|it| it.is_taken),
            charges: old.map(|it| it.charges).unwrap_or_default(),
        };
        self.places.all.insert(resident.uid.clone(), place);
        resident.queue = Some(queue);
        self.recharge_place(&resident.uid);
    }

    pub(super) fn drop_place(&mut self, uid: &PodUid) {
        if let Some(place) = self.places.all.remove(uid) {
            self.move_charges(&place.charges, &[]);
        }
    }

    /// Call when the queues have changed.
    pub(super) fn review_places(&mut self) {
        let reported = self.places.all.values().map(|it| it.resident.clone());
        for resident in reported.collect::<Vec<_>>() {
            self.change_inventory(InventoryChange::PutResident(resident));
        }
    }

    pub(super) fn recharge_places_on(&mut self, node: &NodeName) {
        let on_it = (self.places.all.iter()).filter(|(_, it)| it.resident.node == *node);
        for uid in on_it.map(|(uid, _)| uid.clone()).collect::<Vec<_>>() {
            self.recharge_place(&uid);
        }
    }

    /// Says which places a job has slots for.
    pub(super) fn take_places(&mut self, heir: JobId, taken: Vec<PodUid>) {
        if self.places.heirs.get(&heir).map_or(&[][..], Vec::as_slice) == taken {
            return;
        }
        let before = self.places.heirs.remove(&heir).unwrap_or_default();
        for (uids, is_taken) in [(&before, false), (&taken, true)] {
            for uid in uids {
                (self.places.all.entry(uid.clone())).and_modify(|it| it.is_taken = is_taken);
                self.recharge_place(uid);
            }
        }
        if !taken.is_empty() {
            self.places.heirs.insert(heir, taken);
        }
    }

    fn recharge_place(&mut self, uid: &PodUid) {
        let Some(place) = self.places.all.get_mut(uid) else {
            return;
        };
        let (resident, mut charges) = (&place.resident, Vec::new());
        if let Some(node) = self.inventory.nodes.get(&resident.node)
            && !place.is_taken
        {
            let scopes = self.inventory.tenancy.scopes.iter();
            charges.extend(scopes.filter(|it| it.covers(node)).map(|scope| Charge {
                pool: node.pool.clone(),
                account: Account {
                    queue: place.queue.clone(),
                    namespace: resident.namespace.clone(),
                    submitter: String::new(),
                    scope: scope.clone(),
                },
                amount: resident.shape.request.clone(),
            }));
        }
        let old = std::mem::replace(&mut place.charges, charges.clone());
        self.move_charges(&old, &charges);
    }
}
