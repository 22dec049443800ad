//! The API server's storage and its rules: versions, preconditions, finalizers and graceful deletion.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::{Binding, Pod};
use kube::{ResourceExt, api::DeleteParams};
use sluice_checker::Event;
use tokio::sync::Notify;

use super::{
    kinds::{Kind, Tables, is_deleting, node_of},
    table::{Key, Table, key_of},
};
use crate::{clock::Clock, shared::Shared};

/// An answer other than success.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub(crate) code: u16,
    pub(crate) reason: &'static str,
    pub(crate) message: String,
}

impl Refusal {
    pub(crate) fn new(code: u16, reason: &'static str, message: impl ToString) -> Self {
        let message = message.to_string();
        Self {
            code,
            reason,
            message,
        }
    }

    pub(crate) fn not_found() -> Self {
        Self::new(404, "NotFound", "not found")
    }

    pub(crate) fn invalid(why: impl ToString) -> Self {
        Self::new(422, "Invalid", why)
    }
}

fn conflict_if(is_so: bool, why: &str) -> Result<(), Refusal> {
    match is_so {
        true => Err(Refusal::new(409, "Conflict", why)),
        false => Ok(()),
    }
}

/// Refuses a write that names another UID or version than the object has.
fn check(
    object: &impl Kind,
    uid: Option<&String>,
    version: Option<&String>,
) -> Result<(), Refusal> {
    let meta = object.meta();
    conflict_if(uid.is_some() && uid != meta.uid.as_ref(), "the UID differs")?;
    conflict_if(
        version.is_some() && version != meta.resource_version.as_ref(),
        "the object has been modified",
    )
}

#[derive(Default)]
struct Storage {
    tables: Tables,
    revision: u64,
    /// How many UIDs have been given out.
    uids: u64,
    history: BTreeMap<u64, Event>,
}

#[derive(Clone)]
pub(crate) struct ApiServer {
    clock: Clock,
    storage: Shared<Storage>,
    changed: Arc<Notify>,
}

impl ApiServer {
    pub(crate) fn new(clock: Clock) -> Self {
        Self {
            clock,
            storage: Shared::default(),
            changed: Arc::default(),
        }
    }

    pub(crate) fn read<K: Kind, T>(&self, read: impl FnOnce(&Table<K>) -> T) -> T {
        read(K::table(&mut self.storage.lock().tables))
    }

    pub(crate) fn get<K: Kind>(&self, key: &Key) -> Result<Arc<K>, Refusal> {
        (self.read(|table| table.get(key).cloned())).ok_or_else(Refusal::not_found)
    }

    pub(crate) fn list<K: Kind>(&self, test: impl Fn(&K) -> bool) -> Vec<Arc<K>> {
        self.read(|table| table.all().filter(|it| test(it)).cloned().collect())
    }

    /// The present state of an object, unless it has gone. A namesake is not it.
    pub(crate) fn refresh<K: Kind>(&self, object: &K) -> Option<Arc<K>> {
        let found = self.get::<K>(&key_of(object)).ok();
        found.filter(|it| it.meta().uid == object.meta().uid)
    }

    /// Waits for the next change to any object.
    pub(crate) async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Every change to a trial's pods, Jobs and nodes.
    pub(crate) fn history(&self) -> BTreeMap<u64, Event> {
        self.storage.lock().history.clone()
    }

    /// Forgets the changes so far, so that a watch which is behind must list again.
    pub(crate) fn compact(&self) {
        let tables = &mut self.storage.lock().tables;
        tables.pods.compact();
        tables.jobs.compact();
        tables.nodes.compact();
    }

    /// Makes an object as it would be stored, without storing it.
    pub(crate) fn prepare<K: Kind>(&self, mut object: K) -> Result<K, Refusal> {
        let serial = {
            let mut storage = self.storage.lock();
            storage.uids += 1;
            storage.uids
        };
        let meta = object.meta_mut();
        if let (None, Some(stem)) = (&meta.name, &meta.generate_name) {
            meta.name = Some(format!("{stem}{serial:05}"));
        }
        meta.uid = Some(format!("uid-{serial:05}"));
        (meta.creation_timestamp, meta.generation) = (Some(self.clock.stamp()), Some(1));
        object.prepare();
        match self.get::<K>(&key_of(&object)) {
            Ok(_) => Err(Refusal::new(
                409,
                "AlreadyExists",
                format!("{:?} already exists", object.name_any()),
            )),
            Err(_) => Ok(object),
        }
    }

    /// A UID or version that `change` leaves in the object is a precondition.
    pub(crate) fn update<K: Kind>(
        &self,
        key: &Key,
        change: impl FnOnce(&mut K) -> Result<(), Refusal>,
    ) -> Result<Arc<K>, Refusal> {
        let old = self.get::<K>(key)?;
        let mut new = K::clone(&old);
        change(&mut new)?;
        check(
            &*old,
            new.meta().uid.as_ref(),
            new.meta().resource_version.as_ref(),
        )?;
        Ok(if new == *old { old } else { self.store(new) })
    }

    /// Changes an object, unless it has gone.
    pub(crate) fn edit<K: Kind>(&self, object: &K, change: impl FnOnce(&mut K)) {
        if let Some(old) = self.refresh(object) {
            let mut new = K::clone(&old);
            change(&mut new);
            if new != *old {
                self.store(new);
            }
        }
    }

    pub(crate) fn delete<K: Kind>(
        &self,
        key: &Key,
        params: &DeleteParams,
    ) -> Result<Arc<K>, Refusal> {
        self.update(key, |object: &mut K| {
            if let Some(it) = &params.preconditions {
                check(object, it.uid.as_ref(), it.resource_version.as_ref())?;
            }
            self.mark_deleted(object, params.grace_period_seconds.map(i64::from));
            Ok(())
        })
    }

    /// Deletes an object, unless it has gone. `grace` takes the place of its own grace period.
    pub(crate) fn remove<K: Kind>(&self, object: &K, grace: Option<i64>) {
        self.edit(object, |object| self.mark_deleted(object, grace));
    }

    /// A second deletion can only shorten the grace period.
    fn mark_deleted<K: Kind>(&self, object: &mut K, asked: Option<i64>) {
        let grace = object.grace(asked);
        let meta = object.meta_mut();
        if meta
            .deletion_grace_period_seconds
            .is_none_or(|it| grace < it)
        {
            meta.deletion_grace_period_seconds = Some(grace);
            let mut deadline = self.clock.stamp();
            deadline.0 += jiff::SignedDuration::from_secs(grace);
            meta.deletion_timestamp = Some(deadline);
        }
    }

    pub(crate) fn bind(&self, key: &Key, binding: Binding) -> Result<Arc<Pod>, Refusal> {
        self.update(key, |pod: &mut Pod| {
            let meta = binding.metadata;
            check(pod, meta.uid.as_ref(), meta.resource_version.as_ref())?;
            conflict_if(is_deleting(pod), "the pod is being deleted")?;
            conflict_if(
                node_of(pod).is_some(),
                "the pod is already assigned to a node",
            )?;
            let spec = pod.spec.get_or_insert_default();
            conflict_if(
                spec.scheduling_gates.iter().flatten().next().is_some(),
                "the pod has scheduling gates",
            )?;
            spec.node_name = binding.target.name;
            pod.annotations_mut()
                .extend(meta.annotations.into_iter().flatten());
            let conditions = &mut pod.status.get_or_insert_default().conditions;
            conditions
                .iter_mut()
                .for_each(|all| all.retain(|it| it.type_ != "PodScheduled"));
            Ok(())
        })
    }

    /// An object goes once it has been deleted, its grace period is zero and it has no finalizer.
    pub(super) fn store<K: Kind>(&self, mut object: K) -> Arc<K> {
        let mut storage = self.storage.lock();
        storage.revision += 1;
        let revision = storage.revision;
        object.meta_mut().resource_version = Some(revision.to_string());
        let is_gone = object.meta().deletion_grace_period_seconds == Some(0)
            && object.finalizers().is_empty();
        if let Some(object) = object.for_checker() {
            let seen_at = self.clock.timestamp();
            storage.history.insert(
                revision,
                Event {
                    seen_at,
                    object,
                    is_gone,
                },
            );
        }
        let object = Arc::new(object);
        K::table(&mut storage.tables).record(object.clone(), is_gone);
        self.changed.notify_waiters();
        object
    }
}
