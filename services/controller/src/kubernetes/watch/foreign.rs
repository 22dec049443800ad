//! Watches of other projects' resources, any of which may be absent or unreadable.

use std::{
    hash::Hash,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt};
use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject},
    core::PartialObjectMeta,
    runtime::watcher::{self, Event, watcher},
};
use serde::Deserialize;
use sluice_model::SubmitStatus;
use sluice_workloads::{
    flux_job,
    job_set::{self, JobSet},
    keys::SCHEDULER_NAME,
    pod_group::{Dialect, kuscia},
};
use tokio::time::{sleep, timeout};
use tracing::Instrument;

use super::{Census, INSTALL_PAUSE, Round, Sighting, Watches, is_not_served, named};
use crate::{
    digest::{Digester, OwnerDigest, OwnerId, created_at, text},
    index::{Change, FluxJobDigest, Observation, PodGroupDigest, pod_group_key},
    kubernetes::resource,
};

/// How long a listing that has gone silent may hold up the snapshot.
const LISTING_PATIENCE: Duration = Duration::from_secs(10);

impl Watches {
    pub(super) fn add_foreign(&mut self, digester: &Digester) {
        for dialect in Dialect::ALL {
            let digester = digester.clone();
            self.add_optional(
                resource(dialect.api_version(), dialect.kind()),
                Observation::PodGroup,
                move |meta| pod_group_key(dialect, text(&meta.namespace), text(&meta.name)),
                move |group| pod_group(&digester, dialect, group).into(),
                |_| None,
            );
        }
        self.add_optional(
            resource(job_set::API_VERSION, "JobSet"),
            Observation::JobSet,
            OwnerId::of,
            |DynamicObject { metadata, data, .. }| {
                let set = JobSet::read(metadata, &data["spec"]);
                (OwnerDigest::of(metadata), Arc::new(set))
            },
            |_| None,
        );
        if digester.config.flux_jobs {
            self.add_optional(
                resource(flux_job::API_VERSION, flux_job::KIND),
                Observation::FluxJob,
                named,
                flux_job,
                |served| Some(Observation::FluxJobsServed(served)),
            );
        }
    }

    /// One that cannot be read counts as listed, and keeps the objects that it had.
    pub(super) fn add_optional<I: Clone + Eq + Hash + Send + 'static, T: Send + 'static>(
        &mut self,
        kind: ApiResource,
        wrap: fn(Change<I, T>) -> Observation,
        identify: impl Fn(&ObjectMeta) -> I + Send + Sync + 'static,
        digest: impl Fn(&DynamicObject) -> T + Send + Sync + 'static,
        announce: fn(bool) -> Option<Observation>,
    ) {
        let (client, crd) = (
            self.client.clone(),
            format!("{}.{}", kind.plural, kind.group),
        );
        let span = tracing::info_span!("watch", kind = crd);
        let api = Api::<DynamicObject>::all_with(client.clone(), &kind);
        let open = move || watcher(api.clone(), watcher::Config::default()).boxed();
        let (sightings, mut rounds) = (self.sightings.clone(), self.round.subscribe());
        let task = async move {
            let (mut events, mut owed) = (open(), Some(Round::default()));
            let (mut census, mut is_served, mut has_complained) = (Census::default(), false, false);
            loop {
                let patience = owed.map_or(Duration::MAX, |_| LISTING_PATIENCE);
                let event = tokio::select! {
                    event = timeout(patience, events.next()) => event.ok().flatten(),
                    changed = rounds.changed() => {
                        let Ok(()) = changed else { return };
                        (events, owed) = (open(), Some(*rounds.borrow_and_update()));
                        continue;
                    }
                };
                let mut take_in = |event| census.take_in(event, &identify, &mut |it, _| digest(it));
                // Whether it is served, once a listing has come to an end one way or another.
                let (changes, served) = match event {
                    None => (Vec::new(), Some(false)),
                    Some(Ok(Event::InitDone)) => (take_in(Event::InitDone), Some(true)),
                    Some(Ok(event)) => (take_in(event), None),
                    Some(Err(error)) if is_not_served(&error) => {
                        let (later, installed) = (open(), installed(client.clone(), crd.clone()));
                        events = installed.map(|()| later).flatten_stream().boxed();
                        take_in(Event::Init);
                        (take_in(Event::InitDone), Some(false))
                    }
                    Some(Err(error)) => {
                        if !std::mem::replace(&mut has_complained, true) {
                            tracing::warn!(%error, "cannot watch; carrying on without it");
                        }
                        let later = open();
                        events = sleep(INSTALL_PAUSE)
                            .map(|()| later)
                            .flatten_stream()
                            .boxed();
                        (Vec::new(), Some(false))
                    }
                };
                has_complained &= served != Some(true);
                let listed = owed.take_if(|_| served.is_some()).map(Sighting::Listed);
                let news = served.filter(|now| std::mem::replace(&mut is_served, *now) != *now);
                let seen = changes.into_iter().map(wrap).chain(news.and_then(announce));
                for sighting in seen.map(|it| Sighting::Of(it.into())).chain(listed) {
                    if sightings.send(sighting).await.is_err() {
                        return;
                    }
                }
            }
        };
        self.tasks.spawn(task.instrument(span));
    }
}

/// Waits, with one idle watch, until a CRD exists or that cannot be told.
async fn installed(client: Client, crd: String) {
    let api = Api::<PartialObjectMeta<CustomResourceDefinition>>::all(client);
    let only = watcher::Config::default().fields(&format!("metadata.name={crd}"));
    let mut events = watcher(api, only).boxed();
    sleep(INSTALL_PAUSE / 2).await;
    while let Some(Ok(Event::Init | Event::InitDone | Event::Delete(_))) = events.next().await {}
}

fn pod_group(digester: &Digester, dialect: Dialect, group: &DynamicObject) -> PodGroupDigest {
    let (meta, spec) = (&group.metadata, dialect.read(&group.data["spec"]));
    // A creation time is rounded down to the second.
    let age =
        (sluice_runtime::now().since(created_at(meta))).saturating_sub(Duration::from_secs(1));
    let aliases = &digester.config.scheduler_aliases;
    PodGroupDigest {
        dialect,
        name: text(&meta.name),
        uid: text(&meta.uid),
        version: text(&meta.resource_version),
        created_at: created_at(meta),
        expires: (spec.expiry).and_then(|it| Instant::now().checked_add(it.saturating_sub(age))),
        asks: OwnerDigest::of(meta).asks,
        spec,
        status: group.data["status"].clone(),
        aliased: aliases.iter().any(|alias| alias == dialect.scheduler()),
        exempt: digester.is_exempt(meta),
        remote: dialect == Dialect::Kuscia && kuscia::is_partner(group.labels()),
    }
}

fn flux_job(object: &DynamicObject) -> FluxJobDigest {
    let spec = flux_job::Spec::deserialize(&object.data["spec"]).unwrap_or_default();
    let name = object.name_any();
    let (_, kind) = name.rsplit_once('-').unwrap_or_default();
    // A copy of a mirror has its label and owner, but not its name.
    let label = object.labels().get(flux_job::MANAGED_BY);
    let is_mirror =
        label.is_some_and(|it| it == SCHEDULER_NAME) && name == flux_job::name(&spec.name, kind);
    let owner = object.owner_references().first();
    let status = object.data["status"]["submitStatus"].as_str();
    FluxJobDigest {
        uid: text(&object.metadata.uid),
        mirror_of: is_mirror.then(|| owner.map_or("", |owner| &owner.uid).into()),
        outline: spec.outline(),
        status: status.and_then(SubmitStatus::parse),
    }
}
