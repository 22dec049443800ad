//! `sluice.dev/after`.

use super::{assert_says, until_condition};
use crate::harness::{ReasonCode, Scope, State};

#[tokio::test]
async fn a_dependency_is_one_job_however_its_name_is_reused() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    for name in ["fetch", "clean"] {
        t.pod(name).create().await;
        t.until_state(name, State::Running).await;
    }
    let fetch = t.row("fetch").await.unwrap().id;
    t.job("train", 1).key("after", "fetch,clean").create().await;
    t.until_event("train", &format!("fetch (job {fetch})"))
        .await;
    t.finish("fetch", 0).await;
    t.until_state("fetch", State::Succeeded).await;
    t.delete_pod("fetch").await;
    t.pod("fetch").seconds(0.1).exit_code(1).create().await;
    t.until_state("fetch", State::Failed).await;
    t.until_reason("train", ReasonCode::Dependency).await;
    t.finish("clean", 0).await;
    t.until_state("train", State::Running).await;
}

#[tokio::test]
async fn a_failure_fails_its_dependents_in_kubernetes_too() {
    let t = Scope::shared().await;
    t.node("a").create().await;
    t.pod("first").create().await;
    t.until_state("first", State::Running).await;
    t.job("second", 2).key("after", "first").create().await;
    t.pod("third").key("after", "second").create().await;
    t.until_reason("third", ReasonCode::Dependency).await;
    t.finish("first", 1).await;
    for (name, cause) in [("second", "first"), ("third", "second")] {
        let row = t.until_reason(name, ReasonCode::DependencyFailed).await;
        assert_eq!(row.state, State::Failed.as_str());
        assert_says(&row.reason.unwrap(), cause);
    }
    until_condition(&t, "second", "Failed").await;
    t.until_event("second", "ended as failed").await;
    assert!(t.pods_named("second-").await.is_empty());
    t.until_pods("third", 0, "Pending").await;
}
