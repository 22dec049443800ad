//! Sharing a service between namespaces, so that none can make another wait.
//!
//! [`Turns`] says whose work is next, and [`Slots`] whether that namespace may start more of it.

use std::collections::{HashMap, VecDeque};

use crate::Namespace;

/// A namespace may hold this many slots for each that is still free. Alone, it gets 29 of 32.
const HELD_PER_FREE: usize = 8;
/// Slots beyond the limit, only for namespaces that hold none.
const SPARE: usize = 32;

/// A queue for each namespace, served round-robin.
#[derive(Debug)]
pub struct Turns<T> {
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
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn len_of(&self, namespace: &Namespace) -> usize {
        self.lines.get(namespace).map_or(0, VecDeque::len)
    }

    pub fn push_back(&mut self, namespace: Namespace, item: T) {
        self.line_to_join(namespace).push_back(item);
    }

    /// Ahead of its own namespace's, but not of any other's.
    pub fn push_front(&mut self, namespace: Namespace, item: T) {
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
    pub fn pop(&mut self, may_go: impl FnMut(&Namespace) -> bool) -> Option<T> {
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
pub struct Slots {
    most: usize,
    held: HashMap<Namespace, usize>,
    total: usize,
}

impl Slots {
    pub fn new(most: usize) -> Self {
        Self {
            most,
            held: HashMap::new(),
            total: 0,
        }
    }

    pub fn admit(&self, namespace: &Namespace) -> bool {
        let free = self.most.saturating_sub(self.total);
        let is_fair = |held: &usize| *held < HELD_PER_FREE * free;
        self.total < self.most + SPARE && self.held.get(namespace).is_none_or(is_fair)
    }

    pub fn take(&mut self, namespace: &Namespace) {
        *self.held.entry(namespace.clone()).or_default() += 1;
        self.total += 1;
    }

    pub fn set_most(&mut self, most: usize) {
        self.most = most;
    }

    pub fn is_empty(&self) -> bool {
        self.total == 0
    }

    pub fn release(&mut self, namespace: &Namespace) {
        if let Some(held) = self.held.get_mut(namespace) {
            *held -= 1;
            self.total -= 1;
            if *held == 0 {
                self.held.remove(namespace);
            }
        }
    }
}

#[cfg(test)]
mod tests {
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
}
