//! What each account holds now, what each queue has held lately, and how many jobs each queue has.

use std::{collections::BTreeMap, f64::consts::LN_2, time::Duration};

use sluice_model::{ClusterName, QueueName, ResourceName, Resources, Scope, Time};
use sluice_queue::term::{Account, Backlog, Holdings, Remote};

/// What one account is charged of one resource in one cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holding {
    pub cluster: ClusterName,
    pub account: Account,
    pub resource: ResourceName,
    pub amount: u64,
}

#[derive(Default)]
struct Row {
    amount: u64,
    /// The amount-seconds up to `since` that are not yet in the queue's mean.
    accrued: f64,
    since: Time,
}

impl Row {
    fn set(&mut self, amount: u64, now: Time) {
        self.accrued += self.amount as f64 * now.since(self.since).as_secs_f64();
        (self.amount, self.since) = (amount, now);
    }
}

#[derive(Default)]
pub(crate) struct Usage {
    holdings: BTreeMap<ClusterName, BTreeMap<(Account, ResourceName), Row>>,
    /// Each queue's decaying mean, and when that was worked out.
    means: BTreeMap<(QueueName, ResourceName), (f64, Time)>,
    backlogs: BTreeMap<ClusterName, BTreeMap<QueueName, Backlog>>,
}

impl Usage {
    pub(crate) fn holdings(&self) -> impl Iterator<Item = Holding> {
        self.holdings.iter().flat_map(|(cluster, rows)| {
            let held = rows.iter().filter(|(_, row)| row.amount > 0);
            held.map(|((account, resource), row)| Holding {
                cluster: cluster.clone(),
                account: account.clone(),
                resource: resource.clone(),
                amount: row.amount,
            })
        })
    }

    pub(crate) fn put_holdings(&mut self, cluster: &ClusterName, holdings: Holdings, now: Time) {
        let rows = self.holdings.entry(cluster.clone()).or_default();
        if holdings.complete {
            rows.values_mut().for_each(|row| row.set(0, now));
        }
        for (account, resource, amount) in holdings.rows {
            rows.entry((account, resource))
                .or_default()
                .set(amount, now);
        }
    }

    pub(crate) fn held_beyond(&self, cluster: &ClusterName) -> Remote {
        let mut remote = Remote::new();
        let others = self.holdings.iter().filter(|(owner, _)| *owner != cluster);
        for ((account, resource), row) in others
            .flat_map(|(_, rows)| rows)
            .filter(|it| it.1.amount > 0)
        {
            let usage = remote.entry(account.queue.clone()).or_default();
            let held = usage.entry(account.scope.clone()).or_default();
            held.set(resource.clone(), held.get(resource.as_str()) + row.amount);
        }
        remote
    }

    /// Moves what a cluster has accrued to its queues' means, and returns all means.
    pub(crate) fn record(
        &mut self,
        cluster: &ClusterName,
        half_life: Duration,
        now: Time,
    ) -> BTreeMap<QueueName, Resources> {
        let half_life = half_life.as_secs_f64().max(1.0);
        let decay = |since: Time| 0.5_f64.powf(now.since(since).as_secs_f64() / half_life);
        let rows = self.holdings.entry(cluster.clone()).or_default();
        for ((account, resource), row) in &mut *rows {
            if account.scope == Scope::Everywhere {
                let key = (account.queue.clone(), resource.clone());
                let (level, at) = self.means.entry(key).or_insert((0.0, now));
                let more =
                    row.accrued * LN_2 / half_life + row.amount as f64 * (1.0 - decay(row.since));
                (*level, *at) = (*level * decay(*at) + more, now);
            }
            (row.accrued, row.since) = (0.0, now);
        }
        rows.retain(|_, row| row.amount > 0);
        let mut past = BTreeMap::<QueueName, Resources>::new();
        for ((queue, resource), (level, at)) in &self.means {
            let level = (level * decay(*at)).round() as u64;
            past.entry(queue.clone())
                .or_default()
                .set(resource.clone(), level);
        }
        past
    }

    pub(crate) fn put_backlog(
        &mut self,
        cluster: &ClusterName,
        backlog: &BTreeMap<QueueName, Backlog>,
    ) {
        self.backlogs.insert(cluster.clone(), backlog.clone());
    }

    pub(crate) fn backlogs(&self) -> impl Iterator<Item = (QueueName, Backlog)> {
        self.backlogs
            .values()
            .flatten()
            .map(|(queue, it)| (queue.clone(), *it))
    }
}
