//! The dashboard's settings. `docs/dashboard.md` describes each.

use std::{
    net::{Ipv4Addr, SocketAddr},
    num::NonZeroU32,
    path::PathBuf,
    time::Duration,
};

use serde::Deserialize;

/// The `dashboard` section. It has no `Debug`, because the database URL may hold a password.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) listen: SocketAddr,
    pub(crate) password_file: Option<PathBuf>,
    pub(crate) proxy_authenticates: bool,
    pub(crate) hosts: Vec<String>,
    pub(crate) database_url: Option<String>,
    pub(crate) database_connections: NonZeroU32,
    #[serde(with = "humantime_serde")]
    pub(crate) statement_timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7480).into(),
            password_file: None,
            proxy_authenticates: false,
            hosts: Vec::new(),
            database_url: None,
            database_connections: const { NonZeroU32::new(4).expect("not zero") },
            statement_timeout: Duration::from_secs(5),
        }
    }
}
