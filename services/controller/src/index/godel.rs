//! Where Gödel's features meet the rest of the index. A pod that uses none costs a few lookups.

mod mirror;
mod movements;
mod places;
mod reservations;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::Value;
use sluice_model::{Binding, Labels, Namespace, Node, NodeName, PodRef, PodUid, Report};
use sluice_workloads::godel::{self, E2E_EXCLUDED, MICRO_TOPOLOGY, NodeResources, Reservation};

pub(crate) use self::{movements::MovementDigest, reservations::ReservationDigest};
use super::{Change, Index, Named, Pod, agenda::Agenda};
use crate::{Config, fair::Slots};

const RETRY_PAUSE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) enum Observation {
    NodeResources(Change<NodeName, NodeResources>),
    ManagedNode(Change<NodeName, Node>),
    Reservation(Change<Named, Option<ReservationDigest>>),
    Movement(Change<String, MovementDigest>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Place(PodUid),
    Movement(String),
}

/// Something whose object may be out of date.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Subject {
    Place(PodUid),
    Movement(String),
    Pod(PodUid),
}

/// One write. None bears on where or when a pod runs.
#[derive(Debug)]
pub(crate) enum Write {
    Reserve(Box<Reservation>),
    /// This and the next have the Reservation's UID.
    ReservationStatus(Named, Arc<str>, Value),
    Unreserve(Named, Arc<str>),
    MovementStatus {
        name: String,
        version: String,
        status: Value,
    },
    Annotate(Namespace, PodRef, BTreeMap<&'static str, Option<String>>),
}

#[derive(Debug, Default)]
pub(super) struct Godel {
    is_mirrored: bool,
    pub(super) resources: HashMap<NodeName, NodeResources>,
    pub(super) managed_nodes: HashMap<NodeName, Node>,
    places: places::Places,
    movements: movements::Movements,
    /// Apart, so that a backlog of pods to mirror delays no Reservation or Movement.
    objects: Agenda<Subject>,
    pods: Agenda<Subject>,
}

impl Index {
    pub(crate) fn configure_godel(&mut self, config: &Config) {
        self.godel.is_mirrored = config.godel_mirror;
        self.godel.places.longest = config.godel_longest_reservation;
    }

    pub(super) fn observe_godel(&mut self, observation: Observation, now: Instant) {
        let node = match observation {
            Observation::NodeResources(it) => it.apply(&mut self.godel.resources).map(|it| it.0),
            Observation::ManagedNode(it) => it.apply(&mut self.godel.managed_nodes).map(|it| it.0),
            Observation::Reservation(change) => return self.observe_reservation(change, now),
            Observation::Movement(change) => return self.observe_movement(change, now),
        };
        if let Some(node) = node {
            self.touch_node(node);
        }
    }

    pub(super) fn tick_godel(&mut self, timer: Timer, now: Instant) {
        match timer {
            Timer::Place(id) => self.age_place(&id, now),
            Timer::Movement(name) => self.review_movement(&name, now),
        }
    }

    /// Call whenever a pod may have changed or gone.
    pub(super) fn follow_pod(&mut self, uid: &PodUid, now: Instant) {
        self.follow_heir(uid, now);
        self.follow_leaver(uid, now);
        self.follow_mover(uid);
        self.suspect_annotations(uid, now);
    }

    /// Call once a new stream's outbox exists.
    pub(super) fn restart_godel(&mut self, now: Instant) {
        self.restart_places(now);
        self.restart_movements(now);
        self.restart_annotations(now);
    }

    /// Adds what Gödel's keys and objects say to a report that is otherwise whole.
    pub(super) fn add_godel(&self, pods: &[&Pod], any_placed: bool, report: &mut Report) {
        let template = self.job(&report.key).and_then(|job| job.size.as_ref());
        let treatments = || {
            let blueprints = pods.iter().map(|pod| &pod.digest.blueprint);
            (blueprints.chain(template.map(|size| &size.blueprint))).map(|it| it.treatment)
        };
        let priority = treatments().filter_map(|it| it.default_priority).max();
        if let Some(priority) = priority.filter(|_| report.spec.priority == 0) {
            let spec = Arc::make_mut(&mut report.spec);
            // It orders the queue, and gives no right to preempt.
            (spec.priority, spec.preemption.never_preempts) = (priority.into(), true);
        }
        if treatments().any(|it| it.is_untimed) {
            Arc::make_mut(&mut report.labels).insert(E2E_EXCLUDED.into(), "true".into());
        }
        for pod in pods.iter().filter(|pod| pod.is_active()) {
            let uid = &pod.digest.id.uid;
            if let Some(place) = self.godel.places.inherited_by(uid) {
                Arc::make_mut(&mut report.spec)
                    .placeholders
                    .push(place.clone());
            }
            if let Some(steer) = self.godel.movements.steered.get(uid) {
                let spec = Arc::make_mut(&mut report.spec);
                spec.suggested_nodes.push(steer.node.clone());
                if !any_placed && report.blocker.is_none() {
                    report.blocker = steer.blocker();
                }
            }
        }
    }

    /// What is written on a pod in the same request that binds or pins it.
    pub(crate) fn annotations_for(&self, binding: &Binding) -> Labels {
        let mut annotations = Labels::new();
        let Some(pod) = self.pod(&binding.pod.uid) else {
            return annotations;
        };
        let topology = self.godel.resources.get(&binding.node).and_then(|offered| {
            godel::micro_topology(&pod.shape().pod, binding.numa_nodes, offered.numa_nodes())
        });
        let entries = (topology.map(|text| (MICRO_TOPOLOGY, text)).into_iter())
            .chain(self.godel.places.annotation(binding))
            .chain(self.godel.movements.annotation(binding))
            .chain(self.mirror_of_binding(pod, binding));
        annotations.extend(entries.map(|(key, value)| (key.to_owned(), value)));
        annotations
    }

    /// A standby writes nothing, and looks at everything afresh when it takes over.
    fn suspect(&mut self, subject: Subject, at: Instant) {
        if self.outbox.is_some() {
            let namespace = self.namespace_of(&subject);
            match subject {
                Subject::Pod(_) => self.godel.pods.add(&namespace, &subject, at),
                _ => self.godel.objects.add(&namespace, &subject, at),
            }
        }
    }

    /// Empty for a Movement, which is in none.
    pub(crate) fn namespace_of(&self, subject: &Subject) -> Namespace {
        let namespace = match subject {
            Subject::Place(id) => {
                (self.godel.places.all.get(id)).map(|it| &it.reservation.namespace)
            }
            Subject::Pod(uid) => self.pods.get(uid).map(|pod| &pod.digest.namespace),
            Subject::Movement(_) => None,
        };
        namespace.cloned().unwrap_or_default()
    }

    pub(crate) fn retry_godel(&mut self, subject: Subject, now: Instant) {
        self.suspect(subject, now + RETRY_PAUSE);
    }

    /// When [`Index::next_godel_write`] may next have something.
    pub(crate) fn next_godel_write_due(&self) -> Option<Instant> {
        let due = [self.godel.objects.due(), self.godel.pods.due()];
        due.into_iter().flatten().min()
    }

    /// `stamp` is the time in RFC 3339.
    pub(crate) fn next_godel_write(
        &mut self,
        slots: &Slots,
        now: Instant,
        stamp: &str,
    ) -> Option<(Subject, Write)> {
        loop {
            let subject = (self.godel.objects.next(now, |it| slots.admit(it)))
                .or_else(|| self.godel.pods.next(now, |it| slots.admit(it)))?;
            let write = match &subject {
                Subject::Place(id) => self.godel.places.write(id, now, stamp),
                Subject::Movement(name) => self.godel.movements.write(name),
                Subject::Pod(uid) => self.annotation_write(uid),
            };
            if let Some(write) = write {
                return Some((subject, write));
            }
        }
    }
}
