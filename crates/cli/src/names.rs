//! How arguments name things: `NAME`, `ID`, or `TYPE/NAME` as `-o name` prints.

use clap::builder::NonEmptyStringValueParser;
use sluice_workloads::keys;

pub(crate) const DEFAULT_NAMESPACE: &str = "default";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Job,
    Queue,
    Pool,
    Node,
    Reservation,
}

impl Kind {
    const ALL: [Self; 5] = [
        Self::Job,
        Self::Queue,
        Self::Pool,
        Self::Node,
        Self::Reservation,
    ];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Job => "job",
            Self::Queue => "queue",
            Self::Pool => "pool",
            Self::Node => "node",
            Self::Reservation => "reservation",
        }
    }

    /// Singular or plural.
    pub(crate) fn parse(word: &str) -> Option<Self> {
        // kubectl prints a Job as job.batch/NAME.
        let word = word.strip_suffix(".batch").unwrap_or(word);
        let word = word.strip_suffix('s').unwrap_or(word);
        (Self::ALL.into_iter()).find(|kind| kind.as_str().eq_ignore_ascii_case(word))
    }

    /// Reads `TYPE/NAME`.
    pub(crate) fn split(text: &str) -> Option<(Self, &str)> {
        let (kind, name) = text.split_once('/').filter(|(_, name)| !name.is_empty())?;
        Some((Self::parse(kind)?, name))
    }

    /// Reads `NAME`, or `TYPE/NAME` of this type.
    pub(crate) fn name(self, text: &str) -> Result<String, String> {
        match Self::split(text) {
            Some((kind, name)) if kind == self => Ok(name.into()),
            _ if !text.is_empty() && !text.contains('/') => Ok(text.into()),
            _ => Err(format!("expected NAME or {}/NAME", self.as_str())),
        }
    }
}

pub(crate) fn job(text: &str) -> Result<String, String> {
    Kind::Job.name(text)
}

pub(crate) fn queue(text: &str) -> Result<String, String> {
    Kind::Queue.name(text)
}

/// The selector of an array's jobs, unless no array could have this name.
pub(crate) fn array_selector(name: &str) -> Option<String> {
    let is_allowed = |c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '.');
    let is_possible = name.len() <= 63 && name.chars().all(is_allowed);
    is_possible.then(|| format!("{}={name}", keys::ARRAY))
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub(crate) struct Namespace {
    /// The namespace to look in
    #[arg(id = "namespace", short, long, value_name = "NAMESPACE", default_value = DEFAULT_NAMESPACE, value_parser = NonEmptyStringValueParser::new())]
    pub(crate) name: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_may_be_named_as_either_tool_prints_it() {
        for text in ["a", "job/a", "jobs/a", "Job/a", "job.batch/a"] {
            assert_eq!(job(text).as_deref(), Ok("a"));
        }
        for text in ["", "job/", "queue/a", "team/a"] {
            assert!(job(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_name_cannot_widen_an_arrays_selector() {
        assert_eq!(array_selector("a-1").unwrap(), "sluice.dev/array=a-1");
        assert_eq!(array_selector("a,b"), None);
    }

    #[test]
    fn fuzz_names() {
        sluice_fuzz::text(&["a-1", "job.batch/a", "jobs/17"], |text| {
            let same = |name: &String| assert_eq!(job(&format!("job/{name}")).as_ref(), Ok(name));
            job(text).inspect(same).is_ok()
        });
    }
}
