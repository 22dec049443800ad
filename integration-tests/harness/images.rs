//! Busybox as a SIF file, and in a registry on loopback.
//!
//! The image's entrypoint is `echo entry`, its command `default`, its directory `/etc` and its
//! user `app` (12:34). It sets `FROM_IMAGE` to `a $b`.

use std::{
    fs::{self, File},
    net::{TcpListener, TcpStream},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::LazyLock,
};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::{Output, needs::on_path, pacing, until};

pub(crate) const REGISTRY_USER: &str = "tester";
pub(crate) const REGISTRY_PASSWORD: &str = "open sesame";
const PASSWORD_HASH: &str = "$2b$04$HkVlw4aCd5ekeXOW0fnuqu/RXF1YkWPjUzaHVJMjTE2hauUwaR38S";

/// Apptainer from `PATH`, or else the one that `sluice up --slurm` installs.
pub(crate) fn apptainer() -> &'static Path {
    static FOUND: LazyLock<PathBuf> = LazyLock::new(|| {
        // On its own thread, since the caller may be inside a runtime.
        let install = || tokio::runtime::Runtime::new()?.block_on(sluice_local::apptainer());
        on_path("apptainer").unwrap_or_else(|| std::thread::spawn(install).join().unwrap().unwrap())
    });
    &FOUND
}

/// Builds `busybox.sif` in `directory`.
pub(crate) fn busybox_sif(directory: &Path) -> PathBuf {
    pacing::until_admitted();
    let layout = oci_layout("sif");
    let sif = directory.join("busybox.sif");
    let path = format!(
        "{}:/usr/sbin:/usr/bin:/bin",
        apptainer().parent().unwrap().display()
    );
    let mut build = Command::new(apptainer());
    build
        .env("PATH", path)
        .args(["build", "--disable-cache"])
        .arg(&sif);
    Output::of(build.arg(format!("oci:{}", layout.path().display()))).ok();
    sif
}

/// The image, with `mark` in its file `/mark`.
fn oci_layout(mark: &str) -> TempDir {
    let layout = TempDir::new().unwrap();
    let blobs = layout.path().join("blobs/sha256");
    fs::create_dir_all(&blobs).unwrap();
    let blob = |kind: &str, bytes: &[u8]| -> Value {
        let hash: String = Sha256::digest(bytes)
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        fs::write(blobs.join(&hash), bytes).unwrap();
        let kind = format!("application/vnd.oci.image.{kind}");
        json!({"mediaType": kind, "digest": format!("sha256:{hash}"), "size": bytes.len()})
    };
    let layer = blob("layer.v1.tar", &busybox_tar(mark));
    let config = json!({
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "os": "linux",
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        "config": {
            "Entrypoint": ["echo", "entry"], "Cmd": ["default"], "WorkingDir": "/etc",
            "User": "app", "Env": ["PATH=/bin", "FROM_IMAGE=a $b"],
        },
    });
    let config = blob("config.v1+json", config.to_string().as_bytes());
    let manifest = json!({"schemaVersion": 2, "config": config, "layers": [layer]});
    let manifest = blob("manifest.v1+json", manifest.to_string().as_bytes());
    let index = json!({"schemaVersion": 2, "manifests": [manifest]});
    fs::write(layout.path().join("index.json"), index.to_string()).unwrap();
    fs::write(
        layout.path().join("oci-layout"),
        r#"{"imageLayoutVersion":"1.0.0"}"#,
    )
    .unwrap();
    layout
}

fn busybox_tar(mark: &str) -> Vec<u8> {
    let busybox = on_path("busybox").expect("install busybox-static");
    let directory = TempDir::new().unwrap();
    let root = directory.path().join("root");
    for folder in ["bin", "etc"] {
        fs::create_dir_all(root.join(folder)).unwrap();
    }
    fs::copy(&busybox, root.join("bin/busybox")).unwrap();
    let applets = Output::of(Command::new(busybox).arg("--list")).ok();
    for applet in applets.lines().filter(|applet| *applet != "busybox") {
        symlink("busybox", root.join("bin").join(applet)).unwrap();
    }
    fs::write(
        root.join("etc/passwd"),
        "root:x:0:0::/root:/bin/sh\napp:x:12:34::/home/app:/bin/sh\n",
    )
    .unwrap();
    fs::write(root.join("mark"), mark).unwrap();
    let tar = Command::new("tar")
        .args(["-c", "."])
        .current_dir(root)
        .output()
        .unwrap();
    assert!(tar.status.success());
    tar.stdout
}

/// A plain-HTTP registry, which stops when dropped.
pub(crate) struct Registry {
    /// `127.0.0.1:port`.
    pub(crate) address: String,
    process: Child,
    directory: TempDir,
}

impl Registry {
    /// With `private`, it admits only [`REGISTRY_USER`].
    pub(crate) async fn start(private: bool) -> Self {
        let directory = TempDir::new().unwrap();
        let file = |name| directory.path().join(name);
        let address = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .to_string();
        let mut config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": file("data")}},
            "http": {"addr": address},
        });
        if private {
            fs::write(file("users"), format!("{REGISTRY_USER}:{PASSWORD_HASH}\n")).unwrap();
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": file("users")}});
        }
        fs::write(file("config.yml"), config.to_string()).unwrap();
        let mut command = Command::new("docker-registry");
        command
            .arg("serve")
            .arg(file("config.yml"))
            .env("OTEL_TRACES_EXPORTER", "none");
        command
            .stdout(File::create(file("access.log")).unwrap())
            .stderr(Stdio::null());
        let process = command.spawn().expect("install docker-registry");
        let registry = Self {
            address,
            process,
            directory,
        };
        until("the registry listens", async || {
            TcpStream::connect(&registry.address).is_ok()
        })
        .await;
        registry
    }

    /// Pushes the image as `name`, with `mark` in its file `/mark`. Returns the whole reference.
    pub(crate) fn push(&self, name: &str, mark: &str) -> String {
        let layout = oci_layout(mark);
        let reference = format!("{}/{name}", self.address);
        let mut copy = Command::new("skopeo");
        copy.args([
            "--insecure-policy",
            "copy",
            "--dest-tls-verify=false",
            "--dest-creds",
        ]);
        copy.arg(format!("{REGISTRY_USER}:{REGISTRY_PASSWORD}"));
        copy.arg(format!("oci:{}", layout.path().display()));
        Output::of(copy.arg(format!("docker://{reference}"))).ok();
        reference
    }

    /// How many layers and configurations it has been asked for.
    pub(crate) fn downloads(&self) -> usize {
        let log = fs::read_to_string(self.directory.path().join("access.log")).unwrap();
        log.lines()
            .filter(|line| line.contains("\"GET ") && line.contains("/blobs/"))
            .count()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
