//! Lets identical pods share one copy of what they have in common.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use sluice_model::RoleId;

#[derive(Clone, Debug, Default)]
pub(super) struct Sharing<T>(HashMap<RoleId, Weak<T>>);

impl<T: Clone + PartialEq> Sharing<T> {
    pub(super) fn share(&mut self, role: RoleId, value: &T) -> Arc<T> {
        let known = self.0.get(&role).and_then(Weak::upgrade);
        if let Some(known) = known.filter(|known| **known == *value) {
            return known;
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, value| value.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        let value = Arc::new(value.clone());
        self.0.insert(role, Arc::downgrade(&value));
        value
    }
}
