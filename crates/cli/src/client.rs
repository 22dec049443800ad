//! Calls the public API with the address and credentials in the environment.

use std::{env, fmt, fs, time::Duration};

use anyhow::{Context, anyhow};
use sluice_proto::v1::{self, get_job_request, queue_client::QueueClient};
use tonic::{
    Code, Request, Status,
    metadata::AsciiMetadataValue,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const LARGEST_RESPONSE: usize = 16 << 20;
const SOURCE_ENV: &str = "after `sluice up --dir D`, run `source D/env`";

pub(crate) struct Client {
    queue: QueueClient<Channel>,
    address: String,
    authorization: AsciiMetadataValue,
}

impl Client {
    /// Connects at the first call. Needs an async runtime.
    pub(crate) fn from_env() -> anyhow::Result<Self> {
        let address = variable("SLUICE_ADDR", "the queue's host:port")?;
        let token = variable("SLUICE_TOKEN", "a Kubernetes token")?;
        let ca = variable(
            "SLUICE_CA",
            "the PEM file of the authority that signed the queue's certificate",
        )?;

        let mut authorization = AsciiMetadataValue::try_from(format!("Bearer {token}"))
            .map_err(|_| anyhow!("SLUICE_TOKEN must be one line of plain text"))?;
        authorization.set_sensitive(true);
        let pem =
            fs::read(&ca).with_context(|| format!("cannot read {ca:?}, which SLUICE_CA names"))?;
        let endpoint = Endpoint::from_shared(format!("https://{address}"))
            .ok()
            .filter(|_| !address.contains('/'))
            .with_context(|| format!("SLUICE_ADDR must be host:port, not {address:?}"))?
            .tls_config(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)))
            .with_context(|| format!("cannot set up TLS to {address:?} with SLUICE_CA, {ca:?}"))?
            .connect_timeout(CONNECT_TIMEOUT);
        Ok(Self {
            queue: QueueClient::new(endpoint.connect_lazy())
                .max_decoding_message_size(LARGEST_RESPONSE),
            address,
            authorization,
        })
    }

    /// `job` is a name in `namespace` or, if no job there has that name, an id in any namespace.
    pub(crate) async fn find_job(
        &self,
        namespace: &str,
        job: &str,
        view: v1::JobView,
    ) -> Result<v1::Job, Failure> {
        let by_name = self
            .get_job(namespace, get_job_request::Job::Name(job.into()), view)
            .await;
        match (by_name, job.parse()) {
            (Err(failure), Ok(id))
                if matches!(failure.code, Code::NotFound | Code::PermissionDenied) =>
            {
                self.job_by_id(id, view).await
            }
            (by_name, _) => by_name,
        }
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
        let request = self.request(v1::GetJobRequest {
            namespace: namespace.into(),
            job: Some(job),
            view: view.into(),
        });
        self.finish(self.queue.clone().get_job(request)).await
    }

    /// Every page, as one response with the first page's `read_time`.
    pub(crate) async fn list_jobs(
        &self,
        mut request: v1::ListJobsRequest,
    ) -> Result<v1::ListJobsResponse, Failure> {
        request.page_size = i32::MAX;
        let mut all = v1::ListJobsResponse::default();
        loop {
            let call = self.request(request.clone());
            let page = self.finish(self.queue.clone().list_jobs(call)).await?;
            all.jobs.extend(page.jobs);
            all.read_time = all.read_time.or(page.read_time);
            if page.next_page_token.is_empty() {
                return Ok(all);
            }
            request.page_token = page.next_page_token;
        }
    }

    pub(crate) async fn read_logs(
        &self,
        request: v1::ReadLogsRequest,
    ) -> Result<tonic::Streaming<v1::ReadLogsResponse>, Failure> {
        let request = self.request(request);
        self.finish(self.queue.clone().read_logs(request)).await
    }

    /// Makes any one call.
    pub(crate) async fn call<T, R>(
        &self,
        message: T,
        method: impl AsyncFnOnce(QueueClient<Channel>, Request<T>) -> Result<tonic::Response<R>, Status>,
    ) -> Result<R, Failure> {
        self.finish(method(self.queue.clone(), self.request(message)))
            .await
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request
            .metadata_mut()
            .insert("authorization", self.authorization.clone());
        request
    }

    async fn finish<T>(
        &self,
        call: impl Future<Output = Result<tonic::Response<T>, Status>>,
    ) -> Result<T, Failure> {
        let late = || {
            Status::deadline_exceeded(format!(
                "{} did not answer in {CALL_TIMEOUT:?}",
                self.address
            ))
        };
        let outcome = tokio::time::timeout(CALL_TIMEOUT, call).await;
        let outcome = outcome.unwrap_or_else(|_| Err(late()));
        outcome
            .map(tonic::Response::into_inner)
            .map_err(|status| self.explain(&status))
    }

    pub(crate) fn explain(&self, status: &Status) -> Failure {
        let (code, said) = (status.code(), status.message());
        // Only a status that was made on this side, by a failed connection, has a source.
        let causes =
            std::iter::successors(std::error::Error::source(status), |error| error.source());
        if let Some(cause) = causes.last() {
            let message = format!(
                "cannot reach the queue at {}: {cause}. Check that Sluice is running, and that \
                 SLUICE_ADDR and SLUICE_CA are current: {SOURCE_ENV}",
                self.address
            );
            return Failure {
                code: Code::Unavailable,
                message,
            };
        }
        let message = match code {
            Code::Unauthenticated => {
                format!("{said}. Put a current one in SLUICE_TOKEN: {SOURCE_ENV}")
            }
            Code::PermissionDenied if said.contains("namespace") => {
                format!("{said}. Choose a namespace with -n, or ask for that right")
            }
            Code::NotFound if said.starts_with("no job") => {
                format!("{said}. `sluice get jobs -A` lists the jobs of all namespaces")
            }
            Code::Unimplemented => format!(
                "{} does not serve this call. Check that SLUICE_ADDR names the queue, and that it is up to date",
                self.address
            ),
            _ => said.to_owned(),
        };
        Failure { code, message }
    }
}

fn variable(name: &str, meaning: &str) -> anyhow::Result<String> {
    let value = env::var(name).unwrap_or_default().trim().to_owned();
    anyhow::ensure!(
        !value.is_empty(),
        "{name} is not set. Set it to {meaning}: {SOURCE_ENV}"
    );
    Ok(value)
}

/// A failed call, worded with what to do next.
#[derive(Debug)]
pub(crate) struct Failure {
    code: Code,
    message: String,
}

impl Failure {
    pub(crate) fn is_worth_retrying(&self) -> bool {
        matches!(
            self.code,
            Code::Unavailable | Code::DeadlineExceeded | Code::ResourceExhausted
        )
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.message))
    }
}

impl std::error::Error for Failure {}

/// Text from the server, without what could drive a terminal or reorder a line.
pub(crate) fn printable(text: &str) -> String {
    text.replace(is_unprintable, " ")
}

pub(crate) fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
