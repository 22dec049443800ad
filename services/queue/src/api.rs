//! The public API, `sluice.v1.Queue`.

mod access;
mod audit;
mod controls;
mod filter;
mod jobs;
mod logs;
mod names;
mod queues;
mod reservations;
mod selector;

use std::time::Duration;

use sluice_proto::v1::{
    self, GetJobRequest, Job, JobView, ListJobsRequest, ListJobsResponse, ReadLogsRequest,
    extend_job_request::Extension,
    pod_logs_client::PodLogsClient,
    queue_server::{self, QueueServer},
};
use sqlx::PgPool;
use tonic::{Request, Response, Status, service::Routes, transport::Channel};

use self::{
    access::{Access, Token, Verb},
    controls::{Control, LONGEST, Which},
    filter::{Filter, Page},
};

/// Adds the public service and reflection. `controller` is asked who callers are and what they may do.
pub(crate) fn add_routes(
    routes: Routes,
    db: PgPool,
    controller: Channel,
    home_cluster: String,
) -> anyhow::Result<Routes> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(sluice_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .with_service_name(queue_server::SERVICE_NAME)
            .with_service_name(tonic_health::pb::health_server::SERVICE_NAME)
    };
    let logs = PodLogsClient::new(controller.clone());
    let access = Access::new(controller);
    Ok(routes
        .add_service(QueueServer::new(Api {
            db,
            logs,
            access,
            home_cluster,
        }))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?))
}

struct Api {
    db: PgPool,
    access: Access,
    home_cluster: String,
    logs: PodLogsClient<Channel>,
}

#[tonic::async_trait]
impl queue_server::Queue for Api {
    type ReadLogsStream = logs::Output;

    async fn read_logs(
        &self,
        request: Request<ReadLogsRequest>,
    ) -> Result<Response<logs::Output>, Status> {
        let token = Token::of(&request)?;
        self.logs(&token, request.into_inner())
            .await
            .map(Response::new)
    }

    async fn get_job(&self, request: Request<GetJobRequest>) -> Result<Response<Job>, Status> {
        let token = Token::of(&request)?;
        let request = request.into_inner();
        let namespace = filter::namespace(&request.namespace)?;
        let view = view(request.view, JobView::Full)?;
        let job = request.job.map(Which::from);
        let job = self.find(&token, namespace, job).await?;
        let mut jobs = [job];
        if view == JobView::Full {
            jobs::add_assignments(&self.db, &mut jobs).await?;
        }
        let [job] = jobs;
        Ok(Response::new(job))
    }

    async fn list_jobs(
        &self,
        request: Request<ListJobsRequest>,
    ) -> Result<Response<ListJobsResponse>, Status> {
        let token = Token::of(&request)?;
        let request = request.into_inner();
        let filter = Filter::of(&request)?;
        let page = Page::of(&request, &filter)?;
        let view = view(request.view, JobView::Basic)?;
        self.access
            .require(&token, Verb::List, filter.namespace)
            .await?;

        let read_time = std::time::SystemTime::now();
        // One job beyond the page tells whether another page follows.
        let mut jobs = jobs::list(&self.db, &filter, page.after, page.size + 1).await?;
        let found = jobs.len();
        jobs.truncate(page.size.into());
        if view == JobView::Full {
            let filled = jobs::add_assignments(&self.db, &mut jobs).await?;
            jobs.truncate(filled);
        }
        let last = jobs.last().filter(|_| jobs.len() < found);
        Ok(Response::new(ListJobsResponse {
            next_page_token: last
                .map(|job| filter.page_token(job.id))
                .unwrap_or_default(),
            jobs,
            read_time: Some(read_time.into()),
        }))
    }

    async fn hold_job(&self, request: Request<v1::HoldJobRequest>) -> Reply<Job> {
        let (token, request) = open(request)?;
        let job = request.job.map(Which::from);
        reply(self.control(&token, &request.namespace, job, Control::Hold)).await
    }

    async fn release_job(&self, request: Request<v1::ReleaseJobRequest>) -> Reply<Job> {
        let (token, request) = open(request)?;
        let job = request.job.map(Which::from);
        reply(self.control(&token, &request.namespace, job, Control::Release)).await
    }

    async fn requeue_job(&self, request: Request<v1::RequeueJobRequest>) -> Reply<Job> {
        let (token, request) = open(request)?;
        let attempt = Some(request.attempt).filter(|&attempt| attempt != 0);
        let control = Control::Requeue { attempt };
        let job = request.job.map(Which::from);
        reply(self.control(&token, &request.namespace, job, control)).await
    }

    async fn set_job_priority(&self, request: Request<v1::SetJobPriorityRequest>) -> Reply<Job> {
        let (token, request) = open(request)?;
        let control = Control::SetPriority(request.priority.ok_or_else(|| missing("priority"))?);
        let job = request.job.map(Which::from);
        reply(self.control(&token, &request.namespace, job, control)).await
    }

    async fn extend_job(&self, request: Request<v1::ExtendJobRequest>) -> Reply<Job> {
        let (token, request) = open(request)?;
        let control = match request.extension.ok_or_else(|| missing("extension"))? {
            Extension::TimeLimit(limit) => Control::ExtendTo(span("time_limit", limit)?),
            Extension::ExtraTime(more) => Control::ExtendBy(span("extra_time", more)?),
        };
        let job = request.job.map(Which::from);
        reply(self.control(&token, &request.namespace, job, control)).await
    }

    async fn get_queue(&self, request: Request<v1::GetQueueRequest>) -> Reply<v1::QueueInfo> {
        let (token, request) = open(request)?;
        reply(self.queue(&token, &request.name)).await
    }

    async fn list_queues(
        &self,
        request: Request<v1::ListQueuesRequest>,
    ) -> Reply<v1::ListQueuesResponse> {
        let (token, request) = open(request)?;
        reply(self.queues(&token, &request)).await
    }

    async fn pause_queue(&self, request: Request<v1::PauseQueueRequest>) -> Reply<v1::QueueInfo> {
        let (token, request) = open(request)?;
        reply(self.set_paused(&token, &request.name, true)).await
    }

    async fn resume_queue(&self, request: Request<v1::ResumeQueueRequest>) -> Reply<v1::QueueInfo> {
        let (token, request) = open(request)?;
        reply(self.set_paused(&token, &request.name, false)).await
    }

    async fn create_node_reservation(
        &self,
        request: Request<v1::CreateNodeReservationRequest>,
    ) -> Reply<v1::NodeReservation> {
        let (token, request) = open(request)?;
        let asked = request.node_reservation;
        let asked = asked.ok_or_else(|| missing("node_reservation"))?;
        reply(self.reserve(&token, &asked)).await
    }

    async fn get_node_reservation(
        &self,
        request: Request<v1::GetNodeReservationRequest>,
    ) -> Reply<v1::NodeReservation> {
        let (token, request) = open(request)?;
        reply(self.reservation(&token, &request.name)).await
    }

    async fn list_node_reservations(
        &self,
        request: Request<v1::ListNodeReservationsRequest>,
    ) -> Reply<v1::ListNodeReservationsResponse> {
        let (token, request) = open(request)?;
        reply(self.reservations(&token, &request)).await
    }

    async fn delete_node_reservation(
        &self,
        request: Request<v1::DeleteNodeReservationRequest>,
    ) -> Reply<()> {
        let (token, request) = open(request)?;
        reply(self.unreserve(&token, &request.name)).await
    }
}

type Reply<T> = Result<Response<T>, Status>;

fn open<T>(request: Request<T>) -> Result<(Token, T), Status> {
    Ok((Token::of(&request)?, request.into_inner()))
}

async fn reply<T>(outcome: impl Future<Output = Result<T, Status>>) -> Reply<T> {
    outcome.await.map(Response::new)
}

fn missing(field: &str) -> Status {
    Status::invalid_argument(format!("{field}: is required"))
}

fn span(field: &str, given: prost_types::Duration) -> Result<Duration, Status> {
    let allowed = Duration::from_secs(1)..=LONGEST;
    let span = Duration::try_from(given).ok();
    span.filter(|span| allowed.contains(span)).ok_or_else(|| {
        Status::invalid_argument(format!("{field}: must be from 1 second to 3650 days"))
    })
}

/// Each request has its own type for the same choice.
macro_rules! names_a_job {
    ($($request:ident),*) => {$(
        impl From<v1::$request::Job> for Which {
            fn from(job: v1::$request::Job) -> Self {
                match job {
                    v1::$request::Job::Id(id) => Self::Id(id),
                    v1::$request::Job::Name(name) => Self::Name(name),
                }
            }
        }
    )*};
}

names_a_job!(
    get_job_request,
    hold_job_request,
    release_job_request,
    requeue_job_request,
    set_job_priority_request,
    extend_job_request
);

impl Api {
    async fn find(
        &self,
        token: &Token,
        namespace: Option<&str>,
        job: Option<Which>,
    ) -> Result<Job, Status> {
        match (job, namespace) {
            (Some(Which::Id(id)), _) => self.job_by_id(token, namespace, id).await,
            (Some(Which::Name(name)), Some(namespace)) => {
                self.job_by_name(token, namespace, &name).await
            }
            (Some(Which::Name(_)), None) => {
                Err(Status::invalid_argument("namespace: is required with name"))
            }
            (None, _) => Err(Status::invalid_argument("job: give an id or a name")),
        }
    }

    async fn job_by_id(
        &self,
        token: &Token,
        namespace: Option<&str>,
        id: i64,
    ) -> Result<Job, Status> {
        let not_found = || Status::not_found(format!("no job has the id {id}"));
        if let Some(namespace) = namespace {
            self.access
                .require(token, Verb::Get, Some(namespace))
                .await?;
            let job = jobs::by_id(&self.db, id).await?;
            return job
                .filter(|job| job.namespace == namespace)
                .ok_or_else(not_found);
        }
        // Asking about all namespaces first keeps callers without a good token from the database.
        let sees_all = self.access.allows(token, Verb::Get, None).await?;
        let job = jobs::by_id(&self.db, id).await?.ok_or_else(not_found)?;
        if sees_all
            || self
                .access
                .allows(token, Verb::Get, Some(&job.namespace))
                .await?
        {
            Ok(job)
        } else {
            Err(not_found())
        }
    }

    async fn job_by_name(&self, token: &Token, namespace: &str, name: &str) -> Result<Job, Status> {
        let name = filter::name("name", name)?;
        let name = name.ok_or_else(|| Status::invalid_argument("name: must not be empty"))?;
        self.access
            .require(token, Verb::Get, Some(namespace))
            .await?;
        let job = jobs::newest_named(&self.db, namespace, name).await?;
        job.ok_or_else(|| {
            Status::not_found(format!(
                "no job is named {name:?} in the namespace {namespace}"
            ))
        })
    }
}

fn view(number: i32, default: JobView) -> Result<JobView, Status> {
    match JobView::try_from(number) {
        Ok(JobView::Unspecified) => Ok(default),
        Ok(view) => Ok(view),
        Err(_) => Err(Status::invalid_argument(
            "view: must be JOB_VIEW_BASIC or JOB_VIEW_FULL",
        )),
    }
}
