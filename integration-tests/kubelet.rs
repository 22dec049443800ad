//! A gang of real containers on a real kubelet. It needs root, and Debian's `containerd`,
//! `containernetworking-plugins`, `busybox-static` and `iproute2`:
//!
//! ```sh
//! cargo test -p sluice --test integration kubelet -- --ignored
//! ```

mod node;
mod sandbox;

use serde_json::json;

use self::node::{IMAGE, NAME, Node};
use crate::{
    harness::{Launch, Scope, State},
    recovery::isolation,
};

const TEST: &str = "kubelet::a_gang_of_real_containers_runs_together";

#[tokio::test]
#[ignore = "needs root and containerd"]
async fn a_gang_of_real_containers_runs_together() {
    if !isolation::is_inside() {
        let before = sandbox::sysctls();
        let _cgroups = sandbox::Cgroups::create();
        isolation::run("-nm", TEST).await;
        return assert_eq!(sandbox::sysctls(), before);
    }
    sandbox::furnish();
    let stack = Launch::out_of_turn().config("").start();
    let t = Scope::named(stack, "default").await;
    let node = Node::start(&t).await;

    run_gang(&t, "meeting", 7001, 0).await;
    let job = t.until_state("meeting", State::Succeeded).await;
    let slots = t.assignments(&job).await;
    assert!(slots.len() == 3 && slots.iter().all(|slot| slot.node == NAME));
    assert_eq!(node.log("meeting-chief-0"), ["met 0", "met 1"]);
    for worker in ["meeting-worker-0", "meeting-worker-1"] {
        assert_eq!(node.log(worker), ["all are here"]);
    }

    run_gang(&t, "quarrel", 7003, 42).await;
    t.until_state("quarrel", State::Failed).await;
    let codes = sqlx::query_scalar::<_, i32>("select exit_code from dashboard.jobs order by id");
    assert_eq!(codes.fetch_all(&t.database).await.unwrap(), [0, 42]);
    t.until_all_closed().await;
}

/// The chief hears from both workers before it answers either, so none can end unless all three
/// run at once. Worker N calls `port` + N, and listens 100 above that.
async fn run_gang(t: &Scope, name: &str, port: u16, exit_code: u8) {
    let tell = r#"tell() { until echo "$2" | nc 127.0.0.1 "$1" 2>/dev/null; do sleep 0.1; done; }
        hear() { sleep 1 | nc -l -p "$1"; }"#;
    let chief = format!(
        "{tell}; for n in 0 1; do hear $(({port} + n)); done
         for n in 0 1; do tell $(({port} + 100 + n)) 'all are here'; done; exit {exit_code}"
    );
    let worker = format!(
        "{tell}; n=$SLUICE_ROLE_INDEX; tell $(({port} + n)) \"met $n\"; hear $(({port} + 100 + n))"
    );
    let template = |script: String| {
        let command = json!(["sh", "-c", script]);
        let container = json!({ "image": IMAGE, "imagePullPolicy": "Never", "command": command });
        let pod = t.pod("any").cpu("100m").container(container);
        pod.pod_spec(json!({ "hostNetwork": true })).manifest()
    };
    let roles = [
        ("chief", 1, template(chief)),
        ("worker", 2, template(worker)),
    ];
    t.try_submit(t.gang(name, &roles)).await.unwrap();
}
