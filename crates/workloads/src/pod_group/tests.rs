use super::*;

/// Applies each progress in turn, and checks that writing once is enough.
fn phases(dialect: Dialect, steps: &[GroupProgress]) -> Vec<String> {
    let mut status = json!({});
    let step = |progress: &GroupProgress| {
        let patch = dialect
            .status(progress, &status, "then")
            .unwrap_or_default();
        for (field, value) in patch.as_object().into_iter().flatten() {
            status[field] = value.clone();
        }
        assert_eq!(dialect.status(progress, &status, "later"), None);
        assert_eq!(dialect.past(&status), progress.past, "{status}");
        phase(&status).to_owned()
    };
    steps.iter().map(step).collect()
}

#[test]
fn each_dialect_tells_one_life_in_its_own_words_and_remembers_it() {
    let at = |past, admitted, [waiting, running, succeeded]: [u32; 3]| GroupProgress {
        past,
        admitted,
        minimum: 2,
        waiting,
        running,
        succeeded,
        reason: Some(Reason::new(ReasonCode::Resources, "no room")),
        ..GroupProgress::default()
    };
    let life = [
        at(Past::Fresh, false, [0, 0, 0]),
        at(Past::Fresh, true, [2, 0, 0]),
        at(Past::Ran, true, [0, 2, 0]),
        at(Past::Ran, true, [0, 0, 2]),
        at(Past::Ran, false, [0, 0, 0]),
    ];
    let pod_groups = Dialect::ALL
        .into_iter()
        .filter(|it| it.kind() == "PodGroup");
    let told: Vec<_> = pod_groups
        .map(|dialect| phases(dialect, &life).join(" "))
        .collect();
    let expected = [
        "Pending Inqueue Running Completed Completed",
        "Pending Scheduling Running Finished Finished",
        "Pending PreScheduling Running Finished Finished",
        "Pending PreScheduling Scheduled Scheduled Scheduled",
    ];
    assert_eq!(told, expected);
}

#[test]
fn a_min_resources_counts_each_request_once_and_nothing_else() {
    let amounts = json!({
        "cpu": 2, "requests.cpu": "2500m", "limits.cpu": "9", "requests.memory": "1Ki",
        "pods": 2, "count/pods": 2, "requests.storage": "1Ti",
        "requests.nvidia.com/gpu": 1, "limits.nvidia.com/gpu": 8,
    });
    let group = Dialect::Volcano.read(&json!({"minResources": amounts}));
    let expected = [("cpu", 2500), ("memory", 1024), ("nvidia.com/gpu", 1)];
    assert_eq!(group.min_resources, expected.into_iter().collect());
}

#[test]
fn a_hard_constraint_that_is_not_honoured_is_refused_by_name() {
    let apart = json!({"podGroupAntiAffinity": {"required": [{"topologyKey": "rack"}]}});
    for (dialect, field, value, named) in [
        (
            Dialect::Volcano,
            "networkTopology",
            json!({"mode": "hard"}),
            "networkTopology",
        ),
        (
            Dialect::Volcano,
            "subGroupPolicy",
            json!([{"subGroupSize": 2}]),
            "subGroupPolicy",
        ),
        (
            Dialect::Plugins,
            "minResources",
            json!({"cpu": "lots"}),
            "minResources.cpu",
        ),
        (Dialect::Godel, "affinity", apart, "podGroupAntiAffinity"),
    ] {
        let refusal = dialect.read(&json!({field: value})).refusal.unwrap();
        assert!(refusal.message().contains(named), "{refusal}");
    }
    let soft = json!({"networkTopology": {"mode": "soft"}});
    assert_eq!(Dialect::Volcano.read(&soft).refusal, None);
}

#[test]
fn a_task_resource_is_reserved_only_while_it_holds_and_no_other_phase_is_touched() {
    for (old, holding, new) in [
        ("Reserving", true, Some("Reserved")),
        ("Reserving", false, None),
        ("Reserved", false, Some("Reserving")),
        ("Reserved", true, None),
        ("Pending", true, None),
        ("Failed", true, None),
        ("Schedulable", false, None),
    ] {
        let progress = GroupProgress {
            holding,
            ..GroupProgress::default()
        };
        let patch = Dialect::Kuscia.status(&progress, &json!({"phase": old}), "now");
        assert_eq!(patch.as_ref().map(phase), new, "{old}");
    }
}

#[test]
fn a_task_resource_s_conditions_are_true_only_of_its_present_attempt() {
    use kuscia::TaskPhase::{Failed, Reserved, Reserving, Schedulable};
    let mut status = Value::Null;
    for (phase, expected) in [
        (Reserving, "Reserving"),
        (Reserved, "Reserving Reserved"),
        (Failed, "Failed"),
        (Reserving, "Reserving"),
        (Reserved, "Reserving Reserved"),
        (Schedulable, "Reserving Reserved Schedulable"),
    ] {
        status = phase.enter(&status, "why", "now");
        let true_ones = items(&status["conditions"])
            .iter()
            .filter(|it| it["status"] == "True");
        let types: Vec<_> = true_ones.filter_map(|it| word(&it["type"])).collect();
        assert_eq!(types.join(" "), expected);
        assert_eq!(status["completionTime"].is_null(), phase.awaits_quorum());
    }
}
