//! A private containerd and a kubelet, with all their files on the sandbox's own file systems.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::Path,
    process::{Child, Command},
};

use serde_json::json;
use sha2::{Digest, Sha256};

use super::sandbox::{ADDRESS, Cgroups};
use crate::harness::{Output, Scope};

pub(super) const NAME: &str = "real";
/// Busybox. Left to itself it sleeps, so it also serves as each pod's sandbox.
pub(super) const IMAGE: &str = "sluice.test/busybox:1";

const HOME: &str = "/var/lib/node";
const SOCKET: &str = "/run/node/containerd.sock";
const POD_LOGS: &str = "/var/log/pods";

pub(super) struct Node(Vec<Child>);

impl Node {
    /// Returns once it can take pods.
    pub(super) async fn start(t: &Scope) -> Self {
        let mut node = Self(Vec::new());
        fs::create_dir_all(format!("{HOME}/cni")).unwrap();
        let mut containerd = Command::new("containerd");
        node.spawn(
            t,
            "containerd",
            containerd.args(["--config", &containerd_config()]),
        );
        t.eventually("containerd", async || Path::new(SOCKET).exists())
            .await;
        let mut import = Command::new("ctr");
        import.args([
            "--address",
            SOCKET,
            "--namespace",
            "k8s.io",
            "images",
            "import",
        ]);
        Output::of(import.args(["--snapshotter", "native", &image_archive()])).ok();

        let kubectl = fs::canonicalize(t.stack.dir().join("bin/kubectl")).unwrap();
        let mut kubelet = Command::new(kubectl.with_file_name("kubelet"));
        kubelet
            .args([
                "--config",
                &kubelet_config(),
                "--kubeconfig",
                &t.stack.var("KUBECONFIG"),
            ])
            .args([
                "--root-dir",
                &format!("{HOME}/kubelet"),
                "--cert-dir",
                &format!("{HOME}/pki"),
            ])
            .args(["--hostname-override", NAME, "--node-ip", ADDRESS]);
        node.spawn(t, "kubelet", &mut kubelet);
        let wait = [
            "wait",
            "--for=condition=Ready",
            "--timeout=1s",
            "node",
            NAME,
        ];
        t.eventually("the node to be ready", async || t.kubectl(&wait).success)
            .await;
        // The controller that would lift this taint is not run.
        t.patch_node(NAME, json!({ "spec": { "taints": null } }))
            .await;
        node
    }

    fn spawn(&mut self, t: &Scope, name: &str, command: &mut Command) {
        let log = File::create(t.stack.dir().join(format!("logs/{name}.log"))).unwrap();
        command
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        let child = command.stdout(log.try_clone().unwrap()).stderr(log).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot run {name}: {error}"));
        Cgroups::enclose(child.id());
        self.0.push(child);
    }

    /// The lines that a pod's container has printed.
    pub(super) fn log(&self, pod: &str) -> Vec<String> {
        let mut pods = fs::read_dir(POD_LOGS).unwrap().map(|it| it.unwrap().path());
        let directory = pods.find(|it| it.to_string_lossy().contains(&format!("_{pod}_")));
        let text = fs::read_to_string(directory.unwrap().join("main/0.log")).unwrap();
        // Each line has a time, a stream and a tag before it.
        let printed = |line: &str| Some(line.splitn(4, ' ').nth(3)?.to_owned());
        text.lines().filter_map(printed).collect()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        for child in self.0.iter_mut().rev() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

fn write(name: &str, text: impl ToString) -> String {
    let path = format!("{HOME}/{name}");
    fs::write(&path, text.to_string()).unwrap();
    path
}

fn containerd_config() -> String {
    let network =
        json!({ "cniVersion": "0.4.0", "name": "none", "plugins": [{ "type": "loopback" }] });
    write("cni/loopback.conflist", network);
    let config = format!(
        r#"version = 2
        root = "{HOME}/containerd"
        state = "/run/node/state"
        grpc.address = "{SOCKET}"
        [plugins."io.containerd.internal.v1.opt"]
        path = "{HOME}/opt"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{IMAGE}"
        restrict_oom_score_adj = true
        containerd.snapshotter = "native"
        cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{HOME}/cni" }}
        "#
    );
    write("containerd.toml", config)
}

fn kubelet_config() -> String {
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "address": "127.0.0.1",
        "containerRuntimeEndpoint": format!("unix://{SOCKET}"),
        "cgroupRoot": format!("/{}", Cgroups::root()),
        "podLogsDir": POD_LOGS,
        "volumePluginDir": format!("{HOME}/volume-plugins"),
        "resolvConf": "",
        "oomScoreAdj": 0,
        "makeIPTablesUtilChains": false,
        "failSwapOn": false,
    });
    write("kubelet.json", config)
}

/// In the format of `docker save`.
fn image_archive() -> String {
    let bin = Path::new(HOME).join("root/bin");
    fs::create_dir_all(&bin).unwrap();
    fs::copy("/bin/busybox", bin.join("busybox")).unwrap();
    for applet in ["sh", "sleep", "nc"] {
        symlink("busybox", bin.join(applet)).unwrap();
    }
    let tar = |args: &[&str]| Output::of(Command::new("tar").current_dir(HOME).args(args)).ok();
    tar(&["-cf", "layer.tar", "-C", "root", "."]);
    let digest = Sha256::digest(fs::read(format!("{HOME}/layer.tar")).unwrap());
    let digest = String::from_iter(digest.iter().map(|byte| format!("{byte:02x}")));
    let config = json!({
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "os": "linux",
        "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{digest}")] },
        "config": { "Entrypoint": ["sleep", "86400"], "Env": ["PATH=/bin"] },
    });
    write("config.json", config);
    let manifest =
        json!([{ "Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"] }]);
    write("manifest.json", manifest);
    tar(&[
        "-cf",
        "image.tar",
        "manifest.json",
        "config.json",
        "layer.tar",
    ]);
    format!("{HOME}/image.tar")
}
