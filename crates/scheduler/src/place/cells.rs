//! Choosing the cells of one node that a pod is bound to.

use rustc_hash::FxHashMap;
use sluice_model::CellSet;

use super::{Kind, Search};
use crate::{
    fleet::{Cell, CellNeed, Pod},
    graph::{Amounts, ResourceId, VertexId, When},
};

const ANY: CellSet = CellSet(u64::MAX);

/// How much of each stock, of nodes and of cells, some pods take.
pub(super) type Taken = FxHashMap<(VertexId, ResourceId), u64>;

pub(super) fn note(taken: &mut Taken, footprint: Vec<(VertexId, Amounts)>) {
    for (vertex, amounts) in footprint {
        for (resource, amount) in amounts {
            let sum = taken.entry((vertex, resource)).or_default();
            *sum = sum.saturating_add(amount);
        }
    }
}

/// Which cells a pod is to have. An empty set leaves the choice open.
#[derive(Clone, Copy)]
pub(super) enum Aim {
    Exactly(CellSet),
    Rather(CellSet),
    FreeAlready,
}

impl Aim {
    pub(super) const ANYWHERE: Self = Self::Rather(CellSet(0));
}

/// One node as a search sees it, with some more pods on it.
struct Seating<'s, 'a> {
    search: &'s Search<'a>,
    pod: &'s Pod,
    node: VertexId,
    free_already: bool,
    more: Taken,
}

impl<'a> Search<'a> {
    /// How many of `most` pods the cells of `node` have room for.
    pub(super) fn room_in_cells(
        &self,
        pod: &Pod,
        node: VertexId,
        free_already: bool,
        most: u32,
    ) -> u32 {
        let mut seating = self.seating(pod, node, free_already);
        let seated = (0..most).map_while(|_| {
            let footprint = self.fleet.footprint(pod, node, seating.choose(ANY)?);
            note(&mut seating.more, footprint);
            Some(())
        });
        seated.count() as u32
    }

    /// Whether any node has room for one pod of `kind`.
    pub(crate) fn has_room_for(&self, kind: &Kind) -> bool {
        (self.candidates(kind).into_iter()).any(|node| self.room(kind, node, false) > 0)
    }

    pub(super) fn cells_for(&self, pod: &Pod, node: VertexId, aim: Aim) -> Option<CellSet> {
        let seating = self.seating(pod, node, matches!(aim, Aim::FreeAlready));
        match aim {
            Aim::FreeAlready | Aim::Exactly(CellSet(0)) => seating.choose(ANY),
            Aim::Rather(cells) => seating.choose(cells).or_else(|| seating.choose(ANY)),
            Aim::Exactly(cells) => {
                (seating.choose(cells).is_some() && seating.fits(cells)).then_some(cells)
            }
        }
    }

    fn seating<'s>(&'s self, pod: &'s Pod, node: VertexId, free_already: bool) -> Seating<'s, 'a> {
        Seating {
            search: self,
            pod,
            node,
            free_already,
            more: Taken::default(),
        }
    }
}

impl Seating<'_, '_> {
    fn left(&self, vertex: VertexId, resource: ResourceId) -> u64 {
        let when = self.search.when_on(self.node, vertex, self.free_already);
        let more = self.more.get(&(vertex, resource)).copied().unwrap_or(0);
        (self.search.left(self.node, vertex, resource, when)).saturating_sub(more)
    }

    fn has(&self, vertex: VertexId, amounts: &Amounts) -> bool {
        (amounts.iter()).all(|&(resource, amount)| self.left(vertex, resource) >= amount)
    }

    /// The node is asked too, which sees to it that its other pods fit in the other cells.
    fn fits(&self, cells: CellSet) -> bool {
        let footprint = self.search.fleet.footprint(self.pod, self.node, cells);
        (footprint.iter()).all(|(vertex, amounts)| self.has(*vertex, amounts))
    }

    fn choose(&self, among: CellSet) -> Option<CellSet> {
        let need = self.pod.numa.as_deref()?;
        let cells = self.search.fleet.cells_in(self.node, among);
        let open = cells.filter(|cell| self.has(cell.vertex, &need.booking));
        let chosen = if need.is_exclusive {
            self.cover(need, open.collect())?
        } else {
            // The cell with the most pods, which leaves whole ones for those that need them.
            let left = |cell: &&Cell| {
                Vec::from_iter((need.booking.iter()).map(|&(of, _)| self.left(cell.vertex, of)))
            };
            open.min_by_key(left)?.alone()
        };
        self.fits(chosen).then_some(chosen)
    }

    /// Few cells that have the need between them: as few as can, if cells are alike.
    fn cover(&self, need: &CellNeed, mut open: Vec<&Cell>) -> Option<CellSet> {
        let fleet = self.search.fleet;
        let after = |lacking: &Amounts, cell: &Cell| -> Amounts {
            let offers = |of| fleet.graph.free(cell.vertex, of, When::Empty);
            let less = |&(of, amount): &(_, u64)| (of, amount.saturating_sub(offers(of)));
            lacking.iter().map(less).collect()
        };
        let (mut lacking, mut chosen) = (need.amounts.clone(), CellSet::default());
        loop {
            let best = (0..open.len()).min_by_key(|&at| {
                let cell = open[at];
                let still = after(&lacking, cell).into_iter().zip(&need.amounts);
                let still = still.map(|(lack, all)| (u128::from(lack.1) << 32) / u128::from(all.1));
                // A reservation leaves idle cells to others, unless it would be trusting a guess.
                let is_busy = fleet.graph.in_use().contains(cell.vertex);
                let is_worse = is_busy == fleet.uncertain.contains(self.node);
                let devices = fleet.graph.capacity(cell.vertex).count();
                (still.sum::<u128>(), is_worse, devices)
            });
            let cell = open.remove(best?);
            lacking = after(&lacking, cell);
            chosen.0 |= cell.alone().0;
            if lacking.iter().all(|lack| lack.1 == 0) {
                return Some(chosen);
            }
        }
    }
}
