//! What a pod may use, and what it is told.

use std::fs;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{NODE, Site};
use crate::harness::{ReasonCode, State, images};

const SECRET: &str = "hunter2-in-a-secret";
const HOSTILE: &str = "`touch /disk/ran` $(touch /disk/ran) ${HOME} \"'\\\n\t é";

pub(super) async fn run(site: &Site) {
    the_partition_is_a_tainted_node_with_a_lease(site);
    tokio::join!(
        a_pod_gets_all_that_it_refers_to(site),
        a_missing_object_or_key_is_waited_for_by_name(site),
        a_claim_that_comes_later_is_mounted(site),
        a_private_image_needs_its_pull_secret(site),
        a_restricted_pod_with_shared_memory_probes_and_a_hook_runs(site),
        what_slurm_cannot_do_is_refused_by_name(site),
        a_pod_that_was_not_placed_there_never_runs(site),
    );
}

fn apply(site: &Site, kind: &str, name: &str, mut object: Value) {
    let head = json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}});
    json_patch::merge(&mut object, &head);
    site.t.apply(&object.to_string()).ok();
}

fn the_partition_is_a_tainted_node_with_a_lease(site: &Site) {
    let show =
        "-o=jsonpath={.status.allocatable.cpu} {.status.allocatable.memory} {.spec.taints[*].key}";
    let node = site.t.kubectl(&["get", "node", NODE, show]).ok();
    assert!(
        node.starts_with("16 ") && node.contains("sluice.dev/slurm"),
        "{node}"
    );
    let lease = [
        "get",
        "lease",
        NODE,
        "-n=kube-node-lease",
        "-o=jsonpath={.spec.holderIdentity}",
    ];
    assert_eq!(site.t.kubectl(&lease).ok(), NODE);
}

async fn a_pod_gets_all_that_it_refers_to(site: &Site) {
    let t = &site.t;
    apply(
        site,
        "ConfigMap",
        "settings",
        json!({"data": {"COLOUR": "red", "SIZE": "9"}}),
    );
    apply(
        site,
        "Secret",
        "login",
        json!({"stringData": {"password": SECRET}}),
    );
    apply(
        site,
        "Service",
        "my-db",
        json!({"spec": {"ports": [{"port": 5432}]}}),
    );
    let script = r#"printf '%s|' "$1" "$TEXT" > /disk/text
        cp /var/run/secrets/kubernetes.io/serviceaccount/token /disk/token
        echo $X_COLOUR $X_SIZE $JOINED $PASSWORD $IP $NAME $MEMORY ${ABSENT-unset}
        echo $MY_DB_SERVICE_PORT $MY_DB_SERVICE_HOST $KUBERNETES_SERVICE_PORT
        id -u; id -g; cat /scratch/init /settings/COLOUR /login/password /about/team"#;
    let field = |path| json!({"fieldRef": {"fieldPath": path}});
    let mounts = ["disk", "scratch", "settings", "login", "about"];
    let mounts = mounts.map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    let mut init = site.container("init", "echo -n first > /scratch/init");
    init["volumeMounts"] = json!(mounts);
    let team = json!({"path": "team", "fieldRef": {"fieldPath": "metadata.labels['team']"}});
    let draft = site
        .pod("rich", script)
        .label("team", "blue")
        .pod_spec(json!({
            "initContainers": [init],
            "securityContext": {"runAsUser": 1000, "runAsGroup": 2000},
            "volumes": [
                site.disk_volume(),
                {"name": "scratch", "emptyDir": {}},
                {"name": "settings", "configMap": {"name": "settings"}},
                {"name": "login", "secret": {"secretName": "login"}},
                {"name": "about", "downwardAPI": {"items": [team]}},
            ],
        }));
    let draft = draft.container(json!({
        "args": ["sh", HOSTILE],
        "securityContext": {"runAsUser": 1001},
        "resources": {"requests": {"memory": "64Mi"}},
        "volumeMounts": mounts,
        "envFrom": [
            {"configMapRef": {"name": "settings"}, "prefix": "X_"},
            {"secretRef": {"name": "nowhere", "optional": true}},
        ],
        "env": [
            {"name": "TEXT", "value": HOSTILE},
            {"name": "X_SIZE", "value": "10"},
            {"name": "JOINED", "value": "$(X_COLOUR)-$(X_SIZE)"},
            {"name": "MY_DB_SERVICE_HOST", "value": "mine"},
            {"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": "login", "key": "password"}}},
            {"name": "ABSENT", "valueFrom": {"secretKeyRef": {"name": "login", "key": "no", "optional": true}}},
            {"name": "IP", "valueFrom": field("status.podIP")},
            {"name": "NAME", "valueFrom": field("metadata.name")},
            {"name": "MEMORY", "valueFrom": {"resourceFieldRef": {"resource": "requests.memory", "divisor": "1Mi"}}},
        ],
    }));
    let forged = draft.key("slurm-job-id", "999").key("slurm-node", "forged");
    forged.create().await;

    let pod = site.until_phase("rich", "Succeeded").await;
    let expected = format!(
        "red 10 red-10 {SECRET} 127.0.0.1 rich 64 unset\n5432 mine 443\n1001\n2000\nfirstred{SECRET}blue"
    );
    assert_eq!(t.kubectl(&["logs", "rich", "-c", "main"]).ok(), expected);
    assert_eq!(site.written("text"), format!("{HOSTILE}|{HOSTILE}|"));
    assert!(!site.disk.path().join("ran").exists());
    let whoami = t.kubectl(&["auth", "whoami", "--token", &site.written("token")]);
    assert!(
        whoami
            .ok()
            .contains("system:serviceaccount:default:default")
    );

    let job = t.until_state("rich", State::Succeeded).await;
    let [(id, node)] = &site.in_slurm(job.id).await[..] else {
        panic!("one assignment");
    };
    assert!(job.pool == "slurm" && node.starts_with('n') && *id != 999);
    let marks = pod.annotations();
    assert_eq!(marks["sluice.dev/slurm-job-id"], id.to_string());
    assert_eq!(marks["sluice.dev/slurm-node"], *node);
    assert_eq!(marks["pod.hpk/id"], format!("slurm://{id}"));

    for service in ["controller", "queue", "slurm-bridge", "postgres"] {
        assert!(!t.stack.log(service).contains(SECRET), "{service}");
    }
}

async fn a_missing_object_or_key_is_waited_for_by_name(site: &Site) {
    let source = json!({"configMapKeyRef": {"name": "late", "key": "word"}});
    let env = json!({"env": [{"name": "WORD", "valueFrom": source}]});
    site.pod("patient", "test $WORD = yes")
        .container(env)
        .create()
        .await;
    site.until_reason_says(
        "patient",
        ReasonCode::ObjectMissing,
        "ConfigMap late does not",
    )
    .await;
    apply(site, "ConfigMap", "late", json!({"data": {"other": "x"}}));
    site.until_reason_says("patient", ReasonCode::ObjectMissing, "has no key word")
        .await;
    apply(site, "ConfigMap", "late", json!({"data": {"word": "yes"}}));
    site.until_phase("patient", "Succeeded").await;
}

async fn a_claim_that_comes_later_is_mounted(site: &Site) {
    let volumes = json!([{"name": "disk", "persistentVolumeClaim": {"claimName": "data"}}]);
    let pod = site.pod("claimant", "echo kept > /disk/file");
    pod.pod_spec(json!({"volumes": volumes})).create().await;
    site.until_reason_says("claimant", ReasonCode::ClaimNotReady, "data does not exist")
        .await;
    let (path, size) = (site.disk.path().join("volume"), json!({"storage": "1Gi"}));
    fs::create_dir(&path).unwrap();
    let pool = json!({"key": "sluice.dev/slurm-pool", "operator": "In", "values": ["slurm"]});
    apply(
        site,
        "PersistentVolume",
        "local",
        json!({"spec": {
            "capacity": size, "accessModes": ["ReadWriteMany"], "local": {"path": path},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [pool]}]}},
        }}),
    );
    apply(
        site,
        "PersistentVolumeClaim",
        "data",
        json!({"spec": {
            "accessModes": ["ReadWriteMany"], "volumeName": "local", "resources": {"requests": size},
        }}),
    );
    site.until_phase("claimant", "Succeeded").await;
    assert_eq!(site.written("volume/file"), "kept\n");
}

async fn a_private_image_needs_its_pull_secret(site: &Site) {
    let t = &site.t;
    let image = json!({"image": site.registry.push("private", "pulled")});
    let pod = |name| site.pod(name, "cat /mark").container(image.clone());
    pod("stranger").create().await;
    t.until_reason("stranger", ReasonCode::ImagePullFailed)
        .await;
    let login = json!({"username": images::REGISTRY_USER, "password": images::REGISTRY_PASSWORD});
    let file = json!({"auths": {&site.registry.address: login}}).to_string();
    let secret = json!({"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": file}});
    apply(site, "Secret", "registry", secret);
    let secrets = json!({"imagePullSecrets": [{"name": "registry"}]});
    pod("member").pod_spec(secrets).create().await;
    site.until_phase("member", "Succeeded").await;
    assert_eq!(t.kubectl(&["logs", "member"]).ok().trim(), "pulled");
}

async fn a_restricted_pod_with_shared_memory_probes_and_a_hook_runs(site: &Site) {
    let t = &site.t;
    let script = "trap 'cp /dev/shm/hook /disk/hook; exit 0' TERM
        echo $(id -u) $(grep Seccomp: /proc/self/status) $(touch /new 2>&1) $(stat -f -c '%T %b' /dev/shm)
        while true; do sleep 1 & wait; done";
    let probe = |file| json!({"exec": {"command": ["test", "-e", file]}, "periodSeconds": 1, "timeoutSeconds": 30, "failureThreshold": 600});
    let shm = json!({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "128Mi"}});
    let draft = site.pod("ordinary", script).pod_spec(json!({
        "securityContext": {"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
        "volumes": [site.disk_volume(), shm],
    }));
    let draft = draft.container(json!({
        "securityContext": {
            "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]},
        },
        "volumeMounts": [{"name": "disk", "mountPath": "/disk"}, {"name": "shm", "mountPath": "/dev/shm"}],
        "startupProbe": probe("/disk/started"),
        "readinessProbe": probe("/disk/ready"),
        "lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", "echo first >/dev/shm/hook"]}}},
    }));
    draft.create().await;
    site.until_phase("ordinary", "Running").await;
    let show = r#"-o=jsonpath={.status.containerStatuses[0].started} {.status.containerStatuses[0].ready} {.status.conditions[?(@.type=="Ready")].status}"#;
    for (expected, next) in [
        ("false false False", "started"),
        ("true false False", "ready"),
        ("true true True", "ready"),
    ] {
        let shows = async || t.kubectl(&["get", "pod", "ordinary", show]).ok() == expected;
        t.eventually(expected, shows).await;
        fs::write(site.disk.path().join(next), "").unwrap();
    }
    assert_eq!(
        t.kubectl(&["logs", "ordinary"]).ok(),
        "1000 Seccomp: 2 touch: /new: Read-only file system tmpfs 32768\n"
    );
    t.kubectl(&["delete", "pod", "ordinary", "--wait=false"])
        .ok();
    t.eventually("its hook to run before TERM", async || {
        site.written("hook") == "first\n"
    })
    .await;
}

async fn what_slurm_cannot_do_is_refused_by_name(site: &Site) {
    let script = "touch /disk/refused";
    let interactive = json!({
        "stdin": true,
    "ports": [{"containerPort": 80, "hostPort": 8080}],
    });
    site.pod("interactive", script)
        .container(interactive)
        .create()
        .await;
    let near = site
        .pod("near", script)
        .key("topology-required", "kubernetes.io/hostname");
    near.create().await;
    site.pod("odd", script)
        .resource("example.com/fpga", "1")
        .create()
        .await;
    for (job, field) in [
        (
            "interactive",
            "spec.containers[0].ports[0].hostPort, spec.containers[0].stdin",
        ),
        ("near", "sluice.dev/topology-required"),
    ] {
        site.until_reason_says(job, ReasonCode::Unsupported, field)
            .await;
        site.until_phase(job, "Failed").await;
    }
    site.until_reason_says("odd", ReasonCode::Unsatisfiable, "example.com/fpga")
        .await;
    assert!(!site.disk.path().join("refused").exists());
}

async fn a_pod_that_was_not_placed_there_never_runs(site: &Site) {
    let t = &site.t;
    t.kubectl(&["create", "namespace", "free"]).ok();
    let pods = kube::Api::<Pod>::namespaced(t.client.clone(), "free");
    for scheduler in ["default-scheduler", "sluice"] {
        let placed = json!({"nodeName": NODE, "schedulerName": scheduler});
        let pod = site
            .pod(scheduler, "touch /disk/intruder")
            .pod_spec(placed)
            .build();
        let create = async || pods.create(&Default::default(), &pod).await.is_ok();
        t.eventually("the namespace to take pods", create).await;
        let failed = async || {
            let status = pods.get(scheduler).await.ok()?.status?;
            status
                .message
                .filter(|_| status.phase.as_deref() == Some("Failed"))
        };
        let message = t.eventually("the pod to fail", failed).await;
        assert!(
            message.contains("only the pods that Sluice places"),
            "{message}"
        );
    }
    assert!(!site.disk.path().join("intruder").exists());
}

pub(super) async fn gangs(site: &Site) {
    tokio::join!(
        a_gangs_members_reach_each_other_by_pod_name(site),
        a_group_of_unlike_pods_is_one_heterogeneous_job(site)
    );
}

async fn a_gangs_members_reach_each_other_by_pod_name(site: &Site) {
    let t = &site.t;
    let free = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr();
    let port = free.unwrap().port();
    // httpd, unlike nc, can be kept to loopback.
    let script = format!(
        "if [ $SLUICE_INDEX = 0 ]; then
             mkdir /tmp/www; echo hello from $JOB_COMPLETION_INDEX > /tmp/www/note
             httpd -f -p 127.0.0.1:{port} -h /tmp/www &
             until [ -e /disk/heard ]; do sleep 0.2; done; echo served
         else
             until wget -qO- http://${{SLUICE_GANG_MEMBERS%%,*}}:{port}/note 2>/dev/null; do sleep 0.2; done
             touch /disk/heard
         fi"
    );
    let job = site
        .job("pair", 2, &script)
        .spec(json!({"completionMode": "Indexed"}));
    job.create().await;
    let job = t.until_state("pair", State::Succeeded).await;
    let places = site.in_slurm(job.id).await;
    assert!(
        places.len() == 2 && places[0].0 == places[1].0 && places[0].1 != places[1].1,
        "{places:?}"
    );
    let pods = t.pods_named("pair-").await;
    let [first, second] = [0, 1].map(|index| pods[index].name_any());
    let logs = t.sluice(&["logs", "pair"]).ok();
    assert_eq!(logs, format!("[{first}] served\n[{second}] hello from 0\n"));
    assert_eq!(
        t.sluice(&["logs", &job.id.to_string(), "--pod", &first])
            .ok(),
        "served\n"
    );
}

async fn a_group_of_unlike_pods_is_one_heterogeneous_job(site: &Site) {
    for (name, cpu) in [("mixed-small", "1"), ("mixed-large", "2")] {
        let pod = site.pod(name, "test $SLUICE_GANG_SIZE = 2").cpu(cpu);
        pod.group("mixed", 2).create().await;
    }
    let job = site.t.until_state("mixed", State::Succeeded).await;
    let places = site.in_slurm(job.id).await;
    assert_eq!(places[0].0, places[1].0);
    let shown = site.slurm("scontrol", &["show", "job", &places[0].0.to_string()]);
    assert!(shown.contains("HetJobOffset=1"), "{shown}");
}
