//! How much of one resource of one vertex is in use, over time.

use sluice_model::Time;

/// From `start`, up to but not including `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub(crate) start: Time,
    pub(crate) end: Time,
}

impl Window {
    /// What has begun is booked from before any real time, so that the passing of time changes
    /// no timeline and no index.
    const PRESENT: Time = Time(i64::MIN);

    /// The present instant: it overlaps what has begun, and nothing that is only promised.
    pub(crate) const INSTANT: Self = Self::until(Time(i64::MIN + 1));

    pub(crate) const fn until(end: Time) -> Self {
        let start = Self::PRESENT;
        Self { start, end }
    }

    pub(crate) fn has_begun(self) -> bool {
        self.start == Self::PRESENT
    }

    pub(crate) fn is_permanent(self) -> bool {
        self == Self::until(Time::NEVER)
    }

    pub(crate) fn contains(self, time: Time) -> bool {
        self.start <= time && time < self.end
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }
}

/// A step function. Levels are wide, so that no sum of `u64` amounts overflows.
#[derive(Clone, Debug, Default)]
pub(super) struct Timeline {
    present: i128,
    /// Each level lasts until the next step, and differs from the one before.
    steps: Vec<(Time, i128)>,
}

impl Timeline {
    pub(super) fn present(&self) -> i128 {
        self.present
    }

    pub(super) fn peak(&self, window: Window) -> i128 {
        let first = self.steps.partition_point(|step| step.0 <= window.start);
        let inside = self.steps[first..].iter();
        inside
            .take_while(|step| step.0 < window.end)
            .fold(self.level_before(first), |peak, step| peak.max(step.1))
    }

    pub(super) fn add(&mut self, window: Window, amount: i128) {
        if window.start >= window.end {
            return;
        }
        let first = (!window.has_begun()).then(|| self.split(window.start));
        let last = (window.end != Time::NEVER).then(|| self.split(window.end));
        if first.is_none() {
            self.present += amount;
        }
        let inside = first.unwrap_or(0)..last.unwrap_or(self.steps.len());
        for step in &mut self.steps[inside] {
            step.1 += amount;
        }
        for at in [last, first].into_iter().flatten() {
            if self.steps[at].1 == self.level_before(at) {
                self.steps.remove(at);
            }
        }
    }

    fn level_before(&self, step: usize) -> i128 {
        let before = step.checked_sub(1);
        before.map_or(self.present, |at| self.steps[at].1)
    }

    fn split(&mut self, time: Time) -> usize {
        let found = self.steps.binary_search_by_key(&time, |step| step.0);
        found.unwrap_or_else(|at| {
            self.steps.insert(at, (time, self.level_before(at)));
            at
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(start: i64, end: i64) -> Window {
        let (start, end) = (Time(start), Time(end));
        Window { start, end }
    }

    #[test]
    fn a_window_excludes_its_end() {
        let mut timeline = Timeline::default();
        timeline.add(Window::until(Time(10)), 3);
        timeline.add(window(20, 30), 5);
        assert_eq!(timeline.peak(window(10, 20)), 0);
        assert_eq!(timeline.peak(window(9, 20)), 3);
        assert_eq!(timeline.peak(window(10, 21)), 5);
        assert_eq!(timeline.peak(Window::INSTANT), 3);
    }

    #[test]
    fn undoing_every_booking_leaves_no_step() {
        let windows = [
            Window::until(Time(10)),
            window(10, 20),
            window(5, i64::MAX),
            Window::until(Time::NEVER),
        ];
        let mut timeline = Timeline::default();
        for sign in [1, -1] {
            for window in windows {
                timeline.add(window, sign * i128::from(u64::MAX));
            }
        }
        assert_eq!((timeline.present, timeline.steps), (0, vec![]));
    }
}
