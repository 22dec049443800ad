//! Replays the openb trace through the API server, and checks the outcome independently.
//!
//! The trace's pods are short and far apart, so shrinking all its times alike would leave the
//! cluster nearly empty. Arrivals keep their order and are spread evenly over a short window, and
//! run times keep their order and are mapped to between one and two windows.

use std::{cell::RefCell, collections::HashMap, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use kube::{
    api::PostParams,
    runtime::watcher::{self, Event},
};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::{
    CONCURRENCY, create_nodes,
    harness::{Launch, PATIENCE, ReasonCode, Scope, shared},
    ledger::Ledger,
    openb::{self, Machine, Task},
};

/// Reasons lag behind the cluster, so one is false only if it stays so for this many audits.
const AUDITS_TO_CONVICT: u32 = 5;
const BETWEEN_AUDITS: Duration = Duration::from_secs(4);

#[derive(clap::Args)]
#[group(id = "replay")]
pub(crate) struct Flags {
    /// replay: take one in every so many nodes and pods
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    every: u16,
    /// replay: the seconds over which the pods arrive
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u16).range(1..))]
    window: u16,
}

pub(crate) async fn run(flags: &Flags) {
    let Some(traces) = shared("traces") else {
        return;
    };
    let (every, window) = (flags.every.into(), Duration::from_secs(flags.window.into()));
    let machines: Vec<Machine> = openb::read(&traces.join("openb_node_list_all_node.csv"), every);
    let mut tasks: Vec<Task> = openb::read(&traces.join("openb_pod_list_gpuspec33.csv"), every);
    tasks.sort_by_key(|task| task.creation_time);
    println!(
        "Replay: {} pods of openb on {} nodes",
        tasks.len(),
        machines.len()
    );

    let t = Scope::on(Launch::private().await.config("").start()).await;
    create_nodes(&t, machines.iter().map(|machine| machine.node(&t))).await;
    let ledger = RefCell::new(Ledger::new(&t, &machines, &tasks));
    let (runnable, misfits): (Vec<_>, Vec<_>) = tasks
        .iter()
        .partition(|task| ledger.borrow().could_ever_run(task));

    let mut events = watcher::watcher(t.pods(), watcher::Config::default()).boxed();
    while !matches!(events.try_next().await.unwrap(), Some(Event::InitDone)) {}
    let watch = async {
        while (ledger.borrow().seen, ledger.borrow().done) != (tasks.len(), runnable.len()) {
            match timeout(PATIENCE + 2 * window, events.try_next()).await {
                Ok(Ok(Some(Event::Apply(pod)))) => ledger.borrow_mut().observe(&pod),
                Ok(other) => panic!("the watch broke, or a pod was deleted: {other:?}"),
                Err(_) => panic!("the replay stalled\n{}", t.stack.log_tails()),
            }
        }
    };
    let (began, mut confirmed) = (Instant::now(), 0);
    let arrivals = tokio::select! {
        (arrivals, ()) = async { tokio::join!(submit(&t, &tasks, window), watch) } => arrivals,
        never = audit(&t, &ledger, &mut confirmed) => never,
    };
    let took = began.elapsed();
    check_records(&t, runnable.len(), &misfits).await;

    let mut ledger = ledger.into_inner();
    ledger.waits.sort();
    let wait = |percent: usize| ledger.waits[(ledger.waits.len() - 1) * percent / 100];
    let gpus: i64 = machines.iter().map(|machine| machine.capacity()[2]).sum();
    println!("  pods arrived over {arrivals:.0?}, and the last ended at {took:.0?}");
    println!("  no node was ever overbooked, and no pod was on the wrong GPU model");
    println!(
        "  {} pods ran; {} fit no node, and wait as Unsatisfiable",
        runnable.len(),
        misfits.len()
    );
    println!(
        "  {confirmed} samples of a waiting pod's reason agreed with the nodes, and none stayed false"
    );
    println!(
        "  contention: {} pods found no room on arrival; up to {} waited at once; up to {} of {gpus} GPUs were in use",
        ledger.crowded_out, ledger.most_waiting, ledger.most_gpus_used
    );
    println!(
        "  waits: median {:.2?}, 90% {:.2?}, longest {:.2?}\n",
        wait(50),
        wait(90),
        wait(100)
    );
    assert!(
        ledger.crowded_out > 0,
        "nothing contended: give this machine a longer --window"
    );
}

/// Returns how long it really took.
async fn submit(t: &Scope, tasks: &[Task], window: Duration) -> Duration {
    let (api, began) = (t.pods(), Instant::now());
    let scale = |task: &Task| (task.length() as f64).ln_1p();
    let longest = tasks.iter().map(scale).fold(1.0, f64::max);
    let create = async |(rank, task): (usize, &Task)| {
        sleep_until(began + window.mul_f64(rank as f64 / tasks.len() as f64)).await;
        let pod = task.pod(t, window.as_secs_f64() * (1.0 + scale(task) / longest));
        api.create(&PostParams::default(), &pod).await.unwrap();
    };
    stream::iter(tasks.iter().enumerate())
        .for_each_concurrent(CONCURRENCY, create)
        .await;
    began.elapsed()
}

/// For ever compares the reasons of waiting pods with the ledger, counting those that hold.
async fn audit(t: &Scope, ledger: &RefCell<Ledger<'_>>, confirmed: &mut usize) -> ! {
    let mut suspects = HashMap::<String, (u32, Vec<usize>)>::new();
    loop {
        sleep(BETWEEN_AUDITS).await;
        let query = sqlx::query_as(
            "SELECT name, reason_code, reason FROM dashboard.jobs
             WHERE state IN ('new', 'pending', 'dispatched') ORDER BY id",
        );
        let rows: Vec<(String, Option<String>, Option<String>)> =
            query.fetch_all(&t.database).await.unwrap();
        let (ledger, earlier) = (ledger.borrow(), std::mem::take(&mut suspects));
        for (place, (name, code, reason)) in rows.into_iter().enumerate() {
            let Some(task) = ledger.waiting(&name) else {
                continue;
            };
            // While pods keep ending, some node is always between one pod and the next. Room counts
            // against a reason only for as long as it stays free on the same node.
            let mut rooms = ledger.rooms_for(task);
            if let Some((_, before)) = earlier.get(&name) {
                rooms.retain(|node| before.contains(node));
            }
            let holds = match code.as_deref().and_then(ReasonCode::parse) {
                Some(ReasonCode::Unsatisfiable) => !ledger.could_ever_run(task),
                Some(ReasonCode::Resources) => ledger.could_ever_run(task) && rooms.is_empty(),
                // Both say that an older job comes first.
                Some(ReasonCode::Behind | ReasonCode::Reserved) => place > 0,
                _ => false,
            };
            if holds {
                *confirmed += 1;
                continue;
            }
            let audits = earlier.get(&name).map_or(1, |(audits, _)| audits + 1);
            assert!(
                audits < AUDITS_TO_CONVICT,
                "{name} goes on waiting with a false reason: {reason:?}"
            );
            suspects.insert(name, (audits, rooms));
        }
    }
}

/// Postgres must end up with the same story as the watch.
async fn check_records(t: &Scope, ran: usize, misfits: &[&Task]) {
    for task in misfits {
        t.until_reason(&task.name, ReasonCode::Unsatisfiable).await;
    }
    t.eventually(
        "every pod that ran to be recorded as succeeded",
        async || {
            t.rows()
                .await
                .iter()
                .filter(|row| row.state == "succeeded")
                .count()
                == ran
        },
    )
    .await;
    t.until_slots(0).await;
}
