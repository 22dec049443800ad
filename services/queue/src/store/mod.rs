//! The SQL of leaders, of submissions and of upkeep. That of controls and listings is in `api`.

mod batch;
mod commit;
mod connection;
mod controls;
mod intake;
mod joints;
mod lease;
mod load;
mod matchers;
mod outlook;
mod pools;
mod probations;
mod prune;
mod questions;
mod queues;
mod restore;
mod roaming;
mod shelves;
mod upkeep;
mod usage;
mod wakes;

pub(crate) use commit::{Changes, Commit};
pub(crate) use connection::{Users, open, pool};
pub(crate) use controls::Version;
pub(crate) use intake::{Entry, Intake, JointTerms, Receipt, Stored, Work};
pub(crate) use joints::arbitrate_for_ever;
pub(crate) use lease::Lease;
pub(crate) use matchers::{Hands, enlist};
pub(crate) use outlook::LineChanges;
pub(crate) use pools::largest_node;
pub(crate) use prune::prune_for_ever;
pub(crate) use questions::ask;
pub(crate) use queues::tenancy_since;
pub(crate) use shelves::{Fate, cancel_shelved};
pub(crate) use upkeep::keep_up_for_ever;
pub(crate) use wakes::{Wakes, listen_for_ever};

/// After a restore into another server, transactions' ids may be behind the log's positions.
const CATCH_UP: &str = "update sluice.log_clock set lead = last + 1 - next
     from (select max(position) as last from sluice.transitions) as log,
          (select pg_snapshot_xmax(pg_current_snapshot())::text::bigint as next) as server
     where last >= next + lead";

/// Any of these but a [refusal](Error::is_refusal) ends a leader's term. The controller then
/// reconnects, and a new one begins.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("the database failed: {0}")]
    Query(#[from] sqlx::Error),
    #[error("another controller is active for this cluster")]
    Taken,
    #[error("another cluster has a pool named {0}: give this one another name")]
    PoolTaken(sluice_model::PoolName),
    #[error("another leader has taken over this cluster, or the database was restored")]
    Deposed,
    #[error("a job was changed by something other than its leader")]
    Conflict,
    #[error("{what} cannot be read: {problem}")]
    Corrupt { what: String, problem: String },
}

impl Error {
    /// Whether Postgres objects to what was written, so that a new term would fare no better: a bad
    /// value (class 22), a constraint (23), a size limit (54) or a trigger's exception (P0).
    pub(crate) fn is_refusal(&self) -> bool {
        let Self::Query(sqlx::Error::Database(error)) = self else {
            return false;
        };
        (error.code()).is_some_and(|code| matches!(code.get(..2), Some("22" | "23" | "54" | "P0")))
    }
}

/// Reads a stored message into the model.
fn decode<W, M>(what: impl Fn() -> String, bytes: &[u8]) -> Result<M, Error>
where
    W: prost::Message + Default,
    M: TryFrom<W, Error: ToString>,
{
    let corrupt = |problem| Error::Corrupt {
        what: what(),
        problem,
    };
    let message = W::decode(bytes).map_err(|error| corrupt(error.to_string()))?;
    M::try_from(message).map_err(|error| corrupt(error.to_string()))
}
