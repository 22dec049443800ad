//! A controller's stream to the queue.

use std::{
    fs,
    time::{Duration, Instant},
};

use futures::channel::mpsc::{UnboundedSender, unbounded};
use sluice_proto::internal::{self, pools_client::PoolsClient};
use tokio::time::{sleep, timeout};
use tonic::{
    Streaming,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use super::RETRY;
use crate::harness::{PATIENCE, Stack};

const ITEMS_PER_MESSAGE: usize = 256;

pub(crate) struct Link {
    requests: UnboundedSender<internal::SyncRequest>,
    pub(crate) responses: Streaming<internal::SyncResponse>,
    sequence: u64,
}

impl Link {
    /// Takes the cluster's lease from the real controller, before its successor can.
    pub(crate) async fn usurp(stack: &Stack, pools: Vec<String>) -> Self {
        let attempt = async || {
            let opening = timeout(Duration::from_secs(2), Self::open(stack, &pools));
            tokio::join!(stack.kill("controller"), opening).1.ok()
        };
        stack.eventually("the cluster's lease", attempt).await
    }

    pub(super) async fn open(stack: &Stack, pools: &[String]) -> Self {
        let hello = internal::Hello {
            cluster: "home".into(),
            pools: pools.to_vec(),
            instance: "bench".into(),
            ..Default::default()
        };
        let (mut client, began) = (PoolsClient::new(dial(stack)), Instant::now());
        loop {
            let (requests, outbound) = unbounded();
            let first = internal::SyncRequest {
                hello: Some(hello.clone()),
                ..Default::default()
            };
            requests.unbounded_send(first).unwrap();
            match client.sync(outbound).await {
                Ok(responses) => {
                    return Self {
                        requests,
                        responses: responses.into_inner(),
                        sequence: 0,
                    };
                }
                Err(status) => assert!(began.elapsed() < PATIENCE, "no queue: {status}"),
            }
            sleep(RETRY).await;
        }
    }

    /// If the stream has ended, its responses will say so.
    pub(crate) fn send(&mut self, mut request: internal::SyncRequest) {
        self.sequence += 1;
        request.sequence = self.sequence;
        self.requests.unbounded_send(request).ok();
    }

    pub(crate) fn send_reports(&mut self, reports: Vec<internal::Report>) {
        let mut reports = reports.into_iter();
        while reports.len() > 0 {
            self.send(internal::SyncRequest {
                reports: reports.by_ref().take(ITEMS_PER_MESSAGE).collect(),
                ..Default::default()
            });
        }
    }

    pub(crate) fn send_snapshot(
        &mut self,
        all: &[internal::InventoryChange],
        reports: Vec<internal::Report>,
    ) {
        for changes in all.chunks(ITEMS_PER_MESSAGE) {
            self.send(internal::SyncRequest {
                inventory: changes.to_vec(),
                ..Default::default()
            });
        }
        self.send_reports(reports);
        self.send(internal::SyncRequest {
            synced: true,
            ..Default::default()
        });
    }
}

fn dial(stack: &Stack) -> Channel {
    let private = |file| fs::read(stack.dir().join("private").join(file)).unwrap();
    let identity = Identity::from_pem(private("controller.crt"), private("controller.key"));
    let ca = Certificate::from_pem(fs::read(stack.var("SLUICE_CA")).unwrap());
    let tls = ClientTlsConfig::new().ca_certificate(ca).identity(identity);
    let endpoint = Endpoint::from_shared(format!("https://{}", stack.var("SLUICE_ADDR")));
    let endpoint = endpoint.unwrap().user_agent(sluice_runtime::user_agent());
    endpoint.unwrap().tls_config(tls).unwrap().connect_lazy()
}
