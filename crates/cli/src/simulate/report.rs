//! What `sluice simulate` prints.

use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;
use sluice_simulator::{Census, Summary, show_seconds, show_spans};

use crate::terminal::remark;

pub(super) fn note_adjustments(census: &Census) {
    if let Some(why) = census.why_dropped() {
        remark(&format!("note: jobs dropped: {why}"));
    }
    if let Some(jobs @ 1..) = census.without_queue {
        remark(&format!(
            "note: jobs that name no queue, and so go to default: {jobs}; --queue-by chooses the column"
        ));
    }
    if census.cut_at_limit > 0 {
        remark(&format!(
            "note: jobs cut short at their time limit: {}",
            census.cut_at_limit
        ));
    }
    if census.without_limit > 0 {
        remark(&format!(
            "note: jobs with no time limit, which can borrow reserved processors only under \
             learned: {}; --default-duration gives them one",
            census.without_limit
        ));
    }
}

/// One object for one policy, and a list of them for several.
pub(super) fn json(census: &Census, summaries: &[Summary]) -> serde_json::Result<String> {
    #[derive(Serialize)]
    struct Report<'a> {
        #[serde(flatten)]
        summary: &'a Summary,
        #[serde(flatten)]
        census: &'a Census,
    }
    let reports = summaries.iter().map(|summary| Report { summary, census });
    match reports.collect::<Vec<_>>().as_slice() {
        [only] => serde_json::to_string_pretty(only),
        several => serde_json::to_string_pretty(several),
    }
}

pub(super) fn table(census: &Census, summaries: &[Summary]) -> String {
    let mut table = Table::new();
    table.set_header([
        "POLICY",
        "MEAN WAIT",
        "MEDIAN",
        "95%",
        "LONGEST",
        "SLOWDOWN",
        "UTILIZATION",
    ]);
    for (row, summary) in summaries.iter().enumerate() {
        let span = |seconds| show_spans(summaries, seconds).swap_remove(row);
        table.add_row([
            summary.policy.to_owned(),
            span(|of| of.mean_wait_seconds),
            span(|of| of.median_wait_seconds),
            span(|of| of.p95_wait_seconds),
            span(|of| of.max_wait_seconds),
            format!("{:.1}", summary.mean_bounded_slowdown),
            format!("{:.1}%", summary.utilization * 100.0),
        ]);
    }
    let Census {
        jobs, processors, ..
    } = census;
    let heading = format!("{jobs} jobs on {processors} processors");
    let parts = [heading, lay_out(table, 1)].into_iter();
    Vec::from_iter(parts.chain(queue_table(summaries))).join("\n\n")
}

/// Absent without queues.
fn queue_table(summaries: &[Summary]) -> Option<String> {
    let rows: Vec<_> = (summaries.iter())
        .flat_map(|summary| summary.queues.iter().map(|queue| (summary.policy, queue)))
        .collect();
    rows.first()?;
    let waits = [
        show_seconds(rows.iter().map(|row| row.1.mean_wait_seconds)),
        show_seconds(rows.iter().map(|row| row.1.p95_wait_seconds)),
        show_seconds(rows.iter().map(|row| row.1.max_wait_seconds)),
    ];
    let percent = |share: f64| format!("{:.1}%", share * 100.0);
    let mut table = Table::new();
    table.set_header([
        "POLICY",
        "QUEUE",
        "JOBS",
        "SHARE",
        "SATURATED",
        "MEAN WAIT",
        "95%",
        "LONGEST",
        "PREEMPTIONS",
    ]);
    for (row, (policy, queue)) in rows.iter().enumerate() {
        let figures = [
            policy.to_string(),
            queue.queue.clone(),
            queue.jobs.to_string(),
            percent(queue.share),
            queue.saturated_share.map_or("-".into(), percent),
        ];
        let waits = waits.iter().map(|column| column[row].clone());
        table.add_row(
            figures
                .into_iter()
                .chain(waits)
                .chain([queue.preemptions.to_string()]),
        );
    }
    Some(lay_out(table, 2))
}

/// The first `names` columns are text, and the rest figures.
fn lay_out(mut table: Table, names: usize) -> String {
    table.load_preset(presets::NOTHING);
    for (position, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 3));
        if position >= names {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}
