//! The `sluice` command, as people and scripts use it.

mod inspect;
mod python;
mod submit;

use std::{
    fs,
    io::{Seek, Write},
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;

use crate::harness::{Output, SLUICE, Scope};

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

/// The words of `line`, in the test's namespace.
fn command(t: &Scope, line: &str) -> Command {
    let mut command = t.stack.command("sluice");
    command.args(line.split_whitespace());
    command.args(["-n", &t.namespace]);
    command
}

fn sluice(t: &Scope, line: &str) -> Output {
    Output::of(&mut command(t, line))
}

fn json(t: &Scope, line: &str) -> Value {
    serde_json::from_str(&sluice(t, &format!("{line} -o json")).ok()).unwrap()
}

fn submission(t: &Scope, manifests: &[String], flags: &str) -> Command {
    let mut input = tempfile::tempfile().unwrap();
    input
        .write_all(manifests.join("\n---\n").as_bytes())
        .unwrap();
    input.rewind().unwrap();
    let mut command = command(t, &format!("submit -f - {flags}"));
    command.stdin(input);
    command
}

fn submit(t: &Scope, manifests: &[String], flags: &str) -> Output {
    Output::of(&mut submission(t, manifests, flags))
}

#[track_caller]
pub(crate) fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

/// A command that goes on while the test does, and is killed if it is dropped.
struct Background {
    child: tokio::process::Child,
    printed: tempfile::NamedTempFile,
}

impl Background {
    fn start(mut command: Command) -> Self {
        let printed = tempfile::NamedTempFile::new().unwrap();
        let file = printed.reopen().unwrap();
        command.stdout(file.try_clone().unwrap()).stderr(file);
        let mut command = tokio::process::Command::from(command);
        let child = command.kill_on_drop(true).spawn().unwrap();
        Self { child, printed }
    }

    /// Standard output and error together.
    fn printed(&self) -> String {
        fs::read_to_string(&self.printed).unwrap()
    }

    async fn until_printed(&self, t: &Scope, text: &str) {
        let what = format!("the command to print {text:?}");
        t.eventually(&what, async || self.printed().contains(text))
            .await;
    }

    async fn exit_code(&mut self, t: &Scope) -> Option<i32> {
        let ended = async || self.child.try_wait().unwrap();
        t.eventually("the command to end", ended).await.code()
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = r#"source <("$0" completions bash)
        offer() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _sluice sluice "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}"; }
        offer sluice sub; offer sluice submit --ide; offer sluice teth"#;
    let offers = Output::of(Command::new("bash").args(["-c", script, SLUICE])).ok();
    assert_eq!(offers, "submit\n--idempotency-key\n\n");
}
