//! A job in the words of the `dashboard` views, which is how every format shows it.

use jiff::Timestamp;
use serde::{Serialize, Serializer};
use sluice_model::{State, SubmitStatus};
use sluice_proto::v1;

/// Stands for a value from a newer server.
const UNKNOWN: &str = "unknown";

#[derive(Serialize)]
pub(super) struct Record<'a> {
    pub(super) id: i64,
    pub(super) namespace: &'a str,
    pub(super) name: &'a str,
    pub(super) kind: &'a str,
    pub(super) queue: &'a str,
    pub(super) pool: Option<&'a str>,
    pub(super) priority: i32,
    pub(super) state: &'static str,
    submit_status: &'static str,
    pub(super) reason: Option<String>,
    reason_code: Option<&'a str>,
    reason_message: Option<&'a str>,
    pub(super) pods: i32,
    pub(super) attempt: i32,
    pub(super) submitted_at: Option<Moment>,
    pub(super) estimated_start: Option<Moment>,
    started_at: Option<Moment>,
    pub(super) finished_at: Option<Moment>,
    cluster: &'a str,
    pools_tried: &'a [String],
    submitter: &'a str,
    time_limit: Option<String>,
    pub(super) assignments: Vec<Assignment<'a>>,
    assignments_truncated: bool,
}

#[derive(Serialize)]
pub(super) struct Assignment<'a> {
    slot: i64,
    pod: Option<&'a str>,
    pub(super) node: &'a str,
    assigned_at: Option<Moment>,
    pub(super) released_at: Option<Moment>,
}

/// Written as RFC 3339, in UTC.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Moment(pub(super) Timestamp);

impl Serialize for Moment {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'a> From<&'a v1::Job> for Record<'a> {
    fn from(job: &'a v1::Job) -> Self {
        let reason = job.reason.as_ref();
        let submit_status = v1::SubmitStatus::read("submit_status", job.submit_status);
        Self {
            id: job.id,
            namespace: &job.namespace,
            name: &job.name,
            kind: &job.kind,
            queue: &job.queue,
            pool: present(&job.pool),
            priority: job.priority,
            state: v1::JobState::read("state", job.state).map_or(UNKNOWN, State::as_str),
            submit_status: submit_status.map_or(UNKNOWN, SubmitStatus::as_str),
            reason: reason.map(|reason| format!("{}: {}", reason.code, reason.message)),
            reason_code: reason.map(|reason| reason.code.as_str()),
            reason_message: reason.map(|reason| reason.message.as_str()),
            pods: job.pods,
            attempt: job.attempt,
            submitted_at: job.submit_time.and_then(moment),
            estimated_start: job.estimated_start_time.and_then(moment),
            started_at: job.start_time.and_then(moment),
            finished_at: job.finish_time.and_then(moment),
            cluster: &job.cluster,
            pools_tried: &job.pools_tried,
            submitter: &job.submitter,
            time_limit: job.time_limit.map(|limit| clock(limit.seconds)),
            assignments: job.assignments.iter().map(Assignment::from).collect(),
            assignments_truncated: job.assignments_truncated,
        }
    }
}

impl<'a> From<&'a v1::Assignment> for Assignment<'a> {
    fn from(assignment: &'a v1::Assignment) -> Self {
        Self {
            slot: assignment.slot,
            pod: present(&assignment.pod),
            node: &assignment.node,
            assigned_at: assignment.assign_time.and_then(moment),
            released_at: assignment.release_time.and_then(moment),
        }
    }
}

/// As Postgres shows the interval, which `sluice.dev/duration` takes too.
fn clock(seconds: i64) -> String {
    let (hours, minutes) = (seconds / 3600, seconds / 60 % 60);
    format!("{hours:02}:{minutes:02}:{:02}", seconds % 60)
}

fn present(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

pub(super) fn moment(time: prost_types::Timestamp) -> Option<Moment> {
    Timestamp::new(time.seconds, time.nanos).ok().map(Moment)
}
