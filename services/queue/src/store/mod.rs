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
mod term;
mod upkeep;
mod usage;
mod wakes;

use commit::Commit;
pub(crate) use connection::{Users, open, pool};
pub(crate) use intake::{Entry, Intake, JointTerms, Receipt, Stored, Work};
pub(crate) use joints::arbitrate_for_ever;
use lease::Lease;
pub(crate) use matchers::enlist;
pub(crate) use pools::largest_node;
pub(crate) use prune::prune_for_ever;
pub(crate) use questions::ask;
pub(crate) use queues::tenancy_since;
pub(crate) use shelves::cancel_shelved;
pub(crate) use term::Postgres;
pub(crate) use upkeep::keep_up_for_ever;
pub(crate) use wakes::listen_for_ever;

pub(crate) use crate::term::Error;

/// After a restore into another server, transactions' ids may be behind the log's positions.
const CATCH_UP: &str = "update sluice.log_clock set lead = last + 1 - next
     from (select max(position) as last from sluice.transitions) as log,
          (select pg_snapshot_xmax(pg_current_snapshot())::text::bigint as next) as server
     where last >= next + lead";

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
