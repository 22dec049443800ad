//! Queues and PriorityClasses. Both are cluster-wide, so their names begin with the namespace's.

use serde_json::{Value, json};

use super::{Output, Scope};

impl Scope {
    pub(crate) fn queue_name(&self, short: &str) -> String {
        format!("{}-{short}", self.namespace)
    }

    pub(crate) fn apply_queue(&self, short: &str, spec: &Value) -> Output {
        let manifest = json!({
            "apiVersion": "sluice.dev/v1alpha1", "kind": "Queue",
            "metadata": { "name": self.queue_name(short) }, "spec": spec,
        });
        self.apply(&manifest.to_string())
    }

    /// Creates or replaces a Queue, and returns its full name once Sluice has seen it.
    pub(crate) async fn queue(&self, short: &str, spec: Value) -> String {
        self.apply_queue(short, &spec).ok();
        let name = self.queue_name(short);
        let seen = |it: &Value| it["status"]["observedGeneration"] == it["metadata"]["generation"];
        self.until_queue(&name, "to be seen", seen).await;
        name
    }

    /// Waits until a Queue resource passes a test, and returns it.
    pub(crate) async fn until_queue(
        &self,
        name: &str,
        what: &str,
        test: impl Fn(&Value) -> bool,
    ) -> Value {
        let queues = kube::core::Request::new("/apis/sluice.dev/v1alpha1/queues");
        self.eventually(&format!("the queue {name} {what}"), async || {
            let request = queues.get(name, &Default::default()).ok()?;
            self.client.request(request).await.ok().filter(&test)
        })
        .await
    }

    /// Creates a PriorityClass, and returns the patch of a pod's spec that uses it.
    pub(crate) fn priority_class(&self, short: &str, value: i32, more: Value) -> Value {
        let name = format!("{}-{short}", self.namespace);
        let mut class = json!({
            "apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass",
            "metadata": { "name": name }, "value": value,
        });
        json_patch::merge(&mut class, &more);
        self.apply(&class.to_string()).ok();
        json!({ "priorityClassName": name })
    }
}
