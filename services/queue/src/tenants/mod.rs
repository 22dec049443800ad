//! The tree of queues, and what it lets a job do. No I/O.

mod ledger;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    sync::Arc,
};

use humantime::format_duration;
use sluice_model::{
    JobSpec, Lifetime, Namespace, NodeReservation, QueueName, QueueSpec, Reason, ReasonCode, Scope,
};

pub(crate) use self::ledger::{Account, Backlog, Charge, Holdings, Ledger, Remote};

/// Bounds the work of every start, which is charged to each queue above its own.
const MOST_LEVELS: usize = 32;

pub(crate) type Specs = BTreeMap<QueueName, Arc<QueueSpec>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tenant {
    pub(crate) spec: Arc<QueueSpec>,
    /// Itself and all above it, as far as they exist.
    pub(crate) lineage: Vec<QueueName>,
    /// Why it takes no jobs.
    pub(crate) problem: Option<Reason>,
}

impl Tenant {
    pub(crate) fn reaches_the_top(&self) -> bool {
        (self.problem.as_ref()).is_none_or(|problem| problem.code != ReasonCode::UnknownQueue)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tenancy {
    pub(crate) queues: BTreeMap<QueueName, Tenant>,
    /// Every scope that a quota counts in, and the total.
    pub(crate) scopes: BTreeSet<Scope>,
    pub(crate) reservations: BTreeMap<String, NodeReservation>,
}

impl Default for Tenancy {
    fn default() -> Self {
        Self::new(Specs::new(), &BTreeMap::new())
    }
}

/// Follows parents to the top, or to where the chain breaks.
fn climb(name: &QueueName, specs: &Specs) -> (Vec<QueueName>, Option<Reason>) {
    let mut lineage = vec![name.clone()];
    let mut below = name;
    while let Some(parent) = specs.get(below).and_then(|spec| spec.parent.as_ref()) {
        let broken = if !specs.contains_key(parent) {
            format!("the parent of the queue {below}, {parent}, does not exist")
        } else if lineage.contains(parent) {
            let path = lineage.join(" -> ");
            format!("its queue's parents form a cycle: {path} -> {parent}")
        } else if lineage.len() == MOST_LEVELS {
            format!("the queue {name} is more than {MOST_LEVELS} levels deep")
        } else {
            lineage.push(parent.clone());
            below = parent;
            continue;
        };
        return (lineage, Some(Reason::new(ReasonCode::UnknownQueue, broken)));
    }
    (lineage, None)
}

impl Tenancy {
    /// `pauses` names who paused each queue by a control, rather than in its resource.
    pub(crate) fn new(mut specs: Specs, pauses: &BTreeMap<QueueName, String>) -> Self {
        let default = JobSpec::default().queue;
        (specs.entry(default.clone())).or_insert_with(|| Arc::new(QueueSpec::named(default)));
        let pause = |name: &QueueName| {
            let message = match pauses.get(name) {
                Some(actor) => format!("the queue {name} was paused by {actor}"),
                None if specs.get(name)?.paused => format!("the queue {name} has paused: true"),
                None => return None,
            };
            Some(Reason::new(ReasonCode::QueuePaused, message))
        };
        let tenant = |(name, spec): (&QueueName, &Arc<QueueSpec>)| {
            let (lineage, broken) = climb(name, &specs);
            let tenant = Tenant {
                spec: spec.clone(),
                problem: broken.or_else(|| lineage.iter().find_map(pause)),
                lineage,
            };
            (name.clone(), tenant)
        };
        let narrowed = specs.values().flat_map(|spec| spec.quotas.keys().cloned());
        Self {
            scopes: iter::once(Scope::Everywhere).chain(narrowed).collect(),
            queues: specs.iter().map(tenant).collect(),
            reservations: BTreeMap::new(),
        }
    }

    /// A queue and those above it, nearest first.
    pub(crate) fn lineage(&self, queue: &QueueName) -> impl Iterator<Item = &QueueSpec> {
        let names = self
            .queues
            .get(queue)
            .into_iter()
            .flat_map(|it| &it.lineage);
        names.filter_map(|name| Some(&*self.queues.get(name)?.spec))
    }

    /// Those of a queue's lineage that have a limit.
    pub(crate) fn limited(&self, queue: &QueueName) -> impl Iterator<Item = &QueueSpec> {
        (self.lineage(queue)).filter(|spec| spec.quotas.values().any(|it| !it.limit.is_empty()))
    }

    /// A job with no limit gets its queue's default. A service gets none, but a maximum binds all.
    pub(crate) fn lifetime(&self, queue: &QueueName, asked: Lifetime) -> Lifetime {
        let longest = self
            .lineage(queue)
            .filter_map(|spec| spec.max_duration)
            .min();
        let default = self.lineage(queue).find_map(|spec| spec.default_duration);
        let limit = match asked {
            Lifetime::Limited(_) => None,
            Lifetime::Open => default.into_iter().chain(longest).min(),
            Lifetime::Permanent => longest,
        };
        limit.map_or(asked, Lifetime::Limited)
    }

    /// What keeps a job out of its queue, if anything does.
    pub(crate) fn refuses(
        &self,
        queue: &QueueName,
        namespace: &Namespace,
        asked: Lifetime,
    ) -> Option<Reason> {
        let Some(tenant) = self.queues.get(queue) else {
            let message =
                format!("there is no queue named {queue}: create it, or change sluice.dev/queue");
            return Some(Reason::new(ReasonCode::UnknownQueue, message));
        };
        let forbids = |spec: &QueueSpec| {
            let name = &spec.name;
            if spec
                .namespaces
                .as_ref()
                .is_some_and(|allowed| !allowed.contains(namespace))
            {
                let message = format!(
                    "the queue {name} does not list the namespace {namespace} in spec.namespaces"
                );
                return Some(Reason::new(ReasonCode::QueueForbidden, message));
            }
            let (Lifetime::Limited(limit), Some(longest)) = (asked, spec.max_duration) else {
                return None;
            };
            (limit > longest).then(|| {
                let (limit, longest) = (format_duration(limit), format_duration(longest));
                let message =
                    format!("it asks for {limit}, but the queue {name} allows {longest} at most");
                Reason::new(ReasonCode::OverLimit, message)
            })
        };
        (self.lineage(queue).find_map(forbids)).or_else(|| tenant.problem.clone())
    }
}
