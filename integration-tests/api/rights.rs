//! A caller may do to jobs only what Kubernetes lets them do to pods.

use sluice_proto::v1::get_job_request::Job::{Id, Name};
use tonic::Code;

use super::{Caller, held, jobs_of, token_that_may};
use crate::harness::Scope;

/// Of a get by id, by id in the namespace and by name, and of a list there and everywhere.
async fn codes(caller: &Caller, namespace: &str, id: i64) -> [Code; 5] {
    let refusals = [
        caller.get("", Id(id)).await.err(),
        caller.get(namespace, Id(id)).await.err(),
        caller.get(namespace, Name("work".into())).await.err(),
        caller.list(jobs_of(namespace)).await.err(),
        caller.list(jobs_of("")).await.err(),
    ];
    refusals.map(|refusal| refusal.map_or(Code::Ok, |status| status.code()))
}

#[tokio::test]
async fn no_token_and_a_bad_token_are_unauthenticated() {
    let t = Scope::shared().await;
    let job = held(&t, "work").await;
    assert_eq!(
        codes(&Caller::administrator(&t), &t.namespace, job.id).await,
        [Code::Ok; 5]
    );
    for token in [None, Some("not-a-real-token")] {
        for id in [job.id, i64::MAX] {
            let codes = codes(&Caller::new(&t, token), &t.namespace, id).await;
            assert_eq!(codes, [Code::Unauthenticated; 5], "{token:?}");
        }
    }
    for service in ["queue", "controller"] {
        let log = t.stack.log(service);
        assert!(!log.contains("not-a-real-token") && !log.contains(&t.stack.var("SLUICE_TOKEN")));
    }
}

#[tokio::test]
async fn a_token_reaches_only_its_own_namespace_and_verb() {
    use Code::{NotFound, Ok as Allowed, PermissionDenied as Denied};
    let (ours, theirs) = (Scope::shared().await, Scope::shared().await);
    let (our_job, their_job) = (held(&ours, "work").await, held(&theirs, "work").await);
    let getter = Caller::new(&ours, Some(&token_that_may(&ours, "get")));
    let lister = Caller::new(&ours, Some(&token_that_may(&ours, "list")));

    for (caller, at_home) in [
        (&getter, [Allowed, Allowed, Allowed, Denied, Denied]),
        (&lister, [NotFound, Denied, Denied, Allowed, Denied]),
    ] {
        let granted = async || codes(caller, &ours.namespace, our_job.id).await == at_home;
        ours.eventually("the role to take effect", granted).await;
        let abroad = codes(caller, &theirs.namespace, their_job.id).await;
        assert_eq!(abroad, [NotFound, Denied, Denied, Denied, Denied]);
    }
    let elsewhere = getter
        .get(&ours.namespace, Id(their_job.id))
        .await
        .unwrap_err();
    assert_eq!(elsewhere.code(), NotFound);
    let listed = lister.list(jobs_of(&ours.namespace)).await.unwrap().jobs;
    assert_eq!(
        Vec::from_iter(listed.iter().map(|job| job.id)),
        [our_job.id]
    );
}

#[tokio::test]
async fn a_revoked_right_stops_working() {
    let t = Scope::shared().await;
    let caller = Caller::new(&t, Some(&token_that_may(&t, "list")));
    let refusal = async || {
        caller
            .list(jobs_of(&t.namespace))
            .await
            .err()
            .map(|status| status.code())
    };
    t.eventually("the role to take effect", async || {
        refusal().await.is_none()
    })
    .await;
    t.kubectl(&["delete", "rolebinding", "list"]).ok();
    assert_eq!(
        t.eventually("the right to lapse", refusal).await,
        Code::PermissionDenied
    );
}
