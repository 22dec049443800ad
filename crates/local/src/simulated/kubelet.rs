//! One kubelet for all simulated nodes. It keeps nothing outside the pods, so it survives restarts.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
    runtime::{
        controller::Action,
        reflector::{ObjectRef, Store},
        watcher,
    },
};
use serde_json::json;
use tokio::time::sleep;

use super::{
    RETRY, controller,
    nodes::{is_ready, is_simulated},
    retry,
    status::{Step, next_step},
};

/// How often to look whether a real node has been relabelled as simulated.
const RELABELLED: Duration = Duration::from_secs(10);

struct Kubelet {
    client: Client,
    nodes: Store<Node>,
}

/// Watches pods only while some node is simulated.
pub(super) async fn run(client: Client, nodes: Store<Node>) {
    let kubelet = Arc::new(Kubelet { client, nodes });
    loop {
        kubelet.until_needed_is(true).await;
        let bound = watcher::Config::default().fields("spec.nodeName!=");
        let pods = controller(Api::<Pod>::all(kubelet.client.clone()), bound);
        tokio::select! {
            () = pods.run(reconcile, retry, kubelet.clone()).for_each(async |_| ()) => {}
            () = kubelet.until_needed_is(false) => {}
        }
    }
}

impl Kubelet {
    async fn until_needed_is(&self, needed: bool) {
        while self.nodes.find(is_simulated).is_some() != needed {
            sleep(Duration::from_millis(200)).await;
        }
    }
}

async fn reconcile(pod: Arc<Pod>, kubelet: Arc<Kubelet>) -> kube::Result<Action> {
    let step = next_step(&pod, Timestamp::now());
    let node_name = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref());
    let node = node_name.and_then(|name| kubelet.nodes.get(&ObjectRef::new(name)));
    let api = Api::<Pod>::namespaced(kubelet.client.clone(), &pod.namespace().unwrap_or_default());
    match (step, node) {
        (Step::Nothing, _) => {}
        (Step::Wait(time), _) => return Ok(Action::requeue(time)),
        (_, None) => return Ok(Action::requeue(RETRY)),
        (_, Some(node)) if !is_simulated(&node) => return Ok(Action::requeue(RELABELLED)),
        (_, Some(node)) if !is_ready(&node) => return Ok(Action::requeue(RETRY)),
        (Step::Report(status), _) => {
            // The version keeps a stale view from overwriting an ending that somebody else wrote.
            let metadata = json!({ "resourceVersion": pod.resource_version() });
            let patch = Patch::Strategic(json!({ "metadata": metadata, "status": status }));
            api.patch_status(&pod.name_any(), &PatchParams::default(), &patch)
                .await?;
        }
        (Step::Remove, _) => {
            let params = DeleteParams::default()
                .grace_period(0)
                .preconditions(Preconditions {
                    uid: pod.uid(),
                    resource_version: None,
                });
            api.delete(&pod.name_any(), &params).await?;
        }
    }
    Ok(Action::await_change())
}
