//! The objects of one kind, and every change that has been made to them.

use std::{collections::BTreeMap, sync::Arc};

use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde_json::Value;

pub(crate) struct Change<K> {
    pub(crate) object: Arc<K>,
    /// As a watch sends it.
    pub(crate) json: Arc<Value>,
    pub(crate) is_deletion: bool,
}

/// An object's namespace, which is empty for a cluster's own, and its name.
pub(crate) type Key = (String, String);

pub(crate) fn key_of(object: &impl Resource) -> Key {
    (object.namespace().unwrap_or_default(), object.name_any())
}

pub(crate) struct Table<K> {
    objects: BTreeMap<Key, Arc<K>>,
    log: Vec<Change<K>>,
    /// A watch that has seen fewer changes than this must list again.
    compacted: usize,
}

impl<K> Default for Table<K> {
    fn default() -> Self {
        Self {
            objects: BTreeMap::new(),
            log: Vec::new(),
            compacted: 0,
        }
    }
}

impl<K: Resource + Serialize> Table<K> {
    pub(crate) fn get(&self, key: &Key) -> Option<&Arc<K>> {
        self.objects.get(key)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Arc<K>> {
        self.objects.values()
    }

    /// How many changes there have been.
    pub(crate) fn position(&self) -> usize {
        self.log.len()
    }

    pub(super) fn log(&self) -> &[Change<K>] {
        &self.log
    }

    /// Absent if they have been compacted away.
    pub(crate) fn changes_from(&self, position: usize) -> Option<&[Change<K>]> {
        self.log
            .get(position..)
            .filter(|_| position >= self.compacted)
    }

    pub(super) fn compact(&mut self) {
        self.compacted = self.log.len();
    }

    pub(super) fn record(&mut self, object: Arc<K>, is_deletion: bool) {
        match is_deletion {
            true => self.objects.remove(&key_of(&*object)),
            false => self.objects.insert(key_of(&*object), object.clone()),
        };
        let json = super::to_json(&object).into();
        self.log.push(Change {
            object,
            json,
            is_deletion,
        });
    }
}
