//! Replays traces through the scheduler on virtual time.
