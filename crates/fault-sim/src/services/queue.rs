//! The queue's shell: it runs a term for each controller that connects, on the model of the store.

use std::{future::pending, sync::Arc};

use futures::StreamExt;
use sluice_model_store::{Hook, ModelStore};
use sluice_proto::internal::{Hello, SyncRequest, SyncResponse};
use sluice_queue::term::{Error, Replica, Wakes};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use super::{Service, Services, matcher::Dialler};
use crate::{
    network::{Link, Lost, Network},
    process::{Process, spawn},
    shared::Shared,
};

const RESPONSES_CAPACITY: usize = 16;

/// A controller's ends of its stream.
pub(super) struct Stream {
    pub(super) requests: mpsc::Sender<SyncRequest>,
    pub(super) responses: mpsc::UnboundedReceiver<Result<SyncResponse, Status>>,
}

pub(super) async fn connect(
    services: &Services,
    caller: &Process,
    hello: Hello,
) -> Result<Stream, Lost> {
    let number = services.any_replica();
    let process = services.process(Service::Queue, number);
    let connection = services
        .network
        .connect(Link::Queue, caller, &process)
        .await?;
    let (requests, heard) = connection.stream(1);
    let (respond, responses) = connection.stream(RESPONSES_CAPACITY);
    let (clock, services) = (services.clock, services.clone());
    let replica = Replica {
        config: services.configs.queue.clone(),
        store: Arc::new(
            services
                .store
                .with_hook(Arc::new(StoreLink(services.network.clone()))),
        ),
        clock: Arc::new(move || clock.wall()),
        matchers: Arc::new(Dialler {
            services: services.clone(),
            caller: process.clone(),
        }),
        wakes: services.notifications.subscribe(),
    };
    process.spawn(async move {
        match replica.begin_term(hello).await {
            Ok(term) => {
                services.note_leader(Service::Queue, number);
                let heard = UnboundedReceiverStream::new(heard).map(Ok).boxed();
                term.run(heard, respond, pending()).await;
            }
            Err(status) => drop(respond.send(Err(status)).await),
        }
    });
    Ok(Stream {
        requests,
        responses,
    })
}

/// Sends each call to the store over the network.
struct StoreLink(Network);

fn unavailable(_: Lost) -> Error {
    Error::Unavailable("the connection to the store broke".into())
}

#[tonic::async_trait]
impl Hook for StoreLink {
    async fn before(&self, _: &'static str) -> Result<(), Error> {
        self.0.cross(Link::Store).await.map_err(unavailable)
    }

    async fn after(&self, _: &'static str) -> Result<(), Error> {
        self.0.answer(Link::Store).await.map_err(unavailable)
    }
}

/// The store's notifications. Each term has a channel of its own, since tokio wakes the receivers
/// of one channel in an order that no seed fixes.
#[derive(Clone, Default)]
pub(super) struct Notifications(Shared<Vec<watch::Sender<Wakes>>>);

impl Notifications {
    pub(super) fn relay(store: &ModelStore, network: Network) -> Self {
        let (this, mut wakes) = (Self::default(), store.wakes());
        let terms = this.0.clone();
        spawn(async move {
            while wakes.changed().await.is_ok() {
                if network.answer(Link::Store).await.is_ok() {
                    let wakes = *wakes.borrow_and_update();
                    terms.lock().retain(|term| term.send(wakes).is_ok());
                }
            }
        });
        this
    }

    fn subscribe(&self) -> watch::Receiver<Wakes> {
        let (sender, receiver) = watch::channel(Wakes::default());
        let mut terms = self.0.lock();
        terms.retain(|it| !it.is_closed());
        terms.push(sender);
        receiver
    }
}
