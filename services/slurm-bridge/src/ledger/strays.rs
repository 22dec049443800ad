//! Slurm jobs whose launch the ledger does not have.

use std::collections::VecDeque;

use crate::slurm::{JobId, Jobs, Phase};

/// More than end between two saves of Slurm's state.
const REMEMBERED: usize = 4096;

#[derive(Default)]
pub(super) struct Strays {
    ended: VecDeque<String>,
}

impl Strays {
    /// Notes a launch that has ended and is being forgotten.
    pub(super) fn note_ended(&mut self, name: &str) {
        self.ended.push_front(name.to_owned());
        self.ended.truncate(REMEMBERED);
    }

    pub(super) fn to_cancel(&self, unclaimed: &Jobs) -> Vec<JobId> {
        let mut ids = Vec::new();
        for (name, jobs) in unclaimed {
            let unwanted = jobs.values().filter(|job| match job.phase {
                // A submission can reach Slurm after its launch has been forgotten.
                Phase::Pending => true,
                // A slurmctld that crashed before saving a job's end keeps nodes for it. Any other
                // may be real work whose files were lost.
                Phase::Running => self.ended.contains(name),
                Phase::Completing | Phase::Over => false,
            });
            ids.extend(unwanted.map(|job| job.id));
        }
        ids
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::Job;

    #[test]
    fn a_running_stray_is_cancelled_only_if_its_launch_is_known_to_have_ended() {
        let mut strays = Strays::default();
        strays.note_ended("ended");
        let is_cancelled = |name: &str, phase| {
            let job = Job {
                phase,
                ..Job::default()
            };
            let listed = Jobs::from([(name.to_owned(), [(job.id, job)].into())]);
            !strays.to_cancel(&listed).is_empty()
        };
        assert!(is_cancelled("ended", Phase::Running));
        assert!(is_cancelled("unknown", Phase::Pending));
        assert!(!is_cancelled("unknown", Phase::Running));
        assert!(!is_cancelled("ended", Phase::Over));
    }
}
