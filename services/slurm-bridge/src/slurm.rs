//! Slurm's commands.

mod jobs;
mod partitions;

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::Context;
use tokio::{process::Command, sync::Semaphore, time::timeout};

pub(crate) use self::{
    jobs::{Job, JobId, Jobs, Outcome, Phase},
    partitions::{Partition, pool_name},
};
use crate::{Config, telemetry};

/// All that commands, and so jobs, inherit. `SBATCH_*` and `SQUEUE_*` would change what they do.
const INHERITED: [&str; 6] = [
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
];
const PROGRAMS: [&str; 5] = ["sbatch", "scancel", "scontrol", "sinfo", "squeue"];
const IDS_IN_A_COMMAND: usize = 1000;

/// What Slurm says, in lower case, when it could not be asked or is only full for now.
const PASSING: [&str; 16] = [
    "unable to contact",
    "timed out",
    "temporarily",
    "try again",
    "zero bytes",
    "connect",
    "communication",
    "transport endpoint",
    "broken pipe",
    "unexpected message",
    "munge",
    "authentication",
    "standby mode",
    "i/o error",
    "submitjob",
    "configuration source",
];

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// Retrying may help, and the command may have had its effect all the same.
    #[error("{0}")]
    Unanswered(String),
    /// Retrying does not help.
    #[error("{0}")]
    Refused(String),
}

pub(crate) struct Slurm {
    environment: BTreeMap<OsString, OsString>,
    pools: BTreeMap<String, String>,
    timeout: Duration,
    submissions: Semaphore,
}

impl Slurm {
    pub(crate) fn new(config: &Config) -> anyhow::Result<Self> {
        let inherited = INHERITED.map(|name| Some((name.into(), env::var_os(name)?)));
        let mut environment: BTreeMap<OsString, _> = inherited.into_iter().flatten().collect();
        let configured = config.environment.iter();
        environment.extend(configured.map(|(name, value)| (name.into(), value.into())));
        let conf = config.slurm_conf.iter();
        environment.extend(conf.map(|path| ("SLURM_CONF".into(), path.into())));
        for program in PROGRAMS {
            which::which_in(program, environment.get(OsStr::new("PATH")), "/")
                .with_context(|| format!("{program} is not on PATH: run this on a login node"))?;
        }
        Ok(Self {
            environment,
            pools: config.pools.clone(),
            timeout: config.command_timeout,
            submissions: Semaphore::new(config.concurrent_submissions.get().into()),
        })
    }

    /// Every job that works in a directory under `launches`.
    pub(crate) async fn jobs(&self, launches: &Path) -> Result<Jobs, Failure> {
        let mut squeue = self.command("squeue");
        squeue.args(["--me", "--all", "--noheader", "--states=all", "--Format"]);
        squeue.arg(jobs::FORMAT).env("SLURM_TIME_FORMAT", "%s");
        jobs::parse(&self.run(squeue).await?, launches).map_err(Failure::Unanswered)
    }

    pub(crate) async fn partitions(&self) -> Result<Vec<Partition>, Failure> {
        let mut sinfo = self.command("sinfo");
        sinfo.args(["--noheader", "--Node", "--Format", partitions::FORMAT]);
        partitions::parse(&self.run(sinfo).await?, &self.pools).map_err(Failure::Unanswered)
    }

    pub(crate) async fn submit(&self, arguments: &[String]) -> Result<JobId, Failure> {
        let _turn = self.submissions.acquire().await;
        let mut sbatch = self.command("sbatch");
        sbatch.args(arguments);
        parse_submitted(&self.run(sbatch).await?).map_err(Failure::Unanswered)
    }

    /// Asks whether `sbatch` would take a job, and makes none.
    pub(crate) async fn test(&self, options: &[String]) -> Result<(), Failure> {
        let mut sbatch = self.command("sbatch");
        sbatch.arg("--test-only").args(options).arg("--wrap=true");
        self.run(sbatch).await.map(drop)
    }

    pub(crate) async fn release(&self, ids: &[JobId]) {
        for ids in ids.chunks(IDS_IN_A_COMMAND) {
            let ids: Vec<_> = ids.iter().map(JobId::to_string).collect();
            let mut scontrol = self.command("scontrol");
            scontrol.args(["release", &ids.join(",")]);
            self.attempt(scontrol).await;
        }
    }

    pub(crate) async fn cancel(&self, ids: &[JobId]) {
        for ids in ids.chunks(IDS_IN_A_COMMAND) {
            let mut scancel = self.command("scancel");
            scancel.args(ids.iter().map(JobId::to_string));
            self.attempt(scancel).await;
        }
    }

    /// One bad id fails a command that worked for the rest. The next poll shows what is left to do.
    async fn attempt(&self, command: Command) {
        if let Err(error) = self.run(command).await {
            tracing::warn!(%error, "a Slurm command failed");
        }
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.environment);
        command.stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    async fn run(&self, command: Command) -> Result<String, Failure> {
        let is_named = |program: &&str| command.as_std().get_program() == *program;
        let program = PROGRAMS.into_iter().find(is_named).unwrap_or("Slurm");
        let began = Instant::now();
        let result = self.output(program, command).await;
        telemetry::ran(program, &result, began);
        result
    }

    async fn output(&self, program: &str, mut command: Command) -> Result<String, Failure> {
        let unanswered = |why| Failure::Unanswered(format!("{program} {why}"));
        let output = timeout(self.timeout, command.output())
            .await
            .map_err(|_| unanswered(format!("gave no answer in {:?}", self.timeout)))?
            .map_err(|error| unanswered(format!("could not be run: {error}")))?;
        match output.status.code() {
            Some(0) => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
            Some(_) => Err(classify(&String::from_utf8_lossy(&output.stderr))),
            None => Err(unanswered(format!("ended with {}", output.status))),
        }
    }
}

/// `sbatch --parsable` ends with the line `ID` or `ID;CLUSTER`.
fn parse_submitted(printed: &str) -> Result<JobId, String> {
    let id = printed.lines().last().and_then(|l| l.split(';').next());
    id.and_then(|id| id.trim().parse().ok())
        .map(JobId)
        .ok_or_else(|| format!("sbatch printed {printed:?}"))
}

/// A site's own submission filter may say anything, so the unknown is a refusal.
fn classify(complaint: &str) -> Failure {
    let lines = complaint
        .lines()
        .map(|line| line.replace("sbatch: error: ", ""));
    let text = lines.collect::<Vec<_>>().join("; ");
    let lower = text.to_lowercase();
    if text.is_empty() || PASSING.iter().any(|words| lower.contains(words)) {
        return Failure::Unanswered(text);
    }
    Failure::Refused(text)
}

/// Seconds, from any of Slurm's forms: `m`, `m:s`, `h:m:s`, `d-h`, `d-h:m` and `d-h:m:s`.
pub(crate) fn parse_duration(text: &str) -> Option<u64> {
    let number = |text: &str| text.parse::<u32>().ok().map(u64::from);
    let (days, clock) = match text.split_once('-') {
        Some((days, clock)) => (Some(number(days)?), clock),
        None => (None, text),
    };
    let parts: Vec<_> = clock.split(':').map(number).collect::<Option<_>>()?;
    let (hours, minutes, seconds) = match (days, parts.as_slice()) {
        (_, &[h, m, s]) => (h, m, s),
        (None, &[m]) => (0, m, 0),
        (None, &[m, s]) => (0, m, s),
        (Some(_), &[h]) => (h, 0, 0),
        (Some(_), &[h, m]) => (h, m, 0),
        _ => return None,
    };
    Some(((days.unwrap_or(0) * 24 + hours) * 60 + minutes) * 60 + seconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_in_all_of_slurms_forms() {
        let read = ["10", "1:30", "1:00:01", "1-2", "1-0:1", "2-00:00:00"].map(parse_duration);
        assert_eq!(read, [600, 90, 3601, 93_600, 86_460, 172_800].map(Some));
        let unread = ["UNLIMITED", "n/a", "", "-1", "1:2:3:4"].map(parse_duration);
        assert_eq!(unread, [None; 5]);
    }

    #[test]
    fn an_outage_or_a_full_queue_is_not_a_refusal() {
        for complaint in [
            "Batch job submission failed: Socket timed out on send/recv operation",
            "Batch job submission failed: Unable to contact slurm controller (connect failure)",
            "QOSMaxSubmitJobPerUserLimit\nJob violates accounting/QOS policy",
        ] {
            assert!(matches!(classify(complaint), Failure::Unanswered(_)));
        }
        let refusal = classify("sbatch: error: Invalid feature specification\n");
        assert!(matches!(refusal, Failure::Refused(why) if why == "Invalid feature specification"));
    }

    #[test]
    fn a_new_jobs_id_is_on_the_last_line() {
        for printed in ["42\n", "42;north\n", "7 days of quota are left\n 42 \r\n"] {
            assert_eq!(parse_submitted(printed), Ok(JobId(42)), "{printed}");
        }
        for printed in ["", "42\nBye\n", ";42\n", "4294967296\n"] {
            let error = parse_submitted(printed).unwrap_err();
            assert!(error.starts_with("sbatch printed"), "{error}");
        }
    }

    #[test]
    fn fuzz_sbatch() {
        sluice_fuzz::text(&["42\n", "A notice\n67043328;north\n"], |text| {
            classify(text);
            let Ok(id) = parse_submitted(text) else {
                return false;
            };
            assert!(text.contains(&id.to_string()));
            assert_eq!(parse_submitted(&format!("A notice\n{text}")), Ok(id));
            true
        });
    }

    #[test]
    fn fuzz_durations() {
        sluice_fuzz::text(&["10", "1:30", "1-2", "2-00:00:00"], |text| {
            let Some(seconds) = parse_duration(text).filter(|&it| it <= u32::MAX.into()) else {
                return false;
            };
            assert_eq!(parse_duration(&format!("0:{seconds}")), Some(seconds));
            true
        });
    }
}
