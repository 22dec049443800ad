//! Finds other projects' programs on `PATH`, or installs them from conda-forge.

use std::{
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use tokio::{
    process::Command,
    time::{sleep, timeout},
};

use crate::{
    directory::{unless_missing, user_directory},
    say,
    tether::{output, tethered},
};

const KUBERNETES_VERSION: &str = "1.34.3";
const ETCD_VERSION: &str = "3.4.16";
const POSTGRES_VERSION: &str = "18.6";
const APPTAINER_VERSION: &str = "1.4.5";
const OLDEST_KUBERNETES: (u32, u32) = (1, 32);
const OLDEST_POSTGRES: u32 = 15;

/// Programs that are taken together from one place.
#[derive(Clone, Copy)]
pub(crate) enum Kit {
    ControlPlane,
    Kubectl,
    /// Data that exists already can be read only by the major version that wrote it.
    Postgres {
        major: Option<u32>,
    },
    Psql,
    Apptainer,
}

/// Where a kit's programs are.
pub(crate) struct Programs(Vec<PathBuf>);

impl Programs {
    pub(crate) fn path(&self, name: &str) -> Result<PathBuf> {
        which::which_in(name, Some(std::env::join_paths(&self.0)?), "/")
            .with_context(|| format!("cannot find {name}"))
    }

    /// The first two numbers of the version that a program prints.
    async fn version(&self, name: &str) -> Option<(u32, u32)> {
        let mut command = tethered(Signal::SIGKILL).ok()?;
        command.arg(self.path(name).ok()?).arg("--version");
        let printed = timeout(Duration::from_secs(30), output(&mut command)).await;
        parse_version(&printed.ok()?.ok()?)
    }
}

fn parse_version(printed: &str) -> Option<(u32, u32)> {
    let pieces = printed.split(|c: char| !c.is_ascii_digit());
    let mut numbers = pieces.filter_map(|piece| piece.parse().ok());
    Some((numbers.next()?, numbers.next().unwrap_or(0)))
}

impl Kit {
    fn programs(self) -> &'static [&'static str] {
        match self {
            Self::ControlPlane => &[
                "kube-apiserver",
                "kube-controller-manager",
                "kube-scheduler",
                "kubectl",
                "etcd",
            ],
            Self::Kubectl => &["kubectl"],
            Self::Postgres { .. } => &["postgres", "initdb", "psql"],
            Self::Psql => &["psql"],
            Self::Apptainer => &["apptainer"],
        }
    }

    /// The name of its directory in the cache, and the conda-forge packages that fill it.
    fn packages(self) -> (String, Vec<String>) {
        let client = format!("kubernetes-client={KUBERNETES_VERSION}");
        let postgres = |version: &str| {
            let package = format!("postgresql={version}");
            (format!("postgresql-{version}"), vec![package])
        };
        match self {
            Self::ControlPlane => {
                let server = format!("kubernetes-server={KUBERNETES_VERSION}");
                let packages = vec![server, client, format!("etcd={ETCD_VERSION}")];
                (format!("kubernetes-{KUBERNETES_VERSION}"), packages)
            }
            Self::Kubectl => (format!("kubectl-{KUBERNETES_VERSION}"), vec![client]),
            Self::Postgres { major: Some(major) }
                if !POSTGRES_VERSION.starts_with(&format!("{major}.")) =>
            {
                postgres(&major.to_string())
            }
            Self::Postgres { .. } | Self::Psql => postgres(POSTGRES_VERSION),
            Self::Apptainer => {
                let package = format!("apptainer={APPTAINER_VERSION}");
                (format!("apptainer-{APPTAINER_VERSION}"), vec![package])
            }
        }
    }

    fn wanted(self) -> String {
        let (major, minor) = OLDEST_KUBERNETES;
        let version = match self {
            Self::ControlPlane => format!(" (Kubernetes {major}.{minor} or later)"),
            Self::Postgres { major: Some(major) } => {
                format!(" (Postgres {major}, which wrote this directory's data)")
            }
            Self::Postgres { major: None } => format!(" (Postgres {OLDEST_POSTGRES} or later)"),
            Self::Kubectl | Self::Psql | Self::Apptainer => String::new(),
        };
        self.programs().join(", ") + &version
    }

    async fn is_usable(self, programs: &Programs) -> bool {
        let present = |name: &&str| programs.path(name).is_ok();
        self.programs().iter().all(present)
            && match self {
                Self::ControlPlane => {
                    programs.version("kube-apiserver").await >= Some(OLDEST_KUBERNETES)
                }
                Self::Postgres { major } => {
                    programs
                        .version("postgres")
                        .await
                        .is_some_and(|(found, _)| {
                            major.map_or(found >= OLDEST_POSTGRES, |major| found == major)
                        })
                }
                Self::Psql => programs.version("psql").await.is_some(),
                Self::Kubectl | Self::Apptainer => true,
            }
    }

    /// Places on this machine that may hold the kit, best first.
    fn candidates(self) -> Vec<Programs> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let path: Vec<_> = std::env::split_paths(&path)
            .filter_map(|entry| entry.canonicalize().ok())
            .collect();
        // Programs beside the server's real file are of its version, and are not wrappers.
        let homes = |server: &str| -> Vec<PathBuf> {
            let files = path
                .iter()
                .filter_map(|d| d.join(server).canonicalize().ok());
            files.filter_map(|f| Some(f.parent()?.to_owned())).collect()
        };
        match self {
            Self::ControlPlane => homes("kube-apiserver")
                .into_iter()
                .map(|home| Programs([vec![home], path.clone()].concat()))
                .collect(),
            Self::Postgres { .. } => homes("postgres")
                .into_iter()
                .chain(debian_postgres())
                .map(|home| Programs(vec![home]))
                .collect(),
            Self::Kubectl | Self::Psql | Self::Apptainer => vec![Programs(path)],
        }
    }

    async fn find(self) -> Result<Option<Programs>> {
        for programs in self.candidates() {
            if self.is_usable(&programs).await {
                return Ok(Some(programs));
            }
        }
        let prefix = self.prefix()?;
        let installed = prefix.join(COMPLETE).exists();
        Ok(installed.then(|| Programs(vec![prefix.join("bin")])))
    }

    fn prefix(self) -> Result<PathBuf> {
        Ok(user_directory("XDG_CACHE_HOME", ".cache")?.join(self.packages().0))
    }
}

/// Debian keeps the server off `PATH`, in a directory for each major version.
fn debian_postgres() -> Vec<PathBuf> {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten();
    let mut homes: Vec<_> = versions.flatten().map(|v| v.path().join("bin")).collect();
    homes.sort_by(|a, b| b.cmp(a));
    homes
}

/// Written last, so that an interrupted installation is done again.
const COMPLETE: &str = "sluice-complete";

/// Finds both kits, installing what is missing.
pub(crate) async fn provide(kits: [Kit; 2]) -> Result<[Programs; 2]> {
    let found = tokio::try_join!(kits[0].find(), kits[1].find())?;
    match (found, installer(Caller::Sluice)) {
        ((Some(first), Some(second)), _) => Ok([first, second]),
        ((first, second), Some(installer)) => Ok([
            or_install(first, kits[0], &installer).await?,
            or_install(second, kits[1], &installer).await?,
        ]),
        ((first, second), None) => {
            let kits = kits.into_iter().zip([first, second]);
            let missing = kits.filter(|(_, found)| found.is_none());
            bail!(advice(&missing.map(|(kit, _)| kit).collect::<Vec<_>>()))
        }
    }
}

/// Finds one kit, installing it if it is missing.
pub(crate) async fn provide_one(kit: Kit, caller: Caller) -> Result<Programs> {
    match (kit.find().await?, installer(caller)) {
        (found, Some(installer)) => or_install(found, kit, &installer).await,
        (found, None) => found.with_context(|| advice(&[kit])),
    }
}

/// The program that this is part of. Only `sluice` has the subcommand that tethers a child.
#[derive(Clone, Copy)]
pub(crate) enum Caller {
    Sluice,
    Other,
}

struct Installer {
    program: PathBuf,
    caller: Caller,
}

impl Installer {
    fn command(&self) -> Result<Command> {
        match self.caller {
            Caller::Sluice => {
                let mut command = tethered(Signal::SIGKILL)?;
                command.arg(&self.program);
                Ok(command)
            }
            Caller::Other => Ok(Command::new(&self.program)),
        }
    }
}

fn installer(caller: Caller) -> Option<Installer> {
    let mut names = ["micromamba", "mamba", "conda"].into_iter();
    let program = names.find_map(|name| which::which(name).ok())?;
    Some(Installer { program, caller })
}

fn advice(missing: &[Kit]) -> String {
    let wanted: Vec<_> = missing.iter().map(|kit| kit.wanted()).collect();
    let packages: Vec<_> = missing.iter().flat_map(|kit| kit.packages().1).collect();
    format!(
        "these programs are needed, and PATH has no usable set of them:\n  {}\n\
         Put them on PATH. Or install micromamba (https://mamba.readthedocs.io), mamba or conda, \
         and `sluice up` will fetch these conda-forge packages itself:\n  {}",
        wanted.join("\n  "),
        packages.join(" ")
    )
}

async fn or_install(found: Option<Programs>, kit: Kit, installer: &Installer) -> Result<Programs> {
    if let Some(programs) = found {
        return Ok(programs);
    }
    let (prefix, packages) = (kit.prefix()?, kit.packages().1);
    install(installer, &prefix, &packages)
        .await
        .with_context(|| {
            let (packages, prefix) = (packages.join(" "), prefix.display());
            format!("cannot install {packages} into {prefix}")
        })?;
    Ok(Programs(vec![prefix.join("bin")]))
}

async fn install(installer: &Installer, prefix: &Path, packages: &[String]) -> Result<()> {
    let _lock = lock(prefix.parent().context("the cache has no directory")?).await?;
    if prefix.join(COMPLETE).exists() {
        return Ok(());
    }
    // An environment holds its own path, so it cannot be built elsewhere and then moved.
    unless_missing(fs::remove_dir_all(prefix))?;
    say!(
        "Installing {} into {}",
        packages.join(" "),
        prefix.display()
    );
    let status = installer
        .command()?
        .args(["create", "--yes", "--override-channels"])
        .args(["--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .args(packages)
        .stdout(std::io::stderr())
        .status()
        .await?;
    ensure!(
        status.success(),
        "{} ended with {status}",
        installer.program.display()
    );
    Ok(fs::write(prefix.join(COMPLETE), "")?)
}

async fn lock(cache: &Path) -> Result<File> {
    fs::create_dir_all(cache)?;
    let file = File::create(cache.join("install.lock"))?;
    let mut told = false;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Err(TryLockError::WouldBlock) if told => sleep(Duration::from_millis(200)).await,
            Err(TryLockError::WouldBlock) => {
                say!("Waiting for another `sluice up` to finish installing");
                told = true;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_as_each_program_prints_them() {
        let debian = "postgres (PostgreSQL) 15.18 (Debian 15.18-0+deb12u1)";
        assert_eq!(parse_version(debian), Some((15, 18)));
        assert_eq!(parse_version("Kubernetes v1.34.3"), Some((1, 34)));
        assert_eq!(parse_version("Error: no cluster"), None);
    }

    #[test]
    fn existing_data_gets_the_postgres_that_wrote_it() {
        let packages = |major| Kit::Postgres { major }.packages().1;
        assert_eq!(packages(Some(15)), ["postgresql=15"]);
        assert_eq!(packages(Some(18)), packages(None));
    }
}
