//! Queues, and what is charged to them.

use std::{collections::BTreeSet, sync::Arc};

use sluice_model::{NodeReservation, NodeSelector, QueueName, QueueSpec, Scope, Time};
use sluice_queue::term::{Backlog, Changes, Holdings, Lease, Remote};

use super::{Fixture, samples::*};

fn held(cores: u64) -> Remote {
    [("default".into(), [(Scope::Everywhere, cpus(cores))].into())].into()
}

async fn charge(lease: &dyn Lease, holdings: Holdings) {
    commit(
        lease,
        Changes {
            holdings,
            ..Changes::default()
        },
    )
    .await
    .unwrap();
}

pub(super) async fn queues_are_read_again_only_when_they_change(fixture: &dyn Fixture) {
    let (home, other) = (lead(fixture, "east").await, lead(fixture, "west").await);
    let version = other.tenancy_since(0).await.unwrap().unwrap().version;
    assert!(other.tenancy_since(version).await.unwrap().is_none());

    let named = |name: &str| {
        (
            QueueName::from(name),
            Arc::new(QueueSpec::named(name.into())),
        )
    };
    home.put_queues(&[named("old")].into()).await.unwrap();
    home.put_queues(&[named("lab")].into()).await.unwrap();
    let read = other.tenancy_since(version).await.unwrap().unwrap();
    let default = Arc::new(QueueSpec {
        implicit: true,
        ..QueueSpec::named("default".into())
    });
    assert_eq!(
        read.queues,
        [named("lab"), ("default".into(), default)].into()
    );

    fixture.pause_queue("lab").await;
    let read = other.tenancy_since(read.version).await.unwrap().unwrap();
    assert_eq!(read.pauses, [("lab".into(), "operator".into())].into());

    let reservation = |name: &str, end: Time| NodeReservation {
        name: name.into(),
        nodes: NodeSelector(Vec::new()),
        start: THEN,
        end,
        queue: Some("lab".into()),
    };
    let ours = reservation("ours", fixture.now() + 3600 * SECOND);
    fixture.reserve_nodes("west".into(), ours.clone()).await;
    fixture
        .reserve_nodes("east".into(), reservation("theirs", ours.end))
        .await;
    fixture
        .reserve_nodes("west".into(), reservation("over", THEN + SECOND))
        .await;
    let read = other.tenancy_since(read.version).await.unwrap().unwrap();
    assert_eq!(read.reservations, [("ours".into(), ours)].into());
}

pub(super) async fn clusters_take_turns_to_charge_a_queue(fixture: &dyn Fixture) {
    let (east, west) = (lead(fixture, "east").await, lead(fixture, "west").await);
    let queues = BTreeSet::from(["default".into()]);
    let (mut first, mut second) = (east.begin().await.unwrap(), west.begin().await.unwrap());
    assert!(first.lock_quotas(&queues).await.unwrap().is_empty());
    second.lock_quotas(&["other".into()].into()).await.unwrap();

    let mut locking = second.lock_quotas(&queues);
    assert!(is_blocked(&mut locking).await);
    first
        .write(&Changes {
            holdings: holdings(3),
            ..Changes::default()
        })
        .await
        .unwrap();
    first.commit().await.unwrap();
    assert_eq!(locking.await.unwrap(), held(3));
    second
        .write(&Changes {
            holdings: holdings(2),
            ..Changes::default()
        })
        .await
        .unwrap();
    second.commit().await.unwrap();

    let north = lead(fixture, "north").await;
    assert_eq!(north.held_elsewhere().await.unwrap(), held(5));
    charge(&*east, holdings(1)).await;
    assert_eq!(west.held_elsewhere().await.unwrap(), held(1));
    // A term's first holdings replace all that its cluster had.
    charge(
        &*east,
        Holdings {
            complete: true,
            rows: Vec::new(),
        },
    )
    .await;
    assert_eq!(north.held_elsewhere().await.unwrap(), held(2));
}

pub(super) async fn usage_decays_and_backlogs_add_up(fixture: &dyn Fixture) {
    // So long that the time which the test itself takes does not show.
    let half_life = 1_000_000 * SECOND;
    let mean = async || {
        fixture.age(half_life).await;
        let means = lead(fixture, "east")
            .await
            .record_usage(half_life)
            .await
            .unwrap();
        means[&QueueName::from("default")].get("cpu")
    };
    charge(&*lead(fixture, "east").await, holdings(4)).await;
    assert_eq!(mean().await, 2000);
    charge(&*lead(fixture, "east").await, holdings(0)).await;
    assert_eq!(mean().await, 1000);

    let (east, west) = (lead(fixture, "east").await, lead(fixture, "west").await);
    let counts = |waiting, running| [("default".into(), Backlog { waiting, running })].into();
    east.put_backlog(&counts(90, 90)).await.unwrap();
    east.put_backlog(&counts(10, 1)).await.unwrap();
    west.put_backlog(&counts(20, 2)).await.unwrap();
    fixture.submit(submission("a", &["west"])).await;
    let rows = east.backlog().await.unwrap();
    let sums = rows.iter().fold((0, 0), |sums, (_, it)| {
        (sums.0 + it.waiting, sums.1 + it.running)
    });
    assert_eq!(sums, (31, 3));
}
