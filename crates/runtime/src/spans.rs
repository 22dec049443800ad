//! Jobs' spans, which are the only ones exported.
//!
//! A trace begins with [`crate::root_span`], whose [`trace_of`] travels with the job. Each later
//! span names that as its parent, so no service holds a span open while a job waits.

use std::{sync::OnceLock, time::UNIX_EPOCH};

pub use opentelemetry::KeyValue;
use opentelemetry::{
    Context,
    trace::{Span as _, SpanBuilder, SpanContext, Status, TraceContextExt, TraceFlags, TraceState},
};
use opentelemetry_sdk::trace::SdkTracer;
use sluice_model::{Time, Trace};
pub use tracing::Span;
use tracing::level_filters::LevelFilter;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{Layer, Registry, filter::Targets};

#[doc(hidden)]
pub const TARGET: &str = "job_spans";

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// Opens a job's first span, under a caller's `Option<Trace>` if there is one. The rest is a name
/// and fields, as for `tracing::info_span!`.
#[macro_export]
macro_rules! root_span {
    ($parent:expr, $($span:tt)+) => {
        $crate::spans::descend(
            ::tracing::info_span!(target: $crate::spans::TARGET, parent: None, $($span)+),
            $parent,
        )
    };
}

/// Opens a span in a job's `Option<Trace>`. For a job without one it does nothing.
#[macro_export]
macro_rules! job_span {
    ($trace:expr, $($span:tt)+) => {
        match $trace {
            Some(trace) => $crate::root_span!(Some(trace), $($span)+),
            None => $crate::spans::Span::none(),
        }
    };
}

pub(crate) fn layer(tracer: SdkTracer) -> Box<dyn Layer<Registry> + Send + Sync> {
    let _ = TRACER.set(tracer.clone());
    tracing_opentelemetry::layer()
        .with_tracer(tracer)
        .with_location(false)
        .with_threads(false)
        .with_target(false)
        .with_tracked_inactivity(false)
        .with_context_activation(false)
        .with_filter(Targets::new().with_target(TARGET, LevelFilter::INFO))
        .boxed()
}

pub fn are_exported() -> bool {
    TRACER.get().is_some()
}

#[doc(hidden)]
pub fn descend(span: Span, parent: Option<Trace>) -> Span {
    if let Some(parent) = parent {
        // Fails only where spans are not exported.
        let _ = span.set_parent(remote(parent));
    }
    span
}

/// What makes later spans descend from this one. Absent unless it will be exported.
pub fn trace_of(span: &Span) -> Option<Trace> {
    let context = span.context();
    let span = context.span();
    let ids = span.span_context();
    ids.is_sampled().then(|| Trace {
        trace_id: u128::from_be_bytes(ids.trace_id().to_bytes()),
        span_id: u64::from_be_bytes(ids.span_id().to_bytes()),
    })
}

/// Marks a span as failed. Take care over `why`: others' errors may quote a pod's `env`.
pub fn fail(span: &Span, why: &'static str) {
    span.set_status(Status::error(why));
}

/// A span that is known only once it is over, which `tracing` cannot express.
pub struct Past {
    pub name: &'static str,
    pub from: Time,
    pub to: Time,
    pub failed: bool,
    pub attributes: Vec<KeyValue>,
}

impl Past {
    pub fn export(self, trace: Trace) {
        let Some(tracer) = TRACER.get() else { return };
        let instant = |time: Time| UNIX_EPOCH + time.since(Time(0));
        let mut span = SpanBuilder::from_name(self.name)
            .with_start_time(instant(self.from.min(self.to)))
            .with_attributes(self.attributes)
            .start_with_context(tracer, &remote(trace));
        if self.failed {
            span.set_status(Status::error(""));
        }
        span.end_with_timestamp(instant(self.to));
    }
}

fn remote(trace: Trace) -> Context {
    Context::new().with_remote_span_context(SpanContext::new(
        trace.trace_id.into(),
        trace.span_id.into(),
        TraceFlags::SAMPLED,
        true,
        TraceState::NONE,
    ))
}
