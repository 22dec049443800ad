//! What each queue holds and has held during a replay, as the queue service would record it.

use std::time::Duration;

use sluice_model::{Change, QueueUsage, ResourceName, Resources, Time, Usage};
use sluice_scheduler::Scheduler;

use crate::{Sharing, trace::Job};

/// How often the scheduler hears of past usage, at most.
const REFRESH: Duration = Duration::from_secs(10);

/// Amounts are of processors, and times in seconds.
#[derive(Clone, Debug, Default)]
pub(crate) struct Account {
    has_jobs: bool,
    waiting: i64,
    held: i64,
    past: f64,
    /// `past` as last told, in thousandths.
    told: u64,
    /// Processor time held while every queue with jobs had some waiting.
    pub(crate) saturated: f64,
    pub(crate) preemptions: u64,
}

pub(crate) enum Event {
    Submitted,
    Started,
    Preempted,
    Ended,
}

pub(crate) struct Ledger<'a> {
    sharing: &'a Sharing,
    pub(crate) accounts: Vec<Account>,
    now: Time,
    refresh_at: Time,
}

impl<'a> Ledger<'a> {
    pub(crate) fn new(sharing: &'a Sharing, jobs: &[Job]) -> Self {
        let mut accounts = vec![Account::default(); sharing.queues.len()];
        for job in jobs {
            accounts[job.owner].has_jobs = true;
        }
        let (now, refresh_at) = (Time(0), Time(0));
        Self {
            sharing,
            accounts,
            now,
            refresh_at,
        }
    }

    pub(crate) fn record(&mut self, job: &Job, event: Event) {
        let account = &mut self.accounts[job.owner];
        let (waiting, running) = match event {
            Event::Submitted => (1, 0),
            Event::Started => (-1, 1),
            Event::Preempted => (1, -1),
            Event::Ended => (0, -1),
        };
        account.waiting += waiting;
        account.held += running * i64::from(job.processors);
        account.preemptions += u64::from(matches!(event, Event::Preempted));
    }

    pub(crate) fn advance(&mut self, now: Time, scheduler: &mut Scheduler) {
        let span = now
            .since(std::mem::replace(&mut self.now, now))
            .as_secs_f64();
        let half_life = self.sharing.half_life.max(Duration::from_millis(1));
        let kept = (-span / half_life.as_secs_f64()).exp2();
        let is_saturated = (self.accounts.iter()).all(|of| of.waiting > 0 || !of.has_jobs);
        for account in &mut self.accounts {
            let held = account.held as f64;
            account.past = held + (account.past - held) * kept;
            account.saturated += if is_saturated { held * span } else { 0.0 };
        }
        if now < self.refresh_at {
            return;
        }
        self.refresh_at = now + REFRESH;
        for (account, spec) in self.accounts.iter_mut().zip(&self.sharing.queues) {
            let past = (account.past * 1000.0) as u64;
            if std::mem::replace(&mut account.told, past) != past {
                scheduler.apply(Change::PutUsage(QueueUsage {
                    queue: spec.name.clone(),
                    elsewhere: Usage::new(),
                    past: Resources::from_iter([(ResourceName::CPU, past)]),
                }));
            }
        }
    }
}
