//! A large job reserves its nodes, and only work that will not delay it may use them meanwhile.

use super::*;

#[test]
fn a_large_gang_starts_when_promised_and_only_work_that_ends_in_time_is_backfilled() {
    tell(async |sim| {
        sim.create(&node("a", 4));
        sim.create(&node("b", 4));
        sim.create(&pod("holder", 4, None).key("duration", "2m"));
        let holder = until_state(sim, "holder", State::Running).await;
        let limit = started_at(&holder) + Duration::from_mins(2);
        // A promise allows for the holder's grace period.
        let promise = limit + Duration::from_secs(30);
        sim.create(&job(&pod("large", 4, Some(1.0)), 2));
        let large = until_reason(sim, "large", ReasonCode::Resources).await;
        let estimate = |row: &JobRow| row.record.status.estimated_start.expect("an estimate");
        assert!(estimate(&large).0.abs_diff(promise.0) < 1000, "{large:?}");
        assert!(reason(&large).contains("reserved for"), "{large:?}");

        sim.create(&pod("long", 1, None).key("duration", "1h"));
        sim.create(&pod("endless", 1, None));
        sim.create(&pod("short", 1, None).key("duration", "30s"));
        assert!(started_at(&until_state(sim, "short", State::Running).await) < limit);
        for name in ["long", "endless"] {
            let row = until_reason(sim, name, ReasonCode::Reserved).await;
            assert!(
                estimate(&row) + Duration::from_secs(1) >= promise,
                "{row:?}"
            );
        }

        let started = started_at(&until_state(sim, "large", State::Succeeded).await);
        // This holder needs at most three seconds of it.
        assert_at(started, limit, 5);
        for name in ["long", "endless"] {
            assert!(started_at(&until_state(sim, name, State::Running).await) > started);
        }
    });
}

#[test]
fn nodes_accumulate_for_a_large_job_though_small_ones_keep_coming() {
    tell(async |sim| {
        let small = |number: u32| format!("small-{number}");
        for name in ["a", "b", "c"] {
            sim.create(&node(name, 2));
        }
        (0..6).for_each(|it| sim.create(&pod(&small(it), 1, None)));
        until_running(sim, "small", 6).await;
        sim.create(&job(&pod("large", 2, None), 3));
        until_reason(sim, "large", ReasonCode::Resources).await;
        for ending in 0..6 {
            let arriving = small(ending + 6);
            sim.create(&pod(&arriving, 1, None));
            let told = || sim.row(&arriving)?.record.status.reason;
            sim.until("a reason", told).await;
            finish(sim, &small(ending));
        }
        until_running(sim, "large", 3).await;
    });
}
