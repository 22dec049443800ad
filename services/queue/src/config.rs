//! The queue's settings. `docs/configuration.md` describes each.

use std::{
    net::{Ipv4Addr, SocketAddr},
    num::{NonZeroU32, NonZeroUsize},
    time::Duration,
};

use serde::Deserialize;

use crate::job::Timing;

/// The `queue` section. It has no `Debug`, because the database URL may hold a password.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) listen: SocketAddr,
    pub(crate) database_url: Option<String>,
    pub(crate) database_connections: NonZeroU32,
    pub(crate) api_connections: NonZeroU32,
    pub(crate) calls_per_second: NonZeroU32,
    pub(crate) max_backlog: u64,
    pub(crate) max_active_backlog: Option<u64>,
    pub(crate) matcher: String,
    pub(crate) controller: String,
    pub(crate) window: NonZeroUsize,
    #[serde(with = "humantime_serde")]
    assume_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pin_timeout: Duration,
    #[serde(with = "humantime_serde")]
    lost_node_grace: Duration,
    #[serde(with = "humantime_serde")]
    replacement_wait: Duration,
    #[serde(with = "humantime_serde")]
    repair_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub(crate) retention: Duration,
    #[serde(with = "humantime_serde")]
    preemption_grace: Option<Duration>,
    #[serde(with = "humantime_serde")]
    pub(crate) half_life: Duration,
    pub(crate) home_cluster: String,
}

impl Default for Config {
    fn default() -> Self {
        let timing = Timing::default();
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7400).into(),
            database_url: None,
            database_connections: const { NonZeroU32::new(8).expect("not zero") },
            api_connections: const { NonZeroU32::new(8).expect("not zero") },
            calls_per_second: const { NonZeroU32::new(5000).expect("not zero") },
            max_backlog: 2_000_000,
            max_active_backlog: None,
            matcher: "127.0.0.1:7401".into(),
            controller: "127.0.0.1:7402".into(),
            window: const { NonZeroUsize::new(256).expect("not zero") },
            assume_timeout: timing.assume_timeout,
            pin_timeout: timing.pin_timeout,
            lost_node_grace: timing.lost_node_grace,
            replacement_wait: timing.replacement_wait,
            repair_timeout: timing.repair_timeout,
            retention: Duration::from_hours(7 * 24),
            preemption_grace: timing.preemption_grace,
            half_life: Duration::from_hours(24),
            home_cluster: "home".into(),
        }
    }
}

impl Config {
    pub(crate) fn timing(&self) -> Timing {
        Timing {
            assume_timeout: self.assume_timeout,
            pin_timeout: self.pin_timeout,
            lost_node_grace: self.lost_node_grace,
            replacement_wait: self.replacement_wait,
            repair_timeout: self.repair_timeout,
            preemption_grace: self.preemption_grace,
        }
    }
}
