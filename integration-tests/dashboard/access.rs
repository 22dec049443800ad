//! Who is answered, and what a bad request is told.

use std::fs::{self, File};

use sluice_runtime::Service;

use super::{get, tethered};
use crate::{
    harness::{Output, SLUICE, Stack, until},
    services::serve,
};

#[test]
fn bad_requests_are_told_what_is_wrong() {
    let stack = Stack::shared();
    let url = stack.var("DASHBOARD_URL");
    assert!(stack.printed().contains(&url));
    for (path, status, told) in [
        ("/", 200, "default-src 'none'"),
        ("/timeline?span=5y", 400, "span: must be one of 2m"),
        ("/timeline?page=0", 400, "page"),
        ("/timeline?page=4294967295", 200, "No node matches"),
        ("/jobs?state=odd", 400, "state must be one of"),
        ("/jobs?q=%00", 400, "q must be text"),
        ("/jobs?after=9223372036854775807", 200, "No job matches"),
        ("/jobs?before=-9223372036854775808", 200, "No job matches"),
        ("/jobs/0", 404, "no such job"),
        ("/a/b/c", 404, "href=\"../../style.css\""),
    ] {
        let (answered, text) = get(&url, path, &["Host: localhost"]);
        assert!(answered == status && text.contains(told), "{path}: {text}");
    }
    let (status, text) = get(&url, "/jobs", &["Host: rebound.example"]);
    assert!(status == 421 && text.contains("dashboard.hosts"), "{text}");
}

#[test]
fn it_does_not_start_beyond_loopback_without_authentication() {
    let mut command = serve(Service::Dashboard);
    let refusal = Output::of(command.arg("--listen=0.0.0.0:0")).err();
    assert!(refusal.contains("dashboard.password_file"), "{refusal}");
}

#[tokio::test]
async fn with_a_password_file_pages_need_the_password() {
    let (stack, home) = (Stack::shared(), tempfile::tempdir().unwrap());
    let (password, log) = (home.path().join("password"), home.path().join("log"));
    fs::write(&password, "sesame\n").unwrap();
    let mut dashboard = tethered(SLUICE)
        .args(["serve", "dashboard", "--listen=127.0.0.1:0"])
        .env_clear()
        .env("SLUICE_DASHBOARD__PASSWORD_FILE", password)
        // The owner's, as under `sluice up --database-url`.
        .env("SLUICE_DASHBOARD__DATABASE_URL", stack.var("DATABASE_URL"))
        .stderr(File::create(&log).unwrap())
        .spawn()
        .unwrap();
    let address = until("the dashboard listens", async || {
        let events = fs::read_to_string(&log).ok()?;
        let event: serde_json::Value = serde_json::from_str(events.lines().last()?).ok()?;
        event["address"].as_str().map(str::to_owned)
    })
    .await;
    // "me:wrong" and "me:sesame".
    let [wrong, right] =
        ["bWU6d3Jvbmc=", "bWU6c2VzYW1l"].map(|it| format!("Authorization: Basic {it}"));
    for path in ["/", "/jobs", "/timeline", "/script.js"] {
        let answers = ["Host: localhost", &wrong, &right].map(|it| get(&address, path, &[it]).0);
        assert_eq!(answers, [401, 401, 200], "{path}");
    }
    assert_eq!(get(&address, "/healthz", &["Host: localhost"]).0, 200);
    dashboard.kill().unwrap();
    dashboard.wait().unwrap();
}
