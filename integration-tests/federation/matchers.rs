//! Pools are assigned to whichever matchers are alive.

use std::collections::BTreeSet;

use super::Pair;
use crate::harness::{ReasonCode, Scope, State};

async fn until_assigned_to(t: &Scope, stacks: &[&Scope]) {
    let address = |it: &&Scope| {
        let port = std::fs::read_to_string(it.stack.dir().join("private/matcher.port"));
        Some(format!("127.0.0.1:{}", port.unwrap()))
    };
    let expected: BTreeSet<_> = stacks.iter().map(address).collect();
    t.eventually(&format!("the pools to be with {expected:?}"), async || {
        let assigned = sqlx::query_scalar("select matcher from dashboard.pools");
        let assigned: Vec<Option<String>> = assigned.fetch_all(&t.database).await.unwrap();
        assigned.len() == 3 && BTreeSet::from_iter(assigned) == expected
    })
    .await;
}

pub(super) async fn run(Pair { home, away }: &Pair) {
    until_assigned_to(home, &[home, away]).await;
    let spare = home
        .node("s")
        .cpu("8")
        .label("kind", "spare")
        .create()
        .await;
    home.pod("wide").cpu("8").seconds(0.1).create().await;
    assert_eq!(home.until_bound("wide").await, spare);
    let wide = home.until_state("wide", State::Succeeded).await;
    let tried = sqlx::query_scalar("select pools_tried from dashboard.jobs where id = $1");
    let tried: Vec<String> = tried.bind(wide.id).fetch_one(&home.database).await.unwrap();
    assert_eq!(tried, ["default", "spare"]);

    let pod = |name, cpu| home.pod(name).cpu(cpu).key("pool", "default");
    pod("early", "2").key("duration", "1h").create().await;
    home.until_state("early", State::Running).await;
    pod("large", "4").key("duration", "1h").create().await;
    let promised = async || home.row("large").await?.estimated_start;
    let promised = home.eventually("a promise", promised).await;
    pod("long", "2").key("duration", "5h").create().await;
    home.until_reason("long", ReasonCode::Reserved).await;

    for (probe, silent, other) in [("probe-1", home, away), ("probe-2", away, home)] {
        silent.stack.freeze("matcher");
        until_assigned_to(home, &[other]).await;
        pod(probe, "1")
            .key("duration", "1m")
            .seconds(0.1)
            .create()
            .await;
        home.until_state(probe, State::Succeeded).await;
        silent.stack.thaw("matcher");
        until_assigned_to(home, &[home, away]).await;
    }

    home.stack.freeze("matcher");
    away.stack.freeze("matcher");
    home.until_reason("long", ReasonCode::NoMatcher).await;
    home.stack.kill("matcher").await;
    away.stack.kill("matcher").await;
    home.until_reason("long", ReasonCode::Reserved).await;
    assert_eq!(
        home.row("large").await.unwrap().estimated_start,
        Some(promised)
    );
    for name in ["long", "large", "early"] {
        home.cancel(name).await.unwrap();
    }
    home.until_all_closed().await;
}
