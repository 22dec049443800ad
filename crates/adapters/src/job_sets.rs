//! A JobSet's Jobs as one gang, or as one for each stage if some wait for others to complete.

use sluice_controller_core::{
    Adapter, AdapterWatch, Change, Context, Detail, Gang, GroupRef, JobDigest, JobReader, Mark,
    Named, Object, OwnerId, Pod, Source, View, tables::Map,
};
use sluice_model::{Reason, ReasonCode, WorkloadKey};
use sluice_workloads::{
    ObjectKind, ObjectRef,
    job_set::{self, ExternalManager, JobSet},
};

const KIND: ObjectKind = ObjectKind::new(job_set::API_VERSION, "JobSet", "jobsets");

#[derive(Debug, Default)]
pub(crate) struct JobSets(Map<OwnerId, JobSet>);

/// The pods of one stage of one run of a JobSet. Each restart is a new run.
#[derive(Debug, PartialEq, Eq, Hash)]
struct StageOfRun {
    set: OwnerId,
    restarts: u32,
    stage: usize,
}

/// The name of a Job's JobSet, its entry in `replicatedJobs`, and the run that it is of.
fn membership(job: &JobDigest) -> Option<(&str, &str, u32)> {
    match job.details.get()? {
        ExternalManager::JobSet {
            name,
            replicated_job,
            restarts,
        } => Some((name, replicated_job, *restarts)),
        ExternalManager::Other => None,
    }
}

fn group<'a>(key: &WorkloadKey, view: View<'a>) -> Option<(&'a GroupRef, &'a StageOfRun)> {
    let group = view.workloads.get(key)?.group.as_deref()?;
    Some((group, group.detail.get()?))
}

impl Adapter for JobSets {
    fn watches(&self) -> Vec<AdapterWatch> {
        vec![AdapterWatch::Owner(KIND)]
    }

    fn job_reader(&self) -> Option<JobReader> {
        Some(|job| ExternalManager::of(job, None).map(Detail::new))
    }

    fn observe(
        &mut self,
        _: ObjectKind,
        change: Change<Named, Box<Object>>,
        context: &mut Context,
    ) {
        let change = change.read(
            |(namespace, uid)| OwnerId {
                namespace,
                uid: uid.into(),
            },
            |set| Some(JobSet::read(&set.metadata, &set.data["spec"])),
        );
        if let Some((id, [_, Some(_)])) = change.apply(&mut self.0) {
            context.dirty.mark(Mark::Owner(id));
        }
    }

    fn group_of(&self, pod: &Pod, view: View) -> Option<GroupRef> {
        let job = &view
            .workloads
            .job_by_id(&pod.digest.owner.as_ref()?.id)?
            .digest;
        let (name, replicated_job, restarts) = membership(job)?;
        let id = &job.owner()?.id;
        let set = self.0.get(id);
        // Owners are deleted before their pods, which should not change workload on the way out.
        if let (None, Some(known)) = (set, &pod.group) {
            return Some((**known).clone());
        }
        let mut parts = set.into_iter().flat_map(|set| &set.parts);
        let stage = parts
            .find(|it| it.name == replicated_job)
            .map_or(0, |it| it.stage);
        Some(GroupRef {
            id: format!("jobset/{}/{restarts}/{stage}", id.uid).into(),
            name: name.into(),
            detail: Detail::new(StageOfRun {
                set: id.clone(),
                restarts,
                stage,
            }),
        })
    }

    fn gang(&self, key: &WorkloadKey, _: &mut Vec<&Pod>, view: View) -> Option<Gang> {
        let (
            group,
            StageOfRun {
                set: id,
                restarts,
                stage,
            },
        ) = group(key, view)?;
        let Some(set) = self.0.get(id) else {
            let message = format!(
                "its JobSet {} does not exist, or cannot be read",
                group.name
            );
            return Some(Gang {
                blocker: Some(Reason::new(ReasonCode::ObjectMissing, message)),
                ..Gang::default()
            });
        };
        let mut minimum = 0u32;
        for part in set.parts.iter().filter(|part| part.stage == *stage) {
            let is_of_part = |job: &&JobDigest| {
                membership(job).is_some_and(|(_, name, run)| name == part.name && run == *restarts)
            };
            // A Job that exists knows better than its template how much is left to do.
            let mut unmade = part.replicas;
            for job in view
                .workloads
                .jobs_of(id)
                .map(|job| &job.digest)
                .filter(is_of_part)
            {
                unmade = unmade.saturating_sub(1);
                minimum = minimum.saturating_add(job.still_wanted().min(part.first_pods));
            }
            minimum = minimum.saturating_add(unmade.saturating_mul(part.first_pods));
        }
        let asked = view
            .workloads
            .asks_of(id)
            .and_then(|it| it.keys.min_available);
        Some(Gang {
            minimum: minimum.min(asked.unwrap_or(minimum)),
            min_resources: set.min_resources(*stage),
            ..Gang::default()
        })
    }

    fn source(&self, key: &WorkloadKey, view: View) -> Option<Source> {
        let (group, StageOfRun { set, .. }) = group(key, view)?;
        Some(match self.0.contains_key(set) {
            true => Source::Object(ObjectRef {
                kind: KIND,
                name: group.name.clone(),
                uid: set.uid.clone(),
            }),
            false => Source::Missing,
        })
    }
}
