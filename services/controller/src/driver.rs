//! The one task that owns all state. It never waits on any single peer, and decides nothing.

mod pacing;

use std::time::{Duration, Instant};

use anyhow::Context;
use k8s_openapi::api::batch::v1::Job;
use kube::Client;
use sluice_kubelet::{Kubelet, Term};
use sluice_model::{PodUid, State};
use tokio::{sync::mpsc, task::JoinSet};

use crate::{
    digest::{Digester, Size, TemplateId},
    fair::Tasks,
    index::{Change, Chore, Index, Observation, godel::Subject},
    kubernetes::{
        cleanup,
        sizing::Sizer,
        watch::{Listings, Sighting},
        writes::{self, WriteError},
    },
    link::{News, Session},
    notices::Notices,
    orders::{Disrupt, Orders, Task, Write},
    submitted::{Creations, Inquiry},
    telemetry,
};

/// The least time between two flushes. The first change after a lull goes at once.
const FLUSH_INTERVAL: Duration = Duration::from_millis(4);
/// With this many writes waiting their turn, fuller batches leave more CPU to the API server.
const BUSY_BACKLOG: usize = 256;
const BUSY_FLUSH_INTERVAL: Duration = Duration::from_millis(100);
/// While other writes are in flight, there is only one.
const MOST_CHORES_IN_FLIGHT: usize = 8;
/// Of each kind: events, statuses, and what Gödel shows.
const MOST_MIRRORS_IN_FLIGHT: usize = 4;
/// How long a standby remembers a deletion, in case the active controller dies before reporting it.
const STANDBY_MEMORY: Duration = Duration::from_secs(60);
const IDLE_TICK: Duration = Duration::from_secs(1);
pub(crate) const SIGHTINGS_AT_ONCE: usize = 256;

type Written = (Task, Result<Option<Box<Job>>, WriteError>);

pub(crate) struct Driver {
    client: Client,
    digester: Digester,
    sizer: Sizer,
    index: Index,
    orders: Orders,
    notices: Notices,
    creations: Creations,
    listings: Listings,
    /// If so, the queue may know of objects that our watches have yet to show.
    another_may_have_led: bool,
    session: Option<Session>,
    kubelet: Option<Kubelet>,
    /// The kubelet tends pods only while there is a session.
    term: Option<Term>,
    lease_until: Instant,
    leads: tokio::sync::watch::Sender<bool>,
    last_flush: Instant,
    last_event: Instant,
    last_write: Instant,
    /// Until then the kubelet counts as writing, for the pods that were last bound to Slurm.
    slurm_busy_until: Instant,
    last_status: Instant,
    last_flux_job: Instant,
    last_godel_write: Instant,
    writes: Tasks<Written>,
    sizings: JoinSet<(TemplateId, Size)>,
    events: Tasks<()>,
    mirrors: Tasks<Option<PodUid>>,
    godel_writes: Tasks<Option<Subject>>,
    chores: Tasks<(Chore, bool)>,
}

impl Driver {
    pub(crate) fn new(
        client: Client,
        kubelet: Option<Kubelet>,
        digester: Digester,
        index: Index,
        listings: Listings,
    ) -> Self {
        let now = Instant::now();
        Self {
            sizer: Sizer::new(client.clone()),
            creations: Creations::new(digester.config.clone(), client.clone()),
            writes: Tasks::new(digester.config.concurrent_writes.get().into()),
            client,
            digester,
            index,
            orders: Orders::default(),
            notices: Notices::default(),
            listings,
            another_may_have_led: false,
            session: None,
            kubelet,
            term: None,
            lease_until: now,
            leads: tokio::sync::watch::Sender::new(false),
            last_flush: now,
            last_event: now,
            last_write: now,
            slurm_busy_until: now,
            last_status: now,
            last_flux_job: now,
            last_godel_write: now,
            sizings: JoinSet::new(),
            events: Tasks::new(MOST_MIRRORS_IN_FLIGHT),
            mirrors: Tasks::new(MOST_MIRRORS_IN_FLIGHT),
            godel_writes: Tasks::new(MOST_MIRRORS_IN_FLIGHT),
            chores: Tasks::new(MOST_CHORES_IN_FLIGHT),
        }
    }

    pub(crate) fn leadership(&self) -> tokio::sync::watch::Receiver<bool> {
        self.leads.subscribe()
    }

    /// Returns once every kind has been listed.
    pub(crate) async fn load(&mut self, sightings: &mut mpsc::Receiver<Sighting>) {
        while !self.listings.are_complete()
            && let Some(sighting) = sightings.recv().await
        {
            self.see(sighting);
        }
    }

    /// Returns only if a task that it depends on has died.
    pub(crate) async fn run(
        &mut self,
        sightings: &mut mpsc::Receiver<Sighting>,
        news: &mut mpsc::UnboundedReceiver<News>,
        inquiries: &mut mpsc::Receiver<Inquiry>,
    ) -> anyhow::Result<()> {
        let mut seen = Vec::new();
        loop {
            let wake = self.act(Instant::now());
            let sent = async {
                match &mut self.session {
                    Some(session) => session.send().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                () = sent => {}
                item = news.recv() => self.hear(item.context("the link to the queue stopped")?),
                count = sightings.recv_many(&mut seen, SIGHTINGS_AT_ONCE) => {
                    anyhow::ensure!(count > 0, "the watches stopped");
                    seen.drain(..).for_each(|sighting| self.see(sighting));
                }
                Some(written) = self.writes.join_next() => self.finish(written?),
                Some(sized) = self.sizings.join_next() => {
                    let (template, size) = sized?;
                    self.index.sized(template, size, Instant::now());
                }
                Some(recorded) = self.events.join_next() => recorded?,
                Some(mirrored) = self.mirrors.join_next() => {
                    mirrored?.inspect(|pod| self.index.retry_condition(pod, Instant::now()));
                }
                Some(written) = self.godel_writes.join_next() => {
                    if let Some(subject) = written? {
                        self.index.retry_godel(subject, Instant::now());
                    }
                }
                Some(done) = self.chores.join_next() => {
                    let (chore, succeeded) = done?;
                    self.index.finish_chore(chore, succeeded, Instant::now());
                }
                ended = self.creations.next_end() => {
                    if let Some((failure, session)) = ended?.zip(self.session.as_mut()) {
                        session.enqueue_failure(failure);
                    }
                }
                Some((trial, reply)) = inquiries.recv() => {
                    reply.send(self.index.judge(trial, Instant::now())).ok();
                }
                () = tokio::time::sleep_until(wake.into()) => {}
            }
            // A replaced order must be known before the next write starts.
            while let Ok(item) = news.try_recv() {
                self.hear(item);
            }
        }
    }

    /// Lets the writes in flight end, so that a successor sees their effects.
    pub(crate) async fn drain(mut self) {
        self.creations.abort_all();
        while self.writes.join_next().await.is_some() {}
    }

    fn see(&mut self, sighting: Sighting) {
        let observation = match sighting {
            Sighting::Of(observation) => observation,
            Sighting::Listed(round) => {
                if self.listings.count(round) && self.session.is_some() {
                    self.index.open_stream(Instant::now());
                }
                return;
            }
        };
        if let Observation::Job(
            Change::Put(id, _) | Change::Deleted(id, _) | Change::Vanished(id),
        ) = &*observation
        {
            self.orders.revisit(&id.job_key());
        }
        self.index.observe(*observation, Instant::now());
    }

    fn hear(&mut self, news: News) {
        let now = Instant::now();
        match news {
            News::Opened(session) => {
                self.session = Some(session);
                self.term = self.kubelet.as_ref().map(Kubelet::begin_term);
                // What a snapshot lacks is taken to have vanished, so it must not be out of date.
                if std::mem::take(&mut self.another_may_have_led) {
                    self.listings.start_over();
                } else if self.listings.are_complete() {
                    self.index.open_stream(now);
                }
            }
            News::Heard(heard) => {
                self.lease_until = heard.lease_until;
                for order in heard.orders {
                    if let Some(term) = &self.term {
                        term.send(self.index.slurm_order(&order));
                    }
                    self.orders.receive(order, &mut self.index);
                }
                for creation in heard.creations {
                    self.creations.receive(creation);
                }
                for progress in heard.progress {
                    if progress.state == State::Assumed {
                        self.notices.withdraw(&progress.key);
                    }
                    self.index.suspect_godel_mirror(&progress.key, now);
                    self.index.hear_progress(progress, now);
                }
                for notice in heard.notices {
                    self.index.hear_reason(&notice, now);
                    self.notices.receive(notice, &self.index, now);
                }
                for status in heard.queues {
                    self.index.hear_queue_status(status);
                }
                let session = self.session.as_mut();
                if let Some(batch) = session.and_then(|s| s.commit(heard.committed)) {
                    self.index.commit(batch);
                }
            }
            News::Closed => {
                self.another_may_have_led |= self.session.is_some() && now >= self.lease_until;
                self.hang_up();
            }
            News::StandingBy => {
                self.another_may_have_led = true;
                self.hang_up();
                if let Some(long_ago) = now.checked_sub(STANDBY_MEMORY) {
                    self.index.forget_deletions_before(long_ago);
                }
            }
        }
    }

    fn hang_up(&mut self) {
        (self.session, self.term) = (None, None);
        self.index.close_stream();
        self.orders.withdraw_all();
        self.creations.abort_all();
    }

    fn finish(&mut self, (task, outcome): Written) {
        let (index, Task { key, write, .. }) = (&mut self.index, &task);
        match (&outcome, write) {
            (Ok(Some(job)), _) => index.mark_patched(key, self.digester.job(job, false)),
            (Ok(None), Write::Bind(to) | Write::BindToSlurm(to)) => {
                index.mark_bound(&to.pod.uid, to.node.clone())
            }
            (Ok(None), Write::Pin(to)) => index.mark_pinned(&to.pod.uid, to.node.clone()),
            (Ok(None), Write::Evict(pod, how)) => index.mark_evicted(&pod.uid, *how),
            (Ok(None), Write::Disrupt(it)) => index.mark_disrupted(&it.pod.uid, it.grace.is_some()),
            (Ok(None), Write::Hurry(pod, seconds)) => index.mark_hurried(&pod.uid, *seconds),
            (Ok(None), Write::Job(..) | Write::Confirm { .. }) => {}
            (Err(error @ (WriteError::Overtaken | WriteError::NoRoom(_))), _) => {
                tracing::debug!(namespace = %key.namespace, ?write, %error, "a write must wait");
            }
            (Err(error), _) => {
                tracing::warn!(namespace = %key.namespace, ?write, %error, "a write failed");
            }
        }
        if let (
            Ok(_),
            Write::Evict(pod, _) | Write::Hurry(pod, _) | Write::Disrupt(Disrupt { pod, .. }),
        ) = (&outcome, write)
        {
            index.forfeit_place(&key.namespace, pod, Instant::now());
        }
        self.orders
            .finish(task, outcome.is_ok(), index, Instant::now());
    }

    /// Starts whatever can start, and returns when to come back if nothing happens meanwhile.
    fn act(&mut self, now: Instant) -> Instant {
        self.index.tick(now);
        self.orders.tick(now);
        let leads = self.session.is_some() && now < self.lease_until;
        telemetry::leading(leads);
        (self.leads).send_if_modified(|led| std::mem::replace(led, leads) != leads);
        if leads {
            self.start_writes(now);
            self.creations.start(&self.index);
        }
        let next_flush = self.flush(now);
        if leads {
            self.start_chores();
        }
        let wakes = [
            next_flush,
            leads.then(|| self.start_event(now)).flatten(),
            leads.then(|| self.start_mirrors(now)).flatten(),
            leads.then(|| self.start_godel_write(now)).flatten(),
            self.index.next_tick(),
            self.orders.next_retry(),
        ];
        for template in self.index.take_size_requests() {
            let (id, size) = (template.id, self.sizer.size(template));
            self.sizings.spawn(async move { (id, size.await) });
        }
        wakes
            .into_iter()
            .flatten()
            .fold(now + IDLE_TICK, Instant::min)
    }

    fn start_writes(&mut self, now: Instant) {
        while let Some(task) = self
            .orders
            .start_next(&mut self.index, self.writes.slots(), now)
        {
            self.last_write = now;
            if let Write::BindToSlurm(_) = task.write {
                self.note_slurm_bind(now);
            }
            let client = self.client.clone();
            self.writes.spawn(task.key.namespace.clone(), async move {
                let work = writes::perform(&client, &task.key, &task.write, &task.annotations);
                let outcome = telemetry::writing(&task.write, task.trace, work).await;
                (task, outcome)
            });
        }
    }

    fn start_chores(&mut self) {
        let most = match self.writes.is_empty() {
            true => MOST_CHORES_IN_FLIGHT,
            false => 1,
        };
        self.chores.set_most(most);
        let keep = self.digester.config.keep_finished;
        let has_expired = |ended| ended + keep <= sluice_runtime::now();
        while let Some((chore, target)) = self.index.next_chore(self.chores.slots(), has_expired) {
            let namespace = target.namespace.clone();
            let work = cleanup::perform(self.client.clone(), chore, target);
            self.chores.spawn(namespace, work);
        }
    }

    fn flush(&mut self, now: Instant) -> Option<Instant> {
        let interval = match self.orders.backlog() >= BUSY_BACKLOG {
            true => BUSY_FLUSH_INTERVAL,
            false => FLUSH_INTERVAL,
        };
        let ready = |session: &&mut Session| session.is_idle() && self.index.has_news(now);
        let session = self.session.as_mut().filter(ready)?;
        let due = self.last_flush + interval;
        if now < due {
            return Some(due);
        }
        if let Some(batch) = self.index.flush(now) {
            telemetry::reported(&batch);
            session.enqueue(&batch);
            self.last_flush = now;
        }
        None
    }
}
