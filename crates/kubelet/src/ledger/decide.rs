//! Which step a target needs now, if any.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Pod;
use sluice_model::{NodeName, PodUid, Reason, ReasonCode, SlurmId};
use sluice_proto::internal::{Launch, LaunchPod, LaunchState};
use sluice_workloads::{final_phase, slurm::node_of_pool, slurm_progress};

use super::{BoundPod, Contact, Ledger, Target, node_of};
use crate::{
    nodes,
    resolve::{Problem, grace_of},
    status::{Observation, Update, last_state},
    steps::Step,
};

/// The alarm for a pod's deadline is set again only if it would be later than this.
const ALARM_SLACK: Duration = Duration::from_millis(500);

fn has_finished(pod: &Pod) -> bool {
    pod.status.as_ref().and_then(final_phase).is_some()
}

fn is_live(pod: &Pod) -> bool {
    !has_finished(pod) && pod.metadata.deletion_timestamp.is_none()
}

fn was_submitted(pod: &Pod) -> bool {
    let progress = pod.status.as_ref().and_then(slurm_progress);
    progress.is_some_and(|progress| progress.id.is_some() || progress.node.is_some())
}

fn is_paused(pod: &Pod) -> bool {
    let reason = pod
        .status
        .as_ref()
        .and_then(|it| slurm_progress(it)?.reason);
    reason.is_some_and(|it| matches!(it.code, ReasonCode::SlurmPaused | ReasonCode::SlurmFull))
}

/// Milliseconds until a pod that Slurm has started reaches its own `activeDeadlineSeconds`.
fn time_left(pod: &Pod, seen: &LaunchPod) -> Option<i64> {
    let deadline = pod.spec.as_ref()?.active_deadline_seconds?;
    let end =
        (seen.state.as_ref()?.started_at_millis?).saturating_add(deadline.saturating_mul(1000));
    Some(end.saturating_sub(sluice_runtime::now().0))
}

impl Ledger {
    pub(super) fn decide(&mut self, target: &Target, now: Instant) -> Option<Step> {
        match target {
            Target::Node(name) => self.for_node(name),

            Target::Ordered(name) => self.for_order(name),
            Target::Launch(name) => self.for_launch(name),
            Target::Pod(uid) if !self.pods.contains_key(uid) => self.for_leftover(uid),
            Target::Pod(uid) => self.for_pod(uid, now),
        }
    }

    fn for_node(&self, name: &NodeName) -> Option<Step> {
        let actual = self.nodes.as_ref()?.get(name);
        let cluster = self.slurm().map(|slurm| &slurm.cluster);
        let cluster = cluster.filter(|cluster| cluster.partitions_known);
        let mut partitions = cluster.into_iter().flat_map(|c| &c.partitions);
        let partition = partitions.find(|p| {
            node_of_pool(&p.pool) == *name && !self.settings.kubernetes_pools.contains(&p.pool)
        });
        let is_withdrawn = partition.is_none() && cluster.is_some_and(|c| c.answering);
        let is_empty = || {
            let mut pods = self.pods.values();
            self.listed.contains(name) && !pods.any(|it| node_of(&it.pod) == name.as_str())
        };
        let Some(actual) = actual else {
            return Some(Step::CreateNode(nodes::manifest(
                partition?,
                &self.settings,
            )));
        };
        if is_withdrawn && is_empty() {
            return Some(Step::DeleteNode(name.clone()));
        }
        // While nothing is heard, the node keeps the capacity that it has.
        let capacity = match partition {
            Some(partition) => Some(nodes::capacity(partition, &self.settings)),
            None => is_withdrawn.then(Default::default),
        };
        nodes::retaint(actual, partition)
            .or_else(|| nodes::mend(actual, capacity, &self.settings))
            .or_else(|| nodes::relabel(actual, partition?))
    }

    fn in_slurm(&self, uid: &PodUid) -> Option<(&Launch, &LaunchPod)> {
        let slurm = self.slurm()?;
        let (name, place) = slurm.places.get(uid)?;
        let launch = slurm.launches.get(name)?;
        Some((launch, launch.pods.get(*place)?))
    }

    /// A binding leaves a condition, which a pod that was created with its node's name lacks.
    fn was_placed_by_us(&self, pod: &Pod) -> bool {
        let status = pod.status.iter();
        let mut conditions = status.flat_map(|status| status.conditions.iter().flatten());
        conditions.any(|c| c.type_ == "PodScheduled" && c.status == "True")
            && (pod.spec.iter()).any(|spec| self.settings.managed.includes(&pod.metadata, spec))
    }

    fn may_run(&self, uid: &str) -> Option<&Arc<Pod>> {
        let bound = self.pods.get(uid).filter(|it| it.refusal().is_none())?;
        let is_wanted = is_live(&bound.pod) && !self.expired.contains(uid);
        (is_wanted && self.was_placed_by_us(&bound.pod)).then_some(&bound.pod)
    }

    fn for_order(&self, name: &Arc<str>) -> Option<Step> {
        let (ordered, slurm) = (self.ordered.get(name)?, self.slurm()?);
        let wanted = &ordered.launch;
        let uids = || wanted.pods.values().map(|pod| &pod.uid);
        if let Some((launch, _)) = uids().find_map(|uid| self.in_slurm(uid)) {
            let id = launch.slurm_id?;
            let is_due = launch.state() == LaunchState::Held
                && wanted.slurm_id == Some(SlurmId(id))
                && slurm.released.get(&launch.name) != Some(&id)
                && launch.pods.iter().all(|p| self.may_run(&p.uid).is_some());
            return is_due.then(|| Step::Release(launch.name.clone(), id));
        }
        let pods = uids().map(|uid| self.may_run(uid.as_str()).cloned());
        let pods: Vec<_> = pods.collect::<Option<_>>()?;
        let is_known = wanted.slurm_id.is_some() || pods.iter().any(|pod| was_submitted(pod));
        if is_known || self.accepted.contains(name) || !slurm.cluster.partitions_known {
            return None;
        }
        let node = node_of(pods.first()?);
        let mut partitions = slurm.cluster.partitions.iter();
        let partition = partitions.find(|p| node_of_pool(&p.pool).as_str() == node);
        Some(Step::Submit(ordered.clone(), pods, partition.cloned()))
    }

    fn for_launch(&self, name: &str) -> Option<Step> {
        let slurm = self.slurm()?;
        let launch = slurm.launches.get(name)?;
        let is_safe = |pod: &LaunchPod| match self.pods.get(pod.uid.as_str()) {
            Some(bound) => has_finished(&bound.pod),
            None => !slurm.kept.contains_key(pod.uid.as_str()),
        };
        let is_done = launch.state() == LaunchState::Ended && launch.pods.iter().all(is_safe);
        is_done.then(|| Step::Acknowledge(name.to_owned()))
    }

    fn for_leftover(&self, uid: &PodUid) -> Option<Step> {
        let mut nodes = self.nodes.as_ref()?.keys();
        let kept = self.slurm()?.kept.get(uid)?;
        (nodes.all(|node| self.listed.contains(node))).then(|| Step::Remove(kept.clone()))
    }

    fn for_pod(&mut self, uid: &PodUid, now: Instant) -> Option<Step> {
        let bound = self.pods.get(uid)?;
        let (pod, seen) = (bound.pod.clone(), self.in_slurm(uid).map(|(_, pod)| pod));
        let left = seen.and_then(|seen| time_left(&pod, seen));
        let expired = self.expired.contains(uid) || left.is_some_and(|left| left <= 0);
        let is_running = seen.is_some_and(|seen| last_state(seen).is_none());
        let grace = grace_of(&pod);
        if is_running && (expired || !is_live(&pod)) && bound.stopped.is_none_or(|g| g > grace) {
            return Some(Step::Stop(uid.clone(), grace));
        }
        if has_finished(&pod) {
            let lingers = (pod.metadata.deletion_grace_period_seconds).is_some_and(|s| s > 0);
            return lingers.then_some(Step::Delete(pod));
        }
        let update = Update::of(&pod, &self.observation(uid, bound, expired)?);
        let bound = self.pods.get_mut(uid)?;
        let target = Target::Pod(uid.clone());
        if let Some(left) = left.filter(|left| *left > 0) {
            let left = Duration::from_millis(left.unsigned_abs()).min(Duration::from_hours(24));
            if bound
                .alarm
                .is_none_or(|at| at <= now || at > now + left + ALARM_SLACK)
            {
                bound.alarm = Some(now + left);
                self.timers.insert((now + left, target.clone()));
            }
        }
        let update = update?;
        let due = *bound.quiet_since.get_or_insert(now) + update.delay;
        if due > now {
            self.timers.insert((due, target));
            return None;
        }
        Some(Step::Report(pod, update.into()))
    }

    /// What there is to say of an unfinished pod. Absent while nothing can be known.
    fn observation(&self, uid: &PodUid, bound: &BoundPod, expired: bool) -> Option<Observation> {
        let pod = &bound.pod;
        let deleting = pod.metadata.deletion_timestamp.is_some();
        let failed = |code, message: &str| Some(Observation::failed(Reason::new(code, message)));
        if let Some((launch, seen)) = self.in_slurm(uid) {
            return Some(Observation::of(launch, seen, deleting, expired));
        }
        if !self.was_placed_by_us(pod) {
            let message = "this node stands for a Slurm partition, and runs only the pods that \
                Sluice places on it: ask for it with sluice.dev/pool";
            return failed(ReasonCode::Unsupported, message);
        }
        let ordered = self.ordered_pods.get(uid).map(|ordered| &ordered.launch);
        let is_known = was_submitted(pod) || ordered.is_some_and(|l| l.slurm_id.is_some());
        match (&self.bridge, &bound.problem) {
            // A pod that is paused stays so, since the queue has given its room to others.
            (Contact::Lost(cause), _) if !is_known && !is_paused(pod) => {
                let message = format!("the Slurm bridge cannot be reached: {cause}");
                Some(Observation::waiting(Reason::new(
                    ReasonCode::SlurmPending,
                    message,
                )))
            }
            (Contact::Awaited | Contact::Lost(_), _) => None,
            _ if deleting => failed(ReasonCode::Deleted, "it was deleted"),
            _ if is_known => failed(
                ReasonCode::OutcomeUnknown,
                "the Slurm bridge no longer has its job, which may have run",
            ),
            _ if expired => failed(ReasonCode::TimeLimit, "its job reached its time limit"),
            (_, Some(Problem::Refused(reason))) => Some(Observation::failed(reason.clone())),
            (_, Some(Problem::Waits(reason))) => Some(Observation::waiting(reason.clone())),
            (_, None) => None,
        }
    }
}
