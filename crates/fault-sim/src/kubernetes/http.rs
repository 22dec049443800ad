//! The API server's HTTP side, through which the controller makes its real requests.

use std::collections::BTreeMap;

use http::{Method, header::CONTENT_TYPE};
use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Binding, Pod},
};
use kube::{
    ResourceExt,
    api::{DeleteParams, DynamicObject, Preconditions},
    client::Body,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{Kind, Kubernetes, Refusal, patch, to_json};
use crate::{
    network::{Link, Lost, Trouble},
    process::spawn,
};

const USER: &str = "system:serviceaccount:sluice-system:sluice-controller";

/// A request, taken apart.
struct Call {
    method: Method,
    namespace: String,
    resource: String,
    /// Empty for a whole collection, as `subresource` is for the object itself.
    name: String,
    subresource: String,
    query: BTreeMap<String, String>,
    content_type: String,
    body: Value,
}

impl Call {
    async fn read(request: http::Request<Body>) -> Self {
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await.unwrap_or_default();
        let prefix = if head.uri.path().starts_with("/api/") {
            3
        } else {
            4
        };
        let mut path = head.uri.path().split('/').skip(prefix).peekable();
        let namespace = path.next_if_eq(&"namespaces").and_then(|_| path.next());
        let mut next = || path.next().unwrap_or_default().to_owned();
        let query = head.uri.query().unwrap_or_default().as_bytes();
        let content_type = head
            .headers
            .get(CONTENT_TYPE)
            .and_then(|it| it.to_str().ok());
        Self {
            namespace: namespace.unwrap_or_default().into(),
            resource: next(),
            name: next(),
            subresource: next(),
            query: form_urlencoded::parse(query).into_owned().collect(),
            content_type: content_type.unwrap_or_default().into(),
            body: serde_json::from_slice(&body).unwrap_or_default(),
            method: head.method,
        }
    }

    fn body<T: DeserializeOwned>(&self) -> Result<T, Refusal> {
        T::deserialize(&self.body).map_err(Refusal::invalid)
    }

    fn delete_params(&self) -> DeleteParams {
        let precondition = |key| self.body["preconditions"][key].as_str().map(Into::into);
        DeleteParams {
            grace_period_seconds: self.body["gracePeriodSeconds"]
                .as_u64()
                .and_then(|it| it.try_into().ok()),
            preconditions: Some(Preconditions {
                uid: precondition("uid"),
                resource_version: precondition("resourceVersion"),
            }),
            ..DeleteParams::default()
        }
    }
}

/// A request that has been sent goes on its way even if its caller then gives up or dies.
pub(crate) fn client(kubernetes: Kubernetes) -> kube::Client {
    let service = tower::service_fn(move |request| {
        let kubernetes = kubernetes.clone();
        async move {
            let (call, (reply, answer)) = (Call::read(request).await, oneshot::channel());
            spawn(async move { drop(reply.send(exchange(&kubernetes, &call).await)) });
            let answer = answer.await.unwrap_or(Err(Lost));
            let (code, body) =
                answer.map_err(|Lost| std::io::Error::from(std::io::ErrorKind::ConnectionReset))?;
            let response = http::Response::builder().status(code);
            (response.body(Body::from(body.to_string().into_bytes())))
                .map_err(std::io::Error::other)
        }
    });
    kube::Client::new(service, "default")
}

async fn exchange(kubernetes: &Kubernetes, call: &Call) -> Result<(u16, Value), Lost> {
    let network = &kubernetes.network;
    network.cross(Link::ApiServer).await?;
    let mut outcome = route(kubernetes, call);
    // As when a proxy misses the answer, and tries again.
    if network.hits(Link::ApiServer, Trouble::Repeat) {
        network.delay().await;
        outcome = route(kubernetes, call);
    }
    let Call {
        method,
        resource,
        name,
        subresource,
        ..
    } = call;
    tracing::debug!(%method, resource, name, subresource, refusal = ?outcome.as_ref().err(), "request");
    network.answer(Link::ApiServer).await?;
    Ok(match outcome {
        Ok(object) => (200, object),
        Err(Refusal {
            code,
            reason,
            message,
        }) => (
            code,
            json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message}),
        ),
    })
}

fn route(kubernetes: &Kubernetes, call: &Call) -> Result<Value, Refusal> {
    let name = call.body["metadata"]["name"].as_str().unwrap_or(&call.name);
    if call.method != Method::GET
        && matches!(&*call.resource, "pods" | "jobs")
        && kubernetes.forbids(name)
    {
        let message = format!(
            "{} {name:?} is forbidden: refused by the fault test",
            call.resource
        );
        return Err(Refusal::new(403, "Forbidden", message));
    }
    match (&*call.resource, &*call.subresource) {
        ("pods", "binding") => {
            let key = (call.namespace.clone(), call.name.clone());
            kubernetes.api.bind(&key, call.body::<Binding>()?)?;
            Ok(json!({"kind": "Status", "status": "Success"}))
        }
        ("pods", "" | "status") => serve::<Pod>(kubernetes, call),
        ("jobs", "") => serve::<Job>(kubernetes, call),
        ("queues", "status") => serve::<DynamicObject>(kubernetes, call),
        ("events", "") => Ok(call.body.clone()),
        ("subjectaccessreviews", "") => {
            Ok(json!({"spec": {}, "metadata": {}, "status": {"allowed": true}}))
        }
        ("resourcequotas" | "limitranges" | "runtimeclasses" | "priorityclasses", "") => {
            Ok(json!({"metadata": {}, "items": []}))
        }
        other => panic!("the model of the API server lacks {other:?}"),
    }
}

fn serve<K: Kind>(kubernetes: &Kubernetes, call: &Call) -> Result<Value, Refusal> {
    let (api, key) = (&kubernetes.api, (call.namespace.clone(), call.name.clone()));
    let object = match call.method {
        Method::GET if call.name.is_empty() => {
            let label = call
                .query
                .get("labelSelector")
                .and_then(|it| it.split_once('='));
            let items = api.list(|it: &K| {
                let has =
                    |(key, value): (&str, &str)| it.labels().get(key).is_some_and(|it| it == value);
                it.meta().namespace.as_ref() == Some(&call.namespace) && label.is_none_or(has)
            });
            return Ok(json!({"metadata": {}, "items": items}));
        }
        Method::GET => api.get::<K>(&key)?,
        Method::POST => {
            let mut object: K = call.body()?;
            object.meta_mut().namespace = Some(call.namespace.clone());
            match call.query.contains_key("dryRun") {
                true => kubernetes.dry_run(USER, object)?.into(),
                false => kubernetes.create(USER, object)?,
            }
        }
        Method::PATCH => api.update(&key, |object: &mut K| {
            let mut json = to_json(object);
            patch::apply(&mut json, &call.content_type, call.body.clone())?;
            *object = serde_json::from_value(json).map_err(Refusal::invalid)?;
            Ok(())
        })?,
        Method::DELETE => api.delete(&key, &call.delete_params())?,
        _ => panic!("the model of the API server lacks {}", call.method),
    };
    Ok(to_json(&object))
}
