//! Reasons for a job that waits for its victims.

use sluice_model::{JobId, Reason, ReasonCode, Time};

use super::phrases::Clock;
use crate::scheduler::{Scheduler, preempt::PATIENCE};

impl Scheduler {
    /// The reason, and when it should pass. Absent if the job has no victims to wait for.
    pub(super) fn preempting(&self, id: JobId) -> Option<(Reason, Option<Time>)> {
        let (job, waiting) = self.waiting(id)?;
        if let Some(nomination) = job.nomination() {
            let due = Some(nomination.due).filter(|&due| due > self.now);
            let when = match due {
                Some(due) => format!(", due by {}", Clock(due, self.now)),
                None => "; their grace period is over, and it waits one more minute at most".into(),
            };
            let message = format!("room is kept for it while preempted pods stop{when}");
            let due = due.unwrap_or(nomination.due + PATIENCE);
            return Some((Reason::new(ReasonCode::Preempting, message), Some(due)));
        }
        let until = self.backlog.findings(waiting.class).budgets_until;
        let until = until.filter(|&until| until > self.now)?;
        let guarantor = self.guarantor(id)?;
        let message = format!(
            "queue {} is guaranteed the room, but a PodDisruptionBudget covers the pods that \
             borrow it; they will be preempted anyway at {}",
            self.tenants[guarantor].name,
            Clock(until, self.now)
        );
        Some((Reason::new(ReasonCode::Resources, message), Some(until)))
    }
}
