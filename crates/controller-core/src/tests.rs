mod controller;
mod endings;
mod hostile;
mod jobs;
mod pods;
mod properties;
mod similarity_keys;
mod submitted;

use sluice_model::{Phase, ReasonCode, Report};

fn counts(report: &Report) -> Vec<(u64, u32)> {
    let roles = report.spec.roles.iter();
    let mut counts: Vec<_> = roles
        .map(|r| (r.shape.request.get("cpu") / 1000, r.count))
        .collect();
    counts.sort_unstable();
    counts
}

fn phases(report: &Report) -> Vec<Phase> {
    report.members.iter().map(|m| m.phase.clone()).collect()
}

fn blocker(report: &Report) -> Option<ReasonCode> {
    report.blocker.as_ref().map(|reason| reason.code)
}
