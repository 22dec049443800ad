//! What Sluice itself refuses in a manifest, whether or not a webhook sees its namespace.

use k8s_openapi::{
    api::core::v1::PodSpec,
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta},
};
use serde_json::Value;
use sluice_model::{Labels, WorkloadKind};
use sluice_workloads::{
    ManagedPods,
    job_set::ExternalManager,
    keys::{GROUP, GROUP_SIZE, Keys, MIN_AVAILABLE},
    limits,
    pod_group::Link,
    thousandths,
};

use super::{
    guess,
    refusal::Fault,
    render::{Part, Work, is_dns_label},
};

const USE_ROLES: &str = "to start pods together, submit them as the roles of a gang";

pub(super) fn namespace(work: &Work, managed: &ManagedPods) -> Option<Fault> {
    let name = &work.namespace;
    if !is_dns_label(name) {
        let advice = "a namespace's name is up to 63 lower-case letters, digits and '-'";
        return Some(Fault::new("metadata.namespace", advice));
    }
    let meta = ObjectMeta {
        namespace: Some(name.clone()),
        ..ObjectMeta::default()
    };
    managed.is_exempt(&meta).then(|| {
        let advice = format!("Sluice runs nothing in the namespace {name}; choose another");
        Fault::new("metadata.namespace", advice)
    })
}

pub(super) fn unconverted_node_name(work: &Work) -> Fault {
    Fault::new(
        format!("{}spec.nodeName", work.pod_path()),
        "it would skip the queue in a namespace that Sluice's webhook does not see; \
         use a nodeSelector on kubernetes.io/hostname",
    )
}

/// The API server would refuse these too, but without saying which.
fn quantities(pod: &Value, path: &str) -> Vec<Fault> {
    let mut faults = Vec::new();
    for list in ["initContainers", "containers"] {
        for (index, container) in pod["spec"][list]
            .as_array()
            .into_iter()
            .flatten()
            .enumerate()
        {
            for side in ["requests", "limits"] {
                for (name, amount) in container["resources"][side]
                    .as_object()
                    .into_iter()
                    .flatten()
                {
                    let is_bad = |text: &&str| thousandths(&Quantity((*text).into())).is_none();
                    faults.extend(amount.as_str().filter(is_bad).map(|text| {
                        Fault::new(
                            format!("{path}spec.{list}[{index}].resources.{side}.{name}"),
                            format!("{text:?} is not an amount; write one as 2, 500m, 64M or 4Gi"),
                        )
                    }));
                }
            }
        }
    }
    faults
}

/// `path` leads to the object that has this metadata.
pub(super) fn excesses(meta: &ObjectMeta, spec: &PodSpec, path: &str) -> Vec<Fault> {
    let passed = limits::excesses(meta, spec);
    let fault = |it: limits::Excess| Fault::new(format!("{path}{}", it.field()), it.to_string());
    passed.map(fault).collect()
}

pub(super) fn part(work: &Work, part: &Part) -> Vec<Fault> {
    let (pod, path) = (work.pod_of(&part.written), work.pod_path());
    let meta = metadata(pod);
    let mut faults = keys(&meta, path);
    // One that cannot be read is the API server's to refuse.
    let spec = guess::typed(pod["spec"].clone()).unwrap_or_default();
    faults.extend(excesses(&meta, &spec, path));
    faults.extend(quantities(pod, path));
    let gates = pod["spec"]["schedulingGates"].as_array();
    if gates.is_some_and(|gates| !gates.is_empty()) {
        faults.push(Fault::new(
            format!("{path}spec.schedulingGates"),
            "no pod exists while a submitted job waits, so nothing could lift a gate; \
             remove it, and use sluice.dev/hold or sluice.dev/after",
        ));
    }
    if work.kind == WorkloadKind::Suspendable {
        faults.extend(job(&part.written));
    }
    faults
}

fn keys(meta: &ObjectMeta, path: &str) -> Vec<Fault> {
    let field = |place, key: &str| format!("{path}metadata.{place}[{key}]");
    let bad = Keys::read(meta).err().into_iter().flatten();
    let bad = bad.map(|bad| Fault::new(field(bad.place, &bad.key), bad.to_string()));
    let groups = Keys::written(meta).filter(|(_, key, _)| [GROUP, GROUP_SIZE].contains(key));
    let groups = groups.map(|(place, key, _)| {
        let advice = format!("a submitted job cannot have {key}; {USE_ROLES}");
        Fault::new(field(place, key), advice)
    });
    let link = Link::read(meta).map(|link| {
        let (kind, name) = (link.dialect.kind(), link.name);
        let advice = format!("a submitted job cannot join the {kind} {name:?}; {USE_ROLES}");
        Fault::new(format!("{path}metadata"), advice)
    });
    bad.chain(groups).chain(link).collect()
}

fn job(job: &Value) -> Vec<Fault> {
    let spec = &job["spec"];
    let (own, template) = (metadata(job), metadata(&spec["template"]));
    let mut faults = keys(&own, "");
    faults.extend(excesses(&own, &PodSpec::default(), ""));
    if ExternalManager::of(&ObjectMeta::default(), spec["managedBy"].as_str()).is_some() {
        let advice = "Sluice must be the one to start a submitted Job; remove managedBy";
        faults.push(Fault::new("spec.managedBy", advice));
    }
    // A Job with no labels takes its template's.
    let (labelled, path) = match own.labels.iter().all(Labels::is_empty) {
        true => (&template, "spec.template.metadata.labels"),
        false => (&own, "metadata.labels"),
    };
    if ExternalManager::of(labelled, None).is_some() {
        let advice = "Sluice must be the one to start a submitted Job; remove Kueue's queue label";
        faults.push(Fault::new(path, advice));
    }
    for field in ["parallelism", "completions"] {
        if spec[field] == 0 {
            let advice = "the Job wants no pods; ask for at least 1";
            faults.push(Fault::new(format!("spec.{field}"), advice));
        }
    }
    let minimum = |meta| Keys::read(meta).ok()?.min_available;
    let parallelism = spec["parallelism"].as_u64().unwrap_or(1);
    if let Some(minimum) = minimum(&template).or_else(|| minimum(&own))
        && (1..minimum.into()).contains(&parallelism)
    {
        let advice = format!(
            "it is {parallelism}, but {MIN_AVAILABLE} is \"{minimum}\"; raise it, or ask for fewer"
        );
        faults.push(Fault::new("spec.parallelism", advice));
    }
    faults
}

/// As the API server reads it: null is an empty string. It refuses any other type itself.
fn metadata(object: &Value) -> ObjectMeta {
    let read = |place: &str| {
        let entries = object["metadata"][place].as_object()?.iter();
        let entries = entries.filter(|(_, value)| value.is_string() || value.is_null());
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        Some(entries.map(|(k, v)| (k.clone(), text(v))).collect())
    };
    ObjectMeta {
        labels: read("labels"),
        annotations: read("annotations"),
        ..ObjectMeta::default()
    }
}
