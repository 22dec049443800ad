//! The `matcher` section of the configuration.

use std::{fmt::Display, net::SocketAddr, str::FromStr, time::Duration};

use serde::{Deserialize, Deserializer, de::Error};
use sluice_scheduler::{Backfill, Policy, Settings};

/// Where a matcher listens, and how it plans.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) listen: SocketAddr,
    /// The `host:port` of the queue to enlist with, and that at which queues reach this matcher.
    pub(crate) queue: Option<String>,
    pub(crate) address: Option<String>,
    #[serde(deserialize_with = "choice")]
    backfill: Backfill,
    #[serde(deserialize_with = "choice")]
    policy: Policy,
    reservation_depth: Option<u32>,
    #[serde(deserialize_with = "levels")]
    levels: Vec<String>,
    #[serde(deserialize_with = "a_second_or_more")]
    default_estimate: Duration,
    preemption: bool,
    #[serde(with = "humantime_serde")]
    minimum_runtime: Duration,
    #[serde(deserialize_with = "a_second_or_more")]
    reclaim_timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        let settings = Settings::default();
        Self {
            listen: SocketAddr::from(([127, 0, 0, 1], 7401)),
            queue: None,
            address: None,
            backfill: settings.backfill,
            policy: settings.policy,
            reservation_depth: settings.reservation_depth,
            levels: settings.levels,
            default_estimate: settings.default_estimate,
            preemption: settings.preemption,
            minimum_runtime: settings.minimum_runtime,
            reclaim_timeout: settings.reclaim_timeout,
        }
    }
}

impl Config {
    pub(crate) fn settings(&self) -> Settings {
        Settings {
            backfill: self.backfill,
            policy: self.policy,
            reservation_depth: self.reservation_depth,
            levels: self.levels.clone(),
            default_estimate: self.default_estimate,
            preemption: self.preemption,
            minimum_runtime: self.minimum_runtime,
            reclaim_timeout: self.reclaim_timeout,
        }
    }
}

fn choice<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: Display>,
{
    String::deserialize(deserializer)?
        .parse()
        .map_err(D::Error::custom)
}

/// Flags and the environment have no lists, so commas will do too.
fn levels<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = "expected node labels, such as [example.com/row, example.com/rack]"
    )]
    enum Levels {
        List(Vec<String>),
        Text(String),
    }
    let labels = match Levels::deserialize(deserializer)? {
        Levels::List(labels) => labels,
        Levels::Text(text) => text.split(',').map(str::to_owned).collect(),
    };
    let mut levels = Vec::new();
    for label in labels.iter().map(|label| label.trim().to_owned()) {
        if levels.contains(&label) {
            return Err(D::Error::custom(format!("{label:?} is listed twice")));
        }
        if !label.is_empty() {
            levels.push(label);
        }
    }
    Ok(levels)
}

fn a_second_or_more<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let duration = humantime_serde::deserialize(deserializer)?;
    if duration < Duration::from_secs(1) {
        return Err(D::Error::custom("must be at least 1s, such as 1h"));
    }
    Ok(duration)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn settings(section: Value) -> Result<Settings, String> {
        let config = serde_json::from_value::<Config>(section);
        config
            .map(|config| config.settings())
            .map_err(|error| error.to_string())
    }

    #[test]
    fn the_defaults_are_the_schedulers() {
        assert_eq!(settings(json!({})), Ok(Settings::default()));
    }

    #[test]
    fn every_key_reaches_the_scheduler() {
        for levels in [json!(["row", "rack"]), json!("row, rack")] {
            let settings = settings(json!({
                "backfill": "small-first",
                "policy": "spread",
                "reservation_depth": 4,
                "levels": levels,
                "default_estimate": "90m",
                "preemption": false,
                "minimum_runtime": "5m",
            "reclaim_timeout": "2m",
            }))
            .unwrap();
            assert_eq!(settings.backfill, Backfill::SmallFirst);
            assert_eq!(settings.policy, Policy::Spread);
            assert_eq!(settings.reservation_depth, Some(4));
            assert_eq!(settings.levels, ["row", "rack"]);
            assert_eq!(settings.default_estimate, Duration::from_secs(5400));
            assert!(!settings.preemption);
            assert_eq!(settings.minimum_runtime, Duration::from_secs(300));
            assert_eq!(settings.reclaim_timeout, Duration::from_secs(120));
        }
    }

    #[test]
    fn a_bad_value_is_told_what_would_do() {
        for (section, advice) in [
            (json!({"backfill": "eager"}), "fcfs, easy, easy-sjbf"),
            (json!({"policy": "tight"}), "pack, spread"),
            (json!({"levels": ["rack", "rack"]}), "listed twice"),
            (json!({"levels": 3}), "node labels"),
            (json!({"default_estimate": "0s"}), "at least 1s"),
            (json!({"reclaim_timeout": "0s"}), "at least 1s"),
            (json!({"backfil": "easy"}), "`backfill`"),
        ] {
            let error = settings(section).unwrap_err();
            assert!(error.contains(advice), "{error}");
        }
    }
}
