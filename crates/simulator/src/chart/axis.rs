//! Scales and their ticks.

const MINUTE: f64 = 60.0;
const HOUR: f64 = 3600.0;
const DAY: f64 = 86_400.0;

pub(super) struct Axis {
    low: f64,
    high: f64,
    logarithmic: bool,
    pub(super) ticks: Vec<(f64, String)>,
}

impl Axis {
    pub(super) fn percent(step: usize) -> Self {
        let tick = |percent| (f64::from(percent) / 100.0, format!("{percent}%"));
        Self {
            low: 0.0,
            high: 1.0,
            logarithmic: false,
            ticks: (0..=100).step_by(step).map(tick).collect(),
        }
    }

    /// From 0 to `span` seconds, with the name of the unit that its ticks count.
    pub(super) fn elapsed(span: f64) -> (Self, &'static str) {
        let units = [(DAY, "days"), (HOUR, "hours"), (MINUTE, "minutes")];
        let unit = units.into_iter().find(|(unit, _)| span >= 4.0 * unit);
        let (unit, name) = unit.unwrap_or((1.0, "seconds"));
        let mut steps =
            (0..).flat_map(|power| [1.0, 2.0, 5.0].map(|step| step * 10_f64.powi(power)));
        let step = steps.find(|step| span / unit / step < 9.0).unwrap_or(1.0);
        let counts = (0..).map(|tick| f64::from(tick) * step);
        let counts = counts.take_while(|count| count * unit <= span);
        let axis = Self {
            low: 0.0,
            high: span,
            logarithmic: false,
            ticks: counts
                .map(|count| (count * unit, count.to_string()))
                .collect(),
        };
        (axis, name)
    }

    /// Logarithmic, since one policy's waits may be a hundred times another's.
    pub(super) fn waits(longest: f64) -> Self {
        let all = [
            (10.0, "≤ 10 s"),
            (MINUTE, "1 min"),
            (10.0 * MINUTE, "10 min"),
            (HOUR, "1 h"),
            (6.0 * HOUR, "6 h"),
            (DAY, "1 day"),
            (7.0 * DAY, "1 week"),
            (30.0 * DAY, "30 days"),
            (365.0 * DAY, "1 year"),
        ];
        let high = longest.max(10.0 * MINUTE);
        let ticks = all.into_iter().filter(|&(wait, _)| wait <= high);
        Self {
            low: 10.0,
            high,
            logarithmic: true,
            ticks: ticks
                .map(|(wait, label)| (wait, label.to_owned()))
                .collect(),
        }
    }

    /// Drops ticks until their labels are at least `share` of the axis apart.
    pub(super) fn thinned(mut self, share: f64) -> Self {
        let mut last = f64::NEG_INFINITY;
        let mut ticks = std::mem::take(&mut self.ticks);
        ticks.retain(|&(value, _)| {
            let has_room = self.share(value) - last >= share;
            if has_room {
                last = self.share(value);
            }
            has_room
        });
        Self { ticks, ..self }
    }

    /// How far along the axis a value lies, from 0 to 1.
    pub(super) fn share(&self, value: f64) -> f64 {
        let value = value.clamp(self.low, self.high);
        if self.logarithmic {
            (value / self.low).ln() / (self.high / self.low).ln()
        } else {
            (value - self.low) / (self.high - self.low)
        }
    }

    /// The inverse of [`share`](Self::share).
    pub(super) fn value(&self, share: f64) -> f64 {
        if self.logarithmic {
            self.low * (self.high / self.low).powf(share)
        } else {
            self.low + share * (self.high - self.low)
        }
    }
}
