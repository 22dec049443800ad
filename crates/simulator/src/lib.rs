//! Replays traces through the production scheduler on virtual time.
//!
//! A [`Trace`] is what a log says. A [`Workload`] is the part of it that one machine can run,
//! perhaps with a [`Sharing`] of that machine between queues.
//! Replaying that under a policy gives a [`Run`], which has a [`Summary`] and can be drawn by [`chart`].

mod chart;
mod ledger;
mod replay;
mod run;
mod sharing;
mod trace;
mod workload;

pub use self::{
    chart::chart,
    replay::Stalled,
    run::{QueueSummary, Run, Summary, show_seconds, show_spans},
    sharing::{BadTree, Sharing},
    trace::{Column, Dropped, Trace, TraceError},
    workload::{Census, NoJobs, Workload},
};
