//! What each namespace's ResourceQuotas still have room for.
//!
//! A Job's pods are created only after it is placed, and Kubernetes counts them only then. So the
//! pods of jobs that are starting are counted here meanwhile, and no more jobs are placed than the
//! quota will let in.

use std::{collections::HashMap, mem};

use sluice_model::{Headroom, JobId, Namespace, QuotaCharge};

#[derive(Default)]
pub(super) struct Headrooms {
    /// As the controller last reported it. Namespaces with no quota are absent.
    reported: HashMap<Namespace, Vec<Headroom>>,
    /// The pods that starting jobs have yet to create: by job, and added up by namespace.
    coming: HashMap<JobId, QuotaCharge>,
    totals: HashMap<Namespace, QuotaCharge>,
    changed: Vec<Namespace>,
}

impl Headrooms {
    pub(super) fn put(&mut self, namespace: Namespace, headroom: Vec<Headroom>) {
        self.changed.push(namespace.clone());
        match headroom.is_empty() {
            true => self.reported.remove(&namespace),
            false => self.reported.insert(namespace, headroom),
        };
    }

    /// Says which pods a job is about to create, if any.
    pub(super) fn expect(&mut self, job: JobId, namespace: &Namespace, pods: Option<&QuotaCharge>) {
        if self.coming.get(&job) == pods {
            return;
        }
        let total = self.totals.entry(namespace.clone()).or_default();
        if let Some(old) = self.coming.remove(&job) {
            total.subtract(&old);
        }
        if let Some(pods) = pods {
            total.add(pods, 1);
            self.coming.insert(job, pods.clone());
        }
        if *total == QuotaCharge::default() {
            self.totals.remove(namespace);
        }
        if self.reported.contains_key(namespace) {
            self.changed.push(namespace.clone());
        }
    }

    /// How many more jobs of this charge fit, and under which key. Absent if nothing bounds them.
    pub(super) fn tightest(
        &self,
        namespace: &Namespace,
        charge: &QuotaCharge,
    ) -> Option<(usize, &Headroom)> {
        let counts = self.reported.get(namespace)?.iter().filter_map(|headroom| {
            let coming = (self.totals.get(namespace)).map_or(0, |it| it.under(&headroom.key));
            let left = headroom.left.saturating_sub(coming);
            let count = left.checked_div(charge.under(&headroom.key))?;
            Some((usize::try_from(count).unwrap_or(usize::MAX), headroom))
        });
        counts.min_by_key(|(count, _)| *count)
    }

    pub(super) fn admits(&self, namespace: &Namespace, charge: &QuotaCharge) -> bool {
        (self.tightest(namespace, charge)).is_none_or(|(count, _)| count > 0)
    }

    /// The namespaces whose room has changed since the last call.
    pub(super) fn take_changed(&mut self) -> Vec<Namespace> {
        let mut changed = mem::take(&mut self.changed);
        changed.sort_unstable();
        changed.dedup();
        changed
    }
}
