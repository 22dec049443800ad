use serde_json::{Value, json};
use sluice_model::{JobId, Launch, PodRef, SlurmId, WorkloadKind};
use sluice_proto::internal::{
    LaunchEnding, LaunchPod, LaunchState, Partition, PodState, PodStatePhase,
};

use super::*;
use crate::nodes;

/// One pod, `p`, bound to the node of the pool `slurm`. Writes of its status succeed.
struct Rig {
    ledger: Ledger,
    pod: Pod,
    now: Instant,
}

fn cluster() -> SlurmCluster {
    let partition = Partition {
        pool: "slurm".into(),
        ..Partition::default()
    };
    SlurmCluster {
        answering: true,
        partitions_known: true,
        partitions: vec![partition],
        ..SlurmCluster::default()
    }
}

fn launch(state: LaunchState, id: u32) -> internal::Launch {
    let pod = LaunchPod {
        uid: "p".into(),
        ..LaunchPod::default()
    };
    internal::Launch {
        name: "l".into(),
        slurm_id: Some(id),
        state: state.into(),
        pods: vec![pod],
        ..internal::Launch::default()
    }
}

fn ended(ending: LaunchEnding) -> internal::Launch {
    let mut launch = launch(LaunchState::Ended, 7);
    let pod = &mut launch.pods[0];
    pod.node = "n1".into();
    pod.set_ending(ending);
    pod.state
        .insert(PodState::default())
        .set_phase(PodStatePhase::Failed);
    launch
}

impl Rig {
    fn new(annotations: &Value) -> Self {
        let pod: Pod = serde_json::from_value(json!({
            "metadata": {"uid": "p", "namespace": "ns", "resourceVersion": "1", "annotations": annotations},
            "spec": {"schedulerName": "sluice", "nodeName": "sluice-slurm", "containers": [{"name": "c"}]},
            "status": {"conditions": [{"type": "PodScheduled", "status": "True"}]},
        }))
        .unwrap();
        let mut ledger = Ledger::default();
        let node = nodes::manifest(&cluster().partitions[0], &Settings::default());
        ledger.take_in(Feed::Node(Seen::All(vec![
            serde_json::from_value(node).unwrap(),
        ])));
        ledger.take_in(Feed::Pod(
            "sluice-slurm".into(),
            Seen::All(vec![pod.clone()]),
        ));
        let now = Instant::now();
        Self { ledger, pod, now }
    }

    fn order(&mut self, id: Option<u32>) -> Vec<&'static str> {
        let (uid, name) = ("p".into(), "p".into());
        self.ledger.receive(SlurmOrder {
            key: WorkloadKey {
                kind: WorkloadKind::Pod,
                namespace: "ns".into(),
                id: "p".into(),
            },
            launches: vec![Launch {
                name: "l".into(),
                pods: [(0, PodRef { uid, name })].into(),
                limit: None,
                priority: 0,
                job: JobId(1),
                slurm_id: id.map(SlurmId),
            }],
            expired: Vec::new(),
            requires_topology: false,
            trace: None,
        });
        self.run_steps()
    }

    fn bridge_has(&mut self, launch: Option<internal::Launch>) -> Vec<&'static str> {
        self.ledger.take_in(Feed::Snapshot(vec![WatchResponse {
            cluster: Some(cluster()),
            launches: Vec::from_iter(launch),
            ..WatchResponse::default()
        }]));
        self.run_steps()
    }

    fn run_steps(&mut self) -> Vec<&'static str> {
        self.now += Duration::from_secs(1);
        let mut taken = Vec::new();
        while let Some((target, step)) = self.ledger.start_next(self.now) {
            let (word, outcome) = match step {
                Step::Submit(..) => ("submit", Outcome::Done),
                Step::Release(name, id) => ("release", Outcome::Released(name, id)),
                Step::Acknowledge(_) => ("acknowledge", Outcome::Done),
                Step::Report(pod, update) => {
                    let next = version(&pod).unwrap() + 1;
                    self.pod.metadata.resource_version = Some(next.to_string());
                    self.pod.metadata.annotations = Some(update.annotations);
                    self.pod.status = Some(update.status);
                    ("report", Outcome::Written(self.pod.clone().into()))
                }
                other => panic!("{other:?}"),
            };
            taken.push(word);
            self.ledger.finish(target, outcome, self.now);
        }
        taken
    }

    fn told(&self) -> String {
        let status = self.pod.status.clone().unwrap();
        format!("{} {}", status.phase.unwrap(), status.reason.unwrap())
    }
}

#[test]
fn only_the_committed_job_is_released_and_results_are_written_before_they_are_acknowledged() {
    let mut rig = Rig::new(&json!({}));
    assert!(rig.order(None).is_empty());
    assert_eq!(rig.bridge_has(None), ["submit"]);
    assert_eq!(
        rig.bridge_has(Some(launch(LaunchState::Held, 7))),
        ["report"]
    );
    assert!(rig.order(Some(6)).is_empty());
    assert_eq!(rig.order(Some(7)), ["release"]);
    let steps = rig.bridge_has(Some(ended(LaunchEnding::Cancelled)));
    assert_eq!(steps, ["report", "acknowledge"]);
    let progress = sluice_workloads::slurm_progress(rig.pod.status.as_ref().unwrap());
    assert_eq!(progress.unwrap().node, Some("n1".into()));
}

#[test]
fn a_submitted_pod_outlasts_a_silent_bridge_but_is_never_submitted_again() {
    let mut rig = Rig::new(&json!({}));
    rig.bridge_has(Some(launch(LaunchState::Held, 7)));
    rig.ledger.take_in(Feed::BridgeLost("it is gone".into()));
    assert!(rig.order(None).is_empty());
    assert_eq!(rig.bridge_has(None), ["report"]);
    assert_eq!(rig.told(), "Failed OutcomeUnknown");
}

#[test]
fn forged_annotations_change_nothing() {
    let mut rig = Rig::new(&json!({"sluice.dev/slurm-job-id": "7", "sluice.dev/slurm-node": "n1"}));
    rig.order(None);
    assert_eq!(rig.bridge_has(None), ["submit"]);
}

#[test]
fn each_ending_has_its_reason() {
    for (ending, reason) in [
        (LaunchEnding::TimeLimit, "DeadlineExceeded"),
        (LaunchEnding::NodeFailure, "NodeLost"),
        (LaunchEnding::OutOfMemory, "OutOfMemory"),
        (LaunchEnding::Preempted, "SlurmEnded"),
        (LaunchEnding::Stopped, "SlurmEnded"),
        (LaunchEnding::Unsatisfiable, "SlurmRefused"),
        (LaunchEnding::Lost, "OutcomeUnknown"),
    ] {
        let mut rig = Rig::new(&json!({}));
        rig.bridge_has(Some(ended(ending)));
        assert_eq!(rig.told(), format!("Failed {reason}"));
    }
}

#[test]
fn an_order_that_comes_before_the_partitions_are_known_is_submitted_when_they_are() {
    let mut rig = Rig::new(&json!({}));
    let nothing_yet = vec![WatchResponse::default()];
    rig.ledger.take_in(Feed::Snapshot(nothing_yet));
    assert!(rig.order(None).is_empty());
    rig.ledger.take_in(Feed::Change(WatchResponse {
        cluster: Some(cluster()),
        ..WatchResponse::default()
    }));
    assert_eq!(rig.run_steps(), ["submit"]);
}

#[test]
fn news_that_a_pod_is_still_pending_is_written_only_if_it_lasts() {
    let mut rig = Rig::new(&json!({}));
    let unsubmitted = internal::Launch {
        slurm_id: None,
        ..launch(LaunchState::Submitting, 0)
    };
    assert!(rig.bridge_has(Some(unsubmitted)).is_empty());
    assert_eq!(
        rig.bridge_has(Some(launch(LaunchState::Held, 7))),
        ["report"]
    );
    let mut pending = launch(LaunchState::Pending, 7);
    pending.message = "Waiting in Slurm for nodes to become free".into();
    assert!(rig.bridge_has(Some(pending)).is_empty());
    assert!(rig.run_steps().is_empty());
    assert_eq!(rig.run_steps(), ["report"]);
}

#[test]
fn a_paused_pod_says_why_and_stays_paused_while_the_bridge_is_away() {
    for (full, told) in [(false, "Pending SlurmPaused"), (true, "Pending SlurmFull")] {
        let mut rig = Rig::new(&json!({}));
        let paused = internal::Launch {
            slurm_id: None,
            paused: true,
            full,
            ..launch(LaunchState::Submitting, 0)
        };
        rig.bridge_has(Some(paused));
        assert_eq!(rig.run_steps(), ["report"]);
        rig.ledger.take_in(Feed::BridgeLost("it is gone".into()));
        assert!(rig.run_steps().is_empty());
        assert_eq!(rig.told(), told);
    }
}
