//! Watching one kind, and reconciling each job when it or anything of its own changes.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::{
    Api, Client, ResourceExt,
    api::DynamicObject,
    core::PartialObjectMeta,
    runtime::{Controller, controller::Action, watcher},
};
use tokio::time::{sleep, timeout};

use crate::{
    Config,
    decide::decide,
    execute::{Executor, Failure},
    kinds::Kind,
    lanes::Lanes,
    observe::{is_installed, observe},
    render::kind_selector,
    telemetry,
};

const CRD_POLL: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(2);
/// Also how soon a PodGroup that somebody deleted comes back.
const LONGEST_WAIT: Duration = Duration::from_mins(10);
const TIMEOUT: Duration = Duration::from_mins(2);

/// Runs for ever.
pub(crate) async fn whenever_installed<K: Kind>(client: &Client, config: &Arc<Config>) {
    telemetry::watching(K::NAME);
    loop {
        until_installed_is::<K>(client, true).await;
        tracing::info!(kind = K::NAME, "reconciling");
        tokio::select! {
            () = watch::<K>(client, config) => {}
            () = until_installed_is::<K>(client, false) => {
                tracing::info!(kind = K::NAME, "its CRD was removed");
            }
        }
    }
}

async fn until_installed_is<K: Kind>(client: &Client, wanted: bool) {
    while is_installed(client, &K::resource()).await.ok() != Some(wanted) {
        sleep(CRD_POLL).await;
    }
}

async fn watch<K: Kind>(client: &Client, config: &Arc<Config>) {
    let jobs = Api::<DynamicObject>::all_with(client.clone(), &K::resource());
    let owned = watcher::Config::default().labels(&kind_selector::<K>());
    let reconcile = |job: Arc<DynamicObject>, shared: Arc<(Client, Arc<Config>, Lanes)>| async move {
        let (namespace, name) = (job.namespace().unwrap_or_default(), job.name_any());
        let _lane = shared.2.enter(&namespace).await;
        let began = Instant::now();
        let work = reconcile::<K>(&shared.0, &shared.1, &namespace, &name);
        let outcome = timeout(TIMEOUT, work).await.map_err(io::Error::from);
        let outcome = outcome.and_then(|outcome| outcome.map_err(io::Error::other));
        telemetry::reconciled(K::NAME, &outcome, began);
        outcome.inspect_err(
            |error| tracing::warn!(kind = K::NAME, namespace, name, %error, "will retry"),
        )
    };
    let retry = |_, _: &_, _| Action::requeue(RETRY);
    Controller::new_with(jobs, watcher::Config::default(), K::resource())
        .owns(
            Api::<PartialObjectMeta<Pod>>::all(client.clone()),
            owned.clone(),
        )
        .owns(
            Api::<PartialObjectMeta<Service>>::all(client.clone()),
            owned,
        )
        .run(
            reconcile,
            retry,
            Arc::new((client.clone(), config.clone(), Lanes::new())),
        )
        .for_each(async |outcome| {
            if let Err(kube::runtime::controller::Error::QueueError(error)) = outcome {
                tracing::warn!(kind = K::NAME, %error, "a watch failed");
            }
        })
        .await;
}

async fn reconcile<K: Kind>(
    client: &Client,
    config: &Config,
    namespace: &str,
    name: &str,
) -> kube::Result<Action> {
    let mut refusal = None;
    // A plan that answers a refusal creates nothing, so this goes round at most twice.
    while let Some(mut seen) = observe::<K>(client, config, namespace, name).await? {
        seen.refusal = refusal.take();
        let plan = decide::<K>(&seen, config);
        let executor = Executor {
            client,
            resource: K::resource(),
            seen: &seen,
        };
        let wait = plan.wake.unwrap_or(LONGEST_WAIT).min(LONGEST_WAIT);
        match executor.execute(&plan).await {
            Ok(()) => return Ok(Action::requeue(wait)),
            Err(Failure::Refused(why)) => refusal = Some(why),
            Err(Failure::Overtaken) => return Ok(Action::requeue(RETRY)),
            Err(Failure::Failed(error)) => return Err(error),
        }
    }
    Ok(Action::await_change())
}
