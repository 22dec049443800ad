//! How a launch's pods are dealt to Slurm's nodes.
//!
//! Pods get a node each if the partition has enough. Otherwise they are packed. Slurm does that
//! for like pods, but never lets two components of a heterogeneous job share a node, so unlike pods
//! are packed here, and each kind of filled node becomes a component.

use std::cmp::Reverse;

use sluice_proto::internal::PodRequest;

pub(crate) const MIB: u64 = 1 << 20;

/// In Slurm's units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Size {
    pub(crate) gpus: u64,
    pub(crate) cpus: u64,
    pub(crate) mebibytes: u64,
}

impl Size {
    pub(crate) fn of(request: PodRequest) -> Self {
        Self {
            gpus: request.gpus.into(),
            cpus: request.cpu_millis.div_ceil(1000).max(1),
            mebibytes: request.memory_bytes.div_ceil(MIB),
        }
    }

    pub(crate) fn merge(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            gpus: combine(self.gpus, other.gpus),
            cpus: combine(self.cpus, other.cpus),
            mebibytes: combine(self.mebibytes, other.mebibytes),
        }
    }

    fn holds(self, other: Self) -> bool {
        self.merge(other, u64::max) == self
    }
}

/// One component of a Slurm job.
#[derive(Debug, PartialEq)]
pub(crate) enum Component {
    /// That many nodes, each with these pods.
    Nodes { nodes: usize, each: Vec<Size> },
    /// Like pods, on whichever nodes Slurm chooses.
    Tasks { tasks: usize, size: Size },
}

#[derive(Debug, PartialEq)]
pub(crate) struct Layout {
    pub(crate) components: Vec<Component>,
    /// The pod that each task runs.
    pub(crate) ranks: Vec<usize>,
}

/// `None` if unlike pods do not fit, for which Slurm would wait for ever.
pub(crate) fn lay_out(pods: &[Size], nodes: &[Size]) -> Option<Layout> {
    if let Some(filled) = fill(pods, nodes, 1) {
        return Some(group(pods, filled));
    }
    let size = *pods.first()?;
    let component = match pods.len() {
        1 => Component::Nodes {
            nodes: 1,
            each: vec![size],
        },
        tasks if pods.iter().all(|pod| *pod == size) => Component::Tasks { tasks, size },
        _ => return Some(group(pods, fill(pods, nodes, usize::MAX)?)),
    };
    Some(Layout {
        components: vec![component],
        ranks: (0..pods.len()).collect(),
    })
}

/// The pods on each node used: the largest pod first, onto the smallest node with room.
fn fill(pods: &[Size], nodes: &[Size], most_on_a_node: usize) -> Option<Vec<Vec<usize>>> {
    let mut nodes: Vec<(Size, Vec<usize>)> = nodes.iter().map(|&n| (n, Vec::new())).collect();
    nodes.sort();
    let mut pods: Vec<_> = pods.iter().copied().enumerate().collect();
    pods.sort_by_key(|&(_, size)| Reverse(size));
    for (pod, size) in pods {
        let mut open = nodes
            .iter_mut()
            .filter(|node| node.1.len() < most_on_a_node);
        let (free, placed) = open.find(|(free, _)| free.holds(size))?;
        *free = free.merge(size, u64::saturating_sub);
        placed.push(pod);
    }
    let used = nodes.into_iter().map(|(_, placed)| placed);
    Some(used.filter(|placed| !placed.is_empty()).collect())
}

fn group(pods: &[Size], mut filled: Vec<Vec<usize>>) -> Layout {
    filled.sort();
    let mut kinds: Vec<(Vec<Size>, usize, Vec<usize>)> = Vec::new();
    for placed in filled {
        let each: Vec<_> = placed.iter().map(|&pod| pods[pod]).collect();
        match kinds.iter_mut().find(|(kind, ..)| *kind == each) {
            Some((_, nodes, ranks)) => {
                *nodes += 1;
                ranks.extend(placed);
            }
            None => kinds.push((each, 1, placed)),
        }
    }
    let ranks = kinds.iter().flat_map(|(.., ranks)| ranks.clone()).collect();
    let component = |(each, nodes, _)| Component::Nodes { nodes, each };
    Layout {
        components: kinds.into_iter().map(component).collect(),
        ranks,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn cpus(cpus: u64) -> Size {
        Size {
            cpus,
            ..Size::default()
        }
    }

    #[test]
    fn pods_get_a_node_each_and_like_ones_share_a_component() {
        let layout = lay_out(&[cpus(1), cpus(2), cpus(1)], &[cpus(4); 4]).unwrap();
        let nodes = |nodes, size| Component::Nodes {
            nodes,
            each: vec![cpus(size)],
        };
        assert_eq!(layout.components, [nodes(2, 1), nodes(1, 2)]);
        assert_eq!(layout.ranks, [0, 2, 1]);
    }

    #[test]
    fn only_nodes_that_can_hold_a_pod_count_as_enough() {
        let layout = lay_out(&[cpus(2); 2], &[cpus(1), cpus(1), cpus(4)]).unwrap();
        let size = cpus(2);
        assert_eq!(layout.components, [Component::Tasks { tasks: 2, size }]);
        assert_eq!(lay_out(&[cpus(2), cpus(3)], &[cpus(1), cpus(4)]), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn each_task_runs_one_pod_in_room_of_its_size(sizes in prop::collection::vec(1..=2u64, 1..9)) {
            let pods: Vec<_> = sizes.into_iter().map(cpus).collect();
            let layout = lay_out(&pods, &[cpus(4); 4]).unwrap();
            let (mut tasks, mut used) = (Vec::new(), 0);
            for component in layout.components {
                match component {
                    Component::Tasks { tasks: count, size } => tasks.extend(vec![size; count]),
                    Component::Nodes { nodes, each } => {
                        prop_assert!(each.iter().map(|size| size.cpus).sum::<u64>() <= 4);
                        used += nodes;
                        tasks.extend(each.repeat(nodes));
                    }
                }
            }
            prop_assert!(used <= 4);
            prop_assert_eq!(tasks, layout.ranks.iter().map(|&pod| pods[pod]).collect::<Vec<_>>());
            let mut ranks = layout.ranks;
            ranks.sort_unstable();
            prop_assert_eq!(ranks, (0..pods.len()).collect::<Vec<_>>());
        }
    }
}
