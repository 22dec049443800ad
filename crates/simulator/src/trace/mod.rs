//! Accounting logs, read into one form.

mod owner;
mod sacct;
mod slurm;
mod swf;

use std::{
    collections::BTreeMap,
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    io::Read,
    time::Duration,
};

use serde::Serialize;
use sluice_input::{Lines, printable};
use sluice_model::Fingerprint;

pub use owner::Column;

/// Ten years, in seconds.
const LONGEST_RUN: i64 = 10 * 366 * 86_400;
/// In seconds: far past any real date, and far from overflow.
const LATEST_TIME: i64 = 100_000_000_000;

/// The jobs of a log that can be replayed, and a count of those that cannot.
#[derive(Debug, Default)]
pub struct Trace {
    pub(crate) jobs: Vec<Job>,
    pub(crate) dropped: BTreeMap<Dropped, u64>,
    /// The machine's size, if the log states it.
    stated_processors: Option<u32>,
    pub(crate) column: Option<Column>,
    /// Numbers the values of `column`.
    pub(crate) owners: BTreeMap<String, usize>,
}

/// Times are in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Job {
    pub(crate) submitted: i64,
    /// When it really started. Used only to size the machine.
    started: Option<i64>,
    pub(crate) run: i64,
    pub(crate) limit: Option<i64>,
    pub(crate) processors: u32,
    /// In a trace, the number of its owner; in a shared workload, the position of its queue.
    pub(crate) owner: usize,
    /// What makes it like other jobs, closest first.
    pub(crate) similarity_keys: [Option<Fingerprint>; 2],
    /// `run` is less than the log says.
    pub(crate) is_cut: bool,
}

impl Job {
    pub(crate) fn cut_at_limit(&mut self) {
        if let Some(limit) = self.limit.filter(|&limit| limit < self.run) {
            (self.run, self.is_cut) = (limit, true);
        }
    }
}

/// A user's jobs of one name are alike, whatever numbers end it, and so less closely are all of the
/// user's jobs.
fn similarity_keys(user: Option<&str>, name: Option<&str>) -> [Option<Fingerprint>; 2] {
    let fingerprint = |stem: Option<&str>| {
        let mut hasher = DefaultHasher::new();
        (user, stem).hash(&mut hasher);
        Fingerprint(hasher.finish())
    };
    let stem = name.map(|name| name.trim_end_matches(|c: char| !c.is_alphabetic()));
    [
        stem.map(|_| fingerprint(stem)),
        user.map(|_| fingerprint(None)),
    ]
}

/// A span as a [`Job::limit`]: at least a second, and far from overflow.
pub(crate) fn limit_of(span: Duration) -> i64 {
    span.as_secs().clamp(1, u32::MAX.into()) as i64
}

/// Why a job of the log is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Dropped {
    NeverStarted,
    Unfinished,
    NoRuntime,
    NoProcessors,
    NoSubmitTime,
    Repeated,
    TooLarge,
    OverLimit,
}

/// Completes "12 jobs …".
impl fmt::Display for Dropped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NeverStarted => "that never started",
            Self::Unfinished => "that had not finished",
            Self::NoRuntime => "without a positive runtime",
            Self::NoProcessors => "without a processor count",
            Self::NoSubmitTime => "without a submit time",
            Self::Repeated => "listed more than once",
            Self::TooLarge => "larger than the machine",
            Self::OverLimit => "larger or longer than their queue allows",
        })
    }
}

/// The log is malformed, or could not be read. The message is safe to print.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct TraceError {
    line: u64,
    problem: String,
}

impl TraceError {
    fn new(line: u64, problem: impl fmt::Display) -> Self {
        let problem = printable(&problem.to_string(), 400);
        Self { line, problem }
    }
}

impl Trace {
    /// Reads the Standard Workload Format, plain or gzipped.
    pub fn from_swf(source: impl Read) -> Result<Self, TraceError> {
        Self::default().read_swf(source)
    }

    /// As [`Self::from_swf`], noting whose each job is.
    pub fn from_swf_by(source: impl Read, column: Column) -> Result<Self, TraceError> {
        Self::by(column).read_swf(source)
    }

    /// Reads the output of Slurm's `sacct -P`, plain or gzipped.
    pub fn from_sacct(source: impl Read) -> Result<Self, TraceError> {
        Self::default().read_sacct(source)
    }

    /// As [`Self::from_sacct`], noting whose each job is.
    pub fn from_sacct_by(source: impl Read, column: Column) -> Result<Self, TraceError> {
        Self::by(column).read_sacct(source)
    }

    /// Takes away every job's limit. A job that passed its limit still ends there, so that the
    /// work is the same with limits and without.
    pub fn ignore_limits(&mut self) {
        for job in &mut self.jobs {
            job.cut_at_limit();
            job.limit = None;
        }
    }

    fn by(column: Column) -> Self {
        Self {
            column: Some(column),
            ..Self::default()
        }
    }

    fn read_swf(mut self, source: impl Read) -> Result<Self, TraceError> {
        each_line(source, |line| swf::read_line(line, &mut self))?;
        Ok(self)
    }

    fn read_sacct(mut self, source: impl Read) -> Result<Self, TraceError> {
        let mut reader = sacct::Reader::default();
        each_line(source, |line| reader.read_line(line, &mut self))?;
        reader
            .finish()
            .map_err(|problem| TraceError::new(1, problem))?;
        Ok(self)
    }

    /// The machine's size: as stated, or else the most that the log shows in use at once.
    pub(crate) fn processors(&self) -> u32 {
        self.stated_processors.unwrap_or_else(|| self.peak_use())
    }

    fn peak_use(&self) -> u32 {
        let mut changes = Vec::new();
        for job in &self.jobs {
            if let Some(started) = job.started {
                let processors = i64::from(job.processors);
                changes.extend([(started, processors), (started + job.run, -processors)]);
            }
        }
        changes.sort_unstable();
        let in_use = changes.iter().scan(0, |in_use, (_, change)| {
            *in_use += change;
            Some(u32::try_from(*in_use).unwrap_or(u32::MAX))
        });
        let sizes = self.jobs.iter().map(|job| job.processors);
        in_use.chain(sizes).max().unwrap_or(1)
    }

    fn drop_job(&mut self, why: Dropped) {
        *self.dropped.entry(why).or_default() += 1;
    }

    fn add(&mut self, record: Record, owner: &str) -> Result<(), String> {
        let next = self.owners.len();
        let owner = *self.owners.entry(owner.into()).or_insert(next);
        let within = |what, value: Option<i64>, most: i64| match value {
            Some(value) if value > most => Err(format!("{what} is {value}; the most is {most}")),
            _ => Ok(value),
        };
        let submitted = within("the submit time", record.submitted, LATEST_TIME)?;
        let started = within("the start time", record.started, LATEST_TIME)?;
        let run = within("the runtime in seconds", record.run, LONGEST_RUN)?;
        let processors = within("the processor count", record.processors, u32::MAX.into())?;
        let processors = processors.and_then(|count| u32::try_from(count).ok());
        match (submitted, run, processors) {
            (None | Some(..0), ..) => self.drop_job(Dropped::NoSubmitTime),
            (_, None | Some(..1), _) => self.drop_job(Dropped::NoRuntime),
            (.., None | Some(0)) => self.drop_job(Dropped::NoProcessors),
            (Some(submitted), Some(run), Some(processors)) => self.jobs.push(Job {
                submitted,
                started: started.filter(|&started| started >= 0),
                run,
                limit: record
                    .limit
                    .filter(|&limit| limit > 0)
                    .map(|limit| limit.min(LONGEST_RUN)),
                processors,
                owner,
                similarity_keys: record.similarity_keys,
                is_cut: false,
            }),
        }
        Ok(())
    }
}

/// What a line says of a job, in seconds. Any of it may be unknown.
struct Record {
    submitted: Option<i64>,
    started: Option<i64>,
    run: Option<i64>,
    limit: Option<i64>,
    processors: Option<i64>,
    similarity_keys: [Option<Fingerprint>; 2],
}

fn each_line(
    source: impl Read,
    mut read: impl FnMut(&str) -> Result<(), String>,
) -> Result<(), TraceError> {
    let mut lines = Lines::new(source).map_err(|error| TraceError::new(1, error))?;
    loop {
        match lines.advance() {
            Ok(true) => read(&lines.line()).map_err(|why| TraceError::new(lines.number(), why))?,
            Ok(false) => return Ok(()),
            Err(error) => return Err(TraceError::new(lines.number(), error)),
        }
    }
}
