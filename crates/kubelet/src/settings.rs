//! What the kubelet is told by the program that runs it.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use sluice_workloads::ManagedPods;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub managed: ManagedPods,
    /// The pools of the cluster's real nodes. A partition whose pool has such a name gets no node.
    pub kubernetes_pools: Vec<String>,
    /// How many writes to the API server may be in flight at once.
    pub concurrent_writes: usize,
    /// How many pods each partition may have in Slurm at once.
    pub pods_per_partition: u32,
    /// How long a pod's token lasts beyond its job's time limit. It is never renewed.
    pub token_lifetime: Duration,
    /// Absent if the API server cannot ask for logs.
    pub api: Option<ApiSettings>,
}

/// The HTTPS endpoint at which the API server asks for logs.
#[derive(Clone, Debug)]
pub struct ApiSettings {
    pub listen: SocketAddr,
    /// The address that the API server is to dial, if not the one listened on.
    pub address: Option<IpAddr>,
    /// The authority of the API server's client certificate.
    pub client_ca: PathBuf,
}
