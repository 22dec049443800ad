//! Finding the earliest booked end at which a request fits.
//!
//! The search goes through the ends in order and recounts only the nodes where something ended.
//! It tries a whole match only when those counts say that one might be found.

use rustc_hash::FxHashMap;
use sluice_model::Time;

use super::search::{Context, Scope, Search, Taking};
use crate::graph::{Horizon, ResourceId, Set, VertexId, When, Window};

pub(super) fn earliest(context: Context<'_>) -> Option<(Window, Vec<Taking>)> {
    let mut tally = Tally::new(context);
    let mut ends = context.graph.ends().peekable();
    let mut changed = Vec::new();
    if let Some(tally) = &tally {
        changed.extend(context.candidates(tally.entry, Horizon::Now));
    }
    while let Some(&(start, _)) = ends.peek() {
        let end = Time(start.0.saturating_add(context.request.duration));
        let window = Window { start, end };
        while let Some((_, vertex)) = ends.next_if(|&(end, _)| end == start) {
            changed.push(vertex);
        }
        if let Some(tally) = &mut tally {
            tally.recount(&changed, window);
        }
        changed.clear();
        if tally
            .as_ref()
            .is_some_and(|tally| tally.units < tally.needed)
        {
            continue;
        }
        let mut search = Search::new(context, When::During(window));
        if let Some(tally) = &tally {
            search.restrict(tally.entry, &tally.vertices);
        }
        if let Some(takings) = search.find() {
            return Some((window, takings));
        }
        // Since some nodes were counted, the window may have slid onto a reservation there.
        if let Some(tally) = &mut tally {
            tally.recount(&Vec::from_iter(tally.counts.keys().copied()), window);
        }
    }
    None
}

/// What the nodes that give an entry its count must have in common.
#[derive(Clone, Copy)]
enum Grouping {
    Nothing,
    /// The entry is in a slot.
    Parent,
    Ancestor(ResourceId),
}

/// An upper bound on how many times the first entry that lies within nodes could be met.
struct Tally<'a> {
    context: Context<'a>,
    search: Search<'a>,
    entry: usize,
    grouping: Grouping,
    needed: u64,
    units: u64,
    /// By node. None is zero.
    counts: FxHashMap<VertexId, u64>,
    /// Everything at or beneath those nodes.
    vertices: Set,
    sums: FxHashMap<Option<VertexId>, u128>,
}

impl<'a> Tally<'a> {
    fn new(context: Context<'a>) -> Option<Self> {
        let Context {
            layout, request, ..
        } = context;
        let is_local = |kind| !layout.kinds[&kind].is_outside_nodes;
        let entry = (0..request.entries.len()).find(|&at| match request.entries[at].kind {
            Some(kind) => is_local(kind),
            None => {
                let mut any = false;
                request.contents(at, &mut |kind| {
                    any |= kind != layout.node_kind && is_local(kind)
                });
                any
            }
        })?;
        let parent = |&at: &usize| request.entries[at].parent;
        let above = std::iter::successors(parent(&entry), parent);
        let needed = above
            .map(|at| request.entries[at].instances)
            .fold(1, u64::saturating_mul);
        let (grouping, needed) = match parent(&entry).map(|at| request.entries[at].kind) {
            Some(None) => (Grouping::Parent, needed),
            Some(Some(kind)) if layout.kinds[&kind].groups_nodes() => {
                (Grouping::Ancestor(kind), needed)
            }
            _ => (Grouping::Nothing, 1),
        };
        Some(Self {
            context,
            search: Search::new(context, When::Eventually),
            entry,
            grouping,
            needed,
            units: 0,
            counts: FxHashMap::default(),
            vertices: Set::default(),
            sums: FxHashMap::default(),
        })
    }

    fn recount(&mut self, vertices: &[VertexId], window: Window) {
        let layout = self.context.layout;
        self.search.when = When::During(window);
        let mut last = None;
        for node in vertices
            .iter()
            .filter_map(|&vertex| layout.sites[vertex].node)
        {
            if last.replace(node) == Some(node) {
                continue;
            }
            let count = self
                .search
                .measure(self.entry, Scope::Within(node), self.needed);
            let old = match count {
                0 => self.counts.remove(&node),
                _ => self.counts.insert(node, count),
            };
            if old.unwrap_or(0) != count {
                layout
                    .subtree(node)
                    .for_each(|part| self.vertices.set(part, count > 0));
                self.regroup(node, old.unwrap_or(0), count);
            }
        }
    }

    fn regroup(&mut self, node: VertexId, old: u64, new: u64) {
        let Context {
            graph,
            layout,
            request,
            ..
        } = self.context;
        let (group, most) = match self.grouping {
            Grouping::Nothing => (None, 1),
            Grouping::Parent => (graph.parent(node), u32::MAX),
            Grouping::Ancestor(kind) => (
                graph
                    .ancestors(node)
                    .find(|&above| layout.sites[above].kind == kind),
                1,
            ),
        };
        let each = u128::from(request.entries[self.entry].count.min);
        let units = |sum: u128| (sum / each).min(most.into()) as u64;
        let sum = self.sums.entry(group).or_default();
        self.units -= units(*sum);
        *sum = *sum + u128::from(new) - u128::from(old);
        self.units += units(*sum);
    }
}
