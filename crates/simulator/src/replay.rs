//! Drives the scheduler as the queue does, with a clock that jumps from one event to the next.

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc, time::Duration};

use sluice_learner::History;
use sluice_model::{
    Attempt, Change, Demand, InventoryChange, JobId, JobSpec, Lifetime, Node, PodShape,
    ResourceName, Resources, Role, RoleId, SimilarityKey, Start, Time, Victim,
};
use sluice_scheduler::{Backfill, Scheduler, Settings};

use crate::{
    Run, Sharing, Workload,
    ledger::{Event, Ledger},
    trace::Job,
};

/// A fault in the scheduler: every job of a workload fits the machine.
#[derive(Debug, thiserror::Error)]
#[error("the scheduler left {0} jobs waiting on an idle machine")]
pub struct Stalled(usize);

impl Workload {
    /// Runs every job to its end, calling `on_start` as each first starts.
    pub fn replay(&self, settings: Settings, on_start: impl Fn()) -> Result<Run<'_>, Stalled> {
        self.play(settings, false, on_start)
    }

    /// As [`Self::replay`], also asking the scheduler by when each job that has to wait will start.
    /// That changes no start, and takes longer.
    pub fn replay_with_estimates(
        &self,
        settings: Settings,
        on_start: impl Fn(),
    ) -> Result<Run<'_>, Stalled> {
        self.play(settings, true, on_start)
    }

    fn play(
        &self,
        settings: Settings,
        estimates: bool,
        on_start: impl Fn(),
    ) -> Result<Run<'_>, Stalled> {
        let mut told = Vec::new();
        let policy = settings.backfill;
        let mut replay = Replay::new(self, settings);
        while replay.started < self.jobs.len() {
            let waiting = replay.submitted - replay.started;
            let now = replay.next_event().ok_or(Stalled(waiting))?;
            if let Some(ledger) = &mut replay.ledger {
                ledger.advance(now, &mut replay.scheduler);
            }
            replay.end_jobs(now);
            replay.submit_jobs(now);
            while replay.plan(now, &on_start) {}
            if estimates {
                replay.ask_newcomers(&mut told);
            }
        }
        let accounts = replay
            .ledger
            .map(|ledger| ledger.accounts)
            .unwrap_or_default();
        Ok(Run::new(self, policy, replay.starts, told, accounts))
    }
}

/// A job's id is its position in the workload.
struct Replay<'a> {
    jobs: &'a [Job],
    scheduler: Scheduler,
    /// Absent under the policies that do not learn.
    history: Option<History>,
    sharing: Option<&'a Sharing>,
    ledger: Option<Ledger<'a>>,
    submitted: usize,
    started: usize,
    starts: Vec<Time>,
    ends: BinaryHeap<Reverse<(Time, JobId)>>,
    wake_at: Option<Time>,
}

impl<'a> Replay<'a> {
    /// A trace counts processors and knows no layout, so the machine is one large node.
    fn new(workload: &'a Workload, settings: Settings) -> Self {
        let machine = Node {
            name: "machine".into(),
            allocatable: cpus(workload.census().processors),
            ready: true,
            ..Node::default()
        };
        let history = (settings.backfill == Backfill::Learned).then(History::default);
        let mut scheduler = Scheduler::new(settings);
        scheduler.apply(Change::Inventory(InventoryChange::PutNode(machine.into())));
        let sharing = workload.sharing.as_ref();
        for spec in sharing.iter().flat_map(|sharing| &sharing.queues) {
            scheduler.apply(Change::Inventory(InventoryChange::PutQueue(spec.clone())));
        }
        Self {
            jobs: &workload.jobs,
            sharing,
            ledger: sharing.map(|sharing| Ledger::new(sharing, &workload.jobs)),
            scheduler,
            history,
            submitted: 0,
            started: 0,
            starts: vec![Time::NEVER; workload.jobs.len()],
            ends: BinaryHeap::new(),
            wake_at: None,
        }
    }

    fn next_event(&self) -> Option<Time> {
        let submission = self.jobs.get(self.submitted);
        let submission = submission.map(|job| Time::from_seconds(job.submitted));
        let end = self.ends.peek().map(|&Reverse((at, _))| at);
        let next = submission.into_iter().chain(end).min()?;
        let wake_at = self.wake_at.filter(|_| self.started < self.submitted);
        Some(wake_at.map_or(next, |wake_at| wake_at.min(next)))
    }

    fn end_jobs(&mut self, now: Time) {
        while let Some(&Reverse((at, id))) = self.ends.peek()
            && at <= now
        {
            self.ends.pop();
            self.scheduler.apply(Change::RemoveJob(id));
            self.record(id, Event::Ended);
            self.learn(id, now, true);
        }
    }

    /// Tells the scheduler of a run that has just stopped, which is the first that it hears of its length.
    fn learn(&mut self, id: JobId, now: Time, is_complete: bool) {
        if let Some(history) = &mut self.history {
            let Demand {
                namespace, spec, ..
            } = demand(id, &self.jobs[id.0 as usize], self.sharing);
            let ran = now.since(self.starts[id.0 as usize]);
            history.record(&namespace, &spec, ran, is_complete, now);
            for change in history.take_changes() {
                self.scheduler.apply(change);
            }
        }
    }

    /// Extends `told` with the start-by time of each job that has just come, if it has to wait.
    fn ask_newcomers(&mut self, told: &mut Vec<Option<Time>>) {
        let waiting = (told.len()..self.submitted).filter(|&at| self.starts[at] == Time::NEVER);
        let waiting = Vec::from_iter(waiting.map(|at| JobId(at as i64)));
        told.resize(self.submitted, None);
        if !waiting.is_empty() {
            for (id, by) in waiting.iter().zip(self.scheduler.start_by(&waiting)) {
                told[id.0 as usize] = by;
            }
        }
    }

    fn submit_jobs(&mut self, now: Time) {
        while let Some(job) = self.jobs.get(self.submitted)
            && Time::from_seconds(job.submitted) <= now
        {
            let id = JobId(self.submitted as i64);
            self.scheduler
                .apply(Change::PutJob(demand(id, job, self.sharing)));
            self.record(id, Event::Submitted);
            self.submitted += 1;
        }
    }

    fn record(&mut self, id: JobId, event: Event) {
        if let Some(ledger) = &mut self.ledger {
            ledger.record(&self.jobs[id.0 as usize], event);
        }
    }

    /// A victim stops at once, loses its work, and keeps its place in line.
    fn preempt(&mut self, &Victim { job: id, .. }: &Victim, now: Time) {
        self.learn(id, now, false);
        self.ends.retain(|&Reverse((_, other))| other != id);
        let job = &self.jobs[id.0 as usize];
        self.scheduler
            .apply(Change::PutJob(demand(id, job, self.sharing)));
        self.record(id, Event::Preempted);
        self.started -= 1;
    }

    /// Says whether jobs were preempted, so that there is room to plan for.
    fn plan(&mut self, now: Time, on_start: impl Fn()) -> bool {
        let plan = self.scheduler.plan(now);
        self.wake_at = plan.wake_at.filter(|&at| at > now);
        for Start {
            job: id,
            placements,
            ..
        } in plan.starts
        {
            let job = &self.jobs[id.0 as usize];
            self.scheduler.apply(Change::PutJob(Demand {
                held: placements,
                started_at: Some(now),
                wanted: Vec::new(),
                minimum: 0,
                ..demand(id, job, self.sharing)
            }));
            if std::mem::replace(&mut self.starts[id.0 as usize], now) == Time::NEVER {
                on_start();
            }
            self.ends.push(Reverse((now + seconds(job.run), id)));
            self.started += 1;
            self.record(id, Event::Started);
        }
        let victims = plan
            .preemptions
            .iter()
            .flat_map(|preemption| &preemption.victims);
        victims.for_each(|victim| self.preempt(victim, now));
        !plan.preemptions.is_empty()
    }
}

fn demand(id: JobId, job: &Job, sharing: Option<&Sharing>) -> Demand {
    let mut spec = JobSpec::default();
    if let Some(sharing) = sharing {
        spec.queue = sharing.queues[job.owner].name.clone();
    }
    let shape = PodShape {
        request: cpus(job.processors),
        ..PodShape::default()
    };
    let role = Role {
        id: RoleId(job.processors.into()),
        shape: Arc::new(shape),
        count: 1,
    };
    let limited = |limit| Lifetime::Limited(seconds(limit));
    let similarity_keys = job
        .similarity_keys
        .iter()
        .flatten()
        .map(|&id| SimilarityKey {
            id,
            label: Arc::default(),
        });
    Demand {
        displaced: false,
        retry: None,
        id,
        attempt: Attempt::FIRST,
        namespace: "default".into(),
        submitted_at: Time::from_seconds(job.submitted),
        held: Vec::new(),
        leaving: Vec::new(),
        admitted: false,
        started_at: None,
        wanted: vec![(role.id, 1)],
        minimum: 1,
        more_behind: false,
        spec: Arc::new(JobSpec {
            roles: vec![role],
            lifetime: job.limit.map_or(Lifetime::Open, limited),
            similarity_keys: similarity_keys.collect(),
            ..spec
        }),
    }
}

fn cpus(processors: u32) -> Resources {
    Resources::from_iter([(ResourceName::CPU, u64::from(processors) * 1000)])
}

fn seconds(seconds: i64) -> Duration {
    Duration::from_secs(seconds.unsigned_abs())
}
