//! `WatchJobs`, carried on across broken connections and restarts of the queue.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{StreamExt, stream::LocalBoxStream};
use sluice_proto::v1::{JobEvent, WatchJobsRequest, WatchJobsResponse};
use tonic::Streaming;

use super::{Client, Failure};
use crate::terminal;

/// Three of the server's heartbeats.
const LONGEST_SILENCE: Duration = Duration::from_secs(45);
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub(crate) struct Watch<'a> {
    client: &'a Client,
    request: WatchJobsRequest,
    stream: Option<Streaming<WatchJobsResponse>>,
}

impl<'a> Watch<'a> {
    /// Connects at the first read.
    pub(crate) fn new(client: &'a Client, request: WatchJobsRequest) -> Self {
        Self {
            client,
            request,
            stream: None,
        }
    }

    /// The next response's events, which may be none. It fails only if trying again cannot help.
    pub(crate) async fn next(&mut self) -> Result<Vec<JobEvent>, Failure> {
        let mut pauses = ExponentialBuilder::new()
            .with_min_delay(SHORTEST_PAUSE)
            .with_max_delay(LONGEST_PAUSE)
            .without_max_times()
            .with_jitter()
            .build();
        let mut failures = 0_u32;
        loop {
            match self.read().await {
                Ok(Some(response)) => {
                    self.request.resume_token = response.resume_token;
                    return Ok(response.events);
                }
                Ok(None) => {}
                Err(failure) if !failure.is_worth_retrying() => return Err(failure),
                Err(failure) => {
                    failures = failures.saturating_add(1);
                    // One break that mends at once is no news.
                    if failures == 2 {
                        terminal::warn(&format!("{failure}. Still watching"));
                    }
                    tokio::time::sleep(failure.retry_after.unwrap_or_default()).await;
                }
            }
            self.stream = None;
            tokio::time::sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
        }
    }

    /// `None` if the stream has ended or fallen silent.
    async fn read(&mut self) -> Result<Option<WatchJobsResponse>, Failure> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            absent => {
                let request = self.request.clone();
                let call = (self.client).call(request, async |mut to, it| to.watch_jobs(it).await);
                absent.insert(call.await?)
            }
        };
        let message = tokio::time::timeout(LONGEST_SILENCE, stream.message()).await;
        (message.unwrap_or(Ok(None))).map_err(|status| self.client.explain(&status))
    }

    /// For reading several at once.
    pub(crate) fn into_stream(self) -> LocalBoxStream<'a, Result<Vec<JobEvent>, Failure>> {
        let step = async |mut watch: Self| Some((watch.next().await, watch));
        futures::stream::unfold(self, step).boxed_local()
    }
}
