//! The tree of queues, pauses and node reservations.

use std::{collections::BTreeMap, sync::Arc};

use sluice_model::{ClusterName, JobSpec, NodeReservation, QueueName, QueueSpec, Time};
use sluice_queue::{
    term::{Specs, StoredTenancy},
    testing::OPERATOR,
};

#[derive(Default)]
pub(crate) struct Queues {
    changes: i64,
    specs: Specs,
    pauses: BTreeMap<QueueName, String>,
    reservations: BTreeMap<String, (ClusterName, NodeReservation)>,
}

impl Queues {
    /// The default queue has a row whether or not it has a resource.
    pub(crate) fn put(&mut self, specs: &Specs) {
        self.specs.clone_from(specs);
        let name = JobSpec::default().queue;
        let implicit = QueueSpec {
            implicit: true,
            ..QueueSpec::named(name.clone())
        };
        self.specs.entry(name).or_insert(Arc::new(implicit));
        self.changes += 1;
    }

    pub(crate) fn pause(&mut self, queue: QueueName) {
        self.pauses.entry(queue).or_insert(OPERATOR.into());
        self.changes += 1;
    }

    pub(crate) fn reserve(&mut self, cluster: ClusterName, reservation: NodeReservation) {
        self.reservations
            .insert(reservation.name.clone(), (cluster, reservation));
        self.changes += 1;
    }

    pub(crate) fn since(
        &self,
        version: i64,
        cluster: &ClusterName,
        now: Time,
    ) -> Option<StoredTenancy> {
        let current = self.changes + 1;
        let reservations = self.reservations.values();
        let ours = reservations.filter(|(owner, it)| owner == cluster && now < it.end);
        (version != current).then(|| StoredTenancy {
            version: current,
            queues: self.specs.clone(),
            pauses: self.pauses.clone(),
            reservations: ours.map(|(_, it)| (it.name.clone(), it.clone())).collect(),
        })
    }
}
