//! Finding all that Sluice holds, and deciding how each thing is let go.

use std::collections::{BTreeMap, HashSet};

use k8s_openapi::{
    api::{
        admissionregistration::v1::MutatingWebhookConfiguration,
        apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
        batch::v1::{CronJob, Job},
        core::v1::{Namespace, Node, Pod, PodSpec, ReplicationController},
        rbac::v1::ClusterRoleBinding,
    },
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use kube::{ResourceExt, api::ListParams};
use sluice_workloads::{
    job_ending,
    job_set::ExternalManager,
    keys::{self, GATE, Keys, RESULT, SCHEDULER_NAME, SuspendMark},
};

use super::{
    remainder::Remainder,
    step::{Action, Step},
};
use crate::cluster::{CONTROLLER, Cluster, Object, WEBHOOK_RULES};

/// The annotation of a pod that Sluice's training service made.
const TRAINING_RUN: &str = "training.sluice.dev/run";

#[derive(clap::Args)]
pub(super) struct Choices {
    /// Leave suspended the waiting Jobs that have sluice.dev/hold or sluice.dev/after
    #[arg(long)]
    keep_held: bool,
    /// One of controller.scheduler_aliases, if no other scheduler will have that name. Repeatable
    #[arg(long = "scheduler-alias", value_name = "NAME", value_parser = alias)]
    aliases: Vec<String>,
}

fn alias(name: &str) -> Result<String, &'static str> {
    match name {
        "" | "default-scheduler" => Err("work is released to that scheduler; name another"),
        _ => Ok(name.into()),
    }
}

impl Choices {
    fn names_sluice(&self, spec: Option<&PodSpec>) -> bool {
        let name = spec.and_then(|spec| spec.scheduler_name.as_ref());
        name.is_some_and(|name| name == SCHEDULER_NAME || self.aliases.contains(name))
    }
}

#[derive(Default)]
pub(super) struct Survey {
    /// In the order in which they are to be taken.
    pub(super) steps: Vec<Step>,
    pub(super) remainder: Remainder,
    /// The UIDs of owners whose next pod would name Sluice, as the last did.
    insistent: HashSet<String>,
    /// The UIDs of owners that have a pod on a node.
    started: HashSet<String>,
}

impl Survey {
    pub(super) async fn of(cluster: &Cluster, choices: &Choices) -> kube::Result<Self> {
        let mut survey = Self::default();
        survey.installation(cluster).await?;
        survey.templates(cluster, choices).await?;
        let slurm = ListParams::default().labels(keys::SLURM_POOL);
        let nodes = cluster.list::<Node>(slurm).await?;
        nodes.iter().for_each(|node| survey.unfinalize(node));
        let mut tenants = BTreeMap::from_iter(nodes.iter().map(|it| (it.name_any(), Vec::new())));

        // A pod's fate depends on its Job's template, and a Job's on its pods.
        let mut jobs = Vec::new();
        let note_job = |job: Job| {
            let names_sluice = choices.names_sluice(template(&job));
            if names_sluice {
                survey.insistent.extend(job.uid());
            }
            survey.unfinalize(&job);
            if is_open(&job) && (names_sluice || is_waiting(&job)) {
                jobs.push(job);
            }
        };
        cluster.each(ListParams::default(), note_job).await?;
        let note_pod = |pod: Pod| survey.pod(&pod, choices, &mut tenants);
        cluster.each(ListParams::default(), note_pod).await?;
        jobs.iter().for_each(|job| survey.job(job, choices));

        tenants.retain(|_, pods| !pods.is_empty());
        for node in nodes
            .iter()
            .filter(|it| !tenants.contains_key(&it.name_any()))
        {
            survey.add(Action::DeleteNode, node);
        }
        survey.remainder.on_slurm = tenants;
        survey.steps.sort_by_key(|step| step.action);
        Ok(survey)
    }

    fn add(&mut self, action: Action, object: &impl Object) {
        self.steps.push(Step::new(action, object));
    }

    async fn installation(&mut self, cluster: &Cluster) -> kube::Result<()> {
        for suffix in ["", "-slurm", "-kuscia"] {
            let name = format!("{CONTROLLER}{suffix}");
            let binding = cluster.api::<ClusterRoleBinding>().get_opt(&name).await?;
            binding.inspect(|binding| self.add(Action::Revoke, binding));
        }
        let rules = cluster.api::<MutatingWebhookConfiguration>();
        (rules.get_opt(WEBHOOK_RULES).await?).inspect(|it| self.add(Action::DeleteRules, it));
        let managed = ListParams::default().labels(&format!("{}=true", keys::MANAGED));
        let opt_out = |namespace: Namespace| self.add(Action::OptOut, &namespace);
        cluster.each(managed, opt_out).await?;
        self.remainder.home = cluster.home().await?;
        Ok(())
    }

    /// Editing a template would restart its running pods, so that is left to its user.
    async fn templates(&mut self, cluster: &Cluster, choices: &Choices) -> kube::Result<()> {
        macro_rules! look_at {
            ($kind:ty, $spec:ident => $pod:expr) => {
                let visit = |owner: $kind| {
                    let pod = owner.spec.as_ref().and_then(|$spec| $pod.spec.as_ref());
                    if choices.names_sluice(pod) {
                        self.insist(&owner);
                    }
                };
                cluster.each(ListParams::default(), visit).await?;
            };
        }
        look_at!(Deployment, spec => spec.template);
        look_at!(StatefulSet, spec => spec.template);
        look_at!(DaemonSet, spec => spec.template);
        look_at!(ReplicaSet, spec => spec.template.as_ref()?);
        look_at!(ReplicationController, spec => spec.template.as_ref()?);
        look_at!(CronJob, spec => spec.job_template.spec.as_ref()?.template);
        Ok(())
    }

    fn insist<K: Object>(&mut self, owner: &K) {
        self.insistent.extend(owner.uid());
        if controller(owner.meta()).is_none_or(|above| above.kind != "Deployment") {
            let kind = K::kind(&()).to_lowercase();
            (self.remainder.templates).push(format!("{kind} {}", path(owner)));
        }
    }

    fn unfinalize(&mut self, object: &impl Object) {
        if object
            .finalizers()
            .iter()
            .any(|it| it == RESULT || it == keys::SLURM_IN_USE)
        {
            self.add(Action::Unfinalize, object);
        }
    }

    fn pod(&mut self, pod: &Pod, choices: &Choices, tenants: &mut BTreeMap<String, Vec<String>>) {
        self.unfinalize(pod);
        let phase = pod.status.as_ref().and_then(|it| it.phase.as_deref());
        let (Some(spec), false) = (&pod.spec, matches!(phase, Some("Succeeded" | "Failed"))) else {
            return;
        };
        let owner = controller(&pod.metadata);
        if let Some(owner) = owner.filter(|_| pod.annotations().contains_key(TRAINING_RUN)) {
            let namespace = pod.namespace().unwrap_or_default();
            (self.remainder.training).insert(format!("{namespace}/{}", owner.name));
        }
        if let Some(node) = spec.node_name.as_ref().filter(|it| !it.is_empty()) {
            self.started.extend(owner.map(|owner| owner.uid.clone()));
            if let Some(tenants) = tenants.get_mut(node) {
                tenants.push(path(pod));
            }
            return;
        }
        let is_gated = (spec.scheduling_gates.iter().flatten()).any(|gate| gate.name == GATE);
        let action = match owner {
            _ if pod.metadata.deletion_timestamp.is_some() => return,
            _ if !choices.names_sluice(Some(spec)) && is_gated => Action::Ungate,
            _ if !choices.names_sluice(Some(spec)) => return,
            Some(owner) if self.insistent.contains(&owner.uid) => return,
            Some(owner) if makes_it_again(owner) => Action::DeletePod,
            _ if has_others_finalizer(pod) => return self.remainder.finalized.push(path(pod)),
            _ => Action::Replace,
        };
        if let Some(owner) = owner.filter(|_| action == Action::Replace) {
            self.remainder.foreign_owners.insert(owner.kind.clone());
        }
        if is_held(&pod.metadata) {
            self.remainder.held_pods.push(path(pod));
        }
        self.add(action, pod);
    }

    fn job(&mut self, job: &Job, choices: &Choices) {
        let inner = job
            .spec
            .as_ref()
            .and_then(|it| it.template.metadata.as_ref());
        let is_held = is_waiting(job) && (is_held(&job.metadata) || inner.is_some_and(is_held));
        let names_sluice = choices.names_sluice(template(job));
        if names_sluice && !self.may_be_replaced(job) {
            return self.remainder.bound_to_sluice.push(path(job));
        }
        // Its copy is made by the next pass, and is then suspended as if by its user.
        if is_held && choices.keep_held {
            return self.add(Action::LeaveSuspended, job);
        }
        if is_held {
            self.remainder.held_jobs.push(path(job));
        }
        match names_sluice {
            true => self.add(Action::Replace, job),
            false => self.add(Action::Resume, job),
        }
    }

    /// Whether a copy would repeat no work, and nobody else keeps the Job.
    fn may_be_replaced(&self, job: &Job) -> bool {
        let has_results = (job.status.iter()).any(|it| it.succeeded.max(it.failed) > Some(0));
        let has_started = job.uid().is_some_and(|uid| self.started.contains(&uid));
        let managed_by = job.spec.as_ref().and_then(|it| it.managed_by.as_deref());
        let is_kept =
            ExternalManager::of(&job.metadata, managed_by).is_some() || has_others_finalizer(job);
        !(has_results || has_started || is_kept)
    }
}

fn path(object: &impl Object) -> String {
    let namespace = object.namespace().unwrap_or_default();
    format!("{namespace}/{}", object.name_any())
}

fn template(job: &Job) -> Option<&PodSpec> {
    job.spec.as_ref()?.template.spec.as_ref()
}

fn is_open(job: &Job) -> bool {
    job.metadata.deletion_timestamp.is_none() && job.status.as_ref().and_then(job_ending).is_none()
}

fn is_waiting(job: &Job) -> bool {
    let is_suspended = job.spec.iter().any(|spec| spec.suspend == Some(true));
    is_suspended && SuspendMark::read(&job.metadata) == Some(SuspendMark::Queue)
}

fn is_held(meta: &ObjectMeta) -> bool {
    Keys::read(meta).is_ok_and(|keys| keys.hold == Some(true) || keys.after.is_some())
}

fn has_others_finalizer(object: &impl Object) -> bool {
    object.finalizers().iter().any(|it| it != RESULT)
}

fn controller(meta: &ObjectMeta) -> Option<&OwnerReference> {
    let mut owners = meta.owner_references.iter().flatten();
    owners.find(|owner| owner.controller == Some(true))
}

fn makes_it_again(owner: &OwnerReference) -> bool {
    matches!(
        (owner.api_version.as_str(), owner.kind.as_str()),
        ("batch/v1", "Job")
            | ("apps/v1", "ReplicaSet" | "StatefulSet" | "DaemonSet")
            | ("v1", "ReplicationController")
    )
}
