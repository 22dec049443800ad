//! The `PodScheduled` condition of each waiting pod, which autoscalers and kubectl read.

use std::time::Duration;

use sluice_model::fair::Slots;
use sluice_model::{PodUid, Reason, WorkloadKey};
use sluice_workloads::is_short_of_nodes;

use crate::{
    details::Detail,
    dirty::Update,
    request::{Call, StatusWrite},
    tables::{Map, trim},
    time::{Agenda, Instant, Now},
    workloads::{Pod, Workloads},
};

/// Most pods start within this, and so cost no write.
const DELAY: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Conditions {
    /// Workloads whose waiting pods may need telling.
    workloads: Agenda<WorkloadKey>,
    /// Those pods.
    pods: Agenda<PodUid>,
    /// The reason that each pod's condition was last given.
    told: Map<PodUid, &'static str>,
}

/// The reason that a pod's condition should have, if it is Sluice's to write.
fn reason_for(pod: &Pod, why: &Reason) -> Option<&'static str> {
    Some(match is_short_of_nodes(why.code) {
        _ if !pod.is_waiting() || pod.digest.other_gate.is_some() => return None,
        true => "Unschedulable",
        // What the API server wrote, and kubectl shows.
        false if pod.digest.has_our_gate => "SchedulingGated",
        false => why.code.as_str(),
    })
}

impl Conditions {
    pub(crate) fn update(&mut self, update: &Update, workloads: &Workloads, now: Instant) {
        match update {
            Update::StreamOpened => self.told.clear(),
            Update::Reason(key) | Update::Described(key)
                if workloads
                    .get(key)
                    .is_some_and(|it| it.heard.reason.is_some()) =>
            {
                self.workloads.add(&key.namespace, key, now + DELAY);
            }
            Update::Pod(uid)
                if self.told.contains_key(uid)
                    && !workloads.pod(uid).is_some_and(Pod::is_waiting) =>
            {
                self.told.remove(uid);
                trim(&mut self.told);
            }
            _ => {}
        }
    }

    pub(crate) fn next_write_due(&self) -> Option<Instant> {
        self.pods
            .due()
            .into_iter()
            .chain(self.workloads.due())
            .min()
    }

    pub(crate) fn next_write(
        &mut self,
        slots: &Slots,
        workloads: &Workloads,
        now: Now,
    ) -> Option<StatusWrite> {
        while let Some(key) = self.workloads.next(now.instant, |_| true) {
            for pod in workloads.members(&key).filter(|pod| pod.is_waiting()) {
                self.pods
                    .add(&key.namespace, &pod.digest.id.uid, now.instant);
            }
        }
        loop {
            let uid = self.pods.next(now.instant, |it| slots.admit(it))?;
            if let Some(write) = self.tell(uid, workloads, now) {
                return Some(write);
            }
        }
    }

    fn tell(&mut self, uid: PodUid, workloads: &Workloads, now: Now) -> Option<StatusWrite> {
        let pod = workloads.pod(&uid)?;
        let why = workloads.get(pod.home.as_ref()?)?.heard.reason.clone()?;
        let reason = reason_for(pod, &why)?;
        (self.told.insert(uid.clone(), reason) != Some(reason)).then(|| {
            let call = Call::Unscheduled {
                pod: pod.digest.id.clone(),
                reason,
                why,
                at: now.wall,
            };
            StatusWrite::new(&pod.digest.namespace, call).tagged(uid)
        })
    }

    pub(crate) fn write_failed(&mut self, tag: &Detail, workloads: &Workloads, now: Instant) {
        let Some(uid) = tag.get() else { return };
        self.told.remove::<PodUid>(uid);
        if let Some(home) = workloads.pod(uid).and_then(|pod| pod.home.as_ref()) {
            self.workloads.add(&home.namespace, home, now + DELAY);
        }
    }
}
