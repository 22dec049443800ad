//! Ratios beside their targets, as a table and as a plot.

use std::fmt::{self, Write};

use comfy_table::{Table, presets::NOTHING};

pub(crate) struct Verdict {
    pub(crate) what: &'static str,
    pub(crate) ratio: f64,
    pub(crate) target: Target,
}

#[derive(Clone, Copy)]
pub(crate) enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(bound) => write!(f, "at least {bound}"),
            Self::AtMost(bound) => write!(f, "at most {bound}"),
        }
    }
}

impl Verdict {
    /// 1 on the target, and more when it is beaten, whichever way is better.
    fn margin(&self) -> f64 {
        match self.target {
            Target::AtLeast(bound) => self.ratio / bound,
            Target::AtMost(bound) => bound / self.ratio,
        }
    }

    fn is_met(&self) -> bool {
        self.margin() >= 1.0
    }
}

pub(crate) fn table(verdicts: &[Verdict]) -> Table {
    let mut table = Table::new();
    table
        .load_preset(NOTHING)
        .set_header(["", "Ratio", "Target", ""]);
    for verdict in verdicts {
        table.add_row([
            verdict.what.into(),
            format!("{:.2}", verdict.ratio),
            verdict.target.to_string(),
            if verdict.is_met() { "met" } else { "MISSED" }.into(),
        ]);
    }
    table
}

/// An SVG with one bar for each, on a scale that puts every target on one line.
pub(crate) fn plot(verdicts: &[Verdict]) -> String {
    const ROW: usize = 26;
    const TOP: usize = 34;
    const LEFT: f64 = 400.0;
    const TARGET_WIDTH: f64 = 120.0;
    const WIDEST_MARGIN: f64 = 2.75;
    let (height, line) = (TOP + ROW * verdicts.len() + 10, LEFT + TARGET_WIDTH);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="900" height="{height}" font-family="sans-serif" font-size="13" fill="#222">
<rect width="900" height="{height}" fill="white"/>
<text x="{line}" y="20" text-anchor="middle">target (a longer bar is better)</text>
"##
    );
    for (row, verdict) in verdicts.iter().enumerate() {
        let Verdict {
            what,
            ratio,
            target,
        } = verdict;
        let (y, width) = (
            TOP + ROW * row,
            TARGET_WIDTH * verdict.margin().min(WIDEST_MARGIN),
        );
        let (text, label, figure) = (y + 14, LEFT - 10.0, line.max(LEFT + width) + 8.0);
        let (colour, outcome) = match verdict.is_met() {
            true => ("#2b7bba", ""),
            false => ("#d95f02", ", missed"),
        };
        writeln!(
            svg,
            r#"<text x="{label}" y="{text}" text-anchor="end">{what}</text><rect x="{LEFT}" y="{y}" width="{width:.0}" height="18" fill="{colour}"/><text x="{figure:.0}" y="{text}">{ratio:.2} ({target}{outcome})</text>"#
        )
        .unwrap();
    }
    svg + &format!(
        "<path d=\"M{line} 26V{}\" stroke=\"#222\"/>\n</svg>\n",
        height - 8
    )
}
