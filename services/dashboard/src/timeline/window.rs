//! The stretch of time that the timeline shows.

use serde::{Deserialize, Deserializer, de::Error};

use crate::words;

/// A row of equal steps, some of them past.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Span {
    name: &'static str,
    step_seconds: i32,
    past: i32,
    future: i32,
}

impl Span {
    const HOUR: Self = Self::new("1h", 600, 2, 4);
    pub(super) const ALL: [Self; 6] = [
        Self::new("2m", 15, 3, 5),
        Self::new("10m", 60, 4, 6),
        Self::HOUR,
        Self::new("6h", 3600, 2, 4),
        Self::new("1d", 3 * 3600, 3, 5),
        Self::new("7d", 24 * 3600, 3, 4),
    ];

    const fn new(name: &'static str, step_seconds: i32, past: i32, future: i32) -> Self {
        Self {
            name,
            step_seconds,
            past,
            future,
        }
    }

    pub(super) fn name(self) -> &'static str {
        self.name
    }
}

impl Default for Span {
    fn default() -> Self {
        Self::HOUR
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(text: D) -> Result<Self, D::Error> {
        let name = String::deserialize(text)?;
        let known = Self::ALL.map(Self::name).join(", ");
        let span = Self::ALL.into_iter().find(|span| span.name == name);
        span.ok_or_else(|| D::Error::custom(format!("must be one of {known}")))
    }
}

pub(super) struct Window {
    pub(super) span: Span,
    pub(super) start: f64,
    pub(super) now: f64,
    pub(super) end: f64,
}

impl Window {
    pub(super) fn around(now: f64, span: Span) -> Self {
        Self {
            span,
            start: now - f64::from(span.past * span.step_seconds),
            now,
            end: now + f64::from(span.future * span.step_seconds),
        }
    }

    /// How far across a time is, from 0 to 1.
    pub(super) fn x(&self, at: f64) -> f64 {
        ((at - self.start) / (self.end - self.start)).clamp(0.0, 1.0)
    }

    /// Each step between the edges, but for now itself.
    pub(super) fn ticks(&self) -> impl Iterator<Item = Tick> {
        let steps = (1 - self.span.past..self.span.future).filter(|&step| step != 0);
        steps.map(|step| {
            let offset = f64::from(step * self.span.step_seconds);
            let sign = if step < 0 { '−' } else { '+' };
            Tick {
                x: self.x(self.now + offset),
                label: format!("{sign}{}", words::duration(offset.abs())),
                is_minor: step % 2 != 0 && self.span.past > 2,
            }
        })
    }
}

pub(super) struct Tick {
    pub(super) x: f64,
    pub(super) label: String,
    /// A narrow window has no room for its label.
    pub(super) is_minor: bool,
}
