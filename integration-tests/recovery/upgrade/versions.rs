//! Services of unlike versions.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use kube::ResourceExt;
use sluice_proto::internal::{GetLargestNodeRequest, pools_client::PoolsClient};
use tonic::{
    Code,
    transport::{Certificate, ClientTlsConfig, Endpoint, Identity},
};

use crate::harness::{Launch, Output, SLUICE, Scope, State, phase_of};

/// The release gives no version with its calls.
pub(super) async fn the_releases_controller_is_refused(t: &Scope) {
    let private = |file| fs::read(t.stack.dir().join("private").join(file)).unwrap();
    let identity = Identity::from_pem(private("controller.crt"), private("controller.key"));
    let ca = Certificate::from_pem(fs::read(t.stack.var("SLUICE_CA")).unwrap());
    let tls = ClientTlsConfig::new().ca_certificate(ca).identity(identity);
    let endpoint = Endpoint::from_shared(format!("https://{}", t.stack.var("SLUICE_ADDR")));
    let pools = PoolsClient::new(endpoint.unwrap().tls_config(tls).unwrap().connect_lazy());
    t.eventually("doctor to name the mismatch", async || {
        let mut pools = pools.clone();
        let refusal = pools.get_largest_node(GetLargestNodeRequest {}).await;
        let refusal = refusal.unwrap_err();
        assert_eq!(refusal.code(), Code::Unavailable);
        let message = refusal.message();
        assert!(
            message.starts_with("the controller is too old"),
            "{message}"
        );
        assert!(t.stack.log("queue").contains(message));
        doctor(t).contains(message)
    })
    .await;
}

fn doctor(t: &Scope) -> String {
    Output::of(t.stack.command(SLUICE).args(["doctor", "--timeout", "3s"])).stdout
}

#[tokio::test]
#[ignore = "needs SLUICE_RELEASE, the path of the last release's binary"]
async fn a_rolling_upgrade_from_the_release_touches_no_running_pod() {
    let release = PathBuf::from(env::var_os("SLUICE_RELEASE").expect("set SLUICE_RELEASE"));
    // Between them, each pair of services meets with either one the newer.
    roll(&release, ["queue", "matcher", "webhook", "controller"]).await;
    roll(&release, ["controller", "webhook", "matcher", "queue"]).await;
}

async fn roll(release: &Path, order: [&str; 4]) {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("sluice");
    install(release, &program);
    let stack = Launch::private().await.program(program.clone()).start();
    let t = Scope::named(stack, "default").await;
    t.node("a").cpu("6").create().await;
    t.pod("old-pod").create().await;
    t.job("old-job", 2).create().await;
    for name in ["old-group-0", "old-group-1"] {
        t.pod(name).group("old-group", 2).create().await;
    }
    t.submit(t.pod("old-submitted").manifest()).await;
    t.until_pods("old", 6, "Running").await;
    let before = running(&t).await;
    t.job("waiting-0", 1).create().await;

    // As `helm upgrade` does. From now on, `sluice up` restarts a service as the new version.
    let files = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/helm/sluice/files");
    for file in [
        "crds/queues.yaml",
        "rbac/controller.yaml",
        "rbac/webhook.yaml",
    ] {
        let file = files.join(file);
        t.kubectl(&["apply", "-f", file.to_str().unwrap()]).ok();
    }
    install(SLUICE.as_ref(), &program);
    for (done, service) in order.into_iter().enumerate() {
        t.stack.kill(service).await;
        if done == 0 {
            let has_said = async || {
                t.stack
                    .log(service)
                    .contains("is too old to give its version")
            };
            t.eventually("the new service to explain itself", has_said)
                .await;
            t.job("waiting-1", 1).create().await;
        }
        // Longer than `queue.lost_node_grace` is here.
        let are_untouched = async || running(&t).await == before;
        t.throughout(5.0, "the running pods to be left alone", are_untouched)
            .await;
    }

    t.node("b").create().await;
    t.until_pods("waiting", 2, "Running").await;
    assert_eq!(running(&t).await, before);
    for name in ["old-pod", "old-job", "old-group", "old-submitted"] {
        assert_eq!(t.until_state(name, State::Running).await.attempt, 1);
    }
    t.finish("old-pod", 0).await;
    t.until_state("old-pod", State::Succeeded).await;
    let is_whole = async || !doctor(&t).contains("refuse each other");
    t.eventually("doctor to find one version", is_whole).await;
}

/// Replaces the file, as a package manager does, so that running processes keep the old one.
fn install(binary: &Path, path: &Path) {
    let mut copy = Command::new("cp");
    Output::of(copy.arg("--remove-destination").arg(binary).arg(path)).ok();
}

/// The UIDs of the release's pods that run, and have not been told to stop.
async fn running(t: &Scope) -> BTreeSet<String> {
    let mut pods = t.pods_named("old").await;
    pods.retain(|pod| phase_of(pod) == "Running" && pod.metadata.deletion_timestamp.is_none());
    pods.iter().filter_map(ResourceExt::uid).collect()
}
