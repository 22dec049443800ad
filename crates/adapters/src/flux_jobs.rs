//! FluxJobs: one for each job, written late and seldom.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;
use serde_json::json;
use sluice_controller_core::{
    Adapter, AdapterWatch, Agenda, Change, Context, Instant, Named, Object, OwnerId, Pace, Slots,
    Source, Update,
    request::{Call, StatusWrite},
    tables::Map,
};
use sluice_model::{Reason, ReasonCode, SubmitStatus, WorkloadKey};
use sluice_workloads::{
    ObjectKind, ObjectRef,
    flux_job::{self, Outline, Spec},
    keys::SCHEDULER_NAME,
    pod_group::Dialect,
    text,
};

const KIND: ObjectKind = ObjectKind::new(flux_job::API_VERSION, flux_job::KIND, "fluxjobs");
/// Lets the steps of a job that starts at once share one write.
const DELAY: Duration = Duration::from_secs(1);
/// Each write that does not show doubles the pause before the next, this many times.
const MOST_DOUBLINGS: u32 = 8;

#[derive(Clone, Debug, PartialEq)]
struct FluxJobDigest {
    uid: Arc<str>,
    /// The UID of its owner, or empty if it was orphaned. Absent if it was written by hand.
    mirror_of: Option<Arc<str>>,
    outline: Outline,
    status: Option<SubmitStatus>,
}

#[derive(Debug, Default)]
pub(crate) struct FluxJobs {
    served: bool,
    present: Map<Named, FluxJobDigest>,
    /// The workload that each name stands for, since a new one may share it with one that is over.
    sources: Map<Named, WorkloadKey>,
    /// With how many writes in a row have not shown.
    names: Map<WorkloadKey, (Named, u32)>,
    /// Workloads whose FluxJob may be out of date.
    dirty: Agenda<WorkloadKey>,
    /// FluxJobs that were written by hand, and may have yet to be refused.
    handmade: Agenda<Named>,
}

fn digest(object: &Object) -> FluxJobDigest {
    let spec = Spec::deserialize(&object.data["spec"]).unwrap_or_default();
    let name = text::<&str>(&object.metadata.name);
    let (_, kind) = name.rsplit_once('-').unwrap_or_default();
    // A copy of a mirror has its label and owner, but not its name.
    let label = object
        .metadata
        .labels
        .iter()
        .find_map(|it| it.get(flux_job::MANAGED_BY));
    let is_mirror =
        label.is_some_and(|it| it == SCHEDULER_NAME) && name == flux_job::name(&spec.name, kind);
    let owner = object.metadata.owner_references.iter().flatten().next();
    let status = object.data["status"]["submitStatus"].as_str();
    FluxJobDigest {
        uid: text(&object.metadata.uid),
        mirror_of: is_mirror.then(|| owner.map_or("", |owner| &owner.uid).into()),
        outline: spec.outline(),
        status: status.and_then(SubmitStatus::parse),
    }
}

/// The last part of a workload's FluxJob's name, and the object that it goes with, if that still exists.
fn owner_of(key: &WorkloadKey, context: &Context) -> Option<(String, ObjectRef)> {
    let workloads = context.view.workloads;
    let owner = match (OwnerId::of_job(key), context.source(key)) {
        (Some(id), _) => workloads.existing_job(key)?.object(&id),
        (_, Some(Source::Object(object))) => object,
        (_, Some(Source::Missing)) => return None,
        (None, None) => {
            let pods = workloads.members(key).map(|pod| &pod.digest);
            let oldest = pods.min_by_key(|pod| (pod.created_at, &pod.id.name))?;
            return Some((key.kind.as_str().to_lowercase(), ObjectRef::pod(&oldest.id)));
        }
    };
    let is_pod_group = Dialect::ALL.iter().any(|it| it.object_kind() == owner.kind);
    let kind = if is_pod_group {
        "PodGroup"
    } else {
        owner.kind.kind
    };
    Some((kind.to_lowercase(), owner))
}

fn manifest(name: &str, owner: &ObjectRef, spec: &Spec) -> serde_json::Value {
    let owner = json!({
        "apiVersion": owner.kind.api_version, "kind": owner.kind.kind, "name": owner.name, "uid": owner.uid,
    });
    let labels = json!({flux_job::MANAGED_BY: SCHEDULER_NAME});
    json!({
        "apiVersion": flux_job::API_VERSION, "kind": flux_job::KIND,
        "metadata": {"name": name, "labels": labels, "ownerReferences": [owner]},
        "spec": spec,
    })
}

impl FluxJobs {
    fn mark_dirty(&mut self, key: &WorkloadKey, context: &Context) {
        if self.served && context.is_reporting {
            self.dirty
                .add(&key.namespace, key, context.now.instant + DELAY);
        }
    }

    /// The refusal of a FluxJob that was written by hand, if it is still due.
    fn refuse(&self, id: &Named, context: &Context) -> Option<StatusWrite> {
        let is_untold =
            |it: &&FluxJobDigest| it.mirror_of.is_none() && it.status != Some(SubmitStatus::Error);
        // Elsewhere it may be fluxqueue's own.
        let is_managed = context.view.inventory.is_managed(&id.0);
        let uid = self
            .present
            .get(id)
            .filter(|it| is_managed && is_untold(it))?
            .uid
            .clone();
        let patch = json!({"metadata": {"uid": uid}, "status": {"submitStatus": SubmitStatus::Error.as_str()}});
        let object = ObjectRef {
            kind: KIND,
            name: id.1.as_str().into(),
            uid,
        };
        let why = "a FluxJob written by hand runs nothing: \
                   create the Pod or Job, and Sluice writes its FluxJob";
        let reason = Reason::new(ReasonCode::Unsupported, why);
        let status = Call::MergeAnyStatus(KIND, object.name.clone(), patch);
        Some(StatusWrite::new(&id.0, status).then(Call::Event {
            object,
            reason,
            at: context.now.wall,
        }))
    }

    /// What would put a workload's FluxJob right, if anything is wrong with it.
    fn correction(&mut self, key: &WorkloadKey, context: &Context) -> Option<Call> {
        let workloads = context.view.workloads;
        let workload = workloads.get(key).filter(|_| self.served)?;
        let heard = &workload.heard;
        let state = heard.progress.as_ref().map(|it| it.state).or(heard.ended)?;
        let (kind, owner) = owner_of(key, context)?;
        let id = (key.namespace.clone(), flux_job::name(&workload.name, &kind));
        let age = |key| workloads.get(key).map(|it| it.created_at);
        let rival = self.sources.get(&id).filter(|it| *it != key);
        if rival.is_some_and(|it| state.is_finished() || age(it) > age(key)) {
            return None;
        }

        self.sources.insert(id.clone(), key.clone());
        self.names.entry(key.clone()).or_insert((id.clone(), 0));
        let present = self.present.get(&id);
        if present.is_some_and(|it| it.mirror_of.is_none()) {
            return None;
        }
        let present = present.filter(|it| it.mirror_of.as_ref() == Some(&owner.uid));
        let is_wrong = |spec: &Spec| {
            let outline = spec.outline();
            // An earlier controller saw the job before some of its pods ended.
            let knew_more = |it: Outline| !state.is_waiting() && it.is_larger_than(outline);
            present.is_none_or(|it| it.outline != outline && !knew_more(it.outline))
        };
        let spec = heard.asked.as_ref();
        let spec = spec.map(|asked| Spec::new(&workload.name, &kind, asked, &heard.nodes));
        let (spec, status) = (spec.filter(is_wrong), state.submit_status());

        let is_stale = present.is_some_and(|it| it.status != Some(status));
        let (name, status) = (Arc::from(id.1), json!({"submitStatus": status.as_str()}));
        match spec {
            Some(spec) => Some(Call::Apply {
                kind: KIND,
                object: manifest(&name, &owner, &spec),
                name,
                status,
            }),
            None => is_stale.then(|| Call::MergeAnyStatus(KIND, name, json!({"status": status}))),
        }
    }
}

impl Adapter for FluxJobs {
    fn watches(&self) -> Vec<AdapterWatch> {
        vec![AdapterWatch::Plain(KIND)]
    }

    fn observe(
        &mut self,
        _: ObjectKind,
        change: Change<Named, Box<Object>>,
        context: &mut Context,
    ) {
        let change = change.read(|id| id, |object| Some(digest(&object)));
        let Some((id, [_, after])) = change.apply(&mut self.present) else {
            return;
        };
        if context.is_reporting && after.is_some_and(|it| it.mirror_of.is_none()) {
            self.handmade.add(&id.0, &id, context.now.instant);
        }
        if let Some(key) = self.sources.get(&id).cloned() {
            self.mark_dirty(&key, context);
        }
    }

    fn update(&mut self, update: &Update, context: &mut Context) {
        match update {
            Update::Described(key) | Update::Progress(key) => self.mark_dirty(key, context),
            Update::Dropped(key) => {
                if let Some((id, _)) = self.names.remove(key)
                    && self.sources.get(&id) == Some(key)
                {
                    self.sources.remove(&id);
                }
            }
            Update::Served(KIND, served) => {
                self.served = *served;
                for (key, _) in context.view.workloads.iter() {
                    self.mark_dirty(key, context);
                }
            }
            Update::StreamOpened => {
                for (id, _) in self.present.iter().filter(|(_, it)| it.mirror_of.is_none()) {
                    self.handmade.add(&id.0, id, context.now.instant);
                }
            }
            _ => {}
        }
    }

    fn pace(&self) -> Pace {
        Pace::InLulls
    }

    fn next_write_due(&self) -> Option<Instant> {
        self.handmade
            .due()
            .into_iter()
            .chain(self.dirty.due())
            .min()
    }

    /// A FluxJob comes up again until the watch shows it.
    fn next_write(&mut self, slots: &Slots, context: &mut Context) -> Option<StatusWrite> {
        let now = context.now.instant;
        while let Some(id) = self.handmade.next(now, |it| slots.admit(it)) {
            if let Some(write) = self.refuse(&id, context) {
                self.handmade.add(&id.0, &id, now + 10 * DELAY);
                return Some(write);
            }
        }
        loop {
            let key = self.dirty.next(now, |it| slots.admit(it))?;
            let call = self.correction(&key, context);
            let Some((_, tries)) = self.names.get_mut(&key) else {
                continue;
            };
            if let Some(call) = call {
                self.dirty
                    .add(&key.namespace, &key, now + DELAY * (1 << *tries));
                *tries = MOST_DOUBLINGS.min(*tries + 1);
                return Some(StatusWrite::new(&key.namespace, call));
            }
            *tries = 0;
        }
    }
}
