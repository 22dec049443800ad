//! What the cache's directory holds.
//!
//! Each name is a *stem* and an ending. A stem is a key, which is a hash, and for most kinds a dash
//! and a random word. So a name is used once, and no node can remember anything false about it.
//! Version 0.1.0 wrote no random words, and its pods make no claims.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
};

use crate::{
    files::{list, unique},
    names::split,
};

/// In an image. Its time is that of the image's last use.
pub(super) const CONFIG_FILE: &str = "config.json";
/// With a stem, names an empty file in a pod's private directory: the pod's claim on that stem.
pub(super) const CLAIM_PREFIX: &str = "image.";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    /// `root/`, and the image's configuration.
    Image,
    /// Apptainer's own cache for one source, which spares `Always` a download.
    Layers,
    /// A pull or an unpacking that has not finished.
    Partial,
    /// Holds the key of the image that a source last gave.
    Pointer,
    /// Says that some pod is making this key.
    Turn,
    /// An empty file that version 0.1.0 left.
    Lock,
    /// Says that the next pruning deletes all with this stem. No pod may begin to use it.
    Doom,
    /// Is being deleted.
    Trash,
}

const ENDINGS: [(Kind, &str); 8] = [
    (Kind::Image, ""),
    (Kind::Layers, "layers"),
    (Kind::Partial, "partial"),
    (Kind::Pointer, "pulled"),
    (Kind::Turn, "turn"),
    (Kind::Lock, "lock"),
    (Kind::Doom, "doomed"),
    (Kind::Trash, "trash"),
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Item {
    pub(super) stem: String,
    pub(super) kind: Kind,
}

impl Item {
    /// With a stem that has never been used.
    pub(super) fn new(key: &str, kind: Kind) -> Self {
        Self::shared(&format!("{key}-{}", unique()), kind)
    }

    /// With the same name for every pod.
    pub(super) fn shared(key: &str, kind: Kind) -> Self {
        Self {
            stem: key.into(),
            kind,
        }
    }

    fn parse(name: &str) -> Option<Self> {
        let (stem, ending) = split(name, '.');
        let (kind, _) = ENDINGS
            .iter()
            .find(|(_, known)| *known == ending.unwrap_or_default())?;
        let item = Self::shared(stem, *kind);
        let is_hash = |key: &str| key.len() == 64 && key.bytes().all(|b| b.is_ascii_hexdigit());
        is_hash(item.key()).then_some(item)
    }

    pub(super) fn key(&self) -> &str {
        split(&self.stem, '-').0
    }

    pub(super) fn as_kind(&self, kind: Kind) -> Self {
        Self::shared(&self.stem, kind)
    }

    pub(super) fn path(&self, directory: &Path) -> PathBuf {
        let ending = ENDINGS.iter().find(|(kind, _)| *kind == self.kind);
        directory
            .join(&self.stem)
            .with_extension(ending.map_or("", |(_, ending)| ending))
    }
}

/// One listing of the directory.
pub(super) struct Listing(BTreeSet<Item>);

impl Listing {
    pub(super) fn read(directory: &Path) -> io::Result<Self> {
        let names = list(directory)?;
        Ok(Self(
            names.iter().filter_map(|name| Item::parse(name)).collect(),
        ))
    }

    pub(super) fn all(&self, kind: Kind) -> impl Iterator<Item = &Item> {
        self.0.iter().filter(move |item| item.kind == kind)
    }

    pub(super) fn has(&self, item: &Item) -> bool {
        self.0.contains(item)
    }

    pub(super) fn usable(&self, kind: Kind) -> impl Iterator<Item = &Item> {
        self.all(kind)
            .filter(|item| !self.has(&item.as_kind(Kind::Doom)))
    }

    /// Of two with one key, every pod takes the same, so that the other falls out of use.
    pub(super) fn find(&self, key: &str, kind: Kind) -> Option<Item> {
        self.usable(kind).find(|item| item.key() == key).cloned()
    }
}
