//! What an operator does to the database: restoring it, letting its disk fill, and upgrading it.

mod full_disk;
pub(crate) mod isolation;
mod restore;
mod upgrade;
