//! The image cache.
//!
//! Images are unpacked once and run as directories. That needs no `/dev/fuse`, starts sooner, and
//! leaves no FUSE process for Slurm's TERM to kill under a container that is still stopping.

use std::{
    env,
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, SystemTime},
};

use anyhow::{Context, anyhow, bail, ensure};
use sha2::{Digest, Sha256};
use sluice_proto::v1::{PodContainer, PullCredential, PullPolicy, ResolvedPod};
use tokio::process::Command;

use crate::{
    Settings,
    confine::{Missing, Pinned},
    files::{if_present, make_private, remove_tree, replace},
    names::under,
    node::Tools,
    reference::Reference,
    sif::{ImageConfig, Sif},
};

const LOCK_RETRY: Duration = Duration::from_millis(25);

/// What a pull needs of the task's environment to reach a registry.
const NETWORK_VARIABLES: [&str; 8] = [
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];

pub(crate) struct Image {
    pub(crate) root: PathBuf,
    pub(crate) config: ImageConfig,
}

pub(crate) struct Cache<'a> {
    pub(crate) directory: PathBuf,
    pub(crate) settings: &'a Settings,
    pub(crate) tools: &'a Tools,
    /// A pull since then satisfies `Always`.
    pub(crate) launched_at: SystemTime,
}

impl Cache<'_> {
    pub(crate) async fn get(
        &self,
        pod: &ResolvedPod,
        container: &PodContainer,
    ) -> anyhow::Result<Image> {
        make_private(&self.directory)?;
        let key = match container.image.starts_with('/') {
            true => self.local(Path::new(&container.image)).await?,
            false => self.remote(pod, container).await?,
        };
        let entry = self.directory.join(key);
        let config = serde_json::from_slice(&fs::read(entry.join("config.json"))?)?;
        Ok(Image {
            root: entry.join("root"),
            config,
        })
    }

    async fn local(&self, path: &Path) -> anyhow::Result<String> {
        let (root, rest) = under(path, &self.settings.image_paths).context("is not allowed")?;
        let pinned = Pinned::open(root)?.descend(rest, Missing::Fail)?;
        ensure!(pinned.kind()?.is_file(), "not a SIF file");
        let file = File::open(pinned.path())?;
        let about = file.metadata()?;
        let version = format!(
            "{path:?} {} {} {}",
            about.len(),
            about.mtime(),
            about.mtime_nsec()
        );
        self.unpack(file, &version).await
    }

    async fn remote(&self, pod: &ResolvedPod, container: &PodContainer) -> anyhow::Result<String> {
        let reference = Reference::parse(&container.image).context("is not a reference")?;
        let logins = pod
            .pull_credentials
            .iter()
            .filter(|login| reference.is_covered_by(&login.registry));
        let logins = logins.map(Some).chain([None]);
        let sources: Vec<_> = logins
            .map(|login| (login, source_key(&reference, &pod.namespace, login)))
            .collect();
        let policy = container.pull_policy();
        for (_, source) in &sources {
            if let Some(key) = self.pulled(source, policy)? {
                return Ok(key);
            }
        }
        ensure!(
            policy != PullPolicy::Never,
            "is not in the cache, and imagePullPolicy is Never"
        );
        let mut first_error = None;
        for (login, source) in &sources {
            let _lock = self.lock(source).await?;
            if let Some(key) = self.pulled(source, policy)? {
                return Ok(key);
            }
            match self.pull(&reference, *login, source, policy).await {
                Ok(key) => return Ok(key),
                Err(error) => first_error.get_or_insert(error),
            };
        }
        Err(first_error.unwrap_or_else(|| anyhow!("was not pulled")))
    }

    /// The entry that the last pull from `source` gave, if it will do.
    fn pulled(&self, source: &str, policy: PullPolicy) -> anyhow::Result<Option<String>> {
        let pointer = self.beside(source, "pulled");
        let Some(key) = if_present(fs::read_to_string(&pointer))? else {
            return Ok(None);
        };
        let fresh =
            policy != PullPolicy::Always || pointer.metadata()?.modified()? >= self.launched_at;
        Ok((fresh && self.directory.join(&key).is_dir()).then_some(key))
    }

    async fn pull(
        &self,
        reference: &Reference,
        login: Option<&PullCredential>,
        source: &str,
        policy: PullPolicy,
    ) -> anyhow::Result<String> {
        let work = self.workspace(source)?;
        let (sif, no_logins) = (work.join("image.sif"), work.join("auth.json"));
        // Otherwise Apptainer would lend the pod the bridge's user's own logins.
        fs::write(&no_logins, r#"{"auths":{}}"#)?;
        let mut command = Command::from(self.tools.apptainer(&work));
        command
            .args(["pull", "--authfile"])
            .arg(no_logins)
            .env("APPTAINER_TMPDIR", &work);
        command.envs(
            NETWORK_VARIABLES
                .iter()
                .filter_map(|name| Some((name, env::var_os(name)?))),
        );
        match policy {
            // Apptainer's own cache returns the same file for as long as the digest stands.
            PullPolicy::Always => command.env("APPTAINER_CACHEDIR", self.beside(source, "layers")),
            _ => command.arg("--disable-cache"),
        };
        if self
            .settings
            .plain_http_registries
            .contains(&reference.registry)
        {
            command.arg("--no-https");
        }
        if let Some(login) = login {
            command.env("APPTAINER_DOCKER_USERNAME", &login.username);
            command.env("APPTAINER_DOCKER_PASSWORD", &login.password);
        }
        command
            .arg(&sif)
            .arg(format!("docker://{reference}"))
            .stdin(Stdio::null());
        let outcome = async {
            finish(command).await?;
            let key = self.unpack(File::open(&sif)?, source).await?;
            replace(&self.beside(source, "pulled"), key.as_bytes())?;
            Ok(key)
        };
        let outcome = outcome.await;
        remove_tree(&work)?;
        outcome
    }

    /// An entry appears whole, by a rename, and never changes.
    async fn unpack(&self, file: File, origin: &str) -> anyhow::Result<String> {
        let sif = Sif::read(&file)?;
        let key = hash(&[origin.as_bytes(), &sif.id]);
        let entry = self.directory.join(&key);
        if entry.is_dir() {
            return Ok(key);
        }
        let _lock = self.lock(&key).await?;
        if !entry.is_dir() {
            let work = self.workspace(&key)?;
            let mut command = Command::from(self.tools.unsquashfs()?);
            command.args([
                "-no-progress",
                "-no-xattrs",
                "-offset",
                &sif.squashfs_offset.to_string(),
            ]);
            command
                .arg("-dest")
                .arg(work.join("root"))
                .arg("/proc/self/fd/0")
                .stdin(file);
            finish(command).await.context("cannot be unpacked")?;
            fs::write(work.join("config.json"), serde_json::to_vec(&sif.config)?)?;
            fs::rename(work, entry)?;
        }
        Ok(key)
    }

    /// An empty directory for the holder of `key`'s lock.
    fn workspace(&self, key: &str) -> anyhow::Result<PathBuf> {
        let work = self.beside(key, "partial");
        remove_tree(&work)?;
        make_private(&work)?;
        Ok(work)
    }

    /// Retries rather than blocks, so that a pod can be stopped while it waits.
    async fn lock(&self, key: &str) -> anyhow::Result<File> {
        let file = File::create(self.beside(key, "lock"))?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(fs::TryLockError::WouldBlock) => tokio::time::sleep(LOCK_RETRY).await,
                Err(fs::TryLockError::Error(error)) => {
                    bail!("the image cache cannot be locked: {error}")
                }
            }
        }
    }

    fn beside(&self, key: &str, extension: &str) -> PathBuf {
        self.directory.join(key).with_extension(extension)
    }
}

/// What a login fetched is found again only with that login, in that namespace.
fn source_key(reference: &Reference, namespace: &str, login: Option<&PullCredential>) -> String {
    let reference = reference.to_string();
    match login {
        None => hash(&[reference.as_bytes()]),
        Some(login) => {
            hash(&[&reference, namespace, &login.username, &login.password].map(str::as_bytes))
        }
    }
}

fn hash(parts: &[&[u8]]) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update(part.len().to_le_bytes());
        hasher.update(part);
    }
    hasher
        .finalize()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

async fn finish(mut command: Command) -> anyhow::Result<()> {
    let output = command.kill_on_drop(true).output().await?;
    let said = String::from_utf8_lossy(&output.stderr);
    let words = said.split_whitespace().collect::<Vec<_>>().join(" ");
    let words: String = words
        .chars()
        .filter(|c| !c.is_control())
        .take(1000)
        .collect();
    ensure!(output.status.success(), "{words} ({})", output.status);
    Ok(())
}
