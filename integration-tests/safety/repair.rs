//! What becomes of a node on which work fails.

use kube::ResourceExt;

use crate::harness::{Scope, State, node_of};

#[tokio::test]
async fn a_retry_avoids_its_node_and_a_node_where_three_jobs_fail_is_used_last() {
    let t = Scope::shared().await;
    // `pack` prefers the smaller node.
    let bad = t.node("bad").cpu("2").create().await;
    let good = t.node("good").cpu("3").create().await;
    let sql = "select count(*) from sluice.nodes where name in ($1, $2) and (avoided_until is null or name = $2)";
    let in_favour = async || {
        let query = sqlx::query_scalar::<_, i64>(sql).bind(&bad).bind(&good);
        query.fetch_one(&t.database).await.unwrap()
    };
    t.eventually("both nodes", async || in_favour().await == 2)
        .await;

    t.job("retried", 1).create().await;
    let first = t.until_pods("retried", 1, "Running").await.remove(0);
    assert_eq!(node_of(&first), Some(&*bad));
    t.finish(&first.name_any(), 1).await;
    let second = t.until_pods("retried", 1, "Running").await.remove(0);
    assert_eq!(node_of(&second), Some(&*good));
    t.finish(&second.name_any(), 0).await;
    t.until_slots(0).await;

    for name in ["second", "third"] {
        t.pod(name).create().await;
        assert_eq!(t.until_bound(name).await, bad);
        t.finish(name, 1).await;
        t.until_state(name, State::Failed).await;
    }
    t.eventually("the node to be avoided", async || in_favour().await == 1)
        .await;
    for (name, node) in [("p0", &good), ("p1", &good), ("p2", &good), ("p3", &bad)] {
        t.pod(name).create().await;
        assert_eq!(t.until_bound(name).await, *node);
    }
}
