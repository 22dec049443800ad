//! What a job asks for.

use std::{sync::Arc, time::Duration};

use sluice_model as model;

use super::{messages, millis, optional, repeated, required, unknown};
use crate::{Invalid, internal};

impl From<&model::PodShape> for internal::PodShape {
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
            numa: shape.numa.as_ref().map(|ask| internal::NumaAsk {
                exclusive: ask.exclusive,
                aligned: ask.aligned.iter().map(ToString::to_string).collect(),
            }),
        }
    }
}

impl TryFrom<internal::PodShape> for model::PodShape {
    type Error = Invalid;

    fn try_from(shape: internal::PodShape) -> Result<Self, Invalid> {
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

impl From<&model::Role> for internal::Role {
    fn from(role: &model::Role) -> Self {
        Self {
            id: role.id.0,
            shape: Some(role.shape.as_ref().into()),
            count: role.count,
        }
    }
}

impl TryFrom<internal::Role> for model::Role {
    type Error = Invalid;

    fn try_from(role: internal::Role) -> Result<Self, Invalid> {
        Ok(Self {
            id: model::RoleId(role.id),
            shape: Arc::new(required("shape", role.shape)?),
            count: role.count,
        })
    }
}

impl From<&model::Lifetime> for internal::Lifetime {
    fn from(lifetime: &model::Lifetime) -> Self {
        use internal::lifetime::Kind;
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

impl TryFrom<internal::Lifetime> for model::Lifetime {
    type Error = Invalid;

    fn try_from(lifetime: internal::Lifetime) -> Result<Self, Invalid> {
        use internal::lifetime::Kind;
        match lifetime.kind() {
            Kind::Open => Ok(Self::Open),
            Kind::Limited => Ok(Self::Limited(Duration::from_millis(lifetime.limit_millis))),
            Kind::Permanent => Ok(Self::Permanent),
            Kind::Unspecified => Err(unknown("kind", lifetime.kind)),
        }
    }
}

impl From<&model::Topology> for internal::Topology {
    fn from(topology: &model::Topology) -> Self {
        Self {
            required: topology.required.clone(),
            preferred: topology.preferred.clone(),
        }
    }
}

impl TryFrom<internal::Topology> for model::Topology {
    type Error = Invalid;

    fn try_from(topology: internal::Topology) -> Result<Self, Invalid> {
        Ok(Self {
            required: topology.required,
            preferred: topology.preferred,
        })
    }
}

impl From<&model::JobSpec> for internal::JobSpec {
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
            min_resources: (!spec.min_resources.is_empty()).then(|| (&spec.min_resources).into()),
            start_timeout_millis: spec.start_timeout.map(millis),
            placeholders: spec.placeholders.iter().map(ToString::to_string).collect(),
            suggested_nodes: spec
                .suggested_nodes
                .iter()
                .map(ToString::to_string)
                .collect(),
            trace: spec.trace.map(|it| it.to_string()).unwrap_or_default(),
            queue_is_implied: spec.queue_is_implied,
            is_gang: spec.is_gang,
            service: spec.service.map(|id| id.0),
            quota_charge: spec.quota_charge.as_deref().map(Into::into),
            similarity_keys: messages(&spec.similarity_keys),
        }
    }
}

impl TryFrom<internal::JobSpec> for model::JobSpec {
    type Error = Invalid;

    fn try_from(spec: internal::JobSpec) -> Result<Self, Invalid> {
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
            min_resources: optional("min_resources", spec.min_resources)?.unwrap_or_default(),
            start_timeout: spec.start_timeout_millis.map(Duration::from_millis),
            placeholders: spec.placeholders.into_iter().map(Into::into).collect(),
            suggested_nodes: spec.suggested_nodes.into_iter().map(Into::into).collect(),
            trace: model::Trace::parse(&spec.trace),
            queue_is_implied: spec.queue_is_implied,
            is_gang: spec.is_gang,
            service: spec.service.map(model::ServiceId),
            quota_charge: optional("quota_charge", spec.quota_charge)?.map(Box::new),
            similarity_keys: repeated("similarity_keys", spec.similarity_keys)?,
        })
    }
}

impl From<&model::SimilarityKey> for internal::SimilarityKey {
    fn from(key: &model::SimilarityKey) -> Self {
        Self {
            id: key.id.0,
            label: key.label.to_string(),
        }
    }
}

impl TryFrom<internal::SimilarityKey> for model::SimilarityKey {
    type Error = Invalid;

    fn try_from(key: internal::SimilarityKey) -> Result<Self, Invalid> {
        Ok(Self {
            id: model::Fingerprint(key.id),
            label: key.label.into(),
        })
    }
}

impl From<&model::QuotaCharge> for internal::QuotaCharge {
    fn from(charge: &model::QuotaCharge) -> Self {
        Self {
            requests: Some((&charge.requests).into()),
            limits: Some((&charge.limits).into()),
        }
    }
}

impl TryFrom<internal::QuotaCharge> for model::QuotaCharge {
    type Error = Invalid;

    fn try_from(charge: internal::QuotaCharge) -> Result<Self, Invalid> {
        Ok(Self {
            requests: optional("requests", charge.requests)?.unwrap_or_default(),
            limits: optional("limits", charge.limits)?.unwrap_or_default(),
        })
    }
}
