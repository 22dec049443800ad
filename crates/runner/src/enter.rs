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
    sched::{CloneFlags, unshare},
    unistd::{getegid, geteuid},
};
use serde::{Deserialize, Serialize};

use crate::{
    cgroup,
    confine::{Missing, Pinned, in_image},
    identity::Identity,
    node::Tools,
};

pub(crate) const PLAN_FILE: &str = "plan.json";
/// Holds a [`SetupFailure`] if Apptainer was never reached.
pub(crate) const FAILURE_FILE: &str = "failure.json";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) tools: Tools,
    pub(crate) image: PathBuf,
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
        let mounts = self
            .stage(directory)
            .map_err(|error| SetupFailure::Mount(format!("{error:#}")))?;
        let mut command = self.tools.apptainer(directory);
        command.args([
            "exec",
            "--userns",
            "--containall",
            "--cleanenv",
            "--no-eval",
            "--writable-tmpfs",
        ]);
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
        let error = command.arg(&self.image).arg("/.sluice/unreached").exec();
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
        let (outer_uid, outer_gid) = (geteuid(), getegid());
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)
            .context("this node does not allow user namespaces")?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{uid} {outer_uid} 1")).context("runAsUser")?;
        fs::write("/proc/self/gid_map", format!("{gid} {outer_gid} 1")).context("runAsGroup")?;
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

    /// Returns Apptainer's `--mount` options, outermost first.
    fn stage(&mut self, directory: &Path) -> anyhow::Result<Vec<OsString>> {
        let covered = self
            .binds
            .iter()
            .any(|bind| self.working_dir.starts_with(&bind.target));
        if !covered && in_image(&self.image, &self.working_dir).is_none() {
            let root = directory.join("work");
            fs::create_dir(&root)?;
            self.binds.push(Bind {
                root,
                target: self.working_dir.clone(),
                ..Bind::default()
            });
        }
        self.binds.sort_by(|a, b| a.target.cmp(&b.target));
        let mut staged = Vec::new();
        let mut options = Vec::new();
        for (number, mount) in self.binds.iter().enumerate() {
            let place = directory.join(format!("mount-{number}"));
            let source = mount
                .stage(&place, &staged)
                .with_context(|| format!("the mount at {:?}", mount.target))?;
            staged.push((mount.target.as_path(), source));
            options.push(mount.option(&place));
        }
        make_within(&staged, &self.working_dir, Missing::MakeDirectory).context("workingDir")?;
        Ok(options)
    }
}

impl Bind {
    fn stage(&self, place: &Path, outer: &[(&Path, Pinned)]) -> anyhow::Result<Pinned> {
        let volume = Pinned::open(&self.root)?.descend(&self.path, Missing::Fail)?;
        let sub_path = PathBuf::from(OsString::from_vec(self.sub_path.clone()));
        let source = volume
            .descend(&sub_path, Missing::MakeDirectory)
            .context("its subPath")?;
        if source.kind()?.is_dir() {
            fs::create_dir(place)?;
            make_within(outer, &self.target, Missing::MakeDirectory)?;
        } else {
            File::create_new(place)?;
            make_within(outer, &self.target, Missing::MakeFile)?;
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

/// Apptainer makes missing mount points in the image, but not in another mount.
fn make_within(mounts: &[(&Path, Pinned)], target: &Path, missing: Missing) -> anyhow::Result<()> {
    let mut holders = mounts
        .iter()
        .filter_map(|(at, source)| Some((source, target.strip_prefix(at).ok()?)));
    match holders.next_back() {
        Some((source, rest)) => source.descend(rest, missing).map(drop),
        None => Ok(()),
    }
}

fn bind(source: &Path, target: &Path) -> anyhow::Result<()> {
    let flags = MsFlags::MS_BIND | MsFlags::MS_REC;
    mount(Some(source), target, None::<&str>, flags, None::<&str>).context("cannot be mounted")
}
