//! What kubelets and the node lifecycle controller would do, for nodes that have neither.

mod kubelet;
mod nodes;
mod status;

use kube::{
    Api, Client,
    runtime::{Controller, controller::Action, watcher},
};

pub(crate) use nodes::{CPUS, LABEL, create as create_nodes};

/// Requests in flight at once, for nodes and again for pods.
const CONCURRENCY: u16 = 16;
const RETRY: std::time::Duration = std::time::Duration::from_millis(500);

/// Runs for ever. In a cluster that is not `private`, only simulated nodes are touched.
pub(crate) async fn run(client: Client, private: bool) {
    let watch = match private {
        true => watcher::Config::default(),
        false => watcher::Config::default().labels(&format!("{LABEL}=true")),
    };
    let node_controller = controller(Api::all(client.clone()), watch);
    let known = node_controller.store();
    tokio::join!(
        nodes::keep_usable(node_controller, client.clone()),
        kubelet::run(client, known)
    );
}

fn controller<K>(api: Api<K>, watch: watcher::Config) -> Controller<K>
where
    K: kube::Resource<DynamicType = ()> + Clone + std::fmt::Debug + Send + Sync + 'static,
    K: serde::de::DeserializeOwned,
{
    let config = kube::runtime::Config::default().concurrency(CONCURRENCY);
    Controller::new(api, watch).with_config(config)
}

fn retry<K, C>(_: std::sync::Arc<K>, _: &kube::Error, _: std::sync::Arc<C>) -> Action {
    Action::requeue(RETRY)
}
