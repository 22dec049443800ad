mod fuzz;
mod refusals;
mod rendering;

use std::time::Duration;

use serde_json::{Value, json};
use sluice_model::{Attempt, AttemptToken, JobId};
use sluice_proto::internal::{Manifest, ManifestPart, WorkloadKind};

use super::render::{Stamp, Work};

fn pod() -> Value {
    let env = json!([{"name": "KEY", "value": "hunter2"}]);
    json!({"spec": {"containers": [{"name": "main", "image": "busybox", "env": env}]}})
}

fn job() -> Value {
    json!({"spec": {"template": pod()}})
}

fn with(mut object: Value, path: &str, value: Value) -> Value {
    *path.split('/').fold(&mut object, |at, step| &mut at[step]) = value;
    object
}

/// Job 17, named `train`, at its second attempt.
fn work(kind: WorkloadKind, parts: &[(&str, u32, Value)]) -> Work {
    let part = |(role, count, object): &(&str, u32, Value)| ManifestPart {
        role: (*role).into(),
        count: *count,
        json: object.to_string(),
    };
    let manifest = Manifest {
        kind: kind.into(),
        parts: parts.iter().map(part).collect(),
    };
    let stamp = Stamp {
        attempt_token: AttemptToken {
            token: "abc".into(),
            attempt: Attempt(2),
        },
        job_id: JobId(17),
        submitter: Some("ada".into()),
        array_index: None,
        trace: None,
        keep_finished: Duration::from_secs(90),
    };
    Work::read("ns".into(), "train".into(), Some(manifest), stamp).unwrap()
}

fn single(kind: WorkloadKind, object: Value) -> Work {
    work(kind, &[("", 1, object)])
}
