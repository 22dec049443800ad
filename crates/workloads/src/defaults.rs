//! What the API server's built-in admission would add to a pod, for when it cannot be asked.

use k8s_openapi::api::{
    core::v1::{Container, LimitRange, PodSpec, Toleration},
    node::v1::RuntimeClass,
    scheduling::v1::PriorityClass,
};

use crate::{node::OUTAGES, quantity::ResourceList};

/// The objects that admission consults.
#[derive(Debug, Default)]
pub struct Defaults {
    /// Those of the pod's namespace.
    pub limit_ranges: Vec<LimitRange>,
    pub runtime_classes: Vec<RuntimeClass>,
    pub priority_classes: Vec<PriorityClass>,
}

impl Defaults {
    pub fn apply(&self, spec: &mut PodSpec) {
        let init = spec.init_containers.iter_mut().flatten();
        for container in spec.containers.iter_mut().chain(init) {
            self.size(container);
        }
        tolerate_brief_outages(spec);
        self.apply_runtime_class(spec);
        let classes = self.priority_classes.iter();
        let chosen = classes.filter(|class| match spec.priority_class_name.as_deref() {
            None | Some("") => class.global_default == Some(true),
            name => class.metadata.name.as_deref() == name,
        });
        spec.priority = chosen.map(|class| class.value).min();
    }

    /// The container's own limit becomes its request before any LimitRange has a say.
    fn size(&self, container: &mut Container) {
        let resources = container.resources.get_or_insert_default();
        fill(&mut resources.requests, resources.limits.as_ref());
        let ranges = self.limit_ranges.iter().filter_map(|r| r.spec.as_ref());
        let items = ranges.flat_map(|range| &range.limits);
        for item in items.filter(|item| item.type_ == "Container") {
            fill(&mut resources.requests, item.default_request.as_ref());
            fill(&mut resources.limits, item.default.as_ref());
        }
    }

    fn apply_runtime_class(&self, spec: &mut PodSpec) {
        let mut classes = self.runtime_classes.iter();
        let Some(class) = classes.find(|c| c.metadata.name == spec.runtime_class_name) else {
            return;
        };
        spec.overhead = class.overhead.as_ref().and_then(|o| o.pod_fixed.clone());
        let scheduling = class.scheduling.clone().unwrap_or_default();
        let selector = spec.node_selector.get_or_insert_default();
        selector.extend(scheduling.node_selector.into_iter().flatten());
        let tolerations = spec.tolerations.get_or_insert_default();
        tolerations.extend(scheduling.tolerations.into_iter().flatten());
    }
}

fn fill(list: &mut Option<ResourceList>, defaults: Option<&ResourceList>) {
    for (name, amount) in defaults.into_iter().flatten() {
        let entry = list.get_or_insert_default().entry(name.clone());
        entry.or_insert_with(|| amount.clone());
    }
}

fn tolerate_brief_outages(spec: &mut PodSpec) {
    let tolerations = spec.tolerations.get_or_insert_default();
    for key in OUTAGES {
        let covers = |part: &Option<String>, wanted| {
            let part = part.as_deref().unwrap_or_default();
            part.is_empty() || part == wanted
        };
        let mut own = tolerations.iter();
        if !own.any(|t| covers(&t.key, key) && covers(&t.effect, "NoExecute")) {
            tolerations.push(Toleration {
                key: Some(key.into()),
                operator: Some("Exists".into()),
                effect: Some("NoExecute".into()),
                ..Toleration::default()
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::pod_request;

    fn admitted(spec: Value) -> PodSpec {
        let range = json!({"type": "Container", "defaultRequest": {"cpu": "1", "memory": "1Ki"}});
        let defaults = Defaults {
            limit_ranges: from_value(json!([{"spec": {"limits": [range]}}])).unwrap(),
            runtime_classes: Vec::new(),
            priority_classes: from_value(json!([
                {"metadata": {"name": "usual"}, "value": 5, "globalDefault": true},
                {"metadata": {"name": "urgent"}, "value": 900},
            ]))
            .unwrap(),
        };
        let mut spec = from_value(spec).unwrap();
        defaults.apply(&mut spec);
        spec
    }

    #[test]
    fn a_containers_own_limit_beats_the_default_request() {
        let container = json!({"name": "c", "resources": {"limits": {"cpu": "3"}}});
        let request = pod_request(&admitted(json!({"containers": [container]})));
        assert_eq!((request.get("cpu"), request.get("memory")), (3000, 1024));
    }

    #[test]
    fn priority_comes_from_the_named_class_or_the_global_default() {
        assert_eq!(admitted(json!({})).priority, Some(5));
        assert_eq!(
            admitted(json!({"priorityClassName": "urgent"})).priority,
            Some(900)
        );
    }

    #[test]
    fn outage_tolerations_are_added_unless_covered() {
        assert_eq!(admitted(json!({})).tolerations.unwrap().len(), 2);
        let all = json!({"tolerations": [{"operator": "Exists"}]});
        assert_eq!(admitted(all).tolerations.unwrap().len(), 1);
    }
}
