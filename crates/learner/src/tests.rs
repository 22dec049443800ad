use std::{sync::Arc, time::Duration};

use sluice_model::*;

use crate::{
    History,
    history::{MOST_RUN_HISTORIES, MOST_RUNS},
};

fn minutes(minutes: u64) -> Duration {
    Duration::from_secs(60 * minutes)
}

fn job(similarity_keys: &[u64], pods: u32) -> JobSpec {
    let similarity_keys = similarity_keys.iter().map(|&id| SimilarityKey {
        id: Fingerprint(id),
        label: format!("key-{id}").into(),
    });
    JobSpec {
        similarity_keys: similarity_keys.collect(),
        roles: vec![Role {
            id: RoleId(1),
            shape: Arc::default(),
            count: pods,
        }],
        ..JobSpec::default()
    }
}

fn teach(history: &mut History, spec: &JobSpec, runs: &[u64], is_complete: bool) {
    for &run in runs {
        history.record(&"a".into(), spec, minutes(run), is_complete, Time(0));
    }
}

fn likely(history: &History, spec: &JobSpec, ran: u64) -> Option<u64> {
    let expected = history.expect(&"a".into(), spec, minutes(ran))?;
    Some(expected.likely.as_secs() / 60)
}

#[test]
fn two_runs_make_a_job_known_in_its_own_namespace() {
    let (mut history, spec) = (History::default(), job(&[1], 1));
    teach(&mut history, &spec, &[38], true);
    assert_eq!(likely(&history, &spec, 0), None);
    teach(&mut history, &spec, &[52], true);
    let expect = |namespace: &str| history.expect(&namespace.into(), &spec, Duration::ZERO);
    assert_eq!(
        expect("a").unwrap().to_string(),
        "like 2 earlier runs of key-1, 38 to 52 min"
    );
    assert_eq!(expect("b"), None);
}

#[test]
fn the_closest_similarity_keys_that_has_run_as_long_is_believed() {
    let mut history = History::default();
    teach(&mut history, &job(&[1, 9], 1), &[5, 5], true);
    teach(&mut history, &job(&[2, 9], 1), &[60, 60], true);
    assert_eq!(likely(&history, &job(&[3, 9], 1), 0), Some(60));
    let after = [0, 10, 60].map(|ran| likely(&history, &job(&[1, 9], 1), ran));
    assert_eq!(after, [Some(5), Some(60), None]);
}

#[test]
fn a_rare_shape_is_not_crowded_out_by_a_common_one() {
    let mut history = History::default();
    teach(&mut history, &job(&[1], 64), &[600, 600], true);
    teach(&mut history, &job(&[1], 1), &[1; 100], true);
    let by_size = [64, 1].map(|pods| likely(&history, &job(&[1], pods), 0));
    assert_eq!(by_size, [Some(600), Some(1)]);
}

#[test]
fn a_job_that_was_stopped_is_not_a_short_job() {
    let (mut history, spec) = (History::default(), job(&[1], 1));
    teach(&mut history, &spec, &[1, 1, 1], false);
    assert_eq!(likely(&history, &spec, 0), None);
    teach(&mut history, &spec, &[60, 60], true);
    teach(&mut history, &spec, &[1; 100], false);
    assert_eq!(likely(&history, &spec, 0), Some(60));
    teach(&mut history, &spec, &[200, 200], false);
    assert_eq!(likely(&history, &spec, 0), Some(400));
}

#[test]
fn only_lengths_that_runs_really_had_are_cited() {
    let (mut history, mut spec) = (History::default(), job(&[1], 1));
    teach(&mut history, &spec, &[4, 4, 6], true);
    teach(&mut history, &spec, &[24], false);
    let cite = |spec: &JobSpec, ran| {
        history
            .expect(&"a".into(), spec, minutes(ran))
            .unwrap()
            .to_string()
    };
    let all = "like 3 earlier runs of key-1, 4 to 6 min, and one that was stopped after 24 min";
    assert_eq!([0, 10].map(|ran| cite(&spec, ran)), [all; 2]);
    assert!(cite(&spec, 5).starts_with("like 1 earlier run of key-1, about 6 min, and"));
    spec.lifetime = Lifetime::Limited(minutes(2));
    assert_eq!(cite(&spec, 0), all);
}

#[test]
fn no_job_is_expected_to_outrun_its_limit() {
    let (mut history, mut spec) = (History::default(), job(&[1], 1));
    teach(&mut history, &spec, &[60, 60], true);
    spec.lifetime = Lifetime::Limited(minutes(10));
    let after = [0, 10].map(|ran| likely(&history, &spec, ran));
    assert_eq!(after, [Some(10), None]);
}

#[test]
fn a_flood_displaces_only_its_own_namespace_and_a_copy_keeps_up() {
    let (mut history, mut copy) = (History::default(), History::default());
    teach(&mut history, &job(&[1], 1), &[5; 100], true);
    for id in 0..MOST_RUN_HISTORIES as u64 {
        let now = Time(id as i64 + 1);
        history.record(&"flood".into(), &job(&[id], 1), minutes(1), true, now);
        for change in history.take_changes() {
            match change {
                Change::PutRunHistory(run_history) => copy.put(run_history),
                Change::RemoveRunHistory(namespace, key) => copy.remove(&namespace, key),
                other => panic!("{other:?}"),
            }
        }
    }
    assert_eq!(history.run_histories().count(), MOST_RUN_HISTORIES);
    assert!(history.run_histories().all(|it| it.runs.len() <= MOST_RUNS));
    assert!(history.run_histories().eq(copy.run_histories()));
    assert_eq!(likely(&copy, &job(&[1], 1), 0), Some(5));
}
