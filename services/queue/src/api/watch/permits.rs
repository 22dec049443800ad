//! Limits on how many watches are open on this replica.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tonic::Status;

use crate::api::errors::exhausted;

const MOST: usize = 1000;
const MOST_PER_USER: usize = 100;
const RETRY_AFTER: Duration = Duration::from_secs(5);

/// How many watches each user has open.
#[derive(Clone, Default)]
pub(super) struct Permits(Arc<Mutex<HashMap<String, usize>>>);

/// The right to keep one watch open. It is given back when it is dropped.
pub(super) struct Permit {
    permits: Permits,
    user: String,
}

impl Permits {
    pub(super) fn take(&self, user: String) -> Result<Permit, Status> {
        let mut taken = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if taken.get(&user).is_some_and(|&own| own >= MOST_PER_USER) {
            let message = format!(
                "{user:?} has {MOST_PER_USER} watches open; close some, or watch many jobs in one"
            );
            return Err(exhausted(message, RETRY_AFTER));
        }
        if taken.values().sum::<usize>() >= MOST {
            let message = format!("this server has {MOST} watches open; try again");
            return Err(exhausted(message, RETRY_AFTER));
        }
        *taken.entry(user.clone()).or_default() += 1;
        let permits = self.clone();
        Ok(Permit { permits, user })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut taken = self
            .permits
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        match taken.get_mut(&self.user) {
            Some(own) if *own > 1 => *own -= 1,
            _ => drop(taken.remove(&self.user)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_user_and_the_replica_have_a_limit_and_permits_come_back() {
        let permits = Permits::default();
        let take = |user: usize| permits.take(user.to_string());
        let mut held: Vec<_> = (0..MOST_PER_USER).map(|_| take(0).unwrap()).collect();
        assert!(take(0).is_err());
        held.extend((MOST_PER_USER..MOST).map(|user| take(user).unwrap()));
        assert!(take(1).is_err());
        held.swap_remove(0);
        assert!(take(0).is_ok());
        held.clear();
        assert!(permits.0.lock().unwrap().is_empty());
    }
}
