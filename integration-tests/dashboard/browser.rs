//! Headless Chromium, through chromedriver.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::Child,
};

use fantoccini::{Client, ClientBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use nix::{
    sys::signal::{Signal, killpg},
    unistd::{Pid, geteuid},
};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::tethered;
use crate::harness::{needs, until};

pub(super) struct Browser {
    pub(super) client: Client,
    _driver: Driver,
}

/// Leads a process group, so that the browser ends with it.
struct Driver {
    process: Child,
    home: TempDir,
}

impl Drop for Driver {
    fn drop(&mut self) {
        let group = Pid::from_raw(self.process.id().try_into().unwrap());
        let _ = killpg(group, Signal::SIGKILL);
        let _ = self.process.wait();
    }
}

/// Chromium and chromedriver, or `None` if the test is skipped.
pub(super) fn programs() -> Option<(PathBuf, PathBuf)> {
    let chromium = needs::program(&["chromium", "chromium-browser", "google-chrome"])?;
    Some((chromium, needs::program(&["chromedriver"])?))
}

impl Browser {
    pub(super) async fn start((chromium, chromedriver): (PathBuf, PathBuf)) -> Self {
        let home = tempfile::tempdir().unwrap();
        let log = home.path().join("driver.log");
        let mut command = tethered(chromedriver);
        command.arg("--port=0").env("TMPDIR", home.path());
        command.stdout(File::create(&log).unwrap()).process_group(0);
        let driver = Driver {
            process: command.spawn().unwrap(),
            home,
        };
        let port: u16 = until("chromedriver listens", async || {
            let said = fs::read_to_string(&log).ok()?;
            let (_, rest) = said.split_once("successfully on port ")?;
            rest.split_once('.')?.0.parse().ok()
        })
        .await;

        let profile = format!("--user-data-dir={}/profile", driver.home.path().display());
        let mut args = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            // With this, it ends when the driver does.
            "--remote-debugging-pipe",
            "--window-size=1280,600",
            &profile,
        ];
        args.extend(geteuid().is_root().then_some("--no-sandbox"));
        let options = json!({ "binary": chromium, "args": args });
        let client = ClientBuilder::new(HttpConnector::new())
            .capabilities(
                [("goog:chromeOptions".into(), options)]
                    .into_iter()
                    .collect(),
            )
            .connect(&format!("http://127.0.0.1:{port}"))
            .await
            .unwrap();
        Self {
            client,
            _driver: driver,
        }
    }

    /// The value of a JavaScript expression.
    pub(super) async fn eval(&self, expression: &str) -> Value {
        let script = format!("return {expression}");
        self.client.execute(&script, Vec::new()).await.unwrap()
    }

    /// The text of each element that a selector matches.
    pub(super) async fn texts(&self, selector: &str) -> Vec<String> {
        let all = format!("document.querySelectorAll({})", json!(selector));
        let texts = format!("[...{all}].map(it => it.textContent)");
        serde_json::from_value(self.eval(&texts).await).unwrap()
    }

    /// Waits, with no reload, until an element that a selector matches has a text in it.
    pub(super) async fn until_shown(&self, selector: &str, text: &str) {
        let is_shown = async || {
            self.texts(selector)
                .await
                .iter()
                .any(|it| it.contains(text))
        };
        until(&format!("{selector} shows {text:?}"), is_shown).await;
    }
}
