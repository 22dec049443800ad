//! `ExplainJob`: a job's place in line, its needs and its history.

mod blockers;

use prost::Message;
use sluice_model::ResourceName;
use sluice_proto::{
    internal::JobSpec,
    v1::{ExplainJobRequest, ExplainJobResponse, Job, JobState, Need},
};
use sqlx::PgPool;
use tonic::Status;

use super::{
    Api,
    access::Token,
    controls::Which,
    filter,
    jobs::{history, status},
    queues::quantities,
};

const MOST_NODES: i32 = 1000;
const MOST_STEPS: i64 = 200;

impl Api {
    pub(super) async fn explain(
        &self,
        token: &Token,
        request: ExplainJobRequest,
    ) -> Result<ExplainJobResponse, Status> {
        let namespace = filter::namespace(&request.namespace)?;
        let job = request.job.map(Which::from);
        let job = self.find(token, namespace, job).await?;
        let stored = sqlx::query_as(
            "select coalesce(nullif(jobs.spec, ''), submissions.spec, ''),
                    coalesce(reserved_nodes[:$2], '{}'),
                    finished_at is null and not exists (
                        select from sluice.clusters where clusters.name = cluster and expires_at > now()),
                    finished_at is null and exists (
                        select from sluice.overrides where job_id = $1 and cancelled)
             from sluice.jobs left join sluice.submissions on submissions.id = submission
             where jobs.id = $1",
        );
        let stored = stored.bind(job.id).bind(MOST_NODES);
        let stored = stored.fetch_optional(&self.db).await.map_err(status)?;
        let (spec, reserved_nodes, cluster_unreachable, cancelling): (Vec<u8>, _, _, _) =
            stored.unwrap_or_default();
        let (place_in_line, line_length) = line(&self.db, &job).await?;
        Ok(ExplainJobResponse {
            place_in_line,
            line_length,
            blockers: self.blockers(token, &job).await?,
            reserved_nodes,
            cluster_unreachable,
            cancelling,
            needs: needs(JobSpec::decode(&*spec).unwrap_or_default()),
            transitions: history::latest(&self.db, job.id, MOST_STEPS).await?,
            job: Some(job),
        })
    }
}

fn is_in_line(job: &Job) -> bool {
    matches!(job.state(), JobState::Pending | JobState::Dispatched)
}

/// The job's place, or zero, and the line's length.
async fn line(db: &PgPool, job: &Job) -> Result<(i64, i64), Status> {
    let query = sqlx::query_as(
        "select count(*) filter (
                    where (own.priority, other.submitted_at, other.id)
                        < (other.priority, own.submitted_at, own.id)),
                count(*)
         from sluice.jobs as own join sluice.jobs as other using (queue)
         where own.id = $1 and other.id <> $1
           and not other.closed and other.state in ('pending', 'dispatched')",
    );
    let (ahead, others): (i64, i64) = query.bind(job.id).fetch_one(db).await.map_err(status)?;
    Ok(match is_in_line(job) {
        true => (ahead + 1, others + 1),
        false => (0, others),
    })
}

fn needs(spec: JobSpec) -> Vec<Need> {
    let mut needs: Vec<Need> = Vec::new();
    for role in spec.roles.into_iter().filter(|role| role.count > 0) {
        let request = role.shape.and_then(|shape| shape.request);
        let mut amounts = request.unwrap_or_default().amounts;
        amounts.remove(ResourceName::PODS);
        let requests = quantities(amounts);
        let pods = i32::try_from(role.count).unwrap_or(i32::MAX);
        // Roles may differ only in what is not shown, such as labels.
        match needs.last_mut().filter(|last| last.requests == requests) {
            Some(last) => last.pods = last.pods.saturating_add(pods),
            None => needs.push(Need { pods, requests }),
        }
    }
    needs
}
