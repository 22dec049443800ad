//! The bridge's metrics and spans.

use std::{sync::LazyLock, time::Instant};

use prometheus_client::metrics::{counter::Counter, gauge::Gauge};
use sluice_model::{Time, Trace};
use sluice_proto::internal::LaunchEnding;
use sluice_runtime::{
    metrics::{self, Counters, Latencies},
    spans::{KeyValue, Past},
};

use crate::record::{Ending, Record};

struct Metrics {
    answering: Gauge,
    open: Gauge,
    ended: Counters<1>,
    resubmitted: Counter,
    commands: Counters<2>,
    latency: Latencies<1>,
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    answering: metrics::register(
        "sluice_slurm_answering",
        "Whether Slurm answered the last poll",
        Gauge::default(),
    ),
    open: metrics::register(
        "sluice_slurm_open_launches",
        "Launches that have not ended",
        Gauge::default(),
    ),
    ended: metrics::counters("sluice_slurm_launches", "Launches that have ended"),
    resubmitted: metrics::register(
        "sluice_slurm_resubmissions",
        "Launches submitted again because Slurm lost their job",
        Counter::default(),
    ),
    commands: metrics::counters("sluice_slurm_commands", "Slurm commands run"),
    latency: metrics::latencies(
        "sluice_slurm_command_duration_seconds",
        "Time that a Slurm command took",
    ),
});

pub(crate) fn polled(is_answering: bool, open_launches: usize) {
    METRICS.answering.set(is_answering.into());
    METRICS.open.set(open_launches as i64);
}

pub(crate) fn resubmitted() {
    METRICS.resubmitted.inc();
}

pub(crate) fn ran<T, E>(program: &'static str, result: &Result<T, E>, began: Instant) {
    let (command, outcome) = (("command", program), ("outcome", metrics::outcome(result)));
    METRICS.commands.get_or_create(&[command, outcome]).inc();
    let seconds = began.elapsed().as_secs_f64();
    METRICS.latency.get_or_create(&[command]).observe(seconds);
}

/// Call once the record is saved. It does nothing for a launch that has not ended.
pub(crate) fn ended(record: &Record) {
    let (Some(ending), Some(ended_at)) = (record.ending(), record.ended_at) else {
        return;
    };
    let word = LaunchEnding::from(ending).as_str_name();
    let word = word.trim_start_matches("LAUNCH_ENDING_");
    METRICS.ended.get_or_create(&[("ending", word)]).inc();

    let Some(trace) = record.trace.as_deref().and_then(Trace::parse) else {
        return;
    };
    let span = |name, from, to, is_last: bool| {
        let mut attributes = vec![
            KeyValue::new("k8s.namespace.name", record.namespace.clone()),
            KeyValue::new("sluice.launch", record.name.clone()),
            KeyValue::new("slurm.partition", record.partition.clone()),
        ];
        attributes.extend((record.job).map(|id| KeyValue::new("slurm.job.id", i64::from(id.0))));
        attributes.extend(is_last.then(|| KeyValue::new("sluice.ending", word)));
        let span = Past {
            name,
            from: Time(from),
            to: Time(to),
            failed: is_last && !matches!(ending, Ending::Finished | Ending::Stopped),
            attributes,
        };
        span.export(trace);
    };
    let submitted_at = record.job.map_or(ended_at, |_| record.submitted_at);
    // Slurm counts whole seconds, so a start can seem to come before its submission.
    let started_at = record.started_at.map(|at| at.max(submitted_at));
    let left_at = started_at.unwrap_or(ended_at);
    span("wait in Slurm", submitted_at, left_at, started_at.is_none());
    if let Some(started_at) = started_at {
        span("run in Slurm", started_at, ended_at, true);
    }
}
