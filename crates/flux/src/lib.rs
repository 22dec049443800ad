//! Flux's formats in front of the scheduler.
//!
//! A [`Matcher`] is loaded from a graph in JGF, and then matches [`Jobspec`]s against it as Fluxion
//! would, either by its methods or by steps of JSON. All deciding is the scheduler's.

mod error;
mod jgf;
mod jobspec;
mod step;

use std::io::Read;

use sluice_scheduler::{
    Policy,
    flux::{self, Cluster, Outcome},
};

pub use self::{error::Error, jgf::GraphLimits, jobspec::Jobspec, step::Answer};
use self::{jgf::Graph, jobspec::Ranks};

/// A resource graph and the jobs booked on it. The time is always 0.
pub struct Matcher {
    cluster: Cluster,
    ranks: Ranks,
    /// The types of vertex in its containment tree.
    kinds: Vec<String>,
    /// The types that only its other subsystems have.
    foreign_kinds: Vec<String>,
    vertices: usize,
    nodes: usize,
}

impl Matcher {
    /// Reads JGF, plain or gzipped.
    pub fn load(jgf: impl Read, policy: Policy, limits: GraphLimits) -> Result<Self, Error> {
        let graph = Graph::read(jgf, limits)?;
        let (kinds, foreign_kinds) = graph.kinds();
        Ok(Self {
            cluster: graph.build(policy)?,
            ranks: Ranks::new(graph.nodes()),
            kinds,
            foreign_kinds,
            vertices: graph.vertex_count(),
            nodes: graph.nodes().len(),
        })
    }

    pub fn vertex_count(&self) -> usize {
        self.vertices
    }

    pub fn node_count(&self) -> usize {
        self.nodes
    }

    /// Books the job at time 0, if it fits then.
    pub fn allocate(&mut self, id: u64, jobspec: Jobspec) -> Result<Outcome, Error> {
        Ok(self.cluster.allocate(id, &self.resolve(jobspec)?)?)
    }

    /// Books the job at the earliest time that it fits.
    pub fn reserve(&mut self, id: u64, jobspec: Jobspec) -> Result<Outcome, Error> {
        Ok(self.cluster.reserve(id, &self.resolve(jobspec)?)?)
    }

    /// Whether the job would fit with every node idle and up.
    pub fn satisfiable(&mut self, jobspec: Jobspec) -> Result<bool, Error> {
        Ok(self.cluster.satisfiable(&self.resolve(jobspec)?)?)
    }

    pub fn cancel(&mut self, id: u64) -> Result<(), Error> {
        Ok(self.cluster.cancel(id)?)
    }

    /// The node keeps its jobs, and takes no more.
    pub fn down(&mut self, node: &str) -> Result<(), Error> {
        Ok(self.cluster.down(node)?)
    }

    pub fn up(&mut self, node: &str) -> Result<(), Error> {
        Ok(self.cluster.up(node)?)
    }

    fn resolve(&self, jobspec: Jobspec) -> Result<flux::Jobspec, Error> {
        match jobspec.find_kind(|kind| self.foreign_kinds.contains(kind)) {
            None => jobspec.resolve(&self.ranks),
            Some(kind) => Err(Error::at(
                "resources",
                format_args!(
                    "the graph has {kind:?} only in another subsystem than containment, \
                     which is the only one that is matched"
                ),
            )),
        }
    }
}

/// The integer that a number such as `4.0` stands for, if it is small enough to be exact.
fn whole(number: f64) -> Option<i64> {
    (number.fract() == 0.0 && number.abs() <= (1_u64 << 53) as f64).then_some(number as i64)
}
