//! The webhook's metrics and spans.

use std::{sync::LazyLock, time::Instant};

use kube::core::{DynamicObject, admission::AdmissionRequest};
use prometheus_client::metrics::{counter::Counter, histogram::Histogram};
use sluice_model::Trace;
use sluice_runtime::{
    metrics::{self, Counters},
    root_span,
    spans::{self, Span},
};

use crate::{
    Config,
    decide::{Kind, Request},
};

struct Metrics {
    admissions: Counters<3>,
    latency: Histogram,
    unanswered: Counter,
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    admissions: metrics::counters("sluice_webhook_admissions", "Reviews answered"),
    latency: metrics::register(
        "sluice_webhook_admission_duration_seconds",
        "Time to answer a review",
        metrics::latency(),
    ),
    unanswered: metrics::register(
        "sluice_webhook_unanswered",
        "Reviews dropped for overload or lateness",
        Counter::default(),
    ),
});

pub(crate) fn start() {
    LazyLock::force(&METRICS);
}

pub(crate) fn unanswered() {
    METRICS.unanswered.inc();
}

/// One review, from its arrival to its answer.
pub(crate) struct Reviewing {
    kind: Kind,
    operation: &'static str,
    began: Instant,
    span: Span,
}

impl Reviewing {
    pub(crate) fn begin(
        review: &AdmissionRequest<DynamicObject>,
        request: &Request,
        config: &Config,
    ) -> Self {
        let meta = &request.object.metadata;
        let span = match spans::are_exported() && !review.dry_run && request.opens_trace(config) {
            true => root_span!(
                request.written_trace(),
                "admit",
                otel.kind = "server",
                sluice.job.kind = request.kind.as_str(),
                sluice.job.name = meta.name.as_deref().or(meta.generate_name.as_deref()),
                k8s.namespace.name = review.namespace.as_deref(),
            ),
            false => Span::none(),
        };
        Self {
            kind: request.kind,
            operation: request.old.map_or("create", |_| "update"),
            began: Instant::now(),
            span,
        }
    }

    pub(crate) fn trace(&self) -> Option<Trace> {
        spans::trace_of(&self.span)
    }

    pub(crate) fn end(self, is_admitted: bool) {
        if !is_admitted {
            spans::fail(&self.span, "refused");
        }
        let labels = [
            ("kind", self.kind.as_str()),
            ("operation", self.operation),
            ("outcome", if is_admitted { "admitted" } else { "refused" }),
        ];
        METRICS.admissions.get_or_create(&labels).inc();
        METRICS.latency.observe(self.began.elapsed().as_secs_f64());
    }
}
