//! A leader's streams to matchers, one for each pool. Each runs in lockstep: one batch of changes,
//! then one plan.

mod stream;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future;
use sluice_model::{PoolName, Start, Time};
use tokio::sync::mpsc;
use tracing::Instrument;

pub(super) use self::stream::PoolUpdate;
use self::stream::{Connector, Event, Message};
use super::tasks::{Task, Tasks};
use crate::{cluster::Cluster, term::Dial};

/// Reasons are rewritten at most this often, and less often when many change.
const EXPLAIN_PAUSE: Duration = Duration::from_millis(250);
const EXPLAIN_PAUSE_PER_WAIT: Duration = Duration::from_millis(1);

/// How long a pool may have no stream before its matcher counts as lost. A restart takes less.
const PATIENCE: Duration = Duration::from_secs(4);

pub(super) struct Matchers {
    dial: Arc<dyn Dial>,
    tasks: Tasks,
    links: BTreeMap<PoolName, Link>,
    /// Numbers the links, so that a message from a pool's former matcher can be told apart.
    links_made: u64,
    sender: mpsc::Sender<Message>,
    receiver: mpsc::Receiver<Message>,
    /// Received, and waiting for the turn's decisions.
    inbox: Vec<Message>,
}

impl Matchers {
    pub(super) fn new(dial: Arc<dyn Dial>, tasks: Tasks) -> Self {
        let (sender, receiver) = mpsc::channel(64);
        Self {
            dial,
            tasks,
            links: BTreeMap::new(),
            links_made: 0,
            sender,
            receiver,
            inbox: Vec::new(),
        }
    }

    /// Has a pool planned by the matcher at this address, or else by the configured one.
    pub(super) fn give(&mut self, pool: PoolName, address: Option<String>, now: Time) {
        if (self.links.get(&pool)).is_some_and(|link| link.address == address) {
            return;
        }
        self.links_made += 1;
        let connector = Connector {
            dial: self.dial.clone(),
            address: address.clone(),
            pool: pool.clone(),
            link: self.links_made,
            leader: self.sender.clone(),
        };
        let span = tracing::info_span!("matcher", %pool, address);
        let jitter_seed = now.0.cast_unsigned() ^ self.links_made;
        let link = Link {
            pool: pool.clone(),
            number: self.links_made,
            address,
            stream: None,
            silent_since: now,
            _connecting: (self.tasks).start(connector.stay_connected(jitter_seed).instrument(span)),
        };
        self.links.insert(pool, link);
    }

    pub(super) fn has(&self, pool: &PoolName) -> bool {
        self.links.contains_key(pool)
    }

    /// Absent if the configured matcher plans it.
    pub(super) fn address_for(&self, pool: &PoolName) -> Option<String> {
        self.links.get(pool)?.address.clone()
    }

    /// Waits for a plan, or for a stream to open or close, and keeps that for [`Self::apply_events`].
    pub(super) async fn receive(&mut self) {
        match self.receiver.recv().await {
            Some(message) => self.inbox.push(message),
            None => future::pending().await,
        }
    }

    pub(super) fn has_events(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// The starts in the plans that have been received, and not yet applied.
    pub(super) fn proposed_starts(&self) -> impl Iterator<Item = &Start> {
        self.inbox.iter().flat_map(|message| match &message.event {
            Event::Planned { proposals, .. } => &proposals.starts[..],
            Event::Opened(_) | Event::Closed => &[],
        })
    }

    /// Hands over all that has been received, but for what a pool's former matcher proposed.
    pub(super) fn apply_events(&mut self, cluster: &mut Cluster, now: Time) {
        for message in self.inbox.drain(..) {
            let link = self.links.get_mut(&message.pool);
            if let Some(link) = link.filter(|it| it.number == message.link) {
                link.apply(message.event, cluster, now);
            }
        }
    }

    /// When a plan will next be due, if nothing else changes.
    pub(super) fn wake_at(&self, cluster: &Cluster) -> Option<Time> {
        let links = self.links.values();
        links.filter_map(|link| link.wake_at(cluster)).min()
    }

    /// Asks for each plan that is due, and returns whether any was.
    pub(super) fn ask(&mut self, cluster: &mut Cluster, now: Time) -> bool {
        let mut any = false;
        for link in self.links.values_mut() {
            any |= link.ask(cluster, now);
        }
        any
    }

    /// The enlisted matchers to which no stream can be opened.
    pub(super) fn unreachable(&self, now: Time) -> impl Iterator<Item = String> {
        let links = self.links.values().filter(move |link| link.is_silent(now));
        links.filter_map(|link| link.address.clone())
    }

    /// Gives a reason to the jobs of each pool that nobody is planning.
    pub(super) fn explain_silence(&self, cluster: &mut Cluster, now: Time) {
        for link in self.links.values().filter(|link| link.is_silent(now)) {
            cluster.explain_silence(&link.pool);
        }
    }
}

/// One pool's tie to one matcher, which outlasts any one stream.
struct Link {
    pool: PoolName,
    number: u64,
    address: Option<String>,
    stream: Option<OpenStream>,
    /// When it last had a stream, or was made.
    silent_since: Time,
    _connecting: Task<()>,
}

struct OpenStream {
    updates: mpsc::UnboundedSender<PoolUpdate>,
    awaiting_plan: bool,
    /// When the matcher wants to plan again, even if nothing changes.
    wake_at: Option<Time>,
    /// Whether a pass has run since reasons were last asked for.
    unexplained: bool,
    explain_at: Time,
}

impl Link {
    fn is_silent(&self, now: Time) -> bool {
        self.stream.is_none() && self.silent_since + PATIENCE <= now
    }

    fn apply(&mut self, event: Event, cluster: &mut Cluster, now: Time) {
        match event {
            Event::Opened(updates) => {
                cluster.retell_everything(&self.pool);
                self.stream = Some(OpenStream {
                    updates,
                    awaiting_plan: false,
                    wake_at: None,
                    unexplained: false,
                    explain_at: now,
                });
            }
            Event::Planned { proposals, wake_at } => {
                if let Some(stream) = &mut self.stream {
                    stream.awaiting_plan = false;
                    stream.wake_at = wake_at;
                    let count = u32::try_from(proposals.waits.len()).unwrap_or(u32::MAX);
                    stream.explain_at = stream.explain_at + EXPLAIN_PAUSE_PER_WAIT * count;
                }
                cluster.accept(&self.pool, proposals, now);
            }
            Event::Closed => {
                if self.stream.take().is_some() {
                    self.silent_since = now;
                }
            }
        }
    }

    fn wake_at(&self, cluster: &Cluster) -> Option<Time> {
        let stream = self.stream.as_ref().filter(|it| !it.awaiting_plan)?;
        // An arrival may have pods on nodes, which must be counted before anything is placed.
        if cluster.has_arrivals() || cluster.prefetch.ran_dry() {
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
        let _ = stream.updates.send(PoolUpdate {
            pool: self.pool.clone(),
            changes: cluster.take_changes(&self.pool),
            now,
            explain,
        });
        true
    }
}
