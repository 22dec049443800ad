//! Placeholders, which each keep a deleted pod's room for one waiting pod of the same namespace and index.
//!
//! That waiting pod is the placeholder's owner. A Reservation records each placeholder, so that it outlasts this process.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use serde_json::json;
use sluice_controller_core::{
    Agenda, Change, Context, Instant, InventoryItem, Named, Now, Object, Pod, Slots, Timers,
    Update, View,
    request::{Call, StatusWrite},
    rfc3339,
    tables::{Map, Set, Table, link, unlink},
};
use sluice_model::{
    Binding, Ending, Namespace, NumaSet, Phase, PodRef, PodShape, PodUid, Time, UnmanagedPod,
};
use sluice_workloads::{
    ManagedPods, ObjectKind, ObjectRef, created_at,
    godel::{MATCHED_PLACEHOLDER, Marks, Reservation, ReservationPhase, SCHEDULING_API},
    text,
};

use crate::settings::Settings;

pub(super) const RESERVATION: ObjectKind =
    ObjectKind::new(SCHEDULING_API, "Reservation", "reservations");
/// How long an outcome is on show. It outlasts a creation in flight, which would revive the placeholder.
const LINGER: Duration = Duration::from_secs(6);

/// A namespace and an index. Placeholders and pods are paired only within one.
type Line = (Namespace, Arc<str>);

#[derive(Debug)]
enum State {
    /// Its pod is stopping, and still has the room itself.
    Departing,
    Held {
        until: Instant,
    },
    /// Without a phase, it was given up before it could be matched or time out.
    Over {
        phase: Option<ReservationPhase>,
        taker: Option<PodRef>,
        until: Instant,
    },
}

#[derive(Debug)]
struct Placeholder {
    reservation: Reservation,
    state: State,
    owner: Option<PodUid>,
}

impl Placeholder {
    fn line(&self) -> Line {
        (
            self.reservation.namespace.clone(),
            self.reservation.index.clone(),
        )
    }

    fn is_held(&self) -> bool {
        matches!(self.state, State::Held { .. })
    }
}

/// A Reservation, as the watch shows it.
#[derive(Clone, Debug)]
struct Recorded {
    uid: Arc<str>,
    reservation: Reservation,
    phase: ReservationPhase,
    expires: Instant,
}

#[derive(Debug, Default)]
pub(super) struct Placeholders {
    managed: ManagedPods,
    longest: Duration,
    all: Map<PodUid, Placeholder>,
    recorded: Map<Named, Recorded>,
    /// Placeholders with no owner, and waiting pods with no placeholder. No line has both.
    vacant: Map<Line, Set<PodUid>>,
    waiting: Map<Line, BTreeSet<(Time, PodUid)>>,
    /// Where each pod is in `waiting`.
    waits_in: Map<PodUid, (Line, Time)>,
    /// Each owner's placeholder.
    owned: Map<PodUid, PodUid>,
    /// Pods that have been seen to be deleted from their nodes, and so get no second placeholder.
    departed: Set<PodUid>,
    deadlines: Timers<PodUid>,
    /// Placeholders whose Reservation may be out of date.
    dirty: Agenda<PodUid>,
}

/// With its namespace and name, so that a made-up Reservation cannot pass for another.
fn id_of(namespace: &Namespace, pod: &PodRef) -> PodUid {
    format!("{namespace}/{}/{}-placeholder", pod.name, pod.uid).into()
}

fn line_of(pod: &Pod) -> Option<Line> {
    let index = pod.detail::<Marks>()?.index.clone()?;
    (pod.digest.ours).then(|| (pod.digest.namespace.clone(), index))
}

impl Placeholders {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            managed: settings.managed.clone(),
            longest: settings.godel_longest_reservation,
            ..Self::default()
        }
    }

    /// The placeholder whose room this pod may take now.
    pub(super) fn held_for(&self, pod: &PodUid) -> Option<&PodUid> {
        let id = self.owned.get(pod)?;
        self.all.get(id)?.is_held().then_some(id)
    }

    pub(super) fn annotation(&self, binding: &Binding) -> Option<(&'static str, String)> {
        let held = &self.all.get(self.owned.get(&binding.pod.uid)?)?.reservation;
        (held.node == binding.node).then(|| (MATCHED_PLACEHOLDER, held.placeholder()))
    }

    pub(super) fn describe(&self, id: &PodUid, view: View) -> Option<UnmanagedPod> {
        let placeholder = self.all.get(id).filter(|it| it.is_held())?;
        // Without its labels and rules, which could keep its own owner away.
        let shape = PodShape {
            request: placeholder.reservation.request.clone(),
            ..PodShape::default()
        };
        Some(UnmanagedPod {
            queue: (placeholder.reservation.queue.clone()).or_else(|| {
                view.inventory
                    .namespace_queue(&placeholder.reservation.namespace)
            }),
            uid: id.clone(),
            namespace: placeholder.reservation.namespace.clone(),
            node: placeholder.reservation.node.clone(),
            shape: Arc::new(shape),
            terminating: false,
            numa_nodes: NumaSet::default(),
            placeholder: true,
        })
    }

    pub(super) fn observe(&mut self, change: Change<Named, Box<Object>>, context: &mut Context) {
        let (name, object) = change.outcome();
        let object = object.and_then(|it| self.read(&it, context.now));
        let id = |it: &Recorded| id_of(&it.reservation.namespace, &it.reservation.pod);
        let (former, id) = (
            self.recorded.set(name, object.clone()).as_ref().map(id),
            object.as_ref().map(id),
        );
        if let Some(former) = former.filter(|former| Some(former) != id.as_ref()) {
            self.end(&former, None, None, context);
            self.age(&former, context);
        }
        let Some((id, object)) = id.zip(object) else {
            return;
        };
        if !self.all.contains_key(&id) {
            self.open(&id, object.reservation, context);
            self.set_state(
                &id,
                State::Held {
                    until: object.expires,
                },
                context,
            );
        }
        if !object.phase.holds_room() {
            self.end(&id, Some(object.phase), None, context);
        }
        self.mark_dirty(&id, Duration::ZERO, context);
    }

    fn read(&self, Object { metadata, data }: &Object, now: Now) -> Option<Recorded> {
        let reservation =
            Reservation::read(metadata, &data["spec"], |it| self.managed.names_us(it))?;
        Some(Recorded {
            uid: text(&metadata.uid),
            phase: ReservationPhase::read(&data["status"]),
            expires: now
                .instant_of(created_at(metadata).min(now.wall) + reservation.ttl.min(self.longest)),
            reservation,
        })
    }

    pub(super) fn update(&mut self, update: &Update, context: &mut Context) {
        match update {
            Update::Pod(uid) => {
                self.follow_waiting_pod(uid, context);
                self.follow_departing_pod(uid, context);
            }
            // Room that Sluice itself frees is meant for somebody else.
            Update::Evicted(namespace, pod) => {
                self.end(&id_of(namespace, pod), None, None, context)
            }
            Update::StreamOpened => self.start_over(context),
            _ => {}
        }
    }

    /// Also ends the placeholders whose owners were bound just before an earlier controller stopped.
    fn start_over(&mut self, context: &mut Context) {
        let held = self.all.iter().filter(|(_, it)| it.is_held());
        let held: Map<_, _> = held
            .map(|(id, it)| (it.reservation.placeholder(), (id, &it.reservation)))
            .collect();
        let takers = context.view.workloads.pods().filter_map(|pod| {
            let (id, held) = held.get(pod.detail::<Marks>()?.matched.as_ref()?)?;
            let has_taken = pod.is_active()
                && pod.digest.namespace == held.namespace
                && pod.digest.node.as_ref() == Some(&held.node);
            has_taken.then(|| ((*id).clone(), pod.digest.id.clone()))
        });
        for (id, taker) in Vec::from_iter(takers) {
            self.end(&id, Some(ReservationPhase::Matched), Some(taker), context);
        }
        for id in Vec::from_iter(self.all.keys().cloned()) {
            self.mark_dirty(&id, Duration::ZERO, context);
            if self.all.get(&id).is_some_and(Placeholder::is_held) {
                context.dirty.mark(InventoryItem::UnmanagedPod(id));
            }
        }
    }

    fn stop_waiting(&mut self, uid: &PodUid) {
        if let Some((line, created_at)) = self.waits_in.remove(uid)
            && let Some(waiting) = self.waiting.get_mut(&line)
            && waiting.remove(&(created_at, uid.clone()))
            && waiting.is_empty()
        {
            self.waiting.remove(&line);
        }
    }

    /// Pairs a waiting pod with a placeholder, and ends or frees that once the pod waits no longer.
    fn follow_waiting_pod(&mut self, uid: &PodUid, context: &mut Context) {
        self.stop_waiting(uid);
        let pod = context.view.workloads.kept_pod(uid);
        let line = pod.and_then(|pod| line_of(pod).filter(|_| pod.is_waiting()));
        if let Some(id) = self.owned.get(uid).cloned() {
            let Some(placeholder) = self.all.get_mut(&id) else {
                return;
            };
            let (pod, theirs) = (pod.map(|pod| &pod.digest), placeholder.line());
            if let Some(node) = pod.and_then(|pod| pod.node.as_ref().or(pod.pin.as_ref())) {
                let taker = pod
                    .filter(|_| *node == placeholder.reservation.node)
                    .map(|pod| pod.id.clone());
                let phase = taker.as_ref().map(|_| ReservationPhase::Matched);
                self.end(&id, phase, taker, context);
            } else if line.as_ref() != Some(&theirs) {
                placeholder.owner = None;
                self.owned.remove(uid);
                link(&mut self.vacant, &theirs, id);
                self.pair(&theirs, context);
                self.follow_waiting_pod(uid, context);
            }
        } else if let Some((pod, line)) = pod.zip(line) {
            let created_at = pod.digest.created_at;
            self.waiting
                .entry(line.clone())
                .or_default()
                .insert((created_at, uid.clone()));
            self.waits_in
                .insert(uid.clone(), (line.clone(), created_at));
            self.pair(&line, context);
        }
    }

    /// The oldest pod chooses first: its namesake's placeholder, else one whose room is free already.
    fn pair(&mut self, line: &Line, context: &mut Context) {
        while let Some(vacant) = self.vacant.get(line)
            && let Some((_, uid)) = self.waiting.get(line).and_then(BTreeSet::first)
            && let Some(pod) = context.view.workloads.kept_pod(uid)
        {
            let merit = |id: &&PodUid| {
                let placeholder = self.all.get(*id)?;
                let is_namesake = placeholder.reservation.pod.name == pod.digest.id.name;
                Some((is_namesake, placeholder.is_held(), (*id).clone()))
            };
            let Some(id) = vacant.iter().max_by_key(merit).cloned() else {
                break;
            };
            let uid = uid.clone();
            self.stop_waiting(&uid);
            unlink(&mut self.vacant, line, &id);
            self.all
                .entry(id.clone())
                .and_modify(|it| it.owner = Some(uid.clone()));
            self.owned.insert(uid, id);
            pod.home
                .iter()
                .for_each(|home| context.dirty.workload(home));
        }
    }

    /// Opens a placeholder for a pod that is being deleted, and holds the room once the pod has let go.
    fn follow_departing_pod(&mut self, uid: &PodUid, context: &mut Context) {
        let (workloads, longest) = (context.view.workloads, self.longest);
        let Some(pod) = workloads.kept_pod(uid) else {
            self.departed.remove(uid);
            return;
        };
        let (marks, has_left) = (pod.detail::<Marks>(), self.departed.contains(uid));
        if marks.is_none() && !has_left {
            return;
        }
        let digest = &pod.digest;
        let is_leaving = (digest.deleting || pod.gone.is_some())
            && (digest.finished.is_none() || digest.ending == Some(Ending::Deleted));
        let Some(node) = digest.node.clone().filter(|_| is_leaving) else {
            return;
        };
        let id = id_of(&digest.namespace, &digest.id);
        let still_runs = matches!(pod.phase(), Some(Phase::Terminating(_)));
        let ttl = pod.asks.placeholder.ttl().map(|ttl| ttl.min(longest));
        let is_ousted = pod.evicted.is_some()
            || pod.disrupted
            || (pod.home.as_ref().and_then(|home| workloads.open_job(home)))
                .is_some_and(|job| job.digest.suspended);
        if let Some(ttl) = ttl.filter(|ttl| !has_left && !is_ousted && !ttl.is_zero())
            && let Some((namespace, index)) = line_of(pod)
        {
            let workload = pod.home.as_ref().and_then(|home| workloads.get(home));
            let queue = match workload.and_then(|it| it.heard.asked.as_ref()) {
                Some(spec) => (!spec.queue_is_implied).then(|| spec.queue.clone()),
                None => pod.asks.keys.queue.clone(),
            };
            let reservation = Reservation {
                queue,
                namespace,
                pod: digest.id.clone(),
                owner: marks.and_then(|it| it.owner.clone()),
                index,
                node,
                request: digest.blueprint.shape().request.clone(),
                ttl,
            };
            self.open(&id, reservation, context);
        }

        self.departed.insert(uid.clone());
        if let Some(placeholder) = self
            .all
            .get(&id)
            .filter(|it| matches!(it.state, State::Departing) && !still_runs)
        {
            let until = context.now.instant + placeholder.reservation.ttl;
            self.set_state(&id, State::Held { until }, context);
        }
    }

    fn open(&mut self, id: &PodUid, reservation: Reservation, context: &mut Context) {
        if self.all.contains_key(id) {
            return;
        }
        let placeholder = Placeholder {
            reservation,
            state: State::Departing,
            owner: None,
        };
        let line = placeholder.line();
        self.all.insert(id.clone(), placeholder);
        link(&mut self.vacant, &line, id.clone());
        self.pair(&line, context);
    }

    fn set_state(&mut self, id: &PodUid, state: State, context: &mut Context) {
        let Some(placeholder) = self.all.get_mut(id) else {
            return;
        };
        if let State::Held { until } | State::Over { until, .. } = state {
            self.deadlines.set(until, id.clone());
        }
        placeholder.state = state;
        let owner = placeholder
            .owner
            .as_ref()
            .and_then(|it| context.view.workloads.kept_pod(it));
        if let Some(home) = owner.and_then(|pod| pod.home.as_ref()) {
            context.dirty.workload(home);
        }
        context.dirty.mark(InventoryItem::UnmanagedPod(id.clone()));
        self.mark_dirty(id, Duration::ZERO, context);
    }

    /// Does nothing to one that is over already.
    fn end(
        &mut self,
        id: &PodUid,
        phase: Option<ReservationPhase>,
        taker: Option<PodRef>,
        context: &mut Context,
    ) {
        if self
            .all
            .get(id)
            .is_none_or(|it| matches!(it.state, State::Over { .. }))
        {
            return;
        }
        let until = context.now.instant + LINGER;
        self.set_state(
            id,
            State::Over {
                phase,
                taker,
                until,
            },
            context,
        );
        let Some(placeholder) = self.all.get_mut(id) else {
            return;
        };
        unlink(&mut self.vacant, &placeholder.line(), id);
        if let Some(owner) = placeholder.owner.take() {
            self.owned.remove(&owner);
            self.follow_waiting_pod(&owner, context);
        }
    }

    pub(super) fn next_wake(&self) -> Option<Instant> {
        self.deadlines.due()
    }

    pub(super) fn tick(&mut self, context: &mut Context) {
        while let Some(id) = self.deadlines.pop(context.now.instant) {
            self.age(&id, context);
        }
    }

    fn age(&mut self, id: &PodUid, context: &mut Context) {
        let now = context.now.instant;
        match self.all.get(id).map(|it| &it.state) {
            Some(State::Held { until }) if *until <= now => {
                self.end(id, Some(ReservationPhase::TimeOut), None, context)
            }
            Some(State::Over { until, .. }) if *until <= now => match self.record_of(id) {
                Some(_) => self.mark_dirty(id, Duration::ZERO, context),
                None => drop(self.all.remove(id)),
            },
            _ => {}
        }
    }

    /// A placeholder's Reservation. One of the same name may be that of an earlier pod.
    fn record_of(&self, id: &PodUid) -> Option<&Recorded> {
        let Reservation { namespace, pod, .. } = &self.all.get(id)?.reservation;
        let recorded = self
            .recorded
            .get(&(namespace.clone(), pod.name.to_string()));
        recorded.filter(|it| it.reservation.pod == *pod)
    }

    pub(super) fn mark_dirty(&mut self, id: &PodUid, delay: Duration, context: &Context) {
        if let Some(placeholder) = self.all.get(id).filter(|_| context.is_reporting) {
            self.dirty.add(
                &placeholder.reservation.namespace,
                id,
                context.now.instant + delay,
            );
        }
    }

    pub(super) fn next_write_due(&self) -> Option<Instant> {
        self.dirty.due()
    }

    pub(super) fn next_write(&mut self, slots: &Slots, now: Now) -> Option<(PodUid, StatusWrite)> {
        loop {
            let id = self.dirty.next(now.instant, |it| slots.admit(it))?;
            if let Some(write) = self.write(&id, now) {
                return Some((id, write));
            }
        }
    }

    /// What would put a placeholder's Reservation right, if anything is wrong with it.
    fn write(&self, id: &PodUid, now: Now) -> Option<StatusWrite> {
        let placeholder = self.all.get(id)?;
        let Reservation { namespace, pod, .. } = &placeholder.reservation;
        let write = |call| StatusWrite::new(namespace, call);
        let Some(recorded) = self.record_of(id) else {
            return placeholder.is_held().then(|| {
                write(Call::Create(
                    RESERVATION,
                    placeholder.reservation.manifest(),
                ))
            });
        };
        let (name, uid) = (pod.name.clone(), recorded.uid.clone());
        let (phase, taker) = match &placeholder.state {
            State::Departing => return None,
            State::Held { .. } => (ReservationPhase::Reserved, None),
            State::Over {
                phase: Some(phase),
                taker,
                until,
            } if now.instant < *until => (*phase, taker.as_ref()),
            State::Over { .. } => {
                return Some(write(Call::Delete(ObjectRef {
                    kind: RESERVATION,
                    name,
                    uid,
                })));
            }
        };
        let patch = json!({"metadata": {"uid": uid}, "status": phase.status(namespace, taker, &rfc3339(now.wall))});
        (recorded.phase != phase).then(|| write(Call::MergeStatus(RESERVATION, name, patch)))
    }
}
