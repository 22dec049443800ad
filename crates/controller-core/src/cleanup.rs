//! When the objects of submitted jobs lose their finalizers, and when their pods are deleted.
//!
//! Both wait for the queue to commit a report that shows the object finished or being deleted. A
//! new controller reports everything again, and so comes by the same tasks.

use std::{collections::BTreeSet, time::Duration};

use sluice_model::fair::{Slots, Turns};
use sluice_model::{PodUid, Time, WorkloadKey};
use sluice_workloads::ObjectRef;

use crate::{
    digest::OwnerId,
    request::{CleanupTask, Target},
    tables::Set,
    time::{Instant, Now, Timers},
    workloads::{Pod, Workloads},
};

const RETRY: Duration = Duration::from_secs(2);

/// What may be done once one report is committed.
#[derive(Debug, Default)]
pub(crate) struct Leftovers {
    releases: Vec<CleanupTask>,
    finished: Vec<(Time, PodUid)>,
}

impl Leftovers {
    /// For the report that has just been made of this workload.
    pub(crate) fn of(key: &WorkloadKey, workloads: &Workloads) -> Leftovers {
        let mut leftovers = Leftovers::default();
        if workloads
            .get(key)
            .is_none_or(|it| it.attempt_token.is_none())
        {
            return leftovers;
        }
        if job_has_finalizer(key, workloads) && workloads.open_job(key).is_none() {
            leftovers
                .releases
                .push(CleanupTask::ReleaseJob(key.clone()));
        }
        let uid = |pod: &Pod| pod.digest.id.uid.clone();
        let over = workloads.members(key).filter(|pod| !pod.is_active());
        let held = over.filter(|pod| has_finalizer(pod));
        (leftovers.releases).extend(held.map(uid).map(CleanupTask::ReleasePod));
        // A gang's result is worked out from all its pods, so none goes before the last has ended.
        if !workloads.members(key).any(Pod::is_active) {
            let marks = (workloads.members(key)).filter_map(|pod| pod.digest.submitted.as_ref());
            let ended = marks.filter_map(|it| it.ended_at).max();
            let finished = workloads.members(key).filter(|pod| lingers(pod));
            (leftovers.finished).extend(finished.filter_map(|pod| Some((ended?, uid(pod)))));
        }
        leftovers
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.releases.is_empty() && self.finished.is_empty()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Cleanup {
    /// Each is in `ready`, in flight, or waiting for a timer.
    begun: Set<CleanupTask>,
    ready: Turns<CleanupTask>,
    /// Pods to delete, by when their jobs ended.
    finished: BTreeSet<(Time, PodUid)>,
    retries: Timers<CleanupTask>,
    /// How long those are kept.
    keep_finished: Duration,
}

fn has_finalizer(pod: &Pod) -> bool {
    (pod.digest.submitted.as_ref()).is_some_and(|it| it.has_finalizer)
}

fn lingers(pod: &Pod) -> bool {
    pod.digest.submitted.is_some() && !pod.digest.deleting && pod.evicted.is_none()
}

fn job_has_finalizer(key: &WorkloadKey, workloads: &Workloads) -> bool {
    let marks = workloads.existing_job(key).map(|job| &job.digest.submitted);
    marks.is_some_and(|marks| marks.iter().any(|it| it.has_finalizer))
}

/// The object that a task is done to. Absent if the task is no longer needed.
fn target(task: &CleanupTask, workloads: &Workloads) -> Option<Target> {
    let pod = match task {
        CleanupTask::ReleasePod(uid) => workloads.pod(uid).filter(|pod| has_finalizer(pod))?,
        CleanupTask::DeletePod(uid) => workloads.pod(uid).filter(|pod| lingers(pod))?,
        CleanupTask::ReleaseJob(key) => {
            let job = workloads
                .job(key)
                .filter(|_| job_has_finalizer(key, workloads))?;
            let object = job.object(&OwnerId::of_job(key)?);
            return Some(Target {
                namespace: key.namespace.clone(),
                object,
            });
        }
    };
    Some(Target {
        namespace: pod.digest.namespace.clone(),
        object: ObjectRef::pod(&pod.digest.id),
    })
}

impl Cleanup {
    pub(crate) fn new(keep_finished: Duration) -> Self {
        Self {
            keep_finished,
            ..Self::default()
        }
    }

    /// The report that these were left by has been committed.
    pub(crate) fn take_on(&mut self, leftovers: Leftovers, workloads: &Workloads) {
        self.finished.extend(leftovers.finished);
        (leftovers.releases.into_iter()).for_each(|task| self.begin(task, workloads));
    }

    fn begin(&mut self, task: CleanupTask, workloads: &Workloads) {
        if self.begun.insert(task.clone()) {
            self.line_up(task, workloads);
        }
    }

    fn line_up(&mut self, task: CleanupTask, workloads: &Workloads) {
        match target(&task, workloads) {
            Some(target) => self.ready.push_back(target.namespace, task),
            None => drop(self.begun.remove(&task)),
        }
    }

    fn next_expiry(&self) -> Option<Time> {
        self.finished
            .first()
            .map(|(ended, _)| *ended + self.keep_finished)
    }

    pub(crate) fn next_wake(&self, now: Now) -> Option<Instant> {
        let expiry = self.next_expiry().map(|at| now.instant_of(at));
        expiry.into_iter().chain(self.retries.due()).min()
    }

    /// A task to do, and hand back to [`Cleanup::finish`].
    pub(crate) fn next(
        &mut self,
        slots: &Slots,
        workloads: &Workloads,
        now: Now,
    ) -> Option<(CleanupTask, Target)> {
        while let Some(task) = self.retries.pop(now.instant) {
            self.line_up(task, workloads);
        }
        while self.next_expiry().is_some_and(|at| at <= now.wall)
            && let Some((_, pod)) = self.finished.pop_first()
        {
            self.begin(CleanupTask::DeletePod(pod), workloads);
        }
        while let Some(task) = self.ready.pop(|it| slots.admit(it)) {
            if let Some(target) = target(&task, workloads) {
                return Some((task, target));
            }
            self.begun.remove(&task);
        }
        None
    }

    pub(crate) fn finish(&mut self, task: CleanupTask, succeeded: bool, now: Instant) {
        match succeeded {
            true => drop(self.begun.remove(&task)),
            false => self.retries.set(now + RETRY, task),
        }
    }
}
