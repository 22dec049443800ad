//! Finding room for a gang of pods, now or later. Nothing here changes the fleet.

mod ask;
mod backtrack;
mod barriers;
mod caps;
mod conflicts;
mod earliest;
mod fill;
mod firsts;
mod last_resort;
mod numa_nodes;
mod ranking;
mod room;
mod route;
mod rules;
mod scores;
mod shortlist;
mod topology;

pub(crate) use ask::{Ask, HoldTime, Kind, MOST_PODS};
pub(crate) use caps::Cap;
pub(crate) use earliest::Outlook;
pub(crate) use fill::Search;
pub(crate) use firsts::First;
pub(crate) use rules::Rule;

use sluice_model::NumaSet;

use crate::graph::VertexId;

/// Room for some pods of one role on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    /// A position in [`Ask::parts`].
    pub(crate) part: usize,
    pub(crate) node: VertexId,
    /// Those of each of the pods.
    pub(crate) numa_nodes: NumaSet,
    pub(crate) count: u32,
}

fn pods(shares: &[Share]) -> u32 {
    shares.iter().map(|share| share.count).sum()
}
