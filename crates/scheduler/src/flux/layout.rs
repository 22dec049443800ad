//! Checks a list of vertices and lays it out in a [`Graph`].
//!
//! Vertices are numbered in the policy's order: those above nodes first, then each node followed
//! by what is in it. Leaves of one type and size become a counted pool on their parent.

use std::ops::Range;

use rustc_hash::FxHashMap;
use sluice_model::NodeName;
use smallvec::SmallVec;

use super::{Error, MAX_COUNT, MAX_DEPTH, Vertex};
use crate::graph::{Amounts, Graph, ResourceId, Set, VertexId};

#[derive(Debug)]
pub(super) struct Site {
    pub(super) kind: ResourceId,
    pub(super) size: u64,
    /// The node at or above it.
    pub(super) node: Option<VertexId>,
    /// Present for a node.
    pub(super) name: Option<NodeName>,
    /// It and all beneath it, in rising order.
    pub(super) subtree: SmallVec<[Range<VertexId>; 1]>,
    /// The size of one leaf of each of its pools.
    pub(super) grains: Amounts,
}

/// Where the vertices of one type are.
#[derive(Debug, Default)]
pub(super) struct Kind {
    /// Each is of this type, or has a pool of it.
    pub(super) sources: Set,
    /// Each has a child of this type, pooled or not.
    pub(super) parents: Set,
    pub(super) largest: u64,
    /// One contains another.
    pub(super) nests: bool,
    /// One is neither a node nor in a node.
    pub(super) is_outside_nodes: bool,
    is_within_nodes: bool,
}

impl Kind {
    /// Whether each node is in at most one vertex of this type, and has none in it.
    pub(super) fn groups_nodes(&self) -> bool {
        !self.nests && !self.is_within_nodes
    }
}

#[derive(Debug)]
pub(super) struct Layout {
    pub(super) sites: Vec<Site>,
    pub(super) kinds: FxHashMap<ResourceId, Kind>,
    pub(super) node_kind: ResourceId,
    pub(super) nodes: FxHashMap<NodeName, VertexId>,
    pub(super) properties: FxHashMap<String, Vec<VertexId>>,
    /// Everything at or beneath a vertex that is down and is no node, so that nothing brings it up.
    pub(super) broken: Set,
}

pub(super) const ROOT: VertexId = 0;

/// A vertex as given, without its strings.
#[derive(Clone, Copy)]
struct Given {
    parent: Option<usize>,
    kind: ResourceId,
    id: i64,
    size: u64,
    down: bool,
    name_end: usize,
}

struct Tree {
    given: Vec<Given>,
    /// Every name, end to end.
    names: String,
    properties: FxHashMap<usize, Vec<String>>,
    /// Every vertex, grouped by parent, with the root first and siblings in the policy's order.
    by_parent: Vec<usize>,
    /// Where each vertex's children begin in `by_parent`.
    first_child: Vec<usize>,
}

/// A vertex that is not pooled.
struct Kept {
    index: usize,
    /// What it is sorted by: its depth if it is outside nodes, or else its node's place.
    order: (bool, usize, i128),
    pools: SmallVec<[(ResourceId, u64, u64); 3]>,
}

impl Tree {
    fn name(&self, index: usize) -> &str {
        let start = index.checked_sub(1).map_or(0, |at| self.given[at].name_end);
        &self.names[start..self.given[index].name_end]
    }

    fn error(&self, index: usize, problem: impl Into<String>) -> Error {
        Error::Vertex {
            index,
            name: self.name(index).into(),
            problem: problem.into(),
        }
    }

    fn children(&self, index: usize) -> &[usize] {
        &self.by_parent[self.first_child[index]..self.first_child[index + 1]]
    }

    fn read(vertices: impl Iterator<Item = Vertex>, graph: &mut Graph, sign: i128) -> Self {
        let (mut given, mut names, mut properties) =
            (Vec::new(), String::new(), FxHashMap::default());
        for (index, vertex) in vertices.enumerate() {
            names.push_str(&vertex.name);
            given.push(Given {
                parent: vertex.parent,
                kind: graph.resource(&vertex.kind),
                id: vertex.id,
                size: vertex.size,
                down: vertex.down,
                name_end: names.len(),
            });
            if !vertex.properties.is_empty() {
                properties.insert(index, vertex.properties);
            }
        }
        let mut by_parent = Vec::from_iter(0..given.len());
        by_parent.sort_by_key(|&at| (given[at].parent, sign * i128::from(given[at].id)));
        let mut position = 0;
        let first_child = (0..=given.len()).map(|parent| {
            while by_parent
                .get(position)
                .is_some_and(|&at| given[at].parent < Some(parent))
            {
                position += 1;
            }
            position
        });
        Self {
            first_child: first_child.collect(),
            given,
            names,
            properties,
            by_parent,
        }
    }

    /// Returns the root.
    fn check(&self) -> Result<usize, Error> {
        for (index, vertex) in self.given.iter().enumerate() {
            if vertex
                .parent
                .is_some_and(|parent| parent >= self.given.len())
            {
                return Err(self.error(index, "its parent is not in the graph"));
            }
            if !(1..=MAX_COUNT).contains(&vertex.size) {
                return Err(self.error(index, format!("its size must be from 1 to {MAX_COUNT}")));
            }
        }
        let roots = &self.by_parent[..self.first_child[0]];
        if let [_, second, ..] = *roots {
            return Err(self.error(second, "it has no parent, and a graph has only one root"));
        }
        let mut reached = Set::default();
        let mut level = roots.to_vec();
        for _ in 0..MAX_DEPTH {
            reached.extend(level.iter().copied());
            level = level
                .iter()
                .flat_map(|&at| self.children(at))
                .copied()
                .collect();
        }
        if let Some(&deep) = level.first() {
            return Err(self.error(deep, format!("it is more than {MAX_DEPTH} levels deep")));
        }
        if let Some(lost) = (0..self.given.len()).find(|&at| !reached.contains(at)) {
            let above = std::iter::successors(Some(lost), |&at| self.given[at].parent);
            let on_cycle = above.take(self.given.len() + 1).last().unwrap_or(lost);
            return Err(self.error(on_cycle, "it contains itself: the edges form a cycle"));
        }
        roots.first().copied().ok_or(Error::EmptyGraph)
    }

    /// The types whose vertices under `index` are all leaves of one size that are up, with that
    /// size and their total.
    fn pools(&self, index: usize, node: ResourceId) -> FxHashMap<ResourceId, Option<(u64, u64)>> {
        let mut pools = FxHashMap::default();
        for &child in self.children(index) {
            let Given {
                kind, size, down, ..
            } = self.given[child];
            let is_plain = !down
                && self.children(child).is_empty()
                && kind != node
                && kind != self.given[index].kind;
            let pool = pools.entry(kind).or_insert(Some((size, 0u64)));
            *pool = (pool.filter(|&(grain, _)| is_plain && grain == size))
                .and_then(|(grain, total)| Some((grain, total.checked_add(size)?)));
        }
        pools
    }

    /// The vertices that are not pooled, in the order of search. Parents come before children.
    fn keep(&self, root: usize, node: ResourceId, sign: i128) -> Result<Vec<Kept>, Error> {
        let mut kept = Vec::new();
        let mut stack = vec![(root, (false, 0, 0))];
        while let Some((index, (in_node, depth, node_id))) = stack.pop() {
            let Given { kind, id, .. } = self.given[index];
            let order = match (in_node, kind == node) {
                (true, true) => return Err(self.error(index, "a node may not be inside a node")),
                (true, false) => (true, 0, node_id),
                (false, true) => (true, 0, sign * i128::from(id)),
                (false, false) => (false, depth + 1, sign * i128::from(id)),
            };
            let pools = self.pools(index, node);
            let children = self.children(index).iter().rev();
            let inner = children.filter(|&&child| pools[&self.given[child].kind].is_none());
            stack.extend(inner.map(|&child| (child, order)));
            let pools = pools
                .into_iter()
                .filter_map(|(kind, pool)| Some((kind, pool?.0, pool?.1)));
            let pools = pools.collect();
            kept.push(Kept {
                index,
                order,
                pools,
            });
        }
        kept.sort_by_key(|kept| kept.order);
        Ok(kept)
    }
}

impl Layout {
    /// Adds what starts down to `down`.
    pub(super) fn new(
        vertices: impl Iterator<Item = Vertex>,
        highest_first: bool,
        graph: &mut Graph,
        down: &mut Set,
    ) -> Result<Self, Error> {
        let sign = if highest_first { -1 } else { 1 };
        let mut layout = Self {
            sites: Vec::new(),
            kinds: FxHashMap::default(),
            node_kind: graph.resource("node"),
            nodes: FxHashMap::default(),
            properties: FxHashMap::default(),
            broken: Set::default(),
        };
        let mut tree = Tree::read(vertices, graph, sign);
        let mut numbers = FxHashMap::default();
        for kept in tree.keep(tree.check()?, layout.node_kind, sign)? {
            let given = tree.given[kept.index];
            let vertex = graph.add(
                given
                    .parent
                    .and_then(|parent| numbers.get(&parent).copied()),
            );
            numbers.insert(kept.index, vertex);
            layout.add(vertex, given, &kept, graph);
            let placeholders = |set: &Set| graph.parent(vertex).is_some_and(|it| set.contains(it));
            if given.down || placeholders(down) {
                down.set(vertex, true);
            }
            if (given.down && given.kind != layout.node_kind) || placeholders(&layout.broken) {
                layout.broken.set(vertex, true);
            }
            if given.kind == layout.node_kind {
                let name = NodeName::from(tree.name(kept.index));
                layout.sites[vertex].name = Some(name.clone());
                if layout.nodes.insert(name, vertex).is_some() {
                    return Err(tree.error(kept.index, "another node has the same name"));
                }
                for property in tree.properties.remove(&kept.index).unwrap_or_default() {
                    layout.properties.entry(property).or_default().push(vertex);
                }
            }
        }
        Ok(layout)
    }

    fn add(
        &mut self,
        vertex: VertexId,
        Given { kind, size, .. }: Given,
        kept: &Kept,
        graph: &mut Graph,
    ) {
        let parent = graph.parent(vertex);
        let node = (kind == self.node_kind).then_some(vertex);
        let node = node.or_else(|| self.sites[parent?].node);
        self.sites.push(Site {
            kind,
            size,
            node,
            name: None,
            subtree: SmallVec::from_buf([Range {
                start: vertex,
                end: vertex + 1,
            }]),
            grains: kept
                .pools
                .iter()
                .map(|&(kind, grain, _)| (kind, grain))
                .collect(),
        });
        for above in graph.ancestors(vertex) {
            let subtree = &mut self.sites[above].subtree;
            match subtree.last_mut() {
                Some(last) if last.end == vertex => last.end += 1,
                _ => subtree.push(vertex..vertex + 1),
            }
        }
        let pools = kept
            .pools
            .iter()
            .map(|&(kind, grain, _)| (kind, grain, Some(vertex)));
        for (kind, size, parent) in pools.chain([(kind, size, parent)]) {
            let known = self.kinds.entry(kind).or_default();
            known.sources.set(vertex, true);
            known.parents.extend(parent);
            known.largest = known.largest.max(size);
            known.nests |= graph
                .ancestors(vertex)
                .any(|above| self.sites[above].kind == kind);
            known.is_outside_nodes |= node.is_none();
            known.is_within_nodes |= node.is_some();
        }
        let totals = kept.pools.iter().map(|&(kind, _, total)| (kind, total));
        graph.set_capacity(vertex, &totals.chain([(kind, size)]).collect::<Amounts>());
    }

    pub(super) fn subtree(&self, vertex: VertexId) -> impl Iterator<Item = VertexId> {
        self.sites[vertex].subtree.iter().cloned().flatten()
    }
}
