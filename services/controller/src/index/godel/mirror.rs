//! Repeating each pod's progress in Gödel's annotations, if `controller.godel_mirror` is set.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use sluice_model::{Binding, NodeName, PodUid, PoolName, Progress, State, WorkloadKey};
use sluice_workloads::godel::{Stage, View};

use super::{Subject, Write};
use crate::{
    digest::NO_LABELS,
    index::{Index, Pod},
};

/// Most pods are bound within this, and their binding carries the annotations.
const DELAY: Duration = Duration::from_secs(1);

impl Index {
    pub(super) fn suspect_annotations(&mut self, uid: &PodUid, now: Instant) {
        if self.godel.is_mirrored && self.pod(uid).is_some_and(|pod| pod.digest.ours) {
            self.suspect(Subject::Pod(uid.clone()), now + DELAY);
        }
    }

    /// The queue has news of this workload.
    pub(crate) fn suspect_godel_mirror(&mut self, key: &WorkloadKey, now: Instant) {
        if self.godel.is_mirrored {
            let uids = self.members(key).map(|pod| pod.digest.id.uid.clone());
            for uid in uids.collect::<Vec<_>>() {
                self.suspect(Subject::Pod(uid), now + DELAY);
            }
        }
    }

    pub(super) fn restart_annotations(&mut self, now: Instant) {
        if self.godel.is_mirrored {
            for uid in Vec::from_iter(self.pods.keys().cloned()) {
                self.suspect_annotations(&uid, now);
            }
        }
    }

    /// A binding cannot remove an annotation, so that is left to a later write.
    pub(super) fn mirror_of_binding(
        &self,
        pod: &Pod,
        binding: &Binding,
    ) -> impl Iterator<Item = (&'static str, String)> {
        let pool = (self.godel.is_mirrored).then(|| self.pool_of(pod, &binding.node));
        let assumed = |pool| Stage::Assumed(pool, &binding.node, Some(binding.slot));
        let corrections = pool.flatten().map(|it| self.corrections(pod, assumed(it)));
        (corrections.into_iter().flatten()).filter_map(|(key, value)| Some((key, value?)))
    }

    pub(super) fn annotation_write(&self, uid: &PodUid) -> Option<Write> {
        let pod = self.pod(uid).filter(|pod| pod.is_active())?;
        let corrections = self.corrections(pod, self.stage_of(pod)?);
        let (namespace, id) = (pod.digest.namespace.clone(), pod.digest.id.clone());
        (!corrections.is_empty()).then_some(Write::Annotate(namespace, id, corrections))
    }

    fn corrections(&self, pod: &Pod, stage: Stage) -> BTreeMap<&'static str, Option<String>> {
        let view = View {
            stage,
            passed_over: self.progress_of(pod).map(|it| &it.passed_over[..]),
            created_at: pod.digest.created_at,
        };
        view.corrections(pod.digest.godel.as_ref().map_or(&NO_LABELS, |it| &it.shown))
    }

    fn progress_of(&self, pod: &Pod) -> Option<&Progress> {
        self.workloads.get(pod.home.as_ref()?)?.mirror.progress()
    }

    fn pool_of(&self, pod: &Pod, node: &NodeName) -> Option<&PoolName> {
        let told = self.progress_of(pod).and_then(|it| it.pool.as_ref());
        told.or_else(|| Some(self.pools.of_node(&self.nodes.get(node)?.labels)))
    }

    /// Absent until the queue has spoken.
    fn stage_of<'a>(&'a self, pod: &'a Pod) -> Option<Stage<'a>> {
        let progress = self.progress_of(pod)?;
        if let Some(node) = pod.digest.node.as_ref().or(pod.digest.pin.as_ref()) {
            return Some(Stage::Assumed(self.pool_of(pod, node)?, node, None));
        }
        let (State::Dispatched | State::Assumed | State::Running, Some(pool)) =
            (progress.state, &progress.pool)
        else {
            return Some(Stage::Pending);
        };
        // The queue names a gang's nodes, and only its order to bind says which is whose.
        let share = |nodes: &'a [NodeName]| {
            let waiting = (self.members(pod.home.as_ref()?)).filter(|it| it.is_waiting());
            let mut shares = nodes.iter().zip(waiting);
            shares.find_map(|(node, it)| (it.digest.id.uid == pod.digest.id.uid).then_some(node))
        };
        let placed = share(&progress.nodes).filter(|_| progress.state == State::Assumed);
        let stage = (placed.map(|node| Stage::Assumed(pool, node, None)))
            .or_else(|| Some(Stage::Nominated(pool, share(&progress.promised)?)));
        Some(stage.unwrap_or(Stage::Dispatched(pool)))
    }
}
