use std::{fmt::Debug, sync::Arc, time::Duration};

use prost::Message;
use sluice_model::*;

use crate::{Invalid, internal};

fn survives<W, M>(value: &M)
where
    W: Message + Default + for<'a> From<&'a M>,
    M: TryFrom<W, Error = Invalid> + PartialEq + Debug,
{
    let bytes = W::from(value).encode_to_vec();
    let message = W::decode(bytes.as_slice()).expect("decodes");
    assert_eq!(M::try_from(message).as_ref(), Ok(value));
}

/// As `survives`, and so does whatever is accepted of its mutations.
fn survives_fuzzing<W, M>(value: &M)
where
    W: Message + Default + Clone + Debug + for<'a> From<&'a M> + 'static,
    M: TryFrom<W, Error = Invalid> + PartialEq + Debug,
{
    survives::<W, M>(value);
    sluice_fuzz::messages(&[W::from(value)], |message| {
        M::try_from(message).inspect(survives::<W, M>).is_ok()
    });
}

fn labels() -> Labels {
    Labels::from([("app".into(), "a".into()), ("empty".into(), String::new())])
}

fn selector() -> LabelSelector {
    use Operator::*;
    let operators = [In, NotIn, Exists, DoesNotExist, GreaterThan, LessThan];
    let test = |operator| Requirement {
        operator,
        ..Requirement::equals("key", "1")
    };
    LabelSelector(operators.map(test).into())
}

/// No field has its default, and absent stands beside empty wherever they differ in meaning.
fn shape() -> Arc<PodShape> {
    let term = NodeSelectorTerm {
        labels: selector(),
        name: vec![Requirement::equals("metadata.name", "n1")],
    };
    let pods = |selector, namespace_selector| PodAffinityTerm {
        selector,
        namespaces: vec!["team".into()],
        namespace_selector,
        topology_key: "zone".into(),
    };
    let port = |protocol, address: Option<&str>| HostPort {
        port: u16::MAX,
        protocol,
        address: address.map(Into::into),
    };
    let spread = Spread {
        topology_key: "rack".into(),
        max_skew: 2,
        min_domains: 3,
        selector: Some(selector()),
        honor_node_affinity: true,
        honor_taints: true,
    };
    Arc::new(PodShape {
        numa: Default::default(),
        request: Resources::from_iter([("cpu", 1500), ("memory", u64::MAX)]),
        labels: labels(),
        node_affinity: vec![NodeSelector(vec![term.clone()])],
        volume_affinity: vec![NodeSelector::default()],
        preferred_nodes: vec![PreferredNodes { weight: 7, term }],
        preferred_pods: vec![sluice_model::PreferredPods {
            weight: -40,
            term: pods(Some(selector()), None),
        }],
        preferred_spread: vec![spread.clone()],
        tolerations: vec![
            Toleration::default(),
            Toleration {
                key: Some("gpu".into()),
                value: Some(String::new()),
                effect: Some(TaintEffect::NoExecute),
            },
        ],
        host_ports: vec![
            port(Protocol::Tcp, None),
            port(Protocol::Udp, Some("10.0.0.1")),
            port(Protocol::Sctp, None),
        ],
        affinity: vec![pods(Some(LabelSelector::default()), None)],
        anti_affinity: vec![pods(None, Some(selector()))],
        spread: vec![spread],
    })
}

fn spec(lifetime: Lifetime) -> Arc<JobSpec> {
    Arc::new(JobSpec {
        suggested_nodes: Default::default(),
        placeholders: Default::default(),
        trace: sluice_model::Trace::parse(
            "00-0af7651916cd43dd8448eb211c80319c-00ad6b7169203331-01",
        ),
        min_resources: Resources::from_iter([("cpu", 2000)]),
        start_timeout: Some(Duration::from_secs(9)),
        preemption: PreemptionPolicy {
            protected_for: Duration::from_secs(5),
            victims: Some(Vec::new()),
            ..PreemptionPolicy::default()
        },
        hold: true,
        after: vec!["prepare".into()],
        submitter: "a-user".into(),
        pools: vec!["slurm".into()],
        queue: "research".into(),
        queue_is_implied: true,
        is_gang: true,
        service: Some(sluice_model::ServiceId(u64::MAX)),
        similarity_keys: vec![sluice_model::SimilarityKey {
            id: sluice_model::Fingerprint(u64::MAX),
            label: "nightly".into(),
        }],
        quota_charge: Some(Box::new(sluice_model::QuotaCharge {
            requests: Resources::from_iter([("pods", 3)]),
            limits: Resources::from_iter([("cpu", 6000)]),
        })),
        priority: -5,
        roles: vec![Role {
            id: RoleId(u64::MAX),
            shape: shape(),
            count: 4,
        }],
        minimum: 3,
        lifetime,
        grace: Duration::from_millis(1500),
        may_reserve: true,
        topology: Topology {
            required: vec!["zone".into()],
            preferred: vec!["rack".into()],
        },
    })
}

fn key(kind: WorkloadKind) -> WorkloadKey {
    WorkloadKey {
        kind,
        namespace: "team".into(),
        id: "uid".into(),
    }
}

fn pod() -> PodRef {
    PodRef {
        uid: "uid-0".into(),
        name: "train-0".into(),
    }
}

fn report(ending: Option<Ending>) -> Report {
    let phases = [
        Phase::Waiting,
        Phase::Pinned("n1".into()),
        Phase::Bound("n2".into()),
        Phase::Terminating("n3".into()),
        Phase::Succeeded,
        Phase::Failed,
        Phase::Rejected,
    ];
    let member = |phase| Member {
        slurm: Some(Box::new(SlurmProgress {
            id: Some(SlurmId(7)),
            node: Some("n1".into()),
            reason: None,
        })),
        pod: pod(),
        role: RoleId(9),
        phase,
        owned: true,
    };
    Report {
        awaits_quorum: Default::default(),
        object_kind: "Job".into(),
        labels: Arc::new([("a".into(), "b".into())].into()),
        exit_code: Some(3),
        attempt_token: Some(sluice_model::AttemptToken {
            token: "t".into(),
            attempt: Attempt(2),
        }),
        declared: true,
        key: key(WorkloadKind::Suspendable),
        name: "train".into(),
        created_at: Time(17),
        attempt: Attempt(2),
        spec: spec(Lifetime::Open),
        members: phases.map(member).into(),
        suspension: Suspension::Suspended,
        blocker: Some(Reason::new(ReasonCode::Held, "held")),
        ending,
    }
}

#[test]
fn specs_survive_the_wire() {
    let limits = [Duration::ZERO, Duration::from_secs(90)].map(Lifetime::Limited);
    for lifetime in [[Lifetime::Open, Lifetime::Permanent], limits].concat() {
        survives::<internal::JobSpec, JobSpec>(&spec(lifetime));
    }
}

#[test]
fn reports_orders_and_notices_survive_the_wire_and_fuzzing() {
    let failed = Ending::Failed(Reason::new(ReasonCode::TimeLimit, "late"));
    for ending in [Ending::Succeeded, failed, Ending::Deleted, Ending::Vanished] {
        survives::<internal::Report, _>(&report(Some(ending)));
    }
    survives_fuzzing::<internal::Report, _>(&report(None));
    for run in [
        Suspension::Suspended,
        Suspension::Resumed,
        Suspension::Untouched,
    ] {
        survives_fuzzing::<internal::Order, _>(&Order {
            trace: Some(sluice_model::Trace {
                trace_id: 1,
                span_id: 2,
            }),
            disruption: Some(Disruption {
                pods: Vec::new(),
                reason: Reason::new(ReasonCode::Preempted, "by job 2"),
                grace: Some(Duration::ZERO),
                most_grace: Some(Duration::from_mins(5)),
            }),
            launches: vec![Launch {
                name: "sluice-1-1-a".into(),
                pods: [(
                    3,
                    PodRef {
                        uid: "u".into(),
                        name: "p".into(),
                    },
                )]
                .into(),
                limit: Some(Duration::from_secs(60)),
                priority: -3,
                job: JobId(9),
                slurm_id: Some(SlurmId(7)),
            }],
            key: key(WorkloadKind::Group),
            attempt: Attempt(3),
            suspension: run,
            bind: vec![Binding {
                numa_nodes: Default::default(),
                slot: Default::default(),
                pod: pod(),
                node: "n1".into(),
            }],
            evict: vec![pod()],
            expire: true,
        });
    }
    for &code in ReasonCode::ALL {
        survives::<internal::Notice, _>(&Notice {
            key: key(WorkloadKind::Pod),
            reason: Reason::new(code, "why"),
        });
    }
}

#[test]
fn inventory_survives_the_wire_and_fuzzing() {
    let taint = |effect| Taint {
        key: "gpu".into(),
        value: "a100".into(),
        effect,
    };
    let node = Node {
        numa_nodes: Default::default(),
        pool: "slurm".into(),
        backend: Backend::Slurm,
        name: "n1".into(),
        labels: labels(),
        allocatable: Resources::from_iter([("cpu", 8000)]),
        taints: [TaintEffect::NoSchedule, TaintEffect::PreferNoSchedule]
            .map(taint)
            .into(),
        cordoned: true,
        avoided: true,
        ready: true,
    };
    let unmanaged_pod = UnmanagedPod {
        numa_nodes: Default::default(),
        placeholder: Default::default(),
        queue: Some("research".into()),
        uid: "uid".into(),
        namespace: "team".into(),
        node: "n1".into(),
        shape: shape(),
        terminating: true,
    };
    for change in [
        InventoryChange::PutNode(node.into()),
        InventoryChange::RemoveNode("n1".into()),
        InventoryChange::PutUnmanagedPod(unmanaged_pod),
        InventoryChange::RemoveUnmanagedPod("uid".into()),
        InventoryChange::PutNamespace("team".into(), labels()),
        InventoryChange::RemoveNamespace("team".into()),
        InventoryChange::PutHeadroom(
            "team".into(),
            vec![sluice_model::Headroom {
                quota: "small".into(),
                key: "pods".into(),
                hard: 10,
                left: 3,
            }],
        ),
    ] {
        survives_fuzzing::<internal::Change, _>(&Change::Inventory(change));
    }
}

#[test]
fn planning_survives_the_wire_and_fuzzing() {
    let placements = vec![Placement {
        numa_nodes: Default::default(),
        role: RoleId(9),
        node: "n1".into(),
    }];
    for time in [None, Some(Time(0)), Some(Time::NEVER)] {
        survives_fuzzing::<internal::Change, _>(&Change::PutJob(Demand {
            admitted: true,
            leaving: Vec::new(),
            id: JobId(1),
            attempt: Attempt(2),
            namespace: "team".into(),
            submitted_at: Time(3),
            spec: spec(Lifetime::Permanent),
            held: placements.clone(),
            started_at: time,
            wanted: vec![(RoleId(9), 4)],
            minimum: 5,
            more_behind: true,
            displaced: true,
            retry: Some(Box::new(sluice_model::Retry {
                avoid: vec!["n1".into()],
                movable: placements.clone(),
            })),
        }));
        survives_fuzzing::<internal::Wait, _>(&Wait {
            promise: Some(sluice_model::Promise {
                nodes: vec!["n1".into()],
                until: Some(Time(7)),
            }),
            job: JobId(1),
            reason: Reason::new(ReasonCode::Behind, "why"),
            estimated_start: time,
            start_by: time,
            is_promised: true,
        });
    }
    survives::<internal::Change, _>(&Change::RemoveJob(JobId(1)));
    let key = sluice_model::Fingerprint(u64::MAX);
    survives::<internal::Change, _>(&Change::RemoveRunHistory("team".into(), key));
    survives_fuzzing::<internal::Change, _>(&Change::PutRunHistory(Arc::new(
        sluice_model::RunHistory {
            namespace: "team".into(),
            key,
            updated_at: Time(3),
            runs: vec![sluice_model::PastRun {
                ran: Duration::from_millis(1500),
                is_complete: true,
                shape: 7,
                limit: Some(Duration::from_secs(60)),
            }],
        },
    )));
    survives_fuzzing::<internal::Start, _>(&Start {
        backfill: true,
        job: JobId(1),
        attempt: Attempt(2),
        vacates: placements.clone(),
        placements,
    });
}

#[test]
fn an_error_gives_the_path_to_its_field() {
    let mut message = internal::Report::from(&report(None));
    let role = &mut message.spec.as_mut().expect("a spec").roles[0];
    role.shape.as_mut().expect("a shape").host_ports[1].port = 70_000;
    let error = Report::try_from(message).expect_err("refused");
    assert_eq!(
        error.to_string(),
        "spec.roles[0].shape.host_ports[1].port: is above 65535"
    );
}

#[test]
fn an_unknown_constraint_is_refused_rather_than_ignored() {
    let message = internal::Requirement {
        operator: 99,
        ..Default::default()
    };
    let error = Requirement::try_from(message).expect_err("refused");
    assert!(error.to_string().starts_with("operator: 99 "), "{error}");
}

#[test]
fn a_reason_keeps_its_figures_and_must_have_a_known_code() {
    let reason = Reason::new(ReasonCode::Quota, "needs 2 cpu");
    let reason = reason.with(sluice_model::Measure::Needed, "cpu", 2000);
    let mut message = crate::v1::Reason::from(&reason);
    assert_eq!(Reason::try_from(message.clone()).expect("read"), reason);
    message.code = "Eclipse".into();
    let error = Reason::try_from(message).expect_err("refused");
    assert_eq!(error.to_string(), r#"code: "Eclipse" is unknown"#);
}

#[test]
fn a_token_is_not_shown() {
    let request = internal::ReviewRequest {
        token: "hunter2".into(),
        ..Default::default()
    };
    assert!(!format!("{request:?}").contains("hunter2"));
}

#[test]
fn tenants_survive_the_wire_and_fuzzing() {
    let scope = Scope::Labelled {
        key: "gpu".into(),
        value: "h100".into(),
    };
    let quota = Quota {
        guaranteed: [("cpu".into(), 0)].into(),
        limit: [("cpu".into(), 8000)].into(),
    };
    survives_fuzzing::<internal::QueueSpec, _>(&QueueSpec {
        fault: None,
        implicit: false,
        name: "physics".into(),
        parent: Some("science".into()),
        weight: 2,
        quotas: [(Scope::Everywhere, quota.clone()), (scope, quota)].into(),
        namespaces: Some(["team".into()].into()),
        default_duration: Some(Duration::from_secs(60)),
        max_duration: Some(Duration::from_secs(90)),
        paused: true,
    });
    survives_fuzzing::<internal::NodeHold, _>(&NodeReservation {
        name: "repairs".into(),
        nodes: shape().node_affinity[0].clone(),
        start: Time(1),
        end: Time(2),
        queue: Some("physics".into()),
    });
    survives_fuzzing::<internal::Budget, _>(&Budget {
        namespace: "team".into(),
        name: "web".into(),
        selector: selector(),
        allowed: 1,
    });
}
