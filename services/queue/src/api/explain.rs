//! `ExplainJob`: a job's place in line, its needs and its history.

mod blockers;

use sluice_model::ResourceName;
use sluice_proto::{
    internal::JobSpec,
    v1::{ExplainJobRequest, ExplainJobResponse, Job, JobState, Need},
};
use tonic::Status;

use super::{
    access::Token,
    filter,
    queues::quantities,
    reading::{Reader, Which},
};
use crate::store::Explanations;

const MOST_NODES: i32 = 1000;
const MOST_STEPS: i64 = 200;

pub(super) struct Explainer {
    pub(super) reader: Reader,
    pub(super) store: Explanations,
}

impl Explainer {
    pub(super) async fn explain(
        &self,
        token: &Token,
        request: ExplainJobRequest,
    ) -> Result<ExplainJobResponse, Status> {
        let namespace = filter::namespace(&request.namespace)?;
        let job = request.job.map(Which::from);
        let job = self.reader.find(token, namespace, job).await?;
        let details = self.store.details(job.id, MOST_NODES).await?;
        let (ahead, others) = self.store.line(job.id).await?;
        let (place_in_line, line_length) = match is_in_line(&job) {
            true => (ahead + 1, others + 1),
            false => (0, others),
        };
        Ok(ExplainJobResponse {
            place_in_line,
            line_length,
            blockers: self.blockers(token, &job).await?,
            reserved_nodes: details.reserved_nodes,
            cluster_unreachable: details.cluster_unreachable,
            cancelling: details.cancelling,
            needs: needs(details.spec),
            transitions: self.reader.jobs.history(job.id, MOST_STEPS).await?,
            job: Some(job),
        })
    }
}

fn is_in_line(job: &Job) -> bool {
    matches!(job.state(), JobState::Pending | JobState::Dispatched)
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
