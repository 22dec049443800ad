//! The jobs that a job comes after, by `sluice.dev/after`.

use std::{collections::BTreeMap, sync::LazyLock};

use sluice_model::{JobId, Reason, ReasonCode, State};

use super::{
    cause::{End, Obstacle},
    record::Record,
};

/// What a name in `after` has been resolved to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dependency {
    pub on: JobId,
    pub outcome: Option<State>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Dependencies {
    pub(crate) resolved: BTreeMap<String, Dependency>,
    /// The names of jobs that wait for one another, if this is one of them.
    pub(crate) cycle: Option<String>,
}

/// What is known of one job's dependencies. Boxed, since few jobs have any.
#[derive(Debug, Default)]
pub(super) struct After(Option<Box<Dependencies>>);

impl After {
    pub(super) fn get(&self) -> &Dependencies {
        static NONE: LazyLock<Dependencies> = LazyLock::new(Dependencies::default);
        self.0.as_deref().unwrap_or(&NONE)
    }

    /// Returns whether that was news.
    pub(super) fn set(&mut self, dependencies: Dependencies) -> bool {
        let is_news = *self.get() != dependencies;
        if is_news {
            self.0 = Some(Box::new(dependencies));
        }
        is_news
    }

    /// The names that have not succeeded, while that matters.
    pub(super) fn open<'a>(
        &'a self,
        record: &'a Record,
    ) -> impl Iterator<Item = (&'a str, Option<Dependency>)> {
        (record.spec.after.iter())
            .filter(|_| record.state().is_waiting())
            .map(|name| (&**name, self.get().resolved.get(name).copied()))
            .filter(|(_, it)| it.is_none_or(|it| it.outcome != Some(State::Succeeded)))
    }

    pub(super) fn obstacle(&self, record: &Record) -> Option<Obstacle> {
        let (name, dependency) = self.open(record).next()?;
        if let Some(cycle) = &self.get().cycle {
            let message = format!("{cycle}; change sluice.dev/after on one of them");
            return Some(Obstacle::Other(Reason::new(
                ReasonCode::DependencyCycle,
                message,
            )));
        }
        let message = match dependency.map(|it| it.on) {
            Some(job) => format!("it comes after {name} (job {job}), which has not finished"),
            None => format!("it comes after {name}, and no such job is known yet"),
        };
        Some(Obstacle::Dependency(Reason::new(
            ReasonCode::Dependency,
            message,
        )))
    }

    pub(super) fn failure(&self, record: &Record) -> Option<End> {
        self.open(record).find_map(|(name, dependency)| {
            let (job, outcome) = (dependency?.on, dependency?.outcome?);
            let message = format!("it comes after {name} (job {job}), which ended as {outcome}");
            Some(End::DependencyFailed(Reason::new(
                ReasonCode::DependencyFailed,
                message,
            )))
        })
    }
}
