//! Jobs under one ResourceQuota create their pods one Job at a time, so that none gets half of them.

use std::{collections::VecDeque, time::Duration};

use sluice_model::{Namespace, WorkloadKey};

use crate::{tables::Map, time::Instant};

/// Between two tries by the first Job of a line. The others cost nothing while they wait.
const PAUSE: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub(super) struct QuotaTurns {
    /// In each namespace with a quota, the Job that was last let create its pods, and when.
    holders: Map<Namespace, (WorkloadKey, Instant)>,
    /// The first of each stays there while it tries.
    lines: Map<Namespace, VecDeque<WorkloadKey>>,
    next_try: Option<Instant>,
}

impl QuotaTurns {
    pub(super) fn holder(&self, namespace: &Namespace) -> Option<&(WorkloadKey, Instant)> {
        self.holders.get(namespace)
    }

    pub(super) fn take(&mut self, key: &WorkloadKey, now: Instant) {
        (self.holders).insert(key.namespace.clone(), (key.clone(), now));
        if let Some(line) = self.lines.get_mut(&key.namespace) {
            line.pop_front_if(|first| first == key);
        }
    }

    pub(super) fn wait(&mut self, key: WorkloadKey, now: Instant) {
        let line = self.lines.entry(key.namespace.clone()).or_default();
        if line.front() != Some(&key) {
            line.push_back(key);
        }
        self.next_try.get_or_insert(now + PAUSE);
    }

    pub(super) fn next_try(&self) -> Option<Instant> {
        self.next_try
    }

    /// The first Job of each line that still waits, if it is time for them to try again.
    pub(super) fn due(
        &mut self,
        now: Instant,
        still_waits: impl Fn(&WorkloadKey) -> bool,
    ) -> Vec<WorkloadKey> {
        if self.next_try.is_none_or(|at| now < at) {
            return Vec::new();
        }
        self.lines.retain(|_, line| {
            while line.pop_front_if(|first| !still_waits(first)).is_some() {}
            !line.is_empty()
        });
        self.next_try = (!self.lines.is_empty()).then(|| now + PAUSE);
        let firsts = self.lines.values().filter_map(VecDeque::front);
        firsts.cloned().collect()
    }
}
