//! Kubernetes' three kinds of patch, as far as Sluice uses them.

use serde_json::Value;

use super::api_server::Refusal;

const DELETE_FROM_LIST: &str = "$deleteFromPrimitiveList/";

pub(super) fn apply(object: &mut Value, content_type: &str, patch: Value) -> Result<(), Refusal> {
    match content_type {
        "application/json-patch+json" => {
            let patch: json_patch::Patch =
                serde_json::from_value(patch).map_err(Refusal::invalid)?;
            return json_patch::patch(object, &patch).map_err(Refusal::invalid);
        }
        "application/merge-patch+json" => json_patch::merge(object, &patch),
        "application/strategic-merge-patch+json" => merge_strategically(object, patch),
        other => return Err(Refusal::new(415, "UnsupportedMediaType", other)),
    }
    Ok(())
}

/// As a merge patch, but conditions are matched by their type, and finalizers are a set.
fn merge_strategically(target: &mut Value, patch: Value) {
    let Value::Object(fields) = patch else {
        return *target = patch;
    };
    for (key, value) in fields {
        match (key.strip_prefix(DELETE_FROM_LIST), value) {
            (Some(list), Value::Array(unwanted)) => {
                if let Some(Value::Array(list)) = target.get_mut(list) {
                    list.retain(|it| !unwanted.contains(it));
                }
            }
            (None, Value::Array(items)) if key == "conditions" || key == "finalizers" => {
                let mut merged = target[&key].as_array().cloned().unwrap_or_default();
                for item in items {
                    let is_same = |it: &&mut Value| {
                        **it == item || (it.is_object() && it["type"] == item["type"])
                    };
                    match merged.iter_mut().find(is_same) {
                        Some(old) => merge_strategically(old, item),
                        None => merged.push(item),
                    }
                }
                target[&key] = merged.into();
            }
            (_, value) => merge_strategically(&mut target[&key], value),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_strategic_patch_keeps_other_conditions_and_finalizers() {
        let mut pod = json!({
            "metadata": {"finalizers": ["a", "b"]},
            "status": {"conditions": [{"type": "Ready", "status": "True"}, {"type": "X", "status": "False"}]},
        });
        let patch = json!({
            "metadata": {"$deleteFromPrimitiveList/finalizers": ["a"]},
            "status": {"conditions": [{"type": "X", "status": "True"}]},
        });
        merge_strategically(&mut pod, patch);
        let expected = json!({
            "metadata": {"finalizers": ["b"]},
            "status": {"conditions": [{"type": "Ready", "status": "True"}, {"type": "X", "status": "True"}]},
        });
        assert_eq!(pod, expected);
    }
}
