//! Submits work as a careful user would: again and again, until it is acknowledged.

use std::time::Duration;

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use serde_json::{Value, json};
use sluice_checker::{Form, Tenant, WORK_LABEL, Work};
use sluice_proto::v1::{Submission, SubmitJobRequest};
use tokio::time::{sleep, timeout};

use super::{plan::Link, rig::Rig};
use crate::harness::{Draft, PATIENCE, Scope};

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const RETRY_PAUSE: Duration = Duration::from_millis(300);

pub(super) struct Users<'a> {
    rig: &'a Rig,
    t: &'a Scope,
    urgency: Value,
}

impl<'a> Users<'a> {
    pub(super) fn new(rig: &'a Rig, t: &'a Scope) -> Self {
        for tenant in Tenant::ALL {
            let limit = tenant.cpu_limit().map(|cpus| json!({ "cpu": cpus }));
            let spec = json!({ "limit": limit });
            t.apply_queue(&tenant.name(), &spec).ok();
        }
        let urgency = t.priority_class("urgent", 100, json!({}));
        Self { rig, t, urgency }
    }

    pub(super) async fn submit(&self, work: &Work) {
        let (t, name) = (self.t, &work.name);
        match (work.form, work.by_grpc) {
            (Form::Pod, false) => insist(|| created(self.pod(work, name).try_create())).await,
            (Form::Job, false) => insist(|| created(self.job(work).try_create())).await,
            (Form::Group, false) => {
                for index in 0..work.pods {
                    let pod = || self.pod(work, &format!("{name}-{index}"));
                    insist(|| created(pod().group(name, work.pods).try_create())).await;
                }
            }
            (Form::Pod, true) => {
                let manifest = self.pod(work, name).manifest();
                self.call(work, t.submission(manifest)).await;
            }
            (Form::Job, true) => {
                let manifest = self.job(work).manifest();
                self.call(work, t.submission(manifest)).await;
            }
            (Form::Group, true) => {
                let template = self.pod(work, name).manifest();
                let role = ("crew", work.pods.cast_signed(), template);
                self.call(work, t.gang(name, &[role])).await;
            }
        }
    }

    async fn call(&self, work: &Work, submission: Submission) {
        call(self.rig, self.t, &work.name, submission).await;
    }

    fn pod(&self, work: &Work, name: &str) -> Draft<'a, Pod> {
        let metadata = json!({ "metadata": self.metadata(work) });
        self.t.pod(name).with(metadata).pod_spec(self.spec(work))
    }

    fn job(&self, work: &Work) -> Draft<'a, Job> {
        let job = self.t.job(&work.name, work.pods);
        job.with(json!({ "metadata": self.metadata(work) }))
            .template(json!({ "metadata": { "labels": { WORK_LABEL: work.name } } }))
            .pod_spec(self.spec(work))
    }

    fn metadata(&self, work: &Work) -> Value {
        json!({
            "labels": { WORK_LABEL: work.name },
            "annotations": {
                "sluice.dev/queue": self.t.queue_name(&work.tenant.name()),
                "sluice.dev/pool": if work.on_slurm { "slurm" } else { "default" },
            },
        })
    }

    fn spec(&self, work: &Work) -> Value {
        let resources = json!({ "requests": { "cpu": work.cpus.to_string() } });
        let mut spec = json!({
            "terminationGracePeriodSeconds": 30,
            "containers": [{ "name": "main", "image": "busybox", "resources": resources }],
        });
        if work.urgent {
            json_patch::merge(&mut spec, &self.urgency);
        }
        if work.on_slurm {
            let (disk, seconds) = (self.rig.disk.path(), work.lasts.as_secs_f64());
            let script = format!(
                "echo $POD >> /disk/{}; sleep {seconds:.1}",
                self.t.namespace
            );
            let uid = json!({ "fieldRef": { "fieldPath": "metadata.uid" } });
            spec["volumes"] = json!([{ "name": "disk", "hostPath": { "path": disk } }]);
            let container = json!({
                "image": disk.join("busybox.sif"),
                "command": ["sh", "-c", script],
                "env": [{ "name": "POD", "valueFrom": uid }],
                "volumeMounts": [{ "name": "disk", "mountPath": "/disk" }],
            });
            json_patch::merge(&mut spec["containers"][0], &container);
        }
        spec
    }
}

/// `key` tells the submission from the namespace's others.
pub(super) async fn call(rig: &Rig, t: &Scope, key: &str, submission: Submission) {
    let request = SubmitJobRequest {
        submission: Some(submission),
        idempotency_key: format!("{}-{key}", t.namespace),
        ..Default::default()
    };
    insist(|| async {
        let mut api = t.queue_api_at(rig.address(Link::Queue).port());
        let answer = api.submit_job(request.clone()).await;
        answer.map(drop).map_err(|status| status.to_string())
    })
    .await;
}

pub(super) async fn created<K>(
    creation: impl Future<Output = kube::Result<K>>,
) -> Result<(), String> {
    match creation.await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
        outcome => outcome.map(drop).map_err(|error| error.to_string()),
    }
}

pub(super) async fn insist<F: Future<Output = Result<(), String>>>(call: impl Fn() -> F) {
    let began = std::time::Instant::now();
    loop {
        match timeout(CALL_TIMEOUT, call()).await {
            Ok(Ok(())) => return,
            refusal => assert!(began.elapsed() < PATIENCE, "never accepted: {refusal:?}"),
        }
        sleep(RETRY_PAUSE).await;
    }
}
