//! A stack whose four core services are replaced by two replicas each, with a proxy on every link.

use std::{collections::HashMap, fs, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use serde_json::{Value, json};
use sqlx::PgPool;
use tempfile::TempDir;
use tokio::time::timeout;

use super::{
    inject,
    plan::{Link, Process},
    proxy::{ApiTap, Proxy, Trouble},
    replica::{Port, Replica},
};
use crate::harness::{Launch, Scope, Stack, images};

pub(super) const TIMEOUTS: &str = "[queue]\nassume_timeout = \"6s\"\nlost_node_grace = \"1s\"\n";

const CORE: [(Process, &str); 4] = [
    (Process::Controller, "controller"),
    (Process::Queue, "queue"),
    (Process::Matcher, "matcher"),
    (Process::Webhook, "webhook"),
];

pub(super) struct Rig {
    replicas: HashMap<Process, Vec<Replica>>,
    /// Each matcher has its own, since each is dialled by its own address.
    proxies: HashMap<Link, Vec<Proxy>>,
    pub(super) tap: Arc<ApiTap>,
    database: PgPool,
    _plain_api_server: Replica,
    admission_ports: [Port; 2],
    pub(super) stack: Arc<Stack>,
    /// What pods on Slurm may write to.
    pub(super) disk: TempDir,
}

impl Rig {
    pub(super) async fn with_slurm(launch: Launch) -> Self {
        let disk = TempDir::new().unwrap();
        images::busybox_sif(disk.path());
        let config = format!(
            "{TIMEOUTS}[slurm_bridge]\nhost_paths = [{:?}]\naccounts = {{ \"*\" = \"default\" }}\n",
            disk.path()
        );
        Self::on(launch.config(&config).arg("--slurm").start(), disk).await
    }

    pub(super) async fn without_slurm(launch: Launch, config: &str) -> Self {
        Self::on(launch.config(config).start(), TempDir::new().unwrap()).await
    }

    async fn on(stack: Arc<Stack>, disk: TempDir) -> Self {
        let ports = HashMap::from(CORE.map(|(it, _)| (it, [Port::free(), Port::free()])));
        let admission_ports = [Port::free(), Port::free()];
        let plain_api_server = plain_api_server(&stack);
        let both = |ports: &[Port; 2]| ports.iter().map(Port::address).collect();
        let mut links = vec![
            (Link::Queue, both(&ports[&Process::Queue])),
            (Link::Controller, both(&ports[&Process::Controller])),
            (Link::Webhook, both(&admission_ports)),
            (Link::Postgres, Vec::from_iter(address(&stack, "postgres"))),
            (Link::ApiServer, vec![plain_api_server.port.address()]),
        ];
        links.extend(address(&stack, "slurm-bridge").map(|it| (Link::Bridge, vec![it])));
        let matchers = ports[&Process::Matcher].iter();
        links.extend(matchers.map(|it| (Link::Matcher, vec![it.address()])));
        let (tap, mut proxies) = (Arc::<ApiTap>::default(), HashMap::<_, Vec<_>>::new());
        for (link, backends) in links {
            let proxy = Proxy::start(backends, (link == Link::ApiServer).then(|| tap.clone()));
            proxies.entry(link).or_default().push(proxy.await);
        }
        let mut rig = Self {
            replicas: HashMap::new(),
            proxies,
            tap,
            database: stack.database(),
            _plain_api_server: plain_api_server,
            admission_ports,
            stack,
            disk,
        };
        rig.cheapen_logins().await;
        rig.redirect_admission().await;
        rig.replace_services(ports).await;
        rig
    }

    /// Unoptimised, SCRAM costs more than all else that a queue does after losing its connections.
    async fn cheapen_logins(&self) {
        let rules = self.stack.dir().join("postgres/data/pg_hba.conf");
        let text = fs::read_to_string(&rules).unwrap();
        fs::write(rules, text.replace("scram-sha-256", "password")).unwrap();
        let reload = sqlx::query("select pg_reload_conf()");
        reload.execute(&self.database).await.unwrap();
    }

    async fn redirect_admission(&self) {
        let t = Scope::named(self.stack.clone(), "default").await;
        let rules = t.kubectl(&["get", "mutatingwebhookconfigurations", "-o=json"]);
        let old = address(&self.stack, "admission").unwrap().to_string();
        let new = self.address(Link::Webhook).to_string();
        t.apply(&rules.ok().replace(&old, &new)).ok();
        t.apply(inject::POLICY).ok();
    }

    async fn replace_services(&mut self, mut ports: HashMap<Process, [Port; 2]>) {
        let postgres = address(&self.stack, "postgres").unwrap().to_string();
        let url = self.stack.var("DATABASE_URL");
        let url = url.replace(&postgres, &self.address(Link::Postgres).to_string());
        for (process, name) in CORE {
            let line = fs::read_to_string(format!("/proc/{}/cmdline", self.stack.pid(name)));
            let line = line.unwrap();
            if process == Process::Controller {
                // This saves waiting for its lease.
                self.stack.kill(name).await;
            }
            // `sluice up` would replace a dead one.
            self.stack.freeze(name);
            for (index, port) in ports.remove(&process).unwrap().into_iter().enumerate() {
                let mut arguments: Vec<_> = line.split_terminator('\0').map(String::from).collect();
                let listen = arguments.iter().position(|it| it == "--listen").unwrap();
                arguments[listen + 1] = port.address().to_string();
                for setting in self.settings(process, index) {
                    arguments.extend(["--set".into(), setting]);
                }
                let replica = Replica::start(&self.stack, &format!("{name}-{index}"), port, |it| {
                    it.args(arguments).env("SLUICE_QUEUE__DATABASE_URL", &url);
                });
                self.replicas.entry(process).or_default().push(replica);
            }
        }
        self.until_led().await;
    }

    /// What differs from the settings that `sluice up` gave.
    fn settings(&self, process: Process, index: usize) -> Vec<String> {
        let queue = self.address(Link::Queue);
        let matcher = self.proxies[&Link::Matcher][index].address;
        let mut settings = match process {
            Process::Queue => vec![
                format!("queue.controller={}", self.address(Link::Controller)),
                format!("queue.matcher={matcher}"),
            ],
            Process::Controller => vec![
                format!("controller.queue={queue}"),
                format!("controller.kubeconfig={}", self.kubeconfig().display()),
                "controller.kubelet_client_ca=".into(),
            ],
            Process::Matcher => vec![
                format!("matcher.queue={queue}"),
                format!("matcher.address={matcher}"),
            ],
            Process::Webhook => vec![
                format!("webhook.queue={queue}"),
                format!(
                    "webhook.admission_listen={}",
                    self.admission_ports[index].address()
                ),
            ],
            Process::Bridge => Vec::new(),
        };
        if self.proxies.contains_key(&Link::Bridge) {
            let bridge = self.address(Link::Bridge);
            settings.push(format!("controller.slurm_bridge={bridge}"));
        }
        settings.push("telemetry.metrics_listen=".into());
        settings
    }

    /// The controller's own, but by way of the proxy.
    fn kubeconfig(&self) -> PathBuf {
        let own = fs::read(controllers_kubeconfig(&self.stack)).unwrap();
        let mut file: Value = serde_json::from_slice(&own).unwrap();
        let server = format!("http://{}", self.address(Link::ApiServer));
        file["clusters"][0]["cluster"] = json!({ "server": server });
        let mut kept = tempfile::NamedTempFile::new_in(self.stack.dir().join("private")).unwrap();
        serde_json::to_writer(&mut kept, &file).unwrap();
        kept.keep().unwrap().1
    }

    /// Waits until replicas of the rig lead, and both matchers have enlisted.
    pub(super) async fn until_led(&self) {
        let addresses = |it: &[Replica]| Vec::from_iter(it.iter().map(|it| it.port.address()));
        let controllers = addresses(self.replicas(Process::Controller));
        let matchers = self.proxies[&Link::Matcher].iter().map(|it| it.address);
        let texts = |all: Vec<SocketAddr>| Vec::from_iter(all.iter().map(ToString::to_string));
        let (controllers, matchers) = (texts(controllers), texts(matchers.collect()));
        let is_led = async || {
            let query = sqlx::query_scalar(
                "select exists (select from sluice.clusters where address = any($1) and expires_at > now())
                    and (select count(*) from sluice.matchers where address = any($2) and expires_at > now()) = 2
                    and (select bool_and(matcher = any($2)) from sluice.deals)",
            );
            let answer = query.bind(&controllers).bind(&matchers);
            answer.fetch_one(&self.database).await.unwrap_or(false)
        };
        self.stack.eventually("the replicas to lead", is_led).await;
    }

    pub(super) fn address(&self, link: Link) -> SocketAddr {
        self.proxies[&link][0].address
    }

    pub(super) fn trouble(&self, link: Link, change: impl Fn(&mut Trouble)) {
        for proxy in &self.proxies[&link] {
            proxy.trouble.send_modify(&change);
        }
    }

    pub(super) fn replicas(&self, process: Process) -> &[Replica] {
        &self.replicas[&process]
    }

    /// Which replica leads, or led last. Webhooks have no leader.
    pub(super) async fn leader(&self, process: Process) -> usize {
        if process == Process::Matcher {
            let dealt = "select matcher from dashboard.pools where name = 'default'";
            let dealt = sqlx::query_scalar::<_, String>(dealt).fetch_one(&self.database);
            let dealt = timeout(Duration::from_secs(1), dealt).await;
            let second = self.proxies[&Link::Matcher][1].address.to_string();
            return matches!(dealt, Ok(Ok(address)) if address == second).into();
        }
        let began = |index: usize| self.replicas(process)[index].last_said("\"leading");
        (began(1) > began(0)).into()
    }

    /// Those that are not running, which after healing is by no fault of the test's.
    pub(super) fn dead(&self) -> Vec<Process> {
        let has_died = |process: &Process| !self.replicas(*process).iter().all(Replica::is_running);
        self.replicas.keys().copied().filter(has_died).collect()
    }
}

/// Where `sluice up` has something listen, if it does.
fn address(stack: &Stack, name: &str) -> Option<SocketAddr> {
    let port = fs::read_to_string(stack.dir().join(format!("private/{name}.port"))).ok()?;
    format!("127.0.0.1:{port}").parse().ok()
}

fn controllers_kubeconfig(stack: &Stack) -> PathBuf {
    stack.dir().join("private/sluice-controller.kubeconfig")
}

/// The API server without TLS, so that a proxy can read what passes.
fn plain_api_server(stack: &Stack) -> Replica {
    let port = Port::free();
    let flag = format!("--port={}", port.address().port());
    Replica::start(stack, "kubectl-proxy", port, |command| {
        command.args(["kubectl", "proxy", "--address=127.0.0.1", &flag]);
        command.env("KUBECONFIG", controllers_kubeconfig(stack));
    })
}
