//! What the resource that defines a group adds to the report of its pods.

use std::{sync::Arc, time::Duration};

use sluice_model::{NodeSelector, Reason, Report, Resources, RoleId, ServiceId, Time, Topology};
use sluice_workloads::{Asks, keys::Keys};

use crate::{digest::Shape, tables::Map};

/// A group's terms, as its adapter gives them. The default adds nothing.
#[derive(Debug, Default)]
pub struct Gang {
    /// Keys for its pods, below each pod's own.
    pub asks: Arc<Asks>,
    /// How many pods must start together.
    pub minimum: u32,
    /// Its pods need one another only if their keys say so.
    pub is_loose: bool,
    /// The room to keep for it in all, if some of its pods are made only once others run.
    pub min_resources: Resources,
    pub start_timeout: Option<Duration>,
    pub priority: Option<i32>,
    /// What other jobs' lists of victims call it.
    pub application: Option<String>,
    /// The service that it is one replica of.
    pub service: Option<ServiceId>,
    pub topology: Topology,
    /// The only nodes that its pods may use.
    pub nodes: Option<NodeSelector>,
    /// When it was declared, if it is a job even without pods.
    pub declared: Option<Time>,
    /// Its place in line, if not that of its oldest pod.
    pub created_at: Option<Time>,
    /// Why it cannot start.
    pub blocker: Option<Reason>,
    /// Once placed, it holds its room unbound until this is false.
    pub awaits_quorum: bool,
}

impl Gang {
    /// Its keys, with its minimum as the group's size.
    pub(crate) fn asks(&self) -> Arc<Asks> {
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

    pub(crate) fn apply(self, any_placed: bool, report: &mut Report) {
        if let Some(created_at) = self.declared {
            (report.declared, report.ending) = (true, None);
            report.created_at = created_at;
        }
        // It would send back a gang that is being bound, and so fail it.
        report.blocker = self
            .blocker
            .filter(|_| !any_placed)
            .or(report.blocker.take());

        report.created_at = self.created_at.unwrap_or(report.created_at);
        report.awaits_quorum = self.awaits_quorum;
        let spec = Arc::make_mut(&mut report.spec);
        spec.minimum = self.minimum.max(1);
        (spec.min_resources, spec.start_timeout) = (self.min_resources, self.start_timeout);
        spec.service = self.service.or(spec.service);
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
    let mut renamed = Map::<RoleId, RoleId>::default();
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
