//! Where a pod may run.

use sluice_model as model;

use super::{messages, optional, repeated, required};
use crate::{Invalid, internal};

enumeration!(
    model::Operator,
    internal::Operator,
    [In, NotIn, Exists, DoesNotExist, GreaterThan, LessThan]
);

enumeration!(
    model::TaintEffect,
    internal::TaintEffect,
    [NoSchedule, PreferNoSchedule, NoExecute]
);

enumeration!(model::Protocol, internal::Protocol, [Tcp, Udp, Sctp]);

impl From<&model::Requirement> for internal::Requirement {
    fn from(test: &model::Requirement) -> Self {
        Self {
            key: test.key.clone(),
            operator: internal::Operator::from(test.operator).into(),
            values: test.values.clone(),
        }
    }
}

impl TryFrom<internal::Requirement> for model::Requirement {
    type Error = Invalid;

    fn try_from(test: internal::Requirement) -> Result<Self, Invalid> {
        Ok(Self {
            key: test.key,
            operator: internal::Operator::read("operator", test.operator)?,
            values: test.values,
        })
    }
}

impl From<&model::LabelSelector> for internal::LabelSelector {
    fn from(selector: &model::LabelSelector) -> Self {
        Self {
            requirements: messages(&selector.0),
        }
    }
}

impl TryFrom<internal::LabelSelector> for model::LabelSelector {
    type Error = Invalid;

    fn try_from(selector: internal::LabelSelector) -> Result<Self, Invalid> {
        repeated("requirements", selector.requirements).map(Self)
    }
}

impl From<&model::NodeSelectorTerm> for internal::NodeSelectorTerm {
    fn from(term: &model::NodeSelectorTerm) -> Self {
        Self {
            labels: messages(&term.labels.0),
            name: messages(&term.name),
        }
    }
}

impl TryFrom<internal::NodeSelectorTerm> for model::NodeSelectorTerm {
    type Error = Invalid;

    fn try_from(term: internal::NodeSelectorTerm) -> Result<Self, Invalid> {
        Ok(Self {
            labels: model::LabelSelector(repeated("labels", term.labels)?),
            name: repeated("name", term.name)?,
        })
    }
}

impl From<&model::NodeSelector> for internal::NodeSelector {
    fn from(selector: &model::NodeSelector) -> Self {
        Self {
            terms: messages(&selector.0),
        }
    }
}

impl TryFrom<internal::NodeSelector> for model::NodeSelector {
    type Error = Invalid;

    fn try_from(selector: internal::NodeSelector) -> Result<Self, Invalid> {
        repeated("terms", selector.terms).map(Self)
    }
}

impl From<&model::PreferredNodes> for internal::PreferredNodes {
    fn from(preferred: &model::PreferredNodes) -> Self {
        Self {
            weight: preferred.weight,
            term: Some((&preferred.term).into()),
        }
    }
}

impl TryFrom<internal::PreferredNodes> for model::PreferredNodes {
    type Error = Invalid;

    fn try_from(preferred: internal::PreferredNodes) -> Result<Self, Invalid> {
        Ok(Self {
            weight: preferred.weight,
            term: optional("term", preferred.term)?.unwrap_or_default(),
        })
    }
}

impl From<&model::Taint> for internal::Taint {
    fn from(taint: &model::Taint) -> Self {
        Self {
            key: taint.key.clone(),
            value: taint.value.clone(),
            effect: internal::TaintEffect::from(taint.effect).into(),
        }
    }
}

impl TryFrom<internal::Taint> for model::Taint {
    type Error = Invalid;

    fn try_from(taint: internal::Taint) -> Result<Self, Invalid> {
        Ok(Self {
            key: taint.key,
            value: taint.value,
            effect: internal::TaintEffect::read("effect", taint.effect)?,
        })
    }
}

impl From<&model::Toleration> for internal::Toleration {
    fn from(toleration: &model::Toleration) -> Self {
        Self {
            key: toleration.key.clone(),
            value: toleration.value.clone(),
            effect: toleration
                .effect
                .map(|effect| internal::TaintEffect::from(effect).into()),
        }
    }
}

impl TryFrom<internal::Toleration> for model::Toleration {
    type Error = Invalid;

    fn try_from(toleration: internal::Toleration) -> Result<Self, Invalid> {
        Ok(Self {
            key: toleration.key,
            value: toleration.value,
            effect: toleration
                .effect
                .map(|effect| internal::TaintEffect::read("effect", effect))
                .transpose()?,
        })
    }
}

impl From<&model::HostPort> for internal::HostPort {
    fn from(port: &model::HostPort) -> Self {
        Self {
            port: port.port.into(),
            protocol: internal::Protocol::from(port.protocol).into(),
            address: port.address.clone(),
        }
    }
}

impl TryFrom<internal::HostPort> for model::HostPort {
    type Error = Invalid;

    fn try_from(port: internal::HostPort) -> Result<Self, Invalid> {
        Ok(Self {
            port: u16::try_from(port.port).map_err(|_| Invalid::new("port", "is above 65535"))?,
            protocol: internal::Protocol::read("protocol", port.protocol)?,
            address: port.address,
        })
    }
}

impl From<&model::PodAffinityTerm> for internal::PodAffinityTerm {
    fn from(term: &model::PodAffinityTerm) -> Self {
        Self {
            selector: term.selector.as_ref().map(Into::into),
            namespaces: term.namespaces.iter().map(ToString::to_string).collect(),
            namespace_selector: term.namespace_selector.as_ref().map(Into::into),
            topology_key: term.topology_key.clone(),
        }
    }
}

impl TryFrom<internal::PodAffinityTerm> for model::PodAffinityTerm {
    type Error = Invalid;

    fn try_from(term: internal::PodAffinityTerm) -> Result<Self, Invalid> {
        Ok(Self {
            selector: optional("selector", term.selector)?,
            namespaces: term.namespaces.into_iter().map(Into::into).collect(),
            namespace_selector: optional("namespace_selector", term.namespace_selector)?,
            topology_key: term.topology_key,
        })
    }
}

impl From<&model::Spread> for internal::Spread {
    fn from(spread: &model::Spread) -> Self {
        Self {
            topology_key: spread.topology_key.clone(),
            max_skew: spread.max_skew,
            min_domains: spread.min_domains,
            selector: spread.selector.as_ref().map(Into::into),
            honor_node_affinity: spread.honor_node_affinity,
            honor_taints: spread.honor_taints,
        }
    }
}

impl TryFrom<internal::Spread> for model::Spread {
    type Error = Invalid;

    fn try_from(spread: internal::Spread) -> Result<Self, Invalid> {
        Ok(Self {
            topology_key: spread.topology_key,
            max_skew: spread.max_skew,
            min_domains: spread.min_domains,
            selector: optional("selector", spread.selector)?,
            honor_node_affinity: spread.honor_node_affinity,
            honor_taints: spread.honor_taints,
        })
    }
}

impl From<&model::PreferredPods> for internal::PreferredPods {
    fn from(preference: &model::PreferredPods) -> Self {
        Self {
            weight: preference.weight,
            term: Some((&preference.term).into()),
        }
    }
}

impl TryFrom<internal::PreferredPods> for model::PreferredPods {
    type Error = Invalid;

    fn try_from(preference: internal::PreferredPods) -> Result<Self, Invalid> {
        Ok(Self {
            weight: preference.weight,
            term: required("term", preference.term)?,
        })
    }
}
