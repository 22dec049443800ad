//! Looks up whether a pod's volume claims are bound.

use std::{path::Path, time::Duration};

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{Api, Client, ResourceExt};
use tokio::time::timeout;

const TIMEOUT: Duration = Duration::from_secs(2);
/// Bounds the requests that one pod can cause. A pod with more is gated unseen.
const MOST_LOOKUPS: usize = 64;

pub(crate) struct Claims(pub(crate) Client);

impl Claims {
    pub(crate) async fn connect(kubeconfig: Option<&Path>) -> anyhow::Result<Self> {
        let config = sluice_runtime::kubeconfig("webhook.kubeconfig", kubeconfig).await?;
        Ok(Self(Client::try_from(config)?))
    }

    /// False when unsure, since gating a pod is always safe.
    pub(crate) async fn are_bound(&self, namespace: &str, names: &[&str]) -> bool {
        if names.is_empty() {
            return true;
        }
        if names.len() > MOST_LOOKUPS || !names.iter().all(|name| is_name(name)) {
            return false;
        }
        let api = Api::namespaced(self.0.clone(), namespace);
        let lookups = try_join_all(names.iter().map(|name| api.get_opt(name)));
        let error = match timeout(TIMEOUT, lookups).await {
            Ok(Ok(claims)) => return claims.iter().all(|c| c.as_ref().is_some_and(is_bound)),
            Ok(Err(error)) => error.to_string(),
            Err(error) => error.to_string(),
        };
        tracing::warn!(namespace, error, "cannot look up a pod's volume claims");
        false
    }
}

/// The name goes into a URL, and the API server has not checked it.
fn is_name(name: &str) -> bool {
    name.len() <= 253
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && (name.chars()).all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '.')
}

/// As kube-scheduler judges it.
fn is_bound(claim: &PersistentVolumeClaim) -> bool {
    let volume = claim
        .spec
        .as_ref()
        .and_then(|spec| spec.volume_name.as_ref());
    volume.is_some_and(|name| !name.is_empty())
        && (claim.annotations()).contains_key("pv.kubernetes.io/bind-completed")
        && claim.metadata.deletion_timestamp.is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_would_change_the_url_is_not_looked_up() {
        assert!(is_name("data-0.a"));
        for name in ["", "..", "a/b", "a?watch=1", "a%2f"] {
            assert!(!is_name(name), "{name}");
        }
    }
}
