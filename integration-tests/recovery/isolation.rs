//! Runs a test again in namespaces of its own, so that what it mounts is seen by nobody else and
//! goes when it ends.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::harness::{Launch, Output, SLUICE, needs};

/// Holds the mount namespace that was left.
const MARK: &str = "ISOLATED_FROM";

fn mount_namespace() -> PathBuf {
    fs::read_link("/proc/self/ns/mnt").unwrap()
}

pub(crate) fn is_inside() -> bool {
    let outer = env::var_os(MARK);
    outer
        .inspect(|outer| assert_ne!(*outer, mount_namespace()))
        .is_some()
}

/// False, after saying that the test is skipped, if this user may not mount in such namespaces.
pub(crate) fn is_possible(unshare_flags: &str) -> bool {
    let mut probe = Command::new("unshare");
    probe.args([unshare_flags, "mount", "-t", "tmpfs", "tmpfs"]);
    let probe = probe.arg(env::temp_dir()).output();
    if probe.as_ref().is_ok_and(|it| it.status.success()) {
        return true;
    }
    needs::skip(&format!("root, and `unshare {unshare_flags}`: {probe:?}"));
    false
}

/// Takes the turn of a private stack. `test` is the caller's full name.
pub(crate) async fn run(unshare_flags: &str, test: &str) {
    let _turn = Launch::private().await;
    let mut command = Command::new(SLUICE);
    command
        .args(["tether", "--parent", &std::process::id().to_string()])
        .args(["--signal", "SIGKILL", "--", "unshare", unshare_flags])
        .arg(env::current_exe().unwrap())
        .args(["--exact", "--include-ignored", test])
        .env(MARK, mount_namespace())
        .env_remove("TEST_TIMES");
    let Output { stdout, stderr, .. } = Output::of(&mut command);
    assert!(stdout.contains("ok. 1 passed"), "{stdout}{stderr}");
}

pub(crate) fn mount_tmpfs(on: impl AsRef<Path>, size: &str) {
    assert!(is_inside());
    let mut mount = Command::new("mount");
    mount.args([
        "-t",
        "tmpfs",
        "-o",
        &format!("size={size},mode=755"),
        "tmpfs",
    ]);
    Output::of(mount.arg(on.as_ref())).ok();
}
