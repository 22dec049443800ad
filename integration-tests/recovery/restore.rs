//! Restoring a backup that is older than the cluster.

mod backup;
mod work;

use std::{collections::BTreeSet, fs, path::PathBuf};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;
use sluice_proto::v1;
use tempfile::TempDir;
use tonic::{Code, Status, Streaming};

use self::backup::{Backup, Method};
use crate::{
    harness::{Draft, Launch, PATIENCE, ReasonCode, Scope, State, images, node_of, phase_of},
    submit::until_no_finalizers,
};

// Its watches must answer pings while it waits for a command.
#[tokio::test(flavor = "multi_thread")]
async fn after_a_restore_running_pods_are_adopted_and_nothing_runs_twice() {
    let disk = TempDir::new().unwrap();
    let config = format!(
        "[queue]\nwindow = 1\n[slurm_bridge]\nhost_paths = [{:?}]\npoll_interval = \"500ms\"\n",
        disk.path()
    );
    let launch = Launch::private().await.config(&config);
    let stack = launch.arg("--slurm").start();
    let (t, image) = (
        Scope::named(stack.clone(), "default").await,
        images::busybox_sif(disk.path()),
    );
    for method in [Method::Stopped, Method::Running, Method::Physical] {
        let slurm = OnSlurm {
            t: &t,
            image: image.clone(),
            disk: disk.path().into(),
            round: format!("{method:?}").to_lowercase(),
        };
        restore_by(method, &Scope::on(stack.clone()).await, &slurm).await;
    }
}

async fn restore_by(method: Method, t: &Scope, slurm: &OnSlurm<'_>) {
    println!("restoring by {method:?}");
    slurm.before_backup().await;
    work::before_backup(t).await;
    let backup = Backup::take(t, method);
    // More transactions than could be made up for before a watcher looks.
    let spend =
        "do $$ begin for i in 1..5000 loop perform pg_current_xact_id(); commit; end loop; end $$";
    sqlx::raw_sql(spend).execute(&t.database).await.unwrap();
    slurm.after_backup().await;
    work::after_backup(t).await;
    t.until_pods("ousted", 0, "Running").await;
    let (jobs, pods) = (t.rows().await, identities(t).await);
    let mut old_watch = watch(t).await;

    backup.restore().await;

    work::until_all(t, &work::running(), State::Running).await;
    work::until_all(t, &work::finished(), State::Succeeded).await;
    let mut new_watch = watch(t).await;
    for old in &jobs {
        let new = t.row(&old.name).await.unwrap();
        let was_lost = old.name.starts_with("late") && !old.name.contains("grpc");
        assert!(was_lost || new.id == old.id, "{old:?} became {new:?}");
        // Or its time limit would come early.
        let is_again = old.name.starts_with("again");
        assert!(!is_again || new.started_at >= old.started_at, "{new:?}");
    }
    assert_eq!(t.rows().await.len(), jobs.len());

    // Their room and their quota are counted.
    let over = t
        .pod("over")
        .cpu("100m")
        .key("queue", &t.queue_name("capped"));
    let id = t.submit(over.manifest()).await;
    assert!(jobs.iter().all(|job| job.id < id));
    t.until_reason("over", ReasonCode::Quota).await;
    t.until_state("ousted", State::Dispatched).await;
    let is_running = |pod: &Pod| phase_of(pod) != "Succeeded";
    let mut running = t.pods_named("").await;
    running.retain(is_running);
    t.until_slots(running.len() as i64).await;
    assert_eq!(identities(t).await, pods);
    for name in ["over", "ousted"] {
        t.cancel(name).await.unwrap();
        t.until_state(name, State::Cancelled).await;
    }

    for pod in &running {
        t.finish(&pod.name_any(), 0).await;
    }
    slurm.finish().await;
    work::until_all(t, &work::running(), State::Succeeded).await;
    t.until_all_closed().await;
    until_no_finalizers(t).await;
    assert_eq!(identities(t).await, pods);
    assert_eq!(t.rows().await.len(), jobs.len() + 1);

    until_all_succeed(&mut new_watch).await.unwrap();
    let ending = until_all_succeed(&mut old_watch).await.err();
    match method {
        Method::Stopped => assert!(ending.is_some()),
        Method::Running => assert!(ending.is_none(), "{ending:?}"),
        Method::Physical => assert_eq!(ending.map(|it| it.code()), Some(Code::OutOfRange)),
    }
}

/// The name, UID and node of each pod that is not being deleted.
async fn identities(t: &Scope) -> BTreeSet<String> {
    let pods = t.pods_named("").await.into_iter();
    pods.filter(|pod| pod.metadata.deletion_timestamp.is_none())
        .map(|pod| format!("{} {:?} {:?}", pod.name_any(), pod.uid(), node_of(&pod)))
        .collect()
}

async fn watch(t: &Scope) -> Streaming<v1::WatchJobsResponse> {
    let request = v1::WatchJobsRequest {
        namespace: t.namespace.clone(),
        ..Default::default()
    };
    let open = async || t.queue_api().watch_jobs(request.clone()).await.ok();
    t.eventually("a watch to open", open).await.into_inner()
}

async fn until_all_succeed(watch: &mut Streaming<v1::WatchJobsResponse>) -> Result<(), Status> {
    let mut owed = BTreeSet::from_iter(work::running());
    let reading = async {
        while !owed.is_empty() {
            for event in watch.message().await?.unwrap().events {
                if event.transition.unwrap().to_state() == v1::JobState::Succeeded {
                    owed.remove(&event.job.unwrap().name);
                }
            }
        }
        Ok(())
    };
    let outcome = tokio::time::timeout(PATIENCE, reading).await;
    outcome.unwrap_or_else(|_| panic!("the watch missed {owed:?}"))
}

/// Pods that note each start in a file of their name, and run until told to end.
struct OnSlurm<'a> {
    t: &'a Scope,
    image: PathBuf,
    disk: PathBuf,
    round: String,
}

impl OnSlurm<'_> {
    fn names(&self) -> [String; 3] {
        ["old", "early", "late"].map(|when| format!("{}-{when}", self.round))
    }

    fn pod(&self, name: &str) -> Draft<'_, Pod> {
        let round = &self.round;
        let script =
            format!("echo up >>/disk/{name}; until [ -e /disk/{round} ]; do sleep 0.5; done");
        let container = json!({
            "image": self.image, "command": ["sh", "-c", script],
            "volumeMounts": [{"name": "disk", "mountPath": "/disk"}],
        });
        let volumes = json!({"volumes": [{"name": "disk", "hostPath": {"path": self.disk}}]});
        let pod = self.t.pod(name).key("pool", "slurm");
        pod.container(container).pod_spec(volumes)
    }

    async fn before_backup(&self) {
        let [old, early, _] = self.names();
        self.pod(&old).create().await;
        self.t
            .submit(self.pod(&early).key("hold", "true").manifest())
            .await;
        self.t.until_state(&old, State::Running).await;
    }

    async fn after_backup(&self) {
        let [_, early, late] = self.names();
        self.t.sluice(&["release", &early]).ok();
        self.t.submit(self.pod(&late).manifest()).await;
        work::until_all(self.t, &self.names(), State::Running).await;
    }

    async fn finish(&self) {
        work::until_all(self.t, &self.names(), State::Running).await;
        fs::write(self.disk.join(&self.round), "").unwrap();
        for name in self.names() {
            assert_eq!(
                self.t.until_state(&name, State::Succeeded).await.pool,
                "slurm"
            );
            assert_eq!(fs::read_to_string(self.disk.join(&name)).unwrap(), "up\n");
        }
    }
}
