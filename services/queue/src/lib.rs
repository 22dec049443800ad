//! Keeps jobs in Postgres and commits their placements.
