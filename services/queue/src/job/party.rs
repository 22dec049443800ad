//! A party to a joint reservation is placed like any job, and then holds its slots, unbound.

use sluice_model::{Phase, Reason, ReasonCode, State};

use super::{Job, vacancies::take};
use crate::joint::{self, Verdict};

impl Job {
    pub(crate) fn set_verdict(&mut self, verdict: Verdict) -> bool {
        let is_news = self.verdict.as_deref() != Some(&verdict);
        self.verdict = Some(Box::new(verdict));
        is_news
    }

    fn verdict_in(&self, phase: joint::Phase) -> Option<&Verdict> {
        self.verdict
            .as_deref()
            .filter(|verdict| verdict.phase == phase)
    }

    /// The reason that its joint gives it in this phase. That of a party which runs was agreed,
    /// whatever a restored database says.
    pub(super) fn joint_says(&self, phase: joint::Phase) -> Option<Reason> {
        let verdict = self.verdict_in(phase)?;
        (self.state() != State::Running).then(|| Reason::new(ReasonCode::Quorum, &verdict.message))
    }

    /// Whether its joint is one that the database decides, and has yet to.
    pub(crate) fn awaits_verdict(&self) -> bool {
        let open = [joint::Phase::Gathering, joint::Phase::Resting];
        !self.state().is_finished() && open.into_iter().any(|it| self.verdict_in(it).is_some())
    }

    pub(super) fn awaits_quorum(&self) -> bool {
        self.seen.awaits_quorum || self.awaits_verdict()
    }

    /// Whether it could be bound at once.
    pub(super) fn is_holding(&self) -> bool {
        if !self.awaits_quorum() || self.state() != State::Assumed {
            return false;
        }
        let mut vacant = self.held_by_role(|slot| slot.is_active() && slot.is_vacant());
        let waiting = self
            .unslotted()
            .filter(|member| member.phase == Phase::Waiting);
        let ready = waiting.filter(|member| take(&mut vacant, member.role));
        ready.count() >= self.record.spec.minimum as usize
    }

    pub(super) fn review_hold(&mut self) {
        let is_holding = self.is_holding();
        let round = self
            .verdict_in(joint::Phase::Gathering)
            .map(|verdict| verdict.round);
        self.record.status.held_round = round.filter(|_| is_holding);
        if is_holding {
            let message = "it holds its nodes until enough parties do";
            let reason = self.joint_says(joint::Phase::Gathering);
            self.record.status.reason = reason.or(Some(Reason::new(ReasonCode::Quorum, message)));
        }
    }
}
