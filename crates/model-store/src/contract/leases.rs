//! One leader at a time.

use std::collections::{BTreeMap, BTreeSet};

use sluice_model::{Attempt, AttemptToken, State};
use sluice_queue::term::{Error, LEASE_LIFE, LaneKey, LineChanges, NodeNews, Specs};

use super::{Fixture, samples::*};

pub(super) async fn a_lease_passes_on_when_it_expires_or_is_released(fixture: &dyn Fixture) {
    let take = |holder| fixture.store().take_lease("east".into(), holder, "");
    let first = take("first").await.unwrap();
    assert!(matches!(take("second").await, Err(Error::Taken)));
    lead(fixture, "west").await;

    // A lease that has run out is still its holder's, until another takes it.
    first.release().await.unwrap();
    first.renew().await.unwrap();
    assert!(matches!(take("second").await, Err(Error::Taken)));
    first.release().await.unwrap();
    take("second").await.unwrap();
    assert!(matches!(first.renew().await, Err(Error::Deposed)));

    assert!(matches!(take("third").await, Err(Error::Taken)));
    fixture.age(LEASE_LIFE).await;
    take("third").await.unwrap();
}

pub(super) async fn a_deposed_leader_can_change_nothing(fixture: &dyn Fixture) {
    let job = fixture.submit(submission("a", &["east"])).await;
    let old = lead(fixture, "east").await;
    // The same holder need not wait.
    let new = lead(fixture, "east").await;
    let shelf = old.shelves().await.unwrap()[0].shelf;
    let lost = AttemptToken {
        token: "fff-lost".into(),
        attempt: Attempt::FIRST,
    };
    let nodes = NodeNews {
        outdated: None,
        nodes: Vec::new(),
    };
    let outcomes = [
        old.renew().await,
        old.release().await,
        old.begin().await.map(drop),
        old.take_started(&[token(&*old, job).await]).await.map(drop),
        old.reclaim_ids(&[lost]).await.map(drop),
        old.lift_holds(&[(job, true)]).await,
        old.put_pools(&[]).await,
        old.put_nodes(&nodes).await,
        old.put_probations(&[(LaneKey(1), None)]).await,
        old.put_estimates(&[], &LineChanges::default()).await,
        old.unshelve(&[(shelf, 1)]).await.map(drop),
        old.unshelve_these(&[job]).await.map(drop),
        old.dependencies(&BTreeSet::from([job])).await.map(drop),
        old.put_queues(&Specs::new()).await,
        old.record_usage(SECOND).await.map(drop),
        old.put_backlog(&BTreeMap::new()).await,
        old.put_shards(&[]).await,
        old.adopt(&[job]).await.map(drop),
    ];
    for (index, outcome) in outcomes.iter().enumerate() {
        assert!(
            matches!(outcome, Err(Error::Deposed)),
            "call {index}: {outcome:?}"
        );
    }
    assert_eq!(new.shelves().await.unwrap()[0].jobs, 1);
    new.renew().await.unwrap();
}

pub(super) async fn a_new_term_waits_for_the_last_commit(fixture: &dyn Fixture) {
    let old = lead(fixture, "east").await;
    let job = Draft::new(&*old, "a").await;
    let mut transaction = old.begin().await.unwrap();
    transaction.write(&changes([&job])).await.unwrap();
    assert!(old.open_jobs().await.unwrap().is_empty());

    let mut taking = Box::pin(lead(fixture, "east"));
    assert!(is_blocked(&mut taking).await);
    transaction.commit().await.unwrap();
    assert_eq!(
        ids(&taking.await.open_jobs().await.unwrap()),
        [job.record.id]
    );
}

pub(super) async fn a_frozen_leader_loses_its_transaction(fixture: &dyn Fixture) {
    let old = lead(fixture, "east").await;
    let job = Draft::new(&*old, "a").await.go(&[State::Pending]);
    let mut transaction = old.begin().await.unwrap();
    transaction.write(&changes([&job])).await.unwrap();

    let new = lead(fixture, "east").await;
    assert!(matches!(
        transaction.commit().await,
        Err(Error::Unavailable(_))
    ));
    assert!(new.open_jobs().await.unwrap().is_empty());
}
