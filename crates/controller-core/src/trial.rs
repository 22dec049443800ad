//! Describing objects that do not exist, by the same code as those that do.

use std::sync::Arc;

use sluice_model::{
    JobSpec, PodUid, PoolName, QuotaCharge, Reason, ReasonCode, Report, WorkloadKey,
};
use sluice_workloads::slurm::node_of_pool;

use crate::{
    adapters::Adapters,
    describe,
    digest::{JobDigest, OwnerId, PodDigest, Size},
    dirty::Dirty,
    inventory::Inventory,
    tables::{Change, Map},
    time::Instant,
    view::View,
    workloads::{Scope, Workloads},
};

/// What a submission's dry runs returned.
#[derive(Clone, Debug)]
pub enum Trial {
    /// One pod of each part, with how many there are to be.
    Pods(Vec<(PodDigest, QuotaCharge, u32)>),
    Job(OwnerId, Box<JobDigest>, Box<Size>),
}

/// What job a submission would be.
#[derive(Debug)]
pub struct Verdict {
    pub spec: JobSpec,
    /// Why it could never start.
    pub obstacle: Option<Reason>,
    /// Whether the webhook sees its namespace.
    pub is_managed: bool,
    /// Those of its pools that are Slurm's.
    pub slurm_pools: Vec<PoolName>,
}

/// Absent until the watch has shown its namespace.
pub(crate) fn judge(trial: Trial, inventory: &Inventory, adapters: &Adapters) -> Option<Verdict> {
    let report = report(trial, inventory, adapters)?;
    let namespace = &report.key.namespace;
    let beyond_quota = report.spec.quota_charge.as_ref().and_then(|charge| {
        let mut headroom = inventory.headroom(namespace);
        Some(
            headroom
                .find(|it| charge.under(&it.key) > it.hard)?
                .shortage(charge),
        )
    });
    let bad_key = (report.blocker).filter(|it| it.code == ReasonCode::InvalidKey);
    let pools = report.spec.pools.iter();
    let slurm_pools = pools.filter(|pool| inventory.is_slurm_node(&node_of_pool(pool.as_str())));
    let slurm_pools = slurm_pools.cloned().collect();
    inventory.namespace(namespace).map(|_| Verdict {
        slurm_pools,
        spec: Arc::unwrap_or_clone(report.spec),
        obstacle: bad_key.or(beyond_quota),
        is_managed: inventory.is_managed(namespace),
    })
}

/// Puts the objects in a table of their own, which is then thrown away.
fn report(trial: Trial, inventory: &Inventory, adapters: &Adapters) -> Option<Report> {
    let (mut workloads, now) = (Workloads::default(), Instant::default());
    let scope = &mut Scope {
        grouping: (adapters, inventory),
        dirty: &mut Dirty::default(),
        now,
        is_reporting: false,
    };
    let describe = |workloads: &mut Workloads, key: &WorkloadKey| {
        workloads.ensure_size(key).then_some(())?;
        workloads.resolve_claims(key, inventory.storage());
        describe::workload(
            key,
            View {
                inventory,
                workloads,
            },
            adapters,
        )
    };
    let pods = match trial {
        Trial::Pods(pods) => pods,
        Trial::Job(id, digest, size) => {
            let key = id.job_key();
            workloads.sized(digest.template_ids().next()??, *size, scope.dirty, now);
            workloads.observe_job(Change::Put(id, digest), scope);
            return describe(&mut workloads, &key);
        }
    };
    let (mut counts, mut total) = (Map::default(), QuotaCharge::default());
    for (number, (mut digest, charge, count)) in pods.into_iter().enumerate() {
        // Of the same length, so that they sort as the parts do.
        let uid = PodUid::from(format!("{number:08}"));
        digest.id.uid = uid.clone();
        digest.created_at = Default::default();
        counts.insert(uid.clone(), count);
        total.add(&charge, count);
        workloads.observe_pod(Change::Put(uid, digest.into()), scope);
    }
    let key = workloads.iter().next()?.0.clone();
    let mut report = describe(&mut workloads, &key)?;
    let spec = Arc::make_mut(&mut report.spec);
    spec.quota_charge = Some(total.into());
    for role in &mut spec.roles {
        let alike = report.members.iter().filter(|it| it.role == role.id);
        let counts = alike.filter_map(|member| counts.get(&member.pod.uid).copied());
        role.count = counts.fold(0, u32::saturating_add);
    }
    Some(report)
}
