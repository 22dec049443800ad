//! What a snapshot shows that a restored database has forgotten.

use std::{collections::BTreeSet, mem};

use sluice_model::{AttemptToken, JobId, Report, Time, WorkloadKind};

use super::{Cluster, job_of};
use crate::job::Job;

const ROLE_LABEL: &str = "sluice.dev/role";

impl Cluster {
    /// Those on objects whose jobs are not in memory.
    pub(crate) fn unclaimed_attempt_tokens(&self) -> Vec<AttemptToken> {
        let reports = self.arrivals.values().map(|(_, report)| report);
        reports.filter_map(|it| it.attempt_token.clone()).collect()
    }

    /// Gives objects to the jobs that have come into memory, even objects that have finished, so
    /// that those jobs do not run again. The objects of a `lost` job become a job with its id.
    pub(crate) fn claim_arrivals(&mut self, mut lost: BTreeSet<JobId>, now: Time) {
        let mut arrivals: Vec<_> = mem::take(&mut self.arrivals).into_values().collect();
        arrivals.sort_unstable_by_key(|(turn, _)| *turn);
        for (_, mut report) in arrivals {
            let id = report.attempt_token.as_ref().and_then(job_of);
            match id.filter(|_| Job::is_needed_for(&report, &self.inventory.nodes)) {
                Some(id) if lost.remove(&id) => {
                    report.name = gang_name(&report).map_or(report.name.clone(), Into::into);
                    self.admit(id, report, now);
                }
                _ => self.observe(report),
            }
        }
    }

    /// Returns the jobs that are stored as waiting, but have been let run, each with whether its
    /// own keys hold it.
    pub(crate) fn catch_up(&mut self, now: Time) -> Vec<(JobId, bool)> {
        let mut started = Vec::new();
        for (&id, entry) in &mut self.jobs {
            entry.job.catch_up(now);
            started.extend(
                entry
                    .job
                    .was_let_run()
                    .then_some((id, entry.job.record.spec.hold)),
            );
        }
        started
    }
}

/// A submitted gang's pods are named NAME-ROLE-INDEX, and its report has the labels of one of them.
fn gang_name(report: &Report) -> Option<&str> {
    let role = (report.labels.get(ROLE_LABEL)).filter(|_| report.key.kind == WorkloadKind::Group);
    let infix = format!("-{}-", role?);
    let mut splits = (report.members.iter()).filter_map(|it| it.pod.name.rsplit_once(&infix));
    let is_index = |text: &str| text.split('-').all(|part| part.parse::<u64>().is_ok());
    Some(splits.find(|(_, index)| is_index(index))?.0)
}
