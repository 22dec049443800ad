//! Builders for tests, each starting from something valid.

use std::sync::Arc;

use sluice_model::{
    Attempt, JobSpec, Member, Node, Phase, PodRef, PodShape, Report, Resources, Role, Suspension,
    Time, WorkloadKey, WorkloadKind,
};

pub(crate) fn node(name: &str) -> Node {
    Node {
        name: name.into(),
        pool: "default".into(),
        ready: true,
        allocatable: Resources::from_iter([("cpu", 1000)]),
        ..Node::default()
    }
}

pub(crate) fn role(millicores: u64, count: u32) -> Role {
    let shape = PodShape {
        request: Resources::from_iter([("cpu", millicores)]),
        ..PodShape::default()
    };
    Role {
        id: shape.role_id(),
        shape: Arc::new(shape),
        count,
    }
}

/// A pod of one core.
pub(crate) fn member(name: &str, phase: Phase) -> Member {
    Member {
        pod: PodRef {
            uid: name.into(),
            name: name.into(),
        },
        role: role(1000, 0).id,
        phase,
        owned: false,
        slurm: None,
    }
}

/// A gang of one-core pods. A Job is parked and has none yet; the others have all of theirs.
pub(crate) fn report(kind: WorkloadKind, name: &str, pods: u32) -> Report {
    let is_job = kind == WorkloadKind::Suspendable;
    let members = (0..pods).filter(|_| !is_job);
    Report {
        awaits_quorum: Default::default(),
        object_kind: kind.as_str().into(),
        labels: Default::default(),
        exit_code: None,
        attempt_token: None,
        key: WorkloadKey {
            kind,
            namespace: "team".into(),
            id: name.into(),
        },
        name: name.into(),
        created_at: Time(0),
        attempt: Attempt::default(),
        spec: Arc::new(JobSpec {
            roles: vec![role(1000, pods)],
            minimum: pods,
            ..JobSpec::default()
        }),
        members: (members.map(|i| member(&format!("{name}-{i}"), Phase::Waiting))).collect(),
        suspension: if is_job {
            Suspension::Suspended
        } else {
            Suspension::Untouched
        },
        declared: false,
        blocker: None,
        ending: None,
    }
}
