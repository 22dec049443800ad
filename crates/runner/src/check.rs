//! What can be refused without looking at a compute node.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use sluice_proto::internal::{
    PodAction, PodContainer, PodMount, PodVolume, ResolvedPod, env_entry::Value, pod_action::Kind,
    pod_volume::Source,
};

use crate::{
    Settings,
    names::{is_variable, is_word, stays_inside, under},
    reference::Reference,
    script::READ_ONLY,
};

/// Why a pod cannot run: every problem, each with its field. Retrying does not help.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("; "))]
pub struct Refusal(Vec<String>);

/// Checks a pod's form, and its images and host paths against the allow-lists. Symbolic links are
/// checked later, on the compute node.
pub fn check(pod: &ResolvedPod, settings: &Settings) -> Result<(), Refusal> {
    let mut checker = Checker {
        pod,
        settings,
        problems: Vec::new(),
    };
    checker.names();
    pod.volumes.iter().for_each(|volume| checker.volume(volume));
    for container in pod.init_containers.iter().chain(&pod.containers) {
        checker.container(container);
    }
    if checker.problems.is_empty() {
        Ok(())
    } else {
        Err(Refusal(checker.problems))
    }
}

struct Checker<'a> {
    pod: &'a ResolvedPod,
    settings: &'a Settings,
    problems: Vec<String>,
}

impl Checker<'_> {
    fn require(&mut self, holds: bool, field: &str, rule: &str) {
        if !holds {
            self.problems.push(format!("{field} {rule}"));
        }
    }

    fn word(&mut self, field: &str, text: &str) {
        let rule = "must be 1 to 253 letters, digits, dots, dashes or underscores";
        self.require(is_word(text), &format!("{field} {text:?}"), rule);
    }

    fn names(&mut self) {
        let pod = self.pod;
        self.word("uid", &pod.uid);
        self.word("namespace", &pod.namespace);
        self.word("name", &pod.name);
        for (field, text) in [
            ("hostname", &pod.hostname),
            ("workload uid", &pod.workload_uid),
        ] {
            if !text.is_empty() {
                self.word(field, text);
            }
        }
        pod.aliases
            .iter()
            .for_each(|alias| self.word("alias", alias));
        self.require(
            !pod.containers.is_empty(),
            "containers",
            "must not be empty",
        );
        let containers = pod.init_containers.iter().chain(&pod.containers);
        let containers = containers.map(|container| ("container", &container.name));
        let volumes = pod.volumes.iter().map(|volume| ("volume", &volume.name));
        let mut seen = HashSet::new();
        for (kind, name) in containers.chain(volumes) {
            self.word(kind, name);
            self.require(
                seen.insert((kind, name)),
                &format!("{kind} {name:?}"),
                "appears twice",
            );
        }
    }

    fn volume(&mut self, volume: &PodVolume) {
        let field = format!("volume {:?}:", volume.name);
        match &volume.source {
            None => self.require(false, &field, "its kind is not supported on Slurm"),
            Some(Source::Empty(_)) => {}
            Some(Source::Files(source)) => {
                for file in &source.files {
                    let path = Path::new(&file.path);
                    let inside = stays_inside(path) && path.file_name().is_some();
                    self.require(inside, &format!("{field} path {path:?}"), RELATIVE);
                }
            }
            Some(Source::Host(host)) => {
                let field = format!("{field} host path");
                self.allowed(&field, &host.path, &self.settings.host_paths, "host_paths");
            }
        }
    }

    fn allowed(&mut self, field: &str, path: &str, roots: &[PathBuf], key: &str) {
        let rule =
            format!("is not under a directory that the administrator allows ({key}: {roots:?})");
        let allowed = under(Path::new(path), roots).is_some();
        self.require(allowed, &format!("{field} {path:?}"), &rule);
    }

    fn container(&mut self, container: &PodContainer) {
        let at = |field: &str| format!("container {:?}: {field}", container.name);
        let image = &container.image;
        if image.starts_with('/') {
            self.allowed(
                &at("image"),
                image,
                &self.settings.image_paths,
                "image_paths",
            );
        } else {
            let rule = "must be a registry reference or the absolute path of a SIF file";
            self.require(
                Reference::parse(image).is_some(),
                &at(&format!("image {image:?}")),
                rule,
            );
        }
        let mut words = container.command.iter().chain(&container.args);
        self.require(
            !words.any(|word| word.contains('\0')),
            &at("command and args"),
            NO_NUL,
        );
        let plain = !container.working_dir.contains(char::is_control);
        self.require(
            plain,
            &at("workingDir"),
            "must not contain control characters",
        );
        for entry in &container.env {
            let field = at(&format!("env {:?}", entry.name));
            let rule = "must be named in printable ASCII, without \"=\"";
            self.require(is_variable(&entry.name), &field, rule);
            let settable = !READ_ONLY.contains(&entry.name.as_str());
            self.require(settable, &field, "cannot be set under Apptainer: rename it");
            let has_nul = match &entry.value {
                Some(Value::Literal(bytes)) => bytes.contains(&0),
                Some(Value::Expandable(text)) => text.contains('\0'),
                Some(Value::Address(_)) | None => false,
            };
            self.require(!has_nul, &field, NO_NUL);
        }
        let probes = [
            ("startupProbe", &container.startup_probe),
            ("readinessProbe", &container.readiness_probe),
            ("livenessProbe", &container.liveness_probe),
        ];
        for (name, probe) in probes {
            if let Some(probe) = probe {
                self.action(&at(name), &probe.action.clone().unwrap_or_default());
            }
        }
        for (name, hook) in [
            ("postStart", &container.post_start),
            ("preStop", &container.pre_stop),
        ] {
            if let Some(hook) = hook {
                self.action(&at(name), hook);
            }
        }
        let root = container.run_as_non_root && container.run_as_user == Some(0);
        self.require(!root, &at("runAsUser 0"), "contradicts runAsNonRoot");
        let mut seen = HashSet::new();
        for mount in &container.mounts {
            let field = at(&format!("mountPath {:?}", mount.mount_path));
            self.require(
                seen.insert(Path::new(&mount.mount_path)),
                &field,
                "appears twice",
            );
            self.mount(&field, mount);
        }
    }

    fn action(&mut self, field: &str, action: &PodAction) {
        let port = match &action.kind {
            None => return self.require(false, field, "must have an action"),
            Some(Kind::SleepSeconds(_)) => return,
            Some(Kind::Exec(exec)) => {
                self.require(!exec.command.is_empty(), field, "must have a command");
                return self.require(
                    !exec.command.iter().any(|word| word.contains('\0')),
                    field,
                    NO_NUL,
                );
            }
            Some(Kind::Http(request)) => {
                let mut texts = request
                    .headers
                    .iter()
                    .flat_map(|header| [&header.name, &header.value]);
                let plain = !texts.any(|text| text.contains(['\r', '\n', '\0']));
                self.require(plain, field, "must have headers of one line each");
                request.target.as_ref().map_or(0, |target| target.port)
            }
            Some(Kind::Tcp(target)) => target.port,
            Some(Kind::Grpc(call)) => call.port,
        };
        self.require(
            (1..=65535).contains(&port),
            field,
            "must have a port from 1 to 65535",
        );
    }

    fn mount(&mut self, field: &str, mount: &PodMount) {
        let known = self
            .pod
            .volumes
            .iter()
            .any(|volume| volume.name == mount.volume);
        self.require(
            known,
            field,
            &format!("names the unknown volume {:?}", mount.volume),
        );
        let path = Path::new(mount.mount_path.trim_start_matches('/'));
        let plain = stays_inside(path) && path.file_name().is_some();
        let plain = plain && !mount.mount_path.contains(char::is_control);
        self.require(
            plain,
            field,
            "must be below /, without \"..\" or control characters",
        );
        let reserved = [".singularity.d", ".sluice"]
            .iter()
            .any(|own| path.starts_with(own));
        self.require(!reserved, field, "is reserved");
        for (name, part) in [
            ("subPath", &mount.sub_path),
            ("subPathExpr", &mount.sub_path_expr),
        ] {
            self.require(
                stays_inside(Path::new(part)),
                &format!("{field}: {name}"),
                RELATIVE,
            );
        }
    }
}

const RELATIVE: &str = "must be relative, without \"..\"";
const NO_NUL: &str = "must not contain a NUL byte";

#[cfg(test)]
mod tests {
    use sluice_proto::internal::{EnvEntry, HostVolume};

    use super::*;

    #[test]
    fn every_problem_is_named_and_no_value_is_shown() {
        let host = HostVolume {
            path: "/etc".into(),
            r#type: 0,
        };
        let pod = ResolvedPod {
            uid: "../u".into(),
            volumes: vec![PodVolume {
                name: "v".into(),
                source: Some(Source::Host(host)),
            }],
            containers: vec![PodContainer {
                image: "/a.sif".into(),
                pre_stop: Some(PodAction {
                    kind: Some(Kind::Tcp(Default::default())),
                }),
                env: vec![EnvEntry {
                    name: "K".into(),
                    value: Some(Value::Literal(b"hush\0".into())),
                }],
                mounts: vec![PodMount {
                    sub_path: "a/../..".into(),
                    ..Default::default()
                }],
                ..Default::default()
            }],
            ..Default::default()
        };
        let refusal = check(&pod, &Settings::default()).unwrap_err().to_string();
        for part in [
            "uid \"../u\"",
            "host_paths",
            "image_paths",
            "env \"K\"",
            "subPath must",
            "unknown volume",
            "preStop must have a port",
        ] {
            assert!(refusal.contains(part), "{part} in {refusal}");
        }
        assert!(!refusal.contains("hush") && !format!("{pod:?}").contains("104, 117"));
    }
}
