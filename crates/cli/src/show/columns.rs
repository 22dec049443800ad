//! Aligned columns.

use std::io::{self, Write};

use anstyle::Style;
use comfy_table::{ColumnConstraint, Width, presets};

use crate::terminal::{BOLD, PLAIN, Palette, printable};

const GAP: u16 = 3;
const NOTHING: &str = "-";

pub(crate) struct Cell {
    text: String,
    style: Style,
}

impl Cell {
    pub(crate) fn styled(style: Style, text: &str) -> Self {
        let text = printable(if text.is_empty() { NOTHING } else { text });
        Self { text, style }
    }
}

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self::styled(PLAIN, text.as_ref())
    }
}

/// Remembers its widths, so that the later rows of a watch line up with the earlier.
pub(crate) struct Columns {
    titles: Vec<&'static str>,
    widths: Vec<u16>,
    header_due: bool,
    indent: &'static str,
    palette: Palette,
}

impl Columns {
    pub(crate) fn new(titles: impl IntoIterator<Item = &'static str>, palette: Palette) -> Self {
        let titles = Vec::from_iter(titles);
        Self {
            widths: vec![0; titles.len()],
            titles,
            header_due: true,
            indent: "",
            palette,
        }
    }

    pub(crate) fn with_header(self, header_due: bool) -> Self {
        Self { header_due, ..self }
    }

    pub(crate) fn indented(self) -> Self {
        let indent = "  ";
        Self { indent, ..self }
    }

    /// Leaves room for what later rows may hold.
    pub(crate) fn widen(&mut self, title: &str, least: u16) {
        let mut columns = self.titles.iter().zip(&mut self.widths);
        if let Some((_, width)) = columns.find(|(it, _)| **it == title) {
            *width = least;
        }
    }

    pub(crate) fn write(
        &mut self,
        out: &mut impl Write,
        rows: impl IntoIterator<Item = Vec<Cell>>,
    ) -> io::Result<()> {
        let mut rows = Vec::from_iter(rows);
        if rows.is_empty() {
            return Ok(());
        }
        if std::mem::take(&mut self.header_due) {
            let titles = self.titles.iter().map(|title| Cell::styled(BOLD, title));
            rows.insert(0, titles.collect());
        }
        let mut table = comfy_table::Table::new();
        table.load_preset(presets::NOTHING);
        for row in &rows {
            table.add_row(row.iter().map(|cell| &cell.text));
        }
        let needed = table.column_max_content_widths();
        let columns = self.widths.iter_mut().zip(table.column_iter_mut());
        for ((width, column), needed) in columns.zip(needed) {
            *width = needed.max(*width);
            column.set_padding((0, GAP));
            let least = Width::Fixed(width.saturating_add(GAP));
            column.set_constraint(ColumnConstraint::LowerBoundary(least));
        }
        for (line, row) in table.lines().zip(&rows) {
            writeln!(
                out,
                "{}{}",
                self.indent,
                self.painted(&line, row).trim_end()
            )?;
        }
        Ok(())
    }

    /// Colour goes on after the layout, which would count its codes as text.
    fn painted(&self, mut line: &str, row: &[Cell]) -> String {
        let mut painted = String::with_capacity(line.len());
        for cell in row {
            if let Some((padding, rest)) = line.split_once(&cell.text) {
                painted += padding;
                painted += &self.palette.paint(cell.style, &cell.text);
                line = rest;
            }
        }
        painted + line
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::terminal::BAD;

    #[test]
    fn colour_marks_only_its_own_cell_and_moves_nothing() {
        let drawn = |palette| {
            let rows = ["failed", "学習"].map(|it| vec![it.into(), Cell::styled(BAD, "failed")]);
            let mut out = Vec::new();
            let mut columns = Columns::new(["NAME", "STATE"], palette);
            columns.write(&mut out, rows).unwrap();
            String::from_utf8(out).unwrap()
        };
        let plain = "NAME     STATE\nfailed   failed\n学習     failed\n";
        assert_eq!(drawn(Palette::default()), plain);
        let coloured = drawn(Palette::COLOURED);
        assert!(coloured.contains("\nfailed   \u{1b}[31mfailed\u{1b}[0m\n"));
        assert_eq!(anstream::adapter::strip_str(&coloured).to_string(), plain);
    }
}
