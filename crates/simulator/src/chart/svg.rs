//! The few SVG shapes that the chart needs. All text goes through [`Svg::text`], which escapes it.

use sluice_input::printable;

const STYLE: &str = "text{font-family:Helvetica,Arial,'DejaVu Sans',sans-serif;font-size:12px;fill:#57606a}\
    .title{font-size:20px;font-weight:bold;fill:#1f2328}\
    .heading{font-size:14px;font-weight:bold;fill:#1f2328}\
    .value{fill:#1f2328;text-anchor:end}\
    .x{font-size:11px;text-anchor:middle}.y{font-size:11px;text-anchor:end}";

pub(super) type Point = (f64, f64);

pub(super) struct Svg(Vec<String>);

impl Svg {
    pub(super) fn new(width: f64, height: f64, title: &str) -> Self {
        Self(vec![
            format!(
                r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" role="img">"#
            ),
            format!("<title>{}</title>", escape(title)),
            format!("<style>{STYLE}</style>"),
            format!(r#"<rect width="{width}" height="{height}" fill="white"/>"#),
        ])
    }

    pub(super) fn text(&mut self, (x, y): Point, class: &'static str, text: &str) {
        let text = escape(text);
        self.0.push(format!(
            r#"<text x="{x:.1}" y="{y:.1}" class="{class}">{text}</text>"#
        ));
    }

    pub(super) fn line(&mut self, points: &[Point], colour: &'static str, width: f64) {
        let points = list(points);
        self.0.push(format!(
            r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="{width}" stroke-linejoin="round"/>"#
        ));
    }

    pub(super) fn area(&mut self, points: &[Point], colour: &'static str, opacity: f64) {
        let points = list(points);
        self.0.push(format!(
            r#"<polygon points="{points}" fill="{colour}" fill-opacity="{opacity}"/>"#
        ));
    }

    pub(super) fn finish(self) -> String {
        self.0.join("\n") + "\n</svg>\n"
    }
}

fn list(points: &[Point]) -> String {
    let points: Vec<_> = points
        .iter()
        .map(|(x, y)| format!("{x:.1},{y:.1}"))
        .collect();
    points.join(" ")
}

fn escape(text: &str) -> String {
    let text = printable(text, 200);
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}
