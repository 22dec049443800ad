//! `ReadLogs`, which the home controller answers once the caller's rights are known.

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use sluice_proto::v1::{ReadLogsRequest, ReadLogsResponse, ReadPodLogRequest};
use tonic::Status;

use super::{
    Api,
    access::{Token, Verb},
    jobs,
};

pub(super) type Output = BoxStream<'static, Result<ReadLogsResponse, Status>>;

impl Api {
    pub(super) async fn logs(
        &self,
        token: &Token,
        asked: ReadLogsRequest,
    ) -> Result<Output, Status> {
        let mut found = [self.job_by_id(token, None, asked.job_id).await?];
        let namespace = found[0].namespace.clone();
        (self.access.require(token, Verb::ReadLogs, Some(&namespace))).await?;
        jobs::add_assignments(&self.db, &mut found).await?;
        let [job] = found;
        let mut assignments = job.assignments.iter();
        let Some(assignment) = assignments.rfind(|a| a.pod == asked.pod && !a.pod.is_empty())
        else {
            let message = format!("the job {} has placed no pod {:?}", job.name, asked.pod);
            return Err(Status::not_found(message));
        };
        let request = ReadPodLogRequest {
            namespace,
            pod: asked.pod,
            container: asked.container,
            follow: asked.follow,
            tail_lines: asked.tail_lines,
            created_by_millis: (assignment.release_time).map(|at| at.seconds.saturating_mul(1000)),
        };
        // The status is made anew, so that a failed connection here is not taken for the caller's.
        let relay = |status: Status| Status::new(status.code(), status.message());
        let pieces = self
            .logs
            .clone()
            .read_pod_log(request)
            .await
            .map_err(relay)?;
        let pieces = pieces.into_inner().map_err(relay);
        Ok(pieces
            .map_ok(|piece| ReadLogsResponse { data: piece.data })
            .boxed())
    }
}
