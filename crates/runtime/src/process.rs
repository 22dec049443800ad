//! The life of a service's process.

use std::{num::NonZero, thread, time::Duration};

use tokio::signal::unix::{SignalKind, signal};

use crate::{
    Context, Error, LogConfig, Service, TelemetryConfig, TlsConfig, metrics, otlp::Export,
    versions::version,
};

/// Well inside the 30 s that Kubernetes allows. Cutting a stop short loses nothing, since every
/// service must survive being killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(8);

/// Runs `serve` until it returns, or until it has had a bounded time to stop after a signal.
pub fn run<E: From<Error>>(
    service: Service,
    log: &LogConfig,
    telemetry: &TelemetryConfig,
    tls: &TlsConfig,
    serve: impl AsyncFnOnce(Context) -> Result<(), E>,
) -> Result<(), E> {
    let context = Context::new(service, tls)?;
    // Services mostly wait. A thread for each core of a large node would only cost memory.
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.clamp(2, 4))
        .enable_all()
        .build()
        .map_err(Error::Start)?;
    metrics::start(service);
    context.export_metrics();
    let export = runtime.block_on(async { Export::start(service, telemetry) })?;
    log.install_with(export.as_ref().map(Export::tracer));
    let result = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate()).map_err(Error::Start)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Start)?;
        let shutdown = context.shutdown().clone();
        let out_of_time = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
                () = shutdown.cancelled() => {}
            }
            tracing::info!(%service, "stopping");
            shutdown.cancel();
            tokio::time::sleep(STOP_TIMEOUT).await;
            tracing::warn!(%service, "gave up waiting for a graceful stop");
        };
        tracing::info!(%service, version = version(), "starting");
        tokio::select! {
            // In this order, a service that says that it is serving has its metrics too.
            biased;
            error = metrics::serve(telemetry.metrics_listen) => Err(error.into()),
            result = serve(context) => result.inspect(|()| tracing::info!(%service, "stopped")),
            () = out_of_time => Ok(()),
        }
    });
    if let Some(export) = export {
        export.finish();
    }
    runtime.shutdown_background();
    result
}
