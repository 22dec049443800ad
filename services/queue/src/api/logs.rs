//! `ReadLogs`, which the job's controller answers once the caller's rights are known.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use sluice_proto::{
    internal::{ReadPodLogRequest, pod_logs_client::PodLogsClient},
    v1::{ReadLogsRequest, ReadLogsResponse},
};
use tonic::Status;

use super::{
    access::{Token, Verb},
    controllers::Controllers,
    filter,
    reading::Reader,
};

pub(super) type Output = BoxStream<'static, Result<ReadLogsResponse, Status>>;

pub(super) struct Logs {
    pub(super) reader: Reader,
    pub(super) controllers: Arc<Controllers>,
}

impl Logs {
    pub(super) async fn read(
        &self,
        token: &Token,
        asked: ReadLogsRequest,
    ) -> Result<Output, Status> {
        filter::name("pod", &asked.pod)?;
        let job = self
            .reader
            .job_by_id(Verb::Get, token, None, asked.job_id)
            .await?;
        self.reader
            .access
            .require_for(&job, token, Verb::ReadLogs)
            .await?;
        let namespace = job.namespace;
        // A pod that is made anew may have its forerunner's name, so the latest is meant.
        let Some(released) = self.reader.jobs.pod_release(job.id, &asked.pod).await? else {
            let message = format!("the job {} has placed no pod {:?}", job.name, asked.pod);
            return Err(Status::not_found(message));
        };
        let request = ReadPodLogRequest {
            namespace,
            pod: asked.pod,
            container: asked.container,
            follow: asked.follow,
            tail_lines: asked.tail_lines,
            created_by_millis: released.map(|time| time.0),
        };
        // The status is made anew, so that a failed connection here is not taken for the caller's.
        let relay = |status: Status| Status::new(status.code(), status.message());
        let pieces = PodLogsClient::new(self.controllers.of(&job.cluster).await?)
            .read_pod_log(request)
            .await
            .map_err(relay)?;
        let pieces = pieces.into_inner().map_err(relay);
        Ok(pieces
            .map_ok(|piece| ReadLogsResponse { data: piece.data })
            .boxed())
    }
}
