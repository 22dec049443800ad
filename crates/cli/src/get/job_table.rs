//! The columns of `sluice get jobs`.

use jiff::Timestamp;
use sluice_model::State;

use super::{Options, output::Row};
use crate::{
    names::Kind,
    show::{
        Cell,
        record::{Interval, Moment, Record},
        words,
    },
    terminal::style_of,
};

const MOST_NODES: usize = 3;

#[derive(Clone, Copy)]
enum Shown {
    Always,
    AcrossNamespaces,
    Wide,
}

type Column = (&'static str, Shown, fn(&Record<'_>) -> Cell);

/// The reason is last because it is long.
const COLUMNS: &[Column] = &[
    ("NAMESPACE", Shown::AcrossNamespaces, |job| {
        job.namespace.into()
    }),
    ("NAME", Shown::Always, |job| job.name.into()),
    ("ID", Shown::Always, |job| job.id.to_string().into()),
    ("KIND", Shown::Always, |job| job.kind.into()),
    ("STATE", Shown::Always, |job| {
        Cell::styled(style_of(State::parse(job.state)), job.state)
    }),
    ("PODS", Shown::Always, |job| job.pods.to_string().into()),
    ("AGE", Shown::Always, age),
    ("EST-START", Shown::Always, |job| {
        time_left(job.estimated_start)
    }),
    ("QUEUE", Shown::Wide, |job| job.queue.into()),
    ("POOL", Shown::Wide, |job| {
        job.pool.unwrap_or_default().into()
    }),
    ("PRIORITY", Shown::Wide, |job| {
        job.priority.to_string().into()
    }),
    ("ATTEMPT", Shown::Wide, |job| job.attempt.to_string().into()),
    ("WAITED", Shown::Wide, |job| interval(job.waited)),
    ("RAN", Shown::Wide, |job| interval(job.time_run())),
    ("NODES", Shown::Wide, |job| {
        words::few(&job.nodes(), MOST_NODES).into()
    }),
    ("START-BY", Shown::Wide, |job| time_left(job.start_by)),
    ("EST-RUN", Shown::Wide, |job| interval(job.expected_runtime)),
    ("REASON", Shown::Always, |job| {
        job.reason.as_deref().unwrap_or_default().into()
    }),
];

fn columns(options: &Options) -> impl Iterator<Item = &'static Column> {
    COLUMNS.iter().filter(|(_, shown, _)| match shown {
        Shown::Always => true,
        Shown::AcrossNamespaces => options.all_namespaces,
        Shown::Wide => options.is_wide(),
    })
}

impl Row for Record<'_> {
    const KIND: Kind = Kind::Job;

    fn name(&self) -> &str {
        self.name
    }

    fn titles(options: &Options) -> Vec<&'static str> {
        columns(options).map(|(title, ..)| *title).collect()
    }

    fn cells(&self, options: &Options) -> Vec<Cell> {
        columns(options).map(|(.., cell)| cell(self)).collect()
    }
}

fn age(job: &Record<'_>) -> Cell {
    let age = |time| words::between(time, Timestamp::now());
    job.submitted_at.map(age).unwrap_or_default().into()
}

fn interval(interval: Option<Interval>) -> Cell {
    interval.map(|it| it.to_string()).unwrap_or_default().into()
}

fn time_left(time: Option<Moment>) -> Cell {
    let left = |Moment(time)| time.duration_since(Timestamp::now()).as_secs();
    match time.map(left) {
        None => "".into(),
        Some(..=0) => "now".into(),
        Some(seconds) => words::span(seconds).into(),
    }
}
