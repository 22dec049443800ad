//! Using the room summed on zones and racks to look inside only a few of them.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::{Search, route::Route};
use crate::{
    fleet::{Key, Label},
    graph::{Set, VertexId},
};

/// About how many nodes the first shortlist has. Each later one has four times as many.
const FIRST_NODES: usize = 256;

/// The groups of one level that bear one label: usually just one.
#[derive(Default)]
struct Contender<'a> {
    vertices: Vec<VertexId>,
    nodes: Vec<&'a Set>,
    /// At most this many pods fit.
    fits: u32,
}

/// Hands out the nodes to search in batches of whole domains, likeliest first.
pub(super) struct Shortlists<'a> {
    /// Absent if the labels name no level, so that the one batch is everything.
    contenders: Option<Vec<Contender<'a>>>,
    size: usize,
}

impl Shortlists<'_> {
    /// The next batch that might have room for `pods`; within it, absent means every node.
    pub(super) fn next(&mut self, pods: u32) -> Option<Option<Set>> {
        let Some(contenders) = &mut self.contenders else {
            self.contenders = Some(Vec::new());
            return Some(None);
        };
        let mut nodes = Set::default();
        while nodes.len() < self.size
            && let Some(contender) = contenders.pop_if(|contender| contender.fits >= pods)
        {
            nodes.extend(contender.nodes.iter().flat_map(|nodes| nodes.iter()));
        }
        self.size = self.size.saturating_mul(4);
        (!nodes.is_empty()).then_some(Some(nodes))
    }
}

impl<'a> Search<'a> {
    /// For the domains of the required labels and `keys` together.
    pub(super) fn shortlists(&self, keys: &[Key], route: Route<'_>) -> Shortlists<'a> {
        let fleet = self.fleet;
        let is_shared =
            |level: &&Key| keys.last() == Some(level) || self.ask.required.contains(level);
        let nodes = self.only.map_or(fleet.node_count(), Set::len);
        // The room in a domain says nothing of how well pods like it.
        let level = fleet
            .levels()
            .iter()
            .rfind(is_shared)
            .filter(|_| nodes > FIRST_NODES && self.scoring.is_none());
        Shortlists {
            contenders: level.map(|&level| self.contenders(level, route)),
            size: FIRST_NODES,
        }
    }

    /// Best last.
    fn contenders(&self, level: Key, route: Route<'_>) -> Vec<Contender<'a>> {
        let (fleet, ask) = (self.fleet, self.ask);
        let mut by_label = FxHashMap::<Label, Contender<'a>>::default();
        for (vertex, group) in fleet.groups(level) {
            let contender = by_label.entry(group.label).or_default();
            contender.vertices.push(vertex);
            contender.nodes.push(&group.nodes);
        }
        let candidates = self.candidates(&ask.kinds[0]);
        let tiers = &fleet.eligibility(&ask.kinds[0].eligibility_id).tiers;
        let ranked = by_label.into_values().filter_map(|mut contender| {
            let (fits, room) = self.bound(&contender.vertices);
            contender.fits = fits.min(self.limit);
            if fits < ask.minimum {
                return None;
            }
            let has_room = |tier: &Set| {
                (contender.nodes.iter())
                    .any(|nodes| !candidates.fork().and([tier, nodes]).is_empty())
            };
            let tier = tiers
                .values()
                .take(tiers.len().saturating_sub(1))
                .take_while(|t| !has_room(t));
            let first = contender.vertices[0];
            let rank = (
                Reverse(contender.fits),
                tier.count(),
                route.order.rank(room, first),
                first,
            );
            Some((Reverse(rank), contender))
        });
        let mut ranked: Vec<_> = ranked.collect();
        ranked.sort_unstable_by_key(|(rank, _)| *rank);
        ranked.into_iter().map(|(_, contender)| contender).collect()
    }

    /// At most how many of the gang's pods fit beneath `vertices`, and how many would if the gang
    /// had no end of them.
    pub(super) fn bound(&self, vertices: &[VertexId]) -> (u32, u64) {
        let (graph, horizon) = (&self.fleet.graph, self.when.horizon());
        self.ask
            .kinds
            .iter()
            .fold((0u32, 0u64), |(fits, all), kind| {
                let by_resource = kind.pod.request.iter().map(|&(resource, amount)| {
                    let room: u128 = vertices
                        .iter()
                        .map(|&v| graph.room(v, resource, horizon))
                        .sum();
                    u64::try_from(room).map_or(u64::MAX, |room| room / amount)
                });
                let room = by_resource.min().unwrap_or(u64::MAX);
                let wanted = room.min(kind.count.into()) as u32;
                (fits.saturating_add(wanted), all.saturating_add(room))
            })
    }
}
