//! A bind that lands, though the controller hears only of a broken connection.

use std::sync::atomic::Ordering::Relaxed;

use sluice_proto::v1::SubmitJobRequest;

use super::{
    launch,
    plan::Link,
    rig::{Rig, TIMEOUTS},
};
use crate::harness::{ReasonCode, Scope, State};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_pod_whose_bind_was_not_answered_keeps_its_room_and_runs_once() {
    let rig = &Rig::without_slurm(launch().await, TIMEOUTS).await;
    let t = &Scope::on(rig.stack.clone()).await;
    t.node("a").create().await;
    rig.tap.loses_answers.store(true, Relaxed);
    let request = SubmitJobRequest {
        submission: Some(t.submission(t.pod("once").seconds(0.1).manifest())),
        idempotency_key: "once".into(),
        ..Default::default()
    };
    let mut api = t.queue_api_at(rig.address(Link::Queue).port());
    let submit = async || api.submit_job(request.clone()).await.is_ok();
    t.eventually("the job to be taken", submit).await;
    t.until_bound("once").await;
    rig.trouble(Link::ApiServer, |it| it.cuts += 1);
    rig.tap.loses_answers.store(false, Relaxed);

    let job = t.until_reason("once", ReasonCode::StartTimeout).await;
    let keeps_its_room = async || {
        let slots = t.assignments(&job).await;
        slots.iter().all(|slot| slot.released_at.is_none())
    };
    t.throughout(2.0, "it keeps its room", keeps_its_room).await;

    rig.trouble(Link::ApiServer, |it| it.cuts -= 1);
    t.until_state("once", State::Succeeded).await;
    t.until_all_closed().await;
    assert_eq!(t.assignments(&job).await.len(), 1);
    assert_eq!(rig.tap.binds.load(Relaxed), 1);
}
