//! Jobs, and the sizes of their templates.
//!
//! A template is sized by a dry run of one pod, since admission may add to what it asks for.

use std::time::Duration;

use sluice_model::fair::{Slots, Turns};
use sluice_model::{Ending, QuotaCharge};
use sluice_workloads::{Defaults, ObjectRef, Wanted, personalize, pod_charge};

use crate::{
    digest::{Blueprint, Digester, JobDigest, OwnerId, Size, Template, TemplateId},
    dirty::Dirty,
    tables::{Map, Set, link},
    time::{Instant, Timers},
};

/// Long enough for a burst of like Jobs, and short enough to notice a new LimitRange.
const SIZE_LIFETIME: Duration = Duration::from_secs(5);

/// A Job, or an object of another kind that Sluice can suspend.
#[derive(Debug)]
pub struct Job {
    pub digest: JobDigest,
    /// One for each of its pod sets.
    sizes: Box<[Option<Size>]>,
    /// It is kept only until the queue has committed its end.
    pub(super) gone: bool,
}

impl Job {
    pub fn object(&self, id: &OwnerId) -> ObjectRef {
        ObjectRef {
            kind: self.digest.kind.kind(),
            name: self.digest.name.clone(),
            uid: id.uid.clone(),
        }
    }

    pub(crate) fn size(&self, set: usize) -> Option<&Size> {
        self.sizes.get(set)?.as_ref()
    }

    /// What its templates' pods will ask for, as far as they have been sized.
    pub fn blueprints(&self) -> impl Iterator<Item = &Blueprint> {
        self.sizes.iter().flatten().map(|size| &size.blueprint)
    }

    /// What its first so many pods count for in a ResourceQuota. A template that has not been sized
    /// counts as it is written.
    pub(crate) fn charge(&self, mut pods: u32) -> Option<QuotaCharge> {
        let mut total = QuotaCharge::default();
        for (set, size) in self.digest.pod_sets.iter().zip(&self.sizes) {
            let (Wanted::Slots(most) | Wanted::Remaining(most)) = set.wanted;
            let count = pods.min(most);
            pods -= count;
            let written = || set.template.as_ref()?.pod_with(&Defaults::default()).spec;
            match size {
                Some(size) => total.add(&size.charge, count),
                None => total.add(&pod_charge(&written()?), count),
            }
        }
        Some(total)
    }

    /// Gives the size to each set that has this template, and returns whether any has.
    fn adopt(&mut self, id: &OwnerId, template: TemplateId, size: &Size) -> bool {
        let mut is_used = false;
        for (own, slot) in self.digest.template_ids().zip(&mut self.sizes) {
            if own == Some(template) {
                let mut size = size.clone();
                let anonymous = size.blueprint.shape().clone();
                size.blueprint.shape = personalize(anonymous, &self.digest.name, &id.uid).into();
                (*slot, is_used) = (Some(size), true);
            }
        }
        is_used
    }

    fn unsized_templates(&self) -> Vec<Template> {
        let sets = self.digest.pod_sets.iter().zip(&self.sizes);
        let sets = sets.filter(|(_, size)| size.is_none() && self.digest.ending.is_none());
        sets.filter_map(|(set, _)| set.template.clone()).collect()
    }
}

/// What a new digest of a Job changed.
#[derive(PartialEq, Eq)]
pub(super) enum Edit {
    Nothing,
    /// So its pods so far say nothing about the next.
    Template,
    Other,
}

#[derive(Debug, Default)]
pub(super) struct Jobs {
    all: Map<OwnerId, Job>,
    recent: Map<TemplateId, Size>,
    expiries: Timers<TemplateId>,
    /// The Jobs that wait for each template to be sized.
    awaited: Map<TemplateId, Set<OwnerId>>,
    /// The Jobs that were given each recent refusal.
    refused: Map<TemplateId, Set<OwnerId>>,
    requests: Turns<Template>,
}

impl Jobs {
    pub(super) fn get(&self, id: &OwnerId) -> Option<&Job> {
        self.all.get(id)
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn put(&mut self, id: &OwnerId, mut digest: JobDigest) -> Edit {
        let (mut sizes, mut edit) = (None, Edit::Other);
        if let Some(known) = self.all.get_mut(id) {
            digest.ending = known.digest.ending.clone().or(digest.ending);
            if digest == known.digest {
                return Edit::Nothing;
            }
            if digest.template_ids().eq(known.digest.template_ids()) {
                sizes = Some(std::mem::take(&mut known.sizes));
            } else if digest.template_ids().any(|id| id.is_some()) {
                edit = Edit::Template;
            }
        }
        let sizes = sizes.unwrap_or_else(|| vec![None; digest.pod_sets.len()].into());
        self.all.insert(
            id.clone(),
            Job {
                digest,
                sizes,
                gone: false,
            },
        );
        edit
    }

    /// Keeps a deleted Job for its report. Returns whether there is one.
    pub(super) fn mark_gone(&mut self, id: &OwnerId) -> bool {
        let Some(job) = self.all.get_mut(id) else {
            return false;
        };
        job.gone = true;
        job.digest.ending.get_or_insert(Ending::Vanished);
        true
    }

    pub(super) fn mark_released(&mut self, id: &OwnerId) {
        if let Some(marks) = self
            .all
            .get_mut(id)
            .and_then(|it| it.digest.submitted.as_mut())
        {
            marks.has_finalizer = false;
        }
    }

    pub(super) fn remove(&mut self, id: &OwnerId) {
        self.all.remove(id);
    }

    /// Sizes a Job's templates or asks for that, and returns whether all are sized.
    pub(super) fn ensure_size(&mut self, id: &OwnerId) -> bool {
        let mut is_sized = true;
        for template in self.get(id).map(Job::unsized_templates).unwrap_or_default() {
            if let Some((size, job)) = self.recent.get(&template.id).zip(self.all.get_mut(id)) {
                if size.refusal.is_some() {
                    link(&mut self.refused, &template.id, id.clone());
                }
                job.adopt(id, template.id, size);
            } else {
                self.request(template, id.clone());
                is_sized = false;
            }
        }
        is_sized
    }

    /// Makes do with its templates as they are written, until their real sizes are known.
    pub(super) fn guess_size(&mut self, id: &OwnerId, digester: &Digester) {
        if let Some(job) = self.all.get_mut(id) {
            for template in job.unsized_templates() {
                job.adopt(
                    id,
                    template.id,
                    &digester.size(template.pod_with(&Defaults::default())),
                );
            }
        }
    }

    fn request(&mut self, template: Template, id: OwnerId) {
        let waiting = self.awaited.entry(template.id).or_insert_with(|| {
            self.requests
                .push_back(template.namespace.clone(), template);
            Set::default()
        });
        waiting.insert(id);
    }

    pub(super) fn next_to_size(&mut self, slots: &Slots) -> Option<Template> {
        self.requests.pop(|it| slots.admit(it))
    }

    pub(super) fn sized(
        &mut self,
        template: TemplateId,
        size: Size,
        dirty: &mut Dirty,
        now: Instant,
    ) {
        for id in self.awaited.remove(&template).unwrap_or_default() {
            if self
                .all
                .get_mut(&id)
                .is_some_and(|job| job.adopt(&id, template, &size))
            {
                dirty.workload(&id.job_key());
                if size.refusal.is_some() {
                    link(&mut self.refused, &template, id);
                }
            }
        }
        self.recent.insert(template, size);
        self.expiries.set(now + SIZE_LIFETIME, template);
    }

    pub(super) fn next_wake(&self) -> Option<Instant> {
        self.expiries.due()
    }

    /// Forgets old sizes. A template that was refused is tried again, for as long as a Job waits on it.
    pub(super) fn tick(&mut self, now: Instant) {
        while let Some(expired) = self.expiries.pop(now) {
            self.recent.remove(&expired);
            for id in self.refused.remove(&expired).unwrap_or_default() {
                let sets = self
                    .get(&id)
                    .into_iter()
                    .flat_map(|job| &job.digest.pod_sets);
                let template = sets
                    .flat_map(|set| &set.template)
                    .find(|it| it.id == expired);
                if let Some(template) = template.cloned() {
                    self.request(template, id);
                }
            }
        }
    }
}
