//! Ending a pass early, so that the like jobs which wait unseen behind a start get their turn.

use std::time::Duration;

use rustc_hash::FxHashSet;
use sluice_model::Time;

use crate::tenants::QueueId;

/// Once plans have ended early for this long without a pause, one goes on for the other queues.
const LONGEST_RUN: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Breaks {
    /// When the present run of plans that ended early began.
    since: Option<Time>,
    /// The queues that get no more turns in a plan that goes on.
    done: FxHashSet<QueueId>,
}

impl Breaks {
    /// Notes a start that has unseen jobs behind it, and says whether the pass ends there.
    pub(super) fn ends_pass(&mut self, queue: QueueId, now: Time) -> bool {
        let goes_on = self.since.is_some_and(|since| since + LONGEST_RUN <= now);
        if goes_on {
            self.done.insert(queue);
        }
        !goes_on
    }

    pub(super) fn is_done(&self, queue: QueueId) -> bool {
        !self.done.is_empty() && self.done.contains(&queue)
    }

    /// Says whether the plan that is ending passed some queue over.
    pub(super) fn end_plan(&mut self, is_cut_short: bool, now: Time) -> bool {
        self.since = is_cut_short.then(|| self.since.unwrap_or(now));
        !std::mem::take(&mut self.done).is_empty()
    }
}
