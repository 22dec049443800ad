//! A value that is made from files, and made again when they change.

use std::{
    error::Error as _,
    fs,
    path::PathBuf,
    sync::{Arc, PoisonError, RwLock, Weak},
    thread,
    time::Duration,
};

use crate::Error;

/// Contents are compared, since a mounted Secret changes by the swap of a symlink above the files,
/// and a shared file system sends no events.
const POLL: Duration = Duration::from_millis(if cfg!(test) { 20 } else { 1000 });

pub(crate) struct Rotating<T>(Arc<RwLock<Arc<T>>>);

impl<T> Clone for Rotating<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T: Send + Sync + 'static> Rotating<T> {
    /// `load` is given the value in use, if there is one yet. When it fails, that value stays.
    pub(crate) fn start(
        paths: Vec<PathBuf>,
        load: impl Fn(Option<&T>) -> Result<T, Error> + Send + 'static,
    ) -> Result<Self, Error> {
        let loaded = contents(&paths);
        let value = Arc::new(RwLock::new(Arc::new(load(None)?)));
        let weak = Arc::downgrade(&value);
        // Not a task: a file system that hangs must stall nothing else.
        thread::Builder::new()
            .name("tls-files".into())
            .spawn(move || Self::follow(&weak, &paths, loaded, load))
            .map_err(Error::Start)?;
        Ok(Self(value))
    }

    pub(crate) fn current(&self) -> Arc<T> {
        Arc::clone(&self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    fn follow(
        value: &Weak<RwLock<Arc<T>>>,
        paths: &[PathBuf],
        mut loaded: Contents,
        load: impl Fn(Option<&T>) -> Result<T, Error>,
    ) {
        let (mut seen, mut has_warned) = (loaded.clone(), false);
        loop {
            thread::sleep(POLL);
            let Some(value) = value.upgrade().map(Self) else {
                return;
            };
            let now = contents(paths);
            if now != seen {
                // The writer may not have finished.
                (seen, has_warned) = (now, false);
            } else if now != loaded {
                // Tried at every poll, since a certificate may be refused only for being early.
                match load(Some(&value.current())) {
                    Ok(new) => {
                        *value.0.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(new);
                        loaded = now;
                        tracing::info!(?paths, "using changed TLS files");
                    }
                    Err(error) if !has_warned => {
                        has_warned = true;
                        let cause = error.source().map(tracing::field::display);
                        tracing::warn!(%error, cause, "ignoring changed TLS files");
                    }
                    Err(_) => {}
                }
            }
        }
    }
}

type Contents = Vec<Option<Vec<u8>>>;

fn contents(paths: &[PathBuf]) -> Contents {
    // A pipe can be read only once, which is for `load` to do.
    let read = |path: &PathBuf| path.is_file().then(|| fs::read(path).ok())?;
    paths.iter().map(read).collect()
}
