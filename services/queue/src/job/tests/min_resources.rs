use super::*;

impl Case {
    /// A PodGroup of one, with a `minResources` of two cores and no pod yet, that has been admitted.
    fn admitted() -> Self {
        let mut case = Self::waiting(Group, 1);
        case.report.declared = true;
        case.spec().min_resources = [("cpu", 2000)].into_iter().collect();
        case.delete("w-0");
        case.job.dispatch(case.now);
        assert!(!case.job.progress().admitted);
        assert!(case.propose(0..0));
        case
    }

    fn charged(&mut self) -> u64 {
        let charges = self.with_world(|job, world| job.charges(None, world));
        charges.iter().map(|charge| charge.amount.get("cpu")).sum()
    }
}

#[test]
fn min_resources_are_charged_before_their_pods_exist_and_only_once_when_they_do() {
    let mut case = Case::admitted();
    assert_eq!(
        case.status(),
        (State::New, Some(ReasonCode::MembersMissing))
    );
    assert!(case.job.progress().admitted && case.charged() == 2000);
    case.set("driver", Phase::Waiting);
    case.job.dispatch(case.now);
    assert!(case.propose(0..1));
    case.set("driver", on(0));
    assert_eq!((case.job.state(), case.charged()), (State::Running, 2000));
    case.set("driver", Phase::Succeeded);
    assert_eq!((case.job.state(), case.charged()), (State::Succeeded, 0));
}

#[test]
fn min_resources_whose_pods_never_come_are_given_back() {
    let mut case = Case::admitted();
    case.wait();
    assert_eq!((case.job.state(), case.charged()), (State::Pending, 0));
    assert!(!case.job.is_in_line() && !case.job.progress().admitted);
}
