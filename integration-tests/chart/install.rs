//! One release, from `helm install` to `helm uninstall`, with real work in between.

use std::{collections::HashMap, fs, net::TcpListener};

use serde_json::{Value, json};
use sqlx::{PgPool, postgres::PgConnectOptions};
use tokio::net::TcpStream;

use super::{
    CHART, each, has_helm, name,
    pods::{Pods, port_number},
    release::{NAMESPACE, OURS, Release},
    text, with_input,
};
use crate::{
    dashboard::get,
    harness::{Launch, Output, Scope, State, until},
};

const SERVICES: [&str; 6] = [
    "webhook",
    "controller",
    "queue",
    "matcher",
    "training",
    "dashboard",
];
const FOREIGN_CRD: &str = "pytorchjobs.kubeflow.org";

#[tokio::test]
async fn a_release_is_installed_upgraded_run_and_uninstalled() {
    if !has_helm() {
        return;
    }
    let release = Release {
        stack: Launch::private().await.start(),
    };
    vacate(&release);
    let t = Scope::unmanaged(release.stack.clone()).await;

    let notes = release.deploy("install", &json!({}));
    assert!(
        notes.contains("sluice-queue.scheduling.svc:7400"),
        "{notes}"
    );
    let core = ["controller", "matcher", "queue", "webhook"].map(|it| format!("sluice-{it}"));
    assert_eq!(release.names("deployments"), core);
    assert_eq!(release.names("poddisruptionbudgets"), core);
    // No webhook runs, so a request that reached for it would be refused.
    let untouched = t.job("before", 1).create().await;
    assert_eq!(untouched.spec.unwrap().suspend, Some(false));
    t.kubectl(&["delete", "job", "before"]).ok();

    let silent_bridge = TcpListener::bind("127.0.0.1:0").unwrap();
    upgrade_with_every_option(&release, &silent_bridge);
    renew_and_upgrade_again(&release);
    run_work(&release, t).await;
    switch_to_cert_manager_and_own_postgres(&release);

    Output::of(&mut release.helm("uninstall")).ok();
    let kinds = "mutatingwebhookconfigurations,clusterroles,clusterrolebindings,deployments";
    assert_eq!(release.names(kinds), [""; 0]);
    assert!(release.names("crds").contains(&"queues.sluice.dev".into()));
    for service in SERVICES {
        release.stack.thaw(service);
    }
}

/// Leaves of `sluice up` its control plane, its Postgres, its kubelet and one CRD.
fn vacate(release: &Release) {
    for service in SERVICES {
        release.stack.freeze(service);
    }
    let kinds = "mutatingwebhookconfigurations,clusterroles,clusterrolebindings,crds";
    let all = release.kubectl(&["get", kinds, "-o=name"]);
    let is_ours = |it: &&str| {
        ["sluice", "tfjobs", "fluxjobs"]
            .iter()
            .any(|s| it.contains(s))
    };
    let mut delete = vec!["delete"];
    delete.extend(all.lines().filter(is_ours));
    release.kubectl(&delete);

    let labels = json!({
        "pod-security.kubernetes.io/enforce": "restricted",
        // Its own pods must be admitted without the webhook, even so.
        "sluice.dev/managed": "true",
    });
    let metadata = json!({ "name": NAMESPACE, "labels": labels });
    let namespace = json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata });
    release.create(&[], &[namespace]).ok();
    release.kubectl(&["wait", "--for=create", "serviceaccount/default"]);
}

fn upgrade_with_every_option(release: &Release, bridge: &TcpListener) {
    let (before, foreign) = (release.secrets(), release.get("crd", FOREIGN_CRD));
    let any_authority = fs::read_to_string(release.stack.var("SLUICE_CA")).unwrap();
    let values = json!({
        "image": { "repository": "example.com/sluice", "tag": "2", "pullSecrets": ["registry"] },
        "queue": { "replicas": 3, "hosts": ["sluice.example.com"], "service": { "type": "NodePort" } },
        "matcher": { "maxUnavailable": "50%" },
        "training": { "enabled": true },
        "dashboard": { "enabled": true },
        "kuscia": { "enabled": true },
        "crds": { "fluxJobs": true },
        "slurm": { "bridge": bridge.local_addr().unwrap(), "kubeletClientCa": any_authority },
        "networkPolicy": { "apiFrom": [{ "ipBlock": { "cidr": "192.0.2.0/24" } }] },
        "pods": {
            "labels": { "team": "platform" },
            "nodeSelector": { "example.com/role": "system" },
            "tolerations": [{ "key": "example.com/system", "operator": "Exists" }],
        },
        "config": {
            "queue": { "max_backlog": 3_000_000 },
            "controller": { "pools": [{ "name": "gpu", "labels": { "example.com/kind": "gpu" } }] },
            "training": { "gang": "volcano" },
        },
    });
    release.deploy("upgrade", &values);
    let after = release.secrets();
    let changed = before.keys().filter(|&it| before[it] != after[it]);
    assert_eq!(changed.collect::<Vec<_>>(), ["sluice-queue-tls"]);
    assert_eq!(release.get("crd", FOREIGN_CRD), foreign);
    assert!(
        release
            .names("crds")
            .contains(&"tfjobs.kubeflow.org".into())
    );
}

/// The services then run on one certificate from the CronJob, and the rest from Helm.
fn renew_and_upgrade_again(release: &Release) {
    let before = release.secrets();
    let spoil = r#"--patch={"data": {"tls.crt": ""}}"#;
    release.kubectl(&["patch", "secret", "sluice-controller-tls", spoil]);
    let cron_job = release.get("cronjob", "sluice-renew");
    let pod = &cron_job["spec"]["jobTemplate"]["spec"]["template"]["spec"];
    let mut pods = Pods::new(release, 0);
    let (mut renew, kubeconfig) = pods.command("sluice-renew", pod);
    Output::of(renew.arg("--kubeconfig").arg(kubeconfig.unwrap())).ok();
    let renewed = release.secrets();
    let changed = before.keys().filter(|&it| before[it] != renewed[it]);
    assert_eq!(changed.collect::<Vec<_>>(), ["sluice-controller-tls"]);

    Output::of(release.helm("upgrade").args([CHART, "--reuse-values"])).ok();
    assert!(release.secrets() == renewed, "an upgrade changed a Secret");
}

async fn run_work(release: &Release, mut t: Scope) {
    let postgres: PgConnectOptions = release.stack.var("DATABASE_URL").parse().unwrap();
    let mut pods = Pods::new(release, postgres.get_port());
    t.database = set_up_postgres(release, &mut pods, postgres);
    let deployments = release.list("deployments");
    pods.start(&deployments);
    for deployment in &deployments {
        pass_probes(&mut pods, deployment).await;
    }
    route_to_webhook(release, pods.port("sluice-webhook", 7443));

    t.node("a").create().await;
    release.kubectl(&[
        "label",
        "namespace",
        &t.namespace,
        "sluice.dev/managed=true",
    ]);
    let trial = t.job("trial", 1).manifest();
    until("the webhook suspends a Job", async || {
        let mut kubectl = release.stack.command("kubectl");
        kubectl.args(["-n", &t.namespace, "create", "-f=-", "--dry-run=server"]);
        with_input(kubectl.arg("-o=jsonpath={.spec.suspend}"), &trial).stdout == "true"
    })
    .await;
    t.job("gang", 2).seconds(0.2).create().await;
    t.until_state("gang", State::Succeeded).await;

    // As through the notes' port-forward.
    let mut sluice = release.stack.command("sluice");
    let address = format!("localhost:{}", pods.port("sluice-queue", 7400));
    let authority = pods.path("sluice-queue", "/etc/sluice/tls/ca.crt");
    sluice
        .env("SLUICE_ADDR", address)
        .env("SLUICE_CA", authority);
    let jobs = Output::of(sluice.args(["get", "job", "gang", "-n", &t.namespace])).ok();
    assert!(jobs.contains("succeeded"), "{jobs}");

    let dashboard = format!("127.0.0.1:{}", pods.port("sluice-dashboard", 7480));
    assert_eq!(get(&dashboard, "/jobs", &["Host: localhost"]).0, 401);
    let pair = format!("me:{}", release.secrets()["sluice-dashboard"]["password"]);
    let pair = json!(k8s_openapi::ByteString(pair.into()));
    let header = format!("Authorization: Basic {}", text(&pair));
    let (status, page) = get(&dashboard, "/jobs", &[&header]);
    assert!(status == 200 && page.contains("gang"), "{page}");

    // Nothing may be sent to the webhook once its Service has a cluster address again.
    release.kubectl(&["label", "namespace", &t.namespace, "sluice.dev/managed-"]);
    for workload in deployments.iter().map(name) {
        assert!(!pods.log(workload).contains("is forbidden"), "{workload}");
    }
}

/// Does to the stack's server what the image's entry point would do to a new one.
fn set_up_postgres(release: &Release, pods: &mut Pods, server: PgConnectOptions) -> PgPool {
    let set = release.get("statefulset", "sluice-postgres");
    let variables = pods.prepare("sluice-postgres", &set["spec"]["template"]["spec"]);
    let variables: HashMap<_, _> = variables.into_iter().collect();
    let setup = pods.path("sluice-postgres", "/docker-entrypoint-initdb.d/reader.sql");
    let script = r"
        \getenv user POSTGRES_USER
        \getenv secret POSTGRES_PASSWORD
        \getenv database POSTGRES_DB
        drop database sluice with (force);
        drop role sluice_reader, sluice_dashboard;
        create database :database;
        alter role :user password :'secret';
        "
    .to_owned()
        + &fs::read_to_string(setup).unwrap();
    let mut psql = release.stack.command("psql");
    let password = fs::read_to_string(release.stack.dir().join("private/postgres.password"));
    psql.env("PGPASSWORD", password.unwrap().trim());
    psql.args(["--host=127.0.0.1", "--username=sluice", "--dbname=postgres"]);
    psql.arg(format!("--port={}", server.get_port()));
    with_input(psql.arg("--set=ON_ERROR_STOP=1").envs(&variables), &script).ok();
    PgPool::connect_lazy_with(server.password(&variables["POSTGRES_PASSWORD"]))
}

async fn pass_probes(pods: &mut Pods<'_>, deployment: &Value) {
    let workload = name(deployment);
    let container = &deployment["spec"]["template"]["spec"]["containers"][0];
    let mut address = |probe: &Value| {
        let port = pods.port(workload, port_number(container, &probe["port"]));
        format!("127.0.0.1:{port}")
    };
    let ready = address(&container["readinessProbe"]["tcpSocket"]);
    until(&format!("{workload} is ready"), async || {
        TcpStream::connect(&ready).await.is_ok()
    })
    .await;
    let live = &container["livenessProbe"]["httpGet"];
    let (status, _) = get(&address(live), text(&live["path"]), &["Host: localhost"]);
    assert_eq!(status, 200, "{workload}");
}

/// The API server still checks the Service's name against the chart's authority.
fn route_to_webhook(release: &Release, port: u16) {
    let rules = release.get("mutatingwebhookconfiguration", "sluice");
    let service = release.get("service", "sluice-webhook");
    let mut edits = Vec::new();
    for (index, hook) in each(&rules["webhooks"]).enumerate() {
        let dialled = &hook["clientConfig"]["service"]["port"];
        assert_eq!(*dialled, service["spec"]["ports"][0]["port"]);
        let path = format!("/webhooks/{index}/clientConfig/service/port");
        edits.push(json!({ "op": "replace", "path": path, "value": port }));
    }
    let patch = |object, edits: Value| {
        release.kubectl(&["patch", object, "--type=json", "-p", &edits.to_string()])
    };
    let spec = json!({ "type": "ExternalName", "externalName": "127.0.0.1" });
    let edit = json!([{ "op": "replace", "path": "/spec", "value": spec }]);
    patch("service/sluice-webhook", edit);
    patch("mutatingwebhookconfiguration/sluice", json!(edits));
}

/// cert-manager itself does not run, and its CRDs here take any fields.
fn switch_to_cert_manager_and_own_postgres(release: &Release) {
    let crds = ["Issuer", "Certificate"].map(|kind| {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
        json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": { "name": format!("{plural}.cert-manager.io") },
            "spec": {
                "group": "cert-manager.io", "scope": "Namespaced",
                "names": { "kind": kind, "plural": plural },
                "versions": [{
                    "name": "v1", "served": true, "storage": true,
                    "schema": { "openAPIV3Schema": schema },
                }],
            },
        })
    });
    release.create(&[], &crds).ok();
    // Undoes the routing, which an upgrade would take for a conflict.
    release.kubectl(&["delete", "mutatingwebhookconfigurations,services", OURS]);
    let values = json!({
        "certificates": { "certManager": { "enabled": true } },
        "postgres": { "existingSecret": "database", "urlKey": "uri", "caSecret": "database-ca" },
        "ipFamily": "IPv6",
    });
    release.deploy("upgrade", &values);
    assert_eq!(release.names("statefulsets,cronjobs"), [""; 0]);

    let certificates = release.list("certificates.cert-manager.io");
    for deployment in release.list("deployments") {
        let pod = &deployment["spec"]["template"]["spec"];
        let tls = each(&pod["volumes"])
            .find(|it| it["name"] == "tls")
            .unwrap();
        let mut specs = certificates.iter().map(|it| &it["spec"]);
        let spec = specs.find(|it| it["secretName"] == tls["secret"]["secretName"]);
        let own = format!("{}.sluice.internal", text(&pod["containers"][0]["name"]));
        assert_eq!(spec.unwrap()["dnsNames"][0], own);
    }
    let rules = release.get("mutatingwebhookconfiguration", "sluice");
    let source = &rules["metadata"]["annotations"]["cert-manager.io/inject-ca-from"];
    let is_source = |it: &Value| *source == format!("{NAMESPACE}/{}", name(it));
    assert!(certificates.iter().any(is_source), "{source}");

    let queue = release.get("deployment", "sluice-queue");
    let mut variables = each(&queue["spec"]["template"]["spec"]["containers"][0]["env"]);
    let url = variables.find(|it| it["name"] == "SLUICE_QUEUE__DATABASE_URL");
    let url = &url.unwrap()["valueFrom"]["secretKeyRef"];
    assert_eq!(*url, json!({ "name": "database", "key": "uri" }));
}
