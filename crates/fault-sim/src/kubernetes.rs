//! A model of Kubernetes: its API server, its Job controller and its kubelets.
//!
//! Sluice's real webhook admits what is created, and its real controller calls the API over `http`.

mod api_server;
mod http;
mod job_controller;
mod kinds;
mod kubelet;
mod patch;
mod table;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::ResourceExt;
use serde_json::Value;

pub(crate) use self::{
    api_server::{ApiServer, Refusal},
    http::client,
    kinds::Kind,
    table::{Key, Table},
};
use self::{job_controller::JobController, kubelet::Kubelet};
pub use self::{
    kinds::{has_ended, node_of, phase},
    kubelet::{EXIT_CODE, PEERS, SECONDS, STOP_SECONDS},
};
use crate::{clock::Clock, dice::Dice, network::Network, process::spawn, shared::Shared};

/// Which of the controller's writes to pods and Jobs an admission policy refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    RefuseAll,
    /// Those to about half of the objects, by their names.
    RefuseSome,
}

#[derive(Clone)]
pub(crate) struct Kubernetes {
    pub(crate) api: ApiServer,
    clock: Clock,
    dice: Dice,
    network: Network,
    webhook: Arc<sluice_webhook::Config>,
    policies: Shared<Vec<Policy>>,
    /// Every pod that has ever been bound, as it was then, or else when it ended.
    bound: Shared<Vec<Arc<Pod>>>,
}

impl Kubernetes {
    pub(crate) fn start(clock: Clock, dice: Dice, network: Network) -> Self {
        let this = Self {
            api: ApiServer::new(clock),
            clock,
            dice,
            network,
            webhook: Arc::default(),
            policies: Shared::default(),
            bound: Shared::default(),
        };
        spawn(this.clone().for_each(|_: &Job| true, JobController::run));
        spawn(
            this.clone()
                .for_each(|pod: &Pod| node_of(pod).is_some(), Kubelet::run),
        );
        this
    }

    /// Starts a task for each object, when it first passes the test.
    async fn for_each<K: Kind, F: Future<Output = ()> + Send + 'static>(
        self,
        test: fn(&K) -> bool,
        task: fn(Self, Arc<K>) -> F,
    ) {
        let (mut position, mut started) = (0, BTreeSet::new());
        loop {
            let changed = self.api.read(|table: &Table<K>| {
                let from = std::mem::replace(&mut position, table.position());
                Vec::from_iter(table.log()[from..].iter().map(|it| it.object.clone()))
            });
            for object in changed
                .into_iter()
                .filter(|it| test(it) && started.insert(it.uid()))
            {
                spawn(task(self.clone(), object));
            }
            self.api.changed().await;
        }
    }

    pub(crate) async fn enforce(&self, policy: Policy, lasts: Duration) {
        self.policies.lock().push(policy);
        tokio::time::sleep(lasts).await;
        let mut policies = self.policies.lock();
        if let Some(index) = policies.iter().position(|it| *it == policy) {
            policies.remove(index);
        }
    }

    fn forbids(&self, name: &str) -> bool {
        let is_odd = name.bytes().last().is_some_and(|it| it % 2 == 1);
        (self.policies.lock().iter()).any(|it| *it == Policy::RefuseAll || is_odd)
    }

    /// Passes a pod or Job through Sluice's webhook.
    fn admit<K: Kind>(&self, user: &str, object: &mut K, old: Option<&K>) -> Result<(), Refusal> {
        let mut json = to_json(object);
        if json["kind"] == "Pod" || json["kind"] == "Job" {
            let patch =
                sluice_webhook::admit(&self.webhook, user, &json, old.map(to_json).as_ref());
            let patch = patch.map_err(|why| Refusal::new(400, "BadRequest", why))?;
            json_patch::patch(&mut json, &patch).map_err(Refusal::invalid)?;
            *object = serde_json::from_value(json).map_err(Refusal::invalid)?;
        }
        Ok(())
    }

    fn dry_run<K: Kind>(&self, user: &str, object: K) -> Result<K, Refusal> {
        let mut object = self.api.prepare(object)?;
        self.admit(user, &mut object, None)?;
        Ok(object)
    }

    pub(crate) fn create<K: Kind>(&self, user: &str, object: K) -> Result<Arc<K>, Refusal> {
        Ok(self.api.store(self.dry_run(user, object)?))
    }

    /// A user's merge patch.
    pub(crate) fn patch<K: Kind>(
        &self,
        user: &str,
        key: &Key,
        patch: &Value,
    ) -> Result<Arc<K>, Refusal> {
        self.api.update(key, |object: &mut K| {
            let (old, mut json) = (object.clone(), to_json(object));
            json_patch::merge(&mut json, patch);
            *object = serde_json::from_value(json).map_err(Refusal::invalid)?;
            self.admit(user, object, Some(&old))
        })
    }
}

pub(crate) fn to_json(object: &impl serde::Serialize) -> Value {
    serde_json::to_value(object).expect("an object's keys are strings")
}
