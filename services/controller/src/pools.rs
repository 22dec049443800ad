//! Checking the rules that say which pool each Kubernetes node is in.

use std::collections::HashSet;

use anyhow::{anyhow, ensure};
use serde::Deserialize;
use sluice_controller_core::Pools;
use sluice_model::Labels;
use sluice_workloads::keys;

/// One entry of `controller.pools`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PoolRule {
    pub(crate) name: String,
    /// A node must have all of these.
    labels: Labels,
}

/// `rest` names the pool of the nodes that no rule matches.
pub(crate) fn check(rules: &[PoolRule], rest: &str) -> anyhow::Result<Pools> {
    let name = |setting, text: &str| {
        keys::pool_name(text).map_err(|must| anyhow!("{setting} is {text:?}, but {must}"))
    };
    let rest = name("controller.pool", rest)?;
    let (mut selected, mut seen) = (Vec::new(), HashSet::from([rest.clone()]));
    for rule in rules {
        let pool = name("a name in controller.pools", &rule.name)?;
        ensure!(
            seen.insert(pool.clone()),
            "controller.pools: the name {pool} is taken; \
                 each must differ from the others and from controller.pool"
        );
        ensure!(
            !rule.labels.is_empty(),
            "controller.pools: {pool} needs labels, such as {{ \"example.com/kind\" = \"gpu\" }}"
        );
        for key in rule.labels.keys() {
            let bad = |must| anyhow!("controller.pools: the label {key:?} of {pool} {must}");
            keys::node_label(key).map_err(bad)?;
        }
        selected.push((pool, rule.labels.clone()));
    }
    Ok(Pools { selected, rest })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn pools(rules: Value) -> anyhow::Result<Pools> {
        check(&from_value::<Vec<_>>(rules).unwrap(), "default")
    }

    #[test]
    fn a_node_is_in_the_first_pool_whose_labels_it_has() {
        let rules = json!([
            {"name": "both", "labels": {"a": "1", "b": "2"}},
            {"name": "one", "labels": {"a": "1"}},
        ]);
        let pools = pools(rules).unwrap();
        let of = |labels| pools.of_node(&from_value(labels).unwrap()).as_str();
        assert_eq!(of(json!({"a": "1", "b": "2"})), "both");
        assert_eq!(of(json!({"a": "1", "b": "3"})), "one");
        assert_eq!(of(json!({"b": "2"})), "default");
    }

    #[test]
    fn bad_rules_are_refused_by_name() {
        for (name, labels, complaint) in [
            ("a,b", json!({"a": "1"}), r#"is "a,b", but must be"#),
            ("default", json!({"a": "1"}), "default is taken"),
            ("gpu", json!({}), "gpu needs labels"),
            ("gpu", json!({"a b": "1"}), r#""a b" of gpu must be"#),
        ] {
            let error = pools(json!([{"name": name, "labels": labels}])).unwrap_err();
            assert!(error.to_string().contains(complaint), "{error}");
        }
    }
}
