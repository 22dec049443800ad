//! The jobs that `--wait` follows, and what it says of them on standard error.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use sluice_model::State;
use sluice_proto::v1::Job;

use crate::{
    show::{
        record::{Record, is_finished, moment, state, state_word},
        words,
    },
    terminal::{self, Palette, printable, style_of},
};

/// More jobs than this are counted, and only this many of their failures are told.
const MOST_TOLD: usize = 10;
const TICK: Duration = Duration::from_millis(120);
/// How often a tally goes to a log, which cannot redraw it.
const TALLY_PAUSE: Duration = Duration::from_secs(10);

pub(super) struct Progress {
    jobs: BTreeMap<i64, Job>,
    /// The phase and reason code in which each job was last told.
    told: BTreeMap<i64, (&'static str, String)>,
    /// How many jobs are in each phase.
    tally: BTreeMap<&'static str, usize>,
    unfinished: usize,
    logged: (Instant, String),
    /// Hidden unless standard error is a terminal.
    spinner: ProgressBar,
    palette: Palette,
}

/// The states before `running` pass too quickly to be told apart.
fn phase(job: &Job) -> &'static str {
    match state(job.state) {
        Some(State::New | State::Pending | State::Dispatched) => "waiting",
        Some(State::Assumed)
            if words::waits_for_slurm(job.reason.as_ref().map(|it| it.code.as_str())) =>
        {
            "waiting"
        }
        Some(State::Assumed) => "starting",
        _ => state_word(job.state),
    }
}

impl Progress {
    pub(super) fn new(mut jobs: Vec<Job>) -> Self {
        // The jobs of a replayed array are copies of its first, whose state may not be theirs.
        for job in &mut jobs {
            job.set_state(State::New.into());
        }
        let spinner = ProgressBar::new_spinner();
        if let Ok(style) = ProgressStyle::with_template("{spinner} {msg} ({elapsed})") {
            spinner.set_style(style);
        }
        spinner.enable_steady_tick(TICK);
        let mut progress = Self {
            told: BTreeMap::new(),
            tally: jobs
                .first()
                .map(|it| (phase(it), jobs.len()))
                .into_iter()
                .collect(),
            unfinished: jobs.len(),
            jobs: jobs.into_iter().map(|job| (job.id, job)).collect(),
            logged: (Instant::now(), String::new()),
            spinner,
            palette: Palette::stderr(),
        };
        progress.show_tally();
        progress
    }

    pub(super) fn unfinished(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values().filter(|job| !is_finished(job))
    }

    pub(super) fn is_over(&self) -> bool {
        self.unfinished == 0
    }

    /// The job's id, if there is but one and it has not been placed.
    pub(super) fn only_waiting(&self) -> Option<i64> {
        let job = self.jobs.values().next().filter(|_| self.jobs.len() == 1)?;
        state(job.state)?.is_waiting().then_some(job.id)
    }

    /// Others' jobs are passed over.
    pub(super) fn update(&mut self, job: Job) {
        let Some(before) = self.jobs.get(&job.id).filter(|it| !is_finished(it)) else {
            return;
        };
        self.tally
            .entry(phase(before))
            .and_modify(|count| *count -= 1);
        *self.tally.entry(phase(&job)).or_default() += 1;
        self.unfinished -= usize::from(is_finished(&job));
        self.tell(&job);
        self.jobs.insert(job.id, job);
    }

    fn tell(&mut self, job: &Job) {
        let now = state(job.state);
        let is_worth_a_line = match now {
            _ if self.jobs.len() > MOST_TOLD => {
                matches!(now, Some(State::Failed | State::Cancelled)) && self.told.len() < MOST_TOLD
            }
            Some(State::New | State::Pending | State::Dispatched) => job.reason.is_some(),
            Some(State::Assumed) => false,
            _ => true,
        };
        let code = job.reason.as_ref().map(|reason| reason.code.clone());
        let news = (phase(job), code.unwrap_or_default());
        if !is_worth_a_line || self.told.insert(job.id, news.clone()) == Some(news) {
            return;
        }
        let (name, details) = (printable(&job.name), printable(&details(job)));
        let phase = self.palette.paint(style_of(now), phase(job));
        let line = format!("job/{name} {phase}{details}");
        (self.spinner).suspend(|| drop(writeln!(io::stderr(), "{line}")));
    }

    fn tally(&self) -> String {
        let counts = self.tally.iter().filter(|(_, count)| **count > 0);
        let counts = counts.map(|(phase, count)| format!("{count} {phase}"));
        let total = words::count(self.jobs.len(), "job");
        format!("{total}: {}", Vec::from_iter(counts).join(", "))
    }

    pub(super) fn show_tally(&mut self) {
        let tally = self.tally();
        let (when, last) = &self.logged;
        if !self.spinner.is_hidden() {
            self.spinner.set_message(tally);
        } else if self.jobs.len() > MOST_TOLD && when.elapsed() > TALLY_PAUSE && *last != tally {
            terminal::remark(&tally);
            self.logged = (Instant::now(), tally);
        }
    }

    pub(super) fn finish(self) -> Vec<Job> {
        self.spinner.finish_and_clear();
        if self.jobs.len() > 1 {
            terminal::remark(&self.tally());
        }
        self.jobs.into_values().collect()
    }
}

fn details(job: &Job) -> String {
    let mut text = String::new();
    if let Some(ran) = Record::from(job).time_run().filter(|_| is_finished(job)) {
        text += &format!(" after {ran}");
    }
    if let Some(code) = job.exit_code.filter(|code| *code != 0) {
        text += &format!(" with exit code {code}");
    }
    let now = state(job.state);
    if let Some(start) = job.estimated_start_time.and_then(moment)
        && now.is_some_and(State::is_waiting)
    {
        text += &format!(", due to start {}", words::until(start, Timestamp::now()));
    }
    if let Some(reason) = job
        .reason
        .as_ref()
        .filter(|_| now != Some(State::Succeeded))
    {
        text += &format!(": {}", words::reason(reason));
    }
    text
}
