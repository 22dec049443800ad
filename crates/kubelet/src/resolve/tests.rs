use serde_json::json;

use super::*;

/// Whatever is not among `objects` does not exist.
fn resolved(spec: &Value, objects: &[(Kind, &str, Value)]) -> Result<ResolvedPod, Problem> {
    let pod = serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
    let key = WorkloadKey {
        kind: WorkloadKind::Pod,
        namespace: "ns".into(),
        id: "p".into(),
    };
    let known = objects.iter().cloned();
    let known = known.map(|(kind, name, object)| (Want::Object(kind, name.into()), object));
    let mut objects = Objects(known.collect());
    loop {
        match resolve(&pod, &key, 3, &internal::Resources::default(), &objects) {
            Ok(pod) => return Ok(pod),
            Err(Halt::Problem(problem)) => return Err(problem),
            Err(Halt::Fetch(want)) => objects.0.insert(want, Value::Null),
        };
    }
}

#[test]
fn every_field_that_cannot_be_honoured_is_named() {
    let term = json!([{"topologyKey": "zone"}]);
    let spec = json!({
        "hostPID": true, "hostIPC": false, "dnsConfig": {"nameservers": ["192.0.2.1"]},
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": term}},
        "containers": [{"name": "c", "securityContext": {"privileged": true, "runAsUser": 1}}],
        "volumes": [{"name": "a", "emptyDir": {}}, {"name": "b", "nfs": {"server": "s", "path": "/"}}],
    });
    let Err(Problem::Refused(reason)) = resolved(&spec, &[]) else {
        panic!("not refused");
    };
    assert_eq!(
        reason.message(),
        "not supported on Slurm: \
         spec.affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution, \
         spec.containers[0].securityContext.privileged, spec.dnsConfig.nameservers, \
         spec.hostPID, spec.volumes[1].nfs"
    );
}

#[test]
fn a_container_overrides_its_pods_seccomp_and_only_harmless_capabilities_are_added() {
    let spec = |own: Value| {
        json!({
            "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}, "seLinuxOptions": {}},
            "containers": [{"name": "a"}, {"name": "b", "securityContext": own}],
        })
    };
    let own = json!({"seccompProfile": {"type": "Unconfined"}, "capabilities": {"add": ["NET_BIND_SERVICE"]}});
    let containers = resolved(&spec(own), &[]).unwrap().containers;
    assert_eq!(
        [containers[0].seccomp, containers[1].seccomp],
        [true, false]
    );
    let own = json!({"seccompProfile": {"type": "Localhost"}, "capabilities": {"add": ["CHOWN", "SYS_ADMIN"]}});
    let Err(Problem::Refused(reason)) = resolved(&spec(own), &[]) else {
        panic!("not refused");
    };
    assert!(
        reason.message().contains("capabilities.add, ")
            && reason.message().ends_with("seccompProfile")
    );
}

#[test]
fn a_probes_port_is_looked_up_by_name() {
    let spec = |port| {
        json!({"containers": [{
            "name": "c", "ports": [{"name": "web", "containerPort": 81}],
            "readinessProbe": {"tcpSocket": {"port": port}},
        }]})
    };
    let probe = resolved(&spec("web"), &[])
        .unwrap()
        .containers
        .remove(0)
        .readiness_probe;
    let kind = probe.unwrap().action.unwrap().kind;
    assert!(matches!(kind, Some(internal::pod_action::Kind::Tcp(target)) if target.port == 81));
    let outcome = resolved(&spec("wbe"), &[]);
    assert!(matches!(outcome, Err(Problem::Refused(r)) if r.message().contains("port wbe")));
}

#[test]
fn pull_secrets_come_from_the_pod_and_then_its_account() {
    let secret =
        |key: &str, file: Value| json!({"data": {key: ByteString(file.to_string().into())}});
    let own = json!({"auths": {"a.example": {"auth": ByteString(b"me:x:y".into())}}});
    let old = json!({"b.example": {"username": "you", "password": "z"}});
    let spec = json!({
        "imagePullSecrets": [{"name": "absent"}, {"name": "own"}],
        "containers": [{"name": "c", "image": "a.example/c"}],
    });
    let objects = [
        (Kind::Secret, "own", secret(".dockerconfigjson", own)),
        (Kind::Secret, "old", secret(".dockercfg", old)),
        (
            Kind::Account,
            "default",
            json!({"imagePullSecrets": [{"name": "old"}]}),
        ),
    ];
    let logins = resolved(&spec, &objects).unwrap().pull_credentials;
    let logins = logins
        .iter()
        .map(|l| [&l.registry, &l.username, &l.password]);
    assert_eq!(
        Vec::from_iter(logins),
        [["a.example", "me", "x:y"], ["b.example", "you", "z"]]
    );
}

#[test]
fn a_name_that_is_a_path_names_nothing() {
    let name = "../../other/secrets/key";
    let spec =
        json!({"containers": [], "volumes": [{"name": "v", "secret": {"secretName": name}}]});
    let outcome = resolved(&spec, &[(Kind::Secret, name, json!({}))]);
    assert!(matches!(outcome, Err(Problem::Waits(r)) if r.message().ends_with("does not exist")));
}

#[test]
fn a_pod_has_its_slot_as_its_index_and_the_names_of_its_subdomain() {
    let pod = resolved(
        &json!({"hostname": "h", "subdomain": "s", "containers": []}),
        &[],
    )
    .unwrap();
    assert_eq!(pod.index, 3);
    assert_eq!(
        pod.aliases,
        ["h.s", "h.s.ns", "h.s.ns.svc", "h.s.ns.svc.cluster.local"]
    );
}
