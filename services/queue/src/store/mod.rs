//! All of the queue's SQL.
//!
//! `term` gives leaders their store, `callers` gives the public API its own, and a few loops keep
//! the database in order. Statements are checked when they are compiled, against the entries in
//! `/.sqlx`: after changing one, run `.ci/prepare-sql`. Those that write many rows use `batch!`.

mod batch;
mod callers;
mod commit;
mod connection;
mod controls;
mod dry_runs;
mod estimates;
mod intake;
mod jobs;
mod joints;
mod lease;
mod load;
mod matchers;
mod migratable;
mod pools;
mod probations;
mod prune;
mod queues;
mod resize;
mod restore;
mod shelves;
mod term;
mod types;
mod upkeep;
mod usage;
mod wakes;

use std::collections::BTreeMap;

pub(crate) use callers::*;
pub(crate) use connection::{Users, open, pool};
pub(crate) use dry_runs::DryRuns;
pub(crate) use intake::{CheckedSubmission, Intake, JointTerms, Receipt, Stored, Work};
pub(crate) use joints::arbitrate_for_ever;
use lease::Lease;
pub(crate) use prune::prune_for_ever;
pub(crate) use resize::PodCharge;
use sqlx::PgPool;
pub(crate) use types::Timestamp;
pub(crate) use upkeep::keep_up_for_ever;
pub(crate) use wakes::listen_for_ever;

use crate::term::Error;

type Result<T, E = Error> = std::result::Result<T, E>;

/// The database, through the connections that are set aside for leaders and for other services.
#[derive(Clone)]
pub(crate) struct Postgres(pub(crate) PgPool);

impl Postgres {
    /// Records that a matcher is alive, or is leaving.
    pub(crate) async fn enlist(&self, address: &str, is_leaving: bool) -> Result<()> {
        matchers::enlist(&self.0, address, is_leaving).await
    }

    /// The most of each resource on any one node of any pool.
    pub(crate) async fn largest_node(&self) -> Result<BTreeMap<String, u64>> {
        pools::largest_node(&self.0).await
    }

    /// Absent for a pod that has no slot.
    pub(crate) async fn pod_charge(&self, pod_uid: &str) -> Result<Option<PodCharge>> {
        resize::pod_charge(&self.0, pod_uid).await
    }
}

impl From<sqlx::Error> for Error {
    /// A refusal is a bad value (class 22), a constraint (23), a size limit (54) or a trigger's exception (P0).
    fn from(error: sqlx::Error) -> Self {
        let code = error.as_database_error().and_then(|it| it.code());
        match code.as_deref().and_then(|code| code.get(..2)) {
            Some("22" | "23" | "54" | "P0") => Self::Refused(error.to_string()),
            _ => Self::Unavailable(error.to_string()),
        }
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
