//! `sluice get jobs -w`: each transition since the jobs were first shown.

use std::collections::HashMap;

use anyhow::{bail, ensure};
use futures::{StreamExt, stream::select_all};
use jiff::Timestamp;
use sluice_model::State;
use sluice_proto::v1::{
    Job, JobEvent, JobView, ListJobsRequest, ListJobsResponse, SubmitStatus, WatchJobsRequest,
};
use tonic::Code;

use crate::{
    client::{Client, Failure, Watch},
    show::record::{is_finished, moment, state},
};

/// Each takes a stream, and the server lends a caller only so many.
const MOST_SUBJECTS: usize = 50;

/// What one argument stands for.
pub(super) enum Watched {
    One(Box<Job>),
    Many(Box<ListJobsRequest>, ListJobsResponse),
}

impl Watched {
    pub(super) async fn list(client: &Client, request: ListJobsRequest) -> Result<Self, Failure> {
        let listed = client.list_jobs(request.clone()).await?;
        Ok(Self::Many(request.into(), listed))
    }

    pub(super) fn jobs(&self) -> &[Job] {
        match self {
            Self::One(job) => std::slice::from_ref(job),
            Self::Many(_, listed) => &listed.jobs,
        }
    }

    fn request(&self) -> WatchJobsRequest {
        match self {
            Self::One(job) => WatchJobsRequest {
                namespace: job.namespace.clone(),
                job_id: job.id,
                ..Default::default()
            },
            Self::Many(asked, listed) => WatchJobsRequest {
                namespace: asked.namespace.clone(),
                job_id: 0,
                queue: asked.queue.clone(),
                label_selector: asked.label_selector.clone(),
                resume_token: listed.watch_token.clone(),
            },
        }
    }

    /// Steps before this were taken before its jobs were shown.
    fn read_time(&self) -> Timestamp {
        let time = match self {
            Self::One(_) => None,
            Self::Many(_, listed) => listed.read_time.and_then(moment),
        };
        time.map_or_else(Timestamp::now, |time| time.0)
    }
}

pub(super) async fn follow(
    client: &Client,
    subjects: Vec<Watched>,
    states: &[State],
    view: JobView,
    mut show: impl FnMut(&[Job]) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    ensure!(
        subjects.len() <= MOST_SUBJECTS,
        "at most {MOST_SUBJECTS} names can be watched: choose the jobs with -l instead"
    );
    let mut shown = Shown::default();
    for job in subjects.iter().flat_map(Watched::jobs) {
        shown.is_news(job);
    }
    let mut responses = select_all(subjects.into_iter().map(|subject| {
        let (watch, since) = (Watch::new(client, subject.request()), subject.read_time());
        watch.into_stream().map(move |events| (events, since))
    }));
    let is_wanted =
        |job: &Job| states.is_empty() || state(job.state).is_some_and(|it| states.contains(&it));
    while let Some((events, since)) = responses.next().await {
        let events = match events {
            Err(failure) if failure.code == Code::OutOfRange => {
                bail!("the watch was cut off for longer than history is kept: run it again")
            }
            events => events?,
        };
        let jobs = events.into_iter().filter_map(|event| after(event, since));
        let mut jobs = Vec::from_iter(jobs.filter(|job| shown.is_news(job) && is_wanted(job)));
        if view == JobView::Full {
            for job in &mut jobs {
                add_assignments(client, job).await;
            }
        }
        show(&jobs)?;
    }
    Ok(())
}

/// A row without its nodes is better than a broken watch.
async fn add_assignments(client: &Client, job: &mut Job) {
    if !state(job.state).is_some_and(State::is_waiting)
        && let Ok(full) = client.job_by_id(job.id, JobView::Full).await
    {
        job.assignments = full.assignments;
        job.assignments_truncated = full.assignments_truncated;
    }
}

/// The job as the step left it, unless that was over before `since`.
fn after(event: JobEvent, since: Timestamp) -> Option<Job> {
    let (step, job) = (event.transition?, event.job?);
    if (step.to_state, step.attempt) == (job.state, job.attempt) {
        return Some(job);
    }
    step.time.and_then(moment).filter(|time| time.0 > since)?;
    let state = state(step.to_state)?;
    Some(Job {
        state: step.to_state,
        submit_status: SubmitStatus::from(state.submit_status()).into(),
        reason: step.reason,
        attempt: step.attempt,
        estimated_start_time: None,
        start_by_time: None,
        start_promised: false,
        start_time: job.start_time.filter(|_| state == State::Running),
        finish_time: None,
        exit_code: None,
        waited: None,
        ran: None,
        ..job
    })
}

/// How each job was last seen, by its id.
#[derive(Default)]
struct Shown(HashMap<i64, Seen>);

#[derive(Clone, Copy, PartialEq)]
struct Seen {
    state: i32,
    attempt: i32,
    is_finished: bool,
}

impl Shown {
    fn is_news(&mut self, job: &Job) -> bool {
        let now = Seen {
            state: job.state,
            attempt: job.attempt,
            is_finished: is_finished(job),
        };
        let was_over = self.0.get(&job.id).is_some_and(|seen| seen.is_finished);
        !was_over && self.0.insert(job.id, now) != Some(now)
    }
}

#[cfg(test)]
mod tests {
    use sluice_proto::v1::{JobState, Transition};

    use super::*;

    #[test]
    fn brief_states_are_shown_but_not_those_before_the_listing() {
        let job = |state: JobState| Job {
            state: state.into(),
            ..Job::default()
        };
        let event = |(seconds, to_state): (i64, JobState)| JobEvent {
            transition: Some(Transition {
                time: Some(prost_types::Timestamp { seconds, nanos: 0 }),
                to_state: to_state.into(),
                ..Transition::default()
            }),
            job: Some(job(JobState::Succeeded)),
        };
        let mut shown = Shown::default();
        shown.is_news(&job(JobState::Assumed));
        let steps = [
            (8, JobState::Dispatched),
            (9, JobState::Assumed),
            (11, JobState::Running),
            (12, JobState::Succeeded),
            (12, JobState::Succeeded),
        ];
        let since = Timestamp::from_second(10).unwrap();
        let jobs = steps.into_iter().filter_map(|it| after(event(it), since));
        let states = jobs.filter(|job| shown.is_news(job)).map(|job| job.state());
        assert_eq!(
            Vec::from_iter(states),
            [JobState::Running, JobState::Succeeded]
        );
    }
}
