//! Cancelling. A shelved job is ended here and now; any other by its leader, as a control.

use sluice_proto::v1::{self, Job, JobState};
use tonic::Status;

use super::{
    access::{Token, Verb},
    controls::{Control, Controls},
    errors::missing,
    filter,
    reading::{Reader, Which},
    selector,
};
use crate::store::Selection;

impl Controls {
    pub(super) async fn cancel_one(
        &self,
        token: &Token,
        request: v1::CancelJobRequest,
    ) -> Result<Job, Status> {
        let Reader { access, jobs } = &self.reader;
        let which = request.job.map(Which::from);
        let is_by_name = matches!(which, Some(Which::Name(_)));
        let mut job = self
            .reader
            .find(token, filter::namespace(&request.namespace)?, which)
            .await?;
        let user = access
            .require(token, Verb::Delete, Some(&job.namespace))
            .await?
            .name;
        if is_by_name && job.finish_time.is_some() {
            job = jobs
                .newest_unfinished(&job.namespace, &job.name)
                .await?
                .unwrap_or(job);
        }
        if job.state() == JobState::Cancelled {
            return Ok(job);
        }
        let cancelled = self
            .store
            .cancel_shelved(job.id, &job.namespace, &job.name, &user);
        if cancelled.await? {
            return Ok(jobs.by_id(job.id).await?.unwrap_or(job));
        }
        let which = Some(Which::Id(job.id));
        self.apply(token, &job.namespace, which, Control::Cancel)
            .await
    }

    pub(super) async fn cancel_many(
        &self,
        token: &Token,
        request: v1::CancelJobsRequest,
    ) -> Result<v1::CancelJobsResponse, Status> {
        let access = &self.reader.access;
        let namespace =
            filter::namespace(&request.namespace)?.ok_or_else(|| missing("namespace"))?;
        let selector = selector::checked("label_selector", &request.label_selector)?;
        let selector = selector.ok_or_else(|| missing("label_selector"))?;
        access.require(token, Verb::List, Some(namespace)).await?;
        let user = access
            .require(token, Verb::Delete, Some(namespace))
            .await?
            .name;

        let mut clusters = vec![self.controllers.home_cluster.clone()];
        for cluster in self.controllers.remote().await?.keys() {
            let may = |verb| access.allows_in(cluster, token, verb, namespace);
            if matches!(
                tokio::join!(may(Verb::List), may(Verb::Delete)),
                (Ok(true), Ok(true))
            ) {
                clusters.push(cluster.clone());
            }
        }

        let selection = Selection {
            namespace,
            selector: &selector,
            text: &request.label_selector,
            clusters: &clusters,
        };
        let cancelled = self
            .store
            .cancel_all(&selection, &user, request.validate_only);
        let (cancelled_count, left_to_leaders) = cancelled.await?;
        self.until_applied(&left_to_leaders).await;
        Ok(v1::CancelJobsResponse { cancelled_count })
    }
}
