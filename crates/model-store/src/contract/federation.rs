//! What several clusters share: jobs that may migrate, pools' names, and matchers.

use sluice_model::{JobId, PoolName, Reason, ReasonCode, State};
use sluice_queue::term::{Cause, Changes, Error, LEASE_LIFE, Lease, Listing, Shard};

use super::{Fixture, samples::*};
use crate::Control;

/// Takes a job from its shelf, and records why it cannot start in the pool `e`.
async fn tell_to_wait(lease: &dyn Lease, job: JobId, cause: Cause) -> Draft {
    let stored = lease.unshelve_these(&[job]).await.unwrap().remove(0);
    assert!(stored.is_migratable);
    let mut draft = Draft::of(stored.record).go(&[State::Dispatched]);
    let status = &mut draft.record.status;
    status.reason = Some(Reason::new(ReasonCode::Behind, "it waits"));
    (status.cause, status.pools_tried) = (Some(cause), vec!["e".into()]);
    draft.save(lease).await
}

pub(super) async fn a_job_moves_once_its_own_cluster_has_told_it_to_wait(fixture: &dyn Fixture) {
    let (east, west) = (lead(fixture, "east").await, lead(fixture, "west").await);
    east.put_pools(&[pool("e")]).await.unwrap();
    west.put_pools(&[pool("w1"), pool("w2")]).await.unwrap();
    let mut jobs = Vec::new();
    for name in ["waits", "fits-nowhere", "placed", "unasked"] {
        jobs.push(fixture.submit(submission(name, &["east", "west"])).await);
    }
    fixture.submit(submission("stays", &["east"])).await;
    assert!(west.remote_jobs(9).await.unwrap().is_empty());

    tell_to_wait(&*east, jobs[0], Cause::MustWait).await;
    tell_to_wait(&*east, jobs[1], Cause::FitsNoNode).await;
    tell_to_wait(&*east, jobs[2], Cause::MustWait)
        .await
        .assign(0, "n", "p")
        .save(&*east)
        .await;
    west.put_passes(&[(jobs[0], "w1".into())]).await.unwrap();
    let pools = |names: &[&str]| Vec::from_iter(names.iter().map(|&it| PoolName::from(it)));
    let listing = |is_stranded, unheard: &[&str]| Listing {
        is_stranded,
        unheard: pools(unheard),
    };
    let listed = [
        (jobs[0], listing(false, &["w2"])),
        (jobs[1], listing(true, &["w1", "w2"])),
    ];
    assert_eq!(west.remote_jobs(9).await.unwrap(), listed.into());
    assert_eq!(west.remote_jobs(1).await.unwrap().len(), 1);
    assert!(
        lead(fixture, "north")
            .await
            .remote_jobs(9)
            .await
            .unwrap()
            .is_empty()
    );
    assert_eq!(
        east.follow_migratable(&jobs[..1]).await.unwrap(),
        [(jobs[0], Some(pools(&["w2"])))]
    );

    // Its new leader must apply its controls afresh.
    fixture.control(jobs[0], Control::SetPriority(1)).await;
    let applied = vec![east.overrides(false).await.unwrap()[0].0];
    commit(
        &*east,
        Changes {
            applied,
            ..Changes::default()
        },
    )
    .await
    .unwrap();
    assert_eq!(ids(&west.adopt(&jobs).await.unwrap()), jobs[..2]);
    assert_eq!(west.overrides(false).await.unwrap().len(), 1);
    assert_eq!(
        east.follow_migratable(&jobs[..1]).await.unwrap(),
        [(jobs[0], None)]
    );

    // A cluster that has no leader need not be asked first.
    east.release().await.unwrap();
    assert!(west.remote_jobs(9).await.unwrap()[&jobs[3]].is_stranded);
    assert_eq!(ids(&west.adopt(&jobs).await.unwrap()), [jobs[3]]);
    assert_eq!(east.shelves().await.unwrap().len(), 1);
}

pub(super) async fn whoever_locks_a_job_first_has_it(fixture: &dyn Fixture) {
    let (east, west) = (lead(fixture, "east").await, lead(fixture, "west").await);
    let job = fixture.submit(submission("a", &["east", "west"])).await;
    tell_to_wait(&*east, job, Cause::MustWait).await;

    let mut transaction = east.begin().await.unwrap();
    assert!(
        transaction
            .lock_migratable(&[job])
            .await
            .unwrap()
            .is_empty()
    );
    assert!(west.adopt(&[job]).await.unwrap().is_empty());
    transaction.commit().await.unwrap();

    assert_eq!(ids(&west.adopt(&[job]).await.unwrap()), [job]);
    assert_eq!(
        east.begin()
            .await
            .unwrap()
            .lock_migratable(&[job])
            .await
            .unwrap(),
        [job]
    );
    assert!(east.open_jobs().await.unwrap().is_empty());
}

pub(super) async fn pools_are_shared_between_live_matchers(fixture: &dyn Fixture) {
    let (east, west) = (lead(fixture, "east").await, lead(fixture, "west").await);
    east.put_pools(&[pool("e")]).await.unwrap();
    let clash = west.put_pools(&[pool("w"), pool("e")]).await;
    assert!(matches!(clash, Err(Error::PoolTaken(name)) if name.as_str() == "e"));
    east.put_pools(&[pool("w")]).await.unwrap();
    west.put_pools(&[pool("e")]).await.unwrap();

    let shard = |pool: &str, matcher: Option<&str>| Shard {
        pool: pool.into(),
        load: 7,
        matcher: matcher.map(Into::into),
    };
    east.put_shards(&[shard("old", None)]).await.unwrap();
    east.put_shards(&[shard("w", Some("m1"))]).await.unwrap();
    west.put_shards(&[shard("e", None)]).await.unwrap();
    let shards = east.shards().await.unwrap();
    assert_eq!(
        (shards.ours, shards.others),
        (vec![shard("w", Some("m1"))], vec![shard("e", None)])
    );
    west.release().await.unwrap();
    assert!(east.shards().await.unwrap().others.is_empty());

    for (address, is_leaving) in [("m3", false), ("m2", false), ("m1", false), ("m2", true)] {
        fixture.enlist(address, is_leaving).await;
    }
    assert_eq!(east.live_matchers().await.unwrap(), ["m1", "m3"]);
    fixture.age(LEASE_LIFE).await;
    assert!(
        lead(fixture, "east")
            .await
            .live_matchers()
            .await
            .unwrap()
            .is_empty()
    );
}
