//! One job's life, as a pure function of its record, its workload's latest report and the time.
//!
//! [`Job::settle`] brings the record in line with the report, and notes what it changed in a
//! [`Journal`]. What the controller and the matcher are told is derived from the settled record,
//! so a leader that starts from the database and a fresh report carries on exactly where its
//! predecessor stopped.
//!
//! A [`Job`] is made of parts that each keep their own state, and none of which knows of the job.
//! This file passes in what the job hears and answers questions about it, and `steps` changes its
//! state. The answers come from read-only views of a few parts: `needs` for the matchers, `orders`
//! for the controller, and `pods`, `endings`, `preemption` and `launches` for the steps.

mod after;
mod cause;
mod charges;
mod controls;
mod endings;
mod entitlement;
mod journal;
mod kind;
mod launches;
mod min_resources;
mod needs;
mod orders;
mod party;
mod pods;
mod pools;
mod preemption;
mod record;
mod repair;
mod restore;
mod runs;
mod slot;
mod slots;
mod startup;
mod steps;
mod submission;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod traits;
mod workload;
mod world;

use std::sync::Arc;

use sluice_model::{
    Attempt, AttemptToken, Demand, JobId, JobSpec, NodeName, Order, Placement, PoolName, Progress,
    QuotaCharge, Reason, ReasonCode, Report, Resources, Role, Start, State, Time, Victim,
    WorkloadKey,
};

use self::{
    after::After,
    controls::Controls,
    entitlement::Entitlement,
    needs::{Access, Needs, WholeDemand},
    orders::{Condemned, Orders},
    party::Party,
    pods::Pods,
    pools::{Candidates, PoolChoice},
    preemption::Preemptee,
    repair::Repair,
    runs::Runs,
    slot::Slot,
    slots::Slots,
    startup::Startup,
    submission::Submission,
    traits::Traits,
    workload::Workload,
};
pub(crate) use self::{
    after::Dependencies,
    cause::quoting,
    journal::{Journal, PodEnd, Stored},
    pools::SLURM_CANNOT_HOLD,
    startup::StartOutcome,
    submission::{CreationFailure, stop_order},
    world::{Nodes, Pools, Timing, World},
};
pub use self::{
    after::Dependency,
    cause::Cause,
    controls::Overrides,
    journal::Transition,
    kind::ObjectKind,
    record::{Expected, LineId, Record, Status},
    slot::{Assignment, OnSlurm},
    submission::Shelf,
};
use crate::{joint::Verdict, tenants::Charge};

#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) record: Record,
    pub(crate) slots: Slots,
    pub(crate) journal: Journal,
    workload: Workload,
    submission: Option<Box<Submission>>,
    controls: Controls,
    after: After,
    party: Party,
    pool_choice: PoolChoice,
    startup: Startup,
    repair: Repair,
    runs: Runs,
    condemned: Condemned,
    /// Postgres has refused its row, so it asks for no more room until a commit has taken it.
    is_set_aside: bool,
}

/// Making one, and taking it apart.
impl Job {
    /// Whether a workload with no open job needs one: it has work to run, or pods using nodes.
    pub(crate) fn is_needed_for(report: &Report, nodes: &Nodes) -> bool {
        let is_group = Traits::new(report.key.kind, false).is_group();
        let has_work =
            report.ending.is_none() && (!is_group || report.declared || report.spec.pods() > 0);
        has_work || (report.members.iter()).any(|it| workload::occupied_node(it, nodes).is_some())
    }

    pub(crate) fn new(id: JobId, report: Report, now: Time) -> Self {
        let mut job = Self::unreported(Record::new(id, &report), Vec::new());
        job.journal.stored = None;
        job.journal.after_changed = !job.record.spec.after.is_empty();
        job.runs = Runs::new(&job.record);
        job.observe(report);
        job.begin(now);
        job
    }

    /// A job from the database. Until a report says otherwise, its workload has vanished.
    pub(crate) fn unreported(mut record: Record, assignments: Vec<Assignment>) -> Self {
        let state = record.state();
        record.status.cause.take_if(|cause| !cause.fits(state));
        Self {
            slots: Slots::stored(assignments),
            journal: Journal::after(&record.status),
            workload: Workload::vanished(&record.spec),
            submission: None,
            controls: Controls::default(),
            after: After::default(),
            party: Party::default(),
            pool_choice: PoolChoice::default(),
            startup: Startup::default(),
            repair: Repair::default(),
            runs: Runs::stored(&record),
            condemned: Condemned::default(),
            is_set_aside: false,
            record,
        }
    }

    /// For a job from the database. One that has had no pods on nodes has nothing to have vanished.
    pub(crate) fn into_submitted(mut self, shelf: Shelf, spec: Arc<JobSpec>) -> Self {
        let has_pods = self.slots.iter().any(|slot| slot.assignment.pod.is_some());
        if self.state().is_waiting() || (self.state() == State::Assumed && !has_pods) {
            self.workload = Workload::not_created(&spec);
        }
        self.submission = Some(Box::new(Submission::new(&self.record, shelf, spec)));
        self
    }

    /// The latest report of a closed job, in case its workload has more to run.
    pub(crate) fn into_report(self) -> Report {
        let has_used_declaration =
            self.record.status.started_at.is_some() || self.condemned.is_made();
        self.workload.into_report(self.record, has_used_declaration)
    }
}

/// What it hears. None of this changes its state until it is settled.
impl Job {
    pub(crate) fn observe(&mut self, report: Report) {
        self.take_spec(report.spec.clone());
        if report.ending.is_none() && report.labels != self.record.labels {
            self.record.labels = report.labels.clone();
            self.journal.labels_changed = true;
        }
        self.workload = Workload::reported(report);
        self.follow_pods();
    }

    /// Takes the report of objects made for `attempt` of a submitted job, or hands it back if the
    /// job has no more use for them.
    pub(crate) fn observe_objects(
        &mut self,
        mut report: Report,
        attempt: Attempt,
    ) -> Option<Report> {
        let status = &mut self.record.status;
        let submission = self.submission.as_mut();
        if !submission.is_some_and(|it| it.follow(&mut report, attempt, status, &self.workload)) {
            return Some(report);
        }
        // A database that was restored from a backup is behind its cluster.
        status.attempt = status.attempt.max(attempt);
        report.labels = self.record.labels.clone();
        self.observe(report);
        None
    }

    fn take_spec(&mut self, mut spec: Arc<JobSpec>) {
        let old = &self.record.spec;
        // A slot's shape must stay known for as long as the slot is held.
        let held = self.slots.by_role(|_| true);
        for role in old.roles.iter().filter(|role| held.get(role.id) > 0) {
            if spec.role(role.id).is_none() {
                let kept = Role {
                    count: 0,
                    ..role.clone()
                };
                Arc::make_mut(&mut spec).roles.push(kept);
            }
        }
        Entitlement::of(old).impose_on(&mut spec);
        // Neither the objects that are made for a job, nor its pods' ending, change what it is like.
        if (self.is_submitted() || !self.state().is_waiting())
            && spec.similarity_keys != old.similarity_keys
        {
            Arc::make_mut(&mut spec).similarity_keys = old.similarity_keys.clone();
        }
        if spec != *old {
            self.journal.after_changed |= spec.after != old.after;
            self.journal.spec_changed = true;
            self.record.spec = spec;
        }
    }

    fn follow_pods(&mut self) {
        let news = self
            .slots
            .follow(self.workload.members(), &self.record.spec);
        self.repair.note(&news.ends);
        self.journal.pod_ends.extend(news.ends);
        self.journal.has_grown |= news.has_grown;
    }

    pub(crate) fn hear_failure(&mut self, failure: CreationFailure) {
        if let Some(submission) = &mut self.submission {
            submission.hear_failure(failure);
        }
    }

    pub(crate) fn set_overrides(&mut self, overrides: Overrides) {
        self.controls.set(overrides);
    }

    /// Returns whether that was news, as do the next two.
    pub(crate) fn set_dependencies(&mut self, dependencies: Dependencies) -> bool {
        self.after.set(dependencies)
    }

    pub(crate) fn set_verdict(&mut self, verdict: Verdict) -> bool {
        self.party.set(verdict)
    }

    /// Says which pools, in any cluster, have yet to say whether they can start it.
    pub(crate) fn set_unheard(&mut self, pools: Vec<PoolName>) -> bool {
        self.pool_choice.set_unheard(pools)
    }

    pub(crate) fn set_migratable(&mut self, is_migratable: bool) {
        self.pool_choice.set_migratable(is_migratable);
    }

    /// Jobs ahead of it were still making progress then, so its time to start runs from there.
    pub(crate) fn excuse_delay_until(&mut self, time: Time) {
        self.startup.excuse_until(time);
    }

    pub(crate) fn mark_committed(&mut self) {
        self.is_set_aside = false;
        self.journal = Journal::after(&self.record.status);
        self.slots.mark_committed();
    }

    /// The orders that stop former attempts' pods, which it no longer follows.
    pub(crate) fn take_abandoned(&mut self) -> Vec<Order> {
        (self.submission.as_mut()).map_or_else(Vec::new, |it| it.take_abandoned())
    }
}

/// What it has to say.
impl Job {
    fn traits(&self) -> Traits {
        self.pods().traits()
    }

    fn pods(&self) -> Pods<'_> {
        Pods {
            record: &self.record,
            slots: &self.slots,
            workload: &self.workload,
            submission: self.submission.as_deref(),
        }
    }

    fn needs(&self) -> Needs<'_> {
        Needs {
            record: &self.record,
            slots: &self.slots,
            traits: self.traits(),
            is_set_aside: self.is_set_aside,
        }
    }

    fn orders(&self) -> Orders<'_> {
        Orders {
            pods: self.pods(),
            condemned: &self.condemned,
        }
    }

    fn candidates<'a>(&'a self, world: World<'a>) -> Candidates<'a> {
        Candidates {
            named: &self.record.spec.pools,
            known: world.pools,
            must_hold_nodes: self.awaits_quorum(),
        }
    }

    fn awaits_quorum(&self) -> bool {
        self.party.awaits_quorum(self.state(), &self.workload)
    }

    fn is_holding(&self) -> bool {
        self.party
            .is_holding(&self.record, &self.slots, &self.workload)
    }

    fn movable(&self) -> Vec<&Slot> {
        self.repair
            .movable(self.state(), &self.slots, self.workload.members())
    }

    fn whole_demand(&self, more_behind: bool, world: World) -> Option<WholeDemand> {
        let retry = self.repair.retry(&self.movable());
        self.needs().whole(retry, more_behind, world.timing)
    }

    pub(crate) fn state(&self) -> State {
        self.record.state()
    }

    pub(crate) fn is_submitted(&self) -> bool {
        self.submission.is_some()
    }

    /// Whether another cluster may take it while it waits.
    pub(crate) fn is_migratable(&self) -> bool {
        self.pool_choice.is_migratable()
    }

    /// Whether it may be given to the matcher when its turn comes.
    pub(crate) fn is_in_line(&self) -> bool {
        matches!(self.state(), State::Pending | State::Dispatched)
            && !self.is_set_aside
            && self.slots.is_empty()
            && self.record.status.not_before.is_none()
    }

    /// The shelf that it is at the front of. One that has left its turn must not keep the rest there.
    pub(crate) fn shelf(&self) -> Option<Shelf> {
        let is_in_turn = self.state().is_waiting()
            && self.record.status.attempt <= Attempt::FIRST
            && !self.controls.change_its_turn();
        is_in_turn.then_some(self.submission.as_ref()?.shelf())
    }

    /// Whether its joint reservation is one that the database decides, and has yet to.
    pub(crate) fn awaits_verdict(&self) -> bool {
        self.party.awaits_verdict(self.state())
    }

    pub(crate) fn dependencies(&self) -> &Dependencies {
        self.after.get()
    }

    /// The names in `after` that have not succeeded, while that matters.
    pub(crate) fn open_dependencies(&self) -> impl Iterator<Item = (&str, Option<Dependency>)> {
        self.after.open(&self.record)
    }

    /// The spec to compare with those of earlier runs.
    pub(crate) fn whole_spec(&self) -> &Arc<JobSpec> {
        self.runs.placed_as().unwrap_or(&self.record.spec)
    }

    /// Since when it has not been running, unless that was before this term.
    pub(crate) fn waiting_since(&self) -> Option<Time> {
        self.runs.waiting_since()
    }

    /// What its pods will count for in a ResourceQuota, while they have yet to be created.
    pub(crate) fn pods_to_create(&self) -> Option<&QuotaCharge> {
        self.pods().still_to_create()
    }

    /// Whether it is stored as waiting, though it has pods that only Sluice can have started.
    pub(crate) fn was_let_run(&self) -> bool {
        self.pods().were_let_run()
    }

    /// Whether it waits for its account to have fewer jobs in Slurm.
    pub(crate) fn finds_slurm_full(&self) -> bool {
        self.pods().launches().find_slurm_full()
    }

    /// The requests of those of its pods whose launch Slurm does not take for now.
    pub(crate) fn paused_on_slurm(&self) -> Resources {
        self.pods().launches().paused()
    }

    /// Whether it is placed, and it is not yet known that its pods can start. A wait in Slurm's
    /// queue, or for a quorum, comes after that is known.
    pub(crate) fn is_starting(&self) -> bool {
        self.state() == State::Assumed
            && !self.is_holding()
            && !startup::is_in_slurms_queue(&self.slots)
    }

    /// Call once it is no longer starting.
    pub(crate) fn start_outcome(&self) -> StartOutcome<'_> {
        let status = &self.record.status;
        if self.record.is_placed() || status.started_at.is_some() {
            return StartOutcome::Started;
        }
        let mut steps = self.journal.transitions.iter().rev();
        let last = steps.find(|step| step.from == Some(State::Assumed));
        (last.and_then(|step| step.reason.as_ref()))
            .filter(|_| self.journal.has_failed_to_start && status.not_before.is_some())
            .map_or(StartOutcome::Interrupted, StartOutcome::Failed)
    }

    /// Whether it started at this moment, or came closer to it.
    pub(crate) fn has_made_progress_at(&self, now: Time) -> bool {
        self.startup.advanced_at() == Some(now) || self.record.status.started_at == Some(now)
    }

    /// What each slot takes of its node.
    pub(crate) fn requests(&self) -> impl Iterator<Item = (&NodeName, &Resources)> {
        let assignments = self.slots.iter().map(|slot| &slot.assignment);
        assignments
            .filter_map(|at| Some((&at.node, &self.record.spec.role(at.role)?.shape.request)))
    }

    /// What it holds in each pool and scope, or would if it were also given a proposal.
    pub(crate) fn charges(&self, proposed: Option<&Start>, world: World) -> Vec<Charge> {
        charges::charges(&self.record, &self.slots, proposed, world)
    }

    /// What each pool that it concerns is to know of it. A slot counts in its node's pool, even if
    /// that has changed.
    pub(crate) fn demands(&self, more_behind: bool, world: World) -> Vec<(PoolName, Demand)> {
        let Some(whole) = self.whole_demand(more_behind, world) else {
            return Vec::new();
        };
        let (home, candidates) = (self.record.status.pool.as_ref(), self.candidates(world));
        let pool_of = |at: &Placement| world.nodes.get(&at.node).map(|it| &it.pool).or(home);
        let share = |pool: &PoolName| {
            let access = Access {
                is_asked: self.pool_choice.asks(pool, &self.record, candidates),
                is_home: Some(pool) == home,
            };
            Some((
                pool.clone(),
                whole.share(access, |at| pool_of(at) == Some(pool))?,
            ))
        };
        world.pools.keys().filter_map(share).collect()
    }

    /// What it would ask of each of its candidates, first choice first, if each were its home or none were.
    pub(crate) fn candidate_demands(&self, is_home: bool, world: World) -> Vec<(PoolName, Demand)> {
        let (whole, access) = (
            self.whole_demand(false, world),
            Access {
                is_asked: true,
                is_home,
            },
        );
        let share =
            |pool: &PoolName| Some((pool.clone(), whole.as_ref()?.share(access, |_| true)?));
        self.candidates(world).iter().filter_map(share).collect()
    }

    /// How its victims' histories name it, if this attempt still wants room.
    pub(crate) fn as_preemptor(&self, attempt: Attempt) -> Option<Arc<str>> {
        self.needs().as_preemptor(attempt)
    }

    pub(crate) fn can_yield(&self, victim: &Victim) -> bool {
        let (record, slots) = (&self.record, &self.slots);
        Preemptee { record, slots }.can_yield(victim)
    }

    /// How its controller knows it, if it does.
    pub(crate) fn workload_key(&self) -> Option<&WorkloadKey> {
        orders::workload_key(self.pods())
    }

    pub(crate) fn order(&self, timing: &Timing) -> Order {
        self.orders().order(timing)
    }

    pub(crate) fn progress(&self) -> Progress {
        self.orders().progress(self.is_holding())
    }

    /// What to have created now, and whether that may have been ordered before.
    pub(crate) fn creation(&self) -> Option<(AttemptToken, bool)> {
        self.submission.as_ref()?.creation(&self.record)
    }

    /// The reason, unless it only repeats what the workload's own status says.
    pub(crate) fn news(&self) -> Option<&Reason> {
        use ReasonCode::{Completed, Deleted, OutcomeUnknown, WorkloadFailed};
        (self.record.status.reason.as_ref()).filter(|it| {
            !matches!(
                it.code,
                Completed | Deleted | OutcomeUnknown | WorkloadFailed
            )
        })
    }

    /// When it must be settled again even if nothing is reported.
    pub(crate) fn wake_at(&self, world: World) -> Option<Time> {
        let own = [
            self.startup.deadline(&self.record, &self.slots, world),
            self.record.limit_end(),
            self.record.admission_deadline(self.startup.advanced_at()),
            self.record.status.not_before,
        ];
        (own.into_iter())
            .chain(self.repair.deadlines(self.state(), world))
            .chain(self.slots.iter().map(|slot| slot.deadline))
            .flatten()
            .filter(|&at| at > world.now)
            .min()
    }

    pub(crate) fn row_changed(&self) -> bool {
        self.journal.row_changed(&self.record.status)
    }

    pub(crate) fn has_changes(&self) -> bool {
        self.row_changed()
            || !self.journal.transitions.is_empty()
            || self.changed_assignments().next().is_some()
    }

    /// Assignments to write, releases first so that a slot or pod is never open twice.
    pub(crate) fn changed_assignments(&self) -> impl Iterator<Item = &Assignment> {
        let open = self.slots.iter().filter(|slot| slot.changed);
        (self.journal.released.iter()).chain(open.map(|slot| &slot.assignment))
    }
}
