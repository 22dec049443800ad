//! The `controller` section of the configuration.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    num::{NonZeroU16, NonZeroU32},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use serde::Deserialize;
use sluice_workloads::ManagedPods;

use crate::pools::{self, PoolRule};

/// The controller's settings.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) listen: SocketAddr,
    /// The `host:port` at which queues reach it, if not the one listened on.
    pub(crate) address: Option<String>,
    /// The queue's `host:port`.
    pub(crate) queue: String,
    /// Absent for in-cluster credentials.
    pub(crate) kubeconfig: Option<PathBuf>,
    pub(crate) cluster: String,
    /// The pool of the nodes that are in none of `pools`.
    pub(crate) pool: String,
    /// Such as `[{ name = "gpu", labels = { "example.com/kind" = "gpu" } }]`. The first match wins.
    pub(crate) pools: Vec<PoolRule>,
    /// Sluice's own namespace, whose pods are left alone.
    pub(crate) namespace: String,
    /// Other values of `schedulerName` that mean Sluice.
    pub(crate) scheduler_aliases: Vec<String>,
    /// Whether to mirror jobs as FluxJobs, where that CRD is installed.
    pub(crate) flux_jobs: bool,
    /// Whether to repeat each pod's progress in Gödel's annotations.
    pub(crate) godel_mirror: bool,
    /// The longest that a deleted pod's room is kept, whatever it asks for. Zero keeps none.
    #[serde(with = "humantime_serde")]
    pub(crate) godel_longest_reservation: Duration,
    /// How many binds and other writes may be in flight at once.
    pub(crate) concurrent_writes: NonZeroU16,
    /// How long the Pods and Jobs of submitted jobs, and so their logs, outlast their end.
    #[serde(with = "humantime_serde")]
    pub(crate) keep_finished: Duration,
    /// The Slurm bridge's `host:port`. Absent for no Slurm.
    pub(crate) slurm_bridge: Option<String>,
    /// How many pods each partition may have in Slurm at once.
    pub(crate) slurm_pods: NonZeroU32,
    /// How long a pod's token lasts beyond its job's time limit. It is never renewed.
    #[serde(with = "humantime_serde")]
    pub(crate) slurm_token_lifetime: Duration,
    /// Where the API server asks for the logs of pods on Slurm.
    pub(crate) kubelet_listen: SocketAddr,
    /// The address that it is to dial, if not the one listened on.
    pub(crate) kubelet_address: Option<IpAddr>,
    /// The authority of its client certificate for kubelets. Absent for no such endpoint.
    pub(crate) kubelet_client_ca: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7402).into(),
            address: None,
            queue: "127.0.0.1:7400".into(),
            kubeconfig: None,
            cluster: "home".into(),
            pool: "default".into(),
            pools: Vec::new(),
            namespace: "sluice-system".into(),
            scheduler_aliases: Vec::new(),
            flux_jobs: true,
            godel_mirror: false,
            godel_longest_reservation: Duration::from_hours(1),
            concurrent_writes: const { NonZeroU16::new(32).expect("not zero") },
            keep_finished: Duration::from_hours(1),
            slurm_bridge: None,
            slurm_pods: const { NonZeroU32::new(1000).expect("not zero") },
            slurm_token_lifetime: Duration::from_hours(7 * 24),
            kubelet_listen: (Ipv4Addr::LOCALHOST, 7405).into(),
            kubelet_address: None,
            kubelet_client_ca: None,
        }
    }
}

impl Config {
    pub(crate) fn checked_pools(&self) -> anyhow::Result<sluice_controller_core::Pools> {
        pools::check(&self.pools, &self.pool)
    }

    pub(crate) fn managed_pods(&self) -> ManagedPods {
        ManagedPods {
            own_namespace: self.namespace.clone(),
            scheduler_aliases: self.scheduler_aliases.clone(),
        }
    }

    pub(crate) fn kubelet(&self) -> Arc<sluice_kubelet::Settings> {
        let pools = self.pools.iter().map(|rule| &rule.name);
        Arc::new(sluice_kubelet::Settings {
            managed: self.managed_pods(),
            kubernetes_pools: pools.chain([&self.pool]).cloned().collect(),
            concurrent_writes: self.concurrent_writes.get().into(),
            pods_per_partition: self.slurm_pods.get(),
            token_lifetime: self.slurm_token_lifetime,
            api: (self.kubelet_client_ca.clone()).map(|client_ca| sluice_kubelet::ApiSettings {
                listen: self.kubelet_listen,
                address: self.kubelet_address,
                client_ca,
            }),
        })
    }
}
