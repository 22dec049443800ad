//! Finding room for a gang of pods, now or later. Nothing here changes the fleet.

mod ask;
mod aversions;
mod backtrack;
mod caps;
mod earliest;
mod fill;
mod route;
mod rules;
mod shortlist;
mod topology;

pub(crate) use ask::{Ask, Kind, MOST_PODS, Term};
pub(crate) use caps::Cap;
pub(crate) use earliest::Outlook;
pub(crate) use fill::Search;
pub(crate) use rules::Rule;

use crate::graph::VertexId;

/// Room for some pods of one role on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    /// A position in [`Ask::parts`].
    pub(crate) part: usize,
    pub(crate) node: VertexId,
    pub(crate) count: u32,
}

fn pods(shares: &[Share]) -> u32 {
    shares.iter().map(|share| share.count).sum()
}
