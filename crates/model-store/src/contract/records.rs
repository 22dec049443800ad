//! What a leader stores beside its commits.

use std::sync::Arc;

use sluice_model::{
    Change, Fingerprint, JobId, PastRun, Phase, Reason, ReasonCode, Resources, RunHistory, State::*,
};
use sluice_proto::v1;
use sluice_queue::term::{
    Expected, LaneKey, Line, LineChanges, LineId, Members, NodeNews, NodeRow, Probation, Streak,
};

use super::{Fixture, samples::*};

pub(super) async fn a_successor_learns_of_bad_nodes_lanes_and_past_runs(fixture: &dyn Fixture) {
    let (old, other) = (lead(fixture, "east").await, lead(fixture, "west").await);
    let streak = |until| Streak {
        jobs: vec![JobId(1), JobId(2)],
        avoided_until: Some(until),
    };
    let row = |name, streak| NodeRow {
        node: node(name),
        reservations: Vec::new(),
        unmanaged_pods: Resources::default(),
        streak,
    };
    let bad = streak(fixture.now() + 3600 * SECOND);
    let nodes = vec![
        row("bad", Some(bad.clone())),
        row("mended", Some(bad.clone())),
        row("forgiven", Some(streak(THEN))),
    ];
    old.put_nodes(&NodeNews {
        outdated: None,
        nodes,
    })
    .await
    .unwrap();
    let mended = NodeNews {
        outdated: Some(["mended".into()].into()),
        nodes: vec![row("mended", None)],
    };
    old.put_nodes(&mended).await.unwrap();

    let probation = Probation {
        at_once: 2,
        pause: 3 * SECOND,
        paused_until: THEN + SECOND,
        last_failed_at: THEN,
        reason: Reason::new(ReasonCode::StartTimeout, "they keep failing"),
    };
    old.put_probations(&[1, 2].map(|it| (LaneKey(it), Some(probation.clone()))))
        .await
        .unwrap();
    old.put_probations(&[(LaneKey(1), None)]).await.unwrap();

    let run = PastRun {
        ran: 60 * SECOND,
        is_complete: true,
        shape: 4,
        limit: None,
    };
    let history = |key| RunHistory {
        namespace: "team".into(),
        key: Fingerprint(key),
        updated_at: THEN,
        runs: vec![run],
    };
    let put = [1, u64::MAX].map(|key| Change::PutRunHistory(Arc::new(history(key))));
    let remove = [Change::RemoveRunHistory("team".into(), Fingerprint(1))];
    old.put_estimates(&put, &LineChanges::default())
        .await
        .unwrap();
    old.put_estimates(&remove, &LineChanges::default())
        .await
        .unwrap();

    let new = lead(fixture, "east").await;
    assert_eq!(new.avoided_nodes().await.unwrap(), [("bad".into(), bad)]);
    let probations = new.probations().await.unwrap();
    assert_eq!(
        format!("{probations:?}"),
        format!("{:?}", [(LaneKey(2), probation)])
    );
    assert_eq!(new.run_histories().await.unwrap(), [history(u64::MAX)]);
    assert!(other.avoided_nodes().await.unwrap().is_empty());
    assert!(other.probations().await.unwrap().is_empty());
    assert!(other.run_histories().await.unwrap().is_empty());
}

pub(super) async fn a_waiting_job_has_its_own_times_or_its_lines(fixture: &dyn Fixture) {
    let (lease, other) = (lead(fixture, "east").await, lead(fixture, "west").await);
    let at = |seconds| THEN + SECOND * seconds;
    let mut own = Draft::new(&*lease, "own").await.go(&[Pending]);
    let status = &mut own.record.status;
    (status.estimated_start, status.start_by) = (Some(at(1)), Some(at(2)));
    status.expected = Some(Arc::new(Expected {
        runtime: 60 * SECOND,
        basis: "like before".into(),
    }));
    let own = own.save(&*lease).await.record.id;
    let running = Draft::new(&*lease, "running")
        .await
        .go(&[Running])
        .save(&*lease)
        .await
        .record
        .id;
    let mut jobs = vec![own, running];
    for name in ["first", "middle", "last"] {
        jobs.push(fixture.submit(submission(name, &["east"])).await);
    }
    assert_eq!(other.prospects(&jobs).await.unwrap().len(), 2);

    let id = LineId(lease.shelves().await.unwrap()[0].shelf.0);
    let line = Line {
        members: Members::Shelved {
            jobs: 3,
            front: running,
        },
        first: (at(10), at(20)),
        last: (at(30), at(60)),
    };
    let put = LineChanges {
        put: vec![(id, line)],
        ..LineChanges::default()
    };
    let gone = LineChanges {
        gone: vec![id],
        ..LineChanges::default()
    };
    let replaced = LineChanges {
        replaces_all: true,
        ..LineChanges::default()
    };
    for removal in [gone, replaced] {
        lease.put_estimates(&[], &put).await.unwrap();
        let prospects = other.prospects(&jobs).await.unwrap();
        let starts = Vec::from_iter(prospects.values().map(|it| it.start));
        assert_eq!(
            starts,
            [(1, 2), (0, 0), (10, 20), (20, 40), (30, 60)].map(|(a, b)| (at(a), at(b)))
        );
        assert_eq!(
            (prospects[&own].time_left, prospects[&running].time_left),
            (Some(60 * SECOND), None)
        );
        lease.put_estimates(&[], &removal).await.unwrap();
        assert_eq!(other.prospects(&jobs).await.unwrap().len(), 2);
    }
}

pub(super) async fn dry_runs_are_answered_in_order(fixture: &dyn Fixture) {
    let (lease, other) = (lead(fixture, "east").await, lead(fixture, "west").await);
    let reports = vec![report("a", Phase::Waiting)];
    let first = fixture.ask_dry_run("east".into(), reports.clone()).await;
    let second = fixture.ask_dry_run("east".into(), Vec::new()).await;
    assert!(other.next_dry_run().await.unwrap().is_none());
    let next = lease.next_dry_run().await.unwrap().unwrap();
    assert_eq!((next.id, next.reports), (first, reports));

    let forecasts = vec![v1::Forecast {
        pool: "e".into(),
        ..Default::default()
    }];
    lease.answer_dry_run(first, &forecasts).await.unwrap();
    assert_eq!(fixture.dry_run_answer(first).await, Some(forecasts));
    assert_eq!(lease.next_dry_run().await.unwrap().unwrap().id, second);
    // Nobody waits for this one any longer.
    fixture.age(20 * SECOND).await;
    assert!(
        lead(fixture, "east")
            .await
            .next_dry_run()
            .await
            .unwrap()
            .is_none()
    );
}
