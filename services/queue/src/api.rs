//! The public API, `sluice.v1.Queue`.
//!
//! Each group of calls has a handler, which checks the request and the caller's rights, and leaves
//! the database to its part of [`store::Callers`].

mod access;
mod assignments;
mod cancel;
mod controllers;
mod controls;
mod errors;
mod explain;
mod filter;
mod fleet;
mod logs;
mod memo;
mod names;
mod queues;
mod reading;
mod reservations;
mod selector;
mod submit;
pub mod testing;
mod watch;

use std::sync::Arc;

use sluice_proto::v1::{
    self, Job,
    extend_job_request::Extension,
    queue_server::{self, QueueServer},
};
use sluice_runtime::Channel;
use tonic::{Request, Response, Status, service::Routes};

use self::{
    access::{Access, Token},
    controllers::Controllers,
    controls::{Control, Controls},
    errors::missing,
    explain::Explainer,
    filter::span,
    fleet::Fleet,
    logs::Logs,
    queues::Queues,
    reading::{Reader, Which},
    reservations::Reservations,
    submit::Submissions,
    watch::Watches,
};
use crate::store;

const MOST_REQUEST_BYTES: usize = 16 << 20;

/// Adds the public service and reflection. `controller` is asked who callers are and what they may do.
pub(crate) fn add_routes(
    routes: Routes,
    store: store::Callers,
    controller: Channel,
    config: &crate::Config,
    context: &sluice_runtime::Context,
) -> anyhow::Result<Routes> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(sluice_proto::PUBLIC_DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
            .with_service_name(queue_server::SERVICE_NAME)
            .with_service_name(tonic_health::pb::health_server::SERVICE_NAME)
    };
    let controllers = Arc::new(Controllers::new(
        store.fleet.clone(),
        context.clone(),
        config.home_cluster.clone(),
        controller,
    ));
    let access = Arc::new(Access::new(controllers.clone(), config.calls_per_second));
    let reader = Reader {
        access: access.clone(),
        jobs: store.jobs,
    };
    let api = Api {
        controls: Controls {
            reader: reader.clone(),
            controllers: controllers.clone(),
            store: store.controls,
        },
        explainer: Explainer {
            reader: reader.clone(),
            store: store.explanations,
        },
        fleet: Fleet {
            access: access.clone(),
            store: store.fleet,
        },
        logs: Logs {
            reader: reader.clone(),
            controllers: controllers.clone(),
        },
        queues: Queues {
            access: access.clone(),
            store: store.queues,
        },
        reservations: Reservations {
            access: access.clone(),
            store: store.reservations,
            home_cluster: config.home_cluster.clone(),
        },
        submissions: Submissions::new(
            access,
            controllers,
            store.admission,
            store.intake,
            store.dry_runs,
            config,
        ),
        watches: Watches::new(
            reader.clone(),
            store.log,
            config.retention,
            context.shutdown().clone(),
        ),
        reader,
    };
    Ok(routes
        .add_service(QueueServer::new(api).max_decoding_message_size(MOST_REQUEST_BYTES))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?))
}

struct Api {
    controls: Controls,
    explainer: Explainer,
    fleet: Fleet,
    logs: Logs,
    queues: Queues,
    reader: Reader,
    reservations: Reservations,
    submissions: Submissions,
    watches: Watches,
}

#[tonic::async_trait]
impl queue_server::Queue for Api {
    type ReadLogsStream = logs::Output;
    type WatchJobsStream = watch::Events;

    async fn read_logs(&self, request: Request<v1::ReadLogsRequest>) -> Reply<logs::Output> {
        let (token, request) = open(request)?;
        reply(self.logs.read(&token, request)).await
    }

    async fn get_job(&self, request: Request<v1::GetJobRequest>) -> Reply<Job> {
        let (token, request) = open(request)?;
        reply(self.reader.get(&token, request)).await
    }

    async fn list_jobs(
        &self,
        request: Request<v1::ListJobsRequest>,
    ) -> Reply<v1::ListJobsResponse> {
        let (token, request) = open(request)?;
        reply(self.reader.list(&token, request, self.watches.token())).await
    }

    async fn submit_job(
        &self,
        request: Request<v1::SubmitJobRequest>,
    ) -> Reply<v1::SubmitJobResponse> {
        let (token, request) = open(request)?;
        reply(self.submissions.submit_one(&token, request)).await
    }

    async fn batch_submit_jobs(
        &self,
        request: Request<v1::BatchSubmitJobsRequest>,
    ) -> Reply<v1::BatchSubmitJobsResponse> {
        let (token, request) = open(request)?;
        reply(self.submissions.submit_batch(&token, request)).await
    }

    async fn watch_jobs(&self, request: Request<v1::WatchJobsRequest>) -> Reply<watch::Events> {
        let (token, request) = open(request)?;
        reply(self.watches.watch(&token, request)).await
    }

    async fn explain_job(
        &self,
        request: Request<v1::ExplainJobRequest>,
    ) -> Reply<v1::ExplainJobResponse> {
        let (token, request) = open(request)?;
        reply(self.explainer.explain(&token, request)).await
    }

    async fn cancel_job(&self, request: Request<v1::CancelJobRequest>) -> Reply<Job> {
        let (token, request) = open(request)?;
        reply(self.controls.cancel_one(&token, request)).await
    }

    async fn cancel_jobs(
        &self,
        request: Request<v1::CancelJobsRequest>,
    ) -> Reply<v1::CancelJobsResponse> {
        let (token, request) = open(request)?;
        reply(self.controls.cancel_many(&token, request)).await
    }

    async fn list_pools(
        &self,
        request: Request<v1::ListPoolsRequest>,
    ) -> Reply<v1::ListPoolsResponse> {
        let (token, request) = open(request)?;
        reply(self.fleet.pools(&token, request)).await
    }

    async fn list_nodes(
        &self,
        request: Request<v1::ListNodesRequest>,
    ) -> Reply<v1::ListNodesResponse> {
        let (token, request) = open(request)?;
        reply(self.fleet.nodes(&token, request)).await
    }

    async fn hold_job(&self, request: Request<v1::HoldJobRequest>) -> Reply<Job> {
        let (token, request) = open(request)?;
        let job = request.job.map(Which::from);
        reply(
            self.controls
                .apply(&token, &request.namespace, job, Control::Hold),
        )
        .await
    }

    async fn release_job(&self, request: Request<v1::ReleaseJobRequest>) -> Reply<Job> {
        let (token, request) = open(request)?;
        let job = request.job.map(Which::from);
        reply(
            self.controls
                .apply(&token, &request.namespace, job, Control::Release),
        )
        .await
    }

    async fn requeue_job(&self, request: Request<v1::RequeueJobRequest>) -> Reply<Job> {
        let (token, request) = open(request)?;
        let attempt = Some(request.attempt).filter(|&attempt| attempt != 0);
        let control = Control::Requeue { attempt };
        let job = request.job.map(Which::from);
        reply(
            self.controls
                .apply(&token, &request.namespace, job, control),
        )
        .await
    }

    async fn set_job_priority(&self, request: Request<v1::SetJobPriorityRequest>) -> Reply<Job> {
        let (token, request) = open(request)?;
        let control = Control::SetPriority(request.priority.ok_or_else(|| missing("priority"))?);
        let job = request.job.map(Which::from);
        reply(
            self.controls
                .apply(&token, &request.namespace, job, control),
        )
        .await
    }

    async fn extend_job(&self, request: Request<v1::ExtendJobRequest>) -> Reply<Job> {
        let (token, request) = open(request)?;
        let control = match request.extension.ok_or_else(|| missing("extension"))? {
            Extension::TimeLimit(limit) => Control::ExtendTo(span("time_limit", limit)?),
            Extension::ExtraTime(more) => Control::ExtendBy(span("extra_time", more)?),
        };
        let job = request.job.map(Which::from);
        reply(
            self.controls
                .apply(&token, &request.namespace, job, control),
        )
        .await
    }

    async fn get_queue(&self, request: Request<v1::GetQueueRequest>) -> Reply<v1::QueueInfo> {
        let (token, request) = open(request)?;
        reply(self.queues.get(&token, &request.name)).await
    }

    async fn list_queues(
        &self,
        request: Request<v1::ListQueuesRequest>,
    ) -> Reply<v1::ListQueuesResponse> {
        let (token, request) = open(request)?;
        reply(self.queues.list(&token, &request)).await
    }

    async fn pause_queue(&self, request: Request<v1::PauseQueueRequest>) -> Reply<v1::QueueInfo> {
        let (token, request) = open(request)?;
        reply(self.queues.set_paused(&token, &request.name, true)).await
    }

    async fn resume_queue(&self, request: Request<v1::ResumeQueueRequest>) -> Reply<v1::QueueInfo> {
        let (token, request) = open(request)?;
        reply(self.queues.set_paused(&token, &request.name, false)).await
    }

    async fn create_node_reservation(
        &self,
        request: Request<v1::CreateNodeReservationRequest>,
    ) -> Reply<v1::NodeReservation> {
        let (token, request) = open(request)?;
        let asked = request.node_reservation;
        let asked = asked.ok_or_else(|| missing("node_reservation"))?;
        reply(self.reservations.create(&token, &asked)).await
    }

    async fn get_node_reservation(
        &self,
        request: Request<v1::GetNodeReservationRequest>,
    ) -> Reply<v1::NodeReservation> {
        let (token, request) = open(request)?;
        reply(self.reservations.get(&token, &request.name)).await
    }

    async fn list_node_reservations(
        &self,
        request: Request<v1::ListNodeReservationsRequest>,
    ) -> Reply<v1::ListNodeReservationsResponse> {
        let (token, request) = open(request)?;
        reply(self.reservations.list(&token, &request)).await
    }

    async fn delete_node_reservation(
        &self,
        request: Request<v1::DeleteNodeReservationRequest>,
    ) -> Reply<()> {
        let (token, request) = open(request)?;
        reply(self.reservations.delete(&token, &request.name)).await
    }
}

type Reply<T> = Result<Response<T>, Status>;

fn open<T>(request: Request<T>) -> Result<(Token, T), Status> {
    Ok((Token::of(&request)?, request.into_inner()))
}

async fn reply<T>(outcome: impl Future<Output = Result<T, Status>>) -> Reply<T> {
    outcome.await.map(Response::new)
}
