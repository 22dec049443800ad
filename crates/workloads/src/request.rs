//! What a pod takes from its node, as kube-scheduler adds it up.

use k8s_openapi::api::core::v1::{Container, PodSpec, PodStatus, ResourceRequirements};
use sluice_model::{ResourceName, Resources};

use crate::quantity::{Amounts, round_up};

/// What a pod with this spec takes from its node, one of `pods` included.
/// A limit without a request stands for the request, as it will once the pod is created.
pub fn pod_request(spec: &PodSpec) -> Resources {
    resized_request(spec, None)
}

/// As [`pod_request`], but a container that is being resized counts at its larger size.
pub(crate) fn resized_request(spec: &PodSpec, status: Option<&PodStatus>) -> Resources {
    let mut total = aggregate(spec, |container| container_request(container, status));
    if let Some(pod_level) = &spec.resources {
        let mut whole = Amounts::of(pod_level.limits.as_ref());
        // Huge pages cannot be overcommitted, so their limit is always the request.
        whole
            .0
            .retain(|name, _| is_huge_pages(name) || !total.0.contains_key(name));
        whole.0.extend(Amounts::of(pod_level.requests.as_ref()).0);
        override_with(&mut total, whole);
    }
    total.add(&Amounts::of(spec.overhead.as_ref()));
    let mut request = total.rounded(round_up);
    request.set(ResourceName::PODS.into(), 1);
    request
}

/// The pod's limits, as a ResourceQuota counts them.
pub(crate) fn pod_limits(spec: &PodSpec) -> Resources {
    let mut total = aggregate(spec, |container| limits(container.resources.as_ref()));
    override_with(&mut total, limits(spec.resources.as_ref()));
    let mut overhead = Amounts::of(spec.overhead.as_ref());
    overhead.0.retain(|name, _| total.0.contains_key(name));
    total.add(&overhead);
    total.rounded(round_up)
}

pub(crate) fn is_sidecar(container: &Container) -> bool {
    container.restart_policy.as_deref() == Some("Always")
}

fn is_huge_pages(name: &str) -> bool {
    name.starts_with("hugepages-")
}

fn limits(resources: Option<&ResourceRequirements>) -> Amounts<'_> {
    Amounts::of(resources.and_then(|resources| resources.limits.as_ref()))
}

fn requests(resources: Option<&ResourceRequirements>) -> Amounts<'_> {
    Amounts::of(resources.and_then(|resources| resources.requests.as_ref()))
}

fn override_with<'a>(total: &mut Amounts<'a>, pod_level: Amounts<'a>) {
    let supported = |name: &str| {
        name == ResourceName::CPU || name == ResourceName::MEMORY || is_huge_pages(name)
    };
    let amounts = pod_level.0.into_iter();
    total.0.extend(amounts.filter(|(name, _)| supported(name)));
}

/// The most that is in use at once: each init container runs beside the sidecars before it.
fn aggregate<'a>(spec: &'a PodSpec, of: impl Fn(&'a Container) -> Amounts<'a>) -> Amounts<'a> {
    let (mut running, mut peak) = (Amounts::default(), Amounts::default());
    for container in spec.init_containers.iter().flatten() {
        let mut amounts = of(container);
        amounts.add(&running);
        peak.raise_to(&amounts);
        if is_sidecar(container) {
            running = amounts;
        }
    }
    for container in &spec.containers {
        running.add(&of(container));
    }
    running.raise_to(&peak);
    running
}

fn container_request<'a>(container: &'a Container, status: Option<&'a PodStatus>) -> Amounts<'a> {
    let mut asked = limits(container.resources.as_ref());
    asked.0.extend(requests(container.resources.as_ref()).0);
    let Some(status) = status else { return asked };
    let sidecars = status.init_container_statuses.iter().flatten();
    let mut resizable = (status.container_statuses.iter().flatten())
        .chain(sidecars.filter(|_| is_sidecar(container)));
    let Some(actual) = resizable.find(|s| s.name == container.name && s.resources.is_some()) else {
        return asked;
    };
    let mut held = requests(actual.resources.as_ref());
    held.raise_to(&Amounts::of(actual.allocated_resources.as_ref()));
    let infeasible = status.conditions.iter().flatten().any(|condition| {
        condition.type_ == "PodResizePending" && condition.reason.as_deref() == Some("Infeasible")
    });
    if !infeasible {
        held.raise_to(&asked);
    }
    held
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn cpu(amount: &str) -> Value {
        json!({"name": "c", "resources": {"requests": {"cpu": amount}}})
    }

    fn request(spec: Value) -> Resources {
        pod_request(&from_value(spec).unwrap())
    }

    #[test]
    fn an_init_container_runs_beside_only_the_sidecars_before_it() {
        let mut sidecar = cpu("1");
        sidecar["restartPolicy"] = json!("Always");
        let with = |init| request(json!({"initContainers": init, "containers": [cpu("1")]}));
        assert_eq!(with(json!([sidecar, cpu("4")])).get("cpu"), 5000);
        assert_eq!(with(json!([cpu("4"), sidecar])).get("cpu"), 4000);
        assert_eq!(with(json!([sidecar])).get("cpu"), 2000);
    }

    #[test]
    fn a_limit_stands_for_a_missing_request_but_not_for_a_zero() {
        let resources = json!({"requests": {"cpu": "0"}, "limits": {"cpu": "3", "a.io/gpu": "2"}});
        let found = request(json!({"containers": [{"name": "c", "resources": resources}]}));
        assert_eq!(found, Resources::from_iter([("a.io/gpu", 2), ("pods", 1)]));
    }

    #[test]
    fn a_pod_level_limit_yields_to_the_containers_requests() {
        let found = request(json!({
            "resources": {"limits": {"cpu": "8", "memory": "1Ki"}},
            "overhead": {"cpu": "250m"},
            "containers": [cpu("1")],
        }));
        assert_eq!((found.get("cpu"), found.get("memory")), (1250, 1024));
    }

    #[test]
    fn fractions_of_a_byte_are_added_before_rounding() {
        let half = json!({"name": "c", "resources": {"requests": {"memory": "500m"}}});
        let found = request(json!({"containers": [half, half, half]}));
        assert_eq!(found.get("memory"), 2);
    }

    #[test]
    fn a_resize_counts_the_larger_size_unless_it_is_infeasible() {
        let resized = |asked, conditions| {
            let spec = from_value(json!({"containers": [cpu(asked)]})).unwrap();
            let status = json!({"containerStatuses": [cpu("2")], "conditions": conditions});
            resized_request(&spec, Some(&from_value(status).unwrap())).get("cpu")
        };
        let infeasible = json!([{"type": "PodResizePending", "reason": "Infeasible"}]);
        assert_eq!(resized("1", json!([])), 2000);
        assert_eq!(resized("3", json!([])), 3000);
        assert_eq!(resized("3", infeasible), 2000);
    }
}
