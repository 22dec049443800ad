//! Everything that speaks to the API server.

pub(crate) mod access;
pub(crate) mod cleanup;
mod disruption;
pub(crate) mod events;
pub(crate) mod godel;
pub(crate) mod mirrors;
pub(crate) mod queues;
pub(crate) mod sizing;
pub(crate) mod watch;
pub(crate) mod writes;

use std::path::Path;

use anyhow::Context;
use k8s_openapi::jiff::Timestamp;
use kube::{Client, api::ApiResource, core::GroupVersionKind};
pub(crate) use sluice_runtime::{deletion_of, explain};

/// The second client has no credentials, and is for requests that carry a caller's token.
pub(crate) async fn connect(kubeconfig: Option<&Path>) -> anyhow::Result<(Client, Client)> {
    let mut config = sluice_runtime::kubeconfig("controller.kubeconfig", kubeconfig).await?;
    // A retry must be ours to withhold, since its order may have been replaced meanwhile.
    config.default_retry = false;
    let mut bare = config.clone();
    (bare.auth_info, bare.headers) = Default::default();
    let client = |config| Client::try_from(config).context("cannot make a Kubernetes client");
    Ok((client(config)?, client(bare)?))
}

/// A kind that has no type here.
pub(crate) fn resource(api_version: &str, kind: &str) -> ApiResource {
    let (group, version) = api_version.split_once('/').unwrap_or_default();
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

/// The time now, as the API server writes it.
pub(crate) fn stamp() -> String {
    Timestamp::now().strftime("%FT%TZ").to_string()
}
