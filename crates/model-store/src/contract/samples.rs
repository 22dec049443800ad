//! Valid values to start from, and short ways to commit them.

use std::{sync::Arc, time::Duration};

use sluice_model::{
    Attempt, AttemptToken, Backend, JobId, JobSpec, Member, Node, NumaSet, Phase, PodRef, PodShape,
    Report, Resources, Role, Scope, State, Suspension, Time, WorkloadKey, WorkloadKind,
};
use sluice_proto::internal;
use sluice_queue::term::{
    Account, Assignment, Changes, Error, Holdings, JobWrite, Lease, ObjectKind, Record, StoredJob,
    Survey, Transition,
};

use super::Fixture;
use crate::{Submission, tables::new_status};

pub(crate) const SECOND: Duration = Duration::from_secs(1);

/// A moment in the past, with a part of a second.
pub(crate) const THEN: Time = Time(1_700_000_000_123);

pub(crate) async fn lead(fixture: &dyn Fixture, cluster: &str) -> Arc<dyn Lease> {
    let taking = fixture.store().take_lease(cluster.into(), "first", "");
    taking.await.unwrap()
}

/// Whether a call is still waiting after a while. A slow machine cannot make it say no wrongly.
pub(crate) async fn is_blocked(call: &mut (impl Future + Unpin)) -> bool {
    tokio::time::timeout(SECOND / 5, call).await.is_err()
}

pub(crate) fn cpus(cores: u64) -> Resources {
    Resources::from_iter([("cpu", cores * 1000)])
}

pub(crate) fn node(name: &str) -> Arc<Node> {
    Arc::new(Node {
        name: name.into(),
        pool: "default".into(),
        ready: true,
        allocatable: cpus(1),
        ..Node::default()
    })
}

pub(crate) fn pool(name: &str) -> Survey {
    Survey {
        name: name.into(),
        backend: Backend::Kubernetes,
        largest_node: cpus(1),
    }
}

/// One pod of one core.
pub(crate) fn spec() -> JobSpec {
    let shape = PodShape {
        request: cpus(1),
        ..PodShape::default()
    };
    let role = Role {
        id: shape.role_id(),
        shape: Arc::new(shape),
        count: 1,
    };
    JobSpec {
        roles: vec![role],
        minimum: 1,
        ..JobSpec::default()
    }
}

pub(crate) fn pod(name: &str) -> PodRef {
    PodRef {
        uid: format!("uid-{name}").into(),
        name: name.into(),
    }
}

fn key(name: &str) -> WorkloadKey {
    WorkloadKey {
        kind: WorkloadKind::Pod,
        namespace: "team".into(),
        id: pod(name).uid.as_str().into(),
    }
}

/// That of a bare pod.
pub(crate) fn report(name: &str, phase: Phase) -> Report {
    let spec = spec();
    Report {
        key: key(name),
        object_kind: "Pod".into(),
        name: name.into(),
        labels: Arc::default(),
        created_at: THEN,
        attempt: Attempt::default(),
        attempt_token: None,
        members: vec![Member {
            pod: pod(name),
            role: spec.roles[0].id,
            phase,
            owned: false,
            slurm: None,
        }],
        spec: Arc::new(spec),
        suspension: Suspension::Untouched,
        declared: false,
        awaits_quorum: false,
        blocker: None,
        ending: None,
        exit_code: None,
    }
}

pub(crate) fn submission(name: &str, clusters: &[&str]) -> Submission {
    let part = internal::ManifestPart {
        role: String::new(),
        count: 1,
        json: format!("{{\"for\":\"{name}\"}}"),
    };
    Submission {
        clusters: clusters.iter().map(|&it| it.into()).collect(),
        kind: WorkloadKind::Pod,
        namespace: "team".into(),
        name: name.into(),
        spec: spec(),
        manifest: internal::Manifest {
            parts: vec![part],
            ..Default::default()
        },
        submitter: internal::Identity {
            name: "ada".into(),
            ..Default::default()
        },
        secret: "secret".into(),
    }
}

pub(crate) fn ids(jobs: &[StoredJob]) -> Vec<JobId> {
    let mut ids = Vec::from_iter(jobs.iter().map(|it| it.record.id));
    ids.sort();
    ids
}

pub(crate) async fn read(lease: &dyn Lease, job: JobId) -> StoredJob {
    lease.read_jobs(&[job]).await.unwrap().remove(0)
}

/// That of a submitted job's first attempt.
pub(crate) async fn token(lease: &dyn Lease, job: JobId) -> AttemptToken {
    AttemptToken {
        token: read(lease, job).await.record.key.id,
        attempt: Attempt::FIRST,
    }
}

/// Charges the queue `default` with so many cores.
pub(crate) fn holdings(cores: u64) -> Holdings {
    let account = Account {
        queue: "default".into(),
        namespace: "team".into(),
        submitter: "ada".into(),
        scope: Scope::Everywhere,
    };
    Holdings {
        complete: false,
        rows: vec![(account, "cpu".into(), cores * 1000)],
    }
}

/// Returns the jobs that were refused.
pub(crate) async fn commit(
    lease: &dyn Lease,
    changes: Changes<'_>,
) -> Result<Vec<(JobId, Error)>, Error> {
    let mut transaction = lease.begin().await?;
    let refused = transaction.write(&changes).await?;
    transaction.commit().await?;
    Ok(refused)
}

/// A job with changes that are not yet committed.
#[derive(Clone)]
pub(crate) struct Draft {
    pub(crate) record: Record,
    pub(crate) guard: Option<(State, Attempt)>,
    pub(crate) transitions: Vec<Transition>,
    pub(crate) assignments: Vec<Assignment>,
}

impl Draft {
    /// A bare pod's job, which has no row yet.
    pub(crate) async fn new(lease: &dyn Lease, name: &str) -> Self {
        let record = Record {
            id: lease.new_ids(1).await.unwrap()[0],
            key: key(name),
            kind: ObjectKind::named("Pod"),
            labels: Arc::default(),
            name: name.into(),
            submitted_at: THEN,
            spec: Arc::new(spec()),
            status: new_status(1),
            steps: 0,
            serials: 0,
        };
        let mut draft = Self {
            guard: None,
            ..Self::of(record)
        };
        draft.note_step(None);
        draft
    }

    pub(crate) fn of(record: Record) -> Self {
        Self {
            guard: Some((record.status.state, record.status.attempt)),
            record,
            transitions: Vec::new(),
            assignments: Vec::new(),
        }
    }

    /// Takes each of these steps, and sets the columns that its state calls for.
    pub(crate) fn go(mut self, states: &[State]) -> Self {
        for &to in states {
            let status = &mut self.record.status;
            let from = std::mem::replace(&mut status.state, to);
            (status.reason, status.pool) = (None, Some("default".into()));
            status.assumed_at = (to == State::Assumed).then_some(THEN);
            status.started_at = (to == State::Running).then_some(THEN);
            status.finished_at = to.is_finished().then_some(THEN);
            status.closed = to.is_finished();
            status.admitted_at = status.admitted_at.filter(|_| !to.is_finished());
            self.note_step(Some(from));
        }
        self
    }

    pub(crate) fn assign(mut self, slot: u32, node: &str, pod_name: &str) -> Self {
        self.assignments.push(Assignment {
            serial: self.record.serials,
            slot,
            attempt: self.record.status.attempt,
            role: self.record.spec.roles[0].id,
            node: node.into(),
            numa_nodes: NumaSet(0b10),
            pod: Some(pod(pod_name)),
            slurm: None,
            draining: false,
            preempted_by: None,
            most_grace: None,
            assigned_at: THEN,
            released_at: None,
        });
        self.record.serials += 1;
        self
    }

    pub(crate) fn write(&self) -> JobWrite<'_> {
        JobWrite {
            record: &self.record,
            guard: self.guard,
            row_changed: true,
            spec_changed: true,
            labels_changed: true,
            after_changed: true,
            transitions: &self.transitions,
            assignments: self.assignments.iter().collect(),
        }
    }

    /// Commits it, and returns it ready for more changes.
    pub(crate) async fn save(self, lease: &dyn Lease) -> Self {
        let refused = commit(lease, changes([&self])).await.unwrap();
        assert!(refused.is_empty(), "{refused:?}");
        Self::of(self.record)
    }

    fn note_step(&mut self, from: Option<State>) {
        let (step, status) = (self.record.steps, &self.record.status);
        self.transitions.push(Transition {
            step,
            at: THEN,
            attempt: status.attempt,
            from,
            to: status.state,
            reason: None,
        });
        self.record.steps += 1;
    }
}

pub(crate) fn changes<const N: usize>(drafts: [&Draft; N]) -> Changes<'_> {
    Changes {
        jobs: drafts.map(Draft::write).into(),
        ..Changes::default()
    }
}
