//! Times, counts and lists as people read them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sluice_model::ReasonCode;
use sluice_proto::v1::Reason;

use super::record::Moment;

/// Whether a job with this reason code has been placed, but Slurm does not take it for now.
pub(crate) fn waits_for_slurm(code: Option<&str>) -> bool {
    matches!(
        code.and_then(ReasonCode::parse),
        Some(ReasonCode::SlurmPaused | ReasonCode::SlurmFull)
    )
}

/// Two or three significant figures, as kubectl shows ages.
pub(crate) fn span(seconds: i64) -> String {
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

pub(crate) fn between(Moment(earlier): Moment, later: Timestamp) -> String {
    span(later.duration_since(earlier).as_secs())
}

/// `in 5m`, or `now` for a time that has come.
pub(crate) fn until(Moment(time): Moment, now: Timestamp) -> String {
    match time.duration_since(now).as_secs() {
        ..=0 => "now".into(),
        seconds => format!("in {}", span(seconds)),
    }
}

/// `in 5m (2030-01-05T08:00:00Z)`.
pub(crate) fn due(time: Moment, now: Timestamp) -> String {
    match time.0.duration_since(now).as_secs() {
        ..=0 => until(time, now),
        _ => format!("{} ({time})", until(time, now)),
    }
}

pub(crate) fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or(0) {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

/// `n1,n2,n3,+2`.
pub(crate) fn few(names: &[impl AsRef<str>], most: usize) -> String {
    let named = Vec::from_iter(names.iter().take(most).map(AsRef::as_ref)).join(",");
    match names.len().saturating_sub(most) {
        0 => named,
        more => format!("{named},+{more}"),
    }
}

pub(crate) fn pairs(map: &BTreeMap<String, String>) -> Vec<String> {
    (map.iter().map(|(key, value)| format!("{key}={value}"))).collect()
}

pub(crate) fn reason(reason: &Reason) -> String {
    match reason.message.as_str() {
        "" => reason.code.clone(),
        message => format!("{}: {message}", reason.code),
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
