//! Draws runs as an SVG: a row for each, on shared scales, and then their waits side by side.

mod axis;
mod svg;

use sluice_input::printable;

use self::{
    axis::Axis,
    svg::{Point, Svg},
};
use crate::{Run, Summary, show_spans};

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [&str; 6] = [
    "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9",
];
const GRID: &str = "#e4e7eb";
const BINS: usize = 110;

const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 28.0;
const FIRST_ROW: f64 = 124.0;
const ROW_HEIGHT: f64 = 118.0;
const PANEL: Point = (420.0, 96.0);
const COLUMNS: [f64; 2] = [256.0, WIDTH - MARGIN - PANEL.0];
const DISTRIBUTION_HEIGHT: f64 = 220.0;

/// `name` says which trace the runs are of, and may be any text.
pub fn chart(name: &str, runs: &[Run<'_>]) -> String {
    let summaries: Vec<_> = runs.iter().map(Run::summary).collect();
    let greatest = |figure: fn(&Summary) -> f64| summaries.iter().map(figure).fold(1.0, f64::max);
    let span = greatest(|summary| summary.makespan_seconds);
    let longest_wait = greatest(|summary| summary.max_wait_seconds);
    let rows_end = FIRST_ROW + ROW_HEIGHT * runs.len() as f64;

    let title = format!("Utilization and waits: {}", printable(name, 60));
    let mut svg = Svg::new(WIDTH, rows_end + DISTRIBUTION_HEIGHT + 140.0, &title);
    svg.text((MARGIN, 42.0), "title", &title);
    if let Some(census) = runs.first().map(|run| run.workload.census()) {
        let (jobs, processors) = (census.jobs, census.processors);
        svg.text(
            (MARGIN, 64.0),
            "note",
            &format!("{jobs} jobs on {processors} processors"),
        );
    }
    draw_rows(&mut svg, runs, &summaries, span, longest_wait);
    draw_distribution(&mut svg, runs, &summaries, rows_end + 74.0, longest_wait);
    svg.finish()
}

fn draw_rows(svg: &mut Svg, runs: &[Run<'_>], summaries: &[Summary], span: f64, longest_wait: f64) {
    let (time, unit) = Axis::elapsed(span);
    let scales = [Axis::percent(50), Axis::waits(longest_wait).thinned(0.15)];
    let headings = [
        "Processors in use",
        "Mean and longest wait, by time of submission",
    ];
    for (left, heading) in COLUMNS.into_iter().zip(headings) {
        svg.text((left, FIRST_ROW - 16.0), "heading", heading);
    }
    for (row, run) in runs.iter().enumerate() {
        let (top, colour) = (FIRST_ROW + ROW_HEIGHT * row as f64, colour(row));
        draw_figures(svg, top, summaries, row);
        let panels = [0, 1].map(|column| Panel {
            corner: (COLUMNS[column], top),
            size: PANEL,
            x: &time,
            y: &scales[column],
        });
        for panel in &panels {
            panel.draw_grid(svg);
            if row + 1 == runs.len() {
                panel.label_x(svg, &format!("{unit} since the first submission"));
            }
        }
        let (mean, longest) = binned_waits(run, span);
        svg.area(&panels[0].steps(&binned_use(run, span)), colour, 0.8);
        svg.area(&panels[1].steps(&longest), colour, 0.25);
        svg.area(&panels[1].steps(&mean), colour, 0.75);
    }
}

fn draw_figures(svg: &mut Svg, top: f64, summaries: &[Summary], row: usize) {
    let summary = &summaries[row];
    let span = |seconds| show_spans(summaries, seconds).swap_remove(row);
    draw_key(svg, top + 10.0, "heading", summary.policy, colour(row));
    let figures = [
        ("mean wait", span(|of| of.mean_wait_seconds)),
        ("longest wait", span(|of| of.max_wait_seconds)),
        (
            "mean slowdown",
            format!("{:.1}", summary.mean_bounded_slowdown),
        ),
        (
            "utilization",
            format!("{:.1}%", summary.utilization * 100.0),
        ),
    ];
    for ((label, value), line) in figures.into_iter().zip(0..) {
        let y = top + 34.0 + 18.0 * f64::from(line);
        svg.text((MARGIN, y), "note", label);
        svg.text((MARGIN + 168.0, y), "value", &value);
    }
}

fn draw_key(svg: &mut Svg, y: f64, class: &'static str, policy: &str, colour: &'static str) {
    svg.line(&[(MARGIN, y - 4.5), (MARGIN + 16.0, y - 4.5)], colour, 4.0);
    svg.text((MARGIN + 24.0, y), class, policy);
}

fn draw_distribution(
    svg: &mut Svg,
    runs: &[Run<'_>],
    summaries: &[Summary],
    top: f64,
    longest_wait: f64,
) {
    let panel = Panel {
        corner: (COLUMNS[0], top),
        size: (WIDTH - MARGIN - COLUMNS[0], DISTRIBUTION_HEIGHT),
        x: &Axis::waits(longest_wait),
        y: &Axis::percent(25),
    };
    svg.text(
        (COLUMNS[0], top - 16.0),
        "heading",
        "Jobs that started within a given wait",
    );
    panel.draw_grid(svg);
    panel.label_x(svg, "wait");
    for (row, (run, summary)) in runs.iter().zip(summaries).enumerate() {
        let waits = run.sorted_waits();
        let point = |step| {
            let share = f64::from(step) / 300.0;
            // The slack keeps rounding from leaving out the longest wait.
            let bound = panel.x.value(share) + 1e-3;
            let started = waits.partition_point(|&wait| wait <= bound);
            panel.place(share, started as f64 / waits.len() as f64)
        };
        svg.line(&Vec::from_iter((0..=300).map(point)), colour(row), 2.0);
        draw_key(
            svg,
            top + 10.0 + 22.0 * row as f64,
            "note",
            summary.policy,
            colour(row),
        );
    }
}

fn colour(row: usize) -> &'static str {
    COLOURS[row % COLOURS.len()]
}

fn bin_of(time: f64, span: f64) -> usize {
    ((time / span * BINS as f64) as usize).min(BINS - 1)
}

/// The share of the machine in use during each bin.
fn binned_use(run: &Run<'_>, span: f64) -> [f64; BINS] {
    let width = span / BINS as f64;
    let capacity = width * f64::from(run.workload.census().processors);
    let mut shares = [0.0; BINS];
    for job in run.served() {
        let (first, last) = (bin_of(job.started(), span), bin_of(job.ended(), span));
        for (share, bin) in shares[first..=last].iter_mut().zip(first..) {
            let from = width * bin as f64;
            let overlap = job.ended().min(from + width) - job.started().max(from);
            *share += overlap * job.processors / capacity;
        }
    }
    shares
}

/// The mean and the longest wait of the jobs submitted during each bin.
fn binned_waits(run: &Run<'_>, span: f64) -> ([f64; BINS], [f64; BINS]) {
    let mut bins = [(0.0, 0.0_f64, 0.0_f64); BINS];
    for job in run.served() {
        let (total, count, longest) = &mut bins[bin_of(job.submitted, span)];
        *total += job.wait;
        *count += 1.0;
        *longest = longest.max(job.wait);
    }
    let mean = bins.map(|(total, count, _)| total / count.max(1.0));
    (mean, bins.map(|(.., longest)| longest))
}

struct Panel<'a> {
    corner: Point,
    size: Point,
    x: &'a Axis,
    y: &'a Axis,
}

impl Panel<'_> {
    /// From shares of the axes to the page.
    fn place(&self, x: f64, y: f64) -> Point {
        (
            self.corner.0 + x * self.size.0,
            self.corner.1 + (1.0 - y) * self.size.1,
        )
    }

    fn draw_grid(&self, svg: &mut Svg) {
        for (value, label) in &self.y.ticks {
            let share = self.y.share(*value);
            let (left, right) = (self.place(0.0, share), self.place(1.0, share));
            svg.line(&[left, right], GRID, 1.0);
            svg.text((left.0 - 6.0, left.1 + 4.0), "y", label);
        }
        for (value, _) in &self.x.ticks {
            let share = self.x.share(*value);
            svg.line(&[self.place(share, 0.0), self.place(share, 1.0)], GRID, 1.0);
        }
    }

    fn label_x(&self, svg: &mut Svg, caption: &str) {
        let (middle, bottom) = self.place(0.5, 0.0);
        for (value, label) in &self.x.ticks {
            let (x, _) = self.place(self.x.share(*value), 0.0);
            svg.text((x, bottom + 17.0), "x", label);
        }
        svg.text((middle, bottom + 35.0), "x", caption);
    }

    /// The outline of a bar for each bin.
    fn steps(&self, values: &[f64; BINS]) -> Vec<Point> {
        let tops = values.iter().enumerate().flat_map(|(bin, &value)| {
            [bin, bin + 1].map(|edge| self.place(edge as f64 / BINS as f64, self.y.share(value)))
        });
        tops.chain([self.place(1.0, 0.0), self.place(0.0, 0.0)])
            .collect()
    }
}
