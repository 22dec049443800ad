//! The one interface through which other projects' resources reach the controller.

use std::fmt::Debug;

use sluice_model::fair::Slots;
use sluice_model::{
    Binding, Labels, Namespace, Node, NodeName, NumaSet, PodUid, Reason, Report, Time,
    UnmanagedPod, WorkloadKey,
};
use sluice_workloads::{ObjectKind, ObjectRef, Suspendable};

use crate::{
    details::{Detail, JobReader, PodReader},
    dirty::{Dirty, Update},
    gang::Gang,
    objects::{Named, Object},
    pacing::Pace,
    request::StatusWrite,
    tables::Change,
    time::{Instant, Now},
    view::View,
    workloads::{GroupRef, Pod},
};

/// Support for one kind of workload, or for one other project's resources.
///
/// Every method has a default that does nothing, so an adapter writes only those that it needs:
///
/// | To | Write |
/// |---|---|
/// | Keep a kind suspended while it waits | [`suspends`](Self::suspends), or use [`Suspends`] |
/// | Start some pods together | [`watches`](Self::watches), [`observe`](Self::observe), [`group_of`](Self::group_of) and [`gang`](Self::gang) |
/// | Repeat a job's progress on another object | [`update`](Self::update), [`next_write_due`](Self::next_write_due) and [`next_write`](Self::next_write) |
///
/// Like the rest of the controller it does no I/O and reads no clock. It owns its state, reads all
/// else through a [`View`], and marks what its own changes affect in [`Context::dirty`].
#[expect(
    unused_variables,
    reason = "the defaults name their arguments for those who override them"
)]
pub trait Adapter: Debug + Send {
    /// The kind whose objects wait suspended, with no pods. The webhook and the controller do the rest.
    fn suspends(&self) -> Option<&'static dyn Suspendable> {
        None
    }

    /// The kinds to pass to [`observe`](Self::observe). Any of them may be absent or unreadable.
    fn watches(&self) -> Vec<AdapterWatch> {
        Vec::new()
    }

    /// What to keep of each pod and template, for [`Pod::detail`].
    fn pod_readers(&self) -> Vec<PodReader> {
        Vec::new()
    }

    /// What to keep of each Job.
    fn job_reader(&self) -> Option<JobReader> {
        None
    }

    /// The labels of a namespace that it reads. A change to one marks that namespace's workloads.
    fn namespace_labels(&self) -> &'static [&'static str] {
        &[]
    }

    /// Takes in a change to an object of a kind that it watches.
    fn observe(
        &mut self,
        kind: ObjectKind,
        change: Change<Named, Box<Object>>,
        context: &mut Context,
    ) {
    }

    /// Takes in news of anything else.
    fn update(&mut self, update: &Update, context: &mut Context) {}

    /// When [`tick`](Self::tick) next has something to do.
    fn next_wake(&self) -> Option<Instant> {
        None
    }

    fn tick(&mut self, context: &mut Context) {}

    /// The group that a pod is in, if this adapter defines it. The first adapter to answer wins.
    fn group_of(&self, pod: &Pod, view: View) -> Option<GroupRef> {
        None
    }

    /// The terms of a group, if this adapter defines it. It may leave out of `pods` those that must
    /// wait until the rest have started.
    fn gang(&self, key: &WorkloadKey, pods: &mut Vec<&Pod>, view: View) -> Option<Gang> {
        None
    }

    /// The object that defines a group, if this adapter knows the group.
    fn source(&self, key: &WorkloadKey, view: View) -> Option<Source> {
        None
    }

    /// The object that makes a group a job before it has any pods. When that changes, add a
    /// [`Mark::Declaration`](crate::Mark::Declaration).
    fn declaration(&self, key: &WorkloadKey, view: View) -> Option<Declaration> {
        None
    }

    /// Why nothing of this namespace may start.
    fn refusal(&self, namespace: &Namespace, view: View) -> Option<Reason> {
        None
    }

    /// How far its writes give way to those that start and stop pods.
    fn pace(&self) -> Pace {
        Pace::Steady
    }

    /// When [`next_write`](Self::next_write) may next have something.
    fn next_write_due(&self) -> Option<Instant> {
        None
    }

    /// A status to write, in a namespace that `slots` admits. Asked only while this controller leads.
    fn next_write(&mut self, slots: &Slots, context: &mut Context) -> Option<StatusWrite> {
        None
    }

    /// The write with this tag has failed.
    fn write_failed(&mut self, tag: &Detail, context: &mut Context) {}

    /// For the rare adapter that also changes nodes, reports or binds.
    fn hooks(&self) -> Option<&dyn Hooks> {
        None
    }
}

/// The ways in which an adapter can reach beyond groups, into placement.
pub trait Hooks {
    /// The machines that it knows of, whether or not they have a Node.
    fn machines(&self) -> Vec<NodeName>;
    fn has_machine(&self, name: &NodeName) -> bool;
    /// What the machine of this name offers, given its Node if it has one.
    fn machine(&self, name: &NodeName, node: Option<&Node>) -> Option<Node>;
    /// The room that it holds under this UID, which is no pod's.
    fn placeholder(&self, uid: &PodUid, view: View) -> Option<UnmanagedPod>;
    /// The NUMA nodes that another scheduler has bound a pod to.
    fn numa_nodes(&self, pod: &Pod) -> Option<NumaSet>;
    /// Adds to a report that is otherwise whole.
    fn amend_report(&self, pods: &[&Pod], report: &mut Report, view: View);
    /// What to write on a pod in the same request that binds or pins it.
    fn bind_annotations(&self, pod: &Pod, binding: &Binding, view: View) -> Labels;
}

/// A kind that an adapter watches.
#[derive(Clone, Copy, Debug)]
pub enum AdapterWatch {
    /// Its objects are known by namespace and name.
    Plain(ObjectKind),
    /// Its objects pass their keys down to the pods under them, and are known by namespace and UID.
    Owner(ObjectKind),
}

/// The object that defines a group.
#[derive(Debug)]
pub enum Source {
    Object(ObjectRef),
    /// There should be one, but it does not exist.
    Missing,
}

#[derive(Debug)]
pub struct Declaration {
    pub object: ObjectRef,
    pub created_at: Time,
}

/// What an adapter may read and mark while it changes its own state.
pub struct Context<'a> {
    pub view: View<'a>,
    pub dirty: &'a mut Dirty,
    pub now: Now,
    /// Whether there is a stream to the queue. A standby writes nothing, and looks at everything
    /// afresh on [`Update::StreamOpened`].
    pub is_reporting: bool,
    pub(crate) others: [&'a [Box<dyn Adapter>]; 2],
}

impl Context<'_> {
    /// What the other adapters say defines this group.
    pub fn source(&self, key: &WorkloadKey) -> Option<Source> {
        let mut others = self.others.into_iter().flatten();
        others.find_map(|adapter| adapter.source(key, self.view))
    }
}

/// The adapter of a kind that needs nothing but to be suspended.
#[derive(Debug)]
pub struct Suspends(pub &'static dyn Suspendable);

impl Adapter for Suspends {
    fn suspends(&self) -> Option<&'static dyn Suspendable> {
        Some(self.0)
    }
}
