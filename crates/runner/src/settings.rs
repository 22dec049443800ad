//! The administrator's choices.

use std::{net::IpAddr, path::PathBuf};

use serde::{Deserialize, Serialize};

/// What pods may use, and how they are run. Paths are as compute nodes see them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// The `apptainer` program: an absolute path, or a name on the task's `PATH`.
    pub apptainer: PathBuf,
    /// Directories whose SIF files may be named as images.
    pub image_paths: Vec<PathBuf>,
    /// Directories under which host paths and local volumes may be mounted.
    pub host_paths: Vec<PathBuf>,
    /// Registries (`host` or `host:port`) that are reached without TLS.
    pub plain_http_registries: Vec<String>,
    /// Every pod's address, for a Slurm on one machine. Absent: that of the node's host name.
    pub address: Option<IpAddr>,
    /// How long a member waits for the others' addresses before it starts without them.
    pub peer_wait_seconds: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            apptainer: "apptainer".into(),
            image_paths: Vec::new(),
            host_paths: Vec::new(),
            plain_http_registries: Vec::new(),
            address: None,
            peer_wait_seconds: 30,
        }
    }
}
