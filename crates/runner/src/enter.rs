//! The process that becomes one container's Apptainer.
//!
//! It takes the container's ids in a new user namespace, and mounts each checked source on a
//! private path there. Apptainer is given only those paths, which no container can redirect.

use std::{
    convert::Infallible,
    ffi::OsString,
    fs::{self, File},
    os::unix::{ffi::OsStringExt, process::CommandExt},
    path::{Path, PathBuf},
};

use anyhow::Context;
use nix::{
    mount::{MsFlags, mount},
    unistd::geteuid,
};
use serde::{Deserialize, Serialize};

use crate::{
    cgroup,
    confine::{Missing, Pinned, in_image},
    identity::Identity,
    namespaces,
    node::{SYSTEM_PATH, Tools},
    privileges::Privileges,
    root::Root,
    script::GPU_LIBRARIES,
};

pub(crate) const PLAN_FILE: &str = "plan.json";
/// Holds a [`SetupFailure`] if Apptainer was never reached.
pub(crate) const FAILURE_FILE: &str = "failure.json";
/// Apptainer's own `/dev` lacks it, and without it NCCL and MPI fall back on TCP.
const INFINIBAND: &str = "/dev/infiniband";
/// Where Apptainer mounts things of its own.
const OWN_DIRECTORIES: [&str; 4] = ["/proc", "/sys", "/dev", GPU_LIBRARIES];
const OWN_FILES: [&str; 4] = [
    "/etc/passwd",
    "/etc/group",
    "/etc/hostname",
    "/etc/resolv.conf",
];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) tools: Tools,
    pub(crate) root: Root,
    pub(crate) read_only: bool,
    pub(crate) privileges: Privileges,
    pub(crate) identity: Identity,
    pub(crate) hostname: String,
    pub(crate) working_dir: PathBuf,
    pub(crate) binds: Vec<Bind>,
    pub(crate) cgroups: Vec<PathBuf>,
    pub(crate) gpus: bool,
}

/// `root/path/sub_path`, where each part must stay below the one before.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Bind {
    pub(crate) root: PathBuf,
    pub(crate) path: PathBuf,
    pub(crate) sub_path: Vec<u8>,
    pub(crate) target: PathBuf,
    pub(crate) read_only: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum SetupFailure {
    Mount(String),
    Node(String),
}

/// Replaces this process, which must have one thread, by the container planned in `directory`.
pub fn enter_container(directory: &Path) -> anyhow::Result<Infallible> {
    let plan: Plan = serde_json::from_slice(&fs::read(directory.join(PLAN_FILE))?)?;
    let Err(failure) = plan.enter(directory);
    fs::write(directory.join(FAILURE_FILE), serde_json::to_vec(&failure)?)?;
    let (SetupFailure::Mount(message) | SetupFailure::Node(message)) = failure;
    anyhow::bail!(message)
}

impl Plan {
    /// Adds one of Sluice's own mounts, which give way to the pod's.
    pub(crate) fn bind_unless_taken(&mut self, root: PathBuf, target: &str) {
        if !self
            .binds
            .iter()
            .any(|bind| bind.target == Path::new(target))
        {
            self.binds.push(Bind {
                root,
                target: target.into(),
                ..Bind::default()
            });
        }
    }

    fn enter(mut self, directory: &Path) -> Result<Infallible, SetupFailure> {
        let node = |error: anyhow::Error| SetupFailure::Node(format!("{error:#}"));
        self.isolate(directory).map_err(node)?;
        let root = self.root.mount().map_err(node)?;
        let mounts = self
            .stage(directory, &root)
            .map_err(|error| SetupFailure::Mount(format!("{error:#}")))?;
        self.make_own_mount_points(directory, &root).map_err(node)?;
        let privileges = self
            .privileges
            .options(directory)
            .map_err(|error| node(error.into()))?;
        let mut command = self.tools.apptainer(directory);
        // Its first stage lives for milliseconds. These and the next save a sixth of a start's CPU.
        command.env("GOGC", "off").env("GOMAXPROCS", "1");
        if !self.read_only && !self.gpus {
            // It needs no helper then, but would run those that it finds, to ask for their options.
            command.env("PATH", SYSTEM_PATH);
        }
        command.args([
            "exec",
            "--userns",
            "--containall",
            "--cleanenv",
            "--no-eval",
        ]);
        command
            .args((!self.read_only).then_some("--writable"))
            .args(privileges);
        command.args([
            "--no-mount",
            "home,cwd,tmp,bind-paths,hostfs",
            "--hostname",
            &self.hostname,
        ]);
        command
            .arg("--pwd")
            .arg(&self.working_dir)
            .args(self.gpus.then_some("--nv"));
        for mount in mounts {
            command.arg("--mount").arg(mount);
        }
        // The script runs the real command before Apptainer gets to this one.
        let error = command.arg(root).arg("/.sluice/unreached").exec();
        Err(node(
            anyhow::Error::new(error).context("Apptainer cannot be started"),
        ))
    }

    fn isolate(&self, directory: &Path) -> anyhow::Result<()> {
        for group in &self.cgroups {
            cgroup::join(group).context("the container's control group cannot be joined")?;
        }
        let Identity {
            uid,
            gid,
            name,
            home,
        } = &self.identity;
        let outer_uid = geteuid();
        namespaces::enter(*uid, *gid)?;
        // Apptainer insists on finding its user on the node, and copies the entry into the container.
        let users =
            [*uid, outer_uid.as_raw()].map(|uid| format!("{name}:x:{uid}:{gid}::{home}:/bin/sh\n"));
        for (file, text) in [
            ("passwd", users.concat()),
            ("group", format!("{name}:x:{gid}:\n")),
        ] {
            fs::write(directory.join(file), text)?;
            bind(&directory.join(file), &Path::new("/etc").join(file))?;
        }
        Ok(())
    }

    /// Apptainer makes none in a root that it may write to.
    fn make_own_mount_points(&self, directory: &Path, root: &Path) -> anyhow::Result<()> {
        let mut files = OWN_FILES.map(PathBuf::from).to_vec();
        if self.gpus {
            files.extend(self.tools.gpu_files(directory)?);
        }
        // It does without any that cannot be made.
        for file in files {
            in_image(root, &file, Missing::MakeFile);
        }
        for own in OWN_DIRECTORIES {
            in_image(root, Path::new(own), Missing::MakeDirectory);
        }
        Ok(())
    }

    /// Returns Apptainer's `--mount` options, outermost first.
    fn stage(&mut self, directory: &Path, root: &Path) -> anyhow::Result<Vec<OsString>> {
        if Path::new(INFINIBAND).is_dir() {
            self.bind_unless_taken(INFINIBAND.into(), INFINIBAND);
        }
        self.binds.sort_by(|a, b| a.target.cmp(&b.target));
        let mut staged = Vec::new();
        let mut options = Vec::new();
        for (number, mount) in self.binds.iter().enumerate() {
            let place = directory.join(format!("mount-{number}"));
            let source = mount
                .stage(&place, root, &staged)
                .with_context(|| format!("the mount at {:?}", mount.target))?;
            options.push(mount.option(if mount.is_device(&source) {
                &mount.target
            } else {
                &place
            }));
            staged.push((mount.target.as_path(), source));
        }
        make_within(root, &staged, &self.working_dir, Missing::MakeDirectory)
            .context("workingDir")?;
        Ok(options)
    }
}

impl Bind {
    /// Apptainer lets a device work only if it is given the node's own path. No container can
    /// redirect that either, unless it is in the one part of `/dev` that any user may write to.
    fn is_device(&self, source: &Pinned) -> bool {
        self.target.starts_with("/dev")
            && !self.target.starts_with("/dev/shm")
            && fs::read_link(source.path()).is_ok_and(|path| path == self.target)
    }

    fn stage(
        &self,
        place: &Path,
        root: &Path,
        outer: &[(&Path, Pinned)],
    ) -> anyhow::Result<Pinned> {
        let volume = Pinned::open(&self.root)?.descend(&self.path, Missing::Fail)?;
        let sub_path = PathBuf::from(OsString::from_vec(self.sub_path.clone()));
        let source = volume
            .descend(&sub_path, Missing::MakeDirectory)
            .context("its subPath")?;
        if source.kind()?.is_dir() {
            fs::create_dir(place)?;
            make_within(root, outer, &self.target, Missing::MakeDirectory)?;
        } else {
            File::create_new(place)?;
            make_within(root, outer, &self.target, Missing::MakeFile)?;
        }
        bind(&source.path(), place)?;
        Ok(source)
    }

    /// One line of CSV.
    fn option(&self, place: &Path) -> OsString {
        let quoted = |path: &Path| path.to_string_lossy().replace('"', "\"\"");
        let mode = if self.read_only { ",ro" } else { "" };
        format!(
            r#"type=bind,"source={}","destination={}"{mode}"#,
            quoted(place),
            quoted(&self.target)
        )
        .into()
    }
}

/// Makes `target` in the innermost mount that holds it, or else in the container's root.
fn make_within(
    root: &Path,
    mounts: &[(&Path, Pinned)],
    target: &Path,
    missing: Missing,
) -> anyhow::Result<()> {
    let mut holders = mounts
        .iter()
        .filter_map(|(at, source)| Some((source, target.strip_prefix(at).ok()?)));
    match holders.next_back() {
        Some((source, rest)) => source.descend(rest, missing).map(drop),
        None => in_image(root, target, missing)
            .map(drop)
            .context("cannot be made in the image"),
    }
}

fn bind(source: &Path, target: &Path) -> anyhow::Result<()> {
    let flags = MsFlags::MS_BIND | MsFlags::MS_REC;
    mount(Some(source), target, None::<&str>, flags, None::<&str>).context("cannot be mounted")
}
