//! Replacing a pod or a Job with a copy, since its `schedulerName` cannot be edited.
//!
//! The original is deleted only once the cluster has accepted the copy in a dry run and the copy is
//! on disk. Objects stay JSON, so that fields newer than this build survive.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use backon::{ExponentialBuilder, Retryable};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, DynamicObject, PostParams},
};
use serde_json::{Value, json};
use sluice_workloads::keys::{ATTEMPT_TOKEN, GATE, PIN, SUBMITTER, SUSPENSION, SuspendMark};

use super::step::{Step, settled};
use crate::cluster::explain;

/// For the original to go, and a quota to notice that.
const PATIENCE: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(2))
    .with_max_times(35);
/// The API server writes these for a Job, from its name and UID.
const GENERATED_LABELS: [&str; 4] = [
    "controller-uid",
    "job-name",
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-name",
];

/// False if the object has changed or gone.
pub(super) async fn replace(
    api: &Api<DynamicObject>,
    step: &Step,
    save_dir: &Path,
) -> anyhow::Result<bool> {
    let original = api.get_opt(&step.name).await;
    let original = original.map_err(|error| anyhow!(explain(&error)))?;
    let is_as_surveyed =
        |it: &DynamicObject| it.uid() == step.uid && it.data["spec"]["nodeName"].is_null();
    let Some(original) = original.filter(is_as_surveyed) else {
        return Ok(false);
    };
    let copy: DynamicObject = serde_json::from_value(copy_of(&original, &step.resource.kind))?;
    let rehearsal = rehearse(api, &copy).await;
    rehearsal.context("left as it is, since its copy would not do")?;

    let uid = step.uid.as_deref().unwrap_or_default();
    let file = save_dir.join(format!("{uid}.json"));
    let saved = save(&copy, save_dir, &file);
    saved.with_context(|| format!("left as it is, since {file:?} cannot be written"))?;
    let deletion = step.delete(api, propagation(&original), original.resource_version());
    let was_deleted = match deletion.await {
        Err(kube::Error::Api(status)) if status.code < 500 => {
            fs::remove_file(&file)?;
            return settled::<()>(Err(kube::Error::Api(status)));
        }
        outcome => settled(outcome)?,
    };
    let create = async || {
        match api.create(&PostParams::default(), &copy).await {
            // A namesake with another UID is its owner's own replacement.
            Err(kube::Error::Api(status)) if status.is_already_exists() => {
                let namesake = api.get(&step.name).await?;
                ensure!(namesake.uid() != step.uid, "the original has not gone");
            }
            Err(error) => bail!(explain(&error)),
            Ok(_) => {}
        }
        Ok(())
    };
    let created = create.retry(PATIENCE).await;
    created.with_context(|| format!("deleted, but its copy in {file:?} was not created"))?;
    fs::remove_file(&file)?;
    Ok(was_deleted)
}

/// Fails while a copy is on disk that may not be in the cluster, as after Ctrl-C.
pub(super) fn none_is_left(save_dir: &Path) -> anyhow::Result<()> {
    let files = fs::read_dir(save_dir).into_iter().flatten().flatten();
    let is_copy = |name: &str| name.ends_with(".json") && name.split('-').count() == 5;
    let mut copies = files.filter(|file| is_copy(&file.file_name().to_string_lossy()));
    match copies.next() {
        None => Ok(()),
        Some(file) => bail!(
            "{save_dir:?} holds copies that may not have been created. For each, such as {:?}, run \
             `kubectl create -f FILE` and delete it",
            file.path()
        ),
    }
}

async fn rehearse(api: &Api<DynamicObject>, copy: &DynamicObject) -> anyhow::Result<()> {
    let mut trial = copy.clone();
    (trial.metadata.name, trial.metadata.generate_name) = (None, Some("sluice-copy-".into()));
    let dry_run = PostParams {
        dry_run: true,
        field_manager: None,
    };
    match api.create(&dry_run, &trial).await {
        Ok(made) => {
            let is_claimed = made.annotations().contains_key(SUBMITTER);
            ensure!(!is_claimed, "Sluice's webhook still admits it");
            Ok(())
        }
        // The original holds the room that its copy needs.
        Err(kube::Error::Api(status)) if status.message.contains("exceeded quota") => Ok(()),
        Err(error) => bail!(explain(&error)),
    }
}

/// Only its user may read it, since `env` values may be secret.
fn save(copy: &DynamicObject, dir: &Path, file: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let mut options = File::options();
    let options = options.write(true).create(true).truncate(true).mode(0o600);
    let mut file = options.open(file)?;
    file.write_all(&serde_json::to_vec_pretty(copy)?)?;
    file.sync_all()
}

/// What the original owns is kept, as a Spark driver's ConfigMap must be, unless Kubernetes made
/// some of it and will do so again for the copy.
fn propagation(original: &DynamicObject) -> DeleteParams {
    let (spec, status) = (&original.data["spec"], &original.data["status"]);
    let mut volumes = spec["volumes"].as_array().into_iter().flatten();
    let has_made_children = status["active"].as_u64() > Some(0)
        || spec["resourceClaims"].is_array()
        || volumes.any(|volume| volume["ephemeral"].is_object());
    match has_made_children {
        true => DeleteParams::background(),
        false => DeleteParams::orphan(),
    }
}

fn copy_of(original: &DynamicObject, kind: &str) -> Value {
    let meta = &original.metadata;
    let mut copy = json!({
        "apiVersion": if kind == "Job" { "batch/v1" } else { "v1" },
        "kind": kind,
        "metadata": {
            "name": meta.name,
            "namespace": meta.namespace,
            "labels": original.labels(),
            "annotations": original.annotations(),
            "ownerReferences": meta.owner_references,
        },
        "spec": original.data["spec"],
    });
    let marks = [PIN, SUBMITTER, SUSPENSION, ATTEMPT_TOKEN];
    remove(&mut copy, "/metadata/annotations", &marks);
    let pod = match kind {
        "Job" => {
            if SuspendMark::read(meta) == Some(SuspendMark::Queue) {
                remove(&mut copy, "/spec", &["suspend"]);
            }
            if copy["spec"]["manualSelector"] != true {
                remove(&mut copy, "/spec", &["selector"]);
                for labels in ["/metadata/labels", "/spec/template/metadata/labels"] {
                    remove(&mut copy, labels, &GENERATED_LABELS);
                }
            }
            "/spec/template/spec"
        }
        _ => {
            // Admission works out the first two afresh, and refuses the third.
            let fields = ["priority", "overhead", "ephemeralContainers"];
            remove(&mut copy, "/spec", &fields);
            "/spec"
        }
    };
    remove(&mut copy, pod, &["schedulerName"]);
    if let Some(Value::Array(gates)) = copy.pointer_mut(&format!("{pod}/schedulingGates")) {
        gates.retain(|gate| gate["name"] != GATE);
    }
    copy
}

fn remove(object: &mut Value, pointer: &str, fields: &[&str]) {
    if let Some(Value::Object(entries)) = object.pointer_mut(pointer) {
        entries.retain(|field, _| !fields.contains(&field.as_str()));
    }
}
