//! Carries out a matcher's proposal to stop some jobs for another.

use std::sync::Arc;

use sluice_model::{Preemption, Time, Victim};

use super::jobs::Jobs;

/// How the victims' histories name the job that they make room for. Absent if it no longer wants any.
fn preemptor(preemption: &Preemption, jobs: &Jobs) -> Option<Arc<str>> {
    jobs.job(preemption.job)?.as_preemptor(preemption.attempt)
}

/// Stops all the victims, or none.
pub(super) fn stop_victims(preemption: &Preemption, jobs: &mut Jobs, now: Time) {
    let can_yield = |it: &Victim| jobs.job(it.job).is_some_and(|job| job.can_yield(it));
    let all_can = preemption.victims.iter().all(can_yield);
    let Some(preemptor) = preemptor(preemption, jobs).filter(|_| all_can) else {
        return;
    };
    for victim in &preemption.victims {
        // A job may be named twice.
        if let Some(job) = jobs.edit(victim.job).filter(|job| job.can_yield(victim)) {
            job.yield_to(&preemptor, victim, now);
            if let Some(most_grace) = preemption.most_grace {
                job.hurry(&preemptor, most_grace);
            }
        }
    }
}

/// Cuts the grace of pods that are stopping already. That stops nobody, so it cannot be stale.
pub(super) fn hurry_leavers(preemption: &Preemption, jobs: &mut Jobs) {
    let Some((preemptor, most_grace)) = preemptor(preemption, jobs).zip(preemption.most_grace)
    else {
        return;
    };
    for &id in &preemption.hurried {
        if let Some(job) = jobs.edit(id) {
            job.hurry(&preemptor, most_grace);
        }
    }
}
