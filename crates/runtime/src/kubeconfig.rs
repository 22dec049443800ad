//! How a process reaches its API server.

use std::{fmt::Display, io, path::Path};

use kube::config::{Config, KubeConfigOptions, Kubeconfig};

use crate::Error;

/// From the file that `key` gave, or else the pod's own account. Never from `KUBECONFIG` or
/// `~/.kube`, which may name any cluster.
pub async fn kubeconfig(key: &'static str, path: Option<&Path>) -> Result<Config, Error> {
    let Some(path) = path else {
        return Config::incluster().map_err(|source| Error::FindCluster {
            key,
            source: source.into(),
        });
    };
    let load = async {
        let file = Kubeconfig::read_from(path).map_err(unquoted)?;
        Ok(Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?)
    };
    load.await.map_err(|source| Error::UseKubeconfig {
        key,
        path: path.into(),
        source,
    })
}

/// An error's first line. A parser's later lines quote its file, which may hold a credential.
pub fn unquoted(error: impl Display) -> io::Error {
    io::Error::other(error.to_string().lines().next().unwrap_or_default())
}
