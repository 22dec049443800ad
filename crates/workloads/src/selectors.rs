//! Label and node selectors.

use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1 as meta};
use sluice_model::{
    LabelSelector, Labels, NodeSelector, NodeSelectorTerm, Operator, Requirement, TaintEffect,
};

fn requirement(key: &str, operator: &str, values: Option<&Vec<String>>) -> Requirement {
    let values = values.cloned().unwrap_or_default();
    let (operator, values) = match operator {
        "In" => (Operator::In, values),
        "NotIn" => (Operator::NotIn, values),
        "Exists" => (Operator::Exists, values),
        "DoesNotExist" => (Operator::DoesNotExist, values),
        "Gt" => (Operator::GreaterThan, values),
        "Lt" => (Operator::LessThan, values),
        // A rule that cannot be read matches nothing, rather than being ignored.
        _ => (Operator::In, Vec::new()),
    };
    Requirement {
        key: key.into(),
        operator,
        values,
    }
}

pub(crate) fn equalities(labels: Option<&Labels>) -> impl Iterator<Item = Requirement> {
    let pairs = labels.into_iter().flatten();
    pairs.map(|(key, value)| Requirement::equals(key, value))
}

pub(crate) fn label_selector(selector: &meta::LabelSelector) -> LabelSelector {
    let expressions = selector.match_expressions.iter().flatten();
    let expressions = expressions.map(|e| requirement(&e.key, &e.operator, e.values.as_ref()));
    let equalities = equalities(selector.match_labels.as_ref());
    LabelSelector(equalities.chain(expressions).collect())
}

pub(crate) fn node_term(term: &core::NodeSelectorTerm) -> NodeSelectorTerm {
    let read = |tests: &Option<Vec<core::NodeSelectorRequirement>>| {
        let tests = tests.iter().flatten();
        tests
            .map(|test| requirement(&test.key, &test.operator, test.values.as_ref()))
            .collect()
    };
    NodeSelectorTerm {
        labels: LabelSelector(read(&term.match_expressions)),
        name: read(&term.match_fields),
    }
}

pub(crate) fn node_selector(selector: &core::NodeSelector) -> NodeSelector {
    NodeSelector(selector.node_selector_terms.iter().map(node_term).collect())
}

/// The term that a node matches by passing all of these tests of its labels.
pub(crate) fn all_of(tests: impl IntoIterator<Item = Requirement>) -> NodeSelectorTerm {
    NodeSelectorTerm {
        labels: LabelSelector(tests.into_iter().collect()),
        name: Vec::new(),
    }
}

pub(crate) fn taint_effect(effect: &str) -> Option<TaintEffect> {
    match effect {
        "NoSchedule" => Some(TaintEffect::NoSchedule),
        "PreferNoSchedule" => Some(TaintEffect::PreferNoSchedule),
        "NoExecute" => Some(TaintEffect::NoExecute),
        _ => None,
    }
}
