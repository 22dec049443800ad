//! When a job changes state, and when its slots are freed.

use std::{sync::Arc, time::Duration};

use rustc_hash::FxHashMap;
use sluice_model::{
    Demand, NodeName, Phase, PodUid, PoolName, Reason, ReasonCode, Resources, Start, State, Time,
    Victim, Wait,
};

use super::{
    Job,
    cause::{Cause, End, Obstacle, Setback, quoting},
    endings::Endings,
    entitlement::Entitlement,
    journal::Transition,
    pods::Pods,
    pools::Candidates,
    preemption::preempted,
    record::LineId,
    repair,
    restore::Missed,
    slot::{Assignment, Occupancy, Outcome, Slot},
    slots::Spent,
    startup::{Startup, backoff},
    traits::PodMaker,
    world::World,
};

/// The only two places of change, and the two ways out of a placement.
impl Job {
    /// The one place where a state changes.
    fn step(&mut self, to: State, cause: Option<Cause>, reason: Option<Reason>, now: Time) {
        let status = &mut self.record.status;
        let from = status.state;
        debug_assert!(from.may_become(to), "{from} may not become {to}");
        debug_assert!(
            cause.is_none_or(|it| it.fits(to)),
            "{cause:?} is no cause of {to}"
        );
        (status.state, status.cause, status.reason) = (to, cause, reason);
        status.forget_estimate();
        status.backfilled &= !to.is_waiting();
        status.assumed_at = (to == State::Assumed).then_some(now);
        status.finished_at = to.is_finished().then_some(now);
        if !to.is_finished() {
            status.started_at = (to == State::Running).then_some(now);
        }
        self.startup = Startup::new(status.assumed_at);
        self.note_step(Some(from), now);
    }

    /// The one place where a slot is freed.
    fn release(&mut self, spent: Spent, now: Time) {
        for slot in self.slots.remove(spent) {
            if slot.is_active() && slot.occupancy == Occupancy::Ended(Outcome::Failed) {
                self.record.status.failed_pods += 1;
            }
            self.journal.released.push(Assignment {
                released_at: Some(now),
                ..slot.assignment
            });
        }
    }

    /// Records the first state of a job that is not stored yet.
    pub(super) fn begin(&mut self, now: Time) {
        if let Some(obstacle) = self.blocker().or_else(|| self.needs().missing_pods()) {
            self.stay_new(obstacle);
        }
        self.note_step(None, now);
    }

    fn note_step(&mut self, from: Option<State>, now: Time) {
        let status = &self.record.status;
        self.journal.transitions.push(Transition {
            step: self.record.steps,
            at: now,
            attempt: status.attempt,
            from,
            to: status.state,
            reason: status.reason.clone(),
        });
        self.record.steps += 1;
    }

    fn note_run(&mut self, end: Option<&End>, now: Time) {
        if let Some(stopped) = self.runs.stop(&self.record, end, now) {
            self.journal.stopped = Some(Box::new(stopped));
        }
    }

    fn finish(&mut self, end: End, now: Time) {
        self.note_run(Some(&end), now);
        self.record.status.admitted_at = None;
        self.record.status.exit_code = match end.state() {
            State::Succeeded => Some(0),
            State::Failed => self.workload.exit_code(),
            _ => None,
        };
        self.step(end.state(), end.cause(), Some(end.into_reason()), now);
        self.slots.set_draining(true);
    }

    /// Returns the job to the queue, with its place kept.
    pub(super) fn go_back(&mut self, setback: Setback, now: Time) {
        self.note_run(None, now);
        let status = &mut self.record.status;
        if status.state == State::Assumed {
            self.journal.has_failed_to_start = matches!(setback, Setback::Failed(_));
        }
        status.displaced = match setback {
            Setback::NodeLost(_) => status.pods,
            // A gang that was short of pods but not of room has no right to go first.
            Setback::BrokenGang(_) if status.displaced > 0 => status.pods,
            _ => 0,
        };
        status.not_before = (setback.needs_backoff()).then(|| now + backoff(status.attempt));
        status.attempt = status.attempt.next();
        (status.failed_pods, status.admitted_at) = (0, None);
        let (to, cause) = match &setback {
            Setback::Blocked(obstacle) => (State::New, obstacle.cause()),
            _ => (State::Pending, Some(Cause::MustWait)),
        };
        self.step(to, cause, Some(setback.into_reason()), now);
        let status = &mut self.record.status;
        status.estimated_start = status.not_before;
        status.start_by = (status.not_before).map(|end| end + backoff(status.attempt));
        self.slots.set_draining(true);
        self.repair.stop_waiting();
        if let Some(spec) = self.submission.as_ref().and_then(|it| it.fresh_spec()) {
            self.workload.disregard(&spec);
            self.take_spec(spec);
        }
    }
}

/// What follows from its report and the time.
impl Job {
    /// Takes every step that is due. Settling again at the same time changes nothing.
    ///
    /// Each part needs what those before it have done, and several may act in one call:
    ///
    /// 1. Its entitlement comes first, since its queue and time limit bear on all the rest.
    /// 2. Its slots are made true, by dropping the faulty and adopting stray pods, since every
    ///    later part counts them.
    /// 3. It starts before it can end, so that a pod that is first seen finished has run.
    /// 4. It ends before it can go back, so that finished work is never run again.
    /// 5. A placed job's own business may send it back, and so comes before a waiting job's.
    /// 6. Slots are freed after all that can drain them, and only then can the job be closed.
    pub(crate) fn settle(&mut self, world: World) {
        let now = world.now;
        self.review_entitlement(world);
        self.heed_creation_failure(now);
        self.note_progress(now);

        let fault = self.drop_faulty_slots(world);
        self.adopt_strays(world);

        self.start_if_bound(now);
        self.end_if_over(fault.as_ref(), now);
        self.heed_requeue(now);

        match self.state() {
            State::Assumed => self.keep_starting(fault, world),
            State::Running if !self.record.has_cause(Cause::Preempted) => {
                self.keep_running(fault, world)
            }
            _ => {}
        }
        if self.state().is_waiting() {
            self.conclude_rollback(world);
        }
        if self.state().is_waiting() {
            self.review_eligibility(world);
        }

        self.release_drained(now);
        self.close_books(now);
    }

    /// What it asks for counts only while it waits with no slots. An operator's word always does.
    fn review_entitlement(&mut self, world: World) {
        let may_change =
            self.state().is_waiting() && self.slots.is_empty() && self.workload.ending().is_none();
        let entitlement = match may_change {
            true => (self.workload.asked().clone())
                .with_defaults(&self.record.key.namespace, world.tenancy),
            false => Entitlement::of(&self.record.spec),
        };
        let entitlement = entitlement.with_controls(&self.controls);
        self.journal.spec_changed |= entitlement.impose_on(&mut self.record.spec);
    }

    /// Ends or sends back a starting job whose objects could not be created.
    fn heed_creation_failure(&mut self, now: Time) {
        match (self.submission.as_mut()).and_then(|it| it.take_failure(&self.record.status)) {
            Some(it) if it.lasting => self.finish(End::Stopped(it.reason), now),
            Some(it) => self.go_back(Setback::reported(it.reason), now),
            None => {}
        }
    }

    /// Each new or newly bound pod puts off the deadlines of a job that is starting, or is admitted.
    fn note_progress(&mut self, now: Time) {
        let has_deadline = self.state() == State::Assumed
            || (self.state() == State::New && self.record.is_admitted());
        if has_deadline && (self.startup).advance(&self.record, &self.slots, &self.workload, now) {
            self.slots.renew_pin_deadlines();
        }
    }

    /// Frees the slots that are of no more use, and says why the first was not. Nobody replaces a pod
    /// that Sluice made, so a job that has lost one of those with its node goes back whole.
    fn drop_faulty_slots(&mut self, world: World) -> Option<Setback> {
        let (pods, traits) = (self.pods(), self.traits());
        let (breakage, displacement) = (pods.launches().breakage(), pods.displacement(world.nodes));
        let faults = self.slots.find_faults(&self.record.spec, traits, world);
        self.release(faults.spent, world.now);
        self.record.status.failed_pods += faults.irreplaceable;
        self.record.status.displaced += faults.displaced;
        let fault = faults.first.or(breakage);
        let has_lost_a_pod =
            traits.pod_maker() == PodMaker::Sluice && !self.slots.written_off().is_empty();
        let setback = displacement.or_else(|| fault.clone().filter(|_| has_lost_a_pod));
        if let Some(setback) = setback.filter(|_| self.record.is_placed()) {
            self.go_back(setback, world.now);
        }
        fault
    }

    /// Gives slots to pods that are on nodes without one. A waiting job that has such pods is running.
    fn adopt_strays(&mut self, world: World) {
        let is_stopping = self.pods().are_stopping()
            || self.record.has_cause(Cause::Preempted)
            || self.recall().is_some();
        if !(self.slots).adopt(
            &mut self.record,
            self.workload.members(),
            is_stopping,
            world,
        ) {
            return;
        }
        self.follow_pods();
        let status = &mut self.record.status;
        if (status.pool.is_none() || status.state.is_waiting())
            && let Some(node) =
                (self.slots.iter()).find_map(|it| world.nodes.get(&it.assignment.node))
        {
            status.enter_pool(node.pool.clone());
        }
        if self.state().is_waiting() && self.slots.iter().any(Slot::is_active) {
            self.run_as_found(world.now);
        }
    }

    fn run_as_found(&mut self, now: Time) {
        let reason = Reason::new(ReasonCode::Adopted, "its pods were found already bound");
        self.step(State::Running, None, Some(reason), now);
        self.record.status.reason = None;
    }

    fn start_if_bound(&mut self, now: Time) {
        let started = self
            .slots
            .count(|slot| slot.is_active() && slot.has_started());
        if self.state() == State::Assumed && started >= self.record.spec.minimum.max(1) {
            self.step(State::Running, None, None, now);
        }
    }

    fn end_if_over(&mut self, fault: Option<&Setback>, now: Time) {
        let endings = Endings {
            pods: self.pods(),
            fault,
            controls: &self.controls,
            after: &self.after,
            party: &self.party,
        };
        if !self.state().is_finished()
            && let Some(end) = endings.find(now)
        {
            self.finish(end, now);
        }
    }

    fn heed_requeue(&mut self, now: Time) {
        if let Some(setback) = self.controls.requeue(self.record.status.attempt)
            && self.can_go_back()
        {
            self.go_back(setback, now);
        }
    }

    /// A job that is only starting has no work to lose.
    fn can_go_back(&self) -> bool {
        self.state() == State::Assumed
            || (self.state() == State::Running && self.traits().can_restart())
    }

    /// What its workload, an operator or its joint reservation has against its being placed.
    fn blocker(&self) -> Option<Obstacle> {
        (self.workload.blocker().cloned())
            .or_else(|| self.controls.hold(&self.record.spec))
            .or_else(|| self.party.obstacle(self.state()))
    }

    /// The blockers that stop a job even once it runs.
    fn recall(&self) -> Option<Obstacle> {
        let suspension = self
            .workload
            .blocker()
            .filter(|it| matches!(it, Obstacle::Suspended(_)));
        (suspension.cloned())
            .or_else(|| self.controls.hold(&self.record.spec))
            .filter(|_| self.traits().can_restart())
    }

    fn keep_starting(&mut self, fault: Option<Setback>, world: World) {
        if let Some(obstacle) = self.blocker().or_else(|| self.needs().missing_pods()) {
            // A blocker goes with the pods that showed it, so only backoff spaces out the next tries.
            let is_forgotten = self.traits().pod_maker() == PodMaker::Sluice
                && !matches!(obstacle, Obstacle::Hold(_));
            let setback = match is_forgotten {
                true => Setback::Failed(obstacle.into_reason()),
                false => Setback::Blocked(obstacle),
            };
            return self.go_back(setback, world.now);
        }
        self.trim_vacant_slots(world);
        self.startup.run_unless(self.is_holding(), world.now);
        let stall = || (self.startup).setback(&self.record, &self.slots, &self.workload, world);
        match fault.or_else(stall) {
            Some(setback) => self.go_back(setback, world.now),
            None if self.awaits_quorum() => self.record.status.reason = None,
            None => {
                self.offer_vacant_slots(world);
                self.record.status.reason = self.pods().launches().wait();
            }
        }
    }

    fn keep_running(&mut self, fault: Option<Setback>, world: World) {
        if let Some(obstacle) = self.recall() {
            return self.go_back(Setback::Blocked(obstacle), world.now);
        }
        // An offer is withdrawn by starting a new attempt, which the controller acknowledges.
        let withdraws =
            |it: &Slot| it.changed && !it.is_active() && it.occupancy == Occupancy::Offered;
        if self.slots.iter().any(withdraws) {
            self.record.status.attempt = self.record.status.attempt.next();
        }
        self.trim_vacant_slots(world);
        let has_offered = !self.awaits_move(world) && self.offer_vacant_slots(world);
        if has_offered {
            // A later failure waits afresh.
            self.awaits_move(world);
        }
        if !(self.traits().can_restart() || self.pods().are_remade_by_owners()) {
            self.repair.count_as_whole();
        } else if let Some(setback) =
            (self.repair).review_gang(&self.record, &self.slots, has_offered, world)
        {
            return self.go_back(setback, world.now);
        }
        if self.slots.shortfall(&self.record.spec, |_| true).is_empty() {
            self.record.status.reason = self.pods().launches().wait();
            self.record.status.forget_estimate();
        } else if let Some(fault) = fault {
            self.record.status.reason = Some(fault.into_reason());
        }
    }

    fn trim_vacant_slots(&mut self, world: World) {
        let traits = self.traits();
        let spent = self.slots.trim(&self.record, traits, world);
        self.release(spent, world.now);
    }

    /// Returns whether any pod was offered one.
    fn offer_vacant_slots(&mut self, world: World) -> bool {
        let traits = self.traits();
        !self.workload.is_suspended()
            && (self.slots).offer(&self.record, self.workload.members(), traits, world)
    }

    fn awaits_move(&mut self, world: World) -> bool {
        let any_can_move = world.nodes.len() > 1 && !self.movable().is_empty();
        self.repair.awaits_move(any_can_move, world.now)
    }

    /// A bound pod cannot be unbound. So if binds landed while work that cannot restart was going back,
    /// it either has started after all, or its pods must be deleted. It then fails, unless their owners
    /// will make them again.
    fn conclude_rollback(&mut self, world: World) {
        if self.traits().can_restart() || !self.slots.iter().any(Slot::has_landed) {
            return;
        }
        let is_preempted = self.slots.iter().any(Slot::is_preempted);
        let can_go_on = |slot: &Slot| slot.has_started() || slot.is_ready_for_slurm();
        if self.slots.count(can_go_on) >= self.record.spec.minimum && !is_preempted {
            self.slots.set_draining(false);
            self.run_as_found(world.now);
            self.keep_running(None, world);
        } else if self.pods().are_up_to_date()
            && (is_preempted || !self.pods().are_remade_by_owners())
        {
            let reason = self.record.status.reason.clone().unwrap_or_else(|| {
                Reason::new(ReasonCode::StartTimeout, "only some of its pods were bound")
            });
            let pods = self.workload.members().iter();
            let started = pods.filter(|it| matches!(it.phase, Phase::Bound(_) | Phase::Succeeded));
            if is_preempted && started.count() >= self.record.spec.minimum as usize {
                // Like any victim that runs, it succeeds if its pods do before they are stopped.
                self.step(
                    State::Running,
                    Some(Cause::Preempted),
                    Some(reason),
                    world.now,
                );
                self.end_if_over(None, world.now);
            } else {
                self.finish(End::Stopped(reason), world.now);
            }
        }
    }

    /// Moves a waiting job into the queue or out of it.
    fn review_eligibility(&mut self, world: World) {
        let candidates = Candidates {
            named: &self.record.spec.pools,
            known: world.pools,
            must_hold_nodes: self.awaits_quorum(),
        };
        let no_pool = candidates.choose_home(&mut self.record.status).err();
        let refusal = || {
            let (spec, namespace) = (&self.record.spec, &self.record.key.namespace);
            self.workload
                .asked()
                .refusal(spec, namespace, world.tenancy)
        };
        let obstacle = (self.blocker().or(no_pool))
            .or_else(|| refusal().map(Obstacle::Other))
            .or_else(|| self.after.obstacle(&self.record));
        let missing = self.needs().missing_pods();
        let (first, advanced_at) = (
            obstacle.as_ref().or(missing.as_ref()),
            self.startup.advanced_at(),
        );
        self.record.review_admission(first, advanced_at, world.now);
        // A group queues for its `minResources` before it has its pods.
        let obstacle = obstacle.or(missing.filter(|_| !self.record.seeks_admission()));
        match (self.state(), obstacle) {
            (State::New, None) => self.step(State::Pending, None, None, world.now),
            (State::New, Some(obstacle)) => self.stay_new(obstacle),
            (_, Some(it)) => self.step(State::New, it.cause(), Some(it.into_reason()), world.now),
            // A matcher must not place a job again while its earlier pods are leaving.
            (_, None) if !self.slots.is_empty() => self.withdraw(world.now),
            (_, None) => {}
        }
    }

    fn stay_new(&mut self, obstacle: Obstacle) {
        let status = &mut self.record.status;
        // A job that comes after others is expected to start when they end.
        if !matches!(obstacle, Obstacle::Dependency(_)) {
            status.forget_estimate();
        }
        (status.cause, status.reason) = (obstacle.cause(), Some(obstacle.into_reason()));
    }

    /// Frees draining slots whose pods are gone, or can no longer be bound to them.
    fn release_drained(&mut self, now: Time) {
        let offers_withdrawn = self.pods().are_up_to_date() && !self.state().is_finished();
        let spent = self.slots.spend(|slot| {
            !slot.is_active()
                && (slot.is_vacant() || (slot.occupancy == Occupancy::Offered && offers_withdrawn))
        });
        self.release(spent, now);
    }

    /// Brings the columns that only sum the job up in line with what has been decided.
    fn close_books(&mut self, now: Time) {
        self.condemned.review(Pods {
            record: &self.record,
            slots: &self.slots,
            workload: &self.workload,
            submission: self.submission.as_deref(),
        });
        let is_holding = self.is_holding();
        self.party.show_hold(is_holding, &mut self.record.status);

        let (state, wanted) = (self.state(), self.record.spec.pods());
        let is_closed = state.is_finished() && self.orders().are_all_done();
        // A Job says how many pods it wants. A group's owner may not have made the successors yet.
        let size = match self.traits().pod_maker() {
            PodMaker::Workload => wanted,
            PodMaker::Others | PodMaker::Sluice => wanted.max(self.record.status.pods),
        };
        let lacking = size.saturating_sub(self.slots.count(Slot::is_active));
        let status = &mut self.record.status;
        status.displaced = match state {
            State::Running => status.displaced.min(lacking),
            _ if state.is_waiting() && self.workload.blocker().is_none() => status.displaced,
            _ => 0,
        };
        status.closed = is_closed;
        status.not_before = (status.not_before).filter(|&end| end > now && state.is_waiting());
        status.pods = match state.is_waiting() {
            true => wanted,
            false => status.pods.max(wanted),
        };
    }
}

/// What its lane and the matchers decide.
impl Job {
    pub(crate) fn dispatch(&mut self, now: Time) {
        if self.state() == State::Pending {
            self.step(State::Dispatched, None, None, now);
        }
    }

    fn withdraw(&mut self, now: Time) {
        if self.state() == State::Dispatched {
            self.step(State::Pending, None, None, now);
        }
    }

    /// Leaves it in a line where no matcher sees it. It has a cause if more than its turn is in the way.
    pub(crate) fn wait_behind(
        &mut self,
        cause: Option<Cause>,
        reason: &Reason,
        line: LineId,
        now: Time,
    ) {
        self.withdraw(now);
        let status = &mut self.record.status;
        status.forget_estimate();
        (status.cause, status.reason, status.line) = (cause, Some(reason.clone()), Some(line));
    }

    /// Takes a matcher's proposal if it still answers what the job wants.
    pub(crate) fn accept(&mut self, pool: &PoolName, start: Start, world: World) -> bool {
        let is_asked = (self.pool_choice).asks(pool, &self.record, self.candidates(world));
        if !(is_asked && self.needs().can_use(&start, pool, world)) {
            return false;
        }
        if !start.vacates.is_empty() {
            return self.accept_move(start, world.now);
        }
        if !self.needs().is_met_by(&start.placements) {
            return false;
        }
        let added = u32::try_from(start.placements.len()).unwrap_or(u32::MAX);
        if self.record.seeks_admission() {
            self.record.status.admitted_at = Some(world.now);
        }
        self.record.status.enter_pool(pool.clone());
        self.record.status.displaced = self.record.status.displaced.saturating_sub(added);
        self.slots
            .open(&mut self.record, start.placements, world.now);
        if self.state() == State::Dispatched && added > 0 {
            if let Some(submission) = &mut self.submission {
                submission.note_placement(&self.record.status, &mut self.workload);
            }
            self.runs.begin(self.record.spec.clone());
            self.step(State::Assumed, None, None, world.now);
            self.record.status.backfilled = start.backfill;
        }
        true
    }

    /// Exchanges movable slots for others, if all of them are still movable.
    fn accept_move(&mut self, start: Start, now: Time) -> bool {
        let Some(vacated) = repair::vacated_by(&start, self.movable()) else {
            return false;
        };
        self.slots.drain(&vacated);
        self.release(vacated, now);
        self.slots.open(&mut self.record, start.placements, now);
        true
    }

    /// Takes a matcher's answer that it must wait. If its home can never take it and another pool
    /// could, it moves there.
    pub(crate) fn hear(&mut self, pool: &PoolName, wait: Wait, now: Time) {
        if self.needs().wanted().is_none() {
            return;
        }
        let (status, cause) = (&mut self.record.status, Cause::reported(&wait.reason));
        let is_home = status.pool.as_ref() == Some(pool);
        status.note_tried(pool);
        self.pool_choice.hear(pool, cause, is_home);
        if is_home {
            status.cause = cause.fits(status.state).then_some(cause);
            status.reason = Some(wait.reason);
            (status.estimated_start, status.promise) = (wait.estimated_start, wait.promise);
            (status.start_by, status.is_promised) = (wait.start_by, wait.is_promised);
        }
        if status.cause == Some(Cause::FitsNoNode)
            && let Some(next) = self.pool_choice.take_alternative()
        {
            let preface = format!("to the pool {next}");
            let reason =
                (status.reason.as_ref()).map(|it| quoting(it, ReasonCode::Moved, &preface));
            self.step(State::Pending, None, reason, now);
            self.record.status.enter_pool(next);
            self.dispatch(now);
        }
    }

    /// Call when no matcher is planning a pool, and returns whether that was news. Its estimate and its
    /// promise stand, for the next matcher to keep. If the pool `is_asked` for slots, the job's later
    /// pools need not wait for its answer.
    pub(crate) fn hear_silence(&mut self, pool: &PoolName, is_asked: bool) -> bool {
        if is_asked && self.record.status.note_tried(pool) {
            return true;
        }
        if self.record.status.pool.as_ref() != Some(pool) || self.needs().wanted().is_none() {
            return false;
        }
        let status = &mut self.record.status;
        let cause = Some(Cause::NoMatcher).filter(|it| it.fits(status.state));
        let message = format!("no matcher can be reached for the pool {pool}");
        let reason = Some(Reason::new(ReasonCode::NoMatcher, message));
        let is_news = (status.cause, &status.reason) != (cause, &reason);
        (status.cause, status.reason) = (cause, reason);
        is_news
    }

    /// Gives up the slots that a matcher has chosen, or all that it has.
    pub(crate) fn yield_to(&mut self, preemptor: &Arc<str>, victim: &Victim, now: Time) {
        self.slots.preempt(preemptor, &victim.slots);
        if !victim.slots.is_empty() {
            return;
        }
        if self.can_go_back() {
            return self.go_back(Setback::Interrupted(preempted(preemptor)), now);
        }
        // A waiting job has only its `minResources`, which it must now queue for again.
        let status = &mut self.record.status;
        status.admitted_at = None;
        if status.state == State::Running {
            (status.cause, status.reason) = (Some(Cause::Preempted), Some(preempted(preemptor)));
        }
    }

    /// Gives those of its pods that are on their way out no more than this long to stop.
    pub(crate) fn hurry(&mut self, preemptor: &Arc<str>, most_grace: Duration) {
        self.slots.hurry(preemptor, most_grace);
    }
}

/// What the rest of its cluster, other clusters and the database decide.
impl Job {
    /// Gives up the vacant slots whose room is no longer there, and counts each off its node's excess.
    pub(crate) fn give_way(&mut self, excesses: &mut FxHashMap<NodeName, Resources>) {
        self.slots.give_way(&self.record, excesses);
    }

    /// Has the pods that pass the test deleted, and runs on without them. Returns whether there were any.
    pub(crate) fn expel(&mut self, test: impl Fn(&PodUid) -> bool) -> bool {
        self.slots.drain_pods(test)
    }

    /// Call when a running pod has been resized past a limit.
    pub(crate) fn stop_for_outgrowing(&mut self, reason: Reason, now: Time) {
        match self.record.is_placed() {
            true if self.traits().can_restart() => self.go_back(Setback::Failed(reason), now),
            true => self.finish(End::Stopped(reason), now),
            false => {}
        }
    }

    /// Call when Postgres has refused what has changed. A placement that was part of that is undone,
    /// which is safe at once, since no bind was ordered for it.
    pub(crate) fn set_aside(&mut self, now: Time) {
        self.is_set_aside = true;
        let had_no_slots = (self.journal.stored.iter()).all(|it| it.state == State::Dispatched);
        if self.state() == State::Assumed && had_no_slots {
            let reason = Reason::new(ReasonCode::Requeued, "its placement could not be stored");
            self.go_back(Setback::Interrupted(reason), now);
            self.release(self.slots.spend(|slot| !slot.is_tied()), now);
        }
    }

    /// Call with a term's first report. Drops whatever in the record would stop the pods that run
    /// now, or place others on room that it has lost.
    pub(crate) fn catch_up(&mut self, now: Time) {
        let Some(stored) = self.journal.stored.as_ref().map(|it| it.attempt) else {
            return;
        };
        // Pods that Sluice made have given their attempt already, by their attempt token.
        if self.traits().pod_maker() != PodMaker::Sluice {
            let status = &mut self.record.status;
            status.attempt = status.attempt.max(self.workload.attempt());
        }
        match Missed::find(self.pods(), stored) {
            Some(Missed::Suspension) => {
                let message = format!("its {} was found suspended", self.record.kind);
                let reason = Reason::new(ReasonCode::Requeued, message);
                self.go_back(Setback::Interrupted(reason), now);
            }
            // Its time limit must not count from an earlier attempt's start.
            Some(Missed::Restart) => self.record.status.started_at = Some(now),
            Some(Missed::Start) => self.release(self.slots.spend(Slot::is_vacant), now),
            Some(Missed::Run { failed: 0 }) => self.workload.conclude_success(),
            Some(Missed::Run { failed }) => self.record.status.failed_pods = failed,
            None => {}
        }
    }

    /// For a copy of another cluster's waiting job: what it would ask here, of each pool whose turn
    /// it is to see it.
    pub(crate) fn into_remote_demands(mut self, world: World) -> Vec<(PoolName, Demand)> {
        let (namespace, spec) = (&self.record.key.namespace, &self.record.spec);
        let queue = world.tenancy.queue_for(namespace, spec);
        if !self.state().is_waiting()
            || world
                .tenancy
                .refuses(&queue, namespace, spec.lifetime)
                .is_some()
        {
            return Vec::new();
        }
        let entitlement = Entitlement::of(spec).with_defaults(namespace, world.tenancy);
        entitlement.impose_on(&mut self.record.spec);
        if self.state() == State::New {
            self.step(State::Pending, None, None, world.now);
        }
        self.dispatch(world.now);
        let mut demands = self.candidate_demands(false, world);
        demands.retain(|(pool, _)| {
            (self.pool_choice).has_heard_all_before(pool, &self.record.spec.pools)
        });
        demands
    }

    /// Call once this cluster has taken it from another.
    pub(crate) fn arrive_in(&mut self, pool: PoolName, now: Time) {
        if self.state() == State::Dispatched {
            let message = format!("to the pool {pool}, which can start it sooner");
            let reason = Reason::new(ReasonCode::Moved, message);
            self.step(State::Pending, None, Some(reason), now);
        }
        self.record.status.not_before = None;
        self.record.status.enter_pool(pool);
    }
}
