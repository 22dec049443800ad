//! The public API, as a program that submits work would call it.

use std::fs;

use sluice_proto::v1::{self, queue_client::QueueClient, submission::Work};
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};

use super::Scope;

pub(crate) type Api = QueueClient<InterceptedService<Channel, Bearer>>;

#[derive(Clone)]
pub(crate) struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request
            .metadata_mut()
            .insert("authorization", self.0.clone());
        Ok(request)
    }
}

impl Scope {
    /// As the holder of `SLUICE_TOKEN`.
    pub(crate) fn queue_api(&self) -> Api {
        self.queue_api_as(&self.stack.var("SLUICE_TOKEN"))
    }

    pub(crate) fn queue_api_as(&self, token: &str) -> Api {
        let port = fs::read_to_string(self.stack.dir().join("private/queue.port")).unwrap();
        self.dial_queue(port.parse().unwrap(), token)
    }

    /// Of another replica, or a proxy.
    pub(crate) fn queue_api_at(&self, port: u16) -> Api {
        self.dial_queue(port, &self.stack.var("SLUICE_TOKEN"))
    }

    fn dial_queue(&self, port: u16, token: &str) -> Api {
        let ca = Certificate::from_pem(fs::read(self.stack.var("SLUICE_CA")).unwrap());
        let endpoint = Endpoint::from_shared(format!("https://127.0.0.1:{port}")).unwrap();
        let endpoint = endpoint.tls_config(ClientTlsConfig::new().ca_certificate(ca));
        let bearer = Bearer(format!("Bearer {token}").parse().unwrap());
        QueueClient::with_interceptor(endpoint.unwrap().connect_lazy(), bearer)
    }

    pub(crate) fn submission(&self, manifest: String) -> v1::Submission {
        v1::Submission {
            namespace: self.namespace.clone(),
            work: Some(Work::Manifest(manifest)),
            ..Default::default()
        }
    }

    /// Each role is a name, a count and a template.
    pub(crate) fn gang(&self, name: &str, roles: &[(&str, i32, String)]) -> v1::Submission {
        let role = |(name, count, template): &(&str, i32, String)| v1::GangRole {
            name: (*name).into(),
            count: *count,
            template: template.clone(),
        };
        v1::Submission {
            name: name.into(),
            work: Some(Work::Gang(v1::Gang {
                roles: roles.iter().map(role).collect(),
            })),
            ..self.submission(String::new())
        }
    }

    pub(crate) async fn try_submit(
        &self,
        submission: v1::Submission,
    ) -> Result<v1::SubmitJobResponse, Status> {
        let request = v1::SubmitJobRequest {
            submission: Some(submission),
            ..Default::default()
        };
        Ok(self.queue_api().submit_job(request).await?.into_inner())
    }

    /// Returns the job's id.
    pub(crate) async fn submit(&self, manifest: String) -> i64 {
        self.try_submit(self.submission(manifest))
            .await
            .unwrap()
            .job_ids[0]
    }

    pub(crate) async fn cancel(&self, name: &str) -> Result<v1::Job, Status> {
        let request = v1::CancelJobRequest {
            namespace: self.namespace.clone(),
            job: Some(v1::cancel_job_request::Job::Name(name.into())),
        };
        Ok(self.queue_api().cancel_job(request).await?.into_inner())
    }

    /// Waits until the leaders have let go of every job of the namespace.
    pub(crate) async fn until_all_closed(&self) {
        let sql = "select bool_and(closed) from sluice.jobs where namespace = $1";
        let closed = || {
            sqlx::query_scalar::<_, bool>(sql)
                .bind(&self.namespace)
                .fetch_one(&self.database)
        };
        self.eventually("every job to be closed", async || {
            closed().await.unwrap_or(false)
        })
        .await;
    }
}
