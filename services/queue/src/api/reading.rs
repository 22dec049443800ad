//! Getting and listing jobs, as far as the caller may see them.

use std::sync::Arc;

use prost::Message;
use sluice_proto::v1::{self, GetJobRequest, Job, JobView, ListJobsRequest, ListJobsResponse};
use tonic::Status;

use super::{
    access::{Access, Token, Verb},
    assignments,
    errors::{invalid, no_such_job},
    filter::{self, Filter, Page},
    names,
};
use crate::store;

/// The size of a page before assignments, which take most of the 4 MiB that clients accept by default.
const PAGE_BYTES: usize = 1 << 20;

/// How a request names a job.
pub(super) enum Which {
    Id(i64),
    Name(String),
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
    cancel_job_request,
    explain_job_request,
    hold_job_request,
    release_job_request,
    requeue_job_request,
    set_job_priority_request,
    extend_job_request
);

/// Finds the jobs that a caller may see. Every handler of a call that names a job has one.
#[derive(Clone)]
pub(super) struct Reader {
    pub(super) access: Arc<Access>,
    pub(super) jobs: store::Jobs,
}

impl Reader {
    pub(super) async fn get(&self, token: &Token, request: GetJobRequest) -> Result<Job, Status> {
        let namespace = filter::namespace(&request.namespace)?;
        let view = view(request.view, JobView::Full)?;
        let job = request.job.map(Which::from);
        let job = self.find(token, namespace, job).await?;
        let mut jobs = [job];
        if view == JobView::Full {
            assignments::add(&self.jobs, &mut jobs).await?;
        }
        let [job] = jobs;
        Ok(job)
    }

    pub(super) async fn list(
        &self,
        token: &Token,
        request: ListJobsRequest,
        watch_token: impl Future<Output = Result<String, Status>>,
    ) -> Result<ListJobsResponse, Status> {
        let filter = Filter::of(&request)?;
        let page = Page::of(&request, &filter)?;
        let view = view(request.view, JobView::Basic)?;
        self.access
            .require(token, Verb::List, filter.jobs.namespace)
            .await?;

        let read_time = std::time::SystemTime::now();
        let watch_token = watch_token.await?;
        // One job beyond the page tells whether another page follows.
        let mut jobs = self
            .jobs
            .list(&filter.jobs, page.after, page.size + 1)
            .await?;
        let found = jobs.len();
        jobs.truncate(page.size.into());
        jobs.truncate(names::fitting(
            jobs.iter().map(Message::encoded_len),
            PAGE_BYTES,
        ));
        if view == JobView::Full {
            let filled = assignments::add(&self.jobs, &mut jobs).await?;
            jobs.truncate(filled);
        }
        let last = jobs.last().filter(|_| jobs.len() < found);
        let next_page_token = last
            .map(|job| filter.page_token(job.id))
            .unwrap_or_default();
        let (mut visible, mut unreachable) = (Vec::with_capacity(jobs.len()), Vec::new());
        for job in jobs {
            if !job.from_api && unreachable.contains(&job.cluster) {
                continue;
            }
            match self.access.allows_for(&job, token, Verb::List).await {
                Ok(is_allowed) => visible.extend(is_allowed.then_some(job)),
                Err(_) => unreachable.push(job.cluster),
            }
        }
        Ok(ListJobsResponse {
            watch_token,
            next_page_token,
            jobs: visible,
            unreachable,
            read_time: Some(read_time.into()),
        })
    }

    pub(super) async fn find(
        &self,
        token: &Token,
        namespace: Option<&str>,
        job: Option<Which>,
    ) -> Result<Job, Status> {
        match (job, namespace) {
            (Some(Which::Id(id)), _) => self.job_by_id(Verb::Get, token, namespace, id).await,
            (Some(Which::Name(name)), Some(namespace)) => {
                self.job_by_name(token, namespace, &name).await
            }
            (Some(Which::Name(_)), None) => Err(invalid("namespace", "is required with name")),
            (None, _) => Err(invalid("job", "give an id or a name")),
        }
    }

    /// Without a namespace, a job that the caller may not `verb` is not found.
    pub(super) async fn job_by_id(
        &self,
        verb: Verb,
        token: &Token,
        namespace: Option<&str>,
        id: i64,
    ) -> Result<Job, Status> {
        let job = self.job_as_home_allows(verb, token, namespace, id).await?;
        match self.access.allows_for(&job, token, verb).await? {
            true => Ok(job),
            false => Err(no_such_job(id)),
        }
    }

    async fn job_as_home_allows(
        &self,
        verb: Verb,
        token: &Token,
        namespace: Option<&str>,
        id: i64,
    ) -> Result<Job, Status> {
        let not_found = || no_such_job(id);
        if let Some(namespace) = namespace {
            self.access.require(token, verb, Some(namespace)).await?;
            let job = self.jobs.by_id(id).await?;
            return job
                .filter(|job| job.namespace == namespace)
                .ok_or_else(not_found);
        }
        // Asking about all namespaces first keeps callers without a good token from the database.
        let sees_all = self.access.allows(token, verb, None).await?;
        let job = self.jobs.by_id(id).await?.ok_or_else(not_found)?;
        if sees_all
            || self
                .access
                .allows(token, verb, Some(&job.namespace))
                .await?
        {
            Ok(job)
        } else {
            Err(not_found())
        }
    }

    async fn job_by_name(&self, token: &Token, namespace: &str, name: &str) -> Result<Job, Status> {
        let name = filter::name("name", name)?;
        let name = name.ok_or_else(|| invalid("name", "must not be empty"))?;
        self.access
            .require(token, Verb::Get, Some(namespace))
            .await?;
        let mut job = self.jobs.newest_named(namespace, name).await?;
        if let Some(found) = &job
            && !self.access.allows_for(found, token, Verb::Get).await?
        {
            job = None;
        }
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
        Err(_) => Err(invalid("view", "must be JOB_VIEW_BASIC or JOB_VIEW_FULL")),
    }
}
