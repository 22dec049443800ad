//! Steering an owner's waiting pods to the nodes that a Movement recommends.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    time::Instant,
};

use sluice_model::{Binding, NodeName, PodUid, Reason, ReasonCode};
use sluice_workloads::godel::{MOVEMENT_NAME, Movement, MovingOwner, Task};

use super::{Subject, Timer, Write};
use crate::{
    digest::OwnerId,
    index::{self, Change, Index, Pod},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct MovementDigest {
    pub(crate) movement: Movement,
    pub(crate) version: String,
    /// Until when replacements wait for departing pods.
    pub(crate) patient_until: Instant,
}

#[derive(Debug)]
struct Known {
    object: MovementDigest,
    /// What its status should say.
    owners: Vec<MovingOwner>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Steer {
    movement: String,
    pub(super) node: NodeName,
    /// A departing pod is still on that node.
    waits: bool,
}

impl Steer {
    pub(super) fn blocker(&self) -> Option<Reason> {
        let Self { movement, node, .. } = self;
        let message = || format!("the Movement {movement} sends it to {node}, once a pod has left");
        (self.waits).then(|| Reason::new(ReasonCode::Dependency, message()))
    }
}

#[derive(Debug, Default)]
pub(super) struct Movements {
    all: BTreeMap<String, Known>,
    /// Each stays until the status that we have seen records it.
    pub(super) steered: HashMap<PodUid, Steer>,
    stale: BTreeSet<String>,
}

impl Movements {
    pub(super) fn annotation(&self, binding: &Binding) -> Option<(&'static str, String)> {
        let steer = self.steered.get(&binding.pod.uid)?;
        Some((MOVEMENT_NAME, steer.movement.clone()))
    }

    pub(super) fn write(&self, name: &str) -> Option<Write> {
        let Known { object, owners } = self.all.get(name)?;
        Some(Write::MovementStatus {
            status: object.movement.status(owners)?,
            name: name.into(),
            version: object.version.clone(),
        })
    }
}

fn owns(owner: &MovingOwner, pod: &Pod) -> bool {
    let pod = &pod.digest;
    let controller = pod.owner.as_ref().map(|it| &*it.id.uid);
    pod.ours
        && pod.namespace.as_str() == owner.namespace()
        && owner.owns(controller, pod.godel.as_deref())
}

impl Index {
    pub(super) fn observe_movement(
        &mut self,
        change: Change<String, MovementDigest>,
        now: Instant,
    ) {
        let (name, object) = change.outcome();
        let all = &mut self.godel.movements.all;
        all.remove(&name);
        if let Some(object) = object {
            let timer = index::Timer::Godel(Timer::Movement(name.clone()));
            self.timers.insert((object.patient_until, timer));
            let owners = Vec::new();
            all.insert(name.clone(), Known { object, owners });
        }
        self.review_movement(&name, now);
    }

    pub(super) fn follow_mover(&mut self, uid: &PodUid) {
        let movements = &mut self.godel.movements;
        for (name, known) in &movements.all {
            let is_owned = |pod| known.owners.iter().any(|owner| owns(owner, pod));
            if known.object.movement.departing.contains(uid)
                || self.pods.get(uid).map(Box::as_ref).is_some_and(is_owned)
            {
                movements.stale.insert(name.clone());
            }
        }
    }

    pub(super) fn restart_movements(&mut self, now: Instant) {
        let movements = &mut self.godel.movements;
        movements.stale.extend(movements.all.keys().cloned());
        self.review_movements(now);
    }

    /// Once for each flush, since one review reads all of an owner's pods.
    pub(in crate::index) fn review_movements(&mut self, now: Instant) {
        for name in std::mem::take(&mut self.godel.movements.stale) {
            self.review_movement(&name, now);
        }
    }

    pub(super) fn review_movement(&mut self, name: &str, now: Instant) {
        let (mut owners, mut steers) = (Vec::new(), HashMap::new());
        if let Some(Known { object, .. }) = self.godel.movements.all.get(name) {
            let departing = object.movement.departing.iter();
            let departing = departing.filter_map(|uid| self.pod(uid));
            let busy = departing
                .filter(|pod| pod.digest.finished.is_none() && now < object.patient_until)
                .filter_map(|pod| pod.digest.node.as_ref())
                .collect();
            owners = object.movement.owners.clone();
            for owner in &mut owners {
                self.steer(name, owner, &busy, &mut steers);
            }
        }
        let movements = &mut self.godel.movements;
        (movements.all.entry(name.into())).and_modify(|known| known.owners = owners);
        let is_outdated =
            |uid: &PodUid, old: &mut Steer| old.movement == name && !steers.contains_key(uid);
        let outdated = movements.steered.extract_if(is_outdated);
        let mut changed: Vec<_> = outdated.map(|(uid, _)| uid).collect();
        for (uid, steer) in steers {
            if movements.steered.insert(uid.clone(), steer.clone()) != Some(steer) {
                changed.push(uid);
            }
        }
        let pods = changed.iter().filter_map(|uid| self.pods.get(uid));
        self.touch_all(pods.filter_map(|pod| pod.home.clone()).collect());
        self.suspect(Subject::Movement(name.into()), now);
    }

    /// Records the owner's newly bound pods, and shares out the room that is left.
    fn steer(
        &self,
        name: &str,
        owner: &mut MovingOwner,
        busy: &HashSet<&NodeName>,
        steers: &mut HashMap<PodUid, Steer>,
    ) {
        let steered = &self.godel.movements.steered;
        let former = |pod: &Pod| steered.get(&pod.digest.id.uid);
        let recorded = owner.recorded();
        let mut pods = self.pods_of(owner);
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
            let named = digest.godel.as_ref().and_then(|it| it.movement.as_deref());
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

    fn pods_of(&self, owner: &MovingOwner) -> Vec<&Pod> {
        let is_owned = |pod: &&Pod| owns(owner, pod);
        let Some(uid) = owner.uid() else {
            return self
                .pods
                .values()
                .map(Box::as_ref)
                .filter(is_owned)
                .collect();
        };
        let id = OwnerId {
            namespace: owner.namespace().into(),
            uid: uid.into(),
        };
        let uids = self.owned_pods.get(&id).into_iter().flatten();
        let pods = uids.filter_map(|uid| self.kept_pod(uid));
        pods.filter(is_owned).collect()
    }
}
