//! Everything that users and other controllers write, mutated.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod objects;
mod values;
