//! What `ExplainJob` says, as `why` and `describe` show it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;
use sluice_model::State;
use sluice_proto::v1::{self, BlockerRelation};

use super::{MOST_NODES, advice};
use crate::{
    client::{Client, Failure},
    show::{
        Fields,
        record::{Moment, Record, moment, present, state_word},
        words,
    },
};

const MOST_BLOCKERS: usize = 3;

/// The job as it was explained, with the assignments of `full`.
pub(crate) async fn fetch(
    client: &Client,
    full: v1::Job,
) -> Result<(v1::Job, v1::ExplainJobResponse), Failure> {
    let mut response = client.explain_job(&full).await?;
    let job = match response.job.take() {
        None => full,
        Some(job) => v1::Job {
            assignments: full.assignments,
            assignments_truncated: full.assignments_truncated,
            ..job
        },
    };
    Ok((job, response))
}

#[derive(Serialize)]
pub(crate) struct Explanation<'a> {
    pub(crate) job: Record<'a>,
    place_in_line: Option<i64>,
    line_length: i64,
    blockers: Vec<Blocker<'a>>,
    reserved_nodes: &'a [String],
    needs: Vec<Need<'a>>,
    pub(crate) transitions: Vec<Step<'a>>,
    pub(crate) next: Option<String>,
}

#[derive(Serialize)]
struct Blocker<'a> {
    id: i64,
    namespace: Option<&'a str>,
    name: Option<&'a str>,
    state: &'static str,
    relation: Relation,
    estimated_end: Option<Moment>,
    expected_end: Option<Moment>,
    runtime_basis: Option<&'a str>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Relation {
    Dependency,
    Ahead,
    HoldsNodes,
    HoldsQuota,
    Unknown,
}

#[derive(Serialize)]
struct Need<'a> {
    pods: i32,
    requests: &'a BTreeMap<String, String>,
}

#[derive(Serialize)]
pub(crate) struct Step<'a> {
    pub(crate) at: Option<Moment>,
    from_state: Option<&'static str>,
    pub(crate) to_state: &'static str,
    pub(crate) reason: Option<String>,
    reason_code: Option<&'a str>,
    pub(crate) attempt: i32,
}

impl<'a> Explanation<'a> {
    pub(crate) fn new(job: &'a v1::Job, response: &'a v1::ExplainJobResponse) -> Self {
        let need = |need: &'a v1::Need| Need {
            pods: need.pods,
            requests: &need.requests,
        };
        let step = |step: &'a v1::Transition| Step {
            at: step.time.and_then(moment),
            from_state: (step.from_state != 0).then(|| state_word(step.from_state)),
            to_state: state_word(step.to_state),
            reason: step.reason.as_ref().map(words::reason),
            reason_code: step.reason.as_ref().map(|reason| reason.code.as_str()),
            attempt: step.attempt,
        };
        Self {
            job: job.into(),
            place_in_line: Some(response.place_in_line).filter(|place| *place > 0),
            line_length: response.line_length,
            blockers: response.blockers.iter().map(Blocker::from).collect(),
            reserved_nodes: &response.reserved_nodes,
            needs: response.needs.iter().map(need).collect(),
            transitions: response.transitions.iter().map(step).collect(),
            next: advice::next(job, response),
        }
    }

    pub(crate) fn needs(&self) -> impl Iterator<Item = String> {
        self.needs.iter().map(|need| {
            let pods = words::count(need.pods, "pod");
            match (words::pairs(need.requests).join(", "), need.pods) {
                (requests, _) if requests.is_empty() => pods,
                (requests, 1) => format!("{pods} with {requests}"),
                (requests, _) => format!("{pods}, each with {requests}"),
            }
        })
    }

    /// How long an unfinished job should run. For one that waits, also who is in its way, its place
    /// and its estimate.
    pub(crate) fn add_outlook(&self, fields: &mut Fields, now: Timestamp) {
        let expected = self.job.expected_runtime.zip(self.job.runtime_basis);
        let expected = expected.filter(|_| self.job.finished_at.is_none());
        fields.each(
            "Runtime",
            expected.map(|(runtime, basis)| format!("about {runtime}, {basis}")),
        );
        if !State::parse(self.job.state).is_some_and(State::is_waiting) {
            return;
        }
        let told = self.blockers.iter().take(MOST_BLOCKERS);
        let told = told.map(|blocker| blocker.sentence(self.job.namespace, now));
        let others = (self.blockers.len() > MOST_BLOCKERS).then(|| "and others".into());
        fields.each("Waits for", told.chain(others));
        let place = (self.place_in_line).map(|place| format!("{place} of {}", self.line_length));
        fields.add("In line", place.unwrap_or_else(|| "not yet".into()));
        let start = (self.job.estimated_start).map(|start| words::due(start, now));
        let estimate = match (start, words::few(self.reserved_nodes, MOST_NODES)) {
            (None, _) => "none".into(),
            (Some(start), nodes) if nodes.is_empty() => format!("starts {start}"),
            (Some(start), nodes) => format!("starts {start} on {nodes}"),
        };
        fields.add("Estimate", estimate);
        let grounds = match (self.job.start_promised, self.job.state) {
            (true, _) => "promised: all in its way has a time limit",
            (false, "new") => "expected, roughly: by when the jobs that it comes after should end",
            (false, "pending") => "expected, roughly: by the pace of the jobs ahead of it",
            (false, _) => "expected nine times in ten: by how long the jobs in its way should run",
        };
        let start_by = (self.job.start_by).map(|time| words::due(time, now));
        fields.each(
            "Start by",
            start_by.map(|time| format!("{time}, {grounds}")),
        );
    }
}

impl<'a> From<&'a v1::Blocker> for Blocker<'a> {
    fn from(blocker: &'a v1::Blocker) -> Self {
        Self {
            id: blocker.job_id,
            namespace: present(&blocker.namespace),
            name: present(&blocker.name),
            state: state_word(blocker.state),
            relation: match blocker.relation() {
                BlockerRelation::Dependency => Relation::Dependency,
                BlockerRelation::Ahead => Relation::Ahead,
                BlockerRelation::HoldsNodes => Relation::HoldsNodes,
                BlockerRelation::HoldsQuota => Relation::HoldsQuota,
                BlockerRelation::Unspecified => Relation::Unknown,
            },
            estimated_end: blocker.estimated_end_time.and_then(moment),
            expected_end: blocker.expected_end_time.and_then(moment),
            runtime_basis: present(&blocker.runtime_basis),
        }
    }
}

impl Blocker<'_> {
    fn sentence(&self, own_namespace: &str, now: Timestamp) -> String {
        let who = match (self.name, self.namespace.filter(|it| *it != own_namespace)) {
            (None, _) => "a job that you may not see".into(),
            (Some(name), None) => format!("job/{name}"),
            (Some(name), Some(namespace)) => format!("job/{name} of {namespace}"),
        };
        let how = match self.relation {
            Relation::Dependency => "must succeed first",
            Relation::Ahead => "goes first",
            Relation::HoldsNodes => "is using nodes that it needs",
            Relation::HoldsQuota => "is using the queue's quota",
            Relation::Unknown => "is in its way",
        };
        let until = |end: Option<Moment>| end.map(|end| words::until(end, now));
        let basis = (self.runtime_basis).map_or(String::new(), |basis| format!(" ({basis})"));
        let end = match (until(self.estimated_end), until(self.expected_end)) {
            (Some(due), None) => format!(", and is due to end {due}"),
            (Some(due), Some(likely)) => {
                format!(", and is due to end {due}, but likely {likely}{basis}")
            }
            (None, Some(likely)) => format!(", and is expected to end {likely}{basis}"),
            (None, None) if self.state == State::Running.as_str() => {
                ", with no time limit and no like run to go by".into()
            }
            (None, None) => String::new(),
        };
        format!("{who} (id {}, {}) {how}{end}", self.id, self.state)
    }
}
