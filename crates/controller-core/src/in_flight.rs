//! The requests that have been started and not answered, and the budgets that they count against.

use std::collections::BTreeMap;

use sluice_model::Namespace;
use sluice_model::fair::Slots;

/// Pairs a request with its outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub u64);

/// `B` names a budget, and `T` is what to remember of a request until it ends.
pub(crate) struct InFlight<B, T> {
    next_id: RequestId,
    budgets: BTreeMap<B, Slots>,
    requests: BTreeMap<RequestId, (B, Namespace, T)>,
}

impl<B: Copy + Ord, T> InFlight<B, T> {
    /// With every budget that will be used, and how many requests each allows at once.
    pub(crate) fn new(budgets: impl IntoIterator<Item = (B, usize)>) -> Self {
        let budgets = budgets.into_iter().map(|(it, most)| (it, Slots::new(most)));
        Self {
            next_id: RequestId::default(),
            budgets: budgets.collect(),
            requests: BTreeMap::new(),
        }
    }

    pub(crate) fn slots(&self, budget: B) -> &Slots {
        &self.budgets[&budget]
    }

    pub(crate) fn set_most(&mut self, budget: B, most: usize) {
        self.budgets
            .entry(budget)
            .and_modify(|it| it.set_most(most));
    }

    pub(crate) fn next_id(&self) -> RequestId {
        self.next_id
    }

    pub(crate) fn start(&mut self, budget: B, namespace: Namespace, memo: T) -> RequestId {
        let id = self.next_id;
        self.next_id.0 += 1;
        self.budgets
            .entry(budget)
            .and_modify(|it| it.take(&namespace));
        self.requests.insert(id, (budget, namespace, memo));
        id
    }

    /// Absent if it has ended already.
    pub(crate) fn end(&mut self, id: RequestId) -> Option<T> {
        let (budget, namespace, memo) = self.requests.remove(&id)?;
        self.budgets
            .entry(budget)
            .and_modify(|it| it.release(&namespace));
        Some(memo)
    }
}
