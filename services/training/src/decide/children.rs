//! Bringing a job's pods, Services and PodGroup into line with its spec.

use std::{collections::HashSet, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Map, Value, json};
use sluice_workloads::keys;

use super::{
    ACTIONS_AT_ONCE, Action, Pass, Target, later,
    pods::{self, Health},
    progress::Member,
};
use crate::{Config, job::Job, kinds::Kind, ledger::run_of, render::Run};

/// The keys that follow the job while its pods wait, since a stale one would hold them for ever.
const LIVE_KEYS: [&str; 3] = [keys::GROUP_SIZE, keys::HOLD, keys::AFTER];
/// The fields of a PodGroup that follow the job's size.
const LIVE_FIELDS: [&str; 2] = ["minMember", "minResources"];
/// A pod that outlasts its grace period by this much is on a lost node, and holds up only itself.
const OVERDUE: Duration = Duration::from_secs(10);

impl Pass<'_> {
    pub(super) fn provide<K: Kind>(&mut self, job: &Job<K>, members: &[Member], config: &Config) {
        let seen = self.seen;
        if !self.plan.ledger.launched {
            self.plan.ledger.gang = seen.gang;
        }
        let run = Run {
            job,
            config,
            number: self.plan.ledger.run,
            gang: self.plan.ledger.gang,
            minimum: self.minimum(job, members),
        };
        self.delete_surplus(job, members);
        self.refresh_keys(&run, members);
        let is_paused = self
            .plan
            .ledger
            .not_before
            .is_some_and(|at| !self.is_due(at));
        if is_paused || self.awaits_departures() {
            return;
        }
        self.plan.ledger.not_before = None;
        if run.gang == seen.gang && !self.provide_group(&run) {
            return;
        }
        let services = seen.services.iter().filter_map(|it| it.name.clone());
        let pods = seen.pods.iter().map(ResourceExt::name_any);
        let absent = |present: HashSet<String>| {
            let replicas = job.replicas();
            replicas.filter(move |it| !present.contains(&job.name_of(*it)))
        };
        let services =
            absent(services.collect()).map(|it| Action::Create(Target::Service, run.service(it)));
        let pods = absent(pods.collect()).map(|it| Action::Create(Target::Pod, run.pod(it)));
        (self.plan.actions).extend(services.chain(pods).take(ACTIONS_AT_ONCE));
    }

    fn delete_surplus<K: Kind>(&mut self, job: &Job<K>, members: &[Member]) {
        let seen = self.seen;
        let is_spent = |it: &Member| {
            (it.health == Health::Lost && pods::has_ended(it.pod)) || self.is_charged(it.pod)
        };
        let kept = members.iter().filter(|it| !is_spent(it));
        let kept: HashSet<_> = kept.map(|it| &it.pod.metadata.name).collect();
        for pod in seen
            .pods
            .iter()
            .filter(|it| !kept.contains(&it.metadata.name))
        {
            self.delete(Target::Pod, &pod.metadata);
        }
        let wanted: HashSet<_> = job.replicas().map(|it| Some(job.name_of(it))).collect();
        for service in seen.services.iter().filter(|it| !wanted.contains(&it.name)) {
            self.delete(Target::Service, service);
        }
    }

    /// Deletes the chosen pods, the Services of all but the others, and the PodGroup.
    pub(super) fn delete_children(&mut self, chosen: impl Fn(&Pod) -> bool) {
        let seen = self.seen;
        let (doomed, kept): (Vec<_>, Vec<_>) = seen.pods.iter().partition(|pod| chosen(pod));
        for pod in doomed {
            self.delete(Target::Pod, &pod.metadata);
        }
        let kept = kept
            .iter()
            .filter(|pod| pod.metadata.deletion_timestamp.is_none());
        let kept: HashSet<_> = kept.map(|pod| &pod.metadata.name).collect();
        for service in seen.services.iter().filter(|it| !kept.contains(&it.name)) {
            self.delete(Target::Service, service);
        }
        if let Some(group) = &seen.group {
            self.delete(Target::PodGroup, &group.metadata);
        }
    }

    /// While pods are leaving, the rest of the gang may be about to follow.
    fn awaits_departures(&mut self) -> bool {
        let pods = self.seen.pods.iter();
        let deadlines = pods.filter_map(|pod| pod.metadata.deletion_timestamp.as_ref());
        let last = deadlines
            .map(|at| later(at.0.as_millisecond(), OVERDUE))
            .max();
        let mut actions = self.plan.actions.iter();
        actions.any(|it| matches!(it, Action::Delete(Target::Pod, _)))
            || last.is_some_and(|at| !self.is_due(at))
    }

    fn refresh_keys<K: Kind>(&mut self, run: &Run<K>, members: &[Member]) {
        let waiting = |it: &&Member| it.health == Health::Pending && !pods::is_bound(it.pod);
        for member in members.iter().filter(waiting) {
            let wanted = run.plain_pod(member.replica);
            let (wanted, actual) = (&wanted["metadata"]["annotations"], member.pod.annotations());
            let stale = LIVE_KEYS.into_iter();
            let stale =
                stale.filter(|key| wanted[key].as_str() != actual.get(*key).map(|it| &**it));
            let changes: Map<_, _> = stale.map(|key| (key.into(), wanted[key].clone())).collect();
            if !changes.is_empty() {
                let patch = json!({"metadata": {"annotations": changes}});
                let id = (&member.pod.metadata).into();
                self.plan
                    .actions
                    .push(Action::Patch(Target::Pod, id, patch));
            }
        }
    }

    /// Whether pods may be created. Each run has a new PodGroup, since a finished one stays so.
    fn provide_group<K: Kind>(&mut self, run: &Run<K>) -> bool {
        let seen = self.seen;
        match (run.pod_group(&seen.priorities), &seen.group) {
            (None, _) => {}
            (Some(wanted), None) => self
                .plan
                .actions
                .push(Action::Create(Target::PodGroup, wanted)),
            (Some(_), Some(group)) if run_of(group) != run.number => {
                self.delete(Target::PodGroup, &group.metadata);
                // PodGroups are not watched.
                self.is_due(self.after(Duration::from_millis(200)));
                return false;
            }
            (Some(wanted), Some(group)) => {
                let (wanted, actual) = (&wanted["spec"], &group.data["spec"]);
                if wanted["minMember"] != actual["minMember"] {
                    let fields = LIVE_FIELDS.into_iter();
                    let spec: Value = fields.map(|it| (it, wanted[it].clone())).collect();
                    let (id, patch) = ((&group.metadata).into(), json!({"spec": spec}));
                    self.plan
                        .actions
                        .push(Action::Patch(Target::PodGroup, id, patch));
                }
            }
        }
        true
    }
}
