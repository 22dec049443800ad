//! The controller's calls to the API server.

pub(crate) mod access;
pub(crate) mod cleanup;
mod disruption;
mod pods;
pub(crate) mod sizing;
pub(crate) mod statuses;
pub(crate) mod watch;
pub(crate) mod writes;

use std::{path::Path, time::Duration};

use anyhow::Context;
use kube::{Client, core::Request};
use sluice_model::{Namespace, Reason};
pub(crate) use sluice_runtime::{deletion_of, explain};
use sluice_workloads::ObjectKind;

/// Longer than one admission webhook may take, so that a write is seldom given up and then lands.
const WRITE_TIMEOUT: Duration = Duration::from_secs(35);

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

/// Builds requests about the objects of one kind. An empty namespace is for a kind that has none.
fn objects(kind: ObjectKind, namespace: &Namespace) -> Request {
    let ObjectKind {
        api_version,
        plural,
        ..
    } = kind;
    let root = if api_version.contains('/') {
        "apis"
    } else {
        "api"
    };
    Request::new(match namespace.as_str() {
        "" => format!("/{root}/{api_version}/{plural}"),
        namespace => format!("/{root}/{api_version}/namespaces/{namespace}/{plural}"),
    })
}

/// Trying again may help with each, for as long as the order stands.
#[derive(Debug, thiserror::Error)]
pub(crate) enum WriteError {
    #[error("the object has changed or gone, which the watch will show")]
    Overtaken,
    #[error("{0}")]
    NoRoom(Reason),
    #[error("the API server did not answer in time")]
    TimedOut,
    #[error("{}", explain(.0))]
    Failed(kube::Error),
}

impl From<kube::Error> for WriteError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if matches!(status.code, 404 | 409) => Self::Overtaken,
            other => Self::Failed(other),
        }
    }
}

impl From<kube::core::request::Error> for WriteError {
    fn from(error: kube::core::request::Error) -> Self {
        Self::Failed(kube::Error::BuildRequest(error))
    }
}
