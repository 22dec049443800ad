//! Describing objects that do not exist, by the same code as those that do.

use std::{collections::HashMap, mem::swap, sync::Arc, time::Instant};

use sluice_model::{JobSpec, PodUid, PoolName, QuotaCharge, Reason, ReasonCode, Report};
use sluice_workloads::slurm::node_of_pool;

use super::{Change, Index};
use crate::digest::{JobDigest, OwnerId, PodDigest, Size};

/// What a submission's dry runs returned.
#[derive(Clone, Debug)]
pub(crate) enum Trial {
    /// One pod of each part, with how many there are to be.
    Pods(Vec<(PodDigest, QuotaCharge, u32)>),
    Job(OwnerId, Box<JobDigest>, Box<Size>),
}

#[derive(Debug)]
pub(crate) struct Verdict {
    pub(crate) spec: JobSpec,
    /// Why it could never start.
    pub(crate) obstacle: Option<Reason>,
    /// Whether the webhook sees its namespace.
    pub(crate) is_managed: bool,
    /// Those of its pools that are Slurm's.
    pub(crate) slurm_pools: Vec<PoolName>,
}

impl Index {
    /// Absent until the watch has shown its namespace.
    pub(crate) fn judge(&mut self, trial: Trial, now: Instant) -> Option<Verdict> {
        self.survey_storage();
        let mut scratch = Self::default();
        self.swap_surroundings(&mut scratch);
        let described = match trial {
            Trial::Pods(pods) => scratch.try_pods(pods, now),
            Trial::Job(id, digest, size) => scratch.try_job(id, digest, &size, now),
        };
        self.swap_surroundings(&mut scratch);
        let report = described?;
        let namespace = &report.key.namespace;
        let beyond_quota = report.spec.quota_charge.as_ref().and_then(|charge| {
            let mut headroom = self.headroom(namespace);
            Some(
                headroom
                    .find(|it| charge.under(&it.key) > it.hard)?
                    .shortage(charge),
            )
        });
        let bad_key = (report.blocker).filter(|it| it.code == ReasonCode::InvalidKey);
        let pools = report.spec.pools.iter();
        let slurm_pools = pools.filter(|pool| self.is_slurm_node(&node_of_pool(pool.as_str())));
        let slurm_pools = slurm_pools.cloned().collect();
        self.namespaces.contains_key(namespace).then(|| Verdict {
            slurm_pools,
            spec: Arc::unwrap_or_clone(report.spec),
            obstacle: bad_key.or(beyond_quota),
            is_managed: self.is_managed(namespace),
        })
    }

    /// All that a spec depends on, besides the workload's own objects.
    fn swap_surroundings(&mut self, other: &mut Self) {
        swap(&mut self.nodes, &mut other.nodes);
        swap(&mut self.namespaces, &mut other.namespaces);
        swap(&mut self.storage, &mut other.storage);
        swap(&mut self.tenants, &mut other.tenants);
    }

    fn try_pods(
        &mut self,
        pods: Vec<(PodDigest, QuotaCharge, u32)>,
        now: Instant,
    ) -> Option<Report> {
        let (mut counts, mut total) = (HashMap::new(), QuotaCharge::default());
        for (number, (mut digest, charge, count)) in pods.into_iter().enumerate() {
            // Of the same length, so that they sort as the parts do.
            let uid = PodUid::from(format!("{number:08}"));
            digest.id.uid = uid.clone();
            digest.created_at = Default::default();
            counts.insert(uid.clone(), count);
            total.add(&charge, count);
            self.observe_pod(Change::Put(uid, digest.into()), now);
        }
        let key = self.workloads.keys().next()?.clone();
        let mut report = self.describe(&key)?;
        let spec = Arc::make_mut(&mut report.spec);
        spec.quota_charge = Some(total.into());
        for role in &mut spec.roles {
            let alike = report.members.iter().filter(|it| it.role == role.id);
            let counts = alike.filter_map(|member| counts.get(&member.pod.uid).copied());
            role.count = counts.fold(0, u32::saturating_add);
        }
        Some(report)
    }

    fn try_job(
        &mut self,
        id: OwnerId,
        digest: Box<JobDigest>,
        size: &Size,
        now: Instant,
    ) -> Option<Report> {
        let key = id.job_key();
        self.sized(digest.template.as_ref()?.id, size.clone(), now);
        self.observe_job(Change::Put(id, digest), now);
        self.describe(&key)
    }
}
