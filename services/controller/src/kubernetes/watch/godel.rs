//! Watches of Gödel's and Katalyst's resources, any of which may be absent or forbidden.

use std::time::{Duration, Instant};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::DynamicObject;
use sluice_workloads::godel::{
    KATALYST_API, Movement, NODE_API, NodeResources, Reservation, ReservationPhase, SCHEDULING_API,
    managed_node,
};

use super::{Watches, name, named};
use crate::{
    digest::{Digester, created_at, text},
    index::{
        Observation,
        godel::{MovementDigest, Observation as Seen, ReservationDigest},
    },
    kubernetes::resource,
};

/// How long after a Movement's creation its replacements wait for departing pods.
const MOVEMENT_PATIENCE: Duration = Duration::from_secs(120);

impl Watches {
    pub(super) fn add_godel(&mut self, digester: Digester) {
        self.add_optional(
            resource(KATALYST_API, "CustomNodeResource"),
            |change| Observation::Godel(Seen::NodeResources(change)),
            name,
            |object| NodeResources::read(&object.data["status"]),
            |_| None,
        );
        self.add_optional(
            resource(NODE_API, "NMNode"),
            |change| Observation::Godel(Seen::ManagedNode(change)),
            name,
            |object| managed_node(&object.metadata, &object.data),
            |_| None,
        );
        self.add_optional(
            resource(SCHEDULING_API, "Reservation"),
            |change| Observation::Godel(Seen::Reservation(change)),
            named,
            move |object| reservation(&digester, object),
            |_| None,
        );
        self.add_optional(
            resource(SCHEDULING_API, "Movement"),
            |change| Observation::Godel(Seen::Movement(change)),
            name,
            |DynamicObject { metadata, data, .. }| MovementDigest {
                movement: Movement::read(data),
                version: text(&metadata.resource_version),
                patient_until: after_creation(metadata, MOVEMENT_PATIENCE),
            },
            |_| None,
        );
    }
}

fn after_creation(meta: &ObjectMeta, span: Duration) -> Instant {
    let (now, age) = (
        Instant::now(),
        sluice_runtime::now().since(created_at(meta)),
    );
    now.checked_add(span.saturating_sub(age)).unwrap_or(now)
}

fn reservation(digester: &Digester, object: &DynamicObject) -> Option<ReservationDigest> {
    let DynamicObject { metadata, data, .. } = object;
    let reservation = Reservation::read(metadata, &data["spec"], |it| digester.names_us(it))?;
    let ttl = (reservation.ttl).min(digester.config.godel_longest_reservation);
    Some(ReservationDigest {
        uid: text(&metadata.uid),
        phase: ReservationPhase::read(&data["status"]),
        expires: after_creation(metadata, ttl),
        reservation,
    })
}
