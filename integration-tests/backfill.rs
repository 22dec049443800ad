//! Reservations are a pool's, so each part here has the pool to itself.

use crate::harness::{ReasonCode, Scope, State};

#[tokio::test]
async fn large_gangs_start_when_promised_and_small_jobs_fill_the_gaps() {
    let t = Scope::private().await;
    only_work_that_ends_in_time_is_backfilled(&t).await;
    nodes_accumulate_for_a_large_job(&Scope::on(t.stack.clone()).await).await;
}

async fn only_work_that_ends_in_time_is_backfilled(t: &Scope) {
    t.node("a").create().await;
    t.node("b").create().await;
    t.pod("holder")
        .cpu("4")
        .key("duration", "30m")
        .create()
        .await;
    let promise = t
        .until_state("holder", State::Running)
        .await
        .started_at
        .unwrap()
        + 1800.0;
    t.job("large", 2).cpu("4").seconds(0.1).create().await;
    let large = t.until_reason("large", ReasonCode::Resources).await;
    assert!((large.estimated_start.unwrap() - promise).abs() < 1.0);
    assert!(large.reason.unwrap().contains("reserved for"));

    t.pod("long").key("duration", "1h").create().await;
    t.pod("endless").create().await;
    t.pod("short").key("duration", "5m").create().await;
    t.until_bound("short").await;
    for name in ["long", "endless"] {
        let row = t.until_reason(name, ReasonCode::Reserved).await;
        assert!(row.estimated_start.unwrap() >= promise - 1.0);
    }

    t.finish("short", 0).await;
    t.use_up_time_limit("holder").await;
    let started = t.until_state("large", State::Succeeded).await.started_at;
    for name in ["long", "endless"] {
        assert!(t.until_state(name, State::Running).await.started_at > started);
    }
}

async fn nodes_accumulate_for_a_large_job(t: &Scope) {
    let mut small = (0..).map(|i| format!("small-{i}"));
    for node in ["a", "b", "c"] {
        t.node(node).cpu("2").create().await;
    }
    for name in small.by_ref().take(6) {
        t.pod(&name).create().await;
        t.until_bound(&name).await;
    }
    t.job("large", 3).cpu("2").create().await;
    t.until_reason("large", ReasonCode::Resources).await;
    for (ending, arriving) in small.take(6).enumerate() {
        t.pod(&arriving).create().await;
        t.eventually("a reason", async || t.row(&arriving).await?.reason)
            .await;
        t.finish(&format!("small-{ending}"), 0).await;
    }
    t.until_pods("large", 3, "Running").await;
}
