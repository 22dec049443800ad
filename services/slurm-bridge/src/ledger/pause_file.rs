//! Keeps the line's pauses across a restart, so that one unknown refusal cannot fail a second launch.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use super::line::{BacklogId, Refusal};
use crate::record;

const FILE: &str = "pauses.json";

type Paused = Vec<(BacklogId, Refusal)>;

pub(super) struct PauseFile {
    directory: PathBuf,
    saved: Paused,
}

impl PauseFile {
    /// Also returns what it holds. One that is absent or unreadable holds nothing.
    pub(super) fn open(directory: &Path) -> (Self, Paused) {
        let read = || -> io::Result<Paused> {
            Ok(serde_json::from_slice(&fs::read(directory.join(FILE))?)?)
        };
        let saved = read().unwrap_or_else(|error| {
            if error.kind() != ErrorKind::NotFound {
                tracing::warn!(%error, "cannot read {FILE}, so no pause is remembered");
            }
            Vec::new()
        });
        let directory = directory.to_owned();
        (
            Self {
                directory,
                saved: saved.clone(),
            },
            saved,
        )
    }

    /// Writes only a change. If that fails, the next call tries again.
    pub(super) fn save(&mut self, paused: Paused) {
        if paused != self.saved {
            match record::save(&self.directory, FILE, &paused) {
                Ok(()) => self.saved = paused,
                Err(error) => tracing::error!(%error, "cannot write {FILE}"),
            }
        }
    }
}
