//! Container limits, in control groups below the task's own, where the node lets it make them.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process,
};

use sluice_proto::internal::PodContainer;

const ROOT: &str = "/sys/fs/cgroup";
const SUPERVISOR_GROUP: &str = "sluice-supervisor";
const PERIOD_MICROS: u64 = 100_000;
/// The kernel's least quota.
const MIN_QUOTA_MICROS: u64 = 1000;

/// The groups of one run of a container. Dropping it removes them.
#[derive(Default)]
pub(crate) struct Limits {
    pub(crate) groups: Vec<PathBuf>,
    /// The controllers whose limit is not enforced.
    pub(crate) missing: Vec<&'static str>,
}

impl Limits {
    pub(crate) fn apply(container: &PodContainer) -> Self {
        let mut limits = Self::default();
        let name = format!("sluice-{}-{}", process::id(), container.name);
        let bytes = container.memory_limit_bytes;
        if bytes > 0 {
            limits.add("memory", &name, |group, unified| {
                let (limit, swap, none) = match unified {
                    true => ("memory.max", "memory.swap.max", 0),
                    false => (
                        "memory.limit_in_bytes",
                        "memory.memsw.limit_in_bytes",
                        bytes,
                    ),
                };
                set(&group.join(limit), bytes)?;
                // Absent where swap is not accounted.
                let _ = set(&group.join(swap), none);
                Ok(())
            });
        }
        if container.cpu_limit_millis > 0 {
            let quota = container
                .cpu_limit_millis
                .saturating_mul(PERIOD_MICROS / 1000)
                .max(MIN_QUOTA_MICROS);
            limits.add("cpu", &name, |group, unified| {
                set(
                    &group.join(if unified {
                        "cpu.max"
                    } else {
                        "cpu.cfs_quota_us"
                    }),
                    quota,
                )
            });
        }
        limits
    }

    fn add(
        &mut self,
        controller: &'static str,
        name: &str,
        limit: impl Fn(&Path, bool) -> io::Result<()>,
    ) {
        let made = parent(controller).and_then(|(parent, unified)| {
            let group = parent.join(name);
            fs::create_dir_all(&group)?;
            limit(&group, unified).inspect_err(|_| drop(fs::remove_dir(&group)))?;
            Ok(group)
        });
        match made {
            Ok(group) => self.groups.push(group),
            Err(_) => self.missing.push(controller),
        }
    }

    pub(crate) fn killed_for_memory(&self) -> bool {
        let files = self
            .groups
            .iter()
            .flat_map(|group| ["memory.events", "memory.oom_control"].map(|file| group.join(file)));
        let killed = |line: &str| {
            line.strip_prefix("oom_kill ")
                .is_some_and(|count| count != "0")
        };
        files
            .filter_map(|file| fs::read_to_string(file).ok())
            .any(|text| text.lines().any(killed))
    }
}

impl Drop for Limits {
    fn drop(&mut self) {
        for group in &self.groups {
            let _ = fs::remove_dir(group);
        }
    }
}

pub(crate) fn join(group: &Path) -> io::Result<()> {
    set(&group.join("cgroup.procs"), process::id())
}

fn set(file: &Path, value: impl ToString) -> io::Result<()> {
    let mut file = fs::OpenOptions::new().write(true).open(file)?;
    io::Write::write_all(&mut file, value.to_string().as_bytes())
}

/// The task's group for `controller`, and whether it is of version 2.
fn parent(controller: &str) -> io::Result<(PathBuf, bool)> {
    let table = fs::read_to_string("/proc/self/cgroup")?;
    let rows = || {
        table
            .lines()
            .filter_map(|line| line.split_once(':')?.1.split_once(":/"))
    };
    if let Some((_, path)) =
        rows().find(|(names, _)| names.split(',').any(|name| name == controller))
    {
        return Ok((Path::new(ROOT).join(controller).join(path), false));
    }
    let (_, path) = rows()
        .find(|(names, _)| names.is_empty())
        .ok_or(io::ErrorKind::Unsupported)?;
    let own = Path::new(ROOT).join(path.trim_end_matches(SUPERVISOR_GROUP));
    let offered = fs::read_to_string(own.join("cgroup.controllers"))?;
    if !offered.split_whitespace().any(|name| name == controller) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    // A group may have processes or limited children, but not both.
    fs::create_dir_all(own.join(SUPERVISOR_GROUP))?;
    join(&own.join(SUPERVISOR_GROUP))?;
    set(
        &own.join("cgroup.subtree_control"),
        format!("+{controller}"),
    )?;
    Ok((own, true))
}
