//! Pods and Jobs on a real Slurm, from `kubectl` to Apptainer and back.
//!
//! Cases share a stack, so each test has many: first those that can run side by side, then the
//! faults one at a time.

mod doctor;
mod endings;
mod faults;
mod features;
mod logs;
mod outages;
mod pauses;
mod refusals;
mod submitted;

use std::{env, fs, path::PathBuf};

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::ResourceExt;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Draft, Launch, Output, ReasonCode, Scope, images, phase_of};

const NODE: &str = "sluice-slurm";
/// Runs until TERM, and then succeeds.
const OBEDIENT: &str =
    "trap 'echo term; exit 0' TERM; echo up; while true; do sleep 1 & wait; done";

struct Site {
    t: Scope,
    image: PathBuf,
    /// The one host path that pods may mount.
    disk: TempDir,
    /// First on the bridge's `PATH`, for wrappers of Slurm's commands.
    programs: TempDir,
    registry: images::Registry,
}

#[tokio::test]
async fn pods_run_on_slurm_and_survive_faults() {
    let site = &Site::start().await;
    tokio::join!(features::run(site), endings::run(site), logs::run(site));
    features::gangs(site).await;
    submitted::run(site).await;
    pauses::run(site).await;
    faults::run(site).await;
    site.deleting_everything_leaves_nothing().await;
}

#[tokio::test]
async fn faults_are_told_early_and_outages_lose_no_work() {
    let site = &Site::start().await;
    refusals::run(site).await;
    outages::run(site).await;
    doctor::run(site);
}

impl Site {
    async fn start() -> Self {
        let (disk, programs) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        let path = format!(
            "{}:{}",
            programs.path().display(),
            env::var("PATH").unwrap()
        );
        let registry = images::Registry::start(true).await;
        let config = format!(
            "[slurm_bridge]\nhost_paths = [{:?}]\nplain_http_registries = [{:?}]\n\
             command_timeout = \"5s\"\npoll_interval = \"500ms\"\nenvironment = {{ PATH = {path:?} }}\n",
            disk.path(),
            registry.address
        );
        let launch = Launch::private().await.nodes(1).config(&config);
        Self {
            t: Scope::named(launch.arg("--slurm").start(), "default").await,
            image: images::busybox_sif(disk.path()),
            disk,
            programs,
            registry,
        }
    }

    fn container(&self, name: &str, script: &str) -> Value {
        json!({
            "name": name, "image": self.image, "command": ["sh", "-c", script],
            "resources": {"requests": {"cpu": "100m"}},
            "volumeMounts": [{"name": "disk", "mountPath": "/disk"}],
        })
    }

    fn spec(&self, script: &str) -> Value {
        json!({
            "terminationGracePeriodSeconds": 20,
            "containers": [self.container("main", script)],
            "volumes": [self.disk_volume()],
        })
    }

    fn disk_volume(&self) -> Value {
        json!({"name": "disk", "hostPath": {"path": self.disk.path()}})
    }

    fn pod(&self, name: &str, script: &str) -> Draft<'_, Pod> {
        let pod = self.t.pod(name).pod_spec(self.spec(script));
        pod.key("pool", "slurm")
    }

    /// The pool is on the Job's own metadata, which its pods lack.
    fn job(&self, name: &str, pods: u32, script: &str) -> Draft<'_, Job> {
        let job = self.t.job(name, pods).pod_spec(self.spec(script));
        job.key("pool", "slurm").spec(json!({"backoffLimit": 0}))
    }

    fn slurm(&self, program: &str, arguments: &[&str]) -> String {
        Output::of(self.t.stack.command(program).args(arguments)).ok()
    }

    /// What pods have written to `/disk/NAME`.
    fn written(&self, name: &str) -> String {
        fs::read_to_string(self.disk.path().join(name)).unwrap_or_default()
    }

    /// Fails at once if the pod ends in another phase.
    async fn until_phase(&self, name: &str, phase: &str) -> Pod {
        let what = format!("the pod {name} to be {phase}");
        let probe = async || {
            let pod = self.t.pods().get(name).await.ok()?;
            [phase, "Succeeded", "Failed"]
                .contains(&phase_of(&pod))
                .then_some(pod)
        };
        let pod = self.t.eventually(&what, probe).await;
        let logs = || self.t.kubectl(&["logs", name]);
        assert_eq!(
            phase_of(&pod),
            phase,
            "{name}: {}\n{:?}",
            json!(pod.status),
            logs()
        );
        pod
    }

    async fn until_reason_says(&self, job: &str, code: ReasonCode, text: &str) {
        let says = async || {
            let reason = self.t.until_reason(job, code).await.reason;
            reason.unwrap().contains(text)
        };
        let what = format!("the reason of {job} to say {text:?}");
        self.t.eventually(&what, says).await;
    }

    async fn until_submitted(&self, name: &str) -> String {
        let probe = async || {
            let pod = self.t.pods().get(name).await.ok()?;
            pod.annotations().get("sluice.dev/slurm-job-id").cloned()
        };
        self.t
            .eventually(&format!("the pod {name} to be submitted"), probe)
            .await
    }

    async fn until_printed(&self, name: &str) {
        self.until_phase(name, "Running").await;
        let probe = async || self.t.kubectl(&["logs", name]).stdout.contains("up");
        self.t.eventually("its first line", probe).await;
    }

    /// Each of a job's assignments: its Slurm id and its node.
    async fn in_slurm(&self, job: i64) -> Vec<(i64, String)> {
        let query =
            "SELECT slurm_id, node FROM dashboard.assignments WHERE job_id = $1 ORDER BY slot";
        let rows = sqlx::query_as(query).bind(job).fetch_all(&self.t.database);
        rows.await.unwrap()
    }

    async fn deleting_everything_leaves_nothing(&self) {
        let t = &self.t;
        t.until_slots(0).await;
        let bridge = t.stack.dir().join("slurm/bridge");
        let count = |folder: &str| fs::read_dir(bridge.join(folder)).unwrap().count();
        t.eventually("every launch to be acknowledged", async || {
            count("launches") == 0
        })
        .await;
        assert!(count("pods") > 10, "logs are kept while their pods exist");
        // No controller sees these deletions.
        t.stack.freeze("controller");
        t.kubectl(&["delete", "jobs,pods", "--all", "--wait=false"])
            .ok();
        t.stack.kill("controller").await;
        t.eventually("the pods' directories to go", async || count("pods") == 0)
            .await;
        assert_eq!(self.slurm("squeue", &["-h"]), "");
    }
}
