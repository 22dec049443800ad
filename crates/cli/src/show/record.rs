//! A job in the words of the `dashboard` views, which is how every format shows it.

use std::{collections::BTreeMap, fmt};

use jiff::Timestamp;
use serde::{Serialize, Serializer};
use sluice_model::{State, SubmitStatus};
use sluice_proto::v1;

use super::words;

/// Stands for a value from a newer server.
const UNKNOWN: &str = "unknown";

#[derive(Serialize)]
pub(crate) struct Record<'a> {
    pub(crate) id: i64,
    pub(crate) namespace: &'a str,
    pub(crate) name: &'a str,
    pub(crate) kind: &'a str,
    pub(crate) queue: &'a str,
    pub(crate) pool: Option<&'a str>,
    pub(crate) priority: i32,
    pub(crate) state: &'static str,
    submit_status: &'static str,
    pub(crate) reason: Option<String>,
    pub(crate) reason_code: Option<&'a str>,
    reason_message: Option<&'a str>,
    reason_figures: Vec<Figure<'a>>,
    pub(crate) pods: i32,
    pub(crate) attempt: i32,
    pub(crate) submitted_at: Option<Moment>,
    pub(crate) estimated_start: Option<Moment>,
    pub(crate) started_at: Option<Moment>,
    pub(crate) finished_at: Option<Moment>,
    cluster: &'a str,
    pools_tried: &'a [String],
    submitter: &'a str,
    pub(crate) time_limit: Option<String>,
    labels: &'a BTreeMap<String, String>,
    array_index: Option<i32>,
    pub(crate) exit_code: Option<i32>,
    backfilled: bool,
    from_api: bool,
    joint_id: Option<i64>,
    pub(crate) waited: Option<Interval>,
    pub(crate) ran: Option<Interval>,
    pub(crate) expected_runtime: Option<Interval>,
    pub(crate) start_by: Option<Moment>,
    pub(crate) start_promised: bool,
    pub(crate) runtime_basis: Option<&'a str>,
    assignments: Vec<Assignment<'a>>,
    assignments_truncated: bool,
}

#[derive(Serialize)]
struct Assignment<'a> {
    slot: i64,
    pod: Option<&'a str>,
    node: &'a str,
    assigned_at: Option<Moment>,
    released_at: Option<Moment>,
}

/// A number that a reason's sentence states.
#[derive(Serialize)]
pub(crate) struct Figure<'a> {
    measure: &'a str,
    resource: &'a str,
    amount: u64,
}

pub(crate) fn figures(reason: Option<&v1::Reason>) -> Vec<Figure<'_>> {
    let figures = reason.into_iter().flat_map(|reason| &reason.figures);
    Vec::from_iter(figures.map(|figure| Figure {
        measure: &figure.measure,
        resource: &figure.resource,
        amount: figure.amount,
    }))
}

/// Written as RFC 3339, in UTC.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Moment(pub(crate) Timestamp);

/// To the second, for people.
impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.0}", self.0)
    }
}

impl Serialize for Moment {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

/// Written as Postgres shows an interval, as in `00:01:57.25`.
#[derive(Clone, Copy)]
pub(crate) struct Interval(pub(crate) prost_types::Duration);

/// As kubectl shows ages, for people.
impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&words::span(self.0.seconds))
    }
}

impl Serialize for Interval {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fraction = format!(".{:09}", self.0.nanos);
        let fraction = fraction.trim_end_matches(['0', '.']);
        serializer.collect_str(&format_args!("{}{fraction}", clock(self.0.seconds)))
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
            state: state_word(job.state),
            submit_status: submit_status.map_or(UNKNOWN, SubmitStatus::as_str),
            reason: reason.map(|reason| format!("{}: {}", reason.code, reason.message)),
            reason_code: reason.map(|reason| reason.code.as_str()),
            reason_message: reason.map(|reason| reason.message.as_str()),
            reason_figures: figures(reason),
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
            labels: &job.labels,
            array_index: job.array_index,
            exit_code: job.exit_code,
            backfilled: job.backfilled,
            from_api: job.from_api,
            joint_id: Some(job.joint_id).filter(|&id| id != 0),
            waited: job.waited.map(Interval),
            ran: job.ran.map(Interval),
            expected_runtime: job.expected_runtime.map(Interval),
            start_by: job.start_by_time.and_then(moment),
            start_promised: job.start_promised,
            runtime_basis: present(&job.runtime_basis),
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

pub(crate) fn present(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

pub(crate) fn moment(time: prost_types::Timestamp) -> Option<Moment> {
    Timestamp::new(time.seconds, time.nanos).ok().map(Moment)
}

pub(crate) fn state(number: i32) -> Option<State> {
    v1::JobState::read("state", number).ok()
}

pub(crate) fn state_word(number: i32) -> &'static str {
    state(number).map_or(UNKNOWN, State::as_str)
}

pub(crate) fn is_finished(job: &v1::Job) -> bool {
    state(job.state).is_some_and(State::is_finished)
}

impl<'a> Record<'a> {
    /// How long it has run over all its attempts. Absent if it never has.
    pub(crate) fn time_run(&self) -> Option<Interval> {
        (self.ran).filter(|ran| self.started_at.is_some() || ran.0 != Default::default())
    }

    /// The nodes that the job holds or, once it has finished, held.
    pub(crate) fn nodes(&self) -> Vec<&'a str> {
        let places = self.assignments.iter();
        let held = places.filter(|it| it.released_at.is_none() || self.finished_at.is_some());
        let mut nodes = Vec::from_iter(held.map(|place| place.node));
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }
}
