//! When a job changes state.

use std::time::Duration;

use rustc_hash::FxHashMap;
use sluice_model::{
    Lifetime, Placement, PoolName, Reason, ReasonCode, Start, State, Suspension, Time, WorkloadKind,
};

use super::{Job, LineId, Slot, World, slot::Stage, vacancies::take};
use crate::joint;

/// A second after the first failed try, doubling up to five minutes.
fn backoff(failed: sluice_model::Attempt) -> Duration {
    Duration::from_secs(1 << failed.0.saturating_sub(1).min(16)).min(Duration::from_mins(5))
}

impl Job {
    /// Takes every step that is due. Settling again at the same time changes nothing.
    pub(crate) fn settle(&mut self, world: World) {
        self.review_terms(world);
        self.heed_failure(world);
        if self.state() == State::Assumed || (self.state() == State::New && self.is_admitted()) {
            self.note_progress(world.now);
        }
        let (fault, displacement) = (self.broken_launch(), self.displacement(world));
        let fault = self.drop_faulty_slots(world).or(fault);
        let loss = || {
            fault
                .clone()
                .filter(|_| self.is_remade() && !self.lost.is_empty())
        };
        if let Some(reason) = displacement.or_else(loss).filter(|_| self.has_place()) {
            self.go_back(State::Pending, reason, world.now);
        }
        self.adopt_strays(world);
        let started = self.count_slots(|slot| slot.is_active() && slot.has_started());
        if self.state() == State::Assumed && started >= self.record.spec.minimum.max(1) {
            self.step(State::Running, None, world.now);
        }
        if let Some((state, reason)) = self.result(fault.as_ref(), world.now) {
            self.finish(state, reason, world.now);
        }
        let can_go_back = self.state() == State::Assumed
            || (self.state() == State::Running && self.can_restart());
        if let Some(reason) = self.requeue().filter(|_| can_go_back) {
            self.go_back(State::Pending, reason, world.now);
        }
        match self.state() {
            State::Assumed => self.keep_starting(fault, world),
            State::Running if self.yielding().is_none() => self.keep_running(fault, world),
            _ => {}
        }
        if self.state().is_waiting() {
            self.conclude_rollback(world);
        }
        if self.state().is_waiting() {
            self.review_eligibility(world);
        }
        self.release_drained(world);
        self.condemn();
        self.review_hold();

        let is_idle = self.slots.is_empty()
            && self.lost.is_empty()
            && !self.must_expire()
            && self.condemned.as_ref().is_none_or(Vec::is_empty)
            && self.refused_pods().next().is_none();
        let (state, wanted) = (self.state(), self.record.spec.pods());
        // A Job says how many pods it wants. A group's owner may not have made the successors yet.
        let size = match self.kind() {
            WorkloadKind::Job => wanted,
            _ => wanted.max(self.record.status.pods),
        };
        let lacking = size.saturating_sub(self.count_slots(Slot::is_active));
        let status = &mut self.record.status;
        status.displaced = match state {
            State::Running => status.displaced.min(lacking),
            _ if state.is_waiting() && self.seen.blocker.is_none() => status.displaced,
            _ => 0,
        };
        status.closed = state.is_finished() && is_idle;
        status.not_before =
            (status.not_before).filter(|&end| end > world.now && state.is_waiting());
        status.pods = match state.is_waiting() {
            true => wanted,
            false => status.pods.max(wanted),
        };
    }

    pub(super) fn has_place(&self) -> bool {
        matches!(self.state(), State::Assumed | State::Running)
    }

    pub(super) fn kind(&self) -> WorkloadKind {
        self.record.key.kind
    }

    pub(super) fn blocker(&self) -> Option<Reason> {
        self.seen
            .blocker
            .clone()
            .or_else(|| self.hold())
            .or_else(|| self.joint_says(joint::Phase::Resting))
    }

    pub(super) fn missing_members(&self) -> Option<Reason> {
        let ended = self.count_slots(|s| s.is_active() && s.has_started() && s.is_vacant());
        let spec = &self.record.spec;
        let present = spec.pods().saturating_add(ended);
        (self.kind() == WorkloadKind::Group && present < spec.minimum.max(1)).then(|| {
            let message = format!("{present} of its {} pods exist", spec.minimum);
            Reason::new(ReasonCode::MembersMissing, message)
        })
    }

    fn recall(&self) -> Option<Reason> {
        let suspension = self
            .seen
            .blocker
            .clone()
            .filter(|it| it.code == ReasonCode::Suspended);
        suspension
            .or_else(|| self.hold())
            .filter(|_| self.can_restart())
    }

    /// Whether any pod of this job that is on a node is on its way out.
    pub(super) fn is_stopping(&self) -> bool {
        let going_back = self.state().is_waiting()
            && (self.seen.suspension == Suspension::Suspended
                || self.slots.iter().any(|slot| !slot.is_active()));
        going_back
            || self.has_former_pods()
            || self.state().is_finished()
            || self.yielding().is_some()
            || self.recall().is_some()
    }

    pub(crate) fn limit_end(&self) -> Option<Time> {
        match (self.state(), self.record.spec.lifetime) {
            (State::Running, Lifetime::Limited(limit)) => {
                Some(self.record.status.started_at? + limit)
            }
            _ => None,
        }
    }

    pub(super) fn finish(&mut self, state: State, reason: Reason, now: Time) {
        self.record.status.admitted_at = None;
        self.record.status.exit_code = match state {
            State::Succeeded => Some(0),
            State::Failed => self.seen.exit_code,
            _ => None,
        };
        self.step(state, Some(reason), now);
        self.set_draining(true);
    }

    fn set_draining(&mut self, draining: bool) {
        for slot in &mut self.slots {
            slot.set_draining(draining);
        }
    }

    /// Returns the job to the queue, with its place kept.
    pub(super) fn go_back(&mut self, to: State, reason: Reason, now: Time) {
        let status = &mut self.record.status;
        let is_its_own_trouble = !matches!(
            reason.code,
            ReasonCode::Preempted | ReasonCode::Requeued | ReasonCode::BrokenGang
        );
        status.displaced = match reason.code {
            ReasonCode::NodeLost => status.pods,
            // A gang that was short of pods but not of room has no claim to go first.
            ReasonCode::BrokenGang if status.displaced > 0 => status.pods,
            _ => 0,
        };
        status.not_before =
            (to == State::Pending && is_its_own_trouble).then(|| now + backoff(status.attempt));
        status.attempt = status.attempt.next();
        (status.failed_pods, status.admitted_at) = (0, None);
        self.step(to, Some(reason), now);
        let status = &mut self.record.status;
        status.estimated_start = status.not_before;
        status.start_by = (status.not_before).map(|end| end + backoff(status.attempt));
        self.set_draining(true);
        self.forget_attempt();
        self.forget_repairs();
    }

    fn keep_starting(&mut self, fault: Option<Reason>, world: World) {
        if let Some(blocker) = self.blocker().or_else(|| self.missing_members()) {
            // A blocker goes with the pods that showed it, so only backoff spaces out the next tries.
            let is_forgotten =
                self.is_remade() && !matches!(blocker.code, ReasonCode::Held | ReasonCode::Quorum);
            let to = if is_forgotten {
                State::Pending
            } else {
                State::New
            };
            return self.go_back(to, blocker, world.now);
        }
        self.trim_vacancies(world);
        self.starting_since =
            (!self.is_holding()).then(|| self.starting_since.unwrap_or(world.now));
        let minimum = self.record.spec.minimum;
        let usable = self.count_slots(|s| s.is_active() && s.stage != Stage::Terminating);
        let setback = fault.or_else(|| {
            if usable < minimum {
                let message = "its pods differ from those that it was placed for";
                return Some(Reason::new(ReasonCode::ShapeChanged, message));
            }
            self.start_deadline(world).filter(|&end| end <= world.now)?;
            let message = format!(
                "{} of the {minimum} pods that it needs existed, and {} were bound, after {}",
                self.seen
                    .members
                    .iter()
                    .filter(|m| !m.phase.has_ended())
                    .count(),
                self.count_slots(Slot::has_started),
                humantime::format_duration(self.start_timeout(world)),
            );
            Some(Reason::new(ReasonCode::StartTimeout, message))
        });
        match setback {
            Some(reason) => self.go_back(State::Pending, reason, world.now),
            None if self.awaits_quorum() => self.record.status.reason = None,
            None => {
                self.offer_vacancies(world);
                self.record.status.reason = self.slurm_wait();
            }
        }
    }

    fn keep_running(&mut self, fault: Option<Reason>, world: World) {
        if let Some(reason) = self.recall() {
            return self.go_back(State::New, reason, world.now);
        }
        // An offer is withdrawn by starting a new attempt, which the controller acknowledges.
        let withdraws =
            |slot: &Slot| slot.changed && !slot.is_active() && slot.stage == Stage::Offered;
        if self.slots.iter().any(withdraws) {
            self.record.status.attempt = self.record.status.attempt.next();
        }
        self.trim_vacancies(world);
        let has_offered = !self.awaits_move(world) && self.offer_vacancies(world);
        if has_offered {
            // A later failure waits afresh.
            self.awaits_move(world);
        }
        if let Some(reason) = self.review_wholeness(has_offered, world) {
            return self.go_back(State::Pending, reason, world.now);
        }
        if self.shortfall(|_| true).is_empty() {
            self.record.status.reason = self.slurm_wait();
            self.record.status.forget_estimate();
        } else if fault.is_some() {
            self.record.status.reason = fault;
        }
    }

    /// A bound pod cannot be unbound. So if binds landed while work that cannot restart was going back,
    /// it either has started after all, or its pods must be deleted. It then fails, unless their owners
    /// will make them again.
    fn conclude_rollback(&mut self, world: World) {
        if self.can_restart() || !self.slots.iter().any(Slot::has_landed) {
            return;
        }
        let is_preempted = self
            .slots
            .iter()
            .any(|slot| slot.assignment.preempted_by.is_some());
        let can_go_on = |slot: &Slot| slot.has_started() || slot.is_ready_for_slurm();
        if self.count_slots(can_go_on) >= self.record.spec.minimum && !is_preempted {
            self.set_draining(false);
            self.run_as_found(world);
            self.keep_running(None, world);
        } else if self.controller_has_caught_up() && (is_preempted || !self.is_remade_by_owners()) {
            let reason = self.record.status.reason.clone().unwrap_or_else(|| {
                Reason::new(ReasonCode::StartTimeout, "only some of its pods were bound")
            });
            self.finish(State::Failed, reason, world.now);
        }
    }

    fn review_eligibility(&mut self, world: World) {
        let now = world.now;
        let no_pool = self.choose_pool(world).err();
        let obstacle = self.blocker().or(no_pool).or_else(|| self.objection(world));
        let missing = self.missing_members();
        self.review_admission(obstacle.as_ref().or(missing.as_ref()), world);
        match (
            self.state(),
            obstacle.or(missing.filter(|_| !self.seeks_admission())),
        ) {
            (State::New, None) => self.step(State::Pending, None, now),
            (State::New, blocker) => {
                self.record.status.set_reason(blocker);
                if !self.waits_for_dependencies() {
                    self.record.status.forget_estimate();
                }
            }
            (_, Some(blocker)) => self.step(State::New, Some(blocker), now),
            // A matcher must not place a job again while its earlier pods are leaving.
            (State::Dispatched, None) if !self.slots.is_empty() => self.withdraw(now),
            (_, None) => {}
        }
    }

    /// Call when a running pod has been resized past a limit, given in words.
    pub(crate) fn stop_for_outgrowing(&mut self, limit: &str, now: Time) {
        let message = format!("one of its pods was resized past {limit}");
        let reason = Reason::new(ReasonCode::OverLimit, message);
        match self.has_place() {
            true if self.can_restart() => self.go_back(State::Pending, reason, now),
            true => self.finish(State::Failed, reason, now),
            false => {}
        }
    }

    /// Whether it may be given to the matcher when its turn comes.
    pub(crate) fn is_in_line(&self) -> bool {
        matches!(self.state(), State::Pending | State::Dispatched)
            && !self.is_set_aside
            && self.slots.is_empty()
            && self.record.status.not_before.is_none()
    }

    pub(crate) fn dispatch(&mut self, now: Time) {
        if self.state() == State::Pending {
            self.step(State::Dispatched, None, now);
        }
    }

    pub(crate) fn wait_behind(&mut self, reason: &Reason, line: LineId, now: Time) {
        self.withdraw(now);
        self.record.status.forget_estimate();
        self.record.status.line = Some(line);
        self.record.status.set_reason(Some(reason.clone()));
    }

    fn withdraw(&mut self, now: Time) {
        if self.state() == State::Dispatched {
            self.step(State::Pending, None, now);
        }
    }

    /// Takes a matcher's proposal if it still answers what the job wants.
    pub(crate) fn accept(&mut self, pool: &PoolName, start: Start, world: World) -> bool {
        let is_accepted = |placement: &Placement| {
            let role = self.record.spec.role(placement.role);
            let site = world.nodes.get(&placement.node).zip(role);
            site.is_some_and(|(node, role)| {
                node.pool == *pool && node.refuses(&role.shape).is_none()
            })
        };
        let is_current = start.attempt == self.record.status.attempt && !self.is_set_aside;
        if !(is_current && self.asks_of(pool, world) && start.placements.iter().all(is_accepted)) {
            return false;
        }
        if !start.vacates.is_empty() {
            return self.accept_move(start, world.now);
        }
        let Some((wanted, minimum)) = self.wanted() else {
            return false;
        };
        let mut wanted: FxHashMap<_, _> = wanted.into_iter().collect();
        let fits = start.placements.iter().all(|it| take(&mut wanted, it.role));
        let is_min_resources_alone = start.placements.is_empty() && self.seeks_admission();
        let is_whole = is_min_resources_alone || start.placements.len() >= minimum as usize;
        if !fits || !is_whole {
            return false;
        }
        self.enter_pool(pool.clone());
        if self.seeks_admission() {
            self.record.status.admitted_at = Some(world.now);
        }
        let added = self.open_slots(start.placements, world.now).len();
        let (displaced, has_slots) = (&mut self.record.status.displaced, added > 0);
        *displaced = displaced.saturating_sub(u32::try_from(added).unwrap_or(u32::MAX));
        if self.state() == State::Dispatched && has_slots {
            self.note_placement();
            self.placed_as = Some(self.record.spec.clone());
            self.step(State::Assumed, None, world.now);
            self.record.status.backfilled = start.backfill;
        }
        true
    }
}
