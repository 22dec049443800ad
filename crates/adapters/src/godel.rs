//! Gödel's and Katalyst's features, apart from PodGroups. A pod that uses none costs a few lookups.

mod mirror;
mod movements;
mod placeholders;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use sluice_controller_core::{
    Adapter, AdapterWatch, Change, Context, Detail, Hooks, Instant, InventoryItem, Job, Named,
    Object, Pod, PodReader, Slots, Update, View, request::StatusWrite, tables::Map,
};
use sluice_model::{Binding, Labels, Node, NodeName, NumaSet, PodUid, Report, UnmanagedPod};
use sluice_workloads::{
    ObjectKind,
    godel::{
        self, E2E_EXCLUDED, KATALYST_API, MICRO_TOPOLOGY, Marks, NODE_API, NodeResources, Treatment,
    },
};

use self::{
    mirror::Mirror,
    movements::{MOVEMENT, Movements},
    placeholders::{Placeholders, RESERVATION},
};
use crate::settings::Settings;

const NODE_RESOURCES: ObjectKind =
    ObjectKind::new(KATALYST_API, "CustomNodeResource", "customnoderesources");
const MANAGED_NODE: ObjectKind = ObjectKind::new(NODE_API, "NMNode", "nmnodes");
const RETRY_PAUSE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Godel {
    resources: Map<NodeName, NodeResources>,
    managed_nodes: Map<NodeName, Node>,
    placeholders: Placeholders,
    movements: Movements,
    /// Absent unless `controller.godel_mirror` is set.
    mirror: Option<Mirror>,
}

/// What a write is for, so that it can be looked at again if it fails.
#[derive(Debug, PartialEq, Eq, Hash)]
enum Written {
    Placeholder(PodUid),
    Movement(String),
    Pod(PodUid),
}

impl Godel {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            resources: Map::default(),
            managed_nodes: Map::default(),
            placeholders: Placeholders::new(settings),
            movements: Movements::default(),
            mirror: settings.godel_mirror.then(Mirror::default),
        }
    }
}

impl Adapter for Godel {
    fn watches(&self) -> Vec<AdapterWatch> {
        [NODE_RESOURCES, MANAGED_NODE, RESERVATION, MOVEMENT]
            .map(AdapterWatch::Plain)
            .into()
    }

    fn pod_readers(&self) -> Vec<PodReader> {
        vec![
            |meta, _, status| status.and_then(|_| Marks::read(meta)).map(Detail::new),
            |meta, spec, _| {
                let treatment = Treatment::of(meta, spec);
                (treatment != Treatment::default()).then(|| Detail::new(treatment))
            },
        ]
    }

    fn observe(
        &mut self,
        kind: ObjectKind,
        change: Change<Named, Box<Object>>,
        context: &mut Context,
    ) {
        let name = |(_, name): Named| NodeName::from(name);
        let changed = match kind {
            RESERVATION => return self.placeholders.observe(change, context),
            MOVEMENT => return self.movements.observe(change, context),
            NODE_RESOURCES => {
                let change = change.read(name, |it| Some(NodeResources::read(&it.data["status"])));
                change.apply(&mut self.resources).map(|(name, _)| name)
            }
            _ => {
                let change =
                    change.read(name, |it| Some(godel::managed_node(&it.metadata, &it.data)));
                change.apply(&mut self.managed_nodes).map(|(name, _)| name)
            }
        };
        if let Some(node) = changed {
            context.dirty.mark(InventoryItem::Node(node));
        }
    }

    fn update(&mut self, update: &Update, context: &mut Context) {
        self.placeholders.update(update, context);
        self.movements.update(update, context);
        self.mirror
            .iter_mut()
            .for_each(|it| it.update(update, context));
    }

    fn next_wake(&self) -> Option<Instant> {
        self.placeholders
            .next_wake()
            .into_iter()
            .chain(self.movements.next_wake())
            .min()
    }

    fn tick(&mut self, context: &mut Context) {
        self.placeholders.tick(context);
        self.movements.tick(context);
    }

    fn next_write_due(&self) -> Option<Instant> {
        let mirror = self.mirror.as_ref().and_then(Mirror::next_write_due);
        [
            self.placeholders.next_write_due(),
            self.movements.next_write_due(),
            mirror,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Pods come last, so that a backlog of them delays no Reservation or Movement.
    fn next_write(&mut self, slots: &Slots, context: &mut Context) -> Option<StatusWrite> {
        if let Some((id, write)) = self.placeholders.next_write(slots, context.now) {
            return Some(write.tagged(Written::Placeholder(id)));
        }
        if let Some((name, write)) = self.movements.next_write(slots, context.now.instant) {
            return Some(write.tagged(Written::Movement(name)));
        }
        let (uid, write) = self.mirror.as_mut()?.next_write(slots, context)?;
        Some(write.tagged(Written::Pod(uid)))
    }

    fn write_failed(&mut self, tag: &Detail, context: &mut Context) {
        match (tag.get(), &mut self.mirror) {
            (Some(Written::Placeholder(id)), _) => {
                self.placeholders.mark_dirty(id, RETRY_PAUSE, context)
            }
            (Some(Written::Movement(name)), _) => {
                self.movements.mark_dirty(name, RETRY_PAUSE, context)
            }
            (Some(Written::Pod(uid)), Some(mirror)) => mirror.mark_dirty(uid, RETRY_PAUSE, context),
            _ => {}
        }
    }

    fn hooks(&self) -> Option<&dyn Hooks> {
        Some(self)
    }
}

impl Hooks for Godel {
    fn machines(&self) -> Vec<NodeName> {
        self.managed_nodes.keys().cloned().collect()
    }

    fn has_machine(&self, name: &NodeName) -> bool {
        self.managed_nodes.contains_key(name)
    }

    fn machine(&self, name: &NodeName, node: Option<&Node>) -> Option<Node> {
        godel::machine(node, self.managed_nodes.get(name), self.resources.get(name))
    }

    fn placeholder(&self, uid: &PodUid, view: View) -> Option<UnmanagedPod> {
        self.placeholders.describe(uid, view)
    }

    fn numa_nodes(&self, pod: &Pod) -> Option<NumaSet> {
        pod.detail::<Marks>().map(|it| it.numa_nodes)
    }

    fn amend_report(&self, pods: &[&Pod], report: &mut Report, view: View) {
        let job = view.workloads.job(&report.key);
        let treatments = || {
            let blueprints = pods.iter().map(|pod| &pod.digest.blueprint);
            let blueprints = blueprints.chain(job.into_iter().flat_map(Job::blueprints));
            blueprints.filter_map(|it| it.details.get::<Treatment>())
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
            if let Some(placeholder) = self.placeholders.held_for(uid) {
                Arc::make_mut(&mut report.spec)
                    .placeholders
                    .push(placeholder.clone());
            }
            if let Some(steer) = self.movements.steer_of(uid) {
                let spec = Arc::make_mut(&mut report.spec);
                spec.suggested_nodes.push(steer.node.clone());
                if report.blocker.is_none()
                    && steer.waits
                    && !pods.iter().any(|pod| pod.is_placed())
                {
                    report.blocker = Some(steer.blocker());
                }
            }
        }
    }

    fn bind_annotations(&self, pod: &Pod, binding: &Binding, view: View) -> Labels {
        let topology = self.resources.get(&binding.node).and_then(|offered| {
            godel::micro_topology(
                pod.resolved_shape(),
                binding.numa_nodes,
                offered.numa_nodes(),
            )
        });
        let entries = (topology.map(|text| (MICRO_TOPOLOGY, text)).into_iter())
            .chain(self.placeholders.annotation(binding))
            .chain(self.movements.annotation(binding))
            .chain(
                self.mirror
                    .iter()
                    .flat_map(|_| mirror::of_binding(pod, binding, view)),
            );
        entries
            .map(|(key, value)| (key.to_owned(), value))
            .collect()
    }
}
