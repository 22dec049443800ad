//! Reading a snapshot. It comes from the API server, not a cache, so it shows our own last writes.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{
    api::{
        core::v1::{Namespace, Pod, Service},
        scheduling::v1::PriorityClass,
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams},
    core::GroupVersionKind,
};
use sluice_workloads::keys;

use crate::{
    Config,
    decide::{Snapshot, is_ours},
    gang::Gang,
    job::{Job, LONGEST_NAME},
    kinds::Kind,
    ledger::Ledger,
    render::job_selector,
    status::Status,
};

/// Of queues above a queue. A made-up chain may be a cycle.
const DEEPEST_QUEUE: usize = 32;

pub(crate) async fn is_installed(client: &Client, resource: &ApiResource) -> kube::Result<bool> {
    let served = if_found(client.list_api_group_resources(&resource.api_version).await)?;
    Ok(served.is_some_and(|list| list.resources.iter().any(|it| it.name == resource.plural)))
}

fn if_found<T>(answer: kube::Result<T>) -> kube::Result<Option<T>> {
    match answer {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        other => other.map(Some),
    }
}

/// Absent if the job is gone, or is another controller's.
pub(crate) async fn observe<K: Kind>(
    client: &Client,
    config: &Config,
    namespace: &str,
    name: &str,
) -> kube::Result<Option<Snapshot>> {
    let api =
        |resource| Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
    let Some(job) = if_found(api(K::resource()).get(name).await)?.filter(is_ours) else {
        return Ok(None);
    };
    let uid = job.uid();
    let is_owned = |meta: &ObjectMeta| {
        let mut owners = meta.owner_references.iter().flatten();
        owners.any(|owner| Some(&owner.uid) == uid.as_ref())
    };
    let mut seen = Snapshot {
        job,
        pods: Vec::new(),
        services: Vec::new(),
        group: None,
        gang: Gang::None,
        priorities: BTreeMap::new(),
        queue_limit: None,
        refusal: None,
        now: Timestamp::now(),
    };
    if name.len() > LONGEST_NAME {
        return Ok(Some(seen));
    }
    let labelled = ListParams::default().labels(&job_selector::<K>(name));
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    let services = Api::<Service>::namespaced(client.clone(), namespace);
    let (pods, services) =
        tokio::try_join!(pods.list(&labelled), services.list_metadata(&labelled))?;
    (seen.pods).extend(pods.into_iter().filter(|pod| is_owned(&pod.metadata)));
    (seen.services).extend(services.into_iter().map(|it| it.metadata).filter(is_owned));

    if let Some(resource) = K::gang(config).resource()
        && is_installed(client, &resource).await?
    {
        seen.gang = K::gang(config);
        seen.group = if_found(api(resource).get(name).await)?.filter(|it| is_owned(&it.metadata));
        let classes = Api::<PriorityClass>::all(client.clone());
        let classes = classes.list(&ListParams::default()).await?.into_iter();
        seen.priorities = classes.map(|it| (it.name_any(), it.value)).collect();
    }
    if Ledger::of(&seen.job).running_since.is_some() && !Status::of(&seen.job).is_finished() {
        seen.queue_limit = queue_limit::<K>(client, &seen.job).await?;
    }
    seen.now = Timestamp::now();
    Ok(Some(seen))
}

async fn queue_limit<K: Kind>(
    client: &Client,
    job: &DynamicObject,
) -> kube::Result<Option<Duration>> {
    let Some(job) = Job::<K>::read(job)
        .ok()
        .filter(|it| it.duration().is_none())
    else {
        return Ok(None);
    };
    let namespaces = Api::<Namespace>::all(client.clone());
    let namespace = namespaces.get_metadata(job.namespace).await?;
    let label = |key| namespace.labels().get(key).map(String::as_str);
    let mut schedulers = job.roles.iter().map(|it| it.pod.scheduler_name.as_deref());
    if label(keys::MANAGED) != Some("true")
        && !schedulers.any(|it| it == Some(keys::SCHEDULER_NAME))
    {
        return Ok(None);
    }
    let asked = job
        .roles
        .iter()
        .find_map(|it| Some(it.keys.queue.as_ref()?.as_str()));
    let policy = Some(&*job.spec.run_policy().scheduling_policy.queue).filter(|it| !it.is_empty());
    let name = asked.or(policy).or(label(keys::QUEUE)).unwrap_or("default");

    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("sluice.dev", "v1alpha1", "Queue"));
    let queues = Api::<DynamicObject>::all_with(client.clone(), &resource);
    let queues = if_found(queues.list(&ListParams::default()).await)?;
    let spec_of = |name: &str| {
        let queue = queues.iter().flatten().find(|it| it.name_any() == name)?;
        Some(&queue.data["spec"])
    };
    let ancestry = std::iter::successors(spec_of(name), |spec| spec_of(spec["parent"].as_str()?));
    let durations = |field: &'static str| {
        ancestry
            .clone()
            .take(DEEPEST_QUEUE)
            .filter_map(move |spec| keys::duration(spec[field].to_string().trim_matches('"')).ok())
    };
    let limits = durations("defaultDuration")
        .take(1)
        .chain(durations("maxDuration"));
    Ok(limits.min())
}
