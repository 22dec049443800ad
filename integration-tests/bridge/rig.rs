//! A bridge of the test's own, on a stack's Slurm, with the test as its controller.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    net::TcpListener,
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command},
    sync::{Arc, Mutex},
};

use nix::unistd::User;
use serde_json::json;
use sluice_proto::internal::{self, LaunchState, slurm_bridge_client::SlurmBridgeClient};
use sluice_runtime::{Channel, Context, Service};
use tempfile::TempDir;
use tonic::Code;

use crate::harness::{Output, SLUICE, Stack, images};

/// What one watch has been told.
#[derive(Debug, Default)]
pub(super) struct Seen {
    pub(super) cluster: internal::SlurmCluster,
    pub(super) launches: BTreeMap<String, internal::Launch>,
    pub(super) kept: BTreeSet<String>,
    /// Every version of every launch.
    pub(super) history: Vec<internal::Launch>,
}

pub(super) struct Rig {
    pub(super) stack: Arc<Stack>,
    home: TempDir,
    image: PathBuf,
    address: String,
    /// Who runs the bridge, if not whoever runs the test.
    user: Option<User>,
    process: Mutex<Option<Child>>,
    seen: Mutex<Arc<Mutex<Seen>>>,
}

impl Rig {
    pub(super) async fn start(stack: Arc<Stack>) -> Self {
        Self::start_as(stack, None).await
    }

    pub(super) async fn start_as(stack: Arc<Stack>, user: Option<User>) -> Self {
        let home = TempDir::new().unwrap();
        let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
        let rig = Self {
            stack,
            image: images::busybox_sif(home.path()),
            home,
            address: free.unwrap().to_string(),
            user,
            process: Mutex::default(),
            seen: Mutex::default(),
        };
        let path = format!("{}:{}", rig.path("").display(), rig.stack.var("PATH"));
        let mut tls = rig.tls(Service::SlurmBridge);
        if let Some(user) = &rig.user {
            let give = |path: &Path| chown(path, Some(user.uid.as_raw()), None).unwrap();
            give(rig.home.path());
            for (name, file) in tls.as_object_mut().unwrap() {
                fs::copy(file.as_str().unwrap(), rig.path(name)).unwrap();
                give(&rig.path(name));
                *file = json!(rig.path(name));
            }
        }
        let config = json!({
            "tls": tls,
            "slurm_bridge": {
                "listen": rig.address,
                "directory": rig.path("shared"),
                "slurm_conf": rig.stack.var("SLURM_CONF"),
                "environment": {"PATH": path},
                "apptainer": images::apptainer(),
                "image_paths": [rig.image],
                "pod_address": "127.0.0.1",
                "accounts": {"lab": "physics", "annex": "biology"},
                "command_timeout": "5s",
                "storage_delay": "1s",
                "poll_interval": "500ms",
            },
        });
        fs::write(rig.path("config.yaml"), config.to_string()).unwrap();
        rig.restart().await;
        rig
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn tls(&self, service: Service) -> serde_json::Value {
        let file = |name: String| self.stack.dir().join("private").join(name);
        json!({
            "ca": file("sluice-ca.crt".into()),
            "cert": file(format!("{service}.crt")),
            "key": file(format!("{service}.key")),
        })
    }

    pub(super) fn client_as(&self, service: Service) -> SlurmBridgeClient<Channel> {
        let context = Context::new(service, &serde_json::from_value(self.tls(service)).unwrap());
        let channel = context.unwrap().dial(&self.address, Service::SlurmBridge);
        SlurmBridgeClient::new(channel.unwrap())
    }

    pub(super) fn client(&self) -> SlurmBridgeClient<Channel> {
        self.client_as(Service::Controller)
    }

    /// With SIGKILL.
    pub(super) fn kill(&self) {
        if let Some(mut process) = self.process.lock().unwrap().take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub(super) async fn restart(&self) {
        self.kill();
        let mut bridge = Command::new(SLUICE);
        bridge.args(["serve", "slurm-bridge", "--config"]);
        bridge.arg(self.path("config.yaml"));
        if let Some(user) = &self.user {
            bridge.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        // It would make every job fail, if it reached sbatch.
        bridge.env("SBATCH_RESERVATION", "absent");
        let log = self.stack.dir().join("logs/test-bridge.log");
        bridge.stderr(File::options().create(true).append(true).open(log).unwrap());
        *self.process.lock().unwrap() = Some(bridge.spawn().unwrap());

        let watch = async || self.client().watch(internal::WatchRequest {}).await.ok();
        let mut stream = self.stack.eventually("a watch", watch).await.into_inner();
        let seen = Arc::<Mutex<Seen>>::default();
        *self.seen.lock().unwrap() = Arc::clone(&seen);
        tokio::spawn(async move {
            while let Ok(Some(message)) = stream.message().await {
                seen.lock().unwrap().apply(message);
            }
        });
        let is_ready = |seen: &Seen| seen.cluster.answering && seen.cluster.partitions_known;
        self.until("Slurm", is_ready).await;
    }

    pub(super) fn seen<T>(&self, read: impl FnOnce(&Seen) -> T) -> T {
        read(&self.seen.lock().unwrap().lock().unwrap())
    }

    pub(super) async fn until(&self, what: &str, holds: impl Fn(&Seen) -> bool) {
        self.stack
            .eventually(what, async || self.seen(&holds))
            .await;
    }

    pub(super) async fn until_launch(
        &self,
        name: &str,
        holds: impl Fn(&internal::Launch) -> bool,
    ) -> internal::Launch {
        let probe = async || {
            let launch = self.seen(|seen| seen.launches.get(name).cloned())?;
            let is_hopeless = launch.state() == LaunchState::Ended && !holds(&launch);
            assert!(!is_hopeless, "it ended instead: {launch:#?}");
            holds(&launch).then_some(launch)
        };
        self.stack
            .eventually(&format!("launch {name}"), probe)
            .await
    }

    pub(super) async fn until_ended(
        &self,
        name: &str,
        ending: internal::LaunchEnding,
    ) -> internal::Launch {
        self.until_launch(name, |l| l.ending() == ending).await
    }

    /// Until its first pod has printed something.
    pub(super) async fn until_running(&self, name: &str) -> internal::Launch {
        let launch = self
            .until_launch(name, |l| !l.pods[0].node.is_empty())
            .await;
        let has_printed = async || !self.log(&launch.pods[0].uid).await.is_empty();
        self.stack.eventually("output", has_printed).await;
        launch
    }

    /// A launch of pods named `NAME-0` and so on, with these CPUs, that run `script`.
    pub(super) fn request(
        &self,
        name: &str,
        cpus: &[u64],
        script: &str,
    ) -> internal::SubmitRequest {
        let pod = |(index, cpus): (u32, &u64)| internal::ResolvedPod {
            uid: format!("{name}-{index}"),
            name: format!("{name}-{index}"),
            namespace: "lab".into(),
            index,
            grace_period_seconds: 60,
            containers: vec![internal::PodContainer {
                name: "main".into(),
                image: self.image.display().to_string(),
                command: ["sh", "-c", script].map(String::from).into(),
                ..Default::default()
            }],
            request: Some(internal::PodRequest {
                cpu_millis: cpus * 1000,
                memory_bytes: 100 << 20,
                gpus: 0,
            }),
            ..Default::default()
        };
        internal::SubmitRequest {
            name: name.into(),
            partition: "slurm".into(),
            namespace: "lab".into(),
            pods: (0..).zip(cpus).map(pod).collect(),
            ..Default::default()
        }
    }

    /// Tries again when told to.
    pub(super) async fn submit(&self, request: &internal::SubmitRequest) -> internal::Launch {
        let submit = async || match self.client().submit(request.clone()).await {
            Err(status) if status.code() == Code::Unavailable => None,
            answer => answer.unwrap().into_inner().launch,
        };
        self.stack.eventually("a submission", submit).await
    }

    pub(super) async fn release(&self, name: &str) {
        let request = internal::ReleaseRequest { name: name.into() };
        self.client().release(request).await.unwrap();
    }

    /// Submits and releases, and returns the Slurm id.
    pub(super) async fn run(&self, request: &internal::SubmitRequest) -> String {
        let launch = self.submit(request).await;
        assert_eq!(launch.state(), LaunchState::Held, "{launch:?}");
        self.release(&launch.name).await;
        launch.slurm_id().to_string()
    }

    pub(super) async fn stop(&self, uid: &str) {
        let request = internal::StopRequest {
            uid: uid.into(),
            grace_seconds: 60,
        };
        self.client().stop(request).await.unwrap();
    }

    pub(super) async fn log(&self, uid: &str) -> String {
        self.read_log(uid, internal::LogsRequest::default()).await
    }

    pub(super) async fn read_log(&self, uid: &str, mut request: internal::LogsRequest) -> String {
        (request.uid, request.container) = (uid.into(), "main".into());
        let mut stream = self.client().logs(request).await.unwrap().into_inner();
        let mut bytes = Vec::new();
        while let Some(piece) = stream.message().await.unwrap() {
            bytes.extend(piece.data);
        }
        String::from_utf8(bytes).unwrap()
    }

    pub(super) fn slurm(&self, program: &str, arguments: &[&str]) -> String {
        Output::of(self.stack.command(program).args(arguments)).ok()
    }

    /// The states of all Slurm's jobs of that name, sorted.
    pub(super) fn jobs_named(&self, name: &str) -> Vec<String> {
        let listed = self.slurm("squeue", &["-h", "-tall", "-ST", "-o%T", "-n", name]);
        let mut states: Vec<_> = listed.lines().map(String::from).collect();
        states.sort();
        states
    }

    /// Has the bridge's next sbatch run `script` instead, in which `sbatch` is the real one.
    pub(super) fn intercept_sbatch(&self, script: &str) {
        self.wrap_sbatch(&format!("rm \"$0\"\n{script}"));
    }

    /// The same for every sbatch, until the file `sbatch` is removed.
    pub(super) fn wrap_sbatch(&self, script: &str) {
        let (file, draft) = (self.path("sbatch"), self.path("sbatch.new"));
        let home = self.home.path();
        let text = format!("#!/bin/sh\nPATH=${{PATH#*:}}\ncd {home:?}\n{script}\n");
        fs::write(&draft, text).unwrap();
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)).unwrap();
        fs::rename(draft, file).unwrap();
    }

    pub(super) async fn until_file(&self, path: &Path) {
        self.stack
            .eventually("a file", async || path.exists())
            .await;
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Seen {
    fn apply(&mut self, message: internal::WatchResponse) {
        if let Some(cluster) = message.cluster {
            self.cluster = cluster;
        }
        for launch in message.launches {
            self.history.push(launch.clone());
            self.launches.insert(launch.name.clone(), launch);
        }
        let forgotten = message.forgotten_launches;
        self.launches.retain(|name, _| !forgotten.contains(name));
        self.kept
            .extend(message.kept_pods.into_iter().map(|p| p.uid));
        self.kept.retain(|uid| !message.removed_pods.contains(uid));
    }
}
