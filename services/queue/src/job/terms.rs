//! What a job's queue, its operators and the jobs that it comes after have to say about it.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
    time::Duration,
};

use sluice_model::{
    Attempt, JobId, JobSpec, Lifetime, QueueName, Quota, Reason, ReasonCode, ResourceName,
    Resources, Scope, Start, State,
};

use super::{Job, World};
use crate::tenants::{Account, Charge};

static EVERYWHERE: Scope = Scope::Everywhere;

/// The part of a spec that is fixed once a job has slots, so that no edit of a running workload
/// moves its charge or outlasts the time that it was backfilled for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Terms {
    queue: QueueName,
    queue_is_implied: bool,
    priority: i32,
    lifetime: Lifetime,
    submitter: String,
}

impl Terms {
    pub(super) fn of(spec: &JobSpec) -> Self {
        Self {
            queue: spec.queue.clone(),
            queue_is_implied: spec.queue_is_implied,
            priority: spec.priority,
            lifetime: spec.lifetime,
            submitter: spec.submitter.clone(),
        }
    }

    /// Returns whether that changed the spec.
    pub(super) fn impose_on(self, spec: &mut Arc<JobSpec>) -> bool {
        let differs = self != Self::of(spec);
        if differs {
            let spec = Arc::make_mut(spec);
            (spec.queue, spec.priority) = (self.queue, self.priority);
            spec.queue_is_implied = self.queue_is_implied;
            (spec.lifetime, spec.submitter) = (self.lifetime, self.submitter);
        }
        differs
    }
}

/// What operators have asked of a job.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub held: Option<bool>,
    pub priority: Option<i32>,
    pub time_limit: Option<Duration>,
    pub requeue: Option<Attempt>,
    pub cancelled: bool,
    pub actor: String,
}

/// What a name in `after` has been resolved to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dependency {
    pub on: JobId,
    pub outcome: Option<State>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Dependencies {
    pub(crate) resolved: BTreeMap<String, Dependency>,
    /// The names of jobs that wait for one another, if this is one of them.
    pub(crate) cycle: Option<String>,
}

impl Job {
    pub(super) fn overrides(&self) -> &Overrides {
        static NONE: LazyLock<Overrides> = LazyLock::new(Overrides::default);
        self.overrides.as_deref().unwrap_or(&NONE)
    }

    pub(crate) fn dependencies(&self) -> &Dependencies {
        static NONE: LazyLock<Dependencies> = LazyLock::new(Dependencies::default);
        self.dependencies.as_deref().unwrap_or(&NONE)
    }

    /// Returns whether that was news.
    pub(crate) fn set_dependencies(&mut self, dependencies: Dependencies) -> bool {
        let is_news = *self.dependencies() != dependencies;
        if is_news {
            self.dependencies = Some(Box::new(dependencies));
        }
        is_news
    }

    pub(super) fn review_terms(&mut self, world: World) {
        let mut terms = Terms::of(&self.record.spec);
        if self.state().is_waiting() && self.slots.is_empty() && self.seen.ending.is_none() {
            terms = self.seen.terms.clone();
            if terms.queue_is_implied {
                terms.queue = world.tenancy.implied_queue(&self.record.key.namespace);
            }
            terms.lifetime = world.tenancy.lifetime(&terms.queue, terms.lifetime);
        }
        terms.priority = self.overrides().priority.unwrap_or(terms.priority);
        terms.lifetime = (self.overrides().time_limit).map_or(terms.lifetime, Lifetime::Limited);
        self.journal.spec_changed |= terms.impose_on(&mut self.record.spec);
    }

    pub(super) fn hold(&self) -> Option<Reason> {
        let message = match self.overrides().held {
            Some(true) => "it is held: `sluice release` lets it go",
            None if self.record.spec.hold => "sluice.dev/hold is true",
            _ => return None,
        };
        Some(Reason::new(ReasonCode::Held, message))
    }

    pub(super) fn requeue(&self) -> Option<Reason> {
        (self.overrides().requeue == Some(self.record.status.attempt)).then(|| {
            Reason::new(
                ReasonCode::Requeued,
                format!("by {}", self.overrides().actor),
            )
        })
    }

    /// What its queue or its dependencies have against its being queued.
    pub(super) fn objection(&self, world: World) -> Option<Reason> {
        let (queue, asked) = (&self.record.spec.queue, self.seen.terms.lifetime);
        let refusal = world
            .tenancy
            .refuses(queue, &self.record.key.namespace, asked);
        refusal.or_else(|| self.uncounted_pods(world)).or_else(|| {
            let (name, dependency) = self.open_dependencies().next()?;
            if let Some(cycle) = &self.dependencies().cycle {
                let message = format!("{cycle}; change sluice.dev/after on one of them");
                return Some(Reason::new(ReasonCode::DependencyCycle, message));
            }
            let message = match dependency {
                Some(it) => format!(
                    "it comes after {name} (job {}), which has not finished",
                    it.on
                ),
                None => format!("it comes after {name}, and no such job is known yet"),
            };
            Some(Reason::new(ReasonCode::Dependency, message))
        })
    }

    /// A pod can ask not to count as one on its node, and would then pass a queue's limit on pods too.
    fn uncounted_pods(&self, world: World) -> Option<Reason> {
        let spec = &self.record.spec;
        let limits_pods = |quota: &Quota| quota.limit.contains_key(ResourceName::PODS);
        let queue =
            (world.tenancy.ancestry(&spec.queue)).find(|it| it.quotas.values().any(limits_pods))?;
        let mut roles = spec.roles.iter();
        roles.any(|role| role.shape.request.get(ResourceName::PODS) == 0).then(|| {
let message = format!("the queue {} has a limit on pods, and these ask not to be counted: remove godel.bytedance.com/ignore-pods-limit or godel.bytedance.com/pod-launcher", queue.name);
Reason::new(ReasonCode::OverLimit, message)
})
    }

    /// The names in `after` that have not succeeded, while that matters.
    pub(crate) fn open_dependencies(&self) -> impl Iterator<Item = (&str, Option<Dependency>)> {
        let names = self
            .record
            .spec
            .after
            .iter()
            .filter(|_| self.state().is_waiting());
        names
            .map(|name| (&**name, self.dependencies().resolved.get(name).copied()))
            .filter(|(_, it)| it.is_none_or(|it| it.outcome != Some(State::Succeeded)))
    }

    pub(super) fn failed_dependency(&self) -> Option<Reason> {
        self.open_dependencies().find_map(|(name, dependency)| {
            let (job, outcome) = (dependency?.on, dependency?.outcome?);
            let message = format!("it comes after {name} (job {job}), which ended as {outcome}");
            Some(Reason::new(ReasonCode::DependencyFailed, message))
        })
    }

    /// What it holds in each pool and scope, or would if it were also given a proposal.
    pub(crate) fn charges(&self, proposed: Option<&Start>, world: World) -> Vec<Charge> {
        let mut slots: Vec<_> = self.slots.iter().map(super::Slot::placement).collect();
        if let Some(start) = proposed {
            for vacated in &start.vacates {
                (slots.iter().position(|it| it == vacated)).map(|at| slots.swap_remove(at));
            }
            slots.extend_from_slice(&start.placements);
        }
        let spec = &self.record.spec;
        let mut amounts = BTreeMap::<_, Resources>::new();
        for (slot, role) in slots
            .iter()
            .filter_map(|at| Some((at, spec.role(at.role)?)))
        {
            let node = world.nodes.get(&slot.node);
            let pool = node
                .map(|node| &node.pool)
                .or(self.record.status.pool.as_ref());
            for scope in &world.tenancy.scopes {
                if node.map_or(*scope == EVERYWHERE, |node| scope.covers(node)) {
                    amounts
                        .entry((pool, scope))
                        .or_default()
                        .add(&role.shape.request);
                }
            }
        }
        if self.is_admitted() || (proposed.is_some() && self.seeks_admission()) {
            let total = amounts.entry((self.record.status.pool.as_ref(), &EVERYWHERE));
            total.or_default().add(&self.unused_min_resources(&slots));
        }
        let charges = amounts.into_iter().map(|((pool, scope), amount)| Charge {
            pool: pool.cloned().unwrap_or_default(),
            account: Account {
                queue: spec.queue.clone(),
                namespace: self.record.key.namespace.clone(),
                submitter: spec.submitter.clone(),
                scope: scope.clone(),
            },
            amount,
        });
        charges.collect()
    }
}
