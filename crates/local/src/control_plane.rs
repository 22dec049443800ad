//! A private Kubernetes control plane, with no kubelets.

use std::{
    ffi::OsString,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::Result;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{
    cluster::write_kubeconfig,
    directory::Directory,
    pki::{Authority, Identity, kept_key},
    ports::Ports,
    supervisor::{Process, Supervisor, Tier},
    tether::tethered,
    tools::Programs,
    wait,
};

/// In effect no limit: the clients' defaults, of tens of requests a second, suit shared servers.
const REQUESTS_A_SECOND: u32 = 10_000;

const SIGNING_KEY: &str = "service-accounts.key";

/// Each holder of a static token: its kubeconfig's name, its user and its group.
const USERS: [(&str, &str, &str); 3] = [
    ("admin", "admin", "system:masters"),
    (
        "kube-controller-manager",
        "system:kube-controller-manager",
        "system:authenticated",
    ),
    (
        "kube-scheduler",
        "system:kube-scheduler",
        "system:authenticated",
    ),
];

pub(crate) struct ControlPlane<'a> {
    directory: &'a Directory,
    programs: &'a Programs,
    authority: Authority,
    etcd: SocketAddr,
    etcd_peer: SocketAddr,
    api: SocketAddr,
}

impl<'a> ControlPlane<'a> {
    pub(crate) fn new(
        directory: &'a Directory,
        programs: &'a Programs,
        ports: &mut Ports,
    ) -> Result<Self> {
        Ok(Self {
            directory,
            programs,
            authority: Authority::open(directory, "kubernetes")?,
            etcd: ports.take(directory, "etcd")?,
            etcd_peer: ports.take(directory, "etcd-peer")?,
            api: ports.take(directory, "kube-apiserver")?,
        })
    }

    /// Starts etcd and the API server, and returns the administrator's kubeconfig.
    pub(crate) async fn start_server(&self, supervisor: &Supervisor) -> Result<PathBuf> {
        let etcd = Authority::open(self.directory, "etcd")?;
        supervisor.start(self.etcd(&etcd.issue(self.directory, "etcd", vec![])?)?);
        let api_server = self.api_server(&etcd.issue(self.directory, "etcd-client", vec![])?)?;
        wait::listening("etcd", self.etcd).await?;
        supervisor.start(api_server);
        Ok(self.kubeconfig("admin"))
    }

    /// Starts the API server's own clients, which give up if it is not ready.
    pub(crate) fn start_clients(&self, supervisor: &Supervisor) -> Result<()> {
        supervisor.start(self.controller_manager()?);
        supervisor.start(self.client("kube-scheduler", vec![])?);
        Ok(())
    }

    fn etcd(&self, identity: &Identity) -> Result<Process> {
        let (client, peer) = (self.etcd, self.etcd_peer);
        let mut flags = vec![
            file("data-dir", &self.directory.path("etcd")),
            format!("--listen-client-urls=https://{client}").into(),
            format!("--advertise-client-urls=https://{client}").into(),
            format!("--listen-peer-urls=https://{peer}").into(),
            format!("--initial-advertise-peer-urls=https://{peer}").into(),
            format!("--initial-cluster=default=https://{peer}").into(),
            // A lone member has only itself to wait for.
            "--heartbeat-interval=20".into(),
            "--election-timeout=200".into(),
            "--logger=zap".into(),
        ];
        for side in ["", "peer-"] {
            flags.extend([
                format!("--{side}client-cert-auth").into(),
                file(&format!("{side}trusted-ca-file"), &identity.ca),
                file(&format!("{side}cert-file"), &identity.cert),
                file(&format!("{side}key-file"), &identity.key),
            ]);
        }
        self.process("etcd", Tier::Store, flags)
    }

    fn api_server(&self, etcd: &Identity) -> Result<Process> {
        let directory = self.directory;
        let serving = self.authority.issue(directory, "kube-apiserver", vec![])?;
        let kubelets = Authority::open(directory, "kubelet")?;
        let to_kubelets = kubelets.issue(directory, "kubelet-client", vec![])?;
        let public_key = kept_key(directory, SIGNING_KEY)?.public_key_pem();
        let public_key = directory.write("service-accounts.pub", public_key)?;
        let flags = vec![
            format!("--bind-address={}", self.api.ip()).into(),
            format!("--advertise-address={}", self.api.ip()).into(),
            format!("--secure-port={}", self.api.port()).into(),
            file("tls-cert-file", &serving.cert),
            file("tls-private-key-file", &serving.key),
            format!("--etcd-servers=https://{}", self.etcd).into(),
            file("etcd-cafile", &etcd.ca),
            file("etcd-certfile", &etcd.cert),
            file("etcd-keyfile", &etcd.key),
            // The only kubelet is Sluice's controller, for the logs of pods on Slurm.
            file(
                "kubelet-certificate-authority",
                &Authority::open(directory, "sluice")?.path,
            ),
            file("kubelet-client-certificate", &to_kubelets.cert),
            file("kubelet-client-key", &to_kubelets.key),
            file("token-auth-file", &self.write_users()?),
            file("service-account-key-file", &public_key),
            file(
                "service-account-signing-key-file",
                &directory.private(SIGNING_KEY),
            ),
            "--service-account-issuer=https://kubernetes.default.svc".into(),
            "--anonymous-auth=false".into(),
            "--authorization-mode=RBAC".into(),
            "--allow-privileged".into(),
            "--service-cluster-ip-range=10.96.0.0/16".into(),
            // The `kubernetes` Service may not have a loopback endpoint.
            "--endpoint-reconciler-type=none".into(),
            // Lets a namespace be kept to its own nodes, and does nothing unless asked.
            "--enable-admission-plugins=PodNodeSelector".into(),
        ];
        self.process("kube-apiserver", Tier::Server, flags)
    }

    /// Writes each user's kubeconfig, and returns the API server's list of them.
    fn write_users(&self) -> Result<PathBuf> {
        let cluster = json!({
            "server": format!("https://{}", self.api),
            "certificate-authority-data": k8s_openapi::ByteString(self.authority.pem().into()),
        });
        let mut list = String::new();
        for (name, user, group) in USERS {
            let token = self.directory.secret(&format!("{name}.token"))?;
            list += &format!("{token},{user},{user},{group}\n");
            write_kubeconfig(self.directory, name, &cluster, json!({ "token": token }))?;
        }
        self.directory.write("tokens.csv", list)
    }

    fn controller_manager(&self) -> Result<Process> {
        let flags = vec![
            file("root-ca-file", &self.authority.path),
            file(
                "service-account-private-key-file",
                &self.directory.private(SIGNING_KEY),
            ),
            "--use-service-account-credentials".into(),
            // It would taint every node that sends no heartbeats, and evict its pods.
            "--controllers=*,-node-lifecycle-controller".into(),
            // It creates this directory if it can.
            file(
                "flex-volume-plugin-dir",
                &self.directory.private("volume-plugins"),
            ),
        ];
        self.client("kube-controller-manager", flags)
    }

    /// A lone client of the API server, which serves nothing itself.
    fn client(&self, name: &'static str, mut flags: Vec<OsString>) -> Result<Process> {
        flags.extend([
            file("kubeconfig", &self.kubeconfig(name)),
            format!("--kube-api-qps={REQUESTS_A_SECOND}").into(),
            format!("--kube-api-burst={REQUESTS_A_SECOND}").into(),
            "--leader-elect=false".into(),
            "--secure-port=0".into(),
        ]);
        self.process(name, Tier::Client, flags)
    }

    fn kubeconfig(&self, name: &str) -> PathBuf {
        self.directory.private(&format!("{name}.kubeconfig"))
    }

    fn process(&self, name: &'static str, tier: Tier, flags: Vec<OsString>) -> Result<Process> {
        let mut command = tethered(Signal::SIGKILL)?;
        command.arg(self.programs.path(name)?).args(flags);
        // Nothing ambient, such as a proxy or another cluster's address, may reach it.
        command.env_clear();
        command.envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "GOGC"));
        if name == "etcd" && cfg!(target_arch = "aarch64") {
            command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        Ok(Process::new(name, tier, command))
    }
}

fn file(flag: &str, path: &Path) -> OsString {
    let mut text = OsString::from(format!("--{flag}="));
    text.push(path);
    text
}
