//! What has changed since the queue was last told, and what it has yet to make durable.

use std::{
    collections::{BTreeSet, VecDeque},
    hash::Hash,
    mem::take,
    time::Duration,
};

use sluice_model::fair::Turns;
use sluice_model::{Attempt, InventoryChange, Namespace, PodUid, Report, WorkloadKey};
use xxhash_rust::xxh3::Xxh3Default;

use crate::{
    cleanup::Leftovers,
    dirty::InventoryItem,
    tables::{Map, Set, trim},
    time::{Instant, Timers},
    workloads::Workloads,
};

/// How long a snapshot waits for templates to be sized before it takes them as written.
const SIZING_PATIENCE: Duration = Duration::from_secs(10);

/// A report lists every member, so a large gang pauses between reports in proportion to its size.
const PAUSE_PER_MEMBER: Duration = Duration::from_micros(50);
const LARGE_GANG: u32 = 100;
/// Keeps a snapshot from being built, and encoded, all at once.
const MOST_WORKLOADS_PER_BATCH: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BatchNumber(u64);

/// What one flush tells the queue.
#[derive(Debug, Default)]
pub struct Batch {
    pub(crate) number: BatchNumber,
    pub inventory: Vec<InventoryChange>,
    /// Reports of workloads that exchanged pods, which must travel in one message.
    pub together: Vec<Report>,
    pub reports: Vec<Report>,
    /// Whether it completes the snapshot.
    pub synced: bool,
}

/// Enough of the last report to know it again.
#[derive(Debug)]
struct Sent {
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
pub(crate) struct Receipt {
    batch: BatchNumber,
    pub(crate) key: WorkloadKey,
    pub(crate) gone: Vec<PodUid>,
    pub(crate) leftovers: Leftovers,
}

/// What the queue has been told of one workload.
#[derive(Debug, Default)]
struct Told {
    /// Whether the workload may have changed since `sent`.
    stale: bool,
    sent: Option<Sent>,
    quiet_until: Option<Instant>,
    /// Its ending is committed and none of its pods is live, so there is nothing more to say.
    closed: bool,
}

/// Belongs to one stream.
#[derive(Debug, Default)]
pub(crate) struct Reporter {
    told: Map<WorkloadKey, Box<Told>>,
    inventory: BTreeSet<InventoryItem>,
    together: Vec<WorkloadKey>,
    workloads: Turns<WorkloadKey>,
    /// Large gangs that are stale, and must wait for their pause to end.
    paused: Timers<WorkloadKey>,
    snapshot: Option<Snapshot>,
    receipts: VecDeque<Receipt>,
    sent: BatchNumber,
    committed: BatchNumber,
}

#[derive(Debug)]
struct Snapshot {
    /// Workloads that would be taken to have vanished if it ended now.
    owed: Set<WorkloadKey>,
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
    report.ending.is_some() && report.members.iter().all(|member| member.phase.has_ended())
}

impl Reporter {
    /// Starts a snapshot. Even what has ended is told again, since the database may have been
    /// restored to before that.
    pub(crate) fn new(
        inventory: BTreeSet<InventoryItem>,
        workloads: &Workloads,
        now: Instant,
    ) -> Self {
        let mut reporter = Self {
            inventory,
            ..Self::default()
        };
        let mut by_age: Vec<_> = workloads.iter().collect();
        by_age.sort_by(|(_, a), (_, b)| (a.created_at, &a.name).cmp(&(b.created_at, &b.name)));
        for (key, _) in by_age {
            reporter.told.entry(key.clone()).or_default().stale = true;
            // In one line, so that the queue hears of them oldest first.
            reporter
                .workloads
                .push_back(Namespace::default(), key.clone());
        }
        let owed = reporter.told.keys().cloned().collect();
        reporter.snapshot = Some(Snapshot {
            owed,
            deadline: now + SIZING_PATIENCE,
        });
        reporter
    }

    /// The workload must exist.
    pub(crate) fn mark_dirty(&mut self, key: WorkloadKey) {
        if !std::mem::replace(&mut self.told.entry(key.clone()).or_default().stale, true) {
            self.workloads.push_back(key.namespace.clone(), key);
        }
    }

    /// The same, but it is told even if its ending is committed.
    pub(crate) fn reopen(&mut self, key: WorkloadKey) {
        self.told.entry(key.clone()).or_default().closed = false;
        self.mark_dirty(key);
    }

    pub(crate) fn mark_together(&mut self, keys: [WorkloadKey; 2]) {
        self.together.extend(keys);
    }

    pub(crate) fn mark_item(&mut self, item: InventoryItem) {
        self.inventory.insert(item);
    }

    /// The workload no longer exists.
    pub(crate) fn forget(&mut self, key: &WorkloadKey) {
        self.told.remove(key);
        trim(&mut self.told);
        if let Some(snapshot) = &mut self.snapshot {
            snapshot.owed.remove(key);
        }
    }

    pub(crate) fn next_wake(&self, now: Instant) -> Option<Instant> {
        let deadline = self
            .snapshot
            .as_ref()
            .map(|it| it.deadline)
            .filter(|at| now < *at);
        deadline.into_iter().chain(self.paused.due()).min()
    }

    pub(crate) fn tick(&mut self, now: Instant) {
        while let Some(key) = self.paused.pop(now) {
            self.workloads.push_back(key.namespace.clone(), key);
        }
    }

    /// Whether a flush might have something to say.
    pub(crate) fn has_news(&self, now: Instant) -> bool {
        !(self.inventory.is_empty() && self.workloads.is_empty() && self.together.is_empty())
            || self.snapshot.as_ref().is_some_and(|it| it.can_end(now))
    }

    /// The workloads that a late snapshot can wait for no longer. They go in this batch.
    pub(crate) fn overdue(&mut self, now: Instant) -> Vec<WorkloadKey> {
        let late = self.snapshot.iter().filter(|it| it.is_late(now));
        let overdue = Vec::from_iter(late.flat_map(|it| &it.owed).cloned());
        for key in &overdue {
            self.told
                .entry(key.clone())
                .and_modify(|it| it.stale = true);
            self.workloads.push_back(key.namespace.clone(), key.clone());
        }
        overdue
    }

    pub(crate) fn take_items(&mut self) -> BTreeSet<InventoryItem> {
        take(&mut self.inventory)
    }

    /// The workloads for the next batch: those that must travel together, and then the others.
    pub(crate) fn take_workloads(&mut self, now: Instant) -> [Vec<WorkloadKey>; 2] {
        let most = match self.snapshot.as_ref().is_some_and(|it| it.is_late(now)) {
            true => usize::MAX,
            false => MOST_WORKLOADS_PER_BATCH,
        };
        let mut others = Vec::new();
        for key in std::iter::from_fn(|| self.workloads.pop(|_| true)).take(most) {
            let quiet_until = self.told.get(&key).and_then(|it| it.quiet_until);
            match quiet_until.filter(|until| now < *until) {
                Some(until) => self.paused.set(until, key),
                None => others.push(key),
            }
        }
        [take(&mut self.together), others]
    }

    /// Whether a workload needs describing. From now on it does not, until it is marked again.
    pub(crate) fn take_stale(&mut self, key: &WorkloadKey) -> bool {
        self.told.get_mut(key).is_some_and(|it| take(&mut it.stale))
    }

    /// Takes in a workload's new report, with the pods that are gone and the cleanups that wait for
    /// its commit. Returns whether it is news, and so goes in the batch that is being made.
    pub(crate) fn record(
        &mut self,
        report: &mut Report,
        gone: Vec<PodUid>,
        leftovers: Leftovers,
        now: Instant,
    ) -> bool {
        let key = report.key.clone();
        if let Some(snapshot) = &mut self.snapshot {
            snapshot.owed.remove(&key);
        }
        let workload = self.told.entry(key.clone()).or_default();
        let over = is_over(report);
        workload.closed &= over;
        let fingerprint = fingerprint(report);
        let known = workload.closed
            || workload.sent.as_mut().is_some_and(|sent| {
                // Nothing was written before the first attempt, so its echo alone is no news.
                if report.attempt == Attempt::FIRST {
                    sent.attempt = Attempt::FIRST;
                }
                (sent.attempt, sent.fingerprint) == (report.attempt, fingerprint)
            });
        let batch = BatchNumber(self.sent.0 + u64::from(!known));
        if over || !gone.is_empty() || !leftovers.is_empty() {
            self.receipts.push_back(Receipt {
                batch,
                key,
                gone,
                leftovers,
            });
        }
        if known {
            return false;
        }
        let members = u32::try_from(report.members.len()).unwrap_or(u32::MAX);
        workload.quiet_until = (members >= LARGE_GANG).then(|| now + PAUSE_PER_MEMBER * members);

        workload.sent = Some(Sent {
            batch,
            attempt: report.attempt,
            fingerprint,
            is_over: over,
        });
        true
    }

    /// Numbers a batch, unless it has nothing to say.
    pub(crate) fn seal(&mut self, mut batch: Batch, now: Instant) -> Option<Batch> {
        batch.synced = self.snapshot.take_if(|it| it.can_end(now)).is_some();
        let changes = batch.inventory.len() + batch.together.len() + batch.reports.len();
        (batch.synced || changes > 0).then(|| {
            self.sent.0 += 1;
            Batch {
                number: self.sent,
                ..batch
            }
        })
    }

    /// The newest batch that is durable.
    pub(crate) fn committed(&self) -> BatchNumber {
        self.committed
    }

    /// The receipts of the reports that the queue has made durable with this batch.
    pub(crate) fn commit(&mut self, batch: BatchNumber) -> Vec<Receipt> {
        self.committed = batch;
        let covered = self.receipts.iter().take_while(|r| r.batch <= batch);
        self.receipts.drain(..covered.count()).collect()
    }

    /// Returns whether a workload's ending is committed, with nothing more to say after it.
    pub(crate) fn close(&mut self, key: &WorkloadKey) -> bool {
        let batch = self.committed;
        let Some(workload) = self.told.get_mut(key).filter(|w| !w.stale) else {
            return false;
        };
        let ended = |sent: &mut Sent| sent.batch <= batch && sent.is_over;
        workload.closed |= workload.sent.take_if(ended).is_some();
        workload.closed
    }
}
