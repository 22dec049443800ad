//! The tree of queues: what each may use, and what each does use.

mod guarantee;
mod shape;
mod turns;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use sluice_model::{QueueName, QueueSpec};

use crate::fleet::{Fleet, Load};
pub(crate) use guarantee::Cut;
pub(crate) use turns::{Head, Turns};

/// A position in [`Tenants`]. A name keeps its id for good.
pub(crate) type QueueId = usize;

/// Stands above the top-level queues.
const ROOT: QueueId = 0;

/// How much more past usage counts than present. A queue that is due a job and a half holds one
/// or two at any moment, and only its mean can tell it how often to hold which.
const PAST_WEIGHT: u8 = 32;

#[derive(Debug, Default)]
struct Account {
    /// Held in this pool, or kept for a preemptor, or held elsewhere.
    now: Load,
    /// The part of `now` that is only kept.
    kept: Load,
    /// The part of `now` that services hold in this pool.
    lasting: Load,
    /// Times `PAST_WEIGHT`.
    past: Load,
}

#[derive(Debug, Default)]
pub(crate) struct Tenant {
    pub(crate) name: QueueName,
    spec: Option<Arc<QueueSpec>>,
    parent: QueueId,
    pub(crate) weight: u32,
    pub(crate) guaranteed: Load,
    pub(crate) limit: Load,
    /// Whether it, or a queue above it, has one.
    pub(crate) is_limited: bool,
    elsewhere: Load,
    own: Account,
    /// With its descendants.
    total: Account,
}

impl Tenant {
    pub(crate) fn used(&self) -> &Load {
        &self.total.now
    }

    /// The part of what it uses that will never come free.
    pub(crate) fn lasting(&self) -> &Load {
        &self.total.lasting
    }
}

#[derive(Debug)]
pub(crate) struct Tenants {
    all: Vec<Tenant>,
    ids: FxHashMap<QueueName, QueueId>,
    pub(crate) has_guarantees: bool,
    /// A spec has changed since [`Self::reshape`].
    pub(crate) is_stale: bool,
}

impl Default for Tenants {
    fn default() -> Self {
        Self {
            all: vec![Tenant::default()],
            ids: FxHashMap::default(),
            has_guarantees: false,
            is_stale: false,
        }
    }
}

impl std::ops::Index<QueueId> for Tenants {
    type Output = Tenant;

    fn index(&self, queue: QueueId) -> &Tenant {
        &self.all[queue]
    }
}

impl Tenants {
    /// A queue that nobody has defined is at the top, with no quota.
    pub(crate) fn id(&mut self, name: &QueueName) -> QueueId {
        if let Some(&id) = self.ids.get(name) {
            return id;
        }
        self.all.push(Tenant {
            name: name.clone(),
            weight: 1,
            ..Tenant::default()
        });
        self.ids.insert(name.clone(), self.all.len() - 1);
        self.all.len() - 1
    }

    pub(crate) fn ids(&self) -> std::ops::Range<QueueId> {
        ROOT + 1..self.all.len()
    }

    pub(crate) fn define(&mut self, name: &QueueName, spec: Option<Arc<QueueSpec>>) {
        let id = self.id(name);
        self.is_stale |= self.all[id].spec != spec;
        self.all[id].spec = spec;
    }

    /// The queue, then those above it.
    pub(crate) fn path(&self, queue: QueueId) -> impl Iterator<Item = QueueId> {
        let path = std::iter::successors(Some(queue), |&below| Some(self.all[below].parent));
        path.take_while(|&queue| queue != ROOT)
    }

    pub(crate) fn is_under(&self, queue: QueueId, top: QueueId) -> bool {
        self.path(queue).any(|above| above == top)
    }

    pub(crate) fn charge(&mut self, queue: QueueId, load: &Load, sign: i128) {
        self.post(queue, |account| account.now.add(load, sign));
    }

    /// Marks part of what is charged as kept for a preemptor.
    pub(crate) fn keep(&mut self, queue: QueueId, load: &Load, sign: i128) {
        self.post(queue, |account| account.kept.add(load, sign));
    }

    /// Marks part of what is charged as held by work that never ends.
    pub(crate) fn hold_for_good(&mut self, queue: QueueId, load: &Load, sign: i128) {
        self.post(queue, |account| account.lasting.add(load, sign));
    }

    /// Says whether what it holds elsewhere has changed.
    pub(crate) fn report(&mut self, queue: QueueId, elsewhere: Load, past: &Load) -> bool {
        let old_past = self.all[queue].own.past.clone();
        let old = std::mem::replace(&mut self.all[queue].elsewhere, elsewhere.clone());
        self.post(queue, |account| {
            account.now.add(&old, -1);
            account.now.add(&elsewhere, 1);
            account.past.add(&old_past, -1);
            account.past.add(past, PAST_WEIGHT.into());
        });
        old != elsewhere
    }

    /// Forgets all that was charged, so that it can be counted afresh.
    pub(crate) fn clear_charges(&mut self) {
        for tenant in &mut self.all {
            tenant.own.now = tenant.elsewhere.clone();
            tenant.own.kept = Load::default();
            tenant.own.lasting = Load::default();
        }
        self.sum_accounts();
    }

    fn post(&mut self, mut queue: QueueId, entry: impl Fn(&mut Account)) {
        entry(&mut self.all[queue].own);
        while queue != ROOT {
            entry(&mut self.all[queue].total);
            queue = self.all[queue].parent;
        }
    }

    fn sum_accounts(&mut self) {
        for tenant in &mut self.all {
            tenant.total = Account::default();
        }
        for queue in self.ids() {
            let own = std::mem::take(&mut self.all[queue].own);
            self.post(queue, |account| {
                account.now.add(&own.now, 1);
                account.kept.add(&own.kept, 1);
                account.lasting.add(&own.lasting, 1);
                account.past.add(&own.past, 1);
            });
        }
    }

    /// What decides its turn among its siblings. The least goes first.
    pub(crate) fn share(&self, fleet: &Fleet, queue: QueueId, promised: f64) -> f64 {
        let Tenant { total, weight, .. } = &self.all[queue];
        (fleet.dominant_share(&[&total.now, &total.past]) + promised) / f64::from(*weight)
    }

    /// Whether it holds nothing now, and so is judged only by its past.
    pub(crate) fn is_resting(&self, queue: QueueId) -> bool {
        self.all[queue]
            .total
            .now
            .iter()
            .all(|(_, amount)| amount == 0)
    }

    /// Beside its children, a queue's own jobs are as one more child, of weight 1.
    pub(crate) fn own_share(&self, fleet: &Fleet, queue: QueueId) -> f64 {
        let own = &self.all[queue].own;
        fleet.dominant_share(&[&own.now, &own.past])
    }
}
