//! Messages and colour, and the guard that keeps others' text from driving a terminal.

use std::{
    fmt::{self, Display},
    io::{self, Write},
};

use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};
use sluice_model::State;

pub(crate) const BOLD: Style = Style::new().bold();
pub(crate) const GOOD: Style = AnsiColor::Green.on_default();
pub(crate) const WARY: Style = AnsiColor::Yellow.on_default();
pub(crate) const BAD: Style = AnsiColor::Red.on_default();
pub(crate) const PLAIN: Style = Style::new();

const MOST_PROBLEMS: usize = 20;

/// Whether a stream takes colour: by default only a terminal does, and not under `NO_COLOR`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Palette {
    coloured: bool,
}

impl Palette {
    #[cfg(test)]
    pub(crate) const COLOURED: Self = Self { coloured: true };

    pub(crate) fn stdout() -> Self {
        let coloured = AutoStream::choice(&io::stdout()) != ColorChoice::Never;
        Self { coloured }
    }

    pub(crate) fn stderr() -> Self {
        let coloured = AutoStream::choice(&io::stderr()) != ColorChoice::Never;
        Self { coloured }
    }

    /// The text is made printable too.
    pub(crate) fn paint(self, style: Style, text: &str) -> String {
        match self.coloured {
            true => format!("{style}{}{style:#}", printable(text)),
            false => printable(text),
        }
    }
}

pub(crate) fn style_of(state: Option<State>) -> Style {
    match state {
        Some(State::New | State::Pending | State::Dispatched) => WARY,
        Some(State::Assumed | State::Running) => AnsiColor::Cyan.on_default(),
        Some(State::Succeeded) => GOOD,
        Some(State::Failed) => BAD,
        Some(State::Cancelled) => Style::new().dimmed(),
        None => PLAIN,
    }
}

/// Without what could drive a terminal or reorder a line.
pub(crate) fn printable(text: &str) -> String {
    text.replace(is_unprintable, " ")
}

pub(crate) fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A line about a deed, which is done whether or not anybody reads this.
pub(crate) fn confirm(line: &str) {
    let _ = writeln!(io::stdout(), "{}", printable(line));
}

/// Nothing depends on a remark being read, so a closed stderr is no failure.
pub(crate) fn remark(line: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

pub(crate) fn warn(line: &str) {
    let label = Palette::stderr().paint(WARY.bold(), "warning:");
    let _ = writeln!(io::stderr(), "{label} {}", printable(line));
}

pub(crate) fn report(error: &anyhow::Error) {
    let label = Palette::stderr().paint(BAD.bold(), "error:");
    let say = |text: &str| drop(writeln!(io::stderr(), "{label} {text}"));
    let Some(Problems(problems)) = error.downcast_ref() else {
        let text = format!("{error:#}");
        return say(&Vec::from_iter(text.lines().map(printable)).join("\n"));
    };
    for problem in problems.iter().take(MOST_PROBLEMS) {
        say(&printable(problem));
    }
    if problems.len() > MOST_PROBLEMS {
        say(&format!("and {} more", problems.len() - MOST_PROBLEMS));
    }
}

/// Errors that are reported together, a line each.
#[derive(Debug, Default)]
pub(crate) struct Problems(Vec<String>);

impl Problems {
    pub(crate) fn add(&mut self, problem: impl Display) {
        let problem = format!("{problem:#}");
        if self.0.last() != Some(&problem) {
            self.0.push(problem);
        }
    }

    /// The value, unless there is a problem to add in its place.
    pub(crate) fn check<T>(&mut self, outcome: Result<T, impl Display>) -> Option<T> {
        outcome.map_err(|problem| self.add(problem)).ok()
    }

    pub(crate) fn finish(self) -> anyhow::Result<()> {
        match self.0.is_empty() {
            true => Ok(()),
            false => Err(self.into()),
        }
    }
}

impl Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("\n"))
    }
}

impl std::error::Error for Problems {}

/// A reader such as `head` has had all that it wants.
pub(crate) fn is_closed(error: &anyhow::Error) -> bool {
    (error.downcast_ref::<io::Error>()).is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe)
}

pub(crate) fn unless_closed(outcome: anyhow::Result<()>) -> anyhow::Result<()> {
    match outcome {
        Err(error) if is_closed(&error) => Ok(()),
        outcome => outcome,
    }
}
