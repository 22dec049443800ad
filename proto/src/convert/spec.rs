//! What a job asks for.

use std::{sync::Arc, time::Duration};

use sluice_model as model;

use super::{messages, millis, optional, repeated, required, unknown};
use crate::{Invalid, v1};

impl From<&model::PodShape> for v1::PodShape {
    fn from(shape: &model::PodShape) -> Self {
        Self {
            request: Some((&shape.request).into()),
            labels: shape.labels.clone(),
            node_affinity: messages(&shape.node_affinity),
            volume_affinity: messages(&shape.volume_affinity),
            preferred_nodes: messages(&shape.preferred_nodes),
            tolerations: messages(&shape.tolerations),
            host_ports: messages(&shape.host_ports),
            affinity: messages(&shape.affinity),
            anti_affinity: messages(&shape.anti_affinity),
            spread: messages(&shape.spread),
            preferred_pods: messages(&shape.preferred_pods),
            preferred_spread: messages(&shape.preferred_spread),
            numa: shape.numa.as_ref().map(|ask| v1::NumaAsk {
                exclusive: ask.exclusive,
                aligned: ask.aligned.iter().map(ToString::to_string).collect(),
            }),
        }
    }
}

impl TryFrom<v1::PodShape> for model::PodShape {
    type Error = Invalid;

    fn try_from(shape: v1::PodShape) -> Result<Self, Invalid> {
        Ok(Self {
            request: optional("request", shape.request)?.unwrap_or_default(),
            labels: shape.labels,
            node_affinity: repeated("node_affinity", shape.node_affinity)?,
            volume_affinity: repeated("volume_affinity", shape.volume_affinity)?,
            preferred_nodes: repeated("preferred_nodes", shape.preferred_nodes)?,
            tolerations: repeated("tolerations", shape.tolerations)?,
            host_ports: repeated("host_ports", shape.host_ports)?,
            affinity: repeated("affinity", shape.affinity)?,
            anti_affinity: repeated("anti_affinity", shape.anti_affinity)?,
            spread: repeated("spread", shape.spread)?,
            preferred_pods: repeated("preferred_pods", shape.preferred_pods)?,
            preferred_spread: repeated("preferred_spread", shape.preferred_spread)?,
            numa: shape.numa.map(|ask| model::NumaAsk {
                exclusive: ask.exclusive,
                aligned: ask.aligned.into_iter().map(Into::into).collect(),
            }),
        })
    }
}

impl From<&model::Role> for v1::Role {
    fn from(role: &model::Role) -> Self {
        Self {
            id: role.id.0,
            shape: Some(role.shape.as_ref().into()),
            count: role.count,
        }
    }
}

impl TryFrom<v1::Role> for model::Role {
    type Error = Invalid;

    fn try_from(role: v1::Role) -> Result<Self, Invalid> {
        Ok(Self {
            id: model::RoleId(role.id),
            shape: Arc::new(required("shape", role.shape)?),
            count: role.count,
        })
    }
}

impl From<&model::Lifetime> for v1::Lifetime {
    fn from(lifetime: &model::Lifetime) -> Self {
        use v1::lifetime::Kind;
        let (kind, limit_millis) = match *lifetime {
            model::Lifetime::Open => (Kind::Open, 0),
            model::Lifetime::Limited(limit) => (Kind::Limited, millis(limit)),
            model::Lifetime::Permanent => (Kind::Permanent, 0),
        };
        Self {
            kind: kind.into(),
            limit_millis,
        }
    }
}

impl TryFrom<v1::Lifetime> for model::Lifetime {
    type Error = Invalid;

    fn try_from(lifetime: v1::Lifetime) -> Result<Self, Invalid> {
        use v1::lifetime::Kind;
        match lifetime.kind() {
            Kind::Open => Ok(Self::Open),
            Kind::Limited => Ok(Self::Limited(Duration::from_millis(lifetime.limit_millis))),
            Kind::Permanent => Ok(Self::Permanent),
            Kind::Unspecified => Err(unknown("kind", lifetime.kind)),
        }
    }
}

impl From<&model::Topology> for v1::Topology {
    fn from(topology: &model::Topology) -> Self {
        Self {
            required: topology.required.clone(),
            preferred: topology.preferred.clone(),
        }
    }
}

impl TryFrom<v1::Topology> for model::Topology {
    type Error = Invalid;

    fn try_from(topology: v1::Topology) -> Result<Self, Invalid> {
        Ok(Self {
            required: topology.required,
            preferred: topology.preferred,
        })
    }
}

impl From<&model::JobSpec> for v1::JobSpec {
    fn from(spec: &model::JobSpec) -> Self {
        Self {
            queue: spec.queue.as_str().to_owned(),
            priority: spec.priority,
            roles: messages(&spec.roles),
            minimum: spec.minimum,
            lifetime: Some((&spec.lifetime).into()),
            grace_millis: millis(spec.grace),
            may_reserve: spec.may_reserve,
            topology: Some((&spec.topology).into()),
            pools: spec.pools.iter().map(ToString::to_string).collect(),
            preemption: Some((&spec.preemption).into()),
            hold: spec.hold,
            after: spec.after.clone(),
            submitter: spec.submitter.clone(),
            floor: (!spec.floor.is_empty()).then(|| (&spec.floor).into()),
            start_timeout_millis: spec.start_timeout.map(millis),
            inherits: spec.inherits.iter().map(ToString::to_string).collect(),
            favoured: spec.favoured.iter().map(ToString::to_string).collect(),
            trace: spec.trace.map(|it| it.to_string()).unwrap_or_default(),
            queue_is_implied: spec.queue_is_implied,
            is_gang: spec.is_gang,
            service: spec.service.map(|id| id.0),
            quota_charge: spec.quota_charge.as_deref().map(Into::into),
            kin: messages(&spec.kin),
        }
    }
}

impl TryFrom<v1::JobSpec> for model::JobSpec {
    type Error = Invalid;

    fn try_from(spec: v1::JobSpec) -> Result<Self, Invalid> {
        Ok(Self {
            queue: spec.queue.into(),
            priority: spec.priority,
            roles: repeated("roles", spec.roles)?,
            minimum: spec.minimum,
            lifetime: optional("lifetime", spec.lifetime)?.unwrap_or_default(),
            grace: Duration::from_millis(spec.grace_millis),
            may_reserve: spec.may_reserve,
            topology: optional("topology", spec.topology)?.unwrap_or_default(),
            pools: spec.pools.into_iter().map(Into::into).collect(),
            preemption: optional("preemption", spec.preemption)?.unwrap_or_default(),
            hold: spec.hold,
            after: spec.after,
            submitter: spec.submitter,
            floor: optional("floor", spec.floor)?.unwrap_or_default(),
            start_timeout: spec.start_timeout_millis.map(Duration::from_millis),
            inherits: spec.inherits.into_iter().map(Into::into).collect(),
            favoured: spec.favoured.into_iter().map(Into::into).collect(),
            trace: model::Trace::parse(&spec.trace),
            queue_is_implied: spec.queue_is_implied,
            is_gang: spec.is_gang,
            service: spec.service.map(model::ServiceId),
            quota_charge: optional("quota_charge", spec.quota_charge)?.map(Box::new),
            kin: repeated("kin", spec.kin)?,
        })
    }
}

impl From<&model::Kin> for v1::Kin {
    fn from(kin: &model::Kin) -> Self {
        Self {
            id: kin.id.0,
            label: kin.label.to_string(),
        }
    }
}

impl TryFrom<v1::Kin> for model::Kin {
    type Error = Invalid;

    fn try_from(kin: v1::Kin) -> Result<Self, Invalid> {
        Ok(Self {
            id: model::Fingerprint(kin.id),
            label: kin.label.into(),
        })
    }
}

impl From<&model::QuotaCharge> for v1::QuotaCharge {
    fn from(charge: &model::QuotaCharge) -> Self {
        Self {
            requests: Some((&charge.requests).into()),
            limits: Some((&charge.limits).into()),
        }
    }
}

impl TryFrom<v1::QuotaCharge> for model::QuotaCharge {
    type Error = Invalid;

    fn try_from(charge: v1::QuotaCharge) -> Result<Self, Invalid> {
        Ok(Self {
            requests: optional("requests", charge.requests)?.unwrap_or_default(),
            limits: optional("limits", charge.limits)?.unwrap_or_default(),
        })
    }
}
