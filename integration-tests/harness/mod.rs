//! Runs the real `sluice up`, and gives each test a corner of it.
//!
//! ```ignore
//! let t = Scope::shared().await;
//! t.node("a").cpu("4").create().await;
//! t.job("train", 2).cpu("2").seconds(0.5).create().await;
//! t.until_state("train", State::Succeeded).await;
//! ```
//!
//! Most tests use [`Scope::shared`]: a managed namespace, fenced to its own nodes, in a stack that
//! all share. Tests that kill processes use [`Scope::private`], which costs a few seconds of CPU.

#![allow(dead_code, reason = "the tests and the benchmarks each use a part")]

mod drafts;
pub(crate) mod images;
pub(crate) mod needs;
mod pacing;
mod processes;
mod queues;
mod scope;
mod stack;
mod submissions;
mod views;

use std::{process::Command, time::Duration};

#[allow(
    unused_imports,
    reason = "the tests and the benchmarks each use a part"
)]
pub(crate) use {
    drafts::Draft,
    needs::shared,
    processes::{descendants, is_alive, signal, stat},
    scope::{Scope, node_of, phase_of},
    sluice_model::{ReasonCode, State},
    stack::{Launch, SLUICE, Stack},
    submissions::Api,
    views::{Assignment, JobRow, Transition},
};

/// How long any wait lasts before it fails. Only a failing test pays for it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(90);
const PAUSE: Duration = Duration::from_millis(100);

#[track_caller]
pub(crate) fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// What a command printed.
#[derive(Debug)]
pub(crate) struct Output {
    pub(crate) success: bool,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Output {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            success: output.status.success(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert!(self.success, "the command failed: {self:#?}");
        self.stdout
    }

    /// The standard error of a command that must have failed.
    #[track_caller]
    pub(crate) fn err(self) -> String {
        assert!(!self.success, "the command succeeded: {self:#?}");
        self.stderr
    }
}

/// A probe's answer: `true`, or `Some` value, ends the wait.
pub(crate) trait Answer {
    type Value;
    fn value(self) -> Option<Self::Value>;
}

impl Answer for bool {
    type Value = ();
    fn value(self) -> Option<()> {
        self.then_some(())
    }
}

impl<T> Answer for Option<T> {
    type Value = T;
    fn value(self) -> Self {
        self
    }
}

async fn poll<A: Answer>(mut probe: impl AsyncFnMut() -> A) -> Option<A::Value> {
    let asking = async {
        loop {
            match probe().await.value() {
                Some(value) => return value,
                None => tokio::time::sleep(PAUSE).await,
            }
        }
    };
    tokio::time::timeout(PATIENCE, asking).await.ok()
}

/// Waits for something outside any stack.
pub(crate) async fn until<A: Answer>(what: &str, probe: impl AsyncFnMut() -> A) -> A::Value {
    let answer = poll(probe).await;
    answer.unwrap_or_else(|| panic!("gave up waiting until {what}"))
}
