//! A party to a joint reservation is placed like any job, and then holds its slots, unbound.

use sluice_model::{Phase, Reason, ReasonCode, State};

use super::{
    cause::{End, Obstacle},
    record::{Record, Status},
    slots::Slots,
    workload::Workload,
};
use crate::joint::{self, Verdict};

/// The latest verdict on a job's joint reservation, if it has one that the database decides.
#[derive(Debug, Default)]
pub(super) struct Party(Option<Box<Verdict>>);

impl Party {
    /// Returns whether that was news.
    pub(super) fn set(&mut self, verdict: Verdict) -> bool {
        let is_news = self.0.as_deref() != Some(&verdict);
        self.0 = Some(Box::new(verdict));
        is_news
    }

    fn verdict_in(&self, phase: joint::Phase) -> Option<&Verdict> {
        self.0.as_deref().filter(|verdict| verdict.phase == phase)
    }

    /// The reason that its joint gives it in this phase. That of a party which runs was agreed,
    /// whatever a restored database says.
    fn reason_in(&self, phase: joint::Phase, state: State) -> Option<Reason> {
        let verdict = self.verdict_in(phase)?;
        (state != State::Running).then(|| Reason::new(ReasonCode::Quorum, &verdict.message))
    }

    /// Between rounds it must hold nothing.
    pub(super) fn obstacle(&self, state: State) -> Option<Obstacle> {
        (self.reason_in(joint::Phase::Resting, state)).map(Obstacle::Hold)
    }

    pub(super) fn failure(&self, state: State) -> Option<End> {
        (self.reason_in(joint::Phase::Failed, state)).map(End::Stopped)
    }

    /// Whether the database has yet to decide.
    pub(super) fn awaits_verdict(&self, state: State) -> bool {
        let open = [joint::Phase::Gathering, joint::Phase::Resting];
        !state.is_finished() && open.into_iter().any(|it| self.verdict_in(it).is_some())
    }

    /// Whether it may not be bound yet, because the database or its controller has yet to decide.
    pub(super) fn awaits_quorum(&self, state: State, workload: &Workload) -> bool {
        workload.awaits_quorum() || self.awaits_verdict(state)
    }

    /// Whether it awaits a quorum, and could otherwise be bound at once.
    pub(super) fn is_holding(&self, record: &Record, slots: &Slots, workload: &Workload) -> bool {
        if record.state() != State::Assumed || !self.awaits_quorum(record.state(), workload) {
            return false;
        }
        let mut vacant = slots.by_role(|slot| slot.is_active() && slot.is_vacant());
        let ready = (slots.unslotted(workload.members()))
            .filter(|member| member.phase == Phase::Waiting && vacant.take(member.role));
        ready.count() >= record.spec.minimum as usize
    }

    /// Records the round in which it holds, for whoever judges the rounds.
    pub(super) fn show_hold(&self, is_holding: bool, status: &mut Status) {
        let round = self.verdict_in(joint::Phase::Gathering).map(|it| it.round);
        status.held_round = round.filter(|_| is_holding);
        if is_holding {
            let message = "it holds its nodes until enough parties do";
            let reason = self.reason_in(joint::Phase::Gathering, status.state);
            status.reason = reason.or(Some(Reason::new(ReasonCode::Quorum, message)));
        }
    }
}
