//! One watch for each kind, turning objects into digests as they arrive.

mod foreign;
mod godel;
mod lean;

use std::{collections::HashSet, fmt::Debug, hash::Hash, time::Duration};

use backon::{BackoffBuilder, Retryable};
use futures::{FutureExt, StreamExt, stream};
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
        batch::v1::{CronJob, Job},
        core::v1::{Namespace, PersistentVolume, PersistentVolumeClaim, ResourceQuota},
        policy::v1::PodDisruptionBudget,
        resource::v1::{ResourceClaim, ResourceSlice},
        scheduling::v1::PriorityClass,
        storage::v1::{CSINode, StorageClass},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{
    Api, Client, Resource,
    core::PartialObjectMeta,
    runtime::watcher::{self, Event, watcher},
};
use serde::de::DeserializeOwned;
use sluice_runtime::reconnect_backoff;
use sluice_workloads::{AttachLimits, DeviceClaim, DeviceSlice, Volume, VolumeClaim, VolumeClass};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};
use tracing::Instrument;

use self::lean::LeanPod;
use super::{explain, queues::Queue};
use crate::{
    digest::{Asks, Digester, NamespaceDigest, OwnerDigest, OwnerId, text},
    index::{Change, Named, Observation},
};

/// How often to look for a custom resource that is not installed.
const INSTALL_PAUSE: Duration = Duration::from_secs(2);
/// A page of a listing is held several times over while it is decoded.
const PAGE: u32 = 250;

#[derive(Debug)]
pub(crate) enum Sighting {
    Of(Box<Observation>),
    /// One more kind has been listed in this round.
    Listed(Round),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Round(u64);

/// Knows whether every kind has been listed, and can have them all listed again.
pub(crate) struct Listings {
    round: watch::Sender<Round>,
    kinds: usize,
    listed: usize,
}

impl Listings {
    pub(crate) fn are_complete(&self) -> bool {
        self.listed == self.kinds
    }

    pub(crate) fn start_over(&mut self) {
        self.round.send_modify(|round| round.0 += 1);
        self.listed = 0;
    }

    /// Returns whether that was the last one.
    pub(crate) fn count(&mut self, round: Round) -> bool {
        let current = round == *self.round.borrow();
        self.listed += usize::from(current);
        current && self.are_complete()
    }
}

/// Asks until the API server answers.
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

/// Starts a task for each kind. None ends while `sightings` is open.
pub(crate) fn start(
    client: Client,
    mut digester: Digester,
    devices: bool,
    sightings: mpsc::Sender<Sighting>,
) -> (JoinSet<()>, Listings) {
    use Observation as O;
    let mut all = Watches {
        client,
        sightings,
        round: watch::Sender::default(),
        tasks: JoinSet::new(),
    };
    all.add_foreign(&digester);
    all.add_godel(digester.clone());
    let (jobs, nodes) = (digester.clone(), digester.clone());
    all.add(O::Job, OwnerId::of, move |job: &Job, deleted| {
        jobs.job(job, deleted).into()
    });
    let daemons = digester.clone();
    all.add(O::DaemonSet, OwnerId::of, move |set: &DaemonSet, _| {
        daemons.daemon_set(set)
    });
    let uid = |meta: &ObjectMeta| text(&meta.uid);
    all.add(O::Pod, uid, move |pod: &LeanPod, deleted| {
        digester
            .pod(&pod.metadata, &pod.spec, &pod.status, deleted)
            .into()
    });
    all.add(O::Node, name, move |node, _| nodes.node(node));
    all.add(O::Namespace, name, |namespace: &Namespace, _| {
        NamespaceDigest::of(&namespace.metadata)
    });
    all.add_owner::<ReplicaSet>();
    all.add_owner::<Deployment>();
    all.add_owner::<StatefulSet>();
    all.add_owner::<CronJob>();
    all.add(O::Quota, named, |o: &ResourceQuota, _| {
        sluice_workloads::headroom(o)
    });
    all.add(O::Claim, named, |o: &PersistentVolumeClaim, _| {
        VolumeClaim::of(o)
    });
    all.add(O::Volume, name, |o: &PersistentVolume, _| Volume::of(o));
    all.add(O::Class, name, |o: &StorageClass, _| VolumeClass::of(o));
    all.add(O::AttachLimits, name, |o: &CSINode, _| AttachLimits::of(o));
    all.add(O::Queue, name, |queue: &Queue, _| queue.digest());
    all.add(O::Budget, named, |o: &PodDisruptionBudget, _| {
        sluice_workloads::budget(o)
    });
    all.add(O::PriorityClass, name, |o: &PriorityClass, _| {
        Asks::of_class(o)
    });
    if devices {
        all.add(O::DeviceClaim, named, |o: &ResourceClaim, _| {
            DeviceClaim::of(o)
        });
        all.add(O::DeviceSlice, name, |o: &ResourceSlice, _| {
            DeviceSlice::of(o)
        });
    }
    let listings = Listings {
        round: all.round,
        kinds: all.tasks.len(),
        listed: 0,
    };
    (all.tasks, listings)
}

fn is_not_served(error: &watcher::Error) -> bool {
    has_code(error, 404)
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

fn name<I: From<String>>(meta: &ObjectMeta) -> I {
    meta.name.clone().unwrap_or_default().into()
}

fn named(meta: &ObjectMeta) -> Named {
    (text(&meta.namespace), name(meta))
}

trait Kind: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static {}
impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static> Kind for K {}

struct Watches {
    client: Client,
    sightings: mpsc::Sender<Sighting>,
    round: watch::Sender<Round>,
    tasks: JoinSet<()>,
}

impl Watches {
    fn add_owner<K: Kind>(&mut self) {
        let digest = |owner: &PartialObjectMeta<K>, _| OwnerDigest::of(&owner.metadata);
        self.add(Observation::Owner, OwnerId::of, digest);
    }

    /// `digest` is also told whether the object has been deleted.
    fn add<K: Kind, I: Clone + Eq + Hash + Send + 'static, T: Send + 'static>(
        &mut self,
        wrap: fn(Change<I, T>) -> Observation,
        identify: fn(&ObjectMeta) -> I,
        mut digest: impl FnMut(&K, bool) -> T + Send + 'static,
    ) {
        let api = Api::<K>::all(self.client.clone());
        let open = move || watcher(api.clone(), watcher::Config::default().page_size(PAGE)).boxed();
        let (sightings, mut rounds) = (self.sightings.clone(), self.round.subscribe());
        let task = async move {
            let (mut events, mut owed) = (open(), Some(Round::default()));
            let mut census = Census::default();
            let mut pauses = reconnect_backoff().build();
            loop {
                let event = tokio::select! {
                    Some(event) = events.next() => event,
                    Ok(()) = rounds.changed() => {
                        (events, owed) = (open(), Some(*rounds.borrow_and_update()));
                        continue;
                    }
                    else => return,
                };
                let event = match event {
                    Ok(event) => event,
                    // It has no objects until it is installed.
                    Err(error) if is_not_served(&error) => {
                        let empty = stream::iter([Ok(Event::Init), Ok(Event::InitDone)]);
                        let later = open();
                        let later = tokio::time::sleep(INSTALL_PAUSE).map(|()| later);
                        events = empty.chain(later.flatten_stream()).boxed();
                        continue;
                    }
                    Err(error) if has_code(&error, 403) => {
                        let advice = "the controller may not watch this kind, and places nothing \
                                      until it has listed it; upgrade the Helm release";
                        tracing::error!(%error, "{advice}");
                        tokio::time::sleep(pauses.next().unwrap_or_default()).await;
                        continue;
                    }
                    Err(error) => {
                        tracing::warn!(%error, "cannot watch; trying again");
                        tokio::time::sleep(pauses.next().unwrap_or_default()).await;
                        continue;
                    }
                };
                if !matches!(event, Event::Init) {
                    pauses = reconnect_backoff().build();
                }
                let listed = owed.take_if(|_| matches!(event, Event::InitDone));
                let changes = census.take_in(event, identify, &mut digest).into_iter();
                let seen = changes.map(|change| Sighting::Of(wrap(change).into()));
                for sighting in seen.chain(listed.map(Sighting::Listed)) {
                    if sightings.send(sighting).await.is_err() {
                        return;
                    }
                }
            }
        };
        let span = tracing::info_span!("watch", kind = %K::plural(&()));
        self.tasks.spawn(task.instrument(span));
    }
}

/// The objects of one kind that exist, so that a new listing shows which have vanished.
struct Census<I> {
    present: HashSet<I>,
    unconfirmed: HashSet<I>,
}

impl<I> Default for Census<I> {
    fn default() -> Self {
        Self {
            present: HashSet::new(),
            unconfirmed: HashSet::new(),
        }
    }
}

impl<I: Clone + Eq + Hash> Census<I> {
    fn take_in<K: Resource, T>(
        &mut self,
        event: Event<K>,
        identify: impl Fn(&ObjectMeta) -> I,
        digest: &mut impl FnMut(&K, bool) -> T,
    ) -> Vec<Change<I, T>> {
        match event {
            Event::Init => {
                self.unconfirmed.extend(self.present.drain());
                Vec::new()
            }
            Event::InitApply(object) | Event::Apply(object) => {
                let id = identify(object.meta());
                self.unconfirmed.remove(&id);
                self.present.insert(id.clone());
                vec![Change::Put(id, digest(&object, false))]
            }
            Event::Delete(object) => {
                let id = identify(object.meta());
                self.present.remove(&id);
                vec![Change::Deleted(id, digest(&object, true))]
            }
            Event::InitDone => {
                let vanished = std::mem::take(&mut self.unconfirmed);
                vanished.into_iter().map(Change::Vanished).collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relist_notices_what_vanished_even_if_it_has_to_start_over() {
        let object = |name: &str| {
            let mut object = Namespace::default();
            object.metadata.name = Some(name.into());
            Event::InitApply(object)
        };
        let mut census = Census::<String>::default();
        let events = [
            [Event::Init, object("a"), object("b"), Event::InitDone],
            [Event::Init, object("a"), Event::Init, object("a")],
        ];
        for event in events.into_iter().flatten() {
            let changes = census.take_in(event, name, &mut |_, _| ());
            assert!(
                changes
                    .iter()
                    .all(|change| matches!(change, Change::Put(..)))
            );
        }
        let changes = census.take_in(Event::<Namespace>::InitDone, name, &mut |_, _| ());
        assert!(matches!(&changes[..], [Change::Vanished(name)] if name == "b"));
    }
}
