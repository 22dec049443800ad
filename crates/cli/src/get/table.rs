//! Jobs as aligned columns.

use std::{
    collections::BTreeSet,
    io::{self, Write},
};

use comfy_table::{ColumnConstraint, Width, presets};
use jiff::Timestamp;

use super::{
    Format, Options,
    record::{Moment, Record},
};
use crate::client::printable;

pub(super) const GAP: u16 = 3;
pub(super) const NOTHING: &str = "-";
const MOST_NODES: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shown {
    Always,
    AcrossNamespaces,
    Wide,
}

type Cell = fn(&Record<'_>, Timestamp) -> String;

/// The reason is last because it is long.
const COLUMNS: &[(&str, Shown, Cell)] = &[
    ("NAMESPACE", Shown::AcrossNamespaces, |job, _| {
        job.namespace.into()
    }),
    ("NAME", Shown::Always, |job, _| job.name.into()),
    ("ID", Shown::Always, |job, _| job.id.to_string()),
    ("KIND", Shown::Always, |job, _| job.kind.into()),
    ("STATE", Shown::Always, |job, _| job.state.into()),
    ("PODS", Shown::Always, |job, _| job.pods.to_string()),
    ("AGE", Shown::Always, age),
    ("EST-START", Shown::Always, estimated_start),
    ("QUEUE", Shown::Wide, |job, _| job.queue.into()),
    ("POOL", Shown::Wide, |job, _| {
        job.pool.unwrap_or_default().into()
    }),
    ("PRIORITY", Shown::Wide, |job, _| job.priority.to_string()),
    ("ATTEMPT", Shown::Wide, |job, _| job.attempt.to_string()),
    ("NODES", Shown::Wide, |job, _| nodes(job)),
    ("REASON", Shown::Always, |job, _| {
        job.reason.clone().unwrap_or_default()
    }),
];

/// Remembers its columns' widths, so that the later rows of a watch line up with the earlier.
pub(super) struct Table {
    columns: Vec<Column>,
    header_due: bool,
}

struct Column {
    title: &'static str,
    cell: Cell,
    width: u16,
}

impl Table {
    pub(super) fn new(options: &Options) -> Self {
        let columns = COLUMNS.iter().filter(|(_, shown, _)| match shown {
            Shown::Always => true,
            Shown::AcrossNamespaces => options.all_namespaces,
            Shown::Wide => options.output == Some(Format::Wide),
        });
        let column = |&(title, _, cell): &(&'static str, Shown, Cell)| {
            // A watch leaves room for what its later rows are likely to hold.
            let width = match title {
                "STATE" if options.watch => 10,
                "KIND" | "AGE" if options.watch => 5,
                _ => 0,
            };
            Column { title, cell, width }
        };
        Self {
            columns: columns.map(column).collect(),
            header_due: !options.no_headers,
        }
    }

    pub(super) fn write(
        &mut self,
        out: &mut impl Write,
        jobs: &[Record<'_>],
        now: Timestamp,
    ) -> io::Result<()> {
        if jobs.is_empty() {
            return Ok(());
        }
        let mut table = comfy_table::Table::new();
        table.load_preset(presets::NOTHING);
        if std::mem::take(&mut self.header_due) {
            table.add_row(self.columns.iter().map(|column| column.title));
        }
        for job in jobs {
            table.add_row(
                self.columns
                    .iter()
                    .map(|column| match (column.cell)(job, now) {
                        text if text.is_empty() => NOTHING.into(),
                        text => printable(&text),
                    }),
            );
        }
        let widths = table.column_max_content_widths();
        for ((column, drawn), width) in self
            .columns
            .iter_mut()
            .zip(table.column_iter_mut())
            .zip(widths)
        {
            column.width = column.width.max(width);
            drawn.set_padding((0, GAP));
            drawn.set_constraint(ColumnConstraint::LowerBoundary(Width::Fixed(
                column.width.saturating_add(GAP),
            )));
        }
        table
            .lines()
            .try_for_each(|line| writeln!(out, "{}", line.trim_end()))
    }
}

fn age(job: &Record<'_>, now: Timestamp) -> String {
    let age = |Moment(time)| span(now.duration_since(time).as_secs());
    job.submitted_at.map(age).unwrap_or_default()
}

fn estimated_start(job: &Record<'_>, now: Timestamp) -> String {
    match job
        .estimated_start
        .map(|Moment(time)| time.duration_since(now).as_secs())
    {
        None => String::new(),
        Some(..=0) => "now".into(),
        Some(seconds) => span(seconds),
    }
}

/// Two or three significant figures, as kubectl shows ages.
fn span(seconds: i64) -> String {
    let (minutes, hours, days) = (seconds / 60, seconds / 3600, seconds / 86_400);
    let pair = |large, unit, small, small_unit| match small {
        0 => format!("{large}{unit}"),
        _ => format!("{large}{unit}{small}{small_unit}"),
    };
    match () {
        () if minutes < 2 => format!("{}s", seconds.max(0)),
        () if minutes < 10 => pair(minutes, 'm', seconds % 60, 's'),
        () if hours < 3 => format!("{minutes}m"),
        () if hours < 8 => pair(hours, 'h', minutes % 60, 'm'),
        () if days < 2 => format!("{hours}h"),
        () if days < 8 => pair(days, 'd', hours % 24, 'h'),
        () => format!("{days}d"),
    }
}

/// The nodes that the job holds or, once it has finished, held.
fn nodes(job: &Record<'_>) -> String {
    let assignments = job.assignments.iter();
    let relevant =
        assignments.filter(|place| place.released_at.is_none() || job.finished_at.is_some());
    let nodes: BTreeSet<_> = relevant.map(|place| place.node).collect();
    let named = Vec::from_iter(nodes.iter().copied().take(MOST_NODES)).join(",");
    match nodes.len().saturating_sub(MOST_NODES) {
        0 => named,
        more => format!("{named},+{more}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_read_as_kubectl_shows_them() {
        let seconds = [-5, 119, 120, 599, 10_799, 10_860, 86_400, 180_000, 864_000];
        let expected = [
            "0s", "119s", "2m", "9m59s", "179m", "3h1m", "24h", "2d2h", "10d",
        ];
        assert_eq!(seconds.map(span), expected);
    }
}
