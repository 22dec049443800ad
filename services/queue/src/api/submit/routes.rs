//! Which clusters may take a submission: those of its pools that let its caller create its pods.

use std::sync::Arc;

use futures::future::join_all;
use sluice_model::ClusterName;
use tonic::{Code, Status};

use super::{Submissions, draft::Draft, trials::Tried};
use crate::{
    api::{
        access::{Token, Verb},
        errors::violated,
    },
    job::SLURM_CANNOT_HOLD,
};

impl Submissions {
    /// Returns those clusters, and the spec that the first of them made, with only their pools.
    pub(super) async fn route(
        &self,
        token: &Token,
        draft: &Draft,
        at_home: Tried,
        is_party: bool,
    ) -> Result<(Tried, Vec<ClusterName>), Status> {
        let pools = self.admission.pools(&at_home.spec.pools).await?;
        if is_party && pools.iter().any(|pool| pool.is_slurm) {
            return Err(violated(
                Code::FailedPrecondition,
                [(draft.path(), SLURM_CANNOT_HOLD)],
            ));
        }
        let mut clusters = Vec::new();
        for pool in &pools {
            if !clusters.contains(&&pool.cluster) {
                clusters.push(&pool.cluster);
            }
        }
        if clusters.iter().all(|it| it.as_str() == self.home_cluster) {
            return Ok((at_home, vec![self.home_cluster.as_str().into()]));
        }
        let (user, namespace) = (&at_home.spec.submitter, &draft.namespace);
        let mut trials = Vec::new();
        for &cluster in &clusters {
            trials.push(async move {
                if !self
                    .access
                    .allows_in(cluster.as_str(), token, Verb::Create, namespace)
                    .await?
                {
                    return Err(Verb::Create.refusal_in(cluster.as_str(), user, namespace));
                }
                self.trials
                    .try_out(cluster.as_str(), token, draft, user)
                    .await
            });
        }
        let mut outcomes: Vec<_> = clusters.into_iter().zip(join_all(trials).await).collect();
        if outcomes.iter().any(|(_, outcome)| outcome.is_ok()) {
            outcomes.retain(|(_, outcome)| outcome.is_ok());
        }
        // A party that moved could not be told from one that had let go.
        outcomes.truncate(if is_party { 1 } else { usize::MAX });
        let clusters: Vec<_> = outcomes
            .iter()
            .map(|(cluster, _)| (*cluster).clone())
            .collect();
        let first = outcomes
            .into_iter()
            .next()
            .map_or(Ok(at_home.clone()), |(_, outcome)| outcome);
        let mut spec = Arc::unwrap_or_clone(first?.spec);
        let permitted = pools.iter().filter(|pool| clusters.contains(&pool.cluster));
        spec.pools = permitted.map(|pool| pool.name.clone()).collect();
        // Its queue was checked as home has it, and a namespace's label may differ elsewhere.
        spec.queue = at_home.spec.queue.clone();
        spec.queue_is_implied = at_home.spec.queue_is_implied;
        Ok((Tried::of(spec), clusters))
    }
}
