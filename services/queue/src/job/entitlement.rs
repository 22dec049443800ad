//! What a job is entitled to: its queue, its priority and its time.

use std::sync::Arc;

use sluice_model::{
    JobSpec, Lifetime, Namespace, QueueName, Quota, Reason, ReasonCode, ResourceName,
};

use super::controls::Controls;
use crate::tenants::Tenancy;

/// The part of a spec that is fixed once a job has slots, so that no edit of a running workload
/// moves its charge or outlasts the time that it was backfilled for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entitlement {
    queue: QueueName,
    queue_is_implied: bool,
    priority: i32,
    lifetime: Lifetime,
    submitter: String,
}

impl Entitlement {
    pub(super) fn of(spec: &JobSpec) -> Self {
        Self {
            queue: spec.queue.clone(),
            queue_is_implied: spec.queue_is_implied,
            priority: spec.priority,
            lifetime: spec.lifetime,
            submitter: spec.submitter.clone(),
        }
    }

    /// Fills in the namespace's queue if none is named, and the queue's time limit.
    pub(super) fn with_defaults(mut self, namespace: &Namespace, tenancy: &Tenancy) -> Self {
        if self.queue_is_implied {
            self.queue = tenancy.implied_queue(namespace);
        }
        self.lifetime = tenancy.lifetime(&self.queue, self.lifetime);
        self
    }

    pub(super) fn with_controls(mut self, controls: &Controls) -> Self {
        self.priority = controls.priority().unwrap_or(self.priority);
        self.lifetime = controls
            .time_limit()
            .map_or(self.lifetime, Lifetime::Limited);
        self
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

    /// What the spec's queue has against a job that asks for this.
    pub(super) fn refusal(
        &self,
        spec: &JobSpec,
        namespace: &Namespace,
        tenancy: &Tenancy,
    ) -> Option<Reason> {
        let refusal = tenancy.refuses(&spec.queue, namespace, self.lifetime);
        refusal.or_else(|| uncounted_pods(spec, tenancy))
    }
}

/// A pod can ask not to count as one on its node, and would then pass a queue's limit on pods too.
fn uncounted_pods(spec: &JobSpec, tenancy: &Tenancy) -> Option<Reason> {
    let limits_pods = |quota: &Quota| quota.limit.contains_key(ResourceName::PODS);
    let queue = (tenancy.ancestry(&spec.queue)).find(|it| it.quotas.values().any(limits_pods))?;
    let mut roles = spec.roles.iter();
    let is_uncounted = roles.any(|role| role.shape.request.get(ResourceName::PODS) == 0);
    is_uncounted.then(|| {
        let message = format!(
            "the queue {} has a limit on pods, and these ask not to be counted: remove \
             godel.bytedance.com/ignore-pods-limit or godel.bytedance.com/pod-launcher",
            queue.name
        );
        Reason::new(ReasonCode::OverLimit, message)
    })
}
