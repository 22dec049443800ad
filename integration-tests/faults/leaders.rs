//! Losing each kind of leader, with its standby ready.

use std::{sync::atomic::Ordering::Relaxed, time::Instant};

use nix::sys::signal::Signal;

use super::{
    launch,
    plan::{Link, Process},
    replica::Replica,
    rig::Rig,
    say,
};
use crate::harness::{Scope, State};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn placement_resumes_without_any_leader_and_one_that_wakes_commits_nothing() {
    let rig = &Rig::without_slurm(launch().await, "").await;
    let t = &Scope::on(rig.stack.clone()).await;
    t.node("a").create().await;
    run_a_pod(t, "first").await;
    for process in [Process::Queue, Process::Controller, Process::Matcher] {
        let killed = lose_leader(rig, t, process, Signal::SIGKILL).await;
        killed.restart();
        let frozen = lose_leader(rig, t, process, Signal::SIGSTOP).await;
        waking_changes_nothing(rig, t, process, frozen).await;
    }
}

async fn run_a_pod(t: &Scope, name: &str) {
    let admitted = async || t.pod(name).seconds(0.1).try_create().await.is_ok();
    t.eventually("admission", admitted).await;
    t.until_state(name, State::Succeeded).await;
    t.until_all_closed().await;
}

/// The leader is lost with a placement on its way to it: a demand, a proposal or an order.
async fn lose_leader<'a>(rig: &'a Rig, t: &Scope, process: Process, how: Signal) -> &'a Replica {
    let name = format!("{process:?}-{how}").to_lowercase();
    rig.until_led().await;
    run_a_pod(t, &format!("{name}-before")).await;
    let leader = &rig.replicas(process)[rig.leader(process).await];
    rig.trouble(Link::Matcher, |it| it.stalls += 1);
    t.pod(&name).seconds(0.1).create().await;
    t.until_state(&name, State::Dispatched).await;

    let lost_at = Instant::now();
    leader.signal(how);
    rig.trouble(Link::Matcher, |it| it.stalls -= 1);
    t.until_bound(&name).await;
    let seconds = lost_at.elapsed().as_secs_f64();
    say(&format!(
        "placement resumed {seconds:.1} s after {how} of the leading {process:?}"
    ));
    t.until_state(&name, State::Succeeded).await;
    run_a_pod(t, &format!("{name}-after")).await;
    leader
}

async fn waking_changes_nothing(rig: &Rig, t: &Scope, process: Process, sleeper: &Replica) {
    let written = async || {
        let mut all = Vec::new();
        for row in t.rows().await {
            all.push((t.transitions(&row).await, t.assignments(&row).await, row));
        }
        (all, rig.tap.binds.load(Relaxed))
    };
    let farewell = match process {
        Process::Queue => Some("no longer leading"),
        Process::Controller => Some("standing by"),
        _ => None,
    };
    let last_farewell = || farewell.map(|words| sleeper.last_said(words));
    let (before, earlier_farewell) = (written().await, last_farewell());
    assert!(before.1 > 0, "binds are not being counted");
    sleeper.signal(Signal::SIGCONT);
    let has_noticed = async || farewell.is_none() || last_farewell() > earlier_farewell;
    t.eventually("the old leader to notice", has_noticed).await;
    rig.until_led().await;
    let is_unchanged = async || written().await == before;
    t.throughout(1.0, "nothing is written", is_unchanged).await;
}
