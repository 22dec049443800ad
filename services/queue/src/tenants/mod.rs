//! What queues permit, and what they are charged. No I/O.

mod ledger;
#[cfg(test)]
mod tests;
mod tree;

pub use self::{
    ledger::{Account, Backlog, Holdings, Remote},
    tree::Specs,
};
pub(crate) use self::{
    ledger::{Charge, Ledger},
    tree::{Tenancy, Tenant},
};
