//! The controls give a tenant nothing that Kubernetes would not.

use serde_json::json;

use super::{account, assert_says, control, recorded};
use crate::harness::{Output, ReasonCode, Scope, State};

fn run(t: &Scope, token: &str, args: &[&str]) -> Output {
    let mut command = t.stack.command("sluice");
    Output::of(command.env("SLUICE_TOKEN", token).args(args))
}

#[tokio::test]
async fn each_control_takes_its_right() {
    let (t, elsewhere) = (Scope::shared().await, Scope::shared().await);
    let stranger = account(&elsewhere, "stranger", "get,delete");
    let reader = account(&t, "reader", "get");
    let tenant = account(&t, "tenant", "get,delete");
    let operator = account(&t, "operator", "list");
    let subject = format!("--serviceaccount={}:operator", t.namespace);
    let role = "--clusterrole=sluice-operator";
    t.kubectl(&["create", "clusterrolebinding", &t.namespace, role, &subject])
        .ok();
    let team = t.queue("team", json!({})).await;
    t.job("work", 1).key("duration", "1h").create().await;
    let id = t
        .until_state("work", State::Dispatched)
        .await
        .id
        .to_string();
    let window = &t.namespace;
    let tenants: [&[&str]; 4] = [
        &["hold", &id],
        &["release", &id],
        &["prioritize", &id, "--to", "-1"],
        &["requeue", &id],
    ];
    let operators: [&[&str]; 6] = [
        &["prioritize", &id, "--to", "0"],
        &["extend", &id, "--by", "1h"],
        &["pause", &team],
        &["resume", &team],
        &["reserve", window, "--nodes", "nonesuch", "--duration", "1h"],
        &["unreserve", window],
    ];
    for args in tenants.iter().chain(&operators) {
        assert_says(
            &run(&t, "not-a-token", args).err(),
            "does not accept the token",
        );
    }
    for args in tenants {
        assert_says(&run(&t, &stranger, args).err(), "no job has the id");
        assert_says(&run(&t, &reader, args).err(), "the right to delete pods");
    }
    for args in &tenants[..3] {
        run(&t, &tenant, args).ok();
    }
    for args in operators {
        assert_says(&run(&t, &tenant, args).err(), "ClusterRole sluice-operator");
        run(&t, &operator, args).ok();
    }
    for kind in ["queues", "reservations"] {
        assert_says(
            &run(&t, &tenant, &["get", kind]).err(),
            "list queues.sluice.dev",
        );
        run(&t, &operator, &["get", kind]).ok();
    }
    let recorded = recorded(&t, "work").await;
    let actors = recorded.iter().filter_map(|it| it.0.rsplit(':').next());
    assert_eq!(
        Vec::from_iter(actors),
        ["tenant", "tenant", "tenant", "operator", "operator"]
    );
}

#[tokio::test]
async fn a_tenant_cannot_lift_anothers_hold() {
    let t = Scope::shared().await;
    let tenant = account(&t, "tenant", "get,delete");
    t.pod("by-key").key("hold", "true").create().await;
    t.pod("by-control").create().await;
    t.until_state("by-control", State::Dispatched).await;
    control(&t, &["hold", "by-control"]).ok();
    for name in ["by-key", "by-control"] {
        t.until_reason(name, ReasonCode::Held).await;
        run(&t, &tenant, &["hold", name, "-n", &t.namespace]).ok();
        if name == "by-key" {
            run(&t, &tenant, &["release", name, "-n", &t.namespace]).ok();
        }
        let told = run(&t, &tenant, &["release", name, "-n", &t.namespace]).err();
        assert_says(&told, "may not lift the hold of");
        control(&t, &["release", name]).ok();
        t.until_state(name, State::Dispatched).await;
    }
}
