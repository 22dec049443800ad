//! Order, restarts, stopping and gangs.

use std::time::Duration;

use nix::sys::signal::Signal;

use super::*;
use crate::harness::{descendants, is_alive, signal};

const IDLE: &str = "echo ready; while :; do sleep 0.05; done";

#[tokio::test]
async fn init_containers_go_first_and_sidecars_stop_last_in_reverse() {
    let node = Node::unprivileged();
    let sidecar = |name: &str| {
        let script = format!(
            "trap 'echo {name} >>/scratch/order; cat /scratch/order; exit 0' TERM; touch /scratch/{name}; {IDLE}"
        );
        PodContainer {
            sidecar: true,
            ..node.shell(name, &script)
        }
    };
    let step = |name: &str| node.shell(name, &format!("echo {name} >>/scratch/order"));
    let main = node.shell("main", "until [ -e /scratch/s1 -a -e /scratch/s2 ]; do sleep 0.05; done; echo main >>/scratch/order");
    let mut pod = pod("p", [main]);
    pod.init_containers = vec![step("i1"), sidecar("s1"), step("i2"), sidecar("s2")];
    node.output(&pod).await;
    assert_eq!(node.log("p", "s1"), "ready\ni1\ni2\nmain\ns2\ns1\n");
}

#[tokio::test]
async fn every_container_is_awaited_and_has_its_own_end() {
    let node = Node::new();
    let missing = PodContainer {
        command: words(&["no-such-program"]),
        ..node.shell("missing", "")
    };
    let late = node.shell(
        "late",
        "until [ -e /scratch/a ]; do sleep 0.05; done; sleep 0.3",
    );
    let containers = [
        node.shell("a", "touch /scratch/a; exit 3"),
        late,
        missing,
        node.shell("segv", "kill -SEGV $$"),
    ];
    let state = node.run(&pod("p", containers)).await;
    assert_failed(&state, PodStateReason::Unspecified, "");
    use TerminatedReason::{Completed, Error, StartError};
    let ends: Vec<_> = state.containers.iter().map(end).collect();
    assert_eq!(
        ends,
        [(3, Error), (0, Completed), (127, StartError), (139, Error)]
    );
}

#[tokio::test]
async fn a_failed_init_container_ends_the_pod_and_no_pod_runs_twice() {
    let node = Node::new();
    let mut pod = pod("p", [node.shell("main", "echo ran")]);
    pod.init_containers = vec![node.shell("init", "echo ran; exit 2")];
    let state = node.run(&pod).await;
    assert_eq!(end(&state.init_containers[0]).0, 2);
    assert_eq!(node.run(&pod).await, state);
    assert_eq!(
        [node.log("p", "init"), node.log("p", "main")],
        ["ran\n", ""]
    );
}

#[tokio::test]
async fn failures_restart_at_once_and_then_back_off() {
    let node = Node::new();
    let flaky = node.shell(
        "flaky",
        "[ -e /scratch/once ] || { touch /scratch/once; exit 4; }",
    );
    let mut pod = pod("p", [flaky, node.shell("broken", "exit 5")]);
    pod.set_restart_policy(RestartPolicy::OnFailure);
    let mut task = node.start(&pod);
    until("one ends and the other backs off", async || {
        matches!(&node.state("p").containers[..], [flaky, broken]
            if matches!(flaky.state, Some(State::Terminated(_)))
                && matches!(&broken.state, Some(State::Waiting(why)) if why.message.contains("10 s")))
    }).await;
    assert_eq!(node.state("p").phase(), PodStatePhase::Running);
    node.store.request_stop("p", Duration::ZERO).unwrap();
    assert!(!task.succeeds().await);
    let summary = |report: &ContainerReport| {
        (
            end(report).0,
            report.restart_count,
            report.last_termination.as_ref().unwrap().exit_code,
        )
    };
    assert_eq!(
        node.state("p")
            .containers
            .iter()
            .map(summary)
            .collect::<Vec<_>>(),
        [(0, 1, 4), (5, 1, 5)]
    );
}

#[tokio::test]
async fn a_stop_sends_term_then_kill_and_leaves_nothing() {
    let node = Node::new();
    let polite = node.shell("polite", &format!("trap 'exit 7' TERM; {IDLE}"));
    let stubborn = node.shell(
        "stubborn",
        &format!("trap '' TERM; setsid sleep 600 & {IDLE}"),
    );
    let mut task = node.start(&pod("p", [polite, stubborn]));
    node.until_logged("p", "polite", "ready").await;
    node.until_logged("p", "stubborn", "ready").await;
    let processes = descendants(task.0.id());
    node.store
        .request_stop("p", Duration::from_secs(3600))
        .unwrap();
    until("TERM ends one", async || {
        matches!(
            node.state("p").containers[0].state,
            Some(State::Terminated(_))
        )
    })
    .await;
    node.store.request_stop("p", Duration::ZERO).unwrap();
    assert!(!task.succeeds().await);
    let state = node.state("p");
    assert_failed(&state, PodStateReason::StopRequested, "asked to stop");
    assert_eq!(
        [end(&state.containers[0]).0, end(&state.containers[1]).0],
        [7, 137]
    );
    until("nothing is left", async || {
        !processes.iter().any(|pid| is_alive(*pid))
    })
    .await;
}

#[tokio::test]
async fn slurms_term_to_every_process_is_recorded_apart_from_the_exit_code() {
    let node = Node::new();
    // It gets several TERMs. One that came as it was exiting would kill the shell, or Apptainer.
    let linger = "until [ -e /scratch/signalled ]; do sleep 0.05; done; sleep 0.5";
    let script = format!(r#"trap 'trap "" TERM; cat /mark; {linger}; exit 0' TERM; {IDLE}"#);
    let mut task = node.start(&pod("p", [node.shell("c", &script)]));
    node.until_logged("p", "c", "ready").await;
    let processes = descendants(task.0.id());
    signal(task.0.id(), Signal::SIGTERM);
    for pid in processes {
        let _ = nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(pid.cast_signed()),
            Signal::SIGTERM,
        );
    }
    let scratch = node.directory.path().join("store/pods/p/private/scratch");
    std::fs::write(scratch.join("signalled"), "").unwrap();
    task.succeeds().await;
    let state = node.state("p");
    assert_eq!(
        (state.reason(), end(&state.containers[0]).0),
        (PodStateReason::Signalled, 0)
    );
}

#[tokio::test]
async fn containers_die_with_their_supervisor() {
    let node = Node::new();
    let task = node.start(&pod("p", [node.shell("c", IDLE)]));
    node.until_logged("p", "c", "ready").await;
    let processes = descendants(task.0.id());
    drop(task);
    until("nothing is left", async || {
        !processes.iter().any(|pid| is_alive(*pid))
    })
    .await;
}

#[tokio::test]
async fn a_pod_stopped_before_it_starts_never_runs() {
    let node = Node::new();
    let launch = node.write(&[pod("p", [node.shell("c", "echo ran")])]);
    node.store
        .request_stop("p", Duration::from_secs(30))
        .unwrap();
    assert!(!node.task(&launch, 0).succeeds().await);
    assert_failed(&node.state("p"), PodStateReason::StopRequested, "");
    assert_eq!(node.log("p", "c"), "");
}

#[tokio::test]
async fn members_reach_each_other_by_name_across_launches() {
    let mut node = Node::new();
    let port = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let member = |name: &str, index, script: &str| ResolvedPod {
        index,
        workload_uid: "job".into(),
        aliases: vec![format!("{name}.svc")],
        ..pod(name, [node.shell("c", script)])
    };
    let serve = format!(
        "httpd -p 127.0.0.1:{port} -h /; until grep -q late.svc /etc/hosts; do sleep 0.05; done"
    );
    let fetch = format!(
        "until wget -qO- http://a.svc:{port}/mark 2>/dev/null; do sleep 0.05; done; echo \" $SLUICE_INDEX $SLUICE_GANG_SIZE $SLUICE_GANG_MEMBERS\""
    );
    let launch = node.write(&[member("a", 4, &serve), member("b", 5, &fetch)]);
    let late = [member("late", 6, "true"), member("dead", 7, "true")];
    let (mut a, mut b) = (node.task(&launch, 0), node.task(&launch, 1));
    assert!(b.succeeds().await);
    assert_eq!(node.log("b", "c"), "sif 5 2 a,b\n");

    node.settings.peer_wait_seconds = 1;
    assert!(node.task(&node.write(&late), 0).succeeds().await);
    assert_eq!(
        node.state("late").warnings,
        ["started without the address of pod dead"]
    );
    assert!(a.succeeds().await);
}
