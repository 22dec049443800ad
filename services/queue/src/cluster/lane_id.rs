//! Which lane a waiting job is in, and its rank there.

use std::{
    cmp::Reverse,
    hash::{DefaultHasher, Hash, Hasher},
};

use sluice_model::{Attempt, JobId, Time, WorkloadKey};

use crate::job::{Job, LineId, Record};

/// Priority, then age.
pub(super) type Rank = (Reverse<i32>, Time, JobId);

pub(super) fn rank_of(job: &Job) -> Rank {
    let record = &job.record;
    (
        Reverse(record.spec.priority),
        record.submitted_at,
        record.id,
    )
}

/// Equal for like jobs of one namespace. It is stored with their probation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LaneKey(pub i64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct LaneId {
    pub(super) key: LaneKey,
    /// Jobs that have been placed before wait apart, so that those which fail to start again and
    /// again cannot keep a new one from its first try.
    is_retry: bool,
}

impl LaneId {
    pub(super) fn of(job: &Job) -> Self {
        // Every field is named, so that whoever adds one must decide whether it makes jobs unlike.
        let Record {
            key:
                WorkloadKey {
                    namespace,
                    kind: _,
                    id: _,
                },
            spec,
            status,
            // What matters of its kind is whether its pods are yet to be made.
            kind: _,
            // These give its rank within the lane.
            id: _,
            submitted_at: _,
            // No placement depends on these.
            labels: _,
            name: _,
            steps: _,
            serials: _,
        } = &job.record;
        let (makes_pods, mut hasher) = (job.pods_to_create().is_some(), DefaultHasher::new());
        (namespace, spec.scheduling_key(), makes_pods).hash(&mut hasher);
        Self {
            key: LaneKey(hasher.finish().cast_signed()),
            is_retry: status.attempt > Attempt::FIRST,
        }
    }

    /// The line of its unseen jobs of one priority.
    pub(super) fn line(self, priority: i32) -> LineId {
        let mut hasher = DefaultHasher::new();
        (self, priority).hash(&mut hasher);
        LineId(hasher.finish().cast_signed())
    }

    /// The lane of first tries, and that of retries.
    pub(super) fn both(key: LaneKey) -> [Self; 2] {
        [false, true].map(|is_retry| Self { key, is_retry })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Position {
    pub(super) lane: LaneId,
    pub(super) rank: Rank,
}

impl Position {
    /// Absent unless the job is in line.
    pub(super) fn of(job: &Job) -> Option<Self> {
        job.is_in_line().then(|| Self {
            lane: LaneId::of(job),
            rank: rank_of(job),
        })
    }
}
