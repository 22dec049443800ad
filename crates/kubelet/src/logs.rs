//! Containers' output: from the bridge for pods on Slurm, and from the API server for the rest.

use std::time::Duration;

use futures::{AsyncReadExt, StreamExt, TryStreamExt, stream, stream::BoxStream};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt, api::LogParams};
use sluice_proto::internal::{
    LogsRequest, ReadPodLogRequest, ReadPodLogResponse, pod_logs_server::PodLogs,
};
use sluice_runtime::{Context, Service, explain, require_peer};
use sluice_workloads::{final_phase, slurm_progress};
use tonic::{Code, Request, Response, Status};

use super::Bridge;

const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";
const CHUNK_BYTES: usize = 32 << 10;
/// How often a follower looks whether its container has started.
const PAUSE: Duration = Duration::from_millis(500);

pub(super) type Output = BoxStream<'static, Result<Vec<u8>, Status>>;

#[derive(Clone)]
pub struct Logs {
    pub client: Client,
    pub bridge: Option<Bridge>,
    pub context: Context,
}

fn api_failure(error: kube::Error) -> Status {
    let code = match &error {
        kube::Error::Api(status) if status.message.contains("no preferred addresses found") => {
            let message = "its node has no kubelet to ask for logs; simulated nodes run nothing";
            return Status::failed_precondition(message);
        }
        kube::Error::Api(status) if status.is_not_found() => Code::NotFound,
        kube::Error::Api(status) if status.code == 400 => Code::FailedPrecondition,
        _ => Code::Unavailable,
    };
    Status::new(code, explain(&error))
}

/// An empty `wanted` chooses as kubectl does.
fn container(pod: &Pod, wanted: &str) -> Result<String, Status> {
    let all = pod
        .spec
        .iter()
        .flat_map(|spec| (spec.containers.iter()).chain(spec.init_containers.iter().flatten()));
    let names: Vec<_> = all.map(|container| container.name.as_str()).collect();
    let default = pod.annotations().get(DEFAULT_CONTAINER).map(String::as_str);
    let chosen = match wanted {
        "" => default
            .filter(|name| names.contains(name))
            .or(names.first().copied()),
        _ => names.contains(&wanted).then_some(wanted),
    };
    chosen.map(str::to_owned).ok_or_else(|| {
        let (pod, names) = (pod.name_any(), names.join(", "));
        Status::invalid_argument(format!(
            "the pod {pod} has no container {wanted:?}, only {names}"
        ))
    })
}

fn has_started(pod: &Pod, container: &str) -> bool {
    let mut statuses = pod.status.iter().flat_map(|status| {
        let init = status.init_container_statuses.iter().flatten();
        init.chain(status.container_statuses.iter().flatten())
    });
    statuses.any(|status| {
        let has_left_waiting = status.state.iter().any(|state| state.waiting.is_none());
        let has_run = status
            .last_state
            .iter()
            .any(|state| state.terminated.is_some());
        status.name == container && (has_left_waiting || has_run)
    })
}

impl Logs {
    async fn pod(&self, asked: &ReadPodLogRequest) -> Result<Pod, Status> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), &asked.namespace);
        let pod = pods.get_opt(&asked.pod).await.map_err(api_failure)?;
        let is_namesake = |pod: &Pod| {
            let times = pod.creation_timestamp().zip(asked.created_by_millis);
            times.is_some_and(|(created, latest)| created.0.as_millisecond() > latest)
        };
        pod.filter(|pod| !is_namesake(pod)).ok_or_else(|| {
            Status::not_found(format!(
                "the pod {} has been deleted, with its logs",
                asked.pod
            ))
        })
    }

    /// The output of a pod on Slurm. Absent if nothing says that it is there.
    pub(super) async fn on_slurm(
        &self,
        asked: &ReadPodLogRequest,
        limit_bytes: Option<u64>,
    ) -> Result<Option<Output>, Status> {
        let pod = self.pod(asked).await?;
        let progress = pod.status.as_ref().and_then(slurm_progress);
        let Some((mut bridge, progress)) = self.bridge.clone().zip(progress) else {
            return Ok(None);
        };
        let request = LogsRequest {
            uid: pod.uid().unwrap_or_default(),
            container: container(&pod, &asked.container)?,
            follow: asked.follow,
            tail_lines: asked.tail_lines,
            limit_bytes,
        };
        let output = bridge
            .logs(request)
            .await
            .map_err(|status| match progress.reason {
                Some(reason) if status.code() == Code::NotFound => Status::failed_precondition(
                    format!("the pod {} has no logs: {reason}", asked.pod),
                ),
                _ => Status::new(
                    status.code(),
                    format!("the Slurm bridge: {}", status.message()),
                ),
            })?;
        Ok(Some(self.until_shutdown(
            output.into_inner().map_ok(|piece| piece.data).boxed(),
        )))
    }

    async fn anywhere(&self, asked: ReadPodLogRequest, mut pod: Pod) -> Result<Output, Status> {
        let container = container(&pod, &asked.container)?;
        while !has_started(&pod, &container) && pod.status.as_ref().and_then(final_phase).is_none()
        {
            if !asked.follow {
                let message = format!("the container {container} of {} has not started", asked.pod);
                return Err(Status::failed_precondition(message));
            }
            tokio::time::sleep(PAUSE).await;
            pod = self.pod(&asked).await?;
        }
        if let Some(output) = self.on_slurm(&asked, None).await? {
            return Ok(output);
        }
        let params = LogParams {
            container: Some(container),
            follow: asked.follow,
            tail_lines: asked.tail_lines.map(|n| n.try_into().unwrap_or(i64::MAX)),
            ..LogParams::default()
        };
        let pods = Api::<Pod>::namespaced(self.client.clone(), &asked.namespace);
        let reader = pods
            .log_stream(&asked.pod, &params)
            .await
            .map_err(api_failure)?;
        let pieces = stream::try_unfold(Box::pin(reader), |mut reader| async move {
            let mut data = vec![0; CHUNK_BYTES];
            let read = reader.read(&mut data).await;
            data.truncate(read.map_err(|error| Status::unavailable(error.to_string()))?);
            Ok((!data.is_empty()).then_some((data, reader)))
        });
        Ok(pieces.boxed())
    }

    /// Ends with an error at shutdown, so that the output is not taken to be whole.
    fn until_shutdown(&self, output: Output) -> Output {
        let shutdown = self.context.shutdown().clone();
        let cut = output.take_until(shutdown.clone().cancelled_owned());
        let verdict =
            stream::once(async move { shutdown.is_cancelled() }).filter_map(|cut| async move {
                cut.then(|| Err(Status::unavailable("the controller is stopping")))
            });
        cut.chain(verdict).boxed()
    }
}

#[tonic::async_trait]
impl PodLogs for Logs {
    type ReadPodLogStream = BoxStream<'static, Result<ReadPodLogResponse, Status>>;

    async fn read_pod_log(
        &self,
        request: Request<ReadPodLogRequest>,
    ) -> Result<Response<Self::ReadPodLogStream>, Status> {
        require_peer(&request, &[Service::Queue])?;
        let (asked, logs) = (request.into_inner(), self.clone());
        let pod = self.pod(&asked).await?;
        // Inside the stream, since a follower may wait longer than a call may.
        let output = stream::once(async move { logs.anywhere(asked, pod).await }).try_flatten();
        let pieces = self.until_shutdown(output.boxed());
        Ok(Response::new(
            pieces.map_ok(|data| ReadPodLogResponse { data }).boxed(),
        ))
    }
}
