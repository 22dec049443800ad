//! A matcher's shell: it plans for each stream that a leader opens.

use std::time::Duration;

use futures::{StreamExt, stream::BoxStream};
use sluice_matcher::Planner;
use sluice_proto::internal::PlanRequest;
use sluice_queue::term::{Dial, Plans};
use tokio::time::sleep;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use super::{Service, Services};
use crate::{
    network::{Link, Lost},
    process::Process,
};

const ENLIST_INTERVAL: Duration = Duration::from_secs(1);
const STREAM_CAPACITY: usize = 4;

/// Its address is its number.
pub(super) fn start(services: &Services, process: &Process, replica: u32) {
    let (store, network) = (services.store.clone(), services.network.clone());
    process.spawn(async move {
        loop {
            if network.clear(Link::Store).await.is_ok() {
                store.enlist(&replica.to_string(), false);
            }
            sleep(ENLIST_INTERVAL).await;
        }
    });
}

/// How one replica of the queue reaches matchers.
pub(super) struct Dialler {
    pub(super) services: Services,
    pub(super) caller: Process,
}

#[tonic::async_trait]
impl Dial for Dialler {
    async fn open(
        &self,
        address: Option<&str>,
        mut requests: BoxStream<'static, PlanRequest>,
    ) -> Result<Plans, Status> {
        let services = &self.services;
        let replica = address
            .and_then(|it| it.parse().ok())
            .unwrap_or_else(|| services.any_replica());
        let matcher = services.process(Service::Matcher, replica);
        let connection = services
            .network
            .connect(Link::Matcher, &self.caller, &matcher)
            .await;
        let connection = connection.map_err(|Lost| Status::unavailable("cannot connect"))?;
        let (ask, mut asked) = connection.stream(STREAM_CAPACITY);
        let (answer, answers) = connection.stream(STREAM_CAPACITY);
        self.caller.spawn(async move {
            while let Some(request) = requests.next().await
                && ask.send(request).await.is_ok()
            {}
        });
        services.note_leader(Service::Matcher, replica);
        let mut planner = Planner::new(&services.configs.matcher);
        matcher.spawn(async move {
            while let Some(request) = asked.recv().await {
                if let Some(plan) = planner.handle(request).transpose() {
                    answer.send(plan).await.ok();
                }
            }
        });
        Ok(UnboundedReceiverStream::new(answers).boxed())
    }
}
