//! Structured logs, on standard error.

use std::io::{self, IsTerminal, Write};

use opentelemetry_sdk::trace::SdkTracer;
use serde::Deserialize;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::spans;

/// The `log` section.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogConfig {
    format: Format,
    level: Level,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    Json,
    Text,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

impl LogConfig {
    /// Starts the process's logs. Only the first call has any effect.
    pub fn install(&self) {
        self.install_with(None);
    }

    /// Jobs' spans go to `tracer` whatever the level, and nothing else does.
    pub(crate) fn install_with(&self, tracer: Option<SdkTracer>) {
        let ours = match self.level {
            Level::Error => LevelFilter::ERROR,
            Level::Warn => LevelFilter::WARN,
            Level::Info => LevelFilter::INFO,
            Level::Debug => LevelFilter::DEBUG,
            Level::Trace => LevelFilter::TRACE,
        };
        // Below warnings, libraries print headers and bodies, which hold tokens.
        let filter = Targets::new()
            .with_default(ours.min(LevelFilter::WARN))
            .with_target("sluice", ours)
            .with_target(spans::TARGET, LevelFilter::OFF);
        let lines = tracing_subscriber::fmt::layer().with_writer(|| Redacting);
        let lines = match self.format {
            Format::Json => lines.json().flatten_event(true).boxed(),
            Format::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        };
        let (layers, filter) = match tracer {
            None => (vec![lines], filter),
            Some(tracer) => (
                vec![
                    lines.with_filter(filter.clone()).boxed(),
                    spans::layer(tracer),
                ],
                filter.with_target(spans::TARGET, LevelFilter::INFO),
            ),
        };
        // With only the layers' own filters, a library that asks `enabled!` costs the next line.
        let _ = (tracing_subscriber::registry().with(layers).with(filter)).try_init();
    }
}

/// Catches credentials that reach a log inside somebody else's error. Each write is a whole line.
struct Redacting;

impl Write for Redacting {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let redacted = redacted(String::from_utf8_lossy(line).into_owned());
        // A service outlives the reader of its logs.
        let _ = io::stderr().write_all(redacted.as_bytes());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Blanks database URLs and bearer tokens, leaving JSON valid.
pub(crate) fn redacted(mut text: String) -> String {
    const BLANK: &str = "***";
    for opening in ["postgres://", "postgresql://", "Bearer "] {
        let mut from = 0;
        while let Some(found) = text[from..].find(opening) {
            let start = from + found + opening.len();
            let length = text[start..].find(|c: char| c.is_whitespace() || c == '"' || c == '\\');
            let end = length.map_or(text.len(), |length| start + length);
            text.replace_range(start..end, BLANK);
            from = start + BLANK.len();
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn database_urls_and_tokens_are_blanked() {
        let line = r#"{"a":"no \"postgres://me:pw@db/x\" or postgresql://pw","b":"Bearer ey.J"}"#;
        assert_eq!(
            redacted(line.into()),
            r#"{"a":"no \"postgres://***\" or postgresql://***","b":"Bearer ***"}"#
        );
    }
}
