//! The deadline by which a placed job must make progress.

use sluice_fault_sim::Submission;

use super::*;

#[test]
fn a_large_gang_outlasts_the_deadline_because_it_makes_progress_and_stalls_nobody() {
    const PODS: u32 = 100;
    let settings = Settings {
        queue: json!({"assume_timeout": "10s"}),
        controller: json!({"concurrent_writes": 2}),
        slow_odds: Some(1),
        ..Settings::default()
    };
    tell_with(&settings, async |sim| {
        sim.create(&node("a", PODS));
        let elsewhere = json!({"metadata": {"namespace": "other"}});
        let managed = json!({"name": "other", "labels": {"sluice.dev/managed": "true"}});
        sim.create(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": managed}));
        // So that a controller leads.
        tokio::time::sleep(Duration::from_secs(10)).await;
        sim.submit(&Submission::Gang(pod("large", 1, None), PODS))
            .await;
        until_state(sim, "large", State::Assumed).await;
        let placed_at = sim.now();

        sim.create(&node("b", 1));
        sim.create(&pod("bystander", 1, None).with(&elsewhere));
        until_state(sim, "bystander", State::Running).await;
        assert_eq!(state(sim, "large"), State::Assumed);

        let large = until_state(sim, "large", State::Running).await;
        assert_eq!(large.record.status.attempt.0, 1, "{}", history(&large));
        let took = sim.now().since(placed_at);
        assert!(
            took > Duration::from_secs(30),
            "the deadline was not put to the test: {took:?}"
        );
    });
}
