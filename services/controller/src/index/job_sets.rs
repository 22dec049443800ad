//! A JobSet's Jobs as one gang.

use std::sync::Arc;

use sluice_model::{Reason, ReasonCode};
use sluice_workloads::{
    Wanted,
    job_set::{JobSet, Keeper},
};

use super::{
    Change, Index, Pod,
    gangs::{Gang, Tie},
};
use crate::digest::{JobDigest, OwnerDigest, OwnerId};

pub(crate) type JobSetDigest = (OwnerDigest, Arc<JobSet>);

impl Index {
    pub(super) fn observe_job_set(&mut self, change: Change<OwnerId, JobSetDigest>) {
        let (id, digest) = change.outcome();
        let Some((as_owner, set)) = digest else {
            self.job_sets.remove(&id);
            return self.remove_owner(&id);
        };
        if self.job_sets.insert(id.clone(), set.clone()) != Some(set) {
            // So that its pods are looked at again.
            self.remove_owner(&id);
        }
        self.put_owner(&id, as_owner);
    }

    pub(super) fn job_set_tie(&self, job: &JobDigest, pod: &Pod) -> Option<Tie> {
        let Keeper::JobSet {
            name,
            replicated_job,
            restarts,
        } = job.keeper.as_deref()?
        else {
            return None;
        };
        let id = &job.as_owner.owner.as_ref()?.id;
        let set = self.job_sets.get(id);
        if let (None, Some(known)) = (set, &pod.tie) {
            return Some((**known).clone());
        }
        let mut parts = set.into_iter().flat_map(|set| &set.parts);
        let part = parts.find(|part| part.name == *replicated_job);
        Some(Tie::JobSet {
            set: id.clone(),
            name: name.clone(),
            restarts: *restarts,
            stage: part.map_or(0, |part| part.stage),
        })
    }

    pub(super) fn job_set_gang(&self, id: &OwnerId, name: &str, run: u32, stage: usize) -> Gang {
        let Some(set) = self.job_sets.get(id) else {
            let message = format!("its JobSet {name} does not exist, or cannot be read");
            return Gang {
                blocker: Some(Reason::new(ReasonCode::ObjectMissing, message)),
                ..Gang::default()
            };
        };
        let mut minimum = 0u32;
        for part in set.parts.iter().filter(|part| part.stage == stage) {
            let is_of_part = |job: &&JobDigest| {
                matches!(job.keeper.as_deref(), Some(Keeper::JobSet { replicated_job, restarts, .. })
                    if *replicated_job == part.name && *restarts == run)
            };
            let jobs = self.owned_owners.get(id).into_iter().flatten();
            let jobs = jobs.filter_map(|job| Some(&self.jobs.get(job)?.digest));
            // A Job that exists knows better than its template how much is left to do.
            let mut unmade = part.replicas;
            for job in jobs.filter(is_of_part) {
                unmade = unmade.saturating_sub(1);
                minimum = minimum.saturating_add(still_wanted(job).min(part.first_pods));
            }
            minimum = minimum.saturating_add(unmade.saturating_mul(part.first_pods));
        }
        let keys = self.owners.get(id).map(|set| &set.asks.keys);
        Gang {
            minimum: minimum.min(keys.and_then(|it| it.min_available).unwrap_or(minimum)),
            min_resources: set.min_resources(stage),
            ..Gang::default()
        }
    }

    pub(super) fn kept_job_minimum(&self, id: &OwnerId) -> u32 {
        self.jobs.get(id).map_or(1, |job| {
            let wanted = still_wanted(&job.digest);
            wanted.min(self.job_asks(job).keys.min_available.unwrap_or(wanted))
        })
    }

    /// Marks the group whose minimum depends on this Job.
    pub(super) fn touch_gang_of(&mut self, job: &OwnerId) {
        let pod = self.owned_pods.get(job).and_then(|pods| pods.iter().next());
        let pod = pod.and_then(|uid| self.pods.get(uid));
        if let Some(home) = pod
            .filter(|it| it.tie.is_some())
            .and_then(|it| it.home.clone())
        {
            self.touch(&home);
        }
    }
}

fn still_wanted(job: &JobDigest) -> u32 {
    match (&job.ending, job.wanted) {
        (None, Wanted::Slots(slots)) => slots,
        _ => 0,
    }
}
