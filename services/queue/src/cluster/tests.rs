mod learning;
mod parking;
mod quota_reservations;
mod reasons;
mod safety;
mod surplus;

use std::{collections::BTreeMap, sync::Arc};

use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use sluice_model::{
    Change, Demand, Ending, InventoryChange, JobId, JobSpec, Order, Phase, Placement, Reason,
    ReasonCode, Report, Start, State, Suspension, Time, Wait, WorkloadKey, WorkloadKind,
};

use super::{Cluster, Proposals};
use crate::job::{
    Job, Timing,
    testing::{member, node, report, role},
};

const WINDOW: usize = 2;
/// Each node holds one pod.
const NODES: [&str; 4] = ["n0", "n1", "n2", "n3"];

fn pool() -> sluice_model::PoolName {
    "default".into()
}

/// A cluster of one pool, with stand-ins for all that surrounds it.
struct Rig {
    cluster: Cluster,
    now: Time,
    workloads: BTreeMap<WorkloadKey, Report>,
    orders: BTreeMap<WorkloadKey, Order>,
    demands: BTreeMap<JobId, Demand>,
    /// The last that the matcher was told of.
    node: Option<Arc<sluice_model::Node>>,
    probations: BTreeMap<super::LaneKey, Option<super::Probation>>,
    serial: i64,
}

impl Rig {
    fn new() -> Self {
        let mut rig = Self {
            cluster: Cluster::new(Timing::default(), WINDOW, Vec::new()),
            now: Time(0),
            workloads: BTreeMap::new(),
            orders: BTreeMap::new(),
            demands: BTreeMap::new(),
            node: None,
            probations: BTreeMap::new(),
            serial: 0,
        };
        rig.restart();
        rig
    }

    /// Begins a new term from nothing but what was committed and what the cluster shows.
    fn restart(&mut self) {
        let stored = self.cluster.jobs.iter().map(|open| {
            let slots = open.job.slots.iter().map(|slot| slot.assignment.clone());
            Job::unreported(open.job.record.clone(), slots.collect())
        });
        self.cluster = Cluster::new(Timing::default(), WINDOW, stored.collect());
        let probations = self
            .probations
            .iter()
            .filter_map(|(kind, it)| Some((*kind, it.clone()?)));
        self.cluster.remember_probations(probations.collect());
        (self.orders, self.demands) = Default::default();
        for name in NODES {
            self.put_node(name, false);
        }
        for report in self.workloads.values() {
            self.cluster.observe(report.clone());
        }
    }

    fn put_node(&mut self, name: &str, cordoned: bool) {
        let node = sluice_model::Node {
            cordoned,
            ..node(name)
        };
        self.cluster
            .change_inventory(InventoryChange::PutNode(Arc::new(node)));
    }

    fn put(&mut self, mut report: Report) {
        if report.key.kind == WorkloadKind::Group {
            let live = report.members.iter().filter(|m| !m.phase.has_ended());
            Arc::make_mut(&mut report.spec).roles[0].count = live.count() as u32;
        }
        self.workloads.insert(report.key.clone(), report.clone());
        self.cluster.observe(report);
    }

    /// Returns how many transitions it wrote.
    fn turn(&mut self) -> usize {
        for report in self.cluster.take_arrivals() {
            self.serial += 1;
            self.cluster.admit(JobId(self.serial), report, self.now);
        }
        self.cluster.settle(self.now);
        let jobs = self.cluster.uncommitted().into_iter();
        let steps = jobs.map(|job| job.journal.transitions.len()).sum();
        for order in self.cluster.committed(self.now).orders {
            self.orders.insert(order.key.clone(), order);
        }
        self.probations
            .extend(self.cluster.take_probation_changes());
        for change in self.cluster.take_changes(&pool()) {
            match change {
                Change::PutJob(demand) => drop(self.demands.insert(demand.id, demand)),
                Change::RemoveJob(id) => drop(self.demands.remove(&id)),
                Change::Inventory(InventoryChange::PutNode(node)) => self.node = Some(node),
                _ => {}
            }
        }
        steps
    }

    fn propose(&self) -> Vec<Start> {
        let held: Vec<_> = self.demands.values().flat_map(|job| &job.held).collect();
        let mut free = NODES.to_vec();
        free.retain(|&name| held.iter().all(|at| at.node.as_str() != name));
        let starts = self.demands.values().filter_map(|job| {
            let (role, count) = *job.wanted.first()?;
            let nodes = free
                .len()
                .checked_sub(count as usize)
                .map(|at| free.split_off(at))?;
            let placements = nodes.into_iter().map(|node| Placement {
                numa_nodes: Default::default(),
                role,
                node: node.into(),
            });
            Some(Start {
                vacates: Vec::new(),
                backfill: false,
                job: job.id,
                attempt: job.attempt,
                placements: placements.collect(),
            })
        });
        starts.collect()
    }

    /// Does up to `binds` of a workload's order, and what Kubernetes would then do to a Job.
    fn obey(&mut self, mut report: Report, binds: usize) {
        if let Some(order) = self.orders.get(&report.key) {
            report.attempt = report.attempt.max(order.attempt);
            for bind in order.bind.iter().take(binds) {
                let pod = report.members.iter_mut().find(|m| m.pod == bind.pod);
                if let Some(pod) = pod.filter(|pod| pod.phase == Phase::Waiting) {
                    pod.phase = Phase::Bound(bind.node.clone());
                }
            }
            report.members.retain(|m| !order.evict.contains(&m.pod));
            if order.suspension != Suspension::Untouched {
                report.suspension = order.suspension;
            }
        }
        if report.suspension == Suspension::Suspended || report.ending.is_some() {
            report.members.clear();
        } else if report.suspension == Suspension::Resumed {
            report.members.retain(|m| !m.phase.has_ended());
            while report.members.len() < report.spec.pods() as usize {
                self.serial += 1;
                report.members.push(sluice_model::Member {
                    owned: true,
                    ..member(&self.serial.to_string(), Phase::Waiting)
                });
            }
        }
        self.put(report);
    }

    fn workload(&self, name: &str) -> Report {
        let mut reports = self.workloads.values();
        reports.find(|it| &*it.name == name).unwrap().clone()
    }

    /// Takes what the stand-in matcher proposes, and returns how many transitions that wrote.
    fn plan(&mut self) -> usize {
        self.undergo(Event::Plan);
        self.turn()
    }

    /// Carries out a workload's orders until its pods are bound.
    fn start(&mut self, name: &str) {
        for _ in 0..2 {
            self.obey(self.workload(name), usize::MAX);
            self.turn();
        }
        assert_eq!(self.job(name).state(), State::Running);
    }

    fn pass(&mut self, seconds: i64) -> usize {
        self.now.0 += seconds * 1000;
        self.turn()
    }

    fn code(&self, name: &str) -> Option<ReasonCode> {
        self.job(name).news().map(|reason| reason.code)
    }

    fn count(&self, state: State) -> usize {
        let jobs = self.cluster.jobs.iter();
        jobs.filter(|open| open.job.state() == state).count()
    }

    fn job(&self, name: &str) -> &Job {
        let mut jobs = self.cluster.jobs.iter().map(|open| &open.job);
        jobs.find(|job| &*job.record.name == name).unwrap()
    }

    fn submit_pod(&mut self, name: &str, edit: impl FnOnce(&mut JobSpec)) {
        let mut report = report(WorkloadKind::Pod, name, 1);
        edit(Arc::make_mut(&mut report.spec));
        self.put(report);
        self.turn();
    }
}

#[test]
fn the_window_shows_the_best_of_each_lane_and_marks_its_edge() {
    let mut rig = Rig::new();
    for name in ["a", "b", "c"] {
        rig.submit_pod(name, |_| {});
    }
    rig.submit_pod("other", |spec| spec.roles = vec![role(2000, 1)]);
    rig.submit_pod("urgent", |spec| spec.priority = 5);
    let shown = rig.demands.values();
    let shown: Vec<_> = shown.map(|job| (job.id.0, job.more_behind)).collect();
    assert_eq!(shown, [(1, true), (4, false), (5, false)]);
    assert_eq!(rig.job("b").state(), State::Pending);
}

#[test]
fn jobs_behind_one_that_can_never_fit_say_so_too() {
    let mut rig = Rig::new();
    for name in ["a", "b", "c"] {
        rig.submit_pod(name, |_| {});
    }
    for code in [
        ReasonCode::Unsatisfiable,
        ReasonCode::Behind,
        ReasonCode::PoolClosed,
    ] {
        let wait = Wait {
            promise: None,
            job: JobId(1),
            reason: Reason::new(code, "figures"),
            estimated_start: None,
            start_by: None,
            is_promised: false,
        };
        rig.cluster.accept(
            &pool(),
            Proposals {
                waits: vec![wait],
                ..Proposals::default()
            },
            rig.now,
        );
        rig.turn();
        assert_eq!(rig.job("c").news().map(|reason| reason.code), Some(code));
    }
}

#[test]
fn a_proposal_for_a_node_that_has_changed_since_is_refused() {
    let mut rig = Rig::new();
    rig.submit_pod("a", |_| {});
    let starts = rig.propose();
    rig.put_node(starts[0].placements[0].node.as_str(), false);
    rig.cluster.accept(
        &pool(),
        Proposals {
            starts,
            ..Proposals::default()
        },
        rig.now,
    );
    assert!(
        rig.cluster.has_changes(&pool()),
        "the matcher must hear of it"
    );
    rig.turn();
    assert_eq!(rig.job("a").state(), State::Dispatched);
}

#[test]
fn a_job_told_to_wait_is_offered_to_its_other_pools_and_moves_if_it_can_never_fit() {
    moves_to_its_other_pool(ReasonCode::Unsatisfiable);
    moves_to_its_other_pool(ReasonCode::PoolClosed);
}

fn moves_to_its_other_pool(told: ReasonCode) {
    let mut rig = Rig::new();
    let other = sluice_model::PoolName::from("other");
    rig.cluster.add_pool(other.clone());
    rig.submit_pod("a", |_| {});
    assert!(rig.cluster.take_changes(&other).is_empty());
    let say = |rig: &mut Rig, pool, code| {
        let wait = Wait {
            promise: None,
            job: JobId(1),
            reason: Reason::new(code, "figures"),
            estimated_start: None,
            start_by: None,
            is_promised: false,
        };
        rig.cluster.accept(
            &pool,
            Proposals {
                waits: vec![wait],
                ..Proposals::default()
            },
            rig.now,
        );
        rig.turn();
        match rig.cluster.take_changes(&other).pop() {
            Some(Change::PutJob(demand)) => demand.spec.may_reserve,
            other => panic!("{other:?}"),
        }
    };
    assert!(!say(&mut rig, pool(), told));
    assert!(say(&mut rig, other.clone(), ReasonCode::Resources));
    assert_eq!(rig.job("a").record.status.pools_tried, [pool(), other]);
}

#[derive(Clone, Debug)]
enum Event {
    Submit(WorkloadKind, u32),
    Plan,
    Obey(Index, usize),
    EndPod(Index, Phase),
    Delete(Index),
    Cordon(usize, bool),
    Wait(i64),
    Restart,
}

fn event() -> impl Strategy<Value = Event> {
    let kind = prop_oneof![Just(WorkloadKind::Suspendable), Just(WorkloadKind::Group)];
    let end = prop_oneof![Just(Phase::Succeeded), Just(Phase::Failed)];
    prop_oneof![
        2 => (kind, 1..4u32).prop_map(|(kind, pods)| Event::Submit(kind, pods)),
        4 => Just(Event::Plan),
        8 => (any::<Index>(), 0..4usize).prop_map(|(which, binds)| Event::Obey(which, binds)),
        2 => (any::<Index>(), end).prop_map(|(which, phase)| Event::EndPod(which, phase)),
        1 => any::<Index>().prop_map(Event::Delete),
        1 => (0..NODES.len(), any::<bool>()).prop_map(|(node, on)| Event::Cordon(node, on)),
        1 => (1..90_000i64).prop_map(Event::Wait),
        1 => Just(Event::Restart),
    ]
}

impl Rig {
    fn pick(&self, which: Index) -> Option<Report> {
        let at = which.index(self.workloads.len().max(1));
        self.workloads.values().nth(at).cloned()
    }

    fn delete(&mut self, mut report: Report) {
        report.ending = Some(Ending::Deleted);
        report.members.clear();
        Arc::make_mut(&mut report.spec).roles[0].count = 0;
        self.workloads.remove(&report.key);
        self.cluster.observe(report);
    }

    fn undergo(&mut self, event: Event) -> Option<()> {
        match event {
            Event::Submit(kind, pods) => {
                self.serial += 1;
                self.put(report(kind, &format!("w{}", self.serial), pods));
            }
            Event::Plan => self.cluster.accept(
                &pool(),
                Proposals {
                    starts: self.propose(),
                    ..Proposals::default()
                },
                self.now,
            ),
            Event::Obey(which, binds) => self.obey(self.pick(which)?, binds),
            Event::EndPod(which, phase) => {
                let mut report = self.pick(which)?;
                let mut members = report.members.iter_mut();
                members.find(|m| matches!(m.phase, Phase::Bound(_)))?.phase = phase;
                self.put(report);
            }
            Event::Delete(which) => self.delete(self.pick(which)?),
            Event::Cordon(node, on) => self.put_node(NODES[node], on),
            Event::Wait(millis) => self.now.0 += millis,
            Event::Restart => {
                while self.turn() > 0 {}
                self.restart();
                assert_eq!(self.turn(), 0, "a restart wrote transitions");
            }
        }
        Some(())
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_history_overbooks_a_node_or_leaks_a_slot(events in prop::collection::vec(event(), 1..80)) {
        let mut rig = Rig::new();
        for event in events {
            rig.undergo(event);
            rig.turn();
            let members = rig.workloads.values().flat_map(|report| &report.members);
            for name in NODES {
                let pods = members.clone().filter(|m| m.phase == Phase::Bound(name.into())).count();
                let held = rig.demands.values().flat_map(|job| &job.held);
                let slots = held.filter(|at| at.node.as_str() == name).count();
                prop_assert!(pods <= slots && slots <= 1, "{name} has {pods} pods in {slots} slots");
            }
        }
        for report in rig.workloads.clone().into_values() {
            rig.delete(report);
        }
        rig.turn();
        prop_assert!(rig.cluster.jobs.len() == 0 && rig.demands.is_empty());
        prop_assert!(NODES.iter().all(|&it| rig.cluster.crowding.jobs_on(&it.into()).count() == 0));
        prop_assert_eq!(rig.cluster.jobs.wake_at(), None);
        prop_assert_eq!(rig.cluster.unconfirmed_binds(), 0);
    }
}

/// A backlog has hundreds of thousands of these.
#[test]
fn an_open_job_stays_small() {
    let size = size_of::<super::jobs::OpenJob>();
    assert!(size <= 1224, "{size} bytes");
}
