//! The webhook's settings. `docs/configuration.md` describes each.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use serde::Deserialize;
use sluice_workloads::Suspendable;

/// The `webhook` section.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) listen: SocketAddr,
    pub(crate) admission_listen: SocketAddr,
    pub(crate) queue: String,
    pub(crate) kubeconfig: Option<PathBuf>,
    pub(crate) controller_user: String,
    pub(crate) exempt_users: Vec<String>,
    pub(crate) exempt_groups: Vec<String>,
    /// The kinds that wait suspended. It is no setting: the controller must have the same list.
    #[serde(skip)]
    pub(crate) suspendable: Vec<&'static dyn Suspendable>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7403).into(),
            admission_listen: (Ipv4Addr::LOCALHOST, 7443).into(),
            queue: "127.0.0.1:7400".into(),
            kubeconfig: None,
            controller_user: "system:serviceaccount:sluice-system:sluice-controller".into(),
            exempt_users: Vec::new(),
            exempt_groups: Vec::new(),
            suspendable: sluice_adapters::suspendable_kinds(),
        }
    }
}
