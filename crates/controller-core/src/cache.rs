//! The parts that follow from the watches, and the carrying of marks between them.
//!
//! [`Cache::observe`] takes in a change, and [`Cache::propagate`] hands each mark that this leaves
//! to the parts that it concerns. [`Cache::flush`] describes whatever is marked, and returns the
//! descriptions that differ from those last sent.

mod flush;

use std::time::Duration;

use sluice_model::fair::Slots;
use sluice_model::{Interner, JobSpec, Notice, Progress, QueueStatus, State, WorkloadKey};

use crate::{
    adapter::{Adapter, AdapterWatch, Context},
    adapters::{AdapterId, Adapters},
    arrivals::Arrivals,
    cleanup::Cleanup,
    conditions::Conditions,
    details::Detail,
    digest::{Digester, OwnerId, Size, Template, TemplateId},
    dirty::{Dirty, Mark, Update},
    inventory::Inventory,
    io::Seen,
    notices::Notices,
    objects::Object,
    pacing::Pace,
    queue_statuses::QueueStatuses,
    reporter::Reporter,
    request::{CleanupTask, StatusWrite, Target, Write},
    settings::Settings,
    tables::Change,
    time::{Instant, Now},
    view::View,
    workloads::{Scope, Workloads},
};

/// A part that writes events or statuses. Each has its own pace and its own budget of requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Writer {
    Notices,
    QueueStatuses,
    Conditions,
    Adapter(AdapterId),
}

pub(crate) struct Cache {
    digester: Digester,
    inventory: Inventory,
    workloads: Workloads,
    arrivals: Arrivals,
    adapters: Adapters,
    /// Absent while there is no stream to the queue.
    reporter: Option<Reporter>,
    specs: Interner<JobSpec>,
    cleanup: Cleanup,
    notices: Notices,
    conditions: Conditions,
    queue_statuses: QueueStatuses,
    dirty: Dirty,
}

impl Cache {
    pub(crate) fn new(settings: &Settings, adapters: Vec<Box<dyn Adapter>>) -> Self {
        let adapters = Adapters::new(adapters);
        let labels = adapters
            .iter()
            .flat_map(Adapter::namespace_labels)
            .copied()
            .collect();
        Self {
            digester: Digester::new(settings, adapters.readers()),
            inventory: Inventory::new(settings, labels),
            workloads: Workloads::default(),
            arrivals: Arrivals::default(),
            adapters,
            reporter: None,
            specs: Interner::default(),
            cleanup: Cleanup::new(settings.keep_finished),
            notices: Notices::default(),
            conditions: Conditions::default(),
            queue_statuses: QueueStatuses::default(),
            dirty: Dirty::default(),
        }
    }

    pub(crate) fn digester(&self) -> &Digester {
        &self.digester
    }

    pub(crate) fn adapters(&self) -> &Adapters {
        &self.adapters
    }

    pub(crate) fn view(&self) -> View<'_> {
        View {
            inventory: &self.inventory,
            workloads: &self.workloads,
        }
    }

    /// What a part outside the cache may read, and where it leaves its marks.
    pub(crate) fn lend(&mut self) -> (View<'_>, &Adapters, &mut Dirty) {
        (
            View {
                inventory: &self.inventory,
                workloads: &self.workloads,
            },
            &self.adapters,
            &mut self.dirty,
        )
    }

    fn workloads(&mut self, now: Now) -> (&mut Workloads, Scope<'_, (&Adapters, &Inventory)>) {
        let scope = Scope {
            grouping: (&self.adapters, &self.inventory),
            dirty: &mut self.dirty,
            now: now.instant,
            is_reporting: self.reporter.is_some(),
        };
        (&mut self.workloads, scope)
    }

    fn adapter(&mut self, id: AdapterId, now: Now) -> (&mut dyn Adapter, Context<'_>) {
        let view = View {
            inventory: &self.inventory,
            workloads: &self.workloads,
        };
        self.adapters
            .lend(id, view, &mut self.dirty, now, self.reporter.is_some())
    }

    pub(crate) fn observe(&mut self, seen: Seen, now: Now) {
        let (workloads, mut scope) = self.workloads(now);
        match seen {
            Seen::Pod(change) => workloads.observe_pod(change, &mut scope),
            Seen::Job(change) => workloads.observe_job(change, &mut scope),
            Seen::Owner(change) => workloads.observe_owner(change, &mut scope),
            Seen::DaemonSet(change) => {
                let (id, mut shape) = (change.id().clone(), None);
                let as_owner = change.read(
                    |id| id,
                    |set| {
                        shape = set.shape;
                        Some(set.as_owner)
                    },
                );
                workloads.observe_owner(as_owner, &mut scope);
                let view = View {
                    inventory: &self.inventory,
                    workloads: &self.workloads,
                };
                self.arrivals.put_daemon_set(id, shape, view, now.instant);
            }
            Seen::Inventory(event) => self.inventory.observe(event, &mut self.dirty),
            Seen::Namespace(change) => {
                let last_signed = |namespace: &_| self.workloads.last_signed(namespace);
                self.inventory
                    .observe_namespace(change, last_signed, &mut self.dirty);
            }
            Seen::Foreign(id, AdapterWatch::Plain(kind), change) => {
                let (adapter, mut context) = self.adapter(id, now);
                adapter.observe(kind, change, &mut context);
            }
            Seen::Foreign(id, AdapterWatch::Owner(kind), change) => {
                let (namespace, uid) = change.id();
                let owner = OwnerId {
                    namespace: namespace.clone(),
                    uid: uid.as_str().into(),
                };
                let as_owner = match &change {
                    Change::Put(_, object) => {
                        Change::Put(owner, self.digester.owner(&object.metadata))
                    }
                    _ => Change::Vanished(owner),
                };
                let (adapter, mut context) = self.adapter(id, now);
                adapter.observe(kind, change, &mut context);
                self.observe(Seen::Owner(as_owner), now);
            }
            Seen::Served(kind, is_served) => self.dirty.mark(Update::Served(kind, is_served)),
            Seen::Listed(_) => {}
        }
        self.propagate(now);
    }

    /// Hands each mark to the parts that it concerns, until those make no more.
    pub(crate) fn propagate(&mut self, now: Now) {
        while let Some(mark) = self.dirty.pop() {
            match (mark, &mut self.reporter) {
                (Mark::Workload(key), Some(reporter)) if self.workloads.get(&key).is_some() => {
                    reporter.mark_dirty(key)
                }
                (Mark::Workloads(namespace), Some(reporter)) => {
                    let keys = self.workloads.iter().map(|(key, _)| key);
                    let keys = keys.filter(|key| namespace.iter().all(|it| *it == key.namespace));
                    keys.for_each(|key| reporter.mark_dirty(key.clone()));
                }
                (Mark::Together(keys), Some(reporter)) => reporter.mark_together(keys),
                (Mark::Inventory(item), Some(reporter)) => reporter.mark_item(item),
                // With no stream there is nobody to tell, and the next begins with a snapshot.
                (
                    Mark::Workload(_) | Mark::Workloads(_) | Mark::Together(_) | Mark::Inventory(_),
                    _,
                ) => {}
                (Mark::Attempt(key, attempt), reporter) => {
                    if self.workloads.set_attempt(&key, attempt)
                        && let Some(reporter) = reporter
                    {
                        reporter.reopen(key);
                    }
                }
                (Mark::Claimants(namespace), _) => self
                    .workloads
                    .mark_claimants(namespace.as_ref(), &mut self.dirty),
                (Mark::Arrivals(node), _) => self.arrivals.mark_dirty(node),
                (Mark::Declaration(key), _) => {
                    let declared = self.adapters.declaration(&key, self.view());
                    let (workloads, mut scope) = self.workloads(now);
                    workloads.declare(
                        &key,
                        declared.map(|it| (it.object.name, it.created_at)),
                        &mut scope,
                    );
                }
                (Mark::Owner(id), _) => {
                    let (workloads, mut scope) = self.workloads(now);
                    workloads.rehome_under(&id, &mut scope);
                }
                (Mark::Update(update), _) => self.update(&update, now),
            }
        }
    }

    fn update(&mut self, update: &Update, now: Now) {
        if let (Update::Dropped(key), Some(reporter)) = (update, &mut self.reporter) {
            reporter.forget(key);
        }
        self.conditions.update(update, &self.workloads, now.instant);
        self.queue_statuses.update(update);
        for id in self.adapters.ids() {
            let (adapter, mut context) = self.adapter(id, now);
            adapter.update(update, &mut context);
        }
    }

    /// When [`Cache::tick`] or [`Cache::flush`] next has something to do.
    pub(crate) fn next_wake(&self, now: Instant) -> Option<Instant> {
        let reporter = self.reporter.as_ref().and_then(|it| it.next_wake(now));
        let own = [
            self.workloads.next_wake(),
            self.arrivals.next_wake(),
            reporter,
        ];
        own.into_iter()
            .chain(self.adapters.iter().map(Adapter::next_wake))
            .flatten()
            .min()
    }

    pub(crate) fn tick(&mut self, now: Now) {
        let (workloads, mut scope) = self.workloads(now);
        workloads.tick(&mut scope);
        for id in self.adapters.ids() {
            let (adapter, mut context) = self.adapter(id, now);
            adapter.tick(&mut context);
        }
        self.reporter.iter_mut().for_each(|it| it.tick(now.instant));
        self.review_arrivals(now);
    }

    fn review_arrivals(&mut self, now: Now) {
        self.propagate(now);
        let view = View {
            inventory: &self.inventory,
            workloads: &self.workloads,
        };
        self.arrivals.review(view, &mut self.dirty, now.instant);
        self.propagate(now);
    }

    /// For a standby: forgets the objects that were deleted longer ago than this.
    pub(crate) fn forget_deletions(&mut self, age: Duration, now: Now) {
        let (workloads, mut scope) = self.workloads(now);
        workloads.forget_deletions(age, &mut scope);
    }

    pub(crate) fn hear_progress(&mut self, progress: Progress) {
        if progress.state == State::Assumed {
            self.notices.withdraw(&progress.key);
        }
        self.workloads.hear_progress(progress, &mut self.dirty);
    }

    pub(crate) fn hear_notice(&mut self, notice: Notice, now: Now) {
        self.workloads.hear_reason(&notice, &mut self.dirty);
        let view = View {
            inventory: &self.inventory,
            workloads: &self.workloads,
        };
        self.notices.receive(notice, view, &self.adapters, now);
    }

    pub(crate) fn hear_queue_status(&mut self, status: QueueStatus) {
        self.queue_statuses.hear(status);
    }

    /// One step of an order has succeeded. `patched` is the API server's answer to a Job's patch.
    pub(crate) fn mark_written(
        &mut self,
        key: &WorkloadKey,
        write: &Write,
        patched: Option<&Object>,
        now: Now,
    ) {
        self.workloads
            .mark_written(&key.namespace, write, &mut self.dirty);
        if let (Write::Job(job, _), Some(patched)) = (write, patched) {
            let digest = self.digester.job(job.kind, patched, false);
            let (workloads, mut scope) = self.workloads(now);
            workloads.mark_patched(key, digest, &mut scope);
        }
    }

    pub(crate) fn next_to_size(&mut self, slots: &Slots) -> Option<Template> {
        self.workloads.next_to_size(slots)
    }

    pub(crate) fn sized(&mut self, template: TemplateId, size: Size, now: Now) {
        self.workloads
            .sized(template, size, &mut self.dirty, now.instant);
    }

    pub(crate) fn next_cleanup_due(&self, now: Now) -> Option<Instant> {
        self.cleanup.next_wake(now)
    }

    pub(crate) fn next_cleanup(
        &mut self,
        slots: &Slots,
        now: Now,
    ) -> Option<(CleanupTask, Target)> {
        self.cleanup.next(slots, &self.workloads, now)
    }

    pub(crate) fn finish_cleanup(&mut self, task: CleanupTask, succeeded: bool, now: Now) {
        if succeeded {
            self.workloads.mark_cleaned(&task, &mut self.dirty);
        }
        self.cleanup.finish(task, succeeded, now.instant);
    }

    pub(crate) fn writers(&self) -> impl Iterator<Item = Writer> + use<> {
        let own = [Writer::Notices, Writer::QueueStatuses, Writer::Conditions];
        own.into_iter()
            .chain(self.adapters.ids().map(Writer::Adapter))
    }

    /// When a writer may next have something, and how far that gives way.
    pub(crate) fn next_status_due(&self, writer: Writer, now: Instant) -> Option<(Instant, Pace)> {
        let due = match writer {
            Writer::Notices => self.notices.next_write_due(now),
            Writer::QueueStatuses => self.queue_statuses.next_write_due(now),
            // These rest on the objects, which are out of date until the snapshot has begun.
            _ if self.reporter.is_none() => None,
            Writer::Conditions => self.conditions.next_write_due(),
            Writer::Adapter(id) => {
                let adapter = self.adapters.get(id);
                return Some((adapter.next_write_due()?, adapter.pace()));
            }
        };
        Some((due?, Pace::Steady))
    }

    pub(crate) fn next_status(
        &mut self,
        writer: Writer,
        slots: &Slots,
        now: Now,
    ) -> Option<StatusWrite> {
        let view = View {
            inventory: &self.inventory,
            workloads: &self.workloads,
        };
        match writer {
            Writer::Notices => self.notices.next_write(slots, view, &self.adapters, now),
            Writer::QueueStatuses => {
                self.queue_statuses
                    .next_write(slots, view.inventory, now.instant)
            }
            Writer::Conditions => self.conditions.next_write(slots, view.workloads, now),
            Writer::Adapter(id) => {
                let (adapter, mut context) = self.adapter(id, now);
                adapter.next_write(slots, &mut context)
            }
        }
    }

    pub(crate) fn status_failed(&mut self, writer: Writer, tag: &Detail, now: Now) {
        match writer {
            Writer::Notices | Writer::QueueStatuses => {}
            Writer::Conditions => self
                .conditions
                .write_failed(tag, &self.workloads, now.instant),
            Writer::Adapter(id) => {
                let (adapter, mut context) = self.adapter(id, now);
                adapter.write_failed(tag, &mut context);
            }
        }
    }

    #[cfg(test)]
    pub(crate) fn arrivals(&self) -> &Arrivals {
        &self.arrivals
    }
}
