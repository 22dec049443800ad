//! How many pods a Job wants, and what they will be made from.

use k8s_openapi::{
    api::{
        batch::v1::{JobSpec, JobStatus},
        core::v1::{Pod, PodTemplateSpec},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use sluice_model::PodShape;

/// The pods that a Job's controller keeps running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    /// This many, replacing any that fail.
    Slots(u32),
    /// Up to this many of those that it has: a work queue starts no pod after its first success.
    Remaining(u32),
}

impl Wanted {
    pub fn of(spec: &JobSpec, status: &JobStatus) -> Self {
        let count = |number: i32| u32::try_from(number).unwrap_or(0);
        let parallelism = count(spec.parallelism.unwrap_or(1));
        let uncounted = status.uncounted_terminated_pods.as_ref();
        let uncounted = uncounted.and_then(|pods| pods.succeeded.as_ref());
        let uncounted = u32::try_from(uncounted.map_or(0, Vec::len)).unwrap_or(u32::MAX);
        let succeeded = count(status.succeeded.unwrap_or(0)).saturating_add(uncounted);
        let abandoned = status.failed_indexes.as_deref().map_or(0, count_indexes);
        match spec.completions {
            Some(completions) => {
                let done = succeeded.saturating_add(abandoned);
                Self::Slots(parallelism.min(count(completions).saturating_sub(done)))
            }
            None if succeeded > 0 => Self::Remaining(parallelism),
            None => Self::Slots(parallelism),
        }
    }
}

/// Counts a list such as `1,3-5`.
fn count_indexes(list: &str) -> u32 {
    let length = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let span = last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)?;
        Some(span.saturating_add(1))
    };
    list.split(',')
        .filter_map(length)
        .fold(0, u32::saturating_add)
}

const NAME_LABELS: [&str; 2] = ["batch.kubernetes.io/job-name", "job-name"];
const UID_LABELS: [&str; 2] = ["batch.kubernetes.io/controller-uid", "controller-uid"];
const ANY_NAME: &str = "sluice-any-job";
const ANY_UID: &str = "00000000-0000-0000-0000-000000000000";

/// The pod that a Job's controller would create, with stand-ins for the Job's name and UID,
/// so that Jobs made from one manifest have the same.
pub fn anonymous_pod(job: &ObjectMeta, template: PodTemplateSpec) -> Pod {
    let written = template.metadata.unwrap_or_default();
    let mut labels = written.labels;
    for (key, value) in labels.iter_mut().flatten() {
        let is = |keys: [&str; 2], own: &Option<String>| {
            keys.contains(&key.as_str()) && own.as_ref() == Some(value)
        };
        if is(NAME_LABELS, &job.name) {
            *value = ANY_NAME.into();
        } else if is(UID_LABELS, &job.uid) {
            *value = ANY_UID.into();
        }
    }
    Pod {
        metadata: ObjectMeta {
            generate_name: Some(format!("{ANY_NAME}-")),
            namespace: job.namespace.clone(),
            labels,
            annotations: written.annotations,
            ..ObjectMeta::default()
        },
        spec: template.spec,
        status: None,
    }
}

/// The shape of an [`anonymous_pod`] as it is for the Job with this name and UID.
pub fn personalize(mut shape: PodShape, name: &str, uid: &str) -> PodShape {
    let terms = (shape.affinity.iter_mut().chain(&mut shape.anti_affinity))
        .chain(shape.preferred_pods.iter_mut().map(|it| &mut it.term));
    let spread = shape.spread.iter_mut().chain(&mut shape.preferred_spread);
    let selectors =
        (terms.map(|term| &mut term.selector)).chain(spread.map(|rule| &mut rule.selector));
    let tests = selectors.flatten().flat_map(|selector| &mut selector.0);
    for value in tests
        .flat_map(|t| &mut t.values)
        .chain(shape.labels.values_mut())
    {
        match value.as_str() {
            ANY_NAME => *value = name.into(),
            ANY_UID => *value = uid.into(),
            _ => {}
        }
    }
    shape
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::batch::v1::Job;
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::pod_shape;

    fn wanted(parallelism: i32, completions: Option<i32>, status: Value) -> Wanted {
        let spec = JobSpec {
            parallelism: Some(parallelism),
            completions,
            ..JobSpec::default()
        };
        Wanted::of(&spec, &from_value(status).unwrap())
    }

    #[test]
    fn a_job_wants_no_more_than_remains_to_be_done() {
        assert_eq!(wanted(4, Some(10), json!({"failed": 9})), Wanted::Slots(4));
        let late = json!({"succeeded": 6, "uncountedTerminatedPods": {"succeeded": ["a"]}});
        assert_eq!(wanted(4, Some(10), late), Wanted::Slots(3));
        let abandoned = json!({"succeeded": 4, "failedIndexes": "1,3-5"});
        assert_eq!(wanted(4, Some(10), abandoned), Wanted::Slots(2));
        assert_eq!(
            wanted(4, Some(2), json!({"succeeded": 3})),
            Wanted::Slots(0)
        );
    }

    #[test]
    fn a_work_queue_starts_nothing_after_a_success() {
        assert_eq!(wanted(4, None, json!({})), Wanted::Slots(4));
        assert_eq!(
            wanted(4, None, json!({"succeeded": 1})),
            Wanted::Remaining(4)
        );
    }

    #[test]
    fn jobs_from_one_manifest_share_a_pod_yet_get_their_own_shapes() {
        let job = |name: &str| -> Job {
            let labels = json!({"job-name": name, "controller-uid": "u".repeat(name.len())});
            let term =
                json!({"topologyKey": "z", "labelSelector": {}, "matchLabelKeys": ["job-name"]});
            let away = json!({"requiredDuringSchedulingIgnoredDuringExecution": [term]});
            from_value(json!({
                "metadata": {"name": name, "uid": labels["controller-uid"]},
                "spec": {"template": {
                    "metadata": {"labels": labels},
                    "spec": {"containers": [], "affinity": {"podAntiAffinity": away}},
                }},
            }))
            .unwrap()
        };
        let pod_of = |job: Job| anonymous_pod(&job.metadata, job.spec.unwrap().template);
        let pod = pod_of(job("a"));
        assert_eq!(pod, pod_of(job("bb")));
        let real = job("bb").spec.unwrap().template;
        assert_eq!(
            personalize(
                pod_shape(&pod.metadata, &pod.spec.unwrap(), None),
                "bb",
                "uu"
            ),
            pod_shape(&real.metadata.unwrap(), &real.spec.unwrap(), None),
        );
    }
}
