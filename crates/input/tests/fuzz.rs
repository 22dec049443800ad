//! Files however they were saved, or damaged.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use sluice_input::{Lines, printable};

#[test]
fn fuzz_encodings_and_lines() {
    let text = "\u{feff}é one\r\n \r\ntwo\rthree\n";
    let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(&utf16).unwrap();
    sluice_fuzz::bytes(&[text.into(), utf16, gzip.finish().unwrap()], |bytes| {
        let Ok(mut lines) = Lines::new(bytes) else {
            return false;
        };
        let mut last = 0;
        loop {
            match lines.advance() {
                Ok(true) => assert!(lines.number() > last),
                outcome => return outcome.is_ok(),
            }
            assert!(!lines.line().is_empty() && !lines.line().contains(['\r', '\n']));
            last = lines.number();
        }
    });
}

#[test]
fn fuzz_quoting() {
    sluice_fuzz::text(&["€ a line\u{1b}[2J of text 😀"], |text| {
        for longest in [0, 1, 7, 80] {
            let shown = printable(text, longest);
            assert!(shown.len() <= longest + "…".len() && !shown.contains(char::is_control));
        }
        true
    });
}
