//! The *paused* jobs of one pool: those that have been placed, but that Slurm does not take for now.
//!
//! A namespace with many is *barred*: its waiting jobs are not shown to the pool's matcher, or its
//! whole backlog would pile up at the bridge. A job counts only the paused jobs of its own priority
//! or above, so an urgent one still gets through, and the bridge submits it first.
//!
//! A refusal may be of the paused jobs alone, so one more, the *probe*, is let through now and then.
//! A limit on submissions is the same for all jobs, and needs no probe.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use sluice_model::{JobId, Namespace, PoolName, Reason, ReasonCode, Resources, State, Time};

use crate::job::Job;

/// A bar is set by this many paused jobs.
const SETS_BAR: usize = 8;
/// It lasts while there are this many, so that it is not lifted each time that Slurm takes one.
const KEEPS_BAR: usize = 5;
const FIRST_GAP: Duration = Duration::from_secs(15);
const LONGEST_GAP: Duration = Duration::from_mins(10);

/// The paused jobs of one namespace.
struct Pause {
    /// Each one's priority, and what it requests.
    jobs: BTreeMap<JobId, (i32, Resources)>,
    by_priority: BTreeSet<(i32, JobId)>,
    /// Those that wait for something other than a limit on submissions.
    refused: BTreeSet<JobId>,
    /// The highest priority that is barred.
    bar: Option<i32>,
    probe: Option<JobId>,
    /// When to choose another probe. Absent if the next job that asks will be one.
    due_at: Option<Time>,
    gap: Duration,
}

impl Pause {
    fn new(now: Time) -> Self {
        Self {
            jobs: BTreeMap::new(),
            by_priority: BTreeSet::new(),
            refused: BTreeSet::new(),
            bar: None,
            probe: None,
            due_at: Some(now + FIRST_GAP),
            gap: FIRST_GAP,
        }
    }

    /// `request` is empty unless the job is paused.
    fn follow(&mut self, job: &Job, request: Resources, now: Time) {
        let (id, priority) = (job.record.id, job.record.spec.priority);
        if let Some((former, _)) = self.jobs.remove(&id) {
            self.by_priority.remove(&(former, id));
            self.refused.remove(&id);
        }
        if !request.is_empty() {
            self.jobs.insert(id, (priority, request));
            self.by_priority.insert((priority, id));
            self.refused.extend((!job.finds_slurm_full()).then_some(id));
            if self.probe.take_if(|probe| *probe == id).is_some() {
                self.gap = LONGEST_GAP.min(self.gap * 2);
                self.due_at = Some(now + self.gap);
            }
        } else if job.state() >= State::Running && self.probe.take_if(|it| *it == id).is_some() {
            (self.gap, self.due_at) = (FIRST_GAP, Some(now));
        }
        let reached_by = |count: usize| Some(self.by_priority.iter().nth_back(count - 1)?.0);
        self.bar = reached_by(SETS_BAR).max(reached_by(KEEPS_BAR).min(self.bar));
    }

    fn needs_probes(&self) -> bool {
        self.bar.is_some() && !self.refused.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Pauses(BTreeMap<Namespace, Pause>);

impl Pauses {
    pub(super) fn follow(&mut self, job: &Job, now: Time) {
        let (namespace, request) = (&job.record.key.namespace, job.paused_on_slurm());
        if !request.is_empty() {
            self.0
                .entry(namespace.clone())
                .or_insert_with(|| Pause::new(now));
        }
        if let Some(pause) = self.0.get_mut(namespace) {
            pause.follow(job, request, now);
            if pause.jobs.is_empty() {
                self.0.remove(namespace);
            }
        }
    }

    pub(super) fn requests(&self) -> impl Iterator<Item = &Resources> {
        let jobs = self.0.values().flat_map(|pause| pause.jobs.values());
        jobs.map(|(_, request)| request)
    }

    /// The highest priority at which a namespace is barred.
    pub(super) fn bar(&self, namespace: &Namespace) -> Option<i32> {
        self.0.get(namespace)?.bar
    }

    pub(super) fn bars(&self, job: &Job) -> bool {
        let (record, pause) = (&job.record, self.0.get(&job.record.key.namespace));
        pause.is_some_and(|it| it.bar >= Some(record.spec.priority) && it.probe != Some(record.id))
    }

    /// Why a job is not shown to the matcher of `pool`, which is this one. Absent if it is.
    pub(super) fn obstacle(&self, job: &Job, pool: &PoolName) -> Option<Reason> {
        let pause = self
            .0
            .get(&job.record.key.namespace)
            .filter(|_| self.bars(job))?;
        let message = match pause.refused.is_empty() {
            true => format!(
                "this namespace's account has as many jobs in Slurm as the pool {pool} allows, and earlier jobs wait for them to end"
            ),
            false => format!(
                "Slurm keeps refusing this namespace's jobs in the pool {pool}; those with the reason SlurmPaused say why"
            ),
        };
        Some(Reason::new(ReasonCode::PoolClosed, message))
    }

    pub(super) fn wake_at(&self) -> Option<Time> {
        let probed = self.0.values().filter(|pause| pause.needs_probes());
        probed.filter_map(|pause| pause.due_at).min()
    }

    /// The namespaces that have just come to need a new probe.
    pub(super) fn take_due(&mut self, now: Time) -> Vec<Namespace> {
        let probed = self.0.iter_mut().filter(|(_, pause)| pause.needs_probes());
        let due = probed.filter_map(|(namespace, pause)| {
            (pause.due_at.take_if(|at| *at <= now)).map(|_| namespace.clone())
        });
        due.collect()
    }

    /// Makes a waiting job the probe, if one is needed. Returns the job that it replaces.
    pub(super) fn offer(&mut self, namespace: &Namespace, job: JobId, now: Time) -> Option<JobId> {
        let pause = self.0.get_mut(namespace);
        let pause = pause.filter(|it| it.needs_probes() && it.due_at.is_none())?;
        pause.due_at = Some(now + pause.gap);
        pause.probe.replace(job).filter(|former| *former != job)
    }
}
