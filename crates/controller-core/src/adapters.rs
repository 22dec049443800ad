//! All of a controller's adapters, asked as one.

use sluice_model::{NodeName, WorkloadKey, WorkloadKind};
use sluice_workloads::ObjectKind;

use crate::{
    adapter::{Adapter, AdapterWatch, Context, Declaration, Hooks, Source},
    details::Detail,
    digest::{OwnerId, Readers},
    dirty::Dirty,
    gang::Gang,
    inventory::Inventory,
    time::Now,
    view::View,
    workloads::{GroupRef, Grouping, Pod, Workloads},
};

/// An adapter's position in the list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AdapterId(usize);

#[derive(Debug)]
pub(crate) struct Adapters(Vec<Box<dyn Adapter>>);

impl Adapters {
    pub(crate) fn new(mut adapters: Vec<Box<dyn Adapter>>) -> Self {
        adapters.push(Box::new(JobsManagedElsewhere));
        Self(adapters)
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = AdapterId> + use<> {
        (0..self.0.len()).map(AdapterId)
    }

    pub(crate) fn get(&self, id: AdapterId) -> &dyn Adapter {
        &*self.0[id.0]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &dyn Adapter> {
        self.0.iter().map(Box::as_ref)
    }

    pub(crate) fn hooks(&self) -> impl Iterator<Item = &dyn Hooks> {
        self.iter().filter_map(Adapter::hooks)
    }

    /// One adapter, to be changed, with all that it may read and mark meanwhile.
    pub(crate) fn lend<'a>(
        &'a mut self,
        id: AdapterId,
        view: View<'a>,
        dirty: &'a mut Dirty,
        now: Now,
        is_reporting: bool,
    ) -> (&'a mut dyn Adapter, Context<'a>) {
        let (before, rest) = self.0.split_at_mut(id.0);
        let (own, after) = rest.split_at_mut(1);
        let others = [&*before, &*after];
        (
            &mut *own[0],
            Context {
                view,
                dirty,
                now,
                is_reporting,
                others,
            },
        )
    }

    pub(crate) fn readers(&self) -> Readers {
        let owner = |watch| match watch {
            AdapterWatch::Owner(kind) => Some::<ObjectKind>(kind),
            AdapterWatch::Plain(_) => None,
        };
        Readers {
            suspendable: self.iter().filter_map(Adapter::suspends).collect(),
            owners: self
                .iter()
                .flat_map(Adapter::watches)
                .filter_map(owner)
                .collect(),
            pods: self.iter().flat_map(Adapter::pod_readers).collect(),
            jobs: self.iter().filter_map(Adapter::job_reader).collect(),
        }
    }

    pub(crate) fn gang(&self, key: &WorkloadKey, pods: &mut Vec<&Pod>, view: View) -> Option<Gang> {
        let mut all = self.iter().take_while(|_| key.kind == WorkloadKind::Group);
        all.find_map(|adapter| adapter.gang(key, pods, view))
    }

    pub(crate) fn declaration(&self, key: &WorkloadKey, view: View) -> Option<Declaration> {
        self.iter()
            .find_map(|adapter| adapter.declaration(key, view))
    }

    /// Whether there is a Node of this name, or a machine that an adapter knows of.
    pub(crate) fn has_machine(&self, name: &NodeName, view: View) -> bool {
        view.inventory.node(name).is_some() || self.hooks().any(|it| it.has_machine(name))
    }
}

impl Grouping for (&Adapters, &Inventory) {
    fn group_of(&self, pod: &Pod, workloads: &Workloads) -> Option<GroupRef> {
        let view = View {
            inventory: self.1,
            workloads,
        };
        self.0
            .iter()
            .find_map(|adapter| adapter.group_of(pod, view))
    }

    fn is_declared(&self, key: &WorkloadKey, workloads: &Workloads) -> bool {
        self.0
            .declaration(
                key,
                View {
                    inventory: self.1,
                    workloads,
                },
            )
            .is_some()
    }
}

/// Makes a group of the pods of each Job that another controller suspends, unless an adapter has.
#[derive(Debug)]
struct JobsManagedElsewhere;

#[derive(Debug, PartialEq, Eq, Hash)]
struct PodsOfJob(OwnerId);

impl JobsManagedElsewhere {
    fn job_of<'a>(key: &WorkloadKey, view: View<'a>) -> Option<&'a OwnerId> {
        let PodsOfJob(id) = view.workloads.get(key)?.group.as_ref()?.detail.get()?;
        Some(id)
    }
}

impl Adapter for JobsManagedElsewhere {
    fn group_of(&self, pod: &Pod, view: View) -> Option<GroupRef> {
        let id = &pod.digest.owner.as_ref()?.id;
        let job = &view.workloads.job_by_id(id)?.digest;
        job.is_managed_elsewhere.then(|| GroupRef {
            id: format!("job/{}", id.uid).into(),
            name: job.name.clone(),
            detail: Detail::new(PodsOfJob(id.clone())),
        })
    }

    fn gang(&self, key: &WorkloadKey, _: &mut Vec<&Pod>, view: View) -> Option<Gang> {
        let job = view.workloads.job_by_id(Self::job_of(key, view)?);
        Some(Gang {
            minimum: job.map_or(1, |job| {
                view.workloads.minimum_of(job, job.digest.still_wanted())
            }),
            is_loose: true,
            ..Gang::default()
        })
    }

    fn source(&self, key: &WorkloadKey, view: View) -> Option<Source> {
        let id = Self::job_of(key, view)?;
        let job = view.workloads.existing_job(&id.job_key());
        Some(job.map_or(Source::Missing, |job| Source::Object(job.object(id))))
    }
}
