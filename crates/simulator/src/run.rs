//! The outcome of a replay, and the figures taken from it.

use serde::Serialize;
use sluice_model::Time;
use sluice_scheduler::Backfill;

use crate::{Workload, ledger::Account};

/// Shorter jobs count as this long, in seconds, or they would swamp the mean slowdown.
const SLOWDOWN_BOUND: f64 = 10.0;

/// When each job of a workload started under one policy.
pub struct Run<'a> {
    pub(crate) workload: &'a Workload,
    policy: Backfill,
    /// The last, for a job that was preempted.
    starts: Vec<Time>,
    /// The first start-by time that each job was given, if any. Empty if none was asked for.
    told: Vec<Option<Time>>,
    /// By queue.
    accounts: Vec<Account>,
}

/// One job's part in a run. Times are seconds since the first submission.
pub(crate) struct Served {
    pub(crate) submitted: f64,
    pub(crate) wait: f64,
    pub(crate) run: f64,
    pub(crate) processors: f64,
}

impl Served {
    pub(crate) fn started(&self) -> f64 {
        self.submitted + self.wait
    }

    pub(crate) fn ended(&self) -> f64 {
        self.started() + self.run
    }

    fn bounded_slowdown(&self) -> f64 {
        ((self.wait + self.run) / self.run.max(SLOWDOWN_BOUND)).max(1.0)
    }
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub policy: &'static str,
    pub mean_wait_seconds: f64,
    pub median_wait_seconds: f64,
    pub p95_wait_seconds: f64,
    pub max_wait_seconds: f64,
    pub mean_bounded_slowdown: f64,
    /// The share of processor time that was used, from 0 to 1, over the makespan.
    pub utilization: f64,
    /// From the first submission to the last end.
    pub makespan_seconds: f64,
    /// Of the jobs that had to wait and were given a start-by time, the part that met the first.
    pub start_by_coverage: Option<f64>,
    /// Those with jobs of their own, by name. Empty unless the workload is shared.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub queues: Vec<QueueSummary>,
}

#[derive(Debug, Serialize)]
pub struct QueueSummary {
    pub queue: String,
    pub jobs: usize,
    /// Its part, from 0 to 1, of all the work that was done.
    pub share: f64,
    /// Its part of the processor time held while every queue had jobs waiting, if they ever did.
    pub saturated_share: Option<f64>,
    pub mean_wait_seconds: f64,
    pub median_wait_seconds: f64,
    pub p95_wait_seconds: f64,
    pub max_wait_seconds: f64,
    pub preemptions: u64,
}

/// `sorted` is not empty.
fn percentile(sorted: &[f64], percent: usize) -> f64 {
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

impl<'a> Run<'a> {
    pub(crate) fn new(
        workload: &'a Workload,
        policy: Backfill,
        starts: Vec<Time>,
        told: Vec<Option<Time>>,
        accounts: Vec<Account>,
    ) -> Self {
        Self {
            workload,
            policy,
            starts,
            told,
            accounts,
        }
    }

    pub fn summary(&self) -> Summary {
        let waits = self.sorted_waits();
        let jobs = waits.len() as f64;
        let percentile = |percent| percentile(&waits, percent);
        let makespan = self.served().map(|job| job.ended()).fold(0.0, f64::max);
        let work: f64 = self.served().map(|job| job.run * job.processors).sum();
        let slowdowns: f64 = self.served().map(|job| job.bounded_slowdown()).sum();
        Summary {
            policy: self.policy.as_str(),
            mean_wait_seconds: waits.iter().sum::<f64>() / jobs,
            median_wait_seconds: percentile(50),
            p95_wait_seconds: percentile(95),
            max_wait_seconds: percentile(100),
            mean_bounded_slowdown: slowdowns / jobs,
            utilization: work / (makespan * f64::from(self.workload.census().processors)),
            makespan_seconds: makespan,
            start_by_coverage: self.coverage(),
            queues: self.queues(work),
        }
    }

    fn coverage(&self) -> Option<f64> {
        let told = self.told.iter().zip(&self.starts);
        let met = told.filter_map(|(by, start)| Some(*start <= (*by)?));
        let all = met.clone().count();
        (all > 0).then(|| met.filter(|&met| met).count() as f64 / all as f64)
    }

    fn queues(&self, all_work: f64) -> Vec<QueueSummary> {
        let Some(sharing) = &self.workload.sharing else {
            return Vec::new();
        };
        let mut served = vec![(Vec::new(), 0.0); sharing.queues.len()];
        for (job, outcome) in self.workload.jobs.iter().zip(self.served()) {
            let (waits, work) = &mut served[job.owner];
            waits.push(outcome.wait);
            *work += outcome.run * outcome.processors;
        }
        let saturated: f64 = self.accounts.iter().map(|account| account.saturated).sum();
        let queues = sharing.queues.iter().zip(&self.accounts).zip(served);
        let summaries = queues.filter_map(|((spec, account), (mut waits, work))| {
            waits.sort_unstable_by(f64::total_cmp);
            Some(QueueSummary {
                max_wait_seconds: *waits.last()?,
                queue: spec.name.to_string(),
                jobs: waits.len(),
                share: work / all_work,
                saturated_share: (saturated > 0.0).then(|| account.saturated / saturated),
                mean_wait_seconds: waits.iter().sum::<f64>() / waits.len() as f64,
                median_wait_seconds: percentile(&waits, 50),
                p95_wait_seconds: percentile(&waits, 95),
                preemptions: account.preemptions,
            })
        });
        summaries.collect()
    }

    pub(crate) fn served(&self) -> impl Iterator<Item = Served> {
        let jobs = &self.workload.jobs;
        let origin = jobs.first().map_or(0, |job| job.submitted);
        jobs.iter()
            .zip(&self.starts)
            .map(move |(job, start)| Served {
                submitted: (job.submitted - origin) as f64,
                wait: start.since(Time::from_seconds(job.submitted)).as_secs_f64(),
                run: job.run as f64,
                processors: job.processors.into(),
            })
    }

    pub(crate) fn sorted_waits(&self) -> Vec<f64> {
        let mut waits: Vec<_> = self.served().map(|job| job.wait).collect();
        waits.sort_unstable_by(f64::total_cmp);
        waits
    }
}

/// Shows one figure of each summary, all in the unit that suits the least, so that they compare.
pub fn show_spans(summaries: &[Summary], seconds: fn(&Summary) -> f64) -> Vec<String> {
    show_seconds(summaries.iter().map(seconds))
}

/// Shows spans all in the unit that suits the least.
pub fn show_seconds(spans: impl Iterator<Item = f64> + Clone) -> Vec<String> {
    let least = spans.clone().filter(|&span| span > 0.0).reduce(f64::min);
    let (unit, name, decimals) = match least.unwrap_or(0.0) {
        ..120.0 => (1.0, "s", 0),
        ..10_800.0 => (60.0, "min", 1),
        _ => (3600.0, "h", 1),
    };
    spans
        .map(|span| format!("{:.decimals$} {name}", span / unit))
        .collect()
}
