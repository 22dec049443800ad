//! The training service's metrics.

use std::{sync::LazyLock, time::Instant};

use prometheus_client::metrics::{gauge::Gauge, histogram::Histogram};
use sluice_runtime::metrics::{self, Counters};

struct Metrics {
    leading: Gauge,
    reconciles: Counters<2>,
    latency: Histogram,
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    leading: metrics::register(
        "sluice_training_leading",
        "Whether this replica is the active one",
        Gauge::default(),
    ),
    reconciles: metrics::counters("sluice_training_reconciles", "Reconciles of training jobs"),
    latency: metrics::register(
        "sluice_training_reconcile_duration_seconds",
        "Time to reconcile a training job",
        metrics::latency(),
    ),
});

pub(crate) fn leading(leads: bool) {
    METRICS.leading.set(leads.into());
}

/// Starts a kind's counts at zero, so that its first error shows as a rise.
pub(crate) fn watching(kind: &'static str) {
    for outcome in ["ok", "error"] {
        let labels = [("kind", kind), ("outcome", outcome)];
        METRICS.reconciles.get_or_create_owned(&labels);
    }
}

pub(crate) fn reconciled<T, E>(kind: &'static str, result: &Result<T, E>, began: Instant) {
    let labels = [("kind", kind), ("outcome", metrics::outcome(result))];
    METRICS.reconciles.get_or_create(&labels).inc();
    METRICS.latency.observe(began.elapsed().as_secs_f64());
}
