//! Sends spans to a collector, from a thread of their own and a queue of fixed size.

use std::{
    env,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use opentelemetry::{KeyValue, trace::TracerProvider};
use opentelemetry_otlp::{WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    trace::{Sampler, SdkTracer, SdkTracerProvider, SpanData, SpanExporter},
};
use prometheus_client::metrics::counter::Counter;
use tonic::transport::ClientTlsConfig;

use crate::{Error, Service, TelemetryConfig, metrics, telemetry::Ratio};

/// All that a dead collector can add to a stop.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(1500);

pub(crate) struct Export(SdkTracerProvider);

impl Export {
    /// Absent unless a collector is named. Call it inside a runtime, which must outlive it.
    pub(crate) fn start(service: Service, config: &TelemetryConfig) -> Result<Option<Self>, Error> {
        let Some(endpoint) = endpoint(config, |name| env::var(name).ok()) else {
            return Ok(None);
        };
        let mut exporter = opentelemetry_otlp::SpanExporter::builder().with_tonic();
        if !endpoint.starts_with("http://") {
            exporter = exporter.with_tls_config(ClientTlsConfig::new().with_native_roots());
        }
        let exporter = exporter.with_endpoint(endpoint).build();
        let exporter = exporter.map_err(|error| Error::ExportSpans(error.into()))?;
        let resource = Resource::builder()
            .with_service_name(format!("sluice-{service}"))
            .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
        let mut provider = SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_batch_exporter(Watched::new(exporter));
        // Otherwise the SDK reads OTEL_TRACES_SAMPLER.
        if let Some(Ratio(ratio)) = config.sample_ratio {
            let roots = Sampler::TraceIdRatioBased(ratio);
            provider = provider.with_sampler(Sampler::ParentBased(roots.into()));
        }
        Ok(Some(Self(provider.build())))
    }

    pub(crate) fn tracer(&self) -> SdkTracer {
        self.0.tracer("sluice")
    }

    pub(crate) fn finish(self) {
        if let Err(error) = self.0.shutdown_with_timeout(FLUSH_TIMEOUT) {
            tracing::warn!(%error, "the last spans were not exported");
        }
    }
}

fn endpoint(config: &TelemetryConfig, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let variable = |name| variable(name).filter(|value| !value.is_empty());
    if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return None;
    }
    let configured = config.otlp_endpoint.as_ref().map(|url| url.0.clone());
    configured
        .or_else(|| variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"))
        .or_else(|| variable("OTEL_EXPORTER_OTLP_ENDPOINT"))
}

/// Counts what becomes of spans, and logs the start of each outage.
#[derive(Debug)]
struct Watched {
    inner: opentelemetry_otlp::SpanExporter,
    sent: Counter,
    lost: Counter,
    is_failing: AtomicBool,
}

impl Watched {
    fn new(inner: opentelemetry_otlp::SpanExporter) -> Self {
        let spans = metrics::counters("sluice_spans", "Spans offered to the collector");
        Self {
            inner,
            sent: spans.get_or_create_owned(&[("outcome", "ok")]),
            lost: spans.get_or_create_owned(&[("outcome", "error")]),
            is_failing: AtomicBool::new(false),
        }
    }
}

impl SpanExporter for Watched {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let count = batch.len() as u64;
        let result = self.inner.export(batch).await;
        let was_failing = self.is_failing.swap(result.is_err(), Ordering::Relaxed);
        match &result {
            Ok(()) => self.sent.inc_by(count),
            Err(error) => {
                if !was_failing {
                    tracing::warn!(%error, "dropping spans until the collector answers");
                }
                self.lost.inc_by(count)
            }
        };
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::Collector;

    #[test]
    fn the_setting_wins_over_the_standard_variables_and_neither_means_off() {
        let chosen = |setting: Option<&str>, variables: &[(&str, &str)]| {
            let config = TelemetryConfig {
                otlp_endpoint: setting.map(|url| Collector(url.into())),
                ..TelemetryConfig::default()
            };
            endpoint(&config, |name| {
                let found = variables.iter().find(|(known, _)| *known == name);
                found.map(|&(_, value)| value.into())
            })
        };
        let standard = ("OTEL_EXPORTER_OTLP_ENDPOINT", "b");
        assert_eq!(chosen(None, &[]), None);
        assert_eq!(chosen(None, &[(standard.0, "")]), None);
        assert_eq!(chosen(None, &[standard]).unwrap(), "b");
        assert_eq!(chosen(Some("a"), &[standard]).unwrap(), "a");
        assert_eq!(chosen(Some("a"), &[("OTEL_SDK_DISABLED", "true")]), None);
    }
}
