//! Keeps a kubelet from changing the machine that it runs on.

use std::{
    fs,
    os::unix::process::parent_id,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{
    harness::{Output, PATIENCE},
    recovery::isolation,
};

/// A kubelet refuses a loopback address as its node's. This one exists only in the test's network.
pub(super) const ADDRESS: &str = "192.0.2.1";

/// Those that a kubelet sets as it starts.
const SYSCTLS: [&str; 6] = [
    "/proc/sys/vm/overcommit_memory",
    "/proc/sys/vm/panic_on_oom",
    "/proc/sys/kernel/panic",
    "/proc/sys/kernel/panic_on_oops",
    "/proc/sys/kernel/keys/root_maxkeys",
    "/proc/sys/kernel/keys/root_maxbytes",
];

pub(super) fn sysctls() -> [String; 6] {
    SYSCTLS.map(|path| fs::read_to_string(path).unwrap())
}

/// Call in new mount and network namespaces.
pub(super) fn furnish() {
    for directory in ["/run", "/var/lib", "/var/log"] {
        isolation::mount_tmpfs(directory, "1g");
    }
    for (index, (path, value)) in SYSCTLS.into_iter().zip(sysctls()).enumerate() {
        let copy = format!("/run/sysctl-{index}");
        fs::write(&copy, value).unwrap();
        Output::of(Command::new("mount").args(["--bind", &copy, path])).ok();
    }
    Output::of(Command::new("ip").args(["link", "set", "lo", "up"])).ok();
    Output::of(Command::new("ip").args(["address", "add", ADDRESS, "dev", "lo"])).ok();
}

/// One cgroup in each hierarchy. Dropping it ends whatever is in them, and removes them.
pub(super) struct Cgroups(Vec<PathBuf>);

impl Cgroups {
    pub(super) fn create() -> Self {
        let cgroups = Self(directories(&name(std::process::id())));
        for directory in &cgroups.0 {
            fs::create_dir(directory).unwrap();
        }
        cgroups
    }

    /// As the isolated test finds it.
    pub(super) fn root() -> String {
        name(parent_id())
    }

    /// So that what the process starts, such as containerd's shims, cannot be left behind.
    pub(super) fn enclose(pid: u32) {
        let roots = directories(&Self::root());
        let counts_pids = |root: &&PathBuf| root.join("pids.max").exists();
        let daemons = roots.iter().find(counts_pids).unwrap().join("daemons");
        fs::create_dir_all(&daemons).unwrap();
        fs::write(daemons.join("cgroup.procs"), pid.to_string()).unwrap();
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        let deadline = Instant::now() + PATIENCE;
        while self.0.iter().any(|it| it.exists()) && Instant::now() < deadline {
            self.0.iter().for_each(|directory| remove(directory));
            thread::sleep(Duration::from_millis(50));
        }
        let left = self.0.iter().find(|it| it.exists());
        assert!(left.is_none() || thread::panicking(), "{left:?} is left");
    }
}

fn name(test_pid: u32) -> String {
    format!("sluice-test-{test_pid}")
}

fn directories(name: &str) -> Vec<PathBuf> {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let hierarchy = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, path, "cgroup" | "cgroup2", ..] => Some(Path::new(path).join(name)),
        _ => None,
    };
    mounts.lines().filter_map(hierarchy).collect()
}

fn remove(cgroup: &Path) {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    for child in entries.map(|it| it.path()).filter(|it| it.is_dir()) {
        remove(&child);
    }
    let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    // A process of another pid namespace is listed as 0, which to `kill` means our own group.
    for pid in members.lines().flat_map(str::parse).filter(|&pid| pid > 0) {
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
    let _ = fs::remove_dir(cgroup);
}
