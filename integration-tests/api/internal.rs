//! The services that only Sluice's own processes may call.

use std::sync::Arc;

use futures::{TryStreamExt, stream};
use sluice_model::{
    Attempt, Change, Demand, InventoryChange, JobId, JobSpec, Node, PodShape, Resources, Role,
    RoleId, Time,
};
use sluice_proto::internal::{
    GetLargestNodeRequest, Hello, PlanRequest, PlanResponse, ReviewRequest, SyncRequest,
    access_client::AccessClient, matcher_client::MatcherClient, pools_client::PoolsClient,
};
use tonic::{Code, Status};

use super::dial;
use crate::harness::Scope;

async fn plan(
    t: &Scope,
    holder: Option<&str>,
    requests: Vec<PlanRequest>,
) -> Result<Vec<PlanResponse>, Status> {
    let mut matcher = MatcherClient::new(dial(t, "matcher", holder));
    matcher
        .plan(stream::iter(requests))
        .await?
        .into_inner()
        .try_collect()
        .await
}

fn request(changes: &[Change]) -> PlanRequest {
    PlanRequest {
        pool: "imaginary".into(),
        changes: changes.iter().map(Into::into).collect(),
        explain: true,
        ..Default::default()
    }
}

fn one_cpu() -> Resources {
    Resources::from_iter([("cpu", 1000), ("pods", 1)])
}

fn job(id: i64) -> Change {
    let shape = Arc::new(PodShape {
        request: one_cpu(),
        ..PodShape::default()
    });
    let roles = vec![Role {
        id: RoleId(1),
        shape,
        count: 1,
    }];
    Change::PutJob(Demand {
        displaced: false,
        retry: None,
        id: JobId(id),
        attempt: Attempt::FIRST,
        namespace: "team".into(),
        submitted_at: Time(0),
        spec: Arc::new(JobSpec {
            roles,
            ..JobSpec::default()
        }),
        held: Vec::new(),
        leaving: Vec::new(),
        admitted: false,
        started_at: None,
        wanted: vec![(RoleId(1), 1)],
        minimum: 1,
        more_behind: false,
    })
}

#[tokio::test]
async fn a_plan_stream_answers_in_lockstep_and_takes_its_state_with_it() {
    let t = Scope::shared().await;
    let node = Node {
        name: "n1".into(),
        allocatable: one_cpu(),
        ready: true,
        ..Node::default()
    };
    let snapshot = PlanRequest {
        more: true,
        ..request(&[Change::Inventory(InventoryChange::PutNode(node.into()))])
    };
    let requests = vec![
        snapshot,
        request(&[job(1), job(2)]),
        request(&[Change::RemoveJob(JobId(1))]),
    ];
    let outline = |responses: Vec<PlanResponse>| {
        Vec::from_iter(responses.iter().map(|response| {
            let starts = response.starts.iter().map(|start| start.job);
            let waits = response.waits.iter().map(|wait| wait.job);
            (Vec::from_iter(starts), Vec::from_iter(waits))
        }))
    };
    let responses = plan(&t, Some("queue"), requests).await.unwrap();
    assert_eq!(outline(responses), [(vec![1], vec![2]), (vec![2], vec![])]);

    let without_nodes = plan(&t, Some("queue"), vec![request(&[job(3)])])
        .await
        .unwrap();
    assert_eq!(outline(without_nodes), [(vec![], vec![3])]);
}

#[tokio::test]
async fn a_bad_change_ends_its_plan_stream_and_is_named() {
    let t = Scope::shared().await;
    let mut bad = request(&[job(1)]);
    bad.changes.push(Default::default());
    let refusal = plan(&t, Some("queue"), vec![bad]).await.unwrap_err();
    assert_eq!(refusal.code(), Code::InvalidArgument);
    assert!(
        refusal.message().starts_with("changes[1].kind: "),
        "{refusal}"
    );
}

#[tokio::test]
async fn the_matcher_and_the_controller_answer_only_the_queue() {
    let t = Scope::shared().await;
    let outcomes = async |holder| {
        let mut access = AccessClient::new(dial(&t, "controller", holder));
        let review = ReviewRequest {
            token: t.stack.var("SLUICE_TOKEN"),
            namespace: t.namespace.clone(),
            verb: "get".into(),
            ..Default::default()
        };
        [
            plan(&t, holder, vec![request(&[])]).await.err(),
            access.review(review).await.err(),
        ]
    };
    for refusal in outcomes(Some("queue")).await {
        assert!(refusal.is_none(), "{refusal:?}");
    }
    for refusal in outcomes(Some("webhook")).await {
        assert_eq!(refusal.unwrap().code(), Code::PermissionDenied);
    }
    // Without a certificate the handshake fails, so the status is made on this side, from a cause.
    for refusal in outcomes(None).await.map(Option::unwrap) {
        assert!(std::error::Error::source(&refusal).is_some(), "{refusal:?}");
    }
}

#[tokio::test]
async fn a_pool_is_synced_only_by_its_own_clusters_controller() {
    let t = Scope::shared().await;
    let sync = async |holder, cluster: &str| {
        let hello = Hello {
            address: String::new(),
            cluster: cluster.into(),
            pools: vec!["default".into()],
            instance: "test".into(),
        };
        let first = SyncRequest {
            hello: Some(hello),
            ..Default::default()
        };
        let mut pools = PoolsClient::new(dial(&t, "queue", holder));
        let answer = async {
            pools
                .sync(stream::iter([first]))
                .await?
                .into_inner()
                .message()
                .await
        };
        answer.await.unwrap_err().code()
    };
    assert_eq!(sync(None, "home").await, Code::Unauthenticated);
    assert_eq!(sync(Some("webhook"), "home").await, Code::PermissionDenied);
    assert_eq!(
        sync(Some("controller"), "away").await,
        Code::PermissionDenied
    );
}

#[tokio::test]
async fn node_sizes_are_told_to_the_webhook_and_not_to_the_public() {
    let t = Scope::shared().await;
    let refusal = async |holder| {
        let mut pools = PoolsClient::new(dial(&t, "queue", holder));
        pools
            .get_largest_node(GetLargestNodeRequest {})
            .await
            .err()
            .map(|status| status.code())
    };
    assert_eq!(refusal(Some("webhook")).await, None);
    assert_eq!(refusal(Some("matcher")).await, Some(Code::PermissionDenied));
    assert_eq!(refusal(None).await, Some(Code::Unauthenticated));
}
