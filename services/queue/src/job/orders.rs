//! What a settled job asks of the controller.

use rustc_hash::FxHashSet;
use sluice_model::{
    Binding, Member, Order, Phase, PodRef, Progress, State, Suspension, WorkloadKey,
};

use super::{
    cause::Cause,
    pods::Pods,
    preemption::Preemptee,
    slot::{Occupancy, Slot},
    traits::PodMaker,
    workload::is_live,
    world::Timing,
};

/// The pods that must go because their job has ended without them. For a group that was cancelled,
/// those are the ones that it had then: any that their owner makes later are new work.
#[derive(Debug, Default)]
pub(super) struct Condemned(Option<Box<[PodRef]>>);

impl Condemned {
    /// Makes the list as the job ends, and then drops the pods that have gone.
    pub(super) fn review(&mut self, pods: Pods) {
        let (record, maker) = (pods.record, pods.traits().pod_maker());
        let is_over = match maker {
            PodMaker::Workload => false,
            PodMaker::Others => record.has_cause(Cause::Cancelled),
            PodMaker::Sluice => record.state().is_finished(),
        };
        if !is_over || must_expire(pods) {
            return;
        }
        let earlier = self.0.take().filter(|_| maker == PodMaker::Others);
        let earlier: Option<FxHashSet<_>> = earlier.map(|pods| pods.into_iter().collect());
        let live = pods.workload.live().map(|it| &it.pod);
        let still = live.filter(|pod| earlier.as_ref().is_none_or(|it| it.contains(*pod)));
        self.0 = Some(still.cloned().collect());
    }

    /// Whether the list has been made, even if all on it have gone.
    pub(super) fn is_made(&self) -> bool {
        self.0.is_some()
    }

    fn pods(&self) -> &[PodRef] {
        self.0.as_deref().unwrap_or_default()
    }
}

/// How the controller knows the job's workload, if it does.
pub(super) fn workload_key<'a>(pods: Pods<'a>) -> Option<&'a WorkloadKey> {
    match pods.submission {
        Some(submission) => submission.key(),
        None => Some(&pods.record.key),
    }
}

/// Whether the job has ended, and its workload must be failed as a whole.
fn must_expire(pods: Pods) -> bool {
    let traits = pods.traits();
    let has_object = traits.can_suspend() && workload_key(pods).is_some();
    // Unlike a deleted pod, one that is failed on Slurm keeps its logs.
    let is_on_slurm = |it: &Slot| it.occupancy == Occupancy::Bound && it.assignment.slurm.is_some();
    pods.workload.ending().is_none()
        && match pods.record.status.cause {
            Some(Cause::TimeLimit | Cause::DependencyFailed) => {
                has_object || pods.slots.iter().any(is_on_slurm)
            }
            Some(Cause::Cancelled) => has_object,
            _ => has_object && traits.is_submitted() && pods.record.state().is_finished(),
        }
}

#[derive(Clone, Copy)]
pub(super) struct Orders<'a> {
    pub(super) pods: Pods<'a>,
    pub(super) condemned: &'a Condemned,
}

impl<'a> Orders<'a> {
    pub(super) fn order(self, timing: &Timing) -> Order {
        let Pods { record, slots, .. } = self.pods;
        let offered = slots
            .iter()
            .filter(|it| it.is_active() && it.occupancy == Occupancy::Offered);
        let bind = offered.map(|slot| &slot.assignment).filter_map(|at| {
            Some(Binding {
                pod: at.pod.clone()?,
                node: at.node.clone(),
                numa_nodes: at.numa_nodes,
                slot: at.slot,
            })
        });
        Order {
            trace: record.spec.trace,
            key: workload_key(self.pods).unwrap_or(&record.key).clone(),
            attempt: record.status.attempt,
            suspension: self.suspension(),
            bind: bind.collect(),
            evict: self.evictions(),
            expire: must_expire(self.pods),
            launches: self.pods.launches().wanted(),
            disruption: Preemptee { record, slots }.disruption(self.is_deleting_its_pods(), timing),
        }
    }

    /// Whether the controller has nothing more to stop, and no slot is held.
    pub(super) fn are_all_done(self) -> bool {
        self.pods.slots.is_empty()
            && self.pods.slots.written_off().is_empty()
            && !must_expire(self.pods)
            && self.condemned.pods().is_empty()
            && self.refused().next().is_none()
    }

    fn evictions(self) -> Vec<PodRef> {
        let Pods {
            slots, workload, ..
        } = self.pods;
        let is_doomed = self.doomed();
        let in_slots =
            (slots.iter().filter(|it| is_doomed(it))).filter_map(|it| it.assignment.pod.as_ref());
        // An owner would only replace a refused pod with another, so that one is left to wait.
        let refused = self.refused().filter(|member| !member.owned);
        // A former attempt may yet turn out to have succeeded, which only all its pods together can show.
        let may_succeed = workload.members().iter().any(is_live);
        let former = (workload.members().iter())
            .filter(|it| self.pods.are_former() && !(may_succeed && it.phase == Phase::Succeeded));
        (in_slots.chain(refused.chain(former).map(|member| &member.pod)))
            .chain(self.condemned.pods())
            .chain(slots.written_off())
            .cloned()
            .collect()
    }

    /// Which slots' pods to delete. A workload that makes its own pods deletes them too, which
    /// spends none of its retries.
    fn doomed(self) -> fn(&Slot) -> bool {
        let (record, state) = (self.pods.record, self.pods.record.state());
        let deletes_its_own = self.pods.traits().pod_maker() == PodMaker::Workload;
        // A deletion, unlike these, may mean to leave its pods.
        let must_stop = state == State::Failed || record.has_cause(Cause::Cancelled);
        match state {
            State::Running => |slot| !slot.is_active() && slot.has_landed(),
            State::Failed if !deletes_its_own && !must_expire(self.pods) => Slot::is_filled,
            _ if self.is_deleting_its_pods() => Slot::has_landed,
            // Nobody else stops a pod that has been taken away from its workload.
            _ if deletes_its_own && (state.is_waiting() || must_stop) => {
                |slot| slot.has_landed() && !slot.owned
            }
            // A pod that has outlived its job stays only until somebody reclaims its room.
            _ if state.is_finished() => {
                |slot| slot.has_landed() && !slot.owned && slot.is_preempted()
            }
            _ => |_| false,
        }
    }

    /// Whether it is a group that goes back by having its pods deleted, for their owners to make again.
    fn is_deleting_its_pods(self) -> bool {
        let pods = self.pods;
        pods.record.state().is_waiting() && pods.are_remade_by_owners() && pods.are_up_to_date()
    }

    /// Pods that will never run, because a dependency failed.
    fn refused(self) -> impl Iterator<Item = &'a Member> {
        let is_refused = !self.pods.traits().can_suspend()
            && self.pods.record.has_cause(Cause::DependencyFailed);
        (self.pods.workload.members().iter())
            .filter(move |it| is_refused && it.phase == Phase::Waiting)
    }

    fn suspension(self) -> Suspension {
        let Pods {
            record,
            slots,
            workload,
            ..
        } = self.pods;
        let has_pods_to_stop = self.pods.traits().can_suspend()
            && !workload.is_suspended_by_its_user()
            && slots.iter().any(Slot::is_tied);
        let is_waiting = record.state().is_waiting();
        match workload.suspension() {
            Suspension::Suspended if record.is_placed() => Suspension::Resumed,
            Suspension::Resumed if is_waiting => Suspension::Suspended,
            Suspension::Untouched if is_waiting && has_pods_to_stop => Suspension::Suspended,
            _ => Suspension::Untouched,
        }
    }

    /// Where the job stands, with whether it holds its nodes for a joint reservation.
    pub(super) fn progress(self, holding: bool) -> Progress {
        let (record, status) = (self.pods.record, &self.pods.record.status);
        let is_barred = status.state == State::New && !record.has_cause(Cause::AwaitsPods);
        let nodes = self.pods.slots.iter().map(|slot| {
            let real = (slot.assignment.slurm.as_ref()).and_then(|it| it.node.as_ref());
            real.unwrap_or(&slot.assignment.node).clone()
        });
        Progress {
            key: workload_key(self.pods).unwrap_or(&record.key).clone(),
            state: status.state,
            admitted: !is_barred && !record.seeks_admission(),
            nodes: nodes.collect(),
            holding,
            pool: status.pool.clone(),
            passed_over: (status.pools_tried.iter())
                .filter(|&pool| Some(pool) != status.pool.as_ref())
                .cloned()
                .collect(),
            promised: (status.promise.iter().flat_map(|it| &it.nodes))
                .cloned()
                .collect(),
        }
    }
}
