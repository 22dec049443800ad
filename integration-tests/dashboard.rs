//! The dashboard: its pages in a real browser, who may ask for them, and what it may read.

mod access;
mod browser;
mod figures;
mod pages;
mod role;

use std::{
    ffi::OsStr,
    io::{Read, Write},
    net::TcpStream,
    process::Command,
};

use crate::harness::SLUICE;

/// A program that ends with the calling test's thread, however that ends.
pub(crate) fn tethered(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(SLUICE);
    command.args(["tether", "--parent", &std::process::id().to_string()]);
    command.args(["--signal", "SIGKILL", "--"]).arg(program);
    command
}

/// The status and the whole text of the answer to a GET. The `Host` header is the caller's to give.
pub(crate) fn get(address: &str, path: &str, headers: &[&str]) -> (u16, String) {
    let address = address.trim_start_matches("http://").trim_end_matches('/');
    let mut stream = TcpStream::connect(address).unwrap();
    let request = format!("GET {path} HTTP/1.0\r\n{}\r\n\r\n", headers.join("\r\n"));
    stream.write_all(request.as_bytes()).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    (answer.split(' ').nth(1).unwrap().parse().unwrap(), answer)
}
