//! The places of deleted pods, each kept for one waiting pod of the same namespace and index.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use sluice_model::{
    Binding, Ending, Namespace, NumaSet, Phase, PodRef, PodShape, PodUid, Time, UnmanagedPod,
};
use sluice_workloads::godel::{MATCHED_PLACEHOLDER, Reservation, ReservationPhase};

use super::{Subject, Timer, reservations::ReservationDigest};
use crate::index::{self, Index, Named, Pod, link, unlink};

/// How long an outcome is on show. It outlasts a creation in flight, which would revive the place.
const LINGER: Duration = Duration::from_secs(6);

type Line = (Namespace, Arc<str>);

#[derive(Debug)]
pub(super) enum Stage {
    /// Its pod is stopping, and still has the room itself.
    Departing,
    Held {
        until: Instant,
    },
    /// Without a phase, it was given up before either could come about.
    Over {
        phase: Option<ReservationPhase>,
        taker: Option<PodRef>,
        until: Instant,
    },
}

#[derive(Debug)]
pub(super) struct Place {
    pub(super) reservation: Reservation,
    pub(super) stage: Stage,
    heir: Option<PodUid>,
}

impl Place {
    fn line(&self) -> Line {
        let Reservation {
            namespace, index, ..
        } = &self.reservation;
        (namespace.clone(), index.clone())
    }

    pub(super) fn is_held(&self) -> bool {
        matches!(self.stage, Stage::Held { .. })
    }
}

#[derive(Debug, Default)]
pub(super) struct Places {
    pub(super) longest: Duration,
    pub(super) all: HashMap<PodUid, Place>,
    pub(super) objects: HashMap<Named, ReservationDigest>,
    /// Places with no heir, and waiting pods with no place. No line has both.
    vacant: HashMap<Line, HashSet<PodUid>>,
    seekers: HashMap<Line, BTreeSet<(Time, PodUid)>>,
    heirs: HashMap<PodUid, PodUid>,
}

/// With its namespace and name, so that a made-up Reservation cannot pass for another.
pub(super) fn place_id(namespace: &Namespace, pod: &PodRef) -> PodUid {
    format!("{namespace}/{}/{}-placeholder", pod.name, pod.uid).into()
}

fn line_of(pod: &Pod) -> Option<Line> {
    let index = pod.digest.godel.as_ref()?.index.clone()?;
    (pod.digest.ours).then(|| (pod.digest.namespace.clone(), index))
}

fn seeker(pod: &Pod) -> (Time, PodUid) {
    (pod.digest.created_at, pod.digest.id.uid.clone())
}

impl Places {
    fn held_for(&self, pod: &PodUid) -> Option<(&PodUid, &Place)> {
        let place = self.all.get_key_value(self.heirs.get(pod)?);
        place.filter(|(_, place)| place.is_held())
    }

    pub(super) fn inherited_by(&self, pod: &PodUid) -> Option<&PodUid> {
        self.held_for(pod).map(|(id, _)| id)
    }

    pub(super) fn annotation(&self, binding: &Binding) -> Option<(&'static str, String)> {
        let place = &self.all.get(self.heirs.get(&binding.pod.uid)?)?.reservation;
        (place.node == binding.node).then(|| (MATCHED_PLACEHOLDER, place.placeholder()))
    }

    fn stop_seeking(&mut self, line: &Line, pod: &Pod) {
        if let Some(seekers) = self.seekers.get_mut(line)
            && seekers.remove(&seeker(pod))
            && seekers.is_empty()
        {
            self.seekers.remove(line);
        }
    }
}

impl Index {
    pub(in crate::index) fn describe_place(&self, id: &PodUid) -> Option<UnmanagedPod> {
        let place = self.godel.places.all.get(id).filter(|it| it.is_held())?;
        // Without its labels and rules, which could keep its own heir away.
        let shape = PodShape {
            request: place.reservation.request.clone(),
            ..PodShape::default()
        };
        Some(UnmanagedPod {
            queue: (place.reservation.queue.clone())
                .or_else(|| self.namespace_queue(&place.reservation.namespace)),
            uid: id.clone(),
            namespace: place.reservation.namespace.clone(),
            node: place.reservation.node.clone(),
            shape: Arc::new(shape),
            terminating: false,
            numa_nodes: NumaSet::default(),
            placeholder: true,
        })
    }

    /// Call before a pod's digest is replaced or dropped.
    pub(in crate::index) fn forget_seeker(&mut self, pod: &Pod) {
        if let Some(line) = line_of(pod) {
            self.godel.places.stop_seeking(&line, pod);
        }
    }

    /// Pairs a waiting pod with a place, and settles that once it waits no longer.
    pub(super) fn follow_heir(&mut self, uid: &PodUid, now: Instant) {
        let places = &mut self.godel.places;
        let pod = self.pods.get(uid).map(Box::as_ref);
        let line = pod.and_then(line_of);
        let is_waiting = line.is_some() && pod.is_some_and(Pod::is_waiting);
        if let Some(id) = places.heirs.get(uid).cloned() {
            let Some(place) = places.all.get_mut(&id) else {
                return;
            };
            let (pod, theirs) = (pod.map(|pod| &pod.digest), place.line());
            if let Some(node) = pod.and_then(|pod| pod.node.as_ref().or(pod.pin.as_ref())) {
                let taker = pod.filter(|_| *node == place.reservation.node);
                let taker = taker.map(|pod| pod.id.clone());
                let phase = taker.as_ref().map(|_| ReservationPhase::Matched);
                self.end_place(&id, phase, taker, now);
            } else if !is_waiting || line.as_ref() != Some(&theirs) {
                place.heir = None;
                places.heirs.remove(uid);
                link(&mut places.vacant, &theirs, id);
                self.pair(&theirs);
                self.follow_heir(uid, now);
            }
        } else if let Some((pod, line)) = pod.zip(line) {
            if is_waiting {
                let seekers = places.seekers.entry(line.clone()).or_default();
                seekers.insert(seeker(pod));
                self.pair(&line);
            } else {
                places.stop_seeking(&line, pod);
            }
        }
    }

    /// The oldest pod chooses first: its namesake's place, else one that is free already.
    fn pair(&mut self, line: &Line) {
        let (places, mut homes) = (&mut self.godel.places, Vec::new());
        while let Some(vacant) = places.vacant.get(line)
            && let Some((_, uid)) = places.seekers.get(line).and_then(BTreeSet::first)
            && let Some(pod) = self.pods.get(uid)
        {
            let merit = |id: &&PodUid| {
                let place = places.all.get(*id)?;
                let is_namesake = place.reservation.pod.name == pod.digest.id.name;
                Some((is_namesake, place.is_held(), (*id).clone()))
            };
            let Some(id) = vacant.iter().max_by_key(merit).cloned() else {
                break;
            };
            let uid = uid.clone();
            places.stop_seeking(line, pod);
            unlink(&mut places.vacant, line, &id);
            (places.all.entry(id.clone())).and_modify(|place| place.heir = Some(uid.clone()));
            places.heirs.insert(uid, id);
            homes.extend(pod.home.clone());
        }
        self.touch_all(homes);
    }

    /// Opens the place of a pod that is being deleted, and holds it once the pod has let go.
    pub(super) fn follow_leaver(&mut self, uid: &PodUid, now: Instant) {
        let longest = self.godel.places.longest;
        let pod = self.pods.get(uid);
        let Some(pod) = pod.filter(|pod| pod.has_left || pod.digest.godel.is_some()) else {
            return;
        };
        let digest = &pod.digest;
        let is_leaving = (digest.deleting || pod.gone.is_some())
            && (digest.finished.is_none() || digest.ending == Some(Ending::Deleted));
        let Some(node) = digest.node.clone().filter(|_| is_leaving) else {
            return;
        };
        let id = place_id(&digest.namespace, &digest.id);
        let still_runs = matches!(pod.phase(), Some(Phase::Terminating(_)));
        let ttl = pod.asks.place.ttl().map(|ttl| ttl.min(longest));
        let is_ousted = pod.evicted.is_some()
            || pod.disrupted
            || (pod.home.as_ref().and_then(|home| self.open_job(home)))
                .is_some_and(|job| job.digest.suspended);
        if let Some(ttl) = ttl.filter(|ttl| !pod.has_left && !is_ousted && !ttl.is_zero())
            && let Some((namespace, index)) = line_of(pod)
        {
            let workload = pod.home.as_ref().and_then(|home| self.workloads.get(home));
            let queue = match workload.and_then(|it| it.mirror.asked.as_ref()) {
                Some(spec) => (!spec.queue_is_implied).then(|| spec.queue.clone()),
                None => pod.asks.keys.queue.clone(),
            };
            let reservation = Reservation {
                queue,
                namespace,
                pod: digest.id.clone(),
                owner: digest.godel.as_ref().and_then(|it| it.owner.clone()),
                index,
                node,
                request: digest.blueprint.shape.pod.request.clone(),
                ttl,
            };
            self.open_place(&id, reservation);
        }
        (self.pods.entry(uid.clone())).and_modify(|pod| pod.has_left = true);
        let place = self.godel.places.all.get(&id);
        if let Some(place) = place.filter(|it| matches!(it.stage, Stage::Departing) && !still_runs)
            && let Some(until) = now.checked_add(place.reservation.ttl)
        {
            self.set_stage(&id, Stage::Held { until }, now);
        }
    }

    /// Room that Sluice itself frees is meant for somebody else.
    pub(crate) fn forfeit_place(&mut self, namespace: &Namespace, pod: &PodRef, now: Instant) {
        self.end_place(&place_id(namespace, pod), None, None, now);
    }

    pub(super) fn open_place(&mut self, id: &PodUid, reservation: Reservation) {
        let places = &mut self.godel.places;
        if places.all.contains_key(id) {
            return;
        }
        let place = Place {
            reservation,
            stage: Stage::Departing,
            heir: None,
        };
        let line = place.line();
        places.all.insert(id.clone(), place);
        link(&mut places.vacant, &line, id.clone());
        self.pair(&line);
    }

    pub(super) fn set_stage(&mut self, id: &PodUid, stage: Stage, now: Instant) {
        let Some(place) = self.godel.places.all.get_mut(id) else {
            return;
        };
        if let Stage::Held { until } | Stage::Over { until, .. } = stage {
            let timer = index::Timer::Godel(Timer::Place(id.clone()));
            self.timers.insert((until, timer));
        }
        place.stage = stage;
        let heir = place.heir.as_ref().and_then(|heir| self.pods.get(heir));
        if let Some(home) = heir.and_then(|pod| pod.home.clone()) {
            self.touch(&home);
        }
        self.touch_unmanaged_pod(id.clone());
        self.suspect(Subject::Place(id.clone()), now);
    }

    /// Does nothing to one that is over already.
    pub(super) fn end_place(
        &mut self,
        id: &PodUid,
        phase: Option<ReservationPhase>,
        taker: Option<PodRef>,
        now: Instant,
    ) {
        let place = self.godel.places.all.get(id);
        if place.is_none_or(|place| matches!(place.stage, Stage::Over { .. })) {
            return;
        }
        let until = now + LINGER;
        let over = Stage::Over {
            phase,
            taker,
            until,
        };
        self.set_stage(id, over, now);
        let places = &mut self.godel.places;
        let Some(place) = places.all.get_mut(id) else {
            return;
        };
        unlink(&mut places.vacant, &place.line(), id);
        if let Some(heir) = place.heir.take() {
            places.heirs.remove(&heir);
            self.follow_heir(&heir, now);
        }
    }

    pub(super) fn age_place(&mut self, id: &PodUid, now: Instant) {
        let places = &mut self.godel.places;
        match places.all.get(id).map(|place| &place.stage) {
            Some(Stage::Held { until }) if *until <= now => {
                self.end_place(id, Some(ReservationPhase::TimeOut), None, now);
            }
            Some(Stage::Over { until, .. }) if *until <= now => match places.object_of(id) {
                Some(_) => self.suspect(Subject::Place(id.clone()), now),
                None => drop(places.all.remove(id)),
            },
            _ => {}
        }
    }
}
