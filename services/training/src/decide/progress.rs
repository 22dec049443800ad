//! A job that has not finished: whether it does now, and which of its pods must be replaced.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{
    ACTIONS_AT_ONCE, Pass, Refusal,
    pods::{self, Health},
};
use crate::{
    Config,
    job::{Job, Replica},
    kinds::Kind,
    ledger::run_of,
    render::role_selector,
    status::{ConditionType, ReplicaStatus},
};

/// Shorter than the queue keeps a member's slot for its replacement.
const LONGEST_PAUSE_IN_A_GANG: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_mins(2);
const TROUBLES_AT_ONCE: usize = 5;

/// A pod that stands for one of the job's replicas.
pub(super) struct Member<'a> {
    pub(super) replica: Replica<'a>,
    pub(super) pod: &'a Pod,
    pub(super) health: Health,
}

impl Member<'_> {
    pub(super) fn is_retried<K: Kind>(&self) -> bool {
        let policy = self.replica.role.restart;
        self.health == Health::Failed && pods::is_retried(self.pod, policy, K::CONTAINER)
    }

    pub(super) fn has_failed_for_good<K: Kind>(&self) -> bool {
        self.health == Health::Failed && !self.is_retried::<K>()
    }

    /// Whether its replica has a result, and so does not run again.
    pub(super) fn is_over<K: Kind>(&self) -> bool {
        self.health == Health::Succeeded || self.has_failed_for_good::<K>()
    }
}

/// Doubles from a quarter of a second.
fn pause(times: u32, longest: Duration) -> Duration {
    (Duration::from_millis(125) * (1 << times.min(16))).min(longest)
}

impl<'a> Pass<'a> {
    pub(super) fn advance<K: Kind>(&mut self, job: &Job<K>, config: &Config) {
        let members = self.members(job);
        self.count(job, &members);
        if self.succeeds(job, &members) {
            return;
        }
        if job.spec.run_policy().suspend {
            return self.suspend();
        }
        let now = self.time();
        let reason = format!("{}Resumed", K::NAME);
        (self.plan.status).leave(ConditionType::Suspended, &reason, "it is resumed", &now);
        self.plan.status.start_time.get_or_insert(now);

        let troubles = members.iter().filter_map(|it| pods::trouble(it.pod));
        for (reason, message) in troubles.take(TROUBLES_AT_ONCE) {
            self.tell(true, reason, &message);
        }
        self.note_start(job, &members);
        if self.fails(job, &members) {
            return;
        }
        self.charge_failures::<K>(&members);
        self.note_progress(job, &members);
        self.back_off_if_refused(job, &members);
        // A new run may have disowned some.
        self.provide(job, &self.members(job), config);
    }

    fn members<'b, K: Kind>(&self, job: &'b Job<K>) -> Vec<Member<'b>>
    where
        'a: 'b,
    {
        let current = |pod: &&Pod| run_of(*pod) >= self.plan.ledger.keep_from;
        let pods = self.seen.pods.iter().filter(current);
        let by_name: HashMap<_, _> = pods.map(|pod| (pod.name_any(), pod)).collect();
        let member = |replica| {
            let pod = *by_name.get(&job.name_of(replica))?;
            let health = Health::of(pod);
            Some(Member {
                replica,
                pod,
                health,
            })
        };
        job.replicas().filter_map(member).collect()
    }

    fn count<K: Kind>(&mut self, job: &Job<K>, members: &[Member]) {
        let statuses = job.roles.iter().map(|role| {
            let mut status = ReplicaStatus {
                selector: role_selector::<K>(job.name, &role.label()),
                ..ReplicaStatus::default()
            };
            for member in members
                .iter()
                .filter(|it| it.replica.role.name == role.name)
            {
                match member.health {
                    Health::Pending => {}
                    Health::Running => status.active += 1,
                    Health::Succeeded => status.succeeded += 1,
                    Health::Failed | Health::Lost => status.failed += 1,
                }
            }
            (role.name.to_owned(), status)
        });
        self.plan.status.replica_statuses = statuses.collect();
    }

    fn suspend(&mut self) {
        let ledger = &mut self.plan.ledger;
        if ledger.launched
            || self
                .seen
                .pods
                .iter()
                .any(|it| run_of(it) >= ledger.keep_from)
        {
            ledger.start_over();
        }
        self.plan.status.start_time = None;
        self.enter(ConditionType::Suspended, "it is suspended");
        self.delete_children(|_| true);
    }

    fn note_start<K: Kind>(&mut self, job: &Job<K>, members: &[Member]) {
        let ledger = &mut self.plan.ledger;
        let of_this_run = members.iter().filter(|it| run_of(it.pod) == ledger.run);
        ledger.launched |= of_this_run.clone().next().is_some();
        let mut starts: Vec<_> = of_this_run
            .filter_map(|it| pods::started_at(it.pod))
            .collect();
        starts.sort_unstable();
        let minimum = self.minimum(job, members) as usize;
        let since = &mut self.plan.ledger.running_since;
        *since = since.or(starts.get(minimum - 1).copied());
    }

    /// How many pods of this run must start together. It is never zero.
    pub(super) fn minimum<K: Kind>(&self, job: &Job<K>, members: &[Member]) -> u32 {
        let sits_out = |it: &&Member| run_of(it.pod) < self.plan.ledger.run && it.is_over::<K>();
        let taking_part = job.size() - members.iter().filter(sits_out).count() as u32;
        job.minimum().min(taking_part).max(1)
    }

    /// Failed pods that are to be tried again, and have not been charged to `backoffLimit`.
    pub(super) fn uncharged<'b, K: Kind>(&self, members: &[Member<'b>]) -> Vec<&'b Pod> {
        let retried = members.iter().filter(|it| it.is_retried::<K>());
        let pods = retried.map(|it| it.pod);
        pods.filter(|pod| !self.is_charged(pod)).collect()
    }

    pub(super) fn is_charged(&self, pod: &Pod) -> bool {
        let uid = pod.metadata.uid.as_ref();
        uid.is_some_and(|uid| self.plan.ledger.charged.contains(uid))
    }

    fn charge_failures<K: Kind>(&mut self, members: &[Member]) {
        let failed = self.uncharged::<K>(members);
        let ledger = &mut self.plan.ledger;
        let stands = |uid: &String| {
            let mut failed = members.iter().filter(|it| it.health == Health::Failed);
            failed.any(|it| it.pod.metadata.uid.as_ref() == Some(uid))
        };
        ledger.charged.retain(stands);
        let room = ACTIONS_AT_ONCE.saturating_sub(ledger.charged.len());
        for pod in failed.iter().take(room) {
            ledger.charged.extend(pod.uid());
            ledger.retries = ledger.retries.saturating_add(1);
        }
        let Some(first) = failed.first() else {
            return;
        };
        let longest = match members.iter().any(|it| it.health.is_active()) {
            true => LONGEST_PAUSE_IN_A_GANG,
            false => LONGEST_PAUSE,
        };
        let retries = ledger.retries;
        self.plan.ledger.not_before = Some(self.after(pause(retries, longest)));
        let message = format!("{}; this is retry {retries}", pods::obituary(first));
        self.enter(ConditionType::Restarting, &message);
    }

    /// With no pod left to run, the queue's job is over, and what follows is new work.
    fn note_progress<K: Kind>(&mut self, job: &Job<K>, members: &[Member]) {
        let active = || members.iter().filter(|it| it.health.is_active());
        let is_whole = members.len() == job.size() as usize
            && !(members.iter()).any(|it| it.health == Health::Lost || it.is_retried::<K>());
        let master = K::master(job).map(|role| role.name);
        let leads =
            |it: &Member| it.health == Health::Running && Some(it.replica.role.name) == master;
        if self.plan.ledger.launched && active().next().is_none() {
            match members.iter().any(Member::is_retried::<K>) {
                true => self.plan.ledger.next_run(),
                false => self.plan.ledger.start_over(),
            }
            self.enter(
                ConditionType::Restarting,
                "its pods were stopped, so it queues again",
            );
        } else if members.iter().any(leads)
            && (is_whole || !self.plan.status.is(ConditionType::Restarting))
        {
            self.enter(ConditionType::Running, "it is running");
        } else if !members.iter().any(|it| pods::is_bound(it.pod)) {
            self.plan.ledger.running_since = None;
        }
        if is_whole {
            self.plan.ledger.refusals = 0;
        }
    }

    /// Half a gang would hold quota that another half-made gang needs, so it is taken back.
    fn back_off_if_refused<K: Kind>(&mut self, job: &Job<K>, members: &[Member]) {
        let Some(Refusal::ForNow(why)) = &self.seen.refusal else {
            return;
        };
        self.tell(true, "FailedCreate", why);
        let ledger = &mut self.plan.ledger;
        let has_begun = members.iter().any(|it| pods::is_bound(it.pod));
        if !has_begun && (1..job.minimum() as usize).contains(&members.len()) {
            ledger.start_over();
        }
        ledger.refusals = ledger.refusals.saturating_add(1);
        let wait = pause(ledger.refusals.saturating_add(2), LONGEST_PAUSE);
        // Rivals must not come back in step.
        let luck =
            xxhash_rust::xxh3::xxh3_64_with_seed(ledger.uid.as_bytes(), ledger.refusals.into());
        self.plan.ledger.not_before = Some(self.after(wait / 200 * (100 + (luck % 100) as u32)));
    }
}
