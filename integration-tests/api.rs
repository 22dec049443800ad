//! The gRPC services as their callers see them, and `sluice get jobs`.

mod doors;
mod explain;
mod get;
mod grpcurl;
mod internal;
mod listing;
mod rights;
mod selectors;
mod watch;

use std::fs;

use sluice_proto::v1::{
    GetJobRequest, Job, ListJobsRequest, ListJobsResponse, get_job_request,
    queue_client::QueueClient,
};
use tonic::{
    Request, Status,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use crate::harness::{JobRow, Scope, State};

/// Dials one of the stack's services, with the certificate of another or with none.
fn dial(t: &Scope, service: &str, holder: Option<&str>) -> Channel {
    let private =
        |file: String| fs::read_to_string(t.stack.dir().join("private").join(file)).unwrap();
    let ca = fs::read(t.stack.var("SLUICE_CA")).unwrap();
    let mut tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca));
    if let Some(holder) = holder {
        let (cert, key) = (format!("{holder}.crt"), format!("{holder}.key"));
        tls = tls.identity(Identity::from_pem(private(cert), private(key)));
    }
    let address = format!("https://127.0.0.1:{}", private(format!("{service}.port")));
    Endpoint::from_shared(address)
        .unwrap()
        .user_agent(sluice_runtime::user_agent())
        .unwrap()
        .tls_config(tls)
        .unwrap()
        .connect_lazy()
}

/// A client of the public API.
#[derive(Clone)]
struct Caller {
    channel: Channel,
    token: Option<String>,
}

impl Caller {
    fn new(t: &Scope, token: Option<&str>) -> Self {
        Self {
            channel: dial(t, "queue", None),
            token: token.map(str::to_owned),
        }
    }

    fn administrator(t: &Scope) -> Self {
        Self::new(t, Some(&t.stack.var("SLUICE_TOKEN")))
    }

    fn client(&self) -> QueueClient<InterceptedService<Channel, Self>> {
        QueueClient::with_interceptor(self.channel.clone(), self.clone())
    }

    async fn get(&self, namespace: &str, job: get_job_request::Job) -> Result<Job, Status> {
        let request = GetJobRequest {
            namespace: namespace.into(),
            job: Some(job),
            ..Default::default()
        };
        Ok(self.client().get_job(request).await?.into_inner())
    }

    async fn list(&self, request: ListJobsRequest) -> Result<ListJobsResponse, Status> {
        Ok(self.client().list_jobs(request).await?.into_inner())
    }
}

impl Interceptor for Caller {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = &self.token {
            let header = format!("Bearer {token}").parse().unwrap();
            request.metadata_mut().insert("authorization", header);
        }
        Ok(request)
    }
}

fn jobs_of(namespace: &str) -> ListJobsRequest {
    ListJobsRequest {
        namespace: namespace.into(),
        ..Default::default()
    }
}

/// A job that stays as it is, and needs no node.
async fn held(t: &Scope, name: &str) -> JobRow {
    t.pod(name).key("hold", "true").create().await;
    t.until_state(name, State::New).await
}

/// The token of a new ServiceAccount that may do only `verbs`, which commas separate, to the pods
/// of this namespace.
fn token_that_may(t: &Scope, verbs: &str) -> String {
    let name = &verbs.replace(',', "-");
    let account = format!("--serviceaccount={}:{name}", t.namespace);
    t.kubectl(&["create", "serviceaccount", name]).ok();
    t.kubectl(&["create", "role", name, "--verb", verbs, "--resource=pods"])
        .ok();
    t.kubectl(&["create", "rolebinding", name, "--role", name, &account])
        .ok();
    t.kubectl(&["create", "token", name]).ok().trim().to_owned()
}
