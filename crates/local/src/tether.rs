//! Ties a child's life to its parent's, so that even SIGKILL leaves nothing behind.

use std::{
    ffi::OsString,
    os::unix::process::{CommandExt, parent_id},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use tokio::process::Command;

/// Becomes `command`, which gets `signal` when the thread that started this process ends.
pub fn tether(parent: u32, signal: &str, command: &[OsString]) -> Result<()> {
    let signal: Signal = signal.parse().context("not a signal's name")?;
    let (program, arguments) = command.split_first().context("no program to run")?;
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_pdeathsig(signal).context("cannot follow the parent process")?;
    #[cfg(not(target_os = "linux"))]
    let _ = signal;
    ensure!(parent_id() == parent, "process {parent} is not the parent");
    let error = std::process::Command::new(program).args(arguments).exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}

/// A command to which the caller adds a program and its arguments. Spawn it on the main thread.
///
/// It has its own process group, so that Ctrl-C reaches only `sluice up`, which stops things in order.
pub(crate) fn tethered(orphaned: Signal) -> Result<Command> {
    let mut command = Command::new(this_program()?);
    command
        .args(["tether", "--parent", &std::process::id().to_string()])
        .args(["--signal", orphaned.as_str(), "--"])
        .stdin(Stdio::null())
        .process_group(0)
        .kill_on_drop(true);
    Ok(command)
}

/// The path of `sluice` as first seen, which still runs after the file has been replaced.
pub(crate) fn this_program() -> Result<&'static std::path::Path> {
    static PATH: std::sync::OnceLock<Option<std::path::PathBuf>> = std::sync::OnceLock::new();
    PATH.get_or_init(|| std::env::current_exe().ok())
        .as_deref()
        .context("cannot find the sluice binary")
}

/// Runs a short command, and returns what it printed.
pub(crate) async fn output(command: &mut Command) -> Result<String> {
    let output = command.output().await?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{} ({})",
        complaint.trim(),
        output.status
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
