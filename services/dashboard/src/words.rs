//! Numbers, times and amounts as people read them.

use jiff::Timestamp;
use sluice_model::ResourceName;

pub(crate) const GPU: &str = "nvidia.com/gpu";

pub(crate) fn count(number: i64) -> String {
    let digits = number.max(0).to_string();
    let groups = digits.as_bytes().rchunks(3).rev();
    Vec::from_iter(groups.map(String::from_utf8_lossy)).join(",")
}

pub(crate) fn counted(number: i64, noun: &str) -> String {
    let ending = if number == 1 { "" } else { "s" };
    format!("{} {noun}{ending}", count(number))
}

/// In its two largest units.
pub(crate) fn duration(seconds: f64) -> String {
    let seconds = seconds.round() as u64;
    let (large, small) = match seconds {
        0..60 => return format!("{seconds}s"),
        60..3600 => ((seconds / 60, 'm'), (seconds % 60, 's')),
        3600..86400 => ((seconds / 3600, 'h'), (seconds % 3600 / 60, 'm')),
        _ => ((seconds / 86400, 'd'), (seconds % 86400 / 3600, 'h')),
    };
    match small {
        (0, _) => format!("{}{}", large.0, large.1),
        _ => format!("{}{} {}{}", large.0, large.1, small.0, small.1),
    }
}

pub(crate) fn relative(seconds_from_now: f64) -> String {
    match seconds_from_now {
        ahead @ 1.0.. => format!("in {}", duration(ahead)),
        behind @ ..=-1.0 => format!("{} ago", duration(-behind)),
        _ => "now".to_owned(),
    }
}

pub(crate) fn utc(at: f64) -> String {
    match Timestamp::from_second(at as i64) {
        Ok(time) => time.strftime("%F %T UTC").to_string(),
        Err(_) => "never".to_owned(),
    }
}

pub(crate) fn resource(name: &str) -> &str {
    match name {
        ResourceName::CPU => "CPU",
        ResourceName::MEMORY => "Memory",
        ResourceName::PODS => "Pods",
        GPU => "GPU",
        other => other,
    }
}

pub(crate) fn amount(resource: &str, mut amount: f64) -> String {
    let is_bytes = resource == ResourceName::MEMORY
        || resource.ends_with("storage")
        || resource.starts_with("hugepages-");
    let mut unit = "";
    for larger in ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"] {
        if is_bytes && amount >= 1024.0 {
            (amount, unit) = (amount / 1024.0, larger);
        }
    }
    match amount {
        100.0.. => format!("{}{unit}", count(amount.round() as i64)),
        1.0.. => format!("{}{unit}", (amount * 10.0).round() / 10.0),
        _ => format!("{}{unit}", (amount * 1000.0).round() / 1000.0),
    }
}

/// A fraction of a drawing's width.
pub(crate) fn percent(fraction: f64) -> String {
    format!("{:.2}%", fraction * 100.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_short_and_extremes_do_no_harm() {
        assert_eq!(count(1_234_567), "1,234,567");
        let durations = [-5.0, 59.6, 5400.0, 90061.0].map(duration);
        assert_eq!(durations, ["0s", "1m", "1h 30m", "1d 1h"]);
        assert_eq!(
            [-90.0, 0.3, 5.0].map(relative),
            ["1m 30s ago", "now", "in 5s"]
        );
        assert_eq!(
            [0.005, 2.5, 2048.0].map(|n| amount("cpu", n)),
            ["0.005", "2.5", "2,048"]
        );
        assert_eq!(amount("memory", 1536.0 * 1024.0 * 1024.0), "1.5Gi");
        assert_eq!(
            [0.0, f64::INFINITY].map(utc),
            ["1970-01-01 00:00:00 UTC", "never"]
        );
    }
}
