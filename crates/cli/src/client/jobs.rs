//! Finds and lists jobs.

use sluice_proto::v1::{self, explain_job_request, get_job_request};
use tonic::Code;

use super::{Client, Failure};
use crate::names;

impl Client {
    /// Tries `job` as a name and then, if no job has that name, as an id in any namespace.
    pub(crate) async fn by_name_or_id<R>(
        job: &str,
        by_name: impl Future<Output = Result<R, Failure>>,
        by_id: impl AsyncFnOnce(i64) -> Result<R, Failure>,
    ) -> Result<R, Failure> {
        match (by_name.await, job.parse()) {
            (Err(failure), Ok(id @ 1..))
                if matches!(failure.code, Code::NotFound | Code::PermissionDenied) =>
            {
                by_id(id).await
            }
            (by_name, _) => by_name,
        }
    }

    pub(crate) async fn find_job(
        &self,
        namespace: &str,
        job: &str,
        view: v1::JobView,
    ) -> Result<v1::Job, Failure> {
        let by_name = self.get_job(namespace, get_job_request::Job::Name(job.into()), view);
        let found = Self::by_name_or_id(job, by_name, async |id| self.job_by_id(id, view).await);
        match found.await {
            Err(failure) if failure.code == Code::NotFound => {
                Err(self.perhaps_array(namespace, job).await.unwrap_or(failure))
            }
            found => found,
        }
    }

    /// The first job with these labels. A listing that fails has none.
    pub(crate) async fn first_job(&self, namespace: &str, selector: &str) -> Option<v1::Job> {
        let request = v1::ListJobsRequest {
            namespace: namespace.into(),
            label_selector: selector.into(),
            page_size: 1,
            ..Default::default()
        };
        let call = self.call(request, async |mut to, it| to.list_jobs(it).await);
        call.await.ok()?.jobs.pop()
    }

    async fn perhaps_array(&self, namespace: &str, name: &str) -> Option<Failure> {
        let selector = names::array_selector(name)?;
        let first = self.first_job(namespace, &selector).await?.name;
        let message = format!(
            "{name} is an array. Name one of its jobs, such as {first}: `sluice get jobs {name}` \
             lists them"
        );
        Some(Failure::plain(Code::NotFound, message))
    }

    pub(crate) async fn job_by_id(&self, id: i64, view: v1::JobView) -> Result<v1::Job, Failure> {
        self.get_job("", get_job_request::Job::Id(id), view).await
    }

    async fn get_job(
        &self,
        namespace: &str,
        job: get_job_request::Job,
        view: v1::JobView,
    ) -> Result<v1::Job, Failure> {
        let request = v1::GetJobRequest {
            namespace: namespace.into(),
            job: Some(job),
            view: view.into(),
        };
        self.call(request, async |mut to, it| to.get_job(it).await)
            .await
    }

    pub(crate) async fn explain_job(
        &self,
        job: &v1::Job,
    ) -> Result<v1::ExplainJobResponse, Failure> {
        let request = v1::ExplainJobRequest {
            namespace: job.namespace.clone(),
            job: Some(explain_job_request::Job::Id(job.id)),
        };
        self.call(request, async |mut to, it| to.explain_job(it).await)
            .await
    }

    /// Every page, as one response with the first page's `read_time` and `watch_token`.
    pub(crate) async fn list_jobs(
        &self,
        mut request: v1::ListJobsRequest,
    ) -> Result<v1::ListJobsResponse, Failure> {
        request.page_size = i32::MAX;
        let page = async |it| {
            self.call(it, async |mut to, it| to.list_jobs(it).await)
                .await
        };
        let mut all = page(request.clone()).await?;
        while !all.next_page_token.is_empty() {
            request.page_token = all.next_page_token;
            let next = page(request.clone()).await?;
            all.jobs.extend(next.jobs);
            all.unreachable.extend(next.unreachable);
            all.next_page_token = next.next_page_token;
        }
        for cluster in std::collections::BTreeSet::from_iter(&all.unreachable) {
            crate::terminal::warn(&format!(
                "the cluster {cluster} cannot be reached, so work that was applied to it is left out"
            ));
        }
        Ok(all)
    }
}
