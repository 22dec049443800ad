//! Describing one workload, or one item of the inventory, to the queue. It changes nothing.

pub(crate) mod inventory;
mod roster;
mod similarity_keys;
mod slurm;

use std::{sync::Arc, time::Duration};

use sluice_model::{
    Ending, JobSpec, Lifetime, Namespace, Phase, Reason, ReasonCode, Report, Suspension, Topology,
    WorkloadKey, WorkloadKind,
};
use sluice_workloads::{
    Asks, ClaimRef,
    keys::{self, Keys, SuspendMark},
    limits,
};

use self::roster::{Roster, Wish};
use crate::{
    adapters::Adapters,
    digest::{Blueprint, NO_LABELS, Shape},
    gang::Gang,
    view::View,
    workloads::{Job, Pod},
};

/// Absent if there is no such workload. Its templates must have been sized, and its claims resolved.
///
/// Its own objects speak first, then its gang, then the adapters' hooks. A later blocker replaces an
/// earlier one, and a workload that has ended has none.
pub(crate) fn workload(key: &WorkloadKey, view: View, adapters: &Adapters) -> Option<Report> {
    let (workload, job) = (view.workloads.get(key)?, view.workloads.job(key));
    let mut pods: Vec<_> = view.workloads.all_members(key).collect();
    let gang = adapters.gang(key, &mut pods, view);
    let roster = Roster::new(&pods);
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
        object_kind: job
            .map_or(key.kind.as_str(), |job| job.digest.kind.kind().kind)
            .into(),
    };

    match job {
        Some(job) => describe_job(view, job, &roster, &mut report),
        None => describe_pods(view, pods.clone(), gang.as_ref(), &roster, &mut report),
    }
    if let Some(gang) = gang {
        gang.apply(roster.any_placed, &mut report);
    }
    if !roster.any_placed {
        let refusal = adapters
            .iter()
            .find_map(|it| it.refusal(&key.namespace, view));
        report.blocker = refusal.or(report.blocker.take());
    }
    adapters
        .hooks()
        .for_each(|it| it.amend_report(&pods, &mut report, view));
    slurm::steer_from_refusal(view, &pods, &mut report);
    if let Some(excess) = limits::gang_excess(&report.spec.roles).filter(|_| !roster.any_placed) {
        report.blocker = because(ReasonCode::Unsupported, excess);
    }
    if report.ending.is_some() {
        report.blocker = None;
    }
    let similarity_keys = similarity_keys::of(view.workloads, &pods, &report);
    Arc::make_mut(&mut report.spec).similarity_keys = similarity_keys;

    Some(report)
}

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

/// A pod, a group, or the pods of a Job that does not exist.
fn describe_pods(
    view: View,
    mut pods: Vec<&Pod>,
    gang: Option<&Gang>,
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
        (WorkloadKind::Suspendable, _) => Some(Ending::Vanished),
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
    let asks = shared_asks(&pods).or(&gang.map_or_else(Asks::none, Gang::asks));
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
    let mut terms = terms(view, &report.key.namespace, &asks);

    terms.is_gang =
        kind == WorkloadKind::Group && (terms.is_gang || gang.is_none_or(|it| !it.is_loose));
    terms.preemption.divisible = kind == WorkloadKind::Group;
    for pod in &pods {
        let bad = add_member(view, &mut terms, &pod.asks, &pod.digest.blueprint);
        report.blocker = report.blocker.take().or(bad);
    }
    report.spec = Arc::new(JobSpec {
        priority: blueprints().map(|pod| pod.priority).max().unwrap_or(0),
        grace: blueprints().map(|pod| pod.grace).max().unwrap_or_default(),
        roles: roster.roles(
            &[Wish {
                wanted,
                expected: None,
                is_indexed: false,
            }],
            |_| 0,
        ),
        minimum: size.unwrap_or(1),
        lifetime: lifetime(&pods, asks.keys.duration),
        service: pods.first().and_then(|pod| pod.service()),
        trace,
        ..terms
    });
}

fn describe_job(view: View, job: &Job, roster: &Roster, report: &mut Report) {
    let (key, digest) = (&report.key, &job.digest);
    let workloads = view.workloads;
    let asks = workloads.job_asks(job);
    let became_group = digest.mark.is_none() && workloads.queues_as_pods(job) && !roster.any_placed;
    // Once its namespace has opted out, the pods of a Job that we resumed go to another scheduler.
    let is_managed = view.inventory.namespace(&key.namespace).is_none()
        || view.inventory.is_managed(&key.namespace);
    let has_left = !is_managed && !digest.names_us && !digest.suspended && roster.listed.is_empty();
    let ending = (digest.ending.clone()).or((became_group || has_left).then_some(Ending::Deleted));
    let blueprints = || {
        workloads
            .pod_sets(key)
            .filter_map(|set| workloads.expected(key, set))
    };
    let slots = match ending {
        Some(_) => Vec::new(),
        None => workloads.slots_by_set(key),
    };
    let wanted = slots.iter().copied().fold(0, u32::saturating_add);
    let minimum = workloads.minimum_of(job, wanted);
    let (mut wishes, mut unready) = (Vec::new(), None);
    for (index, set) in digest.pod_sets.iter().enumerate() {
        let (expected, problem) = workloads
            .expected(key, index)
            .map(|it| next_pod(view, key, it))
            .unzip();
        unready = unready.or(problem.flatten());
        wishes.push(Wish {
            wanted: slots.get(index).copied().unwrap_or(0),
            expected,
            is_indexed: set.is_indexed,
        });
    }
    let suspension = suspension(view, key, job, roster);
    let kind = digest.kind.kind().kind;
    let own_blocker = || match (digest.suspended, suspension) {
        (true, Suspension::Untouched) => because(
            ReasonCode::Suspended,
            format!("its user suspended the {kind}"),
        ),
        _ => asks.bad.clone(),
    };
    let misplaced_group = || {
        asks.keys.group.as_ref()?;
        let group = keys::GROUP;
        let message = format!("{group} must be on a {kind} or its template from its creation");
        because(ReasonCode::InvalidKey, message)
    };
    let wants_nothing = || {
        let idle = wanted == 0 && !digest.has_run && !roster.any_placed;
        idle.then(|| {
            Reason::new(
                ReasonCode::MembersMissing,
                format!("the {kind} wants no pods"),
            )
        })
    };
    let has_pods = roster.listed.iter().any(|(pod, _)| pod.is_active());
    report.blocker = own_blocker()
        .or_else(misplaced_group)
        .or_else(|| roster.blocker.clone())
        .or_else(|| {
            blueprints()
                .find_map(|it| it.excess.as_deref().cloned())
                .filter(|_| !has_pods)
        })
        .or_else(|| unready.filter(|_| !has_pods))
        .or_else(|| {
            workloads
                .pod_sets(key)
                .find_map(|set| job.size(set)?.refusal.clone())
                .filter(|_| !has_pods)
        })
        .or_else(wants_nothing);
    let mut terms = terms(view, &key.namespace, &asks);
    let pods = roster.listed.iter().filter(|(pod, _)| pod.is_active());
    let pods = pods.map(|(pod, _)| (&pod.asks, &pod.digest.blueprint));
    for (asks, blueprint) in blueprints().map(|it| (&asks, it)).chain(pods) {
        let bad = add_member(view, &mut terms, asks, blueprint);
        report.blocker = report.blocker.take().or(bad);
    }
    let limit = asks.keys.duration.or(digest.deadline);
    report.spec = Arc::new(JobSpec {
        priority: blueprints().map(|pod| pod.priority).max().unwrap_or(0),
        grace: blueprints().map(|pod| pod.grace).max().unwrap_or_default(),
        roles: roster.roles(&wishes, |pod| {
            digest.set_of(&pod.digest.blueprint.shape().labels)
        }),
        minimum,
        lifetime: limit.map_or(Lifetime::Open, Lifetime::Limited),
        quota_charge: job.charge(minimum).map(Box::new),
        trace: digest.trace.as_deref().copied(),
        ..terms
    });
    if let Some(labels) = &digest.labels {
        report.labels = labels.clone();
    }
    report.suspension = suspension;
    report.ending = ending.map(|it| slurm::with_cause(it, workloads.all_members(&report.key)));
}

/// The shape of a pod yet to be made to this blueprint, and why its claims are not ready.
fn next_pod(view: View, key: &WorkloadKey, blueprint: &Blueprint) -> (Shape, Option<Reason>) {
    if blueprint.claims.is_empty() {
        return (blueprint.shape.clone(), None);
    }
    let claims = blueprint.claims.iter().map(ClaimRef::for_successor);
    let claims: Vec<_> = claims.collect();
    let mut shape = (*blueprint.shape.pod).clone();
    let unready = view
        .inventory
        .storage()
        .resolve(&key.namespace, &claims, true, &mut shape);
    (shape.into(), unready)
}

/// Whether the queue may suspend or resume the Job.
fn suspension(view: View, key: &WorkloadKey, job: &Job, roster: &Roster) -> Suspension {
    // Suspension would delete the only evidence of why the Job cannot start as planned.
    let pods_should_stand = || {
        let plan = |set| Some(next_pod(view, key, &job.size(set)?.blueprint).0.pod);
        let planned = Vec::from_iter(view.workloads.pod_sets(key).map(plan));
        let differs = |(pod, _): &(&Pod, Phase)| {
            let real = &pod.shape().pod;
            let planned = planned
                .get(job.digest.set_of(&real.labels))
                .and_then(Option::as_ref);
            pod.is_waiting() && planned.is_some_and(|shape| !shape.asks_the_same_as(real))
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
fn terms(view: View, namespace: &Namespace, asks: &Asks) -> JobSpec {
    let keys = &asks.keys;
    let queue = (keys.queue.clone()).or_else(|| view.inventory.namespace_queue(namespace));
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
        submitter: view.inventory.submitter(namespace, asks),
        ..default
    }
}

/// Adds one member's terms to a spec, and returns what is wrong with its PriorityClass.
fn add_member(
    view: View,
    spec: &mut JobSpec,
    asks: &Asks,
    blueprint: &Blueprint,
) -> Option<Reason> {
    let class = blueprint.priority_class.as_deref();
    let class = class.and_then(|name| view.inventory.priority_class(name));
    let mut terms = asks.preemption.clone();
    if let Some(class) = class {
        terms = terms.or(&class.preemption);
    }
    let terms = terms.with_policy(blueprint.never_preempts);
    terms.join(&mut spec.preemption);
    class?.bad.clone()
}
