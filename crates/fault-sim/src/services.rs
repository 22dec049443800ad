//! Two replicas of each of Sluice's services. Each runs the real code, in a small shell that takes
//! the place of gRPC and of Kubernetes' watches.

mod controller;
mod matcher;
mod queue;
mod watches;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::de::DeserializeOwned;
use serde_json::Value;
use sluice_controller::Preparer;
use sluice_model_store::ModelStore;
use tokio::time::sleep;

use crate::{
    Settings, clock::Clock, dice::Dice, kubernetes::Kubernetes, network::Network, process::Process,
    shared::Shared,
};

const REPLICAS: u32 = 2;
/// How long a process may miss pings before its peers hang up.
const PING_PATIENCE: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Service {
    Controller,
    Queue,
    Matcher,
}

/// Which replica a fault strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Victim {
    /// The one that took on work last.
    Leader,
    Standby,
}

/// What every process can reach.
#[derive(Clone)]
pub(crate) struct Services {
    clock: Clock,
    dice: Dice,
    network: Network,
    kubernetes: Kubernetes,
    store: ModelStore,
    configs: Arc<Configs>,
    notifications: queue::Notifications,
    replicas: Shared<Replicas>,
}

struct Configs {
    controller: sluice_controller::Config,
    queue: Arc<sluice_queue::Config>,
    matcher: sluice_matcher::Config,
}

#[derive(Default)]
struct Replicas {
    processes: BTreeMap<(Service, u32), Process>,
    leaders: BTreeMap<Service, u32>,
    preparers: BTreeMap<u32, Arc<Preparer>>,
}

fn config<T: DeserializeOwned + Default>(section: &Value) -> T {
    let read: Option<T> = serde_json::from_value(section.clone()).expect("the settings are valid");
    read.unwrap_or_default()
}

impl Services {
    pub(crate) fn start(
        clock: Clock,
        dice: Dice,
        network: Network,
        kubernetes: Kubernetes,
        store: ModelStore,
        settings: &Settings,
    ) -> Self {
        let this = Self {
            notifications: queue::Notifications::relay(&store, network.clone()),
            configs: Arc::new(Configs {
                controller: config(&settings.controller),
                queue: Arc::new(config(&settings.queue)),
                matcher: config(&settings.matcher),
            }),
            replicas: Shared::default(),
            clock,
            dice,
            network,
            kubernetes,
            store,
        };
        for service in [Service::Matcher, Service::Queue, Service::Controller] {
            (0..REPLICAS).for_each(|replica| this.restart(service, replica));
        }
        this
    }

    fn restart(&self, service: Service, replica: u32) {
        let process = Process::new(tracing::info_span!(parent: None, "process", ?service, replica));
        let old = (self.replicas.lock().processes).insert((service, replica), process.clone());
        old.inspect(Process::kill);
        match service {
            Service::Controller => controller::start(self, &process, replica),
            Service::Matcher => matcher::start(self, &process, replica),
            // It only answers controllers.
            Service::Queue => {}
        }
    }

    fn process(&self, service: Service, replica: u32) -> Process {
        self.replicas.lock().processes[&(service, replica)].clone()
    }

    /// The replica to which a Kubernetes Service would send a connection.
    fn any_replica(&self) -> u32 {
        self.dice.number(0..REPLICAS)
    }

    fn note_leader(&self, service: Service, replica: u32) {
        self.replicas.lock().leaders.insert(service, replica);
    }

    fn replica(&self, service: Service, victim: Victim) -> u32 {
        let leader = self.replicas.lock().leaders.get(&service).copied();
        (leader.unwrap_or(0) + u32::from(victim == Victim::Standby)) % REPLICAS
    }

    pub(crate) async fn kill(&self, service: Service, victim: Victim, lasts: Duration) {
        let replica = self.replica(service, victim);
        self.process(service, replica).kill();
        sleep(lasts).await;
        self.restart(service, replica);
    }

    pub(crate) async fn freeze(&self, service: Service, victim: Victim, lasts: Duration) {
        let process = self.process(service, self.replica(service, victim));
        process.freeze();
        sleep(lasts.min(PING_PATIENCE)).await;
        if lasts > PING_PATIENCE {
            process.disconnect();
            sleep(lasts - PING_PATIENCE).await;
        }
        process.thaw();
    }

    /// A controller that can try a submitted manifest, with its process.
    pub(crate) fn preparer(&self) -> (Process, Arc<Preparer>) {
        let replica = self.replica(Service::Controller, Victim::Leader);
        let preparer = self.replicas.lock().preparers[&replica].clone();
        (self.process(Service::Controller, replica), preparer)
    }
}
