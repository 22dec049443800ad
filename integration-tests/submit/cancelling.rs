//! Cancelling stops any kind of work at any stage, and leaves nothing behind.

use sluice_proto::v1;
use tonic::Code;

use super::until_no_finalizers;
use crate::harness::{ReasonCode, Scope, State, phase_of};

async fn until_nothing_runs(t: &Scope) {
    t.until_all_closed().await;
    t.until_slots(0).await;
    t.eventually("no pod to be left", async || {
        let pods = t.pods_named("").await;
        pods.iter()
            .all(|pod| matches!(phase_of(pod), "Succeeded" | "Failed"))
    })
    .await;
    until_no_finalizers(t).await;
}

#[tokio::test]
async fn every_kind_of_work_is_cancelled_running_or_waiting() {
    let t = Scope::shared().await;
    t.node("a").cpu("10").create().await;
    let mut names = Vec::new();
    for (stage, state) in [("running", State::Running), ("waiting", State::Dispatched)] {
        let [pod, job, group, own_pod, own_job, gang] =
            ["pod", "job", "group", "own-pod", "own-job", "gang"]
                .map(|kind| format!("{stage}-{kind}"));
        t.pod(&pod).create().await;
        t.job(&job, 2).create().await;
        for index in 0..2 {
            t.pod(&format!("{group}-{index}"))
                .group(&group, 2)
                .create()
                .await;
        }
        t.submit(t.pod(&own_pod).manifest()).await;
        t.submit(t.job(&own_job, 2).manifest()).await;
        t.try_submit(t.gang(&gang, &[("w", 2, t.pod("any").manifest())]))
            .await
            .unwrap();
        for name in [pod, job, group, own_pod, own_job, gang] {
            t.until_state(&name, state).await;
            names.push(name);
        }
    }
    for name in names.iter().rev() {
        t.cancel(name).await.unwrap();
        let row = t.until_reason(name, ReasonCode::Cancelled).await;
        assert_eq!(
            (&*row.state, &*row.submit_status),
            ("cancelled", "statusCancel")
        );
    }
    assert_eq!(
        t.cancel(&names[0]).await.unwrap().state(),
        v1::JobState::Cancelled
    );
    until_nothing_runs(&t).await;
    assert_eq!(t.rows().await.len(), names.len());

    t.submit(t.pod("done").seconds(0.1).manifest()).await;
    t.until_state("done", State::Succeeded).await;
    assert_eq!(
        t.cancel("done").await.unwrap_err().code(),
        Code::FailedPrecondition
    );
    assert_eq!(t.cancel("nobody").await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn a_cancel_that_races_with_the_start_leaves_no_pod() {
    let t = Scope::shared().await;
    t.node("a").cpu("100").create().await;
    for round in 0..18 {
        let submission = match round % 3 {
            0 => t.submission(t.pod("racer").manifest()),
            1 => t.submission(t.job("racer", 2).manifest()),
            _ => t.gang("racer", &[("w", 6, t.pod("any").manifest())]),
        };
        t.try_submit(submission).await.unwrap();
        // Each round meets another stage of the start.
        tokio::time::sleep(std::time::Duration::from_millis(round * 8)).await;
        t.cancel("racer").await.unwrap();
    }
    until_nothing_runs(&t).await;
    let rows = t.rows().await;
    assert!(
        rows.len() == 18 && rows.iter().all(|row| row.state == "cancelled"),
        "{rows:#?}"
    );
}
