//! What is learned from attempts, and the rough times of jobs that no matcher sees.

use std::time::Duration;

use super::*;
use crate::job::Overrides;

impl Rig {
    fn submit_etl(&mut self, name: &str) {
        let mut report = report(WorkloadKind::Suspendable, name, 1);
        Arc::make_mut(&mut report.spec).similarity_keys =
            sluice_learner::similarity_keys("etl", None, "");
        self.put(report);
        self.turn();
    }

    fn run_etl(&mut self, name: &str, seconds: i64) {
        self.submit_etl(name);
        self.plan();
        self.start(name);
        self.pass(seconds);
    }

    fn end_job(&mut self, name: &str, ending: Ending) {
        let mut report = self.workload(name);
        (report.ending, report.members) = (Some(ending), Vec::new());
        Arc::make_mut(&mut report.spec).roles.clear();
        self.put(report);
        self.turn();
    }

    /// The seconds of each run that is remembered, and whether it is complete.
    fn runs(&self) -> Vec<(u64, bool)> {
        let run_histories = self.cluster.learning.snapshot(|_| true);
        let Some(Change::PutRunHistory(run_history)) = run_histories.first() else {
            return Vec::new();
        };
        assert_eq!(
            run_histories.len(),
            2,
            "every run has the shape that was placed"
        );
        let runs = run_history.runs.iter();
        runs.map(|it| (it.ran.as_secs(), it.is_complete)).collect()
    }

    fn expected(&self, name: &str) -> Option<u64> {
        let expected = self.job(name).record.status.expected.as_ref();
        expected.map(|it| it.runtime.as_secs())
    }
}

#[test]
fn only_a_first_run_that_ends_by_itself_is_complete() {
    let mut rig = Rig::new();
    rig.run_etl("whole", 60);
    rig.end_job("whole", Ending::Succeeded);
    rig.run_etl("deleted", 70);
    rig.end_job("deleted", Ending::Deleted);
    rig.run_etl("resumed", 80);
    let record = &rig.job("resumed").record;
    let requeue = Overrides {
        requeue: Some(record.status.attempt),
        ..Overrides::default()
    };
    rig.cluster.set_overrides(record.id, requeue);
    rig.turn();
    rig.obey(rig.workload("resumed"), 0);
    rig.turn();
    rig.plan();
    rig.start("resumed");
    rig.pass(5);
    rig.end_job("resumed", Ending::Succeeded);
    assert_eq!(rig.runs(), [(60, true), (70, false), (80, false)]);
}

#[test]
fn a_run_that_ended_while_nobody_led_teaches_nothing() {
    let mut rig = Rig::new();
    rig.run_etl("unseen", 60);
    rig.now.0 += 3_600_000;
    rig.restart();
    rig.end_job("unseen", Ending::Succeeded);
    assert_eq!(rig.runs(), []);
}

#[test]
fn an_expected_runtime_comes_with_the_history_and_goes_once_it_is_outrun() {
    let mut rig = Rig::new();
    rig.run_etl("a", 0);
    rig.run_etl("b", 60);
    rig.submit_etl("early");
    rig.end_job("a", Ending::Succeeded);
    rig.end_job("b", Ending::Succeeded);
    assert_eq!(rig.expected("early"), None);
    rig.cluster.review_runtimes(rig.now);
    assert_eq!(rig.expected("early"), Some(60));

    let changes = rig.cluster.share_run_histories();
    assert_eq!(
        (changes.len(), rig.cluster.take_changes(&pool())),
        (2, changes)
    );
    rig.plan();
    rig.start("early");
    rig.pass(100);
    rig.cluster.review_runtimes(rig.now);
    assert_eq!(rig.expected("early"), None);
}

#[test]
fn parked_jobs_are_expected_to_start_as_their_namespaces_work_ends() {
    let mut rig = Rig::new();
    let ten_minutes = sluice_model::Lifetime::Limited(Duration::from_mins(10));
    rig.leave_pods(1);
    rig.submit_jobs(4, |_, spec| spec.lifetime = ten_minutes);
    rig.plan();
    rig.leave_pods(0);
    rig.start("j0");
    let lines = rig.cluster.lines(rig.now);
    let line = lines[&rig.job("j3").record.status.line.unwrap()];
    let minutes = [line.first.0, line.last.0].map(|start| start.0 / 60_000);
    assert_eq!(minutes, [10, 30]);
}

#[test]
fn jobs_behind_a_window_follow_at_its_pace_however_long_its_first_must_wait() {
    let ten_minutes = sluice_model::Lifetime::Limited(Duration::from_mins(10));
    // The minutes at which the window's two jobs start, and the minute for the last of six.
    for (window, last) in [([600, 610], 650), ([600, 600], 620)] {
        let mut rig = Rig::new();
        rig.submit_jobs(6, |_, spec| spec.lifetime = ten_minutes);
        let waits = (1..).zip(window).map(|(id, minutes)| Wait {
            job: JobId(id),
            reason: Reason::new(ReasonCode::Resources, "full"),
            estimated_start: Some(Time::from_seconds(minutes * 60)),
            start_by: Some(Time::from_seconds(minutes * 60)),
            is_promised: false,
            promise: None,
        });
        let proposals = Proposals {
            waits: waits.collect(),
            ..Proposals::default()
        };
        rig.cluster.accept(&pool(), proposals, rig.now);
        rig.turn();
        let line = rig.cluster.lines(rig.now)[&rig.job("j5").record.status.line.unwrap()];
        assert_eq!(line.last.0, Time::from_seconds(last * 60));
    }
}
