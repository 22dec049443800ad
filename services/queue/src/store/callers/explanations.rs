//! What explains a job's wait: its place in line, its needs, and the jobs in its way.

use prost::Message;
use sluice_proto::{internal, v1};
use sqlx::PgPool;

use super::{Result, jobs::public_state};
use crate::store::types::Timestamp;

/// A way to find the jobs that a job waits for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BlockerSearch {
    Dependencies,
    NamedInReason(i64),
    OnReservedNodes,
    UsingQuota,
    JustAhead,
}

#[derive(Default)]
pub(crate) struct Details {
    pub(crate) spec: internal::JobSpec,
    pub(crate) reserved_nodes: Vec<String>,
    pub(crate) cluster_unreachable: bool,
    pub(crate) cancelling: bool,
}

struct BlockerRow {
    id: i64,
    namespace: String,
    name: String,
    state: String,
    ends: Option<Timestamp>,
    expected_end: Option<Timestamp>,
    runtime_basis: Option<String>,
}

/// Reads the open jobs, each called `other`, that pass these tests against the job `$1`, called `own`.
macro_rules! select_blockers {
    ($db:expr, $tests:literal, $($value:expr),*) => {
        sqlx::query_as!(
            BlockerRow,
            r#"select other.id, other.namespace, other.name, other.state::text as "state!",
                      other.started_at + other.time_limit as ends,
                      other.started_at + other.expected_runtime as expected_end, other.runtime_basis
               from sluice.jobs as own, sluice.jobs as other
               where not other.closed and other.id <> own.id and own.id = $1 and "# + $tests,
            $($value),*
        )
        .fetch_all($db)
        .await?
    };
}

pub(crate) struct Explanations(pub(super) PgPool);

impl Explanations {
    /// All is empty if the job has been pruned.
    pub(crate) async fn details(&self, job: i64, most_nodes: i32) -> Result<Details> {
        let query = sqlx::query!(
            r#"select coalesce(nullif(jobs.spec, ''), submissions.spec, '') as "spec!",
                      coalesce(reserved_nodes[:$2], '{}') as "reserved_nodes!",
                      finished_at is null and not exists (
                          select from sluice.clusters where clusters.name = cluster and expires_at > now()
                      ) as "cluster_unreachable!",
                      finished_at is null and exists (
                          select from sluice.overrides where job_id = $1 and cancelled
                      ) as "cancelling!"
               from sluice.jobs left join sluice.submissions on submissions.id = submission
               where jobs.id = $1"#,
            job,
            most_nodes,
        );
        let details = query.map(|row| Details {
            spec: internal::JobSpec::decode(&*row.spec).unwrap_or_default(),
            reserved_nodes: row.reserved_nodes,
            cluster_unreachable: row.cluster_unreachable,
            cancelling: row.cancelling,
        });
        Ok(details.fetch_optional(&self.0).await?.unwrap_or_default())
    }

    /// Of the other jobs that wait in its queue: how many are ahead of it, and how many there are.
    pub(crate) async fn line(&self, job: i64) -> Result<(i64, i64)> {
        let query = sqlx::query!(
            r#"select count(*) filter (
                          where (own.priority, other.submitted_at, other.id)
                              < (other.priority, own.submitted_at, own.id)) as "ahead!",
                      count(*) as "others!"
               from sluice.jobs as own join sluice.jobs as other using (queue)
               where own.id = $1 and other.id <> $1
                 and not other.closed and other.state in ('pending', 'dispatched')"#,
            job,
        );
        let counts = query.fetch_one(&self.0).await?;
        Ok((counts.ahead, counts.others))
    }

    /// At most ten, or three that are just ahead, with the most telling first.
    pub(crate) async fn blockers(
        &self,
        job: i64,
        search: BlockerSearch,
    ) -> Result<Vec<v1::Blocker>> {
        use v1::BlockerRelation::{Ahead, Dependency, HoldsNodes, HoldsQuota};
        let db = &self.0;
        let (relation, rows) = match search {
            BlockerSearch::Dependencies => (Dependency, select_blockers!(
                db,
                "other.id = any(array(
                     select on_job from sluice.dependencies where job_id = own.id and outcome is null))
                 order by other.id limit 10",
                job
            )),
            BlockerSearch::NamedInReason(id) => (Ahead, select_blockers!(db, "other.id = $2", job, id)),
            // Those whose ends set its estimate come first.
            BlockerSearch::OnReservedNodes => (HoldsNodes, select_blockers!(
                db,
                "own.reserved_nodes is not null
                 and not other.shelved and other.cluster = own.cluster
                 and exists (select from sluice.assignments
                             where job_id = other.id and released_at is null
                               and node = any(own.reserved_nodes))
                 order by abs(date_part(
                     'epoch', other.started_at + coalesce(other.time_limit, other.expected_runtime)
                              - own.estimated_start)), other.id
                 limit 10",
                job
            )),
            // The limit may be that of a queue above, which its other children use too.
            BlockerSearch::UsingQuota => (HoldsQuota, select_blockers!(
                db,
                "not other.shelved
                 and (other.admitted_at is not null or exists (
                     select from sluice.assignments where job_id = other.id and released_at is null))
                 and other.queue in (
                     select below.name from sluice.queues as ours
                     join sluice.queues as above on above.name = any(ours.lineage)
                     join sluice.queues as below on above.name = any(below.lineage)
                     where ours.name = own.queue
                       and position('; queue ' || above.name || ' ' in (
                           select reason_message from dashboard.jobs where id = own.id)) > 0)
                 order by ends, other.id limit 10",
                job
            )),
            BlockerSearch::JustAhead => (Ahead, select_blockers!(
                db,
                "other.queue = own.queue and other.state in ('pending', 'dispatched')
                 and (own.priority, other.submitted_at, other.id) < (other.priority, own.submitted_at, own.id)
                 -- One that has come back into line does not pass a reservation of its priority.
                 and (own.reserved_nodes is null or other.attempt = 1 or other.priority > own.priority)
                 -- What could never start is in nobody's way.
                 and coalesce(other.cause, '') not in ('fits_no_node', 'over_limit')
                 order by other.priority, other.submitted_at desc, other.id desc limit 3",
                job
            )),
        };
        let blocker = |row: BlockerRow| v1::Blocker {
            job_id: row.id,
            namespace: row.namespace,
            name: row.name,
            state: public_state(&row.state).into(),
            relation: relation.into(),
            estimated_end_time: row.ends.and_then(Timestamp::to_proto),
            expected_end_time: row.expected_end.and_then(Timestamp::to_proto),
            runtime_basis: row.runtime_basis.unwrap_or_default(),
        };
        Ok(rows.into_iter().map(blocker).collect())
    }
}
