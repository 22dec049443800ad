//! The `controller` section of the configuration.

use std::{
    net::{Ipv4Addr, SocketAddr},
    num::NonZeroU16,
    path::PathBuf,
};

use serde::Deserialize;

/// The controller's settings.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) listen: SocketAddr,
    /// The queue's `host:port`.
    pub(crate) queue: String,
    /// Absent for in-cluster credentials.
    pub(crate) kubeconfig: Option<PathBuf>,
    pub(crate) cluster: String,
    pub(crate) pool: String,
    /// Sluice's own namespace, whose pods are left alone.
    pub(crate) namespace: String,
    /// Other values of `schedulerName` that mean Sluice.
    pub(crate) scheduler_aliases: Vec<String>,
    /// How many binds and other writes may be in flight at once.
    pub(crate) concurrent_writes: NonZeroU16,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7402).into(),
            queue: "127.0.0.1:7400".into(),
            kubeconfig: None,
            cluster: "home".into(),
            pool: "default".into(),
            namespace: "sluice-system".into(),
            scheduler_aliases: Vec::new(),
            concurrent_writes: const { NonZeroU16::new(32).expect("not zero") },
        }
    }
}
