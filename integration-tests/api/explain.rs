//! Why a job waits, and what the pools and nodes hold.

use serde_json::json;
use sluice_proto::v1::{
    BlockerRelation::{self, Ahead, Dependency, HoldsNodes, HoldsQuota},
    CancelJobsRequest, ExplainJobRequest, ExplainJobResponse, JobState, ListNodesRequest,
    ListPoolsRequest, NodeInfo, Submission, SubmitJobRequest,
    explain_job_request::Job::Name,
    submission::Work,
};

use super::{Caller, token_that_may};
use crate::harness::{ReasonCode, Scope, State};

async fn explain(caller: &Caller, t: &Scope, name: &str) -> Option<ExplainJobResponse> {
    let request = ExplainJobRequest {
        namespace: t.namespace.clone(),
        job: Some(Name(name.into())),
    };
    Some(
        caller
            .client()
            .explain_job(request)
            .await
            .ok()?
            .into_inner(),
    )
}

fn blockers(explained: &ExplainJobResponse) -> Vec<(&str, BlockerRelation)> {
    Vec::from_iter(
        explained
            .blockers
            .iter()
            .map(|it| (&*it.name, it.relation())),
    )
}

/// The test's own nodes, from a listing in pages of `page_size`.
async fn nodes(caller: &Caller, t: &Scope, page_size: i32) -> Vec<NodeInfo> {
    let mut request = ListNodesRequest {
        page_size,
        ..Default::default()
    };
    let mut nodes = Vec::new();
    loop {
        let page = caller
            .client()
            .list_nodes(request.clone())
            .await
            .unwrap()
            .into_inner();
        nodes.extend(
            page.nodes
                .into_iter()
                .filter(|it| it.labels.get("test") == Some(&t.namespace)),
        );
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            return nodes;
        }
    }
}

/// In a private stack, since other tests' jobs would compete for the pool's one reservation.
#[tokio::test]
async fn a_blocked_line_is_explained_and_shows_in_pools_and_nodes() {
    let t = Scope::private().await;
    let caller = Caller::administrator(&t);
    let node = t.node("a").create().await;
    let cordoned = t
        .node("b.example.org")
        .spec(json!({ "unschedulable": true }));
    let cordoned = cordoned.create().await;
    let limited = |name, cpu, time| t.pod(name).cpu(cpu).key("duration", time);
    limited("holder", "3", "1h").create().await;
    let holder = t.until_state("holder", State::Running).await;
    limited("large", "4", "1h").create().await;
    t.until_reason("large", ReasonCode::Resources).await;
    limited("long", "1", "2h").create().await;
    t.until_reason("long", ReasonCode::Reserved).await;
    t.pod("later").key("after", "large").create().await;
    t.until_reason("later", ReasonCode::Dependency).await;

    let reserved = async || {
        explain(&caller, &t, "large")
            .await
            .filter(|it| !it.reserved_nodes.is_empty())
    };
    let large = t.eventually("a promise", reserved).await;
    assert_eq!((large.place_in_line, large.line_length), (1, 2));
    assert_eq!(large.reserved_nodes, [&*node]);
    assert_eq!(blockers(&large), [("holder", HoldsNodes)]);
    let ends = large.blockers[0].estimated_end_time.unwrap().seconds;
    assert_eq!(ends, holder.started_at.unwrap() as i64 + 3600);
    assert_eq!(large.needs[0].pods, 1);
    assert_eq!(large.needs[0].requests, [("cpu".into(), "4".into())].into());
    let history = Vec::from_iter(large.transitions.iter().map(|it| it.to_state()));
    assert_eq!(
        history,
        [JobState::New, JobState::Pending, JobState::Dispatched]
    );

    let long = explain(&caller, &t, "long").await.unwrap();
    assert_eq!(
        (long.place_in_line, blockers(&long)),
        (2, vec![("large", Ahead)])
    );
    // A name in `after` is looked up a moment after its job is recorded.
    let resolved = async || {
        let later = explain(&caller, &t, "later").await;
        later.filter(|it| !it.blockers.is_empty())
    };
    let later = t.eventually("the dependency to be found", resolved).await;
    assert_eq!(
        (later.place_in_line, blockers(&later)),
        (0, vec![("large", Dependency)])
    );

    limited("short", "500m", "1m").create().await;
    t.until_state("short", State::Running).await;
    for (name, backfilled) in [("short", true), ("holder", false)] {
        let explained = explain(&caller, &t, name).await.unwrap();
        assert_eq!(explained.blockers, []);
        assert_eq!(explained.job.unwrap().backfilled, backfilled, "{name}");
    }

    let both = async || Some(nodes(&caller, &t, 1).await).filter(|nodes| nodes.len() == 2);
    let listed = t.eventually("the nodes to be listed", both).await;
    let seen = Vec::from_iter(listed.iter().map(|it| (&it.name, it.cordoned, it.jobs)));
    assert_eq!(seen, [(&node, false, 2), (&cordoned, true, 0)]);
    assert_eq!(listed[0].allocatable["memory"], "16Gi");
    assert_eq!(listed[0].allocated["cpu"], "3500m");
    let pools = caller
        .client()
        .list_pools(ListPoolsRequest::default())
        .await;
    let [pool] = &pools.unwrap().into_inner().pools[..] else {
        panic!("not one pool");
    };
    assert_eq!((&pool.name, pool.connected), (&listed[0].pool, true));
    assert_eq!((pool.nodes, pool.usable_nodes), (2, 1));
    assert_eq!(
        (&*pool.allocatable["cpu"], &*pool.allocated["cpu"]),
        ("4", "3500m")
    );
}

#[tokio::test]
async fn the_holder_of_a_shared_quota_is_named_only_to_those_who_may_see_it() {
    let (ours, theirs) = (Scope::shared().await, Scope::shared().await);
    let parent = ours.queue("all", json!({ "limit": { "cpu": "1" } })).await;
    let our_queue = ours.queue("q", json!({ "parent": parent })).await;
    let their_queue = theirs.queue("q", json!({ "parent": parent })).await;
    ours.node("a").create().await;
    theirs.node("a").create().await;
    theirs
        .pod("secret")
        .key("queue", &their_queue)
        .create()
        .await;
    let holder = theirs.until_state("secret", State::Running).await;
    ours.pod("work").key("queue", &our_queue).create().await;
    ours.until_reason("work", ReasonCode::Quota).await;
    let expect = sqlx::query(
        "update sluice.jobs set expected_runtime = '1h', runtime_basis = 'like secret' where id = $1",
    );
    expect
        .bind(holder.id)
        .execute(&ours.database)
        .await
        .unwrap();

    let whole = explain(&Caller::administrator(&ours), &ours, "work")
        .await
        .unwrap();
    assert_eq!(blockers(&whole), [("secret", HoldsQuota)]);
    assert_eq!(whole.blockers[0].runtime_basis, "like secret");
    let tenant = Caller::new(&ours, Some(&token_that_may(&ours, "get")));
    let granted = async || explain(&tenant, &ours, "work").await;
    let hidden = ours.eventually("the role to take effect", granted).await;
    assert_eq!(blockers(&hidden), [("", HoldsQuota)]);
    let blocker = &hidden.blockers[0];
    assert_eq!((blocker.job_id, &*blocker.namespace), (holder.id, ""));
    assert!(blocker.expected_end_time.is_some() && blocker.runtime_basis.is_empty());
}

#[tokio::test]
async fn the_last_of_a_submitted_array_has_a_place_in_line_while_it_is_only_a_row() {
    let t = Scope::shared().await;
    let caller = Caller::administrator(&t);
    let queue = t.queue("q", json!({ "limit": { "cpu": "1" } })).await;
    t.node("a").create().await;
    let submission = Some(Submission {
        namespace: t.namespace.clone(),
        work: Some(Work::Manifest(
            t.pod("many").key("queue", &queue).manifest(),
        )),
        array_size: 600,
        ..Default::default()
    });
    let request = SubmitJobRequest {
        submission,
        ..Default::default()
    };
    caller.client().submit_job(request).await.unwrap();
    t.until_state("many-0", State::Running).await;

    let last = explain(&caller, &t, "many-599").await.unwrap();
    assert_eq!((last.place_in_line, last.line_length), (599, 599));
    assert_eq!(
        blockers(&last),
        ["many-598", "many-597", "many-596"].map(|name| (name, Ahead))
    );
    assert_eq!(last.needs[0].requests["cpu"], "1");
    assert_eq!(last.job.unwrap().array_index, Some(599));

    let request = CancelJobsRequest {
        namespace: t.namespace.clone(),
        label_selector: "!absent".into(),
        validate_only: false,
    };
    caller.client().cancel_jobs(request).await.unwrap();
}
