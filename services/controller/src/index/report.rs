//! Describing one workload to the queue.

use std::{sync::Arc, time::Duration};

use sluice_model::{
    Ending, JobSpec, Lifetime, Namespace, Phase, Reason, ReasonCode, Report, Suspension, Topology,
    WorkloadKey, WorkloadKind,
};
use sluice_workloads::{
    ClaimRef,
    keys::{self, Keys, SuspendMark},
    limits,
};

use super::{
    Index, Job, Pod,
    gangs::{Gang, Tie},
    link,
    roster::Roster,
};
use crate::digest::{Asks, Blueprint, NO_LABELS, Shape};

fn because(code: ReasonCode, message: impl AsRef<str>) -> Option<Reason> {
    Some(Reason::new(code, message))
}

/// The longest that any of the pods may run. `duration` is for those that state none.
fn lifetime(pods: &[&Pod], duration: Option<Duration>) -> Lifetime {
    let of = |pod: &&Pod| match pod.asks.keys.duration.or(duration).or(pod.digest.deadline) {
        Some(limit) => Lifetime::Limited(limit),
        None if pod.service().is_some() => Lifetime::Permanent,
        None => Lifetime::Open,
    };
    let length = |lifetime: &Lifetime| match *lifetime {
        Lifetime::Limited(limit) => (0, limit),
        Lifetime::Open => (1, Duration::ZERO),
        Lifetime::Permanent => (2, Duration::ZERO),
    };
    pods.iter().map(of).max_by_key(length).unwrap_or_default()
}

/// A group's keys are its oldest pod's, filled from the others'. Any one pod can hold it.
fn shared_asks(oldest_first: &[&Pod]) -> Arc<Asks> {
    let all = || oldest_first.iter().map(|pod| &pod.asks);
    let strictest = Asks {
        keys: Keys {
            hold: all().filter_map(|asks| asks.keys.hold).max(),
            group_size: all().filter_map(|asks| asks.keys.group_size).max(),
            ..Keys::default()
        },
        ..Asks::default()
    };
    all().fold(Arc::new(strictest), |shared, asks| shared.or(asks))
}

impl Index {
    /// Absent if there is no such workload, or it is a Job that is not yet sized.
    pub(super) fn describe(&mut self, key: &WorkloadKey) -> Option<Report> {
        if !self.ensure_size(key) {
            return None;
        }
        self.enlist(key);
        self.review_pod_group(key);
        let workload = self.workloads.get(key)?;
        let mut pods: Vec<_> = self.all_members(key).collect();
        let gang = self.foreign_gang(key, &mut pods);
        let outer = gang.as_ref().map_or_else(Asks::none, Gang::asks);
        let roster = Roster::new(
            &pods,
            self.job(key).is_some_and(|job| job.digest.is_indexed),
        );
        let has_run_to_its_end = workload.attempt_token.is_some()
            && !pods.is_empty()
            && pods.iter().all(|pod| pod.succeeded_unasked);
        let mut report = Report {
            labels: NO_LABELS.clone(),
            exit_code: match has_run_to_its_end {
                true => Some(0),
                false => workload.failure.map(|failure| failure.code),
            },
            attempt_token: workload.attempt_token.clone(),
            key: key.clone(),
            name: workload.name.clone(),
            created_at: workload.created_at,
            attempt: workload.attempt,
            spec: Arc::default(),
            members: roster.members(),
            suspension: Suspension::Untouched,
            declared: false,
            blocker: None,
            ending: None,
            awaits_quorum: false,
            object_kind: key.kind.as_str().into(),
        };
        match self.job(key) {
            Some(job) => self.describe_job(job, &roster, &mut report),
            None => self.describe_pods(pods.clone(), &outer, &roster, &mut report),
        }
        if let Some(gang) = gang {
            gang.apply(roster.any_placed, &mut report);
        }
        self.add_godel(&pods, roster.any_placed, &mut report);
        self.steer_from_refusal(&pods, &mut report);
        if let Some(excess) = limits::gang_excess(&report.spec.roles).filter(|_| !roster.any_placed)
        {
            report.blocker = because(ReasonCode::Unsupported, excess);
        }
        if report.ending.is_some() {
            report.blocker = None;
        }
        let similarity_keys = self.similarity_keys(&pods, &report);
        Arc::make_mut(&mut report.spec).similarity_keys = similarity_keys;
        report.spec = self.specs.share(&report.spec);
        Some(report)
    }

    /// Resolves its pods' claims, and notes which changes to other objects would affect it.
    fn enlist(&mut self, key: &WorkloadKey) {
        let job = self.open_job(key);
        let expected = job.and_then(|job| self.expected(key, job));
        let mut claims = expected.is_some_and(|blueprint| !blueprint.claims.is_empty());
        for uid in self.workloads.get(key).into_iter().flat_map(|w| &w.members) {
            if let Some(pod) = self.pods.get_mut(uid) {
                pod.resolve(&self.storage);
                claims |= pod.resolved.is_some() && pod.is_waiting();
            }
        }
        if claims {
            link(&mut self.claimants, &key.namespace, key.clone());
        }
    }

    /// A pod, a group, or the pods of a Job that does not exist.
    fn describe_pods(
        &self,
        mut pods: Vec<&Pod>,
        outer: &Arc<Asks>,
        roster: &Roster,
        report: &mut Report,
    ) {
        let kind = report.key.kind;
        let none_left = || pods.iter().all(|p| p.gone.is_some() || p.phase().is_none());
        let is_excused = || {
            pods.iter().any(|pod| pod.digest.is_excused)
                && pods
                    .iter()
                    .all(|pod| pod.phase().is_none_or(|phase| phase.has_ended()))
        };
        let vanished = || pods.iter().any(|pod| pod.gone == Some(Ending::Vanished));
        report.ending = match (kind, pods.first()) {
            (WorkloadKind::Job, _) => Some(Ending::Vanished),
            (_, None) => Some(Ending::Deleted),
            (WorkloadKind::Pod, Some(pod)) => pod.digest.ending.clone().or(pod.gone.clone()),
            _ if is_excused() => Some(Ending::Succeeded),
            _ if !none_left() => None,
            _ if vanished() => Some(Ending::Vanished),
            _ => Some(Ending::Deleted),
        };
        // Among those that have ended too, so that neither changes as the gang winds down.
        let digests = pods.iter().map(|pod| &pod.digest);
        let first = digests.min_by_key(|pod| (pod.created_at, &pod.id.name));
        let trace = first.and_then(|pod| pod.trace.as_deref().copied());
        if let Some(first) = first {
            report.labels = first.labels.clone();
        }
        if pods.iter().any(|pod| pod.is_active()) {
            pods.retain(|pod| pod.is_active());
        }
        pods.sort_by_key(|pod| pod.digest.created_at);
        if let Some(oldest) = pods.first() {
            report.created_at = oldest.digest.created_at;
        }
        let asks = shared_asks(&pods).or(outer);
        let size = match kind {
            WorkloadKind::Group => asks.keys.group_size,
            _ => Some(1),
        };
        let no_size = || {
            let message = format!("{} needs {}, such as \"4\"", keys::GROUP, keys::GROUP_SIZE);
            because(ReasonCode::InvalidKey, message)
        };
        report.blocker = (asks.bad.clone())
            .or_else(|| size.is_none().then(no_size).flatten())
            .or_else(|| roster.blocker.clone());
        let blueprints = || pods.iter().map(|pod| &pod.digest.blueprint);
        let wanted = if report.ending.is_some() { 0 } else { u32::MAX };
        let mut terms = self.terms(&report.key.namespace, &asks);
        // The pods of a Job that another controller suspends are a group, yet may be independent.
        let tie = self
            .workloads
            .get(&report.key)
            .and_then(|w| w.tie.as_deref());
        terms.is_gang =
            kind == WorkloadKind::Group && (terms.is_gang || !matches!(tie, Some(Tie::Job(..))));
        terms.preemption.divisible = kind == WorkloadKind::Group;
        for pod in &pods {
            let bad = self.add_member(&mut terms, &pod.asks, &pod.digest.blueprint);
            report.blocker = report.blocker.take().or(bad);
        }
        report.spec = Arc::new(JobSpec {
            priority: blueprints().map(|pod| pod.priority).max().unwrap_or(0),
            grace: blueprints().map(|pod| pod.grace).max().unwrap_or_default(),
            roles: roster.roles(wanted, None),
            minimum: size.unwrap_or(1),
            lifetime: lifetime(&pods, asks.keys.duration),
            service: pods.first().and_then(|pod| pod.service()),
            trace,
            ..terms
        });
    }

    fn describe_job(&self, job: &Job, roster: &Roster, report: &mut Report) {
        let (key, digest) = (&report.key, &job.digest);
        let asks = self.job_asks(job);
        let became_group = digest.mark.is_none() && self.queues_as_pods(job) && !roster.any_placed;
        // Once its namespace has opted out, the pods of a Job that we resumed go to another scheduler.
        let is_managed = (self.namespaces.get(&key.namespace))
            .is_none_or(|labels| labels.get(keys::MANAGED).is_some_and(|it| it == "true"));
        let has_left =
            !is_managed && !digest.names_us && !digest.suspended && roster.listed.is_empty();
        let ending =
            (digest.ending.clone()).or((became_group || has_left).then_some(Ending::Deleted));
        let blueprint = self.expected(key, job);
        let (wanted, minimum) = match ending {
            Some(_) => (0, 0),
            None => self.slots_wanted(key),
        };
        let (expected, unready) = blueprint.map(|b| self.next_pod(key, b)).unzip();
        let run = self.run(key, job, roster);
        let own_blocker = || match (digest.suspended, run) {
            (true, Suspension::Untouched) => {
                because(ReasonCode::Suspended, "its user suspended the Job")
            }
            _ => asks.bad.clone(),
        };
        let misplaced_group = || {
            asks.keys.group.as_ref()?;
            let group = keys::GROUP;
            let message = format!("{group} must be on a Job or its template from its creation");
            because(ReasonCode::InvalidKey, message)
        };
        let wants_nothing = || {
            let idle = wanted == 0 && !digest.has_run && !roster.any_placed;
            idle.then(|| Reason::new(ReasonCode::MembersMissing, "the Job wants no pods"))
        };
        let has_pods = roster.listed.iter().any(|(pod, _)| pod.is_active());
        report.blocker = own_blocker()
            .or_else(misplaced_group)
            .or_else(|| roster.blocker.clone())
            .or_else(|| blueprint?.excess.as_deref().cloned().filter(|_| !has_pods))
            .or_else(|| unready.flatten().filter(|_| !has_pods))
            .or_else(|| job.size.as_ref()?.refusal.clone().filter(|_| !has_pods))
            .or_else(wants_nothing);
        let mut terms = self.terms(&key.namespace, &asks);
        let pods = roster.listed.iter().filter(|(pod, _)| pod.is_active());
        let pods = pods.map(|(pod, _)| (&pod.asks, &pod.digest.blueprint));
        for (asks, blueprint) in blueprint.map(|b| (&asks, b)).into_iter().chain(pods) {
            let bad = self.add_member(&mut terms, asks, blueprint);
            report.blocker = report.blocker.take().or(bad);
        }
        let limit = asks.keys.duration.or(digest.deadline);
        report.spec = Arc::new(JobSpec {
            priority: blueprint.map_or(0, |pod| pod.priority),
            grace: blueprint.map(|pod| pod.grace).unwrap_or_default(),
            roles: roster.roles(wanted, expected.as_ref()),
            minimum,
            lifetime: limit.map_or(Lifetime::Open, Lifetime::Limited),
            quota_charge: job.charge(minimum).map(Box::new),
            trace: digest.trace.as_deref().copied(),
            ..terms
        });
        if let Some(labels) = &digest.labels {
            report.labels = labels.clone();
        }
        report.suspension = run;
        report.ending =
            ending.map(|it| super::slurm::with_cause(it, self.all_members(&report.key)));
    }

    /// What a Job's next pod is likely to ask for.
    fn expected<'a>(&'a self, key: &WorkloadKey, job: &'a Job) -> Option<&'a Blueprint> {
        let sample = self.workloads.get(key)?.sample.as_deref();
        let template = job.size.as_ref().map(|size| &size.blueprint);
        sample.map(|(_, blueprint)| blueprint).or(template)
    }

    /// The shape of a pod yet to be made to this blueprint, and why its claims are not ready.
    fn next_pod(&self, key: &WorkloadKey, blueprint: &Blueprint) -> (Shape, Option<Reason>) {
        if blueprint.claims.is_empty() {
            return (blueprint.shape.clone(), None);
        }
        let claims = blueprint.claims.iter().map(ClaimRef::for_successor);
        let claims: Vec<_> = claims.collect();
        let mut shape = (*blueprint.shape.pod).clone();
        let unready = self
            .storage
            .resolve(&key.namespace, &claims, true, &mut shape);
        (shape.into(), unready)
    }

    fn run(&self, key: &WorkloadKey, job: &Job, roster: &Roster) -> Suspension {
        // Suspension would delete the only evidence of why the Job cannot start as planned.
        let pods_should_stand = || {
            let planned = job.size.as_ref();
            let planned = planned.map(|size| self.next_pod(key, &size.blueprint).0.pod);
            let differs = |(pod, _): &(&Pod, Phase)| {
                let real = &pod.shape().pod;
                pod.is_waiting() && planned.iter().any(|shape| !shape.asks_the_same_as(real))
            };
            roster.blocker.is_some() || roster.listed.iter().any(differs)
        };
        match (job.digest.mark, job.digest.suspended) {
            (Some(SuspendMark::Queue), true) => Suspension::Suspended,
            (Some(SuspendMark::Released), false) if roster.any_placed || !pods_should_stand() => {
                Suspension::Resumed
            }
            _ => Suspension::Untouched,
        }
    }

    /// The part of a spec that depends on keys alone.
    fn terms(&self, namespace: &Namespace, asks: &Asks) -> JobSpec {
        let keys = &asks.keys;
        let queue = (keys.queue.clone()).or_else(|| self.namespace_queue(namespace));
        let default = JobSpec::default();
        JobSpec {
            queue_is_implied: queue.is_none(),
            queue: queue.unwrap_or(default.queue),
            is_gang: keys.min_available.is_some() || keys.topology_required.is_some(),
            may_reserve: keys.reservation.unwrap_or(default.may_reserve),
            topology: Topology {
                required: keys.topology_required.iter().cloned().collect(),
                preferred: keys.topology_preferred.clone().unwrap_or_default(),
            },
            pools: keys.pool.clone().unwrap_or_default(),
            hold: keys.hold == Some(true),
            after: keys.after.clone().unwrap_or_default(),
            submitter: self.submitter(namespace, asks),
            ..default
        }
    }
}
