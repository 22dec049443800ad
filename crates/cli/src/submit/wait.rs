//! `sluice submit --wait`: follows jobs to their ends.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Context;
use futures::{StreamExt, stream::select_all};
use sluice_model::State;
use sluice_proto::v1::{Job, JobView, ListJobsRequest, WatchJobsRequest};
use tonic::Code;

use super::progress::Progress;
use crate::{
    client::{Client, Failure, Watch},
    show::record::{is_finished, state},
    terminal,
};

/// As a shell reports SIGINT.
pub(super) const INTERRUPTED: u8 = 130;
/// More jobs than this are looked up by a listing.
const MOST_FETCHED: usize = 50;
/// A job's reason can change with no transition, so after this much quiet it is looked up.
const QUIET: Duration = Duration::from_secs(2);
const GOING_ON: &str = "Nothing was cancelled: `sluice get jobs` shows what goes on";

/// The jobs as they ended, or `None` if the user stopped waiting.
pub(super) async fn until_ended(
    client: &Client,
    jobs: Vec<Job>,
) -> anyhow::Result<Option<Vec<Job>>> {
    let mut progress = Progress::new(jobs);
    let outcome = tokio::select! {
        outcome = persist(client, &mut progress) => Some(outcome),
        Ok(()) = tokio::signal::ctrl_c() => None,
    };
    let jobs = progress.finish();
    let Some(outcome) = outcome else {
        terminal::remark(&format!("Stopped waiting. {GOING_ON}."));
        return Ok(None);
    };
    outcome.context("the work was submitted and goes on, but cannot be followed")?;
    Ok(Some(jobs))
}

async fn persist(client: &Client, progress: &mut Progress) -> Result<(), Failure> {
    loop {
        match follow(client, progress).await {
            Err(failure) if failure.code == Code::OutOfRange || failure.is_worth_retrying() => {
                tokio::time::sleep(QUIET).await;
            }
            outcome => return outcome,
        }
    }
}

/// Each watch is open before its jobs are looked up, so that no end falls between the two.
async fn follow(client: &Client, progress: &mut Progress) -> Result<(), Failure> {
    let namespaces = BTreeSet::from_iter(progress.unfinished().map(|job| job.namespace.clone()));
    let mut watches = Vec::new();
    for namespace in namespaces {
        let own = progress.unfinished().filter(|it| it.namespace == namespace);
        let ids = Vec::from_iter(own.map(|job| job.id));
        let request = WatchJobsRequest {
            namespace: namespace.clone(),
            job_id: if let [only] = ids[..] { only } else { 0 },
            ..Default::default()
        };
        let mut watch = Watch::new(client, request);
        // The lookup that follows is newer than anything in this.
        watch.next().await?;
        watches.push(watch.into_stream());
        look_up(client, namespace, &ids, progress).await?;
    }
    let mut responses = select_all(watches);
    while !progress.is_over() {
        match tokio::time::timeout(QUIET, responses.next()).await {
            Ok(events) => {
                for job in events
                    .unwrap_or(Ok(Vec::new()))?
                    .into_iter()
                    .flat_map(|it| it.job)
                {
                    progress.update(job);
                }
            }
            Err(_) => {
                if let Some(id) = progress.only_waiting()
                    && let Ok(job) = client.job_by_id(id, JobView::Basic).await
                {
                    progress.update(job);
                }
            }
        }
        progress.show_tally();
    }
    Ok(())
}

async fn look_up(
    client: &Client,
    namespace: String,
    ids: &[i64],
    progress: &mut Progress,
) -> Result<(), Failure> {
    let mut unseen = BTreeSet::from_iter(ids.iter().copied());
    if ids.len() > MOST_FETCHED {
        let submitted = progress.unfinished().filter_map(|job| job.submit_time);
        let request = ListJobsRequest {
            namespace,
            min_finish_time: submitted.min_by_key(|time| (time.seconds, time.nanos)),
            ..Default::default()
        };
        for job in client.list_jobs(request).await?.jobs {
            unseen.remove(&job.id);
            progress.update(job);
        }
    }
    for id in unseen {
        progress.update(client.job_by_id(id, JobView::Basic).await?);
    }
    Ok(())
}

/// That of the first job to end badly. One with no code that a process could exit with gives 1.
pub(super) fn exit_code(jobs: &[Job]) -> u8 {
    let is_bad = |job: &&Job| is_finished(job) && state(job.state) != Some(State::Succeeded);
    let end = |job: &&Job| (job.finish_time.map(|it| (it.seconds, it.nanos)), job.id);
    jobs.iter().filter(is_bad).min_by_key(end).map_or(0, |job| {
        let code = job.exit_code.and_then(|code| u8::try_from(code).ok());
        code.unwrap_or(1).max(1)
    })
}

#[cfg(test)]
mod tests {
    use sluice_proto::v1::JobState::{self, Cancelled, Failed, Succeeded};

    use super::*;

    #[test]
    fn the_first_failure_gives_the_exit_code_and_never_zero() {
        let code = |ends: &[(JobState, i64, Option<i32>)]| {
            let job = |&(state, seconds, exit_code): &(JobState, _, _)| Job {
                state: state.into(),
                finish_time: Some(prost_types::Timestamp { seconds, nanos: 0 }),
                exit_code,
                ..Job::default()
            };
            exit_code(&Vec::from_iter(ends.iter().map(job)))
        };
        assert_eq!(code(&[(Succeeded, 1, Some(0)), (Succeeded, 2, None)]), 0);
        assert_eq!(code(&[(Failed, 3, Some(7)), (Failed, 2, Some(42))]), 42);
        assert_eq!(code(&[(Succeeded, 1, Some(0)), (Cancelled, 2, None)]), 1);
        for unusable in [0, 256, -1] {
            assert_eq!(code(&[(Failed, 1, Some(unusable))]), 1);
        }
    }
}
