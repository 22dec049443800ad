//! Graphs and jobspecs as plain data. Each is checked when it is used.

/// The deepest that a graph, a jobspec's resources or its constraint may nest.
pub const MAX_DEPTH: usize = 32;
/// The most resource entries in one jobspec.
pub const MAX_RESOURCES: usize = 256;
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
}

/// What matters to matching in a version 1 jobspec.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Jobspec {
    pub resources: Vec<Resource>,
    /// Seconds. Zero means [`MAX_DURATION`].
    pub duration: u64,
    pub constraint: Option<Constraint>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resource {
    /// A vertex type, or `slot`.
    pub kind: String,
    /// For each of its parent.
    pub count: Count,
    pub exclusive: bool,
    pub with: Vec<Resource>,
}

/// Permits `min`, then whatever repeating `operator` by `operand` gives, up to `max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    pub min: u64,
    /// `u64::MAX` for no bound.
    pub max: u64,
    pub operator: CountOperator,
    pub operand: u64,
}

impl Count {
    pub fn exactly(count: u64) -> Self {
        Self {
            min: count,
            max: count,
            operator: CountOperator::Add,
            operand: 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CountOperator {
    Add,
    Multiply,
    Power,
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
