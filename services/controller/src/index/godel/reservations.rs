//! The Reservations that record places, so that they outlast this process.

use std::{collections::HashMap, sync::Arc, time::Instant};

use sluice_model::PodUid;
use sluice_workloads::godel::{Reservation, ReservationPhase};

use super::{
    Subject, Write,
    places::{Places, Stage, place_id},
};
use crate::index::{Change, Index, Named, change::Table};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ReservationDigest {
    pub(crate) uid: Arc<str>,
    pub(crate) reservation: Reservation,
    pub(crate) phase: ReservationPhase,
    pub(crate) expires: Instant,
}

fn id_of(reservation: &Reservation) -> PodUid {
    place_id(&reservation.namespace, &reservation.pod)
}

fn name_of(reservation: &Reservation) -> Named {
    let name = reservation.pod.name.to_string();
    (reservation.namespace.clone(), name)
}

impl Places {
    /// One of the same name may be that of an earlier pod.
    pub(super) fn object_of(&self, id: &PodUid) -> Option<&ReservationDigest> {
        let reservation = &self.all.get(id)?.reservation;
        let object = self.objects.get(&name_of(reservation));
        object.filter(|object| object.reservation.pod == reservation.pod)
    }

    pub(super) fn write(&self, id: &PodUid, now: Instant, stamp: &str) -> Option<Write> {
        let place = self.all.get(id)?;
        let name = name_of(&place.reservation);
        let Some(object) = self.object_of(id) else {
            let reserve = || Write::Reserve(place.reservation.clone().into());
            return place.is_held().then(reserve);
        };
        let (phase, taker) = match &place.stage {
            Stage::Departing => return None,
            Stage::Held { .. } => (ReservationPhase::Reserved, None),
            Stage::Over {
                phase: Some(phase),
                taker,
                until,
            } if now < *until => (*phase, taker.as_ref()),
            Stage::Over { .. } => return Some(Write::Unreserve(name, object.uid.clone())),
        };
        let status = phase.status(&name.0, taker, stamp);
        (object.phase != phase).then(|| Write::ReservationStatus(name, object.uid.clone(), status))
    }
}

impl Index {
    pub(super) fn observe_reservation(
        &mut self,
        change: Change<Named, Option<ReservationDigest>>,
        now: Instant,
    ) {
        let (name, object) = change.outcome();
        let object = object.flatten();
        let id = object.as_ref().map(|it| id_of(&it.reservation));
        let former = self.godel.places.objects.set(name, object.clone());
        let former = former.map(|it| id_of(&it.reservation));
        if let Some(former) = former.filter(|former| Some(former) != id.as_ref()) {
            self.end_place(&former, None, None, now);
            self.age_place(&former, now);
        }
        let Some((id, object)) = id.zip(object) else {
            return;
        };
        if !self.godel.places.all.contains_key(&id) {
            self.open_place(&id, object.reservation);
            let until = object.expires;
            self.set_stage(&id, Stage::Held { until }, now);
        }
        if !object.phase.holds_room() {
            self.end_place(&id, Some(object.phase), None, now);
        }
        self.suspect(Subject::Place(id), now);
    }

    /// Also settles the places whose heirs were bound just before an earlier controller stopped.
    pub(super) fn restart_places(&mut self, now: Instant) {
        let mut open = HashMap::new();
        for (id, place) in &self.godel.places.all {
            if place.is_held() {
                open.insert(place.reservation.placeholder(), (id, &place.reservation));
            }
        }
        let takers = self.pods.values().filter_map(|pod| {
            let (id, place) = open.get(pod.digest.godel.as_ref()?.matched.as_ref()?)?;
            let has_taken = pod.is_active()
                && pod.digest.namespace == place.namespace
                && pod.digest.node.as_ref() == Some(&place.node);
            has_taken.then(|| ((*id).clone(), pod.digest.id.clone()))
        });
        for (id, taker) in takers.collect::<Vec<_>>() {
            self.end_place(&id, Some(ReservationPhase::Matched), Some(taker), now);
        }
        for id in Vec::from_iter(self.godel.places.all.keys().cloned()) {
            if self.describe_place(&id).is_some() {
                self.touch_unmanaged_pod(id.clone());
            }
            self.suspect(Subject::Place(id), now);
        }
    }
}
