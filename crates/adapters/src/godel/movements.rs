//! Steering an owner's waiting pods to the nodes that a Movement recommends.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::json;
use sluice_controller_core::{
    Agenda, Change, Context, Instant, Named, Object, OwnerId, Pod, Slots, Timers, Update,
    Workloads,
    request::{Call, StatusWrite},
    tables::{Map, Set},
};
use sluice_model::{Binding, Namespace, NodeName, PodUid, Reason, ReasonCode};
use sluice_workloads::{
    ObjectKind, created_at,
    godel::{MOVEMENT_NAME, Marks, Movement, MovingOwner, SCHEDULING_API, Task},
    text,
};

pub(super) const MOVEMENT: ObjectKind = ObjectKind::new(SCHEDULING_API, "Movement", "movements");
/// How long after a Movement's creation its replacements wait for departing pods.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug)]
struct Known {
    movement: Movement,
    version: String,
    /// Until when replacements wait for departing pods.
    patient_until: Instant,
    /// What its status should say.
    owners: Vec<MovingOwner>,
}

/// The node that a Movement sends one pod to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Steer {
    movement: String,
    pub(super) node: NodeName,
    /// A departing pod is still on that node.
    pub(super) waits: bool,
}

impl Steer {
    pub(super) fn blocker(&self) -> Reason {
        let Self { movement, node, .. } = self;
        let message = format!("the Movement {movement} sends it to {node}, once a pod has left");
        Reason::new(ReasonCode::Dependency, message)
    }
}

#[derive(Debug, Default)]
pub(super) struct Movements {
    all: BTreeMap<String, Known>,
    /// Each stays until the status that we have seen records it.
    steered: Map<PodUid, Steer>,
    /// Those whose pods have changed. They are reviewed once for each flush, since a review reads all of an owner's pods.
    stale: BTreeSet<String>,
    deadlines: Timers<String>,
    /// Those whose status may be out of date.
    statuses: Agenda<String>,
}

fn owns(owner: &MovingOwner, pod: &Pod) -> bool {
    let controller = pod.digest.owner.as_ref().map(|it| &*it.id.uid);
    pod.digest.ours
        && pod.digest.namespace.as_str() == owner.namespace()
        && owner.owns(controller, pod.detail())
}

fn pods_of<'a>(owner: &MovingOwner, workloads: &'a Workloads) -> Vec<&'a Pod> {
    let is_owned = |pod: &&Pod| owns(owner, pod);
    let Some(uid) = owner.uid() else {
        return workloads.pods().filter(is_owned).collect();
    };
    let id = OwnerId {
        namespace: owner.namespace().into(),
        uid: uid.into(),
    };
    workloads.pods_of(&id).filter(is_owned).collect()
}

impl Movements {
    pub(super) fn steer_of(&self, pod: &PodUid) -> Option<&Steer> {
        self.steered.get(pod)
    }

    pub(super) fn annotation(&self, binding: &Binding) -> Option<(&'static str, String)> {
        let steer = self.steered.get(&binding.pod.uid)?;
        Some((MOVEMENT_NAME, steer.movement.clone()))
    }

    pub(super) fn observe(&mut self, change: Change<Named, Box<Object>>, context: &mut Context) {
        let ((_, name), object) = change.outcome();
        self.all.remove(&name);
        if let Some(object) = object {
            let created_at = created_at(&object.metadata).min(context.now.wall);
            let known = Known {
                movement: Movement::read(&object.data),
                version: text(&object.metadata.resource_version),
                patient_until: context.now.instant_of(created_at + PATIENCE),
                owners: Vec::new(),
            };
            self.deadlines.set(known.patient_until, name.clone());
            self.all.insert(name.clone(), known);
        }
        self.review(&name, context);
    }

    pub(super) fn update(&mut self, update: &Update, context: &mut Context) {
        match update {
            Update::Pod(uid) => {
                for (name, known) in &self.all {
                    let is_owned = |pod| known.owners.iter().any(|owner| owns(owner, pod));
                    if known.movement.departing.contains(uid)
                        || context.view.workloads.kept_pod(uid).is_some_and(is_owned)
                    {
                        self.stale.insert(name.clone());
                    }
                }
            }
            Update::StreamOpened => self.stale.extend(self.all.keys().cloned()),
            Update::Flushing => {
                for name in std::mem::take(&mut self.stale) {
                    self.review(&name, context);
                }
            }
            _ => {}
        }
    }

    pub(super) fn next_wake(&self) -> Option<Instant> {
        self.deadlines.due()
    }

    pub(super) fn tick(&mut self, context: &mut Context) {
        while let Some(name) = self.deadlines.pop(context.now.instant) {
            self.review(&name, context);
        }
    }

    pub(super) fn mark_dirty(&mut self, name: &str, delay: Duration, context: &Context) {
        if context.is_reporting {
            self.statuses.add(
                &Namespace::default(),
                &name.into(),
                context.now.instant + delay,
            );
        }
    }

    pub(super) fn next_write_due(&self) -> Option<Instant> {
        self.statuses.due()
    }

    pub(super) fn next_write(
        &mut self,
        slots: &Slots,
        now: Instant,
    ) -> Option<(String, StatusWrite)> {
        loop {
            let name = self.statuses.next(now, |it| slots.admit(it))?;
            if let Some(known) = self.all.get(&name)
                && let Some(status) = known.movement.status(&known.owners)
            {
                let patch =
                    json!({"metadata": {"resourceVersion": known.version}, "status": status});
                let call = Call::MergeStatus(MOVEMENT, name.as_str().into(), patch);
                return Some((name, StatusWrite::new(&Namespace::default(), call)));
            }
        }
    }

    fn review(&mut self, name: &str, context: &mut Context) {
        let (workloads, now) = (context.view.workloads, context.now.instant);
        let (mut owners, mut steers) = (Vec::new(), Map::default());
        if let Some(known) = self.all.get(name) {
            let departing = known.movement.departing.iter();
            let departing = departing.filter_map(|uid| workloads.pod(uid));
            let busy = departing
                .filter(|pod| pod.digest.finished.is_none() && now < known.patient_until)
                .filter_map(|pod| pod.digest.node.as_ref())
                .collect();
            owners = known.movement.owners.clone();
            for owner in &mut owners {
                self.steer(name, owner, &busy, workloads, &mut steers);
            }
        }

        (self.all.entry(name.into())).and_modify(|known| known.owners = owners);
        let is_outdated =
            |uid: &PodUid, old: &mut Steer| old.movement == name && !steers.contains_key(uid);
        let outdated = self.steered.extract_if(is_outdated);
        let mut changed: Vec<_> = outdated.map(|(uid, _)| uid).collect();
        for (uid, steer) in steers {
            if self.steered.insert(uid.clone(), steer.clone()) != Some(steer) {
                changed.push(uid);
            }
        }
        let pods = changed.iter().filter_map(|uid| workloads.kept_pod(uid));
        pods.flat_map(|pod| &pod.home)
            .for_each(|home| context.dirty.workload(home));
        self.mark_dirty(name, Duration::ZERO, context);
    }

    /// Records the owner's newly bound pods, and shares out the room that is left.
    fn steer(
        &self,
        name: &str,
        owner: &mut MovingOwner,
        busy: &Set<&NodeName>,
        workloads: &Workloads,
        steers: &mut Map<PodUid, Steer>,
    ) {
        let steered = &self.steered;
        let former = |pod: &Pod| steered.get(&pod.digest.id.uid);
        let recorded = owner.recorded();
        let mut pods = pods_of(owner, workloads);
        pods.retain(|pod| {
            !recorded.contains(&pod.digest.id.uid)
                && former(pod).is_none_or(|steer| steer.movement == name)
        });
        // Those that have a node keep it.
        pods.sort_by_key(|&pod| {
            (
                former(pod).is_none(),
                pod.digest.created_at,
                &pod.digest.id.uid,
            )
        });
        for pod in &pods {
            let (digest, steer) = (&pod.digest, former(pod));
            let named = pod.detail::<Marks>().and_then(|it| it.movement.as_deref());
            if let Some(node) = digest.node.as_ref().or(digest.pin.as_ref())
                && (steer.is_some() || named == Some(name))
            {
                steers.extend(steer.map(|steer| (digest.id.uid.clone(), steer.clone())));
                owner.record(Task {
                    name: digest.id.name.to_string(),
                    namespace: digest.namespace.to_string(),
                    uid: digest.id.uid.to_string(),
                    node: node.to_string(),
                });
            }
        }
        let mut rooms = owner.rooms();
        for pod in pods.iter().filter(|pod| pod.is_waiting()) {
            let kept = former(pod).map(|steer| &steer.node);
            let open = rooms.iter_mut().filter(|(_, room)| *room > 0);
            let best = open.min_by_key(|(node, _)| (Some(node) != kept, busy.contains(node)));
            let Some((node, room)) = best else { break };
            *room -= 1;
            let steer = Steer {
                movement: name.into(),
                node: node.clone(),
                waits: busy.contains(node),
            };
            steers.insert(pod.digest.id.uid.clone(), steer);
        }
    }
}
