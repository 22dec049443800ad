//! The forms and bounds of keys' values.

use std::time::Duration;

use sluice_model::{PoolName, QueueName};

use super::Problem::{self, Expected};

const DAY: u64 = 86_400;

pub(crate) fn queue(text: &str) -> Result<QueueName, Problem> {
    is_subdomain(text).then(|| text.into()).ok_or(Expected(
        r#"a name of up to 253 lower-case letters, digits, '-' and '.', such as "physics""#,
    ))
}

pub(super) fn pool(text: &str) -> Result<PoolName, Problem> {
    is_name(text, 253).then(|| text.into()).ok_or(Expected(
        r#"a name of up to 253 letters, digits, '-', '_' and '.', such as "gpu""#,
    ))
}

pub(super) fn pools(text: &str) -> Result<Vec<PoolName>, Problem> {
    list(text, 64, |pool| is_name(pool, 253)).ok_or(Expected(
        r#"up to 64 pool names separated by commas, such as "default,slurm""#,
    ))
}

pub(super) fn group(text: &str) -> Result<String, Problem> {
    is_name(text, 253).then(|| text.into()).ok_or(Expected(
        r#"a name of up to 253 letters, digits, '-', '_' and '.', such as "training-7""#,
    ))
}

pub(super) fn jobs(text: &str) -> Result<Vec<String>, Problem> {
    list(text, 1000, |job| is_name(job, 253)).ok_or(Expected(
        r#"up to 1000 job names separated by commas, such as "fetch,clean""#,
    ))
}

pub(crate) fn node_label(text: &str) -> Result<String, Problem> {
    is_label_key(text).then(|| text.into()).ok_or(Expected(
        r#"the key of one node label, such as "topology.kubernetes.io/zone""#,
    ))
}

pub(super) fn node_labels(text: &str) -> Result<Vec<String>, Problem> {
    list(text, 16, is_label_key).ok_or(Expected(
        "up to 16 keys of node labels separated by commas, coarse to fine, \
         such as \"topology.kubernetes.io/zone,example.com/rack\"",
    ))
}

pub(super) fn switch(text: &str) -> Result<bool, Problem> {
    let parsed = text.to_ascii_lowercase().parse();
    parsed.map_err(|_| Expected(r#""true" or "false""#))
}

pub(super) fn pod_count(text: &str) -> Result<u32, Problem> {
    let count = number(text).filter(|count| (1..=1_000_000).contains(count));
    count.ok_or(Expected(r#"a whole number from 1 to 1000000, such as "4""#))
}

pub(crate) fn duration(text: &str) -> Result<Duration, Problem> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(3650 * DAY);
    let seconds = number(text).map(u64::from).or_else(|| clock(text));
    let parsed = seconds.map(Duration::from_secs).or_else(|| units(text));
    parsed.filter(|span| allowed.contains(span)).ok_or(Expected(
        "a duration from 1 second to 3650 days, \
         such as \"5400\", \"90m\", \"1h30m\", \"01:30:00\" or \"2-00:00:00\"",
    ))
}

/// Slurm's `[days-]hours:minutes:seconds`. Its shorter forms are too easily misread: `1:30` is
/// ninety seconds there.
fn clock(text: &str) -> Option<u64> {
    let (days, time, hours_below) = match text.split_once('-') {
        Some((days, time)) => (number(days)?, time, 24),
        None => (0, text, u32::MAX),
    };
    let mut parts = time.splitn(3, ':').map(number);
    let mut below = |bound| parts.next()?.filter(|&part| part < bound).map(u64::from);
    Some(u64::from(days) * DAY + below(hours_below)? * 3600 + below(60)? * 60 + below(60)?)
}

fn units(text: &str) -> Option<Duration> {
    // To humantime, `90M` is ninety months. Short numbers keep its sums from overflowing.
    let mut numbers = text.split(|c: char| c.is_alphabetic());
    let is_plain = text.len() <= 64 && !text.contains('M') && numbers.all(|run| run.len() <= 10);
    is_plain.then(|| humantime::parse_duration(text).ok())?
}

fn number(text: &str) -> Option<u32> {
    let is_digits = text.bytes().all(|byte| byte.is_ascii_digit());
    is_digits.then(|| text.parse().ok())?
}

/// Repeated items count once.
fn list<'a, T: From<&'a str> + PartialEq>(
    text: &'a str,
    most: usize,
    is_good: fn(&str) -> bool,
) -> Option<Vec<T>> {
    let mut items = Vec::new();
    for (index, item) in text.split(',').map(str::trim).enumerate() {
        if index >= most || !is_good(item) {
            return None;
        }
        let item = T::from(item);
        if !items.contains(&item) {
            items.push(item);
        }
    }
    Some(items)
}

fn is_name(text: &str, longest: usize) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.len() <= longest
        && text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text
            .chars()
            .all(|c| is_alphanumeric(c) || "-_.".contains(c))
}

fn is_subdomain(text: &str) -> bool {
    text.len() <= 253
        && !text.contains(|c: char| c == '_' || c.is_ascii_uppercase())
        && text.split('.').all(|part| is_name(part, 253))
}

pub(crate) fn is_label_key(text: &str) -> bool {
    match text.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_name(name, 63),
        None => is_name(text, 63),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_duration_is_read() {
        for text in ["5400", "90m", "1h30m", "1h 30m", "1.5h", "01:30:00"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(5400)), "{text}");
        }
        for text in ["2-00:00:00", "48:00:00", "2d"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(2 * DAY)), "{text}");
        }
    }

    #[test]
    fn ambiguous_empty_and_absurd_durations_are_refused() {
        let ambiguous = ["1:30", "2-12", "90M", "1.5", "01:60:00", "1-24:00:00"];
        let empty = ["", "0", "0s", "00:00:00", "5ms", "-5", "-5m", "1:2:3:4"];
        let absurd = [
            "3651d",
            "99999999999999999999",
            "4294967295-00:00:00",
            "18446744073709551615s1000ms",
        ];
        for text in ambiguous.into_iter().chain(empty).chain(absurd) {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn counts_are_whole_and_bounded() {
        assert_eq!(pod_count("1000000"), Ok(1_000_000));
        for text in ["", "0", "-1", "+1", "1.0", "1000001", "4294967296", "٤"] {
            assert!(pod_count(text).is_err(), "{text}");
        }
    }

    #[test]
    fn lists_are_bounded_and_have_no_gaps_or_repeats() {
        assert_eq!(jobs("a, b,a"), Ok(vec!["a".into(), "b".into()]));
        for text in ["", "a,,b", "a b", &["a"; 1001].join(",")] {
            assert!(jobs(text).is_err(), "{text}");
        }
    }

    #[test]
    fn names_follow_kubernetes() {
        for text in ["Physics", "a_b", "a..b", "-a", &"a".repeat(254)] {
            assert!(queue(text).is_err(), "{text}");
        }
        for text in ["/rack", "example.com/", "a/b/c", "zone,rack"] {
            assert!(node_label(text).is_err(), "{text}");
        }
    }
}
