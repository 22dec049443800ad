//! PodGroups of every dialect: which are ours, what they add to a report, and the status that they should have.

mod object;

use std::{sync::Arc, time::Duration};

use serde_json::json;
use sluice_controller_core::{
    Adapter, AdapterWatch, Agenda, Change, Context, Declaration, Detail, Gang, GroupRef, Instant,
    Mark, Named, Object, Pod, PodReader, Slots, Source, Timers, Update, View,
    request::{Call, StatusWrite},
    rfc3339,
    tables::Map,
};
use sluice_model::{Namespace, Phase, Reason, ReasonCode, WorkloadKey, WorkloadKind};
use sluice_workloads::{
    Asks, ManagedPods, ObjectKind,
    pod_group::{
        Dialect, GroupProgress, Link, Past, PodGroup,
        kuscia::{self, PARTNER, ROLE, TaskPhase, UNLINKED},
    },
};

use self::object::{Member, PodGroupDigest};
use crate::settings::Settings;

/// Lets the steps of a group that starts at once share one write.
const STATUS_DELAY: Duration = Duration::from_millis(100);
/// The least time between two writes of one status, and between two looks at a late group.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct PodGroups {
    managed: ManagedPods,
    all: Map<WorkloadKey, Known>,
    /// When each group that has not started is out of time.
    expiries: Timers<WorkloadKey>,
    /// Groups whose status may be out of date.
    statuses: Agenda<WorkloadKey>,
}

/// A PodGroup, with what its pods have shown of its past.
#[derive(Debug)]
struct Known {
    digest: PodGroupDigest,
    past: Past,
    had_our_pods: bool,
    /// Its first run is over, and with it its claim to a `minResources`.
    spent: bool,
    /// Kept while it has pods, so that their terms do not change under them.
    deleted: bool,
}

fn id(dialect: Dialect, name: &str) -> Arc<str> {
    format!("{}/{name}", dialect.api_version()).into()
}

fn key(dialect: Dialect, namespace: Namespace, name: &str) -> WorkloadKey {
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

fn without_object(link: &Link) -> Gang {
    Gang {
        minimum: link.minimum.unwrap_or(1),
        blocker: (link.minimum.is_none()).then(|| missing(link.dialect, &link.name)),
        ..Gang::default()
    }
}

fn tally<'a>(pods: impl Iterator<Item = &'a Pod>, past: Past) -> GroupProgress {
    let mut progress = GroupProgress::default();
    for pod in pods {
        match pod.phase() {
            Some(Phase::Waiting) => progress.waiting += 1,
            // They are left over from an earlier group of this name.
            _ if past != Past::Ran => {}
            Some(Phase::Bound(_)) if Member::of(pod).is_some_and(|it| it.is_running) => {
                progress.running += 1
            }
            Some(Phase::Bound(_) | Phase::Pinned(_)) => progress.starting += 1,
            Some(Phase::Succeeded) => progress.succeeded += 1,
            Some(Phase::Failed | Phase::Rejected) => progress.failed += 1,
            Some(Phase::Terminating(_)) | None => {}
        }
    }
    progress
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
        let task = Member::of(pod).and_then(|it| it.link.task.as_ref());
        let own = task.and_then(|task| tasks.get_mut(task));
        let left = own.filter(|left| **left > 0).unwrap_or(&mut any);
        let has_place = *left > 0;
        *left = left.saturating_sub(1);
        has_place || !pod.is_waiting()
    });
}

/// How a workload's pods name their PodGroup.
fn link_of<'a>(key: &WorkloadKey, view: View<'a>) -> Option<&'a Link> {
    view.workloads.get(key)?.group.as_ref()?.detail.get()
}

impl PodGroups {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            managed: settings.managed.clone(),
            all: Map::default(),
            expiries: Timers::default(),
            statuses: Agenda::default(),
        }
    }

    fn is_ours(&self, key: &WorkloadKey, group: &Known, view: View) -> bool {
        let is_claimed = group.digest.aliased || view.inventory.is_managed(&key.namespace);
        let is_remote = group.digest.remote || self.refusal(&key.namespace, view).is_some();
        !group.deleted && !group.digest.exempt && !is_remote && (is_claimed || group.had_our_pods)
    }

    /// Notes what a group's pods show of its past.
    fn review(&mut self, key: &WorkloadKey, view: View) {
        let Some(group) = self.all.get(key) else {
            return;
        };
        let (mut any, mut any_placed, mut any_ran) = (false, false, false);
        for pod in view.workloads.all_members(key) {
            let is_its_own = pod.digest.created_at >= group.digest.created_at;
            any = true;
            any_placed |= pod.is_placed();
            any_ran |= is_its_own && pod.digest.node.is_some();
        }
        if let Some(group) = self.all.get_mut(key) {
            group.had_our_pods |= any;
            if group.past == Past::Fresh && (any_placed || any_ran) {
                group.past = Past::Ran;
            }
            group.spent |= group.past != Past::Fresh && !any_placed;
        }
    }

    fn expire(&mut self, key: WorkloadKey, context: &mut Context) {
        let (view, now) = (context.view, context.now.instant);
        self.review(&key, view);
        // Only the queue knows that no bind is on its way.
        let progress = view
            .workloads
            .get(&key)
            .and_then(|w| w.heard.progress.as_ref());
        let waits = context.is_reporting && progress.is_some_and(|it| it.state.is_waiting());
        let has_workload = view.workloads.get(&key).is_some();
        let is_late = |group: &&mut Known| {
            group.past == Past::Fresh && group.digest.expires.is_some_and(|at| at <= now)
        };
        let Some(group) = self.all.get_mut(&key).filter(is_late) else {
            return;
        };
        if waits {
            group.past = Past::TimedOut;
            context.dirty.workload(&key);
        } else if has_workload {
            self.expiries.set(now + PAUSE, key);
        }
    }

    fn mark_status_dirty(&mut self, key: &WorkloadKey, context: &Context) {
        if context.is_reporting && self.all.contains_key(key) {
            self.statuses
                .add(&key.namespace, key, context.now.instant + STATUS_DELAY);
        }
    }

    fn status(&self, key: &WorkloadKey, context: &Context) -> Option<Call> {
        let view = context.view;
        let group = self.all.get(key).filter(|it| self.is_ours(key, it, view))?;
        let (digest, heard) = (&group.digest, view.workloads.get(key).map(|w| &w.heard));
        let progress = heard.and_then(|it| it.progress.as_ref());
        let admitted = match group.past {
            // Only the queue knows whether pods hold room, but with no pods nothing does.
            _ if digest.is_task() => heard.is_some() && progress?.admitted,
            Past::Fresh => progress.filter(|it| !it.state.is_finished())?.admitted,
            Past::Ran | Past::TimedOut => false,
        };
        let progress = GroupProgress {
            past: group.past,
            admitted,
            holding: progress.is_some_and(|it| it.holding),
            reason: heard.and_then(|it| it.reason.clone()),
            minimum: digest.spec.minimum,
            ..tally(view.workloads.all_members(key), group.past)
        };
        let status =
            digest
                .dialect
                .status(&progress, &digest.status, &rfc3339(context.now.wall))?;

        let (kind, name) = (digest.dialect.object_kind(), digest.name.clone());
        Some(match digest.is_task() {
            // Its group writes its status too, so this is only for the version that was seen.
            true => Call::Merge(
                kind,
                name,
                json!({"metadata": {"resourceVersion": digest.version}, "status": status}),
            ),
            false => Call::MergeAnyStatus(
                kind,
                name,
                json!({"metadata": {"uid": digest.uid}, "status": status}),
            ),
        })
    }
}

impl Adapter for PodGroups {
    fn watches(&self) -> Vec<AdapterWatch> {
        Dialect::ALL
            .map(|it| AdapterWatch::Plain(it.object_kind()))
            .into()
    }

    fn pod_readers(&self) -> Vec<PodReader> {
        vec![Member::read]
    }

    fn namespace_labels(&self) -> &'static [&'static str] {
        &[ROLE]
    }

    fn observe(
        &mut self,
        kind: ObjectKind,
        change: Change<Named, Box<Object>>,
        context: &mut Context,
    ) {
        let Some(dialect) = Dialect::ALL.into_iter().find(|it| it.object_kind() == kind) else {
            return;
        };
        let ((namespace, name), object) = change.outcome();
        let key = key(dialect, namespace, &name);
        let digest =
            object.map(|it| PodGroupDigest::read(dialect, &it, &self.managed, context.now));
        let known = self.all.remove(&key);
        let group = match (digest, known) {
            (Some(digest), Some(known)) if known.digest.uid == digest.uid => Known {
                past: known.past.max(digest.dialect.past(&digest.status)),
                digest,
                deleted: false,
                ..known
            },
            (Some(digest), _) => Known {
                past: digest.dialect.past(&digest.status),
                digest,
                had_our_pods: false,
                spent: false,
                deleted: false,
            },
            (None, Some(known)) if context.view.workloads.get(&key).is_some() => Known {
                deleted: true,
                ..known
            },
            (None, _) => return,
        };
        if let Some(at) = group.digest.expires.filter(|_| group.past == Past::Fresh) {
            self.expiries.set(at, key.clone());
        }
        self.all.insert(key.clone(), group);
        self.mark_status_dirty(&key, context);
        context.dirty.mark(Mark::Declaration(key));
    }

    fn update(&mut self, update: &Update, context: &mut Context) {
        match update {
            Update::Describing(key) => self.review(key, context.view),
            Update::Described(key) | Update::Progress(key) | Update::Reason(key) => {
                self.mark_status_dirty(key, context)
            }
            Update::Dropped(key) if self.all.get(key).is_some_and(|it| it.deleted) => {
                drop(self.all.remove(key))
            }
            Update::Namespace(namespace) => {
                for key in self.all.keys().filter(|it| it.namespace == *namespace) {
                    context.dirty.mark(Mark::Declaration(key.clone()));
                }
            }
            Update::PriorityClasses => self.all.keys().for_each(|key| context.dirty.workload(key)),
            Update::StreamOpened => {
                for key in self.all.keys() {
                    self.statuses.add(&key.namespace, key, context.now.instant);
                }
            }
            _ => {}
        }
    }

    fn next_wake(&self) -> Option<Instant> {
        self.expiries.due()
    }

    fn tick(&mut self, context: &mut Context) {
        while let Some(key) = self.expiries.pop(context.now.instant) {
            self.expire(key, context);
        }
    }

    fn group_of(&self, pod: &Pod, _: View) -> Option<GroupRef> {
        let link = &Member::of(pod)?.link;
        Some(GroupRef {
            id: id(link.dialect, &link.name),
            name: link.name.as_str().into(),
            detail: Detail::new(link.clone()),
        })
    }

    fn gang(&self, key: &WorkloadKey, pods: &mut Vec<&Pod>, view: View) -> Option<Gang> {
        let Some(group) = self.all.get(key) else {
            return link_of(key, view).map(without_object);
        };
        let (digest, spec) = (&group.digest, &group.digest.spec);
        keep_to_tasks(spec, pods);
        let task_blocker = digest.task_blocker(pods);
        let mut own = Asks::default();
        own.keys.queue = spec.queue.clone();
        let asks = digest.asks.or(&Arc::new(own));
        let class =
            (spec.priority_class.as_ref()).map(|name| (name, view.inventory.priority_class(name)));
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
            declared: self.declaration(key, view).map(|it| it.created_at),
            created_at: digest.is_task().then_some(digest.created_at),
            blocker,
            awaits_quorum: digest.task_phase().is_some_and(TaskPhase::awaits_quorum),
            ..Gang::default()
        })
    }

    fn source(&self, key: &WorkloadKey, view: View) -> Option<Source> {
        match self.all.get(key) {
            Some(group) if group.deleted => Some(Source::Missing),
            Some(group) => Some(Source::Object(group.digest.object())),
            // A link that gives the group's size needs no object.
            None => link_of(key, view)?
                .minimum
                .is_none()
                .then_some(Source::Missing),
        }
    }

    fn declaration(&self, key: &WorkloadKey, view: View) -> Option<Declaration> {
        let group = self.all.get(key).filter(|it| !it.digest.is_task())?;
        (group.past == Past::Fresh && self.is_ours(key, group, view)).then(|| Declaration {
            object: group.digest.object(),
            created_at: group.digest.created_at,
        })
    }

    /// To Kuscia, a namespace may stand for another cluster's party.
    fn refusal(&self, namespace: &Namespace, view: View) -> Option<Reason> {
        kuscia::is_partner(view.inventory.namespace(namespace)?).then(|| {
            let message = format!(
                "its namespace has the label {ROLE}={PARTNER}, so it runs nothing in this cluster"
            );
            Reason::new(ReasonCode::Unsupported, message)
        })
    }

    fn next_write_due(&self) -> Option<Instant> {
        self.statuses.due()
    }

    /// A status comes up again until the watch shows it.
    fn next_write(&mut self, slots: &Slots, context: &mut Context) -> Option<StatusWrite> {
        let now = context.now.instant;
        loop {
            let key = self.statuses.next(now, |it| slots.admit(it))?;
            self.review(&key, context.view);
            if let Some(call) = self.status(&key, context) {
                self.statuses.add(&key.namespace, &key, now + PAUSE);
                return Some(StatusWrite::new(&key.namespace, call));
            }
        }
    }
}
