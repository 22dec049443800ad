//! `sluice.internal.SlurmBridge`.

use std::{collections::HashSet, io::ErrorKind, sync::Arc, time::Duration};

use sluice_model::{ClusterName, Trace};
use sluice_proto::internal::{self, LaunchState, slurm_bridge_server::SlurmBridge};
use sluice_runtime::{Service, require_peer};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use crate::{check::Checker, driver::Driver, ledger::Ledger, logs};

const HEARTBEAT: Duration = Duration::from_millis(500);
/// Under the deadline of every call. The submission goes on after it.
const SUBMIT_PATIENCE: Duration = Duration::from_secs(25);
const LONGEST_NAME: usize = 128;
const MOST_PODS: usize = 10_000;

type Answer<T> = Result<Response<T>, Status>;
type Stream<T> = ReceiverStream<Result<T, Status>>;

pub(crate) struct Bridge {
    pub(crate) cluster: ClusterName,
    pub(crate) driver: Arc<Driver>,
    pub(crate) checker: Checker,
    pub(crate) shutdown: CancellationToken,
}

impl Bridge {
    fn authorize<T>(&self, request: Request<T>) -> Result<T, Status> {
        if require_peer(&request, &[Service::Controller])?.speaks_for(&self.cluster) {
            return Ok(request.into_inner());
        }
        Err(Status::permission_denied(format!(
            "this bridge serves only the controllers of cluster {}",
            self.cluster
        )))
    }

    /// Makes a change that Slurm should hear of soon.
    async fn order(
        &self,
        change: impl FnOnce(&mut Ledger) -> Result<(), Status> + Send + 'static,
    ) -> Result<(), Status> {
        self.driver.with(change).await?;
        self.driver.hurry();
        Ok(())
    }

    /// Runs `fill` until it ends, its reader goes away or the bridge stops.
    fn stream<T: Send + 'static, F: Future<Output = Result<(), Status>> + Send + 'static>(
        &self,
        fill: impl FnOnce(mpsc::Sender<Result<T, Status>>) -> F,
    ) -> Response<Stream<T>> {
        let (sender, receiver) = mpsc::channel(4);
        let (filling, shutdown) = (fill(sender.clone()), self.shutdown.clone());
        tokio::spawn(async move {
            let outcome = tokio::select! {
                outcome = filling => outcome,
                () = sender.closed() => Ok(()),
                () = shutdown.cancelled() => Err(Status::unavailable("the bridge is stopping")),
            };
            if let Err(status) = outcome {
                let _ = sender.send(Err(status)).await;
            }
        });
        Response::new(ReceiverStream::new(receiver))
    }
}

/// Names and UIDs become the names of files, and a launch's that of a Slurm job.
fn check(request: &internal::SubmitRequest) -> Result<(), Status> {
    let word = |field: &str, text: &str| {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-';
        let is_word = text.starts_with(|c| c != '-') && text.chars().all(is_plain);
        match is_word && text.len() <= LONGEST_NAME {
            true => Ok(()),
            false => Err(Status::invalid_argument(format!(
                "{field} must be 1 to {LONGEST_NAME} letters, digits and dashes"
            ))),
        }
    };
    word("name", &request.name)?;
    word("namespace", &request.namespace)?;
    for pod in &request.pods {
        word("pods.uid", &pod.uid)?;
    }
    let uids: HashSet<_> = request.pods.iter().map(|pod| &pod.uid).collect();
    if uids.len() != request.pods.len() || !(1..=MOST_PODS).contains(&uids.len()) {
        let rule = format!("pods must be 1 to {MOST_PODS} pods, each with its own uid");
        return Err(Status::invalid_argument(rule));
    }
    Ok(())
}

#[tonic::async_trait]
impl SlurmBridge for Bridge {
    type WatchStream = Stream<internal::WatchResponse>;
    type LogsStream = Stream<internal::LogsResponse>;

    async fn watch(&self, request: Request<internal::WatchRequest>) -> Answer<Self::WatchStream> {
        self.authorize(request)?;
        let (snapshot, mut changes) = self.driver.with(Ledger::watch).await;
        Ok(self.stream(|to| async move {
            let mut snapshot = snapshot.into_iter();
            loop {
                let message = match snapshot.next() {
                    Some(part) => part,
                    None => timeout(HEARTBEAT, changes.recv())
                        .await
                        .unwrap_or_else(|_| Ok(internal::WatchResponse::default()))
                        .map_err(|_| Status::unavailable("this watch fell behind; start again"))?,
                };
                if to.send(Ok(message)).await.is_err() {
                    return Ok(());
                }
            }
        }))
    }

    async fn submit(
        &self,
        request: Request<internal::SubmitRequest>,
    ) -> Answer<internal::SubmitResponse> {
        let trace = request.metadata().get("traceparent");
        let trace = trace.and_then(|value| Trace::parse(value.to_str().ok()?));
        let request = self.authorize(request)?;
        check(&request)?;
        let mut launch = self.driver.with(move |it| it.admit(request, trace)).await?;
        let is_answer = |launch: &internal::Launch| {
            launch.state() != LaunchState::Submitting || !launch.message.is_empty()
        };
        let _ = timeout(SUBMIT_PATIENCE, launch.wait_for(is_answer)).await;
        let launch = launch.borrow().clone();
        match launch.state() {
            LaunchState::Submitting if launch.message.is_empty() => {
                Err(Status::unavailable("Slurm has not taken it yet"))
            }
            LaunchState::Submitting => Err(Status::unavailable(launch.message)),
            _ => Ok(Response::new(internal::SubmitResponse {
                launch: Some(launch),
            })),
        }
    }

    async fn check(
        &self,
        request: Request<internal::CheckRequest>,
    ) -> Answer<internal::CheckResponse> {
        let request = self.authorize(request)?;
        let launch = request.launch.unwrap_or_default();
        check(&launch)?;
        let refusal = self
            .checker
            .refusal(&self.driver, request.pool, launch, request.starts_later)
            .await;
        let refusal = refusal.unwrap_or_default();
        Ok(Response::new(internal::CheckResponse { refusal }))
    }

    async fn release(
        &self,
        request: Request<internal::ReleaseRequest>,
    ) -> Answer<internal::ReleaseResponse> {
        let name = self.authorize(request)?.name;
        self.order(move |ledger| ledger.release(&name)).await?;
        Ok(Response::new(internal::ReleaseResponse {}))
    }

    async fn stop(
        &self,
        request: Request<internal::StopRequest>,
    ) -> Answer<internal::StopResponse> {
        let request = self.authorize(request)?;
        self.order(move |ledger| ledger.stop(&request.uid, request.grace_seconds))
            .await?;
        Ok(Response::new(internal::StopResponse {}))
    }

    async fn acknowledge(
        &self,
        request: Request<internal::AcknowledgeRequest>,
    ) -> Answer<internal::AcknowledgeResponse> {
        let name = self.authorize(request)?.name;
        let acknowledge = move |ledger: &mut Ledger| ledger.acknowledge(&name);
        self.driver.with(acknowledge).await?;
        Ok(Response::new(internal::AcknowledgeResponse {}))
    }

    async fn remove(
        &self,
        request: Request<internal::RemoveRequest>,
    ) -> Answer<internal::RemoveResponse> {
        let uid = self.authorize(request)?.uid;
        self.order(move |ledger| ledger.remove(&uid)).await?;
        Ok(Response::new(internal::RemoveResponse {}))
    }

    async fn logs(&self, request: Request<internal::LogsRequest>) -> Answer<Self::LogsStream> {
        let request = self.authorize(request)?;
        let (uid, driver) = (request.uid.clone(), Arc::clone(&self.driver));
        let known = driver.with(move |ledger| ledger.is_live(&uid)).await;
        known.ok_or_else(|| Status::not_found("no logs are kept for that pod"))?;
        Ok(self.stream(|to| async move {
            let sent = logs::send(&driver, request, &to).await;
            sent.map_err(|error| match error.kind() {
                ErrorKind::InvalidInput => Status::invalid_argument(format!("container: {error}")),
                _ => Status::unavailable(format!("cannot read the log: {error}")),
            })
        }))
    }
}
