//! Writing events. One that fails is dropped: the queue still has the reason.

use std::time::Duration;

use k8s_openapi::{
    api::core::v1::{self as core, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use sluice_model::ReasonCode;
use sluice_workloads::keys::SCHEDULER_NAME;

use super::explain;
use crate::notices::{Event, is_alarm};

const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) async fn record(client: Client, event: Event) {
    let events = Api::namespaced(client, event.namespace.as_str());
    let (params, body) = (PostParams::default(), render(&event));
    let problem = match tokio::time::timeout(TIMEOUT, events.create(&params, &body)).await {
        Ok(Ok(_)) => return,
        Ok(Err(error)) => explain(&error),
        Err(elapsed) => elapsed.to_string(),
    };
    let (namespace, name) = (&event.namespace, &event.object.name);
    tracing::warn!(%namespace, %name, problem, "cannot write an event");
}

fn render(event: &Event) -> core::Event {
    use ReasonCode::{
        ClaimNotReady, DependencyCycle, InvalidKey, OverLimit, QueueForbidden, UnknownPool,
        UnknownQueue, Unsatisfiable, Unsupported,
    };
    let (object, code) = (&event.object, event.reason.code);
    let needs_a_person = matches!(
        code,
        DependencyCycle
            | OverLimit
            | QueueForbidden
            | UnknownQueue
            | ClaimNotReady
            | InvalidKey
            | UnknownPool
            | Unsatisfiable
            | Unsupported
    );
    let level = match needs_a_person || is_alarm(code) {
        true => "Warning",
        false => "Normal",
    };
    let now = Some(Time(Timestamp::now()));
    core::Event {
        metadata: ObjectMeta {
            generate_name: Some(format!("{SCHEDULER_NAME}-")),
            ..ObjectMeta::default()
        },
        involved_object: ObjectReference {
            api_version: Some(object.api_version.into()),
            kind: Some(object.kind.into()),
            namespace: Some(event.namespace.to_string()),
            name: Some(object.name.to_string()),
            uid: Some(object.uid.to_string()),
            ..ObjectReference::default()
        },
        type_: Some(level.into()),
        reason: Some(code.to_string()),
        message: Some(event.reason.message().into()),
        source: Some(EventSource {
            component: Some(SCHEDULER_NAME.into()),
            host: None,
        }),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..core::Event::default()
    }
}
