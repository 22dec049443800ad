//! What makes jobs alike, and how long such jobs have run.

use std::{sync::Arc, time::Duration};

use crate::{Namespace, Time};

/// A hash that stands for something that jobs have in common. It is stored, so it must not change
/// from one build to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Fingerprint(pub u64);

/// One way in which a job is like others of its namespace, such as the CronJob that made it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SimilarityKey {
    pub id: Fingerprint,
    /// Completes "like 14 earlier runs of". It is shown, and is no part of any history.
    pub label: Arc<str>,
}

impl SimilarityKey {
    /// How many of a job's similarity keys count.
    pub const MOST: usize = 4;
}

/// One attempt that has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PastRun {
    pub ran: Duration,
    /// It ended by itself. One that was stopped says only that it needed longer than `ran`.
    pub is_complete: bool,
    /// A hash of its pods' counts and requests.
    pub shape: u32,
    pub limit: Option<Duration>,
}

/// The latest runs of jobs that are alike in one way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunHistory {
    pub namespace: Namespace,
    pub key: Fingerprint,
    pub updated_at: Time,
    /// The newest is last.
    pub runs: Vec<PastRun>,
}
