//! `flux::Cluster` gives the model's answer to every step.

mod model;
mod random;

use proptest::{collection::vec, prelude::*, sample::select};
use sluice_scheduler::{
    Policy,
    flux::{Cluster, Constraint, Jobspec, Outcome},
};

use self::{
    model::Model,
    random::{FLAT, Graph, Job, NAMING_NODES, WITH_SOCKETS, graph, job, node_name},
};

#[derive(Clone, Debug)]
enum Step {
    Allocate(Job),
    Reserve(Job),
    Satisfiable(Job),
    /// A job's id is the position of its step.
    Cancel(u64),
    Down(usize),
    Up(usize),
}

fn steps(forms: &'static [&'static str]) -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        4 => job(forms).prop_map(Step::Allocate),
        9 => job(forms).prop_map(Step::Reserve),
        1 => job(forms).prop_map(Step::Satisfiable),
        4 => (0..16_u64).prop_map(Step::Cancel),
        1 => (0..4_usize).prop_map(Step::Down),
        1 => (0..4_usize).prop_map(Step::Up),
    ];
    vec(step, 1..32)
}

fn ordered_policy() -> impl Strategy<Value = Policy> {
    select(vec![Policy::LoNode, Policy::HiNode])
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn racks_of_nodes_agree(graph in graph(0), policy in ordered_policy(), steps in steps(FLAT)) {
        compare(&graph, policy, &steps);
    }

    #[test]
    fn sockets_agree(graph in graph(2), policy in ordered_policy(), steps in steps(WITH_SOCKETS)) {
        compare(&graph, policy, &steps);
    }

    #[test]
    fn first_takes_a_valid_place_at_the_earliest_time(graph in graph(0), steps in steps(NAMING_NODES)) {
        compare(&graph, Policy::First, &steps);
    }
}

fn compare(graph: &Graph, policy: Policy, steps: &[Step]) {
    let vertices = graph.vertices();
    let nodes = vertices
        .iter()
        .filter(|vertex| vertex.kind == "node")
        .count();
    let mut cluster = Cluster::new(vertices.clone(), policy).unwrap();
    let mut model = Model::new(vertices, policy == Policy::HiNode);
    for (step, id) in steps.iter().zip(0..) {
        match step {
            Step::Allocate(Job(job)) => {
                let ours = cluster.allocate(id, job).unwrap();
                follow(&mut model, policy, (id, job), false, &ours);
            }
            Step::Reserve(Job(job)) => {
                let ours = cluster.reserve(id, job).unwrap();
                follow(&mut model, policy, (id, job), true, &ours);
            }
            Step::Satisfiable(Job(job)) => {
                assert_eq!(
                    cluster.satisfiable(job),
                    Ok(model.satisfiable(job)),
                    "step {id}"
                );
            }
            Step::Cancel(job) => assert_eq!(cluster.cancel(*job).is_ok(), model.cancel(*job)),
            Step::Down(node) => {
                cluster.down(&node_name(node % nodes)).unwrap();
                model.down.insert(node_name(node % nodes));
            }
            Step::Up(node) => {
                cluster.up(&node_name(node % nodes)).unwrap();
                model.down.remove(&node_name(node % nodes));
            }
        }
    }
}

/// Checks the cluster's answer, and books the same in the model.
fn follow(
    model: &mut Model,
    policy: Policy,
    (id, job): (u64, &Jobspec),
    may_wait: bool,
    ours: &Outcome,
) {
    let (mut expected, mut booking) = model.find(job, may_wait);
    // `first` may take any nodes, so the model is told which, once the time is seen to be right.
    if let (Policy::First, Outcome::Allocated(taken) | Outcome::Reserved(taken)) = (policy, ours) {
        let (Outcome::Allocated(earliest) | Outcome::Reserved(earliest)) = &expected else {
            panic!("step {id}: {ours:?}, not {expected:?}");
        };
        assert_eq!(taken.at, earliest.at, "step {id}");
        let chosen = Constraint::Hostlist(taken.nodes.iter().map(ToString::to_string).collect());
        let both = job.constraint.iter().cloned().chain([chosen]).collect();
        let constraint = Some(Constraint::And(both));
        (expected, booking) = model.find(
            &Jobspec {
                constraint,
                ..job.clone()
            },
            may_wait,
        );
    }
    assert_eq!(ours, &expected, "step {id}");
    model.book(id, booking);
}
