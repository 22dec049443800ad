//! Certificates that change under running services, and `sluice renew`, with Helm's authorities.

use std::{
    collections::{HashMap, HashSet},
    fs,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Secret},
};
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch, PatchParams, PostParams},
};
use serde::Deserialize;
use serde_json::{Value, json};
use sluice_runtime::{Authority, Service, certificate_lives, now};

use crate::{
    chart::has_helm,
    harness::{Launch, Output, Scope, Stack, State},
    services::tls_of,
};

const DAY: Duration = Duration::from_hours(24);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Pair {
    cert: String,
    key: String,
}

impl Pair {
    /// What a call of Helm's, such as `genCA "name" 365`, makes.
    fn from_helm(call: &str) -> Self {
        let chart = tempfile::tempdir().unwrap();
        let path = |name: &str| chart.path().join(name);
        fs::create_dir(path("templates")).unwrap();
        fs::write(
            path("Chart.yaml"),
            "apiVersion: v2\nname: a\nversion: 1.0.0",
        )
        .unwrap();
        fs::write(
            path("templates/a.yaml"),
            format!("{{{{ {call} | toYaml }}}}"),
        )
        .unwrap();
        let yaml = Output::of(Command::new("helm").arg("template").arg(chart.path())).ok();
        serde_saphyr::from_str(&yaml).unwrap()
    }

    fn authority(&self) -> Authority {
        Authority::new(self.cert.as_bytes(), self.key.as_bytes()).unwrap()
    }
}

fn events(stack: &Stack, service: Service, start: &str) -> Vec<Value> {
    let log = stack.log(service.as_str());
    let all = log.lines().flat_map(serde_json::from_str::<Value>);
    let is_wanted = |it: &Value| (it["message"].as_str()).is_some_and(|it| it.starts_with(start));
    all.filter(is_wanted).collect()
}

fn addresses(stack: &Stack, service: Service, protocol: &str) -> Vec<SocketAddr> {
    let events = events(stack, service, &format!("serving {protocol}"));
    let address = |event: &Value| event["address"].as_str().unwrap().parse().unwrap();
    events.iter().map(address).collect()
}

/// As judged by a TLS library other than ours.
fn is_served_under(address: SocketAddr, authority: &Path) -> bool {
    let mut openssl = Command::new("openssl");
    openssl.args(["s_client", "-x509_strict", "-connect", &address.to_string()]);
    let seen = openssl.arg("-CAfile").arg(authority).stdin(Stdio::null());
    let seen = String::from_utf8_lossy(&seen.output().unwrap().stdout).into_owned();
    seen.contains("BEGIN CERTIFICATE") && seen.contains("Verification: OK")
}

fn exported_expiry(stack: &Stack, service: Service) -> i64 {
    let mut stream = TcpStream::connect(addresses(stack, service, "metrics")[0]).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    let name = "sluice_certificate_expiry_timestamp_seconds{";
    let line = text.lines().find(|line| line.starts_with(name)).unwrap();
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

/// The two ends of each established connection to one of `servers`.
fn connections(servers: &[SocketAddr]) -> HashSet<String> {
    let ports = Vec::from_iter(servers.iter().map(|it| format!(":{:04X}", it.port())));
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let ends = |row: &str| {
        let row: Vec<_> = row.split_whitespace().collect();
        let is_ours = ports.iter().any(|port| row[2].ends_with(port));
        (is_ours && row[3] == "01").then(|| row[1..3].join(" "))
    };
    table.lines().filter_map(ends).collect()
}

async fn have_the_api_server_trust(t: &Scope, bundle: &str) {
    let api = Api::<MutatingWebhookConfiguration>::all(t.stack.client().await);
    for mut rules in api.list(&ListParams::default()).await.unwrap() {
        for hook in rules.webhooks.iter_mut().flatten() {
            hook.client_config.ca_bundle = Some(ByteString(bundle.into()));
        }
        let (name, params) = (rules.name_any(), PostParams::default());
        api.replace(&name, &params, &rules).await.unwrap();
    }
}

#[tokio::test]
async fn the_authority_and_every_certificate_change_with_no_restart() {
    if !has_helm() {
        return;
    }
    let t = &Scope::on(Launch::private().await.arg("--slurm").start()).await;
    let stack = &*t.stack;
    t.node("a").cpu("8").create().await;
    t.pod("before").create().await;
    t.until_state("before", State::Running).await;

    let services = Service::ALL.iter().filter(|&&it| it != Service::Dashboard);
    let services: Vec<_> = services.copied().collect();
    let pids = || Vec::from_iter(services.iter().map(|it| stack.pid(it.as_str())));
    let file = |service, key: &str| HashMap::<_, _>::from_iter(tls_of(stack, service))[key].clone();
    let until_logged = async |message: &str, times: usize| {
        let has = |&service: &Service| events(stack, service, message).len() >= times;
        t.eventually(message, async || services.iter().all(has))
            .await;
    };
    let trust = async |bundle: &str| {
        for &service in &services {
            fs::write(file(service, "ca"), bundle).unwrap();
        }
        have_the_api_server_trust(t, bundle).await;
    };
    let ports = |&service: &Service| ["gRPC", "HTTPS"].map(|it| addresses(stack, service, it));
    let ports: Vec<_> = services.iter().flat_map(ports).flatten().collect();
    assert_eq!(ports.len(), 8, "with admission and the kubelet endpoint");
    let served_under = |ca: &Path| ports.iter().filter(|&&it| is_served_under(it, ca)).count();

    let first_pids = pids();
    let (old_path, new_path) = (stack.dir().join("old.pem"), stack.dir().join("new.pem"));
    let old = fs::read_to_string(file(Service::Queue, "ca")).unwrap();
    let new = Pair::from_helm(r#"genCA "next" 365"#);
    fs::write(&old_path, &old).unwrap();
    fs::write(&new_path, &new.cert).unwrap();
    trust(&format!("{old}{}", new.cert)).await;
    until_logged("using changed TLS files", 1).await;

    let issue = |service: &Service| {
        let mut names = vec![service.dns_name(), "127.0.0.1".into()];
        names.push(format!("home.{}", service.dns_name()));
        (*service, new.authority().issue(&names, now(), DAY).unwrap())
    };
    let issued: Vec<_> = services.iter().map(issue).collect();
    for (service, issued) in &issued {
        fs::write(file(*service, "cert"), &issued.cert).unwrap();
    }
    until_logged("ignoring changed TLS files", 1).await;
    assert_eq!(served_under(&old_path), ports.len(), "no key has come yet");
    assert_eq!(served_under(&new_path), 0);

    for (service, issued) in &issued {
        fs::write(file(*service, "key"), &issued.key).unwrap();
    }
    until_logged("using changed TLS files", 2).await;
    trust(&new.cert).await;
    until_logged("using changed TLS files", 3).await;
    assert_eq!(served_under(&new_path), ports.len());
    for (service, issued) in &issued {
        assert_eq!(exported_expiry(stack, *service), issued.expires.0 / 1000);
    }

    // Its peers hang up on a frozen queue, and it is at one end of all that placing needs.
    let core = [Service::Queue, Service::Matcher, Service::Controller];
    let core = core.map(|it| addresses(stack, it, "gRPC")[0]);
    let earlier = connections(&core);
    assert!(earlier.len() >= 2, "{earlier:?}");
    stack.freeze("queue");
    let are_gone = async || connections(&core).is_disjoint(&earlier);
    t.eventually("the old connections to end", are_gone).await;
    stack.thaw("queue");
    t.pod("after").create().await;
    t.until_state("after", State::Running).await;
    let lists = async || t.sluice(&["get", "jobs"]).success;
    t.eventually("the CLI to be let in", lists).await;
    assert_eq!(pids(), first_pids);
}

const RIGHTS: &str = "
{apiVersion: v1, kind: ServiceAccount, metadata: {name: renew}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: renew}
rules:
- {apiGroups: [''], resources: [secrets], verbs: [get], resourceNames: [rsa, ecdsa]}
- {apiGroups: [''], resources: [secrets], verbs: [get, patch], resourceNames: [fresh, ageing]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: renew}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: renew}
subjects: [{kind: ServiceAccount, name: renew}]
";

#[tokio::test]
async fn renew_reissues_what_is_due_with_only_the_rights_that_it_needs() {
    if !has_helm() {
        return;
    }
    let t = &Scope::unmanaged(Stack::shared()).await;
    let (secrets, scratch) = (t.api::<Secret>(), tempfile::tempdir().unwrap());
    t.apply(RIGHTS).ok();
    let token = t.kubectl(&["create", "token", "renew"]).ok();
    let kubeconfig = t.kubectl(&["config", "view", "--flatten", "-o=json"]).ok();
    let mut kubeconfig: Value = serde_json::from_str(&kubeconfig).unwrap();
    kubeconfig["users"][0]["user"] = json!({ "token": token.trim() });
    let path = |name: &str| scratch.path().join(name);
    fs::write(path("kubeconfig"), kubeconfig.to_string()).unwrap();

    let rsa = Pair::from_helm(r#"genCA "first" 365"#);
    let ecdsa = Pair::from_helm(r#"genCAWithKey "second" 30 (genPrivateKey "ecdsa")"#);
    assert!(rsa.key.contains("BEGIN RSA") && ecdsa.key.contains("BEGIN EC"));
    let names = ["queue.sluice.internal", "10.0.0.1"].map(String::from);
    let issue = |life| rsa.authority().issue(&names, now(), life).unwrap();
    let (fresh, ageing) = (issue(DAY), issue(Duration::from_secs(60)));
    for (name, cert, key) in [
        ("rsa", &rsa.cert, &rsa.key),
        ("ecdsa", &ecdsa.cert, &ecdsa.key),
        ("fresh", &fresh.cert, &fresh.key),
        ("ageing", &ageing.cert, &ageing.key),
    ] {
        let secret = serde_json::from_value(json!({
            "metadata": {"name": name, "annotations": {"sluice.dev/dns-names": names.join(", ")}},
            "type": "kubernetes.io/tls",
            "stringData": {"tls.crt": cert, "tls.key": key, "ca.crt": rsa.cert},
        }));
        (secrets
            .create(&PostParams::default(), &secret.unwrap())
            .await)
            .unwrap();
    }
    let command = |authority: &str| {
        let mut command = t.stack.command("sluice");
        command.args(["renew", "-n", &t.namespace, "--authority", authority]);
        command.args(["fresh", "ageing"]);
        command
    };
    let renew = |authority: &str, more: &[&str]| {
        let mut command = command(authority);
        Output::of(
            command
                .args(more)
                .arg("--kubeconfig")
                .arg(path("kubeconfig")),
        )
    };
    let cert = async |name: &str| {
        let secret = secrets.get(name).await.unwrap();
        secret.data.unwrap().remove("tls.crt").unwrap().0
    };
    let verify = async |name: &str, authority: &Pair| {
        fs::write(path("ca"), &authority.cert).unwrap();
        fs::write(path("cert"), cert(name).await).unwrap();
        let mut openssl = Command::new("openssl");
        openssl.args([
            "verify",
            "-verify_hostname",
            &names[0],
            "-verify_ip",
            &names[1],
        ]);
        Output::of(openssl.arg("-CAfile").arg(path("ca")).arg(path("cert"))).ok();
    };

    let told = Output::of(&mut command("rsa")).err();
    assert!(told.contains("give --kubeconfig"), "KUBECONFIG is not used");
    let allowed = async || renew("rsa", &["--lifetime=10d"]).success;
    t.eventually("the Role to take effect", allowed).await;
    assert_eq!(cert("fresh").await, fresh.cert.as_bytes());
    let renewed = cert("ageing").await;
    let left = certificate_lives(&renewed)[0].end.since(now());
    assert!(9 * DAY < left && left <= 10 * DAY, "{left:?}");
    verify("ageing", &rsa).await;
    assert_eq!(renew("rsa", &[]).ok().matches(": kept").count(), 2);
    let told = renew("rsa", &["other"]).err();
    assert!(told.contains("Secret other") && told.contains("forbidden"));

    let change = json!({"stringData": {"ca.crt": format!("{}{}", rsa.cert, ecdsa.cert)}});
    let (params, change) = (PatchParams::default(), Patch::Merge(change));
    secrets.patch("ageing", &params, &change).await.unwrap();
    let told = renew("ecdsa", &[]).err();
    assert!(told.contains("to the ca.crt of fresh"), "{told}");
    assert!(told.contains("warning: the authority ecdsa expires"));
    assert_eq!(cert("ageing").await, renewed);
    secrets.patch("fresh", &params, &change).await.unwrap();
    assert_eq!(renew("ecdsa", &[]).ok().matches(": renewed").count(), 2);
    verify("fresh", &ecdsa).await;
    let end = certificate_lives(&cert("fresh").await)[0].end;
    assert_eq!(end, certificate_lives(ecdsa.cert.as_bytes())[0].end);
}
