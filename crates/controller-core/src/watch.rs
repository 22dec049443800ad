//! The kinds that are watched, and turning the events of a watch into digests.
//!
//! A [`Watch`] runs beside its stream, outside the [`Controller`](crate::Controller), so that
//! decoding a large listing does not hold up binds.

use std::hash::Hash;

use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
        batch::v1::CronJob,
        core::v1::{self as core, PersistentVolume, PersistentVolumeClaim, ResourceQuota},
        policy::v1::PodDisruptionBudget,
        resource::v1::{ResourceClaim, ResourceSlice},
        scheduling::v1::PriorityClass,
        storage::v1::{CSINode, StorageClass},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde_json::Value;

use sluice_workloads::{
    Asks, AttachLimits, DeviceClaim, DeviceSlice, ObjectKind, Volume, VolumeClaim, VolumeClass,
    queue, text,
};

use crate::{
    adapter::AdapterWatch,
    adapters::Adapters,
    digest::{Digester, NamespaceDigest, OwnerId},
    inventory::{InventoryEvent, QueueDigest},
    io::{Input, Observation, Round, Seen},
    objects::{LeanPod, Metadata, Named, Object, Watched},
    tables::{Change, Set},
};

/// Knows whether every kind has been listed.
pub(crate) struct Listings {
    round: Round,
    kinds: usize,
    listed: usize,
}

impl Listings {
    pub(crate) fn new(kinds: usize) -> Self {
        Self {
            round: Round::default(),
            kinds,
            listed: 0,
        }
    }

    pub(crate) fn are_complete(&self) -> bool {
        self.listed == self.kinds
    }

    pub(crate) fn start_over(&mut self) -> Round {
        (self.round.0, self.listed) = (self.round.0 + 1, 0);
        self.round
    }

    /// Returns whether that was the last one.
    pub(crate) fn count(&mut self, round: Round) -> bool {
        let current = round == self.round;
        self.listed += usize::from(current);
        current && self.are_complete()
    }
}

/// What a watch's stream has given.
#[derive(Debug)]
pub enum WatchEvent<T> {
    /// A listing begins. It may begin again before it ends.
    ListBegan,
    Put(T),
    /// With its last state.
    Deleted(T),
    /// Whatever the listing lacked has vanished.
    ListEnded,
    /// The kind is not installed, and so has no objects.
    NotServed,
    /// The kind cannot be read just now. It keeps the objects that it had.
    Unreadable,
}

/// One kind's watch, without its I/O.
pub struct Watch<K> {
    kind: ObjectKind,
    is_required: bool,
    census: Box<dyn Census<K>>,
    /// The round whose listing has not ended yet.
    owed: Option<Round>,
    is_served: bool,
}

impl<K> Watch<K> {
    pub fn kind(&self) -> ObjectKind {
        self.kind
    }

    /// Whether nothing is placed until it has been listed. Any other counts as listed when unreadable.
    pub fn is_required(&self) -> bool {
        self.is_required
    }

    /// Whether the snapshot for the queue is waiting for its listing to end.
    pub fn is_awaited(&self) -> bool {
        self.owed.is_some()
    }

    /// Call on [`Effect::Relist`](crate::Effect::Relist), as its stream is replaced by a new one.
    pub fn relist(&mut self, round: Round) {
        self.owed = Some(round);
    }

    pub fn take_in(&mut self, event: WatchEvent<&K>) -> Vec<Input> {
        let mut seen = Vec::new();
        // Whether it is served, once a listing has come to an end one way or another.
        let served = match event {
            WatchEvent::ListBegan => {
                self.census.begin();
                None
            }
            WatchEvent::Put(object) | WatchEvent::Deleted(object) => {
                seen.extend(
                    self.census
                        .see(object, matches!(event, WatchEvent::Deleted(_))),
                );
                None
            }
            WatchEvent::ListEnded => {
                seen = self.census.end();
                Some(true)
            }
            WatchEvent::NotServed => {
                self.census.begin();
                seen = self.census.end();
                Some(false)
            }
            WatchEvent::Unreadable => (!self.is_required).then_some(false),
        };
        if let Some(served) = served {
            if std::mem::replace(&mut self.is_served, served) != served && !self.is_required {
                seen.push(Seen::Served(self.kind, served));
            }
            seen.extend(self.owed.take().map(Seen::Listed));
        }
        seen.into_iter()
            .map(|it| Input::Watch(Observation(it.into())))
            .collect()
    }
}

/// Is handed the watch of each kind, with the type that its objects are decoded into.
pub trait Watcher {
    fn watch<K: Watched>(&mut self, watch: Watch<K>);
}

/// Watches that take their objects as JSON.
impl Watcher for Vec<Watch<Value>> {
    fn watch<K: Watched>(&mut self, watch: Watch<K>) {
        let Watch {
            kind,
            is_required,
            census,
            owed,
            is_served,
        } = watch;
        self.push(Watch {
            kind,
            is_required,
            census: Box::new(FromJson(census)),
            owed,
            is_served,
        });
    }
}

/// Knows which objects of one kind exist, so that a new listing shows which have vanished.
trait Census<K>: Send {
    fn begin(&mut self);
    fn see(&mut self, object: &K, is_deleted: bool) -> Option<Seen>;
    fn end(&mut self) -> Vec<Seen>;
}

struct FromJson<K>(Box<dyn Census<K>>);

impl<K: Watched> Census<Value> for FromJson<K> {
    fn begin(&mut self) {
        self.0.begin();
    }

    fn see(&mut self, object: &Value, is_deleted: bool) -> Option<Seen> {
        self.0.see(&K::deserialize(object).ok()?, is_deleted)
    }

    fn end(&mut self) -> Vec<Seen> {
        self.0.end()
    }
}

/// Also told whether the object has been deleted.
type Digest<K, T> = Box<dyn FnMut(&K, bool) -> T + Send>;

/// The census of a kind whose objects are known by an `I`, and kept as a `T`.
struct Digests<K, I, T> {
    present: Set<I>,
    /// Those that the listing under way has yet to show.
    unconfirmed: Set<I>,
    identify: fn(&ObjectMeta) -> I,
    digest: Digest<K, T>,
    wrap: Box<dyn Fn(Change<I, T>) -> Seen + Send>,
}

impl<K: Watched, I: Clone + Eq + Hash + Send, T> Census<K> for Digests<K, I, T> {
    fn begin(&mut self) {
        self.unconfirmed.extend(self.present.drain());
    }

    fn see(&mut self, object: &K, is_deleted: bool) -> Option<Seen> {
        let (id, digest) = (
            (self.identify)(object.meta()),
            (self.digest)(object, is_deleted),
        );
        self.unconfirmed.remove(&id);
        Some((self.wrap)(if is_deleted {
            self.present.remove(&id);
            Change::Deleted(id, digest)
        } else {
            self.present.insert(id.clone());
            Change::Put(id, digest)
        }))
    }

    fn end(&mut self) -> Vec<Seen> {
        let vanished = std::mem::take(&mut self.unconfirmed).into_iter();
        vanished.map(Change::Vanished).map(&self.wrap).collect()
    }
}

fn required<K: Watched, I: Clone + Eq + Hash + Send + 'static, T: 'static>(
    kind: ObjectKind,
    wrap: impl Fn(Change<I, T>) -> Seen + Send + 'static,
    identify: fn(&ObjectMeta) -> I,
    digest: impl FnMut(&K, bool) -> T + Send + 'static,
) -> Watch<K> {
    let census = Digests {
        present: Set::default(),
        unconfirmed: Set::default(),
        identify,
        digest: Box::new(digest),
        wrap: Box::new(wrap),
    };
    Watch {
        kind,
        is_required: true,
        census: Box::new(census),
        owed: Some(Round::default()),
        is_served: false,
    }
}

/// The watch of one of Kubernetes' own kinds that the inventory keeps.
fn kept<K: Watched + k8s_openapi::Resource, I: Clone + Eq + Hash + Send + 'static, T: 'static>(
    wrap: fn(Change<I, T>) -> InventoryEvent,
    identify: fn(&ObjectMeta) -> I,
    digest: impl Fn(&K) -> T + Send + 'static,
) -> Watch<K> {
    let wrap = move |change| Seen::Inventory(wrap(change));
    required(ObjectKind::of::<K>(), wrap, identify, move |it, _| {
        digest(it)
    })
}

fn name<I: From<String>>(meta: &ObjectMeta) -> I {
    meta.name.clone().unwrap_or_default().into()
}

fn named(meta: &ObjectMeta) -> Named {
    (text(&meta.namespace), name(meta))
}

fn queue_digest(Object { metadata, data }: &Object, _: bool) -> Box<QueueDigest> {
    Box::new(QueueDigest {
        spec: queue::read_spec_or_fault(text(&metadata.name), &data["spec"]),
        generation: metadata.generation.unwrap_or(0),
        status: data["status"].clone(),
    })
}

/// Hands `to` the watch of every kind.
pub(crate) fn all(
    digester: &Digester,
    adapters: &Adapters,
    serves_devices: bool,
    to: &mut impl Watcher,
) {
    use InventoryEvent as E;
    let mut own = digester.clone();
    to.watch(required(
        ObjectKind::POD,
        Seen::Pod,
        |meta| text(&meta.uid),
        move |pod: &LeanPod, deleted| {
            own.pod(&pod.metadata, &pod.spec, &pod.status, deleted)
                .into()
        },
    ));
    for kind in adapters.iter().filter_map(|adapter| adapter.suspends()) {
        let own = digester.clone();
        let digest = move |job: &Object, deleted| own.job(kind, job, deleted).into();
        to.watch(required(kind.kind(), Seen::Job, OwnerId::of, digest));
    }
    let own = digester.clone();
    let digest = move |set: &DaemonSet, _| own.daemon_set(set);
    to.watch(required(
        ObjectKind::of::<DaemonSet>(),
        Seen::DaemonSet,
        OwnerId::of,
        digest,
    ));
    for kind in [
        ObjectKind::of::<ReplicaSet>(),
        ObjectKind::of::<Deployment>(),
        ObjectKind::of::<StatefulSet>(),
        ObjectKind::of::<CronJob>(),
    ] {
        let own = digester.clone();
        let digest = move |owner: &Metadata, _| own.owner(&owner.metadata);
        to.watch(required(kind, Seen::Owner, OwnerId::of, digest));
    }
    let digest = |it: &core::Namespace, _| NamespaceDigest::of(&it.metadata);
    to.watch(required(
        ObjectKind::of::<core::Namespace>(),
        Seen::Namespace,
        name,
        digest,
    ));
    let own = digester.clone();
    to.watch(kept(E::Node, name, move |node: &core::Node| own.node(node)));
    to.watch(kept::<ResourceQuota, _, _>(
        E::Quota,
        named,
        sluice_workloads::headroom,
    ));
    to.watch(kept::<PersistentVolumeClaim, _, _>(
        E::Claim,
        named,
        VolumeClaim::of,
    ));
    to.watch(kept::<PersistentVolume, _, _>(E::Volume, name, Volume::of));
    to.watch(kept::<StorageClass, _, _>(E::Class, name, VolumeClass::of));
    to.watch(kept::<CSINode, _, _>(
        E::AttachLimits,
        name,
        AttachLimits::of,
    ));
    to.watch(kept::<PodDisruptionBudget, _, _>(
        E::Budget,
        named,
        sluice_workloads::budget,
    ));
    to.watch(kept::<PriorityClass, _, _>(
        E::PriorityClass,
        name,
        Asks::of_class,
    ));
    to.watch(required(
        ObjectKind::QUEUE,
        |it| Seen::Inventory(E::Queue(it)),
        name,
        queue_digest,
    ));
    if serves_devices {
        to.watch(kept::<ResourceClaim, _, _>(
            E::DeviceClaim,
            named,
            DeviceClaim::of,
        ));
        to.watch(kept::<ResourceSlice, _, _>(
            E::DeviceSlice,
            name,
            DeviceSlice::of,
        ));
    }
    for id in adapters.ids() {
        for watch in adapters.get(id).watches() {
            let (kind, identify): (_, fn(&ObjectMeta) -> Named) = match watch {
                AdapterWatch::Plain(kind) => (kind, named),
                AdapterWatch::Owner(kind) => {
                    (kind, |meta| (text(&meta.namespace), text(&meta.uid)))
                }
            };
            let wrap = move |change| Seen::Foreign(id, watch, change);
            let watch = required(kind, wrap, identify, |it: &Object, _| Box::new(it.clone()));
            to.watch(Watch {
                is_required: false,
                ..watch
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relist_notices_what_vanished_even_if_it_has_to_start_over() {
        use WatchEvent::{ListBegan, ListEnded, Put};
        let [a, b] = ["a", "b"].map(|name| {
            let mut object = core::Namespace::default();
            object.metadata.name = Some(name.into());
            object
        });
        let digest = |it: &core::Namespace, _| NamespaceDigest::of(&it.metadata);
        let mut watch = required(
            ObjectKind::of::<core::Namespace>(),
            Seen::Namespace,
            name,
            digest,
        );
        let mut vanished = |event| {
            let seen = watch.take_in(event).into_iter();
            Vec::from_iter(seen.filter_map(|it| match it {
                Input::Watch(Observation(seen)) => match *seen {
                    Seen::Namespace(Change::Vanished(name)) => Some(name),
                    _ => None,
                },
                _ => None,
            }))
        };
        for event in [
            ListBegan,
            Put(&a),
            Put(&b),
            ListEnded,
            ListBegan,
            Put(&a),
            ListBegan,
            Put(&a),
        ] {
            assert_eq!(vanished(event), []);
        }
        assert_eq!(vanished(ListEnded), ["b".into()]);
    }
}
