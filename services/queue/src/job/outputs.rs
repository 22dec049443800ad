//! What a settled job asks of the matcher, of the controller and of the clock.

use std::{sync::Arc, time::Duration};

use rustc_hash::FxHashSet;
use sluice_model::{
    Binding, Demand, Lifetime, Member, Order, Phase, Progress, Reason, ReasonCode, RoleId, State,
    Suspension, Time, WorkloadKind,
};

use super::{Job, Slot, Timing, World, is_live, slot::Stage};

impl Job {
    /// The slots that it is queueing for, and the fewest of them worth having.
    pub(super) fn wanted(&self) -> Option<(Vec<(RoleId, u32)>, u32)> {
        let spec = &self.record.spec;
        let minimum = match self.state() {
            _ if self.is_set_aside => return None,
            State::Dispatched if self.missing_members().is_some() => {
                return self.seeks_admission().then(Default::default);
            }
            State::Dispatched => spec.minimum,
            State::Running if self.yielding().is_some() => return None,
            State::Running if self.slots.iter().any(Slot::is_active) => 1,
            // With nothing left running it is a gang again, though of no more pods than it has.
            State::Running => spec.minimum.min(spec.pods()),
            _ => return None,
        };
        let mut wanted = self.shortfall(|_| true);
        // Only what replaces lost slots goes ahead of others, so it is asked for first and alone.
        if self.state() == State::Running && self.record.status.displaced > 0 {
            let mut left = self.record.status.displaced.max(minimum);
            wanted.retain_mut(|(_, count)| {
                *count = left.min(*count);
                left -= *count;
                *count > 0
            });
        }
        (!wanted.is_empty()).then_some((wanted, minimum.max(1)))
    }

    /// All that it holds and wants, in whichever pools. Absent if that is nothing.
    pub(super) fn demand(&self, more_behind: bool) -> Option<Demand> {
        let wanted = self.wanted();
        if wanted.is_none() && self.slots.is_empty() && !self.is_admitted() {
            return None;
        }
        let is_asking = wanted.is_some();
        let (wanted, minimum) = wanted.unwrap_or_default();
        let status = &self.record.status;
        let mut spec = self.record.spec.clone();
        // A matcher would take a `minResources` that is neither held nor asked for as a request.
        let has_or_seeks_min_resources =
            self.is_admitted() || (is_asking && self.seeks_admission());
        if !spec.min_resources.is_empty() && !has_or_seeks_min_resources {
            Arc::make_mut(&mut spec).min_resources = Default::default();
        }
        let assigned_at = self.slots.iter().map(|s| s.assignment.assigned_at).min();
        let started_at = if !self.has_place() || self.yielding().is_some() {
            // Whatever it was promised, its slots are free once its pods have stopped.
            if !self.slots.is_empty() {
                Arc::make_mut(&mut spec).lifetime = Lifetime::Limited(Duration::ZERO);
            }
            assigned_at.map(|assigned_at| status.finished_at.unwrap_or(assigned_at))
        } else if self.limit_end().is_some() {
            status.started_at
        } else {
            assigned_at
        };
        // The successor of a job's only pod is another job, so it inherits no slot.
        let may_be_replaced = |slot: &Slot| slot.owned && self.kind() != WorkloadKind::Pod;
        let is_leaving = |slot: &&Slot| {
            !slot.is_active() || (slot.stage == Stage::Terminating && !may_be_replaced(slot))
        };
        Some(Demand {
            id: self.record.id,
            attempt: status.attempt,
            namespace: self.record.key.namespace.clone(),
            submitted_at: self.record.submitted_at,
            spec,
            held: self.slots.iter().map(Slot::placement).collect(),
            leaving: self
                .slots
                .iter()
                .filter(is_leaving)
                .map(Slot::placement)
                .collect(),
            started_at,
            wanted,
            minimum,
            admitted: self.is_admitted(),
            more_behind,
            displaced: is_asking && status.displaced > 0,
            retry: self.retry(),
        })
    }

    pub(crate) fn order(&self, timing: &Timing) -> Order {
        let state = self.state();
        let slots_where = |test: fn(&Slot) -> bool| {
            let slots = self.slots.iter().filter(move |slot| test(slot));
            slots.filter_map(|slot| Some((slot.assignment.pod.clone()?, &slot.assignment)))
        };
        let bind = slots_where(|slot| slot.is_active() && slot.stage == Stage::Offered);
        let bind = bind.map(|(pod, at)| Binding {
            pod,
            node: at.node.clone(),
            numa_nodes: at.numa_nodes,
            slot: at.slot,
        });
        // A Job's pods are its own controller's to delete, which spends none of its retries.
        let doomed: fn(&Slot) -> bool = match state {
            State::Running => |slot| !slot.is_active() && slot.has_landed(),
            State::Failed if self.record.key.kind != WorkloadKind::Job && !self.must_expire() => {
                Slot::is_filled
            }
            _ if self.is_deleting_its_pods() => Slot::has_landed,
            // Nobody else stops a pod that has been taken away from its Job.
            _ if self.kind() == WorkloadKind::Job && (state.is_waiting() || self.must_stop()) => {
                |slot| slot.has_landed() && !slot.owned
            }
            // A pod that has outlived its job stays only until somebody reclaims its room.
            _ if state.is_finished() => {
                |slot| slot.has_landed() && !slot.owned && slot.assignment.preempted_by.is_some()
            }
            _ => |_| false,
        };
        // An owner would only replace a refused pod with another, so that one is left to wait.
        let refused = self
            .refused_pods()
            .filter(|member| !member.owned)
            .map(|member| member.pod.clone());
        let doomed = slots_where(doomed).map(|(pod, _)| pod).chain(refused);
        // A former attempt may yet turn out to have succeeded, which only all its pods together can show.
        let may_succeed = self.seen.members.iter().any(is_live);
        let former = (self.seen.members.iter()).filter(|member| {
            self.has_former_pods() && !(may_succeed && member.phase == Phase::Succeeded)
        });
        let doomed = doomed.chain(former.map(|member| member.pod.clone()));
        let doomed = doomed.chain(self.condemned.iter().flatten().cloned());
        Order {
            trace: self.record.spec.trace,
            key: self.workload().unwrap_or(&self.record.key).clone(),
            attempt: self.record.status.attempt,
            suspension: self.run_order(),
            bind: bind.collect(),
            evict: doomed.chain(self.lost.iter().cloned()).collect(),
            expire: self.must_expire(),
            launches: self.launches(),
            disruption: self.disruption(timing),
        }
    }

    /// Whether it is a group that goes back by having its pods deleted, for their owners to make again.
    pub(super) fn is_deleting_its_pods(&self) -> bool {
        self.state().is_waiting() && self.is_remade_by_owners() && self.controller_has_caught_up()
    }

    fn run_order(&self) -> Suspension {
        let by_its_user = |reason: &Reason| reason.code == ReasonCode::Suspended;
        let has_pods_to_stop = self.record.key.kind == WorkloadKind::Job
            && !self.seen.blocker.as_ref().is_some_and(by_its_user)
            && self.slots.iter().any(Slot::is_tied);
        match (self.state(), self.seen.suspension) {
            (State::Assumed | State::Running, Suspension::Suspended) => Suspension::Resumed,
            (state, Suspension::Resumed) if state.is_waiting() => Suspension::Suspended,
            (state, Suspension::Untouched) if state.is_waiting() && has_pods_to_stop => {
                Suspension::Suspended
            }
            _ => Suspension::Untouched,
        }
    }

    pub(super) fn must_expire(&self) -> bool {
        let reason = self.record.status.reason.as_ref();
        // Unlike a deleted pod, one that is failed on Slurm keeps its logs.
        let has_pods_on_slurm = || {
            (self.slots.iter())
                .any(|slot| slot.stage == Stage::Bound && slot.assignment.slurm.is_some())
        };
        let is_job = self.kind() == WorkloadKind::Job && self.workload().is_some();
        self.seen.ending.is_none()
            && reason.is_some_and(|it| match it.code {
                ReasonCode::TimeLimit | ReasonCode::DependencyFailed => {
                    is_job || has_pods_on_slurm()
                }
                _ => {
                    is_job
                        && self.state().is_finished()
                        && (self.is_submitted() || self.was_cancelled())
                }
            })
    }

    /// Whether it has ended otherwise than by a success, or a deletion that may mean to leave its pods.
    fn must_stop(&self) -> bool {
        self.state() == State::Failed || self.was_cancelled()
    }

    fn was_cancelled(&self) -> bool {
        let reason = self.record.status.reason.as_ref();
        reason.is_some_and(|it| it.code == ReasonCode::Cancelled)
    }

    /// Keeps the list of pods that must go because it has ended without them.
    pub(super) fn condemn(&mut self) {
        let is_over = self.state().is_finished() && (self.is_remade() || self.was_cancelled());
        if !is_over || self.kind() == WorkloadKind::Job || self.must_expire() {
            return;
        }
        let live = self.seen.members.iter().filter(|it| is_live(it));
        let live = live.map(|it| &it.pod);
        let earlier = self.condemned.take().filter(|_| !self.is_submitted());
        let earlier: Option<FxHashSet<_>> = earlier.map(|pods| pods.into_iter().collect());
        let still = live.filter(|pod| earlier.as_ref().is_none_or(|it| it.contains(pod)));
        self.condemned = Some(still.cloned().collect());
    }

    /// Pods that will never run, because a dependency failed.
    pub(super) fn refused_pods(&self) -> impl Iterator<Item = &Member> {
        let reason = self.record.status.reason.as_ref();
        let is_refused = self.record.key.kind != WorkloadKind::Job
            && reason.is_some_and(|it| it.code == ReasonCode::DependencyFailed);
        (self.seen.members.iter())
            .filter(move |member| is_refused && member.phase == Phase::Waiting)
    }

    pub(crate) fn progress(&self) -> Progress {
        let status = &self.record.status;
        let is_barred = status.state == State::New
            && (status.reason.as_ref()).is_none_or(|it| it.code != ReasonCode::MembersMissing);
        let nodes = self.slots.iter().map(|slot| {
            let real = slot
                .assignment
                .slurm
                .as_ref()
                .and_then(|it| it.node.as_ref());
            real.unwrap_or(&slot.assignment.node).clone()
        });
        Progress {
            key: self.record.key.clone(),
            state: status.state,
            admitted: !is_barred && !self.seeks_admission(),
            nodes: nodes.collect(),
            holding: self.is_holding(),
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

    /// The reason, unless it only repeats what the workload's own status says.
    pub(crate) fn news(&self) -> Option<&Reason> {
        let is_news = |reason: &&Reason| {
            use ReasonCode::{Completed, Deleted, OutcomeUnknown, WorkloadFailed};
            !matches!(
                reason.code,
                Completed | Deleted | OutcomeUnknown | WorkloadFailed
            )
        };
        self.record.status.reason.as_ref().filter(is_news)
    }

    /// When it must be settled again even if nothing is reported.
    pub(crate) fn wake_at(&self, world: World) -> Option<Time> {
        let own = [
            self.start_deadline(world),
            self.limit_end(),
            self.admission_deadline(),
            self.record.status.not_before,
        ];
        let slots = self.slots.iter().map(|slot| slot.patience);
        let times = own
            .into_iter()
            .chain(self.repair_deadlines(world))
            .chain(slots)
            .flatten();
        times.filter(|&at| at > world.now).min()
    }
}
