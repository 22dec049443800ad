//! `Label:  value` lines, aligned.

use std::io::{self, Write};

use anstyle::Style;

use crate::terminal::{BOLD, PLAIN, Palette};

#[derive(Default)]
pub(crate) struct Fields {
    /// A label is empty on the later lines of its field.
    lines: Vec<(&'static str, Style, String)>,
}

impl Fields {
    /// An empty value is left out.
    pub(crate) fn add(&mut self, label: &'static str, value: impl Into<String>) {
        self.styled(label, PLAIN, value);
    }

    pub(crate) fn styled(&mut self, label: &'static str, style: Style, value: impl Into<String>) {
        let value = Some(value.into()).filter(|value| !value.is_empty());
        self.lines.extend(value.map(|value| (label, style, value)));
    }

    /// A line for each value, and so none for none.
    pub(crate) fn each(&mut self, label: &'static str, values: impl IntoIterator<Item = String>) {
        for (index, value) in values.into_iter().enumerate() {
            self.add(if index == 0 { label } else { "" }, value);
        }
    }

    pub(crate) fn write(
        &self,
        out: &mut impl Write,
        indent: &str,
        palette: Palette,
    ) -> io::Result<()> {
        let widest = self.lines.iter().map(|(label, ..)| label.len()).max();
        for (label, style, value) in &self.lines {
            let label = match *label {
                "" => String::new(),
                label => format!("{label}:"),
            };
            let gap = " ".repeat(widest.unwrap_or(0) + 3 - label.len());
            let (label, value) = (palette.paint(BOLD, &label), palette.paint(*style, value));
            writeln!(out, "{indent}{label}{gap}{value}")?;
        }
        Ok(())
    }
}
