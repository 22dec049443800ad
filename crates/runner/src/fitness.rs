//! Whether a compute node can run pods.

use std::{env, path::Path};

use anyhow::{Context, ensure};
use nix::unistd::{getegid, geteuid};
use serde::{Deserialize, Serialize};

use crate::{
    local::{self, Local},
    namespaces,
    node::Tools,
};

const OLDEST_APPTAINER: (u32, u32) = (1, 2);

/// The outcome of one check.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    /// What was checked, such as "user namespaces".
    pub subject: String,
    /// What was seen.
    pub found: String,
    /// What to do. Present only if the check failed.
    pub fix: Option<String>,
}

/// Checks this node, on which `directory` should be the bridge's. It leaves this process, which
/// must have one thread, in a new user namespace.
pub fn check_node(directory: &Path, apptainer: &Path) -> Vec<Finding> {
    let finding = |subject: &str, outcome: anyhow::Result<String>, fix: &str| Finding {
        subject: subject.into(),
        fix: outcome.is_err().then(|| fix.into()),
        found: outcome.unwrap_or_else(|error| format!("{error:#}")),
    };
    let tools = || Tools::find(apptainer);
    let (major, minor) = OLDEST_APPTAINER;
    let install = format!(
        "Install Apptainer {major}.{minor} or later on each compute node, and put it on the bridge's PATH or in slurm_bridge.apptainer"
    );
    let unsquashfs = || tools()?.unsquashfs().map(|_| "installed".into());
    let shared = || {
        tempfile::tempfile_in(directory)
            .with_context(|| format!("{directory:?} cannot be written"))?;
        Ok(format!("{directory:?} can be written"))
    };
    let mount = "Mount slurm_bridge.directory at the same path on each compute node, writable by the bridge's user";
    let disk = || Local::open().map(|_| format!("{:?} can be written", env::temp_dir()));
    let allowed =
        || namespaces::try_enter(geteuid().as_raw(), getegid().as_raw()).map(|()| "allowed".into());
    let mut findings = vec![finding(
        "Apptainer",
        tools().and_then(|tools| version(&tools)),
        &install,
    )];
    if tools().is_ok() {
        findings.push(finding(
            "unsquashfs",
            unsquashfs(),
            "Install squashfs-tools on each compute node",
        ));
    }
    findings.extend([
        finding("shared directory", shared(), mount),
        finding("local disk", disk(), local::FIX),
        finding("user namespaces", allowed(), namespaces::FIX),
    ]);
    findings
}

fn version(tools: &Tools) -> anyhow::Result<String> {
    let home = tempfile::tempdir()?;
    let output = tools.apptainer(home.path()).arg("--version").output()?;
    supported(String::from_utf8_lossy(&output.stdout).trim())
}

fn supported(said: &str) -> anyhow::Result<String> {
    let version = said.strip_prefix("apptainer version ");
    let version = version.with_context(|| format!("it is not Apptainer, but says {said:?}"))?;
    let mut numbers = version
        .split(['.', '-'])
        .map(|part| part.parse::<u32>().unwrap_or(0));
    let found = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    ensure!(found >= OLDEST_APPTAINER, "version {version} is too old");
    Ok(format!("version {version}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_as_numbers() {
        for (said, is_supported) in [
            ("apptainer version 1.2.2", true),
            ("apptainer version 1.10.0-1.el9", true),
            ("apptainer version 1.1.9", false),
            ("singularity-ce version 4.2.0", false),
            ("", false),
        ] {
            assert_eq!(supported(said).is_ok(), is_supported, "{said}");
        }
    }
}
