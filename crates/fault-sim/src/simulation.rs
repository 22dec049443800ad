//! One simulated cluster, and what a story can do to it and see of it.

use std::{fmt, sync::Arc, time::Duration};

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Namespace, Node, Pod},
};
use kube::api::{DeleteParams, DynamicObject};
use serde_json::Value;
use sluice_model::{JobId, JobSpec, Time};
use sluice_model_store::{JobRow, ModelStore};
use sluice_proto::internal::{Identity, PrepareRequest};
use tokio::{sync::oneshot, time::sleep};
use tracing_subscriber::{
    EnvFilter,
    fmt::{format::Writer, time::FormatTime},
};

use crate::{
    Link, Policy, Service, Submission, Trouble, Victim,
    clock::Clock,
    dice::Dice,
    drafts,
    kubernetes::{Key, Kubernetes},
    network::Network,
    process::take_panics,
    services::Services,
};

const USER: &str = "user";
/// How much virtual time [`Simulation::until`] allows, and how often it looks.
const PATIENCE: Duration = Duration::from_mins(20);
const POLL: Duration = Duration::from_millis(100);

/// Each service's section of the configuration. Null stands for the defaults.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub controller: Value,
    pub queue: Value,
    pub matcher: Value,
    /// One message in this many takes up to 400 ms. Without it, each takes less than 4 ms.
    pub slow_odds: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It starts again when the fault ends.
    Kill(Service, Victim),
    Freeze(Service, Victim),
    Network(Link, Trouble),
    /// Controllers miss what happens meanwhile, and can learn of it only by listing again.
    ExpireWatches,
    Admission(Policy),
}

pub struct Simulation {
    pub(crate) clock: Clock,
    pub(crate) dice: Dice,
    pub(crate) kubernetes: Kubernetes,
    network: Network,
    services: Services,
    store: ModelStore,
}

/// Runs a story on a cluster that has a managed namespace and no node.
///
/// # Panics
///
/// If any of Sluice's code did.
pub fn simulate<T>(seed: u64, settings: &Settings, story: impl AsyncFnOnce(&Simulation) -> T) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build();
    let outcome = runtime
        .expect("a runtime with no I/O needs nothing of the system")
        .block_on(async {
            let (clock, dice) = (Clock::start(), Dice::new(seed));
            let _log = EnvFilter::try_from_env("SIM_LOG").map(|filter| {
                let log = tracing_subscriber::fmt()
                    .with_env_filter(filter)
                    .with_timer(clock);
                tracing::subscriber::set_default(log.with_ansi(false).with_test_writer().finish())
            });
            let network = Network::new(dice.clone(), settings.slow_odds);
            let kubernetes = Kubernetes::start(clock, dice.clone(), network.clone());
            let store = ModelStore::new(Arc::new(move || clock.wall()));
            let services = Services::start(
                clock,
                dice.clone(),
                network.clone(),
                kubernetes.clone(),
                store.clone(),
                settings,
            );
            let simulation = Simulation {
                clock,
                dice,
                kubernetes,
                network,
                services,
                store,
            };
            simulation.create(&drafts::namespace());
            story(&simulation).await
        });
    assert_eq!(take_panics(), [""; 0], "a task of seed {seed} panicked");
    outcome
}

impl FormatTime for Clock {
    fn format_time(&self, line: &mut Writer<'_>) -> fmt::Result {
        write!(line, "{:.3}", self.timestamp())
    }
}

/// Runs `$body` with `$kind` as the type of the manifest's kind.
macro_rules! with_kind {
    ($manifest:expr, $kind:ident => $body:expr) => {
        match $manifest["kind"].as_str() {
            Some("Pod") => {
                type $kind = Pod;
                $body.map(drop)
            }
            Some("Job") => {
                type $kind = Job;
                $body.map(drop)
            }
            Some("Node") => {
                type $kind = Node;
                $body.map(drop)
            }
            Some("Namespace") => {
                type $kind = Namespace;
                $body.map(drop)
            }
            _ => {
                type $kind = DynamicObject;
                $body.map(drop)
            }
        }
    };
}

fn key(manifest: &Value) -> Key {
    let field = |name| {
        manifest["metadata"][name]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    };
    (field("namespace"), field("name"))
}

/// A story's own steps panic if they are refused, as a test's do.
impl Simulation {
    pub fn create(&self, manifest: &Value) {
        let created = with_kind!(manifest, K => {
            let object: K = serde_json::from_value(manifest.clone()).expect("a manifest of its kind");
            self.kubernetes.create(USER, object)
        });
        created.expect("the object is admitted");
    }

    /// Applies a merge patch to the object that has this manifest's kind and name.
    pub fn patch(&self, manifest: &Value, patch: &Value) {
        let patched =
            with_kind!(manifest, K => self.kubernetes.patch::<K>(USER, &key(manifest), patch));
        patched.expect("the patch is admitted");
    }

    pub fn delete(&self, manifest: &Value) {
        let (api, params) = (&self.kubernetes.api, DeleteParams::default());
        with_kind!(manifest, K => api.delete::<K>(&key(manifest), &params))
            .expect("the object exists");
    }

    /// Submits as a careful caller of the gRPC API does: again and again, until it is taken.
    pub async fn submit(&self, submission: &Submission) -> JobId {
        let (namespace, name) = key(submission.object());
        let request = PrepareRequest {
            namespace: namespace.clone(),
            name: name.clone(),
            manifest: Some(submission.manifest()),
            ..PrepareRequest::default()
        };
        let spec = loop {
            if let Some(spec) = self.prepare(request.clone()).await
                && self.network.cross(Link::Store).await.is_ok()
            {
                break spec;
            }
            assert!(
                self.clock.elapsed() < PATIENCE * 2,
                "{name} is never accepted"
            );
            sleep(POLL * 3).await;
        };
        self.store.submit(sluice_model_store::Submission {
            clusters: vec!["home".into()],
            kind: submission.kind(),
            namespace: namespace.into(),
            name,
            spec,
            manifest: submission.manifest(),
            submitter: Identity {
                name: USER.into(),
                ..Identity::default()
            },
            secret: "secret".into(),
        })
    }

    async fn prepare(&self, request: PrepareRequest) -> Option<JobSpec> {
        let ((process, preparer), (reply, answer)) = (self.services.preparer(), oneshot::channel());
        process.spawn(async move { drop(reply.send(preparer.decide(request).await)) });
        answer.await.ok()?.ok()?.spec?.try_into().ok()
    }

    /// Returns once the fault is over.
    pub async fn strike(&self, fault: Fault, lasts: Duration) {
        match fault {
            Fault::Kill(service, victim) => self.services.kill(service, victim, lasts).await,
            Fault::Freeze(service, victim) => self.services.freeze(service, victim, lasts).await,
            Fault::Network(link, trouble) => self.network.trouble(link, trouble, lasts).await,
            Fault::Admission(policy) => self.kubernetes.enforce(policy, lasts).await,
            Fault::ExpireWatches => {
                self.network
                    .trouble(Link::ApiServer, Trouble::Cut, lasts)
                    .await;
                self.kubernetes.api.compact();
            }
        }
    }

    /// Waits until `find` finds something, and panics if twenty virtual minutes pass first.
    pub async fn until<T>(&self, what: &str, find: impl Fn() -> Option<T>) -> T {
        let deadline = self.clock.elapsed() + PATIENCE;
        loop {
            if let Some(found) = find() {
                return found;
            }
            assert!(
                self.clock.elapsed() < deadline,
                "waited in vain for {what}: {:#?}",
                self.store.jobs()
            );
            sleep(POLL).await;
        }
    }

    /// What the services' clocks show.
    pub fn now(&self) -> Time {
        self.clock.wall()
    }

    /// The database, which also takes operators' controls.
    pub fn store(&self) -> &ModelStore {
        &self.store
    }

    /// The row of the newest job of this name.
    pub fn row(&self, name: &str) -> Option<JobRow> {
        self.store
            .jobs()
            .into_iter()
            .rfind(|it| *it.record.name == *name)
    }

    pub fn pods(&self) -> Vec<Arc<Pod>> {
        self.kubernetes.api.list(|_| true)
    }

    pub fn jobs(&self) -> Vec<Arc<Job>> {
        self.kubernetes.api.list(|_| true)
    }
}
