//! Reading logs, and who may.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use serde_json::json;

use super::{NODE, Site};
use crate::harness::Output;

pub(super) async fn run(site: &Site) {
    let t = &site.t;
    let script = "echo up; until [ -e /disk/go ]; do sleep 0.2; done; echo two; echo three >&2";
    let init = json!({"initContainers": [site.container("init", "echo before")]});
    site.pod("talker", script).pod_spec(init).create().await;
    site.until_printed("talker").await;
    let refusal = t.kubectl(&["exec", "talker", "--", "true"]).err();
    assert!(refusal.contains("no exec"), "{refusal}");

    let followers = ["kubectl", "sluice"].map(|program| {
        let mut command = t.stack.command(program);
        let command = command
            .args(["logs", "-f", "talker"])
            .stdout(Stdio::piped());
        let mut child = command.stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "up");
        (child, lines)
    });
    std::fs::write(site.disk.path().join("go"), "").unwrap();
    site.until_phase("talker", "Succeeded").await;
    for (mut child, lines) in followers {
        assert_eq!(
            lines.map(Result::unwrap).collect::<Vec<_>>(),
            ["two", "three"]
        );
        assert!(child.wait().unwrap().success());
    }

    for (flags, expected) in [(["-c", "init"], "before\n"), (["--tail", "1"], "three\n")] {
        let arguments = [&["logs", "talker"], &flags[..]].concat();
        assert_eq!(t.kubectl(&arguments).ok(), expected);
        assert_eq!(t.sluice(&arguments).ok(), expected);
    }
    assert_eq!(
        t.kubectl(&["logs", "talker", "--limit-bytes=4"]).ok(),
        "up\nt"
    );
    assert!(
        t.kubectl(&["logs", "talker", "--timestamps"])
            .err()
            .contains("timestamps")
    );
    assert!(
        t.sluice(&["logs", "talker", "-c", "no"])
            .err()
            .contains("only main, init")
    );
    seeing_pods_is_not_enough_to_read_their_logs(site).await;
    the_kubelet_endpoint_serves_only_the_api_server(site).await;
    a_kubernetes_pods_logs_are_asked_of_its_own_kubelet(site).await;
}

async fn seeing_pods_is_not_enough_to_read_their_logs(site: &Site) {
    let t = &site.t;
    let grant = |role: &str, resource: &str| {
        t.kubectl(&["create", "role", role, "--verb=get", "--resource", resource])
            .ok();
        let account = "--serviceaccount=default:viewer";
        t.kubectl(&["create", "rolebinding", role, "--role", role, account])
            .ok();
    };
    t.kubectl(&["create", "serviceaccount", "viewer"]).ok();
    grant("sees", "pods");
    let token = t.kubectl(&["create", "token", "viewer"]).ok();
    let logs = || {
        Output::of(
            t.stack
                .command("sluice")
                .env("SLUICE_TOKEN", &token)
                .args(["logs", "talker"]),
        )
    };
    t.eventually("a refusal", async || logs().stderr.contains("pods/log"))
        .await;
    grant("reads", "pods/log");
    t.eventually("the logs", async || logs().stdout.starts_with("up"))
        .await;
}

/// Asks the stack's own endpoint, with kubectl as the HTTPS client.
async fn the_kubelet_endpoint_serves_only_the_api_server(site: &Site) {
    let t = &site.t;
    let node = json!(t.nodes().get(NODE).await.unwrap());
    let port = &node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"];
    let ask = |holder: Option<&str>| {
        let mut kubectl = t.stack.command("kubectl");
        kubectl.args([
            "--server",
            &format!("https://127.0.0.1:{port}"),
            "--token=none",
        ]);
        kubectl.args(["--certificate-authority", &t.stack.var("SLUICE_CA")]);
        if let Some(name) = holder {
            let file = |end| t.stack.dir().join(format!("private/{name}.{end}"));
            kubectl.arg("--client-certificate").arg(file("crt"));
            kubectl.arg("--client-key").arg(file("key"));
        }
        Output::of(kubectl.args(["get", "--raw", "/containerLogs/default/talker/init"]))
    };
    assert_eq!(ask(Some("kubelet-client")).ok(), "before\n");
    for holder in [None, Some("queue")] {
        let answer = ask(holder);
        assert!(!answer.success && answer.stdout.is_empty(), "{answer:?}");
    }
    let binding = t
        .kubectl(&[
            "get",
            "clusterrolebinding",
            "sluice-up-kubelet-client",
            "-o=json",
        ])
        .ok();
    // Nothing else runs meanwhile, since these calls do not yield.
    t.kubectl(&["delete", "clusterrolebinding", "sluice-up-kubelet-client"])
        .ok();
    let refusal = (0..100)
        .map(|_| ask(Some("kubelet-client")))
        .find(|output| !output.success);
    assert!(refusal.unwrap().stderr.contains("nodes/proxy"));
    let mut binding: serde_json::Value = serde_json::from_str(&binding).unwrap();
    binding["metadata"] = json!({"name": "sluice-up-kubelet-client"});
    t.apply(&binding.to_string()).ok();
    assert!((0..100).any(|_| ask(Some("kubelet-client")).success));
}

/// A simulated node has no kubelet, so the API server's own complaint comes back, in plainer words.
async fn a_kubernetes_pods_logs_are_asked_of_its_own_kubelet(site: &Site) {
    let t = &site.t;
    t.pod("plain").seconds(0.1).create().await;
    site.until_phase("plain", "Succeeded").await;
    assert_ne!(t.until_bound("plain").await, NODE);
    let (ours, theirs) = (
        t.sluice(&["logs", "plain"]).err(),
        t.kubectl(&["logs", "plain"]).err(),
    );
    assert!(theirs.contains("no preferred addresses"), "{theirs}");
    assert!(ours.contains("its node has no kubelet"), "{ours}");
}
