//! The life of a pod once it is bound: its kubelet, its program, and the collector of pods whose
//! node has gone.
//!
//! As with MPI, no pod of a gang gets anywhere until all are running. So a gang that is left
//! part-started stays so for ever, where the checker finds it.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateTerminated, ContainerStatus, Node, Pod, PodCondition,
};
use kube::ResourceExt;
use sluice_checker::WORK_LABEL;
use tokio::time::sleep;

use super::{
    Kubernetes,
    kinds::{has_ended, is_deleting, node_of, phase},
};

/// The annotations that script a pod. The first two mean what they do in `sluice up`.
pub const SECONDS: &str = "sluice.dev/simulate-seconds";
pub const EXIT_CODE: &str = "sluice.dev/simulate-exit-code";
/// How many pods of its work must be running before its seconds begin to count.
pub const PEERS: &str = "simulated/peers";
/// How many seconds it takes to stop when told to. Without this, the seed decides.
pub const STOP_SECONDS: &str = "simulated/stop-seconds";

/// How long Kubernetes leaves the pods of a node that has gone.
const QUARANTINE: Duration = Duration::from_secs(40);
/// What a container that does not catch SIGTERM exits with.
const TERMINATED: i32 = 143;

pub(super) struct Kubelet {
    kubernetes: Kubernetes,
    pod: Arc<Pod>,
}

impl Kubelet {
    pub(super) async fn run(kubernetes: Kubernetes, pod: Arc<Pod>) {
        kubernetes.bound.lock().push(pod.clone());
        let this = Self { kubernetes, pod };
        let node = (
            String::new(),
            node_of(&this.pod).unwrap_or_default().to_owned(),
        );
        let api = &this.kubernetes.api;
        tokio::select! {
            biased;
            () = this.until(|_| api.get::<Node>(&node).is_err()) => this.collect().await,
            () = this.tend() => {}
        }
    }

    /// Also returns once the pod has gone.
    async fn until(&self, test: impl Fn(&Pod) -> bool) {
        let api = &self.kubernetes.api;
        while api.refresh(&*self.pod).is_some_and(|pod| !test(&pod)) {
            api.changed().await;
        }
    }

    fn setting<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        self.pod.annotations().get(key)?.parse().ok()
    }

    async fn tend(&self) {
        let exit_code = tokio::select! {
            biased;
            () = self.stop() => TERMINATED,
            exit_code = self.work() => exit_code,
        };
        self.end(exit_code);
        self.until(is_deleting).await;
        self.kubernetes.network.delay().await;
        self.kubernetes.api.remove(&*self.pod, Some(0));
    }

    /// Returns once it has been told to stop, and has taken its time over that.
    async fn stop(&self) {
        self.until(is_deleting).await;
        let dice = &self.kubernetes.dice;
        let takes = match self.setting(STOP_SECONDS) {
            Some(seconds) => Duration::from_secs(seconds),
            None => dice.millis(0..dice.pick(&[5, 50, 3000])),
        };
        let began = tokio::time::Instant::now();
        while let Some(pod) = self.kubernetes.api.refresh(&*self.pod) {
            let grace = pod.metadata.deletion_grace_period_seconds.unwrap_or(0);
            let end = began + takes.min(Duration::from_secs(grace.unsigned_abs()));
            if tokio::time::timeout_at(end, self.kubernetes.api.changed())
                .await
                .is_err()
            {
                break;
            }
        }
    }

    async fn work(&self) -> i32 {
        let api = &self.kubernetes.api;
        sleep(self.kubernetes.dice.millis(1..200)).await;
        if api.refresh(&*self.pod).is_none_or(|it| is_deleting(&*it)) {
            return TERMINATED;
        }
        api.edit(&*self.pod, |pod| {
            let status = pod.status.get_or_insert_default();
            (status.phase, status.start_time) =
                (Some("Running".into()), Some(self.kubernetes.clock.stamp()));
        });
        let peers = self.setting(PEERS).unwrap_or(0);
        while self.company() < peers {
            api.changed().await;
        }
        match self.setting(SECONDS) {
            Some(seconds) => sleep(Duration::from_secs_f64(seconds)).await,
            None => std::future::pending().await,
        }
        // A program that has been told to stop does no more work.
        if api.refresh(&*self.pod).is_some_and(|it| is_deleting(&*it)) {
            std::future::pending::<()>().await;
        }
        self.setting(EXIT_CODE).unwrap_or(0)
    }

    /// Only a Job replaces a pod that it has lost. Other gangs go on without it, once it has been bound.
    fn company(&self) -> usize {
        let marks = |pod: &Pod| {
            (
                pod.labels().get(WORK_LABEL).cloned(),
                pod.annotations().get("sluice.dev/ticket").cloned(),
            )
        };
        let is_of_a_job = !self.pod.owner_references().is_empty();
        let is_present = |peer: &Pod| match phase(peer) {
            "Running" => !is_deleting(peer),
            phase => phase == "Succeeded",
        };
        let ours = marks(&self.pod);
        let bound = self.kubernetes.bound.lock();
        let peers = bound.iter().filter(|it| marks(it) == ours);
        match is_of_a_job {
            true => peers
                .filter(|it| {
                    is_present(
                        &self
                            .kubernetes
                            .api
                            .refresh(&***it)
                            .unwrap_or_else(|| Arc::clone(it)),
                    )
                })
                .count(),
            false => peers.count(),
        }
    }

    fn end(&self, exit_code: i32) {
        let terminated = ContainerStateTerminated {
            exit_code,
            finished_at: Some(self.kubernetes.clock.stamp()),
            ..ContainerStateTerminated::default()
        };
        let container = ContainerStatus {
            name: "main".into(),
            state: Some(ContainerState {
                terminated: Some(terminated),
                ..ContainerState::default()
            }),
            ..ContainerStatus::default()
        };
        self.kubernetes.api.edit(&*self.pod, |pod| {
            let status = pod.status.get_or_insert_default();
            status.phase = Some(
                if exit_code == 0 {
                    "Succeeded"
                } else {
                    "Failed"
                }
                .into(),
            );
            status.container_statuses = Some(vec![container]);
        });
        let mut bound = self.kubernetes.bound.lock();
        let record = bound
            .iter_mut()
            .find(|it| it.metadata.uid == self.pod.metadata.uid);
        if let Some((record, ended)) = record.zip(self.kubernetes.api.refresh(&*self.pod)) {
            *record = ended;
        }
    }

    async fn collect(&self) {
        let api = &self.kubernetes.api;
        if api.refresh(&*self.pod).is_none() {
            return;
        }
        sleep(QUARANTINE).await;
        api.edit(&*self.pod, |pod| {
            if !has_ended(pod) {
                let status = pod.status.get_or_insert_default();
                status.phase = Some("Failed".into());
                status
                    .conditions
                    .get_or_insert_default()
                    .push(PodCondition {
                        type_: "DisruptionTarget".into(),
                        status: "True".into(),
                        reason: Some("DeletionByPodGC".into()),
                        ..PodCondition::default()
                    });
            }
        });
        api.remove(&*self.pod, Some(0));
    }
}
