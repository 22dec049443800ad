//! Killing things with pods in flight.

use std::fs;

use kube::ResourceExt;

use super::{NODE, Site};
use crate::harness::{ReasonCode, State};

pub(super) async fn run(site: &Site) {
    for victim in ["slurm-bridge", "controller", "slurmctld"] {
        no_pod_runs_twice_or_is_stranded(site, victim).await;
    }
    a_pod_whose_launch_is_lost_is_not_run_again(site).await;
}

/// One pod runs, one is on its way, and one arrives while the victim is down.
async fn no_pod_runs_twice_or_is_stranded(site: &Site, victim: &str) {
    let t = &site.t;
    let names = ["running", "starting", "arriving"].map(|when| format!("{victim}-{when}"));
    let create = async |name: &str| {
        let script = format!(
            "echo up | tee -a /disk/{name}; until [ -e /disk/{victim} ]; do sleep 0.2; done"
        );
        site.pod(name, &script).create().await;
    };
    create(&names[0]).await;
    site.until_printed(&names[0]).await;
    create(&names[1]).await;
    t.until_bound(&names[1]).await;
    t.stack.freeze(victim);
    create(&names[2]).await;
    fs::write(site.disk.path().join(victim), "").unwrap();
    t.stack.kill(victim).await;
    for name in &names {
        let job = t.until_state(name, State::Succeeded).await;
        assert_eq!(site.written(name), "up\n", "{name}");
        let places = site.in_slurm(job.id).await;
        assert!(
            places.len() == 1 && places[0].1 != NODE,
            "{name}: {places:?}"
        );
    }
}

async fn a_pod_whose_launch_is_lost_is_not_run_again(site: &Site) {
    let t = &site.t;
    let pod = site
        .pod("orphan", "echo up | tee -a /disk/orphan; sleep 600")
        .create()
        .await;
    site.until_printed("orphan").await;
    let id = site.until_submitted("orphan").await;
    t.stack.freeze("slurm-bridge");
    let launches = t.stack.dir().join("slurm/bridge/launches");
    let tag = pod.uid().unwrap()[..8].to_owned();
    let mut all = fs::read_dir(launches)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    fs::remove_dir_all(
        all.find(|path| path.to_string_lossy().ends_with(&tag))
            .unwrap(),
    )
    .unwrap();
    t.stack.kill("slurm-bridge").await;
    t.until_reason("orphan", ReasonCode::OutcomeUnknown).await;
    site.until_phase("orphan", "Failed").await;
    assert_eq!(site.written("orphan"), "up\n");
    site.slurm("scancel", &["--signal=KILL", "--full", "--quiet", &id]);
    t.eventually("Slurm to be idle", async || {
        site.slurm("squeue", &["-h"]).is_empty()
    })
    .await;
}
