//! Trying a job on Slurm's side before it is accepted, by the code that would later launch it.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::{Pod, PodSpec, Volume};
use kube::{Client, ResourceExt};
use sluice_model::{JobId, JobSpec, Launch, Lifetime, PodRef, PoolName, WorkloadKey, WorkloadKind};
use sluice_proto::internal::{CheckRequest, Partition, PodContainer, ResolvedPod, SubmitRequest};
use sluice_workloads::text;
use tokio::time::timeout;

use super::{
    Bridge,
    ordered::Ordered,
    resolve::{self, Problem, RecentReads},
};
use crate::Settings;

/// Longer than the bridge waits for Slurm.
const TIMEOUT: Duration = Duration::from_secs(6);
/// How long a bridge that gave no answer is left out, so that it cannot slow every submission.
const RESPITE: Duration = Duration::from_secs(10);

/// The most that the bridge takes in one launch.
const MOST_PODS: usize = 10_000;

/// The index of the part that is at fault, and what is wrong.
type Refusal = (usize, String);

pub struct Rehearsals {
    settings: Arc<Settings>,
    client: Client,
    bridge: Bridge,
    silent_until: Mutex<Instant>,
}

impl Rehearsals {
    pub fn new(settings: Arc<Settings>, client: Client, bridge: Bridge) -> Self {
        Self {
            settings,
            client,
            bridge,
            silent_until: Mutex::new(Instant::now()),
        }
    }

    /// Why a pool would refuse a job, of which `parts` has each kind of pod and its count.
    /// Absent if no reason is known, as while the bridge is down: the job is judged again at launch.
    pub async fn refusal(
        &self,
        pool: &PoolName,
        spec: &JobSpec,
        parts: &[(Pod, u32)],
    ) -> Option<Refusal> {
        // A claim that is not bound yet is no fault, but must not hide one.
        let mut resolved = self.resolve(spec, parts, true).await;
        if matches!(resolved, Err(None)) {
            resolved = self.resolve(spec, parts, false).await;
        }
        let mut launch = match resolved {
            Ok(launch) => launch,
            Err(refusal) => return refusal,
        };
        let kinds = std::mem::take(&mut launch.pods);
        let counts: Vec<_> = parts.iter().map(|(_, count)| *count).collect();
        let launches = least_launches(kinds, &counts, spec.minimum);
        let starts_later = spec.hold || !spec.after.is_empty();
        self.ask(pool, &launch, launches, starts_later).await
    }

    /// A launch with one pod of each part. The error is absent if they wait for something.
    async fn resolve(
        &self,
        spec: &JobSpec,
        parts: &[(Pod, u32)],
        with_claims: bool,
    ) -> Result<SubmitRequest, Option<Refusal>> {
        let pods = parts.iter().enumerate();
        let pods = pods.map(|(part, (pod, _))| Arc::new(without_secrets(pod, part, with_claims)));
        let pods: Vec<_> = pods.collect();
        let named = |pod: &Arc<Pod>| PodRef {
            uid: text(&pod.metadata.uid),
            name: text(&pod.metadata.name),
        };
        let namespace = pods.first().and_then(|pod| pod.namespace());
        let ordered = Ordered {
            key: WorkloadKey {
                kind: WorkloadKind::Pod,
                namespace: namespace.unwrap_or_default().as_str().into(),
                id: "trial".into(),
            },
            launch: Launch {
                name: "sluice-trial".into(),
                pods: (0..).zip(pods.iter().map(named)).collect(),
                limit: match spec.lifetime {
                    Lifetime::Limited(limit) => Some(limit),
                    Lifetime::Open | Lifetime::Permanent => None,
                },
                priority: spec.priority,
                job: JobId(0),
                slurm_id: None,
            },
            requires_topology: !spec.topology.required.is_empty(),
            trace: None,
        };
        let (partition, recent) = (Partition::default(), RecentReads::default());
        let launch = resolve::launch(
            &self.client,
            &recent,
            &self.settings,
            &ordered,
            &pods,
            &partition,
        );
        launch.await.map_err(|problems| {
            problems.into_iter().find_map(|(uid, problem)| {
                let Problem::Refused(reason) = problem else {
                    return None;
                };
                let part = ordered.launch.pods.values().position(|pod| pod.uid == uid);
                Some((part.unwrap_or(0), reason.message().to_owned()))
            })
        })
    }

    async fn ask(
        &self,
        pool: &PoolName,
        base: &SubmitRequest,
        launches: Vec<Vec<ResolvedPod>>,
        starts_later: bool,
    ) -> Option<Refusal> {
        let silent_until = || {
            self.silent_until
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        if Instant::now() < *silent_until() {
            return None;
        }
        let began = Instant::now();
        for (part, pods) in launches.into_iter().enumerate() {
            let request = CheckRequest {
                pool: pool.to_string(),
                starts_later,
                launch: Some(SubmitRequest {
                    pods,
                    ..base.clone()
                }),
            };
            let Ok(answer) = timeout(TIMEOUT, self.bridge.clone().check(request)).await else {
                *silent_until() = Instant::now() + RESPITE;
                return None;
            };
            let why = answer.ok()?.into_inner().refusal;
            if !why.is_empty() {
                return Some((part, why));
            }
            if began.elapsed() > TIMEOUT {
                break;
            }
        }
        None
    }
}

/// The pods that are sure to be launched together. Only a job's minimum must be, and which pods
/// those are is known if it has one kind, or needs them all. Otherwise each kind is tried alone.
fn least_launches(kinds: Vec<ResolvedPod>, counts: &[u32], minimum: u32) -> Vec<Vec<ResolvedPod>> {
    let counts = match counts {
        [_] => &[minimum],
        _ if counts.iter().copied().fold(0, u32::saturating_add) <= minimum => counts,
        _ => return kinds.into_iter().map(|pod| vec![pod]).collect(),
    };
    // A pod may be large, and of its twins only the sizes matter.
    let twin = |pod: &ResolvedPod, number: u32| ResolvedPod {
        uid: format!("{}-{number}", pod.uid),
        namespace: pod.namespace.clone(),
        name: pod.name.clone(),
        request: pod.request,
        containers: vec![PodContainer {
            name: "twin".into(),
            image: "twin".into(),
            ..PodContainer::default()
        }],
        ..ResolvedPod::default()
    };
    let twins = kinds.iter().zip(counts);
    let twins = twins.flat_map(|(pod, count)| (1..*count).map(move |number| twin(pod, number)));
    let twins: Vec<_> = twins.take(MOST_PODS.saturating_sub(kinds.len())).collect();
    vec![kinds.into_iter().chain(twins).collect()]
}

/// A copy of a pod that refers to no Secret, ConfigMap or token. Those need not exist yet, and a
/// trial must neither read nor issue any.
fn without_secrets(pod: &Pod, part: usize, with_claims: bool) -> Pod {
    let mut pod = pod.clone();
    pod.metadata.uid = Some(format!("trial-{part}"));
    let spec = pod.spec.get_or_insert_default();
    spec.enable_service_links = Some(false);
    // A pod is launched only once it is bound, and so has no gate.
    spec.scheduling_gates = None;
    // The account is read only for its pull secrets, and an empty name is that of none.
    (spec.service_account_name, spec.image_pull_secrets) = (Some(String::new()), None);
    blank_variables(spec);
    for volume in spec.volumes.iter_mut().flatten() {
        if let Some(sources) = volume.projected.as_mut().and_then(|it| it.sources.as_mut()) {
            sources.retain(|it| {
                it.config_map.is_none() && it.secret.is_none() && it.service_account_token.is_none()
            });
        }
        let is_spared = volume.persistent_volume_claim.is_some() && !with_claims;
        if is_spared || volume.config_map.is_some() || volume.secret.is_some() {
            *volume = Volume {
                name: volume.name.clone(),
                empty_dir: Some(Default::default()),
                ..Volume::default()
            };
        }
    }
    pod
}

fn blank_variables(spec: &mut PodSpec) {
    for container in (spec.init_containers.iter_mut().flatten()).chain(&mut spec.containers) {
        container.env_from = None;
        for variable in container.env.iter_mut().flatten() {
            (variable.value_from)
                .take_if(|it| it.config_map_key_ref.is_some() || it.secret_key_ref.is_some());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_pods_that_must_start_together_are_tried_together() {
        let sizes = |counts: &[u32], minimum| {
            let kinds = vec![ResolvedPod::default(); counts.len()];
            Vec::from_iter(least_launches(kinds, counts, minimum).iter().map(Vec::len))
        };
        assert_eq!(sizes(&[1], 4), [4]);
        assert_eq!(sizes(&[1, 3], 4), [4]);
        assert_eq!(sizes(&[1, 3], 2), [1, 1]);
        assert_eq!(sizes(&[1], u32::MAX), [MOST_PODS]);
    }

    #[test]
    fn a_trial_pod_names_nothing_that_holds_a_secret() {
        let (named, keyed) = (
            json!({"name": "hidden"}),
            json!({"name": "hidden", "key": "k"}),
        );
        let container = json!({
            "name": "c",
            "envFrom": [{"secretRef": named}],
            "env": [
                {"name": "A", "valueFrom": {"secretKeyRef": keyed}},
                {"name": "B", "valueFrom": {"configMapKeyRef": keyed}},
            ],
        });
        let sources = json!([
            {"secret": named}, {"configMap": named}, {"serviceAccountToken": {"path": "hidden"}},
            {"clusterTrustBundle": {"path": "refused"}},
        ]);
        let pod = json!({"spec": {
            "serviceAccountName": "hidden", "imagePullSecrets": [named],
            "initContainers": [container], "containers": [container],
            "volumes": [
                {"name": "a", "secret": {"secretName": "hidden"}},
                {"name": "b", "configMap": named},
                {"name": "c", "projected": {"sources": sources}},
            ],
        }});
        let copy = without_secrets(&serde_json::from_value(pod).unwrap(), 0, true);
        let copy = json!(copy).to_string();
        assert!(
            !copy.contains("hidden") && copy.contains("refused"),
            "{copy}"
        );
    }
}
