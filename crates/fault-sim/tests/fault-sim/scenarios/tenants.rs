//! Who goes first, and what a queue allows.

use super::*;

#[test]
fn a_queue_borrows_what_is_idle_and_gives_back_just_enough() {
    tell(async |sim| {
        sim.create(&node("a", 4));
        sim.create(&queue("owner", &json!({"guaranteed": {"cpu": 1}})));
        sim.create(&queue("borrower", &json!({})));
        for (name, pods) in [("large", 3), ("small", 1)] {
            sim.create(&job(&pod(name, 1, None), pods).key("queue", "borrower"));
            until_state(sim, name, State::Running).await;
        }
        sim.create(&pod("due", 1, None).key("queue", "owner"));
        until_state(sim, "due", State::Running).await;
        let small = until_state(sim, "small", State::Dispatched).await;
        assert!(history(&small).contains("due"), "{small:#?}");
        let large = until_state(sim, "large", State::Running).await;
        assert_eq!(large.record.status.attempt.0, 1);
    });
}

#[test]
fn siblings_share_by_weight_and_a_backlog_delays_no_newcomer() {
    tell(async |sim| {
        for (name, weight, pods) in [("one", 1, 12), ("two", 2, 6), ("late", 1, 1)] {
            sim.create(&queue(name, &json!({"weight": weight})));
            for index in 0..pods {
                sim.create(&pod(&format!("{name}-{index}"), 1, None).key("queue", name));
            }
            until_state(sim, &format!("{name}-0"), State::Dispatched).await;
        }
        sim.create(&node("a", 7));
        for (prefix, share) in [("late-", 1), ("two-", 4), ("one-", 2)] {
            until_running(sim, prefix, share).await;
        }
    });
}

#[test]
fn a_cycle_of_dependencies_is_reported() {
    tell(async |sim| {
        sim.create(&pod("egg", 1, None).key("after", "hen"));
        sim.create(&pod("hen", 1, None).key("after", "egg"));
        for name in ["egg", "hen"] {
            let told = reason(&until_reason(sim, name, ReasonCode::DependencyCycle).await);
            assert!(told.contains("egg") && told.contains("hen"), "{told}");
        }
    });
}
