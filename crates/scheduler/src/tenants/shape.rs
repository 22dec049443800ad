//! Working the tree out from the queues' specs, which come in any order.

use std::collections::BTreeMap;

use sluice_model::{Amounts, JobSpec, Scope};

use super::{QueueId, ROOT, Tenants};
use crate::fleet::{Fleet, Load};

type ByScope = BTreeMap<Scope, Amounts>;

fn load(fleet: &mut Fleet, quotas: &ByScope) -> Load {
    let mut load = Load::default();
    for (scope, amounts) in quotas {
        for (name, &amount) in amounts {
            load.raise(fleet.meter(scope, name.as_str()), amount.into());
        }
    }
    load
}

impl Tenants {
    pub(crate) fn reshape(&mut self, fleet: &mut Fleet) {
        self.is_stale = false;
        let order = self.link();
        let mut beneath = vec![ByScope::new(); self.all.len()];
        for &queue in order.iter().rev() {
            let tenant = &mut self.all[queue];
            let (mut guaranteed, mut limit) = (std::mem::take(&mut beneath[queue]), ByScope::new());
            for (scope, quota) in tenant.spec.iter().flat_map(|spec| &spec.quotas) {
                limit.insert(scope.clone(), quota.limit.clone());
                if !quota.guaranteed.is_empty() {
                    guaranteed.insert(scope.clone(), quota.guaranteed.clone());
                }
            }
            tenant.weight = tenant.spec.as_ref().map_or(1, |spec| spec.weight.max(1));
            (tenant.guaranteed, tenant.limit) = (load(fleet, &guaranteed), load(fleet, &limit));
            for (scope, amounts) in guaranteed {
                let sums = beneath[tenant.parent].entry(scope).or_default();
                for (name, amount) in amounts {
                    let sum = sums.entry(name).or_default();
                    *sum = sum.saturating_add(amount);
                }
            }
        }
        for &queue in &order {
            let above = self.all[self.all[queue].parent].is_limited;
            self.all[queue].is_limited = above || self.all[queue].limit.iter().next().is_some();
        }
        self.has_guarantees = !beneath[ROOT].is_empty();
        self.sum_accounts();
    }

    /// Sets each parent, and lists the queues that reach the top, parents first. The others are
    /// left as if undefined.
    fn link(&mut self) -> Vec<QueueId> {
        let default = self.id(&JobSpec::default().queue);
        let mut children = vec![Vec::new(); self.all.len()];
        for queue in self.ids() {
            let tenant = &mut self.all[queue];
            (tenant.parent, tenant.weight, tenant.is_limited) = (ROOT, 1, false);
            (tenant.guaranteed, tenant.limit) = Default::default();
            let parent = match tenant.spec.as_ref().map(|spec| &spec.parent) {
                Some(Some(name)) => self.ids.get(name).copied(),
                Some(None) => Some(ROOT),
                None => (queue == default).then_some(ROOT),
            };
            if let Some(parent) = parent {
                children[parent].push(queue);
            }
        }
        let (mut order, mut open) = (Vec::new(), vec![ROOT]);
        while let Some(parent) = open.pop() {
            for &child in &children[parent] {
                self.all[child].parent = parent;
                order.push(child);
                open.push(child);
            }
        }
        order
    }
}
