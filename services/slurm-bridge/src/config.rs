//! The `slurm_bridge` section of the configuration.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    num::NonZeroU16,
    path::PathBuf,
    time::Duration,
};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::{Deserialize, Deserializer, de::Error};
use sluice_runner::Settings;

use crate::{flags::Allowed, slurm::pool_name};

/// Where the bridge listens, how it reaches Slurm, and what pods may use.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) listen: SocketAddr,
    pub(crate) cluster: String,
    pub(crate) directory: Option<PathBuf>,
    pub(crate) program: Option<PathBuf>,
    pub(crate) slurm_conf: Option<PathBuf>,
    pub(crate) environment: BTreeMap<String, String>,
    pub(crate) accounts: BTreeMap<String, String>,
    #[serde(deserialize_with = "pools")]
    pub(crate) pools: BTreeMap<String, String>,
    pub(crate) flags: Allowed,
    apptainer: PathBuf,
    #[serde(deserialize_with = "absolute")]
    image_paths: Vec<PathBuf>,
    #[serde(deserialize_with = "absolute")]
    host_paths: Vec<PathBuf>,
    plain_http_registries: Vec<String>,
    #[serde(deserialize_with = "bytes")]
    pub(crate) image_cache_size: u64,
    pod_address: Option<IpAddr>,
    #[serde(deserialize_with = "up_to_an_hour")]
    pub(crate) poll_interval: Duration,
    #[serde(deserialize_with = "up_to_an_hour")]
    pub(crate) busy_poll_interval: Duration,
    #[serde(deserialize_with = "up_to_an_hour")]
    pub(crate) command_timeout: Duration,
    #[serde(deserialize_with = "up_to_an_hour")]
    pub(crate) storage_delay: Duration,
    pub(crate) concurrent_submissions: NonZeroU16,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: SocketAddr::from(([127, 0, 0, 1], 7404)),
            cluster: "home".into(),
            directory: None,
            program: None,
            slurm_conf: None,
            environment: BTreeMap::new(),
            accounts: BTreeMap::new(),
            pools: BTreeMap::new(),
            flags: Allowed::default(),
            apptainer: Settings::default().apptainer,
            image_paths: Vec::new(),
            host_paths: Vec::new(),
            plain_http_registries: Vec::new(),
            image_cache_size: 100 << 30,
            pod_address: None,
            poll_interval: Duration::from_secs(2),
            busy_poll_interval: Duration::from_millis(200),
            command_timeout: Duration::from_secs(20),
            // NFS caches a directory's entries for up to a minute.
            storage_delay: Duration::from_secs(60),
            concurrent_submissions: NonZeroU16::MIN.saturating_add(3),
        }
    }
}

impl Config {
    pub(crate) fn runner(&self) -> Settings {
        Settings {
            apptainer: self.apptainer.clone(),
            image_paths: self.image_paths.clone(),
            host_paths: self.host_paths.clone(),
            plain_http_registries: self.plain_http_registries.clone(),
            address: self.pod_address,
            ..Settings::default()
        }
    }
}

fn pools<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, String>, D::Error> {
    let pools = BTreeMap::<String, String>::deserialize(input)?;
    for pool in pools.values() {
        if pool.is_empty() || pool_name(pool) != *pool {
            let rule = "must be up to 63 lower-case letters, digits and inner dashes";
            return Err(D::Error::custom(format!("{pool:?} {rule}")));
        }
        if pools.values().filter(|other| *other == pool).count() > 1 {
            return Err(D::Error::custom(format!("{pool:?} names two partitions")));
        }
    }
    Ok(pools)
}

fn absolute<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<PathBuf>, D::Error> {
    let paths = Vec::<PathBuf>::deserialize(input)?;
    match paths.iter().find(|path| path.is_relative()) {
        Some(path) => Err(D::Error::custom(format!("{path:?} must begin with /"))),
        None => Ok(paths),
    }
}

fn bytes<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    let thousandths = sluice_workloads::thousandths(&Quantity(String::deserialize(input)?));
    let thousandths =
        thousandths.ok_or_else(|| D::Error::custom("must be a size such as 100Gi"))?;
    Ok((thousandths / 1000).try_into().unwrap_or(u64::MAX))
}

fn up_to_an_hour<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let duration = humantime_serde::deserialize(input)?;
    if !(Duration::from_millis(1)..=Duration::from_secs(3600)).contains(&duration) {
        return Err(D::Error::custom("must be from 1ms to 1h, such as 2s"));
    }
    Ok(duration)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_bad_value_is_told_what_would_do() {
        for (section, advice) in [
            (json!({"pools": {"gpu": "GPU_a"}}), "lower-case"),
            (json!({"pools": {"a": "x", "b": "x"}}), "two partitions"),
            (json!({"host_paths": ["data"]}), "must begin with /"),
            (json!({"poll_interval": "0s"}), "from 1ms"),
            (json!({"image_cache_size": "1 GB"}), "such as 100Gi"),
            (json!({"flags": ["--output"]}), "cannot be allowed"),
            (json!({"flags": ["colour"]}), "not an option of sbatch"),
        ] {
            let error = serde_json::from_value::<Config>(section).unwrap_err();
            assert!(error.to_string().contains(advice), "{error}");
        }
    }
}
