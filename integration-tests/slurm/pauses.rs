//! A namespace that Slurm keeps refusing loses one job at most, and keeps no room from the others.

use std::{fs, os::unix::fs::PermissionsExt};

use super::Site;
use crate::harness::{ReasonCode, State, assert_says};

/// While it exists, it refuses the jobs that have the comment `refused`.
const WRAPPER: &str = r#"#!/bin/sh
case "$*" in *--comment=refused*) echo 'sbatch: error: Closed for stocktaking' >&2; exit 1; esac
PATH=${PATH#*:} exec sbatch "$@"
"#;

pub(super) async fn run(site: &Site) {
    let t = &site.t;
    let sbatch = site.programs.path().join("sbatch");
    let draft = sbatch.with_extension("new");
    fs::write(&draft, WRAPPER).unwrap();
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)).unwrap();
    fs::rename(draft, &sbatch).unwrap();
    // Together, eight of them fill the partition.
    let pod = |name: &str| site.pod(name, "true").cpu("2");
    let refused = |name: &str| pod(name).annotation("slurm.hpk.io/flags", "--comment refused");
    refused("first").create().await;
    t.until_state("first", State::Failed).await;
    let names = Vec::from_iter((0..8).map(|number| format!("paused{number}")));
    for name in &names {
        refused(name).create().await;
    }
    for name in &names {
        site.until_reason_says(name, ReasonCode::SlurmPaused, "stocktaking")
            .await;
    }
    assert_says(
        &t.sluice(&["why", "paused0"]).ok(),
        "is waiting for Slurm to take it",
    );
    let said = super::refusals::submit(site, &pod("tried").manifest(), &["--dry-run"]);
    assert_says(&said.ok(), "Slurm keeps refusing");

    // The namespace is barred, but this job is let through as its probe, in the room of the others.
    pod("probe").create().await;
    t.until_state("probe", State::Succeeded).await;
    // That shows the refusal to be of particular jobs, so one more may fail.
    fs::remove_file(sbatch).unwrap();
    let mut failed = 0;
    for name in &names {
        let ended = async || {
            t.row(name)
                .await
                .filter(|it| ["succeeded", "failed"].contains(&&*it.state))
        };
        failed += u32::from(t.eventually("it to end", ended).await.state == "failed");
    }
    assert!(failed <= 1, "{failed} failed");
}
