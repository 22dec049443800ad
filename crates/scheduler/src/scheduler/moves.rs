//! Moving an empty slot off a node where its job's pod has failed.
//!
//! A move takes only room that nobody waits for, and no job waits for a move.

use sluice_model::{Demand, JobId, Placement, Start, Time};

use super::Scheduler;
use crate::{
    fleet::{Booking, Owner},
    graph::{Filter, Horizon, Set, When, Window},
    place::{Ask, Search, Share},
};

impl Scheduler {
    /// Tries once for each of the job's movable slots.
    pub(super) fn move_slots(&mut self, id: JobId) -> Option<Start> {
        let demand = &mut self.jobs.get_mut(&id)?.demand;
        let mut movable = std::mem::take(&mut demand.retry.as_mut()?.movable);
        movable.retain(|slot| !demand.leaving.contains(slot));
        movable.sort_by_key(|slot| slot.role);
        let mut start = Start {
            job: id,
            attempt: demand.attempt,
            placements: Vec::new(),
            backfill: false,
            vacates: Vec::new(),
        };
        for like in movable.chunk_by(|a, b| a.role == b.role) {
            let job = self.jobs.get(&id)?;
            let one = Demand {
                wanted: vec![(like[0].role, 1)],
                minimum: 1,
                ..job.demand.clone()
            };
            let Some(ask) = Ask::new(&one, job.queue, &mut self.fleet) else {
                continue;
            };
            let nodes = self.destinations(&one, &ask);
            for slot in like.iter().filter(|_| !nodes.is_empty()) {
                if let Some(placement) = self.move_slot(id, slot, &ask, &nodes) {
                    start.vacates.push(slot.clone());
                    start.placements.push(placement);
                }
            }
        }
        (!start.vacates.is_empty()).then(|| {
            self.room_changed(true);
            start
        })
    }

    /// The nodes with room that nothing has failed on, and that are promised to nobody.
    fn destinations(&self, demand: &Demand, ask: &Ask) -> Set {
        let fleet = &self.fleet;
        let failed = demand.retry.iter().flat_map(|retry| &retry.avoid);
        let failed: Set = failed.filter_map(|name| fleet.find(name)).collect();
        let roomy = ask.kinds.iter().flat_map(|kind| {
            Filter::of(&fleet.eligibility(&kind.eligibility_id).nodes)
                .and(fleet.graph.with_room(&kind.pod.request, Horizon::Now))
        });
        let sound = roomy.filter(|&node| {
            !failed.contains(node)
                && !fleet.promised.contains(node)
                && fleet.node(node).is_some_and(|node| !node.avoided)
        });
        sound.collect()
    }

    fn move_slot(
        &mut self,
        id: JobId,
        slot: &Placement,
        ask: &Ask,
        nodes: &Set,
    ) -> Option<Placement> {
        let job = self.jobs.get_mut(&id)?;
        let at = job.demand.held.iter().position(|held| held == slot)?;
        let (queue, hold) = (job.queue, &mut job.running.as_mut()?.hold);
        let spot = (self.fleet.vertex(&slot.node), slot.numa_nodes);
        let old = (self.fleet).lift_pod(hold, spot, &ask.parts[0].pod.shape)?;
        let new = self.room_instead(id, &old, ask, nodes);
        let booking = new.map_or(
            old.clone(),
            |Share {
                 node, numa_nodes, ..
             }| Booking {
                node,
                numa_nodes,
                ..old.clone()
            },
        );
        self.charge(queue, &self.fleet.load([&old]), -1);
        self.charge(queue, &self.fleet.load([&booking]), 1);
        let job = self.jobs.get_mut(&id)?;
        (self.fleet).put_back(&mut job.running.as_mut()?.hold, vec![booking]);
        let held = &mut job.demand.held[at];
        (held.node, held.numa_nodes) = (self.fleet.name(new?.node)?.clone(), new?.numa_nodes);
        Some(held.clone())
    }

    fn room_instead(&mut self, id: JobId, old: &Booking, ask: &Ask, nodes: &Set) -> Option<Share> {
        let end = self.latest_end(self.jobs.get(&id)?);
        let caps = self.caps_in_exchange(ask, &self.fleet.load([old]));
        let search = Search::new(&self.fleet, ask, When::During(Window::until(end)));
        let shares = search.within(&caps).among(Some(nodes)).start()?;
        let (pods, window) = (ask.bookings(&shares), Window::until(Time::NEVER));
        let is_harmless = !self.upsets_any_reservation(Owner::Job(id), pods.collect(), window);
        shares.first().copied().filter(|_| is_harmless)
    }
}
