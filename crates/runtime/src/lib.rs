//! Configuration, logs, telemetry, TLS, serving and shutdown for every service.
//!
//! A process merges its configuration from [`Layers`], and hands one [`Service`] to [`run`]. The
//! service gets a [`Context`], through which it serves, dials its peers and hears that it should
//! stop. It tells of its work through [`metrics`] and [`spans`].

mod authority;
mod calls;
mod certificate;
mod config;
mod connector;
mod context;
pub mod fair;
mod holder;
mod identity;
mod kube_calls;
mod kubeconfig;
mod limits;
mod listener;
mod log;
pub mod metrics;
mod otlp;
mod process;
mod rotating;
pub mod spans;
mod telemetry;
mod tls;
mod versions;

use std::{
    io,
    net::SocketAddr,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use sluice_model::Time;

pub use crate::{
    authority::{Authority, Issued, Validity},
    certificate::certificate_lives,
    config::{ConfigError, Layers},
    context::Context,
    holder::Holder,
    identity::{Peer, Service, require_peer},
    kube_calls::{deletion_of, explain},
    kubeconfig::{kubeconfig, unquoted},
    log::LogConfig,
    process::run,
    telemetry::TelemetryConfig,
    tls::TlsConfig,
    versions::{Channel, MISMATCH_HEADER, user_agent},
};

/// The largest message that one service accepts from another.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

pub fn now() -> Time {
    Time(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The pauses between tries to reach a peer: 50 ms doubling to 1 s, with jitter, for ever.
pub fn reconnect_backoff() -> backon::ExponentialBuilder {
    backon::ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(Duration::from_secs(1))
        .with_jitter()
        .without_max_times()
}

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// The step that failed. None is helped by a retry until the configuration or the machine changes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{key} is not set: give it the path of a PEM file")]
    FindPem { key: &'static str },
    #[error("cannot read {key} from {path:?}")]
    ReadPem {
        key: &'static str,
        path: PathBuf,
        source: Cause,
    },
    #[error("tls.cert must have the DNS name {}", .0.dns_name())]
    ProveIdentity(Service),
    #[error("tls.cert is not valid under tls.ca")]
    VerifyOwn(#[source] Cause),
    #[error("cannot set up TLS from tls.ca, tls.cert and tls.key")]
    SetUpTls(#[source] Cause),
    #[error(
        "the address of the {peer} must be host:port, such as \"127.0.0.1:7400\", not {address:?}"
    )]
    ParseAddress { peer: Service, address: String },
    #[error("cannot listen on {address}")]
    Listen {
        address: SocketAddr,
        source: io::Error,
    },
    #[error("the {0} has no certificate, so it can neither serve nor dial over TLS")]
    UseTls(Service),
    #[error("cannot export spans: check telemetry.otlp_endpoint and the OTEL_* variables")]
    ExportSpans(#[source] Cause),
    #[error("cannot go on serving")]
    Serve(#[source] Cause),
    #[error("cannot start threads or watch for signals")]
    Start(#[source] io::Error),
    #[error("not in a cluster: give {key} the path of a kubeconfig file")]
    FindCluster { key: &'static str, source: Cause },
    #[error("cannot use {key} {path:?}")]
    UseKubeconfig {
        key: &'static str,
        path: PathBuf,
        source: Cause,
    },
}
