//! The public API, `sluice.v1.Queue`. It reads only the `dashboard` views.

mod access;
mod filter;
mod jobs;

use sluice_proto::v1::{
    GetJobRequest, Job, JobView, ListJobsRequest, ListJobsResponse, get_job_request,
    queue_server::{self, QueueServer},
};
use sqlx::PgPool;
use tonic::{Request, Response, Status, service::Routes, transport::Channel};

use self::{
    access::{Access, Token, Verb},
    filter::{Filter, Page},
};

/// Adds the public service and reflection. `controller` is asked who callers are and what they may do.
pub(crate) fn add_routes(
    routes: Routes,
    db: PgPool,
    controller: Channel,
) -> anyhow::Result<Routes> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(sluice_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .with_service_name(queue_server::SERVICE_NAME)
            .with_service_name(tonic_health::pb::health_server::SERVICE_NAME)
    };
    let access = Access::new(controller);
    Ok(routes
        .add_service(QueueServer::new(Api { db, access }))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?))
}

struct Api {
    db: PgPool,
    access: Access,
}

#[tonic::async_trait]
impl queue_server::Queue for Api {
    async fn get_job(&self, request: Request<GetJobRequest>) -> Result<Response<Job>, Status> {
        let token = Token::of(&request)?;
        let request = request.into_inner();
        let namespace = filter::namespace(&request.namespace)?;
        let view = view(request.view, JobView::Full)?;
        let job = match (request.job, namespace) {
            (Some(get_job_request::Job::Id(id)), _) => {
                self.job_by_id(&token, namespace, id).await?
            }
            (Some(get_job_request::Job::Name(name)), Some(namespace)) => {
                self.job_by_name(&token, namespace, &name).await?
            }
            (Some(get_job_request::Job::Name(_)), None) => {
                return Err(Status::invalid_argument("namespace: is required with name"));
            }
            (None, _) => return Err(Status::invalid_argument("job: give an id or a name")),
        };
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
}

impl Api {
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
