//! A read-only web page over the `dashboard` views.
//!
//! Each request passes the `guard`, reads one snapshot of the `database`, and is rendered whole by its
//! page's module inside the `layout`. The script fetches the same page again, and patches what differs.

mod config;
mod database;
mod failure;
mod guard;
mod job;
mod jobs;
mod layout;
mod overview;
mod telemetry;
mod timeline;
mod words;

use std::time::Duration;

use anyhow::Context as _;
use axum::{
    Router,
    http::header::CONTENT_TYPE,
    middleware::{from_fn, from_fn_with_state, map_response},
    routing::{MethodRouter, get},
};
use sluice_runtime::Context;
use tokio::net::TcpListener;

pub use crate::config::Config;
use crate::{database::Database, failure::Failure, guard::Guard};

/// How long pages in progress may go on once the service is told to stop.
const DRAIN: Duration = Duration::from_secs(1);

const STYLE: &str = include_str!("../assets/style.css");
const SCRIPT: &str = include_str!("../assets/script.js");
const ICON: &str = include_str!("../assets/icon.svg");

/// Serves the pages until shutdown.
pub async fn serve(config: Config, context: Context) -> anyhow::Result<()> {
    let router = router(Guard::new(&config)?, Database::new(&config)?);
    let listener = TcpListener::bind(config.listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", config.listen))?;
    tracing::info!(address = %listener.local_addr()?, "serving HTTP");
    let stopping = context.shutdown().clone().cancelled_owned();
    let out_of_time = async {
        context.shutdown().cancelled().await;
        tokio::time::sleep(DRAIN).await;
    };
    tokio::select! {
        served = axum::serve(listener, router).with_graceful_shutdown(stopping) => Ok(served?),
        () = out_of_time => Ok(()),
    }
}

/// A layer covers only the routes above it, so `/healthz` needs no password.
fn router(guard: Guard, database: Database) -> Router {
    let asset = |kind: &'static str, text: &'static str| -> MethodRouter<Database> {
        get(move || async move { ([(CONTENT_TYPE, kind)], text) })
    };
    Router::new()
        .route("/", get(overview::page))
        .route("/timeline", get(timeline::page))
        .route("/jobs", get(jobs::page))
        .route("/jobs/{id}", get(job::page))
        .fallback(async || Failure::NoSuchPage)
        .layer(from_fn_with_state(database.clone(), failure::in_time))
        .layer(from_fn(layout::frame))
        .layer(from_fn(telemetry::measure))
        .route("/style.css", asset("text/css; charset=utf-8", STYLE))
        .route(
            "/script.js",
            asset("text/javascript; charset=utf-8", SCRIPT),
        )
        .route("/icon.svg", asset("image/svg+xml", ICON))
        .layer(from_fn_with_state(guard, guard::admit))
        .route("/healthz", asset("text/plain", "ok\n"))
        .layer(map_response(guard::confine))
        .with_state(database)
}
