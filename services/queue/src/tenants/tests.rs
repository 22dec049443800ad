use std::{collections::BTreeMap, sync::Arc, time::Duration};

use sluice_model::{Lifetime, QueueSpec, Quota, ReasonCode, Resources, Scope};

use super::{Account, Charge, Ledger, Tenancy};

fn queue(name: &str, parent: Option<&str>) -> QueueSpec {
    QueueSpec {
        parent: parent.map(Into::into),
        ..QueueSpec::named(name.into())
    }
}

fn tree(specs: impl IntoIterator<Item = QueueSpec>) -> Tenancy {
    let specs = specs.into_iter().map(|it| (it.name.clone(), Arc::new(it)));
    Tenancy::new(specs.collect(), &BTreeMap::new())
}

fn refusal(tenancy: &Tenancy, queue: &str, asked: Lifetime) -> Option<String> {
    let reason = tenancy.refuses(&queue.into(), &"team".into(), asked);
    reason.map(|reason| reason.to_string())
}

#[test]
fn a_queue_that_does_not_reach_the_top_says_why() {
    let tenancy = tree([
        queue("a", Some("b")),
        queue("b", Some("a")),
        queue("orphan", Some("gone")),
    ]);
    let says = |queue| refusal(&tenancy, queue, Lifetime::Open).unwrap_or_default();
    assert!(says("a").contains("a -> b -> a"));
    assert!(says("orphan").contains("gone, does not exist"));
    assert!(says("absent").starts_with(ReasonCode::UnknownQueue.as_str()));
    assert_eq!(says("default"), "");
}

#[test]
fn a_parents_rules_bind_its_children() {
    let hours = |hours| Lifetime::Limited(Duration::from_hours(hours));
    let parent = QueueSpec {
        default_duration: Some(Duration::from_hours(1)),
        max_duration: Some(Duration::from_hours(4)),
        ..queue("org", None)
    };
    let tenancy = tree([parent.clone(), queue("team", Some("org"))]);
    assert_eq!(tenancy.lifetime(&"team".into(), Lifetime::Open), hours(1));
    assert_eq!(
        tenancy.lifetime(&"team".into(), Lifetime::Permanent),
        hours(4)
    );
    assert_eq!(refusal(&tenancy, "team", hours(4)), None);
    assert!(
        refusal(&tenancy, "team", hours(5))
            .unwrap()
            .contains("org allows 4h")
    );

    let closed = QueueSpec {
        namespaces: Some(Vec::new()),
        ..parent.clone()
    };
    let paused = QueueSpec {
        paused: true,
        ..parent
    };
    for (parent, code) in [(closed, "QueueForbidden"), (paused, "QueuePaused")] {
        let tenancy = tree([parent, queue("team", Some("org"))]);
        assert!(
            refusal(&tenancy, "team", hours(1))
                .unwrap()
                .starts_with(code)
        );
    }
}

fn cpu(queue: &str, pool: &str, amount: u64) -> [Charge; 1] {
    let account = Account {
        queue: queue.into(),
        namespace: "team".into(),
        submitter: String::new(),
        scope: Scope::Everywhere,
    };
    [Charge {
        pool: pool.into(),
        account,
        amount: Resources::from_iter([("cpu", amount)]),
    }]
}

#[test]
fn a_limit_counts_children_other_pools_and_other_clusters() {
    let quota = Quota {
        limit: [("cpu".into(), 10)].into(),
        ..Quota::default()
    };
    let org = QueueSpec {
        quotas: [(Scope::Everywhere, quota)].into(),
        ..queue("org", None)
    };
    let tenancy = tree([org, queue("a", Some("org")), queue("b", Some("org"))]);
    let mut ledger = Ledger::default();
    ledger.replace(&[], &cpu("a", "slurm", 4), &tenancy);
    let away = [(Scope::Everywhere, Resources::from_iter([("cpu", 3)]))];
    ledger.set_remote([("a".into(), away.into())].into(), &tenancy);
    assert!(ledger.allows(&[], &cpu("b", "default", 3), &tenancy));
    assert!(!ledger.allows(&[], &cpu("b", "default", 4), &tenancy));
    let unseen = |pool: &str| {
        ledger.unseen_in(&pool.into(), &"a".into()).elsewhere[&Scope::Everywhere].get("cpu")
    };
    assert_eq!((unseen("default"), unseen("slurm")), (7, 3));
}

#[test]
fn only_amounts_that_changed_are_written_and_zero_is_one_of_them() {
    let (tenancy, mut ledger) = (Tenancy::default(), Ledger::default());
    let held = cpu("default", "default", 4);
    let mut written = |old: &[Charge], new: &[Charge]| {
        ledger.replace(old, new, &tenancy);
        Vec::from_iter(ledger.take_holdings().rows.into_iter().map(|row| row.2))
    };
    assert_eq!(written(&[], &held), [4]);
    assert!(written(&held, &held).is_empty());
    assert_eq!(written(&held, &[]), [0]);
}

fn listing(name: &str, parent: Option<&str>) -> QueueSpec {
    QueueSpec {
        namespaces: Some(vec!["team".into()]),
        ..queue(name, parent)
    }
}

#[test]
fn a_listed_namespace_may_not_name_a_queue_above_its_own_or_an_undeclared_default() {
    for parent in [queue("org", None), listing("org", None)] {
        let tenancy = tree([parent, listing("speech", Some("org")), queue("open", None)]);
        let says = |queue| refusal(&tenancy, queue, Lifetime::Open).unwrap_or_default();
        for queue in ["org", "default"] {
            assert!(says(queue).starts_with("QueueForbidden"), "{queue}");
            assert!(says(queue).ends_with("set sluice.dev/queue to speech"));
            assert_eq!(
                tenancy.refuses(&"default".into(), &"other".into(), Lifetime::Open),
                None
            );
        }
        assert_eq!((says("speech"), says("open")), Default::default());
        assert_eq!(tenancy.implied_queue(&"team".into()).as_str(), "speech");
        assert_eq!(tenancy.implied_queue(&"other".into()).as_str(), "default");
    }
    let declared = tree([listing("speech", None), queue("default", None)]);
    assert_eq!(refusal(&declared, "default", Lifetime::Open), None);
}

#[test]
fn a_namespace_that_two_queues_list_must_choose() {
    let tenancy = tree([listing("speech", None), listing("vision", None)]);
    let implied = tenancy.implied_queue(&"team".into());
    let refusal = refusal(&tenancy, implied.as_str(), Lifetime::Open).unwrap();
    assert!(refusal.ends_with("to speech or vision"), "{refusal}");
}

#[test]
fn an_unreadable_queue_is_reported_by_its_fault() {
    let faulty = QueueSpec {
        fault: Some("spec.maxDuration is below spec.defaultDuration".into()),
        ..queue("org", None)
    };
    let tenancy = tree([faulty, queue("team", Some("org"))]);
    assert_eq!(
        refusal(&tenancy, "team", Lifetime::Open).unwrap(),
        "QueueInvalid: the Queue org cannot be read: spec.maxDuration is below spec.defaultDuration"
    );
}
