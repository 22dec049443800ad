//! Runs a release's containers as processes, from their own arguments, variables and volumes.
//! Only paths and addresses are rewritten, and an account's token comes in a kubeconfig.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    net::TcpListener,
    path::PathBuf,
    process::{Child, Command},
    thread,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    each, name,
    release::{NAMESPACE, Release},
    text,
};
use crate::{dashboard::tethered, harness::SLUICE};

const LOOPBACK: &str = "127.0.0.1";

pub(super) struct Pods<'a> {
    release: &'a Release,
    home: TempDir,
    secrets: BTreeMap<String, BTreeMap<String, String>>,
    config_maps: Vec<Value>,
    /// The free port that stands for a workload's own.
    ports: HashMap<(String, u16), u16>,
    /// Keep those from being chosen twice, until the first process starts.
    held: Vec<TcpListener>,
    /// Each Service's `host:port`, and what stands for it.
    services: Vec<(String, String)>,
    children: Vec<(String, Child)>,
}

/// The number of a container's named port.
pub(super) fn port_number(container: &Value, port: &Value) -> u16 {
    let port = each(&container["ports"]).find(|it| it["name"] == *port);
    serde_json::from_value(port.unwrap()["containerPort"].clone()).unwrap()
}

impl<'a> Pods<'a> {
    /// The bundled Postgres is to be found at `postgres`, a port of loopback.
    pub(super) fn new(release: &'a Release, postgres: u16) -> Self {
        let mut pods = Self {
            release,
            home: TempDir::new().unwrap(),
            secrets: release.secrets(),
            config_maps: release.list("configmaps"),
            ports: HashMap::from([(("sluice-postgres".into(), 5432), postgres)]),
            held: Vec::new(),
            services: Vec::new(),
            children: Vec::new(),
        };
        let workloads = release.list("deployments,statefulsets");
        for service in release.list("services") {
            let selector = service["spec"]["selector"].as_object().unwrap();
            let selected = workloads.iter().find(|workload| {
                let labels = &workload["spec"]["template"]["metadata"]["labels"];
                selector.iter().all(|(key, value)| labels[key] == *value)
            });
            let (workload, port) = (selected.unwrap(), &service["spec"]["ports"][0]);
            let container = &workload["spec"]["template"]["spec"]["containers"][0];
            let local = pods.port(name(workload), port_number(container, &port["targetPort"]));
            let address = format!("{}.{NAMESPACE}.svc:{}", name(&service), port["port"]);
            pods.services.push((address, format!("{LOOPBACK}:{local}")));
        }
        pods
    }

    pub(super) fn port(&mut self, workload: &str, port: u16) -> u16 {
        let entry = self.ports.entry((workload.into(), port));
        *entry.or_insert_with(|| {
            let free = TcpListener::bind((LOOPBACK, 0)).unwrap();
            let port = free.local_addr().unwrap().port();
            self.held.push(free);
            port
        })
    }

    /// Where a workload finds one of its own paths.
    pub(super) fn path(&self, workload: &str, path: &str) -> PathBuf {
        (self.home.path().join(workload)).join(path.trim_start_matches('/'))
    }

    fn rewrite(&mut self, workload: &str, original: &str) -> String {
        let etc = self.path(workload, "/etc/sluice");
        let mut text = original.replace("/etc/sluice", etc.to_str().unwrap());
        for (address, local) in &self.services {
            text = text.replace(address, local);
        }
        for own in ["0.0.0.0:", "$(POD_IP):"] {
            while let Some((before, after)) = text.split_once(own) {
                let rest = after.trim_start_matches(|c: char| c.is_ascii_digit());
                let port = self.port(workload, after[..after.len() - rest.len()].parse().unwrap());
                text = format!("{before}{LOOPBACK}:{port}{rest}");
            }
        }
        text.replace("$(POD_IP)", LOOPBACK)
    }

    /// Fills a pod's volumes, and returns its container's variables.
    pub(super) fn prepare(&mut self, workload: &str, pod: &Value) -> Vec<(String, String)> {
        fs::create_dir_all(self.path(workload, "")).unwrap();
        let container = &pod["containers"][0];
        for volume in each(&pod["volumes"]) {
            let files = if let Some(secret) = volume["secret"]["secretName"].as_str() {
                self.secrets[secret].clone()
            } else if let Some(wanted) = volume["configMap"]["name"].as_str() {
                let found = self.config_maps.iter().find(|it| name(it) == wanted);
                serde_json::from_value(found.unwrap()["data"].clone()).unwrap()
            } else {
                continue;
            };
            let mount = each(&container["volumeMounts"]).find(|it| it["name"] == volume["name"]);
            let mount = mount.unwrap();
            assert!(mount["subPath"].is_null(), "a kubelet would not update it");
            let directory = self.path(workload, text(&mount["mountPath"]));
            fs::create_dir_all(&directory).unwrap();
            for (file, content) in files {
                fs::write(directory.join(file), self.rewrite(workload, &content)).unwrap();
            }
        }
        let variables = each(&container["env"]).map(|variable| {
            let source = &variable["valueFrom"];
            let value = if let Some(key) = source.get("secretKeyRef") {
                self.secrets[text(&key["name"])][text(&key["key"])].clone()
            } else if source["fieldRef"]["fieldPath"] == "status.podIP" {
                LOOPBACK.to_owned()
            } else {
                text(&variable["value"]).to_owned()
            };
            let value = self.rewrite(workload, &value);
            (text(&variable["name"]).to_owned(), value)
        });
        variables.collect()
    }

    /// A container's command, and its account's kubeconfig if the pod would have a token.
    pub(super) fn command(&mut self, workload: &str, pod: &Value) -> (Command, Option<PathBuf>) {
        let mut command = tethered(SLUICE);
        command.env_clear().envs(self.prepare(workload, pod));
        for argument in each(&pod["containers"][0]["args"]) {
            command.arg(self.rewrite(workload, text(argument)));
        }
        let kubeconfig = (pod["automountServiceAccountToken"] == true).then(|| {
            let account = text(&pod["serviceAccountName"]);
            let token = self.release.kubectl(&["create", "token", account]);
            let admin = fs::read_to_string(self.release.stack.var("KUBECONFIG")).unwrap();
            let mut config: Value = serde_saphyr::from_str(&admin).unwrap();
            config["users"][0]["user"] = json!({ "token": token.trim() });
            let path = self.path(workload, "kubeconfig");
            fs::write(&path, config.to_string()).unwrap();
            path
        });
        (command, kubeconfig)
    }

    /// Starts one replica of each.
    pub(super) fn start(&mut self, deployments: &[Value]) {
        let mut commands = Vec::new();
        for deployment in deployments {
            let (workload, pod) = (name(deployment), &deployment["spec"]["template"]["spec"]);
            let (mut command, kubeconfig) = self.command(workload, pod);
            if let Some(path) = kubeconfig {
                let service = text(&pod["containers"][0]["name"]);
                command.arg(format!("--set={service}.kubeconfig={}", path.display()));
            }
            command.stderr(File::create(self.path(workload, "log")).unwrap());
            commands.push((workload.to_owned(), command));
        }
        self.held.clear();
        for (workload, mut command) in commands {
            self.children.push((workload, command.spawn().unwrap()));
        }
    }

    pub(super) fn log(&self, workload: &str) -> String {
        fs::read_to_string(self.path(workload, "log")).unwrap_or_default()
    }
}

impl Drop for Pods<'_> {
    fn drop(&mut self) {
        for (workload, mut child) in std::mem::take(&mut self.children) {
            let _ = child.kill();
            let _ = child.wait();
            if thread::panicking() {
                eprintln!("--- {workload}\n{}", self.log(&workload));
            }
        }
    }
}
