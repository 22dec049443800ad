//! Polls Slurm, and runs the commands that the ledger calls for.

use std::{
    convert::Infallible,
    panic,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use sluice_runner::Store;
use tokio::{
    sync::{Mutex, Notify},
    task,
    time::{sleep, timeout},
};

use crate::{
    Config,
    ledger::{Ledger, Poll, States, Submission},
    slurm::Slurm,
};

/// Partitions change seldom, so they are read once in this many idle polls.
const POLLS_TO_A_SINFO: u32 = 3;
const RULES_LAST: Duration = Duration::from_mins(2);
/// Under a rate limit, the pauses are at least as long as these many calls take. That leaves about
/// two thirds of the rate for submitting and releasing.
const CALLS_TO_A_POLL: u32 = 4;
const CALLS_TO_A_SINFO: u32 = 24;

pub(crate) struct Driver {
    pub(crate) store: Store,
    pub(crate) slurm: Slurm,
    ledger: Arc<Mutex<Ledger>>,
    launches: PathBuf,
    work: Notify,
    idle_pause: Duration,
    busy_pause: Duration,
    storage_delay: Duration,
}

/// Runs file operations off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match task::spawn_blocking(work)
        .await
        .map_err(|e| e.try_into_panic())
    {
        Ok(value) => value,
        Err(Ok(payload)) => panic::resume_unwind(payload),
        // The runtime is shutting down.
        Err(Err(_)) => std::future::pending().await,
    }
}

impl Driver {
    pub(crate) fn new(config: &Config, slurm: Slurm, ledger: Ledger) -> Self {
        Self {
            store: ledger.store.clone(),
            slurm,
            launches: ledger.launches_dir(),
            ledger: Arc::new(Mutex::new(ledger)),
            work: Notify::new(),
            idle_pause: config.poll_interval,
            busy_pause: config.busy_poll_interval.min(config.poll_interval),
            storage_delay: config.storage_delay,
        }
    }

    /// Once begun, `work` is finished and published even if the caller goes away. So are the
    /// submissions whose turn has come because of it.
    pub(crate) async fn with<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Ledger) -> T + Send + 'static,
    ) -> T {
        let (driver, mut ledger) = (
            Arc::clone(self),
            Arc::clone(&self.ledger).lock_owned().await,
        );
        blocking(move || {
            let value = work(&mut ledger);
            for submission in ledger.take_submissions() {
                driver.submit(submission);
            }
            ledger.publish();
            value
        })
        .await
    }

    /// Brings the next poll forward.
    pub(crate) fn hurry(&self) {
        self.work.notify_one();
    }

    fn submit(self: &Arc<Self>, Submission { name, arguments }: Submission) {
        let driver = Arc::clone(self);
        tokio::spawn(async move {
            let outcome = driver.slurm.submit(&arguments).await;
            let record = move |ledger: &mut Ledger| ledger.submitted(&name, outcome);
            driver.with(record).await;
        });
    }

    pub(crate) async fn follow_jobs(self: &Arc<Self>) -> Infallible {
        let mut extra = Duration::ZERO;
        loop {
            extra = match self.poll().await {
                true => Duration::ZERO,
                false => {
                    (extra + extra / 2 + self.busy_pause / 4).min(self.idle_pause - self.busy_pause)
                }
            };
            // However much is asked, polls stay this far apart, which also batches the commands.
            let pause = self.busy_pause.max(self.slurm.time_for(CALLS_TO_A_POLL));
            sleep(pause).await;
            let left = (self.busy_pause + extra).saturating_sub(pause);
            if timeout(left, self.work.notified()).await.is_ok() {
                extra = Duration::ZERO;
            }
        }
    }

    /// Returns whether anything happened.
    async fn poll(self: &Arc<Self>) -> bool {
        let began = Instant::now();
        let jobs = self.slurm.jobs(&self.launches).await;
        let uids = self.ledger.lock().await.pods_to_read(jobs.as_ref().ok());
        let store = self.store.clone();
        let read = move |uid: String| Some((uid.clone(), store.state(&uid).transpose()?));
        let states: States = blocking(move || uids.into_iter().filter_map(read).collect()).await;
        let poll = Poll {
            began,
            jobs,
            states,
            storage_delay: self.storage_delay,
        };
        let review = move |ledger: &mut Ledger| (ledger.review(poll), ledger.has_news());
        let (commands, has_news) = self.with(review).await;

        let (release, cancel) = (&commands.release, &commands.cancel);
        tokio::join!(self.slurm.release(release), self.slurm.cancel(cancel));
        has_news || !release.is_empty() || !cancel.is_empty()
    }

    pub(crate) async fn follow_partitions(self: &Arc<Self>) -> Infallible {
        let mut rules_read_at: Option<Instant> = None;
        loop {
            // First, since nothing is submitted until the partitions are known.
            if rules_read_at.is_none_or(|at| at.elapsed() > RULES_LAST) {
                match self.slurm.read_rules().await {
                    Ok(()) => rules_read_at = Some(Instant::now()),
                    Err(error) => tracing::warn!(%error, "cannot read Slurm's settings"),
                }
            }
            match self.slurm.partitions().await {
                Ok(partitions) => {
                    self.with(|ledger| ledger.set_partitions(partitions)).await;
                    let pause = self.idle_pause * POLLS_TO_A_SINFO;
                    sleep(pause.max(self.slurm.time_for(CALLS_TO_A_SINFO))).await;
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot list the partitions");
                    sleep(self.idle_pause).await;
                }
            }
        }
    }
}
