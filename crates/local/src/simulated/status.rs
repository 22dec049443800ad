//! The life of a simulated pod.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Container, Pod},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::ResourceExt;
use serde_json::{Value, json};

const SECONDS: &str = "sluice.dev/simulate-seconds";
const EXIT_CODE: &str = "sluice.dev/simulate-exit-code";

/// A status has whole seconds only, so a container's id carries its start in milliseconds.
const ID_PREFIX: &str = "simulated://";

/// What a container that does not catch SIGTERM exits with.
const TERMINATED: u8 = 143;

/// Timers cannot be set arbitrarily far ahead.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Nothing,
    Wait(Duration),
    /// Patch the pod's status with this.
    Report(Value),
    /// Finish its deletion.
    Remove,
}

pub(super) fn next_step(pod: &Pod, now: Timestamp) -> Step {
    let phase = pod.status.as_ref().and_then(|s| s.phase.as_deref());
    let deleting = pod.metadata.deletion_timestamp.is_some();
    if matches!(phase, Some("Succeeded" | "Failed")) {
        let lingers = deleting && pod.metadata.deletion_grace_period_seconds != Some(0);
        return if lingers { Step::Remove } else { Step::Nothing };
    }
    let started = started_at(pod).unwrap_or(now);
    let report = |exit_code| status(pod, started, now, exit_code);
    if deleting {
        return Step::Report(report(Some(TERMINATED)));
    }
    match script(pod) {
        Err(message) => {
            let mut status = report(Some(1));
            status["reason"] = "InvalidSimulation".into();
            status["message"] = message.into();
            Step::Report(status)
        }
        Ok(_) if phase != Some("Running") => Step::Report(report(None)),
        Ok(None) => Step::Nothing,
        Ok(Some((length, exit_code))) => {
            let elapsed = Duration::try_from(now.duration_since(started)).unwrap_or_default();
            match length.saturating_sub(elapsed) {
                Duration::ZERO => Step::Report(report(Some(exit_code))),
                left => Step::Wait(left.min(LONGEST_WAIT)),
            }
        }
    }
}

/// How long the pod runs and what it exits with, if it ends by itself.
fn script(pod: &Pod) -> Result<Option<(Duration, u8)>, String> {
    let annotation = |key| pod.annotations().get(key).map(|text| text.trim());
    let exit_code = annotation(EXIT_CODE).map_or(Ok(0), |text| {
        let advice = |_| format!("{EXIT_CODE} is {text:?}: give 0 to 255, such as \"1\"");
        text.parse().map_err(advice)
    })?;
    let Some(text) = annotation(SECONDS) else {
        return Ok(None);
    };
    let seconds = text.parse().ok();
    match seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()) {
        Some(length) => Ok(Some((length, exit_code))),
        None => Err(format!(
            "{SECONDS} is {text:?}: give seconds, such as \"2.5\""
        )),
    }
}

fn started_at(pod: &Pod) -> Option<Timestamp> {
    let status = pod.status.as_ref()?;
    let exact = || {
        let id = status
            .container_statuses
            .as_ref()?
            .first()?
            .container_id
            .as_ref()?;
        Timestamp::from_millisecond(id.strip_prefix(ID_PREFIX)?.parse().ok()?).ok()
    };
    let created = pod.metadata.creation_timestamp.as_ref();
    let running = status.phase.as_deref() == Some("Running");
    exact().or_else(|| {
        Some(
            status
                .start_time
                .as_ref()
                .or(created.filter(|_| running))?
                .0,
        )
    })
}

/// The status of a pod that runs, or with an `exit_code` has ended.
fn status(pod: &Pod, started: Timestamp, now: Timestamp, exit_code: Option<u8>) -> Value {
    let describe = |container: &Container, exit_code: Option<u8>, ended: Timestamp| {
        let state = match exit_code {
            None => json!({ "running": { "startedAt": Time(started) } }),
            Some(code) => json!({ "terminated": {
                "exitCode": code,
                "reason": if code == 0 { "Completed" } else { "Error" },
                "startedAt": Time(started),
                "finishedAt": Time(ended),
            } }),
        };
        json!({
            "name": container.name,
            "image": container.image,
            "imageID": "",
            "containerID": format!("{ID_PREFIX}{}", started.as_millisecond()),
            "ready": exit_code.is_none(),
            "started": exit_code.is_none(),
            "restartCount": 0,
            "state": state,
        })
    };
    let main = pod.spec.iter().flat_map(|spec| &spec.containers);
    let main: Vec<_> = main.map(|c| describe(c, exit_code, now)).collect();
    let init = pod
        .spec
        .iter()
        .flat_map(|spec| spec.init_containers.iter().flatten());
    let init: Vec<_> = init
        .map(|c| match c.restart_policy.as_deref() {
            Some("Always") => describe(c, exit_code.map(|_| 0), now),
            _ => describe(c, Some(0), started),
        })
        .collect();
    let (phase, ready) = match exit_code {
        None => ("Running", "True"),
        Some(0) => ("Succeeded", "False"),
        Some(_) => ("Failed", "False"),
    };
    json!({
        "phase": phase,
        "startTime": Time(started),
        "conditions": [
            { "type": "Initialized", "status": "True", "lastTransitionTime": Time(started) },
            { "type": "ContainersReady", "status": ready, "lastTransitionTime": Time(now) },
            { "type": "Ready", "status": ready, "lastTransitionTime": Time(now) },
        ],
        "initContainerStatuses": init,
        "containerStatuses": main,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(annotations: Value) -> Pod {
        let spec = json!({ "containers": [{ "name": "main", "image": "busybox" }] });
        serde_json::from_value(json!({ "metadata": { "annotations": annotations }, "spec": spec }))
            .unwrap()
    }

    fn step(pod: &Pod, millis: i64) -> Step {
        next_step(pod, Timestamp::from_millisecond(millis).unwrap())
    }

    /// Applies the report that is due, and returns the phase.
    fn report(pod: &mut Pod, millis: i64) -> String {
        let Step::Report(status) = step(pod, millis) else {
            panic!("no report is due at {millis}");
        };
        pod.status = serde_json::from_value(status).unwrap();
        pod.status.clone().unwrap().phase.unwrap()
    }

    #[test]
    fn a_pod_ends_after_a_fraction_of_a_second_with_its_exit_code() {
        let mut pod = pod(json!({ SECONDS: "0.25", EXIT_CODE: "3" }));
        assert_eq!(report(&mut pod, 1900), "Running");
        assert_eq!(step(&pod, 2000), Step::Wait(Duration::from_millis(150)));
        assert_eq!(report(&mut pod, 2150), "Failed");
        assert_eq!(step(&pod, 9000), Step::Nothing);
    }

    #[test]
    fn a_deleted_pod_stops_before_it_is_removed() {
        let mut pod = pod(json!({}));
        assert_eq!(report(&mut pod, 0), "Running");
        assert_eq!(step(&pod, 1_000_000), Step::Nothing);
        pod.metadata.deletion_timestamp = Some(Time(Timestamp::UNIX_EPOCH));
        assert_eq!(report(&mut pod, 1_000_000), "Failed");
        assert_eq!(step(&pod, 1_000_000), Step::Remove);
        // A finalizer keeps it for a while yet.
        pod.metadata.deletion_grace_period_seconds = Some(0);
        assert_eq!(step(&pod, 1_000_000), Step::Nothing);
    }

    #[test]
    fn a_bad_length_fails_the_pod_and_names_the_annotation() {
        for bad in ["soon", "-1", "NaN", "1e99"] {
            let mut pod = pod(json!({ SECONDS: bad }));
            assert_eq!(report(&mut pod, 0), "Failed");
            assert!(pod.status.unwrap().message.unwrap().contains(SECONDS));
        }
    }
}
