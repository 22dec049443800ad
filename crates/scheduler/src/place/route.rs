//! The orders in which nodes are tried.

use std::ops::ControlFlow;

use crate::{
    Policy,
    fleet::Fleet,
    graph::{Filter, Set, VertexId},
};

/// The order in which nodes of one tier are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    Lowest,
    Highest,
    Fullest,
    Emptiest,
    /// Emptiest first, and one pod to a node before any gets a second.
    Dealt,
}

impl Order {
    /// Where a domain with so much room, and a vertex of it, comes. The least goes first.
    pub(super) fn rank(self, room: u64, vertex: VertexId) -> u64 {
        match self {
            Self::Lowest => vertex as u64,
            Self::Highest => !(vertex as u64),
            Self::Fullest => room,
            Self::Emptiest | Self::Dealt => !room,
        }
    }
}

impl From<Policy> for Order {
    fn from(policy: Policy) -> Self {
        match policy {
            Policy::First | Policy::LoNode | Policy::Low => Self::Lowest,
            Policy::HiNode | Policy::High => Self::Highest,
            Policy::Pack => Self::Fullest,
            Policy::Spread => Self::Dealt,
        }
    }
}

/// Room to use up before any other is looked at.
#[derive(Clone, Copy, Default)]
pub(super) struct RoomFirst<'r> {
    pub(super) nodes: Option<&'r Set>,
    /// Only room that is free already, and stays so.
    pub(super) free_already: bool,
}

/// Where one attempt may look, and in what order. After its stages it looks everywhere.
#[derive(Clone, Copy)]
pub(super) struct Route<'r> {
    pub(super) order: Order,
    pub(super) domain: Option<&'r Set>,
    pub(super) barred: Option<&'r Set>,
    /// Nodes to leave until the others are full. Each set is within the one before, and is left
    /// until later still.
    pub(super) last: &'r [Set],
    pub(super) stages: &'r [RoomFirst<'r>],
    /// Tried first among nodes that the pod likes equally.
    pub(super) tried_first: Option<&'r Set>,
}

impl<'r> Route<'r> {
    /// The same route, but only through `domain`, if there is one.
    pub(super) fn within(self, domain: Option<&'r Set>) -> Self {
        let domain = domain.or(self.domain);
        Self { domain, ..self }
    }

    pub(super) fn new(order: Order) -> Self {
        Self {
            order,
            domain: None,
            barred: None,
            last: &[],
            stages: &[],
            tried_first: None,
        }
    }

    pub(super) fn leaves_until_last(&self, node: VertexId) -> bool {
        self.last.first().is_some_and(|last| last.contains(node))
    }

    /// Visits each of `nodes` once, `tried_first` first, until told to stop.
    pub(super) fn walk(
        &self,
        fleet: &Fleet,
        nodes: &Filter<'_>,
        is_gang: bool,
        visit: &mut Visit<'_>,
    ) -> ControlFlow<()> {
        if let Some(tried_first) = self.tried_first {
            walk(
                fleet,
                &nodes.fork().and([tried_first]),
                self.order,
                is_gang,
                visit,
            )?;
        }
        let others = nodes.fork().without(self.tried_first);
        walk(fleet, &others, self.order, is_gang, visit)
    }
}

type Visit<'v> = dyn FnMut(VertexId) -> ControlFlow<()> + 'v;

/// Visits each of `nodes` once, until told to stop. With `keep_close`, nodes of one band come
/// rack by rack and zone by zone.
fn walk(
    fleet: &Fleet,
    nodes: &Filter<'_>,
    order: Order,
    keep_close: bool,
    visit: &mut Visit<'_>,
) -> ControlFlow<()> {
    match order {
        Order::Lowest => nodes.fork().into_iter().try_for_each(visit),
        Order::Highest => {
            let last = nodes.last_before(VertexId::MAX);
            std::iter::successors(last, |&node| nodes.last_before(node)).try_for_each(visit)
        }
        Order::Fullest => fleet.bands().rev().try_for_each(|band| {
            let nodes = nodes.fork().and([band]);
            if keep_close {
                let mut seen = Set::default();
                (nodes.fork().into_iter())
                    .try_for_each(|node| walk_near(fleet, &nodes, (node, None), &mut seen, visit))
            } else {
                nodes.into_iter().try_for_each(&mut *visit)
            }
        }),
        Order::Emptiest | Order::Dealt => fleet.bands().try_for_each(|band| {
            let nodes = nodes.fork().and([band]);
            let turn = if order == Order::Dealt { fleet.turn } else { 0 };
            [turn..VertexId::MAX, 0..turn]
                .into_iter()
                .try_for_each(|range| {
                    let next = |&node: &VertexId| nodes.first(node + 1..range.end);
                    std::iter::successors(nodes.first(range.clone()), next)
                        .try_for_each(&mut *visit)
                })
        }),
    }
}

/// Visits the rest of `node`'s groups that lie inside `bound`, nearest first.
fn walk_near(
    fleet: &Fleet,
    nodes: &Filter<'_>,
    (node, bound): (VertexId, Option<&Set>),
    seen: &mut Set,
    visit: &mut Visit<'_>,
) -> ControlFlow<()> {
    if seen.contains(node) {
        return ControlFlow::Continue(());
    }
    visit(node)?;
    seen.set(node, true);
    let is_inside = |near: &&Set| bound.is_none_or(|bound| !std::ptr::eq(*near, bound));
    for near in fleet.neighbourhoods(node).take_while(is_inside) {
        for other in nodes.fork().and([near]) {
            walk_near(fleet, nodes, (other, Some(near)), seen, visit)?;
        }
    }
    ControlFlow::Continue(())
}
