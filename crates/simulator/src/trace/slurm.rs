//! Times, durations and counts as Slurm prints them. Each gives `None` for Slurm's words for "none".

use jiff::{Timestamp, civil::DateTime, tz::Offset};

type Parsed = Result<Option<i64>, &'static str>;

const NOTHING: [&str; 8] = [
    "",
    "Unknown",
    "None",
    "N/A",
    "INVALID",
    "UNLIMITED",
    "INFINITE",
    "Partition_Limit",
];

fn unless_nothing(
    text: &str,
    parse: impl FnOnce() -> Option<i64>,
    expected: &'static str,
) -> Parsed {
    if NOTHING.iter().any(|word| word.eq_ignore_ascii_case(text)) {
        return Ok(None);
    }
    parse().map(Some).ok_or(expected)
}

/// Seconds since the epoch. A time without a zone is taken as UTC.
pub(super) fn time(text: &str) -> Parsed {
    // Fewer digits than this could be a date, such as 20240301.
    let epoch = || (9..=11).contains(&text.len()).then(|| digits(text))?;
    let civil = || {
        Offset::UTC
            .to_timestamp(text.parse::<DateTime>().ok()?)
            .ok()
    };
    let dated = || Some(text.parse::<Timestamp>().ok().or_else(civil)?.as_second());
    let expected = "a time such as 2024-03-01T09:30:00; run sacct with SLURM_TIME_FORMAT=standard";
    unless_nothing(
        text,
        || epoch().or_else(|| text.contains(':').then(dated)?),
        expected,
    )
}

/// Seconds, from `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`.
pub(super) fn duration(text: &str) -> Parsed {
    let parse = || {
        let (whole, fraction) = match text.split_once('.') {
            Some((whole, fraction)) if whole.contains(':') => (whole, digits(fraction)?),
            _ => (text, 0),
        };
        let parts: Option<Vec<_>> = whole.split(['-', ':']).map(digits).collect();
        let has_days = whole.split(':').next()?.contains('-');
        if whole.matches('-').count() != usize::from(has_days) {
            return None;
        }
        let parts = parts?;
        let units: &[i64] = match (has_days, parts.len()) {
            (true, ..=4) => &[86_400, 3600, 60, 1],
            (false, 3) => &[3600, 60, 1],
            (false, ..=2) => &[60, 1],
            _ => return None,
        };
        let mut terms = parts.iter().zip(units);
        terms.try_fold(i64::from(fraction > 0), |sum, (part, unit)| {
            sum.checked_add(part.checked_mul(*unit)?)
        })
    };
    unless_nothing(text, parse, "a duration such as 1-02:30:00 or 02:30:00")
}

pub(super) fn seconds(text: &str) -> Parsed {
    unless_nothing(text, || whole(text), "a whole number of seconds")
}

pub(super) fn minutes(text: &str) -> Parsed {
    unless_nothing(
        text,
        || whole(text)?.checked_mul(60),
        "a whole number of minutes",
    )
}

/// Without `--noconvert`, Slurm may write 1,536 as `1.50K`.
pub(super) fn count(text: &str) -> Parsed {
    let scaled = |suffix, scale: f64| {
        let number: f64 = text.strip_suffix(suffix)?.parse().ok()?;
        (number.is_finite() && number >= 0.0).then(|| (number * scale).round() as i64)
    };
    let parse = || {
        whole(text)
            .or_else(|| scaled('K', 1024.0))
            .or_else(|| scaled('M', 1024.0 * 1024.0))
    };
    unless_nothing(text, parse, "a count")
}

/// The CPUs in a list such as `billing=8,cpu=8,mem=32G,node=1`.
pub(super) fn cpus(text: &str) -> Parsed {
    let cpus = text
        .split(',')
        .find_map(|item| item.trim().strip_prefix("cpu="));
    count(cpus.unwrap_or(""))
}

/// Data frames write 8 as `8.0`.
fn whole(text: &str) -> Option<i64> {
    digits(text.strip_suffix(".0").unwrap_or(text))
}

fn digits(text: &str) -> Option<i64> {
    text.bytes()
        .all(|byte| byte.is_ascii_digit())
        .then(|| text.parse().ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_duration_is_read() {
        for (text, seconds) in [
            ("90", 5400),
            ("05:30", 330),
            ("05:30.250", 331),
            ("01:02:03", 3723),
            ("2-03", 183_600),
            ("2-03:04", 183_840),
            ("2-03:04:05", 183_845),
        ] {
            assert_eq!(duration(text), Ok(Some(seconds)), "{text}");
        }
        for text in ["UNLIMITED", "Partition_Limit", "INVALID", ""] {
            assert_eq!(duration(text), Ok(None));
        }
        for text in [
            "1h",
            "-5",
            "1:2-3",
            "1-2-3",
            "1:2:3:4",
            "1.5",
            "9999999999999999-00",
        ] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_are_read_only_where_they_are_unambiguous() {
        for text in [
            "2024-03-01T09:30:00",
            "2024-03-01 09:30",
            "2024-03-01T10:30:00+01:00",
            "1709285400",
        ] {
            assert_eq!(time(text), Ok(Some(1_709_285_400)), "{text}");
        }
        for text in ["03/01/2024 09:30", "Ystday 09:30", "20240301", "2024-03-01"] {
            assert!(time(text).is_err(), "{text}");
        }
    }

    #[test]
    fn counts_may_be_abbreviated() {
        assert_eq!(count("1.50K"), Ok(Some(1536)));
        assert_eq!(cpus("billing=9,cpu=8,gres/gpu=1"), Ok(Some(8)));
    }
}
