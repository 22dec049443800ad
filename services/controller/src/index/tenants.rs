//! Queues and their statuses, disruption budgets, and each workload's part in preemption.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    mem::take,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::Value;
use sluice_model::{
    Budget, InventoryChange, JobSpec, Namespace, QueueName, QueueSpec, QueueStatus, Reason, Time,
};
use sluice_workloads::{keys, queue};

use super::{Change, Index, Named};
use crate::digest::{Asks, Blueprint, NamespaceDigest};

/// The least time between two writes of one Queue's status.
const STATUS_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct QueueDigest {
    pub(crate) spec: QueueSpec,
    pub(crate) generation: i64,
    pub(crate) status: Value,
}

#[derive(Debug, Default)]
pub(super) struct Tenants {
    queues: HashMap<QueueName, QueueDigest>,
    budgets: HashMap<Named, Budget>,
    priority_classes: HashMap<String, Arc<Asks>>,
    /// For each managed namespace, from when the webhook has seen every object that was created.
    stamped_since: HashMap<Namespace, Time>,
    /// What the queue service has said on this stream.
    statuses: HashMap<QueueName, QueueStatus>,
    /// Queues whose status may be out of date. Each is in `unchecked` or `written`.
    suspects: HashSet<QueueName>,
    unchecked: VecDeque<QueueName>,
    /// With when to check again, soonest first.
    written: VecDeque<(Instant, QueueName)>,
}

/// What the queue service has yet to hear of.
#[derive(Debug, Default)]
pub(super) struct Untold {
    queues: HashSet<QueueName>,
    budgets: HashSet<Named>,
}

impl Untold {
    pub(super) fn is_empty(&self) -> bool {
        self.queues.is_empty() && self.budgets.is_empty()
    }
}

impl Tenants {
    /// Starts a new stream, which has heard and said nothing.
    pub(super) fn start_over(&mut self) -> Untold {
        self.statuses.clear();
        Untold {
            queues: self.queues.keys().cloned().collect(),
            budgets: self.budgets.keys().cloned().collect(),
        }
    }

    pub(super) fn describe(&self, untold: &mut Untold) -> impl Iterator<Item = InventoryChange> {
        let Untold { queues, budgets } = take(untold);
        let queues =
            queues.into_iter().map(
                |name| match self.queues.get(&name).map(|queue| &queue.spec) {
                    None => InventoryChange::RemoveQueue(name),
                    Some(spec) => InventoryChange::PutQueue(spec.clone().into()),
                },
            );
        let budgets = budgets.into_iter().map(|id| match self.budgets.get(&id) {
            Some(budget) => InventoryChange::PutBudget(budget.clone()),
            None => InventoryChange::RemoveBudget(id.0, id.1),
        });
        queues.chain(budgets)
    }

    fn suspect(&mut self, name: &QueueName) {
        if self.suspects.insert(name.clone()) {
            self.unchecked.push_back(name.clone());
        }
    }

    fn new_status(&self, name: &QueueName) -> Option<Value> {
        let (queue, told) = (self.queues.get(name)?, self.statuses.get(name)?);
        let status = queue::status(&queue.spec, told, queue.generation);
        (status != queue.status).then_some(status)
    }
}

impl Index {
    pub(super) fn observe_queue(&mut self, change: Change<QueueName, Box<QueueDigest>>) {
        let (name, after) = change.outcome();
        let queues = &mut self.tenants.queues;
        let before = match after {
            Some(queue) => queues.insert(name.clone(), *queue),
            None => queues.remove(&name),
        };
        let changed = before.as_ref().map(|q| &q.spec) != queues.get(&name).map(|q| &q.spec);
        self.tenants.suspect(&name);
        if let Some(outbox) = self.outbox.as_mut().filter(|_| changed) {
            outbox.tenants.queues.insert(name);
        }
    }

    pub(super) fn observe_budget(&mut self, change: Change<Named, Option<Budget>>) {
        let (id, budget) = change.outcome();
        let change = match budget.flatten() {
            Some(budget) => Change::Put(id, budget),
            None => Change::Vanished(id),
        };
        if let Some((id, _)) = change.apply(&mut self.tenants.budgets)
            && let Some(outbox) = &mut self.outbox
        {
            outbox.tenants.budgets.insert(id);
        }
    }

    pub(super) fn observe_priority_class(&mut self, change: Change<String, Arc<Asks>>) {
        let changed = change.apply(&mut self.tenants.priority_classes);
        let mut states = changed.into_iter().flat_map(|(_, states)| states).flatten();
        self.touch_all(self.pod_groups.keys().cloned().collect());
        if states.any(|class| class.bad.is_some() || class.preemption != Default::default()) {
            self.touch_all(self.workloads.keys().cloned().collect());
        }
    }

    pub(super) fn priority_class(&self, name: &str) -> Option<&Arc<Asks>> {
        self.tenants.priority_classes.get(name)
    }

    pub(crate) fn is_managed(&self, namespace: &Namespace) -> bool {
        let labels = self.namespaces.get(namespace);
        let managed = labels.and_then(|labels| labels.get(keys::MANAGED));
        managed.is_some_and(|value| value == "true")
    }

    /// The queue that a namespace's label names, for its work that names none.
    pub(super) fn namespace_queue(&self, namespace: &Namespace) -> Option<QueueName> {
        let label = self.namespaces.get(namespace)?.get(keys::QUEUE)?;
        (!label.is_empty()).then(|| label.as_str().into())
    }

    pub(crate) fn hear_queue_status(&mut self, status: QueueStatus) {
        self.tenants.suspect(&status.queue);
        self.tenants.statuses.insert(status.queue.clone(), status);
    }

    /// When [`Index::next_queue_status`] may next have something.
    pub(crate) fn next_queue_status_due(&self, now: Instant) -> Option<Instant> {
        let recheck = self.tenants.written.front().map(|(at, _)| *at);
        self.tenants.unchecked.front().map(|_| now).or(recheck)
    }

    /// A status to write. It comes up again until the watch shows it.
    pub(crate) fn next_queue_status(&mut self, now: Instant) -> Option<(QueueName, Value)> {
        let tenants = &mut self.tenants;
        let due = tenants.written.partition_point(|(at, _)| *at <= now);
        let due = tenants.written.drain(..due).map(|(_, name)| name);
        tenants.unchecked.extend(due);
        while let Some(name) = tenants.unchecked.pop_front() {
            if let Some(status) = tenants.new_status(&name) {
                let recheck = (now + STATUS_INTERVAL, name.clone());
                tenants.written.push_back(recheck);
                return Some((name, status));
            }
            tenants.suspects.remove(&name);
        }
        None
    }

    /// Adds one member's terms to a spec, and returns what is wrong with its PriorityClass.
    pub(super) fn add_member(
        &self,
        spec: &mut JobSpec,
        asks: &Asks,
        blueprint: &Blueprint,
    ) -> Option<Reason> {
        let class = blueprint.priority_class.as_deref();
        let class = class.and_then(|name| self.tenants.priority_classes.get(name));
        let mut terms = asks.preemption.clone();
        if let Some(class) = class {
            terms = terms.or(&class.preemption);
        }
        let terms = terms.with_policy(blueprint.never_preempts);
        terms.join(&mut spec.preemption);
        class?.bad.clone()
    }

    /// Call before the namespace's labels are replaced.
    pub(super) fn follow_opt_in(&mut self, name: &Namespace, digest: Option<&NamespaceDigest>) {
        let is_managed =
            |it: &&NamespaceDigest| it.labels.get(keys::MANAGED).is_some_and(|it| it == "true");
        let Some(digest) = digest.filter(is_managed) else {
            self.tenants.stamped_since.remove(name);
            return;
        };
        if self.is_managed(name) {
            return;
        }
        let mut since = digest.opted_in.unwrap_or_default();
        // Times are in whole seconds, but all that was seen while it was not managed came before.
        if self.namespaces.contains_key(name) {
            let pods = self
                .pods
                .values()
                .map(|pod| (&pod.digest.namespace, &pod.digest.asks));
            let owners = self.owners.iter().map(|(id, it)| (&id.namespace, &it.asks));
            let inside = pods
                .chain(owners)
                .filter(|(namespace, _)| *namespace == name);
            for (_, created_at) in inside.filter_map(|(_, asks)| asks.submitter.as_ref()) {
                since = since.max(*created_at + Duration::from_millis(1));
            }
        }
        self.tenants.stamped_since.insert(name.clone(), since);
    }

    /// Where no webhook runs, or before one did, anybody could have written the mark.
    pub(super) fn submitter(&self, namespace: &Namespace, asks: &Asks) -> String {
        match (&asks.submitter, self.tenants.stamped_since.get(namespace)) {
            // Only the objects of a trial have no creation time.
            (Some((name, at)), Some(since)) if at >= since || *at == Time::default() => {
                name.clone()
            }
            _ => String::new(),
        }
    }
}
