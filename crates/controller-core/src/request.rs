//! What the controller asks of the API server, and what comes of it.

use std::{fmt, hash::Hash, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use sluice_model::{
    AttemptToken, Binding, Labels, Namespace, PodRef, PodUid, QuotaCharge, Reason, ReasonCode,
    Time, Trace, WorkloadKey,
};
use sluice_proto::internal;
use sluice_workloads::{
    ObjectKind, ObjectRef, Suspendable,
    keys::{SUSPENSION, SuspendMark},
};

use crate::{details::Detail, digest::Template, objects::Object};

/// The deadline that makes a Job's own controller fail it.
pub(crate) const EXPIRED: Duration = Duration::from_secs(1);

/// One piece of work for the shell. Most are a single call to the API server.
#[derive(Debug, PartialEq)]
pub enum Request {
    /// One step of the queue's order for a workload.
    Order(Box<OrderWrite>),
    /// Find out, by a dry run, what admission makes of a template.
    Size(Template),
    /// Create a submitted job's objects.
    Create(Box<Create>),
    Cleanup(CleanupTask, Target),
    /// An event or a status.
    Status(StatusWrite),
}

#[derive(Debug)]
pub enum Outcome {
    Done,
    /// It may have failed, or only its answer may have been lost.
    Failed,
    /// The Job as it now is, after a [`Write::Job`].
    Patched(Box<Object>),
    /// The pod that a template makes, and why admission would refuse it, whoever made it.
    Sized(Box<Pod>, Option<Reason>),
    /// `lasting` says that trying again would not help.
    NotCreated {
        reason: Reason,
        lasting: bool,
    },
}

#[derive(Debug, PartialEq)]
pub struct OrderWrite {
    pub key: WorkloadKey,
    pub write: Write,
    /// What to write on a pod as it is bound or pinned.
    pub annotations: Labels,
    pub trace: Option<Trace>,
    /// The time to put in any condition that it writes.
    pub at: Time,
}

/// What one step of an order does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Write {
    Bind(Binding),
    /// Ties a gated pod to its node and lifts our gate, for the default scheduler to bind it.
    Pin(Binding),
    /// Binds it to a partition's node. If it has our gate, which the flag says, it is pinned first.
    BindToSlurm(Binding, bool),
    /// Only reads, and succeeds if a bind or pin that failed has left the pod as it was.
    Confirm {
        pod: PodRef,
        is_gated: bool,
    },
    Evict(PodRef, Eviction),
    Job(JobRef, JobWrite),
    Disrupt(Disrupt),
    /// Deletes a pod that is being deleted already, to cut its grace period to these seconds.
    Hurry(PodRef, u32),
}

/// Gives a pod the `DisruptionTarget` condition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disrupt {
    pub pod: PodRef,
    pub reason: Reason,
    /// It is a Job's pod that we will delete, which that Job must not count as a failure.
    pub spare_retries: bool,
    /// Then deletes it with this grace period, since a later deletion could only shorten its own.
    pub grace: Option<Duration>,
    /// How that deletion is made.
    pub eviction: Eviction,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobWrite {
    /// With the charge that the namespace's quotas must have room for, if it has any.
    Resume(Option<QuotaCharge>),
    Suspend,
    /// Suspends and marks a Job that Sluice did not resume, as where no webhook runs.
    Seize {
        has_annotations: bool,
        has_switch: bool,
    },
    Expire,
    /// A suspended Job has no deadline, so this resumes it with no time left. It creates no pod.
    Fail,
}

/// How a pod is deleted, mildest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Eviction {
    /// Only if it has not succeeded. Once it is being deleted, nothing would show that its success came first.
    UnlessSucceeded,
    Graceful,
    /// Without waiting for a kubelet to confirm.
    Forced,
}

/// A grace period for a deletion. Never zero, which would drop the pod from the API while its containers still ran.
pub fn grace_seconds(grace: Duration) -> u32 {
    u32::try_from(grace.as_secs()).unwrap_or(u32::MAX).max(1)
}

impl Write {
    /// Absent for a write to a Job.
    pub fn pod(&self) -> Option<&PodRef> {
        match self {
            Self::Bind(to) | Self::Pin(to) | Self::BindToSlurm(to, _) => Some(&to.pod),
            Self::Confirm { pod, .. }
            | Self::Evict(pod, _)
            | Self::Hurry(pod, _)
            | Self::Disrupt(Disrupt { pod, .. }) => Some(pod),
            Self::Job(..) => None,
        }
    }

    pub fn binding(&self) -> Option<&Binding> {
        match self {
            Self::Bind(to) | Self::Pin(to) | Self::BindToSlurm(to, _) => Some(to),
            _ => None,
        }
    }
}

/// A Job, or another object that can be suspended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobRef {
    pub kind: &'static dyn Suspendable,
    pub name: Arc<str>,
}

impl JobWrite {
    /// The JSON patch that does it. Its tests make it fail on a namesake, or if the Job's user has
    /// suspended it meanwhile.
    pub fn patch(&self, kind: &dyn Suspendable, uid: &str) -> Vec<Value> {
        let op = |op, path: &str, value: Value| json!({"op": op, "path": path, "value": value});
        let pointer = |field: &str| format!("/{}", field.replace('.', "/"));
        let mark = format!("/metadata/annotations/{}", SUSPENSION.replace('/', "~1"));
        let suspend = pointer(kind.suspend_field());
        let switch = |from: SuspendMark, to: SuspendMark| {
            [
                op("test", &mark, from.as_str().into()),
                op("test", &suspend, (from == SuspendMark::Queue).into()),
                op("replace", &mark, to.as_str().into()),
                op("replace", &suspend, (to == SuspendMark::Queue).into()),
            ]
        };
        let deadline =
            |seconds: u64| Some(op("add", &pointer(kind.deadline_field()?), seconds.into()));
        let mut patch = vec![op("test", "/metadata/uid", uid.into())];
        match *self {
            Self::Resume(_) => patch.extend(switch(SuspendMark::Queue, SuspendMark::Released)),
            Self::Suspend => patch.extend(switch(SuspendMark::Released, SuspendMark::Queue)),
            Self::Seize {
                has_annotations,
                has_switch,
            } => {
                patch.push(op("test", &suspend, has_switch.then_some(false).into()));
                if !has_annotations {
                    patch.push(op("test", "/metadata/annotations", Value::Null));
                    patch.push(op("add", "/metadata/annotations", json!({})));
                }
                patch.push(op("add", &mark, SuspendMark::Queue.as_str().into()));
                patch.push(op("add", &suspend, true.into()));
            }
            Self::Fail => {
                patch.extend(switch(SuspendMark::Queue, SuspendMark::Released));
                patch.extend(deadline(0));
            }
            Self::Expire => patch.extend(deadline(EXPIRED.as_secs())),
        }
        patch
    }
}

/// The queue's order to create a submitted job's objects.
#[derive(PartialEq)]
pub struct Create {
    pub attempt_token: AttemptToken,
    pub creation: internal::Creation,
    /// Whether the webhook sees its namespace.
    pub is_managed: bool,
}

/// Leaves out the manifest, which has `env` values, and the token, which is a secret.
impl fmt::Debug for Create {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (job, attempt) = (self.creation.job_id, self.attempt_token.attempt.0);
        write!(f, "Create {{ job: {job}, attempt: {attempt} }}")
    }
}

/// What is done to a submitted job's object once the queue knows how it ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum CleanupTask {
    /// Removes Sluice's finalizer.
    ReleasePod(PodUid),
    ReleaseJob(WorkloadKey),
    DeletePod(PodUid),
}

/// The object that a cleanup is done to.
#[derive(Debug, PartialEq)]
pub struct Target {
    pub namespace: Namespace,
    pub object: ObjectRef,
}

/// A write that tells people or other tools about a job, and can wait for those that start pods.
#[derive(Debug, PartialEq)]
pub struct StatusWrite {
    /// Empty for an object that is in none.
    pub namespace: Namespace,
    /// Made in order, until one fails.
    pub calls: Vec<Call>,
    /// Handed back to its writer if it fails.
    pub(crate) tag: Option<Detail>,
}

impl StatusWrite {
    pub fn new(namespace: &Namespace, call: Call) -> Self {
        Self {
            namespace: namespace.clone(),
            calls: vec![call],
            tag: None,
        }
    }

    #[must_use]
    pub fn then(mut self, call: Call) -> Self {
        self.calls.push(call);
        self
    }

    /// Asks to be told if it fails. See [`Adapter::write_failed`](crate::Adapter::write_failed).
    #[must_use]
    pub fn tagged(mut self, tag: impl fmt::Debug + Eq + Hash + Send + Sync + 'static) -> Self {
        self.tag = Some(Detail::new(tag));
        self
    }
}

/// One call to the API server. Most have an object's kind, its name, and some JSON.
#[derive(Debug, PartialEq)]
pub enum Call {
    Event {
        object: ObjectRef,
        reason: Reason,
        at: Time,
    },
    /// Gives a pod that is still unbound the condition `PodScheduled=False`, with this reason.
    Unscheduled {
        pod: PodRef,
        reason: &'static str,
        why: Reason,
        at: Time,
    },
    Create(ObjectKind, Value),
    Delete(ObjectRef),
    /// A merge patch of the object.
    Merge(ObjectKind, Arc<str>, Value),
    /// A merge patch of its status subresource.
    MergeStatus(ObjectKind, Arc<str>, Value),
    /// The same, or of the object itself where its CRD has no such subresource.
    MergeAnyStatus(ObjectKind, Arc<str>, Value),
    /// Replaces its whole status.
    ReplaceStatus(ObjectKind, Arc<str>, Value),
    /// A server-side apply of `object`. Then gives it this `status`, unless it has that already.
    Apply {
        kind: ObjectKind,
        name: Arc<str>,
        object: Value,
        status: Value,
    },
}

/// Whether a reason tells of a failure or a rollback, which is worth an event whatever happens next.
pub fn is_alarm(code: ReasonCode) -> bool {
    use ReasonCode::{
        BrokenGang, DependencyFailed, NodeLost, OutcomeUnknown, Preempted, Requeued, ShapeChanged,
        StartTimeout, TimeLimit, WorkloadFailed,
    };
    matches!(
        code,
        Preempted
            | BrokenGang
            | Requeued
            | DependencyFailed
            | StartTimeout
            | ShapeChanged
            | NodeLost
            | WorkloadFailed
            | TimeLimit
            | OutcomeUnknown
    )
}
