//! Sharing the controller between namespaces, so that none can make another wait.
//!
//! [`Turns`] says whose work is next, and [`Slots`] whether that namespace may start more of it.
//! [`Tasks`] and [`Permits`] apply them to work that is spawned, and to work that waits in place.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use sluice_model::Namespace;
use tokio::{
    sync::oneshot,
    task::{self, AbortHandle, JoinError, JoinSet},
};

/// A namespace may hold this many slots for each that is still free. Alone, it gets 29 of 32.
const HELD_PER_FREE: usize = 8;
/// Slots beyond the limit, only for namespaces that hold none.
const SPARE: usize = 32;

/// A queue for each namespace, served round-robin.
#[derive(Debug)]
pub(crate) struct Turns<T> {
    /// None is empty.
    lines: HashMap<Namespace, VecDeque<T>>,
    ring: VecDeque<Namespace>,
    len: usize,
}

impl<T> Default for Turns<T> {
    fn default() -> Self {
        Self {
            lines: HashMap::new(),
            ring: VecDeque::new(),
            len: 0,
        }
    }
}

impl<T> Turns<T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn len_of(&self, namespace: &Namespace) -> usize {
        self.lines.get(namespace).map_or(0, VecDeque::len)
    }

    pub(crate) fn push_back(&mut self, namespace: Namespace, item: T) {
        self.line_to_join(namespace).push_back(item);
    }

    /// Ahead of its own namespace's, but not of any other's.
    pub(crate) fn push_front(&mut self, namespace: Namespace, item: T) {
        self.line_to_join(namespace).push_front(item);
    }

    fn line_to_join(&mut self, namespace: Namespace) -> &mut VecDeque<T> {
        self.len += 1;
        self.lines.entry(namespace).or_insert_with_key(|namespace| {
            self.ring.push_back(namespace.clone());
            VecDeque::new()
        })
    }

    /// The first item of the next namespace that passes the test.
    pub(crate) fn pop(&mut self, may_go: impl FnMut(&Namespace) -> bool) -> Option<T> {
        let namespace = self.ring.remove(self.ring.iter().position(may_go)?)?;
        let line = self.lines.get_mut(&namespace)?;
        let item = line.pop_front()?;
        self.len -= 1;
        match line.is_empty() {
            true => drop(self.lines.remove(&namespace)),
            false => self.ring.push_back(namespace),
        }
        Some(item)
    }
}

/// Counts requests in flight. Taking turns is not enough: a namespace whose requests hang, behind
/// an admission webhook of its own, would soon hold every slot.
#[derive(Debug)]
pub(crate) struct Slots {
    most: usize,
    held: HashMap<Namespace, usize>,
    total: usize,
}

impl Slots {
    pub(crate) fn new(most: usize) -> Self {
        Self {
            most,
            held: HashMap::new(),
            total: 0,
        }
    }

    pub(crate) fn admit(&self, namespace: &Namespace) -> bool {
        let free = self.most.saturating_sub(self.total);
        let is_fair = |held: &usize| *held < HELD_PER_FREE * free;
        self.total < self.most + SPARE && self.held.get(namespace).is_none_or(is_fair)
    }

    pub(crate) fn take(&mut self, namespace: &Namespace) {
        *self.held.entry(namespace.clone()).or_default() += 1;
        self.total += 1;
    }

    fn release(&mut self, namespace: &Namespace) {
        if let Some(held) = self.held.get_mut(namespace) {
            *held -= 1;
            self.total -= 1;
            if *held == 0 {
                self.held.remove(namespace);
            }
        }
    }
}

/// Tasks that each hold one of a namespace's slots until they are joined.
pub(crate) struct Tasks<T> {
    running: JoinSet<T>,
    namespaces: HashMap<task::Id, Namespace>,
    slots: Slots,
}

impl<T: Send + 'static> Tasks<T> {
    pub(crate) fn new(most: usize) -> Self {
        Self {
            running: JoinSet::new(),
            namespaces: HashMap::new(),
            slots: Slots::new(most),
        }
    }

    pub(crate) fn slots(&self) -> &Slots {
        &self.slots
    }

    pub(crate) fn set_most(&mut self, most: usize) {
        self.slots.most = most;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub(crate) fn spawn(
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
    pub(crate) async fn join_next(&mut self) -> Option<Result<T, JoinError>> {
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
pub(crate) struct Permits(Arc<Mutex<Desk>>);

struct Desk {
    slots: Slots,
    waiting: Turns<(Namespace, oneshot::Sender<Permit>)>,
}

/// Gives its slot back when it is dropped.
pub(crate) struct Permit(Permits, Namespace);

impl Permits {
    pub(crate) fn new(most: usize) -> Self {
        let (slots, waiting) = (Slots::new(most), Turns::default());
        Self(Arc::new(Mutex::new(Desk { slots, waiting })))
    }

    /// Hold the result for as long as the work lasts. Safe to cancel.
    pub(crate) async fn acquire(&self, namespace: &str) -> Option<Permit> {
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
    fn namespaces_take_turns_and_each_keeps_its_order() {
        let mut turns = Turns::default();
        for item in ["a1", "a2", "a3", "b1", "c1", "b2"] {
            turns.push_back(item[..1].into(), item);
        }
        assert_eq!(turns.pop(|it| it.as_str() != "a"), Some("b1"));
        let rest: Vec<_> = std::iter::from_fn(|| turns.pop(|_| true)).collect();
        assert_eq!(rest, ["a1", "c1", "b2", "a2", "a3"]);
        assert!(turns.is_empty() && turns.lines.is_empty());
    }

    #[test]
    fn one_namespace_gets_nearly_every_slot_and_those_that_hang_shut_nobody_out() {
        let mut slots = Slots::new(32);
        let mut fill = |namespace: &str| {
            let mut taken = 0;
            while slots.admit(&namespace.into()) {
                slots.take(&namespace.into());
                taken += 1;
            }
            taken
        };
        assert_eq!(["a", "b", "c", "d"].map(&mut fill), [29, 3, 1, 1]);
        let more: usize = (0..100).map(|number| fill(&number.to_string())).sum();
        assert_eq!(34 + more, 32 + SPARE);
    }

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
        assert_eq!(permits.desk().slots.total, 0);
    }
}
