//! How long one job may run: a distribution, made of the runs of like jobs.

use std::{fmt, sync::Arc, time::Duration};

use sluice_model::{PastRun, SimilarityKey};

pub(crate) struct Sample {
    pub(crate) ran: Duration,
    pub(crate) is_complete: bool,
    pub(crate) weight: f64,
}

/// The lengths that a job may have, and how likely each is.
#[derive(Debug)]
pub struct Runtimes<'a> {
    /// Shortest first, and never empty. The chances add up to 1.
    chances: Vec<(Duration, f64)>,
    key: &'a SimilarityKey,
}

impl<'a> Runtimes<'a> {
    /// Kaplan and Meier's estimate, from the samples that are longer than `ran`: a run that was
    /// cut short hands its weight to the longer ones. If there are none, it is taken to have been
    /// half done.
    pub(crate) fn new(
        samples: impl Iterator<Item = Sample>,
        ran: Duration,
        limit: Option<Duration>,
        key: &'a SimilarityKey,
    ) -> Option<Self> {
        let limit = Some(limit.unwrap_or(Duration::MAX)).filter(|&limit| limit > ran)?;
        let mut samples = Vec::from_iter(samples.filter(|it| ran.is_zero() || it.ran > ran));
        samples.sort_by_key(|sample| (sample.ran, !sample.is_complete));
        let longest = samples.pop()?;
        let mut at_risk = longest.weight + samples.iter().map(|it| it.weight).sum::<f64>();
        let (mut chances, mut left) = (Vec::with_capacity(samples.len() + 1), 1.0);
        for sample in samples {
            if sample.is_complete {
                let chance = left * sample.weight / at_risk.max(sample.weight);
                chances.push((sample.ran.min(limit), chance));
                left -= chance;
            }
            at_risk -= sample.weight;
        }
        let times = if longest.is_complete { 1 } else { 2 };
        chances.push((longest.ran.saturating_mul(times).min(limit), left));
        Some(Self { chances, key })
    }

    /// Whose runs it is made of.
    pub fn key(&self) -> &'a SimilarityKey {
        self.key
    }

    /// The length that the job keeps within with this chance, from 0 to 1.
    pub fn quantile(&self, chance: f64) -> Duration {
        let (mut length, mut sum) = (Duration::ZERO, 0.0);
        for &(next, more) in &self.chances {
            (length, sum) = (next, sum + more);
            if sum >= chance {
                break;
            }
        }
        length
    }

    /// The geometric mean, which one freak run moves little. No length counts as less than `least`.
    pub fn typical(&self, least: Duration) -> Duration {
        let logs = (self.chances.iter())
            .map(|&(length, chance)| chance * length.max(least).as_secs_f64().ln());
        Duration::try_from_secs_f64(logs.sum::<f64>().exp()).unwrap_or(least)
    }

    /// Cites those of `runs` that are complete: the ones longer than `ran`, if there are any.
    pub(crate) fn summary(&self, runs: &[PastRun], ran: Duration) -> Option<Expectation> {
        let lengths = |is_complete| {
            let runs = runs.iter().filter(move |it| it.is_complete == is_complete);
            runs.map(|it| it.ran)
        };
        let is_outrun = lengths(true).all(|it| it <= ran);
        let cited = || lengths(true).filter(|&it| it > ran || ran.is_zero() || is_outrun);
        let high = cited().max()?;
        Some(Expectation {
            likely: self.quantile(0.5),
            runs: cited().count() as u32,
            low: cited().min()?,
            high,
            stopped: lengths(false).max().filter(|&it| it > high),
            like: self.key.label.clone(),
        })
    }
}

/// How long a job is expected to run, and on what grounds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Expectation {
    /// The median. The rest are facts about real runs.
    pub likely: Duration,
    /// How many complete runs it goes by, and the shortest and longest of them.
    pub runs: u32,
    pub low: Duration,
    pub high: Duration,
    /// How long a run had lasted when it was cut short, if that is longer still.
    pub stopped: Option<Duration>,
    /// The label of their similarity key.
    pub like: Arc<str>,
}

/// As in "like 14 earlier runs of nightly-etl, 38 to 52 min".
impl fmt::Display for Expectation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rounded = |span: Duration| {
            let (unit, name) = match span.as_secs() {
                ..120 => (1.0, "s"),
                120..10_800 => (60.0, "min"),
                _ => (3600.0, "h"),
            };
            ((span.as_secs_f64() / unit).round().max(1.0), name)
        };
        let runs = if self.runs == 1 { "run" } else { "runs" };
        write!(f, "like {} earlier {runs} of {}, ", self.runs, self.like)?;
        match (rounded(self.low), rounded(self.high)) {
            (low, (high, unit)) if low == (high, unit) => write!(f, "about {high} {unit}"),
            ((low, same), (high, unit)) if same == unit => write!(f, "{low} to {high} {unit}"),
            ((low, small), (high, large)) => write!(f, "{low} {small} to {high} {large}"),
        }?;
        match self.stopped.map(rounded) {
            Some((length, unit)) => write!(f, ", and one that was stopped after {length} {unit}"),
            None => Ok(()),
        }
    }
}
