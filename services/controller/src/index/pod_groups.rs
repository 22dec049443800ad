//! PodGroups: which are ours, what they add to a report, and the status that they should have.

mod kuscia;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::Value;
use sluice_model::{Namespace, Phase, Reason, ReasonCode, Time, WorkloadKey, WorkloadKind};
use sluice_workloads::pod_group::{
    Dialect, Link, Past, PodGroup, Standing,
    kuscia::{TaskPhase, UNLINKED},
};

use super::{Change, Index, Pod, Timer, gangs::Gang, mirrors::Mirror};
use crate::{digest::Asks, fair::Slots, notices::Object};

/// Lets the steps of a group that starts at once share one write.
const STATUS_DELAY: Duration = Duration::from_millis(100);
/// The least time between two writes of one status, and between two looks at a late group.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PodGroupDigest {
    pub(crate) dialect: Dialect,
    pub(crate) name: Arc<str>,
    pub(crate) uid: Arc<str>,
    pub(crate) version: Arc<str>,
    pub(crate) created_at: Time,
    pub(crate) expires: Option<Instant>,
    pub(crate) asks: Arc<Asks>,
    pub(crate) spec: PodGroup,
    pub(crate) status: Value,
    /// Whether Sluice answers to the name of its dialect's scheduler.
    pub(crate) aliased: bool,
    pub(crate) exempt: bool,
    /// It is the TaskResource of a party in another cluster, which writes its status.
    pub(crate) remote: bool,
}

#[derive(Debug)]
pub(super) struct Known {
    pub(super) digest: PodGroupDigest,
    past: Past,
    had_our_pods: bool,
    /// Its first run is over, and with it its claim to a `minResources`.
    spent: bool,
    /// Kept while it has pods, so that their terms do not change under them.
    pub(super) deleted: bool,
}

pub(super) fn id(dialect: Dialect, name: &str) -> Arc<str> {
    format!("{}/{name}", dialect.api_version()).into()
}

pub(crate) fn key(dialect: Dialect, namespace: Namespace, name: &str) -> WorkloadKey {
    WorkloadKey {
        kind: WorkloadKind::Group,
        namespace,
        id: id(dialect, name),
    }
}

fn missing(dialect: Dialect, name: &str) -> Reason {
    let (kind, version) = (dialect.kind(), dialect.api_version());
    let message = match (dialect, name) {
        (Dialect::Kuscia, UNLINKED) => "no TaskResourceGroup has linked its pods yet".into(),
        _ => format!("its {kind} {name} ({version}) does not exist, or cannot be read"),
    };
    Reason::new(ReasonCode::ObjectMissing, message)
}

pub(super) fn without_object(link: &Link) -> Gang {
    Gang {
        minimum: link.minimum.unwrap_or(1),
        blocker: (link.minimum.is_none()).then(|| missing(link.dialect, &link.name)),
        ..Gang::default()
    }
}

fn tally<'a>(pods: impl Iterator<Item = &'a Pod>, past: Past) -> Standing {
    let mut standing = Standing::default();
    for pod in pods {
        match pod.phase() {
            Some(Phase::Waiting) => standing.waiting += 1,
            // They are left over from an earlier group of this name.
            _ if past != Past::Ran => {}
            Some(Phase::Bound(_)) if pod.digest.running => standing.running += 1,
            Some(Phase::Bound(_) | Phase::Pinned(_)) => standing.starting += 1,
            Some(Phase::Succeeded) => standing.succeeded += 1,
            Some(Phase::Failed | Phase::Rejected) => standing.failed += 1,
            Some(Phase::Terminating(_)) | None => {}
        }
    }
    standing
}

/// Until its minimum is placed, shows only as many pods of each task as that minimum may have.
fn keep_to_tasks(spec: &PodGroup, pods: &mut Vec<&Pod>) {
    let counts = |pod: &Pod| pod.is_placed() || pod.phase() == Some(Phase::Succeeded);
    if spec.tasks.is_empty() || pods.iter().filter(|p| counts(p)).count() >= spec.minimum as usize {
        return;
    }
    let mut tasks = spec.tasks.clone();
    let mut any = spec.minimum.saturating_sub(tasks.values().sum());
    pods.sort_by_key(|pod| (pod.is_waiting(), pod.digest.created_at));
    pods.retain(|pod| {
        if !counts(pod) && !pod.is_waiting() {
            return true;
        }
        let task = pod.digest.link.as_ref().and_then(|it| it.task.as_ref());
        let own = task.and_then(|task| tasks.get_mut(task));
        let left = own.filter(|left| **left > 0).unwrap_or(&mut any);
        let has_place = *left > 0;
        *left = left.saturating_sub(1);
        has_place || !pod.is_waiting()
    });
}

impl Index {
    pub(super) fn observe_pod_group(
        &mut self,
        change: Change<WorkloadKey, Box<PodGroupDigest>>,
        now: Instant,
    ) {
        let (key, digest) = change.outcome();
        let known = self.pod_groups.remove(&key);
        let group = match (digest, known) {
            (Some(digest), Some(known)) if known.digest.uid == digest.uid => Known {
                past: known.past.max(digest.dialect.past(&digest.status)),
                digest: *digest,
                deleted: false,
                ..known
            },
            (Some(digest), _) => Known {
                past: digest.dialect.past(&digest.status),
                digest: *digest,
                had_our_pods: false,
                spent: false,
                deleted: false,
            },
            (None, Some(known)) if self.workloads.contains_key(&key) => Known {
                deleted: true,
                ..known
            },
            (None, _) => return,
        };
        if let Some(at) = group.digest.expires.filter(|_| group.past == Past::Fresh) {
            self.timers.insert((at, Timer::Expire(key.clone())));
        }
        self.pod_groups.insert(key.clone(), group);
        self.track_pod_group(&key);
        self.suspect_pod_group(&key, now);
    }

    fn is_ours(&self, key: &WorkloadKey, group: &Known) -> bool {
        let is_claimed = group.digest.aliased || self.is_managed(&key.namespace);
        let is_remote = group.digest.remote || self.partnership(&key.namespace).is_some();
        !group.deleted && !group.digest.exempt && !is_remote && (is_claimed || group.had_our_pods)
    }

    pub(super) fn is_declared(&self, key: &WorkloadKey) -> bool {
        let group = self.pod_groups.get(key).filter(|it| !it.digest.is_task());
        group.is_some_and(|group| group.past == Past::Fresh && self.is_ours(key, group))
    }

    /// The PodGroup of a workload that has yet to start.
    pub(crate) fn declaration(&self, key: &WorkloadKey) -> Option<Object> {
        let group = self.pod_groups.get(key).filter(|_| self.is_declared(key));
        group.map(|group| group.digest.object())
    }

    /// Gives a PodGroup a workload if it should have one, and marks that.
    fn track_pod_group(&mut self, key: &WorkloadKey) {
        if let Some(group) = self.pod_groups.get(key).filter(|_| self.is_declared(key)) {
            let workload = self.workloads.entry(key.clone()).or_default();
            workload.name = group.digest.name.clone();
            workload.created_at = group.digest.created_at;
        } else if self.workloads.get(key).is_some_and(|it| !it.announced) {
            self.drop_if_empty(key);
        }
        self.touch(key);
    }

    pub(super) fn track_pod_groups_in(&mut self, namespace: &Namespace) {
        let inside = self
            .pod_groups
            .keys()
            .filter(|it| it.namespace == *namespace);
        for key in inside.cloned().collect::<Vec<_>>() {
            self.track_pod_group(&key);
        }
    }

    /// Notes what a group's pods show of its past.
    pub(super) fn review_pod_group(&mut self, key: &WorkloadKey) {
        let Some(group) = self.pod_groups.get(key) else {
            return;
        };
        let (mut any, mut any_placed, mut any_ran) = (false, false, false);
        for pod in self.all_members(key) {
            let is_its_own = pod.digest.created_at >= group.digest.created_at;
            any = true;
            any_placed |= pod.is_placed();
            any_ran |= is_its_own && pod.digest.node.is_some();
        }
        if let Some(group) = self.pod_groups.get_mut(key) {
            group.had_our_pods |= any;
            if group.past == Past::Fresh && (any_placed || any_ran) {
                group.past = Past::Ran;
            }
            group.spent |= group.past != Past::Fresh && !any_placed;
        }
    }

    pub(super) fn expire_pod_group(&mut self, key: WorkloadKey, now: Instant) {
        self.review_pod_group(&key);
        // Only the queue knows that no bind is on its way.
        let progress = self.workloads.get(&key).and_then(|w| w.mirror.progress());
        let waits = self.outbox.is_some() && progress.is_some_and(|it| it.state.is_waiting());
        let has_workload = self.workloads.contains_key(&key);
        let is_late = |group: &&mut Known| {
            group.past == Past::Fresh && group.digest.expires.is_some_and(|at| at <= now)
        };
        let Some(group) = self.pod_groups.get_mut(&key).filter(is_late) else {
            return;
        };
        if waits {
            group.past = Past::TimedOut;
            self.touch(&key);
        } else if has_workload {
            self.timers.insert((now + PAUSE, Timer::Expire(key)));
        }
    }

    pub(super) fn pod_group_gang(&self, key: &WorkloadKey, pods: &mut Vec<&Pod>) -> Option<Gang> {
        let group = self.pod_groups.get(key)?;
        let (digest, spec) = (&group.digest, &group.digest.spec);
        keep_to_tasks(spec, pods);
        let task_blocker = digest.task_blocker(pods);
        let mut own = Asks::default();
        own.keys.queue = spec.queue.clone();
        let asks = digest.asks.or(&Arc::new(own));
        let class = (spec.priority_class.as_ref()).map(|name| (name, self.priority_class(name)));
        let blocker = match class {
            _ if group.deleted => Some(missing(digest.dialect, &digest.name)),
            _ if group.past == Past::TimedOut => Some(Reason::new(
                ReasonCode::StartTimeout,
                "its PodGroup did not start within scheduleTimeoutSeconds; delete it and create it again",
            )),
            Some((name, None)) => Some(Reason::new(
                ReasonCode::ObjectMissing,
                format!("its PodGroup's PriorityClass {name} does not exist"),
            )),
            _ => task_blocker.or_else(|| spec.refusal.clone()),
        };
        let class = class.and_then(|(_, class)| class);
        // Pods that have done their part are not waited for again.
        let included = pods.iter().copied().filter(|pod| digest.includes(pod));
        let done = tally(included, group.past).succeeded;
        let min_resources = (!group.spent && !group.deleted).then(|| spec.min_resources.clone());
        Some(Gang {
            asks: class.map_or(asks.clone(), |class| asks.or(class)),
            minimum: spec.minimum.saturating_sub(done),
            min_resources: min_resources.unwrap_or_default(),
            start_timeout: spec.start_timeout,
            priority: class.and_then(|class| class.priority),
            application: spec.application.clone(),
            topology: spec.topology.clone(),
            nodes: spec.nodes.clone(),
            declared: self.is_declared(key).then_some(digest.created_at),
            created_at: digest.is_task().then_some(digest.created_at),
            blocker,
            awaits_quorum: digest.task_phase().is_some_and(TaskPhase::awaits_quorum),
            only_blocks: false,
        })
    }

    pub(super) fn suspect_pod_group(&mut self, key: &WorkloadKey, now: Instant) {
        if self.outbox.is_some() && self.pod_groups.contains_key(key) {
            self.mirrors
                .pod_groups
                .add(&key.namespace, key, now + STATUS_DELAY);
        }
    }

    /// A status to write. It comes up again until the watch shows it.
    pub(super) fn next_pod_group_status(
        &mut self,
        slots: &Slots,
        now: Instant,
        stamp: &str,
    ) -> Option<Mirror> {
        while let Some(key) = self.mirrors.pod_groups.next(now, |it| slots.admit(it)) {
            self.review_pod_group(&key);
            if let Some(write) = self.pod_group_status(&key, stamp) {
                self.mirrors
                    .pod_groups
                    .add(&key.namespace, &key, now + PAUSE);
                return Some(write);
            }
        }
        None
    }

    fn pod_group_status(&self, key: &WorkloadKey, stamp: &str) -> Option<Mirror> {
        let group = self
            .pod_groups
            .get(key)
            .filter(|it| self.is_ours(key, it))?;
        let (digest, heard) = (&group.digest, self.workloads.get(key).map(|w| &w.mirror));
        let progress = heard.and_then(|it| it.progress());
        let admitted = match group.past {
            // Only the queue knows whether pods hold room, but with no pods nothing does.
            _ if digest.is_task() => heard.is_some() && progress?.admitted,
            Past::Fresh => progress.filter(|it| !it.state.is_finished())?.admitted,
            Past::Ran | Past::TimedOut => false,
        };
        let standing = Standing {
            past: group.past,
            admitted,
            holding: progress.is_some_and(|it| it.holding),
            reason: heard.and_then(|it| it.reason.clone()),
            minimum: digest.spec.minimum,
            ..tally(self.all_members(key), group.past)
        };
        let status = digest.dialect.status(&standing, &digest.status, stamp)?;
        let (namespace, object) = (key.namespace.clone(), digest.object());
        Some(match digest.is_task() {
            true => Mirror::TaskResource {
                namespace,
                object,
                version: digest.version.clone(),
                status,
            },
            false => Mirror::PodGroup {
                namespace,
                object,
                status,
            },
        })
    }
}

impl PodGroupDigest {
    fn is_task(&self) -> bool {
        self.dialect == Dialect::Kuscia
    }

    pub(super) fn object(&self) -> Object {
        Object {
            api_version: self.dialect.api_version(),
            kind: self.dialect.kind(),
            name: self.name.clone(),
            uid: self.uid.clone(),
        }
    }
}
