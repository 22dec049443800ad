//! Repeating each pod's progress in Gödel's annotations.

use std::{collections::BTreeMap, time::Duration};

use serde_json::json;
use sluice_controller_core::{
    Agenda, Context, Instant, Pod, Slots, Update, View,
    request::{Call, StatusWrite},
};
use sluice_model::{Binding, Labels, NodeName, PodUid, PoolName, Progress, State};
use sluice_workloads::{
    ObjectKind,
    godel::{self, Marks, PodState},
};

/// Most pods are bound within this, and their binding carries the annotations.
const DELAY: Duration = Duration::from_secs(1);

/// The pods whose annotations may be out of date.
#[derive(Debug, Default)]
pub(super) struct Mirror(Agenda<PodUid>);

impl Mirror {
    pub(super) fn update(&mut self, update: &Update, context: &Context) {
        let workloads = context.view.workloads;
        let mut mark = |pod: &Pod| self.mark_dirty(&pod.digest.id.uid, DELAY, context);
        match update {
            Update::Pod(uid) => self.mark_dirty(uid, DELAY, context),
            Update::Progress(key) => workloads.members(key).for_each(&mut mark),
            Update::StreamOpened => workloads.pods().for_each(&mut mark),
            _ => {}
        }
    }

    pub(super) fn mark_dirty(&mut self, uid: &PodUid, delay: Duration, context: &Context) {
        let pod = context.view.workloads.pod(uid);
        if let Some(pod) = pod.filter(|pod| pod.digest.ours && context.is_reporting) {
            self.0
                .add(&pod.digest.namespace, uid, context.now.instant + delay);
        }
    }

    pub(super) fn next_write_due(&self) -> Option<Instant> {
        self.0.due()
    }

    pub(super) fn next_write(
        &mut self,
        slots: &Slots,
        context: &Context,
    ) -> Option<(PodUid, StatusWrite)> {
        loop {
            let uid = self.0.next(context.now.instant, |it| slots.admit(it))?;
            if let Some(write) = write(&uid, context.view) {
                return Some((uid, write));
            }
        }
    }
}

fn write(uid: &PodUid, view: View) -> Option<StatusWrite> {
    let pod = view.workloads.pod(uid).filter(|pod| pod.is_active())?;
    let corrections = corrections(pod, state_of(pod, view)?, view);
    (!corrections.is_empty()).then(|| {
        let patch = json!({"metadata": {"uid": uid.as_str(), "annotations": corrections}});
        StatusWrite::new(
            &pod.digest.namespace,
            Call::Merge(ObjectKind::POD, pod.digest.id.name.clone(), patch),
        )
    })
}

/// The annotations for a pod that is being bound. A binding cannot remove one, so that is left to a later write.
pub(super) fn of_binding(pod: &Pod, binding: &Binding, view: View) -> Vec<(&'static str, String)> {
    let assumed = |pool| PodState::Assumed(pool, &binding.node, Some(binding.slot));
    let corrections =
        pool_of(pod, &binding.node, view).map(|it| corrections(pod, assumed(it), view));
    (corrections.into_iter().flatten())
        .filter_map(|(key, value)| Some((key, value?)))
        .collect()
}

fn corrections(pod: &Pod, state: PodState, view: View) -> BTreeMap<&'static str, Option<String>> {
    let truth = godel::View {
        state,
        passed_over: progress_of(pod, view).map(|it| &it.passed_over[..]),
        created_at: pod.digest.created_at,
    };
    truth.corrections(pod.detail::<Marks>().map_or(&Labels::new(), |it| &it.shown))
}

fn progress_of<'a>(pod: &Pod, view: View<'a>) -> Option<&'a Progress> {
    view.workloads
        .get(pod.home.as_ref()?)?
        .heard
        .progress
        .as_ref()
}

fn pool_of<'a>(pod: &Pod, node: &NodeName, view: View<'a>) -> Option<&'a PoolName> {
    let told = progress_of(pod, view).and_then(|it| it.pool.as_ref());
    told.or_else(|| Some(view.inventory.pool_of(view.inventory.node(node)?)))
}

/// Absent until the queue has spoken.
fn state_of<'a>(pod: &'a Pod, view: View<'a>) -> Option<PodState<'a>> {
    let progress = progress_of(pod, view)?;
    if let Some(node) = pod.digest.node.as_ref().or(pod.digest.pin.as_ref()) {
        return Some(PodState::Assumed(pool_of(pod, node, view)?, node, None));
    }
    let (State::Dispatched | State::Assumed | State::Running, Some(pool)) =
        (progress.state, &progress.pool)
    else {
        return Some(PodState::Pending);
    };
    // The queue names a gang's nodes, and only its order to bind says which is whose.
    let share = |nodes: &'a [NodeName]| {
        let waiting = (view.workloads.members(pod.home.as_ref()?)).filter(|it| it.is_waiting());
        let mut shares = nodes.iter().zip(waiting);
        shares.find_map(|(node, it)| (it.digest.id.uid == pod.digest.id.uid).then_some(node))
    };
    let placed = share(&progress.nodes).filter(|_| progress.state == State::Assumed);
    let state = (placed.map(|node| PodState::Assumed(pool, node, None)))
        .or_else(|| Some(PodState::Nominated(pool, share(&progress.promised)?)));
    Some(state.unwrap_or(PodState::Dispatched(pool)))
}
