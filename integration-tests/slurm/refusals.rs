//! What Slurm's side would refuse is refused when it is submitted.

use std::fs;

use serde_json::json;

use super::Site;
use crate::harness::{Output, Scope, State, assert_says};

const FLAGS: &str = "slurm.hpk.io/flags";

fn submit(site: &Site, manifest: &str, flags: &[&str]) -> Output {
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
}
