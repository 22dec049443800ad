//! A trace, made ready for one machine.

use std::{collections::BTreeMap, num::NonZeroU32, time::Duration};

use serde::Serialize;

use crate::{
    Dropped, Sharing, Trace,
    trace::{Job, limit_of},
};

/// At least one job, in order of submission. Each fits the machine and keeps its limit.
#[derive(Debug)]
pub struct Workload {
    pub(crate) jobs: Vec<Job>,
    pub(crate) sharing: Option<Sharing>,
    census: Census,
}

/// What became of a trace's jobs.
#[derive(Debug, Serialize)]
pub struct Census {
    pub processors: u32,
    /// Those that are replayed.
    pub jobs: usize,
    pub dropped: BTreeMap<Dropped, u64>,
    /// Replayed jobs whose runtime was cut to their limit.
    pub cut_at_limit: usize,
    /// Replayed jobs that have no limit.
    pub without_limit: usize,
    /// Jobs whose owner names no queue, even if they were then dropped. Absent without queues.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub without_queue: Option<usize>,
}

impl Census {
    /// As in "8 without a positive runtime, 2 larger than the machine". Absent if none was dropped.
    pub fn why_dropped(&self) -> Option<String> {
        let reasons = self
            .dropped
            .iter()
            .map(|(why, count)| format!("{count} {why}"));
        reasons.reduce(|all, next| format!("{all}, {next}"))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("no job to replay{}", .0.as_ref().map(|why| format!("; dropped {why}")).unwrap_or_default())]
pub struct NoJobs(Option<String>);

impl Workload {
    /// Without `processors`, the trace sizes the machine. `default_limit` is for jobs that have none.
    pub fn new(
        trace: Trace,
        processors: Option<NonZeroU32>,
        default_limit: Option<Duration>,
    ) -> Result<Self, NoJobs> {
        let processors = processors.map_or_else(|| trace.processors(), NonZeroU32::get);
        let (mut jobs, mut dropped) = (trace.jobs, trace.dropped);
        let too_large = jobs
            .extract_if(.., |job| job.processors > processors)
            .count();
        if too_large > 0 {
            dropped.insert(Dropped::TooLarge, too_large as u64);
        }
        jobs.sort_by_key(|job| job.submitted);

        let default_limit = default_limit.map(limit_of);
        for job in &mut jobs {
            job.limit = job.limit.or(default_limit);
            job.cut_at_limit();
        }
        let census = Census {
            processors,
            jobs: jobs.len(),
            dropped,
            without_queue: None,
            cut_at_limit: jobs.iter().filter(|job| job.is_cut).count(),
            without_limit: jobs.iter().filter(|job| job.limit.is_none()).count(),
        };
        if jobs.is_empty() {
            return Err(NoJobs(census.why_dropped()));
        }
        Ok(Self {
            jobs,
            sharing: None,
            census,
        })
    }

    /// As [`Self::new`], with each job in the queue that is named for its owner.
    pub fn shared(
        mut trace: Trace,
        processors: Option<NonZeroU32>,
        default_limit: Option<Duration>,
        sharing: Sharing,
    ) -> Result<Self, NoJobs> {
        let processors = processors.or_else(|| NonZeroU32::new(trace.processors()));
        let unmatched = sharing.admit(&mut trace);
        let mut workload = Self::new(trace, processors, default_limit)?;
        workload.census.without_queue = Some(unmatched);
        workload.sharing = Some(sharing);
        Ok(workload)
    }

    pub fn census(&self) -> &Census {
        &self.census
    }
}
