//! Starts everything, side by side where it can, and stops it again.

use std::{convert::Infallible, future::pending, path::PathBuf, time::Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    cluster::Cluster,
    control_plane::ControlPlane,
    demo,
    directory::{Directory, quote, user_directory},
    home::Home,
    ports::Ports,
    postgres::{self, Urls},
    readiness::{lease_end, until_leading, until_slurm_is_a_pool},
    say,
    services::{ACCOUNTS, HOME, Services},
    simulated,
    slurm::Slurm,
    supervisor::{Supervisor, Tier},
    tether::this_program,
    tools::{self, Kit, Programs},
};

const DEFAULT_NODES: u32 = 4;

/// The flags of `sluice up`.
#[derive(clap::Args)]
pub struct Options {
    /// Where to keep all state; the same directory resumes [default: ~/.local/state/sluice]
    #[arg(long, value_name = "D")]
    dir: Option<PathBuf>,
    /// How many simulated nodes to make [default: 4, or as many as last time]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=100_000))]
    nodes: Option<u32>,
    /// Submit a few gangs that contend, and show them moving through the queue
    #[arg(long)]
    demo: bool,
    /// Also run a private Slurm of four nodes, as the pool `slurm`
    #[arg(long)]
    slurm: bool,
    /// A configuration file for all the services
    #[arg(long, value_name = "F")]
    pub config: Option<PathBuf>,
    /// Use this cluster, whose API server must be able to reach 127.0.0.1, instead of a private one
    #[arg(long, value_name = "F")]
    kubeconfig: Option<PathBuf>,
    /// Use this Postgres database instead of a private one
    #[arg(long, value_name = "U")]
    database_url: Option<String>,
    /// Be a further cluster of the running stack whose directory this is
    #[arg(long, value_name = "D", requires_all = ["cluster", "dir"], conflicts_with_all = ["database_url", "demo"])]
    join: Option<PathBuf>,
    /// With --join, the name of this cluster and of its pool
    #[arg(long, value_name = "NAME", default_value = HOME, requires = "join", value_parser = dns_label)]
    cluster: String,
}

fn dns_label(name: &str) -> Result<String, &'static str> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_label = (1..=63).contains(&name.len())
        && name.chars().all(is_allowed)
        && name.trim_matches('-') == name;
    (is_label.then(|| name.to_owned()))
        .ok_or("use lower-case letters, digits and dashes, such as \"west-2\"")
}

/// Runs the suite until SIGTERM or SIGINT. Call it on the main thread of the `sluice` binary.
pub fn up(options: Options) -> Result<()> {
    // Children are tied to the thread that starts them, so there is only this one.
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let outcome = runtime.enable_all().build()?.block_on(run(options));
    outcome.map_err(|error| anyhow!(plainly(&error)))
}

/// An error and its causes, without the repeats and structure dumps that kube's errors bring.
fn plainly(error: &Error) -> String {
    let mut text = String::new();
    for cause in error.chain() {
        let part = cause.to_string();
        let is_dump = matches!(cause.downcast_ref(), Some(kube::Error::Api(_)));
        if !is_dump && !text.contains(&part) {
            text += if text.is_empty() { "" } else { ": " };
            text += &part;
        }
    }
    text
}

async fn run(options: Options) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut stop = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let stack = tokio::select! {
        stack = Stack::prepare(options) => stack?,
        () = stop() => return Ok(()),
    };
    let mut supervisor = Supervisor::new(&stack.directory);
    let outcome = tokio::select! {
        Err(error) = stack.serve(&supervisor) => Err(error),
        () = stop() => Ok(()),
    };
    say!("Stopping");
    let withdrawn = stack.directory.withdraw_env();
    if let Some(cluster) = &stack.given_cluster
        && let Err(error) = cluster.withdraw_webhook().await
    {
        say!("{}", plainly(&error));
    }
    // The bridge goes first, or it could submit more.
    supervisor.stop_tier(Tier::Client).await;
    if let Some(slurm) = &stack.slurm
        && stack.directory.path("pids/slurmctld.pid").exists()
        && let Err(error) = slurm.cancel_jobs().await
    {
        say!("{}", plainly(&error));
    }
    supervisor.stop().await;
    outcome.and(withdrawn.map_err(Into::into))
}

/// All that is settled before any server starts.
struct Stack {
    options: Options,
    directory: Directory,
    nodes: u32,
    home: Option<Home>,
    given_cluster: Option<Cluster>,
    kubernetes: Programs,
    postgres: Programs,
    slurm: Option<Slurm>,
}

struct Started {
    cluster: Cluster,
    database_url: String,
    dashboard: String,
}

impl Stack {
    async fn prepare(mut options: Options) -> Result<Self> {
        let root = match &options.dir {
            Some(root) => root.clone(),
            None => user_directory("XDG_STATE_HOME", ".local/state")?,
        };
        let directory = Directory::open(&root)?;
        let last_nodes = directory.read("nodes")?.and_then(|text| text.parse().ok());
        let nodes = options.nodes.or(last_nodes).unwrap_or(DEFAULT_NODES);
        ensure!(
            !options.demo || demo::NODES.contains(&nodes),
            "--demo needs {} to {} simulated nodes: try --nodes {DEFAULT_NODES}",
            demo::NODES.start(),
            demo::NODES.end()
        );
        directory.write("nodes", nodes.to_string())?;

        if options.join.is_none()
            && let Some(root) = directory.read("join")?
        {
            (options.join, options.cluster) = (
                Some(root.into()),
                directory.read("cluster")?.unwrap_or_default(),
            );
        }
        let mut home = None;
        if let Some(root) = &options.join {
            ensure!(
                options.cluster != HOME,
                "give --cluster a name other than {HOME}, such as west"
            );
            let joined = Home::join(root, &options.cluster, &directory).await;
            let joined =
                home.insert(joined.with_context(|| format!("cannot --join {}", root.display()))?);
            options.database_url = Some(joined.database_url.clone());
        }
        let slurm = match options.slurm {
            true => Some(Slurm::prepare(&directory).await?),
            false => None,
        };
        let (kubernetes, given_cluster) = match &options.kubeconfig {
            None => (Kit::ControlPlane, None),
            Some(path) => {
                let unusable = || format!("cannot use --kubeconfig {}", path.display());
                let cluster = Cluster::open(path).await.with_context(unusable)?;
                cluster.check().await.with_context(unusable)?;
                (Kit::Kubectl, Some(cluster))
            }
        };
        let major = postgres::major_version(&directory);
        let postgres = match &options.database_url {
            None => Kit::Postgres { major },
            Some(url) => postgres::check(url).await.map(|()| Kit::Psql)?,
        };
        let [kubernetes, postgres] = tools::provide([kubernetes, postgres]).await?;
        directory.link("kubectl", &kubernetes.path("kubectl")?)?;
        directory.link("psql", &postgres.path("psql")?)?;
        directory.link("sluice", this_program()?)?;
        Ok(Self {
            options,
            directory,
            nodes,
            home,
            given_cluster,
            kubernetes,
            postgres,
            slurm,
        })
    }

    async fn serve(&self, supervisor: &Supervisor) -> Result<Infallible> {
        let began = Instant::now();
        say!("Starting; logs are in {}", self.directory.logs().display());
        let mut ports = Ports::default();
        let Started {
            cluster,
            database_url,
            dashboard,
        } = tokio::select! {
            started = self.start(supervisor, &mut ports) => started?,
            error = supervisor.failure() => return Err(error),
        };
        let env = quote(&self.directory.path("env").to_string_lossy());
        let seconds = began.elapsed().as_secs_f64();
        say!("Ready in {seconds:.1} s. Ctrl-C stops everything. In another shell:\n\n  . {env}\n");
        say!("The dashboard is at {dashboard}\n");

        let demo = async {
            if self.options.demo
                && let Err(error) =
                    demo::run(&cluster.client, &database_url, self.nodes, &env, &dashboard).await
            {
                say!("The demo stopped: {}", plainly(&error));
            }
        };
        tokio::join!(
            simulated::run(cluster.client.clone(), self.given_cluster.is_none()),
            cluster.renew(&self.directory, &ACCOUNTS),
            demo,
        );
        pending().await
    }

    /// Returns once `env` is written.
    async fn start(&self, supervisor: &Supervisor, ports: &mut Ports) -> Result<Started> {
        let directory = &self.directory;
        let mut services = Services::new(
            directory,
            supervisor,
            self.options.config.as_deref(),
            &self.options.cluster,
            ports,
        )?;
        if let Some(slurm) = &self.slurm {
            slurm.configure(directory, ports)?;
            services.expect_bridge(ports)?;
        }
        let slurm = async {
            let Some(slurm) = &self.slurm else {
                return Ok(Vec::new());
            };
            slurm.start(directory, supervisor).await?;
            let bridge_config = services.start_bridge(slurm).await?;
            Ok(vec![
                ("SLURM_CONF", slurm.conf().display().to_string()),
                ("SLUICE_BRIDGE_CONFIG", bridge_config.display().to_string()),
            ])
        };
        let postgres_address = ports.take(directory, "postgres")?;
        let back_end = async {
            let urls = match &self.options.database_url {
                Some(url) => Urls::given(url),
                None => {
                    postgres::start(directory, supervisor, &self.postgres, postgres_address).await?
                }
            };
            // A new database has no tables yet.
            let stale_lease = lease_end(&urls.owner, &self.options.cluster).await;
            services.start_back_end(&urls, self.home.as_ref())?;
            Ok((urls.owner, stale_lease.unwrap_or(None)))
        };
        let front_end = self.start_front_end(supervisor, &services, ports);
        let ((database_url, stale_lease), cluster, slurm_variables) =
            tokio::try_join!(back_end, front_end, slurm)?;

        let token = match &self.home {
            Some(home) => home.token.clone(),
            None => cluster.user_token().await?,
        };
        let mut variables = services.cli_variables(token).to_vec();
        services.until_answering(&variables).await?;
        until_leading(&database_url, &self.options.cluster, stale_lease).await?;
        if self.slurm.is_some() {
            until_slurm_is_a_pool(&database_url).await?;
        }
        cluster.until_admitting().await?;
        variables.extend([
            ("KUBECONFIG", cluster.kubeconfig.display().to_string()),
            ("DATABASE_URL", database_url.clone()),
            ("DASHBOARD_URL", services.dashboard_url()),
        ]);
        variables.extend(slurm_variables);
        services.publish_metrics()?;
        directory.publish_env(&variables)?;
        Ok(Started {
            cluster,
            database_url,
            dashboard: services.dashboard_url(),
        })
    }

    async fn start_front_end(
        &self,
        supervisor: &Supervisor,
        services: &Services<'_>,
        ports: &mut Ports,
    ) -> Result<Cluster> {
        let cluster = match &self.given_cluster {
            Some(cluster) => cluster.clone(),
            None => {
                let plane = ControlPlane::new(&self.directory, &self.kubernetes, ports)?;
                let cluster = Cluster::open(&plane.start_server(supervisor).await?).await?;
                cluster.until_serving().await?;
                plane.start_clients(supervisor)?;
                cluster
            }
        };
        services
            .start_front_end(&cluster, self.given_cluster.is_none())
            .await?;
        simulated::create_nodes(&cluster.client, self.nodes).await?;
        if self.given_cluster.is_none() {
            cluster.until_controllers_work().await?;
        }
        Ok(cluster)
    }
}
