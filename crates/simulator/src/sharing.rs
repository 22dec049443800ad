//! Queues for a trace's jobs to go to.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use sluice_model::{JobSpec, QueueName, QueueSpec, ResourceName, Scope};

use crate::{
    Column, Dropped, Trace,
    trace::{Job, limit_of},
};

/// A tree of queues, `default` among them, in order of name.
#[derive(Debug)]
pub struct Sharing {
    pub(crate) queues: Vec<Arc<QueueSpec>>,
    pub(crate) half_life: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum BadTree {
    #[error("queue {0} is defined twice")]
    Repeated(QueueName),
    #[error("queue {0} has the parent {1}, which is not defined")]
    Orphan(QueueName, QueueName),
    #[error("the parents of queue {0} go round in a cycle")]
    Cycle(QueueName),
}

impl Sharing {
    /// Past usage counts half as much after each `half_life`.
    pub fn new(specs: Vec<QueueSpec>, half_life: Duration) -> Result<Self, BadTree> {
        let mut by_name = BTreeMap::new();
        for spec in specs {
            if let Some(first) = by_name.insert(spec.name.clone(), spec) {
                return Err(BadTree::Repeated(first.name));
            }
        }
        (by_name.entry(JobSpec::default().queue))
            .or_insert_with_key(|name| QueueSpec::named(name.clone()));
        let queues = by_name.into_values().map(Arc::new).collect();
        let sharing = Self { queues, half_life };
        for (at, spec) in sharing.queues.iter().enumerate() {
            if let Some(parent) = spec
                .parent
                .as_ref()
                .filter(|p| sharing.find(p.as_str()).is_none())
            {
                return Err(BadTree::Orphan(spec.name.clone(), parent.clone()));
            }
            if sharing.path(at).nth(sharing.queues.len()).is_some() {
                return Err(BadTree::Cycle(spec.name.clone()));
            }
        }
        Ok(sharing)
    }

    fn find(&self, name: &str) -> Option<usize> {
        let found = (self.queues).binary_search_by(|spec| spec.name.as_str().cmp(name));
        found.ok()
    }

    fn path(&self, queue: usize) -> impl Iterator<Item = &Arc<QueueSpec>> {
        std::iter::successors(self.queues.get(queue), |spec| {
            self.queues.get(self.find(spec.parent.as_ref()?.as_str())?)
        })
    }

    /// Names of resources have no capitals or underscores, and owners' names may.
    fn queue_of(&self, column: Column, owner: &str) -> Option<usize> {
        let name = owner.to_ascii_lowercase().replace('_', "-");
        (self.find(&name)).or_else(|| self.find(&format!("{column}-{name}")))
    }

    /// Turns each job's owner into its queue, and drops the jobs that their queues would never
    /// start. Returns how many jobs name no queue.
    pub(crate) fn admit(&self, trace: &mut Trace) -> usize {
        let default = self.find(JobSpec::default().queue.as_str()).unwrap_or(0);
        let by_owner: BTreeMap<_, _> = (trace.owners.iter())
            .filter_map(|(name, &owner)| Some((owner, self.queue_of(trace.column?, name)?)))
            .collect();
        let (mut unmatched, before) = (0, trace.jobs.len());
        trace.jobs.retain_mut(|job| {
            let queue = by_owner.get(&job.owner).copied();
            unmatched += usize::from(queue.is_none());
            job.owner = queue.unwrap_or(default);
            self.apply_terms(job)
        });
        if trace.jobs.len() < before {
            (trace.dropped).insert(Dropped::OverLimit, (before - trace.jobs.len()) as u64);
        }
        unmatched
    }

    /// Gives a job its queue's default limit, and says whether its queues allow it.
    fn apply_terms(&self, job: &mut Job) -> bool {
        let path = || self.path(job.owner);
        let longest = path()
            .filter_map(|spec| spec.max_duration)
            .min()
            .map(limit_of);
        let usual = path().find_map(|spec| spec.default_duration).map(limit_of);
        let quotas = path().filter_map(|spec| spec.quotas.get(&Scope::Everywhere));
        let most = quotas
            .filter_map(|quota| quota.limit.get(ResourceName::CPU))
            .min();
        job.limit = job.limit.or(usual.into_iter().chain(longest).min());
        most.is_none_or(|&most| u64::from(job.processors) * 1000 <= most)
            && longest.is_none_or(|longest| job.limit <= Some(longest))
    }
}
