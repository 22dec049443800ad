//! Views of the waiting jobs across all queues.

use super::{Backlog, ClassId, Measures, Rank};
use crate::tenants::QueueId;

use sluice_model::JobId;

impl Backlog {
    /// Notes a change in a class's places, and whether it was and is in line.
    pub(super) fn index(&mut self, id: ClassId, measures: Measures, listed: (bool, bool)) {
        self.touch(measures.queue);
        if listed.0 == listed.1 {
            return;
        }
        let classes = self.priorities.entry(measures.priority).or_default();
        if listed.1 {
            *classes += 1;
            self.shapes.insert((measures.shape, id));
        } else {
            *classes -= 1;
            if *classes == 0 {
                self.priorities.remove(&measures.priority);
            }
            self.shapes.remove(&(measures.shape, id));
        }
    }

    pub(crate) fn touch(&mut self, queue: QueueId) {
        if !self.touched.0.contains(queue) {
            self.touched.0.set(queue, true);
            self.touched.1.push(queue);
        }
    }

    pub(crate) fn pop_touched(&mut self) -> Option<QueueId> {
        let queue = self.touched.1.pop()?;
        self.touched.0.set(queue, false);
        Some(queue)
    }

    /// The queue with jobs in line, if there is just one.
    pub(crate) fn sole_tenant(&self) -> Option<QueueId> {
        let queue = self.line.first()?.queue;
        (self.line.last()?.queue == queue).then_some(queue)
    }

    /// The queues with jobs in line.
    pub(crate) fn tenants(&self) -> impl Iterator<Item = QueueId> {
        let from = |queue| Some(self.line.range(Rank::front(queue)..).next()?.queue);
        std::iter::successors(from(0), move |&last| from(last + 1))
    }

    /// Whether the class has one job, and its queue no other in line.
    pub(crate) fn is_only_job(&self, id: ClassId) -> bool {
        let class = self
            .classes
            .get(&id)
            .filter(|class| class.members.len() == 1);
        class
            .and_then(|class| class.listed)
            .is_some_and(|(rank, _)| {
                self.next_in_line(rank.queue, None) == Some(rank)
                    && self.next_in_line(rank.queue, Some(rank)).is_none()
            })
    }

    /// Up to `most` displaced jobs, by priority and age. The queues take turns at those places.
    pub(crate) fn displaced(&self, most: usize) -> Vec<Rank> {
        let all = Vec::from_iter(self.displaced.iter().copied());
        let lines = all.chunk_by(|a, b| a.queue == b.queue);
        let mut dealt = Vec::from_iter(lines.flat_map(|line| line.iter().take(most).enumerate()));
        let seniority = |rank: &Rank| (rank.priority, rank.submitted_at, rank.job);
        dealt.sort_unstable_by_key(|&(at, rank)| (at, seniority(rank)));
        let mut ranks = Vec::from_iter(dealt.into_iter().take(most).map(|(_, rank)| *rank));
        ranks.sort_unstable_by_key(seniority);
        ranks
    }

    pub(crate) fn top_priority(&self) -> Option<i32> {
        self.priorities.keys().next_back().copied()
    }

    pub(crate) fn shape(&self, id: ClassId) -> Option<u64> {
        Some(self.classes.get(&id)?.measures.shape)
    }

    fn of_shapes_from(&self, shape: u64) -> impl Iterator<Item = (u64, Rank)> {
        let classes = self.shapes.range((shape, ClassId::Like(0))..);
        classes.filter_map(|&(shape, id)| Some((shape, self.rank_of_head(id)?)))
    }

    /// The queue of each class of a shape.
    pub(crate) fn tenants_of(&self, shape: u64) -> impl Iterator<Item = QueueId> {
        let classes = self.of_shapes_from(shape).take_while(move |c| c.0 == shape);
        classes.map(|(_, rank)| rank.queue)
    }

    /// A job of each shape in line, or each head that is fresh. None is fresh afterwards.
    pub(crate) fn samples(&mut self, only_fresh: bool) -> Vec<JobId> {
        let fresh = std::mem::take(&mut self.fresh);
        if only_fresh {
            return fresh.into_iter().map(|rank| rank.job).collect();
        }
        let from = |shape| self.of_shapes_from(shape).next();
        let firsts = std::iter::successors(from(0), |last| from(last.0.checked_add(1)?));
        firsts.map(|(_, rank)| rank.job).collect()
    }
}
