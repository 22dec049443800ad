use std::{sync::mpsc, time::Duration};

use axum::Router;
use http::Method;
use sluice_controller_core::request::Eviction;
use sluice_model::{PodRef, Reason, ReasonCode};

use super::*;

fn victim(eviction: Eviction, spare_retries: bool) -> Disrupt {
    Disrupt {
        pod: PodRef {
            uid: "u".into(),
            name: "p".into(),
        },
        reason: Reason::new(ReasonCode::Preempted, "by another"),
        spare_retries,
        grace: Some(Duration::from_secs(77)),
        eviction,
    }
}

/// Against an API server in memory, whose pod is in this phase. Also returns each request made.
async fn carry_out(write: &Disrupt, phase: &str) -> (Result<(), WriteError>, Vec<(Method, Value)>) {
    let pod = json!({"metadata": {"uid": "u", "resourceVersion": "5"}, "status": {"phase": phase}});
    let (heard, requests) = mpsc::channel();
    let server = Router::new().fallback(move |method: Method, body: String| {
        let body: Value = serde_json::from_str(&body).unwrap_or_default();
        heard.send((method, body)).unwrap();
        std::future::ready(pod.to_string())
    });
    let pods = Request::new("/api/v1/namespaces/ns/pods");
    let outcome = disrupt(&Client::new(server, "ns"), &pods, write, Time::default()).await;
    (outcome, requests.try_iter().collect())
}

#[tokio::test]
async fn a_victim_that_has_succeeded_unseen_keeps_its_finalizer_and_is_not_deleted() {
    let submitted = victim(Eviction::UnlessSucceeded, false);
    for write in [submitted, victim(Eviction::Graceful, true)] {
        let (outcome, mut requests) = carry_out(&write, "Succeeded").await;
        assert!(matches!(outcome, Err(WriteError::Overtaken)));
        requests.retain(|(method, _)| *method != Method::GET);
        let [(_, mark)] = requests.try_into().unwrap();
        assert_eq!(mark["status"]["conditions"][0]["reason"], REASON);
    }
}

#[tokio::test]
async fn a_running_victim_gets_the_grace_period_and_a_wary_deletion_only_if_it_is_unchanged() {
    for (write, preconditions) in [
        (
            victim(Eviction::UnlessSucceeded, false),
            json!({"uid": "u", "resourceVersion": "5"}),
        ),
        (victim(Eviction::Graceful, true), json!({"uid": "u"})),
    ] {
        let (outcome, mut requests) = carry_out(&write, "Running").await;
        outcome.unwrap();
        let (method, body) = requests.pop().unwrap();
        assert_eq!(method, Method::DELETE);
        assert_eq!(body["gracePeriodSeconds"], 77);
        assert_eq!(body["preconditions"], preconditions);
    }
}
