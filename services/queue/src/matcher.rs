//! A leader's streams to matchers: kept open, and driven in lockstep.

use std::{collections::BTreeMap, time::Duration};

use backon::BackoffBuilder;
use futures::{StreamExt, stream};
use sluice_model::{Change, PoolName, Preemption, Start, Time, Wait};
use sluice_proto::internal::{self, matcher_client::MatcherClient};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, transport::Channel};
use tracing::Instrument;

use crate::{
    batches::next_batch,
    cluster::{Cluster, Proposals},
};

/// Reasons are rewritten at most this often, and less often when many change.
const EXPLAIN_PAUSE: Duration = Duration::from_millis(250);
const EXPLAIN_PAUSE_PER_WAIT: Duration = Duration::from_millis(1);

/// A matcher that restarts is back within this.
const PATIENCE: Duration = Duration::from_secs(4);

/// What has changed in a pool, for a matcher to answer with a plan.
pub(crate) struct Question {
    pub(crate) pool: PoolName,
    pub(crate) changes: Vec<Change>,
    pub(crate) now: Time,
    pub(crate) explain: bool,
}

impl Question {
    /// Each is made only as it is sent, since a snapshot's would together dwarf the working copy.
    pub(crate) fn into_requests(self) -> impl Iterator<Item = internal::PlanRequest> + Send {
        let mut changes = self
            .changes
            .into_iter()
            .map(|it| internal::Change::from(&it));
        let mut more = true;
        std::iter::from_fn(move || {
            let batch = more.then(|| next_batch(&mut changes))?;
            more = changes.len() > 0;
            Some(internal::PlanRequest {
                pool: self.pool.to_string(),
                changes: batch,
                more,
                now_millis: self.now.0,
                explain: self.explain,
            })
        })
    }
}

pub(crate) enum Heard {
    /// Lockstep bounds what this channel holds.
    Opened(mpsc::UnboundedSender<Question>),
    Plan {
        proposals: Proposals,
        wake_at: Option<Time>,
    },
    Closed,
}

impl Heard {
    pub(crate) fn starts(&self) -> &[Start] {
        match self {
            Self::Plan { proposals, .. } => &proposals.starts,
            Self::Opened(_) | Self::Closed => &[],
        }
    }
}

/// An open stream, and whose turn it is.
struct Stream {
    requests: mpsc::UnboundedSender<Question>,
    awaiting_plan: bool,
    wake_at: Option<Time>,
    /// Whether a pass has run since reasons were last asked for.
    unexplained: bool,
    explain_at: Time,
}

/// What a pool's matcher has said, and which link it came by.
pub(crate) struct Word {
    pool: PoolName,
    link: u64,
    pub(crate) heard: Heard,
}

/// One stream for each of a cluster's pools.
pub(crate) struct Matchers {
    /// For when no matcher has enlisted.
    fallback: Channel,
    links: BTreeMap<PoolName, Link>,
    links_made: u64,
    tell: mpsc::Sender<Word>,
    heard: mpsc::Receiver<Word>,
}

impl Matchers {
    pub(crate) fn new(fallback: Channel) -> Self {
        let (tell, heard) = mpsc::channel(64);
        Self {
            fallback,
            links: BTreeMap::new(),
            links_made: 0,
            tell,
            heard,
        }
    }

    pub(crate) async fn next(&mut self) -> Option<Word> {
        self.heard.recv().await
    }

    /// What a pool's former matcher proposed died with its link.
    pub(crate) fn hear(&mut self, word: Word, cluster: &mut Cluster, now: Time) {
        if let Some(link) = self
            .links
            .get_mut(&word.pool)
            .filter(|it| it.number == word.link)
        {
            link.hear(word.heard, cluster, now);
        }
    }

    pub(crate) fn wake_at(&self, cluster: &Cluster) -> Option<Time> {
        let links = self.links.values();
        links.filter_map(|link| link.wake_at(cluster)).min()
    }

    /// Has a pool planned by the matcher at this address, or else by the fallback.
    pub(crate) fn give(&mut self, pool: PoolName, matcher: Option<(Channel, String)>, now: Time) {
        let (channel, address) = matcher.unzip();
        let old = self.links.get(&pool);
        if old.is_some_and(|link| link.address == address) {
            return;
        }
        self.links_made += 1;
        let relay = Relay {
            pool: pool.clone(),
            link: self.links_made,
            tell: self.tell.clone(),
        };
        let span = tracing::info_span!("matcher", %pool, address);
        let channel = channel.unwrap_or_else(|| self.fallback.clone());
        let dialler = tokio::spawn(stay_connected(channel.clone(), relay).instrument(span));
        let link = Link {
            pool: pool.clone(),
            number: self.links_made,
            address,
            channel,
            stream: None,
            silent_since: now,
            _dialler: AbortOnDropHandle::new(dialler),
        };
        self.links.insert(pool, link);
    }

    pub(crate) fn has(&self, pool: &PoolName) -> bool {
        self.links.contains_key(pool)
    }

    pub(crate) fn channel(&self, pool: &PoolName) -> Channel {
        self.links
            .get(pool)
            .map_or(&self.fallback, |link| &link.channel)
            .clone()
    }

    /// The enlisted matchers to which no stream can be opened.
    pub(crate) fn unreachable(&self, now: Time) -> impl Iterator<Item = String> {
        let links = self.links.values().filter(move |link| link.is_silent(now));
        links.filter_map(|link| link.address.clone())
    }

    /// Gives a reason to the jobs of each pool that nobody is planning.
    pub(crate) fn explain_silence(&self, cluster: &mut Cluster, now: Time) {
        for link in self.links.values().filter(|link| link.is_silent(now)) {
            cluster.explain_silence(&link.pool);
        }
    }

    /// Returns whether any was asked.
    pub(crate) fn ask(&mut self, cluster: &mut Cluster, now: Time) -> bool {
        let mut any = false;
        for link in self.links.values_mut() {
            any |= link.ask(cluster, now);
        }
        any
    }
}

struct Link {
    pool: PoolName,
    number: u64,
    address: Option<String>,
    channel: Channel,
    stream: Option<Stream>,
    /// When it last had a stream, or was made.
    silent_since: Time,
    _dialler: AbortOnDropHandle<()>,
}

impl Link {
    fn is_silent(&self, now: Time) -> bool {
        self.stream.is_none() && self.silent_since + PATIENCE <= now
    }

    fn hear(&mut self, heard: Heard, cluster: &mut Cluster, now: Time) {
        match heard {
            Heard::Opened(requests) => {
                cluster.retell_everything(&self.pool);
                self.stream = Some(Stream {
                    requests,
                    awaiting_plan: false,
                    wake_at: None,
                    unexplained: false,
                    explain_at: now,
                });
            }
            Heard::Plan { proposals, wake_at } => {
                if let Some(stream) = &mut self.stream {
                    stream.awaiting_plan = false;
                    stream.wake_at = wake_at;
                    let count = u32::try_from(proposals.waits.len()).unwrap_or(u32::MAX);
                    stream.explain_at = stream.explain_at + EXPLAIN_PAUSE_PER_WAIT * count;
                }
                cluster.accept(&self.pool, proposals, now);
            }
            Heard::Closed => {
                if self.stream.take().is_some() {
                    self.silent_since = now;
                }
            }
        }
    }

    /// When it will next be worth asking for a plan, if nothing else changes.
    fn wake_at(&self, cluster: &Cluster) -> Option<Time> {
        let stream = self
            .stream
            .as_ref()
            .filter(|stream| !stream.awaiting_plan)?;
        // An arrival may have pods on nodes, which must be counted before anything is placed.
        if cluster.has_arrivals() || cluster.stocks.ran_dry() {
            return None;
        }
        let for_changes = cluster.has_changes(&self.pool).then_some(Time(0));
        let for_reasons = stream.unexplained.then_some(stream.explain_at);
        let times = [for_changes, for_reasons, stream.wake_at];
        times.into_iter().flatten().min()
    }

    /// Sends what has changed and asks for a plan, if one is due.
    fn ask(&mut self, cluster: &mut Cluster, now: Time) -> bool {
        let is_due = self.wake_at(cluster).is_some_and(|at| at <= now);
        let Some(stream) = &mut self.stream else {
            // The next stream opens with a snapshot, so these need not pile up.
            cluster.take_changes(&self.pool);
            return false;
        };
        if !is_due {
            return false;
        }
        let explain = stream.explain_at <= now;
        if explain {
            stream.explain_at = now + EXPLAIN_PAUSE;
        }
        stream.unexplained = !explain;
        stream.awaiting_plan = true;
        // If the stream has ended, `Closed` is on its way.
        let _ = stream.requests.send(Question {
            pool: self.pool.clone(),
            changes: cluster.take_changes(&self.pool),
            now,
            explain,
        });
        true
    }
}

struct Relay {
    pool: PoolName,
    link: u64,
    tell: mpsc::Sender<Word>,
}

impl Relay {
    async fn send(&self, heard: Heard) {
        // Nobody listens only once the term has ended.
        let _ = self
            .tell
            .send(Word {
                pool: self.pool.clone(),
                link: self.link,
                heard,
            })
            .await;
    }
}

async fn stay_connected(channel: Channel, tell: Relay) {
    let mut client =
        MatcherClient::new(channel).max_decoding_message_size(sluice_runtime::MAX_MESSAGE_BYTES);
    let mut pauses = sluice_runtime::reconnect_backoff().build();
    loop {
        let mut has_planned = false;
        if let Err(status) = relay(&mut client, &tell, &mut has_planned).await {
            tracing::warn!(error = status.message(), "no stream to a matcher");
        }
        if has_planned {
            pauses = sluice_runtime::reconnect_backoff().build();
        }
        tell.send(Heard::Closed).await;
        tokio::time::sleep(pauses.next().unwrap_or_default()).await;
    }
}

fn as_requests(
    questions: mpsc::UnboundedReceiver<Question>,
) -> impl futures::Stream<Item = internal::PlanRequest> + Send + 'static {
    UnboundedReceiverStream::new(questions).flat_map(|it| stream::iter(it.into_requests()))
}

async fn relay(
    client: &mut MatcherClient<Channel>,
    tell: &Relay,
    has_planned: &mut bool,
) -> Result<(), Status> {
    let (requests, outbound) = mpsc::unbounded_channel();
    let plans = client.plan(as_requests(outbound)).await?;
    let mut plans = plans.into_inner();
    tell.send(Heard::Opened(requests)).await;
    while let Some(plan) = plans.message().await? {
        *has_planned = true;
        let (starts, waits) = (plan.starts.into_iter(), plan.waits.into_iter());
        let heard = Heard::Plan {
            proposals: Proposals {
                starts: starts.map(Start::try_from).collect::<Result<_, _>>()?,
                preemptions: plan
                    .preemptions
                    .into_iter()
                    .map(Preemption::try_from)
                    .collect::<Result<_, _>>()?,
                waits: waits.map(Wait::try_from).collect::<Result<_, _>>()?,
            },
            wake_at: plan.wake_at_millis.map(Time),
        };
        tell.send(heard).await;
    }
    Ok(())
}
