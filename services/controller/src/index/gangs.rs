//! Groups that some other resource defines: a PodGroup, a JobSet, or a Job that we may not suspend.

use std::{collections::HashMap, sync::Arc, time::Duration};

use sluice_model::{
    NodeSelector, Reason, Report, Resources, RoleId, Time, Topology, WorkloadKey, WorkloadKind,
};
use sluice_workloads::{job_set::Keeper, keys::Keys, pod_group::Link};

use super::{Index, Pod, pod_groups};
use crate::digest::{Asks, OwnerId, OwnerKind, Shape};

/// What makes a pod one of such a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Tie {
    PodGroup(Link),
    JobSet {
        set: OwnerId,
        name: String,
        restarts: u32,
        stage: usize,
    },
    Job(OwnerId, Arc<str>),
}

impl Tie {
    /// Each has a `/`, so that no `sluice.dev/group` is the same.
    pub(super) fn id(&self) -> Arc<str> {
        match self {
            Self::PodGroup(link) => pod_groups::id(link.dialect, &link.name),
            Self::JobSet {
                set,
                restarts,
                stage,
                ..
            } => format!("jobset/{}/{restarts}/{stage}", set.uid).into(),
            Self::Job(job, _) => format!("job/{}", job.uid).into(),
        }
    }

    pub(super) fn name(&self) -> &str {
        match self {
            Self::PodGroup(Link { name, .. }) | Self::JobSet { name, .. } => name,
            Self::Job(_, name) => name,
        }
    }
}

/// What the defining resource adds to the report of its pods.
#[derive(Debug, Default)]
pub(super) struct Gang {
    /// Below each pod's own.
    pub(super) asks: Arc<Asks>,
    pub(super) minimum: u32,
    pub(super) min_resources: Resources,
    pub(super) start_timeout: Option<Duration>,
    pub(super) priority: Option<i32>,
    pub(super) application: Option<String>,
    pub(super) topology: Topology,
    pub(super) nodes: Option<NodeSelector>,
    /// When, if it is a job even without pods.
    pub(super) declared: Option<Time>,
    /// Its place in line, if not that of its oldest pod.
    pub(super) created_at: Option<Time>,
    pub(super) blocker: Option<Reason>,
    pub(super) awaits_quorum: bool,
    /// It defines no group, and adds only its blocker.
    pub(super) only_blocks: bool,
}

impl Gang {
    pub(super) fn asks(&self) -> Arc<Asks> {
        if self.only_blocks {
            return Asks::none();
        }
        let keys = Keys {
            group_size: Some(self.minimum),
            ..Keys::default()
        };
        let size = Asks {
            keys,
            ..Asks::default()
        };
        self.asks.or(&Arc::new(size))
    }

    pub(super) fn apply(self, any_placed: bool, report: &mut Report) {
        if let Some(created_at) = self.declared {
            (report.declared, report.ending) = (true, None);
            report.created_at = created_at;
        }
        // It would send back a gang that is being bound, and so fail it.
        report.blocker = self
            .blocker
            .filter(|_| !any_placed)
            .or(report.blocker.take());
        if self.only_blocks {
            return;
        }
        report.created_at = self.created_at.unwrap_or(report.created_at);
        report.awaits_quorum = self.awaits_quorum;
        let spec = Arc::make_mut(&mut report.spec);
        spec.minimum = self.minimum.max(1);
        (spec.min_resources, spec.start_timeout) = (self.min_resources, self.start_timeout);
        spec.priority = self.priority.unwrap_or(spec.priority);
        self.asks.preemption.clone().join(&mut spec.preemption);
        if let Some(application) = self.application {
            spec.preemption.application = Some(application.as_str().into());
        }
        for label in self.topology.required {
            if !spec.topology.required.contains(&label) {
                spec.topology.required.push(label);
            }
        }
        if spec.topology.preferred.is_empty() {
            spec.topology.preferred = self.topology.preferred;
        }
        if let Some(nodes) = self.nodes {
            confine(report, &nodes);
        }
    }
}

fn confine(report: &mut Report, nodes: &NodeSelector) {
    let mut renamed = HashMap::<RoleId, RoleId>::new();
    for role in &mut Arc::make_mut(&mut report.spec).roles {
        let mut shape = (*role.shape).clone();
        shape.node_affinity.push(nodes.clone());
        let shape = Shape::from(shape);
        renamed.insert(role.id, shape.id);
        (role.id, role.shape) = (shape.id, shape.pod);
    }
    for member in &mut report.members {
        member.role = renamed.get(&member.role).copied().unwrap_or(member.role);
    }
}

impl Index {
    pub(super) fn tie(&self, pod: &Pod) -> Option<Arc<Tie>> {
        let linked = || Some(Tie::PodGroup(pod.digest.link.as_deref()?.clone()));
        let owner = pod.digest.owner.as_ref();
        let Some(owner) = owner.filter(|owner| owner.kind == OwnerKind::Job) else {
            return linked().map(Arc::new);
        };
        let tie = match self.jobs.get(&owner.id).map(|job| &job.digest) {
            // Owners are deleted before their pods, which should not change workload on the way out.
            None if pod.home.is_some() => return pod.tie.clone(),
            None => linked(),
            // Its slots were booked for the Job.
            Some(job) if job.mark.is_some() => None,
            Some(job) => linked().or_else(|| match job.keeper.as_deref()? {
                Keeper::Other => Some(Tie::Job(owner.id.clone(), job.name.clone())),
                Keeper::JobSet { .. } => self.job_set_tie(job, pod),
            }),
        };
        tie.map(Arc::new)
    }

    /// Also leaves out the pods that must wait until the rest have started.
    pub(super) fn foreign_gang(&self, key: &WorkloadKey, pods: &mut Vec<&Pod>) -> Option<Gang> {
        let gang = self.defined_gang(key, pods);
        let Some(refusal) = self.partnership(&key.namespace) else {
            return gang;
        };
        let no_gang = || Gang {
            only_blocks: true,
            ..Gang::default()
        };
        Some(Gang {
            blocker: Some(refusal),
            ..gang.unwrap_or_else(no_gang)
        })
    }

    fn defined_gang(&self, key: &WorkloadKey, pods: &mut Vec<&Pod>) -> Option<Gang> {
        if key.kind != WorkloadKind::Group {
            return None;
        }
        if let Some(gang) = self.pod_group_gang(key, pods) {
            return Some(gang);
        }
        Some(match self.workloads.get(key)?.tie.as_deref()? {
            Tie::PodGroup(link) => pod_groups::without_object(link),
            Tie::JobSet {
                set,
                name,
                restarts,
                stage,
            } => self.job_set_gang(set, name, *restarts, *stage),
            Tie::Job(job, _) => Gang {
                minimum: self.kept_job_minimum(job),
                ..Gang::default()
            },
        })
    }
}
