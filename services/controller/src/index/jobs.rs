//! Jobs, and the sizes of their templates.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use sluice_model::{Ending, QuotaCharge, WorkloadKey, WorkloadKind};
use sluice_workloads::{Defaults, Wanted, personalize};

use super::{Change, Index, Timer, Tombstone, link};
use crate::digest::{Asks, JobDigest, OwnerId, Size, Template, TemplateId};

/// Long enough for a burst of like Jobs, and short enough to notice a new LimitRange.
const SIZE_LIFETIME: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) digest: JobDigest,
    pub(super) size: Option<Size>,
    pub(super) gone: bool,
}

impl Job {
    /// What so many of its pods count for in a ResourceQuota. Until it has been sized, that
    /// is by its template as written.
    pub(crate) fn charge(&self, pods: u32) -> Option<QuotaCharge> {
        let mut total = QuotaCharge::default();
        let written = || {
            Some(
                self.digest
                    .template
                    .as_ref()?
                    .size_with(&Defaults::default()),
            )
        };
        match &self.size {
            Some(size) => total.add(&size.charge, pods),
            None => total.add(&written()?.charge, pods),
        }
        Some(total)
    }

    fn adopt(&mut self, id: &OwnerId, size: &Size) {
        let mut size = size.clone();
        let anonymous = (*size.blueprint.shape.pod).clone();
        size.blueprint.shape = personalize(anonymous, &self.digest.name, &id.uid).into();
        self.size = Some(size);
    }
}

#[derive(Debug, Default)]
pub(super) struct Sizes {
    recent: HashMap<TemplateId, Size>,
    awaited: HashMap<TemplateId, HashSet<OwnerId>>,
    /// The Jobs that were given each recent refusal.
    refused: HashMap<TemplateId, HashSet<OwnerId>>,
    requests: Vec<Template>,
}

impl Sizes {
    /// A template that was refused is tried again, for as long as a Job waits on it.
    pub(super) fn forget(&mut self, template: TemplateId, jobs: &HashMap<OwnerId, Job>) {
        self.recent.remove(&template);
        for id in self.refused.remove(&template).unwrap_or_default() {
            let current = jobs.get(&id).and_then(|job| job.digest.template.as_ref());
            if let Some(template) = current.filter(|it| it.id == template) {
                self.request(template, id);
            }
        }
    }

    fn request(&mut self, template: &Template, id: OwnerId) {
        let waiting = self.awaited.entry(template.id).or_insert_with(|| {
            self.requests.push(template.clone());
            HashSet::new()
        });
        waiting.insert(id);
    }
}

pub(super) fn job_id(key: &WorkloadKey) -> Option<OwnerId> {
    (key.kind == WorkloadKind::Job).then(|| OwnerId {
        namespace: key.namespace.clone(),
        uid: key.id.clone(),
    })
}

impl Index {
    pub(super) fn observe_job(&mut self, change: Change<OwnerId, Box<JobDigest>>, now: Instant) {
        match change {
            // An event older than the answer to our own patch would undo it.
            Change::Put(id, digest) if self.generation(&id) > digest.generation => {}
            Change::Put(id, digest) => self.put_job(&id, *digest),
            Change::Deleted(id, digest) => {
                self.put_job(&id, *digest);
                self.bury_job(id, now);
            }
            Change::Vanished(id) => self.bury_job(id, now),
        }
    }

    /// Takes in the API server's answer to a patch, unless the watch got there first.
    pub(crate) fn mark_patched(&mut self, key: &WorkloadKey, digest: JobDigest) {
        let known = self.open_job(key).map(|job| job.digest.generation);
        if let Some(id) = job_id(key).filter(|_| known.is_some_and(|n| n < digest.generation)) {
            self.put_job(&id, digest);
        }
    }

    fn generation(&self, id: &OwnerId) -> i64 {
        self.jobs.get(id).map_or(0, |job| job.digest.generation)
    }

    fn put_job(&mut self, id: &OwnerId, mut digest: JobDigest) {
        let as_owner = digest.as_owner.clone();
        let mut size = None;
        if let Some(known) = self.jobs.get_mut(id) {
            digest.ending = known.digest.ending.clone().or(digest.ending);
            if digest == known.digest {
                return;
            }
            let template = |job: &JobDigest| job.template.as_ref().map(|template| template.id);
            if template(&digest) == template(&known.digest) {
                size = known.size.take();
            } else if digest.template.is_some()
                && let Some(workload) = self.workloads.get_mut(&id.job_key())
            {
                workload.sample = None;
            }
        }
        let gone = false;
        self.jobs.insert(id.clone(), Job { digest, size, gone });
        self.put_owner(id, as_owner);
        self.track_job(id);
    }

    /// Gives a Job a workload if it should have one, and marks that.
    pub(super) fn track_job(&mut self, id: &OwnerId) {
        let Some(job) = self.jobs.get(id) else { return };
        let key = id.job_key();
        // One that bears our mark waits for us, so it must at least be told why in vain.
        let queues_itself = job.digest.mark.is_some() || !self.queues_as_pods(job);
        if job.digest.ours && queues_itself {
            self.workloads.entry(key.clone()).or_default();
        }
        if let Some(workload) = self.workloads.get_mut(&key) {
            workload.name = job.digest.name.clone();
            workload.created_at = job.digest.created_at;
            let attempt_token = job.digest.submitted.as_ref().map(|it| &it.attempt_token);
            workload.attempt_token = workload
                .attempt_token
                .take()
                .or_else(|| attempt_token.cloned());
            self.touch(&key);
        }
        self.touch_gang_of(id);
    }

    pub(super) fn queues_as_pods(&self, job: &Job) -> bool {
        job.digest.linked || job.digest.keeper.is_some() || self.job_asks(job).keys.group.is_some()
    }

    fn bury_job(&mut self, id: OwnerId, now: Instant) {
        self.remove_owner(&id);
        let key = id.job_key();
        match self.jobs.get_mut(&id) {
            Some(job) if self.workloads.contains_key(&key) => {
                job.gone = true;
                job.digest.ending.get_or_insert(Ending::Vanished);
                self.touch(&key);
                self.entomb(Tombstone::Job(id), now);
            }
            _ => drop(self.jobs.remove(&id)),
        }
    }

    pub(super) fn job(&self, key: &WorkloadKey) -> Option<&Job> {
        self.jobs.get(&job_id(key)?)
    }

    /// The Job behind a workload, if it has not been deleted.
    pub(crate) fn existing_job(&self, key: &WorkloadKey) -> Option<&Job> {
        self.job(key).filter(|job| !job.gone)
    }

    /// The Job behind a workload, if it has not ended.
    pub(crate) fn open_job(&self, key: &WorkloadKey) -> Option<&Job> {
        self.job(key).filter(|job| job.digest.ending.is_none())
    }

    /// In the order in which its pods will inherit them.
    pub(super) fn job_asks(&self, job: &Job) -> Arc<Asks> {
        let own = &job.digest.as_owner;
        let (inherited, _) = self.inheritance(own.owner.as_ref());
        job.digest.template_asks.or(&own.asks).or(&inherited)
    }

    /// The slots that a Job wants, and how many of them must start together.
    pub(crate) fn slots_wanted(&self, key: &WorkloadKey) -> (u32, u32) {
        let Some(job) = self.open_job(key) else {
            return (0, 0);
        };
        let owned = job_id(key).and_then(|id| self.owned_pods.get(&id));
        let active = owned.into_iter().flatten().filter_map(|uid| self.pod(uid));
        let (mut ours, mut others) = (0u32, 0u32);
        for pod in active.filter(|pod| pod.is_active()) {
            let tally = match pod.digest.ours && pod.home.iter().all(|home| home == key) {
                true => &mut ours,
                false => &mut others,
            };
            *tally = tally.saturating_add(1);
        }
        let wanted = match job.digest.wanted {
            Wanted::Slots(slots) => slots.saturating_sub(others),
            Wanted::Remaining(most) => ours.min(most),
        };
        let minimum = self.job_asks(job).keys.min_available;
        (wanted, minimum.unwrap_or(wanted).min(wanted))
    }

    /// Sizes a Job's template or asks for that, and returns whether the Job can be described now.
    pub(super) fn ensure_size(&mut self, key: &WorkloadKey) -> bool {
        let Some(id) = job_id(key) else { return true };
        let Some(job) = self.jobs.get_mut(&id) else {
            return true;
        };
        let needed = job.size.is_none() && job.digest.ending.is_none();
        let Some(template) = job.digest.template.as_ref().filter(|_| needed) else {
            return true;
        };
        if let Some(size) = self.sizes.recent.get(&template.id) {
            if size.refusal.is_some() {
                link(&mut self.sizes.refused, &template.id, id.clone());
            }
            job.adopt(&id, size);
            return true;
        }
        self.sizes.request(template, id);
        self.workloads.get(key).is_some_and(|w| w.sample.is_some())
    }

    /// Templates to size, each to be answered with [`Index::sized`].
    pub(crate) fn take_size_requests(&mut self) -> Vec<Template> {
        std::mem::take(&mut self.sizes.requests)
    }

    pub(crate) fn sized(&mut self, template: TemplateId, size: Size, now: Instant) {
        for id in self.sizes.awaited.remove(&template).unwrap_or_default() {
            let current = |job: &&mut Job| job.digest.template.iter().any(|t| t.id == template);
            if let Some(job) = self.jobs.get_mut(&id).filter(current) {
                job.adopt(&id, &size);
                self.touch(&id.job_key());
                if size.refusal.is_some() {
                    link(&mut self.sizes.refused, &template, id);
                }
            }
        }
        self.sizes.recent.insert(template, size);
        let timer = Timer::ForgetSize(template);
        self.timers.insert((now + SIZE_LIFETIME, timer));
    }

    /// Makes do with a template as it is written, until its real size is known.
    pub(super) fn guess_size(&mut self, key: &WorkloadKey) {
        if let Some(id) = job_id(key)
            && let Some(job) = self.jobs.get_mut(&id)
            && let Some(template) = &job.digest.template
        {
            let size = template.size_with(&Defaults::default());
            job.adopt(&id, &size);
        }
    }
}
