//! `sluice up` itself.

use std::{
    collections::HashSet,
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    process::Command,
};

use kube::{ResourceExt, api::ListParams};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{
    Launch, Output, SLUICE, Scope, Stack, State, descendants, is_alive, phase_of,
};

const SERVICES: [&str; 6] = [
    "webhook",
    "controller",
    "queue",
    "matcher",
    "training",
    "dashboard",
];
const OTHERS: [&str; 5] = [
    "postgres",
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
];

fn children() -> impl Iterator<Item = &'static str> {
    SERVICES.into_iter().chain(OTHERS)
}

/// `sluice up` in a new directory, for runs that must fail before anything starts.
fn refusal(prepare: impl FnOnce(&mut Command, &std::path::Path)) -> String {
    let scratch = tempfile::tempdir().unwrap();
    let mut command = Command::new(SLUICE);
    command
        .args(["up", "--dir"])
        .arg(scratch.path().join("stack"));
    prepare(&mut command, scratch.path());
    let complaint = Output::of(&mut command).err();
    assert!(!scratch.path().join("stack/env").exists());
    complaint
}

#[tokio::test]
async fn env_is_all_that_kubectl_psql_and_the_cli_need() {
    let t = Scope::shared().await;
    let label = "jsonpath={.metadata.labels.sluice\\.dev/managed}";
    assert_eq!(
        t.kubectl(&["get", "namespace", "default", "-o", label])
            .ok(),
        "true"
    );
    let query = "SELECT current_setting('fsync'), count(*) FROM dashboard.jobs WHERE name = ''";
    let mut psql = t.stack.command("psql");
    let answer = Output::of(psql.arg(t.stack.var("DATABASE_URL")).args(["-Atc", query]));
    assert_eq!(answer.ok(), "on|0\n");
    t.sluice(&["get", "jobs"]).ok();
}

#[test]
fn secrets_are_in_private_files_and_on_no_command_line() {
    let stack = Stack::shared();
    let files = fs::read_dir(stack.dir().join("private")).unwrap();
    for path in files
        .map(|file| file.unwrap().path())
        .chain([stack.dir().join("env")])
    {
        let metadata = fs::metadata(&path).unwrap();
        assert!(
            metadata.is_dir() || metadata.mode() & 0o077 == 0,
            "{path:?}"
        );
    }
    let [password, reader_password] = ["postgres", "dashboard"].map(|name| {
        fs::read_to_string(stack.dir().join(format!("private/{name}.password"))).unwrap()
    });
    for name in children() {
        let line = fs::read_to_string(format!("/proc/{}/cmdline", stack.pid(name))).unwrap();
        assert!(line.contains(name), "{name}.pid names {line}");
        for secret in [&password, &reader_password, &stack.var("SLUICE_TOKEN")] {
            assert!(
                !line.contains(secret) && !stack.log(name).contains(secret),
                "{name}"
            );
        }
    }
    let mut psql = stack.command("psql");
    psql.arg(stack.var("DATABASE_URL").replace(&password, "wrong"));
    assert!(
        Output::of(&mut psql)
            .err()
            .contains("password authentication failed")
    );
}

#[test]
fn everything_listens_on_loopback_only() {
    let stack = Stack::shared();
    let sockets: HashSet<String> = descendants(stack.own_pid())
        .into_iter()
        .filter_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).ok())
        .flat_map(|files| {
            files
                .flatten()
                .filter_map(|file| fs::read_link(file.path()).ok())
        })
        .map(|target| target.display().to_string())
        .collect();
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
    let listening: Vec<&str> = (tables.iter().flatten())
        .flat_map(|table| table.lines().skip(1))
        .map(|line| line.split_whitespace().collect::<Vec<_>>())
        .filter(|row| row[3] == "0A" && sockets.contains(&format!("socket:[{}]", row[9])))
        .map(|row| row[1])
        .collect();
    assert!(listening.len() >= 8, "{listening:?}");
    assert!(
        listening
            .iter()
            .all(|address| address.starts_with("0100007F:")),
        "{listening:?}"
    );
}

#[test]
fn a_second_up_on_the_same_directory_is_refused_and_disturbs_nothing() {
    let stack = Stack::shared();
    let second = Output::of(Command::new(SLUICE).args(["up", "--dir"]).arg(stack.dir()));
    assert!(second.err().contains("another `sluice up` is running"));
    assert!(stack.dir().join("env").exists());
    assert!(children().all(|name| is_alive(stack.pid(name))));
}

#[test]
fn missing_tools_are_named_with_how_to_get_them() {
    let complaint = refusal(|up, scratch| {
        up.env("PATH", scratch).env("XDG_CACHE_HOME", scratch);
    });
    for expected in [
        "kube-apiserver",
        "etcd",
        "micromamba",
        "kubernetes-server=1.",
    ] {
        assert!(complaint.contains(expected), "{complaint}");
    }
}

#[test]
fn bad_flags_are_refused_before_anything_starts() {
    let config = refusal(|up, scratch| {
        fs::write(scratch.join("sluice.toml"), "[queue]\nwindwo = 3\n").unwrap();
        up.arg("--config").arg(scratch.join("sluice.toml"));
    });
    assert!(config.contains("windwo"), "{config}");
    let kubeconfig = refusal(|up, scratch| {
        up.arg("--kubeconfig").arg(scratch.join("absent"));
    });
    assert!(
        kubeconfig.contains("cannot use --kubeconfig"),
        "{kubeconfig}"
    );
    let database = refusal(|up, _| {
        up.args(["--database-url", "me:hunter2 at home"]);
    });
    assert!(
        database.contains("--database-url") && !database.contains("hunter2"),
        "{database}"
    );
}

#[tokio::test]
async fn simulated_pods_run_end_fail_and_go_but_only_on_a_ready_node() {
    let t = Scope::unmanaged(Stack::shared()).await;
    let (up, down) = (t.node("up").create().await, t.node("down").create().await);
    t.set_ready(&down, false).await;
    let on = |name, node: &str| {
        let spec = json!({ "nodeName": node, "terminationGracePeriodSeconds": 600 });
        t.pod(name).spec(spec)
    };
    on("ends", &up).seconds(0.2).create().await;
    on("fails", &up).seconds(0.2).exit_code(3).create().await;
    on("stays", &up).create().await;
    on("stalls", &down).create().await;

    t.until_pods("ends", 1, "Succeeded").await;
    let failed = t.until_pods("fails", 1, "Failed").await.remove(0);
    let container = json!(failed.status)["containerStatuses"][0].clone();
    assert_eq!(container["state"]["terminated"]["exitCode"], 3);
    t.kubectl(&["wait", "--for=condition=Ready", "pod/stays"])
        .ok();
    t.delete_pod("stays").await;
    t.eventually("the deletion", async || {
        t.pods_named("stays").await.is_empty()
    })
    .await;

    assert_eq!(phase_of(&t.pods().get("stalls").await.unwrap()), "Pending");
    t.set_ready(&down, true).await;
    t.until_pods("stalls", 1, "Running").await;
}

#[tokio::test]
async fn a_node_added_by_hand_becomes_usable_unless_it_says_it_is_not_ready() {
    let t = Scope::shared().await;
    let with_conditions = |name, conditions| {
        t.node(name)
            .without_kubelet()
            .with(json!({ "status": { "conditions": conditions } }))
    };
    let not_ready = json!([{ "type": "Ready", "status": "False" }]);
    let broken = with_conditions("broken", not_ready).create().await;
    let bare = with_conditions("bare", json!(null)).create().await;
    t.pod("work").create().await;
    assert_eq!(t.until_bound("work").await, bare);
    let broken = json!(t.nodes().get(&broken).await.unwrap());
    assert_eq!(broken["status"]["conditions"][0]["status"], "False");
    assert_eq!(
        broken["spec"]["taints"][0]["key"],
        "node.kubernetes.io/not-ready"
    );
}

#[tokio::test]
async fn every_child_is_restarted_where_it_was() {
    let t = Scope::private().await;
    t.node("a").create().await;
    let env = fs::read(t.stack.dir().join("env")).unwrap();
    for name in children() {
        t.stack.kill(name).await;
    }
    let admitted = async || t.job("after", 2).seconds(0.1).try_create().await.is_ok();
    t.eventually("a Job to be admitted", admitted).await;
    t.until_state("after", State::Succeeded).await;
    assert!(children().all(|name| is_alive(t.stack.pid(name))));
    assert_eq!(fs::read(t.stack.dir().join("env")).unwrap(), env);
}

#[tokio::test]
async fn however_it_is_stopped_nothing_is_left_and_the_directory_resumes() {
    // Under a directory that only its owner may enter, and with a name that a shell must quote.
    let closed = tempfile::tempdir().unwrap();
    fs::set_permissions(closed.path(), fs::Permissions::from_mode(0o700)).unwrap();
    let dir = closed.path().join("it's $HOME");
    let stack = Launch::private().await.nodes(2).dir(dir).start();
    let t = Scope::named(stack.clone(), "default").await;
    assert_ne!(
        fs::metadata(stack.dir().join("postgres/data"))
            .unwrap()
            .uid(),
        0
    );
    t.pod("lasting").create().await;
    let before = t.until_state("lasting", State::Running).await;
    // A namespace that refuses every new pod must not keep the stack from resuming.
    t.kubectl(&["create", "quota", "full", "--hard=pods=1"])
        .ok();

    for how in [Signal::SIGTERM, Signal::SIGKILL] {
        let processes = descendants(stack.own_pid());
        assert!(children().all(|name| processes.contains(&stack.pid(name))));
        let status = stack.stop(how);
        let gone = || !processes.iter().copied().any(is_alive);
        if how == Signal::SIGTERM {
            assert!(status.success() && gone(), "{status}");
            assert!(!stack.dir().join("env").exists());
            assert_eq!(fs::read_dir(stack.dir().join("pids")).unwrap().count(), 0);
        }
        stack
            .eventually("every process to end", async || gone())
            .await;
        stack.resume();
    }

    let t = Scope::named(stack.clone(), "default").await;
    let nodes = t.nodes().list(&ListParams::default()).await.unwrap();
    assert_eq!(
        nodes.iter().map(|node| node.name_any()).collect::<Vec<_>>(),
        ["sim-1", "sim-2"]
    );
    let timed = json!({ "metadata": { "annotations": { "sluice.dev/simulate-seconds": "1" } } });
    t.patch_pod("lasting", timed).await;
    assert_eq!(
        t.until_state("lasting", State::Succeeded).await.id,
        before.id
    );
    assert_eq!(fs::metadata(closed.path()).unwrap().mode() & 0o777, 0o700);
}

#[tokio::test]
async fn the_demo_backfills_around_a_reservation_and_keeps_running() {
    let stack = Launch::private().await.nodes(4).arg("--demo").start();
    let t = Scope::named(stack.clone(), "default").await;
    t.eventually("the demo to end", async || {
        stack.printed().contains("The demo is over")
    })
    .await;

    let (rows, printed) = (t.rows().await, stack.printed());
    let started = |gang| {
        let row = rows.iter().find(|row| row.name.starts_with(gang)).unwrap();
        assert_eq!(row.state, "succeeded", "{printed}");
        let mut lines = printed.lines();
        assert!(
            lines.any(|line| line.contains(&row.name) && line.contains("on sim-")),
            "{printed}"
        );
        row.started_at.unwrap()
    };
    assert!(started("first") < started("short-a"), "{printed}");
    assert!(
        started("short-a").max(started("short-b")) < started("large"),
        "{printed}"
    );
    assert!(started("large") < started("long"), "{printed}");
    for pointer in ["sluice why", &stack.var("DASHBOARD_URL")] {
        assert!(printed.contains(pointer), "{printed}");
    }
    t.sluice(&["get", "jobs"]).ok();
}

#[tokio::test]
async fn a_given_cluster_and_database_are_used_and_left_usable() {
    let host = Launch::private().await.start();
    let create = sqlx::raw_sql("CREATE DATABASE given");
    create.execute(&host.database()).await.unwrap();
    let url = host.var("DATABASE_URL").replace("/sluice?", "/given?");
    // The host only lends its servers.
    SERVICES.iter().for_each(|name| host.freeze(name));

    let guest = (Launch::out_of_turn().nodes(1))
        .arg(format!("--kubeconfig={}", host.var("KUBECONFIG")))
        .arg(format!("--database-url={url}"))
        .start();
    assert_eq!(guest.var("DATABASE_URL"), url);
    assert_eq!(
        fs::read_dir(guest.dir().join("pids")).unwrap().count(),
        SERVICES.len()
    );
    let t = Scope::named(guest.clone(), "default").await;
    t.job("guest-job", 2).seconds(0.1).create().await;
    t.until_state("guest-job", State::Succeeded).await;
    let (_, jobs) =
        crate::dashboard::get(&guest.var("DASHBOARD_URL"), "/jobs", &["Host: localhost"]);
    assert!(jobs.contains("guest-job"), "{jobs}");

    assert!(guest.stop(Signal::SIGINT).success());
    let admitted = async || t.pod("later").try_create().await.is_ok();
    t.eventually("the cluster to take pods without the webhook", admitted)
        .await;
    assert_eq!(t.until_bound("later").await, "sim-1");
}
