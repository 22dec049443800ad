//! Sluice's own processes, and the settings that tie them together.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use sluice_runtime::{Layers, Service};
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

const SLURM_POLICY: &str = include_str!("../../../deploy/helm/sluice/files/slurm-policy.yaml");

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

    /// Returns a file with its settings, for `sluice doctor --slurm`.
    pub(crate) async fn start_bridge(&self, slurm: &Slurm) -> Result<PathBuf> {
        let address = self.bridge.context("the bridge has no port")?;
        let mut bridge = self.command(Service::SlurmBridge, address)?;
        let mut layers = self.users_layers()?;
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
            let key = format!("slurm_bridge.{key}");
            layers.set("sluice up", &key, &value)?;
            set(&mut bridge, &key, value);
        }
        self.start(Service::SlurmBridge, Tier::Client, bridge);
        wait::listening("the Slurm bridge", address).await?;
        let all = layers.build::<serde_json::Value>()?;
        let own = serde_json::json!({"slurm_bridge": all["slurm_bridge"]});
        self.directory.write("bridge.yaml", format!("{own:#}\n"))
    }

    /// Starts the services that need only Postgres.
    pub(crate) fn start_back_end(&self, database: &Urls, home: Option<&Home>) -> Result<()> {
        let mut matcher = self.command(Service::Matcher, self.matcher)?;
        set(&mut matcher, "matcher.queue", self.queue);
        self.start(Service::Matcher, Tier::Server, matcher);

        let mut queue = self.command(Service::Queue, self.queue)?;
        set(&mut queue, "queue.matcher", self.matcher);
        set(
            &mut queue,
            "queue.controller",
            home.map_or(self.controller, |home| home.controller),
        );
        // It holds a password, and anybody may read a command line.
        queue.env("SLUICE_QUEUE__DATABASE_URL", &database.owner);
        self.start(Service::Queue, Tier::Server, queue);

        let mut dashboard = self.command_without_tls(Service::Dashboard, self.dashboard)?;
        dashboard.env("SLUICE_DASHBOARD__DATABASE_URL", &database.reader);
        self.start(Service::Dashboard, Tier::Client, dashboard);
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
        let mut controller = self.command(Service::Controller, self.controller)?;
        set(&mut controller, "controller.cluster", self.cluster);
        if !self.has_aliases() {
            set(&mut controller, "controller.scheduler_aliases", ALIASES);
        }
        if self.cluster != HOME {
            set(&mut controller, "controller.pool", self.cluster);
        }
        if let Some((bridge, kubelet)) = self.bridge.zip(self.kubelet) {
            cluster.apply(SLURM_RIGHTS).await?;
            cluster.apply(SLURM_POLICY).await?;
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
        let mut webhook = self.command(Service::Webhook, self.webhook)?;
        set(&mut webhook, "webhook.admission_listen", self.admission);
        set(&mut webhook, "webhook.queue", self.queue);
        set(&mut controller, "controller.queue", self.queue);
        let training = self.command(Service::Training, self.training)?;
        let services = [
            (Service::Controller, controller),
            (Service::Webhook, webhook),
            (Service::Training, training),
        ];
        for ((service, mut command), account) in services.into_iter().zip(ACCOUNTS) {
            let kubeconfig = cluster.account(self.directory, account).await?;
            set(
                &mut command,
                &format!("{service}.kubeconfig"),
                kubeconfig.display(),
            );
            if cluster.on_loopback {
                command.env_remove("HTTPS_PROXY").env_remove("https_proxy");
            }
            self.start(service, Tier::Client, command);
        }
        Ok(())
    }

    /// Whether the user has chosen the controller's. It reports a bad configuration itself.
    fn has_aliases(&self) -> bool {
        let read = || anyhow::Ok(self.users_layers()?.build::<serde_json::Value>()?);
        read().is_ok_and(|all| !all["controller"]["scheduler_aliases"].is_null())
    }

    fn users_layers(&self) -> Result<Layers> {
        let mut layers = Layers::default();
        self.config.map(|file| layers.file(file)).transpose()?;
        layers.environment(std::env::vars_os())?;
        Ok(layers)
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

    fn start(&self, service: Service, tier: Tier, command: Command) {
        let process = Process::new(service.as_str(), tier, command);
        self.supervisor.start(process);
    }

    fn command(&self, service: Service, listen: SocketAddr) -> Result<Command> {
        let mut hosts = vec![service.dns_name()];
        if service == Service::Controller {
            hosts.push(format!("{}.{}", self.cluster, service.dns_name()));
        }
        let identity = (self.authority).issue(self.directory, service.as_str(), hosts)?;
        let mut command = self.command_without_tls(service, listen)?;
        set(&mut command, "tls.ca", identity.ca.display());
        set(&mut command, "tls.cert", identity.cert.display());
        set(&mut command, "tls.key", identity.key.display());
        Ok(command)
    }

    fn command_without_tls(&self, service: Service, listen: SocketAddr) -> Result<Command> {
        let name = service.as_str();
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
