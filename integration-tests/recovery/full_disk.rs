//! Postgres on a small file system, which is really filled.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    process::Command,
};

use kube::ResourceExt;
use tonic::{Code, Status};

use super::isolation;
use crate::harness::{Launch, Output, Scope, State, node_of, phase_of};

const TEST: &str = "recovery::full_disk::a_full_disk_refuses_new_work_clearly_and_loses_none";

#[tokio::test]
async fn a_full_disk_refuses_new_work_clearly_and_loses_none() {
    if !isolation::is_inside() {
        if isolation::is_possible("-m") {
            isolation::run("-m", TEST).await;
        }
        return;
    }
    let home = tempfile::tempdir().unwrap();
    let disk = home.path().join("postgres");
    fs::create_dir(&disk).unwrap();
    isolation::mount_tmpfs(&disk, "160m");
    // Without this, `sluice up` would take `postgres` for somebody else's.
    File::create(home.path().join("sluice.lock")).unwrap();
    let stack = Launch::out_of_turn().dir(home.path().into()).start();

    let t = Scope::on(stack.clone()).await;
    let mut outage = Outage::begin(&t, &disk).await;
    let refusal = outage.submit_until_refused().await;
    assert_eq!(refusal.code(), Code::ResourceExhausted, "{refusal:?}");
    assert!(refusal.message().contains("disk is full"), "{refusal:?}");
    outage.starve_the_leader().await;
    assert!(t.sluice(&["get", "jobs", "-A"]).ok().contains("lasting"));
    outage.end().await;
    drop(t);

    let t = Scope::on(stack).await;
    let mut outage = Outage::begin(&t, &disk).await;
    t.eventually("Postgres to run out of room for its log", async || {
        let write = "select pg_logical_emit_message(true, '', ''); select pg_switch_wal()";
        let mut psql = t.stack.command("psql");
        Output::of(psql.args([&t.stack.var("DATABASE_URL"), "-c", write]));
        let is_fatal = |line: &str| line.contains("PANIC") && line.contains("pg_wal");
        t.stack.log("postgres").lines().any(is_fatal)
    })
    .await;
    let refusal = outage.submit_until_refused().await;
    assert_eq!(refusal.code(), Code::Unavailable, "{refusal:?}");
    assert!(refusal.message().contains("the database"), "{refusal:?}");
    outage.end().await;

    drop(t);
    Output::of(Command::new("umount").arg("--lazy").arg(disk)).ok();
}

struct Outage<'a> {
    t: &'a Scope,
    filler: PathBuf,
    /// Every job that was acknowledged, all of one pod.
    owed: Vec<String>,
}

impl<'a> Outage<'a> {
    /// Fills the disk under running and waiting work.
    async fn begin(t: &'a Scope, disk: &Path) -> Self {
        t.node("a").cpu("2").create().await;
        t.submit(t.pod("lasting").manifest()).await;
        t.submit(t.pod("ending").manifest()).await;
        t.until_pods("", 2, "Running").await;
        t.submit(t.pod("waiting").cpu("2").seconds(0.1).manifest())
            .await;
        t.until_state("waiting", State::Dispatched).await;
        let filler = disk.join("filler");
        let filled = io::copy(&mut io::repeat(1), &mut File::create(&filler).unwrap());
        assert_eq!(filled.unwrap_err().kind(), ErrorKind::StorageFull);
        let owed = ["lasting", "ending", "waiting"].map(String::from).into();
        Self { t, filler, owed }
    }

    /// The last pages of each table have room for a few more.
    async fn submit_until_refused(&mut self) -> Status {
        let t = self.t;
        t.eventually("a submission to be refused", async || {
            let name = format!("submitted-{}", self.owed.len());
            let manifest = t.pod(&name).cpu("10m").seconds(0.1).manifest();
            let outcome = t.try_submit(t.submission(manifest)).await;
            outcome.map(|_| self.owed.push(name)).err()
        })
        .await
    }

    async fn starve_the_leader(&mut self) {
        let t = self.t;
        t.eventually("the leader to fail a commit", async || {
            let name = format!("created-{}", self.owed.len());
            t.pod(&name).cpu("10m").seconds(0.1).create().await;
            self.owed.push(name);
            t.stack
                .log("controller")
                .contains("No space left on device")
        })
        .await;
    }

    /// Lets work arrive and end meanwhile, frees the disk, and sees that each job runs once.
    async fn end(mut self) {
        let t = self.t;
        let running = t.pods().get("lasting").await.unwrap();
        t.pod("admitted").cpu("2").seconds(0.1).create().await;
        self.owed.push("admitted".into());
        t.finish("ending", 0).await;
        t.throughout(2.0, "the work is as it was", async || {
            t.pods().get("lasting").await.unwrap() == running
                && node_of(&t.pods().get("admitted").await.unwrap()).is_none()
        })
        .await;

        fs::remove_file(&self.filler).unwrap();
        t.until_state("ending", State::Succeeded).await;
        assert_eq!(t.pods().get("lasting").await.unwrap(), running);
        t.finish("lasting", 0).await;
        for name in &self.owed {
            let job = t.until_state(name, State::Succeeded).await;
            let steps = t.transitions(&job).await;
            let starts = steps.iter().filter(|step| step.to_state == "running");
            assert!(job.attempt == 1 && starts.count() <= 1, "{name}: {steps:?}");
        }
        self.owed.sort();
        let mut jobs = Vec::from_iter(t.rows().await.into_iter().map(|row| row.name));
        jobs.sort();
        assert_eq!(jobs, self.owed);
        let pods = t.pods_named("").await;
        assert!(pods.iter().all(|pod| phase_of(pod) == "Succeeded"));
        assert_eq!(
            Vec::from_iter(pods.iter().map(ResourceExt::name_any)),
            self.owed
        );
    }
}
