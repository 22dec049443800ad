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
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

/// Uses only the credentials that it is given, never `KUBECONFIG` or `~/.kube`. The second client
/// has none at all, and is for requests that carry a caller's token.
pub(crate) async fn connect(kubeconfig: Option<&Path>) -> anyhow::Result<(Client, Client)> {
    let mut config = match kubeconfig {
        Some(path) => {
            let problem = || format!("cannot use controller.kubeconfig {path:?}");
            let file = Kubeconfig::read_from(path).map_err(sluice_runtime::unquoted);
            let file = file.with_context(problem)?;
            let options = KubeConfigOptions::default();
            let config = Config::from_custom_kubeconfig(file, &options).await;
            config.with_context(problem)?
        }
        None => Config::incluster().context("not in a cluster: set controller.kubeconfig")?,
    };
    // A retry must be ours to withhold, since its order may have been replaced meanwhile.
    config.default_retry = false;
    let mut bare = config.clone();
    (bare.auth_info, bare.headers) = Default::default();
    let client = |config| Client::try_from(config).context("cannot make a Kubernetes client");
    Ok((client(config)?, client(bare)?))
}

/// An error with its causes, which kube's own display leaves out or repeats.
pub(crate) fn explain(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => {
            let causes = anyhow::Chain::new(other).map(ToString::to_string);
            causes.collect::<Vec<_>>().join(": ")
        }
    }
}
