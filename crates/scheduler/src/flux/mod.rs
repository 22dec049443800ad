//! Fluxion's operations, on a graph whose time is always 0.
//!
//! ```text
//! Cluster::new(vertices: impl IntoIterator<Item = Vertex>, Policy) -> Result<Cluster, Error>
//! allocate(&mut self, id: u64, &Jobspec) -> Result<Outcome, Error>
//! reserve(&mut self, id: u64, &Jobspec) -> Result<Outcome, Error>
//! satisfiable(&mut self, &Jobspec) -> Result<bool, Error>
//! cancel(&mut self, id: u64) -> Result<(), Error>
//! down(&mut self, node: &str) -> Result<(), Error>
//! up(&mut self, node: &str) -> Result<(), Error>
//! ```

mod input;

pub use input::{
    Allocation, Constraint, Count, CountOperator, Error, Jobspec, MAX_COUNT, MAX_DEPTH,
    MAX_DURATION, MAX_RESOURCES, Outcome, Resource, Vertex,
};
