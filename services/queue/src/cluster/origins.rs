//! Keeps a running pod in its queue, and to its time limit, whatever its tenant edits.
//!
//! The controller keeps a placed pod in its workload even if the pod's keys or owner change. But a
//! new controller knows only what the pod says now, and may report it in another workload. That can
//! happen only as a term begins, and the database still says where each pod came from.

use std::{sync::Arc, time::Duration};

use rustc_hash::FxHashMap;
use sluice_model::{JobId, Lifetime, Phase, PodUid, QueueName, Report, Time};

use crate::job::Job;

/// A new job starts a moment after it is given the time that its pods had left.
const LEEWAY: Duration = Duration::from_secs(30);

struct Origin {
    job: JobId,
    queue: QueueName,
    limit_end: Option<Time>,
}

/// For each pod that had a slot as the term began.
#[derive(Default)]
pub(super) struct Origins(FxHashMap<PodUid, Arc<Origin>>);

impl Origins {
    pub(super) fn remember(&mut self, job: &Job) {
        let origin = Arc::new(Origin {
            job: job.record.id,
            queue: job.record.spec.queue.clone(),
            limit_end: job.record.limit_end(),
        });
        let pods = job.slots.iter().filter_map(|it| it.assignment.pod.as_ref());
        (self.0).extend(pods.map(|pod| (pod.uid.clone(), origin.clone())));
    }

    /// Call once the term's first reports all have their jobs.
    pub(super) fn clear(&mut self) {
        *self = Self::default();
    }

    /// Gives a new workload the queue of its running pods, and no more time than they had left.
    pub(super) fn pass_on(&self, report: &mut Report, now: Time) {
        let bound = (report.members.iter()).filter(|it| matches!(it.phase, Phase::Bound(_)));
        let origins = Vec::from_iter(bound.filter_map(|it| self.0.get(&it.pod.uid)));
        let Some(first) = origins.first() else {
            return;
        };
        let spec = Arc::make_mut(&mut report.spec);
        (spec.queue, spec.queue_is_implied) = (first.queue.clone(), false);
        if let Some(end) = origins.iter().filter_map(|it| it.limit_end).min() {
            spec.lifetime = Lifetime::Limited(end.since(now).max(Duration::from_secs(1)));
        }
    }

    /// Stops the pods that have joined this job from another queue, or to outlast their time limit.
    /// Returns whether there were any.
    pub(super) fn expel_from(&self, job: &mut Job) -> bool {
        if self.0.is_empty() {
            return false;
        }
        let (id, queue, end) = (
            job.record.id,
            job.record.spec.queue.clone(),
            job.record.limit_end(),
        );
        job.expel(|pod| {
            let origin = self.0.get(pod).filter(|origin| origin.job != id);
            origin.is_some_and(|origin| {
                let outlasts = |own: Time| end.is_none_or(|end| end > own + LEEWAY);
                origin.queue != queue || origin.limit_end.is_some_and(outlasts)
            })
        })
    }
}
