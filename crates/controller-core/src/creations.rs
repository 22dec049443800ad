//! The queue's orders to create the objects of submitted jobs.

use std::sync::Arc;

use sluice_model::fair::{Slots, Turns};
use sluice_model::{Attempt, AttemptToken};
use sluice_proto::internal::Creation;

use crate::{in_flight::RequestId, tables::Map};

#[derive(Default)]
pub(crate) struct Creations {
    waiting: Turns<(AttemptToken, Creation)>,
    /// By token, each job's newest order that is not done, with its request once it has one.
    newest: Map<Arc<str>, (Attempt, Option<RequestId>)>,
}

impl Creations {
    /// An order for a later attempt replaces one for an earlier, whose request is returned to be aborted.
    pub(crate) fn receive(&mut self, mut creation: Creation) -> Option<RequestId> {
        let Some(token) = creation.attempt_token.take().map(AttemptToken::from) else {
            tracing::warn!(
                job = creation.job_id,
                "an order to create has no attempt token"
            );
            return None;
        };
        if self
            .newest
            .get(&token.token)
            .is_some_and(|(attempt, _)| *attempt >= token.attempt)
        {
            return None;
        }
        let replaced = self
            .newest
            .insert(token.token.clone(), (token.attempt, None));
        self.waiting
            .push_back(creation.namespace.as_str().into(), (token, creation));
        replaced?.1
    }

    /// Orders die with their stream. Returns the requests to abort.
    pub(crate) fn withdraw_all(&mut self) -> Vec<RequestId> {
        let newest = std::mem::take(self).newest;
        newest
            .into_values()
            .filter_map(|(_, request)| request)
            .collect()
    }

    /// An order to start as the request `id`.
    pub(crate) fn next(
        &mut self,
        slots: &Slots,
        id: RequestId,
    ) -> Option<(AttemptToken, Creation)> {
        loop {
            let (token, creation) = self.waiting.pop(|it| slots.admit(it))?;
            let newest = self.newest.get_mut(&token.token);
            if let Some((_, request)) = newest.filter(|(attempt, _)| *attempt == token.attempt) {
                *request = Some(id);
                return Some((token, creation));
            }
        }
    }

    /// Call only for a request that was not aborted.
    pub(crate) fn finish(&mut self, token: &AttemptToken) {
        self.newest.remove(&token.token);
    }
}
