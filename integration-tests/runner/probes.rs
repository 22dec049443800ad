//! Probes and lifecycle hooks.

use std::{net::TcpListener, time::Duration};

use pod_action::Kind;
use tonic::transport::{Server, server::TcpIncoming};
use tonic_health::ServingStatus;

use super::*;

const IDLE: &str = "while :; do sleep 0.05; done";

fn probe(action: Option<PodAction>, failure_threshold: u32) -> Option<PodProbe> {
    Some(PodProbe {
        action,
        period_seconds: 1,
        timeout_seconds: 30,
        failure_threshold,
        ..Default::default()
    })
}

fn action(kind: Kind) -> Option<PodAction> {
    Some(PodAction { kind: Some(kind) })
}

fn at(port: u16) -> TcpAction {
    TcpAction {
        port: port.into(),
        ..Default::default()
    }
}

/// A letter for each container: starting, unready, ready, or a dash if it does not run.
fn health(state: &PodState) -> String {
    let letter = |report: &ContainerReport| match report.state {
        Some(State::Running(running)) if running.starting => 's',
        Some(State::Running(running)) if running.unready => 'u',
        Some(State::Running(_)) => 'r',
        _ => '-',
    };
    state
        .init_containers
        .iter()
        .chain(&state.containers)
        .map(letter)
        .collect()
}

async fn until_health(node: &Node, letters: &str) {
    until(letters, async || health(&node.state("p")) == letters).await;
}

async fn until_warned(node: &Node, text: &str) {
    until(text, async || {
        node.state("p").warnings.concat().contains(text)
    })
    .await;
}

#[tokio::test]
async fn every_kind_of_probe_decides_readiness() {
    let node = Node::unprivileged();
    let port = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let (reporter, service) = tonic_health::server::health_reporter();
    reporter
        .set_service_status("app", ServingStatus::NotServing)
        .await;
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let grpc = GrpcAction {
        port: incoming.local_addr().unwrap().port().into(),
        service: "app".into(),
    };
    tokio::spawn(Server::builder().serve_with_incoming(service, incoming));

    let ready_if = |name, kind| PodContainer {
        readiness_probe: probe(action(kind), 1),
        ..node.shell(name, IDLE)
    };
    let get = HttpAction {
        target: Some(at(port)),
        path: "/ready".into(),
        ..Default::default()
    };
    let serve = format!(
        "until [ -e /h/serve ]; do sleep 0.05; done; exec httpd -f -p 127.0.0.1:{port} -h /h"
    );
    let server = PodContainer {
        sidecar: true,
        mounts: vec![mount("h", "/h", "")],
        env: vec![literal("FILE", "/h/ready")],
        startup_probe: probe(action(Kind::Tcp(at(port))), 600),
        readiness_probe: probe(exec("pidof httpd && test -e $(FILE)"), 1),
        ..node.shell("server", &serve)
    };
    let mut pod = pod(
        "p",
        [
            ready_if("http", Kind::Http(get)),
            ready_if("grpc", Kind::Grpc(grpc)),
        ],
    );
    pod.init_containers = vec![server];
    pod.volumes = vec![host("h", &node.allowed, HostPathType::Directory)];
    let _task = node.start(&pod);

    until_health(&node, "s--").await;
    fs::write(node.allowed.join("serve"), "").unwrap();
    for why in ["exited with 1", "status was 404", "NOT_SERVING"] {
        until_warned(&node, why).await;
    }
    assert_eq!(health(&node.state("p")), "uuu");
    fs::write(node.allowed.join("ready"), "").unwrap();
    reporter
        .set_service_status("app", ServingStatus::Serving)
        .await;
    until_health(&node, "rrr").await;
    assert_eq!(node.state("p").warnings, [""; 0]);
    fs::remove_file(node.allowed.join("ready")).unwrap();
    until_health(&node, "uur").await;
}

#[tokio::test]
async fn a_failed_probe_or_hook_stops_its_container() {
    let node = Node::new();
    let polite = format!("trap 'exit 0' TERM; touch /up; {IDLE}");
    // Its second run ends by itself.
    let unwell = PodContainer {
        liveness_probe: probe(exec("test ! -e /up"), 1),
        ..node.shell(
            "unwell",
            &format!("mkdir /scratch/once || exit 0; {polite}"),
        )
    };
    let mut restarted = pod("restarted", [unwell]);
    restarted.set_restart_policy(RestartPolicy::OnFailure);
    let hangs = PodProbe {
        timeout_seconds: 1,
        grace_period_seconds: Some(1),
        ..probe(exec("sleep 600"), 1).unwrap()
    };
    let slow = PodContainer {
        startup_probe: Some(hangs),
        ..node.shell("slow", &format!("trap '' TERM; {IDLE}"))
    };
    let absent = ExecAction {
        command: words(&["no-such-program"]),
    };
    let hooked = PodContainer {
        post_start: action(Kind::Exec(absent)),
        ..node.shell("hooked", "exec sleep 600")
    };
    let failed = pod("failed", [slow, hooked]);
    let (restarted, failed) = tokio::join!(node.run(&restarted), node.run(&failed));

    let report = &restarted.containers[0];
    let last = report.last_termination.as_ref().unwrap();
    assert_eq!((report.restart_count, last.exit_code), (1, 0));
    assert!(last.message.contains("liveness probe failed"), "{last:?}");
    assert_eq!(end(&failed.containers[0]).0, 137);
    let said = format!("{failed:?}");
    for why in [
        "startup probe failed: it took more than 1 s",
        "postStart hook failed: its command cannot be started",
    ] {
        assert!(said.contains(why), "{said}");
    }
}

#[tokio::test]
async fn pre_stop_runs_in_the_container_before_term() {
    let node = Node::new();
    let script = format!("trap 'cat /note; exit 0' TERM; echo $$ >/pid; echo up; {IDLE}");
    let hooked = |name, pre_stop| PodContainer {
        pre_stop,
        ..node.shell(name, &script)
    };
    let tidy = hooked(
        "tidy",
        exec("kill -0 $(cat /pid) && echo $(hostname) $PWD $FROM_IMAGE >/note"),
    );
    let endless = hooked("endless", exec("echo late >/note; sleep 600"));
    let mut task = node.start(&pod("p", [tidy, endless]));
    for name in ["tidy", "endless"] {
        node.until_logged("p", name, "up").await;
    }
    node.store
        .request_stop("p", Duration::from_secs(3600))
        .unwrap();
    until_health(&node, "-r").await;
    assert_eq!(node.log("p", "tidy"), "up\np /etc a $b\n");
    node.store.request_stop("p", Duration::ZERO).unwrap();
    task.succeeds().await;
    assert_eq!(node.log("p", "endless"), "up\nlate\n");
    assert!(
        node.state("p")
            .warnings
            .concat()
            .contains("outlasted the grace period")
    );
}
