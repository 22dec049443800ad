//! Where a pod may run, with Kubernetes' meaning for each rule.

use std::collections::BTreeMap;

use crate::{Namespace, Node};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    GreaterThan,
    LessThan,
}

/// One test of one label.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    pub values: Vec<String>,
}

impl Requirement {
    pub fn equals(key: impl Into<String>, value: impl Into<String>) -> Self {
        Self {
            key: key.into(),
            operator: Operator::In,
            values: vec![value.into()],
        }
    }

    fn accepts(&self, value: Option<&str>) -> bool {
        let listed = || value.is_some_and(|value| self.values.iter().any(|v| v == value));
        let order = || {
            let bound: i64 = self.values.first()?.parse().ok()?;
            Some(value?.parse::<i64>().ok()?.cmp(&bound))
        };
        match self.operator {
            Operator::In => listed(),
            Operator::NotIn => !listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::GreaterThan => order().is_some_and(|order| order.is_gt()),
            Operator::LessThan => order().is_some_and(|order| order.is_lt()),
        }
    }
}

/// All requirements must hold, so an empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LabelSelector(pub Vec<Requirement>);

impl LabelSelector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0
            .iter()
            .all(|test| test.accepts(labels.get(&test.key).map(String::as_str)))
    }
}

/// Tests of a node's labels and of its name. An empty term matches no node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct NodeSelectorTerm {
    pub labels: LabelSelector,
    /// From `matchFields`, whose only key is the node's name.
    pub name: Vec<Requirement>,
}

impl NodeSelectorTerm {
    pub fn matches(&self, node: &Node) -> bool {
        let name = Some(node.name.as_str());
        !(self.labels.0.is_empty() && self.name.is_empty())
            && self.labels.matches(&node.labels)
            && self.name.iter().all(|test| test.accepts(name))
    }
}

/// Any one term must match.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct NodeSelector(pub Vec<NodeSelectorTerm>);

impl NodeSelector {
    pub fn matches(&self, node: &Node) -> bool {
        self.0.iter().any(|term| term.matches(node))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PreferredNodes {
    pub weight: u32,
    pub term: NodeSelectorTerm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum TaintEffect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: TaintEffect,
}

/// Each absent part matches anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Toleration {
    pub key: Option<String>,
    pub value: Option<String>,
    pub effect: Option<TaintEffect>,
}

impl Toleration {
    pub(crate) fn covers(&self, key: &str, value: &str, effect: TaintEffect) -> bool {
        self.key.as_deref().is_none_or(|ours| ours == key)
            && self.value.as_deref().is_none_or(|ours| ours == value)
            && self.effect.is_none_or(|ours| ours == effect)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    pub port: u16,
    pub protocol: Protocol,
    /// Absent for `0.0.0.0`.
    pub address: Option<String>,
}

impl HostPort {
    pub fn conflicts_with(&self, other: &Self) -> bool {
        (self.port, self.protocol) == (other.port, other.protocol)
            && (self.address.is_none() || other.address.is_none() || self.address == other.address)
    }
}

/// Picks out pods, and the domain within which to be near them or away from them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodAffinityTerm {
    /// Absent matches no pod. `matchLabelKeys` are already merged in.
    pub selector: Option<LabelSelector>,
    /// Already holds the pod's own namespace where Kubernetes defaults to it.
    pub namespaces: Vec<Namespace>,
    /// Adds the namespaces whose labels match.
    pub namespace_selector: Option<LabelSelector>,
    pub topology_key: String,
}

/// A term of preferred pod affinity or anti-affinity.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PreferredPods {
    /// Positive to be near the term's pods, and negative to be away from them.
    pub weight: i32,
    pub term: PodAffinityTerm,
}

/// A topology spread constraint, over pods of the same namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spread {
    pub topology_key: String,
    pub max_skew: u32,
    pub min_domains: u32,
    /// Absent matches no pod. `matchLabelKeys` are already merged in.
    pub selector: Option<LabelSelector>,
    pub honor_node_affinity: bool,
    pub honor_taints: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn test(operator: Operator, value: &str) -> Requirement {
        Requirement {
            operator,
            ..Requirement::equals("key", value)
        }
    }

    #[test]
    fn not_in_accepts_an_absent_label() {
        assert!(test(Operator::NotIn, "a").accepts(None));
        assert!(!test(Operator::NotIn, "a").accepts(Some("a")));
    }

    #[test]
    fn comparisons_are_numeric_and_refuse_words() {
        assert!(test(Operator::GreaterThan, "9").accepts(Some("10")));
        assert!(!test(Operator::GreaterThan, "9").accepts(Some("ten")));
        assert!(!test(Operator::LessThan, "9").accepts(None));
    }

    #[test]
    fn an_empty_term_matches_no_node() {
        assert!(!NodeSelectorTerm::default().matches(&Node::default()));
    }
}
