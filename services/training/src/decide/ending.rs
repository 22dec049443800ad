//! When a job ends, and what becomes of its pods.

use std::{collections::HashSet, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use sluice_model::ReasonCode;
use sluice_workloads::keys::{OUTCOME, SCHEDULER_NAME};

use super::{
    Action, Pass, Target, later,
    pods::{self, Health},
    progress::Member,
};
use crate::{
    job::Job,
    kinds::Kind,
    spec::{Clean, Restart, RunPolicy},
    status::ConditionType,
};

/// The queue times a gang from its binding, and a pod's status from a little later. So pods that go
/// this near to their limit are taken to have reached it.
const EARLY_STOP: Duration = Duration::from_secs(5);
/// Lets the queue stop a gang first, and so record why.
const LATE_STOP: Duration = Duration::from_secs(3);
const RECENT: Duration = Duration::from_mins(5);

impl Pass<'_> {
    pub(super) fn succeeds<K: Kind>(&mut self, job: &Job<K>, members: &[Member]) -> bool {
        let done = members.iter().filter(|it| it.health == Health::Succeeded);
        let done: HashSet<_> = done
            .map(|it| (it.replica.role.name, it.replica.index))
            .collect();
        let has_succeeded = K::has_succeeded(job, |it| done.contains(&(it.role.name, it.index)));
        if has_succeeded {
            for role in self.plan.status.replica_statuses.values_mut() {
                role.succeeded += std::mem::take(&mut role.active);
            }
            self.enter(ConditionType::Succeeded, "it succeeded");
        }
        has_succeeded
    }

    pub(super) fn fail(&mut self, why: &str) {
        self.enter(ConditionType::Failed, why);
    }

    /// The last leader may have stopped between writing the condition and its event.
    pub(super) fn repeat_failure(&mut self) {
        let (status, now) = (&self.plan.status, self.seen.now.as_millisecond());
        let end = status.completion_time.as_ref();
        let is_recent = end.is_some_and(|end| now < later(end.0.as_millisecond(), RECENT));
        let failure = status.conditions.last().cloned();
        if let Some(failure) = failure.filter(|_| is_recent && status.is(ConditionType::Failed)) {
            self.tell(true, &failure.reason, &failure.message);
        }
    }

    pub(super) fn fails<K: Kind>(&mut self, job: &Job<K>, members: &[Member]) -> bool {
        let limit = (self.past_deadline(job.spec.run_policy()))
            .or_else(|| self.past_time_limit(job, members))
            .or_else(|| self.past_backoff_limit(job, members));
        self.plan.ledger.halted = limit.is_some();
        let why = limit
            .or_else(|| fatal_failure(job, members))
            .or_else(|| failed_dependency(members));
        why.inspect(|why| self.fail(why)).is_some()
    }

    fn past_deadline(&mut self, policy: &RunPolicy) -> Option<String> {
        let seconds = policy.active_deadline_seconds?;
        let start = self.plan.status.start_time.as_ref()?.0.as_millisecond();
        self.is_due(later(start, Duration::from_secs(seconds)))
            .then(|| format!("it was active longer than its activeDeadlineSeconds of {seconds}"))
    }

    /// Sluice deletes the pods of a gang that is out of time, and they must not come back.
    fn past_time_limit<K: Kind>(&mut self, job: &Job<K>, members: &[Member]) -> Option<String> {
        if let Some(member) = members.iter().find(|it| pods::is_out_of_time(it.pod)) {
            return Some(pods::obituary(member.pod));
        }
        let deadlines = job
            .roles
            .iter()
            .filter_map(|it| it.pod.active_deadline_seconds);
        let deadline = deadlines
            .max()
            .map(|it| Duration::from_secs(it.unsigned_abs()));
        let limit = job.duration().or(deadline).or(self.seen.queue_limit)?;
        let is_cut = members.len() < job.size() as usize
            || members.iter().any(|it| it.health == Health::Lost);
        let mut specs = members.iter().filter_map(|it| it.pod.spec.as_ref());
        let is_queued = specs.any(|it| it.scheduler_name.as_deref() == Some(SCHEDULER_NAME));
        let allowed = match (is_cut, is_queued) {
            (true, _) => limit.saturating_sub(EARLY_STOP),
            // An operator may have extended the limit, which only the queue knows.
            (false, true) => return None,
            (false, false) => job.duration()? + LATE_STOP,
        };
        self.is_due(later(self.plan.ledger.running_since?, allowed))
            .then(|| format!("it reached its time limit of {} seconds", limit.as_secs()))
    }

    fn past_backoff_limit<K: Kind>(&self, job: &Job<K>, members: &[Member]) -> Option<String> {
        let limit = job.spec.run_policy().backoff_limit?;
        let reached = format!("it reached its backoffLimit of {limit}");
        let failed = self.uncharged::<K>(members);
        let left = limit.saturating_sub(self.plan.ledger.retries);
        if let Some(pod) = failed.get(left as usize) {
            return Some(format!("{reached}: {}", pods::obituary(pod)));
        }
        // Pending pods count too, or a failing init container would restart for ever.
        let restarting = (members.iter())
            .filter(|it| it.health.is_active() && it.replica.role.restart != Restart::Never);
        let restarts = restarting.fold(0, |sum, it| pods::restarts(it.pod).saturating_add(sum));
        (restarts >= limit.max(1))
            .then(|| format!("{reached}: its containers restarted {restarts} times"))
    }

    /// Before any is deleted, tells Sluice that the pods which outlive a success are no failure.
    fn excuses_survivors(&mut self) -> bool {
        let is_unmarked = |pod: &&Pod| {
            let is_marked = pod
                .metadata
                .annotations
                .iter()
                .any(|it| it.contains_key(OUTCOME));
            !(is_marked || pods::has_ended(pod)) && pod.metadata.deletion_timestamp.is_none()
        };
        let has_succeeded = self.plan.status.is(ConditionType::Succeeded);
        let survivors = self
            .seen
            .pods
            .iter()
            .filter(|_| has_succeeded)
            .filter(is_unmarked);
        let mark = serde_json::json!({ "metadata": { "annotations": { OUTCOME: "succeeded" } } });
        let marks =
            survivors.map(|pod| Action::Patch(Target::Pod, (&pod.metadata).into(), mark.clone()));
        let before = self.plan.actions.len();
        self.plan.actions.extend(marks);
        self.plan.actions.len() > before
    }

    pub(super) fn clean_up(&mut self, policy: &RunPolicy) {
        let (seen, now) = (self.seen, self.time());
        let end = self.plan.status.completion_time.get_or_insert(now);
        let end = end.0.as_millisecond();
        if self.excuses_survivors() {
            return;
        }
        let ttl = policy.ttl_seconds_after_finished;
        if ttl.is_some_and(|ttl| self.is_due(later(end, Duration::from_secs(ttl.into())))) {
            return self.delete(Target::Job, &seen.job.metadata);
        }
        let is_unfinished = |pod: &Pod| !pods::has_ended(pod);
        if !seen.pods.iter().any(|pod| Health::of(pod).is_active()) {
            let roles = self.plan.status.replica_statuses.values_mut();
            roles.for_each(|role| role.active = 0);
        }
        match policy.clean_pod_policy {
            Clean::All => self.delete_children(|_| true),
            Clean::Running => self.delete_children(is_unfinished),
            Clean::None if self.plan.ledger.halted => self.delete_children(is_unfinished),
            // Pods that run on stay charged to their queue. Those that still wait have no use.
            Clean::None => {
                for pod in seen
                    .pods
                    .iter()
                    .filter(|it| is_unfinished(it) && !pods::is_bound(it))
                {
                    self.delete(Target::Pod, &pod.metadata);
                }
            }
        }
    }
}

fn fatal_failure<K: Kind>(job: &Job<K>, members: &[Member]) -> Option<String> {
    let is_all_over = members.iter().filter(|it| it.is_over::<K>()).count() == job.size() as usize;
    let mut failed = members.iter().filter(|it| it.has_failed_for_good::<K>());
    let fatal = failed.find(|it| is_all_over || !job.spec.tolerates_failure(it.replica.role))?;
    Some(pods::obituary(fatal.pod))
}

/// Sluice will never bind the pods of a job whose `sluice.dev/after` names one that failed.
fn failed_dependency(members: &[Member]) -> Option<String> {
    let statuses = members.iter().filter_map(|it| it.pod.status.as_ref());
    let mut conditions = statuses.flat_map(|it| it.conditions.iter().flatten());
    let code = Some(ReasonCode::DependencyFailed.as_str());
    conditions
        .find(|it| it.reason.as_deref() == code)?
        .message
        .clone()
}
