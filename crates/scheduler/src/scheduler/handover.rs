//! Keeping the promises of the matcher that planned the pool before.

use std::time::Duration;

use sluice_model::{JobId, NodeName, Time};

use super::Scheduler;
use crate::{
    graph::{Set, When},
    place::{HoldTime, Outlook, Search, Share},
};

impl Scheduler {
    pub(super) fn keep_promises(&mut self) {
        if self.handed_over.is_empty() {
            return;
        }
        // Whatever was planned without knowing of the promises gives way to them.
        let mut own: Vec<_> = self.reserved.iter().copied().collect();
        own.retain(|&id| (self.waiting(id)).is_some_and(|w| !self.backlog.is_honoured(w.1.class)));
        own.into_iter().for_each(|id| self.cancel_reservation(id));
        // A later start may count on the guessed end of an earlier one.
        let mut promises = std::mem::take(&mut self.handed_over);
        promises.sort_unstable();
        for (start, id, nodes) in promises {
            self.keep_promise(id, start, &nodes);
        }
        self.room_changed(false);
    }

    fn keep_promise(&mut self, id: JobId, start: Time, nodes: &[NodeName]) -> Option<()> {
        let (job, waiting) = self.waiting(id)?;
        if !job.demand.spec.may_reserve || waiting.nomination.is_some() {
            return None;
        }
        let hold_time = job.hold_time(self.estimate);
        let start = start.max(self.now + Duration::from_millis(1));
        let nodes = nodes.iter().filter_map(|name| self.fleet.find(name));
        let nodes = nodes.collect();
        self.cancel_reservation(id);
        let (start, shares) =
            self.beside_itself(id, |this| this.as_promised(id, hold_time, start, &nodes))?;
        self.begin_borrowing(id, self.now);
        self.reserve_at(id, hold_time, start, shares);
        let waiting = self.jobs.get_mut(&id)?.waiting.as_mut()?;
        let reservation = waiting.reservation.as_mut()?;
        reservation.told.clone_from(&reservation.shares);
        waiting.is_gathering = true;
        self.backlog.honour(waiting.class);
        Some(())
    }

    /// Room on `nodes` at `start`, or else anywhere and no later.
    fn as_promised(
        &self,
        id: JobId,
        hold_time: HoldTime,
        start: Time,
        nodes: &Set,
    ) -> Option<(Time, Vec<Share>)> {
        let (fleet, ask) = (&self.fleet, &self.waiting(id)?.1.ask);
        let (caps, window) = (&self.caps(id, Time::NEVER), hold_time.window(start));
        if window.start >= window.end {
            return None;
        }
        let search = Search::new(fleet, ask, When::During(window)).within(caps);
        let there = search.among(Some(nodes)).least();
        let outlook = Outlook {
            fleet,
            ask,
            hold_time,
            caps,
            draining: None,
        };
        (there.map(|shares| (start, shares)))
            .or_else(|| outlook.earliest(self.now, self.now, start))
    }
}
