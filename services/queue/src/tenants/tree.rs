//! The tree of queues, and what it lets a job do.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    sync::Arc,
};

use humantime::format_duration;
use sluice_model::{
    JobSpec, Lifetime, Measure, Namespace, NodeReservation, QueueName, QueueSpec, Reason,
    ReasonCode, Scope,
};

/// Bounds the work of every start, which is charged to each queue above its own.
const MOST_LEVELS: usize = 32;

pub type Specs = BTreeMap<QueueName, Arc<QueueSpec>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tenant {
    pub(crate) spec: Arc<QueueSpec>,
    /// Itself and all above it, as far as they exist.
    pub(crate) ancestry: Vec<QueueName>,
    /// Whether its parents lead to a queue that has none. If not, no matcher is told of it.
    pub(crate) reaches_the_top: bool,
    /// Why it takes no jobs.
    pub(crate) problem: Option<Reason>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tenancy {
    pub(crate) queues: BTreeMap<QueueName, Tenant>,
    /// Every scope that a quota counts in, and the total.
    pub(crate) scopes: BTreeSet<Scope>,
    pub(crate) reservations: BTreeMap<String, NodeReservation>,
    /// For each namespace, the queues that list it, but for those above another that does.
    pub(crate) listings: BTreeMap<Namespace, Vec<QueueName>>,
}

impl Default for Tenancy {
    fn default() -> Self {
        Self::new(Specs::new(), &BTreeMap::new())
    }
}

/// Follows parents to the top, or to where the chain breaks.
fn climb(name: &QueueName, specs: &Specs) -> (Vec<QueueName>, Option<Reason>) {
    let mut ancestry = vec![name.clone()];
    let mut below = name;
    while let Some(parent) = specs.get(below).and_then(|spec| spec.parent.as_ref()) {
        let broken = if !specs.contains_key(parent) {
            format!("the parent of the queue {below}, {parent}, does not exist")
        } else if ancestry.contains(parent) {
            let path = ancestry.join(" -> ");
            format!("its queue's parents form a cycle: {path} -> {parent}")
        } else if ancestry.len() == MOST_LEVELS {
            format!("the queue {name} is more than {MOST_LEVELS} levels deep")
        } else {
            ancestry.push(parent.clone());
            below = parent;
            continue;
        };
        return (
            ancestry,
            Some(Reason::new(ReasonCode::UnknownQueue, broken)),
        );
    }
    (ancestry, None)
}

fn listings(queues: &BTreeMap<QueueName, Tenant>) -> BTreeMap<Namespace, Vec<QueueName>> {
    let mut listings = BTreeMap::<_, Vec<&Tenant>>::new();
    for tenant in queues.values() {
        for namespace in tenant.spec.namespaces.iter().flatten() {
            let listing = listings.entry(namespace).or_default();
            if !listing
                .iter()
                .any(|it| it.ancestry.contains(&tenant.spec.name))
            {
                listing.retain(|it| !tenant.ancestry.contains(&it.spec.name));
                listing.push(tenant);
            }
        }
    }
    let names = |tenants: Vec<&Tenant>| tenants.iter().map(|it| it.spec.name.clone()).collect();
    listings
        .into_iter()
        .map(|(namespace, it)| (namespace.clone(), names(it)))
        .collect()
}

fn lets_in(queue: &QueueSpec, namespace: &Namespace) -> bool {
    (queue.namespaces.as_ref()).is_none_or(|allowed| allowed.contains(namespace))
}

impl Tenancy {
    /// `pauses` names who paused each queue by a control, rather than in its resource.
    pub(crate) fn new(mut specs: Specs, pauses: &BTreeMap<QueueName, String>) -> Self {
        let default = JobSpec::default().queue;
        (specs.entry(default.clone())).or_insert_with(|| {
            Arc::new(QueueSpec {
                implicit: true,
                ..QueueSpec::named(default)
            })
        });
        let fault = |name: &QueueName| {
            let fault = specs.get(name)?.fault.as_ref()?;
            let message = format!("the Queue {name} cannot be read: {fault}");
            Some(Reason::new(ReasonCode::QueueInvalid, message))
        };
        let pause = |name: &QueueName| {
            let message = match pauses.get(name) {
                Some(actor) => format!("the queue {name} was paused by {actor}"),
                None if specs.get(name)?.paused => format!("the queue {name} has paused: true"),
                None => return None,
            };
            Some(Reason::new(ReasonCode::QueuePaused, message))
        };
        let tenant = |(name, spec): (&QueueName, &Arc<QueueSpec>)| {
            let (ancestry, broken) = climb(name, &specs);
            let tenant = Tenant {
                spec: spec.clone(),
                reaches_the_top: broken.is_none(),
                problem: broken
                    .or_else(|| ancestry.iter().find_map(fault))
                    .or_else(|| ancestry.iter().find_map(pause)),
                ancestry,
            };
            (name.clone(), tenant)
        };
        let narrowed = specs.values().flat_map(|spec| spec.quotas.keys().cloned());
        let queues = specs.iter().map(tenant).collect();
        Self {
            scopes: iter::once(Scope::Everywhere).chain(narrowed).collect(),
            listings: listings(&queues),
            queues,
            reservations: BTreeMap::new(),
        }
    }

    /// A queue and those above it, nearest first.
    pub(crate) fn ancestry(&self, queue: &QueueName) -> impl Iterator<Item = &QueueSpec> {
        let names = self
            .queues
            .get(queue)
            .into_iter()
            .flat_map(|it| &it.ancestry);
        names.filter_map(|name| Some(&*self.queues.get(name)?.spec))
    }

    /// Those of a queue's ancestry that have a limit.
    pub(crate) fn limited(&self, queue: &QueueName) -> impl Iterator<Item = &QueueSpec> {
        (self.ancestry(queue)).filter(|spec| spec.quotas.values().any(|it| !it.limit.is_empty()))
    }

    pub(crate) fn queues_listing(&self, namespace: &Namespace) -> &[QueueName] {
        self.listings.get(namespace).map_or(&[], Vec::as_slice)
    }

    /// Where a namespace's work goes if it names no queue: to the one queue that lists it, else `default`.
    pub(crate) fn implied_queue(&self, namespace: &Namespace) -> QueueName {
        match self.queues_listing(namespace) {
            [only] => only.clone(),
            _ => JobSpec::default().queue,
        }
    }

    /// The queue that a job is to wait in.
    pub(crate) fn queue_for(&self, namespace: &Namespace, spec: &JobSpec) -> QueueName {
        match spec.queue_is_implied {
            true => self.implied_queue(namespace),
            false => spec.queue.clone(),
        }
    }

    /// A namespace that a queue lists may not get round that queue's limits, by naming one above it
    /// or a `default` that nobody has declared.
    fn evasion(&self, queue: &QueueSpec, namespace: &Namespace) -> Option<Reason> {
        let (name, own) = (&queue.name, self.queues_listing(namespace));
        let is_above = |below: &QueueName| self.ancestry(below).skip(1).any(|it| it.name == *name);
        let what = match own.iter().find(|below| is_above(below)) {
            Some(below) => format!("{name}, which is above {below}"),
            None if queue.implicit && !own.is_empty() => format!("{name}, which has no Queue"),
            None => return None,
        };
        let own = own.join(" or ");
        let message = format!(
            "the namespace {namespace} has a queue of its own, so it may not use {what}: set sluice.dev/queue to {own}"
        );
        Some(Reason::new(ReasonCode::QueueForbidden, message))
    }

    /// A job with no limit gets its queue's default. A service gets none, but a maximum binds all.
    pub(crate) fn lifetime(&self, queue: &QueueName, asked: Lifetime) -> Lifetime {
        let longest = self
            .ancestry(queue)
            .filter_map(|spec| spec.max_duration)
            .min();
        let default = self.ancestry(queue).find_map(|spec| spec.default_duration);
        let limit = match asked {
            Lifetime::Limited(_) => None,
            Lifetime::Open => default.into_iter().chain(longest).min(),
            Lifetime::Permanent => longest,
        };
        limit.map_or(asked, Lifetime::Limited)
    }

    /// Whether a namespace may use a queue at all, even if it can start nothing there now.
    pub(crate) fn is_open_to(&self, queue: &QueueName, namespace: &Namespace) -> bool {
        self.queues.get(queue).is_some_and(|tenant| {
            tenant.reaches_the_top
                && self.evasion(&tenant.spec, namespace).is_none()
                && self.ancestry(queue).all(|spec| lets_in(spec, namespace))
        })
    }

    /// The queues that are not as they were, or that have one above them that is not.
    pub(crate) fn queues_changed_since(&self, old: &Self) -> BTreeSet<QueueName> {
        let differs = |name: &&QueueName| {
            old.queues.get(*name) != self.queues.get(*name)
                || !old.ancestry(name).eq(self.ancestry(name))
        };
        (old.queues.keys().chain(self.queues.keys()))
            .filter(differs)
            .cloned()
            .collect()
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
            if !lets_in(spec, namespace) {
                let message = format!(
                    "the queue {name} does not list the namespace {namespace} in spec.namespaces"
                );
                return Some(Reason::new(ReasonCode::QueueForbidden, message));
            }
            let (Lifetime::Limited(limit), Some(longest)) = (asked, spec.max_duration) else {
                return None;
            };
            (limit > longest).then(|| {
                let (asked, allowed) = (format_duration(limit), format_duration(longest));
                let message =
                    format!("it asks for {asked}, but the queue {name} allows {allowed} at most");
                Reason::new(ReasonCode::OverLimit, message)
                    .with(Measure::Needed, "seconds", limit.as_secs())
                    .with(Measure::Limit, "seconds", longest.as_secs())
            })
        };
        (self.evasion(&tenant.spec, namespace))
            .or_else(|| self.ancestry(queue).find_map(forbids))
            .or_else(|| tenant.problem.clone())
    }
}
