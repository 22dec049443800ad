//! The chart, in SVG, whose geometry is attributes and so needs no inline style.

use std::ops::Range;

use maud::{Markup, html};
use sluice_model::{ResourceName, State};

use super::{
    read::{Node, Reservation, Row, Work},
    tracks::{self, Band},
    window::Window,
};
use crate::{
    layout::link,
    words::{self, percent},
};

/// In pixels.
const TRACK: usize = 19;
const LOWEST_ROW: usize = 2 * TRACK;
const MARGIN: usize = 3;
/// Fractions of the width.
const THINNEST: f64 = 0.003;
const THINNEST_LABELLED: f64 = 0.025;
const LETTER: f64 = 0.0058;
/// A node that is alone on the page has room for many more.
const MOST_TRACKS: usize = 8;
const MOST_TRACKS_ALONE: usize = 256;
/// A promise is planned from when its forerunner was placed, a moment before its limit began to run.
const PROMISE_SLACK: f64 = 5.0;

#[derive(Clone, Copy)]
enum Kind {
    Running,
    Backfilled,
    Promised,
    Expected,
    Ended,
    Failed,
}

impl Kind {
    fn of(work: &Work) -> Self {
        if work.is_promise && work.start_promised {
            Self::Promised
        } else if work.is_promise {
            Self::Expected
        } else if work.preempted || work.state.0 == State::Failed {
            Self::Failed
        } else if work.backfilled {
            Self::Backfilled
        } else if work.is_released {
            Self::Ended
        } else {
            Self::Running
        }
    }

    fn class(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Backfilled => "backfilled",
            Self::Promised => "promised",
            Self::Expected => "expected",
            Self::Ended => "ended",
            Self::Failed => "failed",
        }
    }
}

pub(super) fn legend() -> Markup {
    html! {
        ul.legend {
            @for (class, name, meaning) in [
                (Kind::Running.class(), "Running", "The pale part is what is left of its time limit"),
                (Kind::Backfilled.class(), "Backfilled", "Started ahead of a reservation, without delaying it"),
                (Kind::Promised.class(), "Promised start", "Reserved for a job that waits, behind jobs that all have time limits"),
                (Kind::Expected.class(), "Expected start", "Reserved for a job that waits, at a time that may move"),
                ("likely", "Expected end", "When a running job should end, by the runs of like jobs"),
                ("reserved", "Operator's reservation", "Kept for maintenance, or for one queue"),
                (Kind::Ended.class(), "Ended", "No longer on this node"),
                (Kind::Failed.class(), "Failed or preempted", "Stopped before it could succeed"),
            ] {
                li title=(meaning) { i.key.(class) {} (name) }
            }
        }
    }
}

pub(super) fn chart(rows: &[Row], window: &Window, with_pools: bool) -> Markup {
    let now = percent(window.x(window.now));
    let most_tracks = if rows.len() == 1 {
        MOST_TRACKS_ALONE
    } else {
        MOST_TRACKS
    };
    html! {
        div.axis {
            span { "Node" }
            svg {
                @for tick in window.ticks() { text.minor[tick.is_minor] x=(percent(tick.x)) y="20" { (tick.label) } }
                svg.now x=(now) {
                    title { (words::utc(window.now)) }
                    rect x="-19" y="7" width="38" height="18" rx="9" {}
                    line y1="24" y2="32" {}
                    text y="20" { "now" }
                }
            }
        }
        div.rows {
            svg.grid aria-hidden="true" {
                rect width=(now) height="100%" {}
                @for x in window.ticks().map(|tick| percent(tick.x)) { line x1=(x) x2=(x) y2="100%" {} }
            }
            @for pool in rows.chunk_by(|a, b| a.node.pool == b.node.pool) {
                @if with_pools { h2 data-key=(pool[0].node.pool) { (pool[0].node.pool) } }
                @for it in pool { (row(it, window, most_tracks)) }
            }
            svg.now data-key="/now" aria-hidden="true" { line x1=(now) x2=(now) y2="100%" {} }
        }
    }
}

fn row(row: &Row, window: &Window, most_tracks: usize) -> Markup {
    let visible = row.work.iter().filter(|it| it.starts_at < window.end);
    let mut bars = Vec::from_iter(visible.map(|it| (it, extent(it, window))));
    let occupied = |(work, extent): &(&Work, Range<f64>)| match work.is_promise {
        true => (extent.start + PROMISE_SLACK).min(extent.end)..extent.end,
        false => extent.clone(),
    };
    bars.sort_by(|a, b| occupied(a).start.total_cmp(&occupied(b).start));
    let places = tracks::stack(&Vec::from_iter(bars.iter().map(occupied)), most_tracks);
    let tracks = places.iter().flatten().map(|place| place.of).max();
    let height = LOWEST_ROW.max(tracks.unwrap_or(1) * TRACK);
    // Where bars would cover an operator's reservation, its name gets a strip above them.
    let is_covered = |it: &Reservation| {
        let covers = |bar: Range<f64>| bar.start < it.ends_at && it.starts_at < bar.end;
        it.starts_at < window.end && bars.iter().map(occupied).any(covers)
    };
    let top = MARGIN + TRACK * usize::from(row.reservations.iter().any(is_covered));
    let hidden = places.iter().filter(|place| place.is_none()).count();
    let node = &row.node;
    let alone = [
        ("span", window.span.name()),
        ("pool", &node.pool),
        ("node", &node.name),
    ];
    let alone = link("timeline", &alone);
    html! {
        div.row data-key={ (node.pool) "/" (node.name) } {
            div.node {
                a href=(alone) title=(node.name) { (node.name) }
                (note(node))
                @if hidden > 0 { a.more href=(alone) { (hidden) " more not shown" } }
            }
            svg height=(top + height + MARGIN) {
                @for it in row.reservations.iter().filter(|it| it.starts_at < window.end) {
                    (reservation(it, is_covered(it), window))
                }
                @if let Some(end) = row.complete_from {
                    foreignObject data-key="cut" width=(percent(window.x(end))) height="100%" {
                        a.band.cut href=(alone) { span { "earlier work not shown" } }
                    }
                }
                @for ((work, extent), place) in bars.iter().zip(&places) {
                    @if let Some(place) = place { (bar(work, extent, place, top..top + height, window)) }
                }
            }
        }
    }
}

/// A job that runs with neither a limit nor an expected end may hold its node for ever.
fn extent(work: &Work, window: &Window) -> Range<f64> {
    let end = work.ends_at.or(work.expected_end).unwrap_or(f64::INFINITY);
    if work.is_promise {
        work.starts_at.max(window.now)..end.max(window.now)
    } else if work.is_released {
        work.starts_at..end
    } else {
        work.starts_at..end.max(window.now)
    }
}

fn note(node: &Node) -> Markup {
    let sizes = [ResourceName::CPU, words::GPU]
        .into_iter()
        .filter_map(|resource| {
            let amount = node
                .allocatable
                .get(resource)
                .filter(|&amount| amount > 0.0)?;
            Some(format!(
                "{} {}",
                words::amount(resource, amount),
                words::resource(resource)
            ))
        });
    html! {
        @if !node.ready { small.problem { "not ready" } }
        @else if node.cordoned { small.problem { "cordoned" } }
        @else if node.avoided { small.problem { "avoided: jobs fail here" } }
        @else if node.is_partition { small { "queued in Slurm" } }
        @else { small { (Vec::from_iter(sizes).join(" · ")) } }
    }
}

fn reservation(it: &Reservation, is_covered: bool, window: &Window) -> Markup {
    let (left, right) = (window.x(it.starts_at), window.x(it.ends_at));
    let purpose = it
        .queue
        .as_ref()
        .map_or("maintenance".into(), |queue| format!("the queue {queue}"));
    let (from, until) = (words::utc(it.starts_at), words::utc(it.ends_at));
    html! {
        foreignObject data-key={ "/" (it.name) } x=(percent(left)) width=(percent(THINNEST.max(right - left))) height="100%" {
            div.band.reserved.covered[is_covered] title={
                (it.name) "\nReserved for " (purpose) " by " (it.actor) "\n" (from) " to " (until)
            } { span { (it.name) } }
        }
    }
}

fn bar(
    work: &Work,
    extent: &Range<f64>,
    place: &Band,
    row: Range<usize>,
    window: &Window,
) -> Markup {
    let left = window.x(extent.start);
    let width = THINNEST.max(window.x(extent.end) - left);
    let edge = |track| row.len() * track / place.of;
    let y = row.start + edge(place.tracks.start) + 1;
    let height = edge(place.tracks.end) - edge(place.tracks.start) - 2;
    let is_held = !work.is_promise && !work.is_released;
    let elapsed = window.x(window.now) - left;
    // A name that the now-line would cut goes after it, if there is room.
    let name_width = (work.name.len() + 2) as f64 * LETTER;
    let is_cut = is_held && elapsed < name_width && name_width < width - elapsed;
    let indent = if is_cut { elapsed } else { 0.0 };
    let x = percent(left);
    let rect = |class: &str, width: f64| {
        html! { rect class=(class) x=(x) y=(y) width=(percent(width)) height=(height) rx="4" {} }
    };
    html! {
        a.bar.(Kind::of(work).class()).past[work.is_released] href={ "jobs/" (work.job_id) }
            data-job=(work.job_id) data-key={ (work.job_id) "@" (work.starts_at as i64) } {
            title { (describe(work, window.now)) }
            @if is_held {
                (rect(if work.ends_at.is_some() { "left" } else { "left endless" }, width))
                (rect("whole", elapsed))
                @if let Some(end) = work.expected_end.filter(|&end| end < window.end) {
                    @let x = percent(window.x(end.max(window.now)));
                    line.likely x1=(x) x2=(x) y1=(y) y2=(y + height) {}
                }
            } @else {
                (rect("whole", width))
            }
            @if width >= THINNEST_LABELLED {
                foreignObject x=(percent(left + indent)) y=(y) width=(percent(width - indent)) height=(height) {
                    div { span { (work.name) @if work.slots > 1 { small { " ×" (work.slots) } } } }
                }
            }
        }
    }
}

fn describe(work: &Work, now: f64) -> String {
    let from = words::relative(work.starts_at - now);
    let pods = words::counted(work.slots, "pod");
    let start = if work.start_promised {
        "Promised"
    } else {
        "Expected"
    };
    let mut story = match work.ends_at {
        Some(end) if work.is_promise => {
            format!(
                "{start} to start {from}, for {}",
                words::duration(end - work.starts_at)
            )
        }
        None if work.is_promise => format!("{start} to start {from}, with no end"),
        Some(end) if work.is_released => {
            format!(
                "{pods} placed {from}, for {}",
                words::duration(end - work.starts_at)
            )
        }
        Some(end) => format!(
            "{pods} placed {from}; its limit ends {}",
            words::relative(end - now)
        ),
        None => format!("{pods} placed {from}, with no time limit"),
    };
    if let Some((end, basis)) = work.expected_end.zip(work.runtime_basis.as_ref()) {
        story += &format!("\nExpected to end {}: {basis}", words::relative(end - now));
    }
    let how = if work.preempted {
        ", preempted"
    } else if work.backfilled && !work.is_promise {
        ", backfilled"
    } else {
        ""
    };
    let Work {
        namespace,
        name,
        queue,
        state,
        ..
    } = work;
    format!(
        "{namespace}/{name}\n{}{how}, in the queue {queue}\n{story}",
        state.0
    )
}
