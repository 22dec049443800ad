//! Claims pods and suspends Jobs at admission.
//!
//! `server` takes an AdmissionReview, gathers the facts that it needs from `claims` and
//! `largest_node`, and hands both to `decide`, which is pure. Nothing here writes anywhere, and
//! only a `resize` waits for the queue. The chart's `webhook-rules.yaml` says which requests
//! arrive at all.

mod claims;
mod config;
mod decide;
mod largest_node;
mod resize;
mod server;
mod telemetry;

use anyhow::Context as _;
use json_patch::Patch;
use k8s_openapi::api::authentication::v1::UserInfo;
use kube::core::DynamicObject;
use serde::Deserialize;
use serde_json::Value;
use sluice_runtime::{Context, Service};
use tonic::service::Routes;

pub use crate::config::Config;
use crate::{
    claims::Claims,
    decide::{Facts, Kind, Request},
    resize::Resizes,
    server::Admission,
};

/// The patch that the webhook would give an object that `user` writes, or why it would refuse it.
/// `old` is absent at creation. Volume claims count as bound.
pub fn admit(
    config: &Config,
    user: &str,
    object: &Value,
    old: Option<&Value>,
) -> Result<Patch, String> {
    let read =
        |object: &Value| DynamicObject::deserialize(object).map_err(|error| error.to_string());
    let (object, old) = (read(object)?, old.map(read).transpose()?);
    let kind = object
        .types
        .as_ref()
        .and_then(|it| Kind::of(&it.api_version, &it.kind, config));
    let Some(kind) = kind else {
        return Ok(Patch::default());
    };
    let user = &UserInfo {
        username: Some(user.into()),
        ..UserInfo::default()
    };
    let request = Request {
        kind,
        user,
        object: &object,
        old: old.as_ref(),
    };
    let facts = Facts {
        claims_are_bound: true,
        largest_node: None,
        trace: None,
    };
    let decision = decide::decide(&request, &facts, config);
    decision
        .map(|admitted| admitted.patch)
        .map_err(|refusal| refusal.to_string())
}

/// Answers the API server until shutdown.
pub async fn serve(config: Config, context: Context) -> anyhow::Result<()> {
    telemetry::start();
    let queue = context.dial(&config.queue, Service::Queue);
    let queue = queue.context("webhook.queue")?;
    let (largest_node, refreshing) = largest_node::follow(queue.clone());
    let claims = Claims::connect(config.kubeconfig.as_deref()).await?;
    let client = claims.0.clone();
    let (listen, admission_listen) = (config.listen, config.admission_listen);
    let router = server::router(Admission {
        claims,
        resizes: Resizes { queue, client },
        largest_node,
        config,
    });
    // In this order, health is served only once admission is.
    let serving = async {
        tokio::try_join!(
            biased;
            context.serve_https(admission_listen, router),
            context.serve(listen, Routes::default()),
        )
    };
    tokio::select! {
        result = serving => result?,
        never = refreshing => match never {},
    };
    Ok(())
}
