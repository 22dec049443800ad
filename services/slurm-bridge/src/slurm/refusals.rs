//! Why a command failed, and whether waiting would help.
//!
//! Slurm's commands tell their errors apart only by text. These are the texts of its table of
//! errors, from 22.05 to 25.11, that a submission can meet. Each must match whole, since a site's
//! submission filter may say anything, such as "try again with fewer nodes".

/// What `sbatch` puts before the text of Slurm's error, when it submits and when it only tests.
const INTRODUCTIONS: [&str; 2] = ["Batch job submission failed: ", "allocation failure: "];

/// Slurm could not be asked, or takes no such job for now.
const PASSING: &[&str] = &[
    // Reaching the controller.
    "Can't find an address, check slurm.conf",
    "Communication connection failure",
    "Communication shutdown failure",
    "Controller is in standby mode, try a different controller",
    "Failed to send entire message",
    "Header lengths are longer than data received",
    "Incompatible versions of client and server code",
    "Message receive failure",
    "Message send failure",
    "Operation now in progress",
    "Rate limit exceeded, please retry later",
    "Rate limit exceeded, please retry momentarily",
    "Received message length < 0",
    "Received zero length message",
    "Slurm backup controller in standby mode",
    "Socket timed out on send/recv operation",
    "TLS missing but required for connection",
    "Unable to contact slurm controller (connect failure)",
    "Unable to contact slurm controller (receive failure)",
    "Unable to contact slurm controller (send failure)",
    "Unable to contact slurm controller (shutdown failure)",
    "Unable to process incoming and outgoing file descriptors",
    "Unable to process incoming file descriptor",
    "Unable to process outgoing file descriptor",
    "Unexpected message received",
    "Unexpected missing socket error",
    "Zero Bytes were transmitted or received",
    // The same, in the C library's words.
    "Broken pipe",
    "Connection refused",
    "Connection reset by peer",
    "Connection timed out",
    "Interrupted system call",
    "Network is unreachable",
    "No route to host",
    "Transport endpoint is not connected",
    // The login node's configuration, munge, and the directory of users.
    "Authentication credential expired",
    "Authentication credential invalid",
    "Cannot unpack credential",
    "Could not establish a configuration source",
    "Failed to connect to authentication agent",
    "Failed to open authentication public key",
    "Invalid authentication credential",
    "Invalid group id",
    "Invalid user id",
    "Protocol authentication error",
    "Unable to process configuration file",
    "Unable to resolve group ID to group name",
    "Unable to resolve user ID to user name",
    // The controller's own troubles.
    "Database connection reference is invalid",
    "Duplicate job id",
    "I/O error writing script/environment to file",
    "No eligible clusters for federated job",
    "Slurm internal error, contact system administrator",
    "Unable to connect to database",
    // Closed or busy.
    "Job can not start due to maintenance reservation.",
    "Job is in held state, pending scheduler release",
    "Licenses currently unavailable",
    "Max powered up nodes reached",
    "Partition in DOWN state",
    "Reboot already in progress",
    "Requested account has breached requested QOS usage threshold",
    "Requested nodes are busy",
    "Requested operation is presently disabled",
    "Requested reservation is in use",
    "Requested reservation not usable now",
    "Required node not available (down, drained or reserved)",
    "Required partition not available (inactive or drain)",
    "Required ports are in use",
    "Resource temporarily unavailable",
    "Switch resources currently not available",
    "System submissions disabled",
    "Unable to create job record, try again",
    "Waiting for burst buffer",
];

/// Something that this job asks for is wrong, which says nothing of other jobs.
///
/// A lasting error that is about the account, the partition or the site is left out, such as
/// "Invalid account or account/partition combination specified". It would meet every job, so it is
/// treated as unknown.
const LASTING: &[&str] = &[
    "Access denied to requested reservation",
    "Burst Buffer permission denied",
    "Burst Buffer request invalid",
    "Burst Buffer resource limit exceeded",
    "CPU count specification invalid",
    "Cannot request more threads per core than the job allocation",
    "Circular job dependency",
    "Duplicate generic resource (gres) specification",
    "Insane message length",
    "Invalid GRES specification (with and without type identification)",
    "Invalid KNL configuration (MCDRAM or NUMA option)",
    "Invalid Trackable RESource (TRES) specification",
    "Invalid extra constraints specification",
    "Invalid feature specification",
    "Invalid generic resource (gres) specification",
    "Invalid license specification",
    "Invalid mcs_label specified",
    "Invalid node name specified",
    "Invalid preferred feature specification",
    "Invalid time specified",
    "Invalid time-min specification (exceeds job's time or other limits)",
    "Job --batch option is invalid or not a subset of --constraint",
    "Job --batch option is invalid or not a subset of --constraints",
    "Job dependency problem",
    "Job size specification needs to be provided",
    "Memory required by task is not available",
    "More processors requested than permitted",
    "Multiple KNL NUMA and/or MCDRAM constraints require use of a heterogeneous job",
    "Node count specification invalid",
    "Pathname of a file, directory or other parameter too long",
    "Requested GRES option unsupported by configured SelectType plugin",
    "Requested more tasks than available processors",
    "Requested node configuration is not available",
    "Requested nodes not in this partition",
    "Requested operation not supported on this system",
    "Requested reservation is invalid",
    "Requested time limit is invalid (missing or exceeds some limit)",
    "Requested topology configuration is not available",
    "Requires more ports than can be reserved",
    "Task count specification invalid",
    "Task distribution specification invalid",
    "Time limit specification required, but not provided",
];

/// How `sbatch` itself begins to say that slurmdbd is down, which it needs in a federation.
const NO_DATABASE: &str = "There is a problem talking to the database: ";
/// How `sbatch` itself begins to complain of an option's value.
const BAD_OPTION: [&str; 2] = ["Invalid --", "Invalid numeric value"];

/// The line before it names the limit.
const OVER_A_LIMIT: &str =
    "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)";
const LIMITS_ON_SUBMISSIONS: [&str; 5] = [
    "AssocGrpSubmitJobsLimit",
    "AssocMaxSubmitJobLimit",
    "MaxSubmitJobsPerAccount",
    "QOSGrpSubmitJobsLimit",
    "QOSMaxSubmitJobPerUserLimit",
];

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, thiserror::Error)]
pub(crate) enum Failure {
    /// Retrying may help, and the command may have had its effect all the same.
    #[error("{0}")]
    Unanswered(String),
    /// Slurm takes no more jobs until one of the bridge's has ended.
    #[error("{0}")]
    Full(String),
    /// Retrying does not help, and other jobs are not affected.
    #[error("{0}")]
    Refused(String),
    /// It may be about this job or about all, and may last or pass.
    #[error("{0}")]
    Unknown(String),
}

/// Whether a limit's name is that of one on a single job's size.
pub(super) fn is_limit_on_size(name: &str) -> bool {
    let is_policy = name.starts_with("QOS") || name.starts_with("Assoc");
    let is_size = ["PerJob", "PerNode", "QOSMin"].map(|words| name.contains(words));
    is_policy && is_size.contains(&true)
}

pub(super) fn classify(complaint: &str) -> Failure {
    let lines: Vec<_> = complaint.lines().filter_map(without_label).collect();
    let text = lines.join("; ");
    let introduced = |line: &&'_ str| {
        let mut errors = INTRODUCTIONS.iter().map(|words| line.strip_prefix(words));
        errors.find_map(|error| error.map(str::to_owned))
    };
    let last = lines.last().map(|line| (*line).to_owned());
    let Some(error) = lines.iter().rev().find_map(introduced).or(last) else {
        return Failure::Unanswered("it failed without a word".into());
    };
    let is_limit = |test: fn(&str) -> bool| error == OVER_A_LIMIT && lines.iter().any(|l| test(l));
    if PASSING.contains(&error.as_str()) || error.starts_with(NO_DATABASE) {
        Failure::Unanswered(text)
    } else if is_limit(|name| LIMITS_ON_SUBMISSIONS.contains(&name)) {
        Failure::Full(text)
    } else if LASTING.contains(&error.as_str())
        || BAD_OPTION.iter().any(|words| error.starts_with(words))
        || is_limit(is_limit_on_size)
    {
        Failure::Refused(text)
    } else {
        Failure::Unknown(text)
    }
}

/// Absent for an empty line.
fn without_label(line: &str) -> Option<&str> {
    let labels = ["sbatch: error: ", "sbatch: fatal: "];
    let rest = labels.iter().find_map(|label| line.strip_prefix(label));
    Some(rest.unwrap_or(line).trim()).filter(|line| !line.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn class(notice: &str, error: &str) -> &'static str {
        let printed = format!(
            "sbatch: error: {notice}\nsbatch: error: Batch job submission failed: {error}\n"
        );
        match classify(&printed) {
            Failure::Unanswered(_) => "passing",
            Failure::Full(_) => "full",
            Failure::Refused(_) => "lasting",
            Failure::Unknown(_) => "unknown",
        }
    }

    /// As printed by both Slurm 22.05.8 and 24.11.5.
    #[test]
    fn recorded_complaints_are_told_apart() {
        let drained = "sbatch: error: Batch job submission failed: \
                       Required partition not available (inactive or drain)\n";
        assert!(matches!(classify(drained), Failure::Unanswered(_)));
        let large = "sbatch: error: Memory specification can not be satisfied\n\
                     sbatch: error: Batch job submission failed: \
                     Requested node configuration is not available\n";
        let told = "Memory specification can not be satisfied; \
                    Batch job submission failed: Requested node configuration is not available";
        assert_eq!(classify(large), Failure::Refused(told.into()));
        for bad_flag in [
            "Invalid time specification (pos=0): x\nsbatch: error: Invalid --begin specification\n",
            "sbatch: error: Invalid numeric value \"x\" for --switches.\n",
        ] {
            assert!(matches!(classify(bad_flag), Failure::Refused(_)));
        }
    }

    #[test]
    fn a_filters_own_words_decide_nothing() {
        for notice in ["Choose an interconnect, and try again", "Broken pipe"] {
            assert_eq!(class(notice, "Unspecified error"), "unknown");
            assert_eq!(class(notice, "Invalid feature specification"), "lasting");
        }
        assert_eq!(class("", "Error configuring interconnect"), "unknown");
    }

    #[test]
    fn an_error_that_every_job_would_meet_is_not_blamed_on_each() {
        for error in [
            "Access/permission denied",
            "Invalid account or account/partition combination specified",
            "Invalid partition name specified",
            "Invalid qos specification",
            "Invalid wckey specification",
            "Lua function execution failed due to runtime error",
            "Requested partition configuration not available now",
            "User's group not permitted to use this partition",
        ] {
            assert_eq!(class("", error), "unknown", "{error}");
        }
    }

    /// The form, and the first two names, are as Slurm 24.11.5 printed them. The rest are from its source.
    #[test]
    fn a_limit_is_classed_by_its_name() {
        for (name, expected) in [
            ("AssocMaxSubmitJobLimit", "full"),
            ("QOSMaxCpuPerJobLimit", "lasting"),
            ("QOSMaxSubmitJobPerUserLimit", "full"),
            ("QOSMaxWallDurationPerJobLimit", "lasting"),
            ("QOSMinGRES", "lasting"),
            ("AssocGrpCPUMinutesLimit", "unknown"),
        ] {
            assert_eq!(class(name, OVER_A_LIMIT), expected, "{name}");
        }
    }
}
