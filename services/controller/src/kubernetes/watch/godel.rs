//! Watches of Gödel's and Katalyst's resources, any of which may be absent or forbidden.

use std::{
    hash::Hash,
    time::{Duration, Instant},
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Api, api::DynamicObject};
use sluice_workloads::godel::{
    KATALYST_API, Movement, NODE_API, NodeResources, Reservation, ReservationPhase, SCHEDULING_API,
    managed_node,
};

use super::{Need, Watches, name, named};
use crate::{
    digest::{Digester, created_at, text},
    index::{
        Change, Observation,
        godel::{MovementDigest, Observation as Seen, ReservationDigest},
    },
    kubernetes::mirrors::resource,
};

/// How long after a Movement's creation its replacements wait for departing pods.
const MOVEMENT_PATIENCE: Duration = Duration::from_secs(120);

impl Watches {
    pub(super) fn add_godel(&mut self, digester: Digester) {
        self.add_dynamic(
            (KATALYST_API, "CustomNodeResource"),
            |change| Observation::Godel(Seen::NodeResources(change)),
            name,
            |object| NodeResources::read(&object.data["status"]),
        );
        self.add_dynamic(
            (NODE_API, "NMNode"),
            |change| Observation::Godel(Seen::ManagedNode(change)),
            name,
            |object| managed_node(&object.metadata, &object.data),
        );
        self.add_dynamic(
            (SCHEDULING_API, "Reservation"),
            |change| Observation::Godel(Seen::Reservation(change)),
            named,
            move |object| reservation(&digester, object),
        );
        self.add_dynamic(
            (SCHEDULING_API, "Movement"),
            |change| Observation::Godel(Seen::Movement(change)),
            name,
            |DynamicObject { metadata, data, .. }| MovementDigest {
                movement: Movement::read(data),
                version: text(&metadata.resource_version),
                patient_until: after_creation(metadata, MOVEMENT_PATIENCE),
            },
        );
    }

    fn add_dynamic<I: Clone + Eq + Hash + Send + 'static, T: Send + 'static>(
        &mut self,
        (api_version, kind): (&str, &str),
        wrap: fn(Change<I, T>) -> Observation,
        identify: fn(&ObjectMeta) -> I,
        digest: impl Fn(&DynamicObject) -> T + Send + 'static,
    ) {
        let kind = resource(api_version, kind);
        let api = Api::all_with(self.client.clone(), &kind);
        let digest = move |object: &DynamicObject, _| digest(object);
        self.add_api(api, &kind.plural, Need::Optional, wrap, identify, digest);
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
