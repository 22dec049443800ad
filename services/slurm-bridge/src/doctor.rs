//! What `sluice doctor --slurm` finds on a login node.
//!
//! It reads the bridge's settings but never calls the bridge, so it works before one has started,
//! and has only the rights of whoever runs it.

mod job;

use std::{collections::BTreeSet, fs, os::unix::fs::MetadataExt, path::Path, time::Duration};

use sluice_proto::internal;
use tempfile::TempDir;

use crate::{Config, check::lasting, slurm::Slurm};

const OLDEST_SLURM: (u32, u32) = (22, 5);
const NEWEST_SLURM: (u32, u32) = (25, 11);

/// What is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    /// Slurm's commands, their version, and whether its controller answers.
    Slurm,
    /// Whether any can start a job.
    Partitions,
    /// Whether Slurm takes each account.
    Accounts,
    /// `slurm_bridge.directory`, here and on a compute node.
    Directory,
    /// Whether a real job runs.
    Job,
    /// The `sluice` binary on a compute node.
    Program,
    /// Apptainer, and the tools that it needs.
    Apptainer,
    /// Whether a job may make them.
    UserNamespaces,
    /// All else about a compute node.
    ComputeNode,
}

/// How a check came out.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// All is well.
    Passed,
    /// It needs an earlier check to pass.
    Skipped,
    /// Pods may run. With the fix.
    Warning(String),
    /// Pods will not run. With the fix.
    Failed(String),
}

/// The outcome of one check.
#[derive(Debug)]
pub struct Diagnosis {
    /// What was checked.
    pub subject: Subject,
    /// What was seen.
    pub message: String,
    /// What that means.
    pub verdict: Verdict,
}

impl Subject {
    const ALL: [Self; 9] = [
        Self::Slurm,
        Self::Partitions,
        Self::Accounts,
        Self::Directory,
        Self::Job,
        Self::Program,
        Self::Apptainer,
        Self::UserNamespaces,
        Self::ComputeNode,
    ];

    /// Its name in a report.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Slurm => "slurm",
            Self::Partitions => "partitions",
            Self::Accounts => "accounts",
            Self::Directory => "directory",
            Self::Job => "job",
            Self::Program => "program",
            Self::Apptainer => "apptainer",
            Self::UserNamespaces => "user-namespaces",
            Self::ComputeNode => "compute-node",
        }
    }
}

#[derive(Default)]
struct Notes(Vec<Diagnosis>);

impl Notes {
    fn add(&mut self, subject: Subject, message: impl Into<String>, verdict: Verdict) {
        let message = message.into();
        self.0.push(Diagnosis {
            subject,
            message,
            verdict,
        });
    }

    fn pass(&mut self, subject: Subject, message: impl Into<String>) {
        self.add(subject, message, Verdict::Passed);
    }

    fn warn(&mut self, subject: Subject, message: impl Into<String>, fix: impl Into<String>) {
        self.add(subject, message, Verdict::Warning(fix.into()));
    }

    fn fail(&mut self, subject: Subject, message: impl Into<String>, fix: impl Into<String>) {
        self.add(subject, message, Verdict::Failed(fix.into()));
    }
}

/// Checks this login node, and then a compute node of `pool`, or of any pool, by one real job.
/// That job is cancelled if it has not ended within `patience`.
pub async fn examine(config: &Config, pool: Option<&str>, patience: Duration) -> Vec<Diagnosis> {
    let mut notes = Notes::default();
    let scratch = scratch(config, &mut notes);
    if let Some((slurm, partitions)) = reach(config, &mut notes).await
        && let Some(open) = open_partitions(config, partitions, pool, &mut notes)
        && let Some(place) = accounts(config, &slurm, &open, &mut notes).await
        && let Some(scratch) = scratch
    {
        job::run(config, &slurm, &place, scratch.path(), patience, &mut notes).await;
    }
    for subject in Subject::ALL {
        if !notes.0.iter().any(|it| it.subject == subject) {
            notes.add(subject, "needs the checks above to pass", Verdict::Skipped);
        }
    }
    notes.0.sort_by_key(|it| it.subject);
    notes.0
}

/// A new folder in the bridge's directory, which is deleted when dropped.
fn scratch(config: &Config, notes: &mut Notes) -> Option<TempDir> {
    let Some(directory) = &config.directory else {
        let fix = "Set it to a path that the login node and every compute node share.";
        notes.fail(Subject::Directory, "slurm_bridge.directory is not set", fix);
        return None;
    };
    let make = |it| {
        tempfile::Builder::new()
            .prefix("sluice-doctor-")
            .tempdir_in(it)
    };
    let scratch = match directory.canonicalize().and_then(make) {
        Ok(scratch) => scratch,
        Err(error) => {
            let message = format!("cannot write in {directory:?}: {error}");
            let fix = "Create it on shared storage, owned by the bridge's user, and run this as that user.";
            notes.fail(Subject::Directory, message, fix);
            return None;
        }
    };
    if !crate::ledger::is_plain(scratch.path()) {
        let message = format!("Slurm would misread the path {directory:?}");
        notes.fail(
            Subject::Directory,
            message,
            "Choose one in UTF-8, without % or \\.",
        );
        return None;
    }
    let owner = |path: &Path| fs::metadata(path).map(|it| it.uid()).ok();
    match owner(directory) == owner(scratch.path()) {
        true => notes.pass(
            Subject::Directory,
            format!("{directory:?} can be written here"),
        ),
        false => notes.warn(
            Subject::Directory,
            format!("{directory:?} belongs to another user, whose rights in Slurm may differ"),
            "Run this as the bridge's user, who should own that directory.",
        ),
    }
    Some(scratch)
}

/// From such as `slurm 24.11.5` or `slurm-wlm 22.05.8`.
fn release(printed: &str) -> Option<(u32, u32)> {
    let mut numbers = printed.split_whitespace().nth(1)?.split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

async fn reach(config: &Config, notes: &mut Notes) -> Option<(Slurm, Vec<internal::Partition>)> {
    let subject = Subject::Slurm;
    let fix = "Run this on a login node, with Slurm's commands on PATH.";
    let slurm = Slurm::new(config)
        .map_err(|error| notes.fail(subject, format!("{error:#}"), fix))
        .ok()?;
    let answers = async {
        let version = slurm.version().await?;
        slurm.read_rules().await?;
        slurm
            .partitions()
            .await
            .map(|partitions| (version, partitions))
    };
    let fix = "See that slurmctld and munge run, and that `sinfo` works for this user with \
               slurm_bridge.slurm_conf as its SLURM_CONF.";
    let (version, partitions) = answers
        .await
        .map_err(|error| notes.fail(subject, error.to_string(), fix))
        .ok()?;
    let (version, name) = (version.trim(), |(year, month): (u32, u32)| {
        format!("{year}.{month:02}")
    });
    match release(version) {
        Some(it) if it < OLDEST_SLURM => notes.fail(
            subject,
            format!("{version} is too old"),
            format!("Upgrade to Slurm {} or later.", name(OLDEST_SLURM)),
        ),
        Some(it) if it <= NEWEST_SLURM => notes.pass(subject, format!("{version} answers")),
        _ => notes.warn(
            subject,
            format!(
                "{version} answers, but this Sluice knows Slurm only up to {}",
                name(NEWEST_SLURM)
            ),
            "Upgrade Sluice if any check below fails.",
        ),
    }
    Some((slurm, partitions.iter().map(Into::into).collect()))
}

/// Their names, with those that the administrator has named first.
fn open_partitions(
    config: &Config,
    mut partitions: Vec<internal::Partition>,
    pool: Option<&str>,
    notes: &mut Notes,
) -> Option<Vec<String>> {
    let subject = Subject::Partitions;
    for name in config.pools.keys() {
        if !partitions.iter().any(|it| it.name == *name) {
            let message =
                format!("slurm_bridge.pools names the partition {name}, which sinfo does not list");
            notes.warn(
                subject,
                message,
                "Correct the name, or let this user use that partition.",
            );
        }
    }
    let pools = |of: &[internal::Partition]| {
        Vec::from_iter(of.iter().map(|it| it.pool.as_str())).join(", ")
    };
    let all = pools(&partitions);
    partitions.retain(|it| pool.is_none_or(|pool| pool == it.pool));
    if let (Some(pool), true) = (pool, partitions.is_empty()) {
        notes.fail(
            subject,
            format!("there is no pool {pool}"),
            format!("Give --pool one of these: {all}."),
        );
        return None;
    }
    partitions.retain(|it| it.available);
    if partitions.is_empty() {
        let fix = "`sinfo` shows each partition's state, and `sinfo -R` why nodes are out. Jobs wait until one is up.";
        notes.fail(
            subject,
            "no partition to try is up and has a usable node",
            fix,
        );
        return None;
    }
    notes.pass(
        subject,
        format!("these pools are open: {}", pools(&partitions)),
    );
    partitions.sort_by_key(|it| !config.pools.contains_key(&it.name));
    Some(partitions.into_iter().map(|it| it.name).collect())
}

/// Where a job may run, and who pays for it.
struct Place {
    account: String,
    partition: String,
}

impl Place {
    fn options(&self) -> Vec<String> {
        vec![
            format!("--account={}", self.account),
            format!("--partition={}", self.partition),
            "--ntasks=1".into(),
            "--time=2".into(),
        ]
    }

    fn grant(&self) -> String {
        format!(
            "Correct slurm_bridge.accounts, or have Slurm's administrators add the bridge's user to \
             the account {} and allow it on the partition {}.",
            self.account, self.partition
        )
    }
}

/// Returns the first place that Slurm accepts.
async fn accounts(
    config: &Config,
    slurm: &Slurm,
    partitions: &[String],
    notes: &mut Notes,
) -> Option<Place> {
    let subject = Subject::Accounts;
    let accounts = BTreeSet::from_iter(config.accounts.values().filter(|it| !it.is_empty()));
    if accounts.is_empty() {
        let fix = "Map each namespace, or \"*\", to a Slurm account in slurm_bridge.accounts.";
        notes.fail(
            subject,
            "no namespace has an account, so none can run a job",
            fix,
        );
    }
    let mut accepted = Vec::new();
    'accounts: for account in accounts {
        let mut first_refusal = None;
        for partition in partitions {
            let place = Place {
                account: account.clone(),
                partition: partition.clone(),
            };
            let Some(why) = lasting(slurm.test(&place.options()).await) else {
                accepted.push(place);
                continue 'accounts;
            };
            first_refusal.get_or_insert((why, place));
        }
        if let Some((why, place)) = first_refusal {
            notes.fail(
                subject,
                format!("no job can be charged to {account}; {why}"),
                place.grant(),
            );
        }
    }
    if !accepted.is_empty() {
        let names = Vec::from_iter(accepted.iter().map(|it| it.account.as_str())).join(", ");
        notes.pass(
            subject,
            format!("sbatch has nothing against these: {names}"),
        );
    }
    accepted.into_iter().next()
}
