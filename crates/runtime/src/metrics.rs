//! The process's Prometheus metrics. Labels are `&'static str`, so that no input can add one.

mod process;

use std::{
    convert::Infallible,
    future::pending,
    net::SocketAddr,
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError},
};

use axum::{Extension, Router, response::IntoResponse, routing::get, serve::IncomingStream};
use http::{StatusCode, header::CONTENT_TYPE};
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};
use tokio::{net::TcpListener, sync::Semaphore};

use crate::{Error, Service};

/// More wait their turn, so that scrapers cannot use up the service's descriptors.
const MOST_CONNECTIONS: usize = 64;

pub type Labels<const N: usize> = [(&'static str, &'static str); N];
pub type Counters<const N: usize> = Family<Labels<N>, Counter>;
pub type Latencies<const N: usize> = Family<Labels<N>, Histogram>;

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Call once for each name. A counter's name gains `_total`, and `help` a full stop.
pub fn register<M: Metric + Clone>(name: &str, help: &str, metric: M) -> M {
    registry().register(name, help, metric.clone());
    metric
}

pub fn counters<const N: usize>(name: &str, help: &str) -> Counters<N> {
    register(name, help, Counters::default())
}

pub fn latencies<const N: usize>(name: &str, help: &str) -> Latencies<N> {
    register(name, help, Latencies::new_with_constructor(latency))
}

/// A histogram of seconds, for work that should be quick.
pub fn latency() -> Histogram {
    Histogram::new([
        0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0,
    ])
}

/// The usual values of the label `outcome`.
pub fn outcome<T, E>(result: &Result<T, E>) -> &'static str {
    if result.is_ok() { "ok" } else { "error" }
}

/// Call before anything is registered.
pub(crate) fn start(service: Service) {
    // Not `service`, which Prometheus' Kubernetes setups attach themselves.
    let component = ("component".into(), service.as_str().into());
    *registry() = Registry::with_labels([component].into_iter());
    let build = Family::<Labels<1>, Gauge>::default();
    let version = [("version", env!("CARGO_PKG_VERSION"))];
    build.get_or_create(&version).set(1);
    register("sluice_build_info", "The version that is running", build);
    registry().register_collector(Box::new(process::Process::new()));
}

/// Serves `/metrics`, if there is an address. Ends only by failing.
pub(crate) async fn serve(address: Option<SocketAddr>) -> Error {
    let Some(address) = address else {
        return pending().await;
    };
    let listener = match TcpListener::bind(address).await {
        Ok(listener) => listener,
        Err(source) => return Error::Listen { address, source },
    };
    tracing::info!(address = %listener.local_addr().unwrap_or(address), "serving metrics");
    let seats = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    let seated = tower::service_fn(move |_: IncomingStream<'_, TcpListener>| {
        let seat = Arc::clone(&seats).acquire_owned();
        async move {
            let seat = Extension(Arc::new(seat.await));
            Ok::<Router, Infallible>(Router::new().route("/metrics", get(scrape)).layer(seat))
        }
    });
    match axum::serve(listener, seated).await {
        Ok(()) => pending().await,
        Err(error) => Error::Serve(error.into()),
    }
}

async fn scrape() -> Result<impl IntoResponse, StatusCode> {
    let text = text().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text))
}

pub(crate) fn text() -> Result<String, std::fmt::Error> {
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry())?;
    Ok(text)
}
