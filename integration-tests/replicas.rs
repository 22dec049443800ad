//! Several queues on one database.

use std::{fs, process::Child};

use serde_json::json;
use sluice_runtime::Service;

use crate::{
    harness::{Launch, ReasonCode, Scope, State},
    services::{serve, tls_of},
};

struct Replica(Child, tempfile::NamedTempFile);

impl Drop for Replica {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[tokio::test]
async fn replicas_that_start_together_migrate_once() {
    let t = Scope::shared().await;
    let create = sqlx::raw_sql("create database together");
    create.execute(&t.database).await.unwrap();
    let url = t
        .stack
        .var("DATABASE_URL")
        .replace("/sluice?", "/together?");
    let start = |_| {
        let (mut queue, log) = (
            serve(Service::Queue),
            tempfile::NamedTempFile::new().unwrap(),
        );
        for (key, path) in tls_of(&t.stack, Service::Queue) {
            queue.args(["--set", &format!("tls.{key}={path}")]);
        }
        queue
            .args(["--listen", "127.0.0.1:0"])
            .env("SLUICE_QUEUE__DATABASE_URL", &url);
        queue
            .stdout(log.reopen().unwrap())
            .stderr(log.reopen().unwrap());
        Replica(queue.spawn().unwrap(), log)
    };
    for mut replica in Vec::from_iter((0..4).map(start)) {
        t.eventually("a replica to serve", async || {
            let log = fs::read_to_string(&replica.1).unwrap();
            assert!(replica.0.try_wait().unwrap().is_none(), "{log}");
            log.contains("serving gRPC")
        })
        .await;
    }
}

#[tokio::test]
async fn clusters_share_a_quota_and_a_deposed_leader_commits_nothing() {
    let home = Scope::private().await;
    let away = Launch::out_of_turn().arg("--cluster=away");
    let away = away.arg(format!("--join={}", home.stack.dir().display()));
    let away = Scope::on(away.start()).await;
    racing_pools_never_exceed_one_quota([&home, &away]).await;
    a_deposed_leader_commits_nothing(&away).await;
}

/// Each round frees the whole quota, with work waiting for it under both leaders.
async fn racing_pools_never_exceed_one_quota(clusters: [&Scope; 2]) {
    const LIMIT: i64 = 3;
    const PODS: usize = 20;
    let [home, _] = clusters;
    let queue = |paused: bool| {
        let manifest = json!({
            "apiVersion": "sluice.dev/v1alpha1", "kind": "Queue", "metadata": { "name": "shared" },
            "spec": { "limit": { "cpu": LIMIT.to_string() }, "paused": paused },
        });
        home.apply(&manifest.to_string()).ok();
    };
    queue(true);
    for t in clusters {
        t.node("a").cpu("16").create().await;
        for i in 0..PODS {
            t.pod(&format!("p{i}"))
                .key("queue", "shared")
                .seconds(0.3)
                .create()
                .await;
        }
        t.until_reason(&format!("p{}", PODS - 1), ReasonCode::QueuePaused)
            .await;
    }
    queue(false);
    for t in clusters {
        t.until_pods("p", PODS, "Succeeded").await;
        t.until_slots(0).await;
    }
    let peak = sqlx::query_scalar(
        "select max((select count(*) from dashboard.assignments as other
                     where other.assigned_at <= it.assigned_at and it.assigned_at < other.released_at))
         from dashboard.assignments as it",
    );
    let peak: i64 = peak.fetch_one(&home.database).await.unwrap();
    assert_eq!(peak, LIMIT);
}

async fn a_deposed_leader_commits_nothing(t: &Scope) {
    let lease = async |life: &str| {
        let take = sqlx::query(
            "update sluice.clusters set term = term + 1, holder = 'other', expires_at = now() + $1::interval
             where name = 'away'",
        );
        take.bind(life).execute(&t.database).await.unwrap();
    };
    t.stack.freeze("queue");
    t.pod("fenced").create().await;
    lease("1 hour").await;
    t.stack.thaw("queue");
    let is_deposed = async || {
        t.stack
            .log("queue")
            .contains("another leader has taken over")
    };
    t.eventually("the old leader to notice", is_deposed).await;
    assert_eq!(t.row("fenced").await, None);
    lease("0").await;
    t.until_state("fenced", State::Running).await;
}
