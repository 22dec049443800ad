//! One test's namespace and nodes.

use std::{
    io::{Seek, Write},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        batch::v1::Job,
        core::v1::{Event, Namespace, Node, Pod, ServiceAccount},
    },
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams},
};
use serde_json::{Value, json};
use sqlx::PgPool;
use tokio::time::{Instant, sleep, timeout};

use super::{Answer, Launch, Output, PAUSE, Stack, poll};

/// The node label whose value is the namespace that may use the node.
pub(super) const FENCE: &str = "test";

/// How many jobs, and how many objects, a failed test lists.
const MOST_SHOWN: usize = 80;

pub(crate) struct Scope {
    pub(crate) namespace: String,
    pub(crate) client: Client,
    pub(crate) database: PgPool,
    pub(crate) stack: Arc<Stack>,
    /// Whether its pods may land only on its own nodes.
    pub(super) fenced: bool,
}

impl Scope {
    pub(crate) async fn shared() -> Self {
        Self::on(Stack::shared()).await
    }

    /// In a stack of its own, whose processes may be killed.
    pub(crate) async fn private() -> Self {
        Self::on(Launch::private().await.start()).await
    }

    /// A new managed namespace. The API server adds its node selector to every pod, so manifests run unchanged.
    pub(crate) async fn on(stack: Arc<Stack>) -> Self {
        Self::create(stack, &new_name(), true, true).await
    }

    /// A namespace that is not managed, fenced to its own nodes.
    pub(crate) async fn unmanaged(stack: Arc<Stack>) -> Self {
        Self::create(stack, &new_name(), false, true).await
    }

    /// A managed namespace, new or not, whose pods choose their nodes for themselves.
    pub(crate) async fn named(stack: Arc<Stack>, namespace: &str) -> Self {
        Self::create(stack, namespace, true, false).await
    }

    async fn create(stack: Arc<Stack>, name: &str, managed: bool, fenced: bool) -> Self {
        let mut metadata = json!({ "name": name });
        if managed {
            metadata["labels"] = json!({ "sluice.dev/managed": "true" });
        }
        if fenced {
            let selector = format!("{FENCE}={name}");
            metadata["annotations"] =
                json!({ "scheduler.alpha.kubernetes.io/node-selector": selector });
        }
        let scope = Self {
            namespace: name.into(),
            client: stack.client().await,
            database: stack.database(),
            stack,
            fenced,
        };
        let params = PostParams::default();
        let namespace = serde_json::from_value(json!({ "metadata": metadata })).unwrap();
        let namespaces = Api::<Namespace>::all(scope.client.clone());
        unless_present(namespaces.create(&params, &namespace).await);
        let account = serde_json::from_value(json!({ "metadata": { "name": "default" } })).unwrap();
        unless_present(
            scope
                .api::<ServiceAccount>()
                .create(&params, &account)
                .await,
        );
        scope
    }

    /// Any namespaced kind, in this namespace.
    pub(crate) fn api<K>(&self) -> Api<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub(crate) fn pods(&self) -> Api<Pod> {
        self.api()
    }

    pub(crate) fn jobs(&self) -> Api<Job> {
        self.api()
    }

    pub(crate) fn nodes(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }

    /// The cluster-wide name of one of this test's nodes.
    pub(crate) fn node_name(&self, short: &str) -> String {
        format!("{}-{short}", self.namespace)
    }

    /// Labels the namespace as managed. The API server may take a moment to act on that.
    pub(crate) fn opt_in(&self) {
        let label = [
            "label",
            "namespace",
            &self.namespace,
            "sluice.dev/managed=true",
        ];
        self.kubectl(&label).ok();
    }

    pub(crate) fn kubectl(&self, args: &[&str]) -> Output {
        Output::of(
            self.stack
                .command("kubectl")
                .args(["-n", &self.namespace])
                .args(args),
        )
    }

    /// `kubectl apply` of YAML or JSON.
    pub(crate) fn apply(&self, manifests: &str) -> Output {
        let mut input = tempfile::tempfile().unwrap();
        input.write_all(manifests.as_bytes()).unwrap();
        input.rewind().unwrap();
        let mut kubectl = self.stack.command("kubectl");
        Output::of(
            kubectl
                .args(["-n", &self.namespace, "apply", "-f", "-"])
                .stdin(input),
        )
    }

    /// The CLI, with no namespace added.
    pub(crate) fn sluice(&self, args: &[&str]) -> Output {
        Output::of(self.stack.command("sluice").args(args))
    }

    /// Asks until the answer is `true` or `Some`. A timeout shows the namespace and the logs.
    pub(crate) async fn eventually<A: Answer>(
        &self,
        what: &str,
        probe: impl AsyncFnMut() -> A,
    ) -> A::Value {
        match poll(probe).await {
            Some(value) => value,
            None => panic!("timed out waiting for {what}\n{}", self.describe().await),
        }
    }

    /// Checks that something stays true for a while.
    pub(crate) async fn throughout(
        &self,
        seconds: f64,
        what: &str,
        mut probe: impl AsyncFnMut() -> bool,
    ) {
        let end = Instant::now() + Duration::from_secs_f64(seconds);
        while Instant::now() < end {
            if !probe().await {
                panic!(
                    "it stopped being true that {what}\n{}",
                    self.describe().await
                );
            }
            sleep(PAUSE).await;
        }
    }

    /// The namespace's jobs and pods, and the end of each service's log.
    pub(crate) async fn describe(&self) -> String {
        let mut text = format!("--- jobs of {}\n", self.namespace);
        let rows = timeout(Duration::from_secs(5), self.rows()).await;
        for row in rows.unwrap_or_default().into_iter().take(MOST_SHOWN) {
            let reason = row.reason.unwrap_or_default();
            text += &format!(
                "{} {} {} attempt {} {reason}\n",
                row.kind, row.name, row.state, row.attempt
            );
        }
        let listing = self.kubectl(&["get", "jobs,pods", "-o", "wide", "--request-timeout=5s"]);
        format!(
            "{text}--- kubectl\n{}\n{}{}",
            Vec::from_iter(listing.stdout.lines().take(MOST_SHOWN)).join("\n"),
            listing.stderr,
            self.stack.log_tails()
        )
    }

    /// The pods whose names begin with `prefix`, by name.
    pub(crate) async fn pods_named(&self, prefix: &str) -> Vec<Pod> {
        let pods = self.pods().list(&ListParams::default()).await.unwrap();
        pods.into_iter()
            .filter(|pod| pod.name_any().starts_with(prefix))
            .collect()
    }

    /// Waits until a pod is bound, and returns its node.
    pub(crate) async fn until_bound(&self, pod: &str) -> String {
        self.eventually(&format!("the pod {pod} to be bound"), async || {
            node_of(&self.pods().get(pod).await.ok()?).map(str::to_owned)
        })
        .await
    }

    /// Waits until exactly `count` pods with the prefix are in `phase`, and not being deleted.
    pub(crate) async fn until_pods(&self, prefix: &str, count: usize, phase: &str) -> Vec<Pod> {
        self.eventually(
            &format!("{count} pods {prefix}* to be {phase}"),
            async || {
                let mut pods = self.pods_named(prefix).await;
                pods.retain(|pod| {
                    phase_of(pod) == phase && pod.metadata.deletion_timestamp.is_none()
                });
                (pods.len() == count).then_some(pods)
            },
        )
        .await
    }

    /// Waits for an event about the named object whose message contains `text`.
    pub(crate) async fn until_event(&self, object: &str, text: &str) -> Event {
        let about = ListParams::default().fields(&format!("involvedObject.name={object}"));
        self.eventually(
            &format!("an event on {object} that says {text:?}"),
            async || {
                let events = self.api::<Event>().list(&about).await.ok()?;
                let says = |event: &Event| event.message.as_ref().is_some_and(|m| m.contains(text));
                events.into_iter().find(says)
            },
        )
        .await
    }

    /// Ends a pod as its kubelet would, on any kind of node.
    pub(crate) async fn finish(&self, pod: &str, exit_code: u8) {
        let spec = self.pods().get(pod).await.unwrap().spec.unwrap();
        let statuses = spec.containers.iter().map(|container| {
            json!({
                "name": container.name, "image": container.image, "imageID": "", "ready": false,
                "restartCount": 0, "state": { "terminated": { "exitCode": exit_code } },
            })
        });
        let patch = Patch::Merge(json!({ "status": {
            "phase": if exit_code == 0 { "Succeeded" } else { "Failed" },
            "containerStatuses": statuses.collect::<Vec<_>>(),
        } }));
        self.pods()
            .patch_status(pod, &PatchParams::default(), &patch)
            .await
            .unwrap();
    }

    pub(crate) async fn delete_pod(&self, name: &str) {
        self.pods()
            .delete(name, &DeleteParams::default())
            .await
            .unwrap();
    }

    /// Deletes a Job and its pods, as kubectl does.
    pub(crate) async fn delete_job(&self, name: &str) {
        self.jobs()
            .delete(name, &DeleteParams::background())
            .await
            .unwrap();
    }

    /// A JSON merge patch.
    pub(crate) async fn patch_pod(&self, name: &str, patch: Value) -> Pod {
        self.pods()
            .patch(name, &PatchParams::default(), &Patch::Merge(patch))
            .await
            .unwrap()
    }

    pub(crate) async fn patch_job(&self, name: &str, patch: Value) -> Job {
        self.jobs()
            .patch(name, &PatchParams::default(), &Patch::Merge(patch))
            .await
            .unwrap()
    }

    /// Takes the node's full name, as a pod has it.
    pub(crate) async fn patch_node(&self, name: &str, patch: Value) -> Node {
        self.nodes()
            .patch(name, &PatchParams::default(), &Patch::Merge(patch))
            .await
            .unwrap()
    }

    /// Takes the node's full name. The simulated kubelet does nothing on a node that is not Ready.
    pub(crate) async fn set_ready(&self, name: &str, ready: bool) {
        let condition = json!({ "type": "Ready", "status": if ready { "True" } else { "False" } });
        let patch = Patch::Merge(json!({ "status": { "conditions": [condition] } }));
        self.nodes()
            .patch_status(name, &PatchParams::default(), &patch)
            .await
            .unwrap();
    }
}

pub(crate) fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub(crate) fn phase_of(pod: &Pod) -> &str {
    pod.status
        .as_ref()
        .and_then(|status| status.phase.as_deref())
        .unwrap_or("Pending")
}

fn new_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(1);
    format!("t{}", COUNT.fetch_add(1, Ordering::Relaxed))
}

fn unless_present<K>(created: kube::Result<K>) {
    match created {
        Err(kube::Error::Api(status)) if status.is_already_exists() => {}
        other => drop(other.unwrap()),
    }
}
