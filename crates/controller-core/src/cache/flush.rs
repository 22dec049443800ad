//! Making batches of reports from what is marked, and forgetting what the queue has committed.

use sluice_model::{InventoryChange, Report, WorkloadKey};

use super::Cache;
use crate::{
    cleanup::Leftovers,
    describe,
    dirty::{InventoryItem, Update},
    reporter::{Batch, BatchNumber, Receipt, Reporter},
    time::{Instant, Now},
    trial::{self, Trial, Verdict},
};

impl Cache {
    /// Starts a snapshot for a new stream.
    pub(crate) fn open_stream(&mut self, now: Now) {
        self.close_stream();
        let (workloads, mut scope) = self.workloads(now);
        workloads.start_over(&mut scope);
        self.propagate(now);
        let unmanaged = self
            .workloads
            .pods()
            .filter(|pod| pod.unmanaged_on().is_some());
        let unmanaged = unmanaged
            .map(|pod| &pod.digest.id.uid)
            .chain(self.arrivals.held());
        let machines = self.adapters.hooks().flat_map(|it| it.machines());
        let items = (self.inventory.items())
            .chain(unmanaged.cloned().map(InventoryItem::UnmanagedPod))
            .chain(machines.map(InventoryItem::Node));
        self.reporter = Some(Reporter::new(items.collect(), &self.workloads, now.instant));
        self.dirty.mark(Update::StreamOpened);
        self.propagate(now);
    }

    pub(crate) fn close_stream(&mut self) {
        self.reporter = None;
    }

    /// Whether [`Cache::flush`] might have something to say.
    pub(crate) fn has_news(&self, now: Instant) -> bool {
        self.reporter.as_ref().is_some_and(|it| it.has_news(now))
    }

    /// What the queue does not know yet, if anything.
    pub(crate) fn flush(&mut self, now: Now) -> Option<Batch> {
        self.survey_storage();
        self.dirty.mark(Update::Flushing);
        self.review_arrivals(now);
        let reporter = self.reporter.as_mut()?;
        for key in reporter.overdue(now.instant) {
            self.workloads.guess_size(&key, &self.digester);
        }
        let (items, keys) = (reporter.take_items(), reporter.take_workloads(now.instant));
        let inventory = self.describe_items(items);
        let [together, reports] = keys.map(|keys| {
            keys.iter()
                .filter_map(|key| self.report(key, now))
                .collect()
        });
        let reporter = self.reporter.as_mut()?;
        let batch = reporter.seal(
            Batch {
                inventory,
                together,
                reports,
                ..Batch::default()
            },
            now.instant,
        );
        // A report that was no news may have left a receipt that is covered already.
        let committed = reporter.committed();
        self.commit(committed, now);
        batch
    }

    fn survey_storage(&mut self) {
        if self.inventory.survey_storage() {
            self.workloads.unresolve_claims(&mut self.dirty);
            let machines = self.adapters.hooks().flat_map(|it| it.machines());
            for node in self.inventory.node_names().cloned().chain(machines) {
                self.dirty.mark(InventoryItem::Node(node));
            }
        }
    }

    fn describe_items(
        &mut self,
        items: impl IntoIterator<Item = InventoryItem>,
    ) -> Vec<InventoryChange> {
        let changes = items.into_iter().map(|item| {
            if let InventoryItem::UnmanagedPod(uid) = &item {
                self.workloads
                    .resolve_unmanaged_pod(uid, self.inventory.storage());
            }
            describe::inventory::item(item, self.view(), &self.arrivals, &self.adapters)
        });
        // A batch may be cut into several messages, and no room must seem free between them.
        let (left, mut changes): (Vec<_>, Vec<_>) =
            changes.partition(|it| matches!(it, InventoryChange::RemoveUnmanagedPod(_)));
        changes.extend(left);
        changes
    }

    /// A workload's report, if it is news. A Job that is not yet sized is marked again once it is.
    fn report(&mut self, key: &WorkloadKey, now: Now) -> Option<Report> {
        if !(self.reporter.as_mut()?.take_stale(key) && self.workloads.ensure_size(key)) {
            return None;
        }
        self.workloads.resolve_claims(key, self.inventory.storage());
        self.update(&Update::Describing(key.clone()), now);
        let mut report = describe::workload(key, self.view(), &self.adapters)?;
        report.spec = self.specs.share(&report.spec);
        let gone = self
            .workloads
            .all_members(key)
            .filter(|pod| pod.gone.is_some());
        let gone = gone.map(|pod| pod.digest.id.uid.clone()).collect();
        let leftovers = Leftovers::of(key, &self.workloads);
        let is_news = self
            .reporter
            .as_mut()?
            .record(&mut report, gone, leftovers, now.instant);
        self.workloads
            .mark_described(&report, is_news, &mut self.dirty);
        is_news.then_some(report)
    }

    /// Forgets what was kept only until the queue had made this batch durable.
    pub(crate) fn commit(&mut self, batch: BatchNumber, now: Now) {
        // A workload that has been marked again is not closed.
        self.propagate(now);
        let Some(reporter) = &mut self.reporter else {
            return;
        };
        for Receipt {
            key,
            gone,
            leftovers,
            ..
        } in reporter.commit(batch)
        {
            self.cleanup.take_on(leftovers, &self.workloads);
            gone.iter()
                .for_each(|pod| self.workloads.remove_pod(pod, &mut self.dirty));
            if self.reporter.as_mut().is_some_and(|it| it.close(&key)) {
                let (workloads, mut scope) = self.workloads(now);
                workloads.drop_if_empty(&key, &mut scope);
            }
        }
        self.workloads.sweep_tombstones();
        self.propagate(now);
    }

    /// The report that a submission's objects would have.
    pub(crate) fn judge(&mut self, trial: Trial, now: Now) -> Option<Verdict> {
        self.survey_storage();
        self.propagate(now);
        trial::judge(trial, &self.inventory, &self.adapters)
    }
}
