//! What `learned` does with the runs of like jobs.

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use sluice_learner::History;

use super::*;

const HOUR: i64 = 3600;

fn like(key: u64, spec: JobSpec) -> JobSpec {
    let similarity_keys = vec![SimilarityKey {
        id: Fingerprint(key),
        label: "similarity_keys".into(),
    }];
    JobSpec {
        similarity_keys,
        ..spec
    }
}

impl Pool {
    /// Tells of two runs of this length.
    fn teach(&mut self, key: u64, seconds: i64) {
        let (mut history, spec) = (History::default(), like(key, open(pod(1), 1)));
        for _ in 0..2 {
            let ran = Duration::from_secs(seconds.unsigned_abs());
            history.record(&"default".into(), &spec, ran, true, self.now);
        }
        for change in history.take_changes() {
            self.scheduler.apply(change);
        }
    }

    fn promised(&self, id: i64) -> Option<i64> {
        let wait = Some(&self.waits[&id]).filter(|wait| wait.is_promised)?;
        Some(wait.start_by?.0 / 1000)
    }
}

/// Job 1 runs on one of two nodes, and job 2 waits for both. Similarity keys 7 runs for a minute.
fn behind(blocker: JobSpec) -> Pool {
    let mut pool = Pool::under(Backfill::Learned, nodes(&["a", "b"], 4));
    pool.teach(7, 60);
    assert_eq!(pool.run(1, blocker), "a");
    assert_eq!(pool.run(2, open(pod(4), 2)), "");
    pool
}

#[test]
fn a_job_that_should_end_in_time_borrows_where_the_time_is_only_expected() {
    let mut pool = behind(open(pod(4), 1));
    assert_eq!((pool.estimate(2), pool.promised(2)), (Some(HOUR), None));
    assert!(pool.waits[&2].start_by > pool.waits[&2].estimated_start);
    pool.teach(8, 2 * HOUR);
    assert_eq!(pool.run(3, like(8, open(pod(1), 1))), "");
    assert!(pool.why(3).ends_with("before this job is expected to end"));
    assert_eq!(pool.run(4, like(9, open(pod(1), 1))), "");
    assert!(pool.why(4).ends_with("or one like earlier runs"));
    assert_eq!(pool.run(5, like(7, open(pod(1), 1))), "b");
    assert_eq!(pool.run(6, like(7, limited(pod(1), 1, 86_400))), "b");
    assert_eq!(pool.estimate(2), Some(HOUR));
    assert_eq!(pool.at(60).end(1).end(5).end(6).plan(), [2]);
}

#[test]
fn only_a_limit_borrows_from_a_promise() {
    let mut pool = behind(limited(pod(4), 1, 600));
    assert_eq!(pool.promised(2), Some(600));
    assert_eq!(pool.run(3, like(7, open(pod(1), 1))), "");
    assert_eq!(pool.run(4, like(7, limited(pod(1), 1, 601))), "");
    assert_eq!(pool.run(5, limited(pod(1), 1, 600)), "b");
}

#[test]
fn a_promise_does_not_come_to_count_on_a_neighbour_without_a_limit() {
    let mut pool = Pool::under(Backfill::Learned, nodes(&["a"], 8));
    pool.teach(7, 60);
    pool.run(1, limited(pod(4), 1, 600));
    pool.run(2, like(7, open(pod(2), 1)));
    pool.run(3, limited(pod(6), 1, 600));
    assert_eq!(pool.promised(3), Some(600));
    assert_eq!(pool.run(4, limited(pod(2), 1, 9000)), "");
    assert_eq!(pool.at(600).end(1).plan(), [3]);
}

#[test]
fn a_waiting_job_gains_from_what_is_learned_meanwhile_in_any_queue() {
    let mut pool = behind(open(pod(4), 1));
    pool.define(queue("other", None, None));
    pool.put(3, of("other", like(9, open(pod(1), 1))));
    assert_eq!(pool.plan(), []);
    pool.teach(9, 60);
    assert_eq!(pool.plan(), [3]);
}

#[test]
fn a_running_job_is_planned_by_its_similarity_keys_even_if_they_are_told_of_after_it() {
    let mut pool = Pool::under(Backfill::Learned, nodes(&["a"], 4));
    let spec = like(7, open(pod(4), 1));
    pool.scheduler.apply(Change::PutJob(Demand {
        held: slots_on(&["a"], &spec),
        started_at: Some(Time(0)),
        wanted: Vec::new(),
        ..pool.demand(1, spec)
    }));
    pool.teach(7, 1000);
    pool.run(2, open(pod(4), 1));
    assert_eq!(pool.estimate(2), Some(1000));
    pool.at(1000).plan();
    assert_eq!(
        (pool.estimate(2), &*pool.preemptions),
        (Some(2000), &[][..])
    );
}

#[test]
fn a_distant_promise_has_slack_that_it_keeps_but_the_job_starts_when_it_fits() {
    let mut pool = Pool::under(Backfill::Learned, nodes(&["a", "b"], 4));
    pool.teach(7, HOUR);
    pool.run(1, limited(pod(4), 1, 3 * 3600));
    pool.run(2, like(7, open(pod(4), 2)));
    assert_eq!(pool.estimate(2), Some(3 * HOUR));
    assert_eq!(pool.promised(2), Some(7 * HOUR));
    assert_eq!(pool.run(3, limited(pod(1), 1, 7 * 3600)), "b");
    pool.at(HOUR).end(1).plan();
    assert_eq!(pool.promised(2), Some(7 * HOUR));
    assert_eq!(pool.at(2 * HOUR).end(3).plan(), [2]);
}

#[test]
fn a_short_job_passes_a_long_one_until_that_has_waited_a_day() {
    for (now, first) in [(23 * HOUR, 4), (24 * HOUR, 3)] {
        let mut pool = Pool::under(Backfill::Learned, nodes(&["a"], 1));
        pool.teach(7, 600);
        pool.teach(8, 10 * HOUR);
        pool.run(1, open(pod(1), 1));
        pool.run(2, open(pod(1), 1));
        pool.run(3, like(8, open(pod(1), 1)));
        pool.at(now).put(4, like(7, open(pod(1), 1)));
        assert_eq!(pool.end(1).end(2).plan(), [first]);
    }
}

#[test]
fn jobs_that_wait_for_quota_have_estimates_at_the_pace_of_their_limit() {
    let mut pool = Pool::under(Backfill::Learned, nodes(&["a"], 100));
    pool.define(queue("q", None, Some(2)));
    (0..203).for_each(|id| pool.put(id, of("q", limited(pod(1), 1, 100))));
    assert_eq!(pool.plan(), [0, 1]);
    let estimates = [2, 202].map(|id| pool.estimate(id));
    assert_eq!(estimates, [Some(100), Some(10_100)]);
}

/// Runs each job for its length, on a pool of four nodes of four CPUs.
struct World {
    pool: Pool,
    lengths: BTreeMap<i64, i64>,
    started: BTreeMap<i64, i64>,
    /// The earliest time that each job has been promised.
    promises: BTreeMap<i64, i64>,
}

impl World {
    fn new() -> Self {
        Self {
            pool: Pool::under(Backfill::Learned, nodes(&["a", "b", "c", "d"], 4)),
            lengths: BTreeMap::new(),
            started: BTreeMap::new(),
            promises: BTreeMap::new(),
        }
    }

    fn submit(&mut self, id: i64, spec: JobSpec, length: i64) {
        self.lengths.insert(id, length);
        self.pool.put(id, spec);
    }

    /// Plans now, and at every end and waking until `time`.
    fn run_until(&mut self, time: i64) {
        loop {
            let now = self.pool.now.0 / 1000;
            let started = self.pool.plan().into_iter();
            self.started.extend(started.map(|id| (id, now)));
            assert_eq!(self.pool.preemptions, []);
            for (&id, wait) in &self.pool.waits {
                assert!(wait.estimated_start.is_some() && wait.estimated_start <= wait.start_by);
                if let Some(promise) = self.pool.promised(id) {
                    let earliest = self.promises.entry(id).or_insert(promise);
                    *earliest = promise.min(*earliest);
                }
            }
            let ends = (self.started.iter()).map(|(&id, since)| (since + self.lengths[&id], id));
            let ends = Vec::from_iter(ends.filter(|&(end, _)| end > now));
            let wake = self.pool.wake_at.map(|at| (at.0 + 999) / 1000);
            let next = ends.iter().map(|it| it.0).chain(wake).fold(time, i64::min);
            self.pool.at(next);
            for (_, id) in ends.into_iter().filter(|&(end, _)| end == next) {
                self.pool.end(id);
            }
            if next == time {
                return;
            }
        }
    }
}

/// How long a gang waits behind work of half an hour, while jobs that were taught to take ten
/// seconds come every minute and take `length`. Each has the similarity key that `key` gives for
/// its number.
fn wait_among_cheats(length: i64, key: impl Fn(i64) -> u64) -> i64 {
    let mut world = World::new();
    world.submit(0, open(pod(4), 3), HOUR / 2);
    world.submit(1, open(pod(4), 4), 60);
    for id in 2..3000 {
        world.pool.teach(key(id), 10);
        world.submit(id, like(key(id), open(pod(1), 1)), length);
        world.run_until(60 * id);
        if let Some(&start) = world.started.get(&1) {
            assert!(world.started[&2] < start, "nobody borrowed");
            return start;
        }
    }
    panic!("the gang starved");
}

/// The seed is fixed. To search further, set `PROPTEST_CASES` and `PROPTEST_RNG_SEED`.
fn seeded() -> ProptestConfig {
    let mut config = ProptestConfig::default();
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config.failure_persistence = None;
    config
}

proptest! {
    #![proptest_config(ProptestConfig { cases: seeded().cases / 16, ..seeded() })]

    #[test]
    fn a_cheat_delays_a_gang_by_one_of_its_jobs_at_most(length in 100..2 * HOUR) {
        prop_assert!(wait_among_cheats(length, |_| 7) <= HOUR / 2 + length);
    }

    #[test]
    fn cheats_under_ever_new_names_delay_it_by_six_at_most(length in 100..HOUR) {
        prop_assert!(wait_among_cheats(length, i64::unsigned_abs) <= HOUR / 2 + 6 * length);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn however_wrong_forecasts_are_every_job_starts_and_promises_hold(
        taught in vec(1..3 * HOUR, 3),
        jobs in vec((0..HOUR, 1..=4_u64, 1..=4_u32, 0..4_u64, 1..4 * HOUR, 0..4_i64), 1..30),
    ) {
        let (mut world, mut now) = (World::new(), 0);
        (0..).zip(taught).for_each(|(key, seconds)| world.pool.teach(key, seconds));
        for (id, &(gap, cpus, pods, key, length, margin)) in (0..).zip(&jobs) {
            let spec = match margin {
                0 => open(pod(cpus), pods),
                _ => limited(pod(cpus), pods, (length * margin).unsigned_abs()),
            };
            world.submit(id, like(key, spec), length);
            now += gap + 1;
            world.run_until(now);
        }
        world.run_until(now + 30 * 4 * HOUR);
        prop_assert_eq!(world.started.len(), jobs.len());
        for (id, promise) in world.promises {
            prop_assert!(world.started[&id] <= promise, "job {id} was promised {promise}");
        }
    }
}

#[test]
fn a_promise_counts_on_limits_and_the_likely_start_on_what_like_jobs_did() {
    let mut pool = behind(like(7, limited(pod(4), 1, 3600)));
    assert_eq!((pool.estimate(2), pool.promised(2)), (Some(60), Some(HOUR)));
    assert_eq!(
        pool.scheduler.estimates_lapse_at(),
        Some(Time::from_seconds(60))
    );
    // Once it has outrun them all, only its limit is known.
    pool.at(61).plan();
    assert_eq!(
        (pool.estimate(2), pool.promised(2)),
        (Some(HOUR), Some(HOUR))
    );
}

#[test]
fn jobs_that_end_first_do_not_vouch_for_like_jobs_that_go_on() {
    let small = || like(7, open(pod(1), 1));
    let mut pool = Pool::under(Backfill::Learned, nodes(&["a", "b", "c"], 2));
    (0..6).for_each(|id| pool.put(id, small()));
    pool.plan();
    pool.run(99, open(pod(2), 3));
    for id in 0..5 {
        pool.at(id + 1).end(id).teach(7, 1);
        assert_eq!(pool.run(id + 6, small()), "");
    }
    assert!(pool.why(6).ends_with("with no end in sight"));
    assert_eq!(pool.end(5).plan(), [99]);
}

#[test]
fn borrowers_that_outrun_all_like_jobs_stop_more_from_borrowing_until_they_end() {
    let small = || like(7, open(pod(1), 1));
    let mut pool = behind(open(pod(4), 1));
    assert_eq!(pool.run(3, small()), "b");
    assert_eq!(pool.at(59).run(4, small()), "b");
    assert_eq!(pool.at(61).run(5, small()), "");
    assert_eq!(pool.end(3).plan(), [5]);
}
