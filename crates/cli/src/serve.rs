//! `sluice serve`: one service, in the foreground.

use std::{
    env,
    path::{Path, PathBuf},
    process,
};

use anyhow::Context as _;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Deserialize;
use sluice_runtime::{Layers, LogConfig, Service, TelemetryConfig, TlsConfig};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The service to run
    #[arg(value_name = "NAME", value_parser = service_parser())]
    service: Service,
    /// A TOML or YAML file; SLUICE_<SECTION>__<KEY> variables override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Set one key, such as log.level=debug, over the file and the environment
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The address of the service's gRPC port; short for --set NAME.listen=ADDR
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
}

fn service_parser() -> impl TypedValueParser<Value = Service> {
    let services = || Service::ALL.iter().copied();
    PossibleValuesParser::new(services().map(Service::as_str)).try_map(move |name| {
        let service = services().find(|service| service.as_str() == name);
        service.ok_or("no such service")
    })
}

/// Holds every section, so that a slip in any is caught whichever service starts first.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    log: LogConfig,
    telemetry: TelemetryConfig,
    tls: TlsConfig,
    webhook: sluice_webhook::Config,
    controller: sluice_controller::Config,
    queue: sluice_queue::Config,
    matcher: sluice_matcher::Config,
    slurm_bridge: sluice_slurm_bridge::Config,
    training: sluice_training::Config,
    dashboard: sluice_dashboard::Config,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let settings = load(args)?;
    return_memory_promptly();
    let (log, telemetry, tls) = (&settings.log, &settings.telemetry, &settings.tls);
    let outcome = sluice_runtime::run(
        args.service,
        log,
        telemetry,
        tls,
        async |context| match args.service {
            Service::Webhook => sluice_webhook::serve(settings.webhook, context).await,
            Service::Queue => sluice_queue::serve(settings.queue, context).await,
            Service::Controller => sluice_controller::serve(settings.controller, context).await,
            Service::Matcher => sluice_matcher::serve(settings.matcher, context).await,
            Service::Training => sluice_training::serve(settings.training, context).await,
            Service::Dashboard => sluice_dashboard::serve(settings.dashboard, context).await,
            Service::SlurmBridge => {
                sluice_slurm_bridge::serve(settings.slurm_bridge, context).await
            }
        },
    );
    if let Err(error) = outcome {
        // It may have failed before its logs began.
        log.install();
        // Returning it would print it again, outside the log's format and redaction.
        tracing::error!(service = %args.service, error = format!("{error:#}"), "failed");
        process::exit(1);
    }
    Ok(())
}

/// The allocator tidies up only as it allocates, so a service that went quiet after a burst of work
/// would otherwise keep all that the burst had used.
fn return_memory_promptly() {
    use mimalloc::{option_set, sys};
    option_set(sys::mi_option_purge_delay, 0);
    option_set(sys::mi_option_page_full_retain, 0);
    option_set(sys::mi_option_generic_collect, 200);
}

/// Fails if a service would refuse this file.
pub(crate) fn validate(file: &Path) -> anyhow::Result<()> {
    let mut layers = Layers::default();
    layers.file(file)?;
    layers.build::<Settings>()?;
    Ok(())
}

/// The bridge's settings, as `sluice serve` would read them.
pub(crate) fn bridge_config(
    file: &Path,
    sets: &[String],
) -> anyhow::Result<sluice_slurm_bridge::Config> {
    Ok(layers(Some(file), sets)?.build::<Settings>()?.slurm_bridge)
}

fn layers(file: Option<&Path>, sets: &[String]) -> anyhow::Result<Layers> {
    let mut layers = Layers::default();
    if let Some(file) = file {
        layers.file(file)?;
    }
    layers.environment(env::vars_os())?;
    for setting in sets {
        let pair = setting.split_once('=').filter(|(key, _)| !key.is_empty());
        let (key, value) = pair.context("--set takes KEY=VALUE, such as log.level=debug")?;
        layers.set("--set", key, value)?;
    }
    Ok(layers)
}

fn load(args: &Args) -> anyhow::Result<Settings> {
    let mut layers = layers(args.config.as_deref(), &args.set)?;
    if let Some(address) = &args.listen {
        let section = args.service.as_str().replace('-', "_");
        layers.set("--listen", &format!("{section}.listen"), address)?;
    }
    Ok(layers.build()?)
}
