//! Which jobs wait for which.

use std::{collections::BTreeMap, time::Duration};

use sluice_model::{JobId, Time};
use sluice_queue::term::Dependency;

use super::{JobRow, jobs::Jobs};

/// A finished job may be about to be replaced by one that was applied with its dependent, so a name
/// means it only after this pause.
const PAUSE: Duration = Duration::from_secs(2);

struct Row {
    on: Option<JobId>,
    created_at: Time,
}

#[derive(Default)]
pub(crate) struct Dependencies(BTreeMap<JobId, BTreeMap<String, Row>>);

impl Dependencies {
    /// A name that stays keeps what it was resolved to.
    pub(crate) fn replace(&mut self, job: JobId, names: &[String], now: Time) {
        let rows = self.0.entry(job).or_default();
        rows.retain(|name, _| names.contains(name));
        for name in names {
            rows.entry(name.clone()).or_insert(Row {
                on: None,
                created_at: now,
            });
        }
    }

    /// Resolves what it can of a job's names, and returns all that are resolved.
    pub(crate) fn resolve(
        &mut self,
        job: JobId,
        jobs: &Jobs,
        now: Time,
    ) -> BTreeMap<String, Dependency> {
        let Some((rows, dependent)) = self.0.get_mut(&job).zip(jobs.get(job)) else {
            return BTreeMap::new();
        };
        let resolve = |(name, row): (&String, &mut Row)| {
            if row.on.is_none() {
                let found = &meant_by(name, dependent, jobs)?.record;
                let is_sure = !found.status.state.is_finished() || row.created_at + PAUSE < now;
                row.on = is_sure.then_some(found.id);
            }
            let on = row.on?;
            let outcome = Some(jobs.get(on)?.record.status.state).filter(|it| it.is_finished());
            Some((name.clone(), Dependency { on, outcome }))
        };
        rows.iter_mut().filter_map(resolve).collect()
    }
}

/// The newest job of that name that is no younger than the dependent, or else the first to come.
fn meant_by<'a>(name: &str, dependent: &JobRow, jobs: &'a Jobs) -> Option<&'a JobRow> {
    let dependent = &dependent.record;
    let named = || {
        jobs.all().filter(|it| {
            *it.record.name == *name && it.record.key.namespace == dependent.key.namespace
        })
    };
    (named().rfind(|it| it.record.submitted_at <= dependent.submitted_at))
        .or_else(|| named().next())
}
