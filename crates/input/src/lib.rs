//! Opens users' text files, however they were saved, and makes their text safe to quote.

use std::{
    borrow::Cow,
    io::{self, BufRead, BufReader, Read},
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

const BUFFER_BYTES: usize = 64 << 10;
const GZIP_FIRST_BYTE: u8 = 0x1f;

/// UTF-8 without a byte-order mark.
pub type Text<'a> = BufReader<Box<dyn Read + 'a>>;

/// Undoes gzip, and then whatever encoding a byte-order mark names. It waits for three bytes at
/// most, so it suits pipes.
pub fn decode<'a>(source: impl Read + 'a) -> io::Result<Text<'a>> {
    let mut bytes = buffered(source);
    if bytes.fill_buf()?.first() == Some(&GZIP_FIRST_BYTE) {
        bytes = buffered(MultiGzDecoder::new(bytes));
    }
    let text = DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes);
    Ok(buffered(text))
}

fn buffered<'a>(source: impl Read + 'a) -> Text<'a> {
    BufReader::with_capacity(BUFFER_BYTES, Box::new(source))
}

#[derive(Debug, thiserror::Error)]
pub enum LineError {
    /// Reading may go on with the next line.
    #[error("the line is longer than {} MiB", Lines::LONGEST >> 20)]
    TooLong,
    #[error(transparent)]
    Read(#[from] io::Error),
}

/// The lines of a text that are not blank.
pub struct Lines<'a> {
    text: Text<'a>,
    buffer: Vec<u8>,
    number: u64,
    within_long_line: bool,
    after_cr: bool,
}

impl<'a> Lines<'a> {
    const LONGEST: usize = 4 << 20;

    pub fn new(source: impl Read + 'a) -> io::Result<Self> {
        Ok(Self {
            text: decode(source)?,
            buffer: Vec::new(),
            number: 0,
            within_long_line: false,
            after_cr: false,
        })
    }

    /// Moves to the next line, and says whether there was one.
    pub fn advance(&mut self) -> Result<bool, LineError> {
        loop {
            self.buffer.clear();
            self.number += u64::from(!self.within_long_line);
            let has_ending = self.read_line()?;
            self.within_long_line = false;
            let is_blank = self.buffer.trim_ascii().is_empty();
            if !is_blank || !has_ending {
                return Ok(!is_blank);
            }
        }
    }

    /// Reads up to LF, CRLF or CR, and says whether one came before the end of the text.
    fn read_line(&mut self) -> Result<bool, LineError> {
        loop {
            let chunk = self.text.fill_buf()?;
            let Some(&first) = chunk.first() else {
                return Ok(false);
            };
            if std::mem::take(&mut self.after_cr) && first == b'\n' {
                self.text.consume(1);
                continue;
            }
            let ending = chunk.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let length = ending.unwrap_or(chunk.len());
            if !self.within_long_line {
                if self.buffer.len() + length > Self::LONGEST {
                    self.within_long_line = true;
                    return Err(LineError::TooLong);
                }
                self.buffer.extend_from_slice(&chunk[..length]);
            }
            self.after_cr = chunk.get(length) == Some(&b'\r');
            self.text.consume(length + usize::from(ending.is_some()));
            if ending.is_some() {
                return Ok(true);
            }
        }
    }

    /// The current line without its ending. Bytes that are not UTF-8 become U+FFFD.
    pub fn line(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.buffer)
    }

    /// The current line's number, from 1.
    pub fn number(&self) -> u64 {
        self.number
    }
}

/// `text` with no control characters, and with its middle left out if it is over `longest` bytes.
pub fn printable(text: &str, longest: usize) -> String {
    let shown = if text.len() > longest {
        let start = &text[..text.floor_char_boundary(longest / 2)];
        let end = &text[text.ceil_char_boundary(text.len() - longest / 2)..];
        Cow::Owned(format!("{start}…{end}"))
    } else {
        Cow::Borrowed(text)
    };
    shown.replace(
        |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'),
        " ",
    )
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::{Compression, write::GzEncoder};

    use super::*;

    fn lines(bytes: &[u8]) -> Vec<(u64, String)> {
        let mut lines = Lines::new(bytes).unwrap();
        let mut seen = Vec::new();
        loop {
            match lines.advance() {
                Ok(true) => seen.push((lines.number(), lines.line().into_owned())),
                Ok(false) => return seen,
                Err(error) => seen.push((lines.number(), error.to_string())),
            }
        }
    }

    #[test]
    fn the_way_a_file_was_saved_makes_no_difference() {
        let windows = "\u{feff}é\r\n \r\nb";
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(windows.as_bytes()).unwrap();
        let gzip = gzip.finish().unwrap();
        for bytes in ["é\n\nb\n", "é\r\rb\r", windows]
            .map(str::as_bytes)
            .into_iter()
            .chain([&utf16[..], &gzip])
        {
            assert_eq!(lines(bytes), [(1, "é".into()), (3, "b".into())]);
        }
    }

    #[test]
    fn reading_goes_on_after_a_line_that_is_too_long() {
        let text = format!("{}\nnext\n", "x".repeat(Lines::LONGEST + 9));
        let refusal = "the line is longer than 4 MiB".into();
        assert_eq!(lines(text.as_bytes()), [(1, refusal), (2, "next".into())]);
    }

    #[test]
    fn quoted_text_is_short_and_cannot_drive_a_terminal() {
        assert_eq!(printable("a\u{1b}[2Jb", 80), "a [2Jb");
        assert_eq!(printable(&"€".repeat(99), 14), "€€…€€");
    }
}
