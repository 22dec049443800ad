//! Finding the earliest time at which a gang's minimum fits.
//!
//! Room appears only where a hold or maintenance ends. So the search goes through the ends in
//! order, recounts just those nodes, and tries to place the gang only when the counts say that it
//! might fit.

use rustc_hash::FxHashMap;
use sluice_model::Time;

use super::{
    Ask, Cap, HoldTime, Search, Share,
    conflicts::ConflictBound,
    route::{Order, RoomFirst, Route},
};
use crate::{
    fleet::{Fleet, Label},
    graph::{Filter, Set, VertexId, When, Window},
};

/// After this many times that the counts allowed and a rule did not, the search gallops.
const PATIENT_TRIES: u32 = 12;

/// A question about a gang's future.
#[derive(Clone, Copy)]
pub(crate) struct Outlook<'a> {
    pub(crate) fleet: &'a Fleet,
    pub(crate) ask: &'a Ask,
    pub(crate) hold_time: HoldTime,
    pub(crate) caps: &'a [Cap],
    /// If present, guessed ends are believed on these nodes alone.
    pub(crate) draining: Option<&'a Set>,
}

impl<'a> Outlook<'a> {
    /// The first fit after `now` and within `from..=until`.
    pub(crate) fn earliest(self, now: Time, from: Time, until: Time) -> Option<(Time, Vec<Share>)> {
        let mut ends = self.fleet.graph.ends().peekable();
        let mut reopenings = self
            .fleet
            .node_reservations
            .reopenings()
            .into_iter()
            .peekable();
        let mut tally = Tally::new(self);
        let mut at = from.max(now);
        let present = Search::without_rules(self.fleet, self.ask, When::During(Window::INSTANT));
        let mut changed: Vec<_> = self
            .ask
            .kinds
            .iter()
            .flat_map(|k| present.candidates(k))
            .collect();
        let (mut tries, mut skipped) = (0u32, Vec::new());
        while at <= until && at < self.hold_time.latest_end(at) {
            let is_past = |&(end, _): &(Time, VertexId)| end <= at;
            while let Some((_, node)) = ends
                .next_if(is_past)
                .or_else(|| reopenings.next_if(is_past))
            {
                changed.push(node);
            }
            tally.recount(changed.drain(..), at);
            let next = ends
                .peek()
                .into_iter()
                .chain(reopenings.peek())
                .map(|&(end, _)| end)
                .min();
            if at > now && tally.is_promising() {
                let stride = 2usize.saturating_pow(tries.saturating_sub(PATIENT_TRIES));
                let is_last =
                    next.is_none_or(|next| next > until || next >= self.hold_time.latest_end(next));
                if skipped.len() + 1 < stride && !is_last {
                    skipped.push(at);
                } else if tally.confirm(at) {
                    if let Some(shares) = self.place(at, &tally.nodes) {
                        return Some(self.bisect((at, shares), &skipped, &tally.nodes));
                    }
                    tries += 1;
                    skipped.clear();
                }
            }
            at = next?;
        }
        None
    }

    /// The earliest of `times` that fits, if room only grows among them, or else `found`.
    fn bisect(
        self,
        mut found: (Time, Vec<Share>),
        mut times: &[Time],
        nodes: &Set,
    ) -> (Time, Vec<Share>) {
        while let (before, [middle, after @ ..]) = times.split_at(times.len() / 2) {
            match self.place(*middle, nodes) {
                Some(shares) => (found, times) = ((*middle, shares), before),
                None => times = after,
            }
        }
        found
    }

    fn when(self, at: Time) -> When {
        When::During(self.hold_time.window(at))
    }

    fn place(self, at: Time, nodes: &Set) -> Option<Vec<Share>> {
        let fleet = self.fleet;
        let mut search = Search::new(fleet, self.ask, self.when(at)).within(self.caps);
        (search.only, search.draining) = (Some(nodes), self.draining);
        // Where every end is known, taking busy nodes leaves the idle ones for other work.
        let route = Route {
            barred: Some(&fleet.uncertain),
            ..Route::new(Order::Fullest)
        };
        let mut certain = search.find(route);
        if (certain.as_ref()).is_some_and(|shares| search.uses_last_resort(shares)) {
            let last = &search.last_resort();
            certain = search.find_all(Route { last, ..route }).or(certain);
        }
        if certain.is_some() || fleet.uncertain.is_empty() {
            return certain;
        }
        // Otherwise, what has been gathered must never be given up for a guess.
        let gathered = RoomFirst {
            nodes: None,
            free_already: true,
        };
        search.find(Route {
            stages: &[gathered],
            ..Route::new(Order::Emptiest)
        })
    }
}

/// An upper bound on how many of the gang's pods fit in each required domain.
struct Tally<'a> {
    outlook: Outlook<'a>,
    home: Option<Label>,
    /// By kind.
    conflicts: Vec<ConflictBound<'a>>,
    /// The nodes with room for some pod.
    nodes: Set,
    /// By node and kind. No count is zero.
    rooms: FxHashMap<(VertexId, usize), u32>,
    /// By domain and kind.
    sums: FxHashMap<(Label, usize), u64>,
    fits: FxHashMap<Label, u64>,
    /// How many domains might take the minimum.
    promising: usize,
}

impl<'a> Tally<'a> {
    fn new(outlook: Outlook<'a>) -> Self {
        let Outlook { fleet, ask, .. } = outlook;
        Self {
            outlook,
            home: ask.home(fleet),
            conflicts: (0..ask.kinds.len())
                .map(|kind| ConflictBound::new(fleet, ask, kind))
                .collect(),
            nodes: Set::default(),
            rooms: FxHashMap::default(),
            sums: FxHashMap::default(),
            fits: FxHashMap::default(),
            promising: 0,
        }
    }

    fn is_promising(&self) -> bool {
        self.promising > 0
    }

    /// Since a node was counted, the window may have slid onto a reservation there.
    fn confirm(&mut self, at: Time) -> bool {
        let doubtful = Filter::of(&self.nodes).and([&self.outlook.fleet.promised]);
        let doubtful: Vec<_> = doubtful.into_iter().collect();
        self.recount(doubtful.into_iter(), at);
        self.is_promising()
    }

    fn recount(&mut self, nodes: impl Iterator<Item = VertexId>, at: Time) {
        let Outlook { fleet, ask, .. } = self.outlook;
        let mut search =
            Search::without_rules(fleet, ask, self.outlook.when(at)).within(self.outlook.caps);
        search.draining = self.outlook.draining;
        for node in nodes {
            let domain = ask.domain(fleet, node);
            let Some(domain) = domain.filter(|&d| self.home.is_none_or(|home| home == d)) else {
                continue;
            };
            let mut has_room = false;
            for (index, kind) in ask.kinds.iter().enumerate() {
                if fleet.eligibility(&kind.eligibility_id).nodes.contains(node) {
                    let mut room = search.room(kind, node, false);
                    if room > 0 {
                        room = room.min(self.conflicts[index].most_on(fleet, node, search.when));
                    }
                    has_room |= room > 0;
                    self.record(node, domain, index, room);
                }
            }
            self.nodes.set(node, has_room);
        }
    }

    fn record(&mut self, node: VertexId, domain: Label, kind: usize, room: u32) {
        let old = match room {
            0 => self.rooms.remove(&(node, kind)),
            _ => self.rooms.insert((node, kind), room),
        };
        let old = old.unwrap_or(0);
        if old == room {
            return;
        }
        let ask = self.outlook.ask;
        let (wanted, minimum) = (u64::from(ask.kinds[kind].count), u64::from(ask.minimum));
        let sum = self.sums.entry((domain, kind)).or_default();
        let fits = self.fits.entry(domain).or_default();
        self.promising -= usize::from(*fits >= minimum);
        *fits -= wanted.min(*sum);
        *sum = *sum + u64::from(room) - u64::from(old);
        *fits += wanted.min(*sum);
        self.promising += usize::from(*fits >= minimum);
    }
}
