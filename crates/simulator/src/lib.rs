//! Replays traces through the production scheduler on virtual time.
//!
//! A [`Trace`] is what a log says. A [`Workload`] is the part of it that one machine can run.
//! Replaying that under a policy gives a [`Run`], which has a [`Summary`] and can be drawn by [`chart`].

mod chart;
mod replay;
mod run;
mod trace;
mod workload;

pub use self::{
    chart::chart,
    replay::Stalled,
    run::{Run, Summary, show_spans},
    trace::{Dropped, Trace, TraceError},
    workload::{Census, NoJobs, Workload},
};
