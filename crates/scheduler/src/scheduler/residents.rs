//! Holding room for other schedulers' pods, and for placeholders.

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::FxHashMap;
use sluice_model::{CellSet, JobId, PodShape, PodUid, Resident, Time};

use super::Scheduler;
use crate::{
    fleet::{Claim, Ending, Fleet, Hold, Load, Owner},
    graph::Window,
    tenants::QueueId,
};

#[derive(Debug, Default)]
pub(super) struct Residents {
    pods: FxHashMap<PodUid, (Resident, Hold)>,
    pub(super) placeholders: BTreeMap<PodUid, Placeholder>,
    /// Placeholders whose room a guarantee's owner has taken. They keep nothing any more.
    forfeited: FxHashMap<PodUid, Resident>,
    /// The placeholders that each job has taken, and how many slots it then had on their nodes.
    pub(super) bequests: FxHashMap<JobId, Vec<(PodUid, usize)>>,
}

#[derive(Debug)]
pub(super) struct Placeholder {
    pub(super) resident: Resident,
    /// The job whose pod has its room.
    pub(super) heir: Option<JobId>,
    /// On all of its room but what an heir has.
    hold: Option<Hold>,
    /// Its queue, and what that is charged for it.
    pub(super) account: Option<(QueueId, Load)>,
    /// The last job to start on the strength of its quota, on its node or on another.
    pub(super) spender: Option<JobId>,
}

/// A placeholder that is off the fleet and off its queue's account.
pub(super) struct Lifted(Placeholder, Vec<Claim>);

impl Placeholder {
    /// Brings its account up to date with what it keeps.
    pub(super) fn measure(&mut self, fleet: &Fleet) -> Option<&(QueueId, Load)> {
        let account = self.account.as_mut()?;
        account.1 = fleet.load(self.hold.iter().flat_map(|hold| fleet.claims_of(hold)));
        Some(account)
    }

    pub(super) fn keep_all(&mut self, fleet: &mut Fleet) {
        self.keep_beside(fleet, &PodShape::default(), CellSet::default());
    }

    /// Keeps what a pod in `cells` does not use, since the pod may yet be refused.
    pub(super) fn keep_beside(&mut self, fleet: &mut Fleet, pod: &PodShape, cells: CellSet) {
        self.lift(fleet);
        let Resident { shape, .. } = &self.resident;
        let mut rest = PodShape {
            request: shape.request.clone(),
            host_ports: shape.host_ports.clone(),
            numa: shape.numa.clone(),
            ..PodShape::default()
        };
        rest.request.subtract(&pod.request);
        (rest.host_ports).retain(|port| !pod.host_ports.iter().any(|p| p.conflicts_with(port)));
        let is_exclusive = |it: &PodShape| it.numa.as_ref().is_some_and(|ask| ask.exclusive);
        let mut kept = self.resident.cells;
        if is_exclusive(shape) || is_exclusive(pod) {
            kept.0 &= !cells.0;
        }
        let owner = Owner::Placeholder;
        self.hold = Some(hold(fleet, owner, &self.resident, &Arc::new(rest), kept));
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
    of: &Resident,
    shape: &Arc<PodShape>,
    cells: CellSet,
) -> Hold {
    let pod = fleet.pod(shape, &of.namespace);
    let pods = [(pod, (fleet.vertex(&of.node), cells), 1)];
    fleet.hold(owner, Window::until(Time::NEVER), Ending::Known, pods)
}

impl Scheduler {
    /// Says whether that changed anything.
    pub(super) fn put_resident(&mut self, resident: Resident) -> bool {
        let uid = resident.uid.clone();
        let old = self.residents.pods.get(&uid).map(|(old, _)| old);
        let old = old.or_else(|| Some(&self.residents.placeholders.get(&uid)?.resident));
        if old.or_else(|| self.residents.forfeited.get(&uid)) == Some(&resident) {
            return false;
        }
        self.remove_resident(&uid);
        if resident.placeholder {
            let queue = resident.queue.as_ref().map(|name| self.tenants.id(name));
            let mut placeholder = Placeholder {
                account: queue.map(|queue| (queue, Load::default())),
                spender: None,
                resident,
                heir: None,
                hold: None,
            };
            placeholder.keep_all(&mut self.fleet);
            self.residents.placeholders.insert(uid.clone(), placeholder);
            self.recharge_placeholder(&uid);
        } else {
            let (terminating, cells) = (resident.terminating, resident.cells);
            let owner = Owner::Resident { terminating };
            let hold = hold(&mut self.fleet, owner, &resident, &resident.shape, cells);
            self.residents.pods.insert(uid, (resident, hold));
        }
        true
    }

    pub(super) fn remove_resident(&mut self, uid: &PodUid) -> bool {
        self.residents.forfeited.remove(uid);
        let pod = self.residents.pods.remove(uid).map(|(_, hold)| hold);
        let removed = pod.or_else(|| self.lift_placeholder(uid.clone())?.0.hold);
        removed.map(|hold| self.fleet.release(hold)).is_some()
    }

    /// Charges a placeholder's queue for what it keeps now.
    pub(super) fn recharge_placeholder(&mut self, uid: &PodUid) -> Option<()> {
        let placeholder = self.residents.placeholders.get_mut(uid)?;
        let (queue, old) = placeholder.account.clone()?;
        let new = placeholder.measure(&self.fleet)?.1.clone();
        self.charge(queue, &old, -1);
        self.charge(queue, &new, 1);
        Some(())
    }

    pub(super) fn lift_placeholder(&mut self, uid: PodUid) -> Option<Lifted> {
        let mut placeholder = self.residents.placeholders.remove(&uid)?;
        if let Some((queue, load)) = &placeholder.account {
            self.charge(*queue, load, -1);
        }
        let claims = (placeholder.hold.as_mut()).map(|hold| self.fleet.lift_all(hold));
        Some(Lifted(placeholder, claims.unwrap_or_default()))
    }

    /// Puts back each placeholder that leaves `is_harmless` true. The rest lose their room for good.
    pub(super) fn forfeit_unless(&mut self, all: Vec<Lifted>, is_harmless: impl Fn(&Self) -> bool) {
        for Lifted(mut placeholder, claims) in all {
            if let Some((queue, load)) = &placeholder.account {
                self.charge(*queue, load, 1);
            }
            if let Some(hold) = &mut placeholder.hold {
                self.fleet.put_back(hold, claims);
            }
            let uid = placeholder.resident.uid.clone();
            self.residents.placeholders.insert(uid.clone(), placeholder);
            if !is_harmless(self)
                && let Some(Lifted(placeholder, _)) = self.lift_placeholder(uid.clone())
            {
                self.residents.forfeited.insert(uid, placeholder.resident);
                self.room_changed(true);
            }
        }
    }
}
