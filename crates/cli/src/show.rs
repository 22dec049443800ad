//! The forms that commands print in.

mod columns;
mod fields;
pub(crate) mod record;
pub(crate) mod words;

use std::{collections::BTreeMap, io::Write};

use clap::ValueEnum;
use serde::Serialize;

pub(crate) use self::{
    columns::{Cell, Columns},
    fields::Fields,
};
use crate::terminal::is_unprintable;

/// The formats for programs.
#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Syntax {
    Json,
    Yaml,
}

/// A run of JSON or YAML documents.
pub(crate) struct Documents {
    syntax: Syntax,
    begun: bool,
}

impl Documents {
    pub(crate) fn new(syntax: Syntax) -> Self {
        let begun = false;
        Self { syntax, begun }
    }

    pub(crate) fn write(&mut self, mut out: impl Write, it: &impl Serialize) -> anyhow::Result<()> {
        let text = match (self.syntax, std::mem::replace(&mut self.begun, true)) {
            (Syntax::Json, _) => serde_json::to_string_pretty(it)? + "\n",
            (Syntax::Yaml, false) => serde_saphyr::to_string(it)?,
            (Syntax::Yaml, true) => format!("---\n{}", serde_saphyr::to_string(it)?),
        };
        out.write_all(escaped(&text).as_bytes())?;
        Ok(out.flush()?)
    }

    pub(crate) fn write_list(
        &mut self,
        out: impl Write,
        items: &[impl Serialize],
    ) -> anyhow::Result<()> {
        self.write(out, &BTreeMap::from([("items", items)]))
    }
}

/// JSON and YAML writers let some characters through that a terminal would act on.
fn escaped(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) && c != '\n' {
            escaped.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            escaped.push(c);
        }
    }
    escaped
}
