//! The dashboard's metrics.

use std::{sync::LazyLock, time::Instant};

use axum::{extract::Request, middleware::Next, response::Response};
use sluice_runtime::metrics::{self, Latencies};

static PAGES: LazyLock<Latencies<2>> = LazyLock::new(|| {
    metrics::latencies(
        "sluice_dashboard_page_duration_seconds",
        "Time to read and render a page",
    )
});

pub(crate) async fn measure(request: Request, next: Next) -> Response {
    let page = match request.uri().path() {
        "/" => "overview",
        "/timeline" => "timeline",
        "/jobs" => "jobs",
        path if path.starts_with("/jobs/") => "job",
        _ => "unknown",
    };
    let began = Instant::now();
    let response = next.run(request).await;
    let outcome = match response.status().is_server_error() {
        true => "error",
        false => "ok",
    };
    let labels = [("page", page), ("outcome", outcome)];
    (PAGES.get_or_create(&labels)).observe(began.elapsed().as_secs_f64());
    response
}
