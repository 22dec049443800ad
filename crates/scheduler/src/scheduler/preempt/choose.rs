//! Finding the cheapest victims that make room.
//!
//! A trial takes pieces in some order until the job fits, then gives back each that it can do
//! without. Several orders are tried, and the cheapest result wins.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use sluice_model::Time;

use super::{
    Scheduler,
    victims::{self, Bid, Piece, Taken},
};
use crate::{
    graph::{Set, VertexId, When, Window},
    place::{Cap, Kind, Search, Share},
};

/// For one pod, or a gang in one domain, the likeliest places are tried until this many work.
const ENOUGH_PLACES: usize = 8;
const MOST_PLACES: usize = 256;

/// The harm that a set of victims comes to, gravest first. The least is the cheapest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    /// How many pods a disruption budget forbids taking, and how many are protected.
    budgeted: u64,
    protected: u64,
    /// The highest priority, and whether a service has it.
    top: Option<(i32, bool)>,
    replicas: u64,
    /// Over pods, counted from the lowest there is if that is negative.
    priorities: i128,
    pods: u64,
    /// The bits of a float that is not negative.
    work: u64,
}

impl Cost {
    /// Whether it stops pods that should be the last to go.
    pub(super) fn is_dear(self) -> bool {
        self.protected > 0 || self.replicas > 0
    }

    /// Whether it spares such pods that `other` stops, and is no worse by what counts for more.
    pub(super) fn spares_more_than(self, other: Self) -> bool {
        let gravity = |it: Self| (it.budgeted, it.protected, it.top, it.replicas);
        gravity(self) < gravity(other)
            && (self.protected, self.replicas) < (other.protected, other.replicas)
    }

    fn and(self, piece: &Piece, pods: u32, lowest: i32) -> Self {
        let height = i128::from(piece.priority) - i128::from(lowest);
        let work = piece.work * f64::from(pods) / f64::from(piece.pods.max(1));
        let pods_if = |counts: bool| u64::from(counts) * u64::from(pods);
        Self {
            budgeted: self.budgeted + pods_if(piece.is_budgeted),
            protected: self.protected + pods_if(piece.is_protected),
            top: self.top.max(Some((piece.priority, piece.is_service))),
            replicas: self.replicas + pods_if(piece.is_service),
            priorities: self.priorities + height * i128::from(pods),
            pods: self.pods + u64::from(pods),
            work: (f64::from_bits(self.work) + work).to_bits(),
        }
    }
}

pub(super) type Choice = (Cost, Vec<Piece>);

/// Cheapest first and largest first, both by rank, and spare pods before whole jobs.
///
/// A queue loses only as much as it borrows, which may be used up before the pod that is really in
/// the way comes. So if some obstruct the bidder, a third order has those first.
fn orders(pieces: &[Piece]) -> Vec<Vec<&Piece>> {
    let mut orders = vec![Vec::from_iter(pieces), Vec::from_iter(pieces)];
    let class = |piece: &Piece| (piece.rank(), piece.pods > 1, piece.pod.is_none());
    let cheapness = |p: &Piece| (p.pods, p.work.to_bits(), std::cmp::Reverse(p.job));
    orders[0].sort_by_key(|p| (class(p), cheapness(p)));
    orders[1].sort_by_key(|p| {
        let size = (p.size / f64::from(p.pods.max(1))).to_bits();
        (p.rank(), std::cmp::Reverse(size), class(p), cheapness(p))
    });
    if pieces.iter().any(|piece| piece.obstructs) {
        let mut order = orders[0].clone();
        order.sort_by_key(|piece| !piece.obstructs);
        orders.push(order);
    }
    orders
}

impl Scheduler {
    /// Where the job's minimum would go, with the fleet and the accounts as they stand.
    pub(super) fn room_for(&self, bid: &Bid) -> Option<Vec<Share>> {
        let (job, waiting) = self.waiting(bid.job)?;
        let end = job
            .hold_time(self.estimate)
            .latest_end(self.now + bid.grace);
        let mut caps = self.caps(bid.job, end);
        caps.extend_from_slice(&bid.caps);
        caps.extend(self.min_resources_against(bid));
        let search = Search::new(&self.fleet, &waiting.ask, When::During(Window::until(end)));
        search.within(&caps).among(bid.nodes.as_ref()).least()
    }

    /// An owner takes a borrowed `minResources` as it would a job, and leaves the others their room.
    fn min_resources_against(&self, bid: &Bid) -> Vec<Cap> {
        (bid.guarantor).map_or_else(Vec::new, |_| self.beside_min_resources(bid.job, None))
    }

    /// Leaves the fleet as it found it.
    pub(super) fn cheapest(&mut self, bid: &Bid, pieces: &[Piece]) -> Option<Choice> {
        let lowest = pieces.iter().map(|piece| piece.priority).min()?.min(0);
        let orders = orders(pieces);
        let ask = &self.waiting(bid.job)?.1.ask;
        let is_local = ask.minimum == 1
            && !ask.has_rules
            && self.fleet.anti_affinity_terms(ask.pods()).is_empty()
            && self.caps(bid.job, Time::NEVER).is_empty()
            && self.min_resources_against(bid).is_empty();
        let mut choices = Vec::new();
        let places = self.places(bid, &orders, lowest);
        for order in places.iter().take(MOST_PLACES) {
            choices.extend(self.trial(bid, order, lowest));
            if choices.len() == ENOUGH_PLACES {
                break;
            }
        }
        // Places that only look cheap must not hide the rest.
        let is_settled = is_local && (!choices.is_empty() || places.len() <= MOST_PLACES);
        for order in orders.iter().filter(|_| !is_settled) {
            choices.extend(self.trial(bid, order, lowest));
        }
        choices.into_iter().min_by_key(|choice| choice.0)
    }

    fn trial(&mut self, bid: &Bid, order: &[&Piece], lowest: i32) -> Option<Choice> {
        let mut taken: Vec<(&Piece, Taken)> = Vec::new();
        let fits = order.iter().any(|&piece| {
            let more = self.take_if_allowed(bid, piece);
            more.map(|more| taken.push((piece, more))).is_some() && self.room_for(bid).is_some()
        });
        let mut needed: Vec<(&Piece, Taken)> = Vec::new();
        while let Some((piece, part)) = taken.pop() {
            let is_moot = |(_, other): &(_, Taken)| other.is_whole && other.job == piece.job;
            if piece.pod.is_some() && needed.iter().any(is_moot) {
                needed.push((piece, part));
                continue;
            }
            self.reprieve(part);
            if fits && self.room_for(bid).is_none() {
                needed.push((piece, self.take(piece)));
            }
        }
        let (mut cost, mut chosen) = (Cost::default(), Vec::new());
        for (piece, part) in needed.into_iter().rev() {
            cost = cost.and(piece, victims::pods(&part.bookings), lowest);
            chosen.push(piece.clone());
            self.reprieve(part);
        }
        fits.then_some((cost, chosen))
    }

    /// Orders that clear one node, or for a gang one node after another in one required domain.
    /// Those that look cheapest come first.
    fn places<'a>(&self, bid: &Bid, orders: &[Vec<&'a Piece>], lowest: i32) -> Vec<Vec<&'a Piece>> {
        let Some((_, waiting)) = self.waiting(bid.job) else {
            return Vec::new();
        };
        let (ask, mut nodes) = (&waiting.ask, Vec::new());
        for (which, order) in orders.iter().enumerate() {
            for (node, pieces) in self.by_node(order, bid.nodes.as_ref()) {
                let kinds = ask.kinds.iter();
                let costs = kinds.filter_map(|kind| self.guess(kind, node, &pieces, lowest));
                nodes.extend(costs.min().map(|cost| (cost, node, which, pieces)));
            }
        }
        nodes.sort_by_key(|&(cost, node, which, _)| (cost, node, which));
        let (mut places, mut positions) = (Vec::<Vec<_>>::new(), FxHashMap::default());
        for (_, node, which, pieces) in nodes {
            let Some(domain) = ask.domain(&self.fleet, node) else {
                continue;
            };
            let place = (domain, (ask.minimum == 1).then_some(node), which);
            let at = *positions.entry(place).or_insert(places.len());
            places.resize_with(places.len().max(at + 1), Vec::new);
            places[at].extend(pieces);
        }
        places
    }

    fn by_node<'a>(
        &self,
        order: &[&'a Piece],
        only: Option<&Set>,
    ) -> BTreeMap<VertexId, Vec<&'a Piece>> {
        let mut by_node = BTreeMap::<_, Vec<&Piece>>::new();
        for &piece in order {
            let running = self.jobs.get(&piece.job).and_then(|j| j.running.as_ref());
            let whole = running.into_iter().filter(|_| piece.pod.is_none());
            let bookings = whole.flat_map(|running| self.fleet.bookings_of(&running.hold));
            let nodes = (bookings.map(|booking| booking.node))
                .chain(piece.pod.iter().map(|&((node, _), _)| node));
            for node in nodes.filter(|&node| only.is_none_or(|only| only.contains(node))) {
                let pieces = by_node.entry(node).or_default();
                if !pieces.last().is_some_and(|&last| std::ptr::eq(last, piece)) {
                    pieces.push(piece);
                }
            }
        }
        by_node
    }

    /// What room for one pod on `node` would cost, by resources alone.
    fn guess(&self, kind: &Kind, node: VertexId, pieces: &[&Piece], lowest: i32) -> Option<Cost> {
        let fleet = &self.fleet;
        if !fleet.eligibility(&kind.eligibility_id).nodes.contains(node) {
            return None;
        }
        let mut lacking = kind.pod.request.clone();
        for (resource, amount) in &mut lacking {
            let free = (fleet.graph).free(node, *resource, When::During(Window::INSTANT));
            *amount = amount.saturating_sub(free);
        }
        let mut cost = Cost::default();
        pieces.iter().find_map(|piece| {
            cost = cost.and(piece, piece.pods, lowest);
            for (resource, amount) in &mut lacking {
                let freed = match &piece.pod {
                    Some(((_, numa_nodes), pod)) => (fleet.charge(pod, node, *numa_nodes).iter())
                        .find_map(|&(of, amount)| (of == *resource).then_some(amount))
                        .unwrap_or(0),
                    None => (fleet.bookings_on(node))
                        .filter(|booking| booking.owner == crate::fleet::Owner::Job(piece.job))
                        .map(|booking| fleet.booked(booking, node, *resource))
                        .fold(0, u64::saturating_add),
                };
                *amount = amount.saturating_sub(freed);
            }
            lacking.iter().all(|lack| lack.1 == 0).then_some(cost)
        })
    }
}
