//! What operators have asked of jobs, and how much of that their leaders have applied.

use std::collections::BTreeMap;

use sluice_model::{JobId, State, WorkloadKind};
use sluice_queue::{
    term::{Overrides, Version},
    testing::OPERATOR,
};

use super::JobRow;
use crate::Control;

#[derive(Default)]
struct Row {
    overrides: Overrides,
    version: i64,
    applied: i64,
}

#[derive(Default)]
pub(crate) struct Controls(BTreeMap<JobId, Row>);

impl Controls {
    /// Returns false if the API would refuse it.
    pub(crate) fn ask(&mut self, job: &JobRow, control: Control) -> bool {
        let (record, state) = (&job.record, job.record.status.state);
        let old = self
            .0
            .get(&record.id)
            .map(|it| it.overrides.clone())
            .unwrap_or_default();
        if state.is_finished() || old.cancelled {
            return control == Control::Cancel
                && !matches!(state, State::Succeeded | State::Failed);
        }
        let can_restart = job.shelf().is_some() || record.key.kind == WorkloadKind::Suspendable;
        let priority = old.priority.unwrap_or(record.spec.priority);
        let mut new = old.clone();
        match control {
            Control::Cancel => new.cancelled = true,
            Control::Hold if state.is_waiting() || can_restart => new.held = Some(true),
            Control::Requeue if !state.is_waiting() && can_restart => {
                new.requeue = Some(record.status.attempt);
            }
            Control::Hold | Control::Requeue => return false,
            Control::Release if old.held == Some(false) => {}
            Control::Release => new.held = record.spec.hold.then_some(false),
            Control::SetPriority(wanted) if wanted == priority => {}
            Control::SetPriority(wanted) => new.priority = Some(wanted),
        }
        let asked = |it: &Overrides| (it.held, it.priority, it.requeue, it.cancelled);
        if asked(&new) != asked(&old) {
            let row = self.0.entry(record.id).or_default();
            row.overrides = Overrides {
                actor: OPERATOR.into(),
                ..new
            };
            row.version += 1;
        }
        true
    }

    /// Releases a job that is held by a control, or, as the caller says, by its own key.
    pub(crate) fn lift_hold(&mut self, job: JobId, is_held_by_key: bool) {
        if is_held_by_key || (self.0.get(&job)).is_some_and(|it| it.overrides.held == Some(true)) {
            let row = self.0.entry(job).or_default();
            row.overrides.held = Some(false);
            row.version += 1;
        }
    }

    pub(crate) fn mark_applied(&mut self, job: JobId, version: i64) {
        if let Some(row) = self.0.get_mut(&job) {
            row.applied = version;
        }
    }

    /// Those not yet applied, or else all.
    pub(crate) fn read(&self, all: bool) -> impl Iterator<Item = (Version, Overrides)> {
        let rows = self
            .0
            .iter()
            .filter(move |(_, it)| all || it.applied < it.version);
        rows.map(|(&job, row)| ((job, row.version), row.overrides.clone()))
    }
}
