//! Sluice's own processes, and the settings that tie them together.

use std::{collections::BTreeMap, net::SocketAddr, path::Path};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use sluice_runtime::Service;
use sqlx::{Connection, PgConnection};
use tokio::process::Command;

use crate::{
    cluster::Cluster,
    directory::{Directory, replace},
    home::Home,
    pki::Authority,
    ports::Ports,
    postgres::Urls,
    slurm::Slurm,
    supervisor::{Process, Supervisor, Tier},
    tether::{output, tethered, this_program},
    wait,
};

/// The ServiceAccounts of the services that talk to Kubernetes.
pub(crate) const ACCOUNTS: [&str; 3] = ["sluice-controller", "sluice-webhook", "sluice-training"];

/// The schedulers that Sluice stands in for here, so that their manifests run in any namespace.
const ALIASES: &str =
    "volcano,scheduler-plugins-scheduler,godel-scheduler,kuscia-scheduler,FluxionScheduler";

const SLURM_RIGHTS: &str =
    include_str!("../../../deploy/helm/sluice/files/rbac/controller-slurm.yaml");

/// The cluster whose Queue resources count, and whose pool is named `default`.
pub(crate) const HOME: &str = "home";

pub(crate) struct Services<'a> {
    directory: &'a Directory,
    supervisor: &'a Supervisor,
    config: Option<&'a Path>,
    cluster: &'a str,
    authority: Authority,
    queue: SocketAddr,
    matcher: SocketAddr,
    controller: SocketAddr,
    webhook: SocketAddr,
    admission: SocketAddr,
    training: SocketAddr,
    dashboard: SocketAddr,
    bridge: Option<SocketAddr>,
    kubelet: Option<SocketAddr>,
    metrics: BTreeMap<&'static str, SocketAddr>,
}

impl<'a> Services<'a> {
    pub(crate) fn new(
        directory: &'a Directory,
        supervisor: &'a Supervisor,
        config: Option<&'a Path>,
        cluster: &'a str,
        ports: &mut Ports,
    ) -> Result<Self> {
        let metrics = (Service::ALL.iter())
            .filter(|&&service| service != Service::SlurmBridge)
            .map(|&service| metrics_port(service, directory, ports))
            .collect::<Result<_>>()?;
        Ok(Self {
            directory,
            supervisor,
            config,
            cluster,
            authority: Authority::open(directory, "sluice")?,
            queue: ports.take(directory, "queue")?,
            matcher: ports.take(directory, "matcher")?,
            controller: ports.take(directory, "controller")?,
            webhook: ports.take(directory, "webhook")?,
            admission: ports.take(directory, "admission")?,
            training: ports.take(directory, "training")?,
            dashboard: ports.take(directory, "dashboard")?,
            bridge: None,
            kubelet: None,
            metrics,
        })
    }

    /// Chooses the bridge's port, before any service that needs it starts.
    pub(crate) fn expect_bridge(&mut self, ports: &mut Ports) -> Result<()> {
        self.bridge = Some(ports.take(self.directory, "slurm-bridge")?);
        self.kubelet = Some(ports.take(self.directory, "kubelet")?);
        let metrics = metrics_port(Service::SlurmBridge, self.directory, ports)?;
        self.metrics.extend([metrics]);
        Ok(())
    }

    pub(crate) async fn start_bridge(&self, slurm: &Slurm) -> Result<()> {
        let address = self.bridge.context("the bridge has no port")?;
        let mut bridge = self.command("slurm-bridge", address)?;
        for (key, value) in [
            ("cluster", self.cluster.to_owned()),
            ("directory", slurm.storage().display().to_string()),
            ("slurm_conf", slurm.conf().display().to_string()),
            ("apptainer", slurm.apptainer.display().to_string()),
            ("pod_address", "127.0.0.1".to_owned()),
            ("storage_delay", "2s".to_owned()),
            ("image_paths", "/".to_owned()),
            // Without slurmdbd, Slurm takes any account.
            ("accounts.default", "default".to_owned()),
        ] {
            set(&mut bridge, &format!("slurm_bridge.{key}"), value);
        }
        self.supervisor
            .start(Process::new("slurm-bridge", Tier::Client, bridge));
        wait::listening("the Slurm bridge", address).await
    }

    /// Starts the services that need only Postgres.
    pub(crate) fn start_back_end(&self, database: &Urls, home: Option<&Home>) -> Result<()> {
        let mut matcher = self.command("matcher", self.matcher)?;
        set(&mut matcher, "matcher.queue", self.queue);
        self.supervisor
            .start(Process::new("matcher", Tier::Server, matcher));

        let mut queue = self.command("queue", self.queue)?;
        set(&mut queue, "queue.matcher", self.matcher);
        set(
            &mut queue,
            "queue.controller",
            home.map_or(self.controller, |home| home.controller),
        );
        // It holds a password, and anybody may read a command line.
        queue.env("SLUICE_QUEUE__DATABASE_URL", &database.owner);
        self.supervisor
            .start(Process::new("queue", Tier::Server, queue));

        let mut dashboard = self.command_without_tls("dashboard", self.dashboard)?;
        dashboard.env("SLUICE_DASHBOARD__DATABASE_URL", &database.reader);
        self.supervisor
            .start(Process::new("dashboard", Tier::Client, dashboard));
        Ok(())
    }

    pub(crate) fn dashboard_url(&self) -> String {
        format!("http://{}/", self.dashboard)
    }

    /// Writes where each service's metrics are.
    pub(crate) fn publish_metrics(&self) -> Result<()> {
        let line = |(name, address)| format!("{name} http://{address}/metrics\n");
        let text: String = self.metrics.iter().map(line).collect();
        replace(&self.directory.path("metrics"), &text)
    }

    /// Installs and starts the services that talk to Kubernetes.
    pub(crate) async fn start_front_end(&self, cluster: &Cluster, is_private: bool) -> Result<()> {
        cluster
            .install(self.admission, &self.authority.pem())
            .await?;
        if is_private {
            cluster.apply(include_str!("kubeflow.yaml")).await?;
        }
        let mut controller = self.command("controller", self.controller)?;
        set(&mut controller, "controller.cluster", self.cluster);
        if !self.has_aliases() {
            set(&mut controller, "controller.scheduler_aliases", ALIASES);
        }
        if self.cluster != HOME {
            set(&mut controller, "controller.pool", self.cluster);
        }
        if let Some((bridge, kubelet)) = self.bridge.zip(self.kubelet) {
            cluster.apply(SLURM_RIGHTS).await?;
            set(&mut controller, "controller.slurm_bridge", bridge);
            set(&mut controller, "controller.kubelet_listen", kubelet);
            if is_private {
                let clients = Authority::open(self.directory, "kubelet")?.path;
                set(
                    &mut controller,
                    "controller.kubelet_client_ca",
                    clients.display(),
                );
                cluster.apply(include_str!("kubelet-client.yaml")).await?;
            }
        }
        let mut webhook = self.command("webhook", self.webhook)?;
        set(&mut webhook, "webhook.admission_listen", self.admission);
        set(&mut webhook, "webhook.queue", self.queue);
        set(&mut controller, "controller.queue", self.queue);
        let services = [
            ("controller", controller),
            ("webhook", webhook),
            ("training", self.command("training", self.training)?),
        ];
        for ((name, mut command), account) in services.into_iter().zip(ACCOUNTS) {
            let kubeconfig = cluster.account(self.directory, account).await?;
            set(
                &mut command,
                &format!("{name}.kubeconfig"),
                kubeconfig.display(),
            );
            if cluster.on_loopback {
                command.env_remove("HTTPS_PROXY").env_remove("https_proxy");
            }
            self.supervisor
                .start(Process::new(name, Tier::Client, command));
        }
        Ok(())
    }

    /// Whether the user has chosen the controller's. It reports a bad configuration itself.
    fn has_aliases(&self) -> bool {
        let read = || {
            let mut layers = sluice_runtime::Layers::default();
            self.config.map(|file| layers.file(file)).transpose()?;
            layers.environment(std::env::vars_os())?;
            layers.build::<serde_json::Value>()
        };
        read().is_ok_and(|all| !all["controller"]["scheduler_aliases"].is_null())
    }

    /// What the CLI needs to find the queue and be let in.
    pub(crate) fn cli_variables(&self, token: String) -> [(&'static str, String); 3] {
        [
            ("SLUICE_ADDR", self.queue.to_string()),
            ("SLUICE_TOKEN", token),
            ("SLUICE_CA", self.authority.path.display().to_string()),
        ]
    }

    /// Listing jobs takes the queue, its database, the controller and the API server.
    pub(crate) async fn until_answering(&self, cli_variables: &[(&str, String)]) -> Result<()> {
        wait::listening("the matcher", self.matcher).await?;
        wait::listening("the webhook", self.admission).await?;
        wait::listening("the training service", self.training).await?;
        wait::listening("the dashboard", self.dashboard).await?;
        wait::listening("the queue", self.queue).await?;
        wait::listening("the controller", self.controller).await?;
        wait::until("the queue", async || {
            let mut command = tethered(Signal::SIGKILL)?;
            command
                .arg(this_program()?)
                .envs(cli_variables.iter().cloned());
            output(command.args(["get", "jobs", "-n", "sluice-system"]))
                .await
                .map(drop)
        })
        .await
    }

    fn command(&self, name: &str, listen: SocketAddr) -> Result<Command> {
        let mut hosts = vec![format!("{name}.sluice.internal")];
        if name == "controller" {
            hosts.push(format!("{}.controller.sluice.internal", self.cluster));
        }
        let identity = self.authority.issue(self.directory, name, hosts)?;
        let mut command = self.command_without_tls(name, listen)?;
        set(&mut command, "tls.ca", identity.ca.display());
        set(&mut command, "tls.cert", identity.cert.display());
        set(&mut command, "tls.key", identity.key.display());
        Ok(command)
    }

    fn command_without_tls(&self, name: &str, listen: SocketAddr) -> Result<Command> {
        let mut command = tethered(Signal::SIGKILL)?;
        command.arg(this_program()?).args(["serve", name]);
        if let Some(config) = self.config {
            command.arg("--config").arg(config);
        }
        command.arg("--listen").arg(listen.to_string());
        let metrics = self.metrics.get(name).context("no port for metrics")?;
        set(&mut command, "telemetry.metrics_listen", metrics);
        Ok(command)
    }
}

fn metrics_port(
    service: Service,
    directory: &Directory,
    ports: &mut Ports,
) -> Result<(&'static str, SocketAddr)> {
    let address = ports.take(directory, &format!("{service}-metrics"))?;
    Ok((service.as_str(), address))
}

fn set(command: &mut Command, key: &str, value: impl std::fmt::Display) {
    command.arg("--set").arg(format!("{key}={value}"));
}

/// When the cluster's lease ends if it is live, in seconds since the epoch.
pub(crate) async fn lease_end(database_url: &str, cluster: &str) -> Result<Option<f64>> {
    let mut connection = PgConnection::connect(database_url).await?;
    let query = sqlx::query_scalar(
        "SELECT date_part('epoch', max(expires_at)) FROM sluice.clusters
         WHERE name = $1 AND expires_at > now()",
    )
    .bind(cluster);
    let end = query.fetch_one(&mut connection).await;
    connection.close().await?;
    Ok(end?)
}

/// Waits until the controller leads its cluster, which a killed run's lease may hold until `stale_end`.
pub(crate) async fn until_leading(
    database_url: &str,
    cluster: &str,
    stale_end: Option<f64>,
) -> Result<()> {
    wait::until("the controller to reach the queue", async || {
        let end = lease_end(database_url, cluster).await?;
        ensure!(end > stale_end, "its cluster has no leader");
        Ok(())
    })
    .await
}

/// Waits until the queue knows Slurm's partition as a pool.
pub(crate) async fn until_slurm_is_a_pool(database_url: &str) -> Result<()> {
    wait::until("Slurm's pool", async || {
        let mut connection = PgConnection::connect(database_url).await?;
        let query = sqlx::query("SELECT FROM sluice.pools WHERE backend = 'slurm'");
        let pool = query.fetch_optional(&mut connection).await;
        connection.close().await?;
        pool?
            .map(drop)
            .context("the controller has not reported it")
    })
    .await
}
