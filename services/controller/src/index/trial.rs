//! Describing objects that do not exist, by the same code as those that do.

use std::{collections::HashMap, mem::swap, sync::Arc, time::Instant};

use sluice_model::{JobSpec, Namespace, PodUid, Reason, ReasonCode, Report};
use sluice_workloads::Charge;

use super::{Change, Index};
use crate::digest::{JobDigest, OwnerId, PodDigest, Size};

/// What a submission's dry runs returned.
#[derive(Clone, Debug)]
pub(crate) enum Trial {
    /// One pod of each part, with how many there are to be.
    Pods(Vec<(PodDigest, Charge, u32)>),
    Job(OwnerId, Box<JobDigest>, Box<Size>),
}

#[derive(Debug)]
pub(crate) struct Verdict {
    pub(crate) spec: JobSpec,
    /// Why it could never start.
    pub(crate) obstacle: Option<Reason>,
    /// Whether the webhook sees its namespace.
    pub(crate) is_managed: bool,
}

/// A report, and the pods that must start together.
type Described = (Report, Vec<(Charge, u32)>);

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
        let (report, pods) = described?;
        let namespace = &report.key.namespace;
        let bad_key = (report.blocker).filter(|it| it.code == ReasonCode::InvalidKey);
        self.namespaces.contains_key(namespace).then(|| Verdict {
            spec: Arc::unwrap_or_clone(report.spec),
            obstacle: bad_key.or_else(|| self.beyond_quota(namespace, &pods)),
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

    fn beyond_quota(&self, namespace: &Namespace, pods: &[(Charge, u32)]) -> Option<Reason> {
        let mut quotas = self.quotas.get(namespace)?.values();
        quotas.find_map(|quota| quota.never_admits(pods))
    }

    fn try_pods(&mut self, pods: Vec<(PodDigest, Charge, u32)>, now: Instant) -> Option<Described> {
        let (mut counts, mut charges) = (HashMap::new(), Vec::new());
        for (number, (mut digest, charge, count)) in pods.into_iter().enumerate() {
            // Of the same length, so that they sort as the parts do.
            let uid = PodUid::from(format!("{number:08}"));
            digest.id.uid = uid.clone();
            digest.created_at = Default::default();
            counts.insert(uid.clone(), count);
            charges.push((charge, count));
            self.observe_pod(Change::Put(uid, digest.into()), now);
        }
        let key = self.workloads.keys().next()?.clone();
        let mut report = self.describe(&key)?;
        for role in &mut Arc::make_mut(&mut report.spec).roles {
            let alike = report.members.iter().filter(|it| it.role == role.id);
            let counts = alike.filter_map(|member| counts.get(&member.pod.uid).copied());
            role.count = counts.fold(0, u32::saturating_add);
        }
        Some((report, charges))
    }

    fn try_job(
        &mut self,
        id: OwnerId,
        digest: Box<JobDigest>,
        size: &Size,
        now: Instant,
    ) -> Option<Described> {
        let key = id.job_key();
        self.sized(digest.template.as_ref()?.id, size.clone(), now);
        self.observe_job(Change::Put(id, digest), now);
        let report = self.describe(&key)?;
        let charges = vec![(size.charge.clone(), report.spec.minimum)];
        Some((report, charges))
    }
}
