//! The part of a kubelet's HTTPS API that `kubectl logs` needs.
//!
//! As with a kubelet, the caller is known by its client certificate, and must be allowed to get
//! `nodes/proxy`. Only the API server should be, and it has checked the user's own rights.

use std::sync::Arc;

use axum::{
    Router,
    body::Body,
    extract::{ConnectInfo, Path, RawQuery, State},
    http::StatusCode,
    routing::get,
};
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use kube::{Api, api::PostParams};
use sluice_proto::internal::ReadPodLogRequest;
use sluice_runtime::{Holder, explain};
use tonic::Code;

use crate::{Logs, Settings};

type Refusal = (StatusCode, String);

/// Serves until the process is told to stop. Returns at once if there is no endpoint, or no Slurm.
pub async fn serve_api(settings: Arc<Settings>, logs: Logs) -> anyhow::Result<()> {
    let (Some(api), Some(_)) = (&settings.api, &logs.bridge) else {
        return Ok(());
    };
    anyhow::ensure!(
        api.address.is_some() || !api.listen.ip().is_unspecified(),
        "set controller.kubelet_address to the address at which the API server reaches this process"
    );
    let clients = ("controller.kubelet_client_ca", api.client_ca.as_path());
    let (context, router) = (logs.context.clone(), router(logs));
    Ok(context.serve_https_to(clients, api.listen, router).await?)
}

fn router(logs: Logs) -> Router {
    let message = "pods on Slurm have logs, but no exec, attach, cp, port-forward or metrics";
    Router::new()
        .route(
            "/containerLogs/{namespace}/{pod}/{container}",
            get(container_logs),
        )
        .fallback(async move || (StatusCode::NOT_IMPLEMENTED, message))
        .with_state(logs)
}

async fn container_logs(
    State(logs): State<Logs>,
    ConnectInfo(holder): ConnectInfo<Holder>,
    Path((namespace, pod, container)): Path<(String, String, String)>,
    RawQuery(query): RawQuery,
) -> Result<Body, Refusal> {
    authorize(&logs, holder).await?;
    let (options, limit_bytes) = parse_query(query.as_deref().unwrap_or_default())?;
    let asked = ReadPodLogRequest {
        namespace,
        pod,
        container,
        ..options
    };
    match logs.on_slurm(&asked, limit_bytes).await {
        Ok(Some(output)) => Ok(Body::from_stream(output)),
        Ok(None) => Err((
            StatusCode::BAD_REQUEST,
            "the pod has not been submitted to Slurm".into(),
        )),
        Err(status) if status.code() == Code::Unavailable => {
            Err((StatusCode::INTERNAL_SERVER_ERROR, status.message().into()))
        }
        Err(status) => Err((StatusCode::BAD_REQUEST, status.message().into())),
    }
}

/// Returns a request that names no pod, and the most bytes to send.
fn parse_query(query: &str) -> Result<(ReadPodLogRequest, Option<u64>), Refusal> {
    let (mut asked, mut limit_bytes) = (ReadPodLogRequest::default(), None);
    for pair in query.split_terminator('&') {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        match (key, value, value.parse().ok()) {
            ("follow", "true", _) => asked.follow = true,
            ("tailLines", _, Some(lines)) => asked.tail_lines = Some(lines),
            ("limitBytes", _, Some(bytes)) => limit_bytes = Some(bytes),
            ("stream", "All", _) | (_, "false", _) => {}
            _ => {
                let message = format!("the logs of a pod on Slurm do not support {key:?}");
                return Err((StatusCode::BAD_REQUEST, message));
            }
        }
    }
    Ok((asked, limit_bytes))
}

async fn authorize(logs: &Logs, holder: Holder) -> Result<(), Refusal> {
    let message = format!("{:?} may not get nodes/proxy", holder.user);
    let review = SubjectAccessReview {
        spec: SubjectAccessReviewSpec {
            user: Some(holder.user),
            groups: Some(holder.groups),
            resource_attributes: Some(ResourceAttributes {
                verb: Some("get".into()),
                resource: Some("nodes".into()),
                subresource: Some("proxy".into()),
                ..ResourceAttributes::default()
            }),
            ..SubjectAccessReviewSpec::default()
        },
        ..SubjectAccessReview::default()
    };
    let reviews = Api::all(logs.client.clone());
    let review = reviews.create(&PostParams::default(), &review).await;
    let review = review.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, explain(&error)))?;
    match review.status.is_some_and(|status| status.allowed) {
        true => Ok(()),
        false => Err((StatusCode::FORBIDDEN, message)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_queries() {
        let samples = [
            "follow=true&tailLines=10",
            "limitBytes=512&stream=All&timestamps=false",
        ];
        sluice_fuzz::text(&samples, |query| {
            let Ok((asked, limit_bytes)) = parse_query(query) else {
                return false;
            };
            let has = |start| query.split('&').any(|pair| pair.starts_with(start));
            assert_eq!(asked.follow, has("follow=true"));
            assert!(asked.tail_lines.is_none() || has("tailLines="));
            assert!(limit_bytes.is_none() || has("limitBytes="));
            true
        });
    }
}
