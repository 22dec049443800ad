//! What becomes of a running gang when one of its nodes is drained.

use super::*;

fn cordon(sim: &Simulation, name: &str, is_cordoned: bool) {
    sim.patch(
        &node(name, 0),
        &json!({"spec": {"unschedulable": is_cordoned}}),
    );
}

/// Drains the node of the first of a Job's two pods. Returns that node once the slot is free.
async fn drain_one(sim: &Simulation, job: &str) -> String {
    let first = until_running(sim, job, 2).await.remove(0);
    let drained = node_of(&first).expect("it is bound").to_owned();
    cordon(sim, &drained, true);
    tokio::time::sleep(Duration::from_secs(1)).await;
    sim.delete(&pod(&first.name_any(), 0, None));
    let is_freed = || {
        sim.row(job)?
            .assignments
            .iter()
            .find_map(|it| it.released_at)
    };
    sim.until("its slot to be freed", is_freed).await;
    drained
}

#[test]
fn a_displaced_pod_goes_ahead_of_another_queues_work() {
    tell(async |sim| {
        for name in ["ours", "theirs"] {
            sim.create(&queue(name, &json!({})));
        }
        sim.create(&node("a", 4));
        sim.create(&node("b", 4));
        sim.create(&job(&pod("pair", 4, None).key("queue", "ours"), 2));
        until_state(sim, "pair", State::Running).await;
        sim.create(&pod("other", 4, None).key("queue", "theirs"));
        until_reason(sim, "other", ReasonCode::Resources).await;
        let drained = drain_one(sim, "pair").await;
        cordon(sim, &drained, false);
        until_running(sim, "pair", 2).await;
        assert_eq!(state(sim, "other"), State::Dispatched);
    });
}

#[test]
fn a_broken_gang_goes_back_whole_after_two_minutes_and_starts_in_another_rack() {
    tell(async |sim| {
        for name in ["a1", "a2", "b1", "b2"] {
            sim.create(&node(name, 4).label("rack", &name[..1]));
        }
        let gang = job(&pod("pair", 4, None), 2).key("topology-required", "rack");
        // The drain costs one retry, and the move must cost none.
        sim.create(&gang.with(&json!({"spec": {"backoffLimit": 1}})));
        until_running(sim, "pair", 2).await;
        let broken_at = sim.now();
        let drained = drain_one(sim, "pair").await;
        let has_moved = || {
            let pods = pods_named(sim, "pair");
            let nodes = pods.iter().filter_map(|it| node_of(it));
            (nodes.filter(|it| it[..1] != drained[..1]).count() == 2).then_some(())
        };
        sim.until("both pods to be in the other rack", has_moved)
            .await;
        let row = until_state(sim, "pair", State::Running).await;
        assert!(
            history(&row).contains("BrokenGang: it had only 1 of the 2 pods"),
            "{row:#?}"
        );
        let back = row
            .transitions
            .iter()
            .find(|it| it.from == Some(State::Running));
        assert_at(
            back.expect("it went back").at,
            broken_at + Duration::from_mins(2),
            15,
        );
        let status = sim.jobs()[0].status.clone().unwrap_or_default();
        assert!(status.failed <= Some(1), "{status:?}");
    });
}
