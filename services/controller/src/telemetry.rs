//! The controller's metrics and spans.

use std::{sync::LazyLock, time::Instant};

use prometheus_client::metrics::{counter::Counter, gauge::Gauge};
use sluice_controller_core::request::{JobWrite, Write};
use sluice_model::Trace;
use sluice_runtime::{
    job_span,
    metrics::{self, Counters, Latencies},
    spans::{self, Span},
};

use crate::kubernetes::WriteError;

struct Metrics {
    leading: Gauge,
    reports: Counter,
    writes: Counters<2>,
    latency: Latencies<1>,
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    leading: metrics::register(
        "sluice_controller_leading",
        "Whether this replica is its cluster's active one",
        Gauge::default(),
    ),
    reports: metrics::register(
        "sluice_controller_reports",
        "Reports of workloads sent to the queue",
        Counter::default(),
    ),
    writes: metrics::counters(
        "sluice_controller_writes",
        "Orders carried out in the cluster",
    ),
    latency: metrics::latencies(
        "sluice_controller_write_duration_seconds",
        "Time to carry out an order in the cluster",
    ),
});

/// Call as a message is sent to the queue.
pub(crate) fn reported(reports: usize) {
    METRICS.reports.inc_by(reports as u64);
}

/// Measures one write to the API server.
pub(crate) async fn writing<T>(
    write: &Write,
    trace: Option<Trace>,
    work: impl Future<Output = Result<T, WriteError>>,
) -> Result<T, WriteError> {
    let (kind, job, pod, node) = match write {
        Write::Bind(to) | Write::BindToSlurm(to, _) => {
            ("bind", None, Some(&to.pod), Some(&to.node))
        }
        Write::Pin(to) => ("pin", None, Some(&to.pod), Some(&to.node)),
        Write::Confirm { pod, .. } => ("confirm", None, Some(pod), None),
        Write::Evict(pod, _) | Write::Hurry(pod, _) => ("evict", None, Some(pod), None),
        Write::Disrupt(disrupt) => ("disrupt", None, Some(&disrupt.pod), None),
        Write::Job(job, write) => (word_for(write), Some(&*job.name), None, None),
    };
    let span = job_span!(
        trace,
        "write",
        otel.name = kind,
        otel.kind = "client",
        sluice.job.name = job,
        k8s.pod.name = pod.map(|pod| &*pod.name),
        k8s.node.name = node.map(|node| node.as_str()),
    );
    let began = Instant::now();
    let result = work.await;
    let outcome = match &result {
        Err(WriteError::Overtaken) => "overtaken",
        Err(WriteError::NoRoom(_)) => "no_room",
        other => metrics::outcome(other),
    };
    wrote(kind, outcome, began, &span);
    result
}

/// Measures the creation of a submitted job's objects.
pub(crate) async fn creating<T, E>(
    trace: Option<Trace>,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let span = job_span!(trace, "create", otel.kind = "client");
    let began = Instant::now();
    let result = work.await;
    wrote("create", metrics::outcome(&result), began, &span);
    result
}

pub(crate) fn leading(leads: bool) {
    METRICS.leading.set(leads.into());
}

fn word_for(write: &JobWrite) -> &'static str {
    match write {
        JobWrite::Resume(_) => "resume",
        JobWrite::Suspend | JobWrite::Seize { .. } => "suspend",
        JobWrite::Expire | JobWrite::Fail => "expire",
    }
}

fn wrote(kind: &'static str, outcome: &'static str, began: Instant, span: &Span) {
    if outcome != "ok" {
        spans::fail(span, outcome);
    }
    let (kind, outcome) = (("kind", kind), ("outcome", outcome));
    METRICS.writes.get_or_create(&[kind, outcome]).inc();
    let seconds = began.elapsed().as_secs_f64();
    METRICS.latency.get_or_create(&[kind]).observe(seconds);
}
