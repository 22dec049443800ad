//! Which Slurm ids may have been another job's.
//!
//! A slurmctld that crashes forgets its newest jobs, and gives their ids out again. A node that ran
//! a forgotten job remembers its id, refuses the new job as a second copy, and cancels it.

use std::collections::VecDeque;

use crate::slurm::JobId;

/// More than Slurm takes between two saves of its state.
const REMEMBERED: usize = 4096;
/// How long after an outage a busy Slurm may still be giving out other users' lost ids.
const AFTERMATH_MILLIS: i64 = 60_000;

#[derive(Default)]
pub(super) struct Ids {
    issued: VecDeque<JobId>,
    silent_at: Option<i64>,
}

impl Ids {
    pub(super) fn note_silence(&mut self, now: i64) {
        self.silent_at = Some(now);
    }

    /// Notes a new job's id, and returns whether another may have had it.
    pub(super) fn take(&mut self, id: JobId, now: i64) -> bool {
        // A quick restart can pass between two polls, and then only this shows it.
        let is_known = self.issued.contains(&id);
        self.issued.push_front(id);
        self.issued.truncate(REMEMBERED);
        is_known || (self.silent_at).is_some_and(|at| now.saturating_sub(at) < AFTERMATH_MILLIS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_doubted_if_it_was_given_before_or_soon_after_an_outage() {
        let mut ids = Ids::default();
        assert_eq!(
            [8, 7, 8].map(|id| ids.take(JobId(id), 0)),
            [false, false, true]
        );
        ids.note_silence(10);
        assert!(ids.take(JobId(9), 20));
        assert!(!ids.take(JobId(10), 10 + AFTERMATH_MILLIS));
    }
}
