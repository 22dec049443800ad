//! The image cache.
//!
//! Images are unpacked once and run as directories. That needs no `/dev/fuse`, starts sooner, and
//! leaves no FUSE process for Slurm's TERM to kill under a container that is still stopping.
//!
//! Nothing here relies on a lock, since on GPFS, Lustre and BeeGFS a lock may hold on one node only.
//! Each attempt works under a name of its own, so two that race only make the same image twice.
//! Pods take [`turn`]s to make that rare, and [`prune`](mod@prune) removes the spare.

mod listing;
mod prune;
mod turn;

use std::{
    env,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::SystemTime,
};

use anyhow::{Context, anyhow, ensure};
use sha2::{Digest, Sha256};
use sluice_proto::internal::{PodContainer, PullCredential, PullPolicy, ResolvedPod};
use tokio::process::Command;

use self::listing::{CLAIM_PREFIX, CONFIG_FILE, Item, Kind, Listing};
pub(crate) use self::prune::{ImageClaims, prune};
use crate::{
    Settings,
    confine::{Missing, Pinned},
    files::{make_private, read_listed, remove_tree, replace},
    names::under,
    node::Tools,
    reference::Reference,
    sif::{ImageConfig, Sif},
};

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
    /// Never given to another image.
    pub(crate) name: String,
    pub(crate) root: PathBuf,
    pub(crate) config: ImageConfig,
}

pub(crate) struct Cache<'a> {
    pub(crate) directory: PathBuf,
    /// The pod's private directory, which holds its claims.
    pub(crate) private: PathBuf,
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
        let image = match container.image.starts_with('/') {
            true => self.local(Path::new(&container.image)).await?,
            false => self.remote(pod, container).await?,
        };
        let entry = image.path(&self.directory);
        let config = File::open(entry.join(CONFIG_FILE))?;
        // Only the order of pruning depends on it.
        let _ = config.set_modified(SystemTime::now());
        Ok(Image {
            name: image.stem,
            root: entry.join("root"),
            config: serde_json::from_reader(io::BufReader::new(config))?,
        })
    }

    async fn local(&self, path: &Path) -> anyhow::Result<Item> {
        let file = open_file(path, self.settings)?;
        let about = file.metadata()?;
        let version = format!(
            "{path:?} {} {} {}",
            about.len(),
            about.mtime(),
            about.mtime_nsec()
        );
        self.unpack(file, &version).await
    }

    async fn remote(&self, pod: &ResolvedPod, container: &PodContainer) -> anyhow::Result<Item> {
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
            if let Some(image) = self.pulled(source, policy)? {
                return Ok(image);
            }
        }
        ensure!(
            policy != PullPolicy::Never,
            "is not in the cache, and imagePullPolicy is Never"
        );
        let mut first_error = None;
        for (login, source) in &sources {
            let pull = self.pull(&reference, *login, source, policy);
            let find = || self.pulled(source, policy);
            match turn::find_or_make(&self.turn(source), find, pull).await {
                Ok(image) => return Ok(image),
                Err(error) => first_error.get_or_insert(error),
            };
        }
        Err(first_error.unwrap_or_else(|| anyhow!("was not pulled")))
    }

    /// The image that the last pull from `source` gave, if it will do.
    fn pulled(&self, source: &str, policy: PullPolicy) -> io::Result<Option<Item>> {
        let pointer = self.pointer(source);
        let Some(key) = read_listed(&pointer)? else {
            return Ok(None);
        };
        let pulled_at = || pointer.metadata()?.modified();
        if policy == PullPolicy::Always && !pulled_at().is_ok_and(|at| at >= self.launched_at) {
            return Ok(None);
        }
        self.find(&String::from_utf8_lossy(&key))
    }

    /// Finds an image, and claims it for the pod.
    fn find(&self, key: &str) -> io::Result<Option<Item>> {
        let mut claimed = None;
        loop {
            // Only a look after the claim shows that pruning will see the claim in time.
            let found = Listing::read(&self.directory)?.find(key, Kind::Image);
            match found {
                Some(image) if claimed.as_ref() != Some(&image) => {
                    self.claim(&image)?;
                    claimed = Some(image);
                }
                found => return Ok(found),
            }
        }
    }

    fn claim(&self, item: &Item) -> io::Result<()> {
        File::create(self.private.join(format!("{CLAIM_PREFIX}{}", item.stem))).map(drop)
    }

    async fn pull(
        &self,
        reference: &Reference,
        login: Option<&PullCredential>,
        source: &str,
        policy: PullPolicy,
    ) -> anyhow::Result<Item> {
        let work = self.workspace(source)?;
        let (sif, layers) = (work.path.join("image.sif"), work.path.join("layers"));
        // Where Apptainer looks first. Otherwise it would lend the pod the bridge's user's logins.
        fs::write(work.path.join("docker-config.json"), r#"{"auths":{}}"#)?;
        let mut command = Command::from(self.tools.apptainer(&work.path));
        command.arg("pull").env("APPTAINER_TMPDIR", &work.path);
        command.envs(
            NETWORK_VARIABLES
                .iter()
                .filter_map(|name| Some((name, env::var_os(name)?))),
        );
        match policy {
            // Apptainer's own cache returns the same file for as long as the digest stands.
            PullPolicy::Always => {
                // Taken away while in use, since it needs locks. If another pod was first, this starts anew.
                if let Some(kept) = Listing::read(&self.directory)?.find(source, Kind::Layers) {
                    let _ = fs::rename(kept.path(&self.directory), &layers);
                }
                command.env("APPTAINER_CACHEDIR", &layers)
            }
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
        finish(command).await?;
        let image = self.unpack(File::open(&sif)?, source).await?;
        replace(&self.pointer(source), image.key().as_bytes())?;
        if let Ok(used) = File::open(&layers) {
            let _ = used.set_modified(SystemTime::now());
            fs::rename(
                layers,
                work.item.as_kind(Kind::Layers).path(&self.directory),
            )?;
        }
        Ok(image)
    }

    /// An image appears whole, by a rename, and its files never change.
    async fn unpack(&self, file: File, origin: &str) -> anyhow::Result<Item> {
        let sif = Sif::read(&file)?;
        let key = hash(&[origin.as_bytes(), &sif.id]);
        let make = async {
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
                .arg(work.path.join("root"))
                .arg("/proc/self/fd/0")
                .stdin(file);
            finish(command).await.context("cannot be unpacked")?;
            fs::write(
                work.path.join(CONFIG_FILE),
                serde_json::to_vec(&sif.config)?,
            )?;
            let image = work.item.as_kind(Kind::Image);
            fs::rename(&work.path, image.path(&self.directory))?;
            anyhow::Ok(image)
        };
        turn::find_or_make(&self.turn(&key), || self.find(&key), make).await
    }

    fn workspace(&self, key: &str) -> io::Result<Workspace> {
        let item = Item::new(key, Kind::Partial);
        self.claim(&item)?;
        let path = item.path(&self.directory);
        make_private(&path)?;
        Ok(Workspace { item, path })
    }

    fn pointer(&self, source: &str) -> PathBuf {
        Item::shared(source, Kind::Pointer).path(&self.directory)
    }

    fn turn(&self, key: &str) -> PathBuf {
        Item::shared(key, Kind::Turn).path(&self.directory)
    }
}

fn open_file(path: &Path, settings: &Settings) -> anyhow::Result<File> {
    let (root, rest) = under(path, &settings.image_paths).context("is not allowed")?;
    let pinned = Pinned::open(root)?.descend(rest, Missing::Fail)?;
    ensure!(pinned.kind()?.is_file(), "not a SIF file");
    Ok(File::open(pinned.path())?)
}

/// Why one of a pod's images that are files could not be used, as seen from this machine. A directory
/// of `image_paths` that is absent or empty here may exist only on compute nodes, and is not judged.
pub fn image_file_fault(pod: &ResolvedPod, settings: &Settings) -> Option<String> {
    let mut containers = pod.init_containers.iter().chain(&pod.containers);
    containers.find_map(|PodContainer { name, image, .. }| {
        let path = Path::new(image);
        let (root, _) = under(path, &settings.image_paths)?;
        fs::read_dir(root).ok()?.next()?.ok()?;
        // Makes NFS forget that the file did not exist.
        let _ = path.parent().map(fs::read_dir);
        let error = open_file(path, settings)
            .and_then(|file| Sif::read(&file))
            .err()?;
        // Any other error of the system's may pass.
        let is_lasting = error.downcast_ref::<io::Error>().is_none_or(|it| {
            use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied, UnexpectedEof};
            matches!(
                it.kind(),
                NotFound | NotADirectory | PermissionDenied | UnexpectedEof
            )
        });
        is_lasting.then(|| format!("container {name:?}: image {image:?}: {error:#}"))
    })
}

/// One attempt's directory. Dropping it removes it.
struct Workspace {
    item: Item,
    path: PathBuf,
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // Pruning removes whatever is left.
        let _ = remove_tree(&self.path);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_file_is_judged_only_in_a_directory_that_this_machine_can_see_into() {
        let root = tempfile::tempdir().unwrap();
        let settings = Settings {
            image_paths: vec![root.path().into()],
            ..Settings::default()
        };
        let fault = |image: &str| {
            let image = root.path().join(image).display().to_string();
            let pod = ResolvedPod {
                containers: vec![PodContainer {
                    image,
                    ..PodContainer::default()
                }],
                ..ResolvedPod::default()
            };
            image_file_fault(&pod, &settings)
        };
        assert_eq!(fault("absent.sif"), None);
        fs::write(root.path().join("text.sif"), "text").unwrap();
        assert!(fault("absent.sif").unwrap().contains("No such file"));
        assert!(fault("text.sif").unwrap().contains("not a SIF file"));
    }
}
