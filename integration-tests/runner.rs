//! `sluice run-pod` on the real Apptainer, without Slurm or a cluster.

mod containers;
mod images;
mod lifecycle;
mod probes;
mod storage;
mod volumes;

use std::{
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command},
};

use sluice_proto::{
    internal::*,
    internal::{container_report::State, env_entry::Value, pod_volume::Source},
};
use sluice_runner::{Settings, Store};
use tempfile::TempDir;

use crate::harness::{
    Output, SLUICE,
    images::{apptainer, busybox_sif},
    until,
};

const NOBODY: u32 = 65534;

/// A compute node: a store, and the directory `allowed` for images and host paths.
struct Node {
    directory: TempDir,
    store: Store,
    settings: Settings,
    allowed: PathBuf,
    sif: String,
    /// Whom tasks run as, if not the tests' own user.
    user: Option<u32>,
}

/// A `sluice run-pod`, killed when dropped.
struct Task(Child);

impl Drop for Task {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Task {
    async fn succeeds(&mut self) -> bool {
        until("the task ends", async || self.0.try_wait().unwrap())
            .await
            .success()
    }
}

impl Node {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let allowed = directory.path().join("allowed");
        fs::create_dir(&allowed).unwrap();
        Self {
            store: Store::open(&directory.path().join("store")).unwrap(),
            settings: Settings {
                apptainer: apptainer().into(),
                image_paths: vec![allowed.clone()],
                host_paths: vec![allowed.clone()],
                address: Some([127, 0, 0, 1].into()),
                ..Settings::default()
            },
            sif: busybox_sif(&allowed).display().to_string(),
            user: None,
            allowed,
            directory,
        }
    }

    /// Under root, a node whose tasks run as `nobody`, if that user can reach the programs.
    fn unprivileged() -> Self {
        let runs = |program: &Path| {
            Command::new(program)
                .arg("--version")
                .uid(NOBODY)
                .gid(NOBODY)
                .output()
                .is_ok()
        };
        let user = (runs(apptainer()) && runs(Path::new(SLUICE))).then_some(NOBODY);
        Self {
            user,
            ..Self::new()
        }
    }

    fn shell(&self, name: &str, script: &str) -> PodContainer {
        PodContainer {
            name: name.into(),
            image: self.sif.clone(),
            command: words(&["sh", "-c", &script.replace('$', "$$")]),
            ..Default::default()
        }
    }

    fn write(&self, pods: &[ResolvedPod]) -> PathBuf {
        let launch = self
            .store
            .write_launch(&pods[0].uid, pods, &self.settings)
            .unwrap();
        if let Some(user) = self.user {
            let mut chown = Command::new("chown");
            Output::of(
                chown
                    .args(["-R", &format!("{user}:{user}")])
                    .arg(self.directory.path()),
            )
            .ok();
        }
        launch
    }

    fn task(&self, launch: &Path, rank: usize) -> Task {
        self.task_under(Command::new(SLUICE), launch, rank)
    }

    /// `command` ends with the program.
    fn task_under(&self, mut command: Command, launch: &Path, rank: usize) -> Task {
        command
            .arg("run-pod")
            .arg(launch)
            .env("TMPDIR", self.directory.path())
            .env("SLURM_PROCID", rank.to_string());
        command.envs([
            ("SLURM_JWT", "leak"),
            ("APPTAINERENV_A", "leak"),
            ("CUDA_VISIBLE_DEVICES", "2,3"),
        ]);
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        Task(command.spawn().unwrap())
    }

    fn start(&self, pod: &ResolvedPod) -> Task {
        self.task(&self.write(std::slice::from_ref(pod)), 0)
    }

    async fn run(&self, pod: &ResolvedPod) -> PodState {
        let succeeded = self.start(pod).succeeds().await;
        let state = self.state(&pod.uid);
        assert_eq!(succeeded, state.phase() == PodStatePhase::Succeeded);
        state
    }

    /// The log of the first container of a pod that must succeed.
    async fn output(&self, pod: &ResolvedPod) -> String {
        let state = self.run(pod).await;
        let log = self.log(&pod.uid, &pod.containers[0].name);
        assert_eq!(state.phase(), PodStatePhase::Succeeded, "{state:#?}\n{log}");
        log
    }

    fn state(&self, uid: &str) -> PodState {
        self.store.state(uid).unwrap().unwrap_or_default()
    }

    fn log(&self, uid: &str, container: &str) -> String {
        fs::read_to_string(self.store.log_path(uid, container).unwrap()).unwrap_or_default()
    }

    async fn until_logged(&self, uid: &str, container: &str, text: &str) {
        until(text, async || self.log(uid, container).contains(text)).await;
    }
}

fn pod(name: &str, containers: impl Into<Vec<PodContainer>>) -> ResolvedPod {
    ResolvedPod {
        uid: name.into(),
        name: name.into(),
        namespace: "team".into(),
        grace_period_seconds: 60,
        containers: containers.into(),
        ..Default::default()
    }
}

fn words(words: &[&str]) -> Vec<String> {
    words.iter().map(|word| (*word).to_owned()).collect()
}

fn literal(name: &str, value: impl Into<Vec<u8>>) -> EnvEntry {
    EnvEntry {
        name: name.into(),
        value: Some(Value::Literal(value.into())),
    }
}

fn exec(script: &str) -> Option<PodAction> {
    let command = words(&["sh", "-c", script]);
    Some(PodAction {
        kind: Some(pod_action::Kind::Exec(ExecAction { command })),
    })
}

fn volume(name: &str, source: Source) -> PodVolume {
    PodVolume {
        name: name.into(),
        source: Some(source),
    }
}

fn host(name: &str, path: &Path, kind: HostPathType) -> PodVolume {
    volume(
        name,
        Source::Host(HostVolume {
            path: path.display().to_string(),
            r#type: kind.into(),
        }),
    )
}

fn mount(volume: &str, at: &str, sub_path: &str) -> PodMount {
    PodMount {
        volume: volume.into(),
        mount_path: at.into(),
        sub_path: sub_path.into(),
        ..Default::default()
    }
}

#[track_caller]
fn end(report: &ContainerReport) -> (i32, TerminatedReason) {
    match &report.state {
        Some(State::Terminated(end)) => (end.exit_code, end.reason()),
        _ => panic!("it has not ended: {report:?}"),
    }
}

#[track_caller]
fn assert_failed(state: &PodState, reason: PodStateReason, text: &str) {
    assert_eq!(
        (state.phase(), state.reason()),
        (PodStatePhase::Failed, reason),
        "{state:#?}"
    );
    assert!(state.message.contains(text), "{state:#?}");
}
