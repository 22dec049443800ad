//! Jobs that come through the API, and what callers ask of them.

use std::{collections::BTreeSet, sync::Arc};

use sluice_model::{Attempt, AttemptToken, JobId, Reason, ReasonCode, State::*};
use sluice_queue::term::{
    Changes, Creation, Dependency, Fate, Lease, Phase, ShelfRow, Verdict, job_of,
};

use super::{Fixture, samples::*};
use crate::Control;

pub(super) async fn jobs_leave_their_shelf_oldest_first_and_once(fixture: &dyn Fixture) {
    let (lease, other) = (lead(fixture, "east").await, lead(fixture, "west").await);
    let mut wakes = fixture.wakes();
    let heard = wakes.borrow().shelves;
    let mut jobs = Vec::new();
    for name in ["a", "b", "c", "d", "e"] {
        jobs.push(fixture.submit(submission(name, &["east"])).await);
    }
    drop(wakes.wait_for(|it| it.shelves > heard).await.unwrap());
    assert!(
        lease.open_jobs().await.unwrap().is_empty() && other.shelves().await.unwrap().is_empty()
    );
    let shelf = lease.shelves().await.unwrap()[0].shelf;
    let reason = Reason::new(ReasonCode::Behind, "others are first");
    lease
        .explain_shelves(&[(shelf, Some(&reason))])
        .await
        .unwrap();
    fixture.control(jobs[0], Control::Cancel).await;
    assert_eq!(
        lease.shelves().await.unwrap(),
        [ShelfRow {
            shelf,
            jobs: 4,
            reason: Some(reason)
        }]
    );

    let taken = lease.unshelve(&[(shelf, 2)]).await.unwrap();
    assert_eq!(ids(&taken), jobs[1..3]);
    let (record, submitted) = (&taken[0].record, &taken[0].submission);
    assert_eq!(
        (record.status.state, record.status.attempt, record.steps),
        (Pending, Attempt::FIRST, 2)
    );
    assert_eq!(*submitted, Some((shelf, Arc::new(spec()))));
    assert!(other.unshelve_these(&jobs).await.unwrap().is_empty());
    assert_eq!(
        ids(&lease.unshelve_these(&[jobs[1], jobs[4]]).await.unwrap()),
        [jobs[4]]
    );
    assert_eq!(
        ids(&lease.unshelve(&[(shelf, 9)]).await.unwrap()),
        [jobs[3]]
    );
    assert!(lease.shelves().await.unwrap().is_empty());
    assert_eq!(ids(&lease.open_jobs().await.unwrap()), jobs[1..]);

    // A held job is on a shelf of its own, so that it keeps no other waiting.
    let mut held = submission("held", &["east"]);
    held.spec.hold = true;
    let held = fixture.submit(held).await;
    fixture.submit(submission("f", &["east"])).await;
    let shelves = lease.shelves().await.unwrap();
    assert!(shelves.len() == 2 && shelves.iter().all(|it| it.reason.is_none()));
    let held = read(&*lease, held).await.record;
    assert_eq!(
        (
            held.status.state,
            held.status.reason.unwrap().code,
            held.steps
        ),
        (New, ReasonCode::Held, 1)
    );

    let verdict = Verdict {
        phase: Phase::Resting,
        round: 3,
        message: "later".into(),
    };
    fixture.set_verdict(&jobs[1..2], &verdict).await;
    assert_eq!(
        lease.verdicts(&jobs).await.unwrap(),
        [(jobs[1], verdict.clone())]
    );
    assert_eq!(read(&*lease, jobs[1]).await.verdict, Some(verdict));
}

pub(super) async fn a_token_finds_only_its_own_job(fixture: &dyn Fixture) {
    let (lease, other) = (lead(fixture, "east").await, lead(fixture, "west").await);
    let submitted = submission("a", &["east"]);
    let job = fixture.submit(submitted.clone()).await;
    let own = token(&*lease, job).await;
    let forged = AttemptToken {
        token: format!("{:x}-guess", job.0).into(),
        ..own.clone()
    };
    assert_eq!(job_of(&own), Some(job));
    assert_eq!(lease.fate(&own).await.unwrap(), Fate::Shelved(job));
    assert_eq!(lease.fate(&forged).await.unwrap(), Fate::Unknown);
    assert_eq!(other.fate(&own).await.unwrap(), Fate::Unknown);

    let wanted = Creation {
        job,
        attempt_token: own.clone(),
        repeated: true,
        trace: None,
    };
    let creation = lease.creations(&[wanted]).await.unwrap().remove(0);
    assert_eq!(
        (creation.job_id, &*creation.namespace, &*creation.name),
        (job.0, "team", "a")
    );
    assert_eq!(
        (creation.manifest, creation.submitter),
        (Some(submitted.manifest), Some(submitted.submitter))
    );
    assert_eq!(
        (creation.attempt_token, creation.repeated),
        (Some((&own).into()), true)
    );

    let mut draft = Draft::of(lease.unshelve_these(&[job]).await.unwrap().remove(0).record);
    draft.record.status.attempt = Attempt(2);
    let draft = draft.save(&*lease).await;
    assert_eq!(lease.fate(&own).await.unwrap(), Fate::Unknown);
    assert_eq!(other.fate(&own).await.unwrap(), Fate::Gone);
    draft.go(&[Cancelled]).save(&*lease).await;
    assert_eq!(lease.fate(&own).await.unwrap(), Fate::Gone);
}

async fn apply(lease: &dyn Lease, job: JobId, version: i64) {
    let changes = Changes {
        applied: vec![(job, version)],
        ..Changes::default()
    };
    commit(lease, changes).await.unwrap();
}

pub(super) async fn controls_stand_until_they_are_applied(fixture: &dyn Fixture) {
    let (lease, other) = (lead(fixture, "east").await, lead(fixture, "west").await);
    let job = fixture.submit(submission("a", &["east"])).await;
    let mut wakes = fixture.wakes();
    let heard = wakes.borrow().controls;
    let only = async |all| {
        let mut rows = lease.overrides(all).await.unwrap();
        assert_eq!(rows.len(), 1);
        rows.remove(0)
    };
    fixture.control(job, Control::Hold).await;
    drop(wakes.wait_for(|it| it.controls > heard).await.unwrap());
    let ((id, held_at), asked) = only(false).await;
    assert_eq!(
        (id, asked.held, &*asked.actor),
        (job, Some(true), "operator")
    );
    assert!(other.overrides(true).await.unwrap().is_empty());

    // One that comes during a commit is not marked with it.
    fixture.control(job, Control::SetPriority(5)).await;
    apply(&*lease, job, held_at).await;
    let ((_, version), asked) = only(false).await;
    assert_eq!((asked.held, asked.priority), (Some(true), Some(5)));
    apply(&*other, job, version).await;
    only(false).await;
    apply(&*lease, job, version).await;
    assert!(lease.overrides(false).await.unwrap().is_empty());
    only(true).await;

    fixture.control(job, Control::Release).await;
    let draft = Draft::of(lease.unshelve_these(&[job]).await.unwrap().remove(0).record);
    let draft = draft.go(&[Dispatched, Assumed]).save(&*lease).await;
    fixture.control(job, Control::Requeue).await;
    fixture.control(job, Control::Cancel).await;
    let (_, asked) = only(false).await;
    assert_eq!(
        (asked.held, asked.requeue, asked.cancelled),
        (None, Some(Attempt::FIRST), true)
    );
    draft.go(&[Cancelled]).save(&*lease).await;
    assert!(lease.overrides(true).await.unwrap().is_empty());
}

pub(super) async fn a_restored_database_is_mended_from_tokens(fixture: &dyn Fixture) {
    let lease = lead(fixture, "east").await;
    let shelved = fixture.submit(submission("a", &["east"])).await;
    let abroad = fixture.submit(submission("b", &["west", "east"])).await;
    let untouched = fixture.submit(submission("c", &["east"])).await;
    let made_up = |id: i64| AttemptToken {
        token: format!("{id:x}-other").into(),
        attempt: Attempt::FIRST,
    };
    let lost = JobId(untouched.0 + 500);
    let tokens = [
        token(&*lease, shelved).await,
        token(&*lease, abroad).await,
        made_up(untouched.0),
        made_up(lost.0),
        made_up(1 << 50),
    ];
    assert_eq!(
        ids(&lease.take_started(&tokens).await.unwrap()),
        [shelved, abroad]
    );
    assert!(lease.take_started(&tokens).await.unwrap().is_empty());
    assert_eq!(lease.reclaim_ids(&tokens).await.unwrap(), [lost]);
    assert_eq!(
        lease.new_ids(2).await.unwrap(),
        [JobId(lost.0 + 1), JobId(lost.0 + 2)]
    );

    fixture.control(shelved, Control::Hold).await;
    lease
        .lift_holds(&[(shelved, false), (abroad, true), (untouched, false)])
        .await
        .unwrap();
    let rows = lease.overrides(false).await.unwrap().into_iter();
    let holds = BTreeSet::from_iter(rows.map(|((job, _), it)| (job, it.held)));
    assert_eq!(
        holds,
        [(shelved, Some(false)), (abroad, Some(false))].into()
    );
}

pub(super) async fn a_name_means_one_job_for_good(fixture: &dyn Fixture) {
    let lease = lead(fixture, "east").await;
    let finished = Draft::new(&*lease, "done")
        .await
        .go(&[Cancelled])
        .save(&*lease)
        .await;
    Draft::new(&*lease, "live")
        .await
        .go(&[Cancelled])
        .save(&*lease)
        .await;
    let live = Draft::new(&*lease, "live").await.save(&*lease).await;
    let mut waiting = submission("waiting", &["east"]);
    waiting.spec.after = vec!["done".into(), "live".into(), "absent".into()];
    let waiting = fixture.submit(waiting).await;
    let resolved = async |lease: &dyn Lease| {
        let mut all = lease.dependencies(&[waiting].into()).await.unwrap();
        all.remove(&waiting).unwrap()
    };
    let on = live.record.id;
    assert_eq!(
        resolved(&*lease).await["live"],
        Dependency { on, outcome: None }
    );

    live.go(&[Succeeded]).save(&*lease).await;
    Draft::new(&*lease, "live").await.save(&*lease).await;
    // A job that had already finished counts only after a pause.
    fixture.age(3 * SECOND).await;
    let lease = lead(fixture, "east").await;
    let names = resolved(&*lease).await;
    assert_eq!(
        names["live"],
        Dependency {
            on,
            outcome: Some(Succeeded)
        }
    );
    assert_eq!(
        names["done"],
        Dependency {
            on: finished.record.id,
            outcome: Some(Cancelled)
        }
    );
    assert_eq!(names.len(), 2);

    let mut draft = Draft::of(
        lease
            .unshelve_these(&[waiting])
            .await
            .unwrap()
            .remove(0)
            .record,
    );
    Arc::make_mut(&mut draft.record.spec).after = vec!["live".into()];
    draft.save(&*lease).await;
    assert_eq!(
        resolved(&*lease).await,
        [("live".into(), names["live"])].into()
    );
}
