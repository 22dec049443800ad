//! Watching, reading and writing Kuscia's resources, which may not be installed.

use std::{collections::BTreeMap, fmt::Debug, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, DynamicObject, Patch, PatchParams, PostParams},
    core::{GroupVersionKind, PartialObjectMeta},
    runtime::watcher::{self, Event, watcher},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use sluice_workloads::pod_group::kuscia::{API_VERSION, PARTNER, ROLE};
use tokio::{sync::watch, task::JoinSet};

use super::{
    group::{Group, Groups, Member},
    objects::{Id, Partners, Pod, Pods, Task, Tasks},
    write::Write,
};

/// How long to wait before watching again something that is absent or unreadable.
const PAUSE: Duration = Duration::from_secs(2);
const READS_AT_ONCE: usize = 4;

fn resource(api_version: &str, kind: &str) -> ApiResource {
    let (group, version) = api_version.split_once('/').unwrap_or_default();
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

/// Absent while its kind is not being watched.
type Listing<T> = Option<Arc<T>>;

#[derive(Clone, Default)]
pub(super) struct Watched {
    pub(super) groups: Listing<Groups>,
    pub(super) tasks: Listing<Tasks>,
    pub(super) partners: Listing<Partners>,
}

pub(super) struct Kuscia {
    pub(super) client: Client,
    pub(super) leads: watch::Receiver<bool>,
}

/// Whether somebody else wrote first, so that the next look will decide afresh.
pub(super) fn is_overtaken(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 409)
}

impl Kuscia {
    fn groups(&self) -> Api<DynamicObject> {
        Api::all_with(
            self.client.clone(),
            &resource(API_VERSION, "TaskResourceGroup"),
        )
    }

    fn tasks_in(&self, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(
            self.client.clone(),
            namespace,
            &resource(API_VERSION, "TaskResource"),
        )
    }

    fn pods_in(&self, namespace: &str) -> Api<core::Pod> {
        Api::namespaced(self.client.clone(), namespace)
    }

    pub(super) fn watch(&self) -> (JoinSet<()>, watch::Receiver<Watched>) {
        let (all, watched) = watch::channel(Watched::default());
        let (mut watches, everything) = (JoinSet::new(), watcher::Config::default);
        watches.spawn(follow(
            (self.groups(), everything()),
            |group| (group.name_any(), Arc::new(Group::of(group))),
            all.clone(),
            |all| &mut all.groups,
        ));
        watches.spawn(follow(
            (
                Api::all_with(self.client.clone(), &resource(API_VERSION, "TaskResource")),
                everything(),
            ),
            |task| {
                let task = Task::of(task);
                (task.id.clone(), Arc::new(task))
            },
            all.clone(),
            |all| &mut all.tasks,
        ));
        let namespaces = Api::<PartialObjectMeta<core::Namespace>>::all(self.client.clone());
        watches.spawn(follow(
            (
                namespaces,
                everything().labels(&format!("{ROLE}={PARTNER}")),
            ),
            |namespace| (namespace.name_any(), ()),
            all,
            |all| &mut all.partners,
        ));
        (watches, watched)
    }

    pub(super) async fn is_current(&self, group: &Group) -> kube::Result<bool> {
        let current = self.groups().get_metadata_opt(&group.name).await?;
        Ok(current.and_then(|it| it.metadata.resource_version).as_ref() == Some(&group.version))
    }

    pub(super) async fn tasks(&self, members: &[Member<'_>]) -> kube::Result<Tasks> {
        let ids = members.iter().map(|it| it.id.clone()).collect();
        read(ids, |it| self.tasks_in(it), |it| Arc::new(Task::of(it))).await
    }

    pub(super) async fn pods(&self, members: &[Member<'_>]) -> kube::Result<Pods> {
        let ids = members.iter().flat_map(Member::pods).collect();
        read(ids, |it| self.pods_in(it), Pod::of).await
    }

    pub(super) async fn set_task_status(&self, task: &Task, status: &Value) -> kube::Result<()> {
        self.until_leading().await;
        let patch = Patch::Merge(guarded(&task.version, "status", status));
        let (api, params) = (self.tasks_in(&task.id.0), PatchParams::default());
        api.patch(&task.id.1, &params, &patch).await.map(drop)
    }

    pub(super) async fn write(&self, group: &Group, write: &Write) -> kube::Result<()> {
        self.until_leading().await;
        let params = PatchParams::default();
        match write {
            Write::Name(spec) => {
                let remote = Some(&spec.out_of_controlled_parties).filter(|it| !it.is_empty());
                let parties = json!({"parties": spec.parties, "outOfControlledParties": remote});
                let patch = Patch::Merge(guarded(&group.version, "spec", &parties));
                self.groups().patch(&group.name, &params, &patch).await?;
            }
            Write::Status(status) => {
                let patch = Patch::Merge(guarded(&group.version, "status", &json!(status)));
                self.groups()
                    .patch_status(&group.name, &params, &patch)
                    .await?;
            }
            Write::Create((namespace, _), manifest) => {
                let task = serde_json::from_value(manifest.clone());
                let task = task.map_err(kube::Error::SerdeError)?;
                self.tasks_in(namespace)
                    .create(&PostParams::default(), &task)
                    .await?;
            }
            Write::Move(task, status) => self.set_task_status(task, status).await?,
            Write::Link((namespace, name), patch) => {
                let patch = Patch::Merge(patch);
                self.pods_in(namespace)
                    .patch_metadata(name, &params, &patch)
                    .await?;
            }
        }
        Ok(())
    }

    /// The caller's timeout drops a write that was decided before the lead was lost.
    async fn until_leading(&self) {
        if self.leads.clone().wait_for(|leads| *leads).await.is_err() {
            std::future::pending().await
        }
    }
}

fn guarded(version: &str, field: &str, value: &Value) -> Value {
    json!({"metadata": {"resourceVersion": version}, field: value})
}

/// Those that exist.
async fn read<K: Clone + DeserializeOwned + Debug, T>(
    ids: Vec<Id>,
    api: impl Fn(&str) -> Api<K>,
    digest: fn(&K) -> T,
) -> kube::Result<BTreeMap<Id, T>> {
    let reads = stream::iter(ids).map(|id: Id| {
        let api = api(&id.0);
        async move {
            let found = api.get_opt(&id.1).await?;
            Ok::<_, kube::Error>(found.map(|it| (id, digest(&it))))
        }
    });
    let found: Vec<_> = reads.buffered(READS_AT_ONCE).try_collect().await?;
    Ok(found.into_iter().flatten().collect())
}

/// Keeps one field of `all` up to date, for ever.
async fn follow<K, I: Clone + Ord, T: Clone>(
    (api, config): (Api<K>, watcher::Config),
    digest: fn(&K) -> (I, T),
    all: watch::Sender<Watched>,
    field: fn(&mut Watched) -> &mut Listing<BTreeMap<I, T>>,
) where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    loop {
        let (mut events, mut listed) = (
            watcher(api.clone(), config.clone()).boxed(),
            BTreeMap::new(),
        );
        // The index watches TaskResources too, and warns if they cannot be read.
        while let Some(Ok(event)) = events.next().await {
            all.send_modify(|all| match (event, field(all)) {
                (Event::Init, _) => listed.clear(),
                (Event::InitApply(object), _) => listed.extend([digest(&object)]),
                (Event::InitDone, known) => *known = Some(std::mem::take(&mut listed).into()),
                (Event::Apply(object), Some(known)) => {
                    Arc::make_mut(known).extend([digest(&object)])
                }
                (Event::Delete(object), Some(known)) => {
                    drop(Arc::make_mut(known).remove(&digest(&object).0))
                }
                (Event::Apply(_) | Event::Delete(_), None) => {}
            });
        }
        all.send_modify(|all| *field(all) = None);
        tokio::time::sleep(PAUSE).await;
    }
}
