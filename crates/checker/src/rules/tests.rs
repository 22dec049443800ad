//! The checker passes sound histories, and catches each kind of violation.

use super::{Breach::*, *};
use crate::{Event, JobRecord, SlotRecord, Tenant};

/// A history in the writing, with the nodes `a` and `b` of 4 CPUs.
struct Story(History);

impl Story {
    /// The database says that each work succeeded, and had slots on both nodes.
    fn of(work: &[Work]) -> Self {
        let mut story = Self(History::default());
        for node in ["a", "b"] {
            story.node(node, false);
            story.0.slots.extend(work.iter().map(|it| SlotRecord {
                work: it.name.clone(),
                node: node.into(),
                is_released: true,
                ..SlotRecord::default()
            }));
        }
        story.0.jobs.extend(work.iter().map(|it| JobRecord {
            name: it.name.clone(),
            state: "succeeded".into(),
            closed: true,
            ..JobRecord::default()
        }));
        story.0.work = work.to_vec();
        story
    }

    fn add(&mut self, object: Object, is_gone: bool) -> &mut Self {
        let event = Event {
            seen_at: jiff::Timestamp::UNIX_EPOCH,
            object,
            is_gone,
        };
        self.0.events.insert(self.0.events.len() as u64, event);
        self
    }

    fn node(&mut self, name: &str, is_gone: bool) -> &mut Self {
        let name = name.into();
        self.add(Object::Node { name, cpus: 4 }, is_gone)
    }

    /// A pod's name begins with the one letter of its work's.
    fn pods(&mut self, names: &[&str], change: impl Fn(&mut Pod)) -> &mut Self {
        for &name in names {
            let mut events = self.0.events.values().rev();
            let last = events.find_map(|event| match &event.object {
                Object::Pod(pod) if pod.name == name => Some(pod.clone()),
                _ => None,
            });
            let mut pod = last.unwrap_or_else(|| Pod {
                name: name.into(),
                uid: name.into(),
                work: name[..1].into(),
                ..Pod::default()
            });
            change(&mut pod);
            self.add(Object::Pod(pod), false);
        }
        self
    }

    fn make(&mut self, names: &[&str]) -> &mut Self {
        self.pods(names, |_| ())
    }

    fn bind(&mut self, names: &[&str], node: &str) -> &mut Self {
        self.pods(names, |pod| pod.node = Some(node.into()))
    }

    fn succeed(&mut self, names: &[&str]) -> &mut Self {
        self.pods(names, |pod| pod.phase = Phase::Succeeded)
    }

    fn fail(&mut self, names: &[&str]) -> &mut Self {
        self.pods(names, |pod| pod.phase = Phase::Failed)
    }

    fn run(&mut self, names: &[&str], node: &str) -> &mut Self {
        self.make(names).bind(names, node).succeed(names)
    }

    fn but(&mut self, change: impl FnOnce(&mut History)) -> &mut Self {
        change(&mut self.0);
        self
    }

    #[track_caller]
    fn has(&self, expected: &[Breach]) {
        let found = check(&self.0);
        let kinds = BTreeSet::from_iter(found.iter().map(|it| it.0));
        assert_eq!(Vec::from_iter(kinds), expected, "{found:#?}");
    }
}

fn job(name: &str, pods: u32, cpus: u32) -> Work {
    Work::job(name, Tenant::Unlimited, pods, cpus)
}

fn sound() -> Story {
    let mut story = Story::of(&[job("x", 2, 2)]);
    story.run(&["x0", "x1"], "a").has(&[]);
    story
}

#[test]
fn work_with_no_record_an_invented_success_or_a_needless_failure_is_lost() {
    sound().but(|it| it.jobs.clear()).has(&[Lost]);
    sound().fail(&["x1"]).has(&[Lost]);
    let failed = |it: &mut History| it.jobs[0].state = "failed".into();
    for (form, by_grpc, after_node_loss) in [
        (Form::Pod, false, &[][..]),
        (Form::Pod, true, &[Lost]),
        (Form::Job, false, &[Lost]),
    ] {
        let mut work = job("x", 1, 1);
        (work.form, work.by_grpc) = (form, by_grpc);
        let mut story = Story::of(&[work]);
        story.bind(&["x0"], "a").fail(&["x0"]).but(failed);
        story.has(&[Lost]);
        story.node("a", true).has(after_node_loss);
    }
}

#[test]
fn only_submitted_work_may_fail_for_a_policys_refusal() {
    let mut story = Story::of(&[job("x", 1, 1)]);
    story.0.jobs[0].state = "failed".into();
    story.0.jobs[0].reason = Some("PodsRefused: refused by the fault test".into());
    story.has(&[Lost]);
    story.but(|it| it.work[0].by_grpc = true).has(&[]);
    story.but(|it| it.jobs[0].reason = None).has(&[Lost]);
}

#[test]
fn a_second_record_a_second_copy_or_a_run_after_success_is_running_twice() {
    let twin = |it: &mut History| it.jobs.push(it.jobs[0].clone());
    sound().but(twin).has(&[RunTwice]);
    sound().run(&["x2"], "a").has(&[RunTwice]);
    let mut story = Story::of(&[job("x", 1, 1)]);
    story.bind(&["x0"], "a").run(&["x1"], "b").fail(&["x0"]);
    story.has(&[RunTwice]);
}

#[test]
fn a_success_is_void_only_if_its_suspended_job_deleted_it_uncounted() {
    for (is_suspended, is_deleted, expected) in [
        (true, true, &[][..]),
        (true, false, &[RunTwice]),
        (false, true, &[RunTwice]),
    ] {
        let owner = |is_suspended| {
            let work = "x".into();
            Object::Job(Job {
                work,
                is_suspended,
                ..Job::default()
            })
        };
        let tracking = "batch.kubernetes.io/job-tracking";
        let mut story = Story::of(&[job("x", 1, 1)]);
        story.pods(&["x0"], |pod| pod.finalizers.push(tracking.into()));
        story.bind(&["x0"], "a").add(owner(is_suspended), false);
        story
            .succeed(&["x0"])
            .pods(&["x0"], |pod| pod.finalizers.clear());
        story.pods(&["x0"], |pod| pod.is_deleting = is_deleted);
        story
            .add(owner(false), false)
            .run(&["x1"], "a")
            .has(expected);
    }
}

#[test]
fn a_container_on_slurm_runs_once_and_only_with_its_id_committed() {
    let mut story = sound();
    story.but(|it| it.work[0].on_slurm = true).has(&[Lost]);
    let runs = |it: &mut History| it.slurm_runs.extend(["x0".into(), "x1".into()]);
    story.but(runs).has(&[Uncommitted]);
    for (slot, pod) in story.0.slots.iter_mut().zip(["x0", "x1"]) {
        (slot.pod_uid, slot.slurm_id) = (Some(pod.into()), Some(7));
    }
    story.has(&[]);
    story.but(runs).has(&[RunTwice]);
}

#[test]
fn a_node_is_overbooked_even_by_a_pod_that_is_being_deleted() {
    let work = [job("x", 1, 3), job("y", 1, 2)];
    let mut story = Story::of(&work);
    story.run(&["x0"], "a").run(&["y0"], "a").has(&[]);
    let mut story = Story::of(&work);
    story.bind(&["x0"], "a");
    story.pods(&["x0"], |pod| pod.is_deleting = true);
    story.run(&["y0"], "a").succeed(&["x0"]).has(&[Overbooked]);
}

#[test]
fn a_quota_counts_every_node_but_one_that_was_removed() {
    let work = ["x", "y"].map(|name| Work::job(name, Tenant::Small, 1, 3));
    for (is_removed, expected) in [(false, &[OverQuota][..]), (true, &[])] {
        let mut story = Story::of(&work);
        story.bind(&["x0"], "a").node("a", is_removed);
        story.run(&["y0"], "b").succeed(&["x0"]).has(expected);
    }
}

#[test]
fn a_gang_that_is_bound_early_or_left_half_bound_is_part_started() {
    let mut story = Story::of(&[job("x", 2, 1)]);
    story.run(&["x0"], "a").run(&["x1"], "a");
    story.has(&[PartStarted]);
    let mut story = Story::of(&[job("x", 2, 1)]);
    story.make(&["x0", "x1"]).bind(&["x0"], "a");
    story.0.jobs[0].state = "assumed".into();
    story.has(&[PartStarted, Leaked, Unfinished]);
}

#[test]
fn a_bind_needs_an_assignment() {
    let elsewhere = |it: &mut History| it.slots.retain(|slot| slot.node != "a");
    sound().but(elsewhere).has(&[Uncommitted]);
}

#[test]
fn whatever_is_still_held_at_the_end_has_leaked() {
    let leaks: [fn(&mut History); 4] = [
        |it| it.slots[0].is_released = false,
        |it| it.jobs[0].closed = false,
        |it| it.charged_queues.push("small".into()),
        |it| it.left_in_slurm.push("17".into()),
    ];
    for leak in leaks {
        sound().but(leak).has(&[Leaked]);
    }
    let finalizers = vec!["sluice.dev/result".to_owned()];
    let held = |pod: &mut Pod| pod.finalizers.clone_from(&finalizers);
    sound().pods(&["x0"], held).has(&[Leaked]);
    sound().make(&["x2"]).has(&[Leaked]);
    let job = Job {
        finalizers,
        ..Job::default()
    };
    sound().add(Object::Job(job), false).has(&[Leaked]);
    for (is_complete, breaches) in [(false, &[Leaked][..]), (true, &[])] {
        let job = Job {
            is_suspended: true,
            is_complete,
            ..Job::default()
        };
        sound().add(Object::Job(job), false).has(breaches);
    }
}

#[test]
fn a_job_that_still_waits_is_unfinished() {
    let mut story = Story::of(&[job("x", 1, 1)]);
    story.0.jobs[0].state = "pending".into();
    story.has(&[Unfinished]);
}

#[test]
fn a_bystander_may_wait_for_a_fault_but_not_long_after_it() {
    let span = |start, end| Duration::from_secs(start)..Duration::from_secs(end);
    for (fault, breaches) in [
        (span(5, 20), &[][..]),
        (span(0, 9), &[Stalled]),
        (span(41, 60), &[Stalled]),
    ] {
        let mut story = Story::of(&[]);
        (story.0.bystander_waits, story.0.faults) = (vec![span(1, 40)], vec![fault]);
        story.has(breaches);
    }
}

#[test]
fn every_node_has_its_daemon_and_room_for_it() {
    let story = |cpus, daemon_nodes: &[&str]| {
        let mut story = Story::of(&[job("x", 1, cpus)]);
        story.0.daemon_cpus = 1;
        story.0.daemon_nodes = daemon_nodes.iter().map(|&it| it.into()).collect();
        story.pods(&["x0"], |pod| pod.node = Some("a".into()));
        story.pods(&["x0"], |pod| pod.phase = Phase::Succeeded);
        story
    };
    story(3, &["a", "b"]).has(&[]);
    story(4, &["a", "b"]).has(&[Overbooked]);
    story(3, &["a"]).has(&[Stalled]);
}
