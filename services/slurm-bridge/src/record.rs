//! What is kept of a launch on shared storage. Times are milliseconds since the epoch.

use std::{
    cmp::Reverse,
    fs::File,
    io::{self, Write},
    path::Path,
};

use serde::{Deserialize, Serialize};
use sluice_model::{Reason, ReasonCode};
use sluice_proto::internal::LaunchEnding;

use crate::slurm::JobId;

/// Written last, so a launch's directory without it was never submitted.
pub(crate) const RECORD_FILE: &str = "record.json";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) name: String,
    pub(crate) partition: String,
    pub(crate) namespace: String,
    pub(crate) members: Vec<Member>,
    /// For sbatch.
    pub(crate) arguments: Vec<String>,
    pub(crate) limits: Limits,
    pub(crate) job: Option<JobId>,
    pub(crate) submitted_at: i64,
    /// How many of its jobs Slurm has lost.
    pub(crate) losses: u32,
    /// Slurm has had time to save the job, so if that goes missing it was purged, not lost.
    #[serde(rename = "settled")]
    pub(crate) saved_by_slurm: bool,
    /// Its job's id may have been that of one which Slurm lost in a crash.
    pub(crate) doubtful_id: bool,
    pub(crate) released: bool,
    pub(crate) started_at: Option<i64>,
    /// Why the bridge is ending it, or why it ended.
    pub(crate) cause: Option<Cause>,
    pub(crate) ended_at: Option<i64>,
    /// Its job's `traceparent`.
    pub(crate) trace: Option<String>,
    #[serde(default)]
    pub(crate) rank: Rank,
}

/// Its job's place in Sluice's order. The least goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Rank {
    pub(crate) priority: Reverse<i32>,
    pub(crate) job: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) uid: String,
    pub(crate) name: String,
    pub(crate) grace_seconds: u32,
    /// When the grace period of the controller's request to stop runs out.
    pub(crate) stop_by: Option<i64>,
    pub(crate) removed: bool,
    /// The launch's ending is what ended this pod.
    pub(crate) cut_short: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Limits {
    pub(crate) seconds: Option<u64>,
    /// How many seconds before its limit Slurm is asked to send TERM.
    pub(crate) warning: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ending {
    Finished,
    Stopped,
    TimeLimit,
    Cancelled,
    NodeFailure,
    OutOfMemory,
    LaunchFailure,
    Refused,
    Unsatisfiable,
    Preempted,
    Lost,
}

impl From<Ending> for LaunchEnding {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::Finished => Self::Finished,
            Ending::Stopped => Self::Stopped,
            Ending::TimeLimit => Self::TimeLimit,
            Ending::Cancelled => Self::Cancelled,
            Ending::NodeFailure => Self::NodeFailure,
            Ending::OutOfMemory => Self::OutOfMemory,
            Ending::LaunchFailure => Self::LaunchFailure,
            Ending::Refused => Self::Refused,
            Ending::Unsatisfiable => Self::Unsatisfiable,
            Ending::Preempted => Self::Preempted,
            Ending::Lost => Self::Lost,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cause {
    pub(crate) ending: Ending,
    pub(crate) message: String,
}

impl Cause {
    pub(crate) fn new(ending: Ending, message: impl AsRef<str>) -> Self {
        let message = tidy(message.as_ref());
        Self { ending, message }
    }
}

/// Bounds a message and clears it of control characters, as for any job's reason.
pub(crate) fn tidy(message: &str) -> String {
    let reason = Reason::new(ReasonCode::WorkloadFailed, message);
    reason.message().to_owned()
}

impl Record {
    pub(crate) fn has_ended(&self) -> bool {
        self.ended_at.is_some()
    }

    pub(crate) fn ending(&self) -> Option<Ending> {
        self.cause.as_ref().map(|cause| cause.ending)
    }

    pub(crate) fn save(&self, directory: &Path) -> io::Result<()> {
        save(directory, RECORD_FILE, self)
    }
}

/// The old file or the new one survives a crash, of the machine too.
pub(crate) fn save(directory: &Path, name: &str, value: &impl Serialize) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(&serde_json::to_vec(value)?)?;
    file.as_file().sync_data()?;
    file.persist(directory.join(name))?;
    File::open(directory)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_version_0_1_0_is_read() {
        let text = r#"{"name":"l","partition":"batch","namespace":"lab","members":[{"uid":"u","name":"p",
            "grace_seconds":30,"stop_by":null,"removed":false,"cut_short":false}],"arguments":["--hold"],
            "limits":{"seconds":null,"warning":null},"job":7,"submitted_at":1,"losses":0,"settled":true,
            "doubtful_id":false,"released":true,"started_at":null,"cause":null,"ended_at":null,"trace":null}"#;
        let record: Record = serde_json::from_str(text).unwrap();
        assert_eq!((record.job, record.saved_by_slurm), (Some(JobId(7)), true));
    }
}
