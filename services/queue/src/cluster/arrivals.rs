//! Reports of workloads that have no job yet.

use rustc_hash::FxHashMap;
use sluice_model::{Interner, JobSpec, Labels, Report, WorkloadKey, WorkloadKind};

use crate::job::{Job, Nodes};

/// Bounds a commit, and so how long it can keep the lease from being renewed.
const MOST_PER_TURN: usize = 2048;
const ROLE_LABEL: &str = "sluice.dev/role";

/// Lets like workloads' reports share their spec and labels, since a job keeps them.
#[derive(Default)]
pub(super) struct SharedParts {
    specs: Interner<JobSpec>,
    labels: Interner<Labels>,
}

impl SharedParts {
    pub(super) fn shrink(&mut self, report: &mut Report) {
        report.spec = self.specs.share(&report.spec);
        report.labels = self.labels.share(&report.labels);
        // Decoding leaves room for several more.
        report.members = report.members.to_vec();
    }
}

#[derive(Default)]
pub(super) struct Arrivals {
    /// Each workload's latest report, and how many workloads arrived before it.
    reports: FxHashMap<WorkloadKey, (u64, Report)>,
    count: u64,
}

impl Arrivals {
    pub(super) fn put(&mut self, report: Report) {
        let turn = (self.reports.get(&report.key)).map_or(self.count, |earlier| earlier.0);
        self.count += 1;
        self.reports.insert(report.key.clone(), (turn, report));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.reports.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Report> {
        self.reports.values().map(|(_, report)| report)
    }

    /// In order of arrival.
    pub(super) fn take_where(&mut self, is_wanted: impl Fn(&Report) -> bool) -> Vec<Report> {
        let taken = self.reports.extract_if(|_, (_, report)| is_wanted(report));
        let mut taken = Vec::from_iter(taken.map(|(_, arrival)| arrival));
        taken.sort_unstable_by_key(|(turn, _)| *turn);
        taken.into_iter().map(|(_, report)| report).collect()
    }

    /// Drops those that need no job, and returns as many of the rest as one turn may admit, oldest first.
    pub(super) fn take_oldest(&mut self, nodes: &Nodes) -> Vec<Report> {
        (self.reports).retain(|_, (_, report)| Job::is_needed_for(report, nodes));
        let age = |(turn, report): &(u64, Report)| (report.created_at, *turn);
        let mut ages = Vec::from_iter(self.reports.values().map(age));
        ages.sort_unstable();
        let first_left = ages.get(MOST_PER_TURN);
        let taken =
            (self.reports).extract_if(|_, it| first_left.is_none_or(|left| age(it) < *left));
        let mut taken = Vec::from_iter(taken.map(|(_, arrival)| arrival));
        taken.sort_unstable_by_key(age);
        if self.reports.is_empty() {
            // A term's first snapshot can be large.
            self.reports.shrink_to_fit();
        }
        taken.into_iter().map(|(_, report)| report).collect()
    }
}

/// The name of a submitted gang that the database has lost. Its pods are named NAME-ROLE-INDEX, and
/// its report has the labels of one of them.
pub(super) fn gang_name(report: &Report) -> Option<&str> {
    let role = (report.labels.get(ROLE_LABEL)).filter(|_| report.key.kind == WorkloadKind::Group);
    let infix = format!("-{}-", role?);
    let mut splits = (report.members.iter()).filter_map(|it| it.pod.name.rsplit_once(&infix));
    let is_index = |text: &str| text.split('-').all(|part| part.parse::<u64>().is_ok());
    Some(splits.find(|(_, index)| is_index(index))?.0)
}
