//! One task for each kind, which keeps its watch open and passes on what that shows.

use std::{borrow::Cow, time::Duration};

use backon::{BackoffBuilder, Retryable};
use futures::{FutureExt, StreamExt};
use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{
    Api, Client, Resource,
    core::{DynamicResourceScope, PartialObjectMeta},
    runtime::watcher::{self, Event, watcher},
};
use serde::Deserialize;
use sluice_controller_core::{Controller, Input, Round, Watch, WatchEvent, Watched, Watcher};
use sluice_runtime::reconnect_backoff;
use sluice_workloads::ObjectKind;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::Instrument;

use super::explain;

/// How long to wait before looking again for a kind that is absent, or optional and unreadable.
const PAUSE: Duration = Duration::from_secs(2);
/// How long the silent listing of an optional kind may hold up the snapshot.
const LISTING_PATIENCE: Duration = Duration::from_secs(10);
/// A page of a listing is held several times over while it is decoded.
const PAGE: u32 = 250;

/// Whether the API server has dynamic resource allocation. Asks until the API server answers.
pub(crate) async fn serves_devices(client: &Client) -> bool {
    let ask = || async {
        match client.list_api_group_resources("resource.k8s.io/v1").await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(false),
            answer => answer.map(|_| true),
        }
    };
    let complain = |error: &kube::Error, _| {
        tracing::warn!(problem = explain(error), "waiting for the API server");
    };
    let answer = ask.retry(reconnect_backoff()).notify(complain).await;
    answer.unwrap_or(false)
}

/// Starts a task for each kind. None ends while `inputs` is open. A new round has them all list again.
pub(crate) fn start(
    client: Client,
    controller: &Controller,
    inputs: mpsc::Sender<Input>,
) -> (JoinSet<()>, watch::Sender<Round>) {
    let mut all = Tasks {
        client,
        inputs,
        rounds: watch::Sender::default(),
        tasks: JoinSet::new(),
    };
    controller.watches(&mut all);
    (all.tasks, all.rounds)
}

struct Tasks {
    client: Client,
    inputs: mpsc::Sender<Input>,
    rounds: watch::Sender<Round>,
    tasks: JoinSet<()>,
}

impl Watcher for Tasks {
    fn watch<K: Watched>(&mut self, watch: Watch<K>) {
        let span = tracing::info_span!("watch", kind = resource_name(watch.kind()));
        let task = follow(
            self.client.clone(),
            watch,
            self.rounds.subscribe(),
            self.inputs.clone(),
        );
        self.tasks.spawn(task.instrument(span));
    }
}

async fn follow<K: Watched>(
    client: Client,
    mut watch: Watch<K>,
    mut rounds: watch::Receiver<Round>,
    inputs: mpsc::Sender<Input>,
) {
    let api = Api::<Decoded<K>>::all_with(client.clone(), &watch.kind());
    let open = move || watcher(api.clone(), watcher::Config::default().page_size(PAGE)).boxed();
    let (mut events, mut pauses, mut has_complained) = (open(), reconnect_backoff().build(), false);
    loop {
        let is_impatient = watch.is_awaited() && !watch.is_required();
        let patience = if is_impatient {
            LISTING_PATIENCE
        } else {
            Duration::MAX
        };
        let next = tokio::select! {
            next = timeout(patience, events.next()) => next.ok().flatten(),
            changed = rounds.changed() => {
                let Ok(()) = changed else { return };
                watch.relist(*rounds.borrow_and_update());
                events = open();
                continue;
            }
        };
        let event = match &next {
            Some(Ok(Event::Init)) => WatchEvent::ListBegan,
            Some(Ok(Event::InitApply(object) | Event::Apply(object))) => WatchEvent::Put(&object.0),
            Some(Ok(Event::Delete(object))) => WatchEvent::Deleted(&object.0),
            Some(Ok(Event::InitDone)) => WatchEvent::ListEnded,
            None => WatchEvent::Unreadable,
            Some(Err(error)) if has_code(error, 404) => {
                let (later, installed) = (open(), installed(client.clone(), watch.kind()));
                events = installed.map(|()| later).flatten_stream().boxed();
                WatchEvent::NotServed
            }
            Some(Err(error)) if watch.is_required() => {
                let advice = "the controller may not watch this kind, and places nothing \
                              until it has listed it; upgrade the Helm release";
                match has_code(error, 403) {
                    true => tracing::error!(%error, "{advice}"),
                    false => tracing::warn!(%error, "cannot watch; trying again"),
                }
                sleep(pauses.next().unwrap_or_default()).await;
                continue;
            }
            Some(Err(error)) => {
                if !std::mem::replace(&mut has_complained, true) {
                    tracing::warn!(%error, "cannot watch; carrying on without it");
                }
                let later = open();
                events = sleep(PAUSE).map(|()| later).flatten_stream().boxed();
                WatchEvent::Unreadable
            }
        };
        if !matches!(event, WatchEvent::ListBegan) {
            pauses = reconnect_backoff().build();
        }
        has_complained &= !matches!(event, WatchEvent::ListEnded);
        for input in watch.take_in(event) {
            if inputs.send(input).await.is_err() {
                return;
            }
        }
    }
}

fn has_code(error: &watcher::Error, code: u16) -> bool {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchFailed(kube::Error::Api(status))
        | WatchError(status) => status.code == code,
        _ => false,
    }
}

/// Such as `pods` or `queues.sluice.dev`, which is also the name of a CRD.
fn resource_name(kind: ObjectKind) -> String {
    match kind.group_and_version() {
        ("", _) => kind.plural.into(),
        (group, _) => format!("{}.{group}", kind.plural),
    }
}

/// Waits, with one idle watch, until a CRD exists or that cannot be told.
async fn installed(client: Client, kind: ObjectKind) {
    let crd = resource_name(kind);
    let api = Api::<PartialObjectMeta<CustomResourceDefinition>>::all(client);
    let only = watcher::Config::default().fields(&format!("metadata.name={crd}"));
    let mut events = watcher(api, only).boxed();
    sleep(PAUSE / 2).await;
    while let Some(Ok(Event::Init | Event::InitDone | Event::Delete(_))) = events.next().await {}
}

/// Lets kube watch objects of any kind, and decode them as the controller wants.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
struct Decoded<K>(K);

impl<K: Watched> Resource for Decoded<K> {
    type DynamicType = ObjectKind;
    type Scope = DynamicResourceScope;

    fn kind(kind: &ObjectKind) -> Cow<'_, str> {
        kind.kind.into()
    }

    fn group(kind: &ObjectKind) -> Cow<'_, str> {
        kind.group_and_version().0.into()
    }

    fn version(kind: &ObjectKind) -> Cow<'_, str> {
        kind.group_and_version().1.into()
    }

    fn plural(kind: &ObjectKind) -> Cow<'_, str> {
        kind.plural.into()
    }

    fn metadata_api() -> bool {
        K::IS_METADATA_ONLY
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}
