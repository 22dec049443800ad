//! Finding out what admission makes of a Job's template.

use std::{fmt::Debug, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, Resource,
    api::{ListParams, PostParams},
    core::Request,
};
use serde::de::DeserializeOwned;
use sluice_controller_core::{Template, request::Outcome};
use sluice_model::{Namespace, Reason, ReasonCode};
use sluice_workloads::Defaults;
use tokio::time::timeout;

use super::explain;

const TIMEOUT: Duration = Duration::from_secs(5);

/// By a dry run, or if that is refused, by applying the built-in defaults.
pub(crate) async fn size(client: &Client, template: &Template) -> Outcome {
    let mut refusal = None;
    let problem = match timeout(TIMEOUT, dry_run(client, template)).await {
        Ok(Ok(pod)) => return Outcome::Sized(pod.into(), None),
        Ok(Err(kube::Error::Api(status))) => {
            refusal = lasting_refusal(&status.message);
            status.reason
        }
        Ok(Err(error)) => explain(&error),
        Err(elapsed) => elapsed.to_string(),
    };
    let namespace = &template.namespace;
    tracing::debug!(%namespace, problem, "sizing a template without a dry run");
    let pod = template.pod_with(&defaults(client.clone(), namespace).await);
    Outcome::Sized(pod.into(), refusal)
}

/// Only what Kubernetes' own admission says of the pod itself. Other refusals may depend on who asks
/// or on the dry run, and may quote `env` values.
fn lasting_refusal(message: &str) -> Option<Reason> {
    const OPENINGS: [&str; 6] = [
        "error looking up service account",
        "no PriorityClass with name",
        "pod rejected: RuntimeClass",
        "violates PodSecurity",
        "maximum ",
        "minimum ",
    ];
    let (_, why) = message.split_once(" is forbidden: ")?;
    let opens = |opening: &&str| why.trim_start_matches('[').starts_with(opening);
    (OPENINGS.iter().any(opens)).then(|| Reason::new(ReasonCode::PodsRefused, why))
}

async fn dry_run(client: &Client, template: &Template) -> kube::Result<Pod> {
    let pods = Request::new(Pod::url_path(&(), Some(template.namespace.as_str())));
    let params = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let request = pods.create(&params, template.json.as_bytes().into());
    client
        .request(request.map_err(kube::Error::BuildRequest)?)
        .await
}

pub(crate) async fn defaults(client: Client, namespace: &Namespace) -> Defaults {
    let (limit_ranges, runtime_classes, priority_classes) = tokio::join!(
        list(Api::namespaced(client.clone(), namespace.as_str())),
        list(Api::all(client.clone())),
        list(Api::all(client)),
    );
    Defaults {
        limit_ranges,
        runtime_classes,
        priority_classes,
    }
}

/// Empty on failure. A wrong size is safe, since real pods are checked before they are bound.
async fn list<K: Resource + Clone + DeserializeOwned + Debug>(api: Api<K>) -> Vec<K> {
    let problem = match timeout(TIMEOUT, api.list(&ListParams::default())).await {
        Ok(Ok(list)) => return list.items,
        Ok(Err(error)) => explain(&error),
        Err(elapsed) => elapsed.to_string(),
    };
    tracing::warn!(url = api.resource_url(), problem, "cannot read defaults");
    Vec::new()
}
