//! Kubernetes' Job controller, for Jobs with a number of completions.
//!
//! Like the real one, it counts a pod that has ended in three writes: it lists the pod as uncounted,
//! removes the pod's finalizer, and then adds it to the count. Sluice sees each state in between.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::{
    batch::v1::{Job, JobCondition, JobStatus},
    core::v1::Pod,
};
use kube::{Resource, ResourceExt};
use tokio::time::{Instant, sleep_until};

use super::{
    Kubernetes,
    kinds::{has_ended, is_deleting, phase},
};

const USER: &str = "system:serviceaccount:kube-system:job-controller";
const TRACKING: &str = "batch.kubernetes.io/job-tracking";
/// How long it waits to replace a failed pod. This doubles with each failure since the last success.
const FIRST_BACKOFF: Duration = Duration::from_secs(10);
/// Kubernetes' is ten minutes, which would only make a seed longer.
const LONGEST_BACKOFF: Duration = Duration::from_secs(160);
const RETRY: Duration = Duration::from_secs(1);

fn is_tracked(pod: &Pod) -> bool {
    pod.finalizers().iter().any(|it| it == TRACKING)
}

fn is_active(pod: &Pod) -> bool {
    !has_ended(pod) && !is_deleting(pod)
}

fn condition<'a>(status: &'a JobStatus, kind: &str) -> Option<&'a JobCondition> {
    status
        .conditions
        .iter()
        .flatten()
        .find(|it| it.type_ == kind)
}

fn add_condition(status: &mut JobStatus, kind: &str, reason: Option<String>) {
    status
        .conditions
        .get_or_insert_default()
        .push(JobCondition {
            type_: kind.into(),
            status: "True".into(),
            reason,
            ..JobCondition::default()
        });
}

/// The controller's work for one Job.
pub(super) struct JobController {
    kubernetes: Kubernetes,
    job: Arc<Job>,
    failures_in_a_row: u32,
    creates_from: Instant,
    running_since: Option<Instant>,
}

impl JobController {
    pub(super) async fn run(kubernetes: Kubernetes, job: Arc<Job>) {
        let mut this = Self {
            kubernetes,
            job,
            failures_in_a_row: 0,
            creates_from: Instant::now(),
            running_since: None,
        };
        let api = this.kubernetes.api.clone();
        loop {
            this.kubernetes.network.delay().await;
            let Some(job) = api.refresh(&*this.job).filter(|it| !is_deleting(&**it)) else {
                return this.pods().iter().for_each(|pod| this.discard(pod));
            };
            this.job = job;
            let before = this.version();
            if this.sync().await {
                return;
            }
            let timers = [Some(this.creates_from), this.deadline()]
                .into_iter()
                .flatten();
            let timer = timers.filter(|&at| at > Instant::now()).min();
            while this.version() == before {
                tokio::select! {
                    biased;
                    () = api.changed() => {}
                    () = sleep_until(timer.unwrap_or_else(Instant::now)), if timer.is_some() => break,
                }
            }
        }
    }

    /// Differs after any change to the Job or its pods.
    fn version(&self) -> Vec<Option<String>> {
        let job = self.kubernetes.api.refresh(&*self.job);
        let pods = self.pods().into_iter().map(|it| it.resource_version());
        pods.chain([job.and_then(|it| it.resource_version())])
            .collect()
    }

    fn pods(&self) -> Vec<Arc<Pod>> {
        let is_ours = |pod: &Pod| {
            pod.owner_references()
                .iter()
                .any(|it| Some(&it.uid) == self.job.metadata.uid.as_ref())
        };
        self.kubernetes.api.list(is_ours)
    }

    fn deadline(&self) -> Option<Instant> {
        let seconds = self.job.spec.as_ref()?.active_deadline_seconds?;
        Some(self.running_since? + Duration::from_secs(seconds.try_into().ok()?))
    }

    fn set_status(&self, change: impl FnOnce(&mut JobStatus)) {
        (self.kubernetes.api).edit(&*self.job, |job| change(job.status.get_or_insert_default()));
    }

    fn status(&self) -> JobStatus {
        let job = self.kubernetes.api.refresh(&*self.job);
        job.and_then(|it| it.status.clone()).unwrap_or_default()
    }

    fn untrack(&self, pod: &Pod) {
        (self.kubernetes.api).edit(pod, |pod| pod.finalizers_mut().retain(|it| it != TRACKING));
    }

    /// Deletes a pod without counting it.
    fn discard(&self, pod: &Pod) {
        self.untrack(pod);
        self.kubernetes.api.remove(pod, None);
    }

    /// Acts on the pods as they are when it begins. Returns whether the Job has finished.
    async fn sync(&mut self) -> bool {
        let (spec, pods) = (self.job.spec.clone().unwrap_or_default(), self.pods());
        let is_suspended = spec.suspend == Some(true);
        self.running_since =
            (!is_suspended).then(|| self.running_since.unwrap_or_else(Instant::now));
        self.count(&pods).await;

        let status = self.status();
        let active = Vec::from_iter(pods.iter().filter(|it| is_active(it)));
        let left = spec.completions.unwrap_or(1) - status.succeeded.unwrap_or(0);
        if let Some(target) = condition(&status, "FailureTarget") {
            active
                .iter()
                .for_each(|pod| self.kubernetes.api.remove(&***pod, None));
            let has_stopped = pods.iter().all(|it| has_ended(it));
            if has_stopped {
                self.set_status(|it| add_condition(it, "Failed", target.reason.clone()));
            }
            return has_stopped;
        }
        let failure = if status.failed > spec.backoff_limit {
            Some("BackoffLimitExceeded")
        } else {
            (self.deadline().is_some_and(|at| at <= Instant::now())).then_some("DeadlineExceeded")
        };
        if let Some(reason) = failure {
            self.set_status(|it| add_condition(it, "FailureTarget", Some(reason.into())));
            return false;
        }
        if left <= 0 && active.is_empty() {
            self.set_status(|it| add_condition(it, "Complete", None));
            return true;
        }
        let wanted = if is_suspended {
            0
        } else {
            left.min(spec.parallelism.unwrap_or(1))
        };
        let wanted = usize::try_from(wanted).unwrap_or(0);
        for pod in active.iter().skip(wanted) {
            self.kubernetes.network.delay().await;
            self.discard(pod);
        }
        for _ in active.len()..wanted {
            if Instant::now() >= self.creates_from {
                self.create_pod().await;
            }
        }
        false
    }

    /// A pod that is deleted while it is tracked has failed, even if it is still running.
    async fn count(&mut self, pods: &[Arc<Pod>]) {
        let ended = pods.iter().filter(|it| is_tracked(it) && !is_active(it));
        let (succeeded, failed): (Vec<_>, Vec<_>) = ended.partition(|it| phase(it) == "Succeeded");
        if succeeded.is_empty() && failed.is_empty() {
            return;
        }
        self.back_off(!succeeded.is_empty(), failed.len());
        let uids = |pods: &[&Arc<Pod>]| Some(Vec::from_iter(pods.iter().filter_map(|it| it.uid())));
        self.set_status(|status| {
            let uncounted = status.uncounted_terminated_pods.get_or_insert_default();
            (uncounted.succeeded, uncounted.failed) = (uids(&succeeded), uids(&failed));
        });
        for pod in succeeded.iter().chain(&failed) {
            self.kubernetes.network.delay().await;
            self.untrack(pod);
        }
        self.set_status(|status| {
            status.uncounted_terminated_pods = None;
            for (count, pods) in [
                (&mut status.succeeded, &succeeded),
                (&mut status.failed, &failed),
            ] {
                pods.iter().for_each(|_| *count.get_or_insert(0) += 1);
            }
        });
    }

    fn back_off(&mut self, has_succeeded: bool, failures: usize) {
        if has_succeeded {
            (self.failures_in_a_row, self.creates_from) = (0, Instant::now());
        }
        for _ in 0..failures {
            let wait = FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(self.failures_in_a_row));
            self.creates_from = Instant::now() + wait.min(LONGEST_BACKOFF);
            self.failures_in_a_row += 1;
        }
    }

    async fn create_pod(&mut self) {
        self.kubernetes.network.delay().await;
        let template = self.job.spec.clone().unwrap_or_default().template;
        let mut pod = Pod {
            metadata: template.metadata.unwrap_or_default(),
            spec: template.spec,
            status: None,
        };
        pod.metadata.generate_name = Some(format!("{}-", self.job.name_any()));
        pod.metadata.namespace = self.job.namespace();
        pod.owner_references_mut()
            .extend(self.job.controller_owner_ref(&()));
        pod.finalizers_mut().push(TRACKING.into());
        if self.kubernetes.create(USER, pod).is_err() {
            self.creates_from = Instant::now() + RETRY;
        }
    }
}
