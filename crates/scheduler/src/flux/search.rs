//! Matching a request against the graph at one time.
//!
//! It first takes every minimum, and only then lets ranges grow, outermost first, so that a
//! greedy range never starves the rest of its own job.

use rustc_hash::FxHashMap;

use super::{
    layout::{Layout, ROOT},
    request::{Entry, Request},
};
use crate::{
    Policy,
    graph::{Filter, Graph, Horizon, ResourceId, Set, VertexId, When},
};

/// How many orders of a jobspec's top-level resources are tried before giving up.
const ORDERS: usize = 4;

/// Where an entry's vertices may come from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Scope {
    /// The vertex, or anything beneath it.
    Within(VertexId),
    Beneath(VertexId),
    ChildrenOf(VertexId),
}

/// How far one entry has got under one parent.
#[derive(Clone, Copy, Debug)]
struct Progress {
    entry: usize,
    scope: Scope,
    got: u64,
    /// `pack` and `spread` go through the vertices twice: those in use, and those not.
    is_second_lap: bool,
    next: VertexId,
}

impl Progress {
    fn new(entry: usize, scope: Scope) -> Self {
        Self {
            entry,
            scope,
            got: 0,
            is_second_lap: false,
            next: 0,
        }
    }
}

pub(super) type Taking = (VertexId, ResourceId, u64);

/// What a match has taken so far, in a form that can be undone.
#[derive(Default)]
struct Draft {
    log: Vec<Taking>,
    taken: FxHashMap<(VertexId, ResourceId), u64>,
    /// The entries whose count may yet grow.
    ranges: Vec<Progress>,
}

impl Draft {
    fn take(&mut self, vertex: VertexId, resource: ResourceId, amount: u64) {
        self.log.push((vertex, resource, amount));
        *self.taken.entry((vertex, resource)).or_default() += amount;
    }

    fn mark(&self) -> (usize, usize) {
        (self.log.len(), self.ranges.len())
    }

    fn undo(&mut self, (log, ranges): (usize, usize)) {
        self.ranges.truncate(ranges);
        for (vertex, resource, amount) in self.log.drain(log..) {
            (self.taken.entry((vertex, resource))).and_modify(|taken| *taken -= amount);
        }
    }
}

/// What every search for one request shares.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) graph: &'a Graph,
    pub(super) layout: &'a Layout,
    pub(super) request: &'a Request,
    pub(super) policy: Policy,
    pub(super) down: Option<&'a Set>,
}

impl<'a> Context<'a> {
    /// The vertices that might give one instance of an entry; for a slot, its possible parents.
    pub(super) fn candidates(self, at: usize, horizon: Horizon) -> Filter<'a> {
        let (entry, kinds) = (&self.request.entries[at], &self.layout.kinds);
        let mut sets = smallvec::SmallVec::<[&Set; 4]>::new();
        let mut is_whole = false;
        match entry.kind {
            Some(kind) => {
                sets.push(&kinds[&kind].sources);
                is_whole =
                    entry.is_exclusive && (kind == self.layout.node_kind || !entry.with.is_empty());
            }
            None => self
                .request
                .contents(at, &mut |kind| sets.push(&kinds[&kind].parents)),
        }
        Filter::of(sets[0])
            .and(sets[1..].iter().copied())
            .and(self.graph.with_room(&entry.need, horizon))
            .without(self.request.barred.as_deref())
            .without(self.down)
            .without((is_whole && horizon == Horizon::Now).then(|| self.graph.in_use()))
    }
}

pub(super) struct Search<'a> {
    context: Context<'a>,
    /// May change only within one horizon.
    pub(super) when: When,
    /// By entry.
    candidates: Vec<Filter<'a>>,
    draft: Draft,
}

impl<'a> Search<'a> {
    pub(super) fn new(context: Context<'a>, when: When) -> Self {
        let entries = 0..context.request.entries.len();
        Self {
            context,
            when,
            candidates: entries
                .map(|at| context.candidates(at, when.horizon()))
                .collect(),
            draft: Draft::default(),
        }
    }

    pub(super) fn restrict(&mut self, entry: usize, vertices: &'a Set) {
        self.candidates[entry] = self.candidates[entry].clone().and([vertices]);
    }

    /// Takes the request's minimum, if it can.
    pub(super) fn fits(&mut self) -> bool {
        let mut top = self.context.request.top.clone();
        for _ in 0..top.len().min(ORDERS) {
            let failed = top
                .iter()
                .position(|&entry| !self.take_minimum(entry, Scope::Within(ROOT)));
            let Some(failed) = failed else { return true };
            self.draft.undo((0, 0));
            if failed == 0 {
                break;
            }
            top[..=failed].rotate_right(1);
        }
        false
    }

    /// The minimum, and as much more as the ranges permit.
    pub(super) fn find(mut self) -> Option<Vec<Taking>> {
        if !self.fits() {
            return None;
        }
        let mut grown = 0;
        while let Some(&range) = self.draft.ranges.get(grown) {
            let count = &self.entry(range.entry).count;
            let available = self.trial(range, count.largest(u64::MAX));
            self.gather(range, count.largest(available));
            grown += 1;
        }
        Some(self.draft.log)
    }

    /// How many of an entry, up to its minimum times `times`, `scope` could give.
    pub(super) fn measure(&mut self, entry: usize, scope: Scope, times: u64) -> u64 {
        let most = self.entry(entry).count.min.saturating_mul(times);
        self.trial(Progress::new(entry, scope), most).min(most)
    }

    fn entry(&self, at: usize) -> &'a Entry {
        &self.context.request.entries[at]
    }

    fn trial(&mut self, progress: Progress, target: u64) -> u64 {
        let mark = self.draft.mark();
        let got = self.gather(progress, target).got;
        self.draft.undo(mark);
        got
    }

    /// On failure, the caller undoes what was taken.
    fn take_minimum(&mut self, entry: usize, scope: Scope) -> bool {
        let (count, start) = (&self.entry(entry).count, Progress::new(entry, scope));
        let place = (count.max > count.min).then_some(self.draft.ranges.len());
        self.draft.ranges.extend(place.map(|_| start));
        let progress = self.gather(start, count.min);
        if let Some(place) = place {
            self.draft.ranges[place] = progress;
        }
        progress.got >= count.min
    }

    /// Takes the minimum of all that is in an entry, or nothing.
    fn take_contents(&mut self, entry: &Entry, scope: Scope) -> bool {
        let mark = self.draft.mark();
        let fits = entry
            .with
            .iter()
            .all(|&inner| self.take_minimum(inner, scope));
        if !fits {
            self.draft.undo(mark);
        }
        fits
    }

    fn gather(&mut self, mut progress: Progress, target: u64) -> Progress {
        let entry = self.entry(progress.entry);
        while progress.got < target
            && let Some(vertex) = self.next(&mut progress)
        {
            let site = &self.context.layout.sites[vertex];
            let (got, has_more) = match entry.kind {
                None => {
                    let fits = self.take_contents(entry, Scope::ChildrenOf(vertex));
                    (fits.into(), fits)
                }
                Some(kind) if kind == site.kind => (
                    if self.take_vertex(entry, vertex) {
                        site.size
                    } else {
                        0
                    },
                    false,
                ),
                Some(kind) => self.take_pooled(entry, vertex, kind, target - progress.got),
            };
            progress.got = progress.got.saturating_add(got);
            progress.next = vertex + usize::from(!has_more);
        }
        progress
    }

    fn next(&self, progress: &mut Progress) -> Option<VertexId> {
        let Context {
            graph,
            layout,
            policy,
            ..
        } = self.context;
        let (Scope::Within(top) | Scope::Beneath(top) | Scope::ChildrenOf(top)) = progress.scope;
        let (all, subtree) = (&self.candidates[progress.entry], &layout.sites[top].subtree);
        let first = |candidates: &Filter<'_>| {
            let ranges = &subtree[subtree.partition_point(|range| range.end <= progress.next)..];
            ranges.iter().find_map(|range| {
                let first = candidates.first(range.start.max(progress.next)..range.end);
                let mut found =
                    std::iter::successors(first, |at| candidates.first(at + 1..range.end));
                found.find(|&vertex| self.is_in_scope(progress, vertex))
            })
        };
        let wants_used = match policy {
            Policy::Pack => !progress.is_second_lap,
            Policy::Spread => progress.is_second_lap,
            _ => return first(all),
        };
        let found = match wants_used {
            true => first(&all.fork().and([graph.in_use()])),
            false => first(&all.fork().without(Some(graph.in_use()))),
        };
        if found.is_some() || progress.is_second_lap {
            return found;
        }
        (progress.is_second_lap, progress.next) = (true, 0);
        self.next(progress)
    }

    fn is_in_scope(&self, progress: &Progress, vertex: VertexId) -> bool {
        let Context { graph, layout, .. } = self.context;
        if self.context.request.bars(&layout.sites[vertex]) {
            return false;
        }
        let kind = self.entry(progress.entry).kind;
        // Otherwise it is a pool's or a slot's parent.
        let is_itself = kind == Some(layout.sites[vertex].kind);
        let end = match progress.scope {
            Scope::ChildrenOf(top) if is_itself => return graph.parent(vertex) == Some(top),
            Scope::ChildrenOf(top) => return vertex == top,
            Scope::Beneath(top) if vertex == top => return !is_itself,
            Scope::Beneath(top) => Some(top),
            Scope::Within(top) => graph.parent(top),
        };
        // Of vertices of one type inside each other, only the outermost counts.
        kind.filter(|kind| layout.kinds[kind].nests)
            .is_none_or(|kind| {
                let mut between = graph
                    .ancestors(vertex)
                    .take_while(|&above| Some(above) != end);
                between.all(|above| layout.sites[above].kind != kind)
            })
    }

    fn free(&self, vertex: VertexId, resource: ResourceId) -> u64 {
        let taken = self.draft.taken.get(&(vertex, resource));
        let free = self.context.graph.free(vertex, resource, self.when);
        free - taken.copied().unwrap_or(0)
    }

    fn take_vertex(&mut self, entry: &Entry, vertex: VertexId) -> bool {
        let Context {
            graph,
            layout,
            down,
            ..
        } = self.context;
        if !entry.is_exclusive {
            return self.free(vertex, layout.sites[vertex].kind) > 0
                && self.take_contents(entry, Scope::Beneath(vertex));
        }
        // The constraint filters only the nodes that the request counts, not all that it holds.
        // A part that is down, such as one disk, does not take its whole out of service.
        let is_idle = |part: VertexId| {
            let is_node = layout.sites[part].kind == layout.node_kind;
            !(is_node && down.is_some_and(|down| down.contains(part)))
                && (graph.capacity(part)).all(|(resource, all)| self.free(part, resource) == all)
        };
        let mark = self.draft.mark();
        if !(layout.subtree(vertex).all(is_idle)
            && self.take_contents(entry, Scope::Beneath(vertex)))
        {
            return false;
        }
        self.draft.undo(mark);
        for part in layout.subtree(vertex) {
            for (resource, all) in graph.capacity(part) {
                self.draft.take(part, resource, all);
            }
        }
        true
    }

    /// Takes whole leaves. Returns how many units, and whether the pool has more.
    fn take_pooled(
        &mut self,
        entry: &Entry,
        vertex: VertexId,
        kind: ResourceId,
        wanted: u64,
    ) -> (u64, bool) {
        let grains = &self.context.layout.sites[vertex].grains;
        let grain = grains.iter().find(|grain| grain.0 == kind);
        let Some(&(_, grain)) = grain.filter(|_| entry.with.is_empty()) else {
            return (0, false);
        };
        let free = self.free(vertex, kind);
        if !entry.is_exclusive || free == 0 {
            return (free, false);
        }
        let amount = wanted.min(free).next_multiple_of(grain);
        self.draft.take(vertex, kind, amount);
        (amount, amount < free)
    }
}
