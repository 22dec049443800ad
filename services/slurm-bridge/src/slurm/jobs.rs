//! What `squeue` prints.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    path::Path,
};

use serde::{Deserialize, Serialize};

use super::parse_duration;

/// The reason comes late, since it is the only free text that one of our jobs has.
pub(super) const FORMAT: &str = "Name:|,JobID:|,HetJobID:|,State:|,exit_code:|,PriorityLong:|,\
    StartTime:|,TimeUsed:|,TimeLimit:|,NodeList:|,Reason:|,WorkDir:";

/// Slurm may give the same one to another job, so it means nothing without the job's name.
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
        let reason = self.reason.as_str();
        let is_policy = reason.starts_with("QOS") || reason.starts_with("Assoc");
        let is_size = ["PerJob", "PerNode", "QOSMin"].map(|words| reason.contains(words));
        HOPELESS.contains(&reason) || (is_policy && is_size.contains(&true))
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
    let mut jobs = Jobs::new();
    for line in printed.lines() {
        let Some((name, rest)) = line.split_once('|') else {
            continue;
        };
        let ending = format!("|{}/{name}", launches.display());
        let Some(fields) = rest.trim_end().strip_suffix(&ending) else {
            continue;
        };
        let job = parse_job(fields).ok_or_else(|| format!("squeue printed {line:?}"))?;
        let of_launch = jobs.entry(name.to_owned()).or_default();
        match of_launch.get_mut(&job.id) {
            Some(first) => first.absorb(job),
            None => drop(of_launch.insert(job.id, job)),
        }
    }
    Ok(jobs)
}

fn parse_job(fields: &str) -> Option<Job> {
    let fields: Vec<_> = fields.splitn(10, '|').map(str::trim).collect();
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
    let (phase, outcome) = parse_state(state);
    let leader = leader.parse().ok().filter(|&leader| leader > 0);
    let start = start.parse().ok().and_then(|s: i64| s.checked_mul(1000));
    Some(Job {
        id: JobId(leader.or_else(|| id.parse().ok())?),
        phase,
        outcome,
        wait_status: status.parse().unwrap_or(0),
        held: phase == Phase::Pending && priority == "0" && reason != "JobHeldAdmin",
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
        "CANCELLED" | "REVOKED" => Outcome::Cancelled,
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
            "a|9|9|PENDING|0|42|1798170686|0:00|UNLIMITED||Resources|/d/a\n\
             a|10|9|PENDING|0|41|N/A|0:00|UNLIMITED||PartitionConfig|/d/a\n\
             a|11|N/A|RUNNING|0|40|1798170686|0:00|1:00|n1|None|/home/me\n\
             a name with\n\
             b|12|N/A|OUT_OF_MEMORY|253|39|1798170681|1:05|2:00|n[1-2]|OutOfMemory|/d/b\n",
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

    #[test]
    fn an_unreadable_line_of_ours_is_not_a_missing_job() {
        let error = jobs("a|9|RUNNING|/d/a\n").unwrap_err();
        assert!(error.starts_with("squeue printed"));
    }

    #[test]
    fn fuzz_squeue() {
        let printed = "a|9|9|RUNNING|0|42|1798170686|1-0:00:05|UNLIMITED|n1|None|/d/a\n\
                       a|10|9|TIMEOUT|253|0|N/A|0:00|2:00||QOSMinCpu|/d/a\n";
        sluice_fuzz::text(&[printed], |text| jobs(text).is_ok_and(|it| !it.is_empty()));
    }
}
