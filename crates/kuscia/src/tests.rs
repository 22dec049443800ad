use std::{sync::Arc, time::Duration};

use serde_json::{Value, from_value, json};
use sluice_model::Time;
use sluice_workloads::pod_group::kuscia::{TASK_RESOURCE, TASK_RESOURCE_UID, TaskPhase};

use super::{
    decide::{Seen, decide, lapses, next_to_retry},
    group::{Group, Groups},
    objects::{GROUP_UID, Partners, Pod, Pods, Task, Tasks, stamp},
    status::{Phase, Topic, Truth},
    write::Write,
};

#[derive(Default)]
struct World {
    groups: Groups,
    tasks: Tasks,
    pods: Pods,
    partners: Partners,
    now: Time,
    /// Whether the controller dies after each write.
    crashes: bool,
}

fn party(domain: &str, group: &str) -> Value {
    json!({"domainID": domain, "pods": [{"name": group}]})
}

impl World {
    /// Of `alice` and `bob`, who each have a pod of its name. `changes` are by JSON pointer.
    fn add(&mut self, name: &str, changes: &[(&str, Value)]) {
        let mut group = json!({
            "metadata": {
                "name": name, "uid": name, "creationTimestamp": stamp(self.now), "labels": {}, "annotations": {},
            },
            "spec": {
                "initiator": "alice", "minReservedMembers": 2,
                "parties": [party("alice", name), party("bob", name)],
            },
        });
        for (pointer, value) in changes {
            let (parent, field) = pointer.rsplit_once('/').unwrap();
            group.pointer_mut(parent).unwrap()[field.replace("~1", "/")] = value.clone();
        }
        self.groups
            .insert(name.into(), Group::of(&from_value(group).unwrap()).into());
        for domain in ["alice", "bob"] {
            self.pods.entry((domain.into(), name.into())).or_default();
        }
        self.reconcile();
    }

    fn with(changes: &[(&str, Value)]) -> Self {
        let mut world = Self::default();
        world.add("g", changes);
        world
    }

    fn step(&mut self, name: &str) -> bool {
        let seen = Seen {
            tasks: &self.tasks,
            pods: Some(&self.pods),
            partners: &self.partners,
            has_turn: next_to_retry(&self.groups, &self.partners, self.now)
                .is_some_and(|it| it == name),
            now: self.now,
        };
        let mut writes = decide(&self.groups[name], &seen);
        writes.truncate(if self.crashes { 1 } else { usize::MAX });
        let has_written = !writes.is_empty();
        for write in writes {
            let group = Arc::make_mut(self.groups.get_mut(name).unwrap());
            match write {
                Write::Name(spec) => group.spec = spec,
                Write::Status(status) => group.status = status,
                Write::Create(id, mut task) => {
                    task["metadata"]["namespace"] = id.0.clone().into();
                    task["metadata"]["uid"] = format!("{}@{}", id.1, self.now.0).into();
                    self.tasks
                        .insert(id, Task::of(&from_value(task).unwrap()).into());
                }
                Write::Move(task, status) => {
                    self.tasks
                        .insert(task.id.clone(), Task { status, ..*task }.into());
                }
                Write::Link(id, patch) => {
                    let (pod, meta) = (self.pods.get_mut(&id).unwrap(), &patch["metadata"]);
                    pod.task = meta["annotations"][TASK_RESOURCE].as_str().map(Into::into);
                    pod.task_uid = meta["labels"][TASK_RESOURCE_UID].as_str().map(Into::into);
                }
            }
        }
        has_written
    }

    fn reconcile(&mut self) {
        let names: Vec<_> = self.groups.keys().cloned().collect();
        let has_settled = (0..100).any(|_| !names.iter().any(|name| self.step(name)));
        assert!(has_settled);
    }

    fn wait(&mut self, seconds: u64) {
        self.now = self.now + Duration::from_secs(seconds);
        self.reconcile();
    }

    fn put(&mut self, group: &str, domain: &str, phase: TaskPhase) {
        let mut tasks = self.tasks.values_mut();
        let task = tasks.find(|it| it.id.0 == domain && it.group.as_deref() == Some(group));
        let task = Arc::make_mut(task.unwrap());
        task.status = phase.enter(&task.status, "", &stamp(self.now));
    }

    fn set(&mut self, group: &str, domain: &str, phase: TaskPhase) {
        self.put(group, domain, phase);
        self.reconcile();
    }

    /// The group's phase and retries, and then its TaskResources' phases.
    fn state(&self, group: &str) -> String {
        let status = &self.groups[group].status;
        let own = self
            .tasks
            .values()
            .filter(|it| it.group.as_deref() == Some(group));
        let phases: Vec<_> = own.map(|it| it.phase()).collect();
        format!("{:?} {} {phases:?}", status.phase, status.retry_count)
    }

    fn reason(&self, topic: Topic, truth: Truth) -> &str {
        self.groups["g"].status.reason(topic, truth).unwrap()
    }
}

#[test]
fn a_group_with_no_timings_waits_releases_retries_and_binds_wherever_the_controller_dies() {
    for crashes in [false, true] {
        let mut w = World {
            crashes,
            ..World::default()
        };
        w.add("g", &[]);
        for (id, pod) in &w.pods {
            let task = &w.tasks[&(id.0.clone(), pod.task.clone().unwrap())];
            assert_eq!(pod.task_uid.as_ref(), Some(&task.uid));
            assert_eq!(task.id.1.strip_prefix("g-").unwrap().len(), 12);
        }
        w.wait(100);
        w.set("g", "alice", TaskPhase::Reserved);
        w.wait(30);
        assert_eq!(w.state("g"), "Reserving 0 [Reserved, Reserving]");
        w.wait(1);
        w.wait(30);
        assert_eq!(w.state("g"), "ReserveFailed 0 [Failed, Failed]");
        assert_eq!(
            w.reason(Topic::Reserved, Truth::False),
            "domain [bob] can not reserve resources for pods"
        );
        w.wait(1);
        assert_eq!(w.state("g"), "Reserving 1 [Reserving, Reserving]");
        w.set("g", "alice", TaskPhase::Reserved);
        w.set("g", "bob", TaskPhase::Reserved);
        assert_eq!(w.state("g"), "Reserved 1 [Schedulable, Schedulable]");
        assert!(w.groups["g"].is_settled());
    }
}

#[test]
fn nothing_undoes_the_decision_to_bind() {
    let mut w = World::with(&[("/spec/minReservedMembers", json!(1))]);
    w.put("g", "alice", TaskPhase::Reserved);
    w.step("g");
    assert_eq!(w.state("g"), "Reserved 0 [Reserved, Reserving]");
    w.put("g", "bob", TaskPhase::Failed);
    w.now = Time::from_seconds(1000);
    assert!(lapses(&w.groups, &w.tasks, &w.partners, w.now).is_empty());
    w.reconcile();
    assert_eq!(w.state("g"), "Reserved 0 [Schedulable, Schedulable]");
}

#[test]
fn a_party_that_keeps_losing_its_room_does_not_put_off_the_timeout() {
    let mut w = World::with(&[]);
    for phase in [
        TaskPhase::Reserved,
        TaskPhase::Reserving,
        TaskPhase::Reserved,
    ] {
        w.set("g", "alice", phase);
        w.wait(11);
    }
    assert_eq!(w.state("g"), "ReserveFailed 0 [Failed, Failed]");
}

#[test]
fn a_failed_party_ends_the_attempt_only_if_the_quorum_needs_it_and_bfia_has_no_other() {
    let bfia = (
        "/metadata/labels/kuscia.secretflow~1interconn-protocol-type",
        json!("bfia"),
    );
    for (change, expected) in [
        (
            ("/spec/minReservedMembers", json!(2)),
            "ReserveFailed 0 [Failed, Failed]",
        ),
        (
            ("/spec/minReservedMembers", json!(1)),
            "Reserving 0 [Reserving, Failed]",
        ),
        (bfia, "Failed 0 [Failed, Failed]"),
    ] {
        let mut w = World::with(&[change]);
        w.set("g", "bob", TaskPhase::Failed);
        assert_eq!(w.state("g"), expected);
    }
}

#[test]
fn the_lifetime_fails_every_party() {
    let mut w = World::with(&[]);
    w.wait(300);
    w.set("g", "bob", TaskPhase::Reserved);
    w.wait(1);
    assert_eq!(w.state("g"), "Failed 0 [Failed, Failed]");
    assert!(
        w.reason(Topic::Expired, Truth::True)
            .contains("300s ended: domain [alice]")
    );
}

#[test]
fn an_invalid_group_fails_by_its_field_and_makes_nothing() {
    for (pointer, value, field) in [
        ("/spec/initiator", json!(""), "spec.initiator"),
        ("/spec/parties", json!([]), "spec.parties must"),
        (
            "/spec/minReservedMembers",
            json!(3),
            "spec.minReservedMembers",
        ),
        ("/spec/lifecycleSeconds", json!(1e30), "spec cannot be read"),
        (
            "/spec/parties/1/domainID",
            json!("a/b"),
            "spec.parties[1].domainID",
        ),
        (
            "/spec/parties/1/domainID",
            json!("alice"),
            "spec.parties[1].pods",
        ),
        (
            "/spec/parties/0/taskResourceName",
            json!(".."),
            "spec.parties[0].taskResourceName",
        ),
        ("/spec/parties/0/pods", json!([]), "spec.parties[0].pods"),
        (
            "/spec/parties/0/pods",
            json!([{"name": "a?b"}]),
            "spec.parties[0].pods",
        ),
    ] {
        let w = World::with(&[(pointer, value)]);
        assert_eq!(w.state("g"), "Failed 0 []");
        assert!(
            w.reason(Topic::Validated, Truth::False).starts_with(field),
            "{field}"
        );
    }
}

#[test]
fn nothing_is_made_while_a_pod_is_missing_bound_or_anothers() {
    let bound = Pod {
        is_bound: true,
        ..Pod::default()
    };
    let taken = Pod {
        task: Some("other".into()),
        ..Pod::default()
    };
    for (pod, why) in [
        (None, "does not exist"),
        (Some(bound), "was bound"),
        (Some(taken), "another"),
    ] {
        let (mut w, id) = (World::default(), ("bob".to_owned(), "late".to_owned()));
        w.pods.extend(pod.map(|pod| (id.clone(), pod)));
        w.add("g", &[("/spec/parties/1/pods", json!([{"name": "late"}]))]);
        assert_eq!(w.state("g"), "Creating 0 []");
        assert!(w.reason(Topic::Created, Truth::False).contains(why));
        w.pods.insert(id, Pod::default());
        w.reconcile();
        assert_eq!(w.state("g"), "Reserving 0 [Reserving, Reserving]");
    }
}

fn stranger(domain: &str, name: &str, labels: Value) -> Arc<Task> {
    let task = json!({
        "metadata": {"namespace": domain, "name": name, "labels": labels},
        "status": TaskPhase::Reserved.enter(&Value::Null, "", &stamp(Time(0))),
    });
    Task::of(&from_value(task).unwrap()).into()
}

#[test]
fn a_task_resource_counts_only_if_the_group_lists_it_and_made_it() {
    let mut w = World::default();
    for task in [
        stranger("eve", "t", json!({GROUP_UID: "g"})),
        stranger("bob", "t", json!({})),
    ] {
        w.tasks.insert(task.id.clone(), task);
    }
    w.add("g", &[("/spec/parties/1/taskResourceName", json!("t"))]);
    assert!(
        w.reason(Topic::Created, Truth::False)
            .contains("bob/t is not this group's")
    );
    w.tasks.remove(&("bob".into(), "t".into()));
    w.reconcile();
    w.set("g", "alice", TaskPhase::Reserved);
    assert_eq!(w.state("g"), "Reserving 0 [Reserved, Reserving]");
    let lapsed = |seconds| {
        lapses(
            &w.groups,
            &w.tasks,
            &w.partners,
            Time::from_seconds(seconds),
        )
    };
    assert!(lapsed(30).is_empty());
    assert!(matches!(lapsed(31)[..], [(task, _)] if task.id.0 == "eve"));
}

#[test]
fn a_deleted_task_resource_is_made_again_and_its_pods_linked_to_it() {
    let mut w = World::with(&[]);
    let (id, old) = w.tasks.pop_last().unwrap();
    w.wait(1);
    assert_ne!(w.tasks[&id].uid, old.uid);
    assert_eq!(
        w.pods[&("bob".into(), "g".into())].task_uid.as_ref(),
        Some(&w.tasks[&id].uid)
    );
}

#[test]
fn a_pod_whose_link_had_not_landed_when_the_quorum_held_is_linked_after() {
    let mut w = World::with(&[("/spec/minReservedMembers", json!(1))]);
    let late = ("bob".into(), "g".into());
    let linked = w.pods.insert(late.clone(), Default::default()).unwrap();
    w.set("g", "alice", TaskPhase::Reserved);
    assert_eq!(w.state("g"), "Reserved 0 [Schedulable, Schedulable]");
    assert!(linked.task.is_some() && w.pods[&late].task == linked.task);
}

#[test]
fn a_group_with_a_remote_initiator_is_not_judged_here_and_no_party_speaks_for_another() {
    let remote = [
        ("/spec/initiator", json!("carol")),
        ("/spec/outOfControlledParties", json!([party("carol", "g")])),
    ];
    let mut w = World::with(&remote);
    w.set("g", "alice", TaskPhase::Reserved);
    w.set("g", "bob", TaskPhase::Reserved);
    assert_eq!(w.state("g"), "Reserving 0 [Reserved, Reserved]");
    assert_eq!(
        lapses(&w.groups, &w.tasks, &w.partners, Time::from_seconds(31)).len(),
        2
    );
    w.set("g", "alice", TaskPhase::Schedulable);
    assert_eq!(w.state("g"), "Reserving 0 [Schedulable, Reserved]");
    w.set("g", "bob", TaskPhase::Schedulable);
    assert_eq!(w.groups["g"].status.phase, Phase::Reserved);
}

#[test]
fn groups_retry_one_at_a_time_longest_waiting_first_and_an_idle_one_loses_the_turn() {
    let mut w = World::default();
    for name in ["c", "b", "a"] {
        w.add(name, &[]);
        w.set(name, "bob", TaskPhase::Failed);
        w.wait(1);
    }
    let trying = |w: &World| {
        let trying = w
            .groups
            .values()
            .filter(|it| it.status.phase == Phase::Reserving);
        trying.map(|it| it.name.as_str()).collect::<String>()
    };
    w.wait(40);
    w.wait(20);
    w.set("c", "alice", TaskPhase::Reserved);
    w.wait(30);
    assert_eq!(trying(&w), "c");
    w.wait(1);
    w.wait(30);
    assert_eq!(trying(&w), "b");
    w.wait(1);
    assert_eq!(trying(&w), "ab");
    assert_eq!(w.state("c"), "ReserveFailed 1 [Failed, Failed]");
}
