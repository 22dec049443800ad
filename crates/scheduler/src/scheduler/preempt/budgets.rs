//! How many more pods each PodDisruptionBudget lets go.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use sluice_model::{Budget, LabelSelector, Namespace};

use crate::fleet::Booking;

#[derive(Debug, Default)]
pub(in crate::scheduler) struct Budgets(
    FxHashMap<Namespace, BTreeMap<String, (LabelSelector, i64)>>,
);

impl Budgets {
    /// Forgets what was spent of the budget that it replaces.
    pub(in crate::scheduler) fn put(&mut self, budget: Budget) {
        let budgets = self.0.entry(budget.namespace).or_default();
        budgets.insert(budget.name, (budget.selector, budget.allowed.into()));
    }

    pub(in crate::scheduler) fn remove(&mut self, namespace: &Namespace, name: &str) {
        if let Some(budgets) = self.0.get_mut(namespace) {
            budgets.remove(name);
            if budgets.is_empty() {
                self.0.remove(namespace);
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `bookings` are of one job.
    pub(super) fn allow(&self, bookings: &[Booking]) -> bool {
        let budgets = bookings.first().and_then(|c| self.0.get(&c.pod.namespace));
        let mut budgets = budgets.into_iter().flat_map(BTreeMap::values);
        budgets.all(|(selector, left)| selected(selector, bookings) <= (*left).max(0))
    }

    pub(super) fn spend(&mut self, bookings: &[Booking], sign: i64) {
        let budgets = (bookings.first()).and_then(|c| self.0.get_mut(&c.pod.namespace));
        for (selector, left) in budgets.into_iter().flat_map(BTreeMap::values_mut) {
            *left -= sign * selected(selector, bookings);
        }
    }
}

fn selected(selector: &LabelSelector, bookings: &[Booking]) -> i64 {
    let bookings = (bookings.iter()).filter(|booking| selector.matches(&booking.pod.shape.labels));
    bookings.map(|booking| i64::from(booking.count)).sum()
}
