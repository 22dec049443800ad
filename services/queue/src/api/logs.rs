//! `ReadLogs`, which the job's controller answers once the caller's rights are known.

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use sluice_proto::{
    internal::{ReadPodLogRequest, pod_logs_client::PodLogsClient},
    v1::{ReadLogsRequest, ReadLogsResponse},
};
use tonic::Status;

use super::{
    Api,
    access::{Token, Verb},
    filter,
    jobs::status,
};

pub(super) type Output = BoxStream<'static, Result<ReadLogsResponse, Status>>;

impl Api {
    pub(super) async fn logs(
        &self,
        token: &Token,
        asked: ReadLogsRequest,
    ) -> Result<Output, Status> {
        filter::name("pod", &asked.pod)?;
        let job = self.job_by_id(Verb::Get, token, None, asked.job_id).await?;
        self.access.require_for(&job, token, Verb::ReadLogs).await?;
        let namespace = job.namespace;
        // A pod that is made anew may have its forerunner's name, so the latest is meant.
        let query = sqlx::query_scalar(
            "select (date_part('epoch', released_at) * 1000)::bigint from sluice.assignments
             where job_id = $1 and pod = $2 order by released_at desc nulls first limit 1",
        );
        let found = query.bind(job.id).bind(&asked.pod).fetch_optional(&self.db);
        let Some(released_millis) = found.await.map_err(status)? else {
            let message = format!("the job {} has placed no pod {:?}", job.name, asked.pod);
            return Err(Status::not_found(message));
        };
        let request = ReadPodLogRequest {
            namespace,
            pod: asked.pod,
            container: asked.container,
            follow: asked.follow,
            tail_lines: asked.tail_lines,
            created_by_millis: released_millis,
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
