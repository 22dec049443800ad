//! Resource graphs in the JSON Graph Format, read as a stream: only a few words of each vertex are kept.

mod entries;
mod stream;

use std::{collections::HashMap, io::Read};

use sluice_scheduler::{
    Policy,
    flux::{self, Cluster, Vertex},
};

use self::entries::{Edge, Entry, Key};
use crate::Error;

/// How large a graph may be.
#[derive(Clone, Copy, Debug)]
pub struct GraphLimits {
    /// Of JSON, once decompressed.
    pub bytes: u64,
    pub vertices: u32,
}

impl Default for GraphLimits {
    /// Room for 300,000 nodes of 50 parts each.
    fn default() -> Self {
        Self {
            bytes: 16 << 30,
            vertices: 1 << 24,
        }
    }
}

/// The vertices and edges of a file, not yet known to make a tree.
#[derive(Default)]
pub(crate) struct Graph {
    most_vertices: u32,
    /// In the order of the file.
    vertices: Vec<Kept>,
    /// The positions of those that only other subsystems have, which are left out. They rise.
    foreign: Vec<u32>,
    nodes: Vec<Node>,
    kinds: Vec<String>,
    kind_numbers: HashMap<String, u16>,
    /// Each type, trimmed and in lower case.
    spellings: HashMap<String, String>,
    /// Edges may come before their vertices, so an id gets a link when it is first mentioned.
    links: Vec<Link>,
    numbered_links: HashMap<u64, u32>,
    named_links: HashMap<String, u32>,
}

struct Kept {
    id: i64,
    size: u64,
    link: u32,
    kind: u16,
    down: bool,
    /// Whether its `paths` put it in the containment tree. Absent if it has none.
    is_contained: Option<bool>,
}

/// What is kept only of vertices of type `node`.
pub(crate) struct Node {
    vertex: u32,
    pub(crate) name: String,
    pub(crate) rank: Option<u64>,
    properties: Vec<String>,
}

#[derive(Clone, Copy, Default)]
struct Link {
    vertex: Option<u32>,
    parent: Option<u32>,
    /// The position of an edge that mentions it, for errors.
    edge: u32,
    has_containment_edge: bool,
    has_foreign_edge: bool,
}

impl Graph {
    pub(crate) fn read(source: impl Read, limits: GraphLimits) -> Result<Self, Error> {
        let mut graph = Self {
            most_vertices: limits.vertices,
            ..Self::default()
        };
        stream::read(source, limits.bytes, &mut graph)?;
        graph.check_edges()?;
        let vertices = graph.vertices.iter().zip(0..);
        let foreign = vertices.filter(|(kept, _)| graph.is_foreign(kept));
        graph.foreign = foreign.map(|(_, position)| position).collect();
        graph.numbered_links = HashMap::new();
        graph.named_links = HashMap::new();
        Ok(graph)
    }

    pub(crate) fn vertex_count(&self) -> usize {
        self.vertices.len() - self.foreign.len()
    }

    /// The types in the containment tree, and those that only other subsystems have.
    pub(crate) fn kinds(&self) -> (Vec<String>, Vec<String>) {
        let mut is_contained = vec![false; self.kinds.len()];
        (self.contained()).for_each(|(kept, _)| is_contained[usize::from(kept.kind)] = true);
        let those = |wanted: bool| {
            let kinds = self.kinds.iter().zip(&is_contained);
            let kinds = kinds.filter(|&(_, &is)| is == wanted);
            kinds.map(|(kind, _)| kind.clone()).collect()
        };
        (those(true), those(false))
    }

    /// A node never is, so that one which has lost its edge is reported rather than dropped.
    fn is_foreign(&self, kept: &Kept) -> bool {
        let link = &self.links[kept.link as usize];
        !link.has_containment_edge
            && !kept.is_contained.unwrap_or(!link.has_foreign_edge)
            && self.kinds[usize::from(kept.kind)] != "node"
    }

    /// The vertices of the containment tree, with their positions in the file.
    fn contained(&self) -> impl Iterator<Item = (&Kept, u32)> {
        let mut foreign = self.foreign.iter().peekable();
        let all = self.vertices.iter().zip(0..);
        all.filter(move |(_, position)| foreign.next_if_eq(&position).is_none())
    }

    pub(crate) fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The cluster checks the shape of the tree: one root, no cycle, its depth, unique node names.
    pub(crate) fn build(&self, policy: Policy) -> Result<Cluster, Error> {
        let mut nodes = self.nodes.iter().peekable();
        let vertices = self.contained().map(|(kept, position)| {
            let node = nodes.next_if(|node| node.vertex == position);
            let parent = self.links[kept.link as usize].parent;
            let parent = parent.and_then(|link| self.links[link as usize].vertex);
            let left_out_before = |parent| self.foreign.partition_point(|&it| it < parent);
            Vertex {
                parent: parent.map(|parent| parent as usize - left_out_before(parent)),
                kind: self.kinds[usize::from(kept.kind)].clone(),
                name: node.map(|node| node.name.clone()).unwrap_or_default(),
                id: kept.id,
                size: kept.size,
                properties: node.map(|node| node.properties.clone()).unwrap_or_default(),
                down: kept.down,
            }
        });
        Cluster::new(vertices, policy).map_err(|error| match error {
            flux::Error::Vertex { index, problem, .. } => Error::at(self.describe(index), problem),
            other => other.into(),
        })
    }

    /// `index` counts only the vertices of the containment tree.
    fn describe(&self, index: usize) -> String {
        let Some((kept, position)) = self.contained().nth(index) else {
            return "graph.nodes".into();
        };
        let what = match self.nodes.iter().find(|node| node.vertex == position) {
            Some(node) => format!("node {:?}", node.name),
            None => format!("{} {}", self.kinds[usize::from(kept.kind)], kept.id),
        };
        format!("graph.nodes[{position}] ({what})")
    }

    fn add_vertex(&mut self, entry: Entry) -> Result<(), String> {
        let position = self.vertices.len() as u32;
        let link = self.link(&entry.key)?;
        if let Some(first) = self.links[link as usize].vertex.replace(position) {
            let id = &entry.key;
            return Err(format!("graph.nodes[{first}] already has the id {id}"));
        }
        if entry.kind == "node" {
            self.nodes.push(Node {
                vertex: position,
                name: entry.name,
                rank: entry.rank,
                properties: entry.properties,
            });
        }
        let kind = self.kind(entry.kind)?;
        self.vertices.push(Kept {
            id: entry.id,
            size: entry.size,
            link,
            kind,
            down: entry.down,
            is_contained: entry.is_contained,
        });
        Ok(())
    }

    fn add_edge(&mut self, position: usize, edge: &Edge) -> Result<(), String> {
        let Edge { source, target, .. } = edge;
        if !edge.is_containment {
            for end in [source, target] {
                let link = self.link(end)?;
                self.links[link as usize].has_foreign_edge = true;
            }
            return Ok(());
        }
        if source == target {
            return Err(format!("vertex {source} contains itself, which is a cycle"));
        }
        let (parent, child) = (self.link(source)?, self.link(target)?);
        for link in [parent, child] {
            let link = &mut self.links[link as usize];
            link.edge = u32::try_from(position).unwrap_or(u32::MAX);
            link.has_containment_edge = true;
        }
        match self.links[child as usize].parent.replace(parent) {
            None => Ok(()),
            Some(first) if first == parent => {
                Err(format!("a duplicate of the edge from {source} to {target}"))
            }
            Some(first) => Err(format!(
                "vertex {target} has two parents, {} and {source}; the graph must be a tree, \
                 with no cycle",
                self.key_of(first)
            )),
        }
    }

    fn check_edges(&self) -> Result<(), Error> {
        let mut links = self.links.iter().zip(0..);
        match links.find(|(link, _)| link.has_containment_edge && link.vertex.is_none()) {
            None => Ok(()),
            Some((link, number)) => Err(Error::at(
                format_args!("graph.edges[{}]", link.edge),
                format_args!("no vertex has the id {}", self.key_of(number)),
            )),
        }
    }

    fn link(&mut self, key: &Key) -> Result<u32, String> {
        let next = self.links.len() as u32;
        let link = match key {
            Key::Number(number) => *self.numbered_links.entry(*number).or_insert(next),
            Key::Name(name) => *self.named_links.entry(name.clone()).or_insert(next),
        };
        if link == next {
            if next >= self.most_vertices {
                return Err(format!("more than {} vertices", self.most_vertices));
            }
            self.links.push(Link::default());
        }
        Ok(link)
    }

    /// Slow, and used only for errors.
    fn key_of(&self, link: u32) -> Key {
        let numbered = self.numbered_links.iter().find(|&(_, &l)| l == link);
        let named = self.named_links.iter().find(|&(_, &l)| l == link);
        match numbered {
            Some((&number, _)) => Key::Number(number),
            None => Key::Name(named.map(|(name, _)| name.clone()).unwrap_or_default()),
        }
    }

    fn kind(&mut self, kind: String) -> Result<u16, String> {
        if let Some(&number) = self.kind_numbers.get(&kind) {
            return Ok(number);
        }
        let number = u16::try_from(self.kinds.len()).map_err(|_| "too many types of vertex")?;
        // A stray "Core" or "core " among the cores would silently shrink the machine.
        let plain = kind.trim_matches(|c: char| c.is_whitespace() || c == '.');
        if let Some(other) = self.spellings.insert(plain.to_lowercase(), kind.clone()) {
            return Err(format!(
                "metadata.type is {kind:?} here but {other:?} elsewhere; spell them alike"
            ));
        }
        self.kinds.push(kind.clone());
        self.kind_numbers.insert(kind, number);
        Ok(number)
    }
}
