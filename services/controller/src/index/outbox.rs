//! What has changed since the queue was last told, and what it has yet to make durable.

use std::{
    collections::{BTreeSet, HashSet, VecDeque},
    hash::Hash,
    mem::take,
    time::{Duration, Instant},
};

use sluice_model::{
    Attempt, InventoryChange, Namespace, NodeName, Phase, PodUid, Report, WorkloadKey,
};
use xxhash_rust::xxh3::Xxh3Default;

use super::{Index, Timer, Tombstone, cleanup::Leftovers, jobs::job_id, tenants::Untold, unlink};
use crate::fair::Turns;

/// How long a snapshot waits for templates to be sized before it takes them as written.
const SIZING_PATIENCE: Duration = Duration::from_secs(10);
/// How many endings are kept while the queue is out of reach.
const MOST_TOMBSTONES: usize = 100_000;
/// A report lists every member, so a large gang pauses between reports in proportion to its size.
const PAUSE_PER_MEMBER: Duration = Duration::from_micros(50);
const LARGE_GANG: u32 = 100;
/// Keeps a snapshot from being built, and encoded, all at once.
const MOST_WORKLOADS_PER_BATCH: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BatchNumber(u64);

#[derive(Debug, Default)]
pub(crate) struct Batch {
    pub(crate) number: BatchNumber,
    pub(crate) inventory: Vec<InventoryChange>,
    /// Reports of workloads that exchanged pods, which must travel in one message.
    pub(crate) together: Vec<Report>,
    pub(crate) reports: Vec<Report>,
    /// Whether it completes the snapshot.
    pub(crate) synced: bool,
}

/// Enough of the last report to know it again.
#[derive(Debug)]
pub(super) struct Sent {
    batch: BatchNumber,
    attempt: Attempt,
    /// Of all but the attempt.
    fingerprint: u128,
    is_over: bool,
}

fn fingerprint(report: &mut Report) -> u128 {
    let (attempt, mut hasher) = (take(&mut report.attempt), Xxh3Default::new());
    report.hash(&mut hasher);
    report.attempt = attempt;
    hasher.digest128()
}

/// A report after whose commit something can be forgotten.
#[derive(Debug)]
struct Receipt {
    batch: BatchNumber,
    key: WorkloadKey,
    gone: Vec<PodUid>,
    leftovers: Leftovers,
}

/// Belongs to one stream.
#[derive(Debug, Default)]
pub(super) struct Outbox {
    pub(super) nodes: BTreeSet<NodeName>,
    pub(super) namespaces: BTreeSet<Namespace>,
    /// Namespaces whose ResourceQuotas have changed.
    pub(super) quotas: BTreeSet<Namespace>,
    pub(super) tenants: Untold,
    pub(super) together: Vec<WorkloadKey>,
    unmanaged_pods: HashSet<PodUid>,
    workloads: Turns<WorkloadKey>,
    /// Workloads whose mirrors may be out of date, until the end of this flush.
    described: Vec<WorkloadKey>,
    snapshot: Option<Snapshot>,
    receipts: VecDeque<Receipt>,
    sent: BatchNumber,
    committed: BatchNumber,
}

#[derive(Debug)]
struct Snapshot {
    /// Workloads that would be taken to have vanished if it ended now.
    owed: HashSet<WorkloadKey>,
    deadline: Instant,
}

impl Snapshot {
    fn is_late(&self, now: Instant) -> bool {
        self.deadline <= now
    }

    fn can_end(&self, now: Instant) -> bool {
        self.owed.is_empty() || self.is_late(now)
    }
}

fn is_over(report: &Report) -> bool {
    let ended = |phase: &Phase| matches!(phase, Phase::Succeeded | Phase::Failed | Phase::Rejected);
    report.ending.is_some() && report.members.iter().all(|member| ended(&member.phase))
}

impl Index {
    pub(super) fn touch(&mut self, key: &WorkloadKey) {
        if let Some(outbox) = &mut self.outbox
            && let Some(workload) = self.workloads.get_mut(key)
            && !std::mem::replace(&mut workload.stale, true)
        {
            outbox
                .workloads
                .push_back(key.namespace.clone(), key.clone());
        }
    }

    pub(super) fn touch_all(&mut self, keys: Vec<WorkloadKey>) {
        keys.iter().for_each(|key| self.touch(key));
    }

    pub(super) fn touch_unmanaged_pod(&mut self, pod: PodUid) {
        if let Some(outbox) = &mut self.outbox {
            outbox.unmanaged_pods.insert(pod);
        }
    }

    pub(super) fn requeue(&mut self, key: WorkloadKey) {
        if let Some(outbox) = &mut self.outbox {
            outbox.workloads.push_back(key.namespace.clone(), key);
        }
    }

    /// Starts a snapshot for a new stream.
    pub(crate) fn open_stream(&mut self, now: Instant) {
        self.outbox = None;
        self.restart_mirrors(now);
        let homeless = self.pods.iter().filter(|(_, pod)| pod.home.is_none());
        let (ours, others): (Vec<_>, Vec<_>) = homeless.partition(|(_, pod)| pod.digest.ours);
        let unmanaged_pods = others.iter().filter(|(_, pod)| pod.resides_on().is_some());
        let unmanaged_pods = unmanaged_pods
            .map(|(uid, _)| *uid)
            .chain(self.arrivals.held());
        let unmanaged_pods = unmanaged_pods.cloned().collect();
        // Another controller may have reported these, so they cannot be left out.
        let awaiting: Vec<_> = ours.into_iter().map(|(uid, _)| uid.clone()).collect();
        awaiting
            .iter()
            .for_each(|pod| self.stop_awaiting_owner(pod));

        let mut by_age: Vec<_> = self.workloads.iter_mut().collect();
        by_age.sort_by(|(_, a), (_, b)| (a.created_at, &a.name).cmp(&(b.created_at, &b.name)));
        let (mut workloads, mut owed) = (Turns::default(), HashSet::new());
        for (key, workload) in by_age {
            (workload.stale, workload.sent, workload.quiet_until) = (true, None, None);
            // The database may have been restored to before it ended.
            workload.settled = false;
            // In one line, so that the queue hears of them oldest first.
            workloads.push_back(Namespace::default(), key.clone());
            owed.insert(key.clone());
        }
        self.outbox = Some(Outbox {
            nodes: (self.nodes.keys().chain(self.godel.managed_nodes.keys()))
                .cloned()
                .collect(),
            namespaces: self.namespaces.keys().cloned().collect(),
            quotas: self.quotas.keys().cloned().collect(),
            tenants: self.tenants.start_over(),
            unmanaged_pods,
            snapshot: Some(Snapshot {
                owed,
                deadline: now + SIZING_PATIENCE,
            }),
            workloads,
            ..Outbox::default()
        });
        self.restart_godel(now);
    }

    pub(crate) fn close_stream(&mut self) {
        self.outbox = None;
    }

    /// Whether [`Index::flush`] might have something to say.
    pub(crate) fn has_news(&self, now: Instant) -> bool {
        self.outbox.as_ref().is_some_and(|outbox| {
            !(outbox.nodes.is_empty()
                && outbox.namespaces.is_empty()
                && outbox.quotas.is_empty()
                && outbox.tenants.is_empty()
                && outbox.unmanaged_pods.is_empty()
                && outbox.workloads.is_empty()
                && outbox.together.is_empty())
                || outbox.snapshot.as_ref().is_some_and(|it| it.can_end(now))
        })
    }

    /// What the queue does not know yet, if anything.
    pub(crate) fn flush(&mut self, now: Instant) -> Option<Batch> {
        self.survey_storage();
        self.review_movements(now);
        self.review_arrivals(now);
        let mut outbox = self.outbox.take()?;
        let mut batch = Batch {
            number: BatchNumber(outbox.sent.0 + 1),
            inventory: self.flush_inventory(&mut outbox),
            ..Batch::default()
        };
        let late = outbox.snapshot.as_ref().filter(|s| s.is_late(now));
        for key in late.iter().flat_map(|snapshot| &snapshot.owed) {
            if !self.ensure_size(key) {
                self.guess_size(key);
            }
            self.workloads
                .entry(key.clone())
                .and_modify(|w| w.stale = true);
            outbox
                .workloads
                .push_back(key.namespace.clone(), key.clone());
        }
        for key in take(&mut outbox.together) {
            batch
                .together
                .extend(self.flush_workload(&key, &mut outbox, now));
        }
        let most = match outbox.snapshot.as_ref().is_some_and(|s| s.is_late(now)) {
            true => outbox.workloads.len(),
            false => outbox.workloads.len().min(MOST_WORKLOADS_PER_BATCH),
        };
        let keys = std::iter::from_fn(|| outbox.workloads.pop(|_| true));
        for key in Vec::from_iter(keys.take(most)) {
            let quiet_until = self.workloads.get(&key).and_then(|w| w.quiet_until);
            match quiet_until.filter(|until| now < *until) {
                Some(until) => drop(self.timers.insert((until, Timer::Report(key)))),
                None => batch
                    .reports
                    .extend(self.flush_workload(&key, &mut outbox, now)),
            }
        }
        batch.synced = outbox.snapshot.take_if(|it| it.can_end(now)).is_some();
        let reports = batch.together.len() + batch.reports.len();
        let has_news = batch.synced || batch.inventory.len() + reports > 0;
        if has_news {
            outbox.sent = batch.number;
        }
        let committed = outbox.committed;
        let described = take(&mut outbox.described);
        self.outbox = Some(outbox);
        (described.iter()).for_each(|key| self.suspect_mirrors(key, now));
        self.commit(committed);
        has_news.then_some(batch)
    }

    fn flush_inventory(&mut self, outbox: &mut Outbox) -> Vec<InventoryChange> {
        let namespaces = take(&mut outbox.namespaces).into_iter();
        let mut changes: Vec<_> = namespaces.map(|n| self.describe_namespace(n)).collect();
        // A batch may be cut into several messages, and no room must seem free between them.
        let unmanaged_pods = take(&mut outbox.unmanaged_pods).into_iter();
        let (arrived, left): (Vec<_>, Vec<_>) = (unmanaged_pods
            .map(|pod| self.describe_unmanaged_pod(pod)))
        .partition(|change| matches!(change, InventoryChange::PutUnmanagedPod(_)));
        changes.extend(arrived);
        changes.extend(
            take(&mut outbox.nodes)
                .into_iter()
                .map(|n| self.describe_node(n)),
        );
        changes.extend(self.tenants.describe(&mut outbox.tenants));
        changes.extend(take(&mut outbox.quotas).into_iter().map(|namespace| {
            let headroom = self.headroom(&namespace).cloned().collect();
            InventoryChange::PutHeadroom(namespace, headroom)
        }));
        changes.extend(left);
        changes
    }

    fn flush_workload(
        &mut self,
        key: &WorkloadKey,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Option<Report> {
        let stale = self.workloads.get_mut(key).map(|w| take(&mut w.stale));
        let report = match stale {
            Some(false) => return None,
            Some(true) => Some(self.describe(key)?),
            None => None,
        };
        if let Some(snapshot) = &mut outbox.snapshot {
            snapshot.owed.remove(key);
        }
        let mut report = report?;
        outbox.described.push(key.clone());
        self.reflect(&report);
        let gone = self.all_members(key).filter(|pod| pod.gone.is_some());
        let gone: Vec<_> = gone.map(|pod| pod.digest.id.uid.clone()).collect();
        let leftovers = self.leftovers(key);
        let workload = self.workloads.get_mut(key)?;
        let over = is_over(&report);
        workload.settled &= over;
        let fingerprint = fingerprint(&mut report);
        let known = workload.settled
            || workload.sent.as_mut().is_some_and(|sent| {
                // Nothing was written before the first attempt, so its echo alone is no news.
                if report.attempt == Attempt::FIRST {
                    sent.attempt = Attempt::FIRST;
                }
                (sent.attempt, sent.fingerprint) == (report.attempt, fingerprint)
            });
        let batch = BatchNumber(outbox.sent.0 + u64::from(!known));
        if over || !gone.is_empty() || !leftovers.is_empty() {
            outbox.receipts.push_back(Receipt {
                batch,
                key: key.clone(),
                gone,
                leftovers,
            });
        }
        if known {
            return None;
        }
        let members = u32::try_from(report.members.len()).unwrap_or(u32::MAX);
        workload.quiet_until = (members >= LARGE_GANG).then(|| now + PAUSE_PER_MEMBER * members);
        workload.announced = true;
        workload.sent = Some(Sent {
            batch,
            attempt: report.attempt,
            fingerprint,
            is_over: over,
        });
        Some(report)
    }

    /// Forgets what was kept only until the queue had made this batch durable.
    pub(crate) fn commit(&mut self, batch: BatchNumber) {
        let Some(outbox) = &mut self.outbox else {
            return;
        };
        outbox.committed = batch;
        let covered = outbox.receipts.iter().take_while(|r| r.batch <= batch);
        let covered: Vec<_> = outbox.receipts.drain(..covered.count()).collect();
        for Receipt {
            key,
            gone,
            leftovers,
            ..
        } in covered
        {
            self.take_on(leftovers);
            gone.iter().for_each(|pod| self.remove_pod(pod));
            let Some(workload) = self.workloads.get_mut(&key).filter(|w| !w.stale) else {
                continue;
            };
            let ended = |sent: &mut Sent| sent.batch <= batch && sent.is_over;
            workload.settled |= workload.sent.take_if(ended).is_some();
            if workload.settled {
                self.drop_if_empty(&key);
            }
        }
        while (self.tombstones.front()).is_some_and(|(_, oldest)| self.home_of(oldest).is_none()) {
            self.tombstones.pop_front();
        }
    }

    pub(super) fn drop_if_empty(&mut self, key: &WorkloadKey) {
        let empty = self
            .workloads
            .get(key)
            .is_some_and(|w| w.members.is_empty());
        if empty && self.existing_job(key).is_none() && !self.is_declared(key) {
            self.flux_jobs.forget(key);
            if self.pod_groups.get(key).is_some_and(|group| group.deleted) {
                self.pod_groups.remove(key);
            }
            self.workloads.remove(key);
            job_id(key).map(|id| self.jobs.remove(&id));
            unlink(&mut self.claimants, &key.namespace, key);
        }
    }

    fn home_of(&self, tombstone: &Tombstone) -> Option<WorkloadKey> {
        match tombstone {
            Tombstone::Pod(uid) => self.pods.get(uid)?.home.clone(),
            Tombstone::Job(id) => self.jobs.contains_key(id).then(|| id.job_key()),
        }
    }

    pub(super) fn entomb(&mut self, tombstone: Tombstone, now: Instant) {
        self.tombstones.push_back((now, tombstone));
        while self.tombstones.len() > MOST_TOMBSTONES {
            self.forget_oldest();
        }
    }

    /// For a standby: the active controller has had time to report what was deleted before this.
    pub(crate) fn forget_deletions_before(&mut self, time: Instant) {
        while self.tombstones.front().is_some_and(|(at, _)| *at < time) {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        let oldest = self.tombstones.pop_front();
        // With a stream open, a commit will see to it.
        let Some((_, oldest)) = oldest.filter(|_| self.outbox.is_none()) else {
            return;
        };
        let home = self.home_of(&oldest);
        if let Tombstone::Pod(uid) = &oldest {
            self.remove_pod(uid);
        }
        home.iter().for_each(|key| self.drop_if_empty(key));
    }
}
