//! Tests of the real processes, each module through `harness`.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod harness;
mod up;
