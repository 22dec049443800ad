//! What every service does alike: configuration, logs, health and stopping.

use std::{fs, process::Command};

use nix::sys::signal::Signal;
use serde_json::Value;
use sluice_runtime::{Context, Layers, Service};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::{
    dashboard,
    harness::{Output, SLUICE, Scope, Stack, State, signal},
};

pub(crate) fn serve(service: Service) -> Command {
    let mut command = Command::new(SLUICE);
    command.env_clear().args(["serve", service.as_str()]);
    command
}

fn file(suffix: &str, text: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::with_suffix(suffix).unwrap();
    fs::write(&file, text).unwrap();
    file
}

/// Every whole line of a log, each of which must be JSON.
fn events(log: &str) -> Vec<Value> {
    let lines = log
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'));
    let parse = |line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"));
    lines.map(parse).collect()
}

/// The `tls` keys that a running service was given.
pub(crate) fn tls_of(stack: &Stack, service: Service) -> Vec<(String, String)> {
    let line = fs::read_to_string(format!("/proc/{}/cmdline", stack.pid(service.as_str())));
    let line = line.unwrap();
    let settings = line
        .split('\0')
        .filter_map(|arg| arg.strip_prefix("tls.")?.split_once('='));
    settings
        .map(|(key, path)| (key.into(), path.into()))
        .collect()
}

#[test]
fn an_unknown_key_in_any_layer_or_section_stops_every_service() {
    let yaml = file(".yaml", "\u{feff}queue:\r\n  windw: 5\r\n");
    let path = yaml.path().to_str().unwrap();
    for &service in Service::ALL {
        for (command, origin) in [
            (serve(service).args(["--config", path]), path),
            (
                serve(service).env("SLUICE_QUEUE__WINDW", "5"),
                "SLUICE_QUEUE__WINDW",
            ),
            (serve(service).args(["--set", "queue.windw=5"]), "--set"),
        ] {
            let told = Output::of(command).err();
            let expected = format!("{origin}: queue.windw: unknown key; expected one of");
            assert!(
                told.contains(&expected) && told.contains("window"),
                "{told}"
            );
        }
    }
}

#[test]
fn flags_beat_the_environment_which_beats_the_file() {
    let toml = file(".toml", "[tls]\nca = '/absent/file'\n");
    let mut command = serve(Service::Matcher);
    command.arg("--config").arg(toml.path());
    command
        .env("SLUICE_ADDR", "x")
        .env("SLUICE_QUEUE_PORT", "x");
    let expect = |command: &mut Command, layer: &str| {
        let failure = events(&Output::of(command).err()).pop().unwrap();
        let expected = format!("cannot read tls.ca from \"/absent/{layer}\"");
        assert!(
            failure["error"].as_str().unwrap().starts_with(&expected),
            "{failure}"
        );
    };
    expect(&mut command, "file");
    expect(
        command.env("SLUICE_TLS__CA", "/absent/variable"),
        "variable",
    );
    expect(command.args(["--set", "tls.ca=/absent/flag"]), "flag");
}

#[test]
fn a_bad_database_url_is_refused_without_being_logged() {
    let mut command = serve(Service::Queue);
    for (key, path) in tls_of(&Stack::shared(), Service::Queue) {
        command.arg("--set").arg(format!("tls.{key}={path}"));
    }
    command.env(
        "SLUICE_QUEUE__DATABASE_URL",
        "postgres://me:hunter2@127.0.0.1:port/sluice",
    );
    command.args([
        "--listen=127.0.0.1:0",
        "--set=log.level=trace",
        "--set=log.format=text",
    ]);
    let log = Output::of(&mut command).err();
    assert!(
        log.contains(" ERROR ") && log.contains("database_url"),
        "{log}"
    );
    assert!(!log.contains("hunter2"), "{log}");
}

#[tokio::test]
async fn every_service_is_healthy_logs_json_and_stops_gracefully() {
    let t = Scope::private().await;
    t.node("a").cpu("8").create().await;
    let mut tls = Layers::default();
    for (key, path) in tls_of(&t.stack, Service::Queue) {
        tls.set("the queue's flags", &key, &path).unwrap();
    }
    let context = Context::new(Service::Queue, &tls.build().unwrap()).unwrap();
    let logged = |service: Service, message: &str| {
        let mut events = events(&t.stack.log(service.as_str()));
        events.retain(|event| event["message"] == message);
        events
    };

    for &service in Service::ALL.iter().filter(|&&s| s != Service::SlurmBridge) {
        // Running work means that every stream between the services is open.
        t.pod(service.as_str()).create().await;
        t.until_state(service.as_str(), State::Running).await;

        let is_web = service == Service::Dashboard;
        let serving = if is_web {
            "serving HTTP"
        } else {
            "serving gRPC"
        };
        let event = logged(service, serving).pop().unwrap();
        let address = event["address"].as_str().unwrap();
        if is_web {
            assert_eq!(
                dashboard::get(address, "/healthz", &["Host: localhost"]).0,
                200
            );
        } else {
            let mut health = HealthClient::new(context.dial(address, service).unwrap());
            let answer = health.check(HealthCheckRequest::default()).await.unwrap();
            assert_eq!(answer.into_inner().status(), ServingStatus::Serving);
        }

        signal(t.stack.pid(service.as_str()), Signal::SIGTERM);
        let restarted = async || logged(service, serving).len() == 2;
        t.eventually(&format!("the {service} to restart"), restarted)
            .await;
        let log = t.stack.log(service.as_str());
        assert_eq!(logged(service, "stopped").len(), 1, "{log}");
        assert!(!log.contains("calls still in progress"), "{log}");
        assert!(!log.contains(&t.stack.var("SLUICE_TOKEN")));
        assert!(!log.contains(&t.stack.var("DATABASE_URL")));
    }
}
