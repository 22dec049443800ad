//! Decides where and when jobs run.

pub mod flux;
mod settings;

pub use settings::{Backfill, Policy, Settings, UnknownChoice};
