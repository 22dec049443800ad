//! The service's settings. `docs/configuration.md` describes each.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use serde::Deserialize;

use crate::gang::Gang;

/// The `training` section.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) listen: SocketAddr,
    pub(crate) kubeconfig: Option<PathBuf>,
    pub(crate) namespace: String,
    pub(crate) gang: Gang,
    pub(crate) cluster_domain: Option<String>,
    pub(crate) pytorch_init_image: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7406).into(),
            kubeconfig: None,
            namespace: "sluice-system".into(),
            gang: Gang::None,
            cluster_domain: None,
            pytorch_init_image: Some("docker.io/library/alpine:3.22".into()),
        }
    }
}
