//! Who else is in the cluster: a hostile tenant, a bystander, and a DaemonSet for each trial's nodes.
//!
//! The hostile tenant moves in once and stays through all the seeds, so that every new leader meets it.

use std::time::Duration;

use kube::api::ListParams;
use serde_json::{Value, json};
use sluice_proto::v1::Submission;
use tokio::time::sleep;

use super::{
    plan::DAEMON_CPUS,
    rig::Rig,
    users::{call, created, insist},
};
use crate::harness::{ReasonCode, Scope, node_of};

/// Keeps the trials' work off the neighbours' nodes.
const TAINT: &str = "neighbour";

pub(super) struct Neighbours {
    bystander: Scope,
    /// Not managed, so that kube-scheduler places its pods.
    system: Scope,
}

fn tolerant() -> Value {
    json!({ "tolerations": [{ "key": TAINT, "operator": "Exists" }] })
}

async fn own_node(t: &Scope, pods: &str) {
    let taint = json!({ "taints": [{ "key": TAINT, "effect": "NoSchedule" }] });
    let node = t.node("own").cpu(pods).resource("pods", pods);
    node.spec(taint).create().await;
}

impl Neighbours {
    pub(super) async fn move_in(rig: &Rig) -> Self {
        let bystander = Scope::on(rig.stack.clone()).await;
        own_node(&bystander, "100").await;
        misbehave(rig).await;
        // Its pods choose a trial's nodes, so it must not be fenced to its own.
        let system = Scope::named(rig.stack.clone(), "daemons").await;
        (system.kubectl(&["label", "namespace", "daemons", "sluice.dev/managed-"])).ok();
        Self { bystander, system }
    }

    /// Call before the trial has any node.
    pub(super) async fn start_daemons(&self, trial: &Scope) {
        let labels = json!({ "daemon": trial.namespace });
        let resources = json!({ "requests": { "cpu": DAEMON_CPUS } });
        let daemon_set = json!({
            "apiVersion": "apps/v1", "kind": "DaemonSet",
            "metadata": { "name": trial.namespace },
            "spec": {
                "selector": { "matchLabels": labels },
                "template": { "metadata": { "labels": labels }, "spec": {
                    "nodeSelector": { "test": trial.namespace },
                    "terminationGracePeriodSeconds": 0,
                    "containers": [{ "name": "main", "image": "busybox", "resources": resources }],
                } },
            },
        });
        self.system.apply(&daemon_set.to_string()).ok();
        let name = format!("daemonset/{}", trial.namespace);
        let seen = "--for=jsonpath={.status.observedGeneration}=1";
        self.system.kubectl(&["wait", &name, seen]).ok();
    }

    pub(super) fn stop_daemons(&self, trial: &Scope) {
        (self
            .system
            .kubectl(&["delete", "daemonset", &trial.namespace, "--wait=false"]))
        .ok();
    }

    pub(super) async fn daemon_nodes(&self, trial: &Scope) -> Vec<String> {
        let ours = ListParams::default().labels(&format!("daemon={}", trial.namespace));
        let pods = self.system.pods().list(&ours).await.unwrap();
        pods.iter().filter_map(node_of).map(String::from).collect()
    }

    pub(super) async fn create_bystander(&self, name: &str) {
        let pod = || self.bystander.pod(name).pod_spec(tolerant()).seconds(0.1);
        insist(|| created(pod().try_create())).await;
    }

    pub(super) async fn until_bystander_is_bound(&self, name: &str) {
        while node_of(&self.bystander.pods().get(name).await.unwrap()).is_none() {
            sleep(Duration::from_millis(250)).await;
        }
    }
}

/// Leaves work that can never proceed, of each kind that has been able to stall a cluster.
async fn misbehave(rig: &Rig) {
    let t = Scope::unmanaged(rig.stack.clone()).await;
    own_node(&t, "4000").await;
    let pod = |name| t.pod(name).pod_spec(tolerant());
    let ours = json!({ "schedulerName": "sluice" });
    let forged = pod("forged").key("submitter", "nul\u{0}");
    forged.pod_spec(ours).create().await;
    t.opt_in();

    let refuse = "alter table sluice.jobs add check (name <> 'unstorable')";
    sqlx::query(refuse).execute(&t.database).await.unwrap();
    pod("unstorable").create().await;

    // Sluice sees the first quota coming. It meets the second, which has a scope, only by trying.
    t.kubectl(&["create", "quota", "few", "--hard=requests.memory=2Mi"])
        .ok();
    let scoped = ["--hard=pods=1", "--scopes=Terminating"];
    (t.kubectl(&[&["create", "quota", "scoped"][..], &scoped].concat())).ok();
    for quota in ["quota/few", "quota/scoped"] {
        t.kubectl(&["wait", quota, "--for=jsonpath={.status.used}"])
            .ok();
    }
    let arrays = [
        (3000, pod("flood").resource("memory", "1Mi")),
        (
            40,
            (pod("refused").resource("memory", "0"))
                .pod_spec(json!({ "activeDeadlineSeconds": 86_400 })),
        ),
    ];
    for (array_size, pod) in arrays {
        let array = Submission {
            array_size,
            ..t.submission(pod.manifest())
        };
        call(rig, &t, &format!("array-{array_size}"), array).await;
    }
    t.until_reason("flood-100", ReasonCode::ResourceQuota).await;
}
