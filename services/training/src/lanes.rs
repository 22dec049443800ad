//! Bounds the jobs that are reconciled at once, so that one namespace's cannot hold up another's.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use tokio::sync::Semaphore;

const MOST_AT_ONCE: usize = 64;
/// A namespace's own admission webhook can make each of its jobs take as long as it likes.
const MOST_PER_NAMESPACE: usize = 16;

pub(crate) struct Lanes {
    overall: Semaphore,
    by_namespace: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl Lanes {
    pub(crate) fn new() -> Self {
        Self {
            overall: Semaphore::new(MOST_AT_ONCE),
            by_namespace: Mutex::default(),
        }
    }

    /// Hold the result for as long as the work lasts.
    pub(crate) async fn enter(&self, namespace: &str) -> impl Sized + use<'_> {
        let own = self.lane(namespace).acquire_owned().await;
        (own, self.overall.acquire().await)
    }

    fn lane(&self, namespace: &str) -> Arc<Semaphore> {
        let mut lanes = (self.by_namespace.lock()).unwrap_or_else(PoisonError::into_inner);
        lanes.retain(|_, lane| Arc::strong_count(lane) > 1);
        let new = || Arc::new(Semaphore::new(MOST_PER_NAMESPACE));
        lanes.entry(namespace.into()).or_insert_with(new).clone()
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_namespace_whose_jobs_hang_leaves_room_for_another() {
        let lanes = Lanes::new();
        let hung: Vec<_> = std::iter::from_fn(|| lanes.enter("a").now_or_never()).collect();
        assert_eq!(hung.len(), MOST_PER_NAMESPACE);
        assert!(lanes.enter("b").now_or_never().is_some());
    }
}
