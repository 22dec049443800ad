//! Keeps the image cache to its size.

use std::{io, thread, time::Duration};

use sluice_runner::Store;

use crate::Config;

/// On a thread of its own, since deleting an image can take minutes, which no shutdown should wait for.
pub(crate) fn keep_pruned(store: Store, config: &Config) -> io::Result<()> {
    let limit_bytes = config.image_cache_size;
    let pause = (2 * config.storage_delay).max(Duration::from_secs(1));
    let prune = move || {
        loop {
            // First, in case another bridge has only just pruned.
            thread::sleep(pause);
            if let Err(error) = store.prune_images(limit_bytes) {
                tracing::warn!(%error, "the image cache cannot be pruned");
            }
        }
    };
    thread::Builder::new().spawn(prune).map(drop)
}
