//! Writing Gödel's Reservations, its Movements' statuses, and its annotations on pods.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{DynamicObject, Patch, PatchParams, PostParams},
};
use serde_json::json;
use sluice_model::Namespace;
use sluice_workloads::godel::SCHEDULING_API;

use super::{deletion_of, explain, resource};
use crate::index::godel::{Subject, Write};

const TIMEOUT: Duration = Duration::from_secs(5);

/// Returns the subject if it is to be looked at again. After a success, a watch sees to that.
pub(crate) async fn write(client: Client, subject: Subject, write: Write) -> Option<Subject> {
    let problem = match tokio::time::timeout(TIMEOUT, perform(client, write)).await {
        Ok(Ok(())) => return None,
        // The object has changed or gone, or its CRD is not installed.
        Ok(Err(kube::Error::Api(status))) if matches!(status.code, 404 | 409) => {
            return Some(subject);
        }
        Ok(Err(error)) => explain(&error),
        Err(elapsed) => elapsed.to_string(),
    };
    tracing::warn!(?subject, problem, "cannot write one of Gödel's records");
    Some(subject)
}

async fn perform(client: Client, write: Write) -> kube::Result<()> {
    let reservations = |namespace: &Namespace| {
        let kind = resource(SCHEDULING_API, "Reservation");
        Api::<DynamicObject>::namespaced_with(client.clone(), namespace.as_str(), &kind)
    };
    let params = PatchParams::default();
    match write {
        Write::Reserve(reservation) => {
            let object = serde_json::from_value(reservation.manifest());
            let object = object.map_err(kube::Error::SerdeError)?;
            let api = reservations(&reservation.namespace);
            api.create(&PostParams::default(), &object).await?;
        }
        Write::ReservationStatus((namespace, name), uid, status) => {
            let patch = Patch::Merge(json!({"metadata": {"uid": uid}, "status": status}));
            let api = reservations(&namespace);
            api.patch_status(&name, &params, &patch).await?;
        }
        Write::Unreserve((namespace, name), uid) => {
            let params = deletion_of(&uid);
            reservations(&namespace).delete(&name, &params).await?;
        }
        Write::MovementStatus {
            name,
            version,
            status,
        } => {
            let kind = resource(SCHEDULING_API, "Movement");
            let api = Api::<DynamicObject>::all_with(client.clone(), &kind);
            let patch = json!({"metadata": {"resourceVersion": version}, "status": status});
            (api.patch_status(&name, &params, &Patch::Merge(patch))).await?;
        }
        Write::Annotate(namespace, pod, annotations) => {
            let api = Api::<Pod>::namespaced(client.clone(), namespace.as_str());
            let patch = json!({"metadata": {"uid": pod.uid.as_str(), "annotations": annotations}});
            (api.patch_metadata(&pod.name, &params, &Patch::Merge(patch))).await?;
        }
    }
    Ok(())
}
