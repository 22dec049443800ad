//! Slurm's commands.

mod jobs;
mod nodes;
mod pace;
mod partitions;
mod policy;
mod refusals;
mod rules;

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    path::Path,
    process::Stdio,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::Context;
use nix::unistd::{User, getuid};
use tokio::{
    process::Command,
    time::{sleep, timeout},
};

pub(crate) use self::{
    jobs::{Job, JobId, Jobs, Outcome, Phase},
    nodes::Nodes,
    partitions::{Partition, pool_name},
    policy::{Asked, Policy},
    refusals::Failure,
};
use self::{pace::Pace, policy::Accounting, refusals::classify, rules::Rules};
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
const IDS_IN_A_COMMAND: u32 = 1000;

pub(crate) struct Slurm {
    environment: BTreeMap<OsString, OsString>,
    pools: BTreeMap<String, String>,
    /// The name of the user who runs the bridge.
    user: Option<String>,
    timeout: Duration,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// Absent until Slurm has been asked.
    rules: Option<Rules>,
    pace: Pace,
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
            user: User::from_uid(getuid()).ok().flatten().map(|it| it.name),
            timeout: config.command_timeout,
            known: Mutex::default(),
        })
    }

    /// Learns whether the site limits how often it is called, and whether it is in a federation.
    pub(crate) async fn read_rules(&self) -> Result<(), Failure> {
        let show = async |what| {
            let mut scontrol = self.command("scontrol");
            scontrol.args(["show", what]);
            self.run_calling(2, scontrol).await
        };
        let rules = Rules::parse(&show("config").await?, &show("federation").await?);
        let mut known = self.known();
        if known.rules.as_ref() != Some(&rules) {
            tracing::info!(rate_limit = ?rules.rate, federated_as = rules.federated_as, "read Slurm's settings");
            known.rules = Some(rules);
        }
        Ok(())
    }

    /// How long that many calls take at the site's rate limit. Zero if it has none.
    pub(crate) fn time_for(&self, calls: u32) -> Duration {
        let rate = self.rules().and_then(|rules| rules.rate);
        rate.map_or(Duration::ZERO, |rate| rate.interval().saturating_mul(calls))
    }

    /// Every job of a launch under `launches`.
    pub(crate) async fn jobs(&self, launches: &Path) -> Result<Jobs, Failure> {
        let mut squeue = self.command("squeue");
        squeue.args(["--me", "--all", "--noheader", "--states=all", "--Format"]);
        squeue.arg(jobs::FORMAT).env("SLURM_TIME_FORMAT", "%s");
        // Without this, each squeue first asks whether there is a federation.
        let is_alone = self
            .rules()
            .is_some_and(|rules| rules.federated_as.is_none());
        squeue.args(is_alone.then_some("--local"));
        let printed = self
            .run_calling(if is_alone { 1 } else { 2 }, squeue)
            .await?;
        jobs::parse(&printed, launches).map_err(Failure::Unanswered)
    }

    /// Such as `slurm 24.11.5`.
    pub(crate) async fn version(&self) -> Result<String, Failure> {
        let mut sinfo = self.command("sinfo");
        sinfo.arg("--version");
        self.output("sinfo", sinfo).await
    }

    pub(crate) async fn partitions(&self) -> Result<Vec<Partition>, Failure> {
        let mut sinfo = self.command("sinfo");
        sinfo.args(["--local", "--noheader", "--Node", "--Format"]);
        sinfo.arg(partitions::FORMAT);
        let printed = self.run_calling(2, sinfo).await?;
        partitions::parse(&printed, &self.pools).map_err(Failure::Unanswered)
    }

    /// Absent while Slurm does not answer.
    pub(crate) async fn policy(&self, partition: &str) -> Option<Policy> {
        let (rules, mut scontrol) = (self.rules()?, self.command("scontrol"));
        scontrol.args(["--local", "--oneliner", "show", "partition", partition]);
        let partition = self.run(scontrol).await.ok()?;
        let accounting = match rules.accounted_as.as_ref().zip(self.user.as_ref()) {
            Some((cluster, user)) => self.accounting(cluster, user).await,
            None => Accounting::default(),
        };
        Some(Policy::new(rules, partition, accounting))
    }

    /// These call slurmdbd, which the rate limit does not cover.
    async fn accounting(&self, cluster: &str, user: &str) -> Accounting {
        let show = async |words: &[&str]| {
            let mut sacctmgr = self.command("sacctmgr");
            sacctmgr
                .args(["--noheader", "--parsable2", "show"])
                .args(words);
            self.output("sacctmgr", sacctmgr).await.unwrap_or_default()
        };
        let (cluster, user) = (&*format!("cluster={cluster}"), &*format!("user={user}"));
        Accounting {
            qos: show(&["qos", "format=Name,Flags"]).await,
            associations: show(&[
                "associations",
                cluster,
                user,
                "format=Account,Partition,DefaultQOS,QOS",
            ])
            .await,
            accounts: show(&[
                "associations",
                cluster,
                "user=",
                "format=Account,ParentName",
            ])
            .await,
        }
    }

    /// A partition's nodes, as they are now. Absent while Slurm does not answer.
    pub(crate) async fn nodes(&self, partition: &str) -> Option<Nodes> {
        let (mut sinfo, mut scontrol) = (self.command("sinfo"), self.command("scontrol"));
        sinfo.args([
            "--local",
            "--noheader",
            "--Node",
            "--partition",
            partition,
            "--Format",
            nodes::FORMAT,
        ]);
        scontrol.args(["--local", "show", "reservation"]);
        let printed = self.run_calling(2, sinfo).await.ok()?;
        let may_be_reserved = self.rules()?.hides_reservations
            || !self
                .run(scontrol)
                .await
                .is_ok_and(|it| it.starts_with("No reservations"));
        Nodes::parse(&printed, may_be_reserved)
    }

    pub(crate) async fn submit(&self, arguments: &[String]) -> Result<JobId, Failure> {
        let mut sbatch = self.command("sbatch");
        // A federation would offer the job to its other clusters, which may lack the shared directory.
        let cluster = self.rules().and_then(|rules| rules.federated_as);
        sbatch.args(cluster.map(|name| format!("--clusters={name}")));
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
        self.act_on(ids, "scontrol", |ids| vec!["release".into(), ids.join(",")])
            .await;
    }

    pub(crate) async fn cancel(&self, ids: &[JobId]) {
        self.act_on(ids, "scancel", |ids| ids).await;
    }

    /// Acts on as many as one command should: each id is a call, and one that is bad fails a command
    /// that worked for the rest. The next poll shows what is left to do.
    async fn act_on(&self, ids: &[JobId], program: &str, words: fn(Vec<String>) -> Vec<String>) {
        let rate = self.rules().and_then(|rules| rules.rate);
        let most = rate.map_or(IDS_IN_A_COMMAND, |rate| rate.burst().min(IDS_IN_A_COMMAND));
        let calls = most.min(ids.len().try_into().unwrap_or(most));
        if calls == 0 {
            return;
        }
        let ids = ids.iter().take(calls as usize).map(JobId::to_string);
        let mut command = self.command(program);
        command.args(words(ids.collect()));
        if let Err(error) = self.run_calling(calls, command).await {
            tracing::warn!(%error, "a Slurm command failed");
        }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn rules(&self) -> Option<Rules> {
        self.known().rules.clone()
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.environment);
        command.stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    async fn run(&self, command: Command) -> Result<String, Failure> {
        self.run_calling(1, command).await
    }

    /// Runs a command that calls slurmctld that many times, once the site's rate limit allows.
    async fn run_calling(&self, calls: u32, command: Command) -> Result<String, Failure> {
        if let Some(rate) = self.rules().and_then(|rules| rules.rate) {
            let wait = self.known().pace.book(rate, calls, Instant::now());
            sleep(wait).await;
        }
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
