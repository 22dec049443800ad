//! Who holds what: kept in step with the slots, and written in the same commit.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use rustc_hash::FxHashMap;
use sluice_model::{
    Measure, Namespace, PoolName, QueueName, QueueStatus, QueueUsage, Reason, ReasonCode,
    ResourceName, Resources, Scope, Usage,
};

use super::tree::Tenancy;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Account {
    pub queue: QueueName,
    pub namespace: Namespace,
    pub submitter: String,
    pub scope: Scope,
}

/// What some of one job's slots hold.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Charge {
    pub(crate) pool: PoolName,
    pub(crate) account: Account,
    pub(crate) amount: Resources,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    pub waiting: u64,
    pub running: u64,
}

/// The most of one resource that a queue may hold.
pub(crate) struct Limit {
    queue: QueueName,
    resource: ResourceName,
    amount: u64,
}

impl Limit {
    /// Names it, after the words that say what passed it.
    pub(crate) fn reason(self, what: &str) -> Reason {
        let Self {
            queue,
            resource,
            amount,
        } = self;
        let message = format!(
            "{what} the limit of {} {resource} of the queue {queue}",
            resource.show(amount)
        );
        Reason::new(ReasonCode::OverLimit, message).with(Measure::Limit, resource, amount)
    }
}

/// What all other clusters hold, by queue.
pub type Remote = BTreeMap<QueueName, Usage>;

/// The rows of `sluice.holdings` to write.
#[derive(Debug, Default)]
pub struct Holdings {
    /// Whether they replace all that earlier terms wrote.
    pub complete: bool,
    pub rows: Vec<(Account, ResourceName, u64)>,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    accounts: BTreeMap<Account, Resources>,
    /// Each changed account, as it was last written.
    unwritten: BTreeMap<Account, Resources>,
    has_written: bool,
    by_pool: FxHashMap<QueueName, BTreeMap<PoolName, Usage>>,
    remote: Remote,
    /// Each queue with its descendants, in all clusters.
    subtrees: FxHashMap<QueueName, Usage>,
    past: BTreeMap<QueueName, Resources>,
    backlog: BTreeMap<QueueName, Backlog>,
}

type Adjust = fn(&mut Resources, &Resources);

fn adjust(usage: &mut Usage, scope: &Scope, amount: &Resources, how: Adjust) {
    let total = usage.entry(scope.clone()).or_default();
    how(total, amount);
    if total.is_empty() {
        usage.remove(scope);
    }
}

/// The keys whose values differ between two maps.
fn differences<'a, V: PartialEq>(
    a: &'a BTreeMap<QueueName, V>,
    b: &'a BTreeMap<QueueName, V>,
) -> BTreeSet<QueueName> {
    let keys = a.keys().chain(b.keys());
    keys.filter(|&key| a.get(key) != b.get(key))
        .cloned()
        .collect()
}

impl Ledger {
    pub(crate) fn replace(&mut self, old: &[Charge], new: &[Charge], tenancy: &Tenancy) {
        let old = old.iter().map(|it| (it, Resources::subtract as Adjust));
        for (charge, how) in old.chain(new.iter().map(|it| (it, Resources::add as Adjust))) {
            let Charge {
                pool,
                account,
                amount,
            } = charge;
            let total = self.accounts.entry(account.clone()).or_default();
            (self.unwritten.entry(account.clone())).or_insert_with(|| total.clone());
            how(total, amount);
            let pools = self.by_pool.entry(account.queue.clone()).or_default();
            adjust(
                pools.entry(pool.clone()).or_default(),
                &account.scope,
                amount,
                how,
            );
            for above in tenancy.ancestry(&account.queue) {
                let usage = self.subtrees.entry(above.name.clone()).or_default();
                adjust(usage, &account.scope, amount, how);
            }
        }
    }

    /// Adds up the subtrees afresh, after the tree or other clusters' usage has changed.
    pub(crate) fn regroup(&mut self, tenancy: &Tenancy) {
        self.subtrees.clear();
        let local = (self.by_pool.iter())
            .flat_map(|(queue, pools)| pools.values().map(move |it| (queue, it)));
        for (queue, usage) in local.chain(&self.remote) {
            for above in tenancy.ancestry(queue) {
                let total = self.subtrees.entry(above.name.clone()).or_default();
                for (scope, amount) in usage {
                    adjust(total, scope, amount, Resources::add);
                }
            }
        }
    }

    /// Returns the queues for which it is news.
    pub(crate) fn set_remote(&mut self, remote: Remote, tenancy: &Tenancy) -> BTreeSet<QueueName> {
        let changed = differences(&self.remote, &remote);
        if !changed.is_empty() {
            self.remote = remote;
            self.regroup(tenancy);
        }
        changed
    }

    /// Returns the queues for which it is news.
    pub(crate) fn set_past(&mut self, past: BTreeMap<QueueName, Resources>) -> BTreeSet<QueueName> {
        differences(&mem::replace(&mut self.past, past), &self.past)
    }

    /// Whether one job's charges may go from `old` to `new` with every queue within its limits.
    pub(crate) fn allows(&self, old: &[Charge], new: &[Charge], tenancy: &Tenancy) -> bool {
        self.passed_limit(old, new, tenancy).is_none()
    }

    /// The first limit that would be passed by that.
    pub(crate) fn passed_limit(
        &self,
        old: &[Charge],
        new: &[Charge],
        tenancy: &Tenancy,
    ) -> Option<Limit> {
        let mut growth = Usage::new();
        for (charges, how) in [(new, Resources::add as Adjust), (old, Resources::subtract)] {
            for charge in charges {
                adjust(&mut growth, &charge.account.scope, &charge.amount, how);
            }
        }
        let mut queues = new
            .iter()
            .take(1)
            .flat_map(|it| tenancy.limited(&it.account.queue));
        queues.find_map(|queue| {
            growth.iter().find_map(|(scope, more)| {
                let used = self.subtrees.get(&queue.name).and_then(|it| it.get(scope));
                more.iter().find_map(|(name, more)| {
                    let limit = *queue.quotas.get(scope)?.limit.get(name)?;
                    let used = used.map_or(0, |it| it.get(name.as_str()));
                    (used.saturating_add(more) > limit).then(|| Limit {
                        queue: queue.name.clone(),
                        resource: name.clone(),
                        amount: limit,
                    })
                })
            })
        })
    }

    pub(crate) fn take_holdings(&mut self) -> Holdings {
        let mut rows = Vec::new();
        for (account, before) in mem::take(&mut self.unwritten) {
            let now = self.accounts.remove(&account).unwrap_or_default();
            let names: BTreeSet<_> = before.iter().chain(now.iter()).map(|it| it.0).collect();
            let changed = names
                .into_iter()
                .filter(|name| before.get(name.as_str()) != now.get(name.as_str()));
            rows.extend(
                changed.map(|name| (account.clone(), name.clone(), now.get(name.as_str()))),
            );
            if !now.is_empty() {
                self.accounts.insert(account, now);
            }
        }
        let complete = !mem::replace(&mut self.has_written, true);
        Holdings { complete, rows }
    }

    /// What the matcher of `pool` cannot see of a queue.
    pub(crate) fn unseen_in(&self, pool: &PoolName, queue: &QueueName) -> QueueUsage {
        let mut elsewhere = self.remote.get(queue).cloned().unwrap_or_default();
        let pools = self.by_pool.get(queue).into_iter().flatten();
        for (scope, amount) in pools.filter(|it| it.0 != pool).flat_map(|it| it.1) {
            adjust(&mut elsewhere, scope, amount, Resources::add);
        }
        QueueUsage {
            queue: queue.clone(),
            elsewhere,
            past: self.past.get(queue).cloned().unwrap_or_default(),
        }
    }

    /// Moves a job between counts. Each is its queue, and whether it counts as running.
    pub(crate) fn recount(
        &mut self,
        old: Option<&(QueueName, bool)>,
        new: Option<&(QueueName, bool)>,
    ) {
        for (tally, step) in [(old, -1), (new, 1)] {
            let Some((queue, runs)) = tally else { continue };
            let counts = self.backlog.entry(queue.clone()).or_default();
            let count = if *runs {
                &mut counts.running
            } else {
                &mut counts.waiting
            };
            *count = count.saturating_add_signed(step);
            if *counts == Backlog::default() {
                self.backlog.remove(queue);
            }
        }
    }

    /// This cluster's.
    pub(crate) fn backlog(&self) -> &BTreeMap<QueueName, Backlog> {
        &self.backlog
    }

    /// Each queue's status, given the backlog of all clusters.
    pub(crate) fn statuses(
        &self,
        backlog: &[(QueueName, Backlog)],
        tenancy: &Tenancy,
    ) -> BTreeMap<QueueName, QueueStatus> {
        let blank = tenancy.queues.iter().map(|(name, tenant)| {
            let mut usage = self.subtrees.get(name).cloned().unwrap_or_default();
            usage.retain(|scope, _| {
                *scope == Scope::Everywhere || tenant.spec.quotas.contains_key(scope)
            });
            let status = QueueStatus {
                queue: name.clone(),
                usage,
                waiting: 0,
                running: 0,
                problem: tenant.problem.clone(),
            };
            (name.clone(), status)
        });
        let mut statuses: BTreeMap<_, _> = blank.collect();
        for (queue, counts) in backlog {
            for above in tenancy.ancestry(queue) {
                if let Some(status) = statuses.get_mut(&above.name) {
                    status.waiting += counts.waiting;
                    status.running += counts.running;
                }
            }
        }
        statuses
    }
}
