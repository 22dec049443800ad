//! JSON patches that name only the fields they change.

use json_patch::{AddOperation, Patch, PatchOperation, RemoveOperation, jsonptr::PointerBuf};
use kube::core::DynamicObject;
use serde_json::{Value, json};

/// Each edit is worked out from the original object, so no two may touch the same field.
#[derive(Default)]
pub(super) struct Edits(Vec<PatchOperation>);

impl Edits {
    /// Sets a field outside `metadata`, creating any missing parents.
    pub(super) fn set(&mut self, object: &DynamicObject, path: &[&str], value: Value) {
        let mut current = &object.data;
        for (depth, name) in path.iter().enumerate() {
            current = child(current, name);
            if current.is_null() {
                let (present, missing) = path.split_at(depth + 1);
                let wrap = |inner, name: &&str| json!({*name: inner});
                return self.add(present, missing.iter().rfold(value, wrap));
            }
        }
        if *current != value {
            self.add(path, value);
        }
    }

    /// Appends to a list outside `metadata`, creating it if need be.
    pub(super) fn push(&mut self, object: &DynamicObject, path: &[&str], item: Value) {
        let list = path.iter().fold(&object.data, |at, name| child(at, name));
        match list {
            Value::Array(_) => self.add(&[path, &["-"]].concat(), item),
            _ => self.set(object, path, json!([item])),
        }
    }

    /// Sets or removes one annotation.
    pub(super) fn annotate(&mut self, object: &DynamicObject, key: &str, value: Option<&str>) {
        let annotations = object.metadata.annotations.as_ref();
        if annotations.and_then(|all| all.get(key)).map(String::as_str) == value {
            return;
        }
        let is_made = |edit: &PatchOperation| edit.path() == "/metadata/annotations";
        match (annotations.is_some() || self.0.iter().any(is_made), value) {
            (_, None) => self.remove(&["metadata", "annotations", key]),
            (true, Some(value)) => self.add(&["metadata", "annotations", key], json!(value)),
            (false, Some(value)) => self.add(&["metadata", "annotations"], json!({key: value})),
        }
    }

    pub(super) fn remove(&mut self, path: &[&str]) {
        let path = PointerBuf::from_tokens(path.iter().copied());
        self.0
            .push(PatchOperation::Remove(RemoveOperation { path }));
    }

    fn add(&mut self, path: &[&str], value: Value) {
        let path = PointerBuf::from_tokens(path.iter().copied());
        self.0
            .push(PatchOperation::Add(AddOperation { path, value }));
    }
}

fn child<'a>(parent: &'a Value, name: &str) -> &'a Value {
    match name.parse::<usize>() {
        Ok(index) => &parent[index],
        Err(_) => &parent[name],
    }
}

impl From<Edits> for Patch {
    fn from(edits: Edits) -> Self {
        Self(edits.0)
    }
}
