//! FluxJobs: one for each job, written late and seldom.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use sluice_model::{Ending, Report, State, SubmitStatus, WorkloadKey, WorkloadKind};
use sluice_workloads::{
    flux_job::{self, Outline, Spec},
    job_set,
};

use super::{Change, Index, Named, agenda::Agenda, gangs::Tie, mirrors::Mirror};
use crate::{fair::Slots, notices::Object};

/// Lets the steps of a job that starts at once share one write.
const DELAY: Duration = Duration::from_secs(1);
/// Each write that does not show doubles the pause before the next, this many times.
const MOST_DOUBLINGS: u32 = 8;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FluxJobDigest {
    pub(crate) uid: Arc<str>,
    /// The UID of its owner, or empty if it was orphaned. Absent if it was written by hand.
    pub(crate) mirror_of: Option<Arc<str>>,
    pub(crate) outline: Outline,
    pub(crate) status: Option<SubmitStatus>,
}

#[derive(Debug, Default)]
pub(super) struct FluxJobs {
    served: bool,
    present: HashMap<Named, FluxJobDigest>,
    /// The workload that each name stands for, since a new one may share it with one that is over.
    sources: HashMap<Named, WorkloadKey>,
    /// With how many writes in a row have not shown.
    names: HashMap<WorkloadKey, (Named, u32)>,
    suspects: Agenda<WorkloadKey>,
    handmade: Agenda<Named>,
}

impl FluxJobs {
    pub(super) fn start_over(&mut self, now: Instant) {
        for (id, _) in self.present.iter().filter(|(_, it)| it.mirror_of.is_none()) {
            self.handmade.add(&id.0, id, now);
        }
    }

    pub(super) fn forget(&mut self, key: &WorkloadKey) {
        if let Some((id, _)) = self.names.remove(key)
            && self.sources.get(&id) == Some(key)
        {
            self.sources.remove(&id);
        }
    }
}

/// A group's result is the queue's to work out.
pub(super) fn ended(report: &Report) -> Option<State> {
    let ending = report.ending.as_ref();
    match ending.filter(|_| report.key.kind != WorkloadKind::Group)? {
        Ending::Succeeded => Some(State::Succeeded),
        Ending::Failed(_) => Some(State::Failed),
        Ending::Deleted | Ending::Vanished => None,
    }
}

impl Index {
    pub(super) fn serve_flux_jobs(&mut self, served: bool, now: Instant) {
        self.flux_jobs.served = served;
        for key in self.workloads.keys().cloned().collect::<Vec<_>>() {
            self.suspect_flux_job(&key, now);
        }
    }

    pub(super) fn observe_flux_job(&mut self, change: Change<Named, FluxJobDigest>, now: Instant) {
        let Some((id, [_, after])) = change.apply(&mut self.flux_jobs.present) else {
            return;
        };
        if self.outbox.is_some() && after.is_some_and(|it| it.mirror_of.is_none()) {
            self.flux_jobs.handmade.add(&id.0, &id, now);
        }
        if let Some(key) = self.flux_jobs.sources.get(&id).cloned() {
            self.suspect_flux_job(&key, now);
        }
    }

    pub(super) fn suspect_flux_job(&mut self, key: &WorkloadKey, now: Instant) {
        if self.flux_jobs.served && self.outbox.is_some() {
            self.flux_jobs
                .suspects
                .add(&key.namespace, key, now + DELAY);
        }
    }

    pub(crate) fn next_flux_job_due(&self) -> Option<Instant> {
        let due = [self.flux_jobs.handmade.due(), self.flux_jobs.suspects.due()];
        due.into_iter().flatten().min()
    }

    /// A FluxJob to write. It comes up again until the watch shows it.
    pub(crate) fn next_flux_job(&mut self, slots: &Slots, now: Instant) -> Option<Mirror> {
        while let Some(id) = self.flux_jobs.handmade.next(now, |it| slots.admit(it)) {
            let is_untold = |it: &&FluxJobDigest| {
                it.mirror_of.is_none() && it.status != Some(SubmitStatus::Error)
            };
            // Elsewhere it may be fluxqueue's own.
            let present = self.flux_jobs.present.get(&id).filter(is_untold);
            if let Some(present) = present.filter(|_| self.is_managed(&id.0)) {
                let write = Mirror::RefuseFluxJob(id.clone(), present.uid.clone());
                self.flux_jobs.handmade.add(&id.0, &id, now + 10 * DELAY);
                return Some(write);
            }
        }
        while let Some(key) = self.flux_jobs.suspects.next(now, |it| slots.admit(it)) {
            let write = self.flux_job(&key);
            let Some((_, tries)) = self.flux_jobs.names.get_mut(&key) else {
                continue;
            };
            if write.is_some() {
                let pause = DELAY * (1 << *tries);
                *tries = MOST_DOUBLINGS.min(*tries + 1);
                self.flux_jobs
                    .suspects
                    .add(&key.namespace, &key, now + pause);
                return write;
            }
            *tries = 0;
        }
        None
    }

    fn flux_job(&mut self, key: &WorkloadKey) -> Option<Mirror> {
        let workload = self.workloads.get(key).filter(|_| self.flux_jobs.served)?;
        let heard = &workload.mirror;
        let state = heard.progress().map(|it| it.state).or(heard.ended)?;
        let (kind, owner) = self.flux_owner(key)?;
        let id = (key.namespace.clone(), flux_job::name(&workload.name, kind));
        let age = |key| self.workloads.get(key).map(|it| it.created_at);
        let rival = self.flux_jobs.sources.get(&id).filter(|it| *it != key);
        if rival.is_some_and(|it| state.is_finished() || age(it) > age(key)) {
            return None;
        }
        let flux_jobs = &mut self.flux_jobs;
        flux_jobs.sources.insert(id.clone(), key.clone());
        flux_jobs
            .names
            .entry(key.clone())
            .or_insert((id.clone(), 0));
        let present = flux_jobs.present.get(&id);
        if present.is_some_and(|it| it.mirror_of.is_none()) {
            return None;
        }
        let present = present.filter(|it| it.mirror_of.as_ref() == Some(&owner.uid));
        let is_wrong = |spec: &Spec| {
            let outline = spec.outline();
            // An earlier controller saw the job before some of its pods ended.
            let knew_more = |it: Outline| !state.is_waiting() && it.is_larger_than(outline);
            present.is_none_or(|it| it.outline != outline && !knew_more(it.outline))
        };
        let spec = heard.asked.as_ref();
        let spec = spec.map(|asked| Spec::new(&workload.name, kind, asked, &heard.nodes));
        let (spec, status) = (spec.filter(is_wrong), state.submit_status());
        (spec.is_some() || present.is_some_and(|it| it.status != Some(status))).then(|| {
            Mirror::FluxJob {
                id,
                spec: spec.map(|spec| (owner, spec.into())),
                status: status.as_str(),
            }
        })
    }

    /// The last part of its name, and the object that it goes with, if that still exists.
    fn flux_owner(&self, key: &WorkloadKey) -> Option<(&'static str, Object)> {
        let workload = self.workloads.get(key)?;
        let object = |api_version, kind, uid: &Arc<str>| Object {
            api_version,
            kind,
            name: workload.name.clone(),
            uid: uid.clone(),
        };
        if let Some(group) = self.pod_groups.get(key) {
            return (!group.deleted).then(|| ("podgroup", group.digest.object()));
        }
        match (key.kind, workload.tie.as_deref()) {
            (WorkloadKind::Job, _) => {
                (self.existing_job(key)).map(|_| ("job", object("batch/v1", "Job", &key.id)))
            }
            (_, Some(Tie::Job(job, _))) => (self.owners.contains_key(job))
                .then(|| ("job", object("batch/v1", "Job", &job.uid))),
            (_, Some(Tie::JobSet { set, .. })) => (self.owners.contains_key(set))
                .then(|| ("jobset", object(job_set::API_VERSION, "JobSet", &set.uid))),
            (_, Some(Tie::PodGroup(link))) if link.minimum.is_none() => None,
            (kind, _) => {
                let pods = self.members(key).map(|pod| &pod.digest);
                let oldest = pods.min_by_key(|pod| (pod.created_at, &pod.id.name))?;
                let owner = Object {
                    name: oldest.id.name.clone(),
                    ..object("v1", "Pod", &oldest.id.uid.as_str().into())
                };
                Some((
                    if kind == WorkloadKind::Pod {
                        "pod"
                    } else {
                        "group"
                    },
                    owner,
                ))
            }
        }
    }
}
