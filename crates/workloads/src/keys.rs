//! The `sluice.dev/` keys that users write, and the marks that Sluice leaves on their objects.

pub(crate) mod values;

use std::{collections::BTreeMap, fmt, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use sluice_model::{PoolName, QueueName};

pub const PREFIX: &str = "sluice.dev/";

pub const QUEUE: &str = "sluice.dev/queue";
pub const POOL: &str = "sluice.dev/pool";
pub const DURATION: &str = "sluice.dev/duration";
pub const RESERVATION: &str = "sluice.dev/reservation";
pub const MIN_AVAILABLE: &str = "sluice.dev/min-available";
pub const GROUP: &str = "sluice.dev/group";
pub const GROUP_SIZE: &str = "sluice.dev/group-size";
pub const TOPOLOGY_REQUIRED: &str = "sluice.dev/topology-required";
pub const TOPOLOGY_PREFERRED: &str = "sluice.dev/topology-preferred";
pub const AFTER: &str = "sluice.dev/after";
pub const HOLD: &str = "sluice.dev/hold";

/// The namespace label that opts in, with the value `true`.
pub const MANAGED: &str = "sluice.dev/managed";
/// The label of a node that has no kubelet.
pub const SIMULATED: &str = "sluice.dev/simulated";
pub const SIMULATE_SECONDS: &str = "sluice.dev/simulate-seconds";
pub const SIMULATE_EXIT_CODE: &str = "sluice.dev/simulate-exit-code";

/// With the value `succeeded`, a group's owner says that the work is done, though this pod runs on.
pub const OUTCOME: &str = "sluice.dev/outcome";

/// The `schedulerName` of a pod that Sluice binds.
pub const SCHEDULER_NAME: &str = "sluice";
/// The scheduling gate of a claimed pod that the default scheduler binds.
pub const GATE: &str = "sluice.dev/queue";
/// The annotation of such a pod: empty until it is pinned, then its node's name.
pub const PIN: &str = "sluice.dev/pin";
/// The annotation of a Job that holds its [`SuspendMark`].
pub const SUSPENSION: &str = "sluice.dev/suspension";
/// The annotation that names the user who created a workload. Only the webhook writes it.
pub const SUBMITTER: &str = "sluice.dev/submitter";
/// The annotation that holds a workload's W3C `traceparent`.
pub const TRACE: &str = "sluice.dev/trace";
/// The annotation of an object that was created for a submitted job. Only the controller writes it.
pub const ATTEMPT_TOKEN: &str = "sluice.dev/ticket";
/// The finalizer of such an object, until the queue has committed how it ended.
pub const RESULT: &str = "sluice.dev/result";
/// Labels of a submitted job's pods.
pub const JOB_ID: &str = "sluice.dev/job-id";
pub const ARRAY: &str = "sluice.dev/array";
pub const ROLE: &str = "sluice.dev/role";
/// Annotations that repeat where a pod is in Slurm. Sluice writes them, and never reads them.
pub const SLURM_JOB_ID: &str = "sluice.dev/slurm-job-id";
pub const SLURM_NODE: &str = "sluice.dev/slurm-node";
/// The label of a node that stands for a Slurm partition, with its pool's name. As an annotation,
/// it marks a pod that is bound there, for the chart's admission policy.
pub const SLURM_POOL: &str = "sluice.dev/slurm-pool";
/// The taint that keeps other schedulers off such a node.
pub const SLURM_TAINT: &str = "sluice.dev/slurm";
/// The finalizer of such a node, since Kubernetes fails the pods of a node that has gone.
pub const SLURM_IN_USE: &str = "sluice.dev/slurm-in-use";

const REQUESTS: [&str; 11] = [
    QUEUE,
    POOL,
    DURATION,
    RESERVATION,
    MIN_AVAILABLE,
    GROUP,
    GROUP_SIZE,
    TOPOLOGY_REQUIRED,
    TOPOLOGY_PREFERRED,
    AFTER,
    HOLD,
];
const READ_ELSEWHERE: [&str; 5] = [
    OUTCOME,
    MANAGED,
    SIMULATED,
    SIMULATE_SECONDS,
    SIMULATE_EXIT_CODE,
];
const MARKS: [&str; 11] = [
    SLURM_POOL,
    SLURM_JOB_ID,
    SLURM_NODE,
    PIN,
    SUSPENSION,
    SUBMITTER,
    TRACE,
    ATTEMPT_TOKEN,
    JOB_ID,
    ARRAY,
    ROLE,
];

/// Who last set a Job's `spec.suspend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SuspendMark {
    /// Sluice suspended it, and may resume it.
    Queue,
    /// Sluice resumed it.
    Released,
    /// Its user suspended it.
    User,
}

impl SuspendMark {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Queue => "queue",
            Self::Released => "released",
            Self::User => "user",
        }
    }

    /// A Job's mark. One that Sluice would never write counts as none.
    pub fn read(meta: &ObjectMeta) -> Option<Self> {
        let mark = meta.annotations.as_ref()?.get(SUSPENSION)?;
        [Self::Queue, Self::Released, Self::User]
            .into_iter()
            .find(|known| known.as_str() == mark)
    }
}

/// What one object's keys ask for. Lists are never empty, and counts never zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Keys {
    pub queue: Option<QueueName>,
    pub pool: Option<Vec<PoolName>>,
    pub duration: Option<Duration>,
    pub reservation: Option<bool>,
    pub min_available: Option<u32>,
    pub group: Option<String>,
    pub group_size: Option<u32>,
    pub topology_required: Option<String>,
    pub topology_preferred: Option<Vec<String>>,
    pub after: Option<Vec<String>>,
    pub hold: Option<bool>,
}

impl Keys {
    /// Annotations win over labels. The error lists every bad key in either.
    pub fn read(meta: &ObjectMeta) -> Result<Self, Vec<BadKey>> {
        let mut keys = Self::default();
        let mut bad = Vec::new();
        for (place, key, value) in Self::written(meta) {
            if let Err(problem) = keys.set(key, value) {
                bad.push(BadKey {
                    place,
                    key: key.to_owned(),
                    value: quoted(value),
                    problem,
                });
            }
        }
        if bad.is_empty() { Ok(keys) } else { Err(bad) }
    }

    /// Every `sluice.dev/` key but Sluice's own marks, unparsed: labels, then annotations.
    pub fn written(meta: &ObjectMeta) -> impl Iterator<Item = (KeyMap, &str, &str)> {
        ours(KeyMap::Labels, &meta.labels).chain(ours(KeyMap::Annotations, &meta.annotations))
    }

    /// Fills whatever is unset from `outer`.
    #[must_use]
    pub fn or(self, outer: &Self) -> Self {
        let outer = outer.clone();
        Self {
            queue: self.queue.or(outer.queue),
            pool: self.pool.or(outer.pool),
            duration: self.duration.or(outer.duration),
            reservation: self.reservation.or(outer.reservation),
            min_available: self.min_available.or(outer.min_available),
            group: self.group.or(outer.group),
            group_size: self.group_size.or(outer.group_size),
            topology_required: self.topology_required.or(outer.topology_required),
            topology_preferred: self.topology_preferred.or(outer.topology_preferred),
            after: self.after.or(outer.after),
            hold: self.hold.or(outer.hold),
        }
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), Problem> {
        // A YAML block scalar ends in a newline.
        let value = value.trim();
        match key {
            QUEUE => self.queue = Some(values::queue(value)?),
            POOL => self.pool = Some(values::pools(value)?),
            DURATION => self.duration = Some(values::duration(value)?),
            RESERVATION => self.reservation = Some(values::switch(value)?),
            MIN_AVAILABLE => self.min_available = Some(values::pod_count(value)?),
            GROUP => self.group = Some(values::group(value)?),
            GROUP_SIZE => self.group_size = Some(values::pod_count(value)?),
            TOPOLOGY_REQUIRED => self.topology_required = Some(values::node_label(value)?),
            TOPOLOGY_PREFERRED => self.topology_preferred = Some(values::node_labels(value)?),
            AFTER => self.after = Some(values::jobs(value)?),
            HOLD => self.hold = Some(values::switch(value)?),
            _ if READ_ELSEWHERE.contains(&key) => {}
            _ => return Err(Problem::Unknown(nearest(key))),
        }
        Ok(())
    }
}

fn ours(
    place: KeyMap,
    entries: &Option<BTreeMap<String, String>>,
) -> impl Iterator<Item = (KeyMap, &str, &str)> {
    let entries = entries.iter().flatten();
    entries
        .map(move |(key, value)| (place, key.as_str(), value.as_str()))
        .filter(|(_, key, _)| key.starts_with(PREFIX) && !MARKS.contains(key))
}

fn nearest(key: &str) -> &'static str {
    let name = |key: &str| shortened(key.trim_start_matches(PREFIX)).to_lowercase();
    let similarity = |known: &str| strsim::jaro_winkler(&name(key), &name(known));
    let known = REQUESTS.into_iter().chain(READ_ELSEWHERE);
    known
        .max_by(|a, b| similarity(a).total_cmp(&similarity(b)))
        .unwrap_or(QUEUE)
}

/// Long enough for any legal key under our prefix.
fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(80)]
}

pub(crate) fn quoted(text: &str) -> String {
    let kept = shortened(text);
    let more = if kept.len() < text.len() { "…" } else { "" };
    format!("{kept:?}{more}")
}

/// The part of an object's metadata that holds a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyMap {
    Labels,
    Annotations,
}

impl fmt::Display for KeyMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Labels => "labels",
            Self::Annotations => "annotations",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Problem {
    /// Holds the nearest real key.
    Unknown(&'static str),
    /// Holds what a good value looks like.
    Expected(&'static str),
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown(nearest) => write!(f, "is not a Sluice key; did you mean {nearest}?"),
            Self::Expected(good) => write!(f, "must be {good}"),
        }
    }
}

/// A value of [`GROUP`] for one run of the pods of one owner, which no other gang shares.
pub fn owned_group(name: &str, owner_uid: &str, run: u32) -> String {
    format!("{name}.{owner_uid}.{run}")
}

/// What a group's job is called: after the owner of its pods, if it is an [`owned_group`].
pub fn group_name<'a>(group: &'a str, owner_uid: Option<&str>) -> &'a str {
    let parts = owner_uid.and_then(|uid| group.split_once(&format!(".{uid}.")));
    parts.map_or(group, |(name, _)| name)
}

/// Reads a duration in any form that `sluice.dev/duration` takes. The error begins "must be".
pub fn duration(text: &str) -> Result<Duration, String> {
    values::duration(text.trim()).map_err(|problem| problem.to_string())
}

/// Reads one name that `sluice.dev/pool` could list. The error begins "must be".
pub fn pool_name(text: &str) -> Result<PoolName, String> {
    values::pool(text).map_err(|problem| problem.to_string())
}

/// Reads the key of a node label. The error begins "must be".
pub fn node_label(text: &str) -> Result<String, String> {
    values::node_label(text).map_err(|problem| problem.to_string())
}

/// A key that Sluice does not know, or whose value it cannot use. Safe to show on a terminal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadKey {
    pub place: KeyMap,
    pub key: String,
    value: String,
    problem: Problem,
}

impl fmt::Display for BadKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, value) = (shortened(&self.key).escape_debug(), &self.value);
        let problem = &self.problem;
        match problem {
            Problem::Unknown(_) => write!(f, "{key} (set to {value}) {problem}"),
            Problem::Expected(_) => write!(f, "{key} is {value}, but {problem}"),
        }
    }
}

impl std::error::Error for BadKey {}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(entries: &[(&str, &str)]) -> Option<BTreeMap<String, String>> {
        let owned = |&(key, value): &(&str, &str)| (key.to_owned(), value.to_owned());
        Some(entries.iter().map(owned).collect())
    }

    fn annotated(entries: &[(&str, &str)]) -> ObjectMeta {
        ObjectMeta {
            annotations: map(entries),
            ..ObjectMeta::default()
        }
    }

    fn complaints(entries: &[(&str, &str)]) -> Vec<String> {
        let bad = Keys::read(&annotated(entries)).unwrap_err();
        bad.iter().map(BadKey::to_string).collect()
    }

    #[test]
    fn every_key_is_read_and_inherited() {
        let meta = annotated(&[
            (QUEUE, "physics"),
            (POOL, "default, slurm"),
            (DURATION, "90m\r\n"),
            (RESERVATION, "false"),
            (MIN_AVAILABLE, "2"),
            (GROUP, "Run_7"),
            (GROUP_SIZE, "4"),
            (TOPOLOGY_REQUIRED, "topology.kubernetes.io/zone"),
            (TOPOLOGY_PREFERRED, "example.com/row,rack"),
            (AFTER, "fetch,clean"),
            (HOLD, "true"),
        ]);
        let expected = Keys {
            queue: Some("physics".into()),
            pool: Some(vec!["default".into(), "slurm".into()]),
            duration: Some(Duration::from_secs(5400)),
            reservation: Some(false),
            min_available: Some(2),
            group: Some("Run_7".into()),
            group_size: Some(4),
            topology_required: Some("topology.kubernetes.io/zone".into()),
            topology_preferred: Some(vec!["example.com/row".into(), "rack".into()]),
            after: Some(vec!["fetch".into(), "clean".into()]),
            hold: Some(true),
        };
        assert_eq!(Keys::default().or(&expected), expected);
        assert_eq!(Keys::read(&meta), Ok(expected));
    }

    #[test]
    fn annotations_beat_labels_which_beat_outer_keys() {
        let meta = ObjectMeta {
            labels: map(&[(QUEUE, "label"), (HOLD, "false")]),
            ..annotated(&[(QUEUE, "annotation")])
        };
        let outer = Keys::read(&annotated(&[(HOLD, "true")])).unwrap();
        let keys = Keys::read(&meta).unwrap().or(&outer);
        assert_eq!(keys.queue, Some("annotation".into()));
        assert_eq!(keys.hold, Some(false));
    }

    #[test]
    fn every_problem_is_told_with_its_key_value_and_an_example() {
        let told = complaints(&[(DURATION, "soon"), (GROUP_SIZE, "0")]);
        assert_eq!(told.len(), 2);
        assert!(told[0].starts_with("sluice.dev/duration is \"soon\", but must be"));
        assert!(told[0].contains("\"1h30m\""));
        assert!(told[1].starts_with("sluice.dev/group-size is \"0\", but must be"));
    }

    #[test]
    fn an_unknown_key_is_answered_with_the_nearest() {
        for (typo, meant) in [
            ("sluice.dev/durration", DURATION),
            ("sluice.dev/minAvailable", MIN_AVAILABLE),
            ("sluice.dev/group_size", GROUP_SIZE),
            ("sluice.dev/queue-name", QUEUE),
        ] {
            let told = format!("{typo} (set to \"1\") is not a Sluice key; did you mean {meant}?");
            assert_eq!(complaints(&[(typo, "1")]), [told]);
        }
    }

    #[test]
    fn marks_and_other_peoples_keys_ask_for_nothing() {
        let known = READ_ELSEWHERE.into_iter().chain(MARKS);
        let entries: Vec<_> = known.chain(["a.sluice.dev/b"]).map(|k| (k, "")).collect();
        assert_eq!(Keys::read(&annotated(&entries)), Ok(Keys::default()));
    }

    #[test]
    fn a_value_is_escaped_and_shortened() {
        let value = format!("\u{1b}[2J\n{}", "€".repeat(50_000));
        let told = complaints(&[(QUEUE, &value)]).concat();
        assert!(told.contains(r#""\u{1b}[2J\n€"#), "{told}");
        assert!(told.len() < 300 && !told.contains(char::is_control));
    }

    #[test]
    fn a_made_up_suspension_counts_as_none() {
        let read = |mark| SuspendMark::read(&annotated(&[(SUSPENSION, mark)]));
        assert_eq!(read("released"), Some(SuspendMark::Released));
        assert_eq!(read("free"), None);
    }
}
