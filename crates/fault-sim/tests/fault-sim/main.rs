//! Sluice under simulation: seeds that choose their own work and faults, and scripted scenarios.

mod scenarios;
mod seeds;
