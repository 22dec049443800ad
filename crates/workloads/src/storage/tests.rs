use serde_json::{Value, from_value, json};

use super::*;

fn on_host(name: &str) -> Value {
    let test = json!({"key": "host", "operator": "In", "values": [name]});
    json!({"nodeSelectorTerms": [{"matchExpressions": [test]}]})
}

impl Storage {
    fn with_claim(mut self, spec: Value) -> Self {
        let bound = spec.get("volumeName");
        let marks = bound.map(|_| json!({"pv.kubernetes.io/bind-completed": "yes"}));
        let claim = from_value(json!({"metadata": {"annotations": marks}, "spec": spec})).unwrap();
        let key = ("ns".into(), "data".into());
        self.claims.insert(key, VolumeClaim::of(&claim));
        self
    }

    fn with_volume(mut self, name: &str, labels: Value, spec: Value) -> Self {
        let status = json!({"phase": "Available"});
        let volume = json!({"metadata": {"labels": labels}, "spec": spec, "status": status});
        let volume = Volume::of(&from_value(volume).unwrap());
        self.volumes.insert(name.into(), volume);
        self
    }

    fn with_class(mut self, provisioner: &str, mode: &str, allowed: Value) -> Self {
        let class = json!({
            "provisioner": provisioner, "volumeBindingMode": mode, "allowedTopologies": allowed,
        });
        let class = VolumeClass::of(&from_value(class).unwrap());
        self.classes.insert("disk".into(), class);
        self
    }

    fn shape_of(&self, spec: Value, gated: bool) -> (PodShape, Option<Reason>) {
        let claims = ClaimRef::all(Some("pod"), &from_value(spec).unwrap(), None);
        let mut shape = PodShape::default();
        let blocker = self.resolve(&"ns".into(), &claims, gated, &mut shape);
        (shape, blocker)
    }

    /// Nodes `a` and `b` are in zones of their own names, and `c` is in none.
    fn node(&self, name: &str) -> Node {
        let zone = (name != "c").then_some("topology.kubernetes.io/zone");
        let keys = zone.into_iter().chain(["host"]);
        let mut node = Node {
            name: name.into(),
            labels: keys.map(|key| (key.into(), name.into())).collect(),
            ready: true,
            ..Node::default()
        };
        self.equip(&mut node);
        node
    }

    /// The nodes that would take the pod, or else what blocks it.
    fn verdict(&self, spec: Value, gated: bool) -> String {
        let (shape, blocker) = self.shape_of(spec, gated);
        let takes = |name: &&str| self.node(name).refuses(&shape).is_none();
        let nodes = ["a", "b", "c"].into_iter().filter(takes).collect();
        blocker.map_or(nodes, |reason| reason.message().into())
    }
}

fn mounting() -> Value {
    json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]})
}

#[test]
fn a_bound_volume_confines_its_pod_by_affinity_and_by_zone() {
    let bound = || Storage::default().with_claim(json!({"volumeName": "pv"}));
    let local = json!({"nodeAffinity": {"required": on_host("b")}});
    assert_eq!(
        bound()
            .with_volume("pv", json!({}), local)
            .verdict(mounting(), false),
        "b"
    );
    for label in [
        "topology.kubernetes.io/zone",
        "failure-domain.beta.kubernetes.io/zone",
    ] {
        let zonal = bound().with_volume("pv", json!({label: "a__x"}), json!({}));
        assert_eq!(zonal.verdict(mounting(), false), "ac");
    }
}

#[test]
fn a_claim_that_cannot_be_used_is_named() {
    let storage = Storage::default().with_class("csi", "Immediate", Value::Null);
    assert_eq!(
        storage.verdict(mounting(), true),
        "PersistentVolumeClaim data does not exist"
    );
    let storage = storage.with_claim(json!({"storageClassName": "disk"}));
    assert_eq!(
        storage.verdict(mounting(), true),
        "PersistentVolumeClaim data is not bound yet"
    );
}

#[test]
fn a_claim_that_waits_for_its_pod_goes_where_its_class_provisions() {
    let allowed = json!([{"matchLabelExpressions": [{"key": "host", "values": ["a", "b"]}]}]);
    let storage = Storage::default()
        .with_class("csi", "WaitForFirstConsumer", allowed)
        .with_claim(json!({"storageClassName": "disk"}));
    assert_eq!(storage.verdict(mounting(), true), "ab");
    assert!(
        storage
            .verdict(mounting(), false)
            .contains("default scheduler")
    );
    let template = json!({"volumeClaimTemplate": {"spec": {"storageClassName": "disk"}}});
    let ephemeral = json!({"volumes": [{"name": "v", "ephemeral": template}]});
    assert_eq!(storage.verdict(ephemeral, true), "ab");
}

#[test]
fn without_a_provisioner_it_goes_where_a_large_enough_volume_is() {
    let disk = |host, size| {
        let affinity = json!({"required": on_host(host)});
        json!({"storageClassName": "disk", "capacity": {"storage": size}, "nodeAffinity": affinity})
    };
    let storage = Storage::default()
        .with_class(
            "kubernetes.io/no-provisioner",
            "WaitForFirstConsumer",
            Value::Null,
        )
        .with_claim(
            json!({"storageClassName": "disk", "resources": {"requests": {"storage": "2Gi"}}}),
        )
        .with_volume("small", json!({}), disk("a", "1Gi"));
    assert!(
        storage
            .verdict(mounting(), true)
            .ends_with("matches no available volume")
    );
    let storage = storage.with_volume("large", json!({}), disk("c", "2Gi"));
    assert_eq!(storage.verdict(mounting(), true), "c");
}

#[test]
fn attach_limits_bind_only_the_nodes_that_state_them() {
    let mut storage = Storage::default()
        .with_claim(json!({"volumeName": "pv"}))
        .with_volume("pv", json!({}), json!({"csi": {"driver": "ebs"}}));
    let limits = AttachLimits(vec![("ebs".into(), 2)]);
    storage.attach_limits.insert("a".into(), limits);
    assert!(storage.survey() && !storage.survey());
    let resource = attachments("ebs");
    assert_eq!(
        storage
            .shape_of(mounting(), false)
            .0
            .request
            .get(resource.as_str()),
        1
    );
    assert_eq!(storage.node("a").allocatable.get(resource.as_str()), 2);
    assert_eq!(
        storage.node("b").allocatable.get(resource.as_str()),
        UNLIMITED
    );
}

#[test]
fn users_of_a_single_pod_claim_repel_each_other_everywhere() {
    let storage = Storage::default()
        .with_claim(json!({"volumeName": "pv", "accessModes": ["ReadWriteOncePod"]}))
        .with_volume("pv", json!({}), json!({}));
    let (shape, _) = storage.shape_of(mounting(), false);
    let term = &shape.anti_affinity[0];
    assert!(term.selector.as_ref().unwrap().matches(&shape.labels));
    let domain = |name| storage.node(name).labels[&term.topology_key].clone();
    assert_eq!(domain("a"), domain("c"));
}

#[test]
fn a_device_claim_goes_to_its_allocation_or_to_nodes_with_devices() {
    let pod = || json!({"resourceClaims": [{"name": "gpu", "resourceClaimName": "mine"}]});
    let mut storage = Storage {
        serves_devices: true,
        ..Storage::default()
    };
    let node = Some("a".into());
    storage.slices.insert("slice".into(), DeviceSlice { node });
    storage.survey();
    assert_eq!(
        storage.verdict(pod(), true),
        "ResourceClaim mine does not exist"
    );
    for (allocation, expected) in [
        (Value::Null, "a"),
        (json!({"nodeSelector": on_host("b")}), "b"),
    ] {
        let claim = from_value(json!({"status": {"allocation": allocation}})).unwrap();
        let key = ("ns".into(), "mine".into());
        storage.device_claims.insert(key, DeviceClaim::of(&claim));
        assert_eq!(storage.verdict(pod(), true), expected);
    }
}
