//! Tests of the real processes, each module through `harness`.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod admission;
mod api;
mod bridge;
mod certificates;
mod chart;
mod cli;
mod crashes;
mod daemons;
mod dashboard;
mod doctor;
mod faults;
mod federation;
mod foreign;
mod gangs;
mod godel;
mod graphs;
mod harness;
mod kubelet;
mod kuscia;
mod learned;
mod lifecycle;
mod nodes;
mod placement;
mod recovery;
mod replicas;
mod runner;
mod safety;
mod schema;
mod services;
mod simulate;
mod slurm;
mod store;
mod submit;
mod telemetry;
mod tenants;
mod training;
mod up;
mod volumes;
