//! What the queue says of each job, and the writes that repeat it on other objects: PodGroups'
//! statuses, FluxJobs, and the condition of a waiting pod that autoscalers read.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::Value;
use sluice_model::{
    JobSpec, Namespace, NodeName, Notice, PodRef, PodUid, Progress, Reason, Report, State,
    WorkloadKey,
};
use sluice_workloads::{flux_job, pod_group::is_short_of_nodes};

use super::{Index, Named, Pod, agenda::Agenda};
use crate::{fair::Slots, notices::Object};

/// Most pods start within this, and so cost no write.
const CONDITION_DELAY: Duration = Duration::from_secs(1);

/// One write. Only a TaskResource's bears on where or when a pod runs.
#[derive(Debug)]
pub(crate) enum Mirror {
    PodGroup {
        namespace: Namespace,
        object: Object,
        status: Value,
    },
    /// Its group writes its status too, so this is only for the `version` that was seen.
    TaskResource {
        namespace: Namespace,
        object: Object,
        version: Arc<str>,
        status: Value,
    },
    /// `PodScheduled=False`, with this reason.
    Unscheduled {
        namespace: Namespace,
        pod: PodRef,
        reason: &'static str,
        why: Reason,
    },
    FluxJob {
        id: Named,
        /// With its owner. Absent if only the status is wrong.
        spec: Option<(Object, Box<flux_job::Spec>)>,
        status: &'static str,
    },
    /// One written by hand, with its UID.
    RefuseFluxJob(Named, Arc<str>),
}

impl Mirror {
    pub(crate) fn namespace(&self) -> &Namespace {
        match self {
            Self::PodGroup { namespace, .. }
            | Self::TaskResource { namespace, .. }
            | Self::Unscheduled { namespace, .. } => namespace,
            Self::FluxJob { id, .. } | Self::RefuseFluxJob(id, _) => &id.0,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Mirrors {
    pub(super) pod_groups: Agenda<WorkloadKey>,
    /// Workloads whose waiting pods may need telling, and then those pods.
    waits: Agenda<WorkloadKey>,
    untold: Agenda<PodUid>,
}

/// What is known of one workload's job.
#[derive(Debug, Default)]
pub(super) struct Heard {
    progress: Option<Progress>,
    pub(super) reason: Option<Reason>,
    /// What it asked for and was given at its largest, since both shrink as its pods end.
    pub(super) asked: Option<Arc<JobSpec>>,
    pub(super) nodes: Vec<NodeName>,
    /// How a Job or pod ended, for one that the queue closed before this stream.
    pub(super) ended: Option<State>,
}

impl Heard {
    pub(super) fn progress(&self) -> Option<&Progress> {
        self.progress.as_ref()
    }

    fn has_started(&self) -> bool {
        (self.progress()).is_some_and(|it| it.state == State::Running || it.state.is_finished())
    }
}

fn condition(pod: &Pod, why: &Reason) -> Option<&'static str> {
    let reason = match is_short_of_nodes(why.code) {
        _ if !pod.is_waiting() || pod.digest.other_gate.is_some() => return None,
        true => "Unschedulable",
        // What the API server wrote, and kubectl shows.
        false if pod.digest.has_our_gate => "SchedulingGated",
        false => why.code.as_str(),
    };
    (pod.told != Some(reason)).then_some(reason)
}

impl Index {
    pub(crate) fn hear_progress(&mut self, mut progress: Progress, now: Instant) {
        // Its own copy of the key would be kept for as long as the job runs.
        if let Some((key, _)) = self.workloads.get_key_value(&progress.key) {
            progress.key = key.clone();
        }
        let key = progress.key.clone();
        let Some(heard) = self.workloads.get_mut(&key).map(|w| &mut w.mirror) else {
            return;
        };
        if progress.state == State::Assumed || progress.state.is_finished() {
            heard.reason = None;
        }
        let is_winding_down = progress.state == State::Running || progress.state.is_finished();
        if !is_winding_down || progress.nodes.len() >= heard.nodes.len() {
            heard.nodes.clone_from(&progress.nodes);
        }
        heard.progress = Some(progress);
        self.suspect_pod_group(&key, now);
        self.suspect_flux_job(&key, now);
    }

    pub(crate) fn hear_reason(&mut self, Notice { key, reason }: &Notice, now: Instant) {
        if let Some(workload) = self.workloads.get_mut(key) {
            workload.mirror.reason = Some(reason.clone());
            self.mirrors
                .waits
                .add(&key.namespace, key, now + CONDITION_DELAY);
            self.suspect_pod_group(key, now);
        }
    }

    /// Call whenever a workload may have changed.
    pub(super) fn reflect(&mut self, report: &Report) {
        let Some(heard) = self.workloads.get_mut(&report.key).map(|w| &mut w.mirror) else {
            return;
        };
        let is_smaller = (heard.asked.iter()).any(|asked| report.spec.pods() < asked.pods());
        let is_under_way = heard.has_started() || report.spec.pods() == 0;
        if report.ending.is_none() && !(is_smaller && is_under_way) {
            heard.asked = Some(report.spec.clone());
        }
        heard.ended = super::flux_jobs::ended(report);
    }

    pub(super) fn suspect_mirrors(&mut self, key: &WorkloadKey, now: Instant) {
        if (self.workloads.get(key)).is_some_and(|it| it.mirror.reason.is_some()) {
            self.mirrors
                .waits
                .add(&key.namespace, key, now + CONDITION_DELAY);
        }
        self.suspect_pod_group(key, now);
        self.suspect_flux_job(key, now);
    }

    /// A new stream tells everything afresh, and another controller may have written meanwhile.
    pub(super) fn restart_mirrors(&mut self, now: Instant) {
        for workload in self.workloads.values_mut() {
            (workload.mirror.progress, workload.mirror.reason) = (None, None);
        }
        self.pods.values_mut().for_each(|pod| pod.told = None);
        for key in self.pod_groups.keys() {
            self.mirrors.pod_groups.add(&key.namespace, key, now);
        }
        self.flux_jobs.start_over(now);
    }

    /// When [`Index::next_statuses`] may next have something.
    pub(crate) fn next_statuses_due(&self) -> Option<Instant> {
        let due = [
            self.mirrors.untold.due(),
            self.mirrors.waits.due(),
            self.mirrors.pod_groups.due(),
        ];
        due.into_iter().flatten().min()
    }

    /// At most one PodGroup's status and one pod's condition. `stamp` is the time in RFC 3339.
    pub(crate) fn next_statuses(
        &mut self,
        slots: &Slots,
        now: Instant,
        stamp: &str,
    ) -> Vec<Mirror> {
        let group = self.next_pod_group_status(slots, now, stamp);
        let condition = self.next_condition(slots, now);
        group.into_iter().chain(condition).collect()
    }

    fn next_condition(&mut self, slots: &Slots, now: Instant) -> Option<Mirror> {
        while let Some(key) = self.mirrors.waits.next(now, |_| true) {
            let waiting = self.members(&key).filter(|pod| pod.is_waiting());
            for uid in Vec::from_iter(waiting.map(|pod| pod.digest.id.uid.clone())) {
                self.mirrors.untold.add(&key.namespace, &uid, now);
            }
        }
        loop {
            let uid = self.mirrors.untold.next(now, |it| slots.admit(it))?;
            if let Some(write) = self.tell(&uid) {
                return Some(write);
            }
        }
    }

    fn tell(&mut self, uid: &PodUid) -> Option<Mirror> {
        let pod = self.pods.get_mut(uid)?;
        let why = self
            .workloads
            .get(pod.home.as_ref()?)?
            .mirror
            .reason
            .clone()?;
        let reason = condition(pod, &why)?;
        pod.told = Some(reason);
        Some(Mirror::Unscheduled {
            namespace: pod.digest.namespace.clone(),
            pod: pod.digest.id.clone(),
            reason,
            why,
        })
    }

    /// A pod's condition could not be written.
    pub(crate) fn retry_condition(&mut self, uid: &PodUid, now: Instant) {
        if let Some(pod) = self.pods.get_mut(uid) {
            pod.told = None;
            let later = now + CONDITION_DELAY;
            (pod.home.iter()).for_each(|home| self.mirrors.waits.add(&home.namespace, home, later));
        }
    }
}
