//! Shares a fixed number of permits between tenants, so that a flood from one delays the others little.
//!
//! A caller first takes one of its tenant's permits, and only then queues for a common one. So however
//! many calls a tenant makes, only a few of them are ever ahead of another's.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(crate) struct FairSemaphore {
    each: usize,
    common: Arc<Semaphore>,
    tenants: Mutex<HashMap<String, Weak<Semaphore>>>,
}

/// Is given back when it is dropped.
pub(crate) struct Permit {
    _held: Option<(OwnedSemaphorePermit, OwnedSemaphorePermit)>,
}

impl FairSemaphore {
    pub(crate) fn new(each: usize, in_all: usize) -> Arc<Self> {
        Arc::new(Self {
            each,
            common: Arc::new(Semaphore::new(in_all)),
            tenants: Mutex::default(),
        })
    }

    pub(crate) async fn take(&self, tenant: &str) -> Permit {
        // Neither is ever closed.
        let own = self.semaphore_of(tenant).acquire_owned().await.ok();
        let common = self.common.clone().acquire_owned().await.ok();
        Permit {
            _held: own.zip(common),
        }
    }

    /// Absent if the caller would have to wait.
    pub(crate) fn try_take(&self, tenant: &str) -> Option<Permit> {
        let own = self.semaphore_of(tenant).try_acquire_owned().ok()?;
        let common = self.common.clone().try_acquire_owned().ok()?;
        Some(Permit {
            _held: Some((own, common)),
        })
    }

    fn semaphore_of(&self, tenant: &str) -> Arc<Semaphore> {
        let mut tenants = self.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(permits) = tenants.get(tenant).and_then(Weak::upgrade) {
            return permits;
        }
        tenants.retain(|_, permits| permits.strong_count() > 0);
        let permits = Arc::new(Semaphore::new(self.each));
        tenants.insert(tenant.into(), Arc::downgrade(&permits));
        permits
    }
}

#[cfg(test)]
mod tests {
    use futures::poll;

    use super::*;

    #[tokio::test]
    async fn a_newcomer_goes_ahead_of_a_flood() {
        let permits = FairSemaphore::new(1, 1);
        let first = permits.take("flood").await;
        let mut flood: Vec<_> = (0..9).map(|_| Box::pin(permits.take("flood"))).collect();
        for call in &mut flood {
            assert!(poll!(call).is_pending());
        }
        let mut newcomer = Box::pin(permits.take("newcomer"));
        assert!(poll!(&mut newcomer).is_pending());
        drop(first);
        for call in &mut flood {
            assert!(poll!(call).is_pending());
        }
        assert!(poll!(&mut newcomer).is_ready());
    }

    #[test]
    fn a_tenant_at_its_most_leaves_room_and_is_forgotten_once_idle() {
        let permits = FairSemaphore::new(1, 2);
        let held = permits.try_take("a");
        assert!(permits.try_take("a").is_none() && permits.try_take("b").is_some());
        drop(held);
        assert!(permits.try_take("c").is_some());
        assert_eq!(permits.tenants.lock().unwrap().len(), 1);
    }
}
