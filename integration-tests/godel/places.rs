//! A deleted pod's place.

use super::*;

pub(super) const MATCHED: &str = "matched-reservation-placeholder";

fn example(name: &str) -> String {
    let path = shared(&format!(
        "upstream/examples/godel-resource-reservation/{name}.yaml"
    ));
    fs::read_to_string(path.unwrap()).unwrap()
}

pub(super) async fn until_phase(t: &Scope, name: &str, phase: &str) -> Value {
    let is_so = async || get(t, "reservations", name).filter(|it| it["status"]["phase"] == phase);
    t.eventually(&format!("the Reservation {name} to be {phase}"), is_so)
        .await
}

async fn with_room(cpus: &str) -> Option<Scope> {
    let t = Scope::shared().await;
    install_crd(&t, SCHEDULING, "reservations").await?;
    t.node("a").cpu(cpus).create().await;
    Some(t)
}

/// Its priority would win it any room that came free.
pub(super) async fn add_rival(t: &Scope) {
    pod(t, "rival", &[("pod-launcher", "kubelet")])
        .create()
        .await;
    t.until_reason("rival", ReasonCode::Resources).await;
}

#[tokio::test]
async fn godels_pod_example_runs_unchanged() {
    let Some(t) = with_room("1").await else {
        return;
    };
    t.apply(&example("reservation-pod")).ok();
    t.until_pods("res-pod", 1, "Running").await;
    add_rival(&t).await;
    t.delete_pod("res-pod").await;
    let reserved = until_phase(&t, "res-pod", "Reserved").await;
    assert_eq!(reserved["spec"]["nodename"], t.node_name("a"));
    assert_eq!(reserved["spec"]["ttl"], 60);
    let annotations = &reserved["metadata"]["annotations"];
    assert_eq!(annotations[key("reservation-index")], "reservation-pod");
    assert_eq!(annotations[key("reservation-original-pod")], "res-pod");

    t.apply(&example("back-pod")).ok();
    let matched = until_phase(&t, "res-pod", "Matched").await;
    assert_eq!(matched["status"]["currentOwners"]["name"], "back-pod");
    let placeholder = format!("{}/res-pod-placeholder", t.namespace);
    assert_eq!(annotation(&t, "back-pod", MATCHED).await, Some(placeholder));
    let is_swept = async || get(&t, "reservations", "res-pod").is_none();
    t.eventually("the Reservation to go", is_swept).await;
    assert_eq!(node_of(&t.pods().get("rival").await.unwrap()), None);
}

#[tokio::test]
async fn godels_deployment_example_runs_unchanged() {
    let Some(t) = with_room("3").await else {
        return;
    };
    t.apply(&example("reservation-dp")).ok();
    let old = t.until_pods("res-dp", 3, "Running").await;
    add_rival(&t).await;
    t.kubectl(&["delete", "pods", "-l", "name=res-dp"]).ok();
    let new = t.until_pods("res-dp", 3, "Running").await;
    let taken = new.iter().map(|it| it.annotations()[&key(MATCHED)].clone());
    let mut taken: Vec<_> = taken.collect();
    taken.sort();
    let placeholder = |pod: &Pod| format!("{}/{}-placeholder", t.namespace, pod.name_any());
    assert_eq!(taken, Vec::from_iter(old.iter().map(placeholder)));

    t.kubectl(&["scale", "deployment/res-dp", "--replicas=0"])
        .ok();
    let reserved = until_phase(&t, &new[0].name_any(), "Reserved").await;
    let annotations = &reserved["metadata"]["annotations"];
    assert_eq!(annotations[key("reservation-owner-type")], "ReplicaSet");
    t.kubectl(&["delete", "reservation", &new[0].name_any()])
        .ok();
    t.until_bound("rival").await;
}

#[tokio::test]
async fn a_place_that_nobody_takes_times_out() {
    let Some(t) = with_room("1").await else {
        return;
    };
    let keys = [("reservation-index", "web"), ("reservation-ttl", "3")];
    let brief = pod(&t, "brief", &keys).annotation("pod.tce.kubernetes.io/reservation", "true");
    brief.create().await;
    t.until_bound("brief").await;
    add_rival(&t).await;
    t.delete_pod("brief").await;
    until_phase(&t, "brief", "TimeOut").await;
    t.until_bound("rival").await;
}

#[tokio::test]
async fn a_kept_place_counts_against_its_queue_until_its_owner_takes_it() {
    let Some(t) = with_room("12").await else {
        return;
    };
    let queue = t.queue("small", json!({"limit": {"cpu": "4"}})).await;
    let reserving = |name, index| {
        let keys = [
            ("reservation", "true"),
            ("reservation-index", index),
            ("reservation-ttl", "600"),
        ];
        pod(&t, name, &keys).cpu("4").key("queue", &queue)
    };
    reserving("first", "one").create().await;
    t.until_state("first", State::Running).await;
    t.delete_pod("first").await;
    let reserved = until_phase(&t, "first", "Reserved").await;
    assert_eq!(
        reserved["metadata"]["annotations"]["sluice.dev/queue"],
        queue
    );
    reserving("second", "two").create().await;
    t.until_reason("second", ReasonCode::Quota).await;
    reserving("owner", "one").create().await;
    t.until_bound("owner").await;
    assert_eq!(node_of(&t.pods().get("second").await.unwrap()), None);
}
