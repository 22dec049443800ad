//! Graphs and jobspecs as plain data. Each is checked when it is used.

use std::{ops::RangeInclusive, sync::Arc};

/// The deepest that a graph, a jobspec's resources or its constraint may nest.
pub const MAX_DEPTH: usize = 32;
/// The most resource entries in one jobspec.
pub const MAX_RESOURCES: usize = 256;
/// The most ways in which one jobspec's `xor_slot`s may be chosen.
pub const MAX_ALTERNATIVES: usize = 256;
/// The greatest `min` of a count, and the greatest size of a vertex. A `max` may be anything.
pub const MAX_COUNT: u64 = 1 << 48;
/// The longest duration, in seconds: over a century.
pub const MAX_DURATION: u64 = 1 << 32;

/// One vertex of a containment tree. A graph is a list of them, in any order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Vertex {
    /// Its parent's position in the list. Exactly one vertex has none.
    pub parent: Option<usize>,
    /// JGF's `type`: `rack`, `node`, `core` and so on.
    pub kind: String,
    /// Only the names of nodes are used, and those must differ.
    pub name: String,
    /// What the policies order by.
    pub id: i64,
    /// How many units it holds: 1, unless it is a pool.
    pub size: u64,
    /// The names of its properties. Only those of nodes are used.
    pub properties: Vec<String>,
    /// It starts down, with all that is beneath it. Only a node can be brought up.
    pub down: bool,
}

/// What matters to matching in a jobspec.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Jobspec {
    pub resources: Vec<Resource>,
    /// Seconds. Zero means [`MAX_DURATION`].
    pub duration: u64,
    pub constraint: Option<Constraint>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resource {
    /// A vertex type, [`Self::SLOT`] or [`Self::XOR_SLOT`].
    pub kind: String,
    /// For each of its parent.
    pub count: Count,
    pub exclusive: bool,
    pub with: Vec<Resource>,
}

impl Resource {
    pub const SLOT: &str = "slot";
    /// Of siblings of this type, one is taken, as a slot. Earlier ones are preferred.
    pub const XOR_SLOT: &str = "xor_slot";

    /// Whether it groups other resources, rather than naming a type of vertex.
    pub fn is_slot(&self) -> bool {
        self.kind == Self::SLOT || self.kind == Self::XOR_SLOT
    }
}

/// Permits `min`, then whatever repeating `step` gives, up to `max`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Count {
    pub min: u64,
    /// `u64::MAX` for no bound.
    pub max: u64,
    pub step: CountStep,
}

impl Count {
    pub fn exactly(count: u64) -> Self {
        Self {
            min: count,
            max: count,
            step: CountStep::Add(1),
        }
    }

    /// Permits just the counts in these ranges. Absent if there are none.
    pub fn among(mut ranges: Vec<RangeInclusive<u64>>) -> Option<Self> {
        ranges.sort_unstable_by_key(|range| *range.start());
        let mut merged: Vec<RangeInclusive<u64>> = Vec::new();
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            match merged.last_mut() {
                Some(last) if range.start() <= last.end() => {
                    *last = *last.start()..=*last.end().max(range.end());
                }
                _ => merged.push(range),
            }
        }
        Some(Self {
            min: *merged.first()?.start(),
            max: *merged.last()?.end(),
            step: CountStep::Listed(merged.into()),
        })
    }
}

/// How one permitted count leads to the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CountStep {
    Add(u64),
    Multiply(u64),
    Power(u64),
    /// The next in these ranges, which rise and do not overlap.
    Listed(Arc<[RangeInclusive<u64>]>),
}

/// Which nodes a job may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Constraint {
    /// The node has each of these; `^name` means that it lacks `name`.
    Properties(Vec<String>),
    /// The node has one of these names, with any ranges already expanded.
    Hostlist(Vec<String>),
    And(Vec<Constraint>),
    /// An empty list allows every node.
    Or(Vec<Constraint>),
    /// Not all of these hold.
    Not(Vec<Constraint>),
}

/// The answer to `allocate` or `reserve`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It starts at time 0.
    Allocated(Allocation),
    Reserved(Allocation),
    Busy,
    /// It would not fit with every node idle and up.
    Unsatisfiable,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// Seconds.
    pub at: u64,
    /// Every node at, above or beneath something held, sorted as strings.
    pub nodes: Vec<sluice_model::NodeName>,
}

/// Input that was refused. Nothing has changed, and trying again will not help.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("the graph has no vertices")]
    EmptyGraph,
    /// `index` is a position in the list of vertices.
    #[error("vertex {index} ({name:?}): {problem}")]
    Vertex {
        index: usize,
        name: String,
        problem: String,
    },
    /// `path` is like `resources[0].with[1].count`.
    #[error("{path}: {problem}")]
    Jobspec { path: String, problem: String },
    #[error("job {0} is already booked; cancel it or use another id")]
    DuplicateJob(u64),
    #[error("job {0} is not booked")]
    UnknownJob(u64),
    #[error("no node is named {0:?}")]
    UnknownNode(String),
}
