//! What a controller reports, and what it is told to do.

use std::{sync::Arc, time::Duration};

use sluice_model as model;

use super::{messages, millis, optional, read, repeated, required, unknown};
use crate::{Invalid, internal, v1};

enumeration!(
    model::WorkloadKind,
    internal::WorkloadKind,
    [Pod, Suspendable, Group]
);

enumeration!(
    model::Suspension,
    internal::Suspension,
    [Suspended, Resumed, Untouched]
);

impl From<&model::WorkloadKey> for internal::WorkloadKey {
    fn from(key: &model::WorkloadKey) -> Self {
        Self {
            kind: internal::WorkloadKind::from(key.kind).into(),
            namespace: key.namespace.as_str().to_owned(),
            id: key.id.to_string(),
        }
    }
}

impl TryFrom<internal::WorkloadKey> for model::WorkloadKey {
    type Error = Invalid;

    fn try_from(key: internal::WorkloadKey) -> Result<Self, Invalid> {
        Ok(Self {
            kind: internal::WorkloadKind::read("kind", key.kind)?,
            namespace: key.namespace.into(),
            id: key.id.into(),
        })
    }
}

impl From<&model::PodRef> for internal::PodRef {
    fn from(pod: &model::PodRef) -> Self {
        Self {
            uid: pod.uid.as_str().to_owned(),
            name: pod.name.to_string(),
        }
    }
}

impl TryFrom<internal::PodRef> for model::PodRef {
    type Error = Invalid;

    fn try_from(pod: internal::PodRef) -> Result<Self, Invalid> {
        Ok(Self {
            uid: pod.uid.into(),
            name: pod.name.into(),
        })
    }
}

impl From<&model::Phase> for internal::Phase {
    fn from(phase: &model::Phase) -> Self {
        use internal::phase::Kind;
        use model::Phase;
        let (kind, node) = match phase {
            Phase::Waiting => (Kind::Waiting, ""),
            Phase::Pinned(node) => (Kind::Pinned, node.as_str()),
            Phase::Bound(node) => (Kind::Bound, node.as_str()),
            Phase::Terminating(node) => (Kind::Terminating, node.as_str()),
            Phase::Succeeded => (Kind::Succeeded, ""),
            Phase::Failed => (Kind::Failed, ""),
            Phase::Rejected => (Kind::Rejected, ""),
        };
        Self {
            kind: kind.into(),
            node: node.to_owned(),
        }
    }
}

impl TryFrom<internal::Phase> for model::Phase {
    type Error = Invalid;

    fn try_from(phase: internal::Phase) -> Result<Self, Invalid> {
        use internal::phase::Kind;
        Ok(match phase.kind() {
            Kind::Waiting => Self::Waiting,
            Kind::Pinned => Self::Pinned(phase.node.into()),
            Kind::Bound => Self::Bound(phase.node.into()),
            Kind::Terminating => Self::Terminating(phase.node.into()),
            Kind::Succeeded => Self::Succeeded,
            Kind::Failed => Self::Failed,
            Kind::Rejected => Self::Rejected,
            Kind::Unspecified => return Err(unknown("kind", phase.kind)),
        })
    }
}

impl From<&model::Member> for internal::Member {
    fn from(member: &model::Member) -> Self {
        Self {
            pod: Some((&member.pod).into()),
            role: member.role.0,
            phase: Some((&member.phase).into()),
            owned: member.owned,
            slurm: member.slurm.as_deref().map(Into::into),
        }
    }
}

impl TryFrom<internal::Member> for model::Member {
    type Error = Invalid;

    fn try_from(member: internal::Member) -> Result<Self, Invalid> {
        Ok(Self {
            pod: required("pod", member.pod)?,
            role: model::RoleId(member.role),
            phase: required("phase", member.phase)?,
            owned: member.owned,
            slurm: optional("slurm", member.slurm)?.map(Box::new),
        })
    }
}

impl From<&model::Ending> for internal::Ending {
    fn from(ending: &model::Ending) -> Self {
        use internal::ending::Kind;
        use model::Ending;
        let (kind, reason) = match ending {
            Ending::Succeeded => (Kind::Succeeded, None),
            Ending::Failed(reason) => (Kind::Failed, Some(reason.into())),
            Ending::Deleted => (Kind::Deleted, None),
            Ending::Vanished => (Kind::Vanished, None),
        };
        Self {
            kind: kind.into(),
            reason,
        }
    }
}

impl TryFrom<internal::Ending> for model::Ending {
    type Error = Invalid;

    fn try_from(ending: internal::Ending) -> Result<Self, Invalid> {
        use internal::ending::Kind;
        Ok(match ending.kind() {
            Kind::Succeeded => Self::Succeeded,
            Kind::Failed => Self::Failed(required("reason", ending.reason)?),
            Kind::Deleted => Self::Deleted,
            Kind::Vanished => Self::Vanished,
            Kind::Unspecified => return Err(unknown("kind", ending.kind)),
        })
    }
}

impl From<&model::Report> for internal::Report {
    fn from(report: &model::Report) -> Self {
        Self {
            key: Some((&report.key).into()),
            name: report.name.to_string(),
            object_kind: report.object_kind.to_string(),
            created_at_millis: report.created_at.0,
            attempt: report.attempt.0,
            spec: Some(report.spec.as_ref().into()),
            members: messages(&report.members),
            suspension: internal::Suspension::from(report.suspension).into(),
            declared: report.declared,
            blocker: report.blocker.as_ref().map(Into::into),
            ending: report.ending.as_ref().map(Into::into),
            labels: (*report.labels).clone(),
            exit_code: report.exit_code,
            awaits_quorum: report.awaits_quorum,
            attempt_token: report.attempt_token.as_ref().map(Into::into),
        }
    }
}

impl TryFrom<internal::Report> for model::Report {
    type Error = Invalid;

    fn try_from(report: internal::Report) -> Result<Self, Invalid> {
        Ok(Self {
            key: required("key", report.key)?,
            labels: report.labels.into(),
            exit_code: report.exit_code,
            awaits_quorum: report.awaits_quorum,
            attempt_token: report.attempt_token.map(Into::into),
            name: report.name.into(),
            object_kind: report.object_kind.into(),
            created_at: model::Time(report.created_at_millis),
            attempt: model::Attempt(report.attempt),
            spec: Arc::new(required("spec", report.spec)?),
            members: repeated("members", report.members)?,
            suspension: internal::Suspension::read("suspension", report.suspension)?,
            declared: report.declared,
            blocker: optional("blocker", report.blocker)?,
            ending: optional("ending", report.ending)?,
        })
    }
}

impl From<&model::Binding> for internal::Binding {
    fn from(binding: &model::Binding) -> Self {
        Self {
            pod: Some((&binding.pod).into()),
            node: binding.node.as_str().to_owned(),
            numa_nodes: binding.numa_nodes.0,
            slot: binding.slot,
        }
    }
}

impl TryFrom<internal::Binding> for model::Binding {
    type Error = Invalid;

    fn try_from(binding: internal::Binding) -> Result<Self, Invalid> {
        Ok(Self {
            pod: required("pod", binding.pod)?,
            node: binding.node.into(),
            numa_nodes: model::NumaSet(binding.numa_nodes),
            slot: binding.slot,
        })
    }
}

impl From<&model::Order> for internal::Order {
    fn from(order: &model::Order) -> Self {
        Self {
            key: Some((&order.key).into()),
            attempt: order.attempt.0,
            suspension: internal::Suspension::from(order.suspension).into(),
            bind: messages(&order.bind),
            evict: messages(&order.evict),
            expire: order.expire,
            launches: messages(&order.launches),
            disruption: order.disruption.as_ref().map(Into::into),
            trace: order.trace.map(|it| it.to_string()).unwrap_or_default(),
        }
    }
}

impl TryFrom<internal::Order> for model::Order {
    type Error = Invalid;

    fn try_from(order: internal::Order) -> Result<Self, Invalid> {
        Ok(Self {
            key: required("key", order.key)?,
            trace: model::Trace::parse(&order.trace),
            attempt: model::Attempt(order.attempt),
            suspension: internal::Suspension::read("suspension", order.suspension)?,
            bind: repeated("bind", order.bind)?,
            evict: repeated("evict", order.evict)?,
            expire: order.expire,
            launches: repeated("launches", order.launches)?,
            disruption: optional("disruption", order.disruption)?,
        })
    }
}

impl From<&model::Notice> for internal::Notice {
    fn from(notice: &model::Notice) -> Self {
        Self {
            key: Some((&notice.key).into()),
            reason: Some((&notice.reason).into()),
        }
    }
}

impl TryFrom<internal::Notice> for model::Notice {
    type Error = Invalid;

    fn try_from(notice: internal::Notice) -> Result<Self, Invalid> {
        Ok(Self {
            key: required("key", notice.key)?,
            reason: required("reason", notice.reason)?,
        })
    }
}

impl From<&model::SlurmProgress> for internal::SlurmProgress {
    fn from(progress: &model::SlurmProgress) -> Self {
        Self {
            id: progress.id.map(|id| id.0),
            node: progress.node.as_ref().map(ToString::to_string),
            reason: progress.reason.as_ref().map(Into::into),
        }
    }
}

impl TryFrom<internal::SlurmProgress> for model::SlurmProgress {
    type Error = Invalid;

    fn try_from(progress: internal::SlurmProgress) -> Result<Self, Invalid> {
        Ok(Self {
            id: progress.id.map(model::SlurmId),
            node: progress.node.map(Into::into),
            reason: optional("reason", progress.reason)?,
        })
    }
}

impl From<&model::Launch> for internal::LaunchOrder {
    fn from(launch: &model::Launch) -> Self {
        Self {
            name: launch.name.to_string(),
            pods: launch
                .pods
                .iter()
                .map(|(&slot, pod)| (slot, pod.into()))
                .collect(),
            limit_millis: launch.limit.map(millis),
            priority: launch.priority,
            job_id: launch.job.0,
            slurm_id: launch.slurm_id.map(|id| id.0),
        }
    }
}

impl TryFrom<internal::LaunchOrder> for model::Launch {
    type Error = Invalid;

    fn try_from(launch: internal::LaunchOrder) -> Result<Self, Invalid> {
        let pods = launch
            .pods
            .into_iter()
            .map(|(slot, pod)| Ok((slot, read("pods", pod)?)));
        Ok(Self {
            name: launch.name.into(),
            pods: pods.collect::<Result<_, Invalid>>()?,
            limit: launch.limit_millis.map(Duration::from_millis),
            priority: launch.priority,
            job: model::JobId(launch.job_id),
            slurm_id: launch.slurm_id.map(model::SlurmId),
        })
    }
}

impl From<&model::Disruption> for internal::Disruption {
    fn from(disruption: &model::Disruption) -> Self {
        Self {
            pods: messages(&disruption.pods),
            reason: Some((&disruption.reason).into()),
            grace_millis: disruption.grace.map(millis),
            most_grace_millis: disruption.most_grace.map(millis),
        }
    }
}

impl TryFrom<internal::Disruption> for model::Disruption {
    type Error = Invalid;

    fn try_from(disruption: internal::Disruption) -> Result<Self, Invalid> {
        Ok(Self {
            pods: repeated("pods", disruption.pods)?,
            reason: required("reason", disruption.reason)?,
            grace: disruption.grace_millis.map(Duration::from_millis),
            most_grace: disruption.most_grace_millis.map(Duration::from_millis),
        })
    }
}

impl From<&model::Progress> for internal::Progress {
    fn from(progress: &model::Progress) -> Self {
        Self {
            key: Some((&progress.key).into()),
            state: v1::JobState::from(progress.state).into(),
            admitted: progress.admitted,
            nodes: progress.nodes.iter().map(ToString::to_string).collect(),
            holding: progress.holding,
            pool: progress
                .pool
                .as_ref()
                .map(ToString::to_string)
                .unwrap_or_default(),
            passed_over: progress
                .passed_over
                .iter()
                .map(ToString::to_string)
                .collect(),
            promised: progress.promised.iter().map(ToString::to_string).collect(),
        }
    }
}

impl TryFrom<internal::Progress> for model::Progress {
    type Error = Invalid;

    fn try_from(progress: internal::Progress) -> Result<Self, Invalid> {
        Ok(Self {
            key: required("key", progress.key)?,
            state: v1::JobState::read("state", progress.state)?,
            admitted: progress.admitted,
            nodes: progress.nodes.into_iter().map(Into::into).collect(),
            holding: progress.holding,
            pool: (!progress.pool.is_empty()).then(|| progress.pool.into()),
            passed_over: progress.passed_over.into_iter().map(Into::into).collect(),
            promised: progress.promised.into_iter().map(Into::into).collect(),
        })
    }
}

impl From<&model::AttemptToken> for internal::AttemptToken {
    fn from(attempt_token: &model::AttemptToken) -> Self {
        Self {
            token: attempt_token.token.to_string(),
            attempt: attempt_token.attempt.0,
        }
    }
}

impl From<internal::AttemptToken> for model::AttemptToken {
    fn from(attempt_token: internal::AttemptToken) -> Self {
        Self {
            token: attempt_token.token.into(),
            attempt: model::Attempt(attempt_token.attempt),
        }
    }
}
