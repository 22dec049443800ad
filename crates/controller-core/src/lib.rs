//! The controller's decisions, as a state machine with no I/O, clock or randomness.
//!
//! A [`Controller`] takes [`Input`]s and gives [`Effect`]s, and the same inputs always give the same
//! effects. `services/controller` is the shell that connects it to the API server and the queue.
//!
//! It is made of parts. Each owns its state, reads the others by `&`, and says what it has changed
//! by adding a [`Mark`] to the [`Dirty`] list. Only `cache` and `controller` hold several parts.
//!
//! | From | Through | To |
//! |---|---|---|
//! | A watch event | `watch`, `digest` | `inventory` and `workloads` |
//! | A workload that is marked dirty | `describe`, `reporter`, `session` | A report to the queue |
//! | The queue's order | `orders`, `creations` | A `request` to the API server |
//! | The queue's notices and progress | `notices`, `conditions`, `queue_statuses`, `pacing` | Events and statuses |
//!
//! Other projects' resources come in through an [`Adapter`], and none is named here.

mod adapter;
mod adapters;
mod arrivals;
mod cache;
mod cleanup;
mod conditions;
mod controller;
mod creations;
mod describe;
mod details;
mod digest;
mod dirty;
mod gang;
mod in_flight;
mod inventory;
mod io;
mod notices;
mod objects;
mod orders;
mod pacing;
mod queue_statuses;
mod reporter;
pub mod request;
mod session;
mod settings;
pub mod tables;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod time;
mod trial;
mod view;
mod watch;
mod workloads;

pub use sluice_model::fair::Slots;

pub use self::{
    adapter::{Adapter, AdapterWatch, Context, Declaration, Hooks, Source, Suspends},
    controller::Controller,
    details::{Detail, Details, JobReader, PodReader},
    digest::{
        Blueprint, Digester, JobDigest, Owner, OwnerId, OwnerKind, PodDigest, Size, Template,
    },
    dirty::{Dirty, InventoryItem, Mark, Update},
    gang::Gang,
    in_flight::RequestId,
    inventory::Inventory,
    io::{Effect, Input, LinkEvent, Observation, Round},
    objects::{Named, Object, Watched},
    pacing::Pace,
    reporter::Batch,
    settings::{Pools, Settings},
    tables::Change,
    time::{Agenda, Instant, Now, Timers, rfc3339},
    trial::{Trial, Verdict},
    view::View,
    watch::{Watch, WatchEvent, Watcher},
    workloads::{GroupRef, Heard, Job, Pod, Workload, Workloads},
};
