//! What a commit writes, and what it may not.

use std::sync::Arc;

use sluice_model::{
    Attempt, Measure, Promise, Reason, ReasonCode, SlurmId, State::*, WorkloadKind,
};
use sluice_queue::term::{
    Assignment, Cause, Changes, Error, Expected, JobStatus, JobWrite, LineId, ObjectKind, OnSlurm,
};

use super::{Fixture, samples::*};

pub(super) async fn a_job_is_read_as_it_was_written(fixture: &dyn Fixture) {
    let (lease, other) = (lead(fixture, "east").await, lead(fixture, "west").await);
    let check = async |job: &Draft, assignments: &[Assignment]| {
        let read = lease.open_jobs().await.unwrap().remove(0);
        assert_eq!(format!("{:#?}", read.record), format!("{:#?}", job.record));
        assert_eq!(read.assignments, assignments);
        assert!(!read.is_migratable && read.submission.is_none() && read.verdict.is_none());
    };

    let mut job = Draft::new(&*lease, "a").await.go(&[Pending, Dispatched]);
    (job.record.key.kind, job.record.kind) =
        (WorkloadKind::Suspendable, ObjectKind::named("RayJob"));
    job.record.labels = Arc::new([("app".into(), "train".into())].into());
    let reason = Reason::new(ReasonCode::Behind, "it waits").with(Measure::Needed, "cpu", 4000);
    // Each has a value of its own, so that two that were swapped would show.
    job.record.status = JobStatus {
        state: Dispatched,
        attempt: Attempt(2),
        pool: Some("one".into()),
        pools_tried: vec!["one".into(), "two".into()],
        reason: Some(reason),
        cause: Some(Cause::MustWait),
        estimated_start: Some(THEN + SECOND),
        start_by: Some(THEN + 2 * SECOND),
        is_promised: true,
        promise: Some(Promise {
            nodes: ["n1", "n2"].into_iter().map(Into::into).collect(),
            until: Some(THEN + 3 * SECOND),
        }),
        line: Some(LineId(-4)),
        expected: Some(Arc::new(Expected {
            runtime: 5 * SECOND,
            basis: "like before".into(),
        })),
        backfilled: false,
        exit_code: Some(6),
        held_round: None,
        pods: 7,
        not_before: Some(THEN + 8 * SECOND),
        admitted_at: Some(THEN + 9 * SECOND),
        assumed_at: None,
        started_at: None,
        finished_at: None,
        failed_pods: 10,
        displaced: 11,
        closed: false,
    };
    let job = job.save(&*lease).await;
    check(&job, &[]).await;
    assert!(other.open_jobs().await.unwrap().is_empty());

    let mut job = job
        .go(&[Assumed])
        .assign(1, "n1", "p1")
        .assign(0, "n2", "p0");
    (job.record.status.held_round, job.record.status.backfilled) = (Some(12), true);
    job.record.status.cause = None;
    Arc::make_mut(&mut job.record.spec).priority = 13;
    let (one, zero) = (job.assignments[0].clone(), job.assignments[1].clone());
    let job = job.save(&*lease).await;
    check(&job, &[zero.clone(), one.clone()]).await;

    // A slot moves by a release and a new assignment.
    let mut job = job.go(&[Running]);
    let on_slurm = OnSlurm {
        launch: "launch".into(),
        id: Some(SlurmId(14)),
        node: Some("real".into()),
    };
    let zero = Assignment {
        slurm: Some(on_slurm),
        draining: true,
        preempted_by: Some("big".into()),
        most_grace: Some(15 * SECOND),
        ..zero
    };
    job.assignments = vec![
        Assignment {
            released_at: Some(THEN),
            ..one
        },
        zero.clone(),
    ];
    let job = job.assign(1, "n3", "p1");
    let moved = job.assignments[2].clone();
    let job = job.save(&*lease).await;
    check(&job, &[zero.clone(), moved.clone()]).await;

    // The spec and the labels are written only when they are said to have changed.
    let mut unsaid = job.clone();
    Arc::make_mut(&mut unsaid.record.spec).minimum = 0;
    unsaid.record.labels = Arc::default();
    let jobs = vec![JobWrite {
        spec_changed: false,
        labels_changed: false,
        ..unsaid.write()
    }];
    commit(
        &*lease,
        Changes {
            jobs,
            ..Changes::default()
        },
    )
    .await
    .unwrap();
    check(&job, &[zero, moved]).await;

    job.go(&[Succeeded]).save(&*lease).await;
    assert!(lease.open_jobs().await.unwrap().is_empty());
}

pub(super) async fn a_stale_guard_fails_the_whole_commit(fixture: &dyn Fixture) {
    let (lease, other) = (lead(fixture, "east").await, lead(fixture, "west").await);
    let stored = Draft::new(&*lease, "a")
        .await
        .go(&[Pending])
        .save(&*lease)
        .await;
    let bystander = Draft::new(&*lease, "b").await;
    for guard in [(New, Attempt::FIRST), (Pending, Attempt(2))] {
        let stale = Draft {
            guard: Some(guard),
            ..stored.clone().go(&[Dispatched])
        };
        let changes = Changes {
            holdings: holdings(1),
            ..changes([&bystander, &stale])
        };
        assert!(matches!(
            commit(&*lease, changes).await,
            Err(Error::Conflict)
        ));
    }
    // One that is dropped leaves nothing either.
    lease
        .begin()
        .await
        .unwrap()
        .write(&changes([&bystander]))
        .await
        .unwrap();

    let open = lease.open_jobs().await.unwrap();
    assert_eq!(ids(&open), [stored.record.id]);
    assert_eq!(
        (open[0].record.status.state, open[0].record.steps),
        (Pending, 2)
    );
    assert!(other.held_elsewhere().await.unwrap().is_empty());
}

pub(super) async fn a_row_that_breaks_a_constraint_is_left_out_whole(fixture: &dyn Fixture) {
    let lease = lead(fixture, "east").await;
    let mut running = Draft::new(&*lease, "a")
        .await
        .go(&[Pending, Dispatched, Assumed, Running])
        .assign(0, "n1", "p0");
    running.record.status.attempt = Attempt(2);
    let released = Assignment {
        released_at: Some(THEN),
        ..running.clone().assign(5, "n1", "p5").assignments.remove(1)
    };
    running.assignments.push(released.clone());
    running.record.serials += 1;
    let running = running.save(&*lease).await;
    let finished = Draft::new(&*lease, "b")
        .await
        .go(&[Cancelled])
        .save(&*lease)
        .await;
    let edit = |states: &[_], change: fn(&mut JobStatus)| {
        let mut job = running.clone().go(states);
        change(&mut job.record.status);
        job
    };
    let mut reborn = finished.go(&[Pending]);
    reborn.transitions.clear();
    let mut repeated = running.clone();
    repeated.record.steps -= 1;
    let mut headless = Draft::new(&*lease, "c").await.go(&[Pending]);
    headless.transitions[0].to = Pending;
    let broken = [
        ("step_is_legal", edit(&[Assumed], |_| {})),
        ("failure_has_a_reason", edit(&[Failed], |_| {})),
        (
            "only_assumed_has_a_deadline",
            edit(&[], |it| it.assumed_at = Some(THEN)),
        ),
        (
            "placed_has_a_pool",
            edit(&[Pending, Dispatched], |it| it.pool = None),
        ),
        ("running_has_started", edit(&[], |it| it.started_at = None)),
        (
            "waiting_has_not_started",
            edit(&[Pending], |it| it.started_at = Some(THEN)),
        ),
        (
            "only_finished_has_an_end",
            edit(&[], |it| it.finished_at = Some(THEN)),
        ),
        ("only_finished_is_closed", edit(&[], |it| it.closed = true)),
        (
            "finished_holds_no_floor",
            edit(&[Succeeded], |it| it.admitted_at = Some(THEN)),
        ),
        (
            "attempts that fall",
            edit(&[], |it| it.attempt = Attempt::FIRST),
        ),
        ("a finished job that goes on", reborn),
        ("a step that is taken twice", repeated.go(&[Pending])),
        ("history_begins_with_new", headless),
        (
            "a_slot_is_on_one_node",
            edit(&[Pending], |_| {}).assign(0, "n2", "p1"),
        ),
        (
            "a_pod_is_in_one_slot",
            edit(&[Pending], |_| {}).assign(1, "n1", "p0"),
        ),
        (
            "a second release",
            Draft {
                assignments: vec![released],
                ..running.clone()
            },
        ),
    ];
    let mut open = vec![running.record.id];
    for (number, (fault, job)) in broken.iter().enumerate() {
        let bystander = Draft::new(&*lease, &format!("bystander-{number}")).await;
        open.push(bystander.record.id);
        let refused = commit(&*lease, changes([job, &bystander])).await.unwrap();
        let [(id, Error::Refused(why))] = &refused[..] else {
            panic!("{fault}: {refused:?}");
        };
        assert_eq!(*id, job.record.id);
        assert!(fault.contains(' ') || why.contains(fault), "{fault}: {why}");
    }
    assert_eq!(ids(&lease.open_jobs().await.unwrap()), open);
    let after = read(&*lease, running.record.id).await.record;
    assert_eq!(
        (after.status, after.steps, after.serials),
        (running.record.status, 5, 2)
    );
}

pub(super) async fn a_workload_has_one_open_job(fixture: &dyn Fixture) {
    let (lease, other) = (lead(fixture, "east").await, lead(fixture, "west").await);
    let first = Draft::new(&*lease, "a").await.save(&*lease).await;
    let second = Draft::new(&*lease, "a").await;
    assert!(second.record.id > first.record.id);
    let refused = commit(&*lease, changes([&second])).await.unwrap();
    assert!(matches!(refused[..], [(id, Error::Refused(_))] if id == second.record.id));
    Draft::new(&*other, "a").await.save(&*other).await;

    // The commit that closes the first may store the second.
    let first = first.go(&[Cancelled]);
    assert!(
        commit(&*lease, changes([&second, &first]))
            .await
            .unwrap()
            .is_empty()
    );
    assert_eq!(ids(&lease.open_jobs().await.unwrap()), [second.record.id]);
}
