//! What a test needs of the machine. Without it the test is skipped, or in CI fails.

use std::{
    env,
    io::{self, Write},
    path::{Path, PathBuf},
};

/// A path under `../shared`, or `None` if the test is skipped.
pub(crate) fn shared(path: &str) -> Option<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared");
    if root.is_dir() {
        return Some(root.join(path));
    }
    // `.ci/run` sets it to 1 for users, who can install programs but have no such folder.
    let in_ci = env::var("CI").is_ok_and(|value| value == "true");
    assert!(!in_ci, "CI needs ../shared beside the checkout");
    say_skipped(&format!("../shared/{path}"));
    None
}

/// The first of these on `PATH`, or `None` if the test is skipped.
pub(crate) fn program(names: &[&str]) -> Option<PathBuf> {
    let found = names.iter().find_map(|name| on_path(name));
    if found.is_none() {
        skip(&format!("{} on PATH", names.join(" or ")));
    }
    found
}

pub(crate) fn skip(need: &str) {
    assert!(env::var_os("CI").is_none(), "CI needs {need}");
    say_skipped(need);
}

pub(super) fn on_path(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH")?;
    env::split_paths(&path)
        .map(|folder| folder.join(name))
        .find(|file| file.is_file())
}

/// Straight to the stream, since the test runner hides what passing tests print.
fn say_skipped(need: &str) {
    let notice = format!("skipped: this needs {need}\n");
    io::stderr().write_all(notice.as_bytes()).unwrap();
}
