//! Which work is within a guarantee, and which only borrows.

use super::{QueueId, Tenant, Tenants};
use crate::{
    fleet::{Fleet, Load, Meter},
    graph::Filter,
    place::Ask,
};

/// How deep a cut in a queue's running work would go. Each is worse than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cut {
    /// The queue would still have its guarantee.
    Borrowed,
    /// The work does not fit in the guarantee, but without it the queue is below that.
    Straddling,
    /// The work is within its queue's guarantee, but also holds a resource which that does not
    /// name, and which the taker's does. Or its anti-affinity keeps the taker off other room.
    Trespassing,
    Guaranteed,
}

impl Tenant {
    /// What is left of each guarantee that bears on `ask`, and how much of it `ask` needs.
    pub(crate) fn headroom(&self, ask: &Ask) -> impl Iterator<Item = (Meter, i128, i128)> {
        let meters = self.guaranteed.iter();
        let left = meters.map(|(meter, all)| (meter, all - self.used().get(meter)));
        left.map(|(meter, left)| (meter, left, ask.least(meter.resource)))
            .filter(|&(_, _, need)| need > 0)
    }

    /// Whether its guarantee covers the minimum of `ask`, on some of the nodes that accept it.
    /// `min_resources` is what it is charged already for the job's pods to come.
    pub(crate) fn covers(&self, fleet: &Fleet, ask: &Ask, min_resources: Option<&Load>) -> bool {
        let holds_in = |scope| {
            let mut meters = self.headroom(ask).filter(|entry| entry.0.scope == scope);
            meters.all(|(of, left, need)| need <= left + min_resources.map_or(0, |it| it.get(of)))
        };
        let reaches = |scope| {
            ask.kinds.iter().any(|kind| {
                let nodes = Filter::of(&fleet.eligibility(&kind.eligibility_id).nodes);
                !nodes.and([fleet.scopes.nodes(scope)]).is_empty()
            })
        };
        let mut scopes = self.headroom(ask).map(|entry| entry.0.scope);
        scopes.any(|scope| holds_in(scope) && scope.is_none_or(reaches)) && holds_in(None)
    }

    pub(super) fn has_headroom(&self) -> bool {
        (self.guaranteed.iter()).any(|(meter, all)| self.used().get(meter) < all)
    }

    fn names(&self, meter: Meter) -> bool {
        self.guaranteed.iter().any(|(named, _)| named == meter)
    }

    /// Whether `load` holds what `owner` is guaranteed and needs for `ask`, and this queue is not.
    fn trespasses(&self, fleet: &Fleet, load: &Load, owner: &Self, ask: &Ask) -> bool {
        let rank = |meter: Meter| {
            let name = fleet.graph.name(meter.resource);
            (!name.contains('/'), meter.scope.is_none(), name)
        };
        // A guarantee of a quarter of the GPUs is taken to come with a quarter of the CPUs.
        let is_implied = |meter: Meter| {
            let mut used = Load::default();
            used.raise(meter, self.used().get(meter));
            matches!(rank(meter), (true, true, _))
                && fleet.dominant_share(&[&used]) <= fleet.dominant_share(&[&self.guaranteed])
        };
        // Where each trespasses on the other, the scarcer resource wins, or they would take turns.
        let is_outranked = |meter: Meter| {
            self.guaranteed.iter().any(|(ours, _)| {
                rank(ours) < rank(meter) && !owner.names(ours) && ask.least(ours.resource) > 0
            })
        };
        owner.headroom(ask).any(|(meter, ..)| {
            load.get(meter) > 0 && !self.names(meter) && !is_implied(meter) && !is_outranked(meter)
        })
    }

    fn cut(&self, load: &Load) -> Cut {
        let meters = self.guaranteed.iter();
        let cuts = meters.filter_map(|(meter, guaranteed)| {
            let held = self.total.now.get(meter) - self.total.kept.get(meter);
            let (taken, over) = (load.get(meter), held - guaranteed);
            (taken > 0).then_some(match over {
                ..=0 => Cut::Guaranteed,
                _ if over < taken => Cut::Straddling,
                _ => Cut::Borrowed,
            })
        });
        cuts.min().unwrap_or(Cut::Borrowed)
    }
}

impl Tenants {
    /// The lowest queue, from the job's own upwards, whose guarantee covers it.
    pub(crate) fn guarantor(
        &self,
        fleet: &Fleet,
        ask: &Ask,
        min_resources: Option<&Load>,
    ) -> Option<QueueId> {
        let mut path = self.path(ask.queue).take_while(|_| self.has_guarantees);
        path.find(|&queue| self[queue].covers(fleet, ask, min_resources))
    }

    /// The lowest queue, from this one upwards, whose guarantee covers all of a `minResources`.
    pub(crate) fn min_resources_guarantor(
        &self,
        queue: QueueId,
        min_resources: &Load,
    ) -> Option<QueueId> {
        self.path(queue).find(|&queue| {
            let tenant = &self[queue];
            let named = || (tenant.guaranteed.iter()).filter(|&(of, _)| min_resources.get(of) > 0);
            named().next().is_some()
                && named().all(|(of, all)| tenant.used().get(of) + min_resources.get(of) <= all)
        })
    }

    /// About how much the queues outside `owner` hold in this pool beyond their guarantees.
    pub(crate) fn borrowed_outside(&self, owner: QueueId, meter: Meter) -> i128 {
        let others = self.ids().filter(|&queue| !self.is_under(queue, owner));
        let borrowed = others.map(|queue| {
            let tenant = &self[queue];
            let here = tenant.own.now.get(meter) - tenant.elsewhere.get(meter);
            let over = match self.is_under(owner, queue) {
                true => here,
                false => tenant.used().get(meter) - tenant.guaranteed.get(meter),
            };
            here.min(over).max(0)
        });
        borrowed.sum()
    }

    /// Whether some guarantee, from the queue's own upwards, is not all in use.
    pub(crate) fn has_headroom(&self, queue: QueueId) -> bool {
        self.path(queue).any(|queue| self[queue].has_headroom())
    }

    /// Whether `load` is within the guarantee of its queue, or of one above it.
    pub(crate) fn is_guaranteed(&self, queue: QueueId, load: &Load) -> bool {
        (self.path(queue)).any(|queue| self[queue].cut(load) == Cut::Guaranteed)
    }

    /// What taking `load` from a queue for `ask` would do to the queues that lose it.
    /// `guarantor` is the queue whose guarantee is being reclaimed, if one is.
    pub(crate) fn cut(
        &self,
        fleet: &Fleet,
        (from, load): (QueueId, &Load),
        (ask, guarantor): (&Ask, Option<QueueId>),
    ) -> Cut {
        let losers = (self.path(from)).take_while(|&queue| !self.is_under(ask.queue, queue));
        let cuts = losers.map(|queue| match (self[queue].cut(load), guarantor) {
            (Cut::Guaranteed, Some(owner))
                if self[queue].trespasses(fleet, load, &self[owner], ask) =>
            {
                Cut::Trespassing
            }
            (cut, _) => cut,
        });
        cuts.max().unwrap_or(Cut::Borrowed)
    }
}
