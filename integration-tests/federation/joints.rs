//! Joint reservations by gRPC: none is bound until enough hold.

use std::time::Duration;

use sluice_proto::v1;
use tonic::{Code, Status};

use super::Pair;
use crate::harness::{ReasonCode, Scope, State, node_of};

fn terms(hold: u64, lifetime: u64) -> v1::JointTerms {
    let seconds = |count| Duration::from_secs(count).try_into().ok();
    v1::JointTerms {
        quorum: 0,
        hold_timeout: seconds(hold),
        retry_interval: seconds(2),
        lifetime: seconds(lifetime),
    }
}

async fn submit(
    t: &Scope,
    submissions: Vec<v1::Submission>,
    terms: v1::JointTerms,
) -> Result<(), Status> {
    let request = v1::BatchSubmitJobsRequest {
        submissions,
        joint: Some(terms),
        ..Default::default()
    };
    t.queue_api().batch_submit_jobs(request).await.map(drop)
}

async fn until_told(t: &Scope, job: &str, state: State, words: &str) {
    t.eventually(
        &format!("{job} to be {state}, and told {words:?}"),
        async || {
            let row = t.row(job).await?;
            (row.state == state.as_str() && row.reason?.contains(words)).then_some(())
        },
    )
    .await;
}

async fn any_bound(t: &Scope, prefix: &str) -> bool {
    t.pods_named(prefix)
        .await
        .iter()
        .any(|pod| node_of(pod).is_some())
}

/// Two namespaces, each with a node of its own.
async fn parties() -> (Scope, Scope) {
    let (east, west) = (Scope::shared().await, Scope::shared().await);
    east.node("a").create().await;
    west.node("a").create().await;
    (east, west)
}

#[tokio::test]
async fn parties_hold_let_go_and_start_together_once_all_have_room() {
    let (east, west) = parties().await;
    west.pod("busy").cpu("4").create().await;
    west.until_state("busy", State::Running).await;
    let submissions = vec![
        east.submission(east.job("ready", 4).manifest()),
        west.gang("late", &[("w", 2, west.pod("any").cpu("2").manifest())]),
    ];
    submit(&east, submissions, terms(4, 600)).await.unwrap();
    let laggard = format!("but not {}/late", west.namespace);
    until_told(&east, "ready", State::Assumed, &laggard).await;
    east.pod("other").cpu("4").seconds(0.1).create().await;
    until_told(
        &east,
        "ready",
        State::New,
        &format!("{laggard}; all let go"),
    )
    .await;
    east.until_state("other", State::Succeeded).await;
    let ready = east.row("ready").await.unwrap();
    assert!(!any_bound(&east, "ready").await && ready.started_at.is_none());

    west.finish("busy", 0).await;
    east.until_pods("ready", 4, "Running").await;
    west.until_pods("late", 2, "Running").await;
}

#[tokio::test]
async fn a_quorum_starts_without_the_rest_and_a_lifetime_ends_all() {
    let (east, west) = parties().await;
    let pair = |name| {
        vec![
            east.submission(east.pod(name).manifest()),
            west.submission(west.pod(name).cpu("64").manifest()),
        ]
    };
    submit(
        &east,
        pair("enough"),
        v1::JointTerms {
            quorum: 1,
            ..terms(60, 600)
        },
    )
    .await
    .unwrap();
    submit(&east, pair("doomed"), terms(60, 6)).await.unwrap();
    submit(&east, pair("deserted"), terms(60, 600))
        .await
        .unwrap();
    east.until_state("enough", State::Running).await;
    west.cancel("deserted").await.unwrap();
    until_told(
        &east,
        "deserted",
        State::Failed,
        &format!("{}/deserted ended", west.namespace),
    )
    .await;
    for t in [&east, &west] {
        until_told(
            t,
            "doomed",
            State::Failed,
            &format!(
                "{}/doomed; its joint reservation's lifetime",
                west.namespace
            ),
        )
        .await;
    }
    east.until_slots(1).await;
    east.eventually("their pods to go", async || {
        east.pods_named("d").await.is_empty()
    })
    .await;
    let refusal = submit(
        &east,
        pair("bad"),
        v1::JointTerms {
            quorum: 3,
            ..terms(1, 1)
        },
    )
    .await
    .unwrap_err();
    assert!(
        refusal.code() == Code::InvalidArgument && refusal.message().starts_with("joint.quorum")
    );
}

#[tokio::test]
async fn two_joints_that_split_the_same_nodes_both_run() {
    let (east, west) = parties().await;
    let party = |t: &Scope, name, is_held: bool| {
        t.submission(
            t.pod(name)
                .cpu("4")
                .seconds(0.5)
                .key("hold", &is_held.to_string())
                .manifest(),
        )
    };
    submit(
        &east,
        vec![party(&east, "one", false), party(&west, "one", true)],
        terms(5, 600),
    )
    .await
    .unwrap();
    submit(
        &east,
        vec![party(&east, "two", true), party(&west, "two", false)],
        terms(5, 600),
    )
    .await
    .unwrap();
    east.until_state("one", State::Assumed).await;
    west.until_state("two", State::Assumed).await;
    west.sluice(&["release", "-n", &west.namespace, "one"]).ok();
    east.sluice(&["release", "-n", &east.namespace, "two"]).ok();
    for (t, name) in [
        (&east, "one"),
        (&west, "one"),
        (&east, "two"),
        (&west, "two"),
    ] {
        t.until_state(name, State::Succeeded).await;
    }
}

/// Each process is stopped while one cluster holds, and the other is then given its room.
pub(super) async fn across_clusters(pair @ Pair { home, away }: &Pair) {
    let faults = [
        (home, "controller", false),
        (away, "queue", true),
        (home, "matcher", false),
        (away, "controller", true),
        (home, "queue", false),
        (away, "matcher", true),
        (home, "postgres", false),
        (home, "queue", true),
        (away, "controller", false),
        (home, "controller", true),
        (away, "queue", false),
    ];
    for (round, (victim, process, only_frozen)) in faults.into_iter().enumerate() {
        let [busy, here, there] =
            ["busy", "here", "there"].map(|role| format!("{role}-{round}-pod"));
        away.pod(&busy).cpu("4").create().await;
        away.until_pods(&busy, 1, "Running").await;
        let parties = || vec![pair.whole(&here, "default"), pair.whole(&there, "away")];
        home.eventually("the API", async || {
            submit(home, parties(), terms(120, 600)).await.is_ok()
        })
        .await;
        until_told(home, &here, State::Assumed, &format!("but not lab/{there}")).await;

        victim.stack.freeze(process);
        assert!(!any_bound(home, &here).await);
        away.finish(&busy, 0).await;
        // Long enough for the others to get as far as they can without it.
        home.throughout(1.5, "neither is bound without an agreement", async || {
            let is_bound = any_bound(home, &here).await || any_bound(away, &there).await;
            !is_bound || is_agreed(home, &here).await
        })
        .await;
        match only_frozen {
            true => victim.stack.thaw(process),
            false => victim.stack.kill(process).await,
        }
        for (t, name) in [(home, &here), (away, &there)] {
            let pod = t.until_pods(name, 1, "Running").await.remove(0);
            t.finish(&pod.metadata.name.unwrap(), 0).await;
        }
        pair.until_empty().await;
        assert_eq!(
            home.pods_named(&here).await.len() + away.pods_named(&there).await.len(),
            2
        );
    }
    in_neither(pair).await;
}

async fn is_agreed(t: &Scope, party: &str) -> bool {
    let sql = "select phase = 'agreed' from sluice.joints join sluice.jobs on joint = joints.id where name = $1";
    sqlx::query_scalar(sql)
        .bind(party)
        .fetch_one(&t.database)
        .await
        .unwrap()
}

/// A cluster that holds and then falls silent cannot be counted on.
async fn in_neither(pair @ Pair { home, away }: &Pair) {
    home.pod("last")
        .cpu("4")
        .key("pool", "default")
        .create()
        .await;
    home.until_state("last", State::Running).await;
    let parties = vec![pair.whole("alone", "default"), pair.whole("silent", "away")];
    submit(home, parties, terms(120, 600)).await.unwrap();
    until_told(home, "silent", State::Assumed, "but not lab/alone").await;
    away.stack.freeze("queue");
    let connected = || {
        sqlx::query_scalar::<_, bool>("select connected from dashboard.pools where name = 'away'")
    };
    home.eventually("its lease to end", async || {
        !connected().fetch_one(&home.database).await.unwrap()
    })
    .await;
    home.finish("last", 0).await;
    until_told(home, "alone", State::Assumed, "but not lab/silent").await;
    let end_lifetime =
        sqlx::query("update sluice.joints set ends_at = now() where phase = 'gathering'");
    assert_eq!(
        end_lifetime
            .execute(&home.database)
            .await
            .unwrap()
            .rows_affected(),
        1
    );
    until_told(home, "alone", State::Failed, "but not lab/silent").await;
    away.stack.thaw("queue");
    home.until_reason("silent", ReasonCode::Quorum).await;
    pair.until_empty().await;
    for name in ["alone", "silent"] {
        let row = home.row(name).await.unwrap();
        assert_eq!((&*row.state, row.started_at), ("failed", None));
    }
}
