//! Lets equal values share one copy.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    sync::{Arc, Weak},
};

use xxhash_rust::xxh3::Xxh3DefaultBuilder;

/// Keeps nothing alive: a value goes with its last user.
#[derive(Clone, Debug)]
pub struct Interner<T>(HashMap<u64, Weak<T>, BuildHasherDefault<DefaultHasher>>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T: Clone + Eq + Hash> Interner<T> {
    pub fn share(&mut self, value: &T) -> Arc<T> {
        let hash = Xxh3DefaultBuilder.hash_one(value);
        let known = self.0.get(&hash).and_then(Weak::upgrade);
        if let Some(known) = known.filter(|known| **known == *value) {
            return known;
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, value| value.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        let value = Arc::new(value.clone());
        self.0.insert(hash, Arc::downgrade(&value));
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_values_share_and_unused_ones_are_forgotten() {
        let mut interner = Interner::default();
        let kept = interner.share(&0);
        for number in 1..10_000 {
            assert_eq!(*interner.share(&number), number);
        }
        assert!(Arc::ptr_eq(&kept, &interner.share(&0)));
        assert!(interner.0.len() < 100, "{}", interner.0.len());
    }
}
