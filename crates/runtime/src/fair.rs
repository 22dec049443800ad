//! Fair turns between namespaces: [`Tasks`] for work that is spawned, and [`Permits`] for work that
//! waits in place.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use sluice_model::Namespace;
pub use sluice_model::fair::{Slots, Turns};
use tokio::{
    sync::oneshot,
    task::{self, AbortHandle, JoinError, JoinSet},
};

/// Tasks that each hold one of a namespace's slots until they are joined.
pub struct Tasks<T> {
    running: JoinSet<T>,
    namespaces: HashMap<task::Id, Namespace>,
    slots: Slots,
}

impl<T: Send + 'static> Tasks<T> {
    pub fn new(most: usize) -> Self {
        Self {
            running: JoinSet::new(),
            namespaces: HashMap::new(),
            slots: Slots::new(most),
        }
    }

    pub fn slots(&self) -> &Slots {
        &self.slots
    }

    pub fn set_most(&mut self, most: usize) {
        self.slots.set_most(most);
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub fn spawn(
        &mut self,
        namespace: Namespace,
        work: impl Future<Output = T> + Send + 'static,
    ) -> AbortHandle {
        let task = self.running.spawn(work);
        self.slots.take(&namespace);
        self.namespaces.insert(task.id(), namespace);
        task
    }

    /// Absent if there are none. Safe to cancel.
    pub async fn join_next(&mut self) -> Option<Result<T, JoinError>> {
        let ended = self.running.join_next_with_id().await?;
        let id = ended.as_ref().map_or_else(JoinError::id, |(id, _)| *id);
        if let Some(namespace) = self.namespaces.remove(&id) {
            self.slots.release(&namespace);
        }
        Some(ended.map(|(_, outcome)| outcome))
    }
}

/// A semaphore that namespaces share fairly.
#[derive(Clone)]
pub struct Permits(Arc<Mutex<Desk>>);

struct Desk {
    slots: Slots,
    waiting: Turns<(Namespace, oneshot::Sender<Permit>)>,
}

/// Gives its slot back when it is dropped.
pub struct Permit(Permits, Namespace);

impl Permits {
    pub fn new(most: usize) -> Self {
        let (slots, waiting) = (Slots::new(most), Turns::default());
        Self(Arc::new(Mutex::new(Desk { slots, waiting })))
    }

    /// Hold the result for as long as the work lasts. Safe to cancel.
    pub async fn acquire(&self, namespace: &str) -> Option<Permit> {
        let (namespace, (sender, permit)) = (Namespace::from(namespace), oneshot::channel());
        (self.desk().waiting).push_back(namespace.clone(), (namespace, sender));
        self.hand_out();
        permit.await.ok()
    }

    fn desk(&self) -> MutexGuard<'_, Desk> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn hand_out(&self) {
        // Outside the lock, since a permit that nobody receives is dropped, and so takes the lock.
        while let Some((namespace, sender)) = self.next_waiter() {
            sender.send(Permit(self.clone(), namespace)).ok();
        }
    }

    fn next_waiter(&self) -> Option<(Namespace, oneshot::Sender<Permit>)> {
        let mut desk = self.desk();
        let Desk { slots, waiting } = &mut *desk;
        loop {
            let (namespace, sender) = waiting.pop(|it| slots.admit(it))?;
            if !sender.is_closed() {
                slots.take(&namespace);
                return Some((namespace, sender));
            }
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.desk().slots.release(&self.1);
        self.0.hand_out();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_permit_passes_those_who_gave_up_and_another_namespace_need_not_wait() {
        let permits = Permits::new(1);
        let first = permits.acquire("a").now_or_never().unwrap();
        for _ in 0..100_000 {
            assert!(permits.acquire("a").now_or_never().is_none());
        }
        let mut patient = Box::pin(permits.acquire("a"));
        assert!((&mut patient).now_or_never().is_none());
        assert!(permits.acquire("b").now_or_never().is_some());
        drop(first);
        assert!(patient.now_or_never().is_some());
        assert!(permits.desk().slots.is_empty());
    }
}
