//! Holding room for other schedulers' pods, and for placeholders.

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::FxHashMap;
use sluice_model::{JobId, NumaSet, PodShape, PodUid, Time, UnmanagedPod};

use super::Scheduler;
use crate::{
    fleet::{Booking, Ending, Fleet, Hold, Load, Owner},
    graph::Window,
    tenants::QueueId,
};

#[derive(Debug, Default)]
pub(super) struct UnmanagedPods {
    pods: FxHashMap<PodUid, (UnmanagedPod, Hold)>,
    pub(super) placeholders: BTreeMap<PodUid, Placeholder>,
    /// Placeholders whose room a guarantee's owner has taken. They keep nothing any more.
    forfeited: FxHashMap<PodUid, UnmanagedPod>,
    /// The placeholders that each job has taken, and how many slots it then had on their nodes.
    pub(super) taken_placeholders: FxHashMap<JobId, Vec<(PodUid, usize)>>,
}

#[derive(Debug)]
pub(super) struct Placeholder {
    pub(super) unmanaged_pod: UnmanagedPod,
    /// The job whose pod has its room.
    pub(super) taken_by: Option<JobId>,
    /// On all of its room but what its owner has taken.
    hold: Option<Hold>,
    /// Its queue, and what that is charged for it.
    pub(super) account: Option<(QueueId, Load)>,
    /// The last job to start on the strength of its quota, on its node or on another.
    pub(super) spender: Option<JobId>,
}

/// A placeholder that is off the fleet and off its queue's account.
pub(super) struct Lifted(Placeholder, Vec<Booking>);

impl Placeholder {
    /// Brings its account up to date with what it keeps.
    pub(super) fn measure(&mut self, fleet: &Fleet) -> Option<&(QueueId, Load)> {
        let account = self.account.as_mut()?;
        account.1 = fleet.load(self.hold.iter().flat_map(|hold| fleet.bookings_of(hold)));
        Some(account)
    }

    pub(super) fn keep_all(&mut self, fleet: &mut Fleet) {
        self.keep_beside(fleet, &PodShape::default(), NumaSet::default());
    }

    /// Keeps what a pod in `numa_nodes` does not use, since the pod may yet be refused.
    pub(super) fn keep_beside(&mut self, fleet: &mut Fleet, pod: &PodShape, numa_nodes: NumaSet) {
        self.lift(fleet);
        let UnmanagedPod { shape, .. } = &self.unmanaged_pod;
        let mut rest = PodShape {
            request: shape.request.clone(),
            host_ports: shape.host_ports.clone(),
            numa: shape.numa.clone(),
            ..PodShape::default()
        };
        rest.request.subtract(&pod.request);
        (rest.host_ports).retain(|port| !pod.host_ports.iter().any(|p| p.conflicts_with(port)));
        let is_exclusive = |it: &PodShape| it.numa.as_ref().is_some_and(|ask| ask.exclusive);
        let mut kept = self.unmanaged_pod.numa_nodes;
        if is_exclusive(shape) || is_exclusive(pod) {
            kept.0 &= !numa_nodes.0;
        }
        let owner = Owner::Placeholder;
        self.hold = Some(hold(
            fleet,
            owner,
            &self.unmanaged_pod,
            &Arc::new(rest),
            kept,
        ));
    }

    pub(super) fn lift(&mut self, fleet: &mut Fleet) {
        if let Some(hold) = self.hold.take() {
            fleet.release(hold);
        }
    }
}

fn hold(
    fleet: &mut Fleet,
    owner: Owner,
    of: &UnmanagedPod,
    shape: &Arc<PodShape>,
    numa_nodes: NumaSet,
) -> Hold {
    let pod = fleet.pod(shape, &of.namespace);
    let pods = [(pod, (fleet.vertex(&of.node), numa_nodes), 1)];
    fleet.hold(owner, Window::until(Time::NEVER), Ending::Known, pods)
}

impl Scheduler {
    /// Says whether that changed anything.
    pub(super) fn put_unmanaged_pod(&mut self, unmanaged_pod: UnmanagedPod) -> bool {
        let uid = unmanaged_pod.uid.clone();
        let old = self.unmanaged_pods.pods.get(&uid).map(|(old, _)| old);
        let old = old.or_else(|| Some(&self.unmanaged_pods.placeholders.get(&uid)?.unmanaged_pod));
        if old.or_else(|| self.unmanaged_pods.forfeited.get(&uid)) == Some(&unmanaged_pod) {
            return false;
        }
        self.remove_unmanaged_pod(&uid);
        if unmanaged_pod.placeholder {
            let queue = unmanaged_pod
                .queue
                .as_ref()
                .map(|name| self.tenants.id(name));
            let mut placeholder = Placeholder {
                account: queue.map(|queue| (queue, Load::default())),
                spender: None,
                unmanaged_pod,
                taken_by: None,
                hold: None,
            };
            placeholder.keep_all(&mut self.fleet);
            self.unmanaged_pods
                .placeholders
                .insert(uid.clone(), placeholder);
            self.recharge_placeholder(&uid);
        } else {
            let (terminating, numa_nodes) = (unmanaged_pod.terminating, unmanaged_pod.numa_nodes);
            let owner = Owner::UnmanagedPod { terminating };
            let hold = hold(
                &mut self.fleet,
                owner,
                &unmanaged_pod,
                &unmanaged_pod.shape,
                numa_nodes,
            );
            self.unmanaged_pods.pods.insert(uid, (unmanaged_pod, hold));
        }
        true
    }

    pub(super) fn remove_unmanaged_pod(&mut self, uid: &PodUid) -> bool {
        self.unmanaged_pods.forfeited.remove(uid);
        let pod = self.unmanaged_pods.pods.remove(uid).map(|(_, hold)| hold);
        let removed = pod.or_else(|| self.lift_placeholder(uid.clone())?.0.hold);
        removed.map(|hold| self.fleet.release(hold)).is_some()
    }

    /// Charges a placeholder's queue for what it keeps now.
    pub(super) fn recharge_placeholder(&mut self, uid: &PodUid) -> Option<()> {
        let placeholder = self.unmanaged_pods.placeholders.get_mut(uid)?;
        let (queue, old) = placeholder.account.clone()?;
        let new = placeholder.measure(&self.fleet)?.1.clone();
        self.charge(queue, &old, -1);
        self.charge(queue, &new, 1);
        Some(())
    }

    pub(super) fn lift_placeholder(&mut self, uid: PodUid) -> Option<Lifted> {
        let mut placeholder = self.unmanaged_pods.placeholders.remove(&uid)?;
        if let Some((queue, load)) = &placeholder.account {
            self.charge(*queue, load, -1);
        }
        let bookings = (placeholder.hold.as_mut()).map(|hold| self.fleet.lift_all(hold));
        Some(Lifted(placeholder, bookings.unwrap_or_default()))
    }

    /// Puts back each placeholder that leaves `is_harmless` true. The rest lose their room for good.
    pub(super) fn forfeit_unless(&mut self, all: Vec<Lifted>, is_harmless: impl Fn(&Self) -> bool) {
        for Lifted(mut placeholder, bookings) in all {
            if let Some((queue, load)) = &placeholder.account {
                self.charge(*queue, load, 1);
            }
            if let Some(hold) = &mut placeholder.hold {
                self.fleet.put_back(hold, bookings);
            }
            let uid = placeholder.unmanaged_pod.uid.clone();
            self.unmanaged_pods
                .placeholders
                .insert(uid.clone(), placeholder);
            if !is_harmless(self)
                && let Some(Lifted(placeholder, _)) = self.lift_placeholder(uid.clone())
            {
                self.unmanaged_pods
                    .forfeited
                    .insert(uid, placeholder.unmanaged_pod);
                self.room_changed(true);
            }
        }
    }
}
