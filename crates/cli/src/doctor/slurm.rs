//! `--slurm`: a login node and one compute node, checked with the bridge's settings.

use std::{env, path::PathBuf, time::Duration};

use sluice_slurm_bridge::doctor::{self, Diagnosis, Verdict};

use super::finding::{Check, Finding};
use crate::serve::bridge_config;

/// Where the systemd unit has it.
const USUAL_CONFIG: &str = "/etc/sluice/bridge.yaml";
pub(super) const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
#[group(id = "slurm-options")]
pub(super) struct Args {
    /// Check Slurm instead, by one tiny job. Run it on the login node, as the bridge's user
    #[arg(long)]
    pub(super) slurm: bool,
    /// The bridge's configuration; by default $SLUICE_BRIDGE_CONFIG, else /etc/sluice/bridge.yaml
    #[arg(long, value_name = "FILE", requires = "slurm")]
    config: Option<PathBuf>,
    /// Try another value for one key, such as slurm_bridge.apptainer=/opt/bin/apptainer
    #[arg(long, value_name = "KEY=VALUE", requires = "slurm")]
    set: Vec<String>,
    /// The pool to run the job in; by default any that is open
    #[arg(long, value_name = "NAME", requires = "slurm")]
    pool: Option<String>,
}

pub(super) async fn examine(args: &Args, patience: Duration) -> Vec<Finding> {
    let exported = || env::var_os("SLUICE_BRIDGE_CONFIG").filter(|it| !it.is_empty());
    let file = args.config.clone().or_else(|| exported().map(Into::into));
    let file = file.unwrap_or_else(|| USUAL_CONFIG.into());
    let config = match bridge_config(&file, &args.set) {
        Ok(config) => config,
        Err(error) => {
            let fix = "Run this on Slurm's login node, as the bridge's user, and give --config the \
                       file that the bridge is started with.";
            return vec![Check::BridgeConfig.failed(format!("{error:#}"), fix)];
        }
    };
    let diagnoses = doctor::examine(&config, args.pool.as_deref(), patience).await;
    let read = Check::BridgeConfig.ok(format!("read {}", file.display()));
    [read]
        .into_iter()
        .chain(diagnoses.into_iter().map(finding))
        .collect()
}

fn finding(diagnosis: Diagnosis) -> Finding {
    let (check, message) = (Check::Slurm(diagnosis.subject), diagnosis.message);
    match diagnosis.verdict {
        Verdict::Passed => check.ok(message),
        Verdict::Skipped => check.skipped(message),
        Verdict::Warning(fix) => check.warning(message, fix),
        Verdict::Failed(fix) => check.failed(message, fix),
    }
}
