//! Nodes on which job after job fails.
//!
//! Such a node is *avoided*: it is used last, but never taken out of service, since the fault may be
//! the jobs' own, and any tenant can make its jobs fail.

use std::{collections::BTreeSet, time::Duration};

use rustc_hash::FxHashMap;
use sluice_model::{JobId, NodeName, Time};

use crate::job::{Nodes, PodEnd};

const JOBS_IN_A_ROW: usize = 3;
/// Counted from the last failure. A success ends it sooner.
const AVOIDED_FOR: Duration = Duration::from_mins(30);

/// The last few jobs to fail on a node, with no success there since.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Streak {
    pub jobs: Vec<JobId>,
    pub avoided_until: Option<Time>,
}

#[derive(Default)]
pub(super) struct Health {
    streaks: FxHashMap<NodeName, Streak>,
    avoided: BTreeSet<(Time, NodeName)>,
}

impl Health {
    /// Absent unless the node is avoided.
    pub(super) fn avoidance(&self, node: &NodeName) -> Option<&Streak> {
        (self.streaks.get(node)).filter(|it| it.avoided_until.is_some())
    }

    pub(super) fn avoided_nodes(&self) -> usize {
        self.avoided.len()
    }

    pub(super) fn put(&mut self, node: NodeName, streak: Streak) {
        self.clear(&node);
        (self.avoided).extend(streak.avoided_until.map(|until| (until, node.clone())));
        self.streaks.insert(node, streak);
    }

    /// Learns from pods of a job that have ended. Returns the nodes that are avoided, or were until now.
    pub(super) fn note(
        &mut self,
        ends: &[PodEnd],
        job: JobId,
        nodes: &Nodes,
        now: Time,
    ) -> Vec<NodeName> {
        let changed = ends.iter().filter(|end| match end.succeeded {
            true => self.clear(&end.node),
            false => nodes.contains_key(&end.node) && self.note_failure(&end.node, job, now),
        });
        changed.map(|end| end.node.clone()).collect()
    }

    /// Returns whether the node is avoided.
    fn note_failure(&mut self, node: &NodeName, job: JobId, now: Time) -> bool {
        let mut streak = self.streaks.get(node).cloned().unwrap_or_default();
        if !streak.jobs.contains(&job) {
            streak.jobs.push(job);
            (streak.jobs).drain(..streak.jobs.len().saturating_sub(JOBS_IN_A_ROW));
        }
        let is_avoided = streak.jobs.len() == JOBS_IN_A_ROW;
        streak.avoided_until = is_avoided.then(|| now + AVOIDED_FOR);
        self.put(node.clone(), streak);
        is_avoided
    }

    /// For a success on the node, or its removal. Returns whether it was avoided.
    pub(super) fn clear(&mut self, node: &NodeName) -> bool {
        let until = self.streaks.remove(node).and_then(|it| it.avoided_until);
        until.is_some_and(|until| self.avoided.remove(&(until, node.clone())))
    }

    pub(super) fn wake_at(&self) -> Option<Time> {
        self.avoided.first().map(|(until, _)| *until)
    }

    /// A node whose time is up. Its streak stays, so one more failure has it avoided again.
    pub(super) fn next_expired(&mut self, now: Time) -> Option<NodeName> {
        self.wake_at().filter(|&until| until <= now)?;
        let (_, node) = self.avoided.pop_first()?;
        self.streaks.get_mut(&node)?.avoided_until = None;
        Some(node)
    }
}
