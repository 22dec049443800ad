//! What `squeue` prints.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    path::Path,
};

use serde::{Deserialize, Serialize};

use super::{parse_duration, refusals::is_limit_on_size};
use crate::options::SCRIPT_FILE;

/// Free text comes last, from the reason on.
pub(super) const FORMAT: &str = "JobID:|,HetJobID:|,State:|,exit_code:|,PriorityLong:|,\
    StartTime:|,TimeUsed:|,TimeLimit:|,NodeList:|,Reason:|,Name:|,WorkDir:|,Command:";

/// Slurm may give the same one to another job, so it means nothing without the job's launch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct JobId(pub(crate) u32);

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A heterogeneous job is in the greatest of its components' phases.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Over,
    #[default]
    Pending,
    Completing,
    Running,
}

/// From the least telling to the most: Slurm cancels the rest of a job when one component breaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outcome {
    /// The batch script ended, with any code.
    Exited,
    Cancelled,
    Preempted,
    BootFailure,
    Deadline,
    Timeout,
    OutOfMemory,
    NodeFailure,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Job {
    pub(crate) id: JobId,
    pub(crate) phase: Phase,
    /// Set as soon as any component is over.
    pub(crate) outcome: Option<Outcome>,
    pub(crate) wait_status: u32,
    pub(crate) held: bool,
    /// Slurm has given it nodes, even if it is over now.
    pub(crate) has_nodes: bool,
    pub(crate) started_at_millis: Option<i64>,
    pub(crate) seconds_used: u64,
    pub(crate) limit_seconds: Option<u64>,
    pub(crate) reason: String,
}

/// By launch. A launch has several after a submission was repeated.
pub(crate) type Jobs = HashMap<String, BTreeMap<JobId, Job>>;

impl Job {
    /// Whether its reason is one that no amount of waiting cures.
    pub(crate) fn is_hopeless(&self) -> bool {
        const HOPELESS: [&str; 9] = [
            "PartitionConfig",
            "PartitionNodeLimit",
            "PartitionTimeLimit",
            "BadConstraints",
            "DependencyNeverSatisfied",
            "MaxMemPerLimit",
            "AccountNotAllowed",
            "QOSNotAllowed",
            "InvalidQOS",
        ];
        HOPELESS.contains(&self.reason.as_str()) || is_limit_on_size(&self.reason)
    }

    fn absorb(&mut self, component: Self) {
        if component.is_hopeless() || (self.reason == "None" && component.phase != Phase::Over) {
            self.reason = component.reason;
        }
        self.phase = self.phase.max(component.phase);
        self.outcome = self.outcome.max(component.outcome);
        self.wait_status = self.wait_status.max(component.wait_status);
        self.held |= component.held;
        self.has_nodes |= component.has_nodes;
    }
}

/// A line of ours that cannot be read fails the whole poll, or its job would seem to be gone.
pub(super) fn parse(printed: &str, launches: &Path) -> Result<Jobs, String> {
    let (mut jobs, launches) = (Jobs::new(), format!("|{}/", launches.display()));
    for line in printed.lines() {
        let Some(name) = launch_of(line, &launches) else {
            continue;
        };
        let job = parse_job(line).ok_or_else(|| format!("squeue printed {line:?}"))?;
        let of_launch = jobs.entry(name.to_owned()).or_default();
        match of_launch.get_mut(&job.id) {
            Some(first) => first.absorb(job),
            None => drop(of_launch.insert(job.id, job)),
        }
    }
    Ok(jobs)
}

/// A site's filter may rename a job or change its directory, and a wrapper of `sbatch` may submit a
/// copy of its script. So a job is known by its script, or else by its name and directory together.
fn launch_of<'a>(line: &'a str, launches: &str) -> Option<&'a str> {
    let places = || {
        line.match_indices(launches)
            .map(|(at, _)| line.split_at(at))
    };
    let by_script = places().find_map(|(_, path)| {
        let (name, file) = path.strip_prefix(launches)?.split_once('/')?;
        (!name.contains('|') && file.split(' ').next() == Some(SCRIPT_FILE)).then_some(name)
    });
    by_script.or_else(|| {
        places().find_map(|(before, path)| {
            let (name, _) = path.strip_prefix(launches)?.split_once('|')?;
            (before.rsplit('|').next() == Some(name)).then_some(name)
        })
    })
}

/// Slurm 22.05 prints a wait status, and later versions `EXIT:SIGNAL`.
fn parse_status(text: &str) -> Option<u32> {
    let Some((code, signal)) = text.split_once(':') else {
        return text.parse().ok();
    };
    Some(u16::from_be_bytes([code.parse().ok()?, signal.parse().ok()?]).into())
}

fn parse_job(line: &str) -> Option<Job> {
    let fields: Vec<_> = line.split('|').take(10).map(str::trim).collect();
    let [
        id,
        leader,
        state,
        status,
        priority,
        start,
        used,
        limit,
        nodes,
        reason,
    ] = fields[..]
    else {
        return None;
    };
    let is_held = priority == "0" && reason != "JobHeldAdmin";
    let (phase, outcome) = match state {
        // Another cluster of a federation has the job, unless it is held. Its pods' files still tell.
        "REVOKED" if !is_held => (Phase::Completing, None),
        _ => parse_state(state),
    };
    let leader = leader.parse().ok().filter(|&leader| leader > 0);
    let start = start.parse().ok().and_then(|s: i64| s.checked_mul(1000));
    Some(Job {
        id: JobId(leader.or_else(|| id.parse().ok())?),
        phase,
        outcome,
        wait_status: parse_status(status).unwrap_or(0),
        held: phase == Phase::Pending && is_held,
        has_nodes: !["", "(null)"].contains(&nodes),
        // For a pending job it is an estimate.
        started_at_millis: start.filter(|_| phase != Phase::Pending),
        seconds_used: parse_duration(used).unwrap_or(0),
        limit_seconds: parse_duration(limit),
        reason: reason.to_owned(),
    })
}

fn parse_state(state: &str) -> (Phase, Option<Outcome>) {
    let outcome = match state {
        "COMPLETED" | "FAILED" => Outcome::Exited,
        "CANCELLED" => Outcome::Cancelled,
        "PREEMPTED" => Outcome::Preempted,
        "BOOT_FAIL" => Outcome::BootFailure,
        "DEADLINE" => Outcome::Deadline,
        "TIMEOUT" => Outcome::Timeout,
        "OUT_OF_MEMORY" => Outcome::OutOfMemory,
        "NODE_FAIL" => Outcome::NodeFailure,
        "COMPLETING" | "STAGE_OUT" => return (Phase::Completing, None),
        "RUNNING" | "SUSPENDED" | "STOPPED" | "SIGNALING" | "RESIZING" => {
            return (Phase::Running, None);
        }
        // A state that is new to us must not end anything.
        _ => return (Phase::Pending, None),
    };
    (Phase::Over, Some(outcome))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn jobs(printed: &str) -> Result<Jobs, String> {
        parse(printed, "/d".as_ref())
    }

    #[test]
    fn components_are_one_job_and_other_peoples_lines_are_skipped() {
        let jobs = jobs(
            "9|9|PENDING|0|42|1798170686|0:00|UNLIMITED||Resources|a|/d/a|/d/a/job.sh\n\
             10|9|PENDING|0|41|N/A|0:00|UNLIMITED||PartitionConfig|a|/d/a|/d/a/job.sh\n\
             11|N/A|RUNNING|0|40|1798170686|0:00|1:00|n1|None|a|/home/me|/home/me/job.sh\n\
             13|N/A|RUNNING|0|40|1798170686|0:00|1:00|n1|None|bash|/d/a|/bin/bash\n\
             a name with\n\
             12|N/A|OUT_OF_MEMORY|253|39|1798170681|1:05|2:00|n[1-2]|OutOfMemory|b|/d/b|/d/b/job.sh\n",
        );
        let jobs = jobs.unwrap();
        assert_eq!((jobs.len(), jobs["a"].len()), (2, 1));
        let gang = &jobs["a"][&JobId(9)];
        assert!(gang.is_hopeless() && gang.started_at_millis.is_none());
        let killed = &jobs["b"][&JobId(12)];
        assert!(killed.has_nodes && !gang.has_nodes);
        assert_eq!(killed.outcome, Some(Outcome::OutOfMemory));
        assert_eq!((killed.seconds_used, killed.limit_seconds), (65, Some(120)));
    }

    /// Recorded, but for the paths: a job that exits with 3, one that is killed, and a held pair.
    #[test]
    fn slurm_22_05_and_24_11_say_the_same() {
        let old = "1|N/A|FAILED|768|4294901759|1798747100|0:00|365-00:00:00|n1|NonZeroExitCode|job.sh|/x|/d/a/job.sh sh -c exit 3\n\
                   2|N/A|FAILED|9|4294901758|1798747100|0:00|365-00:00:00|n1|JobLaunchFailure|job.sh|/x|/d/a/job.sh sh -c kill -9 $$\n\
                   4|3|PENDING|0|0|N/A|0:00|UNLIMITED||JobHeldUser|job.sh|/x|/d/a/job.sh true\n\
                   3|3|PENDING|0|0|N/A|0:00|UNLIMITED||JobHeldUser|job.sh|/x|/d/a/job.sh true\n";
        let new = "1|N/A|FAILED|3:0|1|1798747099|0:00|365-00:00:00|n1|NonZeroExitCode|job.sh|/x|/d/a/job.sh\n\
                   2|N/A|FAILED|0:9|1|1798747099|0:00|365-00:00:00|n1|RaisedSignal:9(Killed)|job.sh|/x|/d/a/job.sh\n\
                   4|3|PENDING|0:0|0|N/A|0:00|UNLIMITED||JobHeldUser|job.sh|/x|/d/a/job.sh\n\
                   3|3|PENDING|0:0|0|N/A|0:00|UNLIMITED||JobHeldUser|job.sh|/x|/d/a/job.sh\n";
        for printed in [old, new] {
            let jobs = jobs(printed).unwrap();
            let read = jobs["a"].values().map(|it| (it.wait_status, it.held));
            assert_eq!(Vec::from_iter(read), [(768, false), (9, false), (0, true)]);
        }
    }

    /// Written from the source of 23.02 to 25.11, which prints nothing for a code that is not set.
    #[test]
    fn an_exit_code_may_be_missing() {
        let jobs = jobs("1|N/A|CANCELLED||1|N/A|0:00|1:00||None|a|/d/a|/d/a/job.sh").unwrap();
        assert_eq!(jobs["a"][&JobId(1)].outcome, Some(Outcome::Cancelled));
    }

    #[test]
    fn a_job_is_known_whatever_a_site_has_changed() {
        for text in [
            "site|a|/d/a|/d/a/job.sh",
            "a|/scratch|/d/a/job.sh x",
            "a|/d/a|/tmp/copy",
        ] {
            let jobs = jobs(&format!("1|N/A|PENDING|0|0|N/A|0:00|1:00||None|{text}")).unwrap();
            assert_eq!(Vec::from_iter(jobs.keys()), ["a"], "{text}");
        }
    }

    /// Written from Slurm's manual, since a federation needs slurmdbd.
    #[test]
    fn a_job_that_another_cluster_has_taken_is_not_over() {
        let revoked = |priority| {
            let line = format!("1|N/A|REVOKED|0:0|{priority}|N/A|0:00|1:00||None|a|/d/a|x");
            let job = jobs(&line).unwrap()["a"][&JobId(1)].clone();
            (job.phase, job.outcome, job.held)
        };
        assert_eq!(revoked(5), (Phase::Completing, None, false));
        assert_eq!(revoked(0), (Phase::Pending, None, true));
    }

    #[test]
    fn an_unreadable_line_of_ours_is_not_a_missing_job() {
        let error = jobs("9|RUNNING|a|/d/a|/d/a/job.sh\n").unwrap_err();
        assert!(error.starts_with("squeue printed"));
    }

    #[test]
    fn fuzz_squeue() {
        let printed = "9|9|RUNNING|0|42|1798170686|1-0:00:05|UNLIMITED|n1|None|a|/d/a|/d/a/job.sh\n\
                       10|9|TIMEOUT|0:125|0|N/A|0:00|2:00||QOSMinCpu|a|/d/a|x\n";
        sluice_fuzz::text(&[printed], |text| jobs(text).is_ok_and(|it| !it.is_empty()));
    }
}
