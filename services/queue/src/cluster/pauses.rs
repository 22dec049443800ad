//! The jobs that Slurm keeps refusing, in one pool.
//!
//! A namespace with many is *barred*: its waiting jobs are not shown to the pool's matcher, or its
//! whole backlog would pile up at the bridge. But the refusal may be of those jobs alone, so one
//! more, the *probe*, is let through now and then.

use std::{collections::BTreeMap, time::Duration};

use sluice_model::{JobId, Namespace, Resources, State, Time};

use crate::job::Job;

const MOST_PAUSED: usize = 8;
const FIRST_GAP: Duration = Duration::from_secs(15);
const LONGEST_GAP: Duration = Duration::from_mins(10);

/// Of one namespace.
struct Pause {
    /// What each of its paused jobs requests.
    jobs: BTreeMap<JobId, Resources>,
    probe: Option<JobId>,
    /// When to choose another probe. Absent if the next job that asks will be one.
    due_at: Option<Time>,
    gap: Duration,
}

impl Pause {
    fn is_barred(&self) -> bool {
        self.jobs.len() >= MOST_PAUSED
    }
}

#[derive(Default)]
pub(super) struct Pauses(BTreeMap<Namespace, Pause>);

impl Pauses {
    pub(super) fn follow(&mut self, job: &Job, now: Time) {
        let (id, namespace) = (job.record.id, &job.record.key.namespace);
        let paused = job.paused_on_slurm();
        if !paused.is_empty() {
            let pause = self.0.entry(namespace.clone()).or_insert_with(|| Pause {
                jobs: BTreeMap::new(),
                probe: None,
                due_at: Some(now + FIRST_GAP),
                gap: FIRST_GAP,
            });
            pause.jobs.insert(id, paused);
            if pause.probe.take_if(|probe| *probe == id).is_some() {
                pause.gap = LONGEST_GAP.min(pause.gap * 2);
                pause.due_at = Some(now + pause.gap);
            }
        } else if let Some(pause) = self.0.get_mut(namespace) {
            pause.jobs.remove(&id);
            if job.state() >= State::Running && pause.probe.take_if(|it| *it == id).is_some() {
                (pause.gap, pause.due_at) = (FIRST_GAP, Some(now));
            }
            if pause.jobs.is_empty() {
                self.0.remove(namespace);
            }
        }
    }

    pub(super) fn requests(&self) -> impl Iterator<Item = &Resources> {
        self.0.values().flat_map(|pause| pause.jobs.values())
    }

    pub(super) fn is_barred(&self, namespace: &Namespace) -> bool {
        self.0.get(namespace).is_some_and(Pause::is_barred)
    }

    pub(super) fn bars(&self, namespace: &Namespace, job: JobId) -> bool {
        (self.0.get(namespace)).is_some_and(|it| it.is_barred() && it.probe != Some(job))
    }

    pub(super) fn wake_at(&self) -> Option<Time> {
        let barred = self.0.values().filter(|pause| pause.is_barred());
        barred.filter_map(|pause| pause.due_at).min()
    }

    /// The namespaces that have just come to need a new probe.
    pub(super) fn take_due(&mut self, now: Time) -> Vec<Namespace> {
        let barred = self.0.iter_mut().filter(|(_, pause)| pause.is_barred());
        let due = barred.filter_map(|(namespace, pause)| {
            (pause.due_at.take_if(|at| *at <= now)).map(|_| namespace.clone())
        });
        due.collect()
    }

    /// Makes a waiting job the probe, if one is needed. Returns the job that it replaces.
    pub(super) fn offer(&mut self, namespace: &Namespace, job: JobId, now: Time) -> Option<JobId> {
        let pause = self.0.get_mut(namespace);
        let pause = pause.filter(|it| it.is_barred() && it.due_at.is_none())?;
        pause.due_at = Some(now + pause.gap);
        pause.probe.replace(job).filter(|former| *former != job)
    }
}
