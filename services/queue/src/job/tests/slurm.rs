use super::*;

impl Case {
    /// A Job whose two pods are bound to Slurm, which has not heard of them yet.
    fn launched() -> Self {
        let mut case = Self::assumed(WorkloadKind::Suspendable, 2);
        case.backend = Backend::Slurm;
        case.spec().pools = vec!["default".into()];
        for node in ["n0", "n1"] {
            case.change_node(node, |node| node.backend = Backend::Slurm);
        }
        case.report.suspension = Suspension::Resumed;
        (0..2).for_each(|i| case.set(&format!("w-{i}"), Phase::Waiting));
        (0..2).for_each(|i| case.set(&format!("w-{i}"), on(i)));
        case
    }

    fn slurm_says(&mut self, node: Option<&str>, code: Option<ReasonCode>) {
        for member in &mut self.report.members {
            member.slurm = Some(Box::new(SlurmProgress {
                id: Some(SlurmId(7)),
                node: node.map(Into::into),
                reason: code.map(|code| Reason::new(code, "so Slurm says")),
            }));
        }
        self.settle();
    }

    fn launches(&self) -> Vec<(usize, Option<SlurmId>)> {
        let launches = self.job.order(&Timing::default()).launches.into_iter();
        launches
            .map(|launch| (launch.pods.len(), launch.slurm_id))
            .collect()
    }
}

#[test]
fn a_gang_on_slurm_is_one_launch_and_runs_only_when_slurm_starts_it() {
    let mut case = Case::launched();
    assert_eq!(case.launches(), [(2, None)]);
    case.slurm_says(None, Some(ReasonCode::SlurmPending));
    assert_eq!(case.launches(), [(2, Some(SlurmId(7)))]);
    assert_eq!(
        case.status(),
        (State::Assumed, Some(ReasonCode::SlurmPending))
    );
    assert_eq!(case.with_world(|job, world| job.wake_at(world)), None);
    case.slurm_says(Some("real"), None);
    assert_eq!(case.status(), (State::Running, None));

    // Slurm runs it on while its virtual node is gone.
    let nodes = std::mem::take(&mut case.nodes);
    for _ in 0..2 {
        case.settle();
        case.now = case.now + Timing::default().lost_node_grace;
    }
    assert_eq!(case.launches(), [(2, Some(SlurmId(7)))]);
    case.nodes = nodes;

    (0..2).for_each(|i| case.set(&format!("w-{i}"), Phase::Failed));
    case.set("x-0", Phase::Waiting);
    assert!(case.launches().is_empty());
    case.set("x-1", Phase::Waiting);
    assert_eq!(case.launches(), [(2, None)]);
}

#[test]
fn a_gang_that_loses_a_pod_while_in_slurms_queue_goes_back() {
    let mut case = Case::launched();
    case.delete("w-0");
    assert_eq!(case.job.state(), State::Pending);
    assert!(case.launches().is_empty());
}

#[test]
fn a_group_whose_binds_are_seen_only_after_it_timed_out_is_launched_all_the_same() {
    let mut case = Case::waiting(Group, 2);
    case.backend = Backend::Slurm;
    case.spec().pools = vec!["default".into()];
    for node in ["n0", "n1"] {
        case.change_node(node, |node| node.backend = Backend::Slurm);
    }
    case.settle();
    case.job.dispatch(case.now);
    assert!(case.propose(0..2));
    assert_eq!(case.launches(), [(2, None)]);
    case.now = case.now + Timing::default().assume_timeout;
    case.settle();
    assert_eq!(
        case.status(),
        (State::Pending, Some(ReasonCode::StartTimeout))
    );
    assert!(case.launches().is_empty());

    (0..2).for_each(|i| case.set(&format!("w-{i}"), on(i)));
    assert!(case.job.record.is_placed());
    assert_eq!(case.launches(), [(2, None)]);
}

#[test]
fn a_party_to_a_joint_reservation_is_kept_off_slurm() {
    let mut case = Case::waiting(Group, 2);
    (case.backend, case.report.awaits_quorum) = (Backend::Slurm, true);
    case.spec().pools = vec!["default".into()];
    case.settle();
    assert_eq!(case.status(), (State::New, Some(ReasonCode::Unsupported)));
}
