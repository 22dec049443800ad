//! Noticing that a value has changed, without keeping a copy of it for every job.

use std::hash::Hash;

use xxhash_rust::xxh3::Xxh3Default;

/// Bytes, since a `u128` would pad whatever holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fingerprint([u8; 16]);

impl Fingerprint {
    pub(crate) fn of(value: &impl Hash) -> Self {
        let mut hasher = Xxh3Default::new();
        value.hash(&mut hasher);
        Self(hasher.digest128().to_ne_bytes())
    }
}
