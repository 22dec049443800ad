//! The real CRDs of Kubeflow, Volcano and scheduler-plugins, installed while Sluice runs.

use std::{path::Path, process::Command};

use super::*;
use crate::harness::Output;

const VOLCANO: [&str; 2] = ["scheduling.volcano.sh", "v1beta1"];
const PLUGINS: [&str; 2] = ["scheduling.x-k8s.io", "v1alpha1"];

#[tokio::test]
async fn upstreams_crds_serve_as_well_as_ours() {
    let Some(crds) = shared("upstream/crds") else {
        return;
    };
    let t = Scope::private().await;
    t.node("a").cpu("4").create().await;
    let names = ["pytorchjobs.kubeflow.org", "tfjobs.kubeflow.org"];
    t.kubectl(&["delete", "crd", names[0], names[1]]).ok();
    restart_with(&t, "volcano").await;
    install(&t, &crds.join("kubeflow.org_pytorchjobs.yaml.gz")).await;
    install(&t, &crds.join("kubeflow.org_tfjobs.yaml.gz")).await;
    // Without Volcano's CRD, Sluice's own keys make the gang.
    run_the_tensorflow_example(&t).await;
    assert_eq!(t.rows().await.len(), 1);

    for [group, _] in [VOLCANO, PLUGINS] {
        install(&t, &crds.join(format!("{group}_podgroups.yaml"))).await;
    }
    let extra = json!({"queue": "default", "priorityClassName": "system-cluster-critical"});
    check_group(&t, "v", VOLCANO, extra).await;

    start(&t, "j", "ExitCode", json!({"backoffLimit": 1})).await;
    until_replaced(&t, "j-worker-0", t.finish("j-worker-0", 137)).await;
    restart_with(&t, "scheduler-plugins").await;
    t.finish("j-worker-0", 137).await;
    assert!(until(&t, "j", "Failed").await.contains("backoffLimit of 1"));

    check_group(&t, "p", PLUGINS, json!({"scheduleTimeoutSeconds": 600})).await;
}

async fn restart_with(t: &Scope, gang: &str) {
    let config = t.stack.dir().with_file_name("config.toml");
    fs::write(config, format!("[training]\ngang = {gang:?}\n")).unwrap();
    t.stack.kill("training").await;
}

async fn install(t: &Scope, crd: &Path) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &file,
        Output::of(Command::new("gzip").arg("-dcf").arg(crd)).ok(),
    )
    .unwrap();
    let path = file.path().to_str().unwrap();
    t.kubectl(&["create", "-f", path]).ok();
    let wait = ["wait", "--for=condition=Established", "-f", path];
    // It fails if it looks before there is any condition.
    t.eventually("the CRD to be served", async || t.kubectl(&wait).success)
        .await;
}

async fn check_group(t: &Scope, name: &str, [group, version]: [&str; 2], mut expected: Value) {
    let groups = api(t, group, version, "PodGroup");
    let scheduling =
        json!({"priorityClass": "system-cluster-critical", "scheduleTimeoutSeconds": 600});
    let policy = json!({"cleanPodPolicy": "All", "schedulingPolicy": scheduling});
    start(t, name, "Never", policy).await;
    expected["minMember"] = 2.into();
    expected["minResources"] = json!({"cpu": "2"});
    assert_eq!(groups.get(name).await.unwrap().data["spec"], expected);
    for pod in t.pods_named(&format!("{name}-")).await {
        let label = pod.labels().get("scheduling.x-k8s.io/pod-group");
        let annotation = pod.annotations().get("scheduling.k8s.io/group-name");
        assert_eq!(label.xor(annotation).unwrap(), name);
        assert_eq!(label.is_some(), group == PLUGINS[0]);
    }
    t.finish(&format!("{name}-master-0"), 0).await;
    let is_gone = async || groups.get_opt(name).await.unwrap().is_none();
    t.eventually("the PodGroup to be deleted", is_gone).await;
}
