//! What a job is told decides nothing.

use std::{collections::BTreeSet, time::Duration};

use proptest::{strategy::ValueTree, test_runner::TestRunner};
use sluice_model::{Lifetime, Preemption, Progress, Victim};

use super::*;
use crate::job::{Cause, Dependency, Overrides, Status};

/// Each of these but the first gives a job a cause.
#[derive(Clone, Debug)]
enum Happening {
    Ordinary(Event),
    SubmitIncomplete,
    /// One that comes after the job that is picked.
    SubmitDependent(WorkloadKind, Index),
    Tell(Index, &'static str, ReasonCode),
    Silence,
    Preempt(Index),
    Cancel(Index),
    Limit(Index),
}

fn happening() -> impl Strategy<Value = Happening> {
    use ReasonCode::{OverLimit, Resources, Unsatisfiable};
    let kind = prop_oneof![Just(WorkloadKind::Suspendable), Just(WorkloadKind::Group)];
    let pool = prop::sample::select(&["default", "other"][..]);
    let code = prop::sample::select(&[Resources, Unsatisfiable, OverLimit][..]);
    let which = any::<Index>;
    prop_oneof![
        30 => event().prop_map(Happening::Ordinary),
        1 => Just(Happening::SubmitIncomplete),
        1 => (kind, which()).prop_map(|(kind, it)| Happening::SubmitDependent(kind, it)),
        4 => (which(), pool, code).prop_map(|(it, pool, code)| Happening::Tell(it, pool, code)),
        1 => Just(Happening::Silence),
        2 => which().prop_map(Happening::Preempt),
        1 => which().prop_map(Happening::Cancel),
        1 => which().prop_map(Happening::Limit),
    ]
}

impl Rig {
    fn ids(&self) -> Vec<JobId> {
        let mut ids = Vec::from_iter(self.cluster.jobs.iter().map(|it| it.job.record.id));
        ids.sort_unstable();
        ids
    }

    fn pick_job(&self, which: Index) -> Option<JobId> {
        let ids = self.ids();
        ids.get(which.index(ids.len().max(1))).copied()
    }

    fn experience(&mut self, happening: Happening) -> Option<()> {
        self.serial += 1;
        let name = format!("w{}", self.serial);
        let (mut proposals, mut overrides) = (Proposals::default(), Overrides::default());
        match happening {
            Happening::Ordinary(Event::Restart) => self.restart(),
            Happening::Ordinary(event) => self.undergo(event)?,
            Happening::SubmitIncomplete => {
                let mut report = report(WorkloadKind::Group, &name, 2);
                report.members.pop();
                self.put(report);
            }
            Happening::SubmitDependent(kind, which) => {
                let (on, mut report) = (self.pick_job(which)?, report(kind, &name, 1));
                Arc::make_mut(&mut report.spec).after = vec!["first".into()];
                self.put(report);
                self.turn();
                let id = self.job(&name).record.id;
                let answer = [("first".into(), Dependency { on, outcome: None })].into();
                (self.cluster).set_dependencies(
                    &[id].into(),
                    [(id, answer)].into(),
                    &BTreeMap::new(),
                );
            }
            Happening::Tell(which, pool, code) => {
                proposals.waits.push(Wait {
                    job: self.pick_job(which)?,
                    reason: Reason::new(code, "so a matcher says"),
                    estimated_start: None,
                    start_by: None,
                    is_promised: false,
                    promise: None,
                });
                self.cluster.accept(&pool.into(), proposals, self.now);
            }
            Happening::Silence => self.cluster.explain_silence(&pool()),
            Happening::Preempt(which) => {
                let preemptor = self.demands.values().find(|it| !it.wanted.is_empty())?;
                let victim = &self.cluster.jobs.job(self.pick_job(which)?)?.record;
                proposals.preemptions.push(Preemption {
                    job: preemptor.id,
                    attempt: preemptor.attempt,
                    victims: vec![Victim {
                        job: victim.id,
                        attempt: victim.status.attempt,
                        slots: Vec::new(),
                    }],
                    most_grace: None,
                    hurried: Vec::new(),
                });
                self.cluster.accept(&pool(), proposals, self.now);
            }
            Happening::Cancel(which) => {
                overrides.cancelled = true;
                self.cluster.set_overrides(self.pick_job(which)?, overrides);
            }
            Happening::Limit(which) => {
                overrides.time_limit = Some(Duration::ZERO);
                self.cluster.set_overrides(self.pick_job(which)?, overrides);
            }
        }
        Some(())
    }

    /// Tells every job something else, or nothing.
    fn mislead(&mut self, step: usize) {
        for id in self.ids() {
            let pick = (step + id.0 as usize) % (2 * ReasonCode::ALL.len());
            let reason = ReasonCode::ALL
                .get(pick)
                .map(|&code| Reason::new(code, "nonsense"));
            self.cluster.jobs.edit(id).unwrap().record.status.reason = reason;
        }
    }

    /// All that is decided of each job, but for what it is told.
    fn decisions(&self) -> Vec<(Status, Lifetime, Progress, Vec<Option<Demand>>)> {
        let decided = |id| {
            let open = self.cluster.jobs.get(id).unwrap();
            let (record, pools) = (&open.job.record, self.cluster.pools());
            let status = Status {
                reason: None,
                ..record.status.clone()
            };
            let demands = pools.map(|pool| open.demands.get(pool).cloned());
            (
                status,
                record.spec.lifetime,
                open.job.progress(),
                demands.collect(),
            )
        };
        self.ids().into_iter().map(decided).collect()
    }
}

#[test]
fn jobs_that_are_told_nonsense_get_the_same_states_demands_and_orders() {
    let (mut runner, mut causes) = (TestRunner::deterministic(), BTreeSet::new());
    for _ in 0..40 {
        let history = prop::collection::vec(happening(), 120).new_tree(&mut runner);
        let [mut told, mut misled] = [Rig::new(), Rig::new()];
        for (step, happening) in history.unwrap().current().into_iter().enumerate() {
            misled.mislead(step);
            // Misleading a job has it settled, so the other is settled too.
            told.cluster.jobs.unsettle_where(|_| true);
            for rig in [&mut told, &mut misled] {
                rig.cluster.add_pool("other".into());
                rig.experience(happening.clone());
                rig.turn();
            }
            let decisions = told.decisions();
            assert_eq!(decisions, misled.decisions(), "after {happening:?}");
            assert_eq!(told.orders, misled.orders, "after {happening:?}");
            causes.extend(
                decisions
                    .iter()
                    .filter_map(|it| it.0.cause.map(Cause::as_str)),
            );
        }
    }
    assert_eq!(
        causes.len(),
        10,
        "the histories must reach every cause: {causes:?}"
    );
}
