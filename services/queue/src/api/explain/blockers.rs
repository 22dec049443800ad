//! The jobs that a job waits for.

use std::collections::HashMap;

use sluice_model::ReasonCode;
use sluice_proto::v1::{Blocker, BlockerRelation, Job, JobState};
use sqlx::{FromRow, PgPool, QueryBuilder};
use tonic::Status;

use super::is_in_line;
use crate::api::{
    Api,
    access::{Token, Verb},
    jobs::{state, status, timestamp},
};

const MOST: usize = 10;
const MOST_JUST_AHEAD: usize = 3;

/// A way to find blockers.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Clue {
    Dependencies,
    NamedInReason(i64),
    OnReservedNodes,
    UsingQuota,
    JustAhead,
}

/// The most telling first.
fn clues(job: &Job) -> Vec<Clue> {
    if job.finish_time.is_some() {
        return Vec::new();
    }
    let reason = job.reason.clone().unwrap_or_default();
    let code = ReasonCode::parse(&reason.code);
    let is_contending = matches!(
        code,
        Some(ReasonCode::Behind | ReasonCode::Reserved | ReasonCode::Resources | ReasonCode::Quota)
    );
    let mut clues = Vec::new();
    if job.state() == JobState::New {
        clues.push(Clue::Dependencies);
    }
    if is_contending {
        clues.extend(named_job(&reason.message).map(Clue::NamedInReason));
    }
    clues.push(Clue::OnReservedNodes);
    if code == Some(ReasonCode::Quota) {
        clues.push(Clue::UsingQuota);
    }
    if is_in_line(job) && (is_contending || job.reason.is_none()) {
        clues.push(Clue::JustAhead);
    }
    clues
}

/// The scheduler says "for job 7" or "job 7 goes first". Names in its sentences have no spaces.
fn named_job(message: &str) -> Option<i64> {
    let mut clauses = message.split([';', ',']);
    clauses.find_map(|clause| {
        let id = match clause.split_once(" for job ") {
            Some((_, rest)) => rest.split(' ').next()?,
            None => (clause.trim().strip_prefix("job ")?).strip_suffix(" goes first")?,
        };
        id.parse().ok()
    })
}

#[derive(FromRow)]
struct Row {
    id: i64,
    namespace: String,
    name: String,
    state: String,
    ends: Option<f64>,
    expected_end: Option<f64>,
    runtime_basis: Option<String>,
}

impl Clue {
    fn relation(self) -> BlockerRelation {
        match self {
            Self::Dependencies => BlockerRelation::Dependency,
            Self::NamedInReason(_) | Self::JustAhead => BlockerRelation::Ahead,
            Self::OnReservedNodes => BlockerRelation::HoldsNodes,
            Self::UsingQuota => BlockerRelation::HoldsQuota,
        }
    }

    async fn follow(self, db: &PgPool, job: i64) -> Result<Vec<Row>, Status> {
        let mut query = QueryBuilder::new(
            "select other.id, other.namespace, other.name, other.state::text,
                    date_part('epoch', other.started_at + other.time_limit) as ends,
                    date_part('epoch', other.started_at + other.expected_runtime) as expected_end,
                    other.runtime_basis
             from sluice.jobs as own, sluice.jobs as other
             where not other.closed and other.id <> own.id and own.id = ",
        );
        query.push_bind(job);
        let mut most = MOST;
        match self {
            Self::Dependencies => query.push(
                " and other.id = any(array(
                     select on_job from sluice.dependencies where job_id = own.id and outcome is null))
                 order by other.id",
            ),
            Self::NamedInReason(id) => query.push(" and other.id = ").push_bind(id),
            // Those whose ends set its estimate come first.
            Self::OnReservedNodes => query.push(
                " and own.reserved_nodes is not null
                 and not other.shelved and other.cluster = own.cluster
                 and exists (select from sluice.assignments
                             where job_id = other.id and released_at is null
                               and node = any(own.reserved_nodes))
                 order by abs(date_part(
                     'epoch', other.started_at + coalesce(other.time_limit, other.expected_runtime)
                              - own.estimated_start)), other.id",
            ),
            // The limit may be that of a queue above, which its other children use too.
            Self::UsingQuota => query.push(
                " and not other.shelved
                 and (other.admitted_at is not null or exists (
                     select from sluice.assignments where job_id = other.id and released_at is null))
                 and other.queue in (
                     select kin.name from sluice.queues as ours
                     join sluice.queues as above on above.name = any(ours.lineage)
                     join sluice.queues as kin on above.name = any(kin.lineage)
                     where ours.name = own.queue
                       and position('; queue ' || above.name || ' ' in (
                           select reason_message from dashboard.jobs where id = own.id)) > 0)
                 order by ends, other.id",
            ),
            Self::JustAhead => {
                most = MOST_JUST_AHEAD;
                query.push(
                    " and other.queue = own.queue and other.state in ('pending', 'dispatched')
                     and (own.priority, other.submitted_at, other.id)
                       < (other.priority, own.submitted_at, own.id)
                     -- One that has come back into line does not pass a reservation of its priority.
                     and (own.reserved_nodes is null or other.attempt = 1 or other.priority > own.priority)
                     and coalesce(other.reason_code, '') <> all(",
                );
                // What could never start is in nobody's way.
                let parked = [ReasonCode::Unsatisfiable, ReasonCode::PoolClosed, ReasonCode::OverLimit];
                query.push_bind(parked.map(ReasonCode::as_str));
                query.push(") order by other.priority, other.submitted_at desc, other.id desc")
            }
        };
        query.push(format_args!(" limit {most}"));
        query.build_query_as().fetch_all(db).await.map_err(status)
    }
}

impl Api {
    pub(super) async fn blockers(&self, token: &Token, job: &Job) -> Result<Vec<Blocker>, Status> {
        let mut blockers: Vec<Blocker> = Vec::new();
        let mut visible = HashMap::from([(job.namespace.clone(), true)]);
        for clue in clues(job) {
            for row in clue.follow(&self.db, job.id).await? {
                if blockers.iter().any(|known| known.job_id == row.id) {
                    continue;
                }
                if !visible.contains_key(&row.namespace) {
                    let allowed = self.access.allows(token, Verb::Get, Some(&row.namespace));
                    visible.insert(row.namespace.clone(), allowed.await?);
                }
                let is_visible = visible.get(&row.namespace) == Some(&true);
                let names = is_visible.then_some((row.namespace, row.name));
                let (namespace, name) = names.unwrap_or_default();
                blockers.push(Blocker {
                    job_id: row.id,
                    namespace,
                    name,
                    state: state(&row.state).into(),
                    relation: clue.relation().into(),
                    estimated_end_time: row.ends.and_then(timestamp),
                    expected_end_time: row.expected_end.and_then(timestamp),
                    // It names the job's CronJob or its submitter.
                    runtime_basis: (row.runtime_basis.filter(|_| is_visible)).unwrap_or_default(),
                });
                if blockers.len() == MOST {
                    return Ok(blockers);
                }
            }
        }
        Ok(blockers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_job_that_a_reason_names_is_found() {
        for (message, job) in [
            ("the room is reserved for job 7 from 10:00 UTC", Some(7)),
            ("job 8 goes first; reserved for 10:00 UTC", Some(8)),
            (
                "queue a has a limit of 4, and 2 is kept for job 9, which is ahead",
                Some(9),
            ),
            ("jobs ahead of it go first", None),
            ("rack job has room for 3", None),
        ] {
            assert_eq!(
                named_job(&format!("needs 1 cpu; {message}")),
                job,
                "{message}"
            );
        }
    }
}
