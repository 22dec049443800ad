//! Requests about the pods or Jobs of one namespace. kube's own helpers log the bodies of refusals,
//! which may quote `env` values, and cannot ask for strict validation.

use std::time::Duration;

use http::{HeaderValue, header};
use k8s_openapi::{
    api::{batch::v1::Job, core::v1::Pod},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{
    Client, Resource,
    api::{GetParams, ListParams},
    core::{Request, Status},
};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::Value;
use sluice_model::WorkloadKind;

use super::refusal::Refusal;
use crate::kubernetes::explain;

/// Longer than one admission webhook may take, so that a creation is seldom given up and then lands.
const TIMEOUT: Duration = Duration::from_secs(35);

#[derive(Deserialize)]
struct Described {
    metadata: ObjectMeta,
}

#[derive(Deserialize)]
struct Listing {
    items: Option<Vec<Described>>,
}

pub(super) struct Endpoint<'a> {
    client: &'a Client,
    path: String,
    authorization: Option<&'a HeaderValue>,
}

fn passing(error: impl ToString) -> Refusal {
    Refusal::Passing(error.to_string())
}

impl<'a> Endpoint<'a> {
    pub(super) fn new(client: &'a Client, kind: WorkloadKind, namespace: &str) -> Self {
        Self {
            client,
            path: match kind {
                WorkloadKind::Suspendable => Job::url_path(&(), Some(namespace)),
                _ => Pod::url_path(&(), Some(namespace)),
            },
            authorization: None,
        }
    }

    /// For a client that has no credentials of its own.
    pub(super) fn authorized_by(mut self, authorization: &'a HeaderValue) -> Self {
        self.authorization = Some(authorization);
        self
    }

    pub(super) async fn create(&self, object: &Value) -> Result<(), Refusal> {
        self.post::<IgnoredAny>("", object).await.map(drop)
    }

    /// Returns what admission makes of it.
    pub(super) async fn dry_run(&self, object: &Value) -> Result<Value, Refusal> {
        self.post("&dryRun=All", object).await
    }

    /// Absent if there is no such object.
    pub(super) async fn get(&self, name: &str) -> Result<Option<ObjectMeta>, Refusal> {
        let request = Request::new(&self.path).get_metadata(name, &GetParams::default());
        match self.send::<Described>(request.map_err(passing)?).await? {
            Ok(object) => Ok(Some(object.metadata)),
            Err(status) if status.code == 404 => Ok(None),
            Err(status) => Err(passing(status.message)),
        }
    }

    pub(super) async fn labelled(&self, selector: &str) -> Result<Vec<ObjectMeta>, Refusal> {
        let params = ListParams::default().labels(selector);
        let request = Request::new(&self.path).list_metadata(&params);
        let listing = self.send::<Listing>(request.map_err(passing)?).await?;
        let items = listing.map_err(|status| passing(status.message))?.items;
        Ok(items.into_iter().flatten().map(|it| it.metadata).collect())
    }

    async fn post<T: DeserializeOwned>(&self, query: &str, object: &Value) -> Result<T, Refusal> {
        let request = http::Request::post(format!("{}?fieldValidation=Strict{query}", self.path))
            .header(header::CONTENT_TYPE, "application/json")
            .body(object.to_string().into_bytes());
        let answer = self.send(request.map_err(passing)?).await?;
        answer.map_err(|status| Refusal::of(&status))
    }

    /// The outer error is for an answer that did not come, or is not the API server's.
    async fn send<T: DeserializeOwned>(
        &self,
        mut request: http::Request<Vec<u8>>,
    ) -> Result<Result<T, Box<Status>>, Refusal> {
        if let Some(authorization) = self.authorization {
            let headers = request.headers_mut();
            headers.insert(header::AUTHORIZATION, authorization.clone());
        }
        let exchange = async {
            let response = self.client.send(request.map(Into::into)).await?;
            let code = response.status();
            kube::Result::Ok((code, response.into_body().collect_bytes().await?))
        };
        let answer = tokio::time::timeout(TIMEOUT, exchange).await;
        let answer = answer.map_err(|_| passing("the API server did not answer in time"))?;
        let (code, body) = answer.map_err(|error| passing(explain(&error)))?;
        let answer = match code.is_success() {
            true => serde_json::from_slice(&body).map(Ok),
            false => serde_json::from_slice(&body)
                .map(|status: Status| Err(status.with_code(code.as_u16()).boxed())),
        };
        answer.map_err(|_| passing(format!("cannot read the API server's answer ({code})")))
    }
}
