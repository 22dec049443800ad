//! Lets the launches of a backlog share their reads of what nearly every pod refers to: its
//! namespace's Services, its ServiceAccount and the cluster's CA. No Secret or token is kept.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::Value;
use sluice_model::Time;

use super::{Kind, Problem, Want};

/// How long a read is reused.
const LIFETIME: Duration = Duration::from_secs(2);
/// A read serves only pods that are this much older, so that a pod sees whatever was made before it.
/// A pod's age is in whole seconds, by another machine's clock.
const MARGIN: Duration = Duration::from_secs(2);
const ROOT_CA: &str = "kube-root-ca.crt";

/// By namespace, each with the time at which the read began.
type Reads = HashMap<(String, Want), (Time, Value)>;

#[derive(Default)]
pub(crate) struct RecentReads(Mutex<Reads>);

impl RecentReads {
    /// Awaits `fetch` only if no recent read will do for this pod.
    pub(super) async fn get_or(
        &self,
        want: &Want,
        pod: &Pod,
        now: Time,
        fetch: impl Future<Output = Result<Value, Problem>>,
    ) -> Result<Value, Problem> {
        let is_shared = match want {
            Want::Services | Want::Object(Kind::DefaultService | Kind::Account, _) => true,
            Want::Object(Kind::ConfigMap, name) => name == ROOT_CA,
            Want::Object(..) | Want::Token { .. } => false,
        };
        let key = (pod.namespace().unwrap_or_default(), want.clone());
        let created = pod.creation_timestamp();
        let created = created.map_or(now, |at| Time(at.0.as_millisecond()));
        let is_recent = |at: Time| at <= now && now < at + LIFETIME;
        if let Some((at, object)) = self.reads().get(&key)
            && is_recent(*at)
            && created + MARGIN <= *at
        {
            return Ok(object.clone());
        }
        let object = fetch.await?;
        if is_shared {
            let mut reads = self.reads();
            reads.retain(|_, (at, _)| now < *at + LIFETIME);
            reads.insert(key, (now, object.clone()));
        }
        Ok(object)
    }

    fn reads(&self) -> MutexGuard<'_, Reads> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_read_serves_older_pods_of_its_namespace_for_a_moment_and_is_never_of_a_secret() {
        let recent = RecentReads::default();
        // Returns the second at which the answer was read.
        let read = |want: &Want, namespace: &str, created: i64, now: i64| {
            let created = format!("1970-01-01T00:00:{created:02}Z");
            let pod = json!({"metadata": {"namespace": namespace, "creationTimestamp": created}});
            let (pod, fetch) = (serde_json::from_value(pod).unwrap(), async {
                Ok(json!(now))
            });
            let answer = recent.get_or(want, &pod, Time(now * 1000), fetch);
            answer.now_or_never().unwrap().unwrap()
        };
        let secret = Want::Object(Kind::Secret, ROOT_CA.into());
        assert_eq!([10, 11].map(|now| read(&secret, "a", 0, now)), [10, 11]);
        let services = &Want::Services;
        assert_eq!(
            [10, 11, 12].map(|now| read(services, "a", 0, now)),
            [10, 10, 12]
        );
        assert_eq!(read(services, "b", 0, 13), 13);
        assert_eq!(read(services, "a", 12, 13), 13);
    }
}
