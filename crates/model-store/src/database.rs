//! The state that all connections share, and how a call reaches it.

use std::{
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use sluice_model::Time;
use sluice_queue::term::{Clock, Error, Wakes};
use tokio::sync::{Notify, watch};

use crate::{
    Hook,
    locks::{Lock, Locks, TransactionId},
    tables::Tables,
};

#[derive(Default)]
pub(crate) struct State {
    /// What is committed.
    pub(crate) tables: Tables,
    pub(crate) locks: Locks,
    pub(crate) refusals: Vec<String>,
}

struct Database {
    clock: Clock,
    state: Mutex<State>,
    /// Tells those who wait for locks that a transaction has ended.
    locks_changed: Notify,
    wakes: watch::Sender<Wakes>,
}

#[derive(Clone)]
pub(crate) struct Connection {
    database: Arc<Database>,
    hook: Option<Arc<dyn Hook>>,
}

impl Connection {
    pub(crate) fn new(clock: Clock) -> Self {
        let database = Arc::new(Database {
            clock,
            state: Mutex::default(),
            locks_changed: Notify::new(),
            wakes: watch::Sender::default(),
        });
        Self {
            database,
            hook: None,
        }
    }

    pub(crate) fn with_hook(&self, hook: Arc<dyn Hook>) -> Self {
        Self {
            database: self.database.clone(),
            hook: Some(hook),
        }
    }

    pub(crate) fn wakes(&self) -> &watch::Sender<Wakes> {
        &self.database.wakes
    }

    /// Runs `work` with no hook, and without regard to locks.
    pub(crate) fn at_once<T>(&self, work: impl FnOnce(&mut State, Time) -> T) -> T {
        work(&mut self.state(), (self.database.clock)())
    }

    /// A call that is a transaction by itself. It waits until nobody holds any of `locks`.
    pub(crate) async fn call<T>(
        &self,
        name: &'static str,
        locks: &[Lock],
        work: impl FnOnce(&mut State, Time) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.call_in(None, name, locks, work).await
    }

    /// A call that, if it is within a transaction, keeps `locks` until that ends.
    pub(crate) async fn call_in<T>(
        &self,
        transaction: Option<TransactionId>,
        name: &'static str,
        locks: &[Lock],
        work: impl FnOnce(&mut State, Time) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if let Some(hook) = &self.hook {
            hook.before(name).await?;
        }
        self.acquire(transaction, locks).await?;
        let outcome = self.at_once(work);
        if let Some(hook) = &self.hook {
            hook.after(name).await?;
        }
        outcome
    }

    /// Frees a transaction's locks. What it has not yet put in the tables is lost.
    pub(crate) fn end(&self, transaction: TransactionId) {
        self.state().locks.end(transaction);
        self.announce_free_locks();
    }

    pub(crate) fn announce_free_locks(&self) {
        self.database.locks_changed.notify_waiters();
    }

    async fn acquire(
        &self,
        transaction: Option<TransactionId>,
        locks: &[Lock],
    ) -> Result<(), Error> {
        loop {
            let changed = pin!(self.database.locks_changed.notified());
            let Some(look_again_at) = self.state().locks.try_acquire(transaction, locks)? else {
                return Ok(());
            };
            let _ = tokio::time::timeout_at(look_again_at, changed).await;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        (self.database.state.lock()).unwrap_or_else(PoisonError::into_inner)
    }
}
