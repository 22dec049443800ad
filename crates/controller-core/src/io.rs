//! All that goes into a controller, and all that comes out.

use sluice_model::{Namespace, PodUid};
use sluice_proto::internal;
use sluice_workloads::{ObjectKind, slurm::SlurmOrder};

use crate::{
    adapter::AdapterWatch,
    adapters::AdapterId,
    digest::{DaemonSetDigest, JobDigest, NamespaceDigest, OwnerDigest, OwnerId, PodDigest},
    in_flight::RequestId,
    inventory::InventoryEvent,
    objects::{Named, Object},
    request::{Outcome, Request},
    tables::Change,
};

#[derive(Debug)]
pub enum Input {
    /// From [`Watch::take_in`](crate::Watch::take_in).
    Watch(Observation),
    Link(LinkEvent),
    Outcome(RequestId, Outcome),
}

/// Something for the shell to do.
#[derive(Debug, PartialEq)]
pub enum Effect {
    /// Open a stream to the queue, and another whenever one ends. It comes once, when every kind
    /// has first been listed.
    Connect,
    /// Answer with [`LinkEvent::Sent`] once the stream has taken it.
    Send(internal::SyncRequest),
    /// End the stream, for this reason.
    HangUp(String),
    /// List every kind again. See [`Watch::relist`](crate::Watch::relist).
    Relist(Round),
    /// Answer with [`Input::Outcome`].
    Request(RequestId, Request),
    /// Stop working on a request. No outcome is expected.
    Abort(RequestId),
    /// Whether this controller may write to the cluster.
    Leading(bool),
    /// The kubelet of Slurm's nodes is to tend their pods, starting from nothing.
    TermBegan,
    TermEnded,
    /// An order for that kubelet.
    Slurm(SlurmOrder),
}

/// What the shell says of the stream to the queue.
#[derive(Debug)]
pub enum LinkEvent {
    /// The queue has accepted a new stream.
    Opened,
    Heard(internal::SyncResponse),
    /// The stream has taken the last [`Effect::Send`](crate::Effect::Send).
    Sent,
    /// The stream has ended, or could not be opened.
    Closed,
    /// The same, because another controller holds the cluster.
    StandingBy,
}

/// What a watch has shown, in digested form.
#[derive(Debug)]
pub struct Observation(pub(crate) Box<Seen>);

#[derive(Debug)]
pub(crate) enum Seen {
    Inventory(InventoryEvent),
    Namespace(Change<Namespace, NamespaceDigest>),
    Pod(Change<PodUid, Box<PodDigest>>),
    Job(Change<OwnerId, Box<JobDigest>>),
    Owner(Change<OwnerId, OwnerDigest>),
    DaemonSet(Change<OwnerId, DaemonSetDigest>),
    Foreign(AdapterId, AdapterWatch, Change<Named, Box<Object>>),
    /// Whether an optional kind is installed and readable.
    Served(ObjectKind, bool),
    /// One more kind has been listed in this round.
    Listed(Round),
}

/// Tells one listing of everything from the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Round(pub(crate) u64);
