//! Carrying out the controller's requests.

use std::sync::Arc;

use kube::Client;
use sluice_controller_core::request::{OrderWrite, Outcome, Request};

use crate::{
    config::Config,
    kubernetes::{WriteError, cleanup, sizing, statuses, writes},
    submitted::Creator,
    telemetry,
};

/// It reads no wall clock and uses no randomness, so that a simulation can run it.
#[derive(Clone)]
pub struct ApiServer {
    client: Client,
    creator: Arc<Creator>,
}

impl ApiServer {
    pub fn new(client: Client, config: &Config) -> Self {
        Self {
            creator: Creator::new(client.clone(), config).into(),
            client,
        }
    }

    /// Every request ends, in a timeout if not otherwise.
    pub async fn perform(&self, request: Request) -> Outcome {
        let client = &self.client;
        // Boxed, since a task is as large as the largest future that it may hold.
        match request {
            Request::Order(order) => self.obey(&order).await,
            Request::Size(template) => Box::pin(sizing::size(client, &template)).await,
            Request::Create(create) => Box::pin(self.creator.perform(*create)).await,
            Request::Cleanup(task, target) => {
                Box::pin(cleanup::perform(client, &task, &target)).await
            }
            Request::Status(write) => Box::pin(statuses::perform(client, &write)).await,
        }
    }

    async fn obey(&self, order: &OrderWrite) -> Outcome {
        let (namespace, write) = (&order.key.namespace, &order.write);
        match telemetry::writing(write, order.trace, writes::perform(&self.client, order)).await {
            Ok(patched) => return patched.map_or(Outcome::Done, Outcome::Patched),
            Err(error @ (WriteError::Overtaken | WriteError::NoRoom(_))) => {
                tracing::debug!(%namespace, ?write, %error, "a write must wait");
            }
            Err(error) => tracing::warn!(%namespace, ?write, %error, "a write failed"),
        }
        Outcome::Failed
    }
}
