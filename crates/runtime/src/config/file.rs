//! Reads a configuration file. Errors give a line's number but not its text, which may hold a
//! password.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use config::{FileFormat, Format, Map, Value, ValueKind};

use crate::Cause;

const LARGEST: usize = 1 << 20;

type Table = Map<String, Value>;

/// One table for each document, in which every value has `origin`.
pub(super) fn tables(path: &Path, origin: &String) -> Result<Vec<Table>, String> {
    let text = read(path).map_err(|error| format!("cannot be read: {error}"))?;
    match is_toml(path, &text) {
        true => toml(&text, origin).map(|table| vec![table]),
        false => yaml(&text, origin),
    }
}

fn read(path: &Path) -> Result<String, Cause> {
    let text = sluice_input::decode(File::open(path)?)?;
    let text = io::read_to_string(text.take(LARGEST as u64 + 1))?;
    if text.len() > LARGEST {
        return Err("it is larger than 1 MiB".into());
    }
    Ok(text)
}

fn is_toml(path: &Path, text: &str) -> bool {
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("toml") => true,
        Some("yaml" | "yml") => false,
        _ => {
            let lines = text.lines().map(str::trim);
            let mut lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
            let first = lines.next().unwrap_or_default();
            first.starts_with('[') || first.matches(['=', ':']).next() == Some("=")
        }
    }
}

fn toml(text: &str, origin: &String) -> Result<Table, String> {
    let is_quote = |line: &str| {
        let unnumbered = line.trim_start_matches(char::is_numeric);
        unnumbered.trim_start().starts_with('|')
    };
    FileFormat::Toml.parse(Some(origin), text).map_err(|error| {
        let error = error.to_string();
        let kept: Vec<_> = error.lines().filter(|line| !is_quote(line)).collect();
        kept.join(": ")
    })
}

/// Unlike the `config` crate's parser, this one bounds nesting and the expansion of aliases.
fn yaml(text: &str, origin: &String) -> Result<Vec<Table>, String> {
    let options = serde_saphyr::options! { with_snippet: false, strict_booleans: true };
    let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| error.render_with_formatter(&serde_saphyr::UserMessageFormatter))?;
    let table = |document| match stamped(document, origin).kind {
        ValueKind::Table(table) => Ok(table),
        _ => Err("must hold sections, such as `log: {level: debug}`".to_owned()),
    };
    documents.into_iter().map(table).collect()
}

fn stamped(value: Value, origin: &String) -> Value {
    let kind = match value.kind {
        ValueKind::Table(table) => {
            let entries = table
                .into_iter()
                .map(|(key, value)| (key, stamped(value, origin)));
            ValueKind::Table(entries.collect())
        }
        other => other,
    };
    Value::new(Some(origin), kind)
}
