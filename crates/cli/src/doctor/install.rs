//! The cluster's version, and the CRD and workloads that the chart installs.

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, StatefulSet},
        core::v1::Pod,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, version::Info},
};
use kube::{ResourceExt, api::ListParams};

use super::finding::{Check, Finding, Findings, REINSTALL};
use crate::{cluster::Cluster, show::words::count};

pub(super) const OURS: &str = "app.kubernetes.io/name=sluice";
const COMPONENT: &str = "app.kubernetes.io/component";
/// Scheduling gates and webhooks' match conditions are stable from 1.30.
const OLDEST_MINOR: u32 = 30;

pub(super) fn version(info: &Info) -> Finding {
    let message = format!("Kubernetes {}", info.git_version);
    // Some providers write `30+`.
    match info.minor.trim_end_matches('+').parse::<u32>() {
        Ok(minor) if info.major == "1" && minor < OLDEST_MINOR => Check::ApiServer.failed(
            format!("{message} is too old"),
            format!("Upgrade the cluster to 1.{OLDEST_MINOR} or later."),
        ),
        _ => Check::ApiServer.ok(message),
    }
}

pub(super) async fn queue_crd(cluster: &Cluster) -> Findings {
    const NAME: &str = "queues.sluice.dev";
    let crds = cluster.api::<CustomResourceDefinition>();
    let status = crds.get_opt(NAME).await?.and_then(|crd| crd.status);
    let mut conditions = status.and_then(|it| it.conditions).into_iter().flatten();
    let is_served = conditions.any(|it| it.type_ == "Established" && it.status == "True");
    Ok(vec![match is_served {
        true => Check::QueueCrd.ok(format!("{NAME} is served")),
        false => Check::QueueCrd.failed(
            format!("{NAME} is not served, so there is no queue but `default`"),
            REINSTALL,
        ),
    }])
}

struct Workload {
    kind: &'static str,
    meta: ObjectMeta,
    wanted: Option<i32>,
    ready: Option<i32>,
}

pub(super) async fn workloads(cluster: &Cluster) -> Findings {
    let ours = || ListParams::default().labels(OURS);
    let (deployments, sets, pods) = tokio::try_join!(
        cluster.list::<Deployment>(ours()),
        cluster.list::<StatefulSet>(ours()),
        cluster.list::<Pod>(ours()),
    )?;
    let deployments = deployments.into_iter().map(|it| Workload {
        kind: "deployment",
        meta: it.metadata,
        wanted: it.spec.and_then(|spec| spec.replicas),
        ready: it.status.and_then(|status| status.ready_replicas),
    });
    let sets = sets.into_iter().map(|it| Workload {
        kind: "statefulset",
        meta: it.metadata,
        wanted: it.spec.and_then(|spec| spec.replicas),
        ready: it.status.and_then(|status| status.ready_replicas),
    });
    let all = Vec::from_iter(deployments.chain(sets));
    if all.is_empty() {
        let why = "Sluice has no Deployment here, as under `sluice up`";
        return Ok(vec![Check::Workloads.skipped(why)]);
    }
    let faults = all.iter().filter_map(|it| it.fault(&pods)).collect();
    let well = format!("{} ready", count(all.len(), "workload"));
    Ok(Check::Workloads.unless(faults, well))
}

impl Workload {
    fn fault(&self, pods: &[Pod]) -> Option<Finding> {
        let name = format!("{}/{}", self.kind, self.meta.name.as_deref()?);
        let namespace = self.meta.namespace.as_deref()?;
        let kubectl = format!("kubectl -n {namespace}");
        let (wanted, ready) = (self.wanted.unwrap_or(1), self.ready.unwrap_or(0));
        if wanted == 0 {
            let fix = format!("Run `{kubectl} scale {name} --replicas 1`.");
            return Some(Check::Workloads.failed(format!("{name} is scaled to zero"), fix));
        }
        if ready >= wanted {
            return None;
        }
        let component = self.meta.labels.as_ref()?.get(COMPONENT);
        let mut own = pods.iter().filter(|pod| {
            pod.metadata.namespace == self.meta.namespace
                && pod.labels().get(COMPONENT) == component
        });
        let mut message = format!("{name} has {ready} of {wanted} replicas ready");
        let fix = match own.find_map(|pod| Some((pod.name_any(), trouble(pod)?))) {
            Some((pod, trouble)) => {
                message += &format!("; {pod}: {trouble}");
                format!("See `{kubectl} describe pod {pod}` and `{kubectl} logs {pod}`.")
            }
            None => format!("See `{kubectl} get events` and `{kubectl} logs {name}`."),
        };
        Some(match ready {
            0 => Check::Workloads.failed(message, fix),
            _ => Check::Workloads.warning(message, fix),
        })
    }
}

/// Such as `ImagePullBackOff` or `Unschedulable`.
fn trouble(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let containers = [&status.init_container_statuses, &status.container_statuses];
    let mut containers = containers.into_iter().flatten().flatten();
    let waiting = containers.find_map(|it| it.state.as_ref()?.waiting.as_ref()?.reason.clone());
    let mut conditions = status.conditions.iter().flatten();
    waiting.or_else(|| conditions.find(|it| it.status == "False")?.reason.clone())
}

#[cfg(test)]
mod tests {
    use super::{super::finding::Status, *};

    #[test]
    fn an_old_cluster_fails_however_its_provider_writes_the_version() {
        let status = |minor: &str| {
            let info = Info {
                major: "1".into(),
                minor: minor.into(),
                ..Info::default()
            };
            version(&info).status
        };
        assert_eq!(["29", "29+"].map(status), [Status::Failed; 2]);
        assert_eq!(["30", "34+"].map(status), [Status::Ok; 2]);
    }
}
