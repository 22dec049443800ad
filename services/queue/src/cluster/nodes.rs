//! What a change of inventory means for jobs: nodes that are overfull, and nodes that are avoided.

use std::{collections::BTreeSet, mem, sync::Arc};

use rustc_hash::FxHashMap;
use sluice_model::{Change, InventoryChange, JobId, NodeName, Resources, Time};

use super::{Cluster, health::Streak};
use crate::job::Job;

impl Cluster {
    pub(crate) fn change_inventory(&mut self, mut change: InventoryChange) {
        let mut node_changed = None;
        match &mut change {
            InventoryChange::PutHeadroom(namespace, headroom) => {
                if self.headrooms.put(namespace.clone(), mem::take(headroom)) {
                    let inside =
                        (self.jobs.iter()).filter(|it| it.1.job.record.key.namespace == *namespace);
                    self.unsettled.extend(inside.map(|(id, _)| id));
                }
                return;
            }
            InventoryChange::PutNode(node) => {
                let is_avoided = self.health.avoidance(&node.name).is_some();
                if node.avoided != is_avoided {
                    Arc::make_mut(node).avoided = is_avoided;
                }
                self.lanes.renew_hope();
                node_changed = Some(node.name.clone());
            }
            InventoryChange::RemoveNode(name) => {
                self.health.clear(name);
                node_changed = Some(name.clone());
            }
            InventoryChange::PutUnmanagedPod(unmanaged_pod) => {
                let former = self.inventory.node_of(&unmanaged_pod.uid).cloned();
                (former.into_iter().chain([unmanaged_pod.node.clone()]))
                    .for_each(|it| self.recount(it));
                if unmanaged_pod.placeholder {
                    self.places.keep(unmanaged_pod, &self.inventory);
                }
            }
            InventoryChange::RemoveUnmanagedPod(uid) => {
                if let Some(node) = self.inventory.node_of(uid).cloned() {
                    self.recount(node);
                }
                self.places.remove(uid);
            }
            _ => {}
        }
        let pools = self.inventory.pools.len();
        for (pool, change) in self.inventory.apply(change) {
            let feed = self.feeds.entry(pool).or_default();
            feed.push(Change::Inventory(change));
        }
        if self.inventory.pools.len() > pools {
            self.unsettled.extend(self.jobs.keys());
        }
        if let Some(node) = node_changed {
            self.unsettled.extend(jobs_on(&self.by_node, &node));
            self.places.recharge_on(&node, &self.inventory);
            self.recount(node);
        }
        self.charge_places();
    }

    /// Has a node's row written again, and its room counted again.
    fn recount(&mut self, node: NodeName) {
        if let Some(changed) = &mut self.changed_nodes {
            changed.insert(node.clone());
        }
        self.overfull.entry(node).or_default();
    }

    /// Works out by how much each node in `overfull` is overfull, and drops those that are not.
    /// That happens when other schedulers' pods come to a full node, or when a node shrinks.
    pub(super) fn count_overfull(&mut self) {
        if self.overfull.is_empty() || self.unsettled.is_empty() {
            return;
        }
        let suspects = mem::take(&mut self.overfull).into_keys();
        let mut used: FxHashMap<_, _> = suspects
            .map(|node| (node.clone(), self.inventory.requests_on(&node)))
            .collect();
        // As a term begins, `by_node` is empty and every job is unsettled.
        let mut jobs: BTreeSet<_> = self.unsettled.clone();
        jobs.extend(used.keys().flat_map(|node| jobs_on(&self.by_node, node)));
        let entries = jobs.iter().filter_map(|id| self.jobs.get(id));
        for (node, request) in entries.flat_map(|entry| entry.job.requests()) {
            if let Some(total) = used.get_mut(node) {
                total.add(request);
            }
        }
        let excess = |(node, mut total): (NodeName, Resources)| {
            total.subtract(&self.inventory.nodes.get(&node)?.allocatable);
            (!total.is_empty()).then_some((node, total))
        };
        self.overfull = used.into_iter().filter_map(excess).collect();
    }

    /// For the start of a term, before any node is put.
    pub(crate) fn remember_avoided(&mut self, nodes: Vec<(NodeName, Streak)>) {
        for (node, streak) in nodes {
            self.health.put(node, streak);
        }
    }

    pub(crate) fn avoided_nodes(&self) -> usize {
        self.health.avoided_nodes()
    }

    /// Learns from the pods of a job that have ended since its last commit.
    pub(super) fn note_pod_ends(&mut self, job: &Job, now: Time) {
        for end in &job.journal.pod_ends {
            let has_changed = match end.succeeded {
                true => self.health.clear(&end.node),
                false if !self.inventory.nodes.contains_key(&end.node) => false,
                false => self.health.note_failure(&end.node, job.record.id, now),
            };
            if has_changed {
                self.review_avoidance(end.node.clone());
            }
        }
    }

    pub(super) fn expire_avoidance(&mut self, now: Time) {
        while let Some(node) = self.health.next_expired(now) {
            self.review_avoidance(node);
        }
    }

    fn review_avoidance(&mut self, name: NodeName) {
        let (node, streak) = (
            self.inventory.nodes.get(&name),
            self.health.avoidance(&name),
        );
        match node
            .filter(|node| node.avoided != streak.is_some())
            .cloned()
        {
            Some(node) => {
                match streak.map(|it| &it.jobs) {
                    Some(jobs) => {
                        tracing::warn!(node = %name, ?jobs, "jobs keep failing on a node, so it is used last");
                    }
                    None => tracing::info!(node = %name, "a node is no longer avoided"),
                }
                self.change_inventory(InventoryChange::PutNode(node));
            }
            None => self.recount(name),
        }
    }
}

fn jobs_on<'a>(
    by_node: &'a BTreeSet<(NodeName, JobId)>,
    node: &NodeName,
) -> impl Iterator<Item = JobId> + use<'a> {
    let all = (node.clone(), JobId(i64::MIN))..=(node.clone(), JobId(i64::MAX));
    by_node.range(all).map(|on| on.1)
}
