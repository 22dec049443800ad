//! When the objects of submitted jobs lose their finalizers, and when their pods are deleted.
//!
//! Both wait for the queue to commit a report that shows the object finished or being deleted. A
//! new controller reports everything again, and so comes by the same chores.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use sluice_model::{Namespace, PodUid, Time, WorkloadKey};

use super::{Eviction, Index, Pod, Timer};
use crate::fair::{Slots, Turns};

const RETRY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Chore {
    ReleasePod(PodUid),
    ReleaseJob(WorkloadKey),
    DeletePod(PodUid),
}

/// The object that a chore is done to.
#[derive(Debug)]
pub(crate) struct Target {
    pub(crate) namespace: Namespace,
    pub(crate) name: Arc<str>,
    pub(crate) uid: Arc<str>,
}

/// What may be done once one report is committed.
#[derive(Debug, Default)]
pub(super) struct Leftovers {
    releases: Vec<Chore>,
    finished: Vec<(Time, PodUid)>,
}

impl Leftovers {
    pub(super) fn is_empty(&self) -> bool {
        self.releases.is_empty() && self.finished.is_empty()
    }
}

#[derive(Debug, Default)]
pub(super) struct Cleanup {
    /// Each is in `ready`, in flight, or waiting for a timer.
    begun: HashSet<Chore>,
    ready: Turns<Chore>,
    /// Pods to delete, by when their jobs ended.
    finished: BTreeSet<(Time, PodUid)>,
}

fn has_finalizer(pod: &Pod) -> bool {
    (pod.digest.submitted.as_ref()).is_some_and(|it| it.has_finalizer)
}

fn lingers(pod: &Pod) -> bool {
    pod.digest.submitted.is_some() && !pod.digest.deleting && pod.evicted.is_none()
}

impl Index {
    pub(super) fn take_on(&mut self, leftovers: Leftovers) {
        self.cleanup.finished.extend(leftovers.finished);
        (leftovers.releases.into_iter()).for_each(|chore| self.begin(chore));
    }

    fn begin(&mut self, chore: Chore) {
        if self.cleanup.begun.insert(chore.clone()) {
            self.line_up(chore);
        }
    }

    pub(super) fn line_up(&mut self, chore: Chore) {
        match self.target(&chore) {
            Some(target) => self.cleanup.ready.push_back(target.namespace, chore),
            None => drop(self.cleanup.begun.remove(&chore)),
        }
    }

    /// For the report that has just been made of this workload.
    pub(super) fn leftovers(&self, key: &WorkloadKey) -> Leftovers {
        let mut leftovers = Leftovers::default();
        if self
            .workloads
            .get(key)
            .is_none_or(|it| it.attempt_token.is_none())
        {
            return leftovers;
        }
        if self.job_has_finalizer(key) && self.open_job(key).is_none() {
            leftovers.releases.push(Chore::ReleaseJob(key.clone()));
        }
        let uid = |pod: &Pod| pod.digest.id.uid.clone();
        let over = self.members(key).filter(|pod| !pod.is_active());
        let held = over.filter(|pod| has_finalizer(pod));
        (leftovers.releases).extend(held.map(uid).map(Chore::ReleasePod));
        // A gang's result is worked out from all its pods, so none goes before the last has ended.
        if !self.members(key).any(Pod::is_active) {
            let marks = (self.members(key)).filter_map(|pod| pod.digest.submitted.as_ref());
            let ended = marks.filter_map(|it| it.ended_at).max();
            let finished = self.members(key).filter(|pod| lingers(pod));
            (leftovers.finished).extend(finished.filter_map(|pod| Some((ended?, uid(pod)))));
        }
        leftovers
    }

    fn job_has_finalizer(&self, key: &WorkloadKey) -> bool {
        let marks = self.existing_job(key).map(|job| &job.digest.submitted);
        marks.is_some_and(|marks| marks.iter().any(|it| it.has_finalizer))
    }

    /// A chore to do, and hand back to [`Index::finish_chore`]. `has_expired` says whether pods
    /// that ended at some time have been kept for long enough.
    pub(crate) fn next_chore(
        &mut self,
        slots: &Slots,
        has_expired: impl Fn(Time) -> bool,
    ) -> Option<(Chore, Target)> {
        while self
            .cleanup
            .finished
            .first()
            .is_some_and(|it| has_expired(it.0))
            && let Some((_, pod)) = self.cleanup.finished.pop_first()
        {
            self.begin(Chore::DeletePod(pod));
        }
        while let Some(chore) = self.cleanup.ready.pop(|it| slots.admit(it)) {
            if let Some(target) = self.target(&chore) {
                return Some((chore, target));
            }
            self.cleanup.begun.remove(&chore);
        }
        None
    }

    /// Absent if the chore is no longer needed.
    fn target(&self, chore: &Chore) -> Option<Target> {
        let pod = match chore {
            Chore::ReleasePod(uid) => self.pod(uid).filter(|pod| has_finalizer(pod))?,
            Chore::DeletePod(uid) => self.pod(uid).filter(|pod| lingers(pod))?,
            Chore::ReleaseJob(key) => {
                let job = self.job(key).filter(|_| self.job_has_finalizer(key))?;
                return Some(Target {
                    namespace: key.namespace.clone(),
                    name: job.digest.name.clone(),
                    uid: key.id.clone(),
                });
            }
        };
        Some(Target {
            namespace: pod.digest.namespace.clone(),
            name: pod.digest.id.name.clone(),
            uid: pod.digest.id.uid.as_str().into(),
        })
    }

    pub(crate) fn finish_chore(&mut self, chore: Chore, succeeded: bool, now: Instant) {
        if !succeeded {
            self.timers.insert((now + RETRY, Timer::Chore(chore)));
            return;
        }
        self.cleanup.begun.remove(&chore);
        let marks = match &chore {
            Chore::DeletePod(uid) => return self.mark_evicted(uid, Eviction::Graceful),
            Chore::ReleasePod(uid) => self.pods.get_mut(uid).map(|it| &mut it.digest.submitted),
            Chore::ReleaseJob(key) => super::jobs::job_id(key)
                .and_then(|id| self.jobs.get_mut(&id))
                .map(|job| &mut job.digest.submitted),
        };
        if let Some(Some(marks)) = marks {
            marks.has_finalizer = false;
        }
    }
}
