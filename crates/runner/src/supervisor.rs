//! Runs one pod from start to end.

use std::{
    collections::HashMap,
    env,
    fs::{self, File},
    net::IpAddr,
    path::Path,
    rc::Rc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, ensure};
use prost::Message;
use sluice_proto::internal::{
    PodContainer, PodStateReason as Reason, ResolvedPod, RestartPolicy, WaitingReason,
};
use tokio::{
    sync::watch,
    task::{JoinHandle, LocalSet, spawn_local},
    time::{Instant, sleep},
};

use crate::{
    blueprint::{Blueprint, Surroundings, hostname},
    check,
    container::{Container, Halt},
    files::remove_tree,
    hosts::Hosts,
    images::Cache,
    local::{self, Local},
    node::{self, Tools},
    status::{Cause, Status, waiting},
    stop::{Requests, Stop},
    store::{LAUNCH_FILE, Launch, PodDir},
    volumes::{self, InMemory},
};

const HOSTS_REFRESH: Duration = Duration::from_secs(1);
const PEER_POLL: Duration = Duration::from_millis(20);
/// What sidecars get when the main containers used up the grace period, as with a kubelet.
const SIDECAR_GRACE: Duration = Duration::from_secs(2);

/// Supervises this task's pod of the launch in `directory`. Fails unless the pod succeeds.
///
/// Each container starts as `run-pod --container DIR` of the current program, which must then
/// call [`enter_container`](crate::enter_container). A probe's or a hook's command starts as its
/// `join-container`, which must call [`join_container`](crate::join_container).
pub fn run_pod(directory: &Path) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    LocalSet::new().block_on(&runtime, async {
        let requests = Requests::listen()?;
        let supervisor = Supervisor::claim(directory)?;
        let succeeded = supervisor.run(requests).await?;
        ensure!(succeeded, "pod {} failed", supervisor.pod.name);
        Ok(())
    })
}

struct Supervisor {
    launch: Launch,
    launched_at: SystemTime,
    rank: usize,
    pod: ResolvedPod,
    home: PodDir,
    address: IpAddr,
    status: Rc<Status>,
    stop: Rc<Stop>,
}

struct Started {
    running: watch::Receiver<bool>,
    /// Whether it succeeded.
    ended: JoinHandle<bool>,
}

impl Supervisor {
    fn claim(directory: &Path) -> anyhow::Result<Self> {
        let file = directory.join(LAUNCH_FILE);
        let launch: Launch = serde_json::from_slice(
            &fs::read(&file).with_context(|| format!("cannot read {file:?}"))?,
        )?;
        let rank = match env::var("SLURM_PROCID") {
            Err(_) if launch.members.len() == 1 => 0,
            rank => rank
                .ok()
                .and_then(|rank| rank.parse().ok())
                .context("SLURM_PROCID is not a number: start this with srun")?,
        };
        let member = launch
            .members
            .get(rank)
            .with_context(|| format!("the launch has no pod for task {rank}"))?;
        let home = launch.store.pod(&member.uid)?;
        File::create_new(home.claimed()).with_context(|| {
            format!(
                "pod {} has been started before, or was removed",
                member.name
            )
        })?;
        let mut pod = ResolvedPod::decode(fs::read(home.spec())?.as_slice())?;
        pod.hostname = hostname(&pod);
        let address = node::address(&launch.settings);
        Ok(Self {
            launched_at: file.metadata()?.modified()?,
            status: Rc::new(Status::new(&pod, address, home.state())),
            stop: Rc::new(Stop::new(Duration::from_secs(
                pod.grace_period_seconds.into(),
            ))),
            launch,
            rank,
            pod,
            home,
            address,
        })
    }

    async fn run(&self, mut requests: Requests) -> anyhow::Result<bool> {
        self.status.save()?;
        let file = self.home.stop();
        // Outlives the last write of the state, which then need not wait for its removal.
        let mut local = Local::open();
        let work = async {
            let outcome = match &mut local {
                Ok(local) => self.work(local).await,
                Err(error) => Err(Cause::new(
                    Reason::SupervisorFailed,
                    format!("{error:#}. {}", local::FIX),
                )),
            };
            if let Err(cause) = outcome {
                self.stop.begin(cause, None);
            }
            // Slurm signals containers directly too: let the supervisor's own signal arrive.
            tokio::task::yield_now().await;
        };
        tokio::select! {
            biased;
            never = requests.forward(&file, &self.stop) => match never {},
            () = work => {}
        }
        let succeeded = self.status.finish(&self.pod, self.stop.cause())?;
        // The bridge scrubs too, for supervisors that are killed.
        let _ = remove_tree(&self.home.private());
        Ok(succeeded)
    }

    async fn work(&self, local: &mut Local) -> Result<(), Cause> {
        check(&self.pod, &self.launch.settings)
            .map_err(|refusal| Cause::new(Reason::ContainerConfigInvalid, refusal.to_string()))?;
        let addresses = self.launch.store.addresses(&self.home)?;
        let mut hosts = Hosts::publish(&self.pod, self.address, addresses, &self.home.hosts())?;
        let prepare = async {
            let blueprints = self.prepare(local).await?;
            self.await_members(&mut hosts).await?;
            Ok::<_, Cause>(blueprints)
        };
        let mut halt = self.stop.halt();
        let blueprints = tokio::select! {
            biased;
            _ = halt.wait_for(Option::is_some) => return Ok(()),
            blueprints = prepare => blueprints?,
        };
        let private = self.home.private();
        let _in_memory = InMemory::mount(&self.pod, &private)
            .map_err(|error| Cause::new(Reason::SupervisorFailed, format!("{error:#}")))?;
        let refresh = spawn_local(async move {
            loop {
                sleep(HOSTS_REFRESH).await;
                // Shared storage may hiccup; the next round makes up for it.
                let _ = hosts.refresh();
            }
        });
        let evict = async {
            self.stop
                .begin(volumes::overflow(&self.pod, &private).await, None);
            std::future::pending().await
        };
        tokio::select! {
            () = self.run_containers(blueprints) => {}
            () = evict => {}
        }
        refresh.abort();
        Ok(())
    }

    /// Everything that can be found wrong before any container runs.
    async fn prepare(&self, local: &mut Local) -> Result<Vec<Blueprint>, Cause> {
        let (pod, settings, private) = (&self.pod, &self.launch.settings, self.home.private());
        let tools = &Tools::find(&settings.apptainer)
            .map_err(|error| Cause::new(Reason::SupervisorFailed, error.to_string()))?;
        let mut around = Surroundings {
            pod,
            tools,
            members: &self.launch.members,
            rank: self.rank,
            address: self.address,
            volumes: HashMap::new(),
            scratch: private.join("scratch"),
            hosts: self.home.hosts(),
        };
        fs::create_dir_all(&around.scratch)?;
        for volume in &pod.volumes {
            let name = volume.name.as_str();
            let made = volumes::prepare(volume, &volumes::directory(&private, name), settings)
                .map_err(|error| {
                    Cause::new(Reason::VolumeFailed, format!("volume {name:?}: {error:#}"))
                })?;
            around.volumes.insert(name, made);
        }
        let cache = Cache {
            directory: self.launch.store.images(),
            private,
            launched_at: self.launched_at,
            settings,
            tools,
        };
        let mut blueprints = Vec::new();
        for spec in pod.init_containers.iter().chain(&pod.containers) {
            let image = cache.get(pod, spec).await.map_err(|error| {
                let error = error.context(format!("image {:?}", spec.image));
                self.blame(
                    spec,
                    Reason::ImagePullFailed,
                    WaitingReason::ErrImagePull,
                    &error,
                )
            })?;
            blueprints.push(around.blueprint(spec, &image, local).map_err(|error| {
                self.blame(
                    spec,
                    Reason::ContainerConfigInvalid,
                    WaitingReason::CreateContainerConfigError,
                    &error,
                )
            })?);
        }
        Ok(blueprints)
    }

    fn blame(
        &self,
        spec: &PodContainer,
        reason: Reason,
        shown: WaitingReason,
        error: &anyhow::Error,
    ) -> Cause {
        self.status.update(&spec.name, |report| {
            report.state = Some(waiting(shown, format!("{error:#}")))
        });
        Cause::new(reason, format!("container {:?}: {error:#}", spec.name))
    }

    async fn await_members(&self, hosts: &mut Hosts) -> Result<(), Cause> {
        let deadline =
            Instant::now() + Duration::from_secs(self.launch.settings.peer_wait_seconds.into());
        loop {
            hosts.refresh()?;
            let Some(absent) = self
                .launch
                .members
                .iter()
                .find(|member| !hosts.knows(&member.uid))
            else {
                return Ok(());
            };
            if Instant::now() >= deadline {
                self.status.warn(format!(
                    "started without the address of pod {}",
                    absent.name
                ));
                return Ok(());
            }
            sleep(PEER_POLL).await;
        }
    }

    async fn run_containers(&self, mut inits: Vec<Blueprint>) {
        let mains = inits.split_off(self.pod.init_containers.len());
        let mut sidecars = Vec::new();
        if self.initialize(inits, &mut sidecars).await {
            let start = |main| self.start(main, self.pod.restart_policy(), self.stop.halt());
            for main in mains.into_iter().map(start).collect::<Vec<_>>() {
                let _ = main.ended.await;
            }
        }
        let (done, mut halt) = (Instant::now(), self.stop.halt());
        for (own_halt, mut sidecar) in sidecars.into_iter().rev() {
            loop {
                let deadline = halt.borrow_and_update().unwrap_or(done + self.stop.grace);
                own_halt.send_replace(Some(deadline.max(done + SIDECAR_GRACE)));
                tokio::select! {
                    _ = &mut sidecar => break,
                    _ = halt.changed() => {}
                }
            }
        }
    }

    /// Returns whether the main containers may start.
    async fn initialize(
        &self,
        inits: Vec<Blueprint>,
        sidecars: &mut Vec<(watch::Sender<Option<Instant>>, JoinHandle<bool>)>,
    ) -> bool {
        let policy = match self.pod.restart_policy() {
            RestartPolicy::Always => RestartPolicy::OnFailure,
            other => other,
        };
        let mut halt = self.stop.halt();
        for init in inits {
            let ready = if init.spec.sidecar {
                let (own_halt, receiver) = watch::channel(None);
                let Started { mut running, ended } =
                    self.start(init, RestartPolicy::Always, receiver);
                sidecars.push((own_halt, ended));
                tokio::select! {
                    running = running.wait_for(|running| *running) => running.is_ok(),
                    _ = halt.wait_for(Option::is_some) => false,
                }
            } else {
                self.start(init, policy, halt.clone())
                    .ended
                    .await
                    .unwrap_or(false)
            };
            if !ready || halt.borrow().is_some() {
                return false;
            }
        }
        true
    }

    fn start(&self, blueprint: Blueprint, policy: RestartPolicy, halt: Halt) -> Started {
        let (started, running) = watch::channel(false);
        let name = blueprint.spec.name.clone();
        let directory = self.home.private().join("containers").join(&name);
        let container = Container {
            log: self.home.log(&name),
            blueprint,
            policy,
            directory,
            grace: self.stop.grace,
            started,
        };
        let (status, stop) = (self.status.clone(), self.stop.clone());
        let ended = spawn_local(async move {
            container
                .supervise(&status, halt)
                .await
                .unwrap_or_else(|cause| {
                    let state = waiting(
                        WaitingReason::CreateContainerConfigError,
                        cause.message.clone(),
                    );
                    status.update(&name, |report| report.state = Some(state));
                    stop.begin(cause, None);
                    false
                })
        });
        Started { running, ended }
    }
}
