//! What Slurm's side would refuse is refused when it is submitted.

use std::fs;

use serde_json::json;

use super::Site;
use crate::harness::{Output, Scope, State, assert_says};

const FLAGS: &str = "slurm.hpk.io/flags";

pub(super) fn submit(site: &Site, manifest: &str, flags: &[&str]) -> Output {
    let file = site.disk.path().join("submitted.json");
    fs::write(&file, manifest).unwrap();
    let command = ["submit", "-f", file.to_str().unwrap()];
    site.t.sluice(&[&command, flags].concat())
}

pub(super) async fn run(site: &Site) {
    let t = &site.t;
    let pod = || site.pod("doomed", "true");
    let host = |path| json!({"name": "disk", "hostPath": {"path": path}});
    let secret = json!({"name": "later", "secret": {"secretName": "later"}});
    let claim = json!({"name": "soon", "persistentVolumeClaim": {"claimName": "soon"}});
    let volumes = |disk| json!({"volumes": [secret, claim, disk]});
    let flagged = |flags| pod().annotation(FLAGS, flags).manifest();
    let unbuilt = || pod().container(json!({"image": site.disk.path().join("unbuilt.sif")}));
    let stranger = Scope::on(t.stack.clone()).await;
    let unaccounted = pod().with(json!({"metadata": {"namespace": stranger.namespace}}));
    let job = site
        .job("doomed", 2, "true")
        .pod_spec(json!({"hostIPC": true}));
    let limit = |minutes| site.slurm("scontrol", &["update", "PartitionName=slurm", minutes]);
    limit("MaxTime=600");
    for (manifest, words) in [
        (
            pod().pod_spec(json!({"hostPID": true})).manifest(),
            "spec.hostPID",
        ),
        (job.manifest(), "spec.hostIPC"),
        (
            pod().pod_spec(volumes(host("/etc"))).manifest(),
            "host_paths",
        ),
        (
            pod()
                .container(json!({"image": "no such image"}))
                .manifest(),
            "registry reference",
        ),
        (flagged("--account other"), "--account"),
        (
            flagged("--constraint unheard-of"),
            "Invalid feature specification",
        ),
        (flagged("--tmp 900T"), "has the disk for --tmp=900T"),
        (
            flagged("--exclude n[1-4]"),
            "all of partition slurm is in service",
        ),
        (unbuilt().manifest(), "No such file"),
        (
            pod().cpu("6").manifest(),
            "requests 6 cpu, but no node of partition slurm has more than 4",
        ),
    ] {
        for flags in [&["--dry-run"][..], &[]] {
            let said = submit(site, &manifest, flags).err();
            assert_says(&said, "the pool slurm would refuse it");
            assert_says(&said, words);
        }
    }
    let elsewhere = ["submit", "--dry-run", "-n", &stranger.namespace, "-f"];
    let file = site.disk.path().join("unaccounted.json");
    fs::write(&file, unaccounted.manifest()).unwrap();
    let said = Output::of(t.stack.command("sluice").args(elsewhere).arg(file)).err();
    assert_says(&said, "has no Slurm account");
    let long = pod().key("duration", "11h").manifest();
    let is_refused = async || {
        submit(site, &long, &["--dry-run"])
            .stderr
            .contains("allows 600")
    };
    t.eventually("the partition's time limit to count", is_refused)
        .await;
    limit("MaxTime=INFINITE");
    let roles = [
        ("big", 4, pod().cpu("3").manifest()),
        ("small", 1, pod().cpu("2").manifest()),
    ];
    let refusal = t.try_submit(t.gang("doomed", &roles)).await.unwrap_err();
    assert_says(refusal.message(), "do not fit on partition slurm");
    assert!(t.row("doomed").await.is_none());

    // What it refers to may come later.
    let hopeful = pod().pod_spec(volumes(site.disk_volume()));
    submit(site, &hopeful.manifest(), &["--dry-run"]).ok();
    submit(
        site,
        &unbuilt().key("hold", "true").manifest(),
        &["--dry-run"],
    )
    .ok();
    assert_says(
        &submit(site, &pod().manifest(), &["--dry-run"]).ok(),
        "in the pool slurm",
    );
    let either = t.pod("diverted").key("pool", "slurm,default").seconds(0.1);
    t.submit(either.annotation(FLAGS, "--account other").manifest())
        .await;
    assert_eq!(
        t.until_state("diverted", State::Succeeded).await.pool,
        "default"
    );
    a_dry_run_says_of_a_partitions_lists_what_slurm_does(site).await;
}

/// What is enforced depends on Slurm's version, so a plain job in each partition gives the right answer.
async fn a_dry_run_says_of_a_partitions_lists_what_slurm_does(site: &Site) {
    let t = &site.t;
    let partitions = [
        ("guests", "AllowAccounts=guest"),
        ("others", "DenyAccounts=default"),
        ("long", "AllowQos=long"),
    ];
    for (name, list) in partitions {
        site.slurm(
            "scontrol",
            &["create", &format!("PartitionName={name}"), "Nodes=n1", list],
        );
        site.slurm(
            "sbatch",
            &[
                "-A",
                "default",
                "-p",
                name,
                "-J",
                name,
                "-o/dev/null",
                "--wrap=true",
            ],
        );
    }
    for (name, list) in partitions {
        let runs = async || {
            let fate = site.slurm("squeue", &["-h", "-tall", "-o%T %r", "-n", name]);
            let has_run = fate.starts_with("COMPLETED");
            (has_run || fate.to_lowercase().contains("account")).then_some(has_run)
        };
        let runs = t.eventually("Slurm's verdict", runs).await;
        let manifest = site.pod("listed", "true").key("pool", name).manifest();
        // A dry run refuses nothing until the controller knows the new partition.
        let agrees = async || {
            let said = submit(site, &manifest, &["--dry-run"]);
            match runs {
                true => said.stdout.contains("would start now"),
                false => said.stderr.contains("allows only the accounts"),
            }
        };
        t.eventually(&format!("the dry run to agree on {list}"), agrees)
            .await;
        site.slurm("scancel", &["-p", name]);
        site.slurm("scontrol", &["delete", &format!("PartitionName={name}")]);
    }
}
